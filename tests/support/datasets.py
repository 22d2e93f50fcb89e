"""Small test tables, and dense copies of a dataset's columns."""

import numpy as np
import pytest

LIBRARIES = ["pandas", "polars", "pyarrow", "dict"]


def make_table(library, columns):
    """A table of `library` from a dict of lists or arrays."""
    if library == "dict":
        return dict(columns)
    module = pytest.importorskip(library)
    columns = {
        name: c.tolist() if isinstance(c, np.ndarray) and c.dtype.kind in "UO" else c
        for name, c in columns.items()
    }
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


def make_housing_data(n_rows=60, seed=0):
    """Float, integer, string and boolean columns, in which every pair of levels occurs."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(n_rows)
    return {
        "area": rng.uniform(20, 200, n_rows),
        "age": rng.uniform(1, 80, n_rows),
        "rooms": rows // 12 % 3 + 1,
        "city": np.array(["Oslo", "Lima", "Århus"])[rows % 3],
        "kind": np.array(["flat", "barn", "house", "hut"])[rows // 3 % 4],
        "garden": rng.random(n_rows) < 0.5,
        "price": rng.normal(size=n_rows),
    }


def get_dense_rows(dataset):
    """All the rows of ``[X, y, weight, offset]``."""
    return dataset.table.read_dense_rows(0, dataset.table.n_rows)


def get_dense_X(dataset):
    """All the rows of X."""
    return get_dense_rows(dataset)[:, : dataset.table.width]


def get_dense_y(dataset):
    """All the rows of y."""
    return get_dense_rows(dataset)[:, dataset.table.width : -2]
