"""Simulated data for batches, and the comparison of each group or window with a single fit."""

import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr


def simulate_data(n_rows, width=3, family="gaussian", seed=0):
    """Correlated columns of mixed scales and offsets, and an outcome."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((n_rows, width)) + rng.standard_normal((n_rows, 1))
    eta = Z @ rng.uniform(-0.8, 0.8, width) / np.sqrt(max(width, 1))
    y = {
        "gaussian": lambda: 3 + eta + rng.standard_normal(n_rows),
        "binomial": lambda: 1.0 * (eta > rng.logistic(size=n_rows)),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(1 + eta / 2)),
        "gamma": lambda: rng.gamma(3.0, np.exp(eta / 2)),
    }[family]()
    return (Z + rng.uniform(-5, 5, width)) * 10 ** rng.uniform(-2, 3, width), y


def simulate_times(rng, n_rows):
    """Non-decreasing integers with a mean step near 1, and with ties, bursts and gaps."""
    burst_rows = rng.choice([1, 1, 4, 50, 200])
    steps = rng.poisson(burst_rows, n_rows) * (rng.random(n_rows) < 1 / burst_rows)
    return (steps + 500 * (rng.random(n_rows) < 0.001)).cumsum()


def draw_window_options(rng, X, y):
    """Return y, random options of `rolling`, and the mask of active rows. This may put NaN into X."""
    n_rows = len(y)
    options, is_active = {"intercept": bool(rng.random() < 0.8)}, np.ones(n_rows, bool)
    if rng.random() < 0.5:
        options["weights"] = rng.integers(0, 4, n_rows)
        options["weight_kind"] = rng.choice(["precision", "frequency"]).item()
        is_active = options["weights"] > 0
    if rng.random() < 0.5:
        is_missing = (rng.random(n_rows) < 0.2) | (np.arange(n_rows) % 400 > 250)
        X[is_missing, -1], options["missing"] = np.nan, "drop"
        is_active &= ~is_missing
    if rng.random() < 0.3:
        options["offset"] = rng.normal(50, 1, n_rows)
    if rng.random() < 0.2:
        options["l2"] = 2.5
    if rng.random() < 0.2:
        y = np.c_[y, rng.standard_normal(n_rows)]
    return y, options, is_active


def fit_single(X, y, rows, **options):
    """Run `ols` or `glm` on `rows` of X, y and every array in `options`."""
    options = {
        name: value[rows] if isinstance(value, np.ndarray) else value for name, value in options.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return (fr.glm if "family" in options else fr.ols)(X[rows], y[rows], **options)


def assert_matches_single_fit(fits, index, fit, rtol=1e-8):
    assert fits.n_obs[index] == fit.n_obs
    assert fits.df_resid[index] == fit.df_resid
    assert_allclose(fits.params[index], fit.params, rtol=100 * rtol)
    if fit.df_resid > 0:
        assert_allclose(fits.deviance[index], fit.deviance, rtol=rtol)
        if fit.has_errors:
            assert_allclose(fits.std_errors[index], fit.std_errors, rtol=rtol)
    if (fit.family, fit.link) == ("gaussian", "identity"):
        assert_allclose(fits.r2[index], fit.r2, rtol=rtol, atol=1e-12)
        assert_allclose(fits.sigma[index], fit.sigma, rtol=rtol)


def assert_bitwise_equal(actual, expected):
    for name in ("params", "std_errors", "deviance", "n_obs", "status"):
        assert_array_equal(getattr(actual, name), getattr(expected, name))
