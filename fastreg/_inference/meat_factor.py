"""Turn a double-double meat into a factor of the covariance, and decide which variances are 0."""

import numpy as np

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._inference.meat import CovarianceEstimator, Meat
from fastreg._inference.sandwich import SandwichStatus, compute_meat_scale, get_tolerance, is_leverage_one
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._linalg.double_double import factor_double_double, matmul_double_double
from fastreg._model.covariance_types import compute_factor_std_errors
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats

# This fraction of the meat's diagonal is added to it. It exceeds the rounding error of the double-double sums,
# so a singular meat has a Cholesky factor. If it does not, the fraction grows by _DAMPING_GROWTH.
_MEAT_DAMPING = 1e-30
_DAMPING_GROWTH = 16
# A standard error within this factor of the one that the damping alone would give is 0.
_MAX_DAMPING_RATIO = 2
# So is one below this fraction of the classical standard error: a few roundings of the inputs explain it.
_MIN_CLASSICAL_FRACTION = 1e-13
# Without clusters no scores cancel, and least squares residuals are rounded only relative to their own size.
_MIN_HETEROSKEDASTIC_CLASSICAL_FRACTION = 1e-22
# If the typical |y| is below this fraction of the residuals' root mean square, outliers dominate the latter, and
# a variance that appears to be 0 may only be too small to resolve.
_MIN_TYPICAL_OUTCOME_FRACTION = 1e-9
# The eigenvectors of a float64 matrix resolve the eigenvalues above this fraction of the largest to 12 digits.
_MIN_EIGENVALUE_FRACTION = 1e-4
# The error of a factor that is built from float64 eigenvectors, relative to its norm.
_EIGENVECTOR_EPSILON = 1e-15


class SandwichError(Exception):
    """The covariance of `target` is undefined or inaccurate, for the reason in `status`."""

    def __init__(self, status: int, target: int) -> None:
        self.status, self.target = status, target


class MeatFactorizer:
    def __init__(self, spec: ModelSpec, solution: Solution, estimator: CovarianceEstimator) -> None:
        self.spec, self.solution, self.estimator, self.problem = spec, solution, estimator, estimator.problem

    def factor_covariance(
        self, target: int, meat: Meat, whitening: Floats, inverse_factor: Floats
    ) -> tuple[Floats, Floats]:
        """Return the `meat` and the `factor` of RobustCovariance for one target, or raise SandwichError.

        ``score @ whitening`` is in the basis of `inverse_factor`, whose first row is for the raw intercept. Both
        are double-double.
        """
        solution, context = self.solution, self.problem.context
        check_meat(meat, target)
        if np.ravel(solution.is_exact_fit)[target]:
            meat = Meat(np.zeros_like(meat.total))
        if meat.magnitude is None and whitening.shape[1] == whitening.shape[2]:
            meat_factor, damping = _factor_semidefinite(meat.total, context)
            whitened_factor = matmul_double_double(whitening.mT, meat_factor, context)
            factor_error = 0.0
        else:
            whitened_factor = factor_positive_part(whiten_meat(meat.total, whitening, context), context)[None]
            damping = _MEAT_DAMPING * np.diag((meat.total if meat.magnitude is None else meat.magnitude)[0])
            factor_error = _EIGENVECTOR_EPSILON * np.abs(whitened_factor).max(initial=0)
        factor = matmul_double_double(inverse_factor, whitened_factor, context)[0]
        damping_factor = matmul_transposed(
            inverse_factor[0], whitening[0] * np.sqrt(damping)[:, None], context
        )
        std_errors, damping_errors, unscaled_errors = (
            compute_factor_std_errors(rows[None])[:, 0]
            for rows in (factor, damping_factor, inverse_factor[0])
        )
        # The damping adds its square to a variance, and an error of the factor its product with the standard error.
        damping_errors = np.hypot(
            damping_errors, np.sqrt(factor_error * unscaled_errors) * np.sqrt(std_errors)
        )
        is_zero = self._find_zero_variances(target, std_errors, damping_errors, unscaled_errors)
        factor[np.insert(is_zero, 1, False)] = 0
        scale = compute_meat_scale(
            self.spec, solution.n_obs, self.estimator.df_resid, self.estimator.n_clusters
        )
        whitened_meat = matmul_transposed(whitened_factor[0], whitened_factor[0], context)
        return scale * whitened_meat, np.sqrt(scale) * factor

    def _find_zero_variances(
        self, target: int, std_errors: Floats, damping_errors: Floats, unscaled_errors: Floats
    ) -> np.ndarray:
        """Mask the parameters whose variance is 0. Raise SandwichError if another one is inaccurate."""
        solution = self.solution
        residual_ss = np.ravel(solution.residual_ss)[target]
        classical_errors = unscaled_errors * np.sqrt(residual_ss / solution.n_obs)
        min_fraction = _MIN_CLASSICAL_FRACTION
        if self.spec.family.is_linear and not self.estimator.n_clusters:
            min_fraction = _MIN_HETEROSKEDASTIC_CLASSICAL_FRACTION
        is_zero = std_errors <= np.maximum(
            _MAX_DAMPING_RATIO * damping_errors, min_fraction * classical_errors
        )
        is_unresolved = damping_errors > np.sqrt(get_tolerance(self.spec)) * std_errors
        is_reported = unscaled_errors > 0
        if solution.degeneracy is not None:
            is_reported &= solution.degeneracy.limits == 0
        if (is_zero & is_reported).any() and self.spec.family.name == "gaussian":
            typical_outcome = abs(self.problem.source.compute_center()[1 + self.problem.width + target])
            if (
                0
                < typical_outcome
                < _MIN_TYPICAL_OUTCOME_FRACTION * np.sqrt(residual_ss / solution.total_weight)
            ):
                raise SandwichError(SandwichStatus.INACCURATE, target)
        if (is_unresolved & is_reported & ~is_zero).any():
            raise SandwichError(SandwichStatus.INACCURATE, target)
        return is_zero


