"""Checks of a path against the KKT conditions and against a plain cross-validation loop."""

import numpy as np
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles
from tests.support.kkt import assert_optimal
from tests.support.problems import DEFAULT_LINKS, FAMILIES, make_family_argument


def fit_path(X, y, family="gaussian", link=None, **options):
    """`fr.fit_path` with the family named as in `FAMILIES`."""
    return fr.fit_path(X, y, family=make_family_argument(family), link=link, **options)


def assert_path_is_optimal(
    path, X, y, family="gaussian", link=None, *, standardize=True, l1_ratio=1.0, **options
):
    for strength, params, deviance in zip(path.penalties, path.params, path.deviances, strict=True):
        if l1_ratio:
            expected, _ = assert_optimal(
                params, X, y, family, link, l1=strength * l1_ratio, l2=strength * (1 - l1_ratio),
                standardize=standardize, **options,
            )  # fmt: skip
            assert_allclose(deviance, expected, rtol=1e-7, atol=1e-12 * path.deviances[0])
        else:
            fit = fr.glm(
                X,
                y,
                family=make_family_argument(family),
                link=link,
                l2=strength,
                standardize=standardize,
                **options,
            )
            spreads = np.append(np.zeros(len(params) - X.shape[1]), X.std(axis=0))
            assert (abs(params - fit.params) * spreads).max() <= 1e-5 * (abs(fit.params) * spreads).max()


def assert_cv_matches_loop(
    path, X, y, folds, family="gaussian", link=None, weights=None, offset=None, **options
):
    """Fit each training set on its own, and compute the held-out deviances in NumPy."""
    weights = np.ones(len(y)) if weights is None else weights
    offset = np.zeros(len(y)) if offset is None else offset
    means, totals = [], []
    for fold in np.unique(folds[weights > 0]):
        train, test = (folds != fold) & (weights > 0), (folds == fold) & (weights > 0)
        part = fit_path(
            X[train], y[train], family, link, weights=weights[train], offset=offset[train],
            penalties=path.penalties * weights[train].sum() / weights.sum(), **options,
        )  # fmt: skip
        intercepts = part.params[:, :1] * options.get("intercept", True)
        deviances = [
            oracles.compute_row_terms(y[test], eta, family, link or DEFAULT_LINKS[family], FAMILIES[family])[
                0
            ]
            for eta in intercepts + part.coef @ X[test].T + offset[test]
        ]
        means.append(np.average(deviances, axis=1, weights=weights[test]))
        totals.append(weights[test].sum())
    mean = np.average(means, axis=0, weights=totals)
    std_error = np.sqrt(np.average((means - mean) ** 2, axis=0, weights=totals) / (len(totals) - 1))
    is_defined = np.isfinite(mean)
    assert_allclose(path.cv_mean[is_defined], mean[is_defined], rtol=2e-5)
    assert_allclose(
        path.cv_std_error[is_defined], std_error[is_defined], rtol=1e-3, atol=1e-6 * mean[is_defined].min()
    )
    assert not np.isfinite(path.cv_mean[~is_defined]).any()


def assert_same_path(path, expected, rtol=1e-5):
    assert path.names == expected.names
    assert_allclose(path.penalties, expected.penalties, rtol=1e-9)
    assert_allclose(path.deviances, expected.deviances, rtol=rtol)
    assert_allclose(path.params, expected.params, rtol=rtol, atol=rtol * abs(expected.coef).max())
    if expected.n_folds:
        assert_allclose(path.cv_mean, expected.cv_mean, rtol=rtol)
        assert_allclose(path.cv_std_error, expected.cv_std_error, rtol=100 * rtol)
