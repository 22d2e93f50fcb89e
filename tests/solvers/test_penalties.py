"""The l2 penalty and Firth's bias reduction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    MODELS,
    SEEDS,
    fit_model,
    fit_reference_model,
    make_deterministic_settings,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")


@make_deterministic_settings(40)
@given(SEEDS, st.sampled_from([1e-8, 0.1, 30, 1e9]), st.sampled_from([3, 9, 200]), st.booleans())
def test_ridge_is_exact_and_does_not_penalize_the_intercept(seed, l2, n, intercept):
    X, y = simulate_problem(seed, n_rows=n, n_columns=5)
    X, y, weights = X * [1, 1e3, 1e-3, 1, 1] + [0, 0, 0, 1e6, 0], y + 50, 1 + X[:, 0] ** 2
    fit = fr.ols(X, y, l2=l2, weights=weights, intercept=intercept)
    expected = oracles.fit_ols(X, y, weights, l2=l2, intercept=intercept)
    assert_allclose(fit.params, expected.params, rtol=1e-8)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-8, atol=1e-18)


@pytest.mark.parametrize("family, link", MODELS)
@pytest.mark.parametrize("l2", [0.01, 40])
def test_a_glm_minimizes_half_the_deviance_plus_the_penalty(family, link, l2):
    X, y = simulate_problem(1, family, link)
    fit, expected = fit_model(X, y, family, link, l2=l2), fit_reference_model(X, y, family, link, l2=l2)
    assert_allclose([*fit.params, fit.deviance], [*expected.params, expected.deviance], rtol=1e-7)


def test_the_penalty_splits_a_coefficient_between_equal_columns():
    X, y = simulate_problem(2, "binomial")
    X = np.c_[X, X[:, 0], np.ones(len(y))]
    for fit, expected in [
        (fr.ols(X, y, l2=1), oracles.fit_ols(X, y, l2=1)),
        (fr.logistic(X, y, l2=1), oracles.fit_glm(X, y, l2=1)),
    ]:
        assert not fit.aliased
        assert_allclose(fit.params, expected.params, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("l2", [1, 1e-3, 1e-8])
def test_the_penalty_keeps_separated_estimates_finite(l2):
    X = simulate_problem(3)[0]
    y = X[:, 0] > 0
    assert_allclose(fr.logistic(X, y, l2=l2).params, oracles.fit_glm(X, y, l2=l2).params, rtol=1e-6)


def test_an_infinite_intercept_raises_despite_the_penalty():
    with pytest.raises(fr.SeparationError):
        fr.logistic(simulate_problem(4)[0], np.ones(120), l2=1)


@pytest.mark.parametrize("fit_function", [fr.ols, fr.logistic])
def test_inference_on_a_penalized_fit_raises_and_names_l2(fit_function):
    X, y = simulate_problem(5, "binomial")
    fit = fit_function(X, y, l2=1)
    for name in ["std_errors", "t_values", "p_values", "log10_p_values", "cov"]:
        with pytest.raises(ValueError, match="l2"):
            getattr(fit, name)
    with pytest.raises(ValueError, match="l2"):
        fit.conf_int()
    with pytest.raises(ValueError, match="l2"):
        fit.predict_interval(X, kind="confidence")


@make_deterministic_settings(40)
@given(
    SEEDS, st.sampled_from([15, 40, 300]), st.sampled_from(["mixed", "separated", "all ones"]), st.booleans()
)
def test_firth_is_a_maximum_of_the_penalized_likelihood(seed, n, kind, has_weights_and_offset):
    X, y = simulate_problem(seed, "binomial", n_rows=n, n_columns=2)
    y = {"mixed": y, "separated": X[:, 0] > 0, "all ones": np.ones(n)}[kind]
    options = (
        {"weights": 1 + np.arange(n) % 3, "offset": np.linspace(-1, 1, n)} if has_weights_and_offset else {}
    )
    fit = fr.logistic(X, y, firth=True, **options)
    # The penalised likelihood can have several maxima, so the oracle starts at the fitted one.
    expected = oracles.fit_glm(X, y, firth=True, start=fit.params, **options)
    oracles.assert_glm(fit.params, fit.std_errors, expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-6)


def test_firth_adds_a_half_to_each_cell_of_a_saturated_table():
    level = np.repeat([0, 1, 2], [9, 4, 1])
    y = np.r_[np.arange(9) < 2, np.zeros(4), 1]
    fit = fr.logistic(np.eye(3)[level], y, firth=True, intercept=False)
    assert_allclose(fit.params, np.log([2.5 / 7.5, 0.5 / 4.5, 1.5 / 0.5]), rtol=1e-8)


def test_firth_on_timestamps_with_an_aliased_column():
    X, y = simulate_problem(6, "binomial")
    X = np.round(1e3 * X) + np.array([1.7e12, 0, 0])
    with pytest.warns(fr.CollinearityWarning, match="x3"):
        fit = fr.logistic(np.c_[X, X[:, 1] - X[:, 2]], y, firth=True)
    oracles.assert_glm(fit.params[:4], fit.std_errors[:4], oracles.fit_glm(X, y, firth=True))
