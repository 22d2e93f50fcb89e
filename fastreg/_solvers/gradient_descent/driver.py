"""Configure and run gradient descent, and diagnose divergence and separation."""

from typing import NamedTuple

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._model.penalties import Penalty
from fastreg._model.solution import NotConvergedError, NullModel, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.driver import WHITENING_CONDITION, check_outcomes, solve_glm
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.glm.reparameterization import Reparameterization
from fastreg._solvers.gradient_descent.iteration import GradientDescent
from fastreg._solvers.least_squares.driver import read_aliasing, run_least_squares
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import open_progress_bar

# Pearson's chi-square comes from a pass that also builds a p x p matrix, which the descent itself avoids.
_MAX_DISPERSION_PARAMS = 2000
# A Gram matrix costs as much as n_params / _GRAM_COLUMNS_PER_STEP steps. Each step then costs
# n_params / n_rows of a pass.
_GRAM_COLUMNS_PER_STEP = 12
# A final objective more than this fraction above the initial one is divergence rather than rounding error.
_DIVERGENCE_TOLERANCE = 1e-12
# The Newton fits that test for separation need no accurate estimates.
_SEPARATION_TEST_TOL = 1e-3
_SEPARATION_TEST_MAX_ITER = 100
# From a finite optimum, Newton's method converges within this many steps.
_SEPARATION_TEST_STEPS = 4
# Bounds the history that one compiled call allocates.
_MAX_STEPS_PER_CALL = 65536
# Between two updates of the progress bar, the step count grows by 1 part in this.
_PROGRESS_UPDATE_DIVISOR = 100
# The maximum of mu (1 - mu).
_MAX_BINOMIAL_CURVATURE = 0.25


class DescentOptions(NamedTuple):
    """learning_rate=0 selects self-tuning, and `seed` shuffles the batches."""

    learning_rate: float
    batch_size: int | None
    seed: int
    progress: bool


def solve_gradient_descent(problem: Problem, spec: ModelSpec, options: DescentOptions) -> Solution:
    """Raise NotConvergedError unless the descent converges or, with tol=0, ends without diverging."""
    family, learning_rate, batch_size = spec.family, options.learning_rate, options.batch_size
    if batch_size and Capability.RANDOM_ACCESS not in problem.capabilities:
        raise ValueError(
            f"batch_size={batch_size} shuffles the rows, so it needs the rows in memory; omit it for a stream"
        )
    source, n_params = problem.source, 1 + problem.width
    null_solver = GlmSolver(spec, 0)
    status = null_solver.run(source, null_model_only=True)
    if status != Status.CONSTANT_OUTCOME or not learning_rate:
        check_outcomes(problem, family, null_solver, status)
    null_model = null_solver.get_null_model()

    shift = source.compute_center() * spec.intercept
    shift[n_params] *= family.is_linear
    inverse_factor, degeneracy, rank = None, None, n_params - (not spec.intercept)
    reparameterization = Reparameterization(
        source, spec._replace(tol=_SEPARATION_TEST_TOL), shift, np.zeros(n_params, bool)
    )
    reparameterization.coef[0] = (0 if learning_rate else null_model.intercept) - shift[n_params]
    if spec.tol or not learning_rate:
        column_solver = run_least_squares(
            problem, 0, Penalty(spec.penalty.l2 / (null_model.curvature or 1)), spec.has_frequency_weights
        )
        column_solution = column_solver.get_solution(False)
        shift[:n_params], inverse_factor = column_solution.shift, column_solution.get_inverse_factor()
        if column_solution.rank < rank:
            aliasing = read_aliasing(column_solver, spec.intercept)
            reparameterization.excluded |= aliasing.aliased
            if not learning_rate:
                degeneracy, rank = aliasing, column_solution.rank
        if column_solution.condition >= WHITENING_CONDITION and not (learning_rate or spec.penalty.l2):
            # Without whitening, rounding error in the gradient would limit the accuracy of the optimum.
            reparameterization.change_basis(inverse_factor)
            inverse_factor = np.diag(~reparameterization.excluded).astype(float)
    gram = None
    if (
        family.is_linear
        and learning_rate
        and not batch_size
        and n_params < min(_GRAM_COLUMNS_PER_STEP * spec.max_iter, null_model.n_rows)
    ):
        gram = source.compute_sums(PassSpec(ReductionKind.MOMENTS, n_params + 1, shift=shift)).matrix
    inverse_hessian_scale = 1 / (null_model.curvature or 1)
    descent = GradientDescent(
        source,
        spec,
        shift,
        reparameterization.coef,
        learning_rate,
        inverse_factor,
        inverse_hessian_scale,
        gram,
        reparameterization.basis,
    )
    if descent.status == Status.INVALID_START:
        problem.check_values()
        raise ValueError(
            "the objective is not finite at the start: the data are too large for float64, or the "
            f"{family.link} link is undefined there. Rescale the data, or use fastreg.glm"
        )

    history = _run_iterations(descent, spec.max_iter, options)
    reparameterization.coef = descent.get_coefficients()
    coef = reparameterization.map_to_shifted(reparameterization.coef[None])[0]
    with np.errstate(all="ignore"):
        params = unshift_coefficients(coef, shift)
        params[0] += shift[n_params]
    solution = null_model.build_solution(params, coef[0], shift, descent.deviance, rank)
    solution.degeneracy, solution.n_iter, solution.history = degeneracy, len(history), history
    if not descent.objective <= descent.initial_objective * (1 + _DIVERGENCE_TOLERANCE):
        raise NotConvergedError(
            f"gradient descent diverged: learning_rate={learning_rate:g} is too large. Try learning_rate="
            f"{_compute_safe_learning_rate(problem, spec, null_model):.1e}, or omit it for automatic step sizes",
            solution,
        )
    may_separate = spec.tol and null_solver.newton.separation_threshold
    converged = descent.status == Status.CONVERGED and not (
        may_separate and _is_separating(reparameterization)
    )
    if may_separate and not converged:
        _check_separation(problem, spec, solution)
    if spec.tol and not converged:
        advice = "omit learning_rate for automatic step sizes" if learning_rate else "use fastreg.glm"
        raise NotConvergedError(
            f"gradient descent did not converge in {len(history)} {'epochs' if batch_size else 'steps'}: "
            f"raise max_iter, pass tol=0 to stop at max_iter, or {advice}",
            solution,
        )
    if family.has_dispersion and not family.is_linear and n_params <= _MAX_DISPERSION_PARAMS:
        sums = source.compute_sums(
            PassSpec(ReductionKind.NEWTON, n_params, shift=shift, family=spec.family.code, vectors=coef[None])
        )
        solution.pearson_chi2 = float(sums.totals[SumStatistic.PEARSON])
    return solution


