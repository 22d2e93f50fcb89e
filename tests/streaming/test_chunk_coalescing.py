"""Short chunks of arrays are coalesced, which changes no result and no message."""

import numpy as np
import pytest

import fastreg as fr
from fastreg._streaming.chunk_coalescing import coalesce_short_chunks
from tests.streaming.support import assert_same_fit, make_array_chunks
from tests.support.problems import simulate_problem


@pytest.mark.parametrize("fit_model", [fr.ols, fr.logistic])
def test_chunks_of_any_length_and_type_equal_the_in_memory_fit(fit_model):
    X, y = simulate_problem(0, "binomial", n_rows=60_000, n_columns=3)
    weights, clusters = 1.0 + np.arange(len(y)) % 3, np.arange(len(y)) % 40
    split_indices = [1, 1, *range(700, 25_000, 700), 45_000, 45_010, 45_020, 45_030]
    chunks = list(zip(*(np.split(array, split_indices) for array in (X, y, weights)), strict=True))
    chunks[-2] = (chunks[-2][0].tolist(), *chunks[-2][1:])
    chunks[-4] = (chunks[-4][0], chunks[-4][1].astype(bool), chunks[-4][2])
    fit = fit_model(fr.Chunks(lambda: iter(chunks)), clusters=clusters)
    assert_same_fit(fit, fit_model(X, y, weights=weights, clusters=clusters))


def test_a_source_may_reuse_its_arrays():
    X, y = simulate_problem(1, n_rows=500, n_columns=2)

    def make_chunks():
        rows, outcomes = np.empty((10, 2)), np.empty(10)
        for start in range(0, 500, 10):
            rows[:], outcomes[:] = X[start : start + 10], y[start : start + 10]
            yield rows, outcomes

    assert_same_fit(fr.ols(fr.Chunks(make_chunks)), fr.ols(X, y))


def test_coalescing_does_not_change_error_messages():
    X, y = simulate_problem(2, n_rows=100, n_columns=2)
    with pytest.raises(ValueError, match="starts at row 20: y has 9 rows, but X has 10"):
        fr.ols(fr.Chunks(lambda: iter([(X[:10], y[:10]), (X[:10], y[:10]), (X[:10], y[:9])])))
    X[57, 1] = np.nan
    with pytest.raises(ValueError, match=r"'x1' has a missing value .* in row 57"):
        fr.ols(make_array_chunks(X, y, chunk_rows=10))


def test_coalesced_chunk_size_is_bounded_with_many_targets():
    chunks = [(np.zeros((100, 2)), np.zeros((100, 200)))] * 120
    assert max(y.nbytes for _, y in coalesce_short_chunks(chunks)) <= 8 * 2**20
