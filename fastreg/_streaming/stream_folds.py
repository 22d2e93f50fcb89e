"""The folds of a stream. Its first pass gives each fold's Gram matrix, and later passes assign the rows again."""

from collections.abc import Callable, Hashable
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._design.schema import Schema
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.row_source import CallbackRowSource, PassSums
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.gram_statistics import GramStatistics, find_column_positions
from fastreg._solvers.path.folds import NO_FOLD, FoldedProblem, FoldedTable, FoldRule
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._streaming.map_reduce import ChunkProcessor, compute_column_checksums
from fastreg._streaming.stream_problem import StreamProblem
from fastreg._utils.array_types import Floats

# Exceeds the rounding error of any order of summation, relative to the root of a fold's weight times its squares.
_FOLD_CHECKSUM_TOLERANCE = 1e-6


class _PartialTotal[T: (Floats, PassSums)]:
    """A task's result for some chunks, with checksums of their columns and of their outcomes in each fold."""

    def __init__(self) -> None:
        self.value: T | None = None
        self.column_checksums: Floats | None = None
        self.fold_checksums = np.zeros(1)

    def merge_from(self, other: _PartialTotal[T]) -> None:
        if other.value is None or other.column_checksums is None:
            return
        self.fold_checksums = self.fold_checksums + other.fold_checksums
        if self.value is None or self.column_checksums is None:
            self.value, self.column_checksums = copy(other.value), other.column_checksums
            return
        self.column_checksums = self.column_checksums + other.column_checksums
        total: Any = self.value
        if isinstance(total, np.ndarray):
            total += other.value
        else:
            total.merge(other.value)


def _run_task[T: (Floats, PassSums)](
    task: Callable[[FoldedTable], T],
    processor: ChunkProcessor,
    rule: FoldRule | None,
    fold_by_label: dict[Hashable, int],
    chunk: DataArguments,
    first_row: int,
) -> _PartialTotal[T]:
    dataset, context = processor.encode_chunk(chunk, first_row), ExecutionContext(processor.threads)
    dataset.first_row, table = first_row, dataset.table
    result: _PartialTotal[T] = _PartialTotal()
    if not (checksums := compute_column_checksums(table, context))[0, 0]:
        return result
    codes = None
    if rule is not None:
        codes, labels = rule.assign_rows(dataset)
        codes = np.array([fold_by_label.get(label, 0) for label in labels])[codes]
    rows = FoldedTable(table, codes, len(fold_by_label), context)
    if codes is not None:
        y, _, offset = (
            Table(table.n_rows, [], table.targets, None, table.offset).read_dense_rows(0, table.n_rows).T
        )
        weights = rows.read_weights()
        result.fold_checksums = np.bincount(
            codes, weights * np.where(weights > 0, y - offset, 0), rows.n_folds
        )
    result.value, result.column_checksums = task(rows), checksums
    return result


def _compute_training_sums(held_out_fold: int, pass_spec: PassSpec, rows: FoldedTable) -> PassSums:
    return TableSource(rows.exclude_fold(held_out_fold), rows.context).compute_sums(pass_spec)


class _TrainingStream(GramProblem):
    __slots__ = ()

    capabilities = Capability.REPEATED_PASSES


class StreamFolds(FoldedProblem):
    """`problem` must have run its first pass with `rule`."""

    problem: StreamProblem

    def __init__(self, problem: StreamProblem, rule: FoldRule | None) -> None:
        self.problem, self.rule = problem, rule
        statistics = {0: problem.statistics} if rule is None else problem.fold_statistics
        self.labels = list(statistics)
        self._statistics = [_align_statistics(part, problem.schema) for part in statistics.values()]

    @property
    def statistics(self) -> list[GramStatistics]:
        return self._statistics

    def sum_chunks[T: (Floats, PassSums)](self, task: Callable[[FoldedTable], T]) -> T:
        runner, fold_by_label = (
            self.problem.pass_runner,
            {label: fold for fold, label in enumerate(self.labels)},
        )
        total: _PartialTotal[T] = runner.stream.map_reduce(
            partial(_run_task, task, runner.processor, self.rule, fold_by_label), _PartialTotal
        )
        runner.check_checksums(total.column_checksums)
        if self.rule is not None:
            self._check_fold_checksums(total.fold_checksums)
        assert total.value is not None
        return total.value

    def _check_fold_checksums(self, actual: Floats) -> None:
        for part, total in zip(self.statistics, actual, strict=True):
            gram, shift = part.high_low[0], part.shift[-1]
            scale = np.sqrt(gram[0, 0] * gram[-1, -1]) + abs(gram[0, 0] * shift)
            if not abs(gram[0, -1] + gram[0, 0] * shift - total) <= _FOLD_CHECKSUM_TOLERANCE * scale:
                raise ValueError(
                    "the rows of the folds changed between passes; if the source yields its rows in a varying "
                    "order, pass the name of a column of fold labels as cv"
                )

    def create_training_problem(self, held_out_fold: int) -> Problem:
        if held_out_fold == NO_FOLD:
            return self.problem
        statistics, context = self.merge_statistics(held_out_fold), self.problem.context

        def compute_sums(pass_spec: PassSpec) -> PassSums:
            return self.sum_chunks(partial(_compute_training_sums, held_out_fold, pass_spec))

        problem = _TrainingStream(statistics, self.problem.intercept, context)
        problem.source = CallbackRowSource(
            compute_sums, problem.width, statistics.shift, statistics.roundoff, context
        )
        return problem


def _align_statistics(statistics: GramStatistics, schema: Schema) -> GramStatistics:
    """Return the statistics of the columns of `schema`, with zeros for the levels that `statistics` lacks."""
    positions = find_column_positions(schema, statistics.schema)
    return statistics._replace(
        schema=schema,
        high_low=np.pad(statistics.high_low, [(0, 0), (0, 1), (0, 1)])[:, positions[:, None], positions],
        shift=np.append(statistics.shift, 0)[positions],
        roundoff=np.append(statistics.roundoff, 0)[positions],
    )
