"""Lazy queries whose row order or rounding differs between executions, and Dask's annotations."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"key": RNG.integers(20, size=2000), "x": RNG.normal(size=2000)})
FRAME["y"] = FRAME["x"] + RNG.normal(size=2000)
EXPECTED = np.polyfit(FRAME["x"], FRAME["y"], 1)[::-1]
QUERY = pl.from_pandas(FRAME).lazy()
KEYS = pl.LazyFrame({"key": range(20)})


@pytest.fixture
def merged():
    lookup = dd.from_pandas(pd.DataFrame({"key": range(20), "z": range(20)}), 3)
    with dask.config.set(scheduler="threads", num_workers=2):
        yield dd.from_pandas(FRAME, 6).merge(lookup, on="key", broadcast=False)


def test_columns_of_one_shuffled_frame_stay_aligned(merged):
    assert_allclose(fr.ols(merged[["x"]], merged["y"]).params, EXPECTED)
    assert_allclose(fr.ols(["x"], merged["y"], data=merged, cov_type="HC1").params, EXPECTED)
    array = merged[["x", "y"]].to_dask_array()
    assert_allclose(fr.ols(array[:, :1], array[:, 1]).params, EXPECTED)


def test_arguments_that_do_not_share_a_shuffle_raise(merged):
    for X, y in [
        (merged[["x"]], FRAME["y"].to_numpy()),
        (merged[["x"]].to_dask_array(), merged["y"].to_dask_array()),
        (dd.from_pandas(FRAME, 3).sort_values("key")[["x"]], FRAME["y"].to_numpy()),
    ]:
        with pytest.raises(ValueError, match="row order of X is undefined"):
            fr.ols(X, y)


def test_shuffled_frame_with_a_defined_order_takes_an_array(merged):
    persisted = merged.persist()
    assert_allclose(fr.ols(persisted[["x"]], persisted["y"].compute().to_numpy()).params, EXPECTED)
    y, frame = FRAME.sort_values("x")["y"].to_numpy(), dd.from_pandas(FRAME, 3)
    for ordered in (frame.sort_values("x"), frame.set_index("x").reset_index()):
        assert_allclose(fr.ols(ordered[["x"]], y).params, EXPECTED)


@pytest.mark.parametrize(
    ("query", "operation"),
    [
        (QUERY.group_by("x").agg(pl.col("y").sum()), "group_by"),
        (QUERY.join(KEYS, on="key").filter(pl.col("key") >= 0), "join"),
        (QUERY.join(KEYS, on="key").sort("key", maintain_order=True), "(join|sort)"),
        (QUERY.unique("x"), "unique"),
        (QUERY.select(pl.col("x").unique()), "unique"),
        (QUERY.sort("key"), "sort"),
        (pl.union([QUERY.head(5), QUERY.slice(5)]), "union"),
    ],
)
def test_array_beside_an_unordered_query_raises(query, operation):
    with pytest.raises(ValueError, match=f"row order of data is undefined.* {operation} "):
        fr.ols(["x"], FRAME["y"].to_numpy(), data=query)


@pytest.mark.parametrize(
    "query",
    [
        QUERY.map_batches(lambda frame: frame),
        QUERY.group_by("x", maintain_order=True).agg(pl.col("y").sum()),
        QUERY.join(KEYS.unique(), on="key", maintain_order="left"),
        QUERY.join(KEYS, on="key").sort("x"),
        QUERY.sort("key", maintain_order=True),
        pl.concat([QUERY.head(5), QUERY.slice(5)]),
    ],
)
def test_array_beside_an_ordered_query_is_aligned(query):
    assert_allclose(fr.ols(["x"], query.collect()["y"].to_numpy(), data=query).params, EXPECTED)


def test_float32_query_may_round_differently_in_each_pass():
    rng = np.random.default_rng(1)

    def perturb_last_bit(series):
        return series * pl.Series(1 + rng.integers(2, size=len(series)) * 2.0**-23, dtype=pl.Float32)

    query = QUERY.with_columns(pl.col("x").cast(pl.Float32).map_batches(perturb_last_bit, pl.Float32))
    expected = fr.logistic("I(y > 0) ~ x", data=FRAME).params
    assert_allclose(fr.logistic("I(y > 0) ~ x", data=query).params, expected, atol=1e-6)


def test_annotations_reach_the_scheduler():
    annotations = []

    def record_annotations(graph, keys):
        annotations.extend(layer.annotations for layer in graph.layers.values())
        return dask.get(graph, keys)

    with dask.annotate(retries=3):
        X = da.from_array(FRAME[["x"]].to_numpy(), chunks=500).map_blocks(np.copy)
    with dask.config.set(scheduler=record_annotations):
        assert_allclose(fr.ols(X, FRAME["y"].to_numpy()).params, EXPECTED)
    assert {"retries": 3} in annotations
