"""The Python expressions in a formula: their names, their fitted state and their values as columns."""

import ast
import builtins
from collections.abc import Callable, Container
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column, as_float64, read_categorical, read_column
from fastreg._columns.exact_numbers import check_integer_rounding, convert_number_objects
from fastreg._columns.frame_adapters import Frame
from fastreg._formula import transforms
from fastreg._formula.column_values import ColumnLoader, ColumnType, ColumnValues
from fastreg._formula.expression_syntax import (
    find_calls,
    find_disallowed_node,
    get_called_name,
    get_dotted_name,
    parse_expression,
    walk_operands,
)
from fastreg._formula.group_evaluator import GroupEvaluator, uses_row_order
from fastreg._formula.missing_propagation import may_hide_computed_nan
from fastreg._formula.row_dependence import RowDependence, detect_row_dependence, hash_rows
from fastreg._formula.transforms import CUT_FUNCTIONS, R_FUNCTIONS, STATEFUL_TRANSFORMS, Basis
from fastreg._formula.tree_evaluator import Mode, Program, TreeEvaluator
from fastreg._utils.call_stack import read_caller_functions, read_caller_variables

# Returns the group of each row. It is called only for an expression that uses the row order.
type GroupReader = Callable[[], NDArray[np.intp]]

_PANDAS_NAMES = frozenset(name.partition(".")[0] for name in CUT_FUNCTIONS)


