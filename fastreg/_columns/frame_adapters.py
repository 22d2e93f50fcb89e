"""Adapters that give access by name to the columns of a table from any supported library."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import REAL_KINDS, is_numeric_ndarray
from fastreg._columns.categorical import BATCH_ROWS, CategoricalColumn, make_object_array
from fastreg._columns.column_reader import Column, NumericColumn, read_categorical, read_column
from fastreg._columns.exact_numbers import EXACT_INTEGER_LIMIT
from fastreg._columns.series_adapters import get_pandas_array, get_zero_copy_polars_dtypes
from fastreg._columns.sparse import is_sparse
from fastreg._engine.arrow_import import borrow_columns
from fastreg._utils.optional_imports import (
    import_optional_dependency,
    is_library_instance,
    is_library_subclass,
)
lazy from fastreg._columns.name_suggestions import describe_alternatives

# Up to this many cells, copying a pandas DataFrame costs no more than creating a few Series.
_MAX_COPIED_CELLS = 1 << 15
# `dtypes` and `to_numpy` together cost as much as this many Series.
_MIN_COPIED_COLUMNS = 5
# `take` and `to_numpy` together cost as much as this many Series.
_MIN_TAKEN_COLUMNS = 14
# Copying or exporting a whole table is faster only if at least 1 in this many columns is used.
_MAX_COLUMNS_PER_USED_COLUMN = 4
_COPIED_DTYPES = frozenset(type(np.dtype(code)) for code in "?efd" + np.typecodes["AllInteger"])


class Frame:
    """Base class of the table adapters. Errors refer to the table as `argument_name`."""

    __slots__ = ("_positions", "argument_name", "n_rows", "names", "table")

    def __init__(self, table: Any, argument_name: str, names: tuple[str, ...], n_rows: int) -> None:
        self.table = table
        self.argument_name = argument_name
        self.names = names
        self.n_rows = n_rows
        self._positions = _map_names_to_positions(names)

    def get_native_column(self, position: int) -> Any:
        """The column at `position`, in the source library's own type."""
        raise NotImplementedError

    def get_matrix_views(self, names: tuple[str, ...]) -> list[NumericColumn] | None:
        """The columns `names` as 2-D views if the table is stored as one numeric matrix, otherwise None."""
        return None

    def select_columns(self, names: Sequence[str]) -> None:
        """Declare the columns that will be read. Call this before reading `n_rows`."""

    def get_pandas_indexes(self) -> list[tuple[str, Any]]:
        """An ``(argument_name, index)`` pair for each pandas index of the selected columns."""
        return []

    def get_column_position(self, name: str) -> int:
        """The position of the column `name`. Raises ValueError if it is absent or duplicated."""
        position = self._positions.get(name)
        if position is None:
            raise self.make_missing_column_error(name)
        if position < 0:
            raise ValueError(
                f"{self.argument_name} has more than one column named {name!r}; rename one of them"
            )
        return position

    def get_column_positions(self, names: tuple[str, ...]) -> Sequence[int]:
        if names == self.names and len(self._positions) == len(names):
            return range(len(names))
        return list(map(self.get_column_position, names))

    def make_missing_column_error(self, name: str) -> ValueError:
        """The ValueError for the absent column `name`, with the closest match or a list of the columns."""
        hint = describe_alternatives(name, self.names)
        return ValueError(f"{self.argument_name} has no column {name!r}; {hint}")

    def read_column(self, name: str) -> Column:
        """Read the column `name` as numeric, or as categorical if it holds text or categories."""
        column = self.get_native_column(self.get_column_position(name))
        if is_numeric_ndarray(column) and column.ndim == 1:
            return column
        return read_column(column, f"{self.argument_name} column {name!r}")

    def read_columns(self, names: tuple[str, ...]) -> list[Any]:
        """Read the columns `names` as matrix views if possible, otherwise one by one."""
        return self.get_matrix_views(names) or list(map(self.read_column, names))

    def read_categorical(self, name: str) -> CategoricalColumn:
        """Read the column `name` as categorical, whatever its dtype."""
        return read_categorical(
            self.get_native_column(self.get_column_position(name)), f"{self.argument_name} column {name!r}"
        )

    def to_pandas(self, name: str) -> Any:
        """A column as a pandas Series with the default index."""
        column = self.get_native_column(self.get_column_position(name))
        if is_library_instance(column, "pyarrow", "ChunkedArray", "Array") or is_library_instance(
            column, "polars", "Series"
        ):
            return column.to_pandas()
        pandas = import_optional_dependency("pandas", "A formula")
        return pandas.Series(column.array if isinstance(column, pandas.Series) else column, copy=True)


