"""The rows and levels that remain once perfectly fitted rows are removed, and their degrees of freedom."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import remap_codes
from fastreg._columns.column_reader import NumericColumn, as_float64
from fastreg._design.key_columns import KeyColumn, Keys
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind
from fastreg._engine.table import Table
from fastreg._solvers.fixed_effects.level_groups import LevelGroups, count_levels, remove_singletons
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

type RowMask = NDArray[np.bool_]

_MAX_ROWS = 2**31 - 1  # rows are indexed by int32


class AbsorbedDesign:
    """The structure of the absorbed `keys` over the rows in `is_active`, or over all rows if that is None.

    A level array has the levels of the factors in `factor_order`, which is by decreasing number of levels.
    """

    def __init__(
        self,
        keys: Keys[KeyColumn],
        counts: Sequence[NDArray[np.intp]],
        is_active: RowMask | None,
        removed_row_count: float,
    ) -> None:
        """`counts` has the number of active rows in each level of each absorbed key, and none is 0."""
        self.keys, self.is_active, self.removed_row_count = keys, is_active, removed_row_count
        self.n_rows = int(counts[0].sum())
        self.level_counts = [key.n_levels for key in keys.absorbed]
        self.factor_order = sorted(range(len(counts)), key=lambda factor: -self.level_counts[factor])
        self.codes = [keys.absorbed[factor].codes for factor in self.factor_order]
        self.level_sizes = np.concatenate([counts[factor] for factor in self.factor_order])
        self.level_starts = list(accumulate((self.level_counts[f] for f in self.factor_order), initial=0))
        self.n_components, self.groups = 1, None
        # See FactorEffects. With more than two factors, the first solve for effects finds them.
        self.null_effects = np.zeros(self.level_starts[-1]) if len(counts) <= 2 else None
        if len(counts) > 1:
            flags = None if is_active is None else is_active.view(np.uint8)
            self.groups = LevelGroups(self.codes, self.level_starts, counts[self.factor_order[0]], flags)
            if self.null_effects is not None:
                self.n_components, self.null_effects[:] = self.groups.find_components()
                self.null_effects[self.groups.n_groups :] *= -1

    def get_level_rows(self, factor: int) -> slice:
        """The rows of a level array that belong to ``keys.absorbed[factor]``."""
        position = self.factor_order.index(factor)
        return slice(*self.level_starts[position : position + 2])

    def count_parameters(self) -> int:
        """The number of effects that the rows determine. With more than two factors it is an upper bound."""
        return self.level_starts[-1] - (len(self.codes) - 1) - (self.n_components - 1)

    def count_nested_parameters(self) -> int:
        """The parameters that a cluster correction omits: a factor nested in a cluster key costs no clusters."""
        absorbed, clusters, _ = self.keys
        counted = [f for f in absorbed if not any(f.is_nested_in(key, self.is_active) for key in clusters)]
        if len(counted) == len(absorbed):
            return 0
        return self.count_parameters() - 1 - sum(factor.n_levels - 1 for factor in counted)


def restrict_table(table: Table, is_active: RowMask | None) -> Table:
    """Return `table` with weight 0 in the inactive rows. Weights other than 0 and 1 are contiguous floats."""
    weights: RowMask | Floats | None = is_active
    if table.weights is not None:
        weights = read_floats(table.weights)
        if is_active is not None:
            weights = np.where(is_active, weights, 0.0)
    return Table(table.n_rows, table.parts, table.targets, weights, table.offset)


def read_floats(column: NumericColumn) -> Floats:
    """One column of a table as a contiguous array, with NaN where it is missing."""
    return np.require(as_float64(column), np.float64, ["C", "A"]).reshape(-1)


def build_absorbed_design(
    problem: Problem, has_frequency_weights: bool, boundary_masks: Sequence[RowMask] = ()
) -> AbsorbedDesign:
    """Apply `remove_perfect_rows` to a problem in memory, and validate the rows that no later pass reads."""
    table = problem.table
    is_complete = table.compute_active_mask() if table.weights is not None or table.drop_missing else None
    if not table.n_rows or (is_complete is not None and not is_complete.any()):
        problem.check_values()
        problem.raise_no_rows()
    frequencies = read_floats(table.weights) if has_frequency_weights and table.weights is not None else None
    design = remove_perfect_rows(problem.keys, is_complete, frequencies, boundary_masks)
    if design.is_active is not None:
        sums = problem.source.compute_sums(
            PassSpec(ReductionKind.COLUMN_MOMENTS, 1 + problem.width + problem.n_targets, needs_matrix=False)
        )
        offsets = np.zeros(0) if table.offset is None else read_floats(table.offset)
        if is_complete is not None and table.offset is not None:
            offsets = offsets[is_complete]
        if sums.maxima[MaxStatistic.INVALID] or not (
            np.isfinite(sums.gradient).all() and np.isfinite(offsets).all()
        ):
            problem.check_values()
    return design


def remove_perfect_rows(
    keys: Keys[KeyColumn],
    is_complete: RowMask | None,
    frequencies: Floats | None,
    boundary_masks: Sequence[RowMask] = (),
) -> AbsorbedDesign:
    """Remove singletons, and the levels whose rows all lie in one of the `boundary_masks`, until none is left.

    Only the rows in `is_complete` count, and each stands for its entry of `frequencies`.
    """
    if (n_rows := len(keys.absorbed[0].codes)) > _MAX_ROWS:
        raise ValueError(f"absorb supports at most {_MAX_ROWS:,} rows or cells in memory, not {n_rows:,}")
    is_active, counts = _find_informative_rows(keys.absorbed, is_complete, frequencies, boundary_masks)
    if is_active is None:
        return AbsorbedDesign(keys, counts, None, 0)
    if not is_active.any():
        raise ValueError(
            f"there are no rows to fit: the absorbed effects of {format_key_names(keys)} fit every row "
            "perfectly, since each is alone in a level"
            + (" or in a level whose outcomes are all at the boundary" if boundary_masks else "")
            + ", or is left so once other such rows are removed"
        )
    is_removed = ~is_active if is_complete is None else is_complete & ~is_active
    removed_row_count = np.count_nonzero(is_removed) if frequencies is None else frequencies[is_removed].sum()
    if removed_row_count:
        keys = keys.restrict(is_active)
    return AbsorbedDesign(keys, [count[count > 0] for count in counts], is_active, float(removed_row_count))


def format_key_names(keys: Keys[KeyColumn]) -> str:
    return ", ".join(repr(key.name) for key in keys.absorbed)


def _find_informative_rows(
    keys: Sequence[KeyColumn],
    is_complete: RowMask | None,
    frequencies: Floats | None,
    boundary_masks: Sequence[RowMask],
) -> tuple[RowMask | None, list[NDArray[np.intp]]]:
    """Return the rows that no effect fits perfectly, or None for all rows, and their count in each level."""

    def count_rows(multiplicities: NDArray[np.uint8] | None) -> list[NDArray[np.intp]]:
        return [count_levels(key.codes, key.n_levels, multiplicities) for key in keys]

    # A row that stands for several has the multiplicity 2, so that it is never a singleton.
    multiplicities = None
    if frequencies is not None:
        multiplicities = np.add(frequencies > 1, 1, dtype=np.uint8) * (
            True if is_complete is None else is_complete
        )
    elif is_complete is not None and not is_complete.all():
        multiplicities = is_complete.astype(np.uint8)
    counts = count_rows(multiplicities)
    while True:
        if any((count == 1).any() for count in counts):
            if multiplicities is None:
                multiplicities = np.ones(len(keys[0].codes), np.uint8)
            remove_singletons([key.codes for key in keys], counts, multiplicities)
        perfect_masks = []
        for is_at_boundary in boundary_masks:
            is_elsewhere = (
                ~is_at_boundary if multiplicities is None else (multiplicities > 0) > is_at_boundary
            )
            other_counts = count_rows(is_elsewhere.view(np.uint8))
            for key, count, n_others in zip(keys, counts, other_counts, strict=True):
                if (is_perfect := (count > 0) & (n_others == 0)).any():
                    perfect_masks.append(remap_codes(key.codes, is_perfect))
        if not perfect_masks:
            break
        is_kept = ~np.logical_or.reduce(perfect_masks)
        multiplicities = is_kept.view(np.uint8) if multiplicities is None else multiplicities * is_kept
        counts = count_rows(multiplicities)
    if multiplicities is None:
        return None, counts
    is_active = multiplicities > 0
    if frequencies is not None:
        counts = count_rows(is_active.view(np.uint8))
    return (None if is_active.all() else is_active), counts
