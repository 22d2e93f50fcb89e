"""Exact integer arithmetic and bitwise operators on NumPy arrays and pandas Series.

Integers are held as float64 where that is exact, which also represents missing values, and otherwise as int64
or as Python integers in an object array with NaN. The caller tracks which float64 and object values are
integers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# float64 represents every integer below this magnitude exactly.
EXACT_INTEGER_LIMIT = 2.0**53
# A float64 estimate below this magnitude fits in int64, whatever its rounding error.
_INT64_LIMIT = 0.999 * 2.0**63


def _return_argument(value: Any) -> Any:
    return value


# The functions that map integers to integers, each with an equivalent that accepts Python integers.
INTEGER_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        function: function
        for function in (
            operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.pow,
            operator.neg, operator.pos, np.add, np.subtract, np.multiply, np.floor_divide, np.mod, np.negative,
            np.absolute, np.square, np.maximum, np.minimum, np.clip,
        )
    },
    **dict.fromkeys((np.floor, np.ceil, np.round), _return_argument),
    np.power: operator.pow,
    np.nan_to_num: np.nan_to_num,
}  # fmt: skip


def get_dtype_kind(value: Any) -> str:
    """The kind of the dtype of `value`, or "?" if it has none."""
    return str(getattr(getattr(value, "dtype", None), "kind", "?"))


def has_integer_type(value: Any) -> bool:
    """Whether `value` is a Python integer or has an integer dtype. Booleans are not integers here."""
    return type(value) is int or get_dtype_kind(value) in "iu"


def is_boolean(value: Any) -> bool:
    return type(value) is bool or get_dtype_kind(value) == "b"


def as_float(value: Any) -> Any:
    return value.astype(np.float64) if hasattr(value, "astype") else np.float64(value)


def find_max_magnitude(value: Any) -> float:
    """The largest absolute value, ignoring NaN."""
    if isinstance(value, int | float):
        return abs(value) if value == value else 0.0
    return float(np.fmax.reduce(np.abs(np.asarray(value, np.float64)), None, initial=0))


def is_whole(value: Any) -> bool:
    """Whether every float in `value` is NaN or a finite whole number."""
    array = np.asarray(value)
    return bool(((np.floor(array) == array) & np.isfinite(array) | np.isnan(array)).all())


def is_binary(value: Any) -> bool:
    """Whether every number in `value` is 0, 1 or NaN."""
    array = np.asarray(as_float(value))
    return bool(((array == 0) | (array == 1) | np.isnan(array)).all())


def compute_exactly(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, bool]:
    """Apply `function` to integer `operands`. Also return whether float64 would have been inexact.

    Division by zero and results beyond the range of float64 are infinite or NaN, as in floating point.
    """
    floats = [as_float(operand) for operand in operands]
    estimate = function(*floats)
    magnitude = max(map(find_max_magnitude, [estimate, *floats]))
    is_large = magnitude >= EXACT_INTEGER_LIMIT
    are_typed = all(has_integer_type(operand) or is_boolean(operand) for operand in operands)
    if not (is_large or are_typed) or not _are_aligned(estimate, operands):
        return estimate, False
    # A Series may reach user code, where int64 could wrap around, so it is int64 only if its operands were.
    if (
        np.ndim(estimate)
        and magnitude < _INT64_LIMIT
        and (are_typed or isinstance(estimate, np.ndarray))
        and not any(np.isnan(value).any() for value in (estimate, *floats))
    ):
        return _wrap_like(estimate, function(*(np.asarray(v).astype(np.int64) for v in operands))), is_large
    is_finite = np.isfinite(np.asarray(estimate))
    for value in floats:
        is_finite = is_finite & ~np.isinf(np.asarray(value))
    # 1 is a valid divisor and exponent for the rows that keep their estimate.
    integers = [np.where(is_finite, _as_python_integers(operand), 1) for operand in operands]
    result = np.where(is_finite, np.asarray(function(*integers), object), np.asarray(estimate))
    if not result.ndim:
        return result.item(), is_large
    return _wrap_like(estimate, narrow_integers(result)), is_large


def apply_bitwise(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply ``&`` or ``|`` to whole numbers. A missing operand counts as 0, so the caller must mask its row."""
    floats = [as_float(left), as_float(right)]
    if not all(map(is_whole, floats)):
        raise ValueError("& and | need booleans or whole numbers; compare first, as in (a > 0) & (b > 0)")
    if max(map(find_max_magnitude, floats)) < EXACT_INTEGER_LIMIT:
        result = function(*(np.nan_to_num(np.asarray(value)).astype(np.int64) for value in floats))
        result = result if has_integer_type(left) and has_integer_type(right) else as_float(result)
    else:
        result = narrow_integers(np.asarray(function(*map(_as_python_integers, (left, right))), object))
    return _wrap_like(left if np.ndim(left) else right, result)


def narrow_integers(integers: Any) -> Any:
    """Convert an object array of integers to float64 if that is exact."""
    floats = as_float(integers)
    return floats if find_max_magnitude(floats) < EXACT_INTEGER_LIMIT else integers


def _as_python_integers(value: Any) -> Any:
    """An object array of Python integers, with 0 for NaN and infinity."""
    is_finite = np.isfinite(np.asarray(as_float(value)))
    return np.asarray(np.frompyfunc(int, 1, 1)(np.where(is_finite, np.asarray(value, object), 0)), object)


def _are_aligned(result: Any, operands: Sequence[Any]) -> bool:
    """Whether pandas matched the rows of `operands` by position."""
    return not hasattr(result, "iloc") or all(
        operand.index.equals(result.index) for operand in operands if hasattr(operand, "iloc")
    )


def _wrap_like(template: Any, array: Any) -> Any:
    return type(template)(array, index=template.index) if hasattr(template, "iloc") else array
