"""Chunks, Parquet and Dask."""

from typing import Any

import numpy as np
lazy import dask.array as da
lazy import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy from distributed import Client, wait

import fastreg as fr

from .. import data, external, peers
from ..harness import Baseline, Case, Comparison

CHUNK_COUNT = 10
CLUSTER_OPTIONS = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


def compare_chunks(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    chunks = list(zip(np.array_split(X, CHUNK_COUNT), np.array_split(y, CHUNK_COUNT), strict=True))
    baseline = Baseline("one call", lambda: fr.ols(X, y), 1.3)
    return Comparison(lambda: fr.ols(fr.Chunks(lambda: iter(chunks))), baseline=baseline)


def compare_parquet(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    columns, directory = data.split_named_columns(X), data.make_temporary_directory()
    rows_per_file = row_count // CHUNK_COUNT
    layout = {
        "max_rows_per_file": rows_per_file,
        "min_rows_per_group": rows_per_file,
        "max_rows_per_group": rows_per_file,
    }
    ds.write_dataset(pa.table(columns | {"y": y}), directory, format="parquet", **layout)
    source = ds.dataset(directory)
    baseline = Baseline("reading the files", lambda: sum(map(len, source.to_batches())), 1.3)
    return Comparison(lambda: fr.ols(list(columns), "y", data=source), baseline=baseline)


def compare_dask_logistic(row_count: int, column_count: int) -> Comparison:
    client = Client(**CLUSTER_OPTIONS)

    def scatter_array(array: np.ndarray) -> Any:
        chunks = np.array_split(array, CHUNK_COUNT)
        futures = zip(client.scatter(chunks, hash=False), chunks, strict=True)
        scattered = da.concatenate([da.from_delayed(f, chunk.shape, float) for f, chunk in futures]).persist()
        wait(scattered)
        return scattered

    X, y = data.make_problem(row_count, column_count, "binomial")
    dask_X, dask_y = scatter_array(X), scatter_array(y)
    peer = peers.make_external_peer(
        "dask-glm",
        external.PYTHON,
        "prepare_dask_glm",
        X=X,
        y=y,
        chunk_count=CHUNK_COUNT,
        cluster=CLUSTER_OPTIONS,
    )
    return Comparison(lambda: fr.logistic(dask_X, dask_y).params, [peer], close=client.close)


CASES = [
    Case("chunks", "`ols`, 10 chunks in memory", 1_000_000, 20, compare_chunks),
    Case("parquet", "`ols`, 10 Parquet files", 1_000_000, 20, compare_parquet),
    Case("dask", "`logistic`, Dask, 2 worker processes", 1_000_000, 20, compare_dask_logistic, target=5),
]
