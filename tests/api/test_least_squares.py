"""Least squares: simple, multiple and with several targets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr
from tests.support import oracles
from tests.support.problems import assert_same_fit, simulate_problem

PER_TARGET_ATTRIBUTES = (
    "params intercept coef std_errors t_values p_values log10_p_values cov deviance null_deviance "
    "dispersion loglik aic bic r2 adj_r2 sigma f_statistic f_p_value"
)


def test_one_column_matches_scipy_linregress():
    X, y = simulate_problem(1, n_columns=1)
    fit, line = fr.ols(X[:, 0], y), stats.linregress(X[:, 0], y)
    assert_allclose(fit.params, [line.intercept, line.slope], rtol=1e-12)
    assert_allclose(fit.std_errors, [line.intercept_stderr, line.stderr], rtol=1e-12)
    assert_allclose([fit.r2, fit.f_p_value], [line.rvalue**2, line.pvalue], rtol=1e-10)


@pytest.mark.parametrize("n_columns", [2, 3, 4, 5, 7, 11, 12, 13, 17, 33, 64, 65, 131, 300])
def test_every_width_matches_qr(n_columns):
    X, y = simulate_problem(n_columns, n_rows=3 * n_columns + 50, n_columns=n_columns)
    Q, R = np.linalg.qr(oracles.build_design_matrix(X))
    inverse = np.linalg.inv(R)
    variance = np.sum((y - Q @ (Q.T @ y)) ** 2) / (len(y) - n_columns - 1)
    fit = fr.ols(X, y)
    assert_allclose(fit.params, inverse @ (Q.T @ y), rtol=1e-9, atol=1e-10)
    assert_allclose(fit.cov, variance * inverse @ inverse.T, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"clusters": np.arange(120) % 11}])
@pytest.mark.parametrize("n_targets", [1, 2, 9])
def test_several_targets_add_a_last_axis(n_targets, options):
    X, y = simulate_problem(2)
    Y = np.cos(np.outer(y, np.arange(1, n_targets + 1))) * 10.0 ** np.arange(n_targets) + X[:, :1]
    options = options | {"weights": 1 + X[:, 0] ** 2}
    fit, single_fits = fr.ols(X, Y, **options), [fr.ols(X, target, **options) for target in Y.T]

    def assert_matches_single_fits(get_result):
        expected = np.stack(
            [get_result(single_fit, Y[:, j]) for j, single_fit in enumerate(single_fits)], axis=-1
        )
        assert_allclose(get_result(fit, Y), expected, rtol=1e-8, strict=True)

    for name in PER_TARGET_ATTRIBUTES.split():
        assert_matches_single_fits(lambda f, _, name=name: getattr(f, name))
    assert_matches_single_fits(lambda f, _: f.conf_int())
    assert_matches_single_fits(lambda f, _: f.predict(X))
    assert_matches_single_fits(lambda f, _: f.predict_interval(X, kind="confidence"))
    assert_matches_single_fits(lambda f, target: f.residuals(X, target))


def test_no_columns_fit_the_mean():
    y = simulate_problem(3)[1]
    fit = fr.ols(np.empty((len(y), 0)), y)
    assert_allclose([*fit.params, *fit.std_errors], [y.mean(), stats.sem(y)], rtol=1e-12)
    assert fit.r2 == 0 and np.isnan(fit.f_statistic)


def test_without_an_intercept_params_are_the_coefficients():
    X, y = simulate_problem(4)
    fit = fr.ols(X, y, intercept=False)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, intercept=False))
    assert list(fit.names) == ["x0", "x1", "x2"] and fit.intercept == 0
    assert_array_equal(fit.coef, fit.params)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC0"}, {"cov_type": "HC1"}, {"cov_type": "HC3"}])
def test_errors_are_nan_without_residual_degrees_of_freedom(options):
    X, y = simulate_problem(5, n_rows=4)
    fit = fr.ols(X, y, **options)
    assert_allclose(fit.predict(X), y, rtol=1e-10)
    assert fit.df_resid == 0
    for values in [fit.std_errors, fit.p_values, fit.conf_int(), fit.sigma, fit.adj_r2, fit.f_statistic]:
        assert np.isnan(values).all()


def test_a_constant_target_has_no_slope_and_no_error():
    X = simulate_problem(6)[0]
    fit = fr.ols(X, np.full(len(X), 0.1))
    assert_allclose(fit.params, [0.1, 0, 0, 0], atol=1e-25)
    assert_allclose(fit.std_errors, 0, atol=1e-25)
    assert np.isnan(fit.r2)


def test_a_scalar_offset_shifts_the_intercept():
    X, y = simulate_problem(7)
    fit = fr.ols(X, y, offset=2.5)
    assert_same_fit(fit, fr.ols(X, y - 2.5))
    assert_allclose(fit.predict(X, offset=2.5), fr.ols(X, y).predict(X))


def test_a_gaussian_glm_is_least_squares():
    X, y = simulate_problem(8)
    assert_same_fit(fr.glm(X, y, family="gaussian"), fr.ols(X, y))


def test_the_f_test_uses_the_robust_covariance():
    X, y = simulate_problem(9)
    expected = oracles.fit_ols(X, y, cov_type="HC1")
    wald = expected.params[1:] @ np.linalg.solve(expected.cov[1:, 1:], expected.params[1:]) / 3
    fit = fr.ols(X, y, cov_type="HC1")
    assert_allclose([fit.f_statistic, fit.f_p_value], [wald, stats.f.sf(wald, 3, 116)], rtol=1e-8)
