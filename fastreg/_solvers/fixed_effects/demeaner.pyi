from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

def get_tolerances() -> dict[str, float]:
    """Return, by name, the constants of tolerances.pxd that projection.py uses."""

class Demeaner:
    """The rows ``[1, X, y] - shift - effects``. With `absorbs_offset`, y is also less the offset.

    `codes` holds the contiguous codes of each factor, the primary one first. In a level array, factor f has
    the rows from ``level_starts[f]`` to ``level_starts[f + 1]``, and each row has `width` entries.
    """

    context: ExecutionContext
    width: int
    effects: Floats | None
    roundoff: Floats  # the values that `Table.get_roundoff` reports
    is_explained: NDArray[np.bool_]  # the columns that are loaded as zeros
    def __init__(
        self,
        table: Table,
        codes: Sequence[NDArray[np.int32]],
        level_starts: Sequence[int],
        shift: Floats,
        absorbs_offset: bool,
        context: ExecutionContext,
    ) -> None: ...
    def create_table(self, rows: Table | None = None) -> Table:
        """Return the demeaned table, or other `rows` of its shape less the same effects.

        Each double-double pass over the result first calls `refine_effects`.
        """
    def set_effects(self, effects: Floats | None) -> None:
        """Use a level array, or one of shape (n_levels, 2, width) with high and low parts, without a copy."""
    def compute_level_sums(self) -> tuple[Floats, Floats]:
        """Return the weighted sums of the demeaned rows by level, and the weighted squares of each column.

        The sums have the shape (n_levels, n_parts, width), with low parts if the effects have them.
        """

def get_level_array_width(n_columns: int) -> int: ...
def allocate_level_array(n_levels: int, row_length: int) -> Floats:
    """Return an uninitialised array that starts at a cache line."""
