"""Estimates and Wald statistics of linear combinations of parameters, from a covariance in factored form.

Forming R V R' from the covariance V would square the condition number of the design.
"""

from typing import NamedTuple

import numpy as np
lazy from numpy.typing import NDArray

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._linalg.double_double import factor_double_double, matmul_double_double
from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats

# A standard deviation below this fraction of the terms that cancel in it is the rounding error of a float64 factor.
MIN_FACTOR_FRACTION = 1e-13
# The same limit for a variance from a float64 meat, relative to the meat's largest.
MIN_MEAT_FRACTION = 1e-13


class FactoredEstimates(NamedTuple):
    """The estimates of one or more linear predictors, each with the covariance of all.

    Each predictor has 2 + width coordinates: the raw intercept, the intercept of the shifted columns, and the
    slopes. The covariance is F F' for F = `robust_factor`, else U M U' for U = `factor` and M = `meat`, else
    `dispersion` times U U'.
    """

    values: Floats
    shift: Floats  # of [1, X]
    target_shift: float  # `values` omits this from the intercept of the shifted columns
    factor: Floats
    dispersion: float
    meat: Floats | None = None
    robust_factor: Floats | None = None

    @classmethod
    def from_solution(cls, solution: Solution, dispersion: float, target: int) -> FactoredEstimates:
        n_params, robust = len(solution.params), solution.robust_covariance
        raw_intercept = solution.params.reshape(n_params, -1)[0, target]
        assert solution.intercept_factor_row is not None
        return cls(
            np.append(raw_intercept, solution.get_shifted_coefficients(with_target_shift=False)[target]),
            solution.shift[:n_params],
            solution.shift[n_params + target],
            np.vstack([solution.intercept_factor_row, solution.get_inverse_factor()]),
            dispersion,
            None if robust is None else robust.meat[target],
            None if robust is None or robust.factor is None else robust.factor[target],
        )

    def split_predictors(self, matrix: Floats) -> Floats:
        """View rows over [1, X] of each predictor with an axis for the predictors."""
        return matrix.reshape(len(matrix), len(self.values) // (1 + len(self.shift)), len(self.shift))


class LinearCombinations:
    """Linear combinations of `estimates`. `rows` has their coefficients of the coordinates `columns`."""

    def __init__(self, estimates: FactoredEstimates, rows: Floats, columns: NDArray[np.intp]) -> None:
        self._estimates, self._rows, self._columns = estimates, rows, columns
        self._context = ExecutionContext()

    @classmethod
    def from_raw(cls, estimates: FactoredEstimates, matrix: Floats) -> LinearCombinations:
        """The rows of `matrix` times the raw parameters of [1, X], one predictor after the other.

        A row that involves an intercept uses the raw or the shifted one, whichever cancels less.
        """
        raw = estimates.split_predictors(matrix)
        rows = np.insert(raw, 1, 0, axis=2).reshape(len(matrix), len(estimates.values))
        if raw[..., 0].any():
            shifted = np.insert(raw - raw[..., :1] * estimates.shift, 0, 0, axis=2).reshape(rows.shape)
            scales = compute_row_norms(estimates.factor)
            cancels_less = (np.abs(shifted) * scales).sum(axis=1) < (np.abs(rows) * scales).sum(axis=1)
            rows[cancels_less] = shifted[cancels_less]
        return cls._from_coordinates(estimates, rows)

    @classmethod
    def from_shifted(cls, estimates: FactoredEstimates, matrix: Floats) -> LinearCombinations:
        """The rows of `matrix` times the coefficients of the shifted columns of [1, X]."""
        shifted = estimates.split_predictors(matrix)
        return cls._from_coordinates(
            estimates, np.insert(shifted, 0, 0, axis=2).reshape(len(matrix), len(estimates.values))
        )

    @classmethod
    def _from_coordinates(cls, estimates: FactoredEstimates, rows: Floats) -> LinearCombinations:
        columns = np.flatnonzero(rows.any(axis=0))
        return cls(estimates, rows[:, columns], columns)

    def compute_differences(self, values: Floats) -> Floats:
        """Each combination minus its entry of `values`."""
        estimates = self._estimates
        is_shifted_intercept = self._columns % (1 + len(estimates.shift)) == 1
        constants = estimates.target_shift * self._rows[:, is_shifted_intercept].sum(axis=1) - values
        return (self._rows * estimates.values[self._columns]).sum(axis=1) + constants

    def compute_std_errors(self) -> Floats:
        estimates = self._estimates
        if not len(self._columns):
            return np.zeros(len(self._rows))
        if estimates.robust_factor is not None:
            factor, noise = self._combine_rows(estimates.robust_factor)
            errors = compute_row_norms(factor)
            return np.where(errors > noise, errors, 0)
        factor = self._combine_rows(estimates.factor)[0]
        norms = compute_row_norms(factor)
        if estimates.meat is None:
            return norms * np.sqrt(estimates.dispersion)
        factor = factor / np.where(norms > 0, norms, 1)[:, None]
        variances = (matmul_transposed(factor, estimates.meat, self._context) * factor).sum(axis=1)
        return norms * np.sqrt(np.maximum(variances, 0))

    def find_redundant_row(self) -> int | None:
        """The first combination that depends linearly on the earlier ones, or None."""
        is_kept = whiten_rows(*self._combine_rows(self._estimates.factor), self._context)[0].diagonal() != 0
        return None if is_kept.all() else int(is_kept.argmin())

    def compute_chi_squares(self, values: Floats) -> Floats:
        """The Wald statistic that each equation ``combination = value`` adds to those before it.

        It is NaN if the covariance of the combinations is singular.
        """
        estimates, context = self._estimates, self._context
        is_factored = estimates.robust_factor is not None
        factor, noise = self._combine_rows(
            estimates.factor if estimates.robust_factor is None else estimates.robust_factor
        )
        whitener = whiten_rows(factor, noise, context)
        whitened = matmul_double_double(self.compute_differences(values)[None], whitener, context)
        if estimates.meat is not None and not is_factored and whitener[0].diagonal().all():
            basis = matmul_double_double(whitener.mT, factor, context)[0]
            meat = matmul_transposed(matmul_transposed(basis, estimates.meat, context), basis, context)
            noise = np.full(len(meat), MIN_MEAT_FRACTION * estimates.meat.diagonal().max())
            whitener = factor_double_double(np.array([meat, np.zeros_like(meat)]), noise, context)[1]
            whitened = matmul_double_double(whitened, whitener, context)
        if not whitener[0].diagonal().all():
            return np.full(len(values), np.nan)
        return (whitened[0, 0] / (np.sqrt(estimates.dispersion) if estimates.meat is None else 1)) ** 2

    def _combine_rows(self, factor: Floats) -> tuple[Floats, Floats]:
        """The factor of the combinations' covariance, and the rounding error of the norm of each row."""
        factor = factor[self._columns]
        noise = MIN_FACTOR_FRACTION * (np.abs(self._rows) * compute_row_norms(factor)).sum(axis=1)
        return matmul_transposed(self._rows, factor.T, self._context), noise


def compute_row_norms(matrix: Floats) -> Floats:
    """The norm of each row, whose squares may be outside the range of float64."""
    scales = np.abs(matrix).max(axis=1, initial=np.finfo(float).tiny)
    return scales * np.sqrt(np.square(matrix / scales[:, None]).sum(axis=1))


def whiten_rows(factor: Floats, noise: Floats, context: ExecutionContext) -> Floats:
    """The double-double upper triangular W for which W' factor has orthonormal rows.

    A row that is within `noise` of the span of the earlier ones has a zero row and column in W.
    """
    # Powers of 2 scale the rows exactly, so that their squares stay within the range of float64.
    exponents = np.frexp(np.abs(factor).max(axis=1))[1]
    factor = np.ldexp(factor, -exponents[:, None])
    gram = matmul_double_double(factor, factor.T, context)
    whitener = factor_double_double(gram, np.ldexp(noise, -exponents) ** 2, context)[1]
    return np.ldexp(whitener, -exponents[:, None])
