"""Detection of expressions in which one row's value depends on other rows.

Operators, ufuncs and the listed pandas methods are row-wise by construction, and the listed lags and
cumulative methods are not. Any other code is evaluated again on rearrangements and subsets of all the rows.
"""

import ast
from collections.abc import Iterator
from enum import Flag
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._formula.column_values import ColumnValues
from fastreg._formula.comparisons import EQUALITY_FUNCTIONS, ORDERING_FUNCTIONS
from fastreg._formula.expression_syntax import OPERATORS, find_calls, get_dotted_name, is_allowlisted_call
from fastreg._formula.transforms import ELEMENTWISE_FUNCTIONS, STATEFUL_TRANSFORMS, Basis, as_basis
from fastreg._formula.tree_evaluator import CUMULATIVE_METHODS, LAG_METHODS, TreeEvaluator

type _Rows = NDArray[np.intp]

_ROW_WISE_METHODS = (EQUALITY_FUNCTIONS | ORDERING_FUNCTIONS) | {
    "abs", "add", "apply", "astype", "clip", "div", "fillna", "floordiv", "isna", "isnull", "map", "mask",
    "mod", "mul", "notna", "notnull", "pow", "replace", "round", "sub", "to_numpy", "truediv", "where",
}  # fmt: skip
# These look each row up in their whole argument, which therefore must not be a column.
_LOOKUP_METHODS = frozenset({"apply", "isin", "map", "replace"})
# The keywords, and the methods of `str` and `dt`, that involve other rows.
_POOLING_KEYWORDS = frozenset({"limit", "by_row", "ambiguous"})
_POOLING_ACCESSOR_METHODS = frozenset({"cat", "get_dummies", "extractall"})
_BACKWARD_METHODS = frozenset({"shift", "diff", "pct_change", "cumsum", "cumprod", "cummax", "cummin"})
_WINDOW_STATISTICS = frozenset({"mean", "sum", "min", "max", "median", "std", "var"})
_NAN_PROPAGATING_FUNCTIONS = (ELEMENTWISE_FUNCTIONS.keys() | STATEFUL_TRANSFORMS.keys()) - {
    "np.isnan", "np.nan_to_num", "np.where",
}  # fmt: skip
# The number of evenly spaced rows that are evaluated alone, in addition to the extreme and missing ones.
_N_SINGLE_ROWS = 12
# Fewer rows are also repeated to this count, which exposes lags that are longer than the table.
_MIN_REPEATED_ROWS = 4096
# Vectorised code may round differently on other rows. Differences within this many units in the last place,
# or within sqrt(epsilon) times the mean absolute deviation, are not row dependence.
_ROUNDING_ULPS = 64


class RowDependence(Flag):
    """How the value in a row depends on other rows, given the fitted state."""

    NONE = 0
    OTHER_ROWS = 1
    ROW_ORDER = 2
    LATER_ROWS = 4
    # Some consecutive rows get different values on their own. A plain lag only gets missing values.
    UNBOUNDED = 8


_POOLED = RowDependence.OTHER_ROWS | RowDependence.LATER_ROWS | RowDependence.UNBOUNDED


def detect_row_dependence(evaluator: TreeEvaluator) -> RowDependence:
    """Classify the tree that `evaluator` has evaluated."""
    tree = evaluator.program.tree
    if not (evaluator.columns.as_series or _calls_isin(tree)) or _is_row_wise(evaluator, tree):
        return RowDependence.NONE
    methods = list_sequence_methods(evaluator, tree)
    dependence = RowDependence.OTHER_ROWS | RowDependence.ROW_ORDER
    if methods & CUMULATIVE_METHODS:
        dependence |= RowDependence.UNBOUNDED
    if _reads_only_earlier_rows(evaluator, tree):
        return dependence
    trial = _Trial(evaluator)
    if not methods and trial.matches(trial.make_permutation()):
        is_row_wise = all(map(trial.matches, trial.iterate_subsets())) and trial.matches_with_new_values()
        return RowDependence.NONE if is_row_wise else _POOLED
    if not all(map(trial.matches, trial.iterate_prefixes())):
        dependence |= RowDependence.LATER_ROWS
    if not all(trial.matches(rows, True) for rows in trial.iterate_slices()):
        dependence |= RowDependence.UNBOUNDED
    return dependence


def hash_rows(columns: ColumnValues, n_ordered_rows: int | None) -> int:
    """A hash of the first `n_ordered_rows` in their order, or if that is None of all the rows in any order."""
    rows = pandas.DataFrame({name: getattr(value, "array", value) for name, value in columns.values.items()})
    return int(pandas.util.hash_pandas_object(rows[:n_ordered_rows], index=n_ordered_rows is not None).sum())


def list_sequence_methods(evaluator: TreeEvaluator, tree: ast.AST) -> set[str]:
    """The lags and cumulative methods that `tree` applies to columns, except inside nested aggregates."""
    methods = set()
    if evaluator.is_lag_call(tree) and evaluator.reads_column(tree):
        methods.add("shift")
    elif isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute) and evaluator.reads_column(tree):
        methods |= {tree.func.attr} & (LAG_METHODS | CUMULATIVE_METHODS)
    for child in ast.iter_child_nodes(tree):
        if not evaluator.is_aggregate(child):
            methods |= list_sequence_methods(evaluator, child)
    return methods


