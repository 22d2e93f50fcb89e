"""Elastic net fits of many columns: solve on a working set, and add the columns that violate the KKT conditions."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.linear_operator import LinearOperator
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.column_subsets import Indices, SubsetFactory
from fastreg._solvers.elastic_net.column_likelihood import ColumnLikelihood, compute_scores
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.elastic_net.coordinate_descent import run_coordinate_descent
from fastreg._solvers.elastic_net.matrix_driver import raise_separated, solve_with_matrix
from fastreg._solvers.glm.driver import raise_invalid_start
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.driver import MAX_MATRIX_DIMENSION
from fastreg._solvers.matrix_free.minimization import MatrixFreeData, MinimizationResult
from fastreg._solvers.matrix_free.objective import Likelihood
from fastreg._solvers.matrix_free.row_space_reduction import is_dense
from fastreg._utils.array_types import Floats

# A column whose score is above this fraction of its threshold joins with the violators, which saves a round.
_CANDIDATE_FRACTION = 0.85
# A round at most doubles the working set, but may add this many columns to a Gram matrix.
_MIN_MATRIX_GROWTH = 48
# Coordinate descent costs little for a column that stays zero, so a round may add this fraction of the row count.
_DESCENT_GROWTH_PER_ROW = 0.25
# After a round that adds more than this fraction of the working set, the next round probably adds columns too, so
# coordinate descent stops at the looser tolerance.
_LARGE_GROWTH_FRACTION, _LOOSE_TOLERANCE = 0.1, 0.1
# Coordinate descent gives way to a matrix after this many passes plus the matrix's cost: the products of its factor
# over the divisor, in units of one stored entry. Without that fallback it stops at the maximum.
_MIN_PASSES, _MATRIX_COST_DIVISOR, _MAX_PASSES = 300, 20, 200_000
# A copy of dense columns may hold this many times the entries of the whole Gram matrix; beyond, all columns are fitted.
_MAX_COPY_RATIO = 4
# See `compute_max_dense_width`.
_ALWAYS_FACTORED_WIDTH, _MAX_COLUMNS_PER_ROW = 500, 4
# A variance from the raw sums has ten digits if it is at least this fraction of the mean square.
_MIN_VARIANCE_FRACTION = 1e-5
_MIN_MEAN_SQUARE = 1e-290  # smaller squares lose digits to underflow
_MAX_GATHERED_VALUES = 1 << 20


def compute_max_dense_width(n_rows: int) -> int:
    """Beyond this many dense columns, passes over them are cheaper than updates of a Cholesky factor."""
    return _ALWAYS_FACTORED_WIDTH + _MAX_COLUMNS_PER_ROW * n_rows


def check_column_moments(problem: InMemoryProblem, means: Floats, squares: Floats) -> None:
    """Raise for a column of [1, X] whose mean square is not finite, or underflows so that it seems constant."""
    if not (is_valid := np.isfinite(squares) & ((squares > _MIN_MEAN_SQUARE) | (means == 0))).all():
        problem.raise_invalid_column(int(is_valid.argmin()))


class WorkingSetSolver:
    """Minimises for one strength after another, each from the previous solution.

    `coef` has a row for each column of [1, X] - `shift` and a column for each output; with several outputs `y`
    holds class indices. `scores` is minus the gradient of deviance / 2 at `coef`, and `columns` is standardised.
    `y` is the problem's target less `target_shift`.
    """

    def __init__(
        self,
        data: MatrixFreeData,
        y: Floats,
        offset: Floats | None,
        spec: ModelSpec,
        columns: ColumnPenalty,
        shift: Floats,
        start: Floats,
        null_deviance: float,
        target_shift: float = 0.0,
    ) -> None:
        assert isinstance(data.problem, InMemoryProblem)
        self.problem, self.shift, self.null_deviance = data.problem, shift, null_deviance
        self.spec = spec._replace(penalty=spec.penalty._replace(standardize=False))
        self.data, self.target_shift = data, target_shift
        self.subsets = SubsetFactory(self.problem)
        lower, upper = columns.lower.copy(), columns.upper.copy()
        is_fixed = np.arange(len(shift)) < (not spec.intercept)
        if spec.penalty.standardize:
            std_devs = self.std_devs
            columns, is_fixed[1:] = columns.standardize(std_devs), spec.intercept & (std_devs == 0)
        lower[is_fixed] = upper[is_fixed] = 0
        self.columns = columns._replace(lower=lower, upper=upper)
        self.coef = np.clip(start, lower[:, None], upper[:, None])
        operator = LinearOperator(data.columns, start.shape[1], shift, self.problem.context)
        self.likelihood = Likelihood(operator, spec.family.code, y, data.weight, offset)
        self.uses_matrix = start.shape[1] == 1 and is_dense(data.columns)
        self.max_matrix_width = min(MAX_MATRIX_DIMENSION, compute_max_dense_width(data.columns.n_rows))
        self.stored: ColumnLikelihood | None = None
        self.stored_columns = np.zeros(1, np.intp)
        self._update_scores()
        if not np.isfinite(self.scores).all():
            self.problem.check_values()
            raise_invalid_start(spec.family, bool(start[1:].any()))

    @cached_property
    def std_devs(self) -> Floats:
        data = self.data
        table, weight = data.columns, data.weight / data.weight.sum()
        center = self.problem.source.compute_center()[: 1 + table.width]
        operator = LinearOperator(table, 1, center, self.problem.context)
        means, squares = (
            operator.multiply_adjoint(weight[:, None], squared)[:, 0] for squared in (False, True)
        )
        check_column_moments(self.problem, means, squares)
        variances = squares - means**2
        # Sparse columns are not shifted, so the sums of those that are far from zero cancel.
        inexact = np.flatnonzero(variances[1:] < _MIN_VARIANCE_FRACTION * squares[1:]) + 1
        for indices in np.array_split(inexact, 1 + len(inexact) * table.n_rows // _MAX_GATHERED_VALUES):
            if len(indices):
                subset = self.subsets.create_subset(np.append(0, indices), np.arange(1))
                values = subset.table.read_dense_rows(0, table.n_rows)[data.is_active, : len(indices)]
                values -= values[0].copy()
                values -= np.einsum("i,ij->j", weight[data.is_active], values)
                variances[indices] = np.einsum("i,ij,ij->j", weight[data.is_active], values, values)
        return np.sqrt(variances[1:])

    def solve(self, l1: float, l2: float) -> MinimizationResult:
        """Raise SeparationError if an estimate is infinite."""
        spec = self.spec._replace(penalty=self.spec.penalty._replace(l1=l1, l2=l2))
        thresholds = l1 * self.columns.l1_factors
        is_member = self.coef.any(axis=1)
        is_member[0 if self.uses_matrix else self.stored_columns] = True
        n_iter, result = 0, None
        while True:
            # For a zero coefficient, the score in the directions that its bounds allow.
            upward = self.scores.max(axis=1) * (self.columns.upper > 0)
            pulls = np.maximum(upward, -self.scores.min(axis=1) * (self.columns.lower < 0)) * ~is_member
            n_violators = np.count_nonzero(pulls > thresholds)
            if result is not None and not n_violators:
                return result._replace(n_iter=n_iter)
            is_member[self._select_columns(pulls, thresholds, is_member)] = True
            members = np.flatnonzero(is_member)
            width, n_rows = self.problem.width, self.problem.table.n_rows
            self.uses_matrix &= len(members) <= self.max_matrix_width
            is_final = self.uses_matrix or n_violators <= _LARGE_GROWTH_FRACTION * len(members)
            if self.uses_matrix:
                if width <= MAX_MATRIX_DIMENSION and n_rows * len(members) > _MAX_COPY_RATIO * width**2:
                    is_member[:], members = True, np.arange(1 + width)
                result = self._solve_with_matrix(members, spec)
            else:
                tol = spec.tol if is_final else max(spec.tol, _LOOSE_TOLERANCE)
                result = self._solve_by_descent(members, spec._replace(tol=tol))
            n_iter += result.n_iter
            self.coef = result.coef
            self._update_scores()
            if not result.converged:
                return result
            result = result if is_final else None

    def _select_columns(self, pulls: Floats, thresholds: Floats, is_member: NDArray[np.bool_]) -> Indices:
        """The columns outside the working set whose scores are nearest to their thresholds, or farthest above."""
        candidates = np.flatnonzero(pulls > _CANDIDATE_FRACTION * thresholds)
        min_growth = _MIN_MATRIX_GROWTH
        if not self.uses_matrix:
            min_growth += int(_DESCENT_GROWTH_PER_ROW * self.problem.table.n_rows)
        with np.errstate(divide="ignore"):
            ratios = pulls[candidates] / thresholds[candidates]
        # Without an L1 term a column is hardly ever zero, so it does not count towards the limit.
        limit = max(int(is_member.sum()), min_growth) + int(np.isinf(ratios).sum())
        return (
            candidates if len(candidates) <= limit else candidates[np.argsort(-ratios, kind="stable")[:limit]]
        )

    def _solve_with_matrix(self, members: Indices, spec: ModelSpec) -> MinimizationResult:
        subset = self.subsets.create_subset(members, np.arange(1))
        subset.is_single_target = True
        columns = ColumnPenalty(*(values[members] for values in self.columns))
        start, shift = self.coef[members, 0], self.shift[members]
        start[0] -= np.einsum("j,j", shift, start)
        try:
            solution, status = solve_with_matrix(subset, spec, columns, start), Status.CONVERGED
        except NotConvergedError as error:
            solution, status = error.solution, Status.NOT_CONVERGED
        coef = np.zeros_like(self.coef)
        coef[members, 0] = solution.params
        coef[0] = self._convert_intercept(solution, shift)
        return MinimizationResult(coef, solution.deviance, solution.residual_ss, solution.n_iter, status)

    def _convert_intercept(self, solution: Solution, shift: Floats) -> float:
        """The intercept of `solution` for the columns less `shift`, and the outcome less `target_shift`."""
        shift_change = np.einsum("j,j", shift[1:] - solution.shift[1:-1], solution.params[1:])
        return float(solution.centered_intercept + (solution.shift[-1] - self.target_shift) + shift_change)

    def _update_scores(self) -> None:
        if self.uses_matrix:
            self.scores = compute_scores(self.likelihood, self.coef)
        else:
            stored = self._store_columns(np.flatnonzero(self.coef.any(axis=1)))
            self.scores = stored.compute_scores(self.coef[self.stored_columns])

    def _store_columns(self, members: Indices) -> ColumnLikelihood:
        if self.stored is None:
            self.stored = ColumnLikelihood(self.likelihood, self.spec.intercept)
        if len(added := np.setdiff1d(members, self.stored_columns, assume_unique=True)):
            self.stored.add_columns(added)
            self.stored_columns = np.append(self.stored_columns, added)
        return self.stored

    def _solve_by_descent(self, members: Indices, spec: ModelSpec) -> MinimizationResult:
        stored = self._store_columns(members)
        indices, n_outputs = self.stored_columns, self.coef.shape[1]
        *columns, shift = (np.repeat(values[indices], n_outputs) for values in (*self.columns, self.shift))
        allows_matrix = n_outputs == 1 and len(members) <= MAX_MATRIX_DIMENSION
        # Without a ridge term, the factor has at most one column for each row.
        n_factored = len(members) if spec.penalty.l2 else min(len(members), self.problem.table.n_rows)
        matrix_cost = _MIN_PASSES + len(members) * n_factored**2 / _MATRIX_COST_DIVISOR / stored.n_entries
        newton, step_solver = run_coordinate_descent(
            stored,
            spec,
            ColumnPenalty(*columns),
            shift,
            self.coef[indices].ravel(),
            min(matrix_cost, _MAX_PASSES) if allows_matrix else _MAX_PASSES,
            self.null_deviance,
        )
        if step_solver.diverging_column:
            raise_separated(self.problem, int(indices[step_solver.diverging_column // n_outputs]))
        coef = np.zeros_like(self.coef)
        coef[indices] = np.clip(newton.get_params(), *columns[2:]).reshape(-1, n_outputs)
        if newton.status != Status.CONVERGED and allows_matrix and newton.n_iter < spec.max_iter:
            self.uses_matrix, self.max_matrix_width, self.coef = True, MAX_MATRIX_DIMENSION, coef
            return self._solve_with_matrix(members, spec._replace(tol=self.spec.tol))
        return MinimizationResult(coef, newton.deviance, newton.pearson, newton.n_iter, newton.status)
