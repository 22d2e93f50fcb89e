"""Loading of the columns that an expression reads, and the column types on which its meaning depends."""

import ast
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._columns.categorical import CategoricalColumn, is_masked, make_object_array, remap_codes
from fastreg._columns.column_reader import as_float64, as_single_array
from fastreg._columns.frame_adapters import Frame
from fastreg._formula.arithmetic import EXACT_INTEGER_LIMIT, find_max_magnitude, is_binary, is_whole
from fastreg._formula.comparisons import EQUALITY_FUNCTIONS, ORDERING_FUNCTIONS, rank_levels
from fastreg._formula.dates import convert_dates, find_date_type, is_date_type
from fastreg._formula.expression_syntax import OPERATORS, list_names

# A name from TYPE_NAMES, a type from `find_date_type`, or the levels of an ordered category in ascending order.
type ColumnType = str | tuple[Any, ...]

NARROW_FLOAT_TYPES = ("float16", "float32")
UNSIGNED_TYPES = ("uint8", "uint16", "uint32", "uint64")
TYPE_NAMES = ("bool", "int", *UNSIGNED_TYPES, *NARROW_FLOAT_TYPES)


class _ColumnUses(NamedTuple):
    """The names under ``~``, under any bitwise operator, in any comparison and in an ordering comparison."""

    inverted: set[str]
    bitwise: set[str]
    compared: set[str]
    ordered: set[str]
    # The names that occur only as whole operands of comparison operators, and so may be dates.
    only_compared: set[str]


@dataclass(slots=True)
class ColumnValues:
    """The `values` of each column: pandas Series if `as_series`, otherwise arrays.

    `types` has the types that the meaning of the expression depends on. A fit stores them, so that new rows
    have the same meaning even if they are Python scalars. `missing_masks` has the missing rows of categorical
    arrays, which hold a placeholder there.
    """

    n_rows: int
    as_series: bool
    types: dict[str, ColumnType]
    values: dict[str, Any] = field(default_factory=dict)
    integer_names: set[str] = field(default_factory=set)
    unordered_names: set[str] = field(default_factory=set)
    missing_masks: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    has_missing: bool = False
    infinite_mask: Any = np.False_

    def take_rows(self, rows: NDArray[np.intp]) -> ColumnValues:
        """The `rows` as a table of their own."""
        values = {
            name: pandas.Series(value.array.take(rows), dtype=value.dtype, name=value.name, copy=False)
            if self.as_series
            else value[rows]
            for name, value in self.values.items()
        }
        missing_masks = {name: mask[rows] for name, mask in self.missing_masks.items()}
        return replace(
            self, n_rows=len(rows), values=values, missing_masks=missing_masks, infinite_mask=np.False_
        )

    def cast_to_integer_dtypes(self) -> ColumnValues:
        """A copy whose integer Series have integer dtypes."""
        values = dict(self.values)
        for name in self.integer_names:
            series = values[name]
            dtype = "UInt64" if series.max() > np.iinfo(np.int64).max else "Int64"
            values[name] = series.astype(dtype if series.hasnans else dtype.lower())
        return replace(self, values=values)

    def get_common_type(self, node: ast.AST) -> ColumnType | None:
        """The entry of `types` that all the columns in `node` share, or None."""
        if not self.types:
            return None
        types = {self.types.get(name) for name in list_names(node) & self.values.keys()}
        return types.pop() if len(types) == 1 else None


