"""Lasso paths of 100 strengths, and their ten-fold cross-validation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

import fastreg as fr

from .. import data, external, peers
from ..harness import Case, Comparison, Peer

FOLD_COUNT = 10
# The peers stop at their default tolerances, so deviances and held-out errors agree only this far.
PEER_TOLERANCE = 5e-3
LEVEL_SHARES = (0.4, 0.24, 0.16, 0.1, 0.05, 0.03, 0.012, 0.008)


def draw_folds(row_count: int) -> np.ndarray:
    return data.draw_group_labels(row_count, FOLD_COUNT)


def read_answer(path: fr.PathFit) -> np.ndarray:
    return path.cv_mean if path.n_folds else path.deviances / path.deviances[0]


def make_glmnet(fit_path: Callable[[], fr.PathFit], X: Any, y: np.ndarray, family: str, folds: Any) -> Peer:
    """glmnet is given fastreg's strengths, since it would end its own grid early."""

    def start_worker() -> external.Worker:
        arguments = {
            "X": X,
            "y": y,
            "family": family,
            "strengths": fit_path().penalties / len(y),
            "folds": folds,
        }
        return external.start_worker(external.R, "prepare_glmnet_path", **arguments)

    return Peer("R glmnet", start_worker)


def compare_with_glmnet(family: str, has_cv: bool, row_count: int, column_count: int) -> Comparison:
    X = data.make_design(row_count, column_count)
    y = data.draw_outcome(X[:, : min(column_count // 2, 50)], family)
    folds = draw_folds(row_count) if has_cv else None
    fit_path = partial(fr.fit_path, X, y, family=family, cv=folds)
    peer = make_glmnet(fit_path, X, y, family, folds)
    return Comparison(lambda: read_answer(fit_path()), [peer], tolerance=PEER_TOLERANCE)


def compare_categories(row_count: int, level_count: int) -> Comparison:
    """Eight factors whose levels have skewed frequencies. glmnet gets their indicators as a sparse matrix."""
    rng = np.random.default_rng(0)
    sizes = [max(round(share * level_count), 2) for share in LEVEL_SHARES]
    frequencies = [np.arange(1, size + 1) ** -0.7 for size in sizes]
    codes = [rng.choice(len(values), row_count, p=values / values.sum()) for values in frequencies]
    effects = [0.3 * rng.standard_normal(size) * (rng.random(size) < 0.5) for size in sizes]
    y = rng.poisson(np.exp(sum(map(np.take, effects, codes, strict=True)) - 1)).astype(float)
    table = pd.DataFrame({f"factor{k}": pd.Categorical(values) for k, values in enumerate(codes)})
    indicators = sparse.hstack(
        [sparse.csc_matrix((np.ones(row_count), (np.arange(row_count), values))) for values in codes], "csc"
    )
    fit_path = partial(fr.fit_path, table, y, family="poisson")
    peer = make_glmnet(fit_path, indicators, y, "poisson", None)
    return Comparison(lambda: read_answer(fit_path()), [peer], tolerance=PEER_TOLERANCE)


def cross_validate_on_grams(X: np.ndarray, y: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """A Gram matrix for each fold by BLAS, and scikit-learn's coordinate descent on their sums."""
    from sklearn.linear_model import lasso_path

    grams, center = [], np.append(X[:100].mean(axis=0), y[:100].mean())
    for fold in range(FOLD_COUNT):
        rows = np.flatnonzero(folds == fold)
        block = np.ones((len(rows), X.shape[1] + 2))
        block[:, 1:-1], block[:, -1] = X[rows], y[rows]
        block[:, 1:] -= center
        grams.append(block.T @ block)
    total, errors, alphas = sum(grams), 0, None
    for held_out in [np.zeros_like(total), *grams]:
        gram = total - held_out
        count, means = gram[0, 0], gram[0, 1:] / gram[0, 0]
        scatter = gram[1:, 1:] - count * np.outer(means, means)
        if alphas is None:
            alphas = abs(scatter[-1, :-1]).max() / count * np.geomspace(1, 1e-3, 100)
        # Rows with the same Gram matrix stand in for the training set.
        factor = linalg.cholesky(scatter * len(scatter) / count)
        coef = lasso_path(factor[:, :-1], factor[:, -1], alphas=alphas, precompute=True)[1]
        vectors = np.vstack([means[-1] - means[:-1] @ coef, coef, -np.ones(len(alphas))])
        errors += (vectors * (held_out @ vectors)).sum(axis=0)
    return errors / len(y)


def compare_lasso_cv(peer_name: str, row_count: int, column_count: int) -> Comparison:
    """The columns are standardised beforehand, as scikit-learn expects."""
    X, folds = data.make_standard_design(row_count, column_count), draw_folds(row_count)
    y = data.draw_outcome(X[:, : column_count // 4])

    def prepare_lasso_cv() -> Callable[[], Any]:
        from sklearn.linear_model import LassoCV
        from sklearn.model_selection import PredefinedSplit

        return lambda: LassoCV(cv=PredefinedSplit(folds)).fit(X, y).mse_path_.mean(axis=1)

    peer = Peer("scikit-learn", prepare_lasso_cv)
    if peer_name == "NumPy":
        peer = peers.make_numpy_peer(cross_validate_on_grams, X, y, folds, name="NumPy on Gram matrices")
    fit_path = partial(fr.fit_path, X, y, cv=folds, standardize=False, min_ratio=1e-3)
    return Comparison(lambda: fit_path().cv_mean, [peer], tolerance=PEER_TOLERANCE)


CASES = [
    Case(
        "lasso_cv",
        "Gaussian, cross-validated",
        200_000,
        200,
        partial(compare_lasso_cv, "scikit-learn"),
        target=40,
    ),
    Case(
        "lasso_cv_numpy",
        "The same, against NumPy",
        200_000,
        200,
        partial(compare_lasso_cv, "NumPy"),
        target=2,
    ),
    Case("logistic_path", "Logistic", 50_000, 100, partial(compare_with_glmnet, "binomial", False), target=5),
    Case(
        "logistic_cv",
        "Logistic, cross-validated",
        50_000,
        100,
        partial(compare_with_glmnet, "binomial", True),
        target=15,
    ),
    Case(
        "wide_path",
        "Gaussian, wide",
        1_000,
        20_000,
        partial(compare_with_glmnet, "gaussian", False),
        target=7,
    ),
    Case("category_path", "Poisson, 8 factors", 200_000, 500, compare_categories, target=6),
]
