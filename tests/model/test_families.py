"""GLM families and links, their valid outcomes, starting values and convergence."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    DEFAULT_LINKS,
    FAMILIES,
    MODELS,
    assert_same_fit,
    fit_model,
    fit_reference_model,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("family, link", MODELS)
def test_fit_and_predictions_are_the_maximum_likelihood_ones(family, link):
    X, y = simulate_problem(1, family, link, n_rows=301, n_columns=5)
    fit, expected = fit_model(X, y, family, link), fit_reference_model(X, y, family, link)
    oracles.assert_glm(fit.params, fit.std_errors, expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)
    assert_allclose(fit.predict(X), expected.fitted, rtol=1e-6)
    assert_allclose(fit.predict_linear(X), fit.intercept + X @ fit.coef, rtol=1e-12, atol=1e-14)
    assert fit.n_iter < 15


@pytest.mark.parametrize("family", FAMILIES)
def test_default_link(family):
    X, y = simulate_problem(2, family)
    assert_array_equal(fit_model(X, y, family).params, fit_model(X, y, family, DEFAULT_LINKS[family]).params)


@pytest.mark.parametrize(
    "power, family", [(0, "gaussian"), (1, "poisson"), (2, "gamma"), (3, "inverse_gaussian")]
)
def test_integer_tweedie_powers_are_the_named_families(power, family):
    X, y = simulate_problem(3, "gamma")
    fit = fr.glm(X, y, family=fr.Tweedie(power))
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(X, y, family, "log", dispersion="pearson"))


@pytest.mark.parametrize("power, family", [(1 + 1e-9, "poisson"), (2 - 1e-9, "gamma"), (2 + 1e-9, "gamma")])
def test_tweedie_is_continuous_in_its_power(power, family):
    X, y = simulate_problem(4, "gamma")
    fit, expected = fr.glm(X, y, family=fr.Tweedie(power)), oracles.fit_glm(X, y, family)
    assert_allclose([*fit.params, fit.deviance], [*expected.params, expected.deviance], rtol=1e-6)


def test_a_huge_theta_is_poisson():
    X, y = simulate_problem(5, "poisson")
    assert_same_fit(fr.glm(X, y, family=fr.NegativeBinomial(1e12)), fr.glm(X, y, family="poisson"))


@pytest.mark.parametrize(
    "family, value",
    [
        ("binomial", 2),
        ("binomial", -1e-9),
        ("poisson", -1),
        ("gamma", 0),
        ("inverse_gaussian", -2),
        ("negative_binomial", -1),
        ("tweedie", -0.5),
    ],
)
def test_outcomes_outside_the_family_range_raise_with_the_row_index(family, value):
    X, y = simulate_problem(6, family, n_rows=700)
    y[[613, 650]] = value
    with pytest.raises(ValueError, match=r"\by\b.*row 613"):
        fit_model(X, y, family)


def test_a_link_whose_range_excludes_the_outcomes_raises():
    with pytest.raises(ValueError, match=r"logit link.*below 1"):
        fr.glm(*simulate_problem(6, "poisson"), family="poisson", link="logit")


def test_logistic_accepts_booleans_and_classifies():
    X, y = simulate_problem(7, "binomial")
    fit = fr.logistic(X, y > 0)
    assert_same_fit(fit, fr.glm(X, y, family="binomial"))
    assert_array_equal(fit.predict_class(X), oracles.fit_glm(X, y).fitted > 0.5)


def test_proportions_with_trials_equal_the_bernoulli_rows():
    X = simulate_problem(8, n_rows=30)[0]
    trials, successes = 3 + np.arange(30) % 4, np.arange(30) % 3
    y = np.concatenate([np.arange(m) < k for m, k in zip(trials, successes, strict=True)])
    fit = fr.logistic(X, successes / trials, weights=trials)
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(np.repeat(X, trials, axis=0), y))
    assert_allclose(fit.loglik, stats.binom.logpmf(successes, trials, fit.predict(X)).sum(), rtol=1e-10)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_fractional_counts_fit_but_have_no_likelihood(family):
    X, y = simulate_problem(9, family)
    fit = fit_model(X, 0.7 * y, family)
    oracles.assert_glm(fit.params, fit.std_errors, fit_reference_model(X, 0.7 * y, family))
    assert np.isnan([fit.loglik, fit.aic, fit.bic]).all()


def test_large_counts_have_an_accurate_deviance_and_likelihood():
    X = simulate_problem(10)[0]
    y = np.random.default_rng(10).poisson(np.exp(20 + 0.1 * X[:, 0]))
    fit, mp = fr.glm(X, y, family="poisson"), oracles.mp
    rows = [(mp.mpf(int(count)), mp.mpf(mean)) for count, mean in zip(y, fit.predict(X), strict=True)]
    assert_allclose(fit.deviance, float(2 * sum(k * mp.log(k / m) - k + m for k, m in rows)), rtol=1e-6)
    assert_allclose(
        fit.loglik, float(sum(k * mp.log(m) - m - mp.loggamma(k + 1) for k, m in rows)), rtol=1e-6
    )


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("level, spread", [(0.01, 1), (1, 1), (1e4, 1), (1e4, 1e-2), (1e9, 1e-4)])
def test_null_deviance_of_outcomes_with_high_or_low_variance(family, level, spread):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(300, 2)), rng.uniform(0, 3, 300)
    y = level * np.exp(spread * rng.normal(size=300))
    mp = oracles.mp
    mean = mp.fdot(weights, y) / mp.fsum(weights)
    ratios = [value / mean for value in y]
    unit_deviances = [
        mean * (r * mp.log(r) - r + 1) if family == "poisson" else r - 1 - mp.log(r) for r in ratios
    ]
    actual = fit_model(X, y, family, weights=weights).null_deviance
    assert_allclose(actual, float(2 * mp.fdot(weights, unit_deviances)), rtol=1e-10)


@pytest.mark.parametrize("family, link", MODELS)
def test_null_deviance_includes_the_offset(family, link):
    X, y = simulate_problem(11, family, link)
    offset = np.linspace(0, 0.01 if link.startswith("inverse") else 1, len(y))
    null = fit_reference_model(X[:, :0], y, family, link, offset=offset)
    assert_allclose(fit_model(X, y, family, link, offset=offset).null_deviance, null.deviance, rtol=1e-9)


@pytest.mark.parametrize("family, link", MODELS)
def test_starting_at_the_optimum_converges_immediately(family, link):
    X, y = simulate_problem(12, family, link)
    expected = fit_reference_model(X, y, family, link)
    fit = fit_model(X, y, family, link, start=expected.params)
    oracles.assert_glm(fit.params, fit.std_errors, expected)
    assert fit.n_iter <= 2


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
@pytest.mark.parametrize("start", [[5, -3, 2, 1], [-30, 0, 0, 0], [0, 10, 10, 10]])
def test_a_distant_start_reaches_the_same_optimum(family, start):
    X, y = simulate_problem(13, family)
    fit = fit_model(X, y, family, start=start, max_iter=500)
    oracles.assert_glm(fit.params, fit.std_errors, fit_reference_model(X, y, family))


def test_reaching_max_iter_raises_with_the_last_iterate():
    X, y = simulate_problem(14, "binomial")
    with pytest.raises(fr.ConvergenceError, match="max_iter") as exc_info:
        fr.logistic(X, y, max_iter=1)
    last_iterate = pickle.loads(pickle.dumps(exc_info.value)).fit
    assert last_iterate.n_iter == 1 and np.isfinite(last_iterate.predict(X)).all()
    oracles.assert_glm(
        (fit := fr.logistic(X, y, start=last_iterate.params)).params, fit.std_errors, oracles.fit_glm(X, y)
    )


def test_a_looser_tolerance_stops_sooner():
    X, y = simulate_problem(15, "binomial")
    loose, tight = fr.logistic(X, y, tol=0.1), fr.logistic(X, y)
    assert loose.n_iter < tight.n_iter
    assert_allclose(loose.params, tight.params, atol=0.1)


def test_gaussian_log_link_accepts_outcomes_below_zero():
    X, y = simulate_problem(16, "gaussian", "log")
    fit = fr.glm(X, y - 3, family="gaussian", link="log")
    assert (y < 3).any()
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(X, y - 3, "gaussian", "log"))


def test_a_saturated_table_has_the_std_errors_of_its_rows_with_frequency_weights():
    by_trials = fr.logistic([0, 1], [3 / 10, 6 / 8], weights=[10, 8])
    assert by_trials.df_resid == 0
    assert_allclose(by_trials.std_errors, np.sqrt(np.cumsum([1 / 3 + 1 / 7, 1 / 6 + 1 / 2])), rtol=1e-6)
    by_outcome = fr.logistic([0, 0, 1, 1], [1, 0, 1, 0], weights=[3, 7, 6, 2], weight_kind="frequency")
    assert_allclose(by_outcome.params, by_trials.params, rtol=1e-8)
    assert_allclose(by_outcome.std_errors[1], np.sqrt(1 / 3 + 1 / 7 + 1 / 6 + 1 / 2), rtol=1e-6)
