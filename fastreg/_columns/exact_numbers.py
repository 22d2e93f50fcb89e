"""Conversion of integers and decimals that have more digits than float64.

The kernels subtract a shift from 64-bit integers before converting them, so those keep their digits. Any other
number is rounded to float64, which raises if the rounding is significant.
"""

import math
from typing import Any
lazy from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

# float64 represents every integer up to this magnitude exactly.
EXACT_INTEGER_LIMIT = 2**53
# The largest accepted rounding error, relative to the range of the column. A coefficient changes by about this
# much, which is far below any standard error.
_MAX_RELATIVE_ROUNDING = 1e-9
# Values of these types convert exactly below EXACT_INTEGER_LIMIT.
_BUILTIN_TYPES = frozenset({float, int, bool, type(None)})


def exceeds_exact_integers(values: NDArray[Any]) -> bool:
    """Whether any of `values` is so large that float64 may round an integer to it. NaN is ignored."""
    return bool(np.count_nonzero(np.abs(values) >= np.float64(EXACT_INTEGER_LIMIT)))


def may_lose_digits(rounded: NDArray[np.float64]) -> bool:
    """Whether the 1-D array `rounded` may differ significantly from the exact numbers that it represents."""
    lowest, highest = _find_finite_range(rounded)
    magnitude = max(-lowest, highest)
    return magnitude >= EXACT_INTEGER_LIMIT or math.ulp(magnitude) > _MAX_RELATIVE_ROUNDING * (
        highest - lowest
    )


def convert_number_objects(objects: NDArray[np.object_], argument_name: str) -> NDArray[Any]:
    """Convert a 1-D or 2-D array of numbers and None to float64, or to 64-bit integers if they need it."""
    try:
        rounded = objects.astype(np.float64)
    except OverflowError as error:
        raise ValueError(
            f"{argument_name} holds an integer that is too large for float64; rescale it"
        ) from error
    if not rounded.size:
        return rounded
    if exceeds_exact_integers(rounded) and (integers := _convert_to_integers(objects, rounded)) is not None:
        return integers
    if set(map(type, objects.flat)) <= _BUILTIN_TYPES and not exceeds_exact_integers(rounded):
        return rounded
    shape = (len(objects), -1)
    for index, (column, values) in enumerate(
        zip(objects.reshape(shape).T, rounded.reshape(shape).T, strict=True)
    ):
        if may_lose_digits(values) and not set(map(type, column)) <= {float, type(None)}:
            name = argument_name if objects.ndim == 1 else f"{argument_name} column {index}"
            _check_object_rounding(set(column[np.isfinite(values)]), name)
    return rounded


def check_integer_rounding(
    integers: NDArray[Any], argument_name: str, context: str, reference: NDArray[np.float64] | None = None
) -> None:
    """Raise ValueError if float64 rounds `integers` significantly; `context` says where they are converted.

    The error is compared with the range of `reference`, or of `integers` if that is None. Masked entries and
    arrays of other dtypes than 64-bit integers are ignored.
    """
    if not is_wide_integer(integers.dtype):
        return
    values = integers if type(integers) is np.ndarray else np.ma.compressed(integers)
    if not values.size or max(-int(values.min()), int(values.max())) <= EXACT_INTEGER_LIMIT:
        return
    # Both halves are exact in float64, and so is the difference between their sum and its rounded value.
    high, low = (values >> 32) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)
    errors = np.abs((high - (high + low)) + low)
    lowest, highest = _find_finite_range(high + low if reference is None else reference)
    if errors.max() > _MAX_RELATIVE_ROUNDING * (highest - lowest):
        raise _make_rounding_error(argument_name, values.flat[errors.argmax()], f" {context}")


def is_wide_integer(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` has integers that float64 cannot represent."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def _find_finite_range(values: NDArray[np.float64]) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _convert_to_integers(objects: NDArray[np.object_], rounded: NDArray[np.float64]) -> NDArray[Any] | None:
    """`objects` as int64 or uint64, masked where they are missing, or None if they do not all fit.

    Floats stay floats, because the aliasing test needs the roundoff of their dtype.
    """
    missing_mask = np.isnan(rounded)
    present = objects[~missing_mask].tolist()
    if np.isinf(rounded).any() or all(isinstance(item, float | np.floating) for item in present):
        return None
    integers = list(map(int, present))
    dtype = np.int64 if max(integers) < 2**63 else np.uint64
    if integers != present or min(integers) < np.iinfo(dtype).min or max(integers) > np.iinfo(dtype).max:
        return None
    values = np.zeros(objects.shape, dtype)
    values[~missing_mask] = np.array(integers, dtype)
    return np.ma.MaskedArray(values, missing_mask) if missing_mask.any() else values


def _check_object_rounding(numbers: set[Any], argument_name: str) -> None:
    exact = {
        number: Fraction(number.item() if isinstance(number, np.generic) else number) for number in numbers
    }
    errors = {number: abs(value - Fraction(float(value))) for number, value in exact.items()}
    if not errors:
        return
    worst = max(errors, key=errors.__getitem__)
    spread = max(exact.values()) - min(exact.values())
    # A constant has no differences to lose, but a large one may be subtracted from a fitted shift.
    if (spread or abs(exact[worst]) >= EXACT_INTEGER_LIMIT) and errors[
        worst
    ] > _MAX_RELATIVE_ROUNDING * spread:
        raise _make_rounding_error(argument_name, worst, "")


def _make_rounding_error(argument_name: str, value: Any, context: str) -> ValueError:
    return ValueError(
        f"{argument_name} holds {value}, which float64 would round{context} by a significant part of the "
        "variation in the data; subtract a constant from it first, or convert it to float64 to accept the rounding"
    )
