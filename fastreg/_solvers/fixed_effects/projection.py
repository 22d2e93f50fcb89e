"""The projection of a table's columns on the absorbed levels, as accurate as each kind of pass needs.

Subtracting any effects leaves a regression with their indicators unchanged. So the only errors are the rounding of the
subtraction, and the part of a demeaned column that the indicators still explain. A float64 solve keeps both below
1e-10 of an ordinary demeaned column. Otherwise, and before any double-double pass, iterative refinement with
double-double effects and level sums takes them below 1e-21 of the shifted column.
"""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.cluster_scores import merge_cluster_scores
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.double_double import matmul_double_double
from fastreg._solvers.fixed_effects.absorbed_design import AbsorbedDesign, format_key_names
from fastreg._solvers.fixed_effects.conjugate_gradient import EffectSolver
from fastreg._solvers.fixed_effects.demeaner import (
    Demeaner,
    allocate_level_array,
    get_level_array_width,
    get_tolerances,
)
from fastreg._solvers.fixed_effects.schur_complement import SchurComplement
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# _simd/tolerances.pxd defines these, with their reasons.
_TOLERANCES = get_tolerances()
_ALIASING_TOLERANCE = _TOLERANCES["ALIASING_TOLERANCE"]
_ALIASING_ROUNDOFF_MULTIPLE = _TOLERANCES["ALIASING_ROUNDOFF_MULTIPLE"]
_SUM_EPSILON = _TOLERANCES["GRAM_EPSILON"]
_MIN_SAFE_SQUARE, _MAX_SAFE_SQUARE = _TOLERANCES["MIN_SAFE_SQUARE"], _TOLERANCES["MAX_SAFE_SQUARE"]

# The remaining constants are ratios of sums of squares.
# The limit on the error of a demeaned column in float64. Robust standard errors are of first order in its root.
_MAX_FLOAT64_ERROR = 1e-20
# The solver stops below that limit, since it only estimates the error.
SOLVER_TOLERANCE = 1e-22
# Float64 level sums do not determine the effects below this fraction of the column that was summed.
_SOLVER_FLOOR = 1e-28
# Below this fraction of the shifted column, the demeaned one's squares, a difference of two sums, are inaccurate.
_MIN_DEMEANED_FRACTION = 1e-8
# The error after refinement, relative to the shifted column: 1e-10 of the smallest pivot that is not aliased.
_REFINED_ERROR = 1e-42
# A correction is solved in float64, so it leaves at least this fraction of itself.
_MIN_CONTRACTION = 1e-24
# Extreme weights make the corrections less accurate. Once they shrink by less than this factor, or after
# _MAX_REFINEMENTS, a larger error is accepted: _MAX_STALLED_ERROR of the demeaned column, or of the shifted one if that
# is all that is left of it.
_MAX_CONTRACTION = 1e-2
_MAX_REFINEMENTS = 12
_MAX_STALLED_ERROR = 1e-24
# With a larger ratio between two weights, the solver's estimate of its error can be far too small.
_MAX_FLOAT64_WEIGHT_RATIO = 1e6
# After refinement, a target below this fraction of the shifted one is only the error of its effects.
_EXPLAINED_TARGET_FRACTION = 1e-38
# The error of `null_effects` in a row, relative to their typical size of 1.
_NULL_EFFECT_ERROR = 1e-20


