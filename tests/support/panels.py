"""Random panels, and their dummy regressions in exact arithmetic."""

import numpy as np
from scipy.linalg import qr

from tests.support import oracles


def make_factors(rng, structure, n_workers=14, n_years=5):
    """The labels of the absorbed factors of a shuffled panel with the connectivity that `structure` names."""
    worker, year = np.divmod(rng.permutation(n_workers * n_years), n_years)
    mixed_firm = rng.integers(0, 5, len(worker))
    return {
        "one factor": {"worker": worker},
        "balanced": {"worker": worker, "year": year},
        "mixed": {"firm": mixed_firm, "worker": worker},
        "disconnected": {"worker": worker, "firm": 2 * (worker % 3) + mixed_firm % 2},
        "chain": {"worker": worker, "firm": worker + (year > 1)},
        "nested": {"worker": worker, "region": worker // 4},
        "three factors": {"year": year, "worker": worker, "firm": mixed_firm},
        "four factors": {
            "year": year,
            "worker": worker,
            "firm": mixed_firm,
            "shift": rng.integers(0, 3, len(year)),
        },
    }[structure]


STRUCTURES = [
    "one factor",
    "balanced",
    "mixed",
    "disconnected",
    "chain",
    "nested",
    "three factors",
    "four factors",
]


def draw_effects(rng, factors, n_columns):
    """Columns that the `factors` explain, up to rounding."""
    return sum(rng.normal(size=(codes.max() + 1, n_columns))[codes] for codes in factors.values())


def build_dummies(factors, rows=slice(None)):
    """Linearly independent indicators that span those of all levels in `rows`."""
    dummies = np.hstack([codes[rows, None] == np.unique(codes[rows]) for codes in factors.values()]) * 1.0
    _, triangle, order = qr(dummies, mode="economic", pivoting=True)
    return dummies[:, order[: (np.abs(triangle.diagonal()) > 1e-8).sum()]]


def find_informative_rows(factors, boundary_masks=(), is_kept=None):
    """The rows that remain after repeatedly removing singletons and levels within one of the `boundary_masks`."""
    is_kept = np.ones(len(next(iter(factors.values()))), bool) if is_kept is None else is_kept.copy()
    while True:
        n_kept = is_kept.sum()
        for codes in factors.values():
            for level in np.unique(codes[is_kept]):
                rows = is_kept & (codes == level)
                if rows.sum() == 1 or any(mask[rows].all() for mask in boundary_masks):
                    is_kept &= ~rows
        if is_kept.sum() == n_kept:
            return is_kept


def fit_dummy_regression(X, y, factors, rows=slice(None), family=None, **options):
    """The reference fit of `rows`, whose last parameters are the slopes."""
    design = np.c_[build_dummies(factors, rows), X[rows]]
    options = {name: value[rows] if np.ndim(value) else value for name, value in options.items()}
    if family is None:
        return oracles.fit_ols(design, y[rows], intercept=False, **options)
    return oracles.fit_glm(design, y[rows], family, intercept=False, **options)


def select_slopes(expected, n_slopes):
    """`expected` with only its last `n_slopes` parameters."""
    slopes = slice(len(expected.params) - n_slopes, None)
    return oracles.ReferenceFit(
        expected.params[slopes],
        expected.covariance_factor[slopes],
        expected.deviance,
        expected.dispersion,
        expected.fitted,
        expected.linear_predictor_std_errors,
    )
