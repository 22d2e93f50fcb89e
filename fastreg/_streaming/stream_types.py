"""Recognise the input types that are read in chunks, without importing their libraries."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np

from fastreg._utils.optional_imports import is_library_subclass
from fastreg._utils.public_module import set_public_module

# The name of each kind of stream, and the module and name of its class.
_STREAM_CLASSES = (
    ("arrow", "pyarrow.dataset", "Dataset"),
    ("polars", "polars", "LazyFrame"),
    ("dask array", "dask.array", "Array"),
    ("dask frame", "dask.dataframe", "DataFrame"),
    ("dask series", "dask.dataframe", "Series"),
    ("duckdb", "duckdb", "DuckDBPyRelation"),
    ("arrow reader", "pyarrow", "RecordBatchReader"),
)
# These export an Arrow stream too, but are read in place.
_IN_MEMORY_CLASSES = {
    **dict.fromkeys(("pandas", "polars", "narwhals"), ("DataFrame", "Series")),
    "pyarrow": ("Table", "RecordBatch", "ChunkedArray"),
}


@set_public_module
class Chunks:
    """Rows that a function yields in chunks, for data that are larger than memory.

    Parameters
    ----------
    make_chunks
        Called with no arguments for each pass, and must give the same rows each time, in any order. As the
        `X` of a fit it yields ``(X, y)``, ``(X, y, weights)`` or ``(X, y, weights, offset)``. As the `data`
        it yields tables.

    Examples
    --------
    >>> import fastreg as fr
    >>> def make_chunks():
    ...     yield [0, 1], [1, 3]
    ...     yield [2, 3], [5, 7]
    >>> fr.ols(fr.Chunks(make_chunks)).params.round(6)
    array([1., 2.])
    """

    __slots__ = ("make_chunks",)

    def __init__(self, make_chunks: Callable[[], Iterable[Any]]) -> None:
        if not callable(make_chunks):
            raise TypeError(
                "make_chunks must be a function that yields the chunks for each pass, not "
                f"{type(make_chunks).__name__}; pass the function itself, without calling it"
            )
        self.make_chunks = make_chunks


@lru_cache(maxsize=256)
def get_stream_kind(value_type: type) -> str | None:
    """The kind of stream that instances of `value_type` are, or None. No library is imported."""
    for name, module, class_name in _STREAM_CLASSES:
        if is_library_subclass(value_type, module, (class_name,)):
            return name
    if hasattr(value_type, "__arrow_c_stream__") and not hasattr(value_type, "dtype"):
        is_in_memory = any(is_library_subclass(value_type, *item) for item in _IN_MEMORY_CLASSES.items())
        return None if is_in_memory else "arrow stream"
    if issubclass(value_type, PathLike):
        return "parquet"
    return "chunks" if issubclass(value_type, Chunks) else None


def is_stream(X: Any, data: Any, progress: bool) -> bool:
    """A memmap is read in place like any array, unless `progress` requires a bar for each pass."""
    source_type: type = type(X if data is None else data)
    return (
        get_stream_kind(source_type) is not None
        or isinstance(data, str)
        or (progress and isinstance(X, np.memmap))
    )


def check_repeatable(X: Any, data: Any) -> None:
    """Raise ValueError for a source that is known to yield its rows once, before any row is consumed."""
    source_type: type = type(X if data is None else data)
    if get_stream_kind(source_type) == "arrow reader":
        raise ValueError(
            f"this fit reads its rows several times, but a {source_type.__name__} can be read only once. Pass "
            "read_all() of it, a file, or fastreg.Chunks with a function that opens a new reader"
        )
