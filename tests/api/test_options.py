"""Invalid options and incompatible combinations raise an error that names them."""

import pickle

import numpy as np
import pytest

import fastreg as fr
from tests.support.problems import simulate_problem

X, Y = simulate_problem(1, "binomial")
CLUSTERS = np.arange(len(Y)) % 9
INVALID_SHARED = [
    {"l2": -1},
    {"l2": np.nan},
    {"l2": np.inf},
    {"l2": "1"},
    {"missing": "ignore"},
    {"weight_kind": "analytic", "weights": Y + 1},
    {"weights": np.ones(7)},
    {"weights": np.ones((len(Y), 2))},
    {"offset": np.ones(7)},
    {"offset": np.nan},
    {"threads": 0},
    {"threads": 1.5},
    {"intercept": "no"},
]
INVALID_COVARIANCE = [
    {"cov_type": "HC4"},
    {"cov_type": "HC1", "l2": 1},
    {"clusters": CLUSTERS, "l2": 1},
    {"clusters": CLUSTERS, "cov_type": "HC3"},
    {"clusters": CLUSTERS[1:]},
]
INVALID_ITERATIVE = [
    {"tol": -1},
    {"tol": np.nan},
    {"max_iter": 0},
    {"max_iter": 2.5},
    {"link": "sqrt"},
    {"family": "normal"},
]
INVALID_GLM = [
    {"start": [0, 0]},
    {"start": [0, 0, 0, np.nan]},
    {"start": [-1, 0, 0, 0], "family": "poisson", "link": "identity"},
    {"dispersion": "deviance"},
    {"dispersion": 2.0, "cov_type": "HC0"},
    {"firth": True, "link": "probit"},
    {"firth": True, "family": "poisson"},
    {"firth": True, "l2": 1},
    {"firth": True, "cov_type": "HC0"},
]
INVALID_DESCENT = [
    {"learning_rate": 0},
    {"learning_rate": np.inf},
    {"batch_size": 0},
    {"batch_size": 0.5},
    {"seed": "a", "batch_size": 10},
    {"cov_type": "HC1"},
    {"clusters": CLUSTERS},
]


def assert_rejected(function, options, **defaults):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        function(X, Y, **defaults | options)


@pytest.mark.parametrize("options", INVALID_SHARED + INVALID_COVARIANCE, ids="+".join)
def test_ols_rejects_invalid_options(options):
    assert_rejected(fr.ols, options)


@pytest.mark.parametrize(
    "options", INVALID_SHARED + INVALID_COVARIANCE + INVALID_ITERATIVE + INVALID_GLM, ids="+".join
)
def test_glm_rejects_invalid_options(options):
    assert_rejected(fr.glm, options, family="binomial")


@pytest.mark.parametrize("options", INVALID_SHARED + INVALID_ITERATIVE + INVALID_DESCENT, ids="+".join)
def test_gradient_descent_rejects_invalid_options(options):
    assert_rejected(fr.gradient_descent, options)


@pytest.mark.parametrize("theta", [0, -1, np.nan, np.inf])
def test_theta_must_be_positive(theta):
    with pytest.raises(ValueError, match="theta"):
        fr.NegativeBinomial(theta)


@pytest.mark.parametrize("power", [0.5, np.nan, np.inf])
def test_tweedie_needs_a_power_that_has_a_distribution(power):
    with pytest.raises(ValueError, match="power"):
        fr.Tweedie(power)


@pytest.mark.parametrize("function", [fr.logistic, fr.gradient_descent])
def test_only_least_squares_takes_several_targets(function):
    with pytest.raises(ValueError, match=r"\by\b"):
        function(X, np.c_[Y, Y])


@pytest.mark.parametrize("function", [fr.ols, fr.logistic, fr.gradient_descent])
@pytest.mark.parametrize(
    "invalid_X, invalid_y, error",
    [
        (X[:0], Y[:0], ValueError),
        (X, Y[:-1], ValueError),
        (X[:, :, None], Y, ValueError),
        (X, np.empty((len(Y), 0)), ValueError),
        ([[1, 2], [3]], [0, 1], ValueError),
        (X + 0j, Y, TypeError),
        (X, Y.astype(str), TypeError),
        (X, None, TypeError),
        (3.0, Y, TypeError),
    ],
)
def test_invalid_shapes_and_types_are_rejected(function, invalid_X, invalid_y, error):
    with pytest.raises(error, match=r"\b(X|y|rows)\b"):
        function(invalid_X, invalid_y)


@pytest.mark.parametrize("function", [fr.ols, fr.logistic, fr.gradient_descent])
def test_a_model_may_be_an_offset_alone(function):
    fit = function(X[:, :0], Y, intercept=False, offset=X[:, 0])
    eta = X[:, 0]
    deviances = 2 * np.logaddexp(0, np.where(Y, -eta, eta)) if function is fr.logistic else (Y - eta) ** 2
    assert fit.params.shape == (0,) and fit.deviance == pytest.approx(deviances.sum(), rel=1e-12)
    assert "Rank: 0" in str(fit.summary())


@pytest.mark.parametrize("function", [fr.ols, fr.logistic, lambda X, y: fr.correlation(X)])
def test_a_design_too_wide_for_memory_is_rejected_with_its_size(function):
    with pytest.raises(ValueError, match=r"3,000,000.*[GT]B"):
        function(np.broadcast_to(1.0, (4, 3_000_000)), np.array([0, 1, 0, 1]))


def test_options_equal_to_cached_options_are_still_type_checked():
    X, y = simulate_problem(0, "binomial", n_rows=50, n_columns=2)
    fr.logistic(X, y, max_iter=50, intercept=True, l2=1.0)
    for name, value in [("max_iter", 50.0), ("intercept", 1), ("l2", True), ("l2", [1.0])]:
        with pytest.raises(TypeError, match=f"{name} must be"):
            fr.logistic(X, y, **{"max_iter": 50, "intercept": True, "l2": 1.0, name: value})


def test_a_convergence_error_keeps_its_fit_when_pickled():
    with pytest.raises(fr.ConvergenceError) as caught:
        fr.logistic(X, Y, max_iter=1)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert str(restored) == str(caught.value) and (restored.fit.params == caught.value.fit.params).all()


def test_families_are_immutable_and_compare_by_value():
    family = fr.Tweedie(1.5)
    assert {family, pickle.loads(pickle.dumps(family))} == {fr.Tweedie(power=1.5)}
    assert family != fr.NegativeBinomial(1.5) and repr(family) == "Tweedie(power=1.5)"
    with pytest.raises(AttributeError):
        family.power = 0.5


@pytest.mark.parametrize("progress", [None, 0, 1])
def test_a_single_fit_takes_any_truth_value_for_progress(progress):
    assert (fr.logistic(X, Y, progress=progress).params == fr.logistic(X, Y).params).all()
