"""Counts and offsets beyond 2^31 do not overflow."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support.subprocesses import linux_only

pytestmark = [linux_only, pytest.mark.whole_process]


def map_zero_pages(shape):
    """Return zeros that use no physical memory until they are written."""
    return np.ndarray(shape, np.int8, mmap.mmap(-1, int(np.prod(shape)), mmap.MAP_PRIVATE))


def test_more_than_two_billion_elements():
    n_rows, width = 2**27 + 1000, 16
    X, y, rng = map_zero_pages((n_rows, width)), map_zero_pages(n_rows), np.random.default_rng(0)
    rows = np.r_[:500, n_rows - 500 : n_rows]
    X[rows], y[rows] = rng.integers(-99, 99, (1000, width)), rng.integers(-99, 99, 1000)
    A = np.c_[np.ones(1000), X[rows]]
    gram = A.T @ A
    gram[0, 0] = n_rows
    fit = fr.ols(X, y)
    assert fit.n_obs == n_rows
    assert_allclose(fit.params, np.linalg.solve(gram, A.T @ y[rows]), rtol=1e-10)


def test_more_than_two_billion_rows():
    n_rows = 2**31 + 1000
    x = map_zero_pages(n_rows)
    x[[0, 2**31 - 1, 2**31, -1]] = [1, 2, 3, 4]
    assert_allclose(fr.covariance(x), (30 - 10**2 / n_rows) / (n_rows - 1), rtol=1e-12)
