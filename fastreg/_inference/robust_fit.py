"""Solve a problem as accurately as its robust covariance needs, and add that covariance."""

from fastreg._inference.covariance import add_robust_covariance
from fastreg._model.covariance_types import SolverPrecision
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.least_squares.driver import read_solution, run_least_squares
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.glm.driver import solve_glm
lazy from fastreg._solvers.least_squares.iterative_refinement import refine_double_double_solution

# A GLM's information precedes its final Newton step. A sandwich contains it twice, and in each leverage, so that
# step must be smaller than classical standard errors need.
_GLM_TOLERANCE_FRACTION = 0.1
# The terms of a multi-way meat cancel, which amplifies that error.
_MULTIWAY_TOLERANCE_FRACTION = 1e-3


def compute_robust_tolerance(problem: Problem, spec: ModelSpec) -> float:
    """The `tol` to which a GLM is solved for its robust covariance."""
    is_multiway = spec.covariance.kind == "cluster" and len(problem.keys.clusters) > 1
    return spec.tol * (_MULTIWAY_TOLERANCE_FRACTION if is_multiway else _GLM_TOLERANCE_FRACTION)


def solve_with_robust_covariance(problem: Problem, spec: ModelSpec, start: Floats | None) -> Solution:
    if spec.family.is_linear:
        solver = run_least_squares(problem, problem.n_targets, spec.penalty, spec.has_frequency_weights)
        solution = read_solution(solver, problem)
        if solver.needs_residual_pass():
            solution = refine_double_double_solution(problem, solver, solution)[0]
        term_squares = [solver.compute_term_squares(target) for target in range(problem.n_targets)]
        precision = SolverPrecision(term_squares, solver.use_double_double)
    else:
        precision = SolverPrecision(eta_change=compute_robust_tolerance(problem, spec))
        solution = solve_glm(problem, spec._replace(tol=precision.eta_change), start)
    return add_robust_covariance(problem, spec, solution, precision)
