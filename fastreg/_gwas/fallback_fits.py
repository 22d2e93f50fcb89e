"""The test of one variant by the single-fit solvers. The variant is the last column of each problem."""

import numpy as np

from fastreg._estimation import estimate
from fastreg._exceptions import SeparationError
from fastreg._model.families import resolve_family
from fastreg._model.fit_status import (
    STATUS_ALIASED,
    STATUS_FIRTH,
    STATUS_NOT_CONVERGED,
    STATUS_OK,
    STATUS_SEPARATED,
)
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import LEAST_SQUARES, ModelSpec
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.problem_interface import Problem

LOGISTIC_SPEC = ModelSpec(resolve_family("binomial", None), "IRLS")
_FIRTH_SPEC = LOGISTIC_SPEC._replace(method="Firth")
# The status of a test, and its coefficient, standard error and degrees of freedom.
type VariantTest = tuple[int, float, float, float]


def is_aliased(solution: Solution) -> bool:
    return solution.degeneracy is not None and solution.degeneracy.aliased[-1]


def fit_linear(problem: Problem) -> VariantTest:
    solution = estimate(problem, LEAST_SQUARES)
    assert solution.unscaled_std_errors is not None
    if is_aliased(solution):
        return STATUS_ALIASED, np.nan, np.nan, np.nan
    df = solution.df_resid
    sigma = np.sqrt(solution.deviance / df) if df else np.nan
    return STATUS_OK, solution.params[-1], sigma * solution.unscaled_std_errors[-1], df


def fit_logistic(problem: Problem, is_score_test: bool) -> VariantTest:
    """The maximum likelihood fit, or Firth's if the variant's estimate is not finite or is for a score test."""
    solver = GlmSolver(LOGISTIC_SPEC, problem.width)
    if solver.run(problem.source, null_model_only=True) == Status.CONSTANT_OUTCOME:
        return STATUS_SEPARATED, np.nan, np.nan, np.nan
    attempts = (
        [(STATUS_OK, _FIRTH_SPEC)]
        if is_score_test
        else [(STATUS_OK, LOGISTIC_SPEC), (STATUS_FIRTH, _FIRTH_SPEC)]
    )
    for status, spec in attempts:
        try:
            solution = estimate(problem, spec)
        except SeparationError, NotConvergedError:
            continue
        assert solution.unscaled_std_errors is not None
        if is_aliased(solution):
            return STATUS_ALIASED, np.nan, np.nan, np.nan
        if solution.degeneracy is None or not solution.degeneracy.limits[-1]:
            df = solution.df_resid
            return status, solution.params[-1], solution.unscaled_std_errors[-1] if df else np.nan, df
    return STATUS_NOT_CONVERGED, np.nan, np.nan, np.nan
