"""Apply a method of a fit that returns a value for each row to a stream, one chunk at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.stored_arguments import check_is_row_wise, list_input_columns
from fastreg._streaming.stream_factory import open_stream
from fastreg._utils.array_types import Floats


class _ChunkValues:
    """The results of the chunks, which every stream merges in their order."""

    def __init__(self, *arrays: Floats) -> None:
        self.arrays = list(arrays)

    def merge_from(self, other: Self) -> None:
        self.arrays += other.arrays


def evaluate_stream(fit: FitStatistics, method: Callable[..., Floats], X: Any, offset: Any) -> Floats:
    """Concatenate ``method(chunk, offset=offset)`` over the chunks of `X`."""
    check_is_row_wise(fit._schema)
    stream, _ = open_stream(DataArguments(X, offset=offset), False, list_input_columns(fit, offset))
    arrays = stream.map_reduce(partial(_evaluate_chunk, method), _ChunkValues).arrays
    return np.concatenate(arrays) if arrays else method([])


def _evaluate_chunk(method: Callable[..., Floats], chunk: DataArguments, first_row: int) -> _ChunkValues:
    try:
        return _ChunkValues(method(chunk.X, offset=chunk.offset))
    except ValueError as error:
        if not first_row:
            raise
        raise ValueError(f"in the chunk whose row 0 is row {first_row} of X: {error}") from error
