"""The map step of each pass and its mergeable results. All are picklable, for Dask workers."""

from collections.abc import Callable, Hashable
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset import Dataset
from fastreg._design.schema import Schema
from fastreg._engine.cluster_scores import merge_cluster_scores
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import PassSums
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family
from fastreg._model.specification import ModelSpec
from fastreg._solvers.gram_statistics import GramStatistics, compute_gram_statistics
from fastreg._solvers.in_memory_problem import check_dataset
from fastreg._streaming.cell_labels import CellLabels, find_cells
from fastreg._streaming.chunk_encoder import encode_chunk_independently, encode_chunk_with_schema
from fastreg._streaming.cross_table import CrossTable
from fastreg._streaming.level_count import MIN_ID_LEVELS, LevelSummary, check_level_growth
from fastreg._streaming.local_stream import ChunkStream
from fastreg._streaming.warm_start import WarmStart, compute_warm_start
from fastreg._utils.array_types import Floats
from fastreg._utils.validation import check_has_target
lazy from fastreg._solvers.path.folds import FoldRule, compute_labeled_statistics

# The relative difference between two checksums that a different order of summation can explain.
_CHECKSUM_TOLERANCE = 1e-11
# The same for a source whose values are themselves float32 sums in a varying order: four float32 roundoffs.
_NOISY_CHECKSUM_TOLERANCE = 2.0**-22


class FirstPassOptions(NamedTuple):
    """Selects what the first pass computes. `glm_spec` requests a warm start for a fit by Newton's method.

    With `detects_ids`, a factor that may be an ID raises `PossibleIdError`. With a `fold_rule`, the pass also
    keeps the statistics of each fold.
    """

    is_single_pass: bool = False
    glm_spec: ModelSpec | None = None
    requires_y: bool = True
    detects_ids: bool = False
    fold_rule: FoldRule | None = None


class FirstPassSummary:
    """The first pass's result. `column_checksums` covers the columns of `statistics`, weights and offset."""

    def __init__(self) -> None:
        self.statistics: GramStatistics | None = None
        self.fold_statistics: dict[Hashable, GramStatistics] = {}
        self.column_checksums: Floats | None = None
        self.cells = CellLabels()
        self.cross_table = CrossTable()
        self.warm_start = WarmStart()
        self.detects_ids = False

    def merge_from(self, other: FirstPassSummary) -> None:
        self.detects_ids |= other.detects_ids
        self.cells.merge_from(other.cells)
        self.cross_table.merge_from(other.cross_table)
        if self.statistics is None:
            self.statistics, self.column_checksums = other.statistics, other.column_checksums
        elif other.statistics is not None:
            schema, other_schema = self.statistics.schema, other.statistics.schema
            if (
                self.detects_ids
                and schema.design is not None
                and schema.width + other_schema.width >= MIN_ID_LEVELS
            ):
                n_rows = self.statistics.n_rows + other.statistics.n_rows
                check_level_growth(schema.merge(other_schema), n_rows, schema.width)
            statistics = self.statistics.merge(other.statistics)
            if self.column_checksums is not None and other.column_checksums is not None:
                checksums = np.zeros((3, len(statistics.shift) + 2))
                positions = self.statistics.find_positions_in(statistics.schema)
                other_positions = other.statistics.find_positions_in(statistics.schema)
                checksums[:, [*positions, -2, -1]] = self.column_checksums
                checksums[:, [*other_positions, -2, -1]] += other.column_checksums
                self.column_checksums = checksums
            self.statistics = statistics
        for label, part in other.fold_statistics.items():
            previous = self.fold_statistics.get(label)
            self.fold_statistics[label] = part if previous is None else previous.merge(part)
        self.warm_start.merge_from(other.warm_start)


class PartialPassSums:
    """The result of a later pass. `score_row_by_label` maps a cell's label to its row of `scores`."""

    def __init__(self) -> None:
        self.sums: PassSums | None = None
        self.column_checksums: Floats | None = None
        self.score_row_by_label: dict[Any, int] = {}
        self.scores = np.zeros((0, 0, 0))

    def merge_from(self, other: PartialPassSums) -> None:
        if other.sums is None or other.column_checksums is None:
            return
        if self.sums is None or self.column_checksums is None:
            self.sums, self.column_checksums = copy(other.sums), other.column_checksums
            self.scores = np.zeros((0, *other.scores.shape[1:]))
        else:
            self.sums.merge(other.sums)
            self.column_checksums = self.column_checksums + other.column_checksums
        if other.score_row_by_label:
            row_by_label = self.score_row_by_label
            rows = [row_by_label.setdefault(label, len(row_by_label)) for label in other.score_row_by_label]
            if len(row_by_label) > len(self.scores):
                # Grow geometrically, so that the cost of copying is amortised.
                capacity = len(row_by_label) + len(row_by_label) // 4
                self.scores = np.pad(self.scores, [(0, capacity - len(self.scores)), (0, 0), (0, 0)])
            self.scores[rows] = merge_cluster_scores(self.scores[rows], other.scores[: len(rows)])


