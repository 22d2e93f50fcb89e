"""Factors of a fit's covariance, from which intervals are computed because x' cov x can cancel."""

import numpy as np

from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats


def factor_covariance(solution: Solution, dispersion: float | Floats) -> tuple[Floats, Floats]:
    """Return `factors` and `scales`, where F = scales[t] * factors[t] has F F' as the covariance of target t.

    The covariance is that of the shifted columns' coefficients. Classical targets share one factor. `scales` is
    positive, and keeps the squares of `factors` within the range of float64.
    """
    robust = solution.robust_covariance
    if robust is None:
        scales = np.maximum(np.sqrt(np.atleast_1d(dispersion)), np.finfo(float).tiny)
        return solution.get_inverse_factor()[None], scales
    scales = np.sqrt(robust.meat.diagonal(axis1=1, axis2=2).max(axis=1))
    scales = np.where(scales > 0, scales, 1)
    return solution.compute_robust_factor(robust)[:, 1:] / scales[:, None, None], scales