@dataclass(slots=True, eq=False)
class Expression:
    """The Python `code` of one factor. ``C(x, ...)`` and ``factor(x, ...)`` evaluate only ``x``."""

    code: str
    # The table columns that it reads, and the variables captured from the caller.
    columns: tuple[str, ...]
    scope: dict[str, Any]
    # The fitted state of each stateful transform and the value of each aggregate, by node index.
    state: dict[int, Any] = field(default_factory=dict)
    row_dependence: RowDependence = RowDependence.NONE
    # The hash of the only rows that it is valid for, and their count if their order matters.
    training_data_hash: int | None = None
    n_ordered_rows: int | None = None
    # See `ColumnValues.types`. It is None before the fit.
    column_types: dict[str, ColumnType] | None = None
    # Whether it was fitted with the operators of format version 1, and whether those would have given the
    # training rows other values. See `Operations`.
    is_legacy: bool = False
    differs_from_legacy: bool = False
    # The function of the outermost call, unless it is the caller's.
    function_name: str | None = field(init=False)
    is_categorical: bool = field(init=False)
    # The syntax tree to evaluate: the first argument if `is_categorical`, otherwise the whole expression.
    tree: ast.expr = field(init=False)

    def __post_init__(self) -> None:
        shadowed_names = (name for name in R_FUNCTIONS & self.scope.keys() if callable(self.scope[name]))
        tree = parse_expression(self.code, frozenset(shadowed_names) | (_PANDAS_NAMES & self.scope.keys()))
        self.function_name = get_called_name(tree)
        arguments = tree.args if isinstance(tree, ast.Call) and self.function_name in ("C", "factor") else []
        self.is_categorical, self.tree = bool(arguments), arguments[0] if arguments else tree

    def __reduce__(self) -> tuple[Any, ...]:
        scope = {
            name: _ModuleReference(v.__name__) if isinstance(v, ModuleType) else v
            for name, v in self.scope.items()
        }
        return Expression, tuple(
            scope if f.name == "scope" else getattr(self, f.name) for f in fields(self) if f.init
        )

    def list_calls(self) -> tuple[ast.Call, ...]:
        """The calls in `tree`. A call's index in this tuple is its key in `state`."""
        return find_calls(self.tree)

    def has_stateful_transform(self) -> bool:
        """Whether it calls a stateful transform, whose fitted state depends on which rows are kept."""
        return any(get_dotted_name(call.func) in STATEFUL_TRANSFORMS for call in self.list_calls())

    def has_fitted_state(self) -> bool:
        """Whether `state` depends on the training rows. A spline's does not if its knots are given."""
        calls = self.list_calls()
        return any(
            not isinstance(state, dict) or (state and not _has_explicit_knots(calls[node_index], state))
            for node_index, state in self.state.items()
        )

    def is_legacy_compatible(self) -> bool:
        """Whether the operators of format version 1 give this allowlisted expression the same meaning."""
        return self.is_legacy or not (
            self.differs_from_legacy
            or set((self.column_types or {}).values()) - {"bool"}
            or may_hide_computed_nan(self.tree)
            or {self.function_name, *map(get_called_name, self.list_calls())} & (R_FUNCTIONS | CUT_FUNCTIONS)
        )

    def merge(self, other: Expression) -> Expression:
        """The expression for two chunks. Raises ValueError unless it had the same meaning in both."""
        if repr(self.state) != repr(other.state):
            raise ValueError(f"{self.code} depends on all the rows, so it cannot be fitted chunk by chunk")
        differs_from_legacy = self.differs_from_legacy or other.differs_from_legacy
        if self.is_legacy or other.is_legacy:
            if differs_from_legacy:
                raise ValueError(
                    f"{self.code} had another meaning in fastreg 0.1, which accumulated the earlier rows; "
                    "accumulate them again"
                )
            return self
        types, other_types = self.column_types or {}, other.column_types or {}
        for name in self.columns:
            first, second = types.get(name), other_types.get(name)
            if first != second and ((first and second) or isinstance(first or second, tuple)):
                raise ValueError(
                    f"{self.code} depends on the type of column {name!r}, which is {first or 'unordered'} in "
                    f"one chunk and {second or 'unordered'} in another; give every chunk the same dtype"
                )
        if other_types.keys() <= types.keys() and differs_from_legacy == self.differs_from_legacy:
            return self
        return replace(self, column_types=types | other_types, differs_from_legacy=differs_from_legacy)

    def transform(
        self,
        frame: Frame,
        as_categorical: bool,
        kept_mask: NDArray[np.bool_] | None = None,
        read_groups: GroupReader | None = None,
    ) -> Column | Basis:
        """Evaluate the expression on new rows, using the fitted `state`."""
        return self._evaluate_on_frame(frame, "transform", kept_mask, as_categorical, read_groups)

    def probe_missing_rows(self, frame: Frame, read_groups: GroupReader | None = None) -> Column | Basis:
        """Evaluate without fitting any state. Only the result's pattern of missing values is meaningful."""
        copy = replace(self, state=dict(self.state))
        return copy._evaluate_on_frame(frame, "probe", None, self.is_categorical, read_groups)

    def fit_transform(
        self, frame: Frame, kept_mask: NDArray[np.bool_] | None, read_groups: GroupReader | None = None
    ) -> tuple[Expression, Column | Basis]:
        """Return a copy whose state is fitted on the rows in `kept_mask`, and its values on `frame`."""
        fitted = Expression(self.code, self.columns, self.scope)
        return fitted, fitted._evaluate_on_frame(frame, "fit", kept_mask, self.is_categorical, read_groups)

    def evaluate_nodes(self, frame: Frame, kept_mask: NDArray[np.bool_] | None) -> TreeEvaluator:
        """Evaluate on new rows, and return the evaluator, which has the value of every node."""
        with np.errstate(all="ignore"):
            return self._evaluate_columns(self._load_columns(frame), "transform", kept_mask)

    def _load_columns(self, frame: Frame) -> ColumnValues:
        return ColumnLoader(
            frame, self.tree, self.column_types, as_series=find_disallowed_node(self.tree) is not None,
            as_labels=self.is_categorical, is_legacy=self.is_legacy,
        ).load_columns(self.columns)  # fmt: skip

    def _evaluate_on_frame(
        self, frame: Frame, mode: Mode, kept_mask: NDArray[np.bool_] | None, as_categorical: bool,
        read_groups: GroupReader | None,
    ) -> Column | Basis:  # fmt: skip
        tree = self.tree
        if as_categorical and isinstance(tree, ast.Name):
            return frame.read_categorical(tree.id)
        columns = self._load_columns(frame)
        self._check_training_rows(columns)
        with np.errstate(all="ignore"):
            evaluator = self._evaluate_columns(columns, mode, kept_mask)
            if mode == "fit" or (mode == "probe" and read_groups is not None and self.column_types is None):
                self._record_fit(evaluator, columns)
            elif mode == "transform" and columns.has_missing and columns.as_series:
                self._check_still_row_wise(evaluator)
            if read_groups is not None and uses_row_order(evaluator, self.row_dependence):
                self._check_grouped_aggregates(mode)
                evaluator = self._run_evaluator(GroupEvaluator(evaluator, read_groups()))
            if mode == "fit" and not as_categorical and columns.integer_names:
                self._check_integer_rounding(evaluator)
            return self._build_column(evaluator, as_categorical)

    def _check_grouped_aggregates(self, mode: Mode) -> None:
        """`GroupEvaluator` stores no aggregates, so new rows would get their own instead of the fitted ones."""
        if all(isinstance(state, dict) for state in self.state.values()):
            return
        if mode == "transform":
            raise ValueError(
                f"{self.code} combines the order of each group's rows with an aggregate, which the fits do not "
                "store; compute it as a column of the data instead"
            )
        self.row_dependence |= RowDependence.ROW_ORDER

    def _check_integer_rounding(self, evaluator: TreeEvaluator) -> None:
        """The result and the input of a stateful transform become float64 before any constant is subtracted."""
        calls = [call for call in self.list_calls() if get_dotted_name(call.func) in STATEFUL_TRANSFORMS]
        for node in [self.tree, *(argument for call in calls for argument in call.args[:1])]:
            is_integer_column = isinstance(node, ast.Name) and node.id in evaluator.columns.integer_names
            if (is_integer_column or node in evaluator.integer_nodes) and np.ndim(
                value := evaluator.node_values.get(node, 0)
            ):
                array = np.asarray(value)
                integers = convert_number_objects(array, self.code) if array.dtype == object else array
                check_integer_rounding(integers, ast.unparse(node), "in the formula")

    def _evaluate_columns(
        self, columns: ColumnValues, mode: Mode, kept_mask: NDArray[np.bool_] | None
    ) -> TreeEvaluator:
        """User code gets integers in types that cannot wrap around, unless it rejects those types."""
        program = Program(self.tree, self.scope, self.state, self.is_legacy)
        try:
            return self._run_evaluator(TreeEvaluator(program, columns, mode, kept_mask))
        except ValueError:
            if not (columns.as_series and columns.integer_names):
                raise
        return self._run_evaluator(TreeEvaluator(program, columns.cast_to_integer_dtypes(), mode, kept_mask))

    def _run_evaluator(self, evaluator: TreeEvaluator) -> TreeEvaluator:
        try:
            value = evaluator.evaluate_node(self.tree)
        except Exception as error:
            raise ValueError(f"{self.code} in the formula cannot be evaluated: {error}") from error
        basis = value if isinstance(value, Basis) else transforms.as_basis(value)
        if np.shape(value if basis is None else basis.matrix)[:1] != (evaluator.columns.n_rows,):
            raise ValueError(f"{self.code} in the formula must give one value for each row")
        return evaluator

    def _record_fit(self, evaluator: TreeEvaluator, columns: ColumnValues) -> None:
        self.column_types, self.differs_from_legacy = columns.types, evaluator.operations.differs_from_legacy
        self.row_dependence = detect_row_dependence(evaluator)
        if RowDependence.UNBOUNDED in self.row_dependence:
            self.n_ordered_rows = columns.n_rows if RowDependence.ROW_ORDER in self.row_dependence else None
            self.training_data_hash = hash_rows(columns, self.n_ordered_rows)

    def _check_training_rows(self, columns: ColumnValues) -> None:
        if self.training_data_hash is None:
            return
        allows_more_rows = self.n_ordered_rows is None or RowDependence.LATER_ROWS not in self.row_dependence
        if self.training_data_hash != hash_rows(columns, self.n_ordered_rows) or not (
            allows_more_rows or columns.n_rows == self.n_ordered_rows
        ):
            valid_rows = "the training rows"
            if self.n_ordered_rows is not None:
                valid_rows += " in their order" + ", followed by any new rows" * allows_more_rows
            raise ValueError(
                f"the value of {self.code} in a row depends on other rows, so it is valid only for "
                f"{valid_rows}; compute it as a column of the data instead"
            )

    def _check_still_row_wise(self, evaluator: TreeEvaluator) -> None:
        """Code that imputes missing values from other rows is row-wise on complete training rows."""
        if not (self.is_legacy or self.row_dependence) and detect_row_dependence(evaluator):
            raise ValueError(
                f"the value of {self.code} in a new row depends on other rows, unlike in the training rows; "
                "compute it as a column of the data instead"
            )

    def _build_column(self, evaluator: TreeEvaluator, as_categorical: bool) -> Column | Basis:
        tree, infinite_mask = self.tree, evaluator.columns.infinite_mask
        value, missing_mask = evaluator.node_values[tree], evaluator.find_implicit_missing(tree)
        if (basis := value if isinstance(value, Basis) else transforms.as_basis(value)) is not None:
            matrix = _mark_non_finite(basis.matrix, missing_mask, infinite_mask)
            return Basis(matrix, basis.fields, basis.spans_intercept)
        as_categorical = as_categorical or transforms.is_categorical(value)
        if tree in evaluator.integer_nodes and not as_categorical:
            value = np.asarray(value, np.float64)
        column = (read_categorical if as_categorical else read_column)(value, f"{self.code} in the formula")
        if isinstance(column, CategoricalColumn):
            return column.mask_rows(missing_mask) if missing_mask.any() else column
        return _mark_non_finite(as_float64(column), missing_mask, infinite_mask)


