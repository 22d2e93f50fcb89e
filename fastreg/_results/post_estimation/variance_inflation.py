"""Variance inflation factors, from the triangular factor of the inverse information."""

import numpy as np
lazy import pandas

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._inference.linear_hypothesis import compute_row_norms
from fastreg._linalg.double_double import factor_double_double, matmul_double_double
from fastreg._results.coefficient_frame import build_term_frame
from fastreg._results.fit_statistics import FitStatistics


def compute_vif(fit: FitStatistics) -> pandas.Series:
    """The diagonal of the inverse of the slopes' classical correlation matrix. See `Fit.compute_vif`."""
    fit._check_has_errors()
    inverse_factor, context = fit._solution.get_inverse_factor()[1:, 1:], ExecutionContext()
    width = len(inverse_factor)
    is_kept, factors = inverse_factor.diagonal() != 0, np.full(width, np.nan)
    if is_kept.any():
        rows = inverse_factor[is_kept]
        rows /= compute_row_norms(rows)[:, None]
        correlations = matmul_double_double(rows, rows.T, context)
        factors[is_kept] = np.square(
            factor_double_double(correlations, np.zeros(len(rows)), context)[1][0]
        ).sum(axis=1)
    first_slope = len(fit.names) - width
    factors[fit._non_finite_mask[first_slope:]] = np.nan
    return build_term_frame({"vif": factors}, fit.names[first_slope:], ())["vif"]
