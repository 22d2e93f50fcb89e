"""Maximum likelihood for a GLM: the compiled fit, and its fallback for degenerate problems."""

from typing import NoReturn

import numpy as np

from fastreg._exceptions import SeparationError
from fastreg._model.families import Family
from fastreg._model.solution import Degeneracy, NotConvergedError, NullModel, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.multistart import find_better_start
from fastreg._solvers.glm.newton import Newton, Status
from fastreg._solvers.glm.newton_driver import GlmSolver, unshift_estimates
from fastreg._solvers.glm.reparameterization import Reparameterization
from fastreg._solvers.glm.separation import find_infinite_limits, find_separation
from fastreg._solvers.least_squares.driver import read_aliasing, run_least_squares
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.glm.convergence_failure import MIN_CONCLUSIVE_ITERATIONS, format_convergence_error
lazy from fastreg._solvers.glm.refinement import refine_penalized_solution
lazy from fastreg._solvers.glm.separation_detector import guess_separating_direction

_CONVERGED = int(Status.CONVERGED)
# Above this condition number, float64 sums of unwhitened columns give standard errors to under six digits.
WHITENING_CONDITION = 1e7
# The safe range of mean(y). The information contains up to its sixth power, or its square under a log link.
MIN_MEAN, MAX_MEAN = 1e-45, 1e45
# Each restart of Newton's method adds a separating direction, whitens the columns, shrinks the coefficients
# or lowers the separation threshold.
MAX_RESTARTS = 50
# If Newton reports separation but no row is separated, the threshold becomes its decrement divided by this.
THRESHOLD_DIVISOR = 100
# Dividing the coefficients by this moves saturated rows back to where their curvature is measurable.
_SATURATION_DIVISOR = 8
# A row whose deviance is below this fraction of the null deviance per row may be separated.
RELATIVE_DEVIANCE_THRESHOLD = 0.02
# The decreasing ridge penalties of the continuation, as fractions of the null model's curvature.
_CONTINUATION_PENALTIES = [30.0**-k for k in range(10)]


def solve_glm(problem: Problem, spec: ModelSpec, start: Floats | None = None) -> Solution:
    if problem.absorbed_rank:
        return problem.solve_absorbed_glm(spec, start)
    suggested = problem.suggest_start(spec.penalty) if start is None else None
    solver = GlmSolver(spec, problem.width, start if suggested is None else suggested, suggested is not None)
    candidate_direction = None
    if solver.can_separate and problem.prefers_scatter:
        # For sparse columns, one pass without a matrix is cheap compared with the Newton passes it may save.
        candidate_direction = guess_separating_direction(problem.source, spec)
    status = solver.run(problem.source, candidate_direction is not None)
    if status != _CONVERGED or not MIN_MEAN < solver.mean_outcome < MAX_MEAN:
        check_outcomes(problem, spec.family, solver, status)
    if status == _CONVERGED:
        return solver.get_solution()
    if status == Status.NEEDS_REFINEMENT:
        solution = solver.get_solution()
    else:
        solution = _solve_degenerate_glm(problem, spec, solver, start, candidate_direction)
    return refine_penalized_solution(problem.source, spec, solution) if spec.penalty.l2 else solution


def check_outcomes(problem: Problem, family: Family, solver: GlmSolver, status: int) -> None:
    """Raise if `solver`, whose run returned `status`, found outcomes that are invalid or cannot be fitted."""
    if status == Status.INVALID_ROWS:
        problem.raise_invalid_column(1 + problem.width, family)
    if status == Status.EMPTY:
        problem.raise_no_rows()
    magnitude = abs(solver.mean_outcome) ** (1 / 3 if family.link == "log" else 1)
    if magnitude and not (family.is_linear or MIN_MEAN < magnitude < MAX_MEAN):
        raise ValueError(
            f"mean(y)={solver.mean_outcome:.3g} overflows or underflows the float64 IRLS weights for "
            f"family={family.name!r}, link={family.link!r}; rescale y to between 1e-40 and 1e40"
        )
    if status == Status.CONSTANT_OUTCOME:
        problem.check_values()
        if solver.mean_outcome > 0 and family.name != "binomial":
            raise ValueError(
                f"the {family.link} link gives means below 1, but mean(y)={solver.mean_outcome:g}; "
                "use link='log'"
            )
        raise SeparationError(
            f"every value of y is {solver.mean_outcome:g}, so the intercept is infinite, even with l1 or l2"
            + ("; firth=True gives finite estimates" if family.link == "logit" else "")
        )


