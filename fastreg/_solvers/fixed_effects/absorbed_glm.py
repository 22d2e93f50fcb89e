"""A GLM with absorbed effects, by Newton's method on the coefficients and the effects together."""

import math

import numpy as np

from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._exceptions import SeparationError
from fastreg._model.solution import Degeneracy, NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.fixed_effects.absorbed_design import build_absorbed_design, read_floats, restrict_table
from fastreg._solvers.fixed_effects.driver import collect_effects, rescale_dependencies
from fastreg._solvers.fixed_effects.newton_step import AbsorbedStepSolver, NewtonStep
from fastreg._solvers.fixed_effects.projection import SOLVER_TOLERANCE
from fastreg._solvers.fixed_effects.row_evaluator import RowEvaluator, get_family_properties
from fastreg._solvers.fixed_effects.separation import find_separation
from fastreg._solvers.glm.driver import THRESHOLD_DIVISOR, check_outcomes
from fastreg._solvers.glm.newton_driver import GlmSolver, unshift_estimates
from fastreg._solvers.glm.separation_detector import compute_infinite_limits
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# The line search. These three are those of newton.pyx, which gives their reasons.
_OBJECTIVE_ROUNDING = 1e-10
_ETA_NOISE_FLOOR = 1e-7
_MAX_BACKTRACKS = 60
# The information precedes the final step, so that step's change of eta is at most this fraction of `tol`.
_ETA_TOLERANCE_FRACTION = 0.3
# Steps with a bounded curvature converge only linearly. The error that they leave is at most this fraction of `tol`.
_REMAINING_ERROR_FRACTION = 1e-3
# Far from the optimum the observed curvature is unreliable, and it may be negative anywhere. Its lower bound, as a
# fraction of the expected one, is the last change of eta within these limits.
_MIN_CURVATURE_FRACTIONS = (1e-4, 0.5)
# After a change d of eta the next is about d^2. The effects are solved to this multiple of its square, within the
# limits, which leaves the convergence quadratic. The final step needs at least _MAX_FINAL_TOLERANCE.
_TOLERANCE_MULTIPLE = 1e-6
_MAX_TOLERANCE = 1e-6
_MAX_FINAL_TOLERANCE = 1e-16
# Under a log link the first step starts from the means y + this fraction of min(mean(y), 1).
_START_INCREMENT_FRACTION = 0.1
# Rows may be separated if a step reduces the deviance by less than this fraction of the null deviance per row, and
# yet changes eta by _MIN_SEPARATING_CHANGE and by _MIN_SEPARATING_RATE times as much as the step before.
_SEPARATION_THRESHOLD = 0.01
_MIN_SEPARATING_CHANGE = 1e-3
_MIN_SEPARATING_RATE = 0.5