def check_meat(meat: Meat, target: int) -> None:
    """Raise SandwichError if the pass that summed `meat` found it undefined."""
    if is_leverage_one(meat.max_leverage):
        raise SandwichError(SandwichStatus.LEVERAGE_ONE, target)
    if not np.isfinite(meat.total).all():
        raise SandwichError(SandwichStatus.SCORES_NOT_FINITE, target)


def whiten_meat(meat: Floats, whitening: Floats, context: ExecutionContext) -> Floats:
    """Return whitening' meat whitening in double-double."""
    return matmul_double_double(matmul_double_double(whitening.mT, meat, context), whitening, context)


def factor_positive_part(matrix: Floats, context: ExecutionContext) -> Floats:
    """Return a square F such that F F' is the double-double `matrix` with its negative eigenvalues set to 0.

    Eigenvalues that are small beside the largest are computed again, from the matrix in their own subspace.
    """
    factor = np.zeros(matrix.shape[1:])
    indices = np.flatnonzero(matrix[0].any(axis=0))
    if not len(indices):
        return factor
    matrix = matrix[:, indices[:, None], indices]
    eigenvalues, eigenvectors = np.linalg.eigh(matrix[0])
    block = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    is_small = np.abs(eigenvalues) < _MIN_EIGENVALUE_FRACTION * np.abs(eigenvalues).max()
    if is_small.any():
        subspace = eigenvectors[:, is_small]
        block[:, is_small] = subspace @ factor_positive_part(whiten_meat(matrix, subspace, context), context)
    factor[indices[:, None], indices] = block
    return factor


def _factor_semidefinite(matrix: Floats, context: ExecutionContext) -> tuple[Floats, Floats]:
    """Return the Cholesky factor of the double-double `matrix` + diag(damping), and `damping`."""
    diagonal = np.diag(matrix[0])
    damping = _MEAT_DAMPING * diagonal
    while True:
        damped = np.array([matrix[0], matrix[1] + np.diag(damping)])
        factor = factor_double_double(damped, np.zeros(len(damping)), context)[0]
        if np.all((np.diag(factor[0]) > 0) | (damping == 0) | (damping > diagonal)):
            return factor, damping
        damping = _DAMPING_GROWTH * damping
