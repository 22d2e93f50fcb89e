"""Two-stage least squares and covariances of dependent errors, from their definitions in 80-digit arithmetic."""

from itertools import combinations
from typing import NamedTuple

import mpmath
import numpy as np

_DIGITS = 80


class SandwichReference(NamedTuple):
    params: np.ndarray
    std_errors: np.ndarray
    cov: np.ndarray
    deviance: float
    overidentification: float


def _to_objects(values):
    return np.vectorize(lambda value: mpmath.mpf(float(value)), otypes=[object])(values)


def _apply(function, matrix):
    return np.array(function(mpmath.matrix(matrix.tolist())).tolist(), object)


def _sum_by_label(scores, labels):
    totals = {}
    for label, score in zip(labels, scores, strict=True):
        totals[label] = totals.get(label, 0) + score
    return np.array([totals[label] for label in sorted(totals)])


def sum_meat(scores, clusters=None, time=None, max_lag=0):
    """The uncorrected meat of float or mpmath `scores`, and the count that its correction uses, or 0."""
    if time is not None:
        sums = _sum_by_label(scores, time)
        meat = (max_lag + 1) * sums.T @ sums
        for lag in range(1, min(max_lag + 1, len(sums))):
            products = sums[lag:].T @ sums[:-lag]
            meat = meat + (max_lag + 1 - lag) * (products + products.T)
        return meat / (max_lag + 1), len(sums)
    if clusters is None:
        return scores.T @ scores, 0
    meat = 0
    for size in range(1, len(clusters) + 1):
        for subset in combinations(clusters, size):
            sums = _sum_by_label(scores, zip(*subset, strict=True))
            meat = meat + (-1) ** (size + 1) * sums.T @ sums
    return meat, min(len(set(key)) for key in clusters)


def compute_sandwich(information, meat):
    """information^-1 meat information^-1, with the negative eigenvalues of the whitened meat set to 0."""
    with mpmath.workdps(_DIGITS):
        whitening = _apply(lambda matrix: mpmath.cholesky(matrix, 0) ** -1, information)
        eigenvalues, eigenvectors = mpmath.eigsy(mpmath.matrix((whitening @ meat @ whitening.T).tolist()))
        factor = whitening.T @ np.array(eigenvectors.tolist(), object)
        return ((factor * [max(value, 0) for value in eigenvalues]) @ factor.T).astype(float)


def fit_sandwich(
    R, y, W=None, weights=None, cov_type="classical", clusters=None, time=None, max_lag=0, n_further_params=0
):
    """Regress `y` on the columns `R` with the instruments `W`. Both include any column of ones.

    `n_further_params` is added to the parameter count of the degrees of freedom.
    """
    with mpmath.workdps(_DIGITS):
        R, y, W = _to_objects(R), _to_objects(y), _to_objects(R if W is None else W)
        weights = _to_objects(np.ones(len(y)) if weights is None else weights)
        n_rows, df_resid = len(y), len(y) - R.shape[1] - n_further_params
        instrument_inverse = _apply(mpmath.inverse, (W.T * weights) @ W)
        projected = W @ (instrument_inverse @ ((W.T * weights) @ R))
        information = (projected.T * weights) @ projected
        bread = _apply(mpmath.inverse, information)
        params = bread @ (projected.T @ (weights * y))
        residuals = y - R @ params
        deviance, moments = weights @ residuals**2, W.T @ (weights * residuals)
        if cov_type == "classical" and clusters is None:
            cov = (bread * deviance / df_resid).astype(float)
            statistic = n_rows * (moments @ instrument_inverse @ moments) / deviance
        else:
            scores = weights * residuals
            statistic = np.nan
            if W.shape[1] > R.shape[1]:
                weighting = _apply(mpmath.inverse, sum_meat((W.T * scores).T, clusters, time, max_lag)[0])
                jacobian = (W.T * weights) @ R
                gradient = jacobian.T @ weighting @ moments
                curvature = _apply(mpmath.inverse, jacobian.T @ weighting @ jacobian)
                statistic = moments @ weighting @ moments - gradient @ curvature @ gradient
            if cov_type in ("HC2", "HC3"):
                leverages = weights * ((projected @ bread) * projected).sum(axis=1)
                scores = scores / (1 - leverages) ** (1 if cov_type == "HC3" else 0.5)
            meat, count = sum_meat((projected.T * scores).T, clusters, time, max_lag)
            scale = n_rows / df_resid if cov_type == "HC1" else 1
            if count:
                scale = count / (count - 1) * (n_rows - 1) / df_resid
            cov = scale * compute_sandwich(information, meat)
        return SandwichReference(
            params.astype(float), np.sqrt(np.diag(cov)), cov, float(deviance), float(statistic)
        )