class ChunkProcessor(NamedTuple):
    """Encodes a chunk and runs one pass on it. `schema` is None until the first pass has determined it."""

    missing: str
    intercept: bool
    threads: int | None
    caller_variables: dict[str, Any]
    schema: Schema | None = None

    def encode_chunk(self, chunk: DataArguments, first_row: int) -> Dataset:
        if self.schema is not None:
            return encode_chunk_with_schema(self.schema, chunk, self.missing, first_row)
        encode: Callable[[], Dataset] = partial(
            encode_chunk_independently, chunk, self.missing, self.intercept
        )
        try:
            # A formula reads variables from the caller's stack frame, which `eval` recreates on a worker.
            dataset = (
                eval("_encode()", self.caller_variables | {"_encode": encode})
                if self.caller_variables
                else encode()
            )
        except (TypeError, ValueError) as error:
            if first_row and type(error) in (TypeError, ValueError):
                raise type(error)(f"in the chunk that starts at row {first_row}: {error}") from error
            raise
        dataset.first_row = first_row
        return dataset

    def summarize_chunk(
        self, options: FirstPassOptions, chunk: DataArguments, first_row: int
    ) -> FirstPassSummary:
        dataset = self.encode_chunk(chunk, first_row)
        summary, context = FirstPassSummary(), ExecutionContext(self.threads)
        if options.requires_y:
            check_has_target(dataset.table.n_targets)
        if options.detects_ids:
            check_level_growth(dataset.schema, dataset.table.n_rows, dataset.schema.width)
            summary.detects_ids = True
        if options.fold_rule is None:
            summary.statistics = compute_gram_statistics(dataset, context)
        elif parts := compute_labeled_statistics(dataset, options.fold_rule, context):
            summary.fold_statistics, summary.statistics = parts, reduce(GramStatistics.merge, parts.values())
        if summary.statistics is not None:
            summary.column_checksums = (
                None if options.is_single_pass else compute_column_checksums(dataset.table, context)
            )
            summary.cells = CellLabels(dataset)
            if dataset.keys.absorbed:
                summary.cross_table = CrossTable(dataset)
            if options.glm_spec is not None and dataset.table.n_targets == 1:
                summary.warm_start = compute_warm_start(dataset, options.glm_spec, context)
        return summary

    def collect_levels(self, chunk: DataArguments, first_row: int) -> LevelSummary:
        dataset = self.encode_chunk(chunk, first_row)
        n_rows = int(dataset.table.compute_active_mask().sum())
        return LevelSummary(dataset.schema if n_rows else None, n_rows)

    def compute_chunk_sums(
        self, pass_spec: PassSpec, chunk: DataArguments, first_row: int
    ) -> PartialPassSums:
        dataset = self.encode_chunk(chunk, first_row)
        result, context = PartialPassSums(), ExecutionContext(self.threads)
        column_checksums = compute_column_checksums(dataset.table, context)
        if column_checksums[0, 0] == 0:
            return result
        result.column_checksums = column_checksums
        if pass_spec.kind != ReductionKind.CLUSTER_SCORES or (cells := find_cells(dataset)) is None:
            result.sums = TableSource(dataset.table, context).compute_sums(pass_spec)
            return result
        result.sums = TableSource(dataset.table, context, cells.codes, cells.n_levels).compute_sums(pass_spec)
        result.score_row_by_label = {label: row for row, label in enumerate(cells.list_labels())}
        result.scores, result.sums.output = result.sums.output, None
        return result

    def check_values(self, family: Family, chunk: DataArguments, first_row: int) -> PartialPassSums:
        check_dataset(self.encode_chunk(chunk, first_row), family)
        return PartialPassSums()


def compute_column_checksums(table: Table, context: ExecutionContext) -> Floats:
    """The total, the sum of squares and the product with y of each column of [1, X, y, weights, offset].

    They detect a source whose rows change between passes, and do not depend on chunk boundaries or row order.
    """
    n_columns = 1 + table.width + table.n_targets
    auxiliary = {
        n_columns + i: column for i, column in enumerate((table.weights, table.offset)) if column is not None
    }
    if auxiliary:
        targets = [*table.targets, *auxiliary.values()]
        table = Table(table.n_rows, table.parts, targets, table.weights, None, table.drop_missing)
    sums = TableSource(table, context).compute_sums(
        PassSpec(ReductionKind.COLUMN_MOMENTS, n_columns + len(auxiliary), False)
    )
    column_checksums = np.zeros((3, n_columns + 2))
    column_checksums[:, [*range(n_columns), *auxiliary]] = sums.gradient, sums.squares, sums.products
    # Multiple targets may be ordered differently in each chunk, so their products are not comparable.
    column_checksums[2] *= table.n_targets - len(auxiliary) == 1
    return column_checksums


def get_checksum_tolerance(stream: ChunkStream) -> float:
    return _NOISY_CHECKSUM_TOLERANCE if stream.has_rounding_noise else _CHECKSUM_TOLERANCE


def are_checksums_close(expected: Floats, actual: Floats, tolerance: float) -> bool:
    """Whether the checksums differ by no more than the rounding error of summing in a different order."""
    norms = np.sqrt(expected[1])
    scales = np.outer([norms[0], 0, norms[-3]], norms)
    scales[1] = expected[1]
    return bool((np.abs(actual - expected) <= tolerance * scales).all())