class ColumnLoader:
    """Reads columns of `frame`, widened so that arithmetic neither overflows nor rounds early.

    `fitted_types` is None for the training data, whose types are then recorded. `as_labels` keeps integer
    dtypes, for the labels of ``C(...)``. With `is_legacy`, integers are ordinary floats.
    """

    def __init__(
        self, frame: Frame, tree: ast.expr, fitted_types: dict[str, ColumnType] | None, *, as_series: bool,
        as_labels: bool, is_legacy: bool,
    ) -> None:  # fmt: skip
        self.frame, self.uses, self.is_training = frame, _find_column_uses(tree), fitted_types is None
        self.as_labels, self.is_legacy = as_labels, is_legacy
        self.columns = ColumnValues(frame.n_rows, as_series, dict(fitted_types or {}))

    def load_columns(self, names: tuple[str, ...]) -> ColumnValues:
        load = self._load_series if self.columns.as_series else self._load_array
        types = self.columns.types
        self.columns.values = {
            name: self._load_dates(name) if is_date_type(types.get(name)) else load(name) for name in names
        }
        return self.columns

    def _record_date_type(self, name: str) -> bool:
        """Return whether the column `name` holds dates that the expression only compares."""
        if self.is_legacy or name not in self.uses.only_compared:
            return False
        if date_type := find_date_type(self.frame.to_pandas(name)):
            self.columns.types[name] = date_type
        return date_type is not None

    def _load_dates(self, name: str) -> Any:
        dates = convert_dates(self.frame.to_pandas(name), str(self.columns.types[name]), f"column {name!r}")
        self.columns.has_missing |= bool(np.isnat(dates).any())
        return pandas.Series(dates, name=name) if self.columns.as_series else dates

    def _load_series(self, name: str) -> Any:
        series = self.frame.to_pandas(name)
        self.columns.has_missing |= series.hasnans
        dtype, types = series.dtype, self.columns.types
        if self.is_legacy:
            if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
                return series.astype(np.int64 if self.as_labels and dtype.kind != "f" else np.float64)
            return series
        if dtype.kind in "iuf" or (dtype.kind == "b" and types.get(name, "bool") != "bool"):
            # `to_pandas` rounds a Polars or Arrow integer column with nulls to float64.
            column = self.frame.read_column(name)
            assert not isinstance(column, CategoricalColumn)
            values = self._convert_numbers(name, as_single_array(column))
            if values.dtype.kind in "iu" and not self.as_labels:
                # User code cannot overflow Python integers.
                values = values.astype(object)
            return pandas.Series(values, name=series.name, copy=True)
        if dtype.kind in "MO" and self._record_date_type(name):
            return self._load_dates(name)
        if self.is_training and name in self.uses.inverted and dtype.kind == "b":
            types[name] = "bool"
        if self.is_training and name in self.uses.ordered and getattr(dtype, "ordered", False):
            self._record_order(name, dtype.categories.tolist())
        if isinstance(order := types.get(name), tuple):
            codes = np.nan_to_num(rank_levels(series, order), nan=-1).astype(np.intp)
            return pandas.Series(pandas.Categorical.from_codes(codes, list(order), True), name=series.name)
        return series

    def _load_array(self, name: str) -> Any:
        try:
            column, columns = self.frame.read_column(name), self.columns
        except TypeError:
            if not self._record_date_type(name):
                raise
            return self._load_dates(name)
        if not isinstance(column, CategoricalColumn):
            return self._convert_numbers(name, as_single_array(column))
        columns.missing_masks[name] = column.codes < 0
        columns.has_missing |= bool(columns.missing_masks[name].any())
        if self.is_training and column.has_declared_order and name in self.uses.ordered:
            native = self.frame.get_native_column(self.frame.get_column_position(name))
            if getattr(getattr(native, "dtype", None), "ordered", True):
                self._record_order(name, column.list_levels())
            elif column.levels.dtype == object:
                columns.unordered_names.add(name)
        # Missing rows get a valid level as a placeholder, so that comparisons do not raise.
        if isinstance(order := columns.types.get(name), tuple):
            return remap_codes(column.codes, make_object_array([*column.list_levels(), order[0]]))
        placeholder = column.levels[:1] if len(column.levels) else np.array([""], object)
        return remap_codes(column.codes, np.concatenate([column.levels, placeholder]))

    def _record_order(self, name: str, levels: list[Any]) -> None:
        """Ascending numbers need no stored order, and can be compared with a number that is no level."""
        if not all(isinstance(level, int | float) for level in levels) or levels != sorted(levels):
            self.columns.types[name] = tuple(levels)

    def _convert_numbers(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        columns, kind = self.columns, array.dtype.kind
        has_nulls = is_masked(array) and np.ma.is_masked(array)
        if self.is_legacy and kind != "f" and self.as_labels and not has_nulls:
            return np.asarray(array, np.int64)
        values = as_float64(array).view()
        values.flags.writeable = False
        if not np.isfinite(values).all():
            columns.has_missing = True
            if not columns.as_series:
                columns.infinite_mask = columns.infinite_mask | np.isinf(values)
        if self.is_legacy:
            return values
        self._record_numeric_type(name, array.dtype, values)
        fitted_type = columns.types.get(name)
        if fitted_type in ("int", *UNSIGNED_TYPES) and kind not in "iu":
            if is_whole(values) and find_max_magnitude(values) < EXACT_INTEGER_LIMIT:
                columns.integer_names.add(name)
        elif kind in "iu" and fitted_type != "bool":
            columns.integer_names.add(name)
            if array.itemsize == 8 and find_max_magnitude(values) >= EXACT_INTEGER_LIMIT:
                integers = np.asarray(array)
                return np.where(np.isnan(values), np.nan, integers.astype(object)) if has_nulls else integers
        is_label = self.as_labels and kind != "f" and not has_nulls
        if is_label and fitted_type == "bool":
            return values.astype(np.bool_) if is_binary(values) else values
        return np.asarray(array, np.int64) if is_label else values

    def _record_numeric_type(self, name: str, dtype: np.dtype[Any], values: NDArray[np.float64]) -> None:
        types = self.columns.types
        if name in self.uses.compared and dtype.kind == "f" and dtype.itemsize < 8:
            types.setdefault(name, dtype.name)
        elif not self.is_training:
            return
        elif name in self.uses.bitwise and dtype.kind in "iu":
            types[name] = dtype.name if dtype.kind == "u" and name in self.uses.inverted else "int"
        elif name in self.uses.inverted and is_binary(values) and not np.isnan(values).all():
            types[name] = "bool"


@lru_cache(maxsize=1024)
def _find_column_uses(tree: ast.expr) -> _ColumnUses:
    comparisons = [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    operands = {
        operand
        for node in comparisons
        if all(type(op) in OPERATORS for op in node.ops)
        for operand in (node.left, *node.comparators)
    }
    other_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in operands}
    uses = _ColumnUses(set(), set(), set(), set(), list_names(tree) - other_names)
    for node in ast.walk(tree):
        match node:
            case ast.UnaryOp(ast.Invert()):
                uses.inverted.update(_list_uncompared_names(node))
                uses.bitwise.update(uses.inverted)
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                uses.bitwise.update(_list_uncompared_names(node))
            case ast.Compare(ops=ops):
                uses.compared.update(list_names(node))
                if not all(isinstance(op, ast.Eq | ast.NotEq) for op in ops):
                    uses.ordered.update(list_names(node))
            case ast.Call(ast.Attribute(attr=name)) if name in EQUALITY_FUNCTIONS | ORDERING_FUNCTIONS:
                uses.compared.update(list_names(node))
                if name in ORDERING_FUNCTIONS:
                    uses.ordered.update(list_names(node))
            case ast.Attribute(receiver, "cat"):
                uses.ordered.update(list_names(receiver))
    return uses


def _list_uncompared_names(node: ast.AST) -> set[str]:
    """The names in `node` whose values reach it, rather than only the result of a predicate."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Compare() | ast.Call(ast.Attribute(attr="isin" | "isnan")):
            return set()
    return set().union(*map(_list_uncompared_names, ast.iter_child_nodes(node)))
