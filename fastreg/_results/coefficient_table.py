"""Wald tests and intervals of single coefficients, shared by fits, batches of fits and scans."""

from typing import Any

import numpy as np
lazy from numpy.typing import NDArray

from fastreg._inference import distributions
from fastreg._results.cached_property import cached_readonly_no_warnings
from fastreg._utils.array_types import Floats


class CoefficientTable:
    """The statistics that follow from a subclass's `_estimates`, `std_errors` and `test_df`.

    `_estimates` and `std_errors` have one shape, and `test_df` is a scalar or has their leading axes.
    Each subclass sets `_cache` to an empty dict itself, which saves every small fit a call of `__init__`.
    """

    __slots__ = ("__weakref__", "_cache")

    _cache: dict[str, Any]

    @property
    def _estimates(self) -> Floats:
        raise NotImplementedError

    @property
    def std_errors(self) -> Floats:
        raise NotImplementedError

    @property
    def test_df(self) -> float | Floats:
        raise NotImplementedError

    @property
    def _has_zero_variance(self) -> NDArray[np.bool_]:
        return self.std_errors == 0

    @property
    def _broadcastable_test_df(self) -> float | Floats:
        df = self.test_df
        if isinstance(df, np.ndarray):
            return df.reshape(df.shape + (1,) * (self.std_errors.ndim - df.ndim))
        return df

    @cached_readonly_no_warnings
    def t_values(self) -> Floats:
        """The t statistics, or z statistics where `test_df` is infinite. A variance of 0 gives NaN."""
        t_values = self._estimates / self.std_errors
        t_values[self._has_zero_variance] = np.nan
        return t_values

    @cached_readonly_no_warnings
    def p_values(self) -> Floats:
        """The two-sided p-values of `t_values`."""
        return distributions.compute_p_values(self.t_values, self.test_df)

    @cached_readonly_no_warnings
    def log10_p_values(self) -> Floats:
        """The base-10 logarithm of `p_values`, which is finite even where they underflow to 0."""
        return distributions.compute_log10_p_values(self.t_values, self.test_df)

    def _compute_intervals(self, level: float, bounds_axis: int) -> Floats:
        """Wald intervals, with the lower and upper bounds along a new axis `bounds_axis`."""
        estimates = self._estimates
        intervals = np.empty((*estimates.shape[:bounds_axis], 2, *estimates.shape[bounds_axis:]))
        lower, upper = intervals.transpose(
            bounds_axis, *range(bounds_axis), *range(bounds_axis + 1, intervals.ndim)
        )
        critical_values = distributions.compute_critical_value(level, self._broadcastable_test_df)
        half_widths = np.multiply(critical_values, self.std_errors, out=upper)
        np.subtract(estimates, half_widths, out=lower)
        np.add(estimates, half_widths, out=upper)
        return intervals

    def _get_test_columns(self) -> dict[str, Floats]:
        """The columns that every `to_frame` has after the estimates."""
        return {"std_error": self.std_errors, "t_value": self.t_values, "p_value": self.p_values}
