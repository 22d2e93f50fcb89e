"""Conversion of array-likes to real-valued NumPy arrays, without a copy where possible."""

from functools import lru_cache
from numbers import Complex, Number, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import is_masked, is_missing
from fastreg._columns.exact_numbers import convert_number_objects, exceeds_exact_integers

REAL_KINDS = "fiub"


def is_numeric_ndarray(value: Any) -> bool:
    """Whether `value` is a 1-D or 2-D numeric `np.ndarray` (not a subclass), which needs no conversion."""
    return type(value) is np.ndarray and value.dtype.kind in REAL_KINDS and 0 < value.ndim < 3


def as_array(value: Any, argument_name: str) -> NDArray[Any]:
    """Convert `value` to a 1-D or 2-D ndarray or masked array. Errors refer to it as `argument_name`."""
    array: NDArray[Any]
    if isinstance(value, np.ndarray) and is_masked(value):
        array = np.ma.MaskedArray(np.asarray(value.data), np.ma.getmask(value))
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{argument_name} must have the same number of values in every row") from error
        if isinstance(value, list | tuple):
            if array.dtype.kind in "US":
                # `np.asarray` converts numbers and NaN to strings when the list also contains strings.
                array = np.array(value, object)
            elif array.ndim == 2 and len(value) and isinstance(value[0], np.ma.MaskedArray):
                array = np.ma.stack(value)
            elif array.dtype == np.float64 and exceeds_exact_integers(array):
                # `np.asarray` rounds integers when the list also contains floats or NaN.
                array = np.array(value, object)
    if array.ndim == 0:
        raise TypeError(f"{argument_name} must be an array or a table, not {type(value).__name__}")
    if array.ndim > 2:
        raise ValueError(f"{argument_name} must have 1 or 2 dimensions, but its shape is {array.shape}")
    return array


def as_numeric_array(value: Any, argument_name: str) -> NDArray[Any]:
    """Convert `value` to a 1-D or 2-D array of a real or boolean dtype. None and `pandas.NA` are missing."""
    array = as_array(value, argument_name)
    if array.dtype.kind in REAL_KINDS:
        return array
    if array.dtype != object:
        raise TypeError(
            f"{argument_name} must hold real numbers, not {array.dtype}; "
            + _get_conversion_advice(array.dtype.type)
        )
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    value_types = set(map(type, array.flat))
    if value_types <= {float, type(None)}:
        return array.astype(np.float64)
    non_real_types = {value_type for value_type in value_types if not _is_real_type(value_type)}
    if non_real_types - {type(None)}:
        array = array.copy()
        for index, item in np.ndenumerate(array):
            if type(item) in non_real_types:
                if np.ndim(item) or not is_missing(item):
                    column = f", column {index[1]}" if array.ndim == 2 else ""
                    raise TypeError(
                        f"{argument_name} must hold real numbers, but row {index[0]}{column} holds {item!r}; "
                        + _get_conversion_advice(type(item))
                    )
                array[index] = None
    return convert_number_objects(array, argument_name)


def is_number(item: Any) -> bool:
    """Whether `item` is a real or boolean scalar."""
    value_type: type = type(item)
    return _is_real_type(value_type)


@lru_cache(maxsize=256)
def _is_real_type(value_type: type) -> bool:
    """Accepts Decimal, which is only a `Number`, and rejects timedelta64, which is an `Integral`."""
    is_real = issubclass(value_type, Real | np.bool_) or (
        issubclass(value_type, Number) and not issubclass(value_type, Complex)
    )
    return is_real and not issubclass(value_type, np.timedelta64)


def _get_conversion_advice(value_type: type) -> str:
    """The advice in the error message for values of the non-numeric `value_type`."""
    if issubclass(value_type, str | bytes):
        return "convert numbers that are stored as text, and pass categories as columns of a table"
    return "convert it to numbers first"
