"""A GLM with absorbed effects, as a Problem for the covariance estimators and the search for theta."""

from collections.abc import Callable

from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.fixed_effects.absorbed_glm import AbsorbedGlm
from fastreg._solvers.fixed_effects.absorbed_problem import AbsorbedProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


class _AbsorbedGlmProblem(AbsorbedProblem):
    """With `needs_passes`, each fit leaves `source` with the rows of `AbsorbedGlm.create_fitted_table`."""

    __slots__ = ("glm", "needs_passes")

    def __init__(self, glm: AbsorbedGlm, needs_passes: bool) -> None:
        super().__init__(glm.problem, glm.design)
        self.set_table(glm.table)
        self.glm, self.needs_passes = glm, needs_passes

    def solve_absorbed_glm(self, spec: ModelSpec, start: Floats | None) -> Solution:
        solution = self.glm.solve(spec, start)
        if self.needs_passes:
            self.set_table(self.glm.create_fitted_table())
        return solution


def solve_absorbed_glm(
    problem: Problem,
    spec: ModelSpec,
    start: Floats | None,
    solve: Callable[[Problem, ModelSpec, Floats | None], Solution],
) -> Solution:
    """`solve` fits a problem without absorbed factors, with its covariance."""
    glm = AbsorbedGlm(problem, spec)
    needs_passes = spec.covariance.is_robust or spec.family.estimates_theta
    solution = solve(_AbsorbedGlmProblem(glm, needs_passes), spec, start)
    if solution.theta is not None and not spec.covariance.is_robust:
        # The search may have ended at another local maximum than the one that it returns.
        glm.solve(spec.bind_theta(solution.theta.value))
    return glm.complete_solution(solution)
