"""Run the least squares solver on a Problem. The other solvers also use it to detect aliased columns."""

import numpy as np

from fastreg._model.penalties import NO_PENALTY, Penalty
from fastreg._model.solution import UNRESOLVED_RESIDUALS_REASON, Degeneracy, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver, LeastSquaresStatus
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.least_squares.iterative_refinement import (
    refine_double_double_solution,
    refine_float64_solution,
)

# Above this many products, iterative refinement costs much less than a double-double Gram matrix.
_MIN_REFINEMENT_PRODUCTS = 3e6
# Keeps a normalised dependency finite when its columns have no noise.
MIN_DEPENDENCY_TOLERANCE = 1e-150


def solve_least_squares(problem: Problem, spec: ModelSpec) -> Solution:
    """Fit with classical standard errors. Refine the fit if the Gram matrix cannot resolve the deviance."""
    solver = run_least_squares(problem, problem.n_targets, spec.penalty, spec.has_frequency_weights)
    solution = read_solution(solver, problem)
    if not solver.needs_residual_pass():
        return solution
    if Capability.REPEATED_PASSES not in problem.capabilities:
        if solver.has_accurate_deviance() and solver.has_accurate_estimates():
            return solution
        if not problem.enable_repeated_passes():
            return _remove_inaccurate_results(solver, solution)
    return refine_double_double_solution(problem, solver, solution)[0]


def _remove_inaccurate_results(solver: LeastSquaresSolver, solution: Solution) -> Solution:
    """For rows that cannot be read again, keep the estimates if they are accurate, and otherwise raise."""
    if solver.has_accurate_deviance():
        return solution
    if not solver.has_accurate_estimates():
        raise ValueError(f"the estimates cannot be computed accurately: {UNRESOLVED_RESIDUALS_REASON}")
    solution.inverse_cholesky_factor = solution.intercept_factor_row = solution.unscaled_std_errors = None
    return solution


def run_least_squares(
    problem: Problem,
    n_targets: int,
    penalty: Penalty = NO_PENALTY,
    has_frequency_weights: bool = False,
    skips_float64: bool = False,
) -> LeastSquaresSolver:
    """Solve for the first `n_targets` targets, or raise ValueError for invalid values or no rows."""
    solver = LeastSquaresSolver(
        problem.width, n_targets, problem.intercept, penalty.l2, has_frequency_weights
    )
    if skips_float64:
        solver.max_direct_double_double_products = np.inf
    if not penalty:
        solver.min_refinement_products = _MIN_REFINEMENT_PRODUCTS
    status = problem.solve_gram(solver, n_targets)
    if status == LeastSquaresStatus.ERROR_BOUND_EXCEEDED:
        if refine_float64_solution(problem, solver, n_targets):
            return solver
        solver.max_direct_double_double_products = np.inf
        status = problem.solve_gram(solver, n_targets)
    if status:
        if status == LeastSquaresStatus.NO_ROWS:
            problem.raise_no_rows()
        problem.raise_invalid_column(solver.invalid_column)
    return solver


def read_solution(solver: LeastSquaresSolver, problem: Problem) -> Solution:
    """Return the Solution of the last run of `solver`, with its `degeneracy`."""
    solution = solver.get_solution(problem.is_single_target)
    solution.absorbed_rank = problem.absorbed_rank
    if solution.rank < problem.width + problem.intercept:
        solution.degeneracy = read_aliasing(solver, problem.intercept)
    return solution


def normalize_dependencies(dependencies: Floats, noise: Floats, mean_weight: float) -> Floats:
    """Scale each null vector so that its residual is at most 1 in a row that satisfies it."""
    # The residual of a dependency on one training row of mean weight is at most its norm over all rows.
    tolerances = 2 * np.sqrt((dependencies**2 * noise).sum(axis=1) / mean_weight)
    return dependencies / np.maximum(tolerances, MIN_DEPENDENCY_TOLERANCE)[:, None]


def read_aliasing(solver: LeastSquaresSolver, intercept: bool) -> Degeneracy:
    """Return the aliased columns, each with the dependency that new rows must satisfy."""
    aliased, dependencies, noise = solver.export_aliasing()
    if not intercept:
        aliased[0], dependencies = False, dependencies[1:]
    n_params = len(aliased)
    return Degeneracy(
        aliased,
        normalize_dependencies(dependencies, noise, solver.total_weight / solver.n_rows),
        np.empty((0, n_params)),
        np.zeros(n_params),
    )
