"""The path of one training set with too many columns for a p x p matrix."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from fastreg._model.path_solution import PathSpec
from fastreg._model.solution import NullModel
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.elastic_net.wide_driver import WideElasticNet
from fastreg._solvers.elastic_net.working_set import check_column_moments
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.minimization import MatrixFreeData
from fastreg._solvers.path.dense_projection import DenseProjection
from fastreg._solvers.path.null_fit import (
    check_null_scores,
    create_kkt_test,
    fit_null_model,
)
from fastreg._solvers.path.restricted_fits import (
    Indices,
)
from fastreg._solvers.path.training_set import (
    TrainingSet,
    build_training_set,
    find_null_strength,
    reshift_solution,
)
from fastreg._utils.array_types import Floats

# A copy of more than this fraction of the columns, unless it is small, costs more memory than it saves time.
_MAX_COPIED_FRACTION, _SMALL_COPY_ENTRIES = 0.5, 1 << 20
# An L1 strength that no score reaches, and whose products with factors and tolerances are finite.
_UNREACHABLE_L1 = 1e150


class SolvedModel(NamedTuple):
    coef: Floats  # of [1, X - shift], for an unshifted y
    deviance: float
    pearson_chi2: float
    n_iter: int
    kkt_violation: float


class PathLimitError(Exception):
    """A `DenseTrainingPath` needs too many columns, or its solution fails the KKT test. A `SequentialPath` goes on."""


def get_copy_limit(problem: InMemoryProblem) -> int:
    """Return the number of dense columns that may be copied."""
    return int(max(_MAX_COPIED_FRACTION * problem.width, _SMALL_COPY_ENTRIES // problem.table.n_rows))


class TrainingPath(ABC):
    """`coef` and `scores` cover [1, X - shift]. They start at the fit of the unpenalised columns."""

    null_model: NullModel
    training: TrainingSet
    shift: Floats
    coef: Floats
    scores: Floats
    curvatures: Floats  # the approximate diagonal of the Hessian

    def __init__(
        self, problem: InMemoryProblem, spec: PathSpec, held_out_fold: int, total_weight: float
    ) -> None:
        self.problem, self.spec, self.held_out_fold = problem, spec, held_out_fold
        self.null_model = fit_null_model(problem, spec.model)
        self.share = self.null_model.total_weight / total_weight

    def _set_moments(self, means: Floats | float, std_devs: Floats) -> None:
        """`means` are those of ``X - shift``."""
        model, null_model = self.spec.model, self.null_model
        columns = resolve_penalty(model.penalty, self.problem.schema)
        self.training = build_training_set(self.held_out_fold, self.share, columns, std_devs, model)
        self.kkt_test = create_kkt_test(model, null_model, self.shift, self.training)
        self.curvatures = (
            abs(null_model.curvature or 1) * null_model.total_weight * np.append(1, std_devs**2 + means**2)
        )
        self.norms = np.sqrt(self.curvatures)

    def _split_strength(self, strength: float) -> tuple[float, float]:
        penalty = self.spec.get_model_at(strength * self.share).penalty
        return penalty.l1, penalty.l2

    def _find_null_strength(self) -> float:
        check_null_scores(self.scores, self.spec.model)
        return find_null_strength(self.spec.l1_ratio, self.training.columns, self.scores) / self.share

    @abstractmethod
    def solve_next(self, strengths: Floats) -> list[SolvedModel]:
        """Return the solutions of some leading `strengths`. It may be none, if other progress was made."""


class SequentialPath(TrainingPath):
    """Each strength is a single fit from the previous one, for columns of any kind."""

    def __init__(
        self, problem: InMemoryProblem, spec: PathSpec, held_out_fold: int, total_weight: float,
        start: Floats | None = None,
    ) -> None:  # fmt: skip
        """With the raw coefficients `start`, the path continues from there."""
        super().__init__(problem, spec, held_out_fold, total_weight)
        self.solver = WideElasticNet(problem, spec.model, start)
        self.shift = self.solver.solver.shift
        self._set_moments(0.0, self.solver.solver.std_devs)
        self.null_strength, self.null_solution = np.inf, None
        if start is None:
            self.null_solution = self._solve_model(_UNREACHABLE_L1, 0)
            self.null_strength = self._find_null_strength()

    def _solve_model(self, l1: float, l2: float) -> SolvedModel:
        solution = self.solver.solve(l1, l2)
        self.coef, self.scores = reshift_solution(solution, self.shift), self.solver.solver.scores[:, 0]
        return SolvedModel(self.coef, solution.deviance, solution.residual_ss, solution.n_iter, 0)

    def solve_next(self, strengths: Floats) -> list[SolvedModel]:
        l1, l2 = self._split_strength(strengths[0])
        solved = self.null_solution if strengths[0] >= self.null_strength else None
        solved = solved or self._solve_model(l1, l2)
        violation = self.kkt_test.measure_violations(self.norms, l1, l2, self.coef, self.scores)[0]
        return [solved._replace(kkt_violation=violation)]


class DenseTrainingPath(TrainingPath):
    """`projection` gives the scores of all columns from those of the active rows."""

    def __init__(
        self, problem: InMemoryProblem, spec: PathSpec, held_out_fold: int, total_weight: float
    ) -> None:
        super().__init__(problem, spec, held_out_fold, total_weight)
        self.data = data = MatrixFreeData(problem)
        rows, center = np.flatnonzero(data.is_active), problem.source.compute_center()[:-1]
        self.shift = center * spec.model.intercept
        self.projection = DenseProjection(problem.table, rows, self.shift, problem.context)
        means, std_devs = self._compute_moments(data, rows, center)
        self.means = means + (center - self.shift)[1:]
        self._set_moments(self.means, std_devs)

    def _compute_moments(self, data: MatrixFreeData, rows: Indices, center: Floats) -> tuple[Floats, Floats]:
        """Return the means of ``X - center``, in which a constant column is exactly 0, and the deviations."""
        projection = DenseProjection(self.problem.table, rows, center, self.problem.context)
        weights = data.weight[None, rows] / self.null_model.total_weight
        means, squares = (projection.project(weights, squared)[0] for squared in (False, True))
        check_column_moments(self.problem, means, squares)
        return means[1:], np.sqrt(np.maximum(squares - means**2, 0))[1:]
