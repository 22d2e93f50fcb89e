"""Problems on some of the columns and targets of an in-memory problem, with the same active rows."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import CategoricalColumns, CsrColumns, Table
from fastreg._model.families import Family
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver

type Indices = NDArray[np.intp]


class SubsetProblem(InMemoryProblem):
    """`columns` lists its columns' indices in the [1, X] of `parent`, whose names and values errors report."""

    __slots__ = ("columns", "parent", "used_double_double")

    def __init__(self, parent: InMemoryProblem, table: Table, columns: Indices) -> None:
        dataset = copy(parent.dataset)
        dataset.table = table
        super().__init__(dataset, parent.context)
        self.parent, self.columns, self.used_double_double = parent, columns, False

    def solve_gram(self, solver: LeastSquaresSolver, n_targets: int) -> int:
        status = super().solve_gram(solver, n_targets)
        self.used_double_double = solver.use_double_double
        return status

    def check_values(self, family: Family | None = None) -> None:
        self.parent.check_values(family)

    def describe_column(self, column: int) -> str:
        return self.parent.describe_column(
            int(self.columns[column]) if column <= self.width else self.parent.width + 1
        )


class SubsetFactory:
    """Creates the subsets of `problem`."""

    def __init__(self, problem: InMemoryProblem) -> None:
        self._problem = problem
        table = problem.table
        self._features = _PartIndex(table.parts, table.n_rows)
        self._targets = _PartIndex(table.targets, table.n_rows)
        self._weights = _mark_dropped_rows(table) if table.drop_missing else table.weights

    def create_subset(self, columns: Indices, targets: Indices) -> SubsetProblem:
        """`columns` are increasing indices in [1, X] that start with 0, and `targets` increasing indices in y."""
        table = self._problem.table
        subset = Table(
            table.n_rows,
            self._features.select_parts(columns[1:] - 1),
            self._targets.select_parts(targets),
            self._weights,
            table.offset,
            table.drop_missing,
        )
        return SubsetProblem(self._problem, subset, columns)


class _PartIndex:
    """The parts of a table, with the index of the first column of each."""

    def __init__(self, parts: Sequence[Any], n_rows: int) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(Table(n_rows, [part]).width for part in parts)])

    def select_parts(self, columns: Indices) -> list[Any]:
        starts, bounds = self._starts, np.searchsorted(columns, self._starts)
        counts = np.diff(bounds)
        return [
            self._parts[k]
            if counts[k] == starts[k + 1] - starts[k]
            else _select_columns(self._parts[k], columns[bounds[k] : bounds[k + 1]] - starts[k])
            for k in np.flatnonzero(counts).tolist()
        ]


def _select_columns(part: Any, columns: Indices) -> Any:
    """Return some of the columns of `part`. Consecutive columns of an array are a view."""
    if isinstance(part, np.ndarray):
        is_consecutive = columns[-1] - columns[0] == len(columns) - 1
        return part[:, columns[0] : columns[-1] + 1] if is_consecutive else part[:, columns]
    # The extra entry maps the position -1 of a reference level to itself.
    new_indices = np.full(part.width + 1, -1, np.int32)
    new_indices[columns] = np.arange(len(columns))
    if isinstance(part, CategoricalColumns):
        return CategoricalColumns(part.codes, new_indices[part.positions], len(columns), part.values)
    indices = new_indices[part.indices[: part.indptr[-1]]]
    entries = np.flatnonzero(indices >= 0)
    indptr = np.searchsorted(entries, part.indptr)
    return CsrColumns(indptr, indices[entries].astype(indptr.dtype), part.data[entries], len(columns))


def _mark_dropped_rows(table: Table) -> Any:
    """Return the weights with NaN in each dropped row, so that every subset drops it.

    A weight of 0 would also hide the infinite values in that row, which are errors.
    """
    is_active = table.compute_active_mask()
    if is_active.all():
        return table.weights
    weights = Table(table.n_rows, [], weights=table.weights).read_dense_rows(0, table.n_rows)[:, 0]
    return np.where(~is_active & (weights > 0) & (weights < np.inf), np.nan, weights)