def list_row_wise_operands(evaluator: TreeEvaluator, node: ast.AST) -> list[ast.expr] | None:
    """The operands of `node` if its own operation is known to be row-wise, otherwise None."""
    match node:
        case ast.Name():
            return []
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return [operand]
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return [left, right]
        case ast.Compare(left, ops, rights) if all(type(op) in OPERATORS for op in ops):
            return [left, *rights]
        case ast.Attribute(ast.Attribute(receiver, "dt")) | ast.Attribute(receiver, "values"):
            return [receiver]
        case ast.Subscript(ast.Attribute(receiver, "str"), index):
            return [receiver, index]
        case ast.Call():
            return _list_call_operands(evaluator, node)
    return None


def _list_call_operands(evaluator: TreeEvaluator, call: ast.Call) -> list[ast.expr] | None:
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    function = ELEMENTWISE_FUNCTIONS.get(
        str(get_dotted_name(call.func)), evaluator.node_values.get(call.func)
    )
    if function is np.isin:
        return operands if _are_constant(evaluator, operands[1:]) else None
    if is_allowlisted_call(call) or (
        isinstance(function, np.ufunc | np.vectorize) and not function.signature
    ):
        return operands
    if any(keyword.arg in _POOLING_KEYWORDS for keyword in call.keywords):
        return None
    match call.func:
        case ast.Attribute(ast.Attribute(receiver, "str" | "dt"), method):
            return None if method in _POOLING_ACCESSOR_METHODS else [receiver, *operands]
        case ast.Attribute(receiver, method) if method in _ROW_WISE_METHODS:
            is_column = isinstance(evaluator.node_values.get(receiver), pandas.Series | np.ndarray)
            # apply("cumsum") calls the method of that name on the whole column.
            if method == "apply" and not (operands and callable(evaluator.node_values.get(operands[0]))):
                return None
            if is_column and (method not in _LOOKUP_METHODS or _are_constant(evaluator, operands)):
                return [receiver, *operands]
    return None


def _are_constant(evaluator: TreeEvaluator, nodes: list[ast.expr]) -> bool:
    return all(evaluator.is_aggregate(node) or not evaluator.reads_column(node) for node in nodes)


def _is_row_wise(evaluator: TreeEvaluator, node: ast.expr) -> bool:
    if _are_constant(evaluator, [node]):
        return not evaluator.propagator.has_value_per_row(node)
    operands = list_row_wise_operands(evaluator, node)
    return operands is not None and all(_is_row_wise(evaluator, operand) for operand in operands)


def _reads_only_earlier_rows(evaluator: TreeEvaluator, node: ast.expr) -> bool:
    """Whether `node` is known to be arithmetic on lags and running totals that fills no missing value."""
    if _is_row_wise(evaluator, node):
        return True
    operands: list[ast.expr] | None = None
    periods: list[ast.expr] = []
    match node:
        case ast.Call(_, [receiver, *periods], []) if evaluator.is_lag_call(node):
            operands = [receiver]
        case ast.Call(
            ast.Attribute(ast.Call(ast.Attribute(receiver, "rolling"), [period], []), method), [], []
        ) if method in _WINDOW_STATISTICS:
            operands, periods = [receiver], [period]
        case ast.Call(ast.Attribute(receiver, method), periods, []) if method in _BACKWARD_METHODS:
            operands = [receiver]
        case ast.Call(function) if get_dotted_name(function) not in _NAN_PROPAGATING_FUNCTIONS:
            pass
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
            pass
        case _:
            operands = list_row_wise_operands(evaluator, node)
    return (
        operands is not None
        and all(type(value := evaluator.node_values.get(period)) is int and value > 0 for period in periods)
        and all(_reads_only_earlier_rows(evaluator, operand) for operand in operands)
    )


@lru_cache(maxsize=1024)
def _calls_isin(tree: ast.expr) -> bool:
    """``np.isin`` is the only allowlisted function that can read other rows."""
    return any(get_dotted_name(call.func) == "np.isin" for call in find_calls(tree))


