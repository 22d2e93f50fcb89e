"""Reading and validation of the auxiliary columns: y, weights, offset and keys."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.arrays import as_numeric_array, is_number, is_numeric_ndarray
from fastreg._columns.categorical import CategoricalColumn, make_object_array, remap_codes
from fastreg._columns.column_reader import (
    Column,
    NumericColumn,
    as_float64,
    as_single_array,
    has_large_integers,
    read_categorical,
    read_column,
)
from fastreg._columns.exact_numbers import EXACT_INTEGER_LIMIT, check_integer_rounding
from fastreg._columns.frame_adapters import Frame, as_frame
from fastreg._columns.series_adapters import is_series
from fastreg._columns.sparse import is_sparse, to_csr
from fastreg._design.column_blocks import find_kept_mask, make_missingness_part
from fastreg._design.key_columns import NO_KEYS, Keys, RawKey
from fastreg._engine.table import Table
from fastreg._formula.transforms import Basis
from fastreg._utils.optional_imports import is_library_instance
from fastreg._utils.validation import check_choice
lazy from fastreg._columns.index_levels import list_index_levels, read_index_level
lazy from fastreg._design.count_outcomes import convert_counts
lazy from fastreg._design.factors import Factor
lazy from fastreg._design.key_arguments import KeyReader
lazy from fastreg._design.option_expressions import evaluate_option, list_expression_columns


def collect_column_names(available_columns: Collection[str], y: Any, *other_arguments: Any) -> list[str]:
    """The columns that `y`, which may be a list of names, and the names or expressions `other_arguments` read."""
    names = [y] if isinstance(y, str) else [*y] if is_name_list(y) else []
    for value in other_arguments:
        if isinstance(value, str):
            names += (
                (value,) if value in available_columns else list_expression_columns(value, available_columns)
            )
    return names


def is_name_list(value: Any) -> bool:
    """Whether `value` is a list of column names."""
    return isinstance(value, (list, tuple)) and bool(value) and all(isinstance(item, str) for item in value)


def wrap_label_list(y: Any) -> Any:
    """Convert a list of text labels to an array, so that it is not taken for column names."""
    return make_object_array(y) if is_name_list(y) and len(y) > 1 else y


def make_default_target_names(n_targets: int) -> tuple[str, ...]:
    """The default names of `n_targets` unnamed outcomes."""
    return ("y",) if n_targets == 1 else tuple(f"y{k}" for k in range(n_targets))


def check_row_count(argument_name: str, n_rows: int, expected: int) -> None:
    """Raise ValueError unless the argument's `n_rows` equals `expected`, the row count of X."""
    if n_rows != expected:
        raise ValueError(f"{argument_name} has {n_rows} rows, but X has {expected}")


def check_target_names(names: tuple[str, ...], expected: tuple[str, ...]) -> None:
    """Raise ValueError if `names` and `expected` overlap only partly.

    Equal sets are matched by name and disjoint sets by position. With a partial overlap, matching by position
    could pair the wrong outcomes.
    """
    if set(names) != set(expected) and set(names) & set(expected):
        raise ValueError(
            f"y has the columns {', '.join(map(repr, names))}, but before it had "
            f"{', '.join(map(repr, expected))}; give the same outcomes"
        )


def check_indexes_equal(pandas_indexes: list[tuple[str, Any]]) -> None:
    """Raise ValueError unless all the ``(argument_name, index)`` pairs have equal pandas indexes."""
    for argument_name, index in pandas_indexes[1:]:
        first_argument_name, first_index = pandas_indexes[0]
        if index is not first_index and not index.equals(first_index):
            raise ValueError(
                f"the pandas index of {argument_name} differs from that of {first_argument_name}, "
                "so their rows may not match; align them with reindex(), or use to_numpy() to match rows "
                "by position"
            )


def _convert_scalar_offset(offset: Any) -> Any:
    if abs(number := float(offset)) >= EXACT_INTEGER_LIMIT:
        return as_numeric_array([offset], "offset")[0]
    return number


def _convert_numeric_levels(codes: NDArray[Any], levels: list[Any], argument_name: str) -> NDArray[Any]:
    """The number that each code stands for, with every digit of a 64-bit integer."""
    numbers = as_numeric_array(make_object_array([*levels, None]), argument_name)
    if numbers.dtype.kind == "f":
        return remap_codes(codes, numbers)
    return np.ma.MaskedArray(remap_codes(codes, np.ma.getdata(numbers)), codes < 0)


