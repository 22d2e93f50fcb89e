"""The lasso at one strength."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

import fastreg as fr

from .. import data, external, peers
from ..harness import Case, Comparison, Peer

TOKENS_PER_ROW = 80
# One in INFORMATIVE_STEP of the FREQUENT_TOKENS most frequent tokens has an effect.
FREQUENT_TOKENS, INFORMATIVE_STEP = 5_000, 5
# The peers count at the accuracy of their default settings, provided that they fit the same model.
PEER_TOLERANCE = 0.1


def choose_strength(X: Any, y: np.ndarray, fraction: float) -> float:
    """`fraction` of the smallest l1 at which every coefficient is 0."""
    return fraction * float(np.abs(X.T @ (y - y.mean())).max())


def make_text(row_count: int, column_count: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Rows of unit norm that hold the tf-idf of tokens with Zipf's frequencies, and their binary labels."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, column_count + 1)
    token_by_rank = rng.permutation(column_count).astype(np.int32)
    tokens = rng.choice(token_by_rank, row_count * TOKENS_PER_ROW, p=frequencies / frequencies.sum())
    rows = np.repeat(np.arange(row_count, dtype=np.int32), TOKENS_PER_ROW)
    X = sparse.csr_array((np.ones(len(rows)), (rows, tokens)), shape=(row_count, column_count))
    X.data *= 1 + np.log((1 + row_count) / (1 + np.bincount(X.indices)))[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    coef, informative = np.zeros(column_count), token_by_rank[:FREQUENT_TOKENS:INFORMATIVE_STEP]
    coef[informative] = 8 * rng.standard_normal(len(informative))
    eta = X @ coef
    return X, 1.0 * (rng.random(row_count) < expit(eta - eta.mean()))


def make_glmnet(X: Any, y: np.ndarray, family: str, l1: float) -> Peer:
    return peers.make_external_peer(
        "R glmnet", external.R, "prepare_glmnet_fit", X=X, y=y, family=family, strength=l1 / len(y)
    )


def compare_text(row_count: int, column_count: int) -> Comparison:
    X, y = make_text(row_count, column_count)
    l1 = choose_strength(X, y, 0.05)
    peer = make_glmnet(X, y, "binomial", l1)
    return Comparison(lambda: fr.logistic(X, y, l1=l1).params, [peer], tolerance=PEER_TOLERANCE)


def compare_dense(family: str, row_count: int, column_count: int) -> Comparison:
    X = data.make_standard_design(row_count, column_count)
    y = data.draw_outcome(X[:, : min(column_count // 2, 50)], family)
    l1 = choose_strength(X, y, 0.05)
    name, settings = "LogisticRegression", {"alpha": l1, "l1_ratio": 1}
    if family == "gaussian":
        name, settings = "Lasso", {"alpha": l1 / row_count}
    estimator = peers.make_estimator("scikit-learn", f"sklearn.linear_model.{name}", X, y, **settings)
    fit = fr.ols if family == "gaussian" else fr.logistic
    # On wide data, scikit-learn's coordinate descent reaches its iteration limit without converging.
    contestants = [estimator] * (row_count > column_count) + [make_glmnet(X, y, family, l1)]
    return Comparison(lambda: fit(X, y, l1=l1).params, contestants, tolerance=PEER_TOLERANCE)


SHAPES = {"small": (200, 10), "tall": (100_000, 100), "wide": (500, 5_000)}
CASES = [
    Case("lasso_text", "Logistic, tf-idf with 80 tokens a row", 100_000, 100_000, compare_text, target=2),
    *(
        Case(
            f"lasso_{model}_{shape}", f"{model.capitalize()}, {shape}", *size, partial(compare_dense, family)
        )
        for model, family in (("gaussian", "gaussian"), ("logistic", "binomial"))
        for shape, size in SHAPES.items()
    ),
]
