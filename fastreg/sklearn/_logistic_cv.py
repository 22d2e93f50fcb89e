"""LogisticRegressionCV."""

import inspect
import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import linear_model
from sklearn.metrics import get_scorer, make_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, check_array

from fastreg._exceptions import SeparationError
from fastreg._model.families import LOGIT
from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.solution import NotConvergedError
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats
from fastreg._utils.call_stack import warn_at_caller
from fastreg.sklearn._cross_validation import ArrayFolds, list_splits, route_parameters, select_weights
from fastreg.sklearn._inputs import Features, read_classes, read_features, read_weights
from fastreg.sklearn._logistic import LogisticRegression
from fastreg.sklearn._parameters import resolve_solver

# A shorter grid is too coarse for a path's shared Hessians, so each alpha is a single fit from the previous one.
_MIN_PATH_LENGTH = 20


class LogisticRegressionCV(LogisticRegression, linear_model.LogisticRegressionCV):
    """Cross-validated logistic regression, with the interface of `sklearn.linear_model.LogisticRegressionCV`.

    Examples
    --------
    >>> from fastreg.sklearn import LogisticRegressionCV
    >>> model = LogisticRegressionCV(alphas=[100.0, 0.1], cv=2, scoring="neg_log_loss")
    >>> model.fit([[0], [1], [2], [3], [6], [7], [8], [9]], list("aaaabbbb")).alpha_
    0.1
    """

    _honored_parameters: ClassVar[Any] = (
        "Cs", "alphas", "class_weight", "cv", "dual", "fit_intercept", "intercept_scaling", "l1_ratios",
        "max_iter", "refit", "scoring", "solver", "tol", "use_legacy_attributes",
    )  # fmt: skip
    _ignored_parameters: ClassVar[Any] = ("n_jobs", "random_state", "verbose")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the alpha and the L1 ratio with the best mean score over the splits of `cv`."""
        self._validate_params()
        alphas, l1_ratios = self._read_alphas(), self._read_l1_ratios()
        self._warn_of_deprecations()
        self._check_solver(alphas.min(), min(l1_ratios[l1_ratios > 0], default=0))
        features = read_features(self, X, reset=True)
        classes, codes = read_classes(self, y, features.n_rows)
        if len(classes) < 2 or classes[0] == classes[1]:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the data contains only one "
                f"class: {classes[0]}"
            )
        codes = codes.astype(np.intp)
        weights = self._apply_class_weights(classes, codes, read_weights(sample_weight, features.n_rows))
        split_params, score_params = route_parameters(self, weights, params)
        if self.scoring in ("warn", None):
            score_params = {"sample_weight": weights}
        splits = list_splits(check_cv(self.cv, codes, classifier=True), features, codes, split_params)

        model, scorer = self._create_model(), self._create_scorer(len(classes))
        model.classes_ = np.arange(len(classes))
        rows = check_array(
            X, accept_sparse="csr", dtype=[np.float64, np.float32], estimator=self, input_name="X"
        )
        shape = len(splits), len(l1_ratios), len(alphas)
        paths = np.empty((*shape, len(classes) if len(classes) > 2 else 1, 1 + features.width))
        scores, n_iter = np.empty(shape, features.dtype), np.empty(shape, np.int32)
        for fold, (train, test) in enumerate(splits):
            train_weights, test_rows = select_weights(train, weights, features.n_rows), rows[test]
            test_params = {
                name: _safe_indexing(value, test) if np.shape(value)[:1] == codes.shape else value
                for name, value in score_params.items()
            }
            for i, l1_ratio in enumerate(l1_ratios):
                paths[fold, i], n_iter[fold, i] = self._fit_alphas(
                    model, features, rows, codes, train_weights, alphas, l1_ratio
                )
                for k, alpha in enumerate(alphas):
                    model.alpha, model.coef_, model.intercept_ = (
                        alpha,
                        paths[fold, i, k, :, 1:],
                        paths[fold, i, k, :, 0],
                    )
                    scores[fold, i, k] = scorer(model, test_rows, codes[test], **test_params)

        # Ties go to the first alpha, and then to the first ratio.
        by_alpha = scores.mT.sum(axis=0, keepdims=True) if self.refit else scores.mT
        best_alphas, best_ratios = np.divmod(
            by_alpha.reshape(len(by_alpha), -1).argmax(axis=1), len(l1_ratios)
        )
        alpha, l1_ratio = float(alphas[best_alphas].mean()), float(l1_ratios[best_ratios].mean())
        if not isinstance(self.Cs, str):
            alpha = float(1 / (1 / alphas[best_alphas]).mean())
        best = paths[np.arange(len(splits)), best_ratios, best_alphas].mean(axis=0)
        if self.refit:
            model.coef_, model.intercept_ = best[:, 1:], best[:, 0]
            _fit_model(model.set_params(alpha=alpha, l1_ratio=l1_ratio), rows, codes, weights)
            best = model._stack_coefficients().T
        self.classes_ = classes
        self.solver_ = resolve_solver(self.solver, l1_ratios.max(), features.width > features.n_rows)
        self.coef_, self.intercept_ = best[:, 1:].astype(features.dtype), best[:, 0].astype(features.dtype)
        self.alphas_, self.l1_ratios_ = alphas, l1_ratios.astype(features.dtype)
        paths = np.roll(paths, -1, axis=-1)[..., : features.width + bool(self.fit_intercept)].astype(
            features.dtype
        )
        self._store_search(alpha, l1_ratio, paths, scores, n_iter)
        return self

    def _store_search(
        self, alpha: float, l1_ratio: float, paths: NDArray[Any], scores: NDArray[Any], n_iter: NDArray[Any]
    ) -> None:
        self.alpha_: Any = alpha
        self.l1_ratio_: Any = l1_ratio
        self.coefs_paths_: Any = paths
        self.scores_: Any = scores
        self.n_iter_ = n_iter
        if self.use_legacy_attributes is True:
            labels = self.classes_[-paths.shape[3] :]
            self.alpha_, self.l1_ratio_ = np.full(len(labels), alpha), np.full(len(labels), l1_ratio)
            self.coefs_paths_ = dict(zip(labels, paths.transpose(3, 0, 2, 1, 4), strict=True))
            self.scores_, self.n_iter_ = dict.fromkeys(labels, scores.mT), n_iter.mT[None]
        # scikit-learn's deprecated properties `Cs_` and `C_` read these.
        with np.errstate(divide="ignore"):
            self._Cs_, self._C_ = 1 / self.alphas_, np.divide(1, self.alpha_)

    def _read_alphas(self) -> Floats:
        if isinstance(self.Cs, str):
            is_count = isinstance(self.alphas, Integral)
            return np.logspace(4, -4, self.alphas) if is_count else np.array(self.alphas, float)
        if not (isinstance(self.alphas, Integral) and self.alphas == 10):
            raise ValueError("You must set either 'alphas' or the deprecated 'Cs', but not both.")
        warn_at_caller(
            "'Cs' was deprecated in version 1.10 and will be removed in 1.14. For integers, use alphas=Cs "
            "instead. For array-likes, use `alphas=1/Cs` instead.",
            FutureWarning,
        )
        return 1 / (
            np.logspace(-4, 4, self.Cs) if isinstance(self.Cs, Integral) else np.array(self.Cs, float)
        )

    def _read_l1_ratios(self) -> Floats:
        l1_ratios: Floats = check_array(
            self.l1_ratios, ensure_2d=False, estimator=self, input_name="l1_ratios"
        )
        if l1_ratios.ndim > 1 or l1_ratios.min() < 0 or l1_ratios.max() > 1:
            raise ValueError(
                f"l1_ratios must be an array-like of numbers between 0 and 1; got l1_ratios={self.l1_ratios}"
            )
        return l1_ratios

    def _warn_of_deprecations(self) -> None:
        if self.scoring == "warn":
            warn_at_caller(
                "The default value of the parameter 'scoring' will change from None, i.e. accuracy, to "
                "'neg_log_loss' in version 1.11. To silence this warning, explicitly set the scoring parameter.",
                FutureWarning,
            )
        if self.use_legacy_attributes != "deprecated":
            warn_at_caller(
                "The parameter 'use_legacy_attributes' was deprecated in version 1.10 and will be removed in "
                "version 1.12.",
                FutureWarning,
            )
        self._resolve_intercept_scaling()

    def _create_model(self) -> LogisticRegression:
        names = ("fit_intercept", "intercept_scaling", "max_iter", "solver", "tol")
        return LogisticRegression(warm_start=True, **{name: getattr(self, name) for name in names})

    def _create_scorer(self, n_classes: int) -> Any:
        """A metric that takes `labels` is given every class, since a test set may lack some."""
        scorer = get_scorer("accuracy" if self.scoring in ("warn", None) else self.scoring)
        if (
            not hasattr(scorer, "_score_func")
            or "labels" not in inspect.signature(scorer._score_func).parameters
        ):
            return scorer
        options = {"labels": np.arange(n_classes)} | scorer._kwargs
        return make_scorer(
            scorer._score_func,
            greater_is_better=scorer._sign == 1,
            response_method=scorer._response_method,
            **options,
        )

    def _fit_alphas(
        self, model: LogisticRegression, features: Features, rows: Any, codes: NDArray[Any], weights: Floats,
        alphas: Floats, l1_ratio: float,
    ) -> tuple[Floats, NDArray[Any]]:  # fmt: skip
        """Return the parameters of each class and the iteration count at each of `alphas`, fitted from the largest."""
        order = np.argsort(-alphas, kind="stable")
        positions, l1_ratio = order.argsort(), float(l1_ratio)
        if (path := self._try_solve_path(features, codes, weights, alphas[order], l1_ratio)) is not None:
            return path.compute_params()[positions, None], path.n_iter[positions]
        model.__dict__.pop("coef_", None)
        params, n_iter = [], []
        for alpha in alphas[order]:
            _fit_model(model.set_params(alpha=float(alpha), l1_ratio=l1_ratio), rows, codes, weights)
            params.append(model._stack_coefficients().T)
            n_iter.append(model.n_iter_[0])
        return np.array(params)[positions], np.array(n_iter)[positions]

    def _try_solve_path(
        self, features: Features, codes: NDArray[Any], weights: Floats, alphas: Floats, l1_ratio: float
    ) -> PathSolution | None:
        """Return None where single fits are faster, or where only they give finite coefficients or a warning."""
        if (
            len(alphas) < _MIN_PATH_LENGTH
            or codes.max() > 1
            or self.solver == "liblinear"
            or not alphas[-1] > 0
        ):
            return None
        model = ModelSpec(LOGIT, "IRLS", bool(self.fit_intercept))
        try:
            return ArrayFolds(self, features, codes, weights).solve_path(PathSpec(model, l1_ratio, alphas))
        except NotConvergedError, SeparationError:
            return None


def _fit_model(
    model: LogisticRegression, rows: Any, codes: NDArray[Any], weights: NDArray[Any] | None
) -> None:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # `fit` has issued these once
        model.fit(rows, codes, weights)
