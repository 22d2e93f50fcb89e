"""Values whose squares overflow or underflow give a correct result or an error that names the argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles
from tests.support.problems import MODELS, fit_model, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
SAFE_SCALES = [1e-120, 1e-60, 1e60, 1e120]
EXTREME_SCALES = [1e-320, 1e-300, 1e-200, 1e-162, 1e-158, 1e-150, 1e150, 1e153, 1e155, 1e200, 1e300]


def assert_correct_or_raises(compute, expected, scale, argument_name):
    try:
        result = compute()
    except ValueError as error:
        assert scale in EXTREME_SCALES and argument_name in str(error) and "escale" in str(error)
    else:
        assert_allclose(result, expected, rtol=1e-7)


def get_estimates(fit):
    return [fit.params, fit.std_errors]


@pytest.mark.parametrize("scale", SAFE_SCALES + EXTREME_SCALES)
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"intercept": False}])
@pytest.mark.parametrize("fit_function, oracle", [(fr.ols, oracles.fit_ols), (fr.logistic, oracles.fit_glm)])
def test_an_extreme_column(fit_function, oracle, options, scale):
    X, y = simulate_problem(1, "binomial")
    X[:, 1] *= scale
    with np.errstate(all="ignore"):
        expected = get_estimates(oracle(X, y, **options))
    assert_correct_or_raises(lambda: get_estimates(fit_function(X, y, **options)), expected, scale, "x1")


@pytest.mark.parametrize("scale", SAFE_SCALES + EXTREME_SCALES)
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}])
def test_an_extreme_target(options, scale):
    X, y = simulate_problem(2)
    expected = get_estimates(oracles.fit_ols(X, scale * y, **options))
    assert_correct_or_raises(lambda: get_estimates(fr.ols(X, scale * y, **options)), expected, scale, "y")


@pytest.mark.parametrize("scale", SAFE_SCALES)
@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_a_column_and_the_target_at_opposite_extremes(cov_type, scale):
    X, y = simulate_problem(3)
    X, y = X * scale, y / scale
    fit = fr.ols(X, y, cov_type=cov_type)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, cov_type=cov_type))


@pytest.mark.parametrize("family, link", [m for m in MODELS if m[0] not in ("binomial", "negative_binomial")])
def test_an_extreme_outcome_in_a_glm(family, link):
    X, y = simulate_problem(6, family, link)

    def compute_slope_t_values(scale):
        return fit_model(X, scale * y, family, link, cov_type="HC0").t_values[1:]

    for scale in [1e-280, 1e-180, 1e-130, 1e-85, 1e-35, 1e35, 1e85, 1e130, 1e180, 1e280]:
        try:
            assert_allclose(compute_slope_t_values(scale), compute_slope_t_values(1), rtol=1e-6)
        except ValueError as error:
            assert abs(np.log10(scale)) > 40 and "rescale" in str(error)


@pytest.mark.parametrize("scale", SAFE_SCALES + EXTREME_SCALES)
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_extreme_weights(cov_type, scale):
    X, y = simulate_problem(4)
    weights = scale * (1 + np.arange(120) % 3)
    expected = get_estimates(oracles.fit_ols(X, y, weights / scale, cov_type=cov_type))
    assert_correct_or_raises(
        lambda: get_estimates(fr.ols(X, y, weights=weights, cov_type=cov_type)), expected, scale, "weights"
    )


@pytest.mark.parametrize("scale", SAFE_SCALES + EXTREME_SCALES)
def test_correlation_of_an_extreme_column(scale):
    X = simulate_problem(5)[0]
    X[:, 1] *= scale
    assert_correct_or_raises(lambda: fr.correlation(X), oracles.compute_covariance(X)[1], scale, "x1")
    assert_correct_or_raises(lambda: fr.standardize(X).std(axis=0, ddof=1), 1, scale, "x1")