class _Trial:
    """Compares the values that `evaluator` has computed with those of the same rows in other tables."""

    def __init__(self, evaluator: TreeEvaluator) -> None:
        self.evaluator, self.n_rows = evaluator, evaluator.columns.n_rows
        self.expected = _read_result(evaluator)
        self.relative_tolerance = self.absolute_tolerance = 0.0
        if self.expected.dtype.kind == "f":
            epsilon = float(np.finfo(self.expected.dtype).eps)
            self.relative_tolerance = _ROUNDING_ULPS * epsilon
            if (finite := self.expected[np.isfinite(self.expected)].astype(np.float64)).size:
                self.absolute_tolerance = epsilon**0.5 * float(np.abs(finite - finite.mean()).mean())
        self.sort_keys = [_make_sort_key(column) for column in evaluator.columns.values.values()]

    def matches(self, rows: _Rows, allows_missing: bool = False) -> bool:
        """Whether `rows` alone keep their values or, with `allows_missing`, become missing."""
        return not len(rows) or self._compare(self.evaluator.take_rows(rows), rows, allows_missing)

    def matches_with_new_values(self) -> bool:
        """Whether the first row keeps its value beside a row that differs in every constant numeric column.

        No subset changes the mean or the range of such a column, which is common in a chunk of sorted rows.
        """
        if not self.n_rows:
            return True
        evaluator = self.evaluator.take_rows(np.zeros(2, np.intp))
        for (name, column), key in zip(evaluator.columns.values.items(), self.sort_keys, strict=True):
            if column.dtype.kind in "iuf" and np.fmin.reduce(key) == np.fmax.reduce(key):
                evaluator.namespace[name] = column + np.array([0, 1], column.dtype)
        return self._compare(evaluator, np.zeros(1, np.intp), False)

    def make_permutation(self) -> _Rows:
        rows = np.random.default_rng(0).permutation(self.n_rows)
        return rows if (np.diff(rows) < 0).any() else rows[::-1]

    def iterate_subsets(self) -> Iterator[_Rows]:
        """The lower and the upper half in each column, single rows, and repeated rows."""
        if self.n_rows > 1:
            for key in self.sort_keys:
                yield from np.split(np.argpartition(key, self.n_rows // 2), [self.n_rows // 2])
        yield from self._list_critical_rows()[:, None]
        if 0 < self.n_rows < _MIN_REPEATED_ROWS:
            yield np.arange(self.n_rows + _MIN_REPEATED_ROWS) % self.n_rows

    def iterate_prefixes(self) -> Iterator[_Rows]:
        """The leading rows up to each power of two, and up to and just before each critical row."""
        rows = self._list_critical_rows(0)
        for stop in np.unique(
            [*2 ** np.arange(self.n_rows.bit_length()), *rows, *rows + 1, self.n_rows // 2]
        ):
            yield np.arange(stop)

    def iterate_slices(self) -> Iterator[_Rows]:
        """The rows after the first, and consecutive rows of doubling lengths from the middle."""
        yield np.arange(1, self.n_rows)
        for length in 2 ** np.arange(self.n_rows.bit_length()):
            yield np.arange(length) + (self.n_rows - length) // 2
        yield from self._list_critical_rows(0)[:, None]

    def _list_critical_rows(self, n_spaced_rows: int = _N_SINGLE_ROWS) -> _Rows:
        """The last row, evenly spaced rows, and a smallest, a largest and a missing value of each column."""
        if not self.n_rows:
            return np.empty(0, np.intp)
        rows = [self.n_rows - 1, *np.linspace(0, self.n_rows - 1, n_spaced_rows).astype(np.intp)]
        for key in self.sort_keys:
            rows += [np.argmax(mask) for mask in (key == np.fmin.reduce(key), key == np.fmax.reduce(key))]
            rows.append(np.argmax(np.isnan(key)))
        return np.unique(np.array(rows, np.intp))

    def _compare(self, evaluator: TreeEvaluator, rows: _Rows, allows_missing: bool) -> bool:
        """Code that raises or returns other columns passes, since `predict` would raise in the same way."""
        try:
            evaluator.evaluate_node(evaluator.program.tree)
            actual = _read_result(evaluator)
        except Exception:
            return True
        if actual.shape != (evaluator.columns.n_rows, *self.expected.shape[1:]):
            return True
        actual, expected = actual[: len(rows)], self.expected[rows]
        is_present = pandas.notna(actual)
        is_expected_present = pandas.notna(expected)
        if (
            (is_present > is_expected_present) if allows_missing else (is_present != is_expected_present)
        ).any():
            return False
        actual, expected = actual[is_present], expected[is_present]
        if actual.dtype.kind in "fiub" and expected.dtype.kind == "f":
            return np.allclose(actual, expected, self.relative_tolerance, self.absolute_tolerance)
        return bool((actual == expected).all())


def _read_result(evaluator: TreeEvaluator) -> NDArray[Any]:
    """The value of the evaluated tree as an array with explicit missing values."""
    tree = evaluator.program.tree
    value = evaluator.node_values[tree]
    basis = value if isinstance(value, Basis) else as_basis(value)
    array = np.asarray(value if basis is None else basis.matrix)
    if array.dtype == object and pandas.api.types.infer_dtype(array) in ("floating", "mixed-integer-float"):
        array = np.where(pandas.isna(array), np.nan, array).astype(np.float64)
    if (missing_mask := evaluator.find_implicit_missing(tree)).any():
        array = np.where(
            missing_mask, np.nan, array.T if array.dtype.kind in "fiub" else array.astype(object)
        ).T
    return array


def _make_sort_key(column: Any) -> NDArray[np.float64]:
    """Numbers that order the rows of `column`, with NaN for missing values."""
    if column.dtype.kind in "iuf":
        return np.asarray(column.astype(np.float64))
    try:
        codes = pandas.factorize(column, sort=True)[0]
    except TypeError:
        # Lists and other unhashable cells have no order.
        codes = np.arange(len(column))
    return np.where(codes < 0, np.nan, codes)
