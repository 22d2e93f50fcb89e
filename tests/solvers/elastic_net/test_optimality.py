"""Seeded fits over families, shapes, scales and correlations, against KKT conditions recomputed in NumPy."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from tests.support.kkt import assert_optimal
from tests.support.problems import DEFAULT_LINKS, MODELS, fit_model, simulate_outcomes


def draw_problem(rng, family, link, n_rows, width, density=1.0):
    """Return X, y and the options of a fit whose estimates are finite."""
    X = rng.normal(size=(n_rows, width)) + rng.choice([0, 1, 3]) * rng.normal(size=(n_rows, 1))
    X *= rng.random(X.shape) < density
    signal = X[:, :5] @ rng.normal(size=min(width, 5))
    y = simulate_outcomes(rng, 0.7 * signal / (signal.std() or 1), family, link)
    y[:2] = (0, 1) if family == "binomial" else y[:2] + 1
    if rng.random() < 0.3:
        X[:, rng.integers(width, size=2)] = X[:, rng.integers(width, size=2)]
        X[:, rng.integers(width)] = rng.choice([0, 1, 2.3])
    options = {"standardize": rng.random() < 0.4}
    has_any_eta = link == DEFAULT_LINKS[family] or family == "binomial"
    options["intercept"] = not has_any_eta or rng.random() < 0.8
    if rng.random() < 0.3:
        options["weights"] = np.append([1, 1], rng.choice([0, 0.1, 1, 7.5], n_rows - 2))
    if rng.random() < 0.3 and has_any_eta:
        options["offset"] = 0.3 * rng.normal(size=n_rows)
    if rng.random() < 0.3:
        options["penalty_factors"] = rng.choice([0.3, 1, 4], width)
        options["penalty_factors"][0] = n_rows < 100 or density < 1
    if rng.random() < 0.3:
        options["bounds"] = rng.choice([-np.inf, 0, -0.1], width), rng.choice([np.inf, np.inf, 0.1], width)
    max_score = abs(X.T @ (y - y.mean())).max() or 1
    strength = max_score * rng.choice([2, 0.5, 0.1, 0.02] if has_any_eta else [2, 0.5])
    options["l1"], options["l2"] = (
        strength * np.array([(1, 0), (1, 0), (1, 1), (1, 1e-4), (0, 1)])[rng.integers(5)]
    )
    if rng.random() < 0.3 and (options["standardize"] or options["l1"]) and has_any_eta:
        if options["intercept"] and density == 1:
            X += rng.choice([0, 1e4], width)
        X *= 10 ** rng.uniform(-3, 3 if options["standardize"] else 1, width)
    return X, y, options


def check_random_fit(rng, family, link, n_rows, width, density=1.0):
    X, y, options = draw_problem(rng, family, link, n_rows, width, density)
    fit = fit_model(X if density == 1 else scipy.sparse.csr_array(X), y, family, link, **options)
    statistics = assert_optimal(fit.params, X, y, family, link, **options)
    assert_allclose([fit.deviance, fit.pearson_chi2], statistics, rtol=1e-7, atol=1e-12 * fit.null_deviance)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_every_family_and_link(family, link):
    rng = np.random.default_rng(0)
    for _ in range(15):
        check_random_fit(rng, family, link, rng.integers(100, 300), rng.integers(1, 20))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
@pytest.mark.parametrize(
    ("n_rows", "width", "density"),
    [
        (15, 60, 1),
        (40, 500, 1),
        (20, 4500, 1),
        (300, 30, 0.2),
        (200, 900, 0.03),
        (100, 5000, 0.02),
        (20_000, 12, 1),
    ],
)
def test_shapes(family, n_rows, width, density):
    rng = np.random.default_rng(1)
    for _ in range(5):
        check_random_fit(rng, family, DEFAULT_LINKS[family], n_rows, width, density)
