"""Precision, frequency and zero weights."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles
from tests.support.problems import FAMILIES, assert_same_fit, fit_model, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
FIT_FUNCTIONS = [("gaussian", fr.ols), *((family, partial(fit_model, family=family)) for family in FAMILIES)]
COVARIANCE_KINDS = ["classical", "HC0", "HC1", "HC2", "HC3", "clusters"]


def make_covariance_option(kind, clusters):
    return {"clusters": clusters} if kind == "clusters" else {"cov_type": kind}


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
@pytest.mark.parametrize("family, fit_function", FIT_FUNCTIONS)
def test_a_frequency_weight_equals_repeating_the_row(family, fit_function, kind):
    X, y = simulate_problem(1, family)
    counts, clusters = np.arange(len(y)) % 4, np.arange(len(y)) // 7
    rows = np.repeat(np.arange(len(y)), counts)
    fit = fit_function(
        X, y, weights=counts, weight_kind="frequency", **make_covariance_option(kind, clusters)
    )
    repeated = fit_function(X[rows], y[rows], **make_covariance_option(kind, clusters[rows]))
    assert_same_fit(fit, repeated)
    assert_allclose(fit.conf_int(), repeated.conf_int(), rtol=1e-6)


@pytest.mark.parametrize("kind", ["classical", "HC3", "clusters"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize("family, fit_function", FIT_FUNCTIONS[:4])
def test_a_zero_weight_excludes_the_row_regardless_of_its_values(family, fit_function, invalid_value, kind):
    X, y = simulate_problem(2, family, n_rows=400)
    weights, offset, clusters = 1.0 + np.arange(400) % 3, np.linspace(0, 1, 400), np.arange(400) // 20
    weights[:270] = weights[::5] = 0
    is_active = weights > 0
    X[~is_active] = y[~is_active] = offset[~is_active] = invalid_value
    fit = fit_function(X, y, weights=weights, offset=offset, **make_covariance_option(kind, clusters))
    options = make_covariance_option(kind, clusters[is_active])
    assert_same_fit(
        fit,
        fit_function(
            X[is_active], y[is_active], weights=weights[is_active], offset=offset[is_active], **options
        ),
    )


@pytest.mark.parametrize("scale", [1e-100, 1e-12, 1e12, 1e100])
@pytest.mark.parametrize("family, fit_function", [FIT_FUNCTIONS[0], FIT_FUNCTIONS[4], FIT_FUNCTIONS[5]])
def test_fits_are_invariant_to_the_scale_of_precision_weights(family, fit_function, scale):
    X, y = simulate_problem(3, family)
    weights = 0.5 + X[:, 0] ** 2
    fit, scaled = fit_function(X, y, weights=weights), fit_function(X, y, weights=scale * weights)
    assert_allclose([scaled.params, scaled.std_errors], [fit.params, fit.std_errors], rtol=1e-7)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_tiny_and_huge_weights_converge_to_the_same_estimates(family, scale):
    X, y = simulate_problem(4, family)
    fit, expected = fit_model(X, y, family, weights=np.full(len(y), scale)), oracles.fit_glm(X, y, family)
    oracles.assert_glm(fit.params, fit.std_errors * np.sqrt(scale), expected)


@pytest.mark.parametrize("log10_range", [4, 8, 14])
def test_weights_may_span_many_orders_of_magnitude(log10_range):
    X, y = simulate_problem(5)
    weights = 10 ** np.random.default_rng(5).uniform(0, log10_range, len(y))
    weights[7] = 10.0 ** (log10_range + 4)
    fit = fr.ols(X, y, weights=weights)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, weights))


@pytest.mark.parametrize("fit_function", [fr.ols, fr.logistic, fr.gradient_descent])
def test_invalid_weights_are_rejected(fit_function):
    X, y = simulate_problem(6, "binomial")
    for invalid_weight in [-1, np.inf, np.nan]:
        with pytest.raises(ValueError, match=r"weights.*row 31"):
            fit_function(X, y, weights=np.where(np.arange(120) == 31, invalid_weight, 1))
    with pytest.raises(ValueError, match="weight"):
        fit_function(X, y, weights=np.zeros(120))
