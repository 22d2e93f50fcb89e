"""A GLM with absorbed effects equals the one with dummies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fastreg as fr
from tests.support import oracles, panels

# The family of the oracle, its link and its shape.
MODELS = [
    ("poisson", "log", None),
    ("binomial", "logit", None),
    ("binomial", "probit", None),
    ("binomial", "cloglog", None),
    ("gamma", "log", None),
    ("gamma", "inverse", None),
    ("gamma", "identity", None),
    ("gaussian", "log", None),
    ("inverse_gaussian", "log", None),
    ("negative_binomial", "log", 2.0),
    ("tweedie", "log", 1.5),
]


def make_problem(seed, structure, family):
    rng = np.random.default_rng(seed)
    factors = panels.make_factors(rng, structure, 7, 12)
    X = panels.draw_effects(rng, factors, 2) + rng.normal(size=(84, 2))
    eta = 0.1 * X[:, 0] + 0.2 * panels.draw_effects(rng, factors, 1)[:, 0]
    if family == "binomial":
        return rng, factors, X, rng.binomial(3, expit(eta)) / 3
    if family in ("poisson", "negative_binomial", "tweedie"):
        return rng, factors, X, rng.poisson(np.exp(eta + 0.5 * rng.normal(size=84) + 1)) * 1.0
    return rng, factors, X, np.exp(eta) * rng.gamma(20, 1 / 20, 84)


@pytest.mark.parametrize(("family", "link", "shape"), MODELS)
@pytest.mark.parametrize(("structure", "cov_type"), [("disconnected", "classical"), ("mixed", "HC1")])
def test_equals_dummy_regression(family, link, shape, structure, cov_type):
    rng, factors, X, y = make_problem(1, structure, family)
    options = {"link": link, "weights": rng.uniform(0.5, 2, len(y)), "offset": rng.uniform(0, 0.1, len(y))}
    family_argument = (
        {"negative_binomial": fr.NegativeBinomial, "tweedie": fr.Tweedie}[family](shape) if shape else family
    )
    fit = fr.glm(X, y, family=family_argument, absorb=factors, cov_type=cov_type, **options)
    expected = panels.fit_dummy_regression(
        X, y, factors, family=family, shape=shape, cov_type=cov_type, **options
    )
    oracles.assert_glm(fit.params, fit.std_errors, panels.select_slopes(expected, 2))
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)
    assert_allclose(fit.predict(X, absorb=factors, offset=options["offset"]), expected.fitted, rtol=1e-7)


def test_statistics_equal_those_of_dummies():
    _, factors, X, y = make_problem(2, "three factors", "poisson")
    fit = fr.glm(X, y, family="poisson", absorb=factors)
    with pytest.warns(fr.CollinearityWarning):
        expected = fr.glm(np.c_[X, panels.build_dummies(factors)], y, family="poisson")
    for name in ("n_obs", "df_resid", "loglik", "aic", "bic", "null_deviance", "pearson_chi2"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-6, err_msg=name)
    restarted = fr.glm(X, y, family="poisson", absorb=factors, start=fit.params)
    assert_allclose(restarted.params, fit.params, rtol=1e-8)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_perfectly_fitted_levels_are_removed(family):
    rng = np.random.default_rng(3)
    factors = {"worker": rng.integers(0, 40, 120), "year": rng.integers(0, 3, 120)}
    X, y = rng.normal(size=(120, 1)), rng.binomial(1, 0.4, 120) * 1.0
    rows = panels.find_informative_rows(factors, [y == 0, y == 1][: 1 + (family == "binomial")])
    fit = fr.glm(X, y, family=family, absorb=factors, cov_type="HC1")
    assert (fit.n_obs, fit.removed_row_count) == (rows.sum(), (~rows).sum())
    expected = panels.fit_dummy_regression(X, y, factors, rows, family, cov_type="HC1")
    oracles.assert_glm(fit.params, fit.std_errors, panels.select_slopes(expected, 1))


def test_aliased_and_ill_conditioned_columns():
    rng, factors, X, y = make_problem(4, "mixed", "poisson")
    kept = np.c_[X[:, 0], rng.uniform(1990, 2020, (len(y), 1)) ** [1, 2, 3]]
    columns = np.c_[panels.draw_effects(rng, factors, 1), kept]
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.glm(columns, y, family="poisson", absorb=factors, cov_type="HC0")
    assert fit.aliased == ("x0",)
    expected = panels.fit_dummy_regression(kept, y, factors, family="poisson", cov_type="HC0")
    oracles.assert_glm(fit.params[1:], fit.std_errors[1:], panels.select_slopes(expected, 4))
    assert_allclose(fit.predict(columns, absorb=factors), expected.fitted, rtol=1e-7)
    with pytest.raises(ValueError, match="'x0' was aliased"):
        fit.predict(columns + 1, absorb=factors)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("adds_effects", [False, True])
def test_separation_by_a_column_is_found(family, adds_effects):
    rng, factors, X, y = make_problem(5, "mixed", family)
    is_separated = (y == 0) & (np.cumsum(y == 0) <= 3)
    column = is_separated * rng.uniform(0.1, 3, len(y)) + adds_effects * (factors["worker"] - factors["firm"])
    with pytest.warns(fr.SeparationWarning):
        fit = fr.glm(np.c_[X, column], y, family=family, absorb=factors, cov_type="HC0")
    assert (fit.separated, fit.params[2], fit.n_obs) == (("x2",), -np.inf, len(y))
    expected = panels.fit_dummy_regression(X, y, factors, ~is_separated, family, cov_type="HC0")
    oracles.assert_glm(fit.params[:2], fit.std_errors[:2], panels.select_slopes(expected, 2))
    predictions = fit.predict(np.c_[X, column], absorb=factors)
    assert not predictions[is_separated].any()
    assert_allclose(predictions[~is_separated], expected.fitted, rtol=1e-7)


def test_separation_by_two_factors_is_found():
    _, factors, X, y = make_problem(6, "chain", "poisson")
    is_separated = (factors["worker"] == 3) & (factors["firm"] == 3)
    y[is_separated] = 0
    fit = fr.glm(X, y, family="poisson", absorb=factors)
    expected = panels.fit_dummy_regression(X, y, factors, ~is_separated, "poisson")
    oracles.assert_glm(fit.params, fit.std_errors, panels.select_slopes(expected, 2))
    assert not fit.predict(X, absorb=factors)[is_separated].any()


def test_complete_separation_raises():
    _, factors, X, _ = make_problem(7, "one factor", "binomial")
    with pytest.raises(fr.SeparationError):
        fr.logistic(X, X[:, 0] > 0, absorb=factors)


def test_result_does_not_depend_on_the_thread_count():
    rng = np.random.default_rng(8)
    factors = {"worker": rng.integers(0, 3000, 40_000), "firm": rng.integers(0, 300, 40_000)}
    X, y = rng.normal(size=(40_000, 3)), rng.poisson(1, 40_000)
    serial, parallel = (fr.glm(X, y, family="poisson", absorb=factors, threads=n) for n in (1, 3))
    assert_array_equal([serial.params, serial.std_errors], [parallel.params, parallel.std_errors])


def test_failures_raise():
    _, factors, X, y = make_problem(9, "mixed", "poisson")
    with pytest.raises(fr.ConvergenceError, match="max_iter=2") as failure:
        fr.glm(X, y, family="poisson", absorb=factors, max_iter=2)
    assert np.isfinite(failure.value.fit.predict(X, absorb=factors)).all()
    with pytest.raises(ValueError, match="l2"):
        fr.glm(X, y, family="poisson", absorb=factors, l2=1.0)
    with pytest.raises(ValueError, match="firth"):
        fr.logistic(X, y > 2, absorb=factors, firth=True)
    for column, value in [(y, -1), (X[:, 0], np.nan)]:
        for worker in (factors["worker"], np.r_[99, factors["worker"][1:]]):
            original, column[0] = column[0], value
            with pytest.raises(ValueError, match="row 0"):
                fr.glm(X, y, family="poisson", absorb=worker)
            column[0] = original
