"""Test data, chunked sources, and the comparison with an in-memory fit."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

pd = pytest.importorskip("pandas")


def make_shop_frame(seed=0, n_rows=240):
    """Sorted by shop with the reference level last, so that the chunks have different levels."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(50, 5, n_rows),
            "z": rng.gamma(2, 1, n_rows),
            "shop": np.sort(rng.choice(list("abcd"), n_rows))[::-1],
            "size": rng.choice(["large", "small"], n_rows),
            "w": rng.integers(0, 4, n_rows).astype(float),
            "o": rng.normal(0, 0.2, n_rows),
            "town": rng.choice([f"t{k}" for k in range(15)], n_rows),
        }
    )
    eta = 0.1 * (frame.x - 50) - 0.2 * frame.z + 0.5 * (frame.shop == "b")
    return frame.assign(
        y=eta + rng.normal(size=n_rows),
        hit=(rng.random(n_rows) < 1 / (1 + np.exp(-eta))).astype(int),
        count=rng.poisson(np.exp(eta + 1)),
        cost=rng.gamma(3, np.exp(eta)),
    )


def make_table_chunks(frame, split_indices=(1, 1, 30, 100, 170)):
    return fr.Chunks(
        lambda: (frame.iloc[start:stop] for start, stop in pairwise([0, *split_indices, len(frame)]))
    )


def make_array_chunks(*arrays, chunk_rows):
    starts = range(0, len(arrays[0]), chunk_rows)
    return fr.Chunks(lambda: (tuple(array[i : i + chunk_rows] for array in arrays) for i in starts))


class PassCounter:
    """Wraps a Chunks object and counts the passes over it."""

    def __init__(self, chunks):
        self.wrapped, self.n_passes = chunks, 0
        self.chunks = fr.Chunks(self._make_chunks)

    def _make_chunks(self):
        self.n_passes += 1
        return self.wrapped.make_chunks()


def assert_same_fit(fit, expected):
    for name in ("names", "target_names", "n_obs", "rank", "aliased", "separated", "has_errors", "cov_type"):
        assert getattr(fit, name) == getattr(expected, name), name
    is_least_squares = fit.method == "least squares"
    assert_allclose(
        fit.params,
        expected.params,
        rtol=1e-10 if is_least_squares else 1e-8,
        atol=1e-11 if is_least_squares else 1e-8,
    )
    for name in ("deviance", "null_deviance", "loglik"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-9, err_msg=name)
    if fit.has_errors:
        assert fit.test_df == expected.test_df
        assert_allclose(fit.std_errors, expected.std_errors, rtol=1e-9 if is_least_squares else 1e-6)
