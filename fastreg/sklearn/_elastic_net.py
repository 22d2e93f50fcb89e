"""ElasticNet and Lasso."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model

from fastreg._model.families import LINEAR
from fastreg.sklearn._least_squares import LeastSquaresRegressor
from fastreg.sklearn._parameters import split_penalty, sum_weights


class ElasticNet(LeastSquaresRegressor, linear_model.ElasticNet):
    """Least squares with L1 and L2 penalties, with the parameters and attributes of `sklearn.linear_model.ElasticNet`.

    Examples
    --------
    >>> from fastreg.sklearn import ElasticNet
    >>> ElasticNet(alpha=1.0).fit([[0, 1], [3, 0], [6, 1]], [0, 3.5, 7]).coef_.round(6)
    array([1., 0.])
    """

    _honored_parameters: ClassVar[tuple[str, ...]] = (
        "alpha", "fit_intercept", "l1_ratio", "max_iter", "positive", "tol", "warm_start",
    )  # fmt: skip
    _ignored_parameters = ("copy_X", "precompute", "random_state", "selection")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Minimise the mean squared error / 2 plus the penalty, for one target or each column of a 2-D `y`."""
        features, y, weights = self._read_fit_inputs(X, y, sample_weight)
        n_targets = y.size // len(y)
        penalty = split_penalty(self.alpha * sum_weights(weights, len(y)), self.l1_ratio, self.positive)
        start = self._get_warm_start(features.width, n_targets)
        params, solver = self._fit_coefficients(
            features, y, weights, LINEAR, penalty, self.fit_intercept, start if n_targets == 1 else None
        )
        self._store_coefficients(params, features, n_targets == 1, y.ndim == 1)
        gaps = bound_dual_gap(solver.kkt_tolerance, self.alpha, params[1:]).astype(features.dtype)
        self.dual_gap_ = gaps[0] if n_targets == 1 else gaps
        self.n_iter_ = solver.n_iter if n_targets == 1 else [solver.n_iter] * n_targets
        return self


class Lasso(ElasticNet, linear_model.Lasso):
    """Least squares with an L1 penalty, with the parameters and attributes of `sklearn.linear_model.Lasso`.

    Examples
    --------
    >>> from fastreg.sklearn import Lasso
    >>> Lasso(alpha=1.0).fit([[0, 1], [3, 0], [6, 1]], [0, 3.5, 7]).coef_.round(6)
    array([1., 0.])
    """

    _honored_parameters = tuple(name for name in ElasticNet._honored_parameters if name != "l1_ratio")


def bound_dual_gap(kkt_violation: Any, alpha: Any, coef: Any) -> Any:
    """To first order, scaling the residuals into the dual's feasible set leaves at most this gap for each target."""
    return 2 * kkt_violation * alpha * np.abs(coef).sum(axis=0)
