"""Tail probabilities and quantiles of test statistics. Infinite degrees of freedom mean the normal."""

from numbers import Real
from typing import overload

import numpy as np
lazy from scipy import special

from fastreg._utils.array_types import Floats
lazy from fastreg._inference.student_t import compute_tail_probabilities

# Where df exceeds this times 1 + z^2, four terms of the expansion of a t quantile reach float64 precision.
_MIN_EXPANSION_DF_RATIO = 1000


def compute_p_values(t: Floats, df: float | Floats) -> Floats:
    """Return two-sided p-values, which are NaN where df <= 0. `df` is a scalar or has the leading axes of `t`."""
    return _compute_tails(t, df, False)


def compute_log10_p_values(t: Floats, df: float | Floats) -> Floats:
    """Return log10 of `compute_p_values(t, df)`. The result is finite even where the p-value underflows."""
    return _compute_tails(t, df, True)


def _compute_tails(t: Floats, df: float | Floats, returns_log10: bool) -> Floats:
    t = np.asarray(t, np.float64)
    return compute_tail_probabilities(t.ravel(), np.asarray(df, np.float64).ravel(), returns_log10).reshape(
        t.shape
    )


@overload
def compute_critical_value(level: float, df: float) -> float: ...
@overload
def compute_critical_value(level: float, df: Floats) -> Floats: ...
def compute_critical_value(level: float, df: float | Floats) -> float | Floats:
    """Return the half-width, in standard errors, of a two-sided interval at `level`. It is NaN where df <= 0."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
    tail = (1 - float(level)) / 2
    z = -float(special.ndtri(tail))
    min_expansion_df = _MIN_EXPANSION_DF_RATIO * (1 + z * z)
    if not isinstance(df, np.ndarray):
        return _expand_quantile(z, df) if df > min_expansion_df else -float(special.stdtrit(df, tail))
    # A t quantile is expensive, and the fits of a batch have few distinct df that are small.
    unique_df = np.unique(df)
    is_large = unique_df > min_expansion_df
    quantiles = np.empty(len(unique_df))
    quantiles[is_large] = _expand_quantile(z, unique_df[is_large])
    quantiles[~is_large] = -special.stdtrit(unique_df[~is_large], tail)
    return quantiles[np.searchsorted(unique_df, df)]


def _expand_quantile[Df: (float, Floats)](z: float, df: Df) -> Df:
    """Fisher's expansion in 1 / df of the t quantile whose normal quantile is `z`."""
    square = z * z
    first = (square + 1) / 4
    second = ((5 * square + 16) * square + 3) / 96
    third = (((3 * square + 19) * square + 17) * square - 15) / 384
    fourth = ((((79 * square + 776) * square + 1482) * square - 1920) * square - 945) / 92160
    return z + z * (first + (second + (third + fourth / df) / df) / df) / df
