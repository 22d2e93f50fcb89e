"""Least squares with absorbed effects on a stream.

The first pass cross-tabulates the keys, and its cells stand for the rows in the equations of the effects. One more
pass gives the level sums. In every later one, each chunk subtracts the effects of its own levels.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.key_columns import KeyColumn, Keys, combine_keys
from fastreg._design.level_index import LevelIndex, get_level_labels
from fastreg._engine.cluster_scores import merge_cluster_scores
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import CallbackRowSource, PassSums
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.fixed_effects.absorbed_design import remove_perfect_rows, restrict_table
from fastreg._solvers.fixed_effects.absorbed_problem import AbsorbedProblem
from fastreg._solvers.fixed_effects.demeaner import Demeaner, get_level_array_width
from fastreg._solvers.fixed_effects.projection import Projection
from fastreg._solvers.problem_interface import Problem
from fastreg._streaming.cross_table import group_entries
from fastreg._streaming.map_reduce import ChunkProcessor, PartialPassSums, compute_column_checksums
from fastreg._streaming.stream_problem import StreamProblem
from fastreg._utils.array_types import Floats


class _PartialLevelSums(PartialPassSums):
    """Also holds `values` for the `levels` of one chunk, or for all `n_levels` if that is None.

    They are level sums or cluster scores, in the shape of `merge_cluster_scores`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: Floats | None = None
        self.levels: NDArray[np.intp] | None = None
        self.squares: Any = 0.0
        self.n_levels = self.n_rows = 0

    def merge_from(self, other: PartialPassSums) -> None:
        assert isinstance(other, _PartialLevelSums)
        super().merge_from(other)
        self.n_rows += other.n_rows
        self.squares = self.squares + other.squares
        if other.values is None:
            return
        if self.values is None:
            self.n_levels, self.values = other.n_levels, np.zeros((other.n_levels, *other.values.shape[1:]))
        levels = slice(None) if other.levels is None else other.levels
        self.values[levels] = merge_cluster_scores(self.values[levels], other.values)


class _ChunkDemeaner(Demeaner):
    def refine_effects(self) -> None:
        """The effects of the whole stream are refined before a double-double pass starts."""


class _ChunkTask(NamedTuple):
    """The state of the projection, for one pass. `factors` has each factor's position, index and first level."""

    processor: ChunkProcessor
    factors: list[tuple[int, LevelIndex, int]]
    n_levels: int
    shift: Floats
    effects: Floats | None
    is_explained: NDArray[np.bool_]
    cluster_index: LevelIndex | None

    def process_chunk(
        self, pass_spec: PassSpec | None, chunk: DataArguments, first_row: int
    ) -> _PartialLevelSums:
        """Run the pass on the demeaned rows, or sum them by level if `pass_spec` is None."""
        dataset = self.processor.encode_chunk(chunk, first_row)
        result, context, table = _PartialLevelSums(), ExecutionContext(self.processor.threads), dataset.table
        if not (is_active := table.compute_active_mask()).any():
            return result
        result.column_checksums, result.sums = compute_column_checksums(table, context), PassSums(1, False)
        keys = [dataset.keys.absorbed[position] for position, _, _ in self.factors]
        found_levels = []
        for key, (_, index, first_level) in zip(keys, self.factors, strict=True):
            levels = index.find_levels(key)
            # The rows of a level that was removed are inactive, and add zeros to any other level.
            is_active &= (levels >= 0)[key.codes]
            found_levels.append(np.where(levels >= 0, first_level + levels, -1))
        result.n_rows, levels = int(np.count_nonzero(is_active)), np.concatenate(found_levels)
        level_starts = list(accumulate((key.n_levels for key in keys), initial=0))
        table = restrict_table(table, None if is_active.all() else is_active)
        demeaner = _ChunkDemeaner(table, [key.codes for key in keys], level_starts, self.shift, True, context)
        demeaner.set_effects(None if self.effects is None else self.effects[levels])
        demeaner.is_explained[:] = self.is_explained
        if pass_spec is None:
            values, result.squares = demeaner.compute_level_sums()
            result.n_levels = self.n_levels
        elif pass_spec.kind == ReductionKind.CLUSTER_SCORES:
            assert self.cluster_index is not None
            cells = combine_keys(dataset.keys.list_score_keys(), None)
            source = TableSource(demeaner.create_table(), context, cells.codes, cells.n_levels)
            result.sums = source.compute_sums(pass_spec)
            values, result.sums.output = result.sums.output, None
            levels, result.n_levels = self.cluster_index.find_levels(cells), len(self.cluster_index.levels)
        else:
            result.sums = TableSource(demeaner.create_table(), context).compute_sums(pass_spec)
            return result
        result.levels, result.values = levels[levels >= 0], values[levels >= 0]
        return result


