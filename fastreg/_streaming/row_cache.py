"""An in-memory copy of a small stream, for fits that take hundreds of passes, such as a search over starts."""

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.table import Table
from fastreg._streaming.map_reduce import ChunkProcessor, PartialPassSums
from fastreg._utils.array_types import Floats

# Half a megabyte, which holds any problem that multistart.pyx searches.
MAX_CACHED_VALUES = 1 << 16
# A single run of Newton's method takes fewer passes, and reads and checks the source in each.
MIN_PASSES_BEFORE_CACHING = 25


class PassSumsWithRows(PartialPassSums):
    """Also holds the active rows of [X, y, weights, offset], each as a matrix of one row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Floats] = []

    def merge_from(self, other: PartialPassSums) -> None:
        super().merge_from(other)
        if isinstance(other, PassSumsWithRows):
            self.rows += other.rows

    def build_table(self) -> Table:
        rows = np.concatenate(self.rows)
        return Table(len(rows), [rows[:, :-3]], [rows[:, -3]], rows[:, -2], rows[:, -1])


def compute_sums_with_rows(
    processor: ChunkProcessor, pass_spec: PassSpec, chunk: DataArguments, first_row: int
) -> PassSumsWithRows:
    """`ChunkProcessor.compute_chunk_sums` for a chunk with one target, plus its rows."""
    result, table = PassSumsWithRows(), processor.encode_chunk(chunk, first_row).table
    result.merge_from(processor.compute_chunk_sums(pass_spec, chunk, first_row))
    active_indices = np.flatnonzero(table.compute_active_mask()).tolist()
    result.rows = [table.read_dense_rows(i, i + 1) for i in active_indices]
    return result
