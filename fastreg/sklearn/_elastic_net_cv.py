"""LassoCV and ElasticNetCV."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import linear_model
from sklearn.model_selection import check_cv
from sklearn.utils import check_scalar

from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.penalties import Penalty
from fastreg._model.specification import LEAST_SQUARES
from fastreg._solvers.path.folds import NO_FOLD
from fastreg._solvers.path.model_batch import ModelBatch
from fastreg._utils.array_types import Floats
from fastreg.sklearn._adapter import EstimatorMixin
from fastreg.sklearn._cross_validation import (
    ArrayFolds,
    Split,
    find_partition,
    list_splits,
    route_parameters,
    select_weights,
)
from fastreg.sklearn._elastic_net import bound_dual_gap
from fastreg.sklearn._inputs import read_features, read_targets, read_weights
from fastreg.sklearn._parameters import sum_weights

# scikit-learn's grid where no coefficient can differ from 0.
_MIN_ALPHA = np.finfo(np.float64).resolution


class _PathRegressor(EstimatorMixin):
    alphas: Any
    cv: Any
    eps: float
    positive: bool

    _ignored_parameters = (
        "copy_X", "max_iter", "n_jobs", "precompute", "random_state", "selection", "tol", "verbose",
    )  # fmt: skip

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty with the lowest mean squared error over the splits of `cv`, and fit all rows."""
        self._validate_params()
        split_params, _ = route_parameters(self, sample_weight, params)
        features = read_features(self, X, reset=True)
        if np.ndim(y := read_targets(self, y, features.n_rows, multi_output=True)) > 1 and y.shape[1] > 1:
            raise ValueError(f"For multi-task outputs, use MultiTask{type(self).__name__}")
        y = read_targets(self, y, features.n_rows, multi_output=False)
        weights = read_weights(sample_weight, features.n_rows)
        splits = list_splits(check_cv(self.cv), features, y, split_params)
        folds = ArrayFolds(self, features, y, weights, find_partition(splits, features.n_rows))
        total_weight = sum_weights(weights, features.n_rows)

        l1_ratios = np.atleast_1d(getattr(self, "l1_ratio", 1.0))
        paths, grids, errors = [], [], []
        for l1_ratio in l1_ratios:
            spec, alphas, path = self._solve_all_rows(folds, float(l1_ratio), total_weight)
            if len(path.fold_weights) == len(splits):
                errors.append(path.fold_deviances / path.fold_weights)
            else:
                columns = [self._score_split(folds, spec, alphas, weights, split) for split in splits]
                errors.append(np.column_stack(columns))
            paths.append(path)
            grids.append(alphas)
        mean_errors = np.mean(errors, axis=2)
        best_ratio, best_alpha = np.unravel_index(mean_errors.argmin(), mean_errors.shape)

        path, coefficients = (
            paths[best_ratio],
            paths[best_ratio].compute_params()[best_alpha].astype(features.dtype),
        )
        self.mse_path_ = np.squeeze(errors)
        self.alphas_ = np.array(grids if isinstance(self.alphas, Integral) and len(grids) > 1 else grids[0])
        self.alpha_ = grids[best_ratio][best_alpha]
        if hasattr(self, "l1_ratio"):
            self.l1_ratio_ = l1_ratios[best_ratio]
        self.coef_, self.intercept_ = coefficients[1:], coefficients[0] if self.fit_intercept else 0.0
        self.dual_gap_ = float(bound_dual_gap(path.kkt_violations[best_alpha], self.alpha_, self.coef_))
        self.n_iter_ = int(path.n_iter[best_alpha])
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The fitted value of each row of `X`."""
        return self._predict_outputs(X)[:, 0]

    def _solve_all_rows(
        self, folds: ArrayFolds, l1_ratio: float, total_weight: float
    ) -> tuple[PathSpec, Floats, PathSolution]:
        """Return the options, the decreasing values of alpha and the path."""
        check_scalar(l1_ratio, "l1_ratio", Real, min_val=0.0, max_val=1.0)
        penalty = Penalty(bounds=(0.0, np.inf) if self.positive else None)
        model = LEAST_SQUARES._replace(intercept=bool(self.fit_intercept), penalty=penalty)
        spec = PathSpec(model, l1_ratio, 0)
        if not isinstance(self.alphas, Integral):
            for index, alpha in enumerate(self.alphas):
                check_scalar(
                    alpha, f"alphas[{index}]", Real, min_val=0.0, max_val=np.inf, include_boundaries="left"
                )
            alphas = np.sort(np.asarray(self.alphas, float))[::-1]
        elif not l1_ratio:
            raise ValueError(
                "Automatic alpha grid generation is not supported for l1_ratio=0. Please supply a grid by "
                "providing your estimator with the appropriate `alphas=` argument."
            )
        else:
            path = folds.solve_path(spec._replace(penalties=int(self.alphas), min_ratio=float(self.eps)))
            alphas = path.strengths / total_weight
            if path.stop_reason is None and alphas[0] > _MIN_ALPHA and self.eps <= 1:
                return spec, alphas, path
            alphas = np.full(int(self.alphas), _MIN_ALPHA) if self.eps <= 1 else alphas[::-1]
        return spec, alphas, folds.solve_path(spec._replace(penalties=alphas * total_weight))

    def _score_split(
        self, folds: ArrayFolds, spec: PathSpec, alphas: Floats, weights: NDArray[Any] | None, split: Split
    ) -> Floats:
        """Return the mean squared errors of a split that is no part of a partition."""
        train_weights, test_weights = (select_weights(rows, weights, folds.X.n_rows) for rows in split)
        if not (train_weights.any() and test_weights.any()):
            raise ValueError("cv has a split whose training or test rows all have a sample_weight of 0")
        train, test = (ArrayFolds(self, folds.X, folds.y, values) for values in (train_weights, test_weights))
        path = train.solve_path(spec._replace(penalties=alphas * train_weights.sum()))
        coef, shift = path.coef.copy(), path.null_solution.shift
        coef[:, 0] += shift[-1]
        batch = ModelBatch(test.rows.select_rows(NO_FOLD), spec.model.family.code, shift[:-1], coef)
        errors: Floats = batch.compute_deviances()[0] / test_weights.sum()
        return errors


class LassoCV(_PathRegressor, linear_model.LassoCV):
    """The cross-validated lasso, with the parameters and attributes of `sklearn.linear_model.LassoCV`.

    Examples
    --------
    >>> from fastreg.sklearn import LassoCV
    >>> X, y = [[i, i % 3] for i in range(12)], [2 * i + (i % 2) / 10 for i in range(12)]
    >>> LassoCV(cv=3).fit(X, y).coef_.round(1)
    array([2., 0.])
    """

    _honored_parameters = ("alphas", "cv", "eps", "fit_intercept", "positive")


class ElasticNetCV(_PathRegressor, linear_model.ElasticNetCV):
    """The cross-validated elastic net, with the parameters and attributes of `sklearn.linear_model.ElasticNetCV`.

    Examples
    --------
    >>> from fastreg.sklearn import ElasticNetCV
    >>> X, y = [[i, i % 3] for i in range(12)], [2 * i + (i % 2) / 10 for i in range(12)]
    >>> ElasticNetCV(l1_ratio=[0.5, 1.0], cv=3).fit(X, y).l1_ratio_.item()
    1.0
    """

    _honored_parameters = ("alphas", "cv", "eps", "fit_intercept", "l1_ratio", "positive")
