"""Iterative refinement of least squares: fit the residuals of a solve, and add that fit to its estimates.

`refine_float64_solution` replaces a double-double Gram matrix with much cheaper passes. Aliased columns and
nearly perfect fits are common. Both leave the other columns well-conditioned, so float64 fails to resolve
only a residual: that of the aliased column, or that of y.

`refine_double_double_solution` resolves residuals that are too small even for a double-double Gram matrix.
"""

from dataclasses import replace
from typing import Any, NamedTuple
lazy from fractions import Fraction

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind, SumStatistic
from fastreg._engine.row_source import RowSource
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._model.solution import Solution
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver, get_refinement_tolerances
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# _simd/tolerances.pxd defines these, with their reasons and the formulas of the error bound.
_TOLERANCES = get_refinement_tolerances()
_VARIANCE_TOLERANCE = _TOLERANCES["VARIANCE_TOLERANCE"]
_ESTIMATE_STD_ERROR_TOLERANCE = _TOLERANCES["ESTIMATE_STD_ERROR_TOLERANCE"]
_DEPENDENCY_ROW_TOLERANCE = _TOLERANCES["DEPENDENCY_ROW_TOLERANCE"]
_MIN_REFINEMENT_SQUARE = _TOLERANCES["MIN_REFINEMENT_SQUARE"]

# Each dependency is divided by a scale that maps its row tolerance to _MAX_SCALED_RESIDUAL. That is far below
# 1, so that the scaled dependency stays finite, even for a column whose root mean square is 0.
_MAX_SCALED_RESIDUAL = 2.0**-80
_MIN_DEPENDENCY_SCALE = 1e-300
# A residual sum of squares below this fraction of y's sum of squares is less than the rounding error of y.
_EXACT_FIT_FRACTION = 1e-34
# Each target and each dependency takes a pass. That is cheaper than a double-double Gram matrix only with
# this many columns of X for each.
_MIN_COLUMNS_PER_TARGET = 8
_MIN_COLUMNS_PER_DEPENDENCY = 4


class _Float64Solve(NamedTuple):
    """The results of the float64 solve, exported once for all dependencies and targets."""

    source: RowSource
    solver: LeastSquaresSolver
    shift: Floats
    inverse_cholesky_factor: Floats
    gram_diagonal: Floats
    rank: int
    condition: float
    coefficients: Floats


def refine_float64_solution(problem: Problem, solver: LeastSquaresSolver, n_targets: int) -> bool:
    """Refine the results in `solver`, and return whether they now meet the accuracy guarantee."""
    source, gram_diagonal = problem.source, solver.gram_diagonal
    solution = solver.get_solution(False)
    is_dropped, dependencies, _ = solver.export_aliasing()
    n_params = len(is_dropped)
    if not solver.epsilon * solution.condition < _VARIANCE_TOLERANCE:
        return False
    if np.any(gram_diagonal[:n_params][~is_dropped] < _MIN_REFINEMENT_SQUARE):
        return False
    aliased = [(j, v) for j, v in zip(np.flatnonzero(is_dropped).tolist(), dependencies, strict=True) if j]
    constants = [v for j, v in aliased if not v[:j].any()]
    combinations = [(j, v) for j, v in aliased if v[:j].any()]
    if not solver.kept_within_tolerance and (
        problem.prefers_scatter or not 0 < _MIN_COLUMNS_PER_TARGET * n_targets <= source.width
    ):
        return False
    if len(combinations) > 1 + source.width / _MIN_COLUMNS_PER_DEPENDENCY:
        return False
    initial = _Float64Solve(
        source=source,
        solver=solver,
        # A pass also shifts any targets that the solver ignores.
        shift=np.pad(solution.shift, (0, n_params + source.n_targets - len(solution.shift))),
        inverse_cholesky_factor=solution.get_inverse_factor(),
        gram_diagonal=gram_diagonal,
        rank=solution.rank,
        condition=solution.condition,
        coefficients=solution.get_shifted_coefficients(with_target_shift=False),
    )
    if constants and _run_dependency_pass(np.array(constants), initial) is None:
        return False
    if not all(_verify_dependency(column, dependency, initial) for column, dependency in combinations):
        return False
    return solver.kept_within_tolerance or all(_refine_target(target, initial) for target in range(n_targets))


