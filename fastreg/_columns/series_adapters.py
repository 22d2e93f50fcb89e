"""Readers that access the buffers of pandas, Polars and PyArrow series directly.

narwhals takes 20 to 80 microseconds per column, copies columns that have nulls or several chunks, and cannot
factorise.
"""

import datetime as dt
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import (
    BATCH_ROWS,
    CategoricalColumn,
    concatenate_categoricals,
    factorize_array,
    make_object_array,
    remap_codes,
    select_code_dtype,
)
from fastreg._columns.category_codes import find_code_range
from fastreg._columns.exact_numbers import may_lose_digits
from fastreg._columns.factorize import factorize_fixed_width, factorize_strings
from fastreg._engine.arrow_import import ArrowColumn, borrow_columns
from fastreg._utils.optional_imports import import_optional_dependency, is_library_subclass

type _RawColumn = NDArray[Any] | ArrowColumn | CategoricalColumn
type _SeriesReader = Callable[[Any, bool], _RawColumn]
# Below this row count, creating one Python string per row is faster than the Polars calls that hash them.
_MIN_POLARS_HASH_ROWS = 2000


class InvalidCodeError(Exception):
    """A categorical code is out of range. pandas and Arrow both allow their own validation to be disabled."""


def is_series(value: Any) -> bool:
    """Whether `value` is one column of a dataframe library."""
    return get_series_reader(value.__class__) is not None


@lru_cache(maxsize=256)
def get_series_reader(series_type: type) -> _SeriesReader | None:
    """The reader for instances of `series_type`, or None if it is not a series type.

    A reader returns a categorical column if its library can factorise quickly, otherwise an array of any
    dtype. If its second argument, `as_labels`, is True, it keeps every digit and time zone.
    """
    readers: list[tuple[str, tuple[str, ...], _SeriesReader]] = [
        ("pandas", ("Series", "Index"), _read_pandas_series),
        ("pandas.api.extensions", ("ExtensionArray",), _read_pandas_array),
        ("polars", ("Series",), _read_polars),
        ("pyarrow", ("ChunkedArray", "Array"), _read_arrow),
        ("narwhals", ("Series",), _read_narwhals),
    ]
    return next(
        (
            reader
            for library, classes, reader in readers
            if is_library_subclass(series_type, library, classes)
        ),
        None,
    )


def _read_narwhals(series: Any, as_labels: bool) -> _RawColumn:
    native = series.to_native()
    reader = get_series_reader(native.__class__)
    return series.to_numpy() if reader is None else reader(native, as_labels)


def get_pandas_array(series: Any) -> Any:
    """The NumPy array or extension array of a pandas Series or Index, without a copy."""
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def _read_pandas_series(series: Any, as_labels: bool) -> _RawColumn:
    array = get_pandas_array(series)
    return array if type(array) is np.ndarray else _read_pandas_array(array, as_labels)


def _read_pandas_array(array: Any, as_labels: bool) -> _RawColumn:
    pandas = sys.modules["pandas"]
    if isinstance(array, pandas.Categorical):
        return CategoricalColumn(
            _validate_codes(array.codes, len(array.categories)),
            array.categories.to_numpy(),
            has_declared_order=True,
        )
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return _read_arrow(array.__arrow_array__(), as_labels)
    if isinstance(
        array, pandas.arrays.IntegerArray | pandas.arrays.FloatingArray | pandas.arrays.BooleanArray
    ):
        return _read_nullable(array)
    if as_labels and isinstance(array.dtype, pandas.DatetimeTZDtype):
        codes, levels = array.factorize()
        return concatenate_categoricals([(codes, _iterate_labels(levels, list))])
    return np.asarray(array)


def _read_nullable(array: Any) -> _RawColumn:
    """Read a nullable pandas array. If it has missing values, only its Arrow export is zero-copy."""
    missing_mask = array.isna()
    if not missing_mask.any():
        return np.asarray(array, copy=False)
    # pandas imports PyArrow if it is installed. Arrow would pack booleans into bits, which is a copy too.
    if array.dtype.kind != "b" and sys.modules.get("pyarrow") is not None:
        return _read_arrow(array.__arrow_array__(), False)
    return np.ma.MaskedArray(array.to_numpy(array.dtype.numpy_dtype, na_value=0), missing_mask)


