"""Conversion of one column of any type to a zero-copy numeric column or a categorical column."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import REAL_KINDS, as_array, as_numeric_array, is_number
from fastreg._columns.categorical import (
    CategoricalColumn,
    factorize_array,
    is_masked,
    is_missing,
    make_object_array,
)
from fastreg._columns.category_codes import find_code_range
from fastreg._columns.exact_numbers import EXACT_INTEGER_LIMIT, is_wide_integer
from fastreg._columns.series_adapters import InvalidCodeError, get_series_reader
from fastreg._engine.arrow_import import ArrowColumn

type NumericColumn = NDArray[Any] | ArrowColumn
type Column = NumericColumn | CategoricalColumn


def as_single_array(column: NumericColumn) -> NDArray[Any]:
    """Concatenate the chunks of an Arrow column, as a masked array if it has nulls. Arrays are unchanged."""
    return column.concatenate_chunks() if isinstance(column, ArrowColumn) else column


def as_float64(column: NumericColumn) -> NDArray[np.float64]:
    """Convert a column to float64, with NaN for missing values. The result may alias the user's array."""
    array = as_single_array(column).astype(np.float64, copy=False)
    return np.ma.filled(array, np.nan) if is_masked(array) else array


def has_large_integers(column: NumericColumn) -> bool:
    """Whether `column` holds an integer that float64 may round. Missing entries may count."""
    if not is_wide_integer(column.dtype):
        return False
    array = np.asarray(as_single_array(column))
    if array.dtype == np.int64 and array.ndim == 1 and array.flags.aligned:
        lowest, highest = find_code_range(array)
    else:
        lowest, highest = int(array.min(initial=0)), int(array.max(initial=0))
    return max(-lowest, highest) > EXACT_INTEGER_LIMIT


def read_column(value: Any, argument_name: str) -> Column:
    """Read numbers as a numeric column, and text or categories as a categorical one; else TypeError."""
    column = read_raw_column(value, argument_name)
    if isinstance(column, CategoricalColumn | ArrowColumn) or column.dtype.kind in REAL_KINDS:
        return column
    if column.dtype.kind in "UST":
        return factorize_array(column)
    if column.dtype != object:
        raise _make_dtype_error(argument_name, str(column.dtype))
    first_value = next(
        (item for item in column if item is not np.ma.masked and not _is_missing_scalar(item)), 0
    )
    if is_number(first_value):
        return as_numeric_array(column, argument_name)
    if not isinstance(first_value, str | bytes):
        raise _make_dtype_error(argument_name, type(first_value).__name__)
    categorical = _factorize_column(column, argument_name)
    is_non_text = np.array([*(not isinstance(level, str | bytes) for level in categorical.levels), False])
    if is_non_text.any() and (row := categorical.find_first_row(is_non_text, None)) is not None:
        raise TypeError(
            f"{argument_name} mixes text with other values: row {row} holds {column[row]!r}; "
            "convert it all to numbers or all to text"
        )
    return categorical


def read_categorical(value: Any, argument_name: str) -> CategoricalColumn:
    """Read a column of any type, including numbers, as a categorical column."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = make_object_array(value)
    column = read_raw_column(value, argument_name, as_labels=True)
    if (
        isinstance(value, list)
        and isinstance(column, np.ndarray)
        and column.dtype.kind == "f"
        and column.ndim == np.ndim(value)
    ):
        # NumPy converts a list of integers and NaN to float64, which would change the type of the labels.
        column = make_object_array(value) if any(type(item) is int for item in value) else column
    return (
        column
        if isinstance(column, CategoricalColumn)
        else _factorize_column(as_single_array(column), argument_name)
    )


def _is_missing_scalar(item: Any) -> bool:
    return not isinstance(item, np.ndarray) and is_missing(item)


def _factorize_column(array: NDArray[Any], argument_name: str) -> CategoricalColumn:
    try:
        return factorize_array(array)
    except TypeError as error:
        raise TypeError(f"{argument_name} holds values that cannot be used as labels ({error})") from error


def _make_dtype_error(argument_name: str, type_name: str) -> TypeError:
    return TypeError(
        f"{argument_name} holds {type_name} values, which are neither numbers nor categories; "
        "convert it (dates to days since a start, for example) or leave it out"
    )


def read_raw_column(value: Any, argument_name: str, as_labels: bool = False) -> Column:
    """A categorical column if the source library can factorise quickly, otherwise an array of any dtype."""
    if (type(value) is np.ndarray and value.ndim == 1) or type(value) is CategoricalColumn:
        return value
    if (reader := get_series_reader(value.__class__)) is not None:
        try:
            return reader(value, as_labels)
        except InvalidCodeError as error:
            raise ValueError(f"{argument_name} is corrupt: {error}; build it again") from None
    array = as_array(value, argument_name)
    if array.ndim == 2 and array.shape[1] != 1:
        raise ValueError(f"{argument_name} must be one column, but its shape is {array.shape}")
    return array.reshape(-1)
