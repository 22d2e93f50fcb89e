"""Fits on a working set of dense columns, which are copied as they join it."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastreg._design.schema import get_array_schema
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._model.solution import NullModel
from fastreg._model.specification import ModelSpec
from fastreg._solvers.column_subsets import SubsetProblem
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.elastic_net.matrix_driver import solve_with_matrix
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.minimization import MatrixFreeData
from fastreg._solvers.path.growing_gram import GrowingGram
from fastreg._solvers.path.model_batch import ModelBatch
from fastreg._solvers.path.training_set import reshift_solution
from fastreg._utils.array_types import Floats

type Indices = NDArray[np.intp]

# The copies are shifted, and the shifts magnify the violations of the columns in their own units.
_TOL_FRACTION = 0.01


class RestrictedFit(NamedTuple):
    coef: Floats  # of the working columns of [1, X - shift]
    n_iter: int


class RestrictedSolver(Protocol):
    """`indices` lists the working columns of [1, X], from the intercept. Rows are the active ones."""

    def add_columns(self, values: Floats, indices: Indices) -> None:
        """`values` has a row for each of the last of `indices`, less its shift, and may be modified."""

    def solve(self, l1: float, l2: float, start: Floats) -> RestrictedFit: ...

    def evaluate(self, coef: Floats) -> tuple[Floats, Floats]:
        """For each row of `coef`, return the score of each data row, and the deviance and Pearson's statistic."""


class RestrictedLeastSquares:
    def __init__(
        self,
        data: MatrixFreeData,
        columns: ColumnPenalty,
        null_model: NullModel,
        means: Floats,
        max_columns: int,
    ) -> None:
        """`means` are those of [1, X - shift], or zeros if there is no intercept."""
        self.columns, self.means, self.mean_outcome = columns, means, null_model.intercept
        self.scales, self.indices = np.sqrt(data.weight[data.is_active]), np.zeros(1, np.intp)
        y = (data.targets[:, 0] - (0 if data.offset is None else data.offset))[data.is_active]
        y -= self.mean_outcome
        if data.problem.intercept:
            y -= np.average(y, weights=self.scales**2)  # the rounding error of a large mean
        self.gram = GrowingGram(y * self.scales, max_columns, data.problem.context)

    def add_columns(self, values: Floats, indices: Indices) -> None:
        added, self.indices = indices[-len(values) :], indices
        values -= self.means[added, None]
        values *= self.scales
        self.gram.add_columns(values, ColumnPenalty(*(vector[added] for vector in self.columns)))

    def solve(self, l1: float, l2: float, start: Floats) -> RestrictedFit:
        slopes = self.gram.solve(l1, l2, start[1:])
        return RestrictedFit(
            np.append(self.mean_outcome - (self.means[self.indices[1:]] * slopes).sum(), slopes), 1
        )

    def evaluate(self, coef: Floats) -> tuple[Floats, Floats]:
        residuals = self.gram.compute_residuals(coef[:, 1:])
        return residuals * self.scales, np.tile((residuals**2).sum(axis=1), (2, 1))


class RestrictedGlm:
    def __init__(self, data: MatrixFreeData, columns: ColumnPenalty, model: ModelSpec) -> None:
        assert isinstance(data.problem, InMemoryProblem)
        self.parent, self.columns = data.problem, columns
        self.model = model._replace(tol=_TOL_FRACTION * model.tol)
        self.y, weights = data.targets[data.is_active, 0], data.weight[data.is_active]
        self.weights = None if (weights == 1).all() else weights
        self.offset = None if data.offset is None else data.offset[data.is_active]
        self.values = np.empty((0, len(self.y)))
        self.add_columns(self.values, np.zeros(1, np.intp))

    def add_columns(self, values: Floats, indices: Indices) -> None:
        self.values, self.indices = np.concatenate([self.values, values]), indices

    def _create_table(self, values: Floats) -> Table:
        return Table(len(self.y), [values.T] if len(values) else [], [self.y], self.weights, self.offset)

    def solve(self, l1: float, l2: float, start: Floats) -> RestrictedFit:
        problem = SubsetProblem(self.parent, self._create_table(self.values), self.indices)
        problem.schema = get_array_schema(len(self.values))
        model = self.model._replace(penalty=self.model.penalty._replace(l1=l1, l2=l2, standardize=False))
        columns = ColumnPenalty(*(vector[self.indices] for vector in self.columns))
        solution = solve_with_matrix(problem, model, columns, start)
        return RestrictedFit(reshift_solution(solution, np.zeros(len(start))), solution.n_iter)

    def evaluate(self, coef: Floats) -> tuple[Floats, Floats]:
        source = TableSource(self._create_table(self.values), self.parent.context)
        batch = ModelBatch(source, self.model.family.code, np.zeros(coef.shape[1]), coef)
        return batch.compute_row_scores(), batch.compute_deviances()
