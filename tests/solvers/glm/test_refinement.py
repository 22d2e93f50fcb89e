"""A weak penalty on nearly dependent columns gives accurate slopes on every path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from fastreg.sklearn import LogisticRegression
from tests.support import oracles
from tests.support.problems import simulate_outcomes


def generate_proportional_columns(rng, n_rows):
    """Columns of which two differ from proportional only by rounding, and the signal that they carry."""
    x = rng.normal(5e4, 1e4, n_rows)
    return np.c_[x, 3 * x, rng.normal(size=n_rows)], (x - 5e4) / 1e4


def assert_accurate_slopes(slopes, expected):
    assert_allclose(slopes, expected, rtol=0, atol=1e-8 * np.abs(expected).max())


@pytest.mark.parametrize("l2", [1e-2, 1e-6, 1e-9])
@pytest.mark.parametrize(
    "family, link", [("binomial", "logit"), ("binomial", "probit"), ("poisson", "log"), ("gamma", "log")]
)
def test_glms_in_memory_on_streams_and_in_groups(family, link, l2):
    rng = np.random.default_rng(0)
    X, signal = generate_proportional_columns(rng, 100)
    y, weights = simulate_outcomes(rng, 0.5 * signal, family, link), rng.uniform(0.5, 2, 100)
    expected = oracles.fit_glm(X, y, family, link, l2=l2, weights=weights).params[1:]
    options = {"family": family, "link": link, "l2": l2}
    table = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": y, "w": weights}
    chunks = fr.Chunks(
        lambda: ({name: v[i : i + 30] for name, v in table.items()} for i in range(0, 100, 30))
    )
    assert_accurate_slopes(fr.glm(X, y, weights=weights, **options).params[1:], expected)
    assert_accurate_slopes(fr.glm(list("abc"), "y", data=chunks, weights="w", **options).params[1:], expected)
    groups = fr.grouped(
        np.r_[X, X], np.r_[y, y], np.arange(200) // 100, weights=np.tile(weights, 2), **options
    )
    assert_accurate_slopes(groups.params[1, 1:], expected)


def generate_sparse_columns(rng, n_rows):
    """The proportional columns, zeroed in most rows, and the indicators of 12 levels."""
    X, signal = generate_proportional_columns(rng, n_rows)
    is_stored = rng.random(n_rows) < 0.3
    return np.c_[X[:, :2] * is_stored[:, None], np.eye(12)[np.arange(n_rows) % 12]], signal * is_stored


def test_sparse_columns_in_several_blocks():
    rng = np.random.default_rng(1)
    X, signal = generate_sparse_columns(rng, 240)
    y = simulate_outcomes(rng, signal, "binomial")
    expected = oracles.fit_glm(X, y, l2=1e-6).params[1:]
    fit = fr.logistic(sparse.csr_array(np.tile(X, (64, 1))), np.tile(y, 64), l2=64e-6)
    assert_accurate_slopes(fit.params[1:], expected)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("l2", [1e-2, 1e-6])
def test_multinomial_slopes(l2, is_sparse):
    rng = np.random.default_rng(2)
    X, signal = (generate_sparse_columns if is_sparse else generate_proportional_columns)(rng, 240)
    y = np.argmax(np.outer(signal, [-1, 0, 1]) + rng.gumbel(size=(240, 3)), axis=1)
    model = LogisticRegression(alpha=l2).fit(sparse.csr_array(X) if is_sparse else X, y)
    assert_accurate_slopes(model.coef_.T, oracles.fit_multinomial(X, y, l2)[1:])
