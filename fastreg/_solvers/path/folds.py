"""The rows of a problem, divided into the folds of a cross-validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from copy import copy
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._design.dataset import Dataset
from fastreg._design.key_columns import NO_KEYS
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.gram_statistics import GramStatistics, compute_gram_statistics
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

type FoldCodes = NDArray[np.intp]
# The index of each row's fold, and the label of each index.
type FoldAssignment = tuple[FoldCodes, list[Hashable]]

NO_FOLD = -1  # the fold that the model of all rows holds out


class FoldRule(NamedTuple):
    """`n_folds` random folds or, if that is 0, a fold for each label in the dataset's cluster key."""

    n_folds: int
    seed: int = 0

    def assign_rows(self, dataset: Dataset) -> FoldAssignment:
        """Each run of `n_folds` rows has one row of each fold, in random order.

        The folds are thus of equal size, and a row's fold depends on its index alone, so a stream needs no row count.
        """
        if not self.n_folds:
            key, *other_keys = dataset.keys.clusters
            if other_keys:
                raise ValueError(f"cv must be one column of labels, not {1 + len(other_keys)}")
            return key.codes.astype(np.intp), key.list_labels()
        n_skipped, n_rows = dataset.first_row % self.n_folds, dataset.table.n_rows
        generator = np.random.Generator(np.random.PCG64(self.seed).advance(dataset.first_row - n_skipped))
        keys = generator.random((-(-(n_skipped + n_rows) // self.n_folds), self.n_folds))
        return keys.argsort(axis=1).ravel()[n_skipped:][:n_rows], list(range(self.n_folds))


class FoldedTable:
    """A table with the fold of each row. If `codes` is None, all rows are in fold 0."""

    def __init__(
        self, table: Table, codes: FoldCodes | None, n_folds: int, context: ExecutionContext
    ) -> None:
        self.table, self.codes, self.n_folds, self.context = table, codes, n_folds, context

    @cached_property
    def _index(self) -> GroupIndex:
        return GroupIndex(self.codes, self.n_folds, self.table.n_rows, self.context)

    def select_folds(self, folds: range, source: TableSource | None = None) -> TableSource:
        """Return `source`, or a new one, restricted to the rows of the consecutive `folds`."""
        source = source or TableSource(self.table, self.context)
        start, stop = self._index.get_positions(folds[0])[0], self._index.get_positions(folds[-1])[1]
        self._index.select_positions(source, start, stop)
        return source

    def select_rows(self, fold: int) -> TableSource:
        """Return a source of the rows of `fold`, or of all rows for NO_FOLD."""
        if fold == NO_FOLD:
            return TableSource(self.table, self.context)
        return self.select_folds(range(fold, fold + 1))

    def read_weights(self) -> Floats:
        """Return the weight of each row, which is 0 if it is inactive."""
        table = self.table
        weights = Table(table.n_rows, [], weights=table.weights).read_dense_rows(0, table.n_rows)[:, 0]
        return np.where(table.compute_active_mask(), weights, 0) if table.drop_missing else weights

    def exclude_fold(self, fold: int) -> Table:
        """Return the table with a weight of 0 in the rows of `fold`."""
        table = self.table
        weights = np.where(self.codes == fold, 0, self.read_weights())
        return Table(table.n_rows, table.parts, table.targets, weights, table.offset, table.drop_missing)

    def compute_statistics(self, dataset: Dataset) -> list[GramStatistics | None]:
        """Return the statistics of each fold of `dataset`, which has this table; None for an empty fold."""
        return [
            compute_gram_statistics(dataset, self.context, partial(self.select_folds, range(fold, fold + 1)))
            for fold in range(self.n_folds)
        ]


class FoldedProblem(ABC):
    """`problem` with `n_folds` folds, each of which has active rows. One fold means no cross-validation."""

    problem: Problem
    labels: list[Hashable]

    @property
    def n_folds(self) -> int:
        return len(self.labels)

    @property
    def held_out_folds(self) -> list[int]:
        """The fold that each training set holds out."""
        return [NO_FOLD, *range(self.n_folds if self.n_folds > 1 else 0)]

    @property
    @abstractmethod
    def statistics(self) -> list[GramStatistics]:
        """The Gram statistics of each fold, on the columns of `problem`."""

    @abstractmethod
    def sum_chunks(self, task: Callable[[FoldedTable], Floats]) -> Floats:
        """Return the sum of `task` over the chunks of rows. `task` must be picklable."""

    @abstractmethod
    def create_training_problem(self, held_out_fold: int) -> Problem:
        """Return the problem without the rows of `held_out_fold`."""

    def merge_statistics(self, held_out_fold: int) -> GramStatistics:
        """Return the statistics of the rows outside `held_out_fold`."""
        parts = (part for fold, part in enumerate(self.statistics) if fold != held_out_fold)
        return reduce(GramStatistics.merge, parts)


class InMemoryFolds(FoldedProblem):
    problem: InMemoryProblem

    def __init__(self, problem: InMemoryProblem, assignment: FoldAssignment | None) -> None:
        if problem.n_clusters:
            dataset = copy(problem.dataset)
            dataset.keys, dataset.clusters, dataset.n_clusters = NO_KEYS, None, 0
            problem = InMemoryProblem(dataset, problem.context)
        self.problem, table = problem, problem.table
        codes, self.labels = None, [0]
        if assignment is not None:
            codes, labels = assignment
            is_used = np.bincount(codes[table.compute_active_mask()], minlength=len(labels)) > 0
            if not is_used.any():
                problem.check_values()
                problem.raise_no_rows()
            if not is_used.all():
                codes = np.maximum(is_used.cumsum() - 1, 0)[codes]
            self.labels = [labels[i] for i in np.flatnonzero(is_used)]
        self.rows = FoldedTable(table, codes, self.n_folds, problem.context)

    @cached_property
    def statistics(self) -> list[GramStatistics]:
        statistics = [part for part in self.rows.compute_statistics(self.problem.dataset) if part is not None]
        if not statistics:
            self.problem.raise_no_rows()
        return statistics

    def sum_chunks(self, task: Callable[[FoldedTable], Floats]) -> Floats:
        return task(self.rows)

    def create_training_problem(self, held_out_fold: int) -> InMemoryProblem:
        if held_out_fold == NO_FOLD:
            return self.problem
        dataset = copy(self.problem.dataset)
        dataset.table = self.rows.exclude_fold(held_out_fold)
        return InMemoryProblem(dataset, self.problem.context)


def compute_labeled_statistics(
    dataset: Dataset, rule: FoldRule, context: ExecutionContext
) -> dict[Hashable, GramStatistics]:
    """Return the statistics of the folds that have active rows in one chunk, by label."""
    codes, labels = rule.assign_rows(dataset)
    if not labels:
        return {}
    statistics = FoldedTable(dataset.table, codes, len(labels), context).compute_statistics(dataset)
    return {label: part for label, part in zip(labels, statistics, strict=True) if part is not None}


class GramFolds(FoldedProblem):
    """The one fold of a problem that has no rows."""

    problem: GramProblem

    def __init__(self, problem: GramProblem) -> None:
        self.problem, self.labels = problem, [0]

    @property
    def statistics(self) -> list[GramStatistics]:
        return [self.problem.statistics]

    def sum_chunks(self, task: Callable[[FoldedTable], Floats]) -> Floats:
        raise TypeError("a Gram matrix has no rows to read")

    def create_training_problem(self, held_out_fold: int) -> Problem:
        return self.problem
