"""Every solution of a path satisfies the KKT conditions, and its cross-validation equals a plain loop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from tests.solvers.path.support import assert_cv_matches_loop, assert_path_is_optimal, fit_path
from tests.support import oracles
from tests.support.problems import MODELS, make_deterministic_settings, simulate_outcomes, simulate_problem


def make_problem(seed, family, n_rows, n_columns, correlation=0.5):
    rng = np.random.default_rng(seed)
    Z = np.sqrt(1 - correlation) * rng.normal(size=(n_rows, n_columns))
    Z += np.sqrt(correlation) * rng.normal(size=(n_rows, 1))
    y = simulate_outcomes(rng, Z[:, :4] @ [0.6, -0.6, 0.3, -0.2][:n_columns], family)
    return (Z + rng.uniform(-3, 3, n_columns)) * 10 ** rng.uniform(-1, 1, n_columns), y


def check_random_problem(seed):
    rng = np.random.default_rng(seed)
    family = rng.choice(["gaussian", "gaussian", "binomial", "poisson", "gamma"]).item()
    n_rows, n_columns = [(60, 1), (200, 7), (90, 30), (40, 70), (50, 260)][rng.integers(5)]
    X, y = make_problem(seed, family, n_rows, n_columns, rng.choice([0, 0.5, 0.98]))
    if rng.random() < 0.3:
        X *= rng.random(X.shape) < 0.4
    options = {
        "l1_ratio": rng.choice([1, 1, 0.5, 0.05, 0]),
        "standardize": bool(rng.random() < 0.7),
        "intercept": bool(rng.random() < 0.8),
    }
    if rng.random() < 0.4:
        options["weights"] = rng.integers(0, 4, n_rows) * rng.uniform(0.5, 2, n_rows)
    if rng.random() < 0.4:
        options["offset"] = rng.normal(0, 0.2, n_rows)
    if rng.random() < 0.4 and n_columns > 1:
        options["penalty_factors"] = np.append(0, rng.uniform(0.5, 2, n_columns - 1))
    if rng.random() < 0.3:
        options["bounds"] = (
            rng.choice([0, -0.05, -np.inf], n_columns),
            rng.choice([0.05, np.inf], n_columns),
        )
    convert = [np.asarray, np.asfortranarray, sparse.csr_array][rng.integers(3)]
    folds = np.arange(n_rows) % 3
    path = fit_path(
        convert(X), y, family, penalties=int(rng.choice([5, 30])), min_ratio=0.01, cv=folds, **options
    )
    assert path.stop_reason is None or len(path) == 1
    assert path.kkt_violations.max() <= 1e-6
    assert_path_is_optimal(path, X, y, family, **options)
    assert_cv_matches_loop(path, X, y, folds, family, **options)


@make_deterministic_settings(40)
@given(st.integers(0, 10**6))
def test_random_problems(seed):
    check_random_problem(seed)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_every_family_and_link(family, link):
    X, y = simulate_problem(1, family, link, 150, 5)
    folds = np.arange(150) % 3
    path = fit_path(X, y, family, link, penalties=30, cv=folds)
    assert len(path) == 30 and path.nonzero_counts[0] == 0 < path.nonzero_counts[1]
    assert_path_is_optimal(path, X, y, family, link)
    assert_cv_matches_loop(path, X, y, folds, family, link)


@pytest.mark.parametrize(("shape", "ratio"), [((50, 6), 1e-4), ((20, 30), 1e-2), ((20, 300), 1e-2)])
def test_the_grid_starts_where_the_first_coefficient_enters(shape, ratio):
    X, y = make_problem(2, "gaussian", *shape)
    path = fr.fit_path(X, y, l1_ratio=0.5)
    top = 2 * abs((X / X.std(axis=0)).T @ (y - y.mean())).max()
    assert_allclose(path.penalties, np.geomspace(top, top * ratio, 100), rtol=1e-9)
    assert path.nonzero_counts[0] == 0 < path.nonzero_counts[1]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("n_columns", [6, 300])
def test_the_grid_starts_at_the_fit_of_the_unpenalized_columns(family, n_columns):
    X, y = make_problem(3, family, 80, n_columns)
    path = fr.fit_path(X, y, family=family, penalty_factors={"x1": 0, "x2": 0}, penalties=20)
    assert_allclose(path.params[0, [0, 2, 3]], fr.glm(X[:, 1:3], y, family=family).params, rtol=1e-7)
    assert path.nonzero_counts[0] == 2 < path.nonzero_counts[1]


def test_a_ridge_grid_spans_all_shrinkage():
    X, y = make_problem(4, "gaussian", 100, 5)
    path, coef = fr.fit_path(X, y, l1_ratio=0), fr.ols(X, y).coef
    assert abs(path.coef[0] * X.std(axis=0)).max() < 0.01 * abs(coef * X.std(axis=0)).max()
    assert_allclose(path.coef[-1], coef, rtol=1e-3)


def test_weak_ridge_penalties_on_collinear_columns_keep_their_digits():
    x = np.linspace(1990, 2020, 80)
    X, y = np.column_stack([x, x**2, x**3]), np.sin(x / 5)
    path = fr.fit_path(X, y, l1_ratio=0, penalties=[1e-3, 1e-9, 0], standardize=False)
    for strength, params in zip(path.penalties, path.params, strict=True):
        assert_allclose(params, oracles.fit_ols(X, y, l2=strength).params, rtol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("n_columns", [5, 120])
def test_duplicate_and_constant_columns(family, n_columns):
    X, y = make_problem(5, family, 100, n_columns)
    folds = np.arange(100) % 4
    X = np.column_stack([X, X, np.full(100, 0.1), folds == 2, np.where(folds == 1, X[:, 0], 7.3)])
    path = fit_path(X, y, family, cv=folds, penalties=30)
    assert not path.coef[:, -3].any()
    assert_path_is_optimal(path, X, y, family)
    ridge = fit_path(X, y, family, cv=folds, penalties=[30, 3], l1_ratio=0.5)
    assert_cv_matches_loop(ridge, X, y, folds, family, l1_ratio=0.5)


def test_separated_outcomes_have_finite_solutions():
    X, _ = make_problem(6, "gaussian", 80, 4)
    y = 1.0 * (X[:, 0] > np.median(X[:, 0]))
    path = fit_path(X, y, "binomial", cv=4)
    assert len(path) == 100 and path.deviances[-1] < 0.02 * path.deviances[0]
    assert_path_is_optimal(path, X, y, "binomial")
    with pytest.raises(fr.SeparationError):
        fit_path(X, y, "binomial", penalty_factors={"x0": 0})


def test_rare_events():
    X, _ = make_problem(7, "gaussian", 1500, 8)
    y, folds = np.zeros(1500), np.arange(1500) % 5
    y[np.argsort(X[:, 0])[-200::25]] = 1
    path = fit_path(X, y, "binomial", cv=folds, penalties=40)
    assert_path_is_optimal(path, X, y, "binomial")
    assert_cv_matches_loop(path, X, y, folds, "binomial")
    with pytest.raises(fr.SeparationError, match="without the rows of cv fold 1, every value of y is 0"):
        fit_path(X, y, "binomial", cv=np.where(y, 1, folds))


def test_an_outlier_in_one_fold_leaves_the_other_training_sets_accurate():
    X, y = make_problem(8, "gaussian", 90, 4)
    folds = np.arange(90) % 3
    X[0, 1] = 1e25
    path = fr.fit_path(X, y, cv=folds, penalties=[20, 1])
    assert_cv_matches_loop(path, X, y, folds)


@pytest.mark.parametrize("noise", [1e-4, 1e-7, 1e-9])
def test_held_out_errors_of_nearly_perfect_fits(noise):
    rng = np.random.default_rng(9)
    X, folds = rng.normal(size=(3000, 4)), np.arange(3000) % 3
    y = X @ [1, 2, 3, 4] + noise * rng.normal(size=3000)
    assert_cv_matches_loop(fr.fit_path(X, y, cv=folds, penalties=[100 * noise, noise]), X, y, folds)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("n_columns", [4, 250])
def test_the_units_and_offsets_of_columns_do_not_matter(family, n_columns):
    X, y = make_problem(10, family, 100, n_columns)
    X, scales = np.round(X * 100), np.resize([2.0**-60, 2.0**40, 1], n_columns)
    expected = fit_path(X, y, family, cv=3, penalties=20)
    path = fit_path((X + 2.0**40) * scales, y, family, cv=3, penalties=20)
    assert_allclose(path.coef * scales, expected.coef, rtol=1e-3, atol=1e-5 * abs(expected.coef).max())
    assert_allclose(path.cv_mean, expected.cv_mean, rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_leave_one_out(family):
    X, y = make_problem(11, family, 30, 3)
    assert_cv_matches_loop(fit_path(X, y, family, cv=30, penalties=6), X, y, np.arange(30), family)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("shape", [(6000, 20), (150, 1500)])
def test_bits_do_not_depend_on_the_thread_count(family, shape):
    X, y = make_problem(12, family, *shape)
    first, second = (fit_path(X, y, family, cv=3, penalties=15, min_ratio=0.1, threads=n) for n in (1, 3))
    assert_array_equal(first.params, second.params)
    assert_array_equal(first.cv_mean, second.cv_mean)


def test_a_grid_ends_early_where_the_optimum_leaves_the_range_of_the_link():
    x = np.linspace(0, 1, 60)
    y = np.round(np.maximum(40 * (x - 0.05), 0))
    path = fr.fit_path(x, y, family="poisson", link="identity")
    assert 1 < len(path) < 100 and path.stop_reason.startswith("no convergence at penalty=")
    assert_path_is_optimal(path, x[:, None], y, "poisson", "identity")
    with pytest.raises(fr.ConvergenceError):
        fr.fit_path(x, y, family="poisson", link="identity", penalties=[path.penalties[0], 1e-3])


@pytest.mark.parametrize("n_columns", [2, 300])
def test_a_path_on_which_nothing_can_enter_has_one_strength(n_columns):
    path = fr.fit_path(np.random.default_rng(0).normal(size=(9, n_columns)), np.full(9, 2.5), cv=3)
    assert (
        path.params.tolist() == [[2.5] + [0] * n_columns] and "no penalised coefficient" in path.stop_reason
    )


@pytest.mark.parametrize("n_columns", [4, 400])
def test_the_offset_of_y_does_not_matter(n_columns):
    X, y = make_problem(13, "gaussian", 60, n_columns)
    y = np.round(y * 1024) / 1024
    assert_allclose(fr.fit_path(X, y + 2.0**40).coef, fr.fit_path(X, y).coef, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("n_columns", [4, 400])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_columns_whose_squares_leave_float64_raise(n_columns, convert, scale):
    X, y = make_problem(14, "gaussian", 30, n_columns)
    with pytest.raises(ValueError, match="too large or too small to square"):
        fr.fit_path(convert(X * scale), y)
