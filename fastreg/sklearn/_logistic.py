"""LogisticRegression, for two classes or more."""

from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import linear_model
from sklearn.utils.class_weight import compute_class_weight

from fastreg._model.families import LOGIT
from fastreg._utils.call_stack import warn_at_caller
from fastreg.sklearn._adapter import EstimatorMixin
from fastreg.sklearn._inputs import read_classes, read_features, read_weights
from fastreg.sklearn._parameters import resolve_solver, split_penalty

_ELASTIC_NET_SOLVERS = ("auto", "newton-cd", "newton-cd-gram", "saga")


class LogisticRegression(EstimatorMixin, linear_model.LogisticRegression):
    """Logistic regression, with the parameters and attributes of `sklearn.linear_model.LogisticRegression`.

    Three classes or more get the multinomial model. Every `solver` reaches its optimum by fastreg's own
    method; that of ``"liblinear"`` penalises the intercept too.

    Examples
    --------
    >>> from fastreg.sklearn import LogisticRegression
    >>> model = LogisticRegression().fit([[0], [1], [4], [5], [8], [9]], list("aabbcc"))
    >>> model.predict([[0.5], [4.5], [10]]).tolist()
    ['a', 'b', 'c']
    """

    _honored_parameters = (
        "C", "alpha", "class_weight", "dual", "fit_intercept", "intercept_scaling", "l1_ratio", "max_iter",
        "solver", "tol", "warm_start",
    )  # fmt: skip
    _ignored_parameters = ("random_state", "verbose")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            _migrate_pickled_state(state) if "penalty" in state and "alpha" not in state else state
        )
        if "coef_" in state and "solver_" not in state:
            self.solver_ = resolve_solver(self.solver)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the summed log loss + `alpha` * sum(l1_ratio * abs(coef) + (1 - l1_ratio) / 2 * coef ** 2)."""
        self._validate_params()
        alpha = self._resolve_alpha()
        intercept_scaling = self._resolve_intercept_scaling()
        self._check_solver(alpha, self.l1_ratio)
        penalty = split_penalty(alpha, self.l1_ratio)
        features = read_features(self, X, reset=True)
        classes, codes = read_classes(self, y, features.n_rows)
        n_classes = len(classes)
        if n_classes < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the data contains only one "
                f"class: {classes[0]!r}"
            )
        if self.solver == "liblinear" and n_classes > 2:
            raise ValueError("The 'liblinear' solver does not support multiclass classification; use another")
        weights = self._apply_class_weights(classes, codes, read_weights(sample_weight, features.n_rows))

        if self.solver == "liblinear" and self.fit_intercept:
            constant = np.broadcast_to(intercept_scaling, features.n_rows)
            augmented_features = features._replace(blocks=[constant, *features.blocks])
            params, solver = self._fit_coefficients(
                augmented_features, codes, weights, LOGIT, penalty, False, None, n_classes
            )
            params = np.vstack([params[1] * intercept_scaling, params[2:]])
        else:
            start = self._get_warm_start(features.width, n_classes if n_classes > 2 else 1)
            params, solver = self._fit_coefficients(
                features, codes, weights, LOGIT, penalty, self.fit_intercept, start, n_classes
            )
        self.classes_ = classes
        self.coef_ = np.array(params[1:].T, features.dtype, order="C")
        self.intercept_ = params[0].astype(features.dtype)
        self.n_iter_ = np.array([solver.n_iter], np.int32)
        self.solver_ = resolve_solver(self.solver, penalty.l1, features.width > features.n_rows)
        return self

    def decision_function(self, X: Any) -> NDArray[Any]:
        """The log-odds of the second class of two, or else a score for each class."""
        scores = self._predict_outputs(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class of each row of `X`."""
        scores = self.decision_function(X)
        return np.take(
            self.classes_, (scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)
        )

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """The probability of each class, in the order of `classes_`."""
        return self._predict_outputs(X, use_softmax=True)

    def set_callbacks(self, *callbacks: Any) -> NoReturn:
        """Raise, since the compiled solver does not return to Python between its steps."""
        raise ValueError("fastreg's solver cannot run callbacks; use scikit-learn's class for them")

    def _resolve_alpha(self) -> float:
        if self.C == "deprecated":
            return float(self.alpha)
        if self.alpha != 1.0:
            raise ValueError("You must set either 'alpha' or the deprecated 'C', but not both.")
        warn_at_caller(
            "'C' was deprecated in version 1.10 and will be removed in 1.14. Use alpha instead. Note that "
            "setting the new parameter alpha=1/C gives the same results as the old C. You can avoid this "
            "warning by setting alpha and leaving C to its default.",
            FutureWarning,
        )
        return 1 / float(self.C)

    def _resolve_intercept_scaling(self) -> float:
        if self.intercept_scaling == "deprecated":
            return 1.0
        warn_at_caller(
            "The parameter 'intercept_scaling' was deprecated in version 1.10 and will be removed in 1.12.",
            FutureWarning,
        )
        return float(self.intercept_scaling)

    def _check_solver(self, alpha: float, l1_ratio: float) -> None:
        if self.solver == "liblinear":
            warn_at_caller(
                "The solver 'liblinear' was deprecated in version 1.10 and will be removed in 1.12. For "
                "'l1_ratio > 0', the new solvers 'newton-cd' and 'newton-cd-gram' are good replacements.",
                FutureWarning,
            )
        if self.dual != "deprecated":
            warn_at_caller(
                "The parameter 'dual' was deprecated in version 1.10 and will be removed in 1.12.",
                FutureWarning,
            )
            if self.dual and self.solver != "liblinear":
                raise ValueError(
                    f"Solver {resolve_solver(self.solver)} supports only dual=False, got dual={self.dual}"
                )
        l1_ratio = l1_ratio if alpha else 0
        if l1_ratio > 0 and self.solver not in (*_ELASTIC_NET_SOLVERS, "liblinear"):
            raise ValueError(
                f"Solver '{self.solver}' supports only 'l2' penalties with l1_ratio=0, got {l1_ratio=}."
            )
        if 0 < l1_ratio < 1 and self.solver not in _ELASTIC_NET_SOLVERS:
            raise ValueError(
                "Only solvers 'newton-cd', 'newton-cd-gram' and 'saga' support elasticnet penalty with "
                f"0 < l1_ratio < 1, got solver={self.solver}."
            )
        if self.solver == "liblinear" and alpha == 0:
            raise ValueError("Using alpha=0 (C=np.inf) is not supported for the liblinear solver.")

    def _apply_class_weights(
        self, classes: NDArray[Any], codes: NDArray[Any], weights: NDArray[Any] | None
    ) -> NDArray[Any] | None:
        if self.class_weight is None:
            return weights
        codes = codes.astype(np.intp, copy=False)
        totals = np.bincount(codes, weights, len(classes))
        # One row for each class, with the class's total weight, gives the same factors as all the rows.
        with np.errstate(divide="ignore"):
            factors = compute_class_weight(
                self.class_weight, classes=classes, y=classes, sample_weight=totals
            )
        factors = np.where(totals > 0, factors, 0)
        return read_weights(factors[codes] if weights is None else factors[codes] * weights, len(codes))


def _migrate_pickled_state(state: dict[str, Any]) -> dict[str, Any]:
    """Express the parameters pickled under scikit-learn 1.8 or 1.9 as those of the same model in 1.10."""
    state = state.copy()
    penalty = state.pop("penalty")
    if penalty is None:
        state["C"] = np.inf
    if penalty in ("deprecated", "elasticnet"):
        state["l1_ratio"] = state["l1_ratio"] or 0.0
    else:
        state["l1_ratio"] = float(penalty == "l1")
    if state["solver"] == "liblinear" and state["C"] == np.inf:
        # 1.10 rejects this pair, and every solver has the same optimum without a penalty.
        state |= {"solver": "auto", "dual": False}
    # Defaults must not warn. Any other `C` stays, since a pickled search over `C` would conflict with `alpha`.
    for name, default in (("C", 1.0), ("dual", False), ("intercept_scaling", 1)):
        if state[name] == default:
            state[name] = "deprecated"
    return state
