"""Seeded regression problems, and the settings that keep property tests repeatable."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles

# Hypothesis mixes the integer literals of the imported source into its draws, but only those of 100 or more.
# A seed is therefore drawn as four base-100 digits, which no edit of that source can change.
SEEDS = st.tuples(*[st.integers(0, 99)] * 4).map(
    lambda digits: sum(digit * 100**power for power, digit in enumerate(digits))
)
# The shape is theta or the power, as in `oracles.fit_glm`.
FAMILIES = {
    "gaussian": None,
    "binomial": None,
    "poisson": None,
    "gamma": None,
    "inverse_gaussian": None,
    "negative_binomial": 2.5,
    "tweedie": 1.5,
}
DEFAULT_LINKS = dict.fromkeys(FAMILIES, "log") | {"gaussian": "identity", "binomial": "logit"}
MODELS = [
    *DEFAULT_LINKS.items(),
    ("gaussian", "log"),
    ("gaussian", "inverse"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("poisson", "identity"),
    ("gamma", "identity"),
    ("gamma", "inverse"),
    ("inverse_gaussian", "inverse_squared"),
]


def make_deterministic_settings(max_examples):
    """Hypothesis settings that draw the same `max_examples` examples on every run."""
    return settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def make_family_argument(family, shape=None):
    """Convert the `family` and `shape` of `oracles.fit_glm` to fastreg's `family` argument."""
    family_class = {"negative_binomial": fr.NegativeBinomial, "tweedie": fr.Tweedie}.get(family)
    return family_class(FAMILIES[family] if shape is None else shape) if family_class else family


def simulate_outcomes(rng, signal, family, link=None):
    """Outcomes whose mean follows `signal` and stays well inside the family's domain."""
    link = link or DEFAULT_LINKS[family]
    if family == "binomial":
        return (rng.random(len(signal)) < oracles.LINKS[link][1](signal - 0.3)) * 1.0
    if (family, link) == ("gaussian", "identity"):
        return 1 + signal + rng.normal(size=len(signal))
    mean = np.exp(1.5 + (signal if link == "log" else 0.4 * np.tanh(signal)))
    if family in ("poisson", "negative_binomial"):
        return rng.poisson(mean) + float(link != "log")
    amounts = rng.gamma(12, mean / 12)
    return amounts * rng.poisson(1.5, len(mean)) if family == "tweedie" else amounts


def simulate_problem(seed, family="gaussian", link=None, n_rows=120, n_columns=3):
    """A well-conditioned problem with correlated columns."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n_rows, n_columns))
    X = Z + 0.5 * Z[:, :1] + np.arange(n_columns)
    return X, simulate_outcomes(
        rng, Z @ (0.5 * np.cos(np.arange(n_columns))) / np.sqrt(n_columns), family, link
    )


def make_conditioned_matrix(rng, n_rows, n_columns, condition):
    """Columns of unit scale with the given condition number, and a well-conditioned basis of their span."""
    basis = np.linalg.qr(rng.normal(size=(n_rows, n_columns)))[0] * np.sqrt(n_rows)
    rotation = np.linalg.qr(rng.normal(size=(n_columns, n_columns)))[0]
    return basis * np.geomspace(1, 1 / condition, n_columns) @ rotation, basis


def fit_model(X, y, family, link=None, **options):
    """`fr.glm` with the family named as in `FAMILIES`."""
    return fr.glm(X, y, family=make_family_argument(family), link=link, **options)


def fit_reference_model(X, y, family, link=None, **options):
    """`oracles.fit_glm` with the family named as in `FAMILIES`."""
    return oracles.fit_glm(X, y, family, link, shape=FAMILIES[family], **options)


def assert_same_fit(fit, expected, rtol=1e-7):
    """Check that two fits report the same estimates, errors and statistics."""
    assert_allclose(fit.params, expected.params, rtol=rtol, atol=1e-2 * rtol)
    names = "std_errors n_obs rank df_resid deviance null_deviance dispersion loglik aic bic"
    for name in names.split():
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=rtol, err_msg=name)