class AbsorbedGlm:
    """The rows of `problem` that no effect fits perfectly. Each call of `solve` continues from the last."""

    def __init__(self, problem: Problem, spec: ModelSpec) -> None:
        self.problem, self.n_params, family = problem, 1 + problem.width, spec.family
        y = read_floats(problem.table.targets[0])
        self.boundary_masks = []
        if get_family_properties(family.code)[1]:
            has_upper_bound = family.distribution == "binomial" and family.link != "log"
            self.boundary_masks = [y == 0, y == 1] if has_upper_bound else [y == 0]
        self.design = design = build_absorbed_design(problem, spec.has_frequency_weights, self.boundary_masks)
        if design.removed_row_count and not family.is_valid_outcome(y[~np.isnan(y)]).all():
            problem.check_values(family)
        self.shift = problem.source.compute_center()
        self.shift[self.n_params] = 0
        self.table = restrict_table(problem.table, design.is_active)
        self.null_source = TableSource(self.table, problem.context)
        self.evaluator = self._create_evaluator()
        self.step_solver = AbsorbedStepSolver(problem, design, self.shift)
        self.point: Floats | None = None
        # The rows of these are like `point`.
        self.directions: list[Floats] = []
        self.dependencies = np.empty((0, self.n_params + design.level_starts[-1]))
        self.aliased = np.zeros(self.n_params, bool)
        self.null_vectors = np.empty((0, self.n_params))

    def _create_evaluator(self) -> RowEvaluator:
        design = self.design
        return RowEvaluator(self.table, design.codes, design.level_starts, self.shift, self.problem.context)

    def solve(self, spec: ModelSpec, start: Floats | None = None) -> Solution:
        """Return the fit without `fixed_effects` and `degeneracy`, which `complete_solution` adds."""
        self.spec = spec
        null_solver = GlmSolver(spec._replace(intercept=True), 0)
        check_outcomes(self.problem, spec.family, null_solver, null_solver.run(self.null_source, True))
        self.null_model = null_model = null_solver.get_null_model()
        start_increment = 0.0
        if self.point is None:
            self.point = np.zeros(self.dependencies.shape[1])
            self.point[self.n_params :][: self.design.level_starts[1]] = null_model.intercept
            if start is not None:
                self.point[1 : self.n_params] = start[1:]
            elif spec.family.link == "log" and spec.family.distribution != "binomial":
                start_increment = _START_INCREMENT_FRACTION * min(abs(null_model.mean_outcome), 1)
        is_converged, inverse_factor = self._run_newton_iterations(start_increment)
        params = self.point[: self.n_params].copy()
        rank = self.n_params - 1 - int(self.aliased.sum())
        solution = null_model.build_solution(params, 0.0, np.zeros(self.n_params + 1), self.deviance, rank)
        solution.absorbed_rank = self.design.count_parameters()
        solution.pearson_chi2, solution.n_iter = self.pearson, self.n_iter
        if not is_converged:
            raise NotConvergedError(
                f"the fit with absorbed effects did not converge in {self.n_iter} of max_iter={spec.max_iter} "
                f"steps: the last one changed the linear predictor by {self.eta_change:.3g}. The maximum may "
                f"lie on the boundary of the range of family={spec.family.name!r} with link={spec.family.link!r}",
                self.complete_solution(solution),
            )
        solution.inverse_cholesky_factor = inverse_factor
        _, solution.intercept_factor_row, solution.unscaled_std_errors = unshift_estimates(
            params, inverse_factor, solution.shift
        )
        return solution

    def _evaluate_rows(
        self, point: Floats, step: Floats, curvature_fraction: float, start_increment: float = 0
    ) -> None:
        solver = self.step_solver
        self.deviance, self.pearson, self.eta_change = self.evaluator.write_newton_rows(
            self.spec.family.code,
            point,
            step,
            curvature_fraction,
            start_increment,
            solver.weights,
            solver.responses,
        )

    def _run_newton_iterations(self, start_increment: float) -> tuple[bool, Floats]:
        """Move `point` to the optimum. Return whether it got there, and the last inverse factor."""
        assert self.point is not None
        spec, null_model, zeros = self.spec, self.null_model, np.zeros(len(self.point))
        is_canonical = get_family_properties(spec.family.code)[0]
        separation_threshold = _SEPARATION_THRESHOLD * null_model.deviance / null_model.n_rows
        self._evaluate_rows(self.point, zeros, _MIN_CURVATURE_FRACTIONS[1], start_increment)
        if start_increment:
            self.deviance = null_model.deviance
        if not math.isfinite(self.deviance):
            self.problem.check_values()
            raise ValueError(
                f"at the start, the mean of some row is outside the range of family={spec.family.name!r} with "
                f"link={spec.family.link!r}; pass a valid `start`, or use the family's default link"
            )
        last_change, self.n_iter = math.inf, 0
        while self.n_iter < spec.max_iter:
            tolerance = min(
                max(_TOLERANCE_MULTIPLE * min(last_change, 1) ** 4, SOLVER_TOLERANCE), _MAX_TOLERANCE
            )
            step, last_deviance = self._solve_step(tolerance), self.deviance
            if (
                spec.family.distribution == "poisson"
                and is_canonical
                and (self.n_iter or not start_increment)
            ):
                self.step_solver.correct_poisson_step(step.vector)
            self.n_iter += 1
            curvature_fraction = float(np.clip(last_change**2, *_MIN_CURVATURE_FRACTIONS))
            step_length = self._search_line(step.vector, curvature_fraction)
            if not step_length:
                # The first step, or one with approximate effects, need not be a descent direction.
                if tolerance == SOLVER_TOLERANCE:
                    break
                last_change = 0
                self._evaluate_rows(self.point, zeros, curvature_fraction)
                continue
            change = self.eta_change / step_length
            if tolerance <= _MAX_FINAL_TOLERANCE and self._is_converged(change, last_change):
                if not is_canonical:
                    self._evaluate_rows(self.point, step.vector, 1)
                    step = self._solve_step(SOLVER_TOLERANCE)
                return step.degeneracy is None, step.inverse_cholesky_factor
            is_stalled = change > max(_MIN_SEPARATING_CHANGE, _MIN_SEPARATING_RATE * last_change)
            last_change = change
            if self.boundary_masks and is_stalled and last_deviance - self.deviance < separation_threshold:
                if not self._remove_separated_rows(step.vector):
                    separation_threshold = max(last_deviance - self.deviance, 0) / THRESHOLD_DIVISOR
                self._evaluate_rows(self.point, step.vector, curvature_fraction)
        return False, step.inverse_cholesky_factor

    def _is_converged(self, change: float, last_change: float) -> bool:
        """Whether a step that changed eta by `change` is the last."""
        if change >= last_change:
            return change <= _ETA_NOISE_FLOOR
        remaining_error = change * change / (last_change - change)
        tol = self.spec.tol
        return change <= _ETA_TOLERANCE_FRACTION * tol and remaining_error <= _REMAINING_ERROR_FRACTION * tol

    def _solve_step(self, tolerance: float) -> NewtonStep:
        """Aliasing is decided in the first step, before any weight vanishes."""
        assert self.point is not None
        is_first_step, step = self.step_solver.start is None, self.step_solver.solve_step(tolerance)
        if not is_first_step:
            return step
        self.parameter_scales = np.asarray(np.hypot.reduce(step.inverse_cholesky_factor, axis=1))
        if step.degeneracy is None:
            return step
        projection, self.aliased = self.step_solver.projection, step.degeneracy.aliased
        dependencies = rescale_dependencies(step.degeneracy, projection)
        self.dependencies = np.hstack([dependencies, projection.combine_effects(-dependencies).T])
        self.step_solver.excluded[self.aliased] = True
        # A start may give an aliased column a coefficient, which the other columns and the effects take over.
        scales = self.point[: self.n_params][self.aliased] / dependencies[:, self.aliased].diagonal()
        self.point -= np.einsum("i,ij->j", scales, self.dependencies)
        self.point[: self.n_params][self.aliased] = 0
        return step._replace(degeneracy=None)

    def _search_line(self, step: Floats, curvature_fraction: float) -> float:
        """Take the largest of `step` and its halvings that does not raise the deviance. Return its length, or 0."""
        assert self.point is not None
        deviance, pearson, length = self.deviance, self.pearson, 1.0
        for _ in range(_MAX_BACKTRACKS):
            trial = self.point + step
            self._evaluate_rows(trial, step, curvature_fraction)
            is_negligible = self.eta_change <= _ETA_NOISE_FLOOR and math.isfinite(self.deviance)
            if self.deviance <= deviance * (1 + _OBJECTIVE_ROUNDING) or (is_negligible and length == 1):
                self.point = trial
                return length
            if is_negligible:
                break
            step, length = step / 2, length / 2
        self.deviance, self.pearson = deviance, pearson
        return 0

    def _remove_separated_rows(self, step: Floats) -> bool:
        """Give weight 0 to the rows that `step` shows to be separated, and return whether there were any."""
        table, solver = self.table, self.step_solver
        weights = np.ones(table.n_rows) if table.weights is None else read_floats(table.weights)
        signs = sum(sign * mask for sign, mask in zip((-1.0, 1.0), self.boundary_masks, strict=False))
        separation = find_separation(self.evaluator, solver, step, weights > 0, np.asarray(signs))
        if separation is None:
            return False
        if separation.remaining_fit is None:
            raise SeparationError(
                "the columns and the absorbed effects predict every outcome perfectly, so no estimate is finite"
            )
        self.directions.append(separation.direction)
        if (degeneracy := separation.remaining_fit.degeneracy) is not None:
            is_new = ~solver.excluded[degeneracy.aliased]
            null_vectors = (
                degeneracy.dependencies / degeneracy.dependencies[:, degeneracy.aliased].diagonal()[:, None]
            )
            self.null_vectors = np.vstack([self.null_vectors, null_vectors[is_new]])
            solver.excluded[degeneracy.aliased] = True
        weights = np.where(separation.is_separated, 0, weights)
        self.table = Table(table.n_rows, table.parts, table.targets, weights, table.offset)
        self.evaluator = self._create_evaluator()
        return True

    def create_fitted_table(self) -> Table:
        """The rows for passes at the solution: X is demeaned under the last weights, and the offset has the rest."""
        assert self.point is not None
        projection, table = self.step_solver.projection, self.table
        assert projection.effects is not None
        coefficients = np.where(self.step_solver.excluded, 0, self.point[: self.n_params])
        point = self.point + np.r_[-coefficients, projection.combine_effects(coefficients[None])[:, 0]]
        offset = np.empty(table.n_rows)
        self.evaluator.write_predictor(point, True, offset)
        # The outcomes replace the responses, so those must have no effects.
        self.step_solver.responses[:] = projection.effects[..., self.n_params] = 0
        return projection.create_table(Table(table.n_rows, table.parts, table.targets, table.weights, offset))

    def complete_solution(self, solution: Solution) -> Solution:
        """Add the effects, and the aliased and separated columns."""
        assert self.point is not None
        n_params = self.n_params
        vectors = np.vstack([self.point, *self.directions, self.dependencies])
        if (correction := solution.params - self.point[:n_params]).any():
            # A covariance estimator has refined the coefficients of the demeaned columns.
            vectors[0, n_params:] -= self.step_solver.projection.combine_effects(correction[None])[:, 0]
        if len(vectors) > 1:
            directions = vectors[1 : 1 + len(self.directions), :n_params].copy()
            limits = np.array(
                compute_infinite_limits(directions, self.null_vectors, solution.shift, self.parameter_scales)
            )
            solution.degeneracy = Degeneracy(
                self.aliased, self.dependencies[:, :n_params].copy(), directions, limits
            )
        solution.shift = self.shift
        solution.fixed_effects = collect_effects(self.design, vectors[:, n_params:].T.copy())
        return solution
