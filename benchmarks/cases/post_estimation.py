"""Influence measures and marginal effects, from a finished fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastreg as fr

from ..data import make_problem
from ..harness import Call, Case, Comparison, Peer
from ..numpy_baselines import add_intercept


def make_statsmodels_peer(X: np.ndarray, y: np.ndarray, family: str, compute: Callable[[Any], Any]) -> Peer:
    """Times `compute` on the results of an untimed fit."""

    def prepare_call() -> Call:
        import statsmodels.api as sm

        A = add_intercept(X)
        results = (
            sm.OLS(y, A).fit() if family == "gaussian" else sm.Logit(y, A, check_rank=False).fit(disp=False)
        )
        return lambda: compute(results)

    return Peer("statsmodels", prepare_call, np.column_stack)


def compute_statsmodels_influence(results: Any) -> list[np.ndarray]:
    """Its externally studentised residuals refit the model for each row, so it is spared those."""
    influence = results.get_influence()
    return [influence.hat_matrix_diag, influence.cooks_distance[0]]


def compute_statsmodels_effects(results: Any) -> list[np.ndarray]:
    effects = results.get_margeff()
    return [effects.margeff, effects.margeff_se]


def compare_influence(row_count: int, column_count: int) -> Comparison:
    X, y = make_problem(row_count, column_count)
    fit = fr.ols(X, y)
    return Comparison(
        lambda: fit.compute_influence(X, y).to_numpy()[:, ::2],
        [make_statsmodels_peer(X, y, "gaussian", compute_statsmodels_influence)],
    )


def compare_marginal_effects(row_count: int, column_count: int) -> Comparison:
    X, y = make_problem(row_count, column_count, "binomial")
    fit = fr.logistic(X, y)
    return Comparison(
        lambda: fit.compute_marginal_effects(X).to_numpy()[:, :2],
        [make_statsmodels_peer(X, y, "binomial", compute_statsmodels_effects)],
    )


CASES = [
    Case("influence", "`compute_influence`, least squares", 1_000_000, 20, compare_influence, 10),
    Case("effects", "`compute_marginal_effects`, logistic", 1_000_000, 20, compare_marginal_effects, 10),
]
