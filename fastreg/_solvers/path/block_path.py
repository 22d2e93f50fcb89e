"""The path of one training set with many dense columns, of which few have a coefficient."""

import numpy as np

from fastreg._model.path_solution import PathSpec
from fastreg._model.solution import NotConvergedError
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.driver import MAX_MATRIX_DIMENSION
from fastreg._solvers.path.null_fit import find_free_columns
from fastreg._solvers.path.restricted_fits import (
    Indices,
    RestrictedFit,
    RestrictedGlm,
    RestrictedLeastSquares,
    RestrictedSolver,
)
from fastreg._solvers.path.training_paths import (
    DenseTrainingPath,
    PathLimitError,
    SolvedModel,
    get_copy_limit,
)
from fastreg._utils.array_types import Floats

_BLOCK_LENGTH = 6
_MIN_BLOCK_RATIO = (
    0.7  # of a block's last strength to the last solved one, over which scores are nearly linear
)
_ADMISSION_FRACTION = 0.95  # of a column's threshold
_MIN_ADMISSION_LIMIT = 100  # one step at most doubles the working set, or adds this many columns


class BlockPath(DenseTrainingPath):
    """Dense columns, solved on a working set that only grows.

    The scores of the last solutions are extrapolated over a block of strengths, and the columns that come near
    their thresholds join the set. One pass then tests the KKT conditions of the whole block on all columns.
    """

    def __init__(
        self, problem: InMemoryProblem, spec: PathSpec, held_out_fold: int, total_weight: float
    ) -> None:
        super().__init__(problem, spec, held_out_fold, total_weight)
        model, data = spec.model, self.data
        self.max_columns, columns = min(get_copy_limit(problem), MAX_MATRIX_DIMENSION), self.training.columns
        self.solver: RestrictedSolver
        if model.family.is_linear:
            means = np.append(0, self.means) * model.intercept
            self.solver = RestrictedLeastSquares(data, columns, self.null_model, means, self.max_columns)
        else:
            self.solver = RestrictedGlm(data, columns, model)
        self.indices, self.is_member = np.zeros(1, np.intp), np.arange(len(self.shift)) == 0
        self.coef = np.where(self.is_member, self.null_model.intercept, 0.0)
        if (free_columns := find_free_columns(columns)).size:
            self._add_columns(free_columns)
            self.coef[self.indices] = self.solver.solve(0, 0, self.coef[self.indices]).coef
        self.scores = self.projection.project(self.solver.evaluate(self.coef[None, self.indices])[0])[0]
        self.strength = self.null_strength = self._find_null_strength()
        self.score_slopes: Floats | None = None

    def _add_columns(self, indices: Indices) -> None:
        if len(self.indices) + len(indices) > 1 + self.max_columns:
            raise PathLimitError
        if indices.size:
            self.indices, self.is_member[indices] = np.append(self.indices, indices), True
            self.solver.add_columns(self.projection.gather_columns(indices), self.indices)

    def _add_candidates(self, scores: Floats, strength: float) -> int:
        """Add the columns whose `scores` most exceed their thresholds at `strength`, and return their number."""
        columns, (l1, _) = self.training.columns, self._split_strength(strength)
        indices = np.flatnonzero((abs(scores) > l1 * columns.l1_factors) & ~self.is_member)
        indices = indices[
            np.where(scores[indices] > 0, columns.upper[indices] > 0, columns.lower[indices] < 0)
        ]
        if l1 and len(indices) > (limit := max(len(self.indices), _MIN_ADMISSION_LIMIT)):
            order = np.argsort(columns.l1_factors[indices] / abs(scores[indices]), kind="stable")
            indices = np.sort(indices[order[:limit]])
        self._add_columns(indices)
        return len(indices)

    def solve_next(self, strengths: Floats) -> list[SolvedModel]:
        is_near = strengths[1:_BLOCK_LENGTH] >= _MIN_BLOCK_RATIO * min(self.strength, strengths[0])
        strengths = strengths[: 1 + is_near.sum()]
        if self.score_slopes is None:
            self._add_candidates(self.scores, _ADMISSION_FRACTION * strengths[-1])
        else:
            predicted = self.scores + (strengths[-1] - self.strength) * self.score_slopes
            self._add_candidates(predicted, _ADMISSION_FRACTION * strengths[-1])
        fit, fits = RestrictedFit(self.coef[self.indices], 1), []
        for strength in strengths:
            try:
                if strength < self.null_strength:
                    fit = self.solver.solve(*self._split_strength(strength), fit.coef)
            except NotConvergedError:
                raise PathLimitError from None
            fits.append(fit)
        return self._test_solutions(strengths, fits)

    def _test_solutions(self, strengths: Floats, fits: list[RestrictedFit]) -> list[SolvedModel]:
        """Return the leading `fits` that satisfy the KKT conditions, and add the violators of the others."""
        row_scores, statistics = self.solver.evaluate(np.array([fit.coef for fit in fits]))
        all_scores, solved = self.projection.project(row_scores), list[SolvedModel]()
        previous_strength, previous_scores = self.strength, self.scores
        for strength, fit, scores, (deviance, pearson) in zip(
            strengths, fits, all_scores, statistics.T, strict=True
        ):
            coef = np.zeros(len(scores))
            coef[self.indices] = fit.coef
            # Least squares subtracts the mean of y first, so that mean adds no rounding error to the scores.
            coef[0] -= self.null_model.intercept * self.spec.model.family.is_linear
            violation, excess, _ = self.kkt_test.measure_violations(
                self.norms, *self._split_strength(strength), coef, scores
            )
            coef[0] = fit.coef[0]
            if excess > 1 and self._add_candidates(scores, strength):
                self._add_candidates(all_scores[-1], strengths[-1])
                break
            if excess > 1 and violation > self.spec.model.tol:
                if not solved:
                    raise PathLimitError
                break
            solved.append(SolvedModel(coef, deviance, pearson, fit.n_iter, violation))
            self.coef, self.scores, self.strength = coef, scores, min(strength, self.strength)
        if self.strength < previous_strength < np.inf:
            self.score_slopes = (self.scores - previous_scores) / (self.strength - previous_strength)
        return solved
