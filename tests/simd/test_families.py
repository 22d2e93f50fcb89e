"""Each family's deviance and its derivatives, with each link, against the definitions in mpmath."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.table import Table
from fastreg._model.families import Family
from tests.simd.support import compute_row_terms, run_pass

# Each gives mu, 1 - mu, mu' and mu''.
LINKS = {
    "identity": lambda e: (e, 1 - e, 1, 0),
    "log": lambda e: (mp.exp(e), -mp.expm1(e), mp.exp(e), mp.exp(e)),
    "logit": lambda e: (p := 1 / (1 + mp.exp(-e)), q := 1 / (1 + mp.exp(e)), p * q, p * q * (q - p)),
    "probit": lambda e: (mp.ncdf(e), mp.ncdf(-e), mp.npdf(e), -e * mp.npdf(e)),
    "cloglog": lambda e: (-mp.expm1(-(h := mp.exp(e))), q := mp.exp(-h), h * q, h * q * (1 - h)),
    "inverse": lambda e: (1 / e, 1 - 1 / e, -(e**-2), 2 * e**-3),
    "inverse_squared": lambda e: (e**-0.5, 1 - e**-0.5, -0.5 * e**-1.5, 0.75 * e**-2.5),
}
POWERS = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse_gaussian": 3}
FAMILIES = [
    *((name, 0.0) for name in ["binomial", *POWERS]),
    ("negative_binomial", 0.3),
    ("negative_binomial", 1e6),
    ("tweedie", 1.01),
    ("tweedie", 1.5),
    ("tweedie", 2.7),
]
PROBABILITY_ETAS = {
    "identity": [1e-30, 0.01, 0.45, 1 - 1e-12],
    "log": [-600, -30, -1, -1e-12],
    "logit": [-600, -40, -3, 0, 1e-9, 2, 40, 600],
    "probit": [-35, -9, -1, 0, 0.4, 4, 9, 35],
    "cloglog": [-600, -40, -2, 0, 1.5, 4, 6],
    "inverse": [1.001, 3, 1e30],
    "inverse_squared": [1.01, 3, 1e60],
}
POSITIVE_ETAS = {
    "identity": [1e-30, 0.2, 5, 1e30],
    "log": [-90, -20, -1, 0.1, 3, 20, 90],
    "logit": [-90, -3, 0.5, 30],
    "probit": [-12, -1, 0.5, 7],
    "cloglog": [-90, -2, 0.5, 3],
    "inverse": [1e-30, 0.2, 5, 1e30],
    "inverse_squared": [1e-40, 0.2, 5, 1e40],
}


def xlogy(x, y):
    return x * mp.log(y) if x else 0


def compute_variance_and_deviance(family, y, mu, one_minus_mu):
    """V, V' and half the deviance."""
    shape = mp.mpf(family.parameter)
    if family.name == "binomial":
        return mu * one_minus_mu, one_minus_mu - mu, xlogy(y, y / mu) + xlogy(1 - y, (1 - y) / one_minus_mu)
    if family.name == "negative_binomial":
        half_deviance = xlogy(y, y / mu) - (y + shape) * mp.log((y + shape) / (mu + shape))
        return mu + mu**2 / shape, 1 + 2 * mu / shape, half_deviance
    power = POWERS.get(family.name, shape)
    a, b = 1 - power, 2 - power
    if power == 1:
        half_deviance = xlogy(y, y / mu) - (y - mu)
    elif power == 2:
        half_deviance = y / mu - 1 - mp.log(y / mu)
    else:
        half_deviance = y**b / (a * b) - y * mu**a / a + mu**b / b
    return mu**power, power * mu ** (power - 1), half_deviance


@cache
def compute_exact_terms(family, y, eta):
    with mp.workdps(300):
        y = mp.mpf(y)
        mu, one_minus_mu, dmu, d2mu = LINKS[family.link](mp.mpf(eta))
        variance, dvariance, half_deviance = compute_variance_and_deviance(family, y, mu, one_minus_mu)
        residual, expected = y - mu, dmu**2 / variance
        parts = [expected, -residual * d2mu / variance, residual * expected * dvariance / variance]
        terms = {
            "deviance": 2 * half_deviance,
            "score": residual * dmu / variance,
            "expected": expected,
            "observed": sum(parts),
            "pearson": residual**2 / variance,
        }
        return {name: float(value) for name, value in terms.items()}, float(max(map(abs, parts)))


def list_outcomes(family):
    if family.name == "binomial":
        return [0.0, 0.3, 1.0]
    return [y for y in (0.0, 1e-8, 2.0, 1e12) if family.is_valid_outcome(np.array(y))]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("name", "parameter"), FAMILIES)
def test_row_terms_keep_their_relative_accuracy_in_the_tails(name, parameter, link):
    family = Family(name, link, parameter)
    for eta in (PROBABILITY_ETAS if name == "binomial" else POSITIVE_ETAS)[link]:
        for y in list_outcomes(family):
            expected, largest_part = compute_exact_terms(family, y, eta)
            for term, actual in compute_row_terms(family, y, eta).items():
                # The observed curvature is a difference, which may vanish where its parts do not.
                absolute_tolerance = 1e-14 * largest_part if term == "observed" else 0
                approximation = pytest.approx(expected[term], rel=1e-12, abs=absolute_tolerance)
                assert actual == approximation, f"the {term} at y = {y}, eta = {eta}"


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("eta", [-1e300, -1e4, 1e4, 1e300])
@pytest.mark.parametrize("y", [0, 1])
def test_a_saturated_row_gives_no_nan(link, eta, y):
    terms = compute_row_terms(Family("binomial", link), y, eta)
    assert not np.isnan([terms["deviance"], terms["score"], terms["expected"]]).any()
    assert (terms["deviance"] < 1e-290) == ((eta > 0) == y)


@pytest.mark.parametrize(
    ("name", "link", "eta"),
    [
        ("binomial", "identity", 1.5),
        ("binomial", "log", 0.1),
        ("poisson", "identity", -1),
        ("gamma", "inverse", -2),
    ],
)
def test_an_out_of_range_mean_has_infinite_deviance_unless_its_weight_is_zero(name, link, eta):
    assert compute_row_terms(Family(name, link), 1, eta)["deviance"] == np.inf
    assert set(compute_row_terms(Family(name, link), 1, eta, weight=0).values()) == {0}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n", [1, 7, 8, 9, 257, 1001])
@pytest.mark.parametrize("family", [Family("binomial", "logit"), Family("poisson", "log")], ids=str)
def test_sums_include_each_row_once_and_exclude_padding(family, n, weighted):
    rng = np.random.default_rng(n)
    eta, y = rng.choice([-30.0, -2.0, 0.5, 4.0], n), rng.choice([0.0, 1.0], n)
    weights = rng.choice([0, 0.5, 3], n) if weighted else np.ones(n)
    table = Table(n, [eta], [y], weights if weighted else None)
    actual = run_pass(table, ReductionKind.NEWTON, 2, family=family.code, vectors=np.array([[0.0, 1.0]]))
    rows = [compute_exact_terms(family, *row)[0] for row in zip(y, eta, strict=True)]
    deviance, score, expected = (
        weights * [row[term] for row in rows] for term in ("deviance", "score", "expected")
    )
    A = np.c_[np.ones(n), eta]
    assert_allclose(actual.totals[SumStatistic.DEVIANCE], deviance.sum(), rtol=1e-13)
    assert_allclose(actual.gradient, score @ A, rtol=1e-12)
    assert_allclose(actual.matrix, (A.T * expected) @ A, rtol=1e-12)
