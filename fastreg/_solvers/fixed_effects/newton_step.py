"""One Newton step of a GLM with absorbed effects, as a weighted least squares fit on the demeaned columns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table import Table
from fastreg._linalg.cholesky import factor_matrix
from fastreg._model.solution import Degeneracy
from fastreg._solvers.fixed_effects.absorbed_design import AbsorbedDesign
from fastreg._solvers.fixed_effects.absorbed_problem import AbsorbedProblem
from fastreg._solvers.fixed_effects.projection import TableProjection
from fastreg._solvers.least_squares.driver import read_solution, run_least_squares
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# Below this fraction of the diagonal, a float64 pivot gives standard errors to under seven digits.
_MIN_RELATIVE_PIVOT = 1e-7
# A Poisson level's mean response is sum(y) / sum(mu) - 1, which cancels as it nears -1.
_MIN_RESPONSE_MEAN = -1 + 1e-8


class NewtonStep(NamedTuple):
    vector: Floats  # the coefficients of [1, X] - shift, then the effect of each level
    inverse_cholesky_factor: Floats
    degeneracy: Degeneracy | None  # None unless a column is aliased that was not excluded


class _StepProjection(TableProjection):
    """Also keeps the weighted mean of the responses in each level of the primary factor."""

    def has_extreme_weights(self) -> bool:
        """The next Newton step corrects the error of this one."""
        return False

    def compute_level_sums(self) -> tuple[Floats, Floats]:
        sums, squares = super().compute_level_sums()
        if self.effects is None:
            weights, totals = sums[: self.design.level_starts[1], 0, [0, len(self.shift) - 1]].T
            self.response_means = totals / np.where(weights > 0, weights, 1)
        return sums, squares


class AbsorbedStepSolver:
    """Fits `responses` with `weights`, which the caller fills, on the effects and the columns not `excluded`."""

    def __init__(self, problem: Problem, design: AbsorbedDesign, shift: Floats) -> None:
        n_rows = problem.table.n_rows
        self.weights, self.responses = np.empty(n_rows), np.empty(n_rows)
        table = Table(n_rows, problem.table.parts, [self.responses], self.weights)
        self.projection = _StepProjection(problem, design, table, shift, False)
        self.demeaned = AbsorbedProblem(problem, design).set_table(self.projection.create_table())
        self.n_params, self.n_primary_levels = 1 + problem.width, design.level_starts[1]
        self.start: Floats | None = None

    @property
    def excluded(self) -> NDArray[np.bool_]:
        return self.projection.is_excluded[: self.n_params]

    def correct_poisson_step(self, step: Floats) -> None:
        """Replace the Newton step m of each primary effect alone by log(1 + m), which is its exact optimum.

        Levels with few counts otherwise take several more steps than the coefficients do.
        """
        means = np.maximum(self.projection.response_means, _MIN_RESPONSE_MEAN)
        step[self.n_params :][: len(means)] += np.log1p(means) - means

    def solve_step(self, tolerance: float) -> NewtonStep:
        """`tolerance` is that of `Projection.demean_columns`."""
        projection, n_params = self.projection, self.n_params
        if self.start is not None:
            self.start[:, n_params] = 0
        projection.demean_columns(tolerance, self.start)
        assert projection.effects is not None
        effects = projection.effects[self.n_primary_levels :]
        self.start = (effects if effects.ndim == 2 else effects[:, 0]).copy()
        gram = self.demeaned.source.compute_sums(PassSpec(ReductionKind.MOMENTS, n_params + 1)).matrix
        information, gradient = gram[:n_params, :n_params], gram[n_params, :n_params]
        information[0] = information[:, 0] = 0
        noise = _MIN_RELATIVE_PIVOT * information.diagonal() + projection.noise[:n_params]
        pivots, inverse_factor, _ = factor_matrix(information, noise, projection.context)
        degeneracy = None
        if ((pivots > 0) | self.excluded)[1:].all():
            whitened_step = np.einsum("i,ij->j", gradient, inverse_factor)
            coefficients = np.einsum("ij,j->i", inverse_factor, whitened_step)
        else:
            solution = read_solution(run_least_squares(self.demeaned, 1, skips_float64=True), self.demeaned)
            coefficients, inverse_factor = solution.params, solution.get_inverse_factor()
            if solution.degeneracy is not None and (solution.degeneracy.aliased > self.excluded).any():
                degeneracy = solution.degeneracy
        level_steps = projection.combine_effects(np.r_[-coefficients, 1][None])[:, 0]
        return NewtonStep(np.r_[coefficients, level_steps], inverse_factor, degeneracy)