class AuxiliaryColumns:
    """The y, weights, offset and keys of a call whose X has `n_rows`. Strings name columns of `frame`.

    With `has_class_outcome`, y is read as `labels`, and its target only marks the missing rows.
    """

    __slots__ = (
        "drop_missing", "frame", "has_class_outcome", "is_single_target", "keys", "labels", "n_rows", "offset",
        "pandas_indexes", "target_names", "targets", "weights",
    )  # fmt: skip

    def __init__(
        self, n_rows: int, frame: Frame | None, pandas_indexes: list[tuple[str, Any]], missing: str,
        has_class_outcome: bool = False,
    ) -> None:  # fmt: skip
        check_choice(missing, "missing", ("raise", "drop"))
        self.n_rows = n_rows
        self.frame = frame
        self.pandas_indexes = pandas_indexes
        self.drop_missing = missing == "drop"
        self.has_class_outcome = has_class_outcome
        self.labels: CategoricalColumn | None = None
        self.targets: list[NumericColumn] = []
        self.target_names: tuple[str, ...] = ()
        self.is_single_target = True
        self.weights: NumericColumn | None = None
        self.offset: NumericColumn | None = None
        self.keys: Keys[RawKey] = NO_KEYS

    def read_arguments(
        self, y: Any, weights: Any, offset: Any, clusters: Any, time: Any = None, absorb: Any = None
    ) -> None:
        """Read and validate each argument that is not None."""
        if y is not None:
            self._read_targets(y)
            if not self.target_names:
                raise ValueError("y has no columns")
        if weights is not None:
            self.weights = self._read_numeric_column(weights, "weights")
        if offset is not None:
            if type(offset) is np.ndarray and offset.ndim == 0:
                offset = offset.item()
            is_scalar = type(offset) is not np.ndarray and is_number(offset)
            self.offset = (
                np.broadcast_to(_convert_scalar_offset(offset), self.n_rows)
                if is_scalar
                else self._read_numeric_column(offset, "offset")
            )
        if clusters is not None or time is not None or absorb is not None:
            reader = KeyReader(self.frame, self.n_rows, self._resolve_column)
            self.keys = reader.read_keys(absorb, clusters, time)
        if len(self.pandas_indexes) > 1:
            check_indexes_equal(self.pandas_indexes)

    def add_factor(self, factor: Factor, value: Column | Basis) -> None:
        """Add the `value` of an outcome or an ``offset()`` of a formula."""
        function_name = factor.expression and factor.expression.function_name
        if function_name == "offset":
            if isinstance(value, CategoricalColumn | Basis):
                raise TypeError(f"{factor.name} must be one column of numbers")
            self.offset = value if self.offset is None else as_float64(self.offset) + as_float64(value)
        elif function_name == "cbind" and isinstance(value, Basis):
            proportions, trials = convert_counts(factor.name, value.matrix)
            self.weights = trials if self.weights is None else as_float64(self.weights) * trials
            self.add_target(factor.name, proportions)
        else:
            self.add_target(factor.name, value)

    def add_target(self, name: str, value: Column | Basis) -> None:
        """Append `value` as the outcome `name`."""
        if self.has_class_outcome and not isinstance(value, Basis):
            value = self._store_labels(name, value)
        elif isinstance(value, CategoricalColumn):
            levels = value.list_levels()
            if not all(map(is_number, levels)):
                raise TypeError(
                    f"the outcome {name!r} holds text or categories; make it numbers or booleans, "
                    f"as I({name} == {levels[-1]!r}) does in a formula, or use glm with family='multinomial'"
                )
            value = _convert_numeric_levels(value.codes, levels, f"the outcome {name!r}")
        if isinstance(value, Basis):
            raise ValueError(f"the outcome {name} must be one column")
        check_row_count("y", len(value), self.n_rows)
        self.targets.append(value)
        self.target_names += (name,)
        self.is_single_target = len(self.targets) == 1

    def _store_labels(self, name: str, value: Column) -> NumericColumn:
        if self.labels is not None:
            raise ValueError(
                f"family='multinomial' takes one column of labels, not {self.target_names[0]!r} and {name!r}; "
                "give counts as one row for each class, with frequency weights"
            )
        if not isinstance(value, CategoricalColumn):
            value = read_categorical(as_single_array(value), "y")
        self.labels = value
        return np.ma.MaskedArray(value.codes, value.codes < 0) if value.has_missing() else value.codes

    def read_outcome(self, frame: Frame, name: str) -> Column:
        return frame.read_categorical(name) if self.has_class_outcome else frame.read_column(name)

    def find_kept_mask(self, values: list[Column | Basis]) -> NDArray[np.bool_] | None:
        """A mask of the rows that are kept when X has the columns `values`, or None if all are kept."""
        if not self.drop_missing:
            return find_kept_mask(self.n_rows, (), self.weights, False)
        columns = [*values, *self.targets, self.offset, *self._list_incomplete_key_parts()]
        return find_kept_mask(
            self.n_rows, [make_missingness_part(c) for c in columns if c is not None], self.weights, True
        )

    def build_table(self, parts: list[Any]) -> Table:
        """Build the `Table` of the X `parts` and these auxiliary columns."""
        if self.drop_missing and self.keys is not NO_KEYS:
            parts = [*parts, *map(make_missingness_part, self._list_incomplete_key_parts())]
        table = Table(self.n_rows, parts, self.targets, self.weights, self.offset, self.drop_missing)
        if (
            self.offset is not None
            and self.targets
            and any(map(has_large_integers, (*self.targets, self.offset)))
        ):
            self._check_offset_rounding(table.compute_active_mask())
        return table

    def _list_incomplete_key_parts(self) -> list[CategoricalColumn]:
        parts = dict.fromkeys(part for _, key in self.keys.list_with_roles() for part in key.parts)
        return [part for part in parts if part.has_missing()]

    def _check_offset_rounding(self, kept_mask: NDArray[np.bool_]) -> None:
        """The kernels convert y and the offset to float64 before they subtract them, without a shift."""
        assert self.offset is not None
        offset = as_single_array(self.offset)[kept_mask]
        for target in self.targets:
            for y in np.atleast_2d(as_single_array(target)[kept_mask].T):
                differences = as_float64(y) - as_float64(offset)
                check_integer_rounding(y, "y", "when the offset is subtracted", differences)
                check_integer_rounding(offset, "offset", "when it is subtracted from y", differences)

    def _read_labels(self, y: Any) -> None:
        if self.frame is not None and is_name_list(y) and y[0] in self.frame.names:
            y = y[0]
        column = self._resolve_column(y, "y")
        name = y if isinstance(y, str) else getattr(column, "name", None)
        self.add_target("y" if name is None or name == "" else str(name), read_categorical(column, "y"))

    def _read_targets(self, y: Any) -> None:
        if self.has_class_outcome:
            self._read_labels(y)
            return
        if not is_numeric_ndarray(y):
            if self._read_named_targets(y):
                return
            y = as_numeric_array(to_csr(y, "y").toarray().reshape(y.shape) if is_sparse(y) else y, "y")
        check_row_count("y", len(y), self.n_rows)
        self.targets, self.is_single_target = [y], y.ndim == 1
        self.target_names = ("y",) if self.is_single_target else make_default_target_names(y.shape[1])

    def _read_named_targets(self, y: Any) -> bool:
        """Read `y` if it is a column name, a list of names, a series or a table; return whether it was."""
        if isinstance(y, str) or (self.frame is not None and is_name_list(y) and y[0] in self.frame.names):
            for name in [y] if isinstance(y, str) else y:
                self.add_target(name, read_column(self._resolve_column(name, "y"), f"y column {name!r}"))
        elif is_series(y):
            name = getattr(y, "name", None)
            column = read_column(self._resolve_column(y, "y"), "y")
            self.add_target("y" if name is None or name == "" else str(name), column)
        elif (frame := as_frame(y, "y")) is not None:
            frame.select_columns(frame.names)
            self.pandas_indexes += frame.get_pandas_indexes()
            for name in frame.names:
                self.add_target(name, frame.read_column(name))
            self.is_single_target = False
        else:
            return False
        return True

    def _read_numeric_column(self, value: Any, argument_name: str) -> NumericColumn:
        if not (is_numeric_ndarray(value) and value.ndim == 1):
            value = read_column(self._resolve_column(value, argument_name), argument_name)
            if isinstance(value, CategoricalColumn):
                raise TypeError(f"{argument_name} must hold real numbers, not text or categories")
        check_row_count(argument_name, len(value), self.n_rows)
        return value

    def _resolve_column(self, value: Any, argument_name: str) -> Any:
        """Resolve a name, an expression or a one-column table to its column; return any other `value`."""
        if is_numeric_ndarray(value):
            return value
        if isinstance(value, str):
            if self.frame is None:
                raise TypeError(f"{argument_name}={value!r} is a column name, which needs the table as data=")
            if argument_name != "y" and value not in self.frame.names:
                if value in list_index_levels(self.frame.table):
                    return read_index_level(self.frame.table, value)
                return evaluate_option(value, self.frame, argument_name)
            return self.frame.get_native_column(self.frame.get_column_position(value))
        if is_library_instance(value, "pandas", "Series"):
            self.pandas_indexes.append((argument_name, value.index))
        elif (frame := as_frame(value, argument_name)) is not None:
            if len(frame.names) != 1:
                raise ValueError(f"{argument_name} must be one column, but it has {len(frame.names)}")
            frame.select_columns(frame.names)
            self.pandas_indexes += frame.get_pandas_indexes()
            return frame.get_native_column(0)
        return value