def _mark_non_finite(
    values: NDArray[np.float64], missing_mask: Any, infinite_mask: Any
) -> NDArray[np.float64]:
    """Set NaN in the rows of `missing_mask`, then infinity where NaN came from an infinite input.

    Otherwise a result such as inf - inf would be treated as a missing value.
    """
    if missing_mask.any():
        values = np.where(missing_mask, np.nan, values.T).T
    if infinite_mask.any():
        values = np.where(infinite_mask & np.isnan(values.T), np.inf, values.T).T
    return values


def _has_explicit_knots(call: ast.Call, state: dict[str, Any]) -> bool:
    """Whether `call` is a spline whose `state` follows from its arguments."""
    arguments = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    given = {name for name, code in arguments.items() if code != "None"}
    if (
        not {"lower_bound", "upper_bound"} <= given & state.keys()
        or arguments.get("constraints") == "'center'"
    ):
        return False
    return "knots" in given or len(set(np.ravel(state.get("knots", ())))) == 2


class _ModuleReference:
    """Unpickles as the module `name`, since module objects cannot be pickled."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.name,)


def bind_expression(code: str, frame: Frame) -> Expression:
    """Resolve each name in `code` to a column of `frame`, a caller's variable or a predefined name."""
    scope = _find_shadowing_objects(code)
    tree = Expression(code, (), scope).tree
    if isinstance(tree, ast.Name):
        return Expression(code, (tree.id,), {})
    nodes, called_nodes = _find_free_names(tree)
    columns = []
    for node in nodes:
        if node.id in frame.names and node not in called_nodes:
            columns.append(node.id)
        elif caller_variables := read_caller_variables([node.id]):
            scope[node.id] = _capture_variable(node.id, caller_variables[node.id], frame)
        elif not _is_predefined(node.id, node in called_nodes):
            raise _make_unknown_name_error(code, node, called_nodes, frame)
    if not columns:
        raise ValueError(f"{code} in the formula uses no column of {frame.argument_name}")
    return Expression(code, tuple(dict.fromkeys(columns)), scope)


