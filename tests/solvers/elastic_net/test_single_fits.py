"""Elastic net fits of each kind of input and of degenerate data, with their options and stored forms."""

import json
import pickle

import mpmath
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support.kkt import assert_optimal
from tests.support.problems import simulate_outcomes, simulate_problem

OPTIONS = {"l1": 3.0, "l2": 0.5, "standardize": True, "bounds": (-0.3, np.inf)}


def make_categorical_data(family, n_levels, n_rows=1500):
    """A table with missing values, and the indicator matrix, outcomes and weights of its complete rows."""
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(n_levels)
    x, codes = rng.normal(1e3, 1, n_rows), rng.permutation(n_rows) % n_levels
    y = simulate_outcomes(rng, (x - 1e3) / 2 + np.sin(codes), family)
    weights = rng.integers(4, size=n_rows) * 1.0
    x[::97] = np.nan
    table = pd.DataFrame({"x": x, "g": [f"{code:04}" for code in codes], "y": y, "w": weights})
    is_complete = ~np.isnan(x)
    X = np.column_stack([x, np.eye(n_levels)[codes]])
    return table, X[is_complete], y[is_complete], weights[is_complete]


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("n_levels", [6, 60, 700])
def test_categories_with_dropped_rows(family, n_levels):
    table, X, y, weights = make_categorical_data(family, n_levels, 5000)
    fit = fr.glm("y ~ x + g", data=table, family=family, weights="w", missing="drop", **OPTIONS)
    assert_optimal(fit.params, X, y, family, weights=weights, **OPTIONS)
    assert fit.rank == 1 + np.count_nonzero((fit.coef != 0) & (fit.coef > -0.3))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("source", ["chunks", "dask"])
def test_streams_match_the_fit_in_memory(family, intercept, source):
    X, y = simulate_problem(0, family, n_rows=600, n_columns=6)
    options = OPTIONS | {"family": family, "intercept": intercept}
    if source == "chunks":
        fit = fr.glm(fr.Chunks(lambda: zip(np.split(X, 3), np.split(y, 3), strict=True)), **options)
    else:
        array = pytest.importorskip("dask.array")
        fit = fr.glm(array.from_array(X, (200, 6)), array.from_array(y, 200), **options)
    expected = fr.glm(X, y, **options)
    assert_allclose(fit.params, expected.params, rtol=1e-6, atol=1e-8)
    assert_allclose([fit.deviance, fit.pearson_chi2], [expected.deviance, expected.pearson_chi2], rtol=1e-7)


def test_accumulator_with_categories():
    table, X, y, _ = make_categorical_data("gaussian", 6)
    table = table.dropna()
    accumulator = fr.Accumulator().update(table[["x", "g"]], table["y"])
    assert_optimal(accumulator.fit(**OPTIONS).params, X, y, **OPTIONS)
    bounded = accumulator.fit(bounds=(0, None))
    assert_optimal(bounded.params, np.delete(X, 1, axis=1), y, bounds=(0, np.inf))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
def test_groups_match_single_fits(family):
    X, y = simulate_problem(1, family, n_rows=600, n_columns=5)
    groups = np.minimum(np.arange(600) % 7, 5)
    groups[np.append(np.flatnonzero(y == y.min())[0], np.flatnonzero(y == y.max())[0])] = 6
    fits = fr.grouped(X, y, groups, family=family, **OPTIONS)
    assert set(fits.status) == {"ok"}
    for group in range(7):
        expected = fr.glm(X[groups == group], y[groups == group], family=family, **OPTIONS)
        assert_allclose(fits.params[group], expected.params, rtol=1e-9)
        assert_allclose([fits.deviance[group], fits.df_resid[group]], [expected.deviance, expected.df_resid])


def test_failed_groups_get_a_status():
    X, y = simulate_problem(1, "binomial", n_rows=90)
    groups = np.arange(90) // 30
    y[:30] = 0
    fits = fr.grouped(X, y, groups, family="binomial", weights=1.0 * (groups < 2), l1=1.0)
    assert fits.status.tolist() == ["separated", "ok", "too_few_rows"]