def _run_iterations(descent: GradientDescent, max_iter: int, options: DescentOptions) -> Floats:
    _, batch_size, seed, progress = options
    generator = np.random.default_rng(seed) if batch_size else None
    histories, n_completed = [np.empty(0)], 0
    with open_progress_bar(progress, max_iter, "epoch" if batch_size else "step") as update_progress:
        while n_completed < max_iter and descent.status == Status.RUNNING:
            if batch_size and generator:
                histories.append(descent.run_epoch(generator, batch_size))
            else:
                n_steps = 1 + n_completed // _PROGRESS_UPDATE_DIVISOR if progress else _MAX_STEPS_PER_CALL
                histories.append(descent.run_steps(min(max_iter - n_completed, n_steps)))
            n_completed += len(histories[-1])
            update_progress(len(histories[-1]))
    return np.concatenate(histories)


def _compute_safe_learning_rate(problem: Problem, spec: ModelSpec, null_model: NullModel) -> float:
    """The trace of the Hessian bounds its largest eigenvalue, whose inverse is a rate that converges."""
    n_params = 1 + problem.width
    squares = problem.source.compute_sums(
        PassSpec(ReductionKind.COLUMN_MOMENTS, n_params + 1, needs_matrix=False)
    ).squares[:n_params]
    is_binomial = spec.family.name == "binomial"
    curvature = (
        max(null_model.curvature, _MAX_BINOMIAL_CURVATURE if is_binomial else 1)
        * null_model.total_weight
        / null_model.n_rows
    )
    return 1 / (curvature * squares.sum() + spec.penalty.l2)


def _is_separating(reparameterization: Reparameterization) -> bool:
    """The gradient also vanishes along a separating direction, but the Newton step does not."""
    newton = reparameterization.run_newton(np.inf, _SEPARATION_TEST_STEPS)
    if newton.status == Status.SINGULAR and reparameterization.whiten_by_information():
        newton = reparameterization.run_newton(np.inf, _SEPARATION_TEST_STEPS)
    return newton.status in (Status.SEPARATING, Status.SINGULAR)


def _check_separation(problem: Problem, spec: ModelSpec, solution: Solution) -> None:
    """Raise NotConvergedError if an estimate is infinite. `solve_glm` raises if every row is separated."""
    try:
        newton_solution = solve_glm(
            problem, spec._replace(tol=_SEPARATION_TEST_TOL, max_iter=_SEPARATION_TEST_MAX_ITER)
        )
    except NotConvergedError:
        return
    degeneracy = newton_solution.degeneracy
    if degeneracy is not None and len(infinite_columns := np.flatnonzero(degeneracy.limits)):
        raise NotConvergedError(
            "gradient descent has no optimum to reach, because some outcomes are separated, which makes the "
            f"estimate of {problem.describe_column(int(infinite_columns[-1]))} infinite: pass l2 > 0, or use "
            "fastreg.glm, which gives the limit",
            solution,
        )
