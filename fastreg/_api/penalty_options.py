"""Validate the options that make up a Penalty."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from numpy.typing import ArrayLike

from fastreg._model.penalties import ColumnValues, Penalty
from fastreg._utils.validation import check_flag, check_number

type ColumnValuesOption = ArrayLike | Mapping[str, float]
type BoundsOption = tuple[ColumnValuesOption | None, ColumnValuesOption | None]


def build_penalty(
    l2: float,
    l1: float = 0.0,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
) -> Penalty:
    """Validate everything that does not depend on the columns."""
    factors = None
    if penalty_factors is not None:
        max_factor = np.finfo(float).max
        factors = _read_values(penalty_factors, "penalty_factors", 0, max_factor, "finite and at least 0")
    return Penalty(
        check_number(l2, "l2"),
        check_number(l1, "l1"),
        factors,
        check_flag(standardize, "standardize"),
        None if bounds is None else _read_bounds(bounds),
    )


def _read_bounds(bounds: Any) -> tuple[ColumnValues, ColumnValues]:
    if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (lower, upper), not {bounds!r}")
    lower, upper = bounds
    reason = "since the bounds must enclose 0"
    return (
        _read_values(-np.inf if lower is None else lower, "bounds[0]", -np.inf, 0, f"at most 0, {reason}"),
        _read_values(np.inf if upper is None else upper, "bounds[1]", 0, np.inf, f"at least 0, {reason}"),
    )


def _read_values(values: Any, argument_name: str, low: float, high: float, requirement: str) -> ColumnValues:
    """Read a scalar, a sequence, or values by name: a mapping, or a pandas Series with an index of strings."""
    names = list(values.keys()) if hasattr(values, "keys") else []
    is_named = isinstance(values, Mapping) or any(isinstance(name, str) for name in names)
    array = np.asarray([values[name] for name in names] if is_named else values)
    if array.dtype.kind not in "biuf" or array.ndim > 1:
        raise TypeError(
            f"{argument_name} must be a number, a sequence of numbers or a dict of numbers, not {values!r}"
        )
    array = array.astype(float)
    if not (is_valid := (low <= array) & (array <= high)).all():
        raise ValueError(f"{argument_name} must be {requirement}, but it contains {array[~is_valid][0]}")
    if is_named:
        return frozendict(zip(map(str, names), array.tolist(), strict=True))
    return tuple(array.tolist()) if array.ndim else float(array)
