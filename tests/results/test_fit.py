"""The tests, predictions, pickling and immutability of a fit."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
FIT_FUNCTIONS = [fr.ols, fr.logistic, partial(fr.logistic, cov_type="HC3"), fr.gradient_descent]


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_pickled_fit_is_small_and_predicts_the_same(fit_function):
    X, y = simulate_problem(1, "binomial", n_rows=20_000)
    fit = fit_function(X, y, weights=1 + y)
    pickled = pickle.dumps(fit)
    assert len(pickled) < 10_000
    assert_array_equal(pickle.loads(pickled).predict(X), fit.predict(X))
    assert str(pickle.loads(pickled).summary()) == str(fit.summary())


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_fit_is_immutable(fit_function):
    fit = fit_function(*simulate_problem(2, "binomial"))
    for instance in [fit, pickle.loads(pickle.dumps(fit))]:
        for name in ["params", "n_obs", "anything"]:
            with pytest.raises(AttributeError):
                setattr(instance, name, 0)
        for array in [instance.params, instance.coef]:
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS[:3])
def test_later_changes_to_the_input_do_not_affect_the_fit(fit_function):
    X, y = simulate_problem(3, "binomial")
    fit, reference_fit = fit_function(X, y), fit_function(X.copy(), y.copy())
    X[:] = y[:] = 0
    assert str(fit.summary()) == str(reference_fit.summary())


@pytest.mark.parametrize(
    "n_rows, noise", [(5, 1), (5, 1e-9), (50, 1e-9), (2000, 1), (2000, 0.3), (50_000, 0.5)]
)
def test_log_p_values_of_t_tests_are_accurate_beyond_underflow(n_rows, noise):
    X, y = simulate_problem(4, n_rows=n_rows, n_columns=1)
    fit = fr.ols(X, X[:, 0] + noise * y)
    assert_allclose(
        fit.log10_p_values, [oracles.compute_log10_p_value(t, n_rows - 2) for t in fit.t_values], rtol=1e-9
    )


def test_log_p_values_of_z_tests_are_accurate_beyond_underflow():
    fit = fr.glm(*simulate_problem(5, "poisson", n_rows=20_000), family="poisson")
    assert fit.p_values[0] == 0
    assert_allclose(
        fit.log10_p_values, [oracles.compute_log10_p_value(z, np.inf) for z in fit.t_values], rtol=1e-9
    )


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_a_fit_with_an_offset_requires_one_to_predict(fit_function):
    X, y = simulate_problem(6, "binomial")
    fit = fit_function(X, y, offset=0.1 * X[:, 0])
    with pytest.raises(ValueError, match="offset"):
        fit.predict(X)
    assert_allclose(fit.predict_linear(X, offset=X[:, 1]), fit.intercept + X @ fit.coef + X[:, 1])


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_predict_accepts_any_number_of_rows(fit_function):
    X, y = simulate_problem(7, "binomial", n_rows=5000)
    fit = fit_function(X, y)
    for n_rows in [0, 1, 7, 257]:
        assert_allclose(fit.predict(X[:n_rows]), fit.predict(X)[:n_rows], rtol=1e-13, strict=True)
    assert_allclose(fit.predict(X[:2].tolist()), fit.predict(X)[:2], rtol=1e-13)


@pytest.mark.parametrize("fit_function", FIT_FUNCTIONS)
def test_predict_rejects_invalid_input(fit_function):
    X, y = simulate_problem(8, "binomial")
    fit = fit_function(X, y)
    with pytest.raises(ValueError, match="columns"):
        fit.predict(X[:, :2])
    with pytest.raises(ValueError, match="unseen"):
        fit.predict(X, unseen="ignore")
    X[44, 2] = np.inf
    with pytest.raises(ValueError, match=r"x2.*row 44"):
        fit.predict(X)


def test_probabilities_stay_between_zero_and_one_far_from_the_data():
    X, y = simulate_problem(9, "binomial", n_columns=1)
    for link in ["logit", "probit", "cloglog"]:
        assert_array_equal(fr.glm(X, y, family="binomial", link=link).predict([-1e30, 1e30]), [0, 1])


def test_invalid_arguments_raise_value_error():
    X, y = simulate_problem(10, "binomial")
    linear, logistic = fr.ols(X, y), fr.logistic(X, y)
    for invalid_call, message in [
        (lambda: linear.conf_int(95), "level"),
        (lambda: linear.predict_interval(X, level=0), "level"),
        (lambda: linear.predict_interval(X, kind="tolerance"), "kind"),
        (lambda: linear.residuals(X, y, kind="working"), "kind"),
        (lambda: linear.residuals(X, y[1:]), "rows"),
        (lambda: linear.residuals(X, np.c_[y, y]), r"\by\b"),
        (lambda: linear.predict_class(X), "binomial"),
        (lambda: logistic.predict_interval(X, kind="prediction"), "confidence"),
        (lambda: logistic.residuals(X, y + 1, kind="deviance"), r"\by\b.*row"),
    ]:
        with pytest.raises(ValueError, match=message):
            invalid_call()


def test_response_residuals_check_the_weights_that_they_do_not_use():
    X, y = simulate_problem(1, n_rows=30)
    fit = fr.ols(X, y)
    assert_allclose(fit.residuals(X, y, weights=np.arange(30) % 2), y - fit.predict(X))
    with pytest.raises(ValueError, match="weights has 5 rows"):
        fit.residuals(X, y, weights=np.ones(5))
