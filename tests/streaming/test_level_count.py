"""An ID column on a stream is rejected before its sums are built."""

import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._streaming import level_count, map_reduce


@pytest.mark.parametrize(("n_rows", "use_dask"), [(3000, False), (30_000, False), (3000, True)])
def test_id_column_is_rejected_in_bounded_memory(n_rows, use_dask):
    frame = pd.DataFrame({"id": np.arange(n_rows).astype(str), "y": np.arange(n_rows, dtype=float)})
    chunks = fr.Chunks(lambda: (frame[start : start + 1000] for start in range(0, n_rows, 1000)))
    data = dd.from_pandas(frame, 3) if use_dask else chunks
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="The cause is 'id'"):
            fr.ols(["id"], "y", data=data)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_panel_whose_first_chunk_has_distinct_labels_is_fitted(monkeypatch):
    for module in (level_count, map_reduce):
        monkeypatch.setattr(module, "MIN_ID_LEVELS", 10)
    y = np.random.default_rng(0).normal(size=(3, 20))
    chunks = fr.Chunks(lambda: ({"unit": np.arange(20), "y": period} for period in y))
    assert_allclose(fr.ols("y ~ 0 + C(unit)", data=chunks).params, y.mean(axis=0))