def _read_polars(series: Any, as_labels: bool) -> _RawColumn:
    polars = sys.modules["polars"]
    dtype = series.dtype
    if type(dtype) in get_zero_copy_polars_dtypes():
        return borrow_columns(series)[0]
    if dtype == polars.Boolean:
        return _unpack_booleans(series)
    if as_labels and (dtype.is_numeric() or getattr(dtype, "time_zone", None)):
        codes = (series.rank("dense").cast(polars.Int64) - 1).fill_null(-1).to_numpy()
        levels = series.drop_nulls().unique().sort()
        return concatenate_categoricals([(codes, _iterate_labels(levels, _list_polars_values))])
    if dtype.is_numeric() or dtype == polars.Null:
        rounded = series.cast(polars.Float64).to_numpy()
        return make_object_array(series.to_list()) if may_lose_digits(rounded) else rounded
    if dtype == polars.Enum:
        codes = series.to_physical().cast(polars.Int32).fill_null(-1).to_numpy()
        return concatenate_categoricals([(codes, dtype.categories.to_list())], has_declared_order=True)
    if dtype == polars.String or dtype == polars.Categorical:
        if len(series) < _MIN_POLARS_HASH_ROWS:
            return factorize_array(make_object_array(series.to_list()))
        keys = (
            series.hash() if dtype == polars.String else series.to_physical().cast(polars.Int32).fill_null(-1)
        )
        codes, first_rows = factorize_fixed_width(keys.to_numpy())
        levels = series.gather(first_rows)
        # Detect hash collisions by reconstructing the series from its codes.
        if dtype != polars.String or levels.gather(codes).equals(series):
            return _wrap_distinct_strings(codes, levels, levels.null_count(), polars.Series.to_list)
    return make_object_array(series.to_list()) if dtype.is_nested() else series.to_numpy()


def _read_arrow(column: Any, as_labels: bool) -> _RawColumn:
    arrow = sys.modules["pyarrow"]
    types, arrow_type = arrow.types, column.type
    if types.is_integer(arrow_type) or types.is_floating(arrow_type):
        return borrow_columns(arrow.chunked_array([column]) if isinstance(column, arrow.Array) else column)[0]
    if types.is_boolean(arrow_type):
        return _unpack_booleans(column)
    if as_labels and (types.is_decimal(arrow_type) or getattr(arrow_type, "tz", None)):
        return _read_arrow(column.dictionary_encode(), as_labels)
    if types.is_decimal(arrow_type) or types.is_null(arrow_type):
        rounded = column.cast(arrow.float64()).to_numpy(zero_copy_only=False)
        return make_object_array(column.to_pylist()) if may_lose_digits(rounded) else rounded
    chunks = [column] if isinstance(column, arrow.Array) else column.chunks
    if types.is_string(arrow_type) or types.is_large_string(arrow_type) or types.is_string_view(arrow_type):
        return _read_arrow_strings([chunk.cast(arrow.large_string()) for chunk in chunks if len(chunk)])
    if not types.is_dictionary(arrow_type):
        return column.to_numpy(zero_copy_only=False)
    # Only an ordered dictionary declares a level order; otherwise the order depends on the data.
    starts = accumulate(map(len, chunks), initial=0)
    return concatenate_categoricals(
        map(_read_arrow_dictionary, chunks, starts, strict=False), has_declared_order=arrow_type.ordered
    )


def _validate_codes(codes: NDArray[Any], n_levels: int, first_row: int = 0) -> NDArray[Any]:
    # Buffers that point into a message or a file may be unaligned.
    codes = codes if codes.flags.aligned else codes.copy()
    lowest, highest = find_code_range(codes)
    if highest >= n_levels or lowest < -1:
        row = int(((codes >= n_levels) | (codes < -1)).argmax())
        raise InvalidCodeError(
            f"row {first_row + row} has the code {codes[row]}, but there are {n_levels} categories"
        )
    return codes


def _read_arrow_dictionary(chunk: Any, first_row: int) -> tuple[NDArray[Any], Iterator[Any]]:
    indices = chunk.indices
    codes = (indices.cast("int64").fill_null(-1) if indices.null_count else indices).to_numpy()
    codes = codes if codes.dtype.kind == "i" else codes.astype(np.int64)
    return _validate_codes(codes, len(chunk.dictionary), first_row), _iterate_labels(
        chunk.dictionary, _list_arrow_values
    )


def _read_arrow_strings(chunks: list[Any]) -> CategoricalColumn:
    """The distinct strings of the chunks are merged in Arrow, so that only the levels become Python objects."""
    if not chunks:
        return concatenate_categoricals([])
    chunk_codes, chunk_levels = zip(*map(_factorize_arrow_strings, chunks), strict=True)
    codes, levels = chunk_codes[0], chunk_levels[0]
    if len(chunks) > 1:
        lookup, levels = _factorize_arrow_strings(sys.modules["pyarrow"].concat_arrays(chunk_levels))
        lookups = np.split(lookup, list(accumulate(map(len, chunk_levels[:-1]))))
        codes = np.concatenate(
            [
                remap_codes(part, np.r_[table, np.int32(-1)])
                for part, table in zip(chunk_codes, lookups, strict=True)
            ]
        )
    return _wrap_distinct_strings(codes, levels, levels.null_count, _list_arrow_values)