def raise_invalid_start(family: Family, is_given: bool) -> NoReturn:
    raise ValueError(
        f"at the {'given' if is_given else 'default'} start, the mean of some row is outside the range of "
        f"family={family.name!r} with link={family.link!r}; pass a valid `start`, or use the family's default link"
    )


def _solve_degenerate_glm(
    problem: Problem,
    spec: ModelSpec,
    solver: GlmSolver,
    start: Floats | None,
    candidate_direction: Floats | None,
) -> Solution:
    """Exclude aliased columns, whiten ill-conditioned ones, and mask separated rows as Newton detects them.

    If there is a `candidate_direction` of separation, `solver` has fitted only the null model.
    """
    gram_solver = run_least_squares(problem, 0, spec.penalty, spec.has_frequency_weights)
    family, null_model, gram_solution = spec.family, solver.get_null_model(), gram_solver.get_solution(False)
    inverse_factor, condition = gram_solution.get_inverse_factor(), gram_solution.condition
    degeneracy = read_aliasing(gram_solver, spec.intercept)
    shift = np.append(gram_solution.shift, 0)
    coordinates = Reparameterization(problem.source, spec, shift, degeneracy.aliased)
    newton, separation_threshold = solver.newton, solver.newton.separation_threshold
    attempt = SeparationSolver(coordinates, null_model, separation_threshold)
    can_resume = candidate_direction is None and condition < WHITENING_CONDITION
    if degeneracy.aliased.any():
        # Without the aliased columns the compiled fit, with its subsample warm start, may succeed.
        can_resume = can_resume and not solver.has_start
        if can_resume:
            solver.run_with_exclusions(problem.source, degeneracy.aliased)
    if can_resume and newton.status != Status.INVALID_START:
        coordinates.coef = newton.get_params()
    else:
        coordinates.coef = _build_start(coordinates, null_model, start)
        if condition >= WHITENING_CONDITION:
            coordinates.change_basis(inverse_factor)
        elif candidate_direction is not None:
            attempt.mask_separated_rows(coordinates.map_from_raw(candidate_direction), None)
        newton = attempt.coordinates.run_newton(separation_threshold, spec.max_iter)
    if newton.status == Status.INVALID_START and start is None and not spec.intercept:
        attempt.coordinates.fit_constant_predictor(null_model.start)
        newton = attempt.coordinates.run_newton(separation_threshold, spec.max_iter)
    if newton.status == Status.INVALID_START:
        raise_invalid_start(family, start is not None)

    attempt.resume_iteration(newton)
    # With a bounded link, a failed fit has reached the boundary of the family's range, whatever the penalty.
    if attempt.newton.status != Status.CONVERGED and family.has_unbounded_link and spec.method != "Firth":
        coordinates = Reparameterization(problem.source, spec, shift, degeneracy.aliased)
        coordinates.coef = _build_start(coordinates, null_model, None)
        coordinates.change_basis(inverse_factor)
        second_attempt = SeparationSolver(coordinates, null_model, separation_threshold)
        if second_attempt.run_penalty_continuation():
            attempt = second_attempt
    if start is None:
        attempt.move_to_best_maximum(null_model)
    coordinates = attempt.coordinates

    assert gram_solution.unscaled_std_errors is not None
    degeneracy = degeneracy._replace(
        directions=coordinates.map_to_shifted(coordinates.directions),
        limits=find_infinite_limits(coordinates, gram_solution.unscaled_std_errors),
    )
    solution = _build_solution(attempt, null_model, gram_solution.rank, degeneracy)
    if attempt.newton.status != Status.CONVERGED:
        raise NotConvergedError(
            format_convergence_error(problem.source, spec, null_model, solution), solution
        )
    return solution