def refine_double_double_solution(
    problem: Problem, solver: LeastSquaresSolver, solution: Solution
) -> tuple[Solution, tuple[Floats, Floats]]:
    """Return `solution` and the double-double factors of `solver`, refined with double-double residuals."""
    assert solution.intercept_factor_row is not None
    basis, coefficients = solver.export_double_double_factors()
    pass_spec = PassSpec(
        ReductionKind.NEWTON,
        len(solution.params),
        needs_matrix=False,
        use_double_double=True,
        shift=solution.shift,
        basis=basis,
    )
    target_sums = [
        problem.source.compute_sums(pass_spec._replace(target=target, vectors=coefficients[:, [target]]))
        for target in range(problem.n_targets)
    ]
    # The columns are orthonormal in `basis`, so the gradient is the step.
    whitened_steps = np.array([sums.gradient for sums in target_sums])
    deviance = _compute_refined_deviance(
        [sums.totals[SumStatistic.DEVIANCE] for sums in target_sums], whitened_steps
    )
    coefficients[1] += whitened_steps
    # The rows are the steps of the raw intercept, of the centred intercept, and of each slope.
    steps = matmul_transposed(
        np.vstack([solution.intercept_factor_row, solution.get_inverse_factor()]),
        whitened_steps,
        problem.context,
    )
    params = solution.params + np.delete(steps, 1, axis=0).reshape(solution.params.shape)
    params.flags.writeable = False
    target_index = slice(None) if params.ndim == 2 else 0
    solution = replace(
        solution,
        params=params,
        centered_intercept=solution.centered_intercept + steps[1, target_index],
        deviance=deviance[target_index],
    )
    return solution, (basis, coefficients)


def _compute_refined_deviance(residual_ss: Any, whitened_steps: Floats) -> Any:
    """Subtract from `residual_ss` the part that a refinement step explains, for one target or for each."""
    return np.maximum(residual_ss - (whitened_steps**2).sum(axis=-1), 0)


def _compute_step(inverse_factor: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """Return the step U U' g and the whitened step U' g, for U = `inverse_factor` and g = `gradient`."""
    # Elementwise, since the threads of BLAS would busy-wait during the next pass.
    whitened_step = (inverse_factor * gradient[:, None]).sum(axis=0)
    return (inverse_factor * whitened_step).sum(axis=1), whitened_step


def _run_dependency_pass(dependencies: Floats, initial: _Float64Solve) -> Floats | None:
    """Return X' W X v for v = dependencies[0], or None if a row violates any of `dependencies`."""
    n_params = dependencies.shape[1]
    root_mean_square = np.sqrt(
        (dependencies**2 * initial.gram_diagonal[:n_params]).sum(axis=1) / initial.solver.total_weight
    )
    scales = np.maximum(
        _DEPENDENCY_ROW_TOLERANCE / _MAX_SCALED_RESIDUAL * root_mean_square, _MIN_DEPENDENCY_SCALE
    )
    vectors = dependencies / scales[:, None]
    sums = initial.source.compute_sums(
        PassSpec(
            ReductionKind.DEPENDENCIES, n_params, needs_matrix=False, shift=initial.shift, vectors=vectors
        )
    )
    if sums.maxima[MaxStatistic.LARGEST_DEPENDENCY_RESIDUAL] <= _MAX_SCALED_RESIDUAL:
        return sums.gradient * scales[0]
    return None


def _verify_dependency(column: int, dependency: Floats, initial: _Float64Solve) -> bool:
    """Return whether every row satisfies `dependency`. If so, refine it to hold for distant new rows too."""
    gradient = _run_dependency_pass(dependency[None], initial)
    if gradient is None:
        return False
    step, _ = _compute_step(initial.inverse_cholesky_factor[:column, :column], gradient[:column])
    initial.solver.set_dependency(column, dependency[:column] - step)
    return True


def _refine_target(target: int, initial: _Float64Solve) -> bool:
    """Fit the residuals of `target`. If that fit meets the error bound, store the result and return True."""
    source, solver, shift, inverse_factor, gram_diagonal, rank, condition, coefficients = initial
    n_params, coef = len(inverse_factor), coefficients[target]
    pass_spec = PassSpec(
        ReductionKind.RESIDUALS,
        n_params,
        needs_matrix=False,
        use_double_double=True,
        shift=shift,
        target=target,
        vectors=coef[None],
    )
    sums = source.compute_sums(pass_spec)
    residual_ss, target_square = sums.totals[SumStatistic.DEVIANCE], gram_diagonal[n_params + target]
    step, whitened_step = _compute_step(inverse_factor, sums.gradient)
    deviance = _compute_refined_deviance(residual_ss, whitened_step)
    term_squares = residual_ss + (step**2 * gram_diagonal[:n_params]).sum()
    if not (target_square > _MIN_REFINEMENT_SQUARE and np.isfinite(term_squares)):
        return False
    amplification = term_squares / max(deviance, _EXACT_FIT_FRACTION * target_square)
    error_in_std_errors = solver.epsilon * np.sqrt(condition * amplification * max(solver.n_obs - rank, 1))
    if (
        solver.epsilon * (condition + amplification) > _VARIANCE_TOLERANCE
        or error_in_std_errors > _ESTIMATE_STD_ERROR_TOLERANCE
    ):
        return False
    # Undoing the shift may cancel many digits of the intercept, so it is done in exact arithmetic.
    exact_coef = [Fraction(high) + Fraction(low) for high, low in zip(coef, step, strict=True)]
    shift_term = sum(
        Fraction(center) * slope for center, slope in zip(shift[1:n_params], exact_coef[1:], strict=True)
    )
    intercept = float(Fraction(shift[n_params + target]) + exact_coef[0] - shift_term)
    refined_coef = coef + step
    solver.set_target_solution(target, np.r_[intercept, refined_coef[1:]], refined_coef[0], deviance)
    return True