def _find_shadowing_objects(code: str) -> dict[str, Any]:
    """The caller's functions with R's names, and its pandas unless `code` only cuts at fixed edges."""
    calls = [(get_called_name(call), call) for call in find_calls(parse_expression(code))]
    scope = read_caller_functions({name for name, _ in calls if name in R_FUNCTIONS})
    if cuts := {call: name for name, call in calls if name in CUT_FUNCTIONS}:
        is_allowlisted = find_disallowed_node(Expression(code, (), scope).tree) is None
        if not (is_allowlisted and all(map(_has_fixed_edges, cuts))):
            scope |= read_caller_variables(name.partition(".")[0] for name in cuts.values())
    return scope


def _has_fixed_edges(cut: ast.Call) -> bool:
    match [*cut.args[1:2], *(keyword.value for keyword in cut.keywords if keyword.arg == "bins")]:
        case [ast.List() | ast.Tuple()]:
            return True
        case [ast.Name(name)]:
            edges = read_caller_variables([name]).get(name)
            return isinstance(edges, list | tuple | np.ndarray) and np.asarray(edges).dtype.kind in "iuf"
    return False


@lru_cache(maxsize=1024)
def _find_free_names(tree: ast.expr) -> tuple[list[ast.Name], set[ast.expr]]:
    """The names that `tree` does not bind itself, and the nodes that it calls."""
    nodes = list(walk_operands(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local_names |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    called_nodes = {node.func for node in nodes if isinstance(node, ast.Call)}
    return [node for node in names if node.id not in local_names], called_nodes


def _is_predefined(name: str, is_called: bool) -> bool:
    """A built-in such as ``id`` or ``max`` that is not called is more likely the name of an absent column."""
    is_builtin = hasattr(builtins, name) if is_called else name in ("bool", "float", "int", "str", "len")
    return is_builtin or name in transforms.get_formulaic_namespace()


def _capture_variable(name: str, value: Any, frame: Frame) -> Any:
    is_array_like = hasattr(value, "shape") or isinstance(value, list | tuple)
    if is_array_like and not isinstance(value, ModuleType | type) and np.shape(value)[:1] == (frame.n_rows,):
        raise ValueError(
            f"the formula uses the variable {name!r} row by row; make it a column of {frame.argument_name}"
        )
    return value.copy() if isinstance(value, list | dict | np.ndarray) else value


def _make_unknown_name_error(
    code: str, node: ast.Name, called_nodes: Container[ast.AST], frame: Frame
) -> ValueError:
    if node in called_nodes:
        return ValueError(f"{code} in the formula calls {node.id}(), which is not defined")
    if node.id in ("TRUE", "FALSE"):
        return ValueError(f"{code} in the formula uses R syntax; write {node.id.title()}")
    for name in frame.names:
        if name.startswith(f"{node.id}.") and name in code:
            return ValueError(f"{code} in the formula needs backticks around the name: `{name}`")
    return frame.make_missing_column_error(node.id)
