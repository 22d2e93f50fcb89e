"""The estimators' common mixin, which calls the solvers and predicts from `coef_`."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from fastreg._columns.sparse import is_sparse
from fastreg._design.dataset import Dataset
from fastreg._design.schema import get_array_schema
from fastreg._engine.csr_prediction import predict_csr
from fastreg._engine.linear_operator import LinearOperator, apply_inverse_link
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._estimation import estimate_with_matrix
from fastreg._model.families import LINEAR, Family
from fastreg._model.penalties import Penalty
from fastreg._model.specification import DEFAULT_MAX_ITER, ModelSpec
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.minimum_norm import MinimumNormSolver
from fastreg._utils.array_types import Floats
from fastreg._utils.call_stack import warn_at_caller
from fastreg.sklearn._inputs import Features, read_features
from fastreg.sklearn._parameters import check_unknown_parameters, get_base_defaults

# The solver's accuracy at the default `tol`; a smaller `tol` tightens it in proportion.
_DEFAULT_ACCURACY = 1e-7
# The accuracy of dense least squares, which scikit-learn solves exactly for any `tol`, and of small problems.
_HIGH_ACCURACY = 1e-11
# Below this number of entries of X, the extra iterations for `_HIGH_ACCURACY` take negligible time.
_SMALL_PROBLEM_ENTRIES = 20_000
# The lower bound on the solver's accuracy, which keeps it attainable in float64 even for `tol=0`.
_ACCURACY_LIMIT = 1e-12


class EstimatorMixin:
    """Precedes in the MRO the scikit-learn class, which defines and validates the parameters."""

    coef_: Any
    intercept_: Any
    fit_intercept: bool
    tol: float
    _default_tol = 1e-4
    # Parameters that `fit` applies, or whose unsupported values it rejects.
    _honored_parameters: ClassVar[tuple[str, ...]]
    # Parameters that cannot change the optimum. Any parameter in neither tuple must keep its default.
    _ignored_parameters: ClassVar[tuple[str, ...]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle lacks the parameters that scikit-learn added after it was written.
        estimator_class: type = type(self)
        super().__setstate__({**get_base_defaults(estimator_class), **state})  # type: ignore[misc]

    def _validate_params(self) -> None:
        super()._validate_params()  # type: ignore[misc]
        check_unknown_parameters(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.array_api_support = False
        tags.input_tags.sparse = True
        return tags

    def _fit_coefficients(
        self, X: Features, y: NDArray[Any], weights: NDArray[Any] | None, family: Family, penalty: Penalty,
        intercept: bool, start: Floats | None = None, n_classes: int = 0,
    ) -> tuple[Floats, MinimumNormSolver]:  # fmt: skip
        """Return the parameters, of shape (1 + X.width, n_outputs), and the solver."""
        table = Table(X.n_rows, X.blocks, (y,), weights)
        schema = get_array_schema(table.width, table.n_targets)
        problem = InMemoryProblem(
            Dataset(table, schema, bool(intercept), y.ndim == 1), ExecutionContext(None)
        )
        max_iter = getattr(self, "max_iter", None)
        max_iter = DEFAULT_MAX_ITER if max_iter is None else max(int(max_iter), 1)
        spec = ModelSpec(family, "IRLS", bool(intercept), penalty, max_iter=max_iter)
        is_small = X.n_rows * X.width < _SMALL_PROBLEM_ENTRIES
        use_high_accuracy = is_small or (family.is_linear and not is_sparse(X.original))
        accuracy = min(
            _HIGH_ACCURACY if use_high_accuracy else _DEFAULT_ACCURACY,
            _DEFAULT_ACCURACY * self.tol / self._default_tol,
        )
        solver = MinimumNormSolver(spec, max(accuracy, _ACCURACY_LIMIT), estimate_with_matrix)
        try:
            if n_classes:
                params = solver.solve_classification(problem, n_classes, start)
            else:
                params = solver.solve(problem, None if start is None else start[:, 0])
        except ValueError:
            X.check_finite(self)
            check_array(y, ensure_2d=False, estimator=self, input_name="y")
            raise
        if not solver.converged:
            warn_at_caller(
                f"{type(self).__name__} failed to converge after {solver.n_iter} iteration(s). Increase "
                "max_iter, or use a stronger penalty.",
                ConvergenceWarning,
            )
        return params, solver

    def _stack_coefficients(self) -> Floats:
        """Stack `intercept_` and `coef_`, which users may modify, into shape (1 + width, n_outputs)."""
        coef = self.coef_.toarray() if is_sparse(self.coef_) else np.atleast_2d(self.coef_)
        params = np.empty((1 + coef.shape[1], len(coef)))
        # A warm start may have been given as `coef_` alone.
        params[0], params[1:] = getattr(self, "intercept_", 0.0), coef.T
        return params

    def _get_warm_start(self, width: int, n_outputs: int) -> Floats | None:
        if not (getattr(self, "warm_start", False) and hasattr(self, "coef_")):
            return None
        start = self._stack_coefficients()
        if start.shape != (1 + width, n_outputs):
            raise ValueError(
                f"warm_start needs coefficients of shape {(n_outputs, width)}, not {np.shape(self.coef_)}"
            )
        start[0] *= self.fit_intercept
        return start

    def _predict_outputs(self, X: Any, family: Family = LINEAR, use_softmax: bool = False) -> NDArray[Any]:
        """Each output's mean, or each class's probability."""
        if not hasattr(self, "coef_"):
            check_is_fitted(self, "coef_")
        values = self._try_predict_csr(X, LINEAR if use_softmax else family) if is_sparse(X) else None
        if values is not None:
            return _transform_linear_predictors(values, family, use_softmax)[0] if use_softmax else values
        params = self._stack_coefficients()
        # Converting a sparse matrix to the solvers' layout would cost more than one product in SciPy.
        use_scipy_product = is_sparse(X) and (params.shape[1] == 1 or X.format != "csr")
        features = read_features(self, X, reset=False, keep_sparse=use_scipy_product)
        if use_scipy_product:
            values, has_non_finite = _transform_linear_predictors(
                features.blocks[0] @ params[1:] + params[0], family, use_softmax
            )
        else:
            operator = LinearOperator(
                Table(features.n_rows, features.blocks), params.shape[1], None, ExecutionContext(None)
            )
            values, has_non_finite = operator.predict(params, family.code[1], use_softmax)
        if has_non_finite:
            features.check_finite(self)
        is_float32 = features.dtype is np.float32 and getattr(self.coef_, "dtype", None) == np.float32
        return values.astype(np.float32) if is_float32 else values

    def _try_predict_csr(self, X: Any, family: Family) -> Floats | None:
        """Fast path for the mean of a single output. Return None if `X` may need conversion or a warning."""
        coef = self.coef_
        if type(coef) is not np.ndarray or coef.size != coef.shape[-1] or hasattr(self, "feature_names_in_"):
            return None
        values = predict_csr(X, coef.ravel(), np.ravel(self.intercept_)[0], family.code[1], None)
        return None if values is None else values[:, None]


def _transform_linear_predictors(eta: Floats, family: Family, use_softmax: bool) -> tuple[Floats, bool]:
    """Return the means or probabilities for `eta`, and whether any entry of `eta` is non-finite."""
    if not use_softmax and family.link == "identity":
        return eta, not np.isfinite(eta).all()
    return apply_inverse_link(eta, family.code[1], use_softmax)
