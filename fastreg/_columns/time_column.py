"""A column of dates, times, durations or numbers from any library, as exact ticks."""

import datetime as dt
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import as_numeric_array, is_number
from fastreg._columns.categorical import CategoricalColumn, factorize_array, is_masked, make_object_array
from fastreg._columns.column_reader import as_single_array, read_raw_column
from fastreg._columns.durations import get_tick_seconds
from fastreg._columns.label_types import find_label_types
from fastreg._utils.optional_imports import is_library_instance


class TimeColumn(NamedTuple):
    """`values` is int64 or float64, and arbitrary in the rows of `missing_mask`. Zoned times are in UTC."""

    values: NDArray[Any]
    tick_seconds: Fraction | None  # None for plain numbers
    missing_mask: NDArray[np.bool_] | None


def read_time_column(value: Any, argument_name: str) -> TimeColumn:
    array = _read_array(value, argument_name)
    missing_mask = np.ma.getmaskarray(array) if is_masked(array) else False
    array, tick_seconds = np.asarray(array), None
    if array.dtype.kind == "M" and np.datetime_data(array.dtype)[0] in ("Y", "M", "generic"):
        array = array.astype("M8[D]")
    if array.dtype.kind in "mM" and (tick_seconds := get_tick_seconds(array.dtype)):
        values = array.astype(array.dtype.newbyteorder("="), copy=False).view(np.int64)
        # NaT is the least int64.
        if values.min(initial=0) == np.iinfo(np.int64).min:
            missing_mask = missing_mask | np.isnat(array)
    elif array.dtype.kind in "iu":
        values = array.astype(np.int64, copy=False)
        if array.dtype.kind == "u":
            # Subtracting 2^63 keeps the order and the differences of the largest unsigned integers.
            values ^= np.iinfo(np.int64).min
    elif array.dtype.kind == "f":
        values = array.astype(np.float64, copy=False)
        missing_mask = missing_mask | np.isnan(values)
        if (is_infinite := np.isinf(values) & ~missing_mask).any():
            raise ValueError(f"{argument_name} is infinite in row {is_infinite.argmax()}")
    else:
        raise _make_type_error(argument_name, f"{array.dtype} values")
    return TimeColumn(values, tick_seconds, np.asarray(missing_mask) if np.any(missing_mask) else None)


def _read_array(value: Any, argument_name: str) -> NDArray[Any]:
    if is_library_instance(getattr(value, "dtype", None), "pandas", "DatetimeTZDtype", "PeriodDtype"):
        # NumPy would make an object of each row.
        array = getattr(value, "array", value)
        return np.asarray(array.tz_convert(None) if hasattr(array, "tz") else array.to_timestamp())
    column = read_raw_column(value, argument_name)
    if not isinstance(column, CategoricalColumn):
        if (array := as_single_array(column)).dtype.kind not in "OUST":
            return array
        column = factorize_array(array)
    if not len(column.levels):
        return np.full(len(column), np.datetime64("NaT", "s"))
    levels = column.levels
    levels = _convert_objects(levels.tolist(), argument_name) if levels.dtype.kind in "OUST" else levels
    return np.ma.MaskedArray(levels[column.codes], column.codes < 0)


def _convert_objects(labels: list[Any], argument_name: str) -> NDArray[Any]:
    if len(examples := find_label_types(labels).example_by_kind) > 1:
        raise TypeError(f"{argument_name} mixes {' and '.join(sorted(examples))}; give all its rows one type")
    if "numbers" in examples and is_number(labels[0]):
        return as_numeric_array(make_object_array(labels), argument_name)
    return np.array([_convert_object(label, argument_name) for label in labels])


def _convert_object(label: Any, argument_name: str) -> Any:
    if is_library_instance(label, "pandas", "Period"):
        label = label.to_timestamp()
    if is_library_instance(label, "pandas", "Timestamp", "Timedelta"):
        return label.asm8
    match label:
        case np.datetime64() | np.timedelta64():
            return label
        case dt.datetime():
            return np.datetime64(label.replace(tzinfo=None)) - np.timedelta64(label.utcoffset() or 0, "us")
        case dt.date():
            return np.datetime64(label)
        case dt.timedelta():
            return np.timedelta64(label)
        case dt.time(tzinfo=None):
            return np.timedelta64(dt.datetime.combine(dt.date.min, label) - dt.datetime.min)
    raise _make_type_error(argument_name, f"{label!r}, a {type(label).__name__}")


def _make_type_error(argument_name: str, description: str) -> TypeError:
    return TypeError(
        f"{argument_name} holds {description}, but needs dates, datetimes, durations of fixed length or "
        "numbers; parse text first, for example with pandas.to_datetime"
    )
