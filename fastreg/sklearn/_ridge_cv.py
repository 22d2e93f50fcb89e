"""RidgeCV."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config, linear_model
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV
from sklearn.utils import check_scalar

from fastreg._engine.table import Table
from fastreg._estimation import estimate_with_matrix
from fastreg._model.penalties import Penalty
from fastreg._model.specification import LEAST_SQUARES
from fastreg._results.prediction import OUTPUT_LINEAR, FitPredictor
from fastreg._solvers.gram_problem import GramProblem
from fastreg._solvers.matrix_free.driver import MAX_MATRIX_DIMENSION
from fastreg._utils.array_types import Floats
from fastreg.sklearn._adapter import EstimatorMixin
from fastreg.sklearn._cross_validation import ArrayFolds, route_parameters
from fastreg.sklearn._inputs import read_features, read_targets, read_weights
from fastreg.sklearn._least_squares import Ridge

# With fewer rows for each column, leverages come near 1, where 1 - h cancels. An n x n matrix gives 1 - h directly.
_MIN_ROWS_PER_COLUMN = 1.25


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """Passes predictions to a scorer, which expects an estimator."""

    def predict(self, predictions: Floats) -> Floats:
        return predictions

    decision_function = predict


class RidgeCV(EstimatorMixin, linear_model.RidgeCV):
    """Cross-validated ridge regression, with the parameters and attributes of `sklearn.linear_model.RidgeCV`.

    Examples
    --------
    >>> from fastreg.sklearn import RidgeCV
    >>> RidgeCV(alphas=[0.1, 10.0]).fit([[0], [1], [2], [3]], [1.1, 2.9, 5.0, 7.1]).alpha_
    0.1
    """

    _honored_parameters = ("alpha_per_target", "alphas", "cv", "fit_intercept", "scoring", "store_cv_results")
    _ignored_parameters = ("gcv_mode",)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `alpha_` by the splits of `cv` or, if that is None, by the exact leave-one-out errors."""
        self._validate_params()
        alphas = list(self.alphas) if np.ndim(self.alphas) else [self.alphas]
        for index, alpha in enumerate(alphas):
            name, boundaries = (
                f"alphas[{index}]" if len(alphas) > 1 else "alphas",
                "neither" if self.cv is None else "left",
            )
            check_scalar(alpha, name, Real, min_val=0.0, include_boundaries=boundaries)
        if self.cv is not None:
            return self._search_splits(X, y, alphas, sample_weight, params)
        features = read_features(self, X, reset=True)
        if features.width > min(features.n_rows / _MIN_ROWS_PER_COLUMN, MAX_MATRIX_DIMENSION):
            super().fit(X, y, sample_weight, **params)
            return self
        _, score_params = route_parameters(self, sample_weight, params)
        y = read_targets(self, y, features.n_rows, multi_output=True)
        weights = read_weights(sample_weight, features.n_rows)
        targets = y.reshape(len(y), -1)
        all_params, scores, results = [], [], []
        for alpha_params, errors in self._iterate_fits(
            ArrayFolds(self, features, targets, weights), alphas, weights
        ):
            values, score = self._score_errors(errors, y, weights, score_params)
            all_params.append(alpha_params)
            scores.append(score)
            if self.store_cv_results:
                results.append(values.reshape(y.shape))
        best, n_targets = np.argmax(scores, axis=0), targets.shape[1]
        best_params = np.array(all_params, features.dtype)[best, :, np.arange(n_targets)]
        self.alpha_ = np.array(alphas, float)[best] if best.size > 1 else float(alphas[best.item()])
        self.best_score_ = np.max(scores, axis=0)
        self.coef_ = best_params[0, 1:] if n_targets == 1 else best_params[:, 1:]
        self.intercept_ = (
            (best_params[0, 0] if y.ndim == 1 else best_params[:, 0]) if self.fit_intercept else 0.0
        )
        if self.store_cv_results:
            self.cv_results_ = np.stack(results, axis=-1, dtype=features.dtype)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The fitted value of each row of `X`, with a column for each target if `coef_` has a row for each."""
        values = self._predict_outputs(X)
        return values[:, 0] if np.ndim(self.coef_) == 1 else values

    def _iterate_fits(
        self, rows: ArrayFolds, alphas: list[float], weights: NDArray[Any] | None
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield the parameters and the leave-one-out errors e / (1 - h), each with a column for each target."""
        try:
            (statistics,) = rows.statistics
        except ValueError:
            rows.check_finite()
            raise
        intercept, table = bool(self.fit_intercept), Table(rows.X.n_rows, rows.X.blocks)
        problem = GramProblem(statistics, intercept, rows.problem.context)
        for alpha in alphas:
            spec = LEAST_SQUARES._replace(intercept=intercept, penalty=Penalty(float(alpha)))
            solution = estimate_with_matrix(problem, spec)
            predictor = FitPredictor(solution, spec, problem.schema)
            fitted, has_non_finite, _ = predictor.predictor.predict_table(table, OUTPUT_LINEAR, False)
            if has_non_finite:
                rows.check_finite()
            leverages = predictor.compute_unscaled_variances(table, solution.get_inverse_factor())[:, None]
            if weights is not None:
                leverages = leverages * weights[:, None]
            yield solution.params, (rows.y - fitted) / (1 - leverages)

    def _score_errors(
        self, errors: Floats, y: NDArray[Any], weights: NDArray[Any] | None, score_params: dict[str, Any]
    ) -> tuple[Floats, Any]:
        """Return the values for `cv_results_`, and the score: one for each target if each has its own alpha."""
        is_per_target = self.alpha_per_target and y.ndim > 1
        if self.scoring is None:
            squares = errors**2 if weights is None else errors**2 * weights[:, None]
            return squares, -squares.mean(axis=0 if is_per_target else None)
        scorer, predictions = check_scoring(self, scoring=self.scoring), y - errors.reshape(y.shape)
        pairs = zip(predictions.T, y.T, strict=True) if is_per_target else [(predictions, y)]
        scores = [scorer(_IdentityRegressor(), *pair, **score_params) for pair in pairs]
        return predictions, scores if is_per_target else scores[0]

    def _search_splits(
        self, X: Any, y: Any, alphas: list[float], sample_weight: Any, params: dict[str, Any]
    ) -> Self:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(self, name):
                raise ValueError(f"cv!=None and {name}=True are incompatible")
        ridge = Ridge(fit_intercept=self.fit_intercept)
        if get_config()["enable_metadata_routing"]:
            ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        else:
            route_parameters(self, None, params)
        if sample_weight is not None:
            params |= {"sample_weight": sample_weight}
        search = GridSearchCV(ridge, {"alpha": alphas}, cv=self.cv, scoring=self.scoring).fit(X, y, **params)
        best = search.best_estimator_
        read_features(self, X, reset=True)
        self.alpha_, self.best_score_ = best.alpha, search.best_score_
        self.coef_, self.intercept_ = best.coef_, best.intercept_
        return self