class SeparationSolver:
    """Restarts Newton's method until it finds the maximum or its limit, within `max_iter` steps in total."""

    newton: Newton

    def __init__(
        self, coordinates: Reparameterization, null_model: NullModel, separation_threshold: float
    ) -> None:
        self.coordinates, self.family = coordinates, coordinates.spec.family
        self.n_iter, self.max_iter = 0, coordinates.spec.max_iter
        self.n_active_rows = null_model.n_rows
        self.null_curvature = null_model.curvature or 1
        self.separation_threshold = separation_threshold
        self.deviance_threshold = RELATIVE_DEVIANCE_THRESHOLD * null_model.deviance / null_model.n_rows

    def resume_iteration(self, newton: Newton) -> None:
        """Continue from the last iterate of `newton`, for as long as each failure has a remedy."""
        self.newton = newton
        self.n_iter += newton.n_iter
        for _ in range(MAX_RESTARTS):
            newton, separation_threshold = self.newton, self.newton.separation_threshold
            if newton.status in (Status.CONVERGED, Status.NOT_CONVERGED) or self.n_iter >= self.max_iter:
                return
            if not self.mask_separated_rows(newton.get_step(), self.deviance_threshold):
                if newton.status == Status.SEPARATING:
                    separation_threshold = newton.decrement / THRESHOLD_DIVISOR
                elif separation_threshold and not newton.n_iter and newton.deviance < self.deviance_threshold:
                    # The active rows are saturated, so the Hessian is singular and gives no step.
                    self.coordinates.coef = self.coordinates.coef / _SATURATION_DIVISOR
                elif not self.coordinates.whiten_by_information():
                    return
            self.newton = self.coordinates.run_newton(separation_threshold, self.max_iter - self.n_iter)
            self.n_iter += self.newton.n_iter

    def run_penalty_continuation(self) -> bool:
        """Fit with decreasing ridge penalties on the whitened columns. Return whether the final fit converges.

        A full step can reduce the total deviance and yet change the eta of a few rows so much that their
        curvature underflows. A penalty keeps the curvature positive in every direction.
        """
        for relative_penalty in _CONTINUATION_PENALTIES:
            previous_coef, penalty = self.coordinates.coef, relative_penalty * self.null_curvature
            newton = self.coordinates.run_newton(0, self.max_iter - self.n_iter, penalty)
            self.n_iter += newton.n_iter
            if self.n_iter >= self.max_iter:
                return False
            if newton.status != Status.CONVERGED:
                self.coordinates.coef = previous_coef
                break
            self.mask_separated_rows(self.coordinates.coef - previous_coef, self.deviance_threshold)
        newton = self.coordinates.run_newton(self.separation_threshold, self.max_iter - self.n_iter)
        self.resume_iteration(newton)
        return self.newton.status == Status.CONVERGED

    def move_to_best_maximum(self, null_model: NullModel) -> None:
        """If the likelihood can have several maxima, continue from the best point that other starts reach."""
        if self.newton.status != Status.CONVERGED and self.max_iter < MIN_CONCLUSIVE_ITERATIONS:
            return
        if (start := find_better_start(self.newton, self.coordinates.source, null_model)) is not None:
            self.coordinates.coef, self.n_iter = start, 0
            self.resume_iteration(self.coordinates.run_newton(self.separation_threshold, self.max_iter))

    def mask_separated_rows(self, step: Floats, deviance_threshold: float | None) -> bool:
        """Mask the rows that `step` shows to be separated, and return whether there were any."""
        n_rows_before = self.n_active_rows
        if self.separation_threshold:
            self.coordinates, self.n_active_rows = find_separation(
                self.coordinates, step, n_rows_before, deviance_threshold
            )
        if not self.n_active_rows:
            raise SeparationError(
                "the columns predict every outcome perfectly, so no estimate is finite; "
                "pass l2 > 0" + (", or firth=True" if self.family.link == "logit" else "")
            )
        return self.n_active_rows < n_rows_before


def _build_start(coordinates: Reparameterization, null_model: NullModel, start: Floats | None) -> Floats:
    if start is not None:
        return coordinates.map_from_raw(start)
    coef = np.zeros(len(coordinates.excluded))
    coef[0] = null_model.intercept
    return coef


def _build_solution(
    attempt: SeparationSolver, null_model: NullModel, rank: int, degeneracy: Degeneracy
) -> Solution:
    coordinates, newton = attempt.coordinates, attempt.newton
    inverse_factor = None
    if newton.status == Status.CONVERGED:
        inverse_factor = coordinates.map_to_shifted(newton.export_inverse_factor().T).T
    coef, shift = coordinates.map_to_shifted(coordinates.coef[None])[0], coordinates.shift
    params, intercept_factor_row, unscaled_std_errors = unshift_estimates(coef, inverse_factor, shift)
    deviance = np.nan if newton.status == Status.INVALID_START else newton.deviance
    solution = null_model.build_solution(params, coef[0], shift, deviance, rank)
    solution.pearson_chi2, solution.n_iter = newton.pearson, attempt.n_iter
    if degeneracy.aliased.any() or len(degeneracy.directions):
        solution.degeneracy = degeneracy
    if inverse_factor is not None:
        solution.inverse_cholesky_factor, solution.intercept_factor_row = inverse_factor, intercept_factor_row
        solution.unscaled_std_errors = unscaled_std_errors
    if coordinates.basis is None:
        solution.condition = 0.0
    return solution