class LevelSolver:
    """Solves the weighted normal equations of the effects, for level arrays of `width` columns."""

    def __init__(self, design: AbsorbedDesign, width: int, context: ExecutionContext) -> None:
        self.design, self.width, self.context = design, width, context
        self.matrix = None if design.groups is None else SchurComplement(design.groups, context)
        self.solver = None if self.matrix is None else EffectSolver(self.matrix, width)

    def set_weights(self, weights: Floats | None, level_weights: Floats) -> None:
        """`level_weights` has the sum of the `weights` in each level."""
        if weights is not None and self.design.null_effects is None:
            # The null space does not depend on the weights, but extreme ones would hide light rows from the solver.
            probe = LevelSolver(self.design, get_level_array_width(1), self.context)
            probe.set_weights(None, self.design.level_sizes.astype(np.float64))
            squares = np.eye(probe.width)[0] * self.design.n_rows
            probe.solve(np.zeros((len(level_weights), probe.width)), squares, 0, np.zeros(probe.width))
        self.level_weights = level_weights
        if self.matrix is not None:
            self.matrix.set_weights(weights, self.level_weights)

    def solve(
        self, sums: Floats, squares: Floats, tolerance: float, floors: Floats, start: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """See `EffectSolver.solve`. The column of ones gets the effects 0."""
        sums[:, 0] = 0
        if self.solver is None:
            with np.errstate(divide="ignore"):
                sums *= np.where(self.level_weights > 0, 1 / self.level_weights, 0)[:, None]
            return self.sum_weighted_squares(sums), np.zeros(self.width)
        tolerances, floors = np.full(self.width, float(tolerance)), floors.copy()
        tolerances[0], floors[0] = 0, np.inf
        if start is not None:
            start = start * (squares > 0)  # a column of zeros has no tolerance
        if self.design.null_effects is None:
            # The unused lane of the ones fits zeros from a random start, which leaves a random null vector.
            n_levels = len(sums) - self.design.level_starts[1]
            start = np.zeros((n_levels, self.width)) if start is None else start
            start[:, 0] = np.random.default_rng(0).standard_normal(n_levels)
            floors[0] = _NULL_EFFECT_ERROR * squares[0]
        explained, errors = self.solver.solve(sums, start, squares, tolerances, floors)
        if self.design.null_effects is None:
            self.design.null_effects, sums[:, 0] = sums[:, 0].copy(), 0
        explained[0] = errors[0] = 0
        return explained, errors

    def sum_weighted_squares(self, effects: Floats, first_level: int = 0) -> Floats:
        return np.einsum("i,ij,ij->j", self.level_weights[first_level:], *[effects[first_level:]] * 2)


class Projection:
    """Finds the effects of ``[1, X, y] - shift``, and the columns that they explain.

    A subclass supplies the rows, through the attributes and the first two methods that `Demeaner` documents.
    """

    width: int
    effects: Floats | None
    roundoff: Floats
    is_explained: NDArray[np.bool_]
    context: ExecutionContext

    def compute_level_sums(self) -> tuple[Floats, Floats]:
        raise NotImplementedError

    def set_effects(self, effects: Floats | None) -> None:
        raise NotImplementedError

    def find_input_roundoff(self, is_exact: bool) -> Floats:
        """The unit roundoff of each stored column. If `is_exact`, it is 0 for floats that are whole numbers."""
        raise NotImplementedError

    def configure(
        self, problem: Problem, design: AbsorbedDesign, shift: Floats, weights: Floats | None
    ) -> None:
        """`problem` has the stored rows, for error messages. `weights` is None if each is 0 or 1."""
        self.problem, self.design, self.shift, self.weights = problem, design, shift, weights
        self.solver = LevelSolver(design, self.width, self.context)
        self.is_excluded = np.zeros(len(shift), bool)  # the columns that the caller replaces by zeros
        self.may_explain_targets = True

    def demean_columns(self, tolerance: float = SOLVER_TOLERANCE, start: Floats | None = None) -> None:
        """Find the effects of the current rows. Above the default, `tolerance` also relaxes their error."""
        n_columns = len(self.shift)
        self.set_effects(None)
        self.is_explained[:], self.is_refined = self.is_excluded, False
        sums, self.squares = self.compute_level_sums()
        sums = sums[:, 0]
        self.totals = sums[self.design.level_starts[-2] :, :n_columns].sum(axis=0)
        self._check_range(sums)
        self.solver.set_weights(self.weights, sums[:, 0].copy())
        explained, errors = self.solver.solve(
            sums, self.squares, tolerance, _SOLVER_FLOOR * self.squares, start
        )
        self.set_effects(sums)
        demeaned_squares = self.squares - explained
        # A graph that needs large secondary effects amplifies the rounding error of the level sums as much.
        effect_squares = self.solver.sum_weighted_squares(sums, self.design.level_starts[1])
        with np.errstate(all="ignore"):
            amplification = np.maximum(effect_squares / demeaned_squares, 1)
            errors += _SUM_EPSILON**2 * (self.squares + effect_squares) * amplification
        is_accurate = (errors <= _MAX_FLOAT64_ERROR / SOLVER_TOLERANCE * tolerance * demeaned_squares) & (
            demeaned_squares >= _MIN_DEMEANED_FRACTION * self.squares
        )
        if (is_accurate | (self.squares == 0)).all() and not self.has_extreme_weights():
            self._apply_aliasing_rule(demeaned_squares)
        else:
            self.refine_effects()

    def has_extreme_weights(self) -> bool:
        if self.weights is None or self.design.groups is None:
            return False
        min_weight = self.weights.min(where=self.weights > 0, initial=np.inf)
        return bool(self.weights.max() > _MAX_FLOAT64_WEIGHT_RATIO * min_weight)

    def refine_effects(self) -> None:
        """Make the effects accurate enough for double-double passes, unless they are already."""
        if self.is_refined:
            return
        assert self.effects is not None
        effects = allocate_level_array(len(self.effects), 2 * self.width).reshape(-1, 2, self.width)
        effects[:, 0], effects[:, 1] = self.effects, 0
        self.set_effects(effects)
        self.is_explained[:] = self.is_excluded
        max_errors, level_weights = _REFINED_ERROR * self.squares, self.solver.level_weights
        # The effects so far count as a correction that shrinks by an unknown factor under extreme weights.
        last_explained: Floats | float = 0.0 if self.has_extreme_weights() else np.inf
        for n_left in reversed(range(_MAX_REFINEMENTS)):
            corrections, squares = self.compute_level_sums()
            corrections = corrections[:, 0] + corrections[:, 1]
            means = corrections / np.where(level_weights > 0, level_weights, 1)[:, None]
            floors = np.maximum(_SOLVER_FLOOR * self.solver.sum_weighted_squares(means), max_errors)
            explained, errors = self.solver.solve(corrections, squares, 0, floors)
            self.set_effects(
                merge_cluster_scores(effects, np.stack([corrections, np.zeros_like(corrections)], 1))
            )
            with np.errstate(all="ignore"):
                contractions = np.fmin(np.maximum(explained / last_explained, _MIN_CONTRACTION), 1)
            is_converged = np.maximum(errors, contractions * explained) <= max_errors
            is_stalled = (contractions > _MAX_CONTRACTION) | (not n_left)
            is_acceptable = (np.maximum(errors, explained) <= _MAX_STALLED_ERROR * squares) | (
                squares <= _MAX_STALLED_ERROR * self.squares
            )
            if (is_converged | (is_stalled & is_acceptable)).all():
                self.is_refined = True
                self._apply_aliasing_rule(squares - explained)
                return
            last_explained = explained
        self._raise_not_converged()

    def _raise_not_converged(self) -> NoReturn:
        names = format_key_names(self.design.keys)
        raise ValueError(
            f"the absorbed effects of {names} cannot be computed accurately, because their levels are "
            "connected too weakly; check the weights for extreme values, or absorb fewer factors"
        )

    def _check_range(self, sums: Floats) -> None:
        for column, square in enumerate(self.squares[: len(self.shift)].tolist()):
            if not square < _MAX_SAFE_SQUARE or (square < _MIN_SAFE_SQUARE and sums[:, column].any()):
                self.problem.raise_invalid_column(column)

    def _apply_aliasing_rule(self, demeaned_squares: Floats) -> None:
        """Set `noise` by the aliasing rule, from the columns as they were before demeaning.

        The solvers see only the demeaned columns, so `roundoff` is the value that gives those the same noise.
        """
        n_columns, targets = len(self.shift), slice(1 + self.problem.width, None)
        squares, demeaned_squares = self.squares[:n_columns], np.maximum(demeaned_squares[:n_columns], 0)
        with np.errstate(over="ignore"):
            raw_squares = np.abs(squares + self.shift * (2 * self.totals + self.shift * squares[0]))
        raw_squares = np.minimum(raw_squares, _MAX_SAFE_SQUARE)
        input_roundoff = self.find_input_roundoff(self.is_refined)
        self.noise = (_ALIASING_ROUNDOFF_MULTIPLE * input_roundoff) ** 2 * raw_squares
        self.noise += _ALIASING_TOLERANCE**2 * squares
        self.noise[targets] = _EXPLAINED_TARGET_FRACTION * squares[targets]
        self.noise[0] = 0
        is_explained = demeaned_squares <= self.noise
        is_explained[targets] &= self.may_explain_targets
        if not self.is_refined and (is_explained & (squares > 0)).any():
            self.refine_effects()
            return
        self.is_explained[:] = is_explained
        ratios = self.noise / np.where(demeaned_squares > self.noise, demeaned_squares, np.inf)
        self.roundoff[:] = np.sqrt(ratios) / _ALIASING_ROUNDOFF_MULTIPLE

    def combine_effects(self, vectors: Floats) -> Floats:
        """The effects of the combinations of the columns that the rows of `vectors` give."""
        assert self.effects is not None
        if self.effects.ndim == 2:
            return np.einsum("ij,kj->ik", self.effects[:, : vectors.shape[1]], vectors)
        effects = self.effects.swapaxes(0, 1)[..., : vectors.shape[1]]
        return matmul_double_double(effects, vectors.T, self.context)[0]


class TableProjection(Demeaner, Projection):
    """The projection of a table in memory, whose inactive rows have weight 0."""

    def __init__(
        self, problem: Problem, design: AbsorbedDesign, table: Table, shift: Floats, absorbs_offset: bool
    ) -> None:
        super().__init__(table, design.codes, design.level_starts, shift, absorbs_offset, problem.context)
        weights = table.weights
        is_weighted = isinstance(weights, np.ndarray) and weights.dtype == np.float64
        self.configure(problem, design, shift, weights if is_weighted else None)  # type: ignore[arg-type]
        self.stored_table, self.may_explain_targets = table, absorbs_offset

    def find_input_roundoff(self, is_exact: bool) -> Floats:
        table = self.stored_table
        roundoff = table.get_roundoff()
        if is_exact and roundoff[: 1 + table.width].max() * _ALIASING_ROUNDOFF_MULTIPLE > _ALIASING_TOLERANCE:
            # A double-double pass finds the narrow floats that are whole numbers.
            solver = LeastSquaresSolver(table.width, table.n_targets, True)
            solver.needs_only_gram, solver.max_direct_double_double_products = True, np.inf
            solver.run(TableSource(table, self.context))
            return solver.export_gram()[2]
        return roundoff
