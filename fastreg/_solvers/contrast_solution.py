"""Conversion of a Solution between a design with contrasts and the equivalent design with indicators."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise, starmap

import numpy as np

from fastreg._design.contrast_transforms import (
    CodingTransforms,
    IndicatorExpansion,
    build_coding_transforms,
    multiply_matrices,
)
from fastreg._design.dataset import DeferredContrasts
from fastreg._design.term_layout import Design
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import factor_matrix
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# Cancellation may amplify the error of an estimate or a standard error by this factor. A solution is typically
# accurate to 1e-13, so the result then still meets the accuracy guarantee of 1e-10.
_MAX_CANCELLATION = 1e3
# The guarantee of an estimate is relative to the larger of its size and this many standard errors.
_STD_ERRORS_PER_TOLERANCE = 100
# A rotation that is orthogonal to this tolerance changes a standard error by far less than its guarantee.
_MAX_ORTHOGONALITY_ERROR = 1e-11


def solve_with_contrasts(
    solve: Callable[[Problem, ModelSpec, Floats | None], Solution],
    contrasts: DeferredContrasts[Problem],
    problem: Problem,
    spec: ModelSpec,
    start: Floats | None,
) -> Solution:
    """Solve the treatment-coded `problem` and transform its solution, or else solve on dense `contrasts`."""
    design, context = contrasts.schema.design, problem.context
    assert design is not None
    if (transforms := build_coding_transforms(design, context)) is not None:
        treatment_start = None if start is None else np.einsum("ij,j->i", transforms.to_treatment, start)
        with suppress(NotConvergedError):
            solution = solve(problem, spec, treatment_start)
            if (converted := _convert_solution(solution, design, transforms, context)) is not None:
                return converted
    dense_problem = contrasts.build_dense()
    dense_problem.is_single_target = problem.is_single_target
    return solve(dense_problem, spec, start)


def _convert_solution(
    solution: Solution, design: Design, transforms: CodingTransforms, context: ExecutionContext
) -> Solution | None:
    """The solution for the contrasts of `design`, or None if it must be fitted on the contrasts' own columns.

    Which columns are separated depends on the coding. So does which are aliased, unless the transform leaves
    those columns unchanged.
    """
    transform, robust, n_params = transforms.to_contrasts, solution.robust_covariance, len(solution.params)
    if solution.inverse_cholesky_factor is None or solution.df_resid <= 0:
        return None
    if robust is not None and robust.factor is not None:
        # The meat does not determine every variance.
        return None
    if (degeneracy := solution.degeneracy) is not None:
        is_recoded = transform != np.eye(n_params)
        if (
            len(degeneracy.directions)
            or (is_recoded.any(axis=0) | is_recoded.any(axis=1))[degeneracy.aliased].any()
        ):
            return None
        dependencies = degeneracy.dependencies.copy()
        dependencies[:, 1:] = np.einsum("ij,kj->ki", transform[1:], degeneracy.dependencies)
        degeneracy = degeneracy._replace(dependencies=dependencies)
    old_factor = np.vstack([np.asarray(solution.intercept_factor_row), solution.inverse_cholesky_factor[1:]])
    # Row 0 is for the raw intercept, and the last row for the intercept at the shift, which is unchanged.
    factor = np.vstack(
        [multiply_matrices(transform, old_factor, context), solution.inverse_cholesky_factor[0]]
    )
    meats = None if robust is None else robust.meat.copy()
    if not _restore_triangle(factor, meats, design, context):
        return None
    old_params = solution.params.reshape(n_params, -1)
    params = np.einsum("ij,jk->ik", transform, old_params)
    # Each row is normalised first, since a variance can overflow or underflow when its square root does not.
    row_scales = np.maximum(np.abs(factor[:-1]).max(axis=1), np.finfo(np.float64).tiny)
    rows = factor[:-1] / row_scales[:, None]
    unscaled_std_errors = row_scales * np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if robust is None or meats is None:
        sigma = np.sqrt(np.reshape(solution.residual_ss, -1) / solution.df_resid)
        old_errors, errors = (
            np.outer(np.asarray(solution.unscaled_std_errors), sigma),
            np.outer(unscaled_std_errors, sigma),
        )
    else:
        old_errors = np.asarray(robust.std_errors).reshape(params.shape)
        variances = [np.einsum("ij,ij->i", multiply_matrices(rows, meat, context), rows) for meat in meats]
        errors = (row_scales * np.sqrt(np.maximum(variances, 0))).T
        robust = robust._replace(meat=meats, std_errors=errors.reshape(solution.params.shape))
    magnitudes = np.abs(transform)
    old_sizes, sizes = (
        np.hstack([np.maximum(np.abs(estimates), _STD_ERRORS_PER_TOLERANCE * std_errors), std_errors])
        for estimates, std_errors in ((old_params, old_errors), (params, errors))
    )
    if not (np.einsum("ij,jk->ik", magnitudes, old_sizes) <= _MAX_CANCELLATION * sizes).all():
        return None
    # The same point as the old shift, so that `centered_intercept` is unchanged.
    shift = solution.shift.copy()
    shift[1:n_params] = np.einsum("i,ij->j", np.r_[1, shift[1:n_params]], transforms.to_treatment[:, 1:])
    return replace(
        solution,
        params=params.reshape(solution.params.shape),
        shift=shift,
        inverse_cholesky_factor=np.vstack([factor[-1], factor[1:-1]]),
        intercept_factor_row=factor[0].copy(),
        unscaled_std_errors=unscaled_std_errors,
        robust_covariance=robust,
        degeneracy=degeneracy,
    )


def _restore_triangle(
    factor: Floats, meats: Floats | None, design: Design, context: ExecutionContext
) -> bool:
    """Rotate the columns of the block triangular `factor`, and the `meats`, so that `factor` is triangular.

    Returns False if a diagonal block is too ill-conditioned for its rotation to be orthogonal.
    """
    starts = list(accumulate(design.widths, initial=1))
    for columns in starmap(slice, pairwise(starts)):
        block = factor[columns, columns]
        if not np.tril(block, -1).any():
            continue
        # With the rows reversed, the inverse Cholesky factor of their Gram matrix orthonormalises them.
        rows = block[::-1] / np.abs(block[::-1]).max(axis=1, keepdims=True)
        whitening = factor_matrix(multiply_matrices(rows, rows.T, context), np.zeros(len(rows)), context)[1]
        rotation = multiply_matrices(whitening.T, rows, context)[::-1].T
        error = multiply_matrices(rotation.T, rotation, context) - np.eye(len(rows))
        if not np.abs(error).max() <= _MAX_ORTHOGONALITY_ERROR:
            return False
        factor[:, columns] = multiply_matrices(factor[:, columns], rotation, context)
        factor[columns, columns] = np.triu(factor[columns, columns])
        for meat in () if meats is None else meats:
            meat[:, columns] = multiply_matrices(meat[:, columns], rotation, context)
            meat[columns] = multiply_matrices(rotation.T, meat[columns], context)
    return True


def expand_solution(solution: Solution, expansion: IndicatorExpansion) -> Solution:
    """The coefficients of `solution` on the indicators, for prediction only. No contrast may be aliased."""
    n_params, n_expanded = len(solution.params), len(expansion.shift)
    coefficients = expansion.expand_coefficients(solution.get_shifted_coefficients(with_target_shift=False).T)
    degeneracy = solution.degeneracy
    if degeneracy is not None:
        degeneracy = degeneracy._replace(
            directions=expansion.expand_coefficients(degeneracy.directions.T).T,
            dependencies=expansion.expand_coefficients(degeneracy.dependencies.T).T,
            aliased=expansion.expand_mask(degeneracy.aliased),
        )
    return replace(
        solution,
        params=coefficients.reshape(n_expanded, *solution.params.shape[1:]),
        centered_intercept=coefficients[0].reshape(solution.params.shape[1:]),
        shift=np.concatenate([expansion.shift, solution.shift[n_params:]]),
        degeneracy=degeneracy,
    )
