"""Finite coefficients for any data: of minimum norm for collinear columns, and large for separated rows."""

from dataclasses import replace

import numpy as np
lazy from scipy.linalg import lstsq

from fastreg._exceptions import SeparationError
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.least_squares.driver import read_aliasing, run_least_squares
from fastreg._solvers.matrix_free.driver import (
    MAX_MATRIX_DIMENSION,
    MatrixFreeFit,
    MatrixSolver,
    has_few_rows,
    is_wide,
    solve_wide,
)
from fastreg._solvers.matrix_free.minimization import MAX_PASSES
from fastreg._solvers.matrix_free.row_space_reduction import is_dense
from fastreg._solvers.multinomial.driver import solve_multinomial
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.elastic_net.driver import solve_elastic_net
lazy from fastreg._solvers.elastic_net.multinomial_driver import solve_multinomial_elastic_net
lazy from fastreg._solvers.multinomial.block_hessian import maximize_multinomial

# Under separation each step divides the deviance by a constant factor, so a tighter tolerance gains no digit.
_SEPARATED_ACCURACY = 1e-6
# The elastic net solvers also bound each score by a thousandth of their `tol`, so this multiple of an accuracy does.
_KKT_TOLERANCE_MULTIPLE = 10
# Up to this width, an unpenalised GLM is solved with a matrix even if it is wide.
_MAX_UNPENALIZED_MATRIX_WIDTH = 1_000
# Up to this many parameters, so is an unpenalised multinomial model.
_MAX_CLASS_MATRIX_PARAMS = 128


class MinimumNormSolver:
    """A solve sets `n_iter`, `converged` and, if it used a Cholesky factor, `factored_solution`."""

    def __init__(self, spec: ModelSpec, accuracy: float, estimate_with_matrix: MatrixSolver) -> None:
        self.spec, self.accuracy, self.estimate_with_matrix = spec, accuracy, estimate_with_matrix
        self.factored_solution: Solution | None = None
        self.n_iter, self.converged = 1, True
        self.kkt_tolerance = _KKT_TOLERANCE_MULTIPLE * accuracy

    def solve(self, problem: Problem, start: Floats | None = None) -> Floats:
        """Return the parameters, with a row for each column of [1, X] and a column for each target."""
        try:
            if not self.spec.penalty.is_uniform_ridge:
                solution = solve_elastic_net(problem, self.spec._replace(tol=self.kkt_tolerance), start)
            elif self._should_solve_matrix_free(problem):
                solution = solve_wide(problem, self.spec, start, self.accuracy, self._solve_with_matrix)
            else:
                solution = self._solve_with_matrix(problem, self.spec, start)
        except NotConvergedError as error:
            solution, self.converged = error.solution, False
        self.n_iter = solution.n_iter
        return solution.params.reshape(len(solution.params), -1)

    def solve_classification(self, problem: Problem, n_classes: int, start: Floats | None) -> Floats:
        """Return the parameters for a target of class indices: a column per class, or one if n_classes=2."""
        if n_classes == 2:
            try:
                return self.solve(problem, None if start is None else start[:, 0])
            except SeparationError:
                pass  # One class has zero weight.
        if not self.spec.penalty.is_uniform_ridge:
            spec = self.spec._replace(tol=self.kkt_tolerance)
            minimum = solve_multinomial_elastic_net(problem, n_classes, spec, start)
            self.n_iter, self.converged = minimum.n_iter, minimum.converged
            return minimum.coef
        if (
            n_classes > 2
            and (params := self._solve_classes_with_matrix(problem, n_classes, start)) is not None
        ):
            return params
        spec = self.spec._replace(tol=self.accuracy)
        can_form_matrix = problem.width <= MAX_MATRIX_DIMENSION / 2 and not has_few_rows(problem.table)
        minimum = solve_multinomial(problem, n_classes, spec, start, not (spec.penalty.l2 or can_form_matrix))
        self.n_iter, self.converged = minimum.n_iter, minimum.converged
        return self._remove_null_space_component(problem, minimum.coef) if can_form_matrix else minimum.coef

    def _solve_classes_with_matrix(
        self, problem: Problem, n_classes: int, start: Floats | None
    ) -> Floats | None:
        """Without a penalty the Hessian is as fast for few parameters, and exact at any condition number."""
        if self.spec.penalty or (n_classes - 1) * (1 + problem.width) > _MAX_CLASS_MATRIX_PARAMS:
            return None
        try:
            start = None if start is None else start[:, 1:] - start[:, :1]
            solution = maximize_multinomial(problem, n_classes, self.spec, start).solution
        except SeparationError, NotConvergedError:
            return None
        if len(solution.get_separating_directions()):
            return None
        self.n_iter, params = solution.n_iter, np.pad(solution.params, ((0, 0), (1, 0)))
        params -= params.mean(axis=1, keepdims=True)
        if solution.degeneracy is None:
            return params
        return _minimize_slope_norm(params, solution.degeneracy.dependencies, solution.shift)

    def _should_solve_matrix_free(self, problem: Problem) -> bool:
        """Without a penalty the matrix-free solver cannot scale the columns, which favours a matrix."""
        table = problem.table
        if not is_wide(table, self.spec.family):
            return False
        if self.spec.penalty.l2 or has_few_rows(table):
            return True
        return (
            not is_dense(table) if self.spec.family.is_linear else table.width > _MAX_UNPENALIZED_MATRIX_WIDTH
        )

    def _solve_with_matrix(self, problem: Problem, spec: ModelSpec, start: Floats | None) -> Solution:
        try:
            solution = self.estimate_with_matrix(problem, spec, start)
        except SeparationError:
            return self._solve_separated(problem)
        except NotConvergedError as error:
            if spec.penalty and error.solution.n_iter >= spec.max_iter:
                raise
            return self._solve_separated(problem)
        if len(solution.get_separating_directions()):
            return self._solve_separated(problem)
        self.factored_solution = solution
        if solution.degeneracy is None:
            return solution
        params = _minimize_slope_norm(solution.params, solution.degeneracy.dependencies, solution.shift)
        return replace(solution, params=params)

    def _solve_separated(self, problem: Problem) -> Solution:
        fit = MatrixFreeFit(problem, self.spec, _SEPARATED_ACCURACY)
        solution = fit.solve_iteratively(None, MAX_PASSES, least_norm=False)
        return replace(solution, params=self._remove_null_space_component(problem, solution.params))

    def _remove_null_space_component(self, problem: Problem, params: Floats) -> Floats:
        if self.spec.penalty.l2:
            return params
        column_solver = run_least_squares(problem, 0)
        return _minimize_slope_norm(
            params,
            read_aliasing(column_solver, problem.intercept).dependencies,
            column_solver.get_solution(False).shift,
        )


def _minimize_slope_norm(params: Floats, dependencies: Floats, shift: Floats) -> Floats:
    """Add to `params` the combination of `dependencies` that minimises the Euclidean norm of the slopes."""
    # A constant column depends on the intercept alone, and already has no effect.
    null_vectors = dependencies[np.count_nonzero(dependencies[:, 1:], axis=1) > 1]
    if not len(null_vectors):
        return params
    null_vectors /= np.abs(null_vectors[:, 1:]).max(axis=1, keepdims=True)
    null_vectors = unshift_coefficients(null_vectors.T, shift).T
    minimum_norm_params: Floats = (
        params - null_vectors.T @ lstsq(null_vectors[:, 1:].T, params[1:], lapack_driver="gelsy")[0]
    )
    return minimum_norm_params
