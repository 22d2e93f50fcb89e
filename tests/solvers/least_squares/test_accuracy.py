"""Least squares meets the accuracy guarantee against exact arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    SEEDS,
    make_conditioned_matrix,
    make_deterministic_settings,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")
ROW_COUNTS = st.sampled_from([7, 8, 9, 15, 17, 127, 128, 129, 255, 256, 257, 513, 4095, 4096, 4097])
NOISE = st.sampled_from([1e3, 1, 1e-3, 1e-8])


def assert_matches_exact_fit(X, y, n_repeats=1, weights=None, **options):
    expected = oracles.rescale_for_repeated_rows(oracles.fit_ols(X, y, weights, **options), len(y), n_repeats)
    rows = np.tile(np.arange(len(y)), n_repeats)
    fit = fr.ols(X[rows], y[rows], weights=None if weights is None else weights[rows], **options)
    oracles.assert_least_squares(fit.params, fit.std_errors, expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=2e-9)


@make_deterministic_settings(150)
@given(SEEDS, ROW_COUNTS, st.integers(1, 5), st.integers(0, 10), NOISE, st.booleans(), st.booleans())
def test_any_condition_number_and_units(seed, n_rows, n_columns, decades, noise, intercept, weighted):
    rng = np.random.default_rng(seed)
    X = make_conditioned_matrix(rng, n_rows, n_columns, 10.0**decades)[0]
    y = X @ rng.normal(size=n_columns) + noise * rng.normal(size=n_rows)
    weights = rng.integers(1, 9, n_rows) / 3 if weighted else None
    X, y = X * 10 ** rng.uniform(-9, 9, n_columns), y * 10 ** rng.uniform(-9, 9)
    assert_matches_exact_fit(X, y, weights=weights, intercept=intercept)


@make_deterministic_settings(80)
@given(SEEDS, ROW_COUNTS, st.integers(0, 12), st.integers(0, 9), st.sampled_from([1, 40]))
def test_any_offset_of_columns_and_target(seed, n_rows, x_decades, y_decades, n_repeats):
    X, y = simulate_problem(seed, n_rows=n_rows)
    assert_matches_exact_fit(X + 10.0**x_decades * np.array([1, -0.3, 0]), y + 10.0**y_decades, n_repeats)


@make_deterministic_settings(30)
@given(SEEDS, st.integers(0, 9), NOISE, st.booleans())
def test_problems_with_many_rows(seed, decades, noise, intercept):
    rng = np.random.default_rng(seed)
    X = make_conditioned_matrix(rng, 61, 4, 10.0**decades)[0] + rng.normal(size=4)
    assert_matches_exact_fit(
        X, X @ rng.normal(size=4) + noise * rng.normal(size=61), 3001, intercept=intercept
    )


@pytest.mark.parametrize("degree", range(1, 6))
@pytest.mark.parametrize("n_repeats", [1, 2500])
def test_raw_polynomials_in_years(degree, n_repeats):
    years = np.arange(1940.0, 2025.0)
    assert_matches_exact_fit(
        years[:, None] ** np.arange(1, degree + 1), np.sin(years / 17) + 0.01 * np.cos(years**2), n_repeats
    )


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", ">f4", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8", "?", "g"]
)
@pytest.mark.parametrize("order", "CF")
def test_every_dtype_is_solved_for_its_stored_values(dtype, order):
    X, y = simulate_problem(1, n_rows=300)
    X = X > [0, 1, 2] if dtype == "?" else 60 + 7.3 * X
    assert_matches_exact_fit(np.asarray(X, dtype, order), y.astype("f4"))


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "HC1"}, {"cov_type": "HC3"}, {"clusters": np.arange(90) % 9}]
)
@pytest.mark.parametrize("noise", [1, 1e-8])
def test_std_errors_of_a_nearly_perfect_polynomial_in_years(options, noise):
    years = np.linspace(1985, 2025, 90)
    X, offset = years[:, None] ** [1, 2, 3, 4], np.cos(years)
    y = ((years - 2005) / 20) ** 4 + noise * np.cos(years**2) + offset
    options = options | {"weights": 1 + offset**2, "offset": offset}
    fit = fr.ols(X, np.c_[X[:, 0] ** 0.5, y], **options)
    oracles.assert_least_squares(fit.params[:, 1], fit.std_errors[:, 1], oracles.fit_ols(X, y, **options))


def test_single_precision_far_from_zero():
    X, y = simulate_problem(2, n_rows=500)
    assert_matches_exact_fit((X + 5000).astype("f4"), y, 300)


@pytest.mark.parametrize("row", [0, 150, 299])
@pytest.mark.parametrize("n_repeats", [1, 200])
def test_one_extreme_outlier(row, n_repeats):
    X, y = simulate_problem(3, n_rows=300)
    X[row, 0] = 1e12
    assert_matches_exact_fit(X, y, n_repeats)


def test_columns_that_drift_far_from_their_first_rows():
    X, y = simulate_problem(4, n_rows=6000)
    X[300:] += 1e7
    assert_matches_exact_fit(X, y)


def test_an_offset_much_larger_than_the_residuals():
    X, y = simulate_problem(5)
    offset = 1e8 * np.cos(np.arange(len(y)))
    fit = fr.ols(X, y + offset, offset=offset)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y + offset, offset=offset))


@pytest.mark.parametrize("n_rows", [21, 100_000])
def test_a_perfect_fit_is_recovered(n_rows):
    X = (np.arange(n_rows) % 21.0)[:, None] ** np.arange(1, 7)
    fit = fr.ols(X, 3 + X @ [1, -2, 3, -4, 5, -6])
    assert_allclose(fit.params, [3, 1, -2, 3, -4, 5, -6], rtol=1e-12)
    assert np.all(fit.std_errors < 1e-6) and fit.r2 == 1


def test_each_target_is_exact_when_only_one_is_nearly_perfect():
    X, y = simulate_problem(6, n_rows=5000)
    Y = np.c_[y, X @ [1, 2, 3] + 1e-8 * y]
    fit = fr.ols(X, Y)
    for k in range(2):
        oracles.assert_least_squares(fit.params[:, k], fit.std_errors[:, k], oracles.fit_ols(X, Y[:, k]))


@make_deterministic_settings(25)
@given(SEEDS, st.integers(0, 9))
def test_row_order_does_not_matter(seed, decades):
    rng = np.random.default_rng(seed)
    X, basis = make_conditioned_matrix(rng, 700, 3, 10.0**decades)
    y = basis[:, 0] + rng.normal(size=700)
    expected = oracles.fit_ols(X, y)
    for order in [rng.permutation(700), np.argsort(y), np.argsort(X[:, 0])]:
        fit = fr.ols(X[order], y[order])
        oracles.assert_least_squares(fit.params, fit.std_errors, expected)


@pytest.mark.parametrize("design", ["timestamps", "cubic"])
def test_predictions_and_intervals_on_ill_conditioned_designs(design):
    steps = np.linspace(0, 30, 90)
    X = 1.7e12 + steps if design == "timestamps" else (1990 + steps[:, None]) ** [1, 2, 3]
    y = np.sin(steps / 9) + 0.1 * np.cos(steps**2)
    fit, expected = fr.ols(X, y), oracles.fit_ols(X, y)
    half_width = stats.t.ppf(0.975, fit.df_resid) * expected.linear_predictor_std_errors
    assert_allclose(fit.predict(X), expected.fitted, atol=1e-8)
    assert_allclose(np.diff(fit.predict_interval(X, kind="confidence"))[:, 0], 2 * half_width, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"clusters": np.arange(12) % 7}])
@pytest.mark.parametrize("seed", range(8))
def test_a_small_nearly_perfect_fit_along_the_smallest_singular_vector(seed, options):
    rng = np.random.default_rng(seed)
    X, basis = make_conditioned_matrix(rng, 12, 3, 1e7)
    y = basis.sum(axis=1) + 1e-8 * rng.normal(size=12)
    fit = fr.ols(X, y, **options)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, **options))


@pytest.mark.parametrize("n_rows", [40, 3000])
def test_a_robust_std_error_that_depends_on_low_noise_rows(n_rows):
    rng = np.random.default_rng(7)
    X = np.eye(2)[np.arange(n_rows) % 2] * rng.uniform(1, 2, (n_rows, 1))
    y = X @ [0.7, 1.3] + np.where(X[:, 0], 1, 1e-9) * rng.normal(size=n_rows)
    fit = fr.ols(X, y, intercept=False, cov_type="HC1")
    expected = oracles.fit_ols(X, y, intercept=False, cov_type="HC1")
    oracles.assert_least_squares(fit.params, fit.std_errors, expected)


@pytest.mark.parametrize("seed", range(4))
def test_hc3_with_a_row_of_high_leverage(seed):
    X, y = simulate_problem(seed, n_rows=2000)
    X[0, 0] = 5e3
    y = X @ [1, 2, 3] + 1e-3 * y
    fit = fr.ols(X, y, cov_type="HC3")
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, cov_type="HC3"))


def test_a_weak_penalty_on_few_rows_that_are_nearly_dependent():
    rng = np.random.default_rng(8)
    X = rng.normal(size=(20, 3)) @ rng.normal(size=(3, 120)) + 1e-8 * rng.normal(size=(20, 120))
    y, l2 = rng.normal(size=20), 1e-7
    with oracles.mp.workdps(60):
        A = oracles.mp.matrix(X.tolist())
        multipliers = oracles.mp.lu_solve(A * A.T + l2 * oracles.mp.eye(20), oracles.mp.matrix(y.tolist()))
        exact = np.array((A.T * multipliers).tolist(), float)[:, 0]
    assert_allclose(fr.ols(X, y, l2=l2, intercept=False).coef, exact, rtol=0, atol=1e-10 * abs(exact).max())
