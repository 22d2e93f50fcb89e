"""Wald tests from a covariance in factored form, which stays accurate on ill-conditioned designs."""

import math

import numpy as np
from scipy.linalg import solve_triangular
lazy from numpy.typing import NDArray

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import factor_matrix
from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats
lazy from fastreg._inference.linear_hypothesis import (
    MIN_FACTOR_FRACTION,
    MIN_MEAT_FRACTION,
    compute_row_norms,
    whiten_rows,
)
lazy from fastreg._linalg.double_double import matmul_double_double


def compute_slopes_statistic(solution: Solution, df_model: int) -> Floats:
    """For each target, the Wald F statistic of the slopes, or NaN if their covariance is singular."""
    covariance, inverse_factor = solution.robust_covariance, solution.get_inverse_factor()
    slopes, context = np.flatnonzero(np.diag(inverse_factor)[1:]) + 1, ExecutionContext()
    coef = solution.get_shifted_coefficients(with_target_shift=False)
    if covariance is not None and covariance.factor is not None:
        statistics = [
            compute_quadratic_form(factor[1 + slopes], target_coef[slopes], context)
            for factor, target_coef in zip(covariance.factor, coef, strict=True)
        ]
    else:
        slope_factor = _extract_block(inverse_factor, slopes)
        whitened = solve_triangular(slope_factor, coef[:, slopes].T, check_finite=False).T
        if covariance is None:
            return np.square(whitened).sum(axis=1) * solution.df_resid / solution.deviance / df_model
        statistics = [
            _compute_from_meat(_extract_block(meat, slopes), target_coef, context)
            for meat, target_coef in zip(covariance.meat, whitened, strict=True)
        ]
    return np.array(statistics) / df_model


def _extract_block(matrix: Floats, indices: NDArray[np.intp]) -> Floats:
    """Copy row by row, since one indexing call on a very wide matrix would delay Ctrl-C by seconds."""
    block = np.empty((len(indices), len(indices)))
    for row, index in zip(block, indices, strict=True):
        row[:] = matrix[index, indices]
    return block


def _compute_from_meat(meat: Floats, coef: Floats, context: ExecutionContext) -> float:
    """Return coef' meat^-1 coef. Unlike LAPACK's, this factorisation can be interrupted."""
    noise = np.full(len(coef), MIN_MEAT_FRACTION * meat.diagonal().max())
    pivots, inverse_factor, _ = factor_matrix(meat, noise, context)
    return (np.einsum("i,ij->j", coef, inverse_factor) ** 2).sum() if pivots.all() else math.nan


def compute_quadratic_form(factor: Floats, coef: Floats, context: ExecutionContext) -> float:
    """Return coef' (factor factor')^-1 coef."""
    inverse_factor = whiten_rows(factor, MIN_FACTOR_FRACTION * compute_row_norms(factor), context)
    if not inverse_factor[0].diagonal().all():
        return math.nan
    return (matmul_double_double(coef[None], inverse_factor, context)[0] ** 2).sum()