class PandasFrame(Frame):
    """Avoids creating a Series per column where possible, because a few Series cost more than a small fit."""

    __slots__ = ("_columns", "_keys", "_matrix")

    def __init__(self, table: Any, argument_name: str) -> None:
        names, self._keys = _list_columns(table.columns)
        Frame.__init__(self, table, argument_name, names, len(table.index))
        self._columns: dict[int, Any] = {}
        # A single column may be an extension array, whose dtype a conversion to NumPy would lose.
        self._matrix = _view_matrix(table, names, self.n_rows) if len(names) > 1 and self.n_rows else None

    def get_native_column(self, position: int) -> Any:
        if self._matrix is not None:
            return self._matrix[:, position]
        if (column := self._columns.get(position)) is None:
            series = self.table.iloc[:, position] if self._keys is None else self.table[self._keys[position]]
            column = self._columns[position] = get_pandas_array(series)
        return column

    def get_matrix_views(self, names: tuple[str, ...]) -> list[NumericColumn] | None:
        if (matrix := self._matrix) is None:
            return None
        if names == self.names and len(self._positions) == len(names):
            return [matrix]
        slices = _find_column_slices(self.names, names)
        return None if slices is None else [matrix[:, column_slice] for column_slice in slices]

    def select_columns(self, names: Sequence[str]) -> None:
        if self._matrix is None:
            self._prefetch_columns(names)

    def read_columns(self, names: tuple[str, ...]) -> list[Any]:
        if views := self.get_matrix_views(names):
            return views
        self._prefetch_columns(names)
        return list(map(self.read_column, names))

    def get_pandas_indexes(self) -> list[tuple[str, Any]]:
        return [(self.argument_name, self.table.index)]

    def _prefetch_columns(self, names: Sequence[str]) -> None:
        """Cache the numeric columns in `names` in their own dtypes, if the table is small enough to copy."""
        table, column_count = self.table, len(self.names)
        if (
            len(names) - len(self._columns)
            < max(_MIN_COPIED_COLUMNS, column_count // _MAX_COLUMNS_PER_USED_COLUMN)
            or self.n_rows * column_count > _MAX_COPIED_CELLS
        ):
            return
        dtypes = table.dtypes.tolist()
        is_numeric = [type(dtype) in _COPIED_DTYPES for dtype in dtypes]
        positions = [j for name in names if (j := self._positions.get(name, -1)) >= 0 and is_numeric[j]]
        if all(is_numeric):
            matrix = table.to_numpy(np.float64)
            columns = [matrix[:, j] for j in positions]
        elif self.n_rows == 1:
            cells = table.iat
            self._columns |= {j: np.array([cells[0, j]], dtypes[j]) for j in positions}
            return
        elif len(positions) >= _MIN_TAKEN_COLUMNS:
            columns = table.take(positions, axis=1).to_numpy(np.float64).T
        else:
            return
        for position, column in zip(positions, columns, strict=True):
            dtype = dtypes[position]
            # float64 may have rounded a 64-bit integer; `get_native_column` then reads the original.
            if dtype.kind == "f" or dtype.itemsize < 8 or np.abs(column).max(initial=0) < EXACT_INTEGER_LIMIT:
                self._columns[position] = column.astype(dtype, copy=False)


class PolarsFrame(Frame):
    __slots__ = ()

    def __init__(self, table: Any, argument_name: str) -> None:
        Frame.__init__(self, table, argument_name, tuple(table.columns), table.height)

    def get_native_column(self, position: int) -> Any:
        return self.table.to_series(position)

    def read_columns(self, names: tuple[str, ...]) -> list[Any]:
        # Exporting the whole DataFrame would make Polars rechunk the user's DataFrame in place.
        columns, dtypes, zero_copy_dtypes = (
            self.table.get_columns(),
            self.table.dtypes,
            get_zero_copy_polars_dtypes(),
        )
        return [
            borrow_columns(columns[j])[0]
            if type(dtypes[j]) in zero_copy_dtypes
            else self.read_column(self.names[j])
            for j in self.get_column_positions(names)
        ]


class ArrowFrame(Frame):
    __slots__ = ()

    def __init__(self, table: Any, argument_name: str) -> None:
        Frame.__init__(self, table, argument_name, tuple(table.schema.names), table.num_rows)

    def get_native_column(self, position: int) -> Any:
        return self.table.column(position)

    def read_columns(self, names: tuple[str, ...]) -> list[Any]:
        # Exporting the whole table has the lowest cost per column, but also exports every chunk of the unused
        # columns.
        if self.n_rows > BATCH_ROWS or _MAX_COLUMNS_PER_USED_COLUMN * len(names) < len(self.names):
            return Frame.read_columns(self, names)
        columns = borrow_columns(self.table)
        return [
            self.read_column(self.names[j]) if columns[j] is None else columns[j]
            for j in self.get_column_positions(names)
        ]


class MappingFrame(Frame):
    """A mapping of columns. Scalars are broadcast to all rows, so a mapping of only scalars is one row."""

    __slots__ = ("_selected_columns",)

    def __init__(self, table: Mapping[Any, Any], argument_name: str) -> None:
        Frame.__init__(self, list(table.values()), argument_name, tuple(map(str, table)), 1)
        self._selected_columns: dict[str, Any] = {}

    def select_columns(self, names: Sequence[str]) -> None:
        columns = {name: self.table[self.get_column_position(name)] for name in names or self.names}
        self._selected_columns = {name: column for name, column in columns.items() if not _is_scalar(column)}
        first_name = next(iter(self._selected_columns), None)
        self.n_rows = 1 if first_name is None else len(self._selected_columns[first_name])
        for name, column in self._selected_columns.items():
            if len(column) != self.n_rows:
                raise ValueError(
                    f"{self.argument_name} column {name!r} has {len(column)} rows, "
                    f"but {first_name!r} has {self.n_rows}"
                )

    def get_native_column(self, position: int) -> Any:
        column = self.table[position]
        if not _is_scalar(column):
            return column
        cell = make_object_array([column]) if isinstance(column, str | bytes) else np.array([column])
        return np.broadcast_to(cell, self.n_rows)

    def get_pandas_indexes(self) -> list[tuple[str, Any]]:
        used = self._selected_columns.items()
        return [
            (f"{self.argument_name} column {name!r}", c.index)
            for name, c in used
            if is_library_instance(c, "pandas", "Series")
        ]


def replace_column(frame: Frame, names: Sequence[str], replaced_name: str, column: Any) -> Frame:
    """The columns `names` of `frame`, with `column` in place of the one called `replaced_name`."""
    columns = {name: frame.get_native_column(frame.get_column_position(name)) for name in names}
    replaced = MappingFrame(columns | {replaced_name: column}, frame.argument_name)
    replaced.select_columns(names)
    return replaced


def as_frame(value: Any, argument_name: str) -> Frame | None:
    """Wrap `value` in the adapter for its type, or return None if it is not a table."""
    if (frame_class := _get_frame_class(value.__class__)) is not None:
        return frame_class(value, argument_name)
    if isinstance(value, np.ndarray):
        fields = value.dtype.names
        return MappingFrame({name: value[name] for name in fields}, argument_name) if fields else None
    if isinstance(value, Mapping) and not is_sparse(value):
        return MappingFrame(value, argument_name)
    if isinstance(value, list | tuple):
        if not value or not all(isinstance(record, Mapping) for record in value):
            return None
        keys = dict.fromkeys(key for record in value for key in record)
        return MappingFrame(
            {key: make_object_array(record.get(key) for record in value) for key in keys}, argument_name
        )
    if not hasattr(type(value), "columns"):
        return None
    narwhals = import_optional_dependency("narwhals", "A dataframe")
    table = narwhals.from_native(value, pass_through=True)
    if isinstance(table, narwhals.LazyFrame):
        raise TypeError(f"{argument_name} is a lazy {type(value).__name__}; collect it first")
    if not isinstance(table, narwhals.DataFrame):
        return None
    return (
        ArrowFrame(table.to_arrow(), argument_name)
        if table is not value
        else as_frame(table.to_native(), argument_name)
    )


@lru_cache(maxsize=256)
def _get_frame_class(table_type: type) -> type[PandasFrame | PolarsFrame | ArrowFrame] | None:
    if is_library_subclass(table_type, "pandas", ("DataFrame",)):
        return PandasFrame
    if is_library_subclass(table_type, "polars", ("DataFrame",)):
        return PolarsFrame
    return ArrowFrame if is_library_subclass(table_type, "pyarrow", ("Table", "RecordBatch")) else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


@lru_cache(maxsize=64)
def _map_names_to_positions(names: tuple[str, ...]) -> dict[str, int]:
    """Map each name to its position, or to -1 if it is duplicated."""
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        positions[name] = -1 if name in positions else position
    return positions


@lru_cache(maxsize=64)
def _find_column_slices(available_columns: tuple[str, ...], names: tuple[str, ...]) -> list[slice] | None:
    """The positions of `names` as slices of adjacent columns, or None if a name is absent or duplicated."""
    positions = _map_names_to_positions(available_columns)
    slices: list[slice] = []
    for name in names:
        if (position := positions.get(name, -1)) < 0:
            return None
        start = slices.pop().start if slices and slices[-1].stop == position else position
        slices.append(slice(start, position + 1))
    return slices


_last_matrix_names: tuple[str, ...] = ()


def _view_matrix(table: Any, names: tuple[str, ...], row_count: int) -> NDArray[Any] | None:
    """A view of a pandas DataFrame that is stored as one matrix of numbers, or None for any other.

    `__array__(copy=False)` fails quickly but succeeds slowly, and `values` does the reverse, because it
    copies. The column names of the last matrix predict which is faster; both give the same result.
    """
    global _last_matrix_names
    matrix: NDArray[Any]
    if names == _last_matrix_names:
        is_small = row_count * len(names) <= _MAX_COPIED_CELLS
        matrix = (table if is_small else table.iloc[:0]).values
        # Under copy-on-write, pandas returns a view as read-only and a copy as writeable.
        if matrix.flags.writeable:
            _last_matrix_names = ()
            return None
        if not is_small:
            matrix = table.values
    else:
        try:
            matrix = table.__array__(copy=False)
        except ValueError:
            return None
        _last_matrix_names = names
    return matrix if matrix.dtype.kind in REAL_KINDS else None


type _ColumnList = tuple[tuple[str, ...], list[Any] | None]
_last_index: tuple[Any, _ColumnList] = (None, ((), None))


def _list_columns(index: Any) -> _ColumnList:
    """The names in a pandas Index, and its keys if `table[key]`, which is faster than `iloc`, is unambiguous.

    An Index is immutable and slow to list, so the last result is cached.
    """
    global _last_index
    last = _last_index
    if last[0] is not index:
        keys = index.tolist()
        are_simple = set(map(type, keys)) <= {str, int}
        last = _last_index = (index, (tuple(map(str, keys)), keys if are_simple else None))
    return last[1]