def _wrap_distinct_strings(
    codes: NDArray[Any], levels: Any, n_nulls: int, list_values: Callable[[Any], list[Any]]
) -> CategoricalColumn:
    if n_nulls:
        return concatenate_categoricals([(codes, _iterate_labels(levels, list_values))])
    labels = np.empty(len(levels), object)
    for start in range(0, len(levels), BATCH_ROWS):
        labels[start : start + BATCH_ROWS] = list_values(levels[start : start + BATCH_ROWS])
    return CategoricalColumn(codes.astype(select_code_dtype(len(labels)), copy=False), labels)


def _factorize_arrow_strings(chunk: Any) -> tuple[NDArray[np.int32], Any]:
    _, offsets, data = chunk.buffers()
    starts = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
    text = np.frombuffer(data or b"", np.uint8)
    codes, first_rows = factorize_strings(text, starts)
    if chunk.null_count:
        # A null slot may hold any bytes, so each level is read from a valid row, and is null if it has none.
        null_mask = _unpack_null_mask(chunk)
        if null_mask[first_rows].any():
            valid_rows = np.flatnonzero(~null_mask)
            first_rows[codes[valid_rows]] = valid_rows
        codes[null_mask] = -1
    return codes, chunk.take(first_rows)


def _iterate_labels(values: Any, list_values: Callable[[Any], list[Any]]) -> Iterator[Any]:
    """Convert `values` to Python objects in batches, between which Python can handle Ctrl-C."""
    for start in range(0, len(values), BATCH_ROWS):
        labels = list_values(values if len(values) <= BATCH_ROWS else values[start : start + BATCH_ROWS])
        has_datetimes = isinstance(next((label for label in labels if label is not None), None), dt.datetime)
        yield from map(_resolve_ambiguous_time, labels) if has_datetimes else labels


def _resolve_ambiguous_time(time: Any) -> Any:
    """Give a repeated local time its fixed UTC offset, since Python equates the two times within one zone."""
    if (
        time is None
        or time.tzinfo is None
        or time.replace(fold=0).utcoffset() == time.replace(fold=1).utcoffset()
    ):
        return time
    return time.astimezone(dt.timezone(time.utcoffset()))


def _list_arrow_values(array: Any) -> list[Any]:
    return list(array.to_pylist())


def _list_polars_values(series: Any) -> list[Any]:
    if getattr(series.dtype, "time_unit", None) != "ns" or not (series.dt.nanosecond() % 1000 > 0).any():
        return list(series.to_list())
    # `to_list` truncates to the microseconds of Python's datetime.
    pandas = import_optional_dependency("pandas", "A label with nanoseconds and a time zone")
    return [pandas.Timestamp(ticks, tz=series.dtype.time_zone) for ticks in series.to_physical()]


def _unpack_booleans(column: Any) -> NDArray[Any]:
    """Unpack a bit-packed Polars or Arrow boolean column to one byte per value."""
    values = np.asarray(column.fill_null(False))
    missing_mask = np.asarray(column.is_null())
    return np.ma.MaskedArray(values, missing_mask) if missing_mask.any() else values


def _unpack_null_mask(chunk: Any) -> NDArray[np.bool_]:
    """Unpack the validity bitmap to a mask that is True for nulls. NumPy is many times faster than Arrow."""
    bit_offset, end_byte = chunk.offset % 8, (chunk.offset + len(chunk) + 7) // 8
    validity_bytes = np.frombuffer(chunk.buffers()[0], np.uint8)[chunk.offset // 8 : end_byte]
    return np.unpackbits(~validity_bytes, bitorder="little").view(np.bool_)[
        bit_offset : bit_offset + len(chunk)
    ]


@lru_cache(maxsize=1)
def get_zero_copy_polars_dtypes() -> frozenset[type]:
    """The Polars dtypes that `ArrowColumn` supports."""
    polars = sys.modules["polars"]
    integers = [f"{prefix}{n_bits}" for prefix in ("Int", "UInt") for n_bits in (8, 16, 32, 64)]
    return frozenset(getattr(polars, name) for name in ("Float16", "Float32", "Float64", *integers))
