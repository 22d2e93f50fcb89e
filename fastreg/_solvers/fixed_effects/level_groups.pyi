from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Codes = NDArray[np.int32]
type Counts = NDArray[np.intp]

def count_levels(codes: Codes, n_levels: int, multiplicities: NDArray[np.uint8] | None) -> Counts:
    """Return the sum of `multiplicities`, by default 1 for each row, in each level."""

def remove_singletons(
    codes_by_factor: Sequence[Codes], counts_by_factor: Sequence[Counts], multiplicities: NDArray[np.uint8]
) -> None:
    """Set the multiplicity of the row of a level with count 1 to 0, repeatedly, and update the counts."""

class LevelGroups:
    """The active rows, grouped by their level of the first of two or more factors.

    The last factor is dense if `n_dense_levels` is not 0, and the other secondary ones are sparse. A group is
    one of the `movers` if its rows differ in a sparse factor, and otherwise one of the `stayers`.
    """

    n_groups: int
    n_rows: int
    n_secondary_levels: int
    n_dense_levels: int
    secondary_starts: list[int]
    group_start: Codes
    order: Codes | None  # the index of each grouped row in the table, or None if that is its own index
    movers: Codes | None  # None if there are so few stayers that all groups count as movers
    mover_start: Codes  # like `group_start`, for a copy of the movers' rows
    stayers: Codes
    change_counts: Counts  # for each sparse factor, how often it differs between adjacent rows of a group
    def __init__(
        self,
        codes_by_factor: Sequence[Codes],
        level_starts: Sequence[int],
        group_sizes: Counts,
        is_active: NDArray[np.uint8] | None,
    ) -> None: ...
    def find_components(self) -> tuple[int, Codes]:
        """For two factors, return the number of connected components, and an identifier of each level's."""
