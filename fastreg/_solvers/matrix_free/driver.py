"""Penalised fits for which a p x p matrix is too large or too slow."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind, SumStatistic
from fastreg._engine.table import Table
from fastreg._model.families import Family
from fastreg._model.solution import NotConvergedError, NullModel, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.driver import check_outcomes
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.matrix_free.minimization import (
    MAX_PASSES,
    MatrixFreeData,
    MinimizationResult,
    minimize_deviance,
)
from fastreg._solvers.matrix_free.row_space_reduction import RowSpaceReduction, is_dense
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# The dimension of the largest matrix to fall back on when the iteration is slow.
MAX_MATRIX_DIMENSION = 4_000
# Below this width a p x p matrix is always cheap.
_MIN_WIDTH = 100
# With more columns per row than this, the n x n matrix X X' is cheaper than the p x p matrix.
_MIN_COLUMNS_PER_ROW = 1.5
# The widths from which the iteration is faster than a matrix; for least squares, with one target.
_DENSE_GLM_WIDTH, _SPARSE_GLM_WIDTH = 150, 300
_DENSE_LINEAR_WIDTH, _SPARSE_LINEAR_WIDTH = 2_000, 300
# Up to this many rows per target, the row space reduction is faster than the iteration.
_MAX_REDUCTION_ROWS_PER_TARGET = 300
# The relative accuracy of least squares. That of a GLM is tol / _TOLERANCE_DIVISOR, but no finer.
_FINEST_ACCURACY = 1e-12
_TOLERANCE_DIVISOR = 1e4
# Without a penalty, an iteration that could fall back on a matrix must reach at least this accuracy.
_UNPENALIZED_ACCURACY = 1e-9
# A fit is refined if its estimated rounding error exceeds this multiple of the required accuracy.
ROUNDING_ERROR_MARGIN = 10

type MatrixSolver = Callable[[Problem, ModelSpec, Floats | None], Solution]


def has_few_rows(table: Table) -> bool:
    return table.width >= _MIN_WIDTH and table.width > _MIN_COLUMNS_PER_ROW * table.n_rows and is_dense(table)


def is_wide(table: Table, family: Family) -> bool:
    """Whether to avoid a p x p matrix. Least squares needs one for all targets, and a GLM one per step."""
    if table.width < _MIN_WIDTH:
        return False
    if not family.is_linear:
        min_width = _DENSE_GLM_WIDTH if is_dense(table) else _SPARSE_GLM_WIDTH
        return table.width >= min_width or has_few_rows(table)
    single_target_width = _DENSE_LINEAR_WIDTH if is_dense(table) else _SPARSE_LINEAR_WIDTH
    max_width = single_target_width * table.n_targets ** (1 / 3)
    return table.width > min(max_width, MAX_MATRIX_DIMENSION) or has_few_rows(table)


def solve_penalized(
    problem: Problem, spec: ModelSpec, start: Floats | None, solve_with_matrix: MatrixSolver
) -> Solution:
    """`solve_with_matrix` solves the same model with a p x p matrix. `problem` must allow random access."""
    family = spec.family
    accuracy = _FINEST_ACCURACY if family.is_linear else max(spec.tol / _TOLERANCE_DIVISOR, _FINEST_ACCURACY)
    if not is_wide(problem.table, family):
        return solve_with_matrix(problem, spec, start)
    return solve_wide(problem, spec, None if family.is_linear else start, accuracy, solve_with_matrix)


def solve_wide(
    problem: Problem,
    spec: ModelSpec,
    start: Floats | None,
    accuracy: float,
    solve_with_matrix: MatrixSolver,
) -> Solution:
    """Solve to a relative error of `accuracy`. Without a penalty, this finds the least-norm solution.

    `solve_with_matrix` solves the reduced problem if `has_few_rows`, and is otherwise the fallback.
    """
    fit = MatrixFreeFit(problem, spec, accuracy)
    table = fit.data.columns
    is_reducible = has_few_rows(table) and table.n_rows <= MAX_MATRIX_DIMENSION
    prefers_reduction = (
        table.n_rows <= _MAX_REDUCTION_ROWS_PER_TARGET * problem.n_targets or not spec.penalty.l2
    )
    if is_reducible and prefers_reduction and start is None:
        return fit.solve_reduced(solve_with_matrix)
    allows_matrix = table.width <= MAX_MATRIX_DIMENSION
    # The limit is an empirical estimate of the cost of the fallback, in passes.
    max_passes = 20 + table.n_rows / 8 if is_reducible else table.width if allows_matrix else MAX_PASSES
    if allows_matrix and not spec.penalty.l2:
        # The condition number is then unbounded, so only an iteration that converges quickly is reliable.
        max_passes = 30 + (table.width / 150) ** 2
        fit.accuracy = min(accuracy, _UNPENALIZED_ACCURACY)
    try:
        return fit.solve_iteratively(start, max_passes, least_norm=not spec.penalty.l2)
    except NotConvergedError as error:
        if error.solution.n_iter >= spec.max_iter or not (is_reducible or allows_matrix):
            raise
    return fit.solve_reduced(solve_with_matrix) if is_reducible else solve_with_matrix(problem, spec, start)


class MatrixFreeFit:
    """The matrix-free methods for one problem. Construction checks the outcomes and fits the null model."""

    def __init__(self, problem: Problem, spec: ModelSpec, accuracy: float) -> None:
        self.problem, self.spec, self.family, self.accuracy = problem, spec, spec.family, accuracy
        self.data = MatrixFreeData(problem)
        self.target_shift = np.zeros(problem.n_targets)
        self.targets, self.offset = self.data.targets, self.data.offset
        self.null_model = (
            self._fit_linear_null_model() if spec.family.is_linear else self._fit_glm_null_model()
        )

    def _fit_glm_null_model(self) -> NullModel:
        solver = GlmSolver(self.spec, 0)
        check_outcomes(
            self.problem, self.family, solver, solver.run(self.problem.source, null_model_only=True)
        )
        null_model = solver.get_null_model()
        return null_model._replace(deviance=np.array([null_model.deviance]))

    def _fit_linear_null_model(self) -> NullModel:
        problem, weight = self.problem, self.data.weight
        sums = problem.source.compute_sums(PassSpec(ReductionKind.RESPONSE_STATISTICS, 1, needs_matrix=False))
        n_rows, total_weight = sums.totals[SumStatistic.N_ACTIVE], sums.totals[SumStatistic.WEIGHT]
        if sums.maxima[MaxStatistic.INVALID]:
            problem.raise_invalid_column(0)
        if not n_rows:
            problem.raise_no_rows()
        with np.errstate(all="ignore"):
            targets = self.targets if self.offset is None else self.targets - self.offset[:, None]
            if problem.intercept:
                self.target_shift = np.einsum("i,ik->k", weight, targets) / total_weight
            self.targets, self.offset = targets - self.target_shift, None
            deviance = np.einsum("i,ik,ik->k", weight, self.targets, self.targets)
        if not np.isfinite(deviance).all():
            problem.raise_invalid_column(1 + problem.width)
        return NullModel(
            deviance=deviance,
            intercept=0.0,
            start=0.0,
            curvature=1.0,
            mean_outcome=0.0,
            n_rows=float(n_rows),
            n_obs=float(total_weight if self.spec.has_frequency_weights else n_rows),
            total_weight=float(total_weight),
            log_weight=float(sums.totals[SumStatistic.LOG_WEIGHT]),
            loglik_constant=0.0,
        )

    def solve_iteratively(self, start: Floats | None, max_passes: float, least_norm: bool) -> Solution:
        """Run truncated Newton from the raw parameters `start`, or from the null model."""
        shift = self.data.compute_shift()
        if start is None:
            coef = np.zeros((len(shift), len(self.target_shift)))
            coef[0] = self.null_model.intercept
        else:
            coef = unshift_coefficients(start[:, None], -shift)
        return self._minimize_from(coef, shift, max_passes, least_norm, is_warm_start=start is not None)

    def solve_reduced(self, solve_with_matrix: MatrixSolver) -> Solution:
        """Solve the reduced problem, then iterate on the full one if the reduction's error is too large."""
        max_curvature = (self.null_model.curvature or 1) * self.data.weight.max()
        reduction = RowSpaceReduction(self.data, self.spec.penalty.l2 / max_curvature)
        try:
            reduced, message = solve_with_matrix(reduction.problem, self.spec, None), ""
        except NotConvergedError as error:
            reduced, message = error.solution, str(error)
        coef = reduction.expand_coefficients(reduced.params.reshape(len(reduced.params), -1))
        coef[0] -= self.target_shift
        if self.spec.penalty.l2 and reduction.error > ROUNDING_ERROR_MARGIN * self.accuracy and not message:
            solution = self._minimize_from(coef, reduction.shift, MAX_PASSES, is_warm_start=True)
            return replace(solution, n_iter=1 if self.family.is_linear else reduced.n_iter + solution.n_iter)
        solution = self._build_solution(
            coef, reduction.shift, reduced.deviance, reduced.pearson_chi2, reduced.n_iter
        )
        if message:
            raise NotConvergedError(message, solution)
        return solution

    def _minimize_from(
        self,
        coef: Floats,
        shift: Floats,
        max_passes: float,
        least_norm: bool = False,
        is_warm_start: bool = False,
    ) -> Solution:
        spec = self.spec._replace(tol=self.accuracy)
        results = [
            minimize_deviance(
                self.data,
                self.targets[:, k],
                self.offset,
                spec,
                shift,
                coef[:, k : k + 1],
                least_norm=least_norm,
                max_passes=max_passes,
                reference_deviance=self.null_model.deviance[k] * is_warm_start,
            )
            for k in range(coef.shape[1])
        ]
        n_iter = max(result.n_iter for result in results)
        solution = self._build_solution(
            np.hstack([result.coef for result in results]),
            shift,
            [result.deviance for result in results],
            results[0].pearson,
            n_iter,
        )
        for result in results:
            if result.status == Status.INVALID_START and self.data.columns.width > MAX_MATRIX_DIMENSION:
                raise ValueError(self._format_convergence_error(result))
            if not result.converged:
                raise NotConvergedError(self._format_convergence_error(result), solution)
        return replace(solution, n_iter=1) if self.family.is_linear else solution

    def _format_convergence_error(self, result: MinimizationResult) -> str:
        if result.status == Status.INVALID_START:
            return (
                "the objective is not finite at the start: X is too large to square in float64, or some mean "
                f"is outside the range of family={self.family.name!r}. Rescale X, or pass a valid `start`"
            )
        advice = f"increase l2={self.spec.penalty.l2:g}, or rescale X"
        if result.n_iter >= self.spec.max_iter:
            advice = f"increase max_iter={self.spec.max_iter}"
        return (
            f"the fit did not converge in {result.n_iter} iterations: {advice}. "
            "The last iterate is this error's .fit"
        )

    def _build_solution(
        self, coef: Floats, shift: Floats, deviance: object, pearson: float | None, n_iter: int
    ) -> Solution:
        params, deviances = unshift_coefficients(coef, shift), np.reshape(np.array(deviance, float), -1)
        params[0] += self.target_shift
        params.flags.writeable = False
        target_index = 0 if self.problem.is_single_target and len(deviances) == 1 else slice(None)
        null_model = self.null_model._replace(deviance=self.null_model.deviance[target_index])
        shift, rank = np.concatenate([shift, self.target_shift]), self.problem.width + self.problem.intercept
        solution = null_model.build_solution(
            params[:, target_index], coef[0].copy()[target_index], shift, deviances[target_index], rank
        )
        solution.pearson_chi2, solution.n_iter = pearson, n_iter
        return solution
