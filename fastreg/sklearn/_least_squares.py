"""LinearRegression and Ridge."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular, svdvals
from sklearn import linear_model

from fastreg._columns.sparse import is_sparse
from fastreg._model.families import LINEAR
from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats
from fastreg.sklearn._adapter import EstimatorMixin
from fastreg.sklearn._inputs import Features, read_features, read_targets, read_weights
from fastreg.sklearn._parameters import split_penalty


class LeastSquaresRegressor(EstimatorMixin):
    positive: bool

    def _read_fit_inputs(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Features, NDArray[Any], NDArray[Any] | None]:
        self._validate_params()
        features = read_features(self, X, reset=True)
        n_rows = features.n_rows
        return features, read_targets(self, y, n_rows, multi_output=True), read_weights(sample_weight, n_rows)

    def _store_coefficients(
        self, params: Floats, X: Features, is_coef_1d: bool, is_intercept_scalar: bool
    ) -> None:
        self.coef_ = np.array(params[1:, 0] if is_coef_1d else params[1:].T, X.dtype, order="C")
        intercept = params[0].astype(X.dtype)
        self.intercept_ = (intercept[0] if is_intercept_scalar else intercept) if self.fit_intercept else 0.0

    def predict(self, X: Any) -> NDArray[Any]:
        """The fitted value of each row of `X`, with a column for each target if `coef_` has a row for each."""
        values = self._predict_outputs(X)
        return values[:, 0] if np.ndim(self.coef_) == 1 else values


class LinearRegression(LeastSquaresRegressor, linear_model.LinearRegression):
    """Least squares, with the parameters and attributes of `sklearn.linear_model.LinearRegression`.

    Collinear columns get the minimum-norm coefficients.

    Examples
    --------
    >>> from fastreg.sklearn import LinearRegression
    >>> LinearRegression().fit([[0, 0], [1, 1], [2, 2]], [1, 3, 5]).coef_.round(6)
    array([1., 1.])
    """

    _default_tol = 1e-6
    _honored_parameters = ("fit_intercept", "positive", "tol")
    _ignored_parameters = ("copy_X", "n_jobs")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of a 2-D `y`."""
        features, y, weights = self._read_fit_inputs(X, y, sample_weight)
        penalty = split_penalty(0, positive=self.positive)
        params, solver = self._fit_coefficients(features, y, weights, LINEAR, penalty, self.fit_intercept)
        self._store_coefficients(params, features, y.ndim == 1, y.ndim == 1)
        if solver.factored_solution is not None and not is_sparse(X):
            self.rank_ = solver.factored_solution.rank - bool(self.fit_intercept)
            self._spectrum = _LazySingularValues(
                solver.factored_solution, min(features.n_rows, features.width), features.dtype
            )
        return self

    @property
    def singular_(self) -> NDArray[Any]:
        """The singular values of a dense X, weighted and centred, computed on first access."""
        return np.asarray(self._spectrum)


class _LazySingularValues:
    """Computes the singular values from a fit's inverse Cholesky factor on first use. Pickles as an array."""

    def __init__(self, solution: Solution, n_values: int, dtype: Any) -> None:
        self._factor: Any = solution.inverse_cholesky_factor, solution.degeneracy
        self._values = np.zeros(n_values, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if (factor := self._factor) is not None:
            inverse_factor, degeneracy = factor
            is_independent = np.diag(inverse_factor)[1:] != 0
            # X = X_independent @ combinations, and X_independent = Q @ inverse(inverse_factor).
            combinations = np.eye(len(is_independent))[is_independent]
            if degeneracy is not None:
                null_vectors = degeneracy.dependencies[:, 1:]
                combinations[:, ~is_independent] = -(
                    null_vectors[:, is_independent] / np.diag(null_vectors[:, ~is_independent])[:, None]
                ).T
            values = svdvals(
                solve_triangular(inverse_factor[1:, 1:][np.ix_(is_independent, is_independent)], combinations)
            )
            self._values[: len(values)], self._factor = values, None
        return self._values


class Ridge(LeastSquaresRegressor, linear_model.Ridge):
    """Penalised least squares, with the parameters and attributes of `sklearn.linear_model.Ridge`.

    Every `solver` gives the same optimum, by fastreg's own method.

    Examples
    --------
    >>> from fastreg.sklearn import Ridge
    >>> Ridge(alpha=2.0).fit([[0], [1], [2]], [1, 3, 5]).coef_.round(6)
    array([1.])
    """

    _honored_parameters = ("alpha", "fit_intercept", "max_iter", "positive", "tol")
    _ignored_parameters = ("copy_X", "random_state", "solver")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of a 2-D `y`, with one `alpha` for all or one for each."""
        features, y, weights = self._read_fit_inputs(X, y, sample_weight)
        n_targets = y.size // len(y)
        alphas = np.array(self.alpha, np.float64).ravel()
        if len(alphas) not in (1, n_targets):
            raise ValueError(
                f"Number of targets and number of penalties do not correspond: {len(alphas)} != {n_targets}"
            )
        if not all(0 <= alpha < np.inf for alpha in alphas):
            raise ValueError(f"alpha must be finite and at least 0, not {self.alpha}")
        params = np.empty((1 + features.width, n_targets))
        for alpha in set(alphas):
            has_alpha = alphas == alpha
            targets, target_index = (y, slice(None)) if has_alpha.all() else (y[:, has_alpha], has_alpha)
            params[:, target_index], solver = self._fit_coefficients(
                features,
                targets,
                weights,
                LINEAR,
                split_penalty(alpha, positive=self.positive),
                self.fit_intercept,
            )
        self._store_coefficients(params, features, n_targets == 1, y.ndim == 1)
        self.n_iter_ = np.ones(n_targets, np.int32)
        method = "sparse_cg" if solver.factored_solution is None else "cholesky"
        self.solver_ = "lbfgs" if self.positive else method
        return self
