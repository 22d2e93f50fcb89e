"""The elastic net of one target and many columns in memory, as a Solution for each strength."""

import numpy as np

from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.elastic_net.working_set import WorkingSetSolver
from fastreg._solvers.matrix_free.driver import MatrixFreeFit
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


class WideElasticNet(MatrixFreeFit):
    """Construction fits the null model, at which `solver.scores` is taken unless there is a `start`."""

    def __init__(self, problem: Problem, spec: ModelSpec, start: Floats | None = None) -> None:
        super().__init__(problem, spec, spec.tol)
        shift = self.data.compute_shift()
        coef = np.zeros((len(shift), 1))
        coef[0] = self.null_model.intercept
        columns = resolve_penalty(spec.penalty, problem.schema)
        if start is not None:
            coef = unshift_coefficients(np.clip(start, columns.lower, columns.upper)[:, None], -shift)
            coef[0] -= self.target_shift
        self.solver = WorkingSetSolver(
            self.data, self.targets[:, 0], self.offset, spec, columns, shift, coef, self.null_model.deviance[0],
            self.target_shift[0],
        )  # fmt: skip

    def solve(self, l1: float, l2: float) -> Solution:
        """Fit these strengths, starting from the previous solution."""
        solver = self.solver
        result = solver.solve(l1, l2)
        pearson, n_iter = (None, 1) if self.family.is_linear else (result.pearson, result.n_iter)
        solution = self._build_solution(result.coef, solver.shift, result.deviance, pearson, n_iter)
        slopes, lower, upper = result.coef[1:, 0], solver.columns.lower[1:], solver.columns.upper[1:]
        solution.rank = self.problem.intercept + int(
            ((slopes != 0) & (lower < slopes) & (slopes < upper)).sum()
        )
        if not result.converged:
            advice = "increase l1 or l2"
            if result.n_iter >= self.spec.max_iter:
                advice = f"increase max_iter={self.spec.max_iter}"
            raise NotConvergedError(
                f"the fit with l1={l1:g} and l2={l2:g} did not satisfy its optimality conditions after "
                f"{result.n_iter} iterations: {advice}. The last iterate is this error's .fit",
                solution,
            )
        return solution
