"""Columns that depend linearly on earlier ones are dropped, and rows that violate the dependency raise."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import SEEDS, assert_same_fit, make_deterministic_settings, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
FIT_FUNCTIONS = [fr.ols, fr.logistic, partial(fr.glm, family="poisson")]


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
@pytest.mark.parametrize("n", [60, 30_000])
@pytest.mark.parametrize(
    "derive_column",
    [
        lambda X: X[:, 0],
        lambda X: np.zeros(len(X)),
        lambda X: np.full(len(X), 0.1),
        lambda X: X[:, 0] / 3 + X[:, 1] / 7,
        lambda X: 1.8 * X[:, 1] + 1e9,
        lambda X: (0.1 + X[:, 0]) - X[:, 0],
    ],
    ids=["copy", "zeros", "constant", "rounded total", "other units", "constant with rounding"],
)
def test_other_results_equal_the_fit_without_the_aliased_column(fit_function, n, derive_column):
    X, y = simulate_problem(1, "binomial", n_rows=n)
    X[:, 0] /= 50
    X_aliased = np.insert(X, 2, derive_column(X), axis=1)
    with pytest.warns(fr.CollinearityWarning, match="x2"):
        fit = fit_function(X_aliased, y)
    reduced_fit, kept_columns = fit_function(X, y), [0, 1, 2, 4]
    assert list(fit.aliased) == ["x2"] and np.isnan([fit.params[3], fit.std_errors[3]]).all()
    assert_allclose(
        [fit.params[kept_columns], fit.std_errors[kept_columns]],
        [reduced_fit.params, reduced_fit.std_errors],
        rtol=1e-7,
    )
    assert_allclose([fit.rank, fit.df_resid, fit.aic], [4, n - 4, reduced_fit.aic], rtol=1e-9)
    assert_allclose(fit.predict(X_aliased), reduced_fit.predict(X), rtol=1e-7)
    interval = reduced_fit.predict_interval(X, kind="confidence")
    assert_allclose(fit.predict_interval(X_aliased, kind="confidence"), interval, rtol=1e-6, atol=1e-9)


@make_deterministic_settings(80)
@given(SEEDS, st.integers(1, 12), st.integers(1, 14), st.booleans())
def test_exact_dependencies_are_found_from_left_to_right(seed, n, p, intercept):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (n, 4)) @ (rng.integers(-2, 3, (4, p)) * (rng.random((4, p)) < 0.6))
    X = np.c_[rng.integers(1, 9, n), X, np.zeros(n)] * 2.0 ** rng.integers(-30, 30, p + 2)
    y, kept_columns = (
        rng.normal(size=n),
        oracles.find_independent_columns(oracles.build_design_matrix(X, intercept)),
    )
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols(X, y, intercept=intercept)
    assert_array_equal(~np.isnan(fit.params), kept_columns)
    expected = oracles.fit_ols(X[:, kept_columns[intercept:]], y, intercept=intercept)
    oracles.assert_least_squares(fit.params[kept_columns], fit.std_errors[kept_columns], expected)
    assert_allclose(fit.predict(X), expected.fitted, atol=1e-9)


def test_far_more_columns_than_rows():
    X, y = simulate_problem(2, n_rows=20, n_columns=150)
    with pytest.warns(fr.CollinearityWarning, match="x19"):
        fit = fr.ols(X, y)
    assert fit.rank == 20 and len(fit.aliased) == 131
    assert_allclose(fit.predict(X), y, atol=1e-8)


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_aliasing_tolerance_follows_the_stored_dtype(fit_function):
    X, y = simulate_problem(3, "binomial")
    X = X.astype("f4")
    X = np.c_[X, X.sum(axis=1)]
    with pytest.warns(fr.CollinearityWarning, match="x3"):
        assert len(fit_function(X, y).predict(X)) == len(y)
    assert not fit_function(X.astype("f8"), y).aliased


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_nearly_collinear_column_is_kept(fit_function):
    X, y = simulate_problem(4, "binomial")
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    assert fit_function(X, y).rank == 4


@pytest.mark.parametrize("dtype, level", [("f4", 2**24 - 9), ("f8", 2**53 - 9), ("i8", 2**53 - 9)])
def test_integer_values_have_no_rounding_error(dtype, level):
    steps, y = np.arange(120) % 3, simulate_problem(5)[1]
    assert_allclose(
        fr.ols((level + steps).astype(dtype), y).coef, oracles.fit_ols(steps, y).params[1:], rtol=1e-9
    )


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_column_that_varies_only_in_zero_weight_rows_is_aliased(fit_function):
    X, y = simulate_problem(6, "binomial")
    X[10:, 2] = 4.0
    with pytest.warns(fr.CollinearityWarning, match="x2"):
        fit = fit_function(X, y, weights=np.arange(120) >= 10)
    with pytest.warns(fr.CollinearityWarning, match="x2"):
        assert_same_fit(fit, fit_function(X[10:], y[10:]))


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_row_that_violates_the_dependency_raises(fit_function):
    X, y = simulate_problem(7, "binomial")
    with pytest.warns(fr.CollinearityWarning):
        fit = fit_function(np.c_[X, X[:, 0] - X[:, 1] / 3], y)
    X_new = 30 * simulate_problem(8, n_rows=400)[0]
    X_new = np.c_[X_new, X_new[:, 0] - X_new[:, 1] / 3]
    expected = fit.predict_linear(X_new)
    X_new[333, 3] += 1e-3
    for predict in [fit.predict, fit.predict_linear, partial(fit.predict_interval, kind="confidence")]:
        with pytest.raises(ValueError, match=r"(?=.*x3)(?=.*[Rr]ow 333)(?=.*unseen)"):
            predict(X_new)
    assert_array_equal(fit.predict_linear(X_new, unseen="zero"), expected)