@pytest.mark.parametrize(("width", "n_targets"), [(6, 3), (900, 2), (3, 300)])
def test_each_target_is_fitted_alone(width, n_targets):
    rng = np.random.default_rng(2)
    X, offset = rng.normal(size=(50, width)), rng.normal(size=50)
    Y = X[:, :3] @ rng.normal(size=(3, n_targets)) + rng.normal(100, 1, size=(50, n_targets))
    fit = fr.ols(X, Y, offset=offset, l1=10.0)
    for target in (0, -1):
        deviance, _ = assert_optimal(fit.params[:, target], X, Y[:, target], offset=offset, l1=10.0)
        assert_allclose(fit.deviance[target], deviance, rtol=1e-9)
    assert fit.rank == np.count_nonzero(fit.params, axis=0).max()
    assert_allclose(fit.predict(X, offset=0), fit.intercept + X @ fit.coef)


def test_bounds_match_scipy():
    X, y = simulate_problem(3, n_columns=8)
    expected = scipy.optimize.lsq_linear(X, y, (-0.05, 0.2), "bvls", tol=1e-14).x
    assert_allclose(fr.ols(X, y, intercept=False, bounds=(-0.05, 0.2)).coef, expected, atol=1e-12)


def test_inactive_bounds_keep_the_digits_of_an_ill_conditioned_and_nearly_exact_fit():
    x = np.linspace(1, 2, 50)
    X = x[:, None] ** np.arange(1, 6)
    y = X.sum(axis=1) + 1e-9 * np.cos(40 * x)
    with mpmath.workdps(60):
        params, norm = mpmath.qr_solve(mpmath.matrix(np.column_stack([x**0, X]).tolist()), y.tolist())
    fit = fr.ols(X, y, bounds=(0, None))
    assert_allclose(fit.coef, np.array(params.tolist(), float)[1:, 0], rtol=1e-11)
    assert_allclose(fit.deviance, float(norm**2), rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("width", [4, 700])
def test_standardized_timestamps_and_extreme_scales(convert, width):
    rng = np.random.default_rng(4)
    Z = np.round(rng.normal(size=(200, width)) * 64) / 64 * (rng.random((200, width)) < 0.1)
    Z[:, :3] = np.round(rng.normal(size=(200, 3)) * 64) / 64
    y = Z[:, :3].sum(axis=1) + rng.normal(size=200)
    scales, shifts = np.ones(width), np.zeros(width)
    scales[1:3], shifts[0] = (2.0**-200, 2.0**200), 2.0**40
    X = Z * scales + shifts
    fit, expected = (fr.ols(values, y, l1=30.0, standardize=True) for values in (convert(X), Z))
    assert_allclose(fit.coef * scales, expected.coef, atol=1e-6)
    assert_allclose(fit.predict(X), expected.predict(Z), atol=1e-5)
    assert_allclose(fit.intercept, -shifts[0] * expected.coef[0], rtol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("l1", [1.0, 1e-3, 1e-6])
def test_separated_outcomes_and_rare_events(link, l1):
    X, _ = simulate_problem(5, n_rows=2000, n_columns=6)
    for y in (X[:, 0] > 0, X[:, 0] > np.sort(X[:, 0])[-3], np.arange(2000) < 2):
        assert_optimal(fr.logistic(X, y, link=link, l1=l1).params, X, 1.0 * y, "binomial", link, l1=l1)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("width", [5, 900])
def test_unpenalized_separating_column_raises(family, width):
    rng = np.random.default_rng(6)
    X, y = 1.0 * (rng.random((300, width)) < 0.1), 1.0 * (rng.random(300) < 0.4)
    y[X[:, 2] == 1] = 0
    options = {"family": family, "l1": 2.0, "penalty_factors": {"x2": 0}}
    with pytest.raises(fr.SeparationError, match="column 'x2' of X predicts"):
        fr.glm(scipy.sparse.csr_array(X), y, **options)
    assert fr.glm(scipy.sparse.csr_array(X), y, bounds=(-5, 5), **options).coef[2] == -5


@pytest.mark.parametrize("width", [5, 900])
@pytest.mark.parametrize("fit_model", [fr.ols, fr.logistic])
def test_invalid_values_raise(fit_model, width):
    X, y = simulate_problem(7, "binomial", n_columns=width)
    X[3, 4] = np.nan
    with pytest.raises(ValueError, match="x4"):
        fit_model(X, y, l1=1.0)


@pytest.mark.parametrize("width", [5, 900])
@pytest.mark.parametrize(("scale", "standardize"), [(1e200, False), (1e200, True), (1e-200, True)])
def test_values_whose_squares_are_out_of_range_raise(scale, standardize, width):
    X, y = simulate_problem(7, "binomial", n_columns=width)
    X = scipy.sparse.csr_array(scale * X * (np.random.default_rng(0).random(X.shape) < 0.1))
    with pytest.raises(ValueError, match="to square in float64"):
        fr.logistic(X, y, l1=1.0, standardize=standardize)


@pytest.mark.parametrize("width", [5, 900])
def test_iteration_limit_raises_and_start_is_used(width):
    X, y = simulate_problem(8, "binomial", n_columns=width)
    with pytest.raises(fr.ConvergenceError, match="max_iter=1"):
        fr.logistic(X, y, l1=2.0, max_iter=1)
    fit = fr.logistic(X, y, l1=2.0)
    assert fr.logistic(X, y, l1=2.0, start=fit.params).n_iter <= 1


def test_result_does_not_depend_on_threads():
    rng = np.random.default_rng(9)
    X = scipy.sparse.random_array((30_000, 1500), density=0.01, rng=rng, format="csr")
    y = X @ rng.normal(size=1500) + rng.logistic(size=30_000) > 0
    assert_array_equal(*(fr.logistic(X, y, l1=3.0, threads=threads).params for threads in (1, 3)))


def test_factors_and_bounds_by_name():
    table, X, y, _ = make_categorical_data("gaussian", 6)
    factors, upper = {"g": 2, "g[0001]": 0}, {"x": 0.1}
    fit = fr.ols("y ~ x + g", data=table.dropna(), l1=20.0, penalty_factors=factors, bounds=(None, upper))
    bounds = -np.inf, np.array([0.1, *[np.inf] * 6])
    assert_optimal(fit.params, X, y, l1=20.0, penalty_factors=np.array([1, 2, 0, 2, 2, 2, 2]), bounds=bounds)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"l1": -1.0}, ValueError, "l1 must be finite and at least 0"),
        ({"l1": 1.0, "penalty_factors": [1, 1]}, ValueError, "each of the 3 coefficients"),
        ({"l1": 1.0, "penalty_factors": [1, np.nan, 1]}, ValueError, "penalty_factors must be finite"),
        ({"l1": 1.0, "penalty_factors": {"z": 1}}, ValueError, "key 'z'"),
        ({"l1": 1.0, "penalty_factors": "x0"}, TypeError, "penalty_factors must be a number"),
        ({"standardize": "yes"}, TypeError, "standardize must be True or False"),
        ({"bounds": 0}, TypeError, "bounds must be a pair"),
        ({"bounds": (1, 2)}, ValueError, "must enclose 0"),
        ({"bounds": (0, 1), "cov_type": "HC1"}, ValueError, "bounds cannot be combined"),
        ({"l1": 1.0, "firth": True}, ValueError, "firth=True cannot be combined"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        fr.logistic(*simulate_problem(0, "binomial"), **options)


@pytest.mark.parametrize(
    "options",
    [OPTIONS, {"bounds": ([0, -1, 0], {"x1": 1})}, {"l2": 1.0, "penalty_factors": {"x0": 0}}, {"l1": 1e9}],
)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_saved_and_pickled_fits_keep_their_penalty(options, family, tmp_path):
    X, y = simulate_problem(0, family)
    fit = fr.ols(X, y, **options) if family == "gaussian" else fr.glm(X, y, family=family, **options)
    fit.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["version"] == 2
    for restored in (fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert restored._spec.penalty == fit._spec.penalty
        assert (str(restored.summary()), restored.aic) == (str(fit.summary()), fit.aic)
        assert_array_equal(restored.predict(X), fit.predict(X))
        with pytest.raises(ValueError, match="no standard errors"):
            restored.conf_int()
