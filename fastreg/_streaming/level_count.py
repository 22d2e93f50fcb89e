"""A pass that only collects levels, which rejects an ID column before its p x p sums exhaust the memory."""

from fastreg._design.schema import Schema
from fastreg._design.width_limits import MAX_UNCHECKED_WIDTH, check_design_width
from fastreg._solvers.gram_statistics import PEAK_MATRIX_COUNT

# From this many levels, the sums of one chunk take longer than counting the levels of many chunks.
MIN_ID_LEVELS = 1000
# A factor with at least this many levels per row resembles an ID.
_MIN_ID_LEVELS_PER_ROW = 0.9


class PossibleIdError(ValueError):
    """Aborts a first pass. The first rows of a panel also have distinct labels, so only a count can decide."""


def check_level_growth(schema: Schema, n_rows: int, previous_width: int) -> None:
    """Raise PossibleIdError if a factor has a level for nearly every row, or a wide design is still growing."""
    if schema.design is None or schema.width < MIN_ID_LEVELS:
        return
    n_levels = max(map(len, schema.levels.values()), default=0)
    if n_levels >= max(MIN_ID_LEVELS, _MIN_ID_LEVELS_PER_ROW * n_rows) or (
        n_levels > MAX_UNCHECKED_WIDTH and schema.width > previous_width
    ):
        raise PossibleIdError


class LevelSummary:
    """The levels and the row count of some chunks. Merging raises as soon as the design is too wide."""

    def __init__(self, schema: Schema | None = None, n_rows: int = 0) -> None:
        self.schema, self.n_rows = schema, n_rows

    def merge_from(self, other: LevelSummary) -> None:
        if other.schema is not None:
            self.schema = other.schema if self.schema is None else self.schema.merge(other.schema)
            self.n_rows += other.n_rows
            check_design_width(self.schema, 0, PEAK_MATRIX_COUNT)