class _StreamProjection(Projection):
    def __init__(self, problem: FixedEffectStreamProblem, has_frequency_weights: bool) -> None:
        cells, statistics = problem.cross_table.merge_parts(), problem.statistics
        frequencies = cells.weights if has_frequency_weights else cells.row_counts
        design = remove_perfect_rows(cells.keys, None, frequencies)
        is_active = slice(None) if design.is_active is None else design.is_active
        design.n_rows = int(cells.row_counts[is_active].sum())
        n_columns = len(statistics.shift)
        self.runner, self.input_roundoff = problem.pass_runner, statistics.roundoff
        self.context, self.width, self.effects = problem.context, get_level_array_width(n_columns), None
        self.roundoff, self.is_explained = np.zeros(n_columns), np.zeros(n_columns, bool)
        self.configure(problem, design, statistics.shift, cells.weights)
        self.factors = [
            (position, _index_levels(design.keys.absorbed[position]), first_level)
            for position, first_level in zip(design.factor_order, design.level_starts, strict=False)
        ]
        self.score_keys, self.cluster_index = design.keys._replace(absorbed=()), None
        if self.score_keys.list_score_keys():
            cluster_cells, self.score_keys = group_entries(self.score_keys, design.is_active)
            self.cluster_index = _index_levels(cluster_cells)

    def set_effects(self, effects: Floats | None) -> None:
        self.effects = effects

    def find_input_roundoff(self, is_exact: bool) -> Floats:
        return self.input_roundoff

    def _run_pass(self, pass_spec: PassSpec | None) -> _PartialLevelSums:
        task = _ChunkTask(
            self.runner.processor, self.factors, self.design.level_starts[-1], self.shift, self.effects,
            self.is_explained, self.cluster_index,
        )  # fmt: skip
        # The result of a single partition is not merged.
        total = _PartialLevelSums()
        total.merge_from(
            self.runner.stream.map_reduce(partial(task.process_chunk, pass_spec), _PartialLevelSums)
        )
        self.runner.check_checksums(total.column_checksums, total.n_rows != self.design.n_rows)
        return total

    def compute_level_sums(self) -> tuple[Floats, Floats]:
        total = self._run_pass(None)
        assert total.values is not None
        return total.values, total.squares

    def compute_sums(self, pass_spec: PassSpec) -> PassSums:
        if pass_spec.use_double_double:
            self.refine_effects()
        total = self._run_pass(pass_spec)
        assert total.sums is not None
        total.sums.output = total.values
        return total.sums


def _index_levels(key: KeyColumn) -> LevelIndex:
    return LevelIndex(key.columns, get_level_labels(key))


class _AbsorbedStreamProblem(AbsorbedProblem):
    __slots__ = ()

    has_cell_keys = True

    def __init__(self, stored: FixedEffectStreamProblem, projection: _StreamProjection) -> None:
        super().__init__(stored, projection.design)
        self.keys: Keys[KeyColumn] = projection.score_keys
        self.n_clusters = 0 if projection.cluster_index is None else len(projection.cluster_index.levels)
        self.source = CallbackRowSource(
            projection.compute_sums,
            self.width,
            np.zeros(len(projection.shift)),
            projection.roundoff,
            self.context,
        )


class FixedEffectStreamProblem(StreamProblem):
    """The stored rows of a stream with absorbed factors, which replace the intercept."""

    __slots__ = ()

    has_factors_to_absorb = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.intercept = False

    def absorb_factors(self, has_frequency_weights: bool) -> tuple[Problem, Projection]:
        projection = _StreamProjection(self, has_frequency_weights)
        projection.demean_columns()
        return _AbsorbedStreamProblem(self, projection), projection
