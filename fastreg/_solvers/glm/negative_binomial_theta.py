"""The maximum likelihood estimate of the negative binomial's theta, from fits at fixed values of it.

The score in theta is a difference A - B of positive sums, which _simd/theta.pxi defines. The search solves
log(A / B) = 0 for phi = log(1 + mean(y) / theta), in which that function is almost linear from the Poisson limit,
phi = 0, to any overdispersion. Newton's method finds the root at fixed coefficients. The coefficients and theta
are orthogonal in expectation, so a few secant steps between fits give the joint maximum.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.row_source import RowSource
from fastreg._model.covariance_types import CLASSICAL
from fastreg._model.families import INITIAL_THETA
from fastreg._model.solution import NotConvergedError, Solution, ThetaEstimate
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.glm.subsample import view_subsample
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

type Estimator = Callable[[Problem, ModelSpec, Floats | None], Solution]

# The Poisson limit is tested at this phi, where the slope of log(A / B) still has about five digits.
_POISSON_PHI = 1e-10
# The final step in phi has no fit of its own, so it changes theta by at most this fraction of `tol`.
_TOLERANCE_FRACTION = 0.03
# The rounding error of log(A / B), and so of phi.
_PHI_ROUNDOFF = 1e-14
# A longer first step could pass over a maximum. The limit doubles after each step that reaches it.
_INITIAL_STEP_LIMIT = 1.0
# Bisection alone would shrink any bracket to the tolerance in fewer steps.
_MAX_STEPS = 100
# A subsample of this many rows gives theta to a few percent, and one that is not much smaller saves nothing.
_SUBSAMPLE_ROWS = 20_000
# The start if a subsample shows less overdispersion. It is about the standard error of that subsample's phi.
_MIN_SUBSAMPLE_PHI = 0.01
# Up to this many rows, as in multistart.pyx, the search is repeated from the Poisson limit.
_MAX_MULTISTART_ROWS = 1000


class _SearchFailedError(Exception):
    """`_find_root` reached its limit of steps."""


def _find_root(
    compute_step: Callable[[float], float], phi: float, tolerance: float, use_secant: bool
) -> float:
    """Return the root that steps from `phi` lead to, or 0 for the Poisson limit.

    `compute_step` estimates the distance to the root. It is last called within `tolerance` of the result.
    """
    low, high, step_limit, previous = 0.0, math.inf, _INITIAL_STEP_LIMIT, None
    for _ in range(_MAX_STEPS):
        step, max_error = compute_step(phi), max(tolerance * min(phi, 1), _PHI_ROUNDOFF)
        if phi == _POISSON_PHI and step <= 0:
            return 0.0
        if abs(step) <= max_error:
            return phi + step
        low, high = (phi, high) if step > 0 else (low, phi)
        if high - low <= max_error:
            return phi
        slope = -1.0 if previous is None or not use_secant else (step - previous[1]) / (phi - previous[0])
        previous = phi, step
        step = step / -slope if slope < 0 else math.copysign(max(abs(step), phi / 2), step)
        if abs(step) > step_limit:
            step, step_limit = math.copysign(step_limit, step), 2 * step_limit
        phi = max(phi + step, _POISSON_PHI)
        if not low < phi < high:
            phi = (low + high) / 2
    raise _SearchFailedError


class _ConditionalLikelihood:
    """The likelihood in theta at the coefficients of `solution`, which was fitted at `theta`."""

    def __init__(
        self, source: RowSource, spec: ModelSpec, solution: Solution, theta: float, scale: float
    ) -> None:
        """`scale` is the mean(y) of phi, or 0 to compute it, which requires a finite `theta`."""
        directions = solution.get_separating_directions()
        vectors = np.vstack([solution.get_shifted_coefficients(with_target_shift=False), directions])
        self.source, self.family = source, spec.family
        self.pass_spec = PassSpec(
            ReductionKind.THETA, vectors.shape[1], False, shift=solution.shift, vectors=vectors,
            n_directions=len(directions),
        )  # fmt: skip
        self._sum_terms(theta if theta < math.inf else scale / _POISSON_PHI)
        # For counts below 1, A changes where theta is near 1 and not near their mean.
        self.scale = scale or max(self.totals[SumStatistic.OUTCOME] / self.totals[SumStatistic.WEIGHT], 1.0)
        self.phi = max(math.log1p(self.scale / theta), _POISSON_PHI)

    def _sum_terms(self, theta: float) -> None:
        pass_spec = self.pass_spec._replace(family=self.family._replace(parameter=theta).code)
        self.theta, self.totals = theta, self.source.compute_sums(pass_spec).totals.tolist()

    def compute_newton_step(self, phi: float) -> float:
        if phi != self.phi:
            self._sum_terms(self.scale / math.expm1(phi))
            self.phi = phi
        a, b, a_slope, b_slope = self.totals[SumStatistic.SATURATED_SCORE :]
        if not a > 0:
            raise ValueError("theta cannot be estimated, because y has no positive count; its limit is 0")
        if not b > 0:
            return -phi
        log_ratio = math.log(a) - math.log(b) if a > 2 * b or b > 2 * a else math.log1p((a - b) / b)
        slope = (b_slope / b - a_slope / a) * self.theta * (1 + self.theta / self.scale)
        return -log_ratio / slope if slope > 0 else math.copysign(max(abs(log_ratio), phi / 2), -log_ratio)

    def maximize(self, tolerance: float) -> float:
        """Return the phi of the maximum. The last Newton step squares the error."""
        return _find_root(self.compute_newton_step, self.phi, math.sqrt(tolerance), False)

    def compute_std_error(self) -> float:
        information = self.totals[SumStatistic.DEVIANCE_SLOPE] - self.totals[SumStatistic.SATURATED_SLOPE]
        return information**-0.5 if information > 0 else math.nan


class _ProfileLikelihood:
    """The likelihood in theta, maximised over the coefficients. `solution` is the latest fit."""

    solution: Solution
    conditional: _ConditionalLikelihood

    def __init__(self, problem: Problem, spec: ModelSpec, start: Floats | None, estimate: Estimator) -> None:
        self.problem, self.spec, self.start, self.estimate = problem, spec, start, estimate
        self.tolerance = _TOLERANCE_FRACTION * spec.tol
        self.scale = self.phi = 0.0
        self.n_iter = 0

    def fit_coefficients(self, spec: ModelSpec, theta: float) -> Solution:
        try:
            solution = self.estimate(self.problem, spec.bind_theta(theta), self.start)
        except (NotConvergedError, ValueError) as error:
            if (partial_solution := getattr(error, "solution", None)) is not None:
                partial_solution.theta = ThetaEstimate(theta, math.nan)
            raise
        self.n_iter += solution.n_iter
        # With another link, a start would turn off the search for several maxima.
        if spec.family.link == "log" and not len(solution.get_separating_directions()):
            self.start = solution.params
        return solution

    def _move_to(self, theta: float) -> None:
        self.solution = self.fit_coefficients(self.spec._replace(covariance=CLASSICAL), theta)
        self.conditional = _ConditionalLikelihood(
            self.problem.source, self.spec, self.solution, theta, self.scale
        )
        self.scale, self.phi = self.conditional.scale, self.conditional.phi

    def _convert_to_theta(self, phi: float) -> float:
        return self.scale / math.expm1(phi) if phi > _POISSON_PHI else math.inf

    def _compute_step(self, phi: float) -> float:
        if phi != self.phi:
            self._move_to(self._convert_to_theta(phi))
        return self.conditional.maximize(self.tolerance) - phi

    def maximize(self, initial_theta: float) -> Solution:
        """Return the local maximum that is reached from `initial_theta`."""
        self._move_to(initial_theta)
        try:
            theta = self._convert_to_theta(_find_root(self._compute_step, self.phi, self.tolerance, True))
        except _SearchFailedError:
            self.solution.theta = ThetaEstimate(self._convert_to_theta(self.phi), math.nan)
            raise NotConvergedError(
                f"theta did not converge in {_MAX_STEPS} steps; pass a fixed theta to NegativeBinomial. "
                "The last iterate is this error's .fit",
                self.solution,
            ) from None
        std_error = self.conditional.compute_std_error() if theta < math.inf else math.nan
        self.solution.theta = ThetaEstimate(theta, std_error, self.conditional.totals[SumStatistic.OUTCOME])
        return self.solution


def solve_with_estimated_theta(
    problem: Problem, spec: ModelSpec, start: Floats | None, estimate: Estimator
) -> Solution:
    """Maximise the likelihood in the coefficients and theta. `estimate` fits a model whose theta is fixed."""
    profile = _ProfileLikelihood(problem, spec, start, estimate)
    solution = profile.maximize(_estimate_initial_theta(problem, spec))
    assert solution.theta is not None
    if (
        profile.conditional.totals[SumStatistic.N_ACTIVE] <= _MAX_MULTISTART_ROWS
        and solution.theta.value < math.inf
        and spec.penalty.factors is None
        and not spec.penalty.standardize
    ):
        # A large count that the model fits exactly favours the Poisson limit, however the others are dispersed.
        with suppress(NotConvergedError):
            other = profile.maximize(math.inf)
            if _compute_objective(other, spec) > _compute_objective(solution, spec):
                solution = other
    theta = solution.theta
    assert theta is not None
    if spec.covariance.is_robust:
        solution = profile.fit_coefficients(spec, theta.value)
    solution.theta, solution.n_iter = theta, profile.n_iter
    return solution


def _compute_objective(solution: Solution, spec: ModelSpec) -> float:
    """The penalised log-likelihood, which is NaN if a count is not an integer. The penalty has no factors."""
    slopes, penalty = solution.params[1:], spec.penalty
    penalty_value = penalty.l1 * np.abs(slopes).sum() + penalty.l2 / 2 * np.square(slopes).sum()
    return float(solution.loglik_constant - solution.deviance / 2 - penalty_value)


def _estimate_initial_theta(problem: Problem, spec: ModelSpec) -> float:
    """Estimate theta from a subsample of tall data, which saves a fit of all rows."""
    source = view_subsample(problem.source, _SUBSAMPLE_ROWS)
    if source is None or spec.penalty or problem.absorbed_rank or spec.family.link != "log":
        return INITIAL_THETA
    solver = GlmSolver(spec.bind_theta(INITIAL_THETA), problem.width)
    if solver.run(source) != Status.CONVERGED:
        return INITIAL_THETA
    conditional = _ConditionalLikelihood(source, spec, solver.get_solution(), INITIAL_THETA, 0)
    return conditional.scale / math.expm1(max(conditional.maximize(spec.tol), _MIN_SUBSAMPLE_PHI))
