"""The optimality conditions of an elastic net with bounds, in plain NumPy."""

import numpy as np

from tests.support import oracles
from tests.support.problems import DEFAULT_LINKS, FAMILIES


def compute_violations(scores, coef, thresholds, lower=-np.inf, upper=np.inf):
    """The distance from each score, which includes the ridge term, to the subdifferential at `coef`."""
    low = np.where(coef <= lower, -np.inf, np.where(coef > 0, thresholds, -thresholds))
    high = np.where(coef >= upper, np.inf, np.where(coef < 0, -thresholds, thresholds))
    return abs(scores - np.clip(scores, low, high))


def compute_std_devs(X, weights):
    centered = X - X[weights.argmax()]
    centered = centered - np.average(centered, axis=0, weights=weights)
    return np.sqrt(np.average(centered**2, axis=0, weights=weights))


def assert_optimal(
    params, X, y, family="gaussian", link=None, *, l1=0.0, l2=0.0, penalty_factors=1.0, standardize=False,
    bounds=(-np.inf, np.inf), weights=None, offset=0.0, intercept=True,
):  # fmt: skip
    """Check the conditions to 1e-6 of `l1`, or to rounding error. Return the deviance and Pearson's statistic."""
    weights = np.ones(len(y)) if weights is None else weights
    coef, constant = params[intercept:], params[0] * intercept
    eta = constant + X @ coef + offset
    terms = oracles.compute_row_terms(y, eta, family, link or DEFAULT_LINKS[family], FAMILIES[family])
    deviances, residuals, curvatures, pearsons = (
        np.where(weights > 0, weights * values, 0) for values in terms
    )
    scales = compute_std_devs(X, weights) if standardize else np.ones(X.shape[1])
    scores = X.T @ residuals - l2 * penalty_factors * scales**2 * coef
    violations = compute_violations(scores, coef, l1 * penalty_factors * scales, *bounds)
    row_errors = curvatures * (1 + abs(constant) + abs(X) @ abs(coef) + abs(offset)) + abs(residuals)
    tolerances = 1e-6 * l1 * np.minimum(scales + (scales == 0), 1) + 1e-12 * (abs(X).T @ row_errors)
    # An unpenalised score has no scale from `l1`, so it is compared with its Cauchy-Schwarz bound.
    objective = (
        deviances.sum() + (penalty_factors * (2 * l1 * abs(scales * coef) + l2 * (scales * coef) ** 2)).sum()
    )
    bound = 1e-8 * np.sqrt(abs(objective) * (curvatures @ (X**2 + X.max(axis=0) ** 2)))
    assert ((bounds[0] <= coef) & (coef <= bounds[1])).all()
    assert (violations <= tolerances + bound * (l1 == 0)).all(), (violations / tolerances).max()
    if intercept:
        scale = 1e-6 * l1 or 1e-8 * np.sqrt(abs(objective) * curvatures.sum())
        assert abs(residuals.sum()) <= scale + 1e-12 * row_errors.sum()
    return deviances.sum(), pearsons.sum()
