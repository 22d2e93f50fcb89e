"""PoissonRegressor, GammaRegressor and TweedieRegressor."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score

from fastreg._exceptions import SeparationError
from fastreg._model.families import Family, LinkName, Tweedie, resolve_family
from fastreg.sklearn._adapter import EstimatorMixin
from fastreg.sklearn._inputs import read_features, read_targets, read_weights
from fastreg.sklearn._parameters import resolve_solver, split_penalty, sum_weights


class _GlmRegressor(EstimatorMixin):
    alpha: float
    l1_ratio: float
    solver: Any
    # The fields of the fit's Family, whose parameter is the Tweedie power. A pickle must name no private class.
    _family: tuple[Any, ...]
    _honored_parameters: ClassVar[tuple[str, ...]] = (
        "alpha", "fit_intercept", "l1_ratio", "max_iter", "solver", "tol", "warm_start",
    )  # fmt: skip
    _ignored_parameters = ("verbose",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "coef_" in state and "solver_" not in state:
            self.solver_ = resolve_solver(self.solver)

    def _resolve_family(self) -> Family:
        return Family(*self._family)

    def _get_fitted_family(self) -> Family:
        return Family(*self._family) if hasattr(self, "_family") else self._resolve_family()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the mean deviance / 2 + `alpha` * sum(l1_ratio * abs(coef) + (1 - l1_ratio) / 2 * coef ** 2)."""
        self._validate_params()
        if self.l1_ratio > 0 and self.solver not in ("auto", "newton-cd", "newton-cd-gram"):
            raise ValueError(
                f"The solver '{self.solver}' does not support l1_ratio > 0; got l1_ratio={self.l1_ratio}."
            )
        family = self._resolve_family()
        features = read_features(self, X, reset=True)
        y = read_targets(self, y, features.n_rows, multi_output=False)
        weights = read_weights(sample_weight, features.n_rows)
        if not family.is_linear and not family.is_valid_outcome(y_min := y.min()) and not np.isnan(y_min):
            row = family.is_valid_outcome(y).argmin()
            raise ValueError(
                f"Some value(s) of y are out of the valid range of the loss: y must be "
                f"{family.outcome_rule}, but row {row} is {y[row]}"
            )
        penalty = split_penalty(self.alpha * sum_weights(weights, len(y)), self.l1_ratio)
        start = None if family.is_linear else self._get_warm_start(features.width, 1)
        try:
            params, solver = self._fit_coefficients(
                features, y, weights, family, penalty, self.fit_intercept, start
            )
            self.n_iter_ = solver.n_iter
        except SeparationError:
            # Every y is 0, as in a cross-validation fold of rare counts. The intercept alone fits that.
            params, self.n_iter_ = np.zeros((1 + features.width, 1)), 0
            params[0] = np.log(np.finfo(features.dtype).tiny) if family.link == "log" else 0
        self.coef_ = params[1:, 0].astype(features.dtype)
        self.intercept_ = features.dtype(params[0, 0]) if self.fit_intercept else np.zeros((), features.dtype)
        self.solver_ = resolve_solver(self.solver, self.l1_ratio, features.width > features.n_rows)
        self._family = tuple(family)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The mean of each row of `X`."""
        return self._predict_outputs(X, self._get_fitted_family())[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D^2, the fraction of the deviance that the model explains."""
        mean = self.predict(X)
        return float(
            d2_tweedie_score(y, mean, sample_weight=sample_weight, power=self._get_fitted_family().parameter)
        )


class PoissonRegressor(_GlmRegressor, linear_model.PoissonRegressor):
    """Poisson regression, with the parameters and attributes of `sklearn.linear_model.PoissonRegressor`.

    Examples
    --------
    >>> from fastreg.sklearn import PoissonRegressor
    >>> PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 7, 9]).predict([[0], [1]]).round(6)
    array([2., 8.])
    """

    _family = Family("poisson", "log", 1.0)


class GammaRegressor(_GlmRegressor, linear_model.GammaRegressor):
    """Gamma regression, with the parameters and attributes of `sklearn.linear_model.GammaRegressor`.

    Examples
    --------
    >>> from fastreg.sklearn import GammaRegressor
    >>> GammaRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 7, 9]).predict([[0], [1]]).round(6)
    array([2., 8.])
    """

    _family = Family("gamma", "log", 2.0)


class TweedieRegressor(_GlmRegressor, linear_model.TweedieRegressor):
    """Tweedie regression, with the parameters and attributes of `sklearn.linear_model.TweedieRegressor`.

    `power` is 0, or at least 1.

    Examples
    --------
    >>> from fastreg.sklearn import TweedieRegressor
    >>> model = TweedieRegressor(power=1.5, alpha=0).fit([[0], [0], [1], [1]], [0, 4, 7, 9])
    >>> model.predict([[0], [1]]).round(6)
    array([2., 8.])
    """

    _honored_parameters = (*_GlmRegressor._honored_parameters, "link", "power")

    def _resolve_family(self) -> Family:
        link: LinkName = self.link if self.link != "auto" else "log" if self.power > 0 else "identity"
        return resolve_family(Tweedie(self.power), link)
