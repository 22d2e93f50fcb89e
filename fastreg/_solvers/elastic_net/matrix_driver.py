"""Elastic net fits with a p x p matrix, and the errors of those that fail."""

from typing import NoReturn

from fastreg._exceptions import SeparationError
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.elastic_net.gram_solver import LeastSquaresElasticNet
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.elastic_net.glm_solver import GlmElasticNet
lazy from fastreg._solvers.glm.convergence_failure import format_convergence_error
lazy from fastreg._solvers.glm.driver import check_outcomes, raise_invalid_start

_CONVERGED = int(Status.CONVERGED)


def solve_with_matrix(
    problem: Problem, spec: ModelSpec, columns: ColumnPenalty, start: Floats | None = None
) -> Solution:
    """If `spec.penalty.standardize` is set, the solver standardises `columns`."""
    if spec.family.is_linear:
        return _solve_least_squares(problem, spec, columns, start)
    suggested = problem.suggest_start(spec.penalty) if start is None else None
    solver = GlmElasticNet(spec, columns, start if suggested is None else suggested, suggested is not None)
    status = solver.run(problem.source)
    if status == Status.INVALID_ROWS:
        problem.raise_invalid_column(solver.invalid_column, spec.family)
    check_outcomes(problem, spec.family, solver.null_solver, status)
    if status == Status.INVALID_START:
        problem.check_values()
        raise_invalid_start(spec.family, start is not None)
    if status == Status.SINGULAR:
        raise ValueError("the values of X are too large to square in float64; rescale them to below 1e140")
    if status == Status.SEPARATING:
        raise_separated(problem, solver.step_solver.diverging_column)
    solution = solver.get_solution(problem.source)
    if status != _CONVERGED:
        null_model = solver.null_solver.get_null_model()
        raise NotConvergedError(
            format_convergence_error(problem.source, spec, null_model, solution), solution
        )
    return solution


def raise_separated(problem: Problem, column: int) -> NoReturn:
    raise SeparationError(
        f"{problem.describe_column(column)} predicts some outcomes perfectly, alone or with other columns, and "
        "no penalty or bound limits it, so its estimate is infinite; give it a positive entry in penalty_factors "
        "and pass l1 > 0 or l2 > 0, or give it finite bounds"
    )


def _solve_least_squares(
    problem: Problem, spec: ModelSpec, columns: ColumnPenalty, start: Floats | None
) -> Solution:
    solver = LeastSquaresElasticNet(spec, columns, problem.n_targets, start)
    if isinstance(problem, GramProblem):
        problem.solve_gram(solver.moments, problem.n_targets)
        status = solver.run_on_moments(problem.context)
    else:
        status = solver.run(problem.source)
    if status == Status.INVALID_ROWS:
        problem.raise_invalid_column(solver.invalid_column)
    if status == Status.EMPTY:
        problem.raise_no_rows()
    solution = solver.get_solution(problem.is_single_target)
    if status != _CONVERGED:
        raise NotConvergedError(
            f"the columns of X are too nearly collinear for the fit with {spec.penalty.describe()} to satisfy its "
            "optimality conditions; increase l1 or l2, or centre the variables before taking their powers or "
            "products. The last iterate is this error's .fit",
            solution,
        )
    return solution
