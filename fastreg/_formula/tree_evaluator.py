"""Interpretation of an expression's syntax tree on loaded columns."""

import ast
from collections.abc import Callable
from copy import deepcopy
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._columns.arrays import is_number
from fastreg._formula import transforms
from fastreg._formula.arithmetic import has_integer_type, is_boolean
from fastreg._formula.column_values import ColumnValues
from fastreg._formula.comparisons import EQUALITY_FUNCTIONS, ORDERING_FUNCTIONS
from fastreg._formula.expression_syntax import OPERATORS, find_calls, get_dotted_name, list_names
from fastreg._formula.missing_propagation import MissingValuePropagator, may_hide_computed_nan
from fastreg._formula.operations import Operand, Operations
from fastreg._formula.transforms import CONSTANTS, ELEMENTWISE_FUNCTIONS, STATEFUL_TRANSFORMS, Basis

# "fit" stores the state, "transform" uses the stored state, and "probe" skips the stateful transforms.
type Mode = Literal["fit", "transform", "probe"]

# The pandas methods that read neighbouring rows, and those that read any number of them.
LAG_METHODS = frozenset({"shift", "diff", "pct_change", "rolling", "ffill", "bfill"})
CUMULATIVE_METHODS = frozenset(
    {"cumsum", "cumprod", "cummax", "cummin", "cumcount", "expanding", "ewm", "interpolate"}
)


class Program(NamedTuple):
    """A syntax `tree`, the caller's variables in `scope`, and the fitted `state` of nodes by index."""

    tree: ast.expr
    scope: dict[str, Any]
    state: dict[int, Any]
    is_legacy: bool


class TreeEvaluator:
    """One evaluation. Allowlisted syntax is interpreted on NumPy arrays; other syntax runs on pandas Series."""

    def __init__(
        self, program: Program, columns: ColumnValues, mode: Mode, kept_mask: NDArray[np.bool_] | None
    ) -> None:
        self.program, self.columns, self.mode, self.kept_mask = program, columns, mode, kept_mask
        self.operations = Operations(columns, program.is_legacy)
        self.namespace = columns.values | program.scope
        nodes: tuple[ast.expr, ...] = find_calls(program.tree)
        if columns.as_series:
            # Attributes and subscripts can aggregate a column too, as in x.size and x.iloc[0].
            nodes += tuple(n for n in ast.walk(program.tree) if isinstance(n, ast.Attribute | ast.Subscript))
        self.node_indices: dict[ast.AST, int] = {node: node_index for node_index, node in enumerate(nodes)}
        self.node_values: dict[ast.AST, Any] = {}
        self.integer_nodes: set[ast.AST] = set()
        self.propagator = MissingValuePropagator(self.node_values, columns.missing_masks, columns.n_rows)

    def take_rows(self, rows: NDArray[np.intp]) -> TreeEvaluator:
        """An evaluator of `rows` alone, with the state that this one has fitted."""
        program = self.program._replace(state=dict(self.program.state))
        kept_mask = None if self.kept_mask is None else self.kept_mask[rows]
        mode: Mode = "probe" if self.mode == "probe" else "transform"
        return TreeEvaluator(program, self.columns.take_rows(rows), mode, kept_mask)

    def is_aggregate(self, node: ast.AST) -> bool:
        """Whether the value of `node` is stored, as that of ``x.mean()`` is."""
        return not isinstance(self.program.state.get(self.node_indices.get(node, -1), {}), dict)

    def reads_column(self, node: ast.AST) -> bool:
        return not list_names(node).isdisjoint(self.columns.values)

    def is_lag_call(self, node: ast.AST) -> bool:
        """Whether `node` calls formulaic's ``lag``."""
        return (
            isinstance(node, ast.Call) and get_dotted_name(node.func) == "lag" and "lag" not in self.namespace
        )

    def find_implicit_missing(self, node: ast.expr) -> Any:
        """A mask of the rows in which the evaluated `node` is missing but not NaN, or False."""
        may_have_missing = self.columns.has_missing or (
            not self.program.is_legacy and (self.columns.as_series or may_hide_computed_nan(node))
        )
        return self.propagator.find_implicit_missing(node) if may_have_missing else np.False_

    def evaluate_node(self, node: ast.expr) -> Any:
        state = self.program.state
        if self.mode != "fit" and self.is_aggregate(node):
            value = self.node_values[node] = state[self.node_indices[node]]
            return value
        value = self.node_values[node] = self._compute_node(node)
        may_aggregate = self.mode != "transform" and self.columns.as_series and node in self.node_indices
        if may_aggregate and _is_summary(value, self.columns.n_rows) and self.reads_column(node):
            # At prediction time, x.mean() must still be the mean of the training rows.
            state[self.node_indices[node]] = value
        return value

    def evaluate_operand(self, node: ast.expr) -> Operand:
        value = self.evaluate_node(node)
        is_integer_column = isinstance(node, ast.Name) and node.id in self.columns.integer_names
        is_integer = is_integer_column or node in self.integer_nodes or has_integer_type(value)
        return Operand(node, value, is_integer and not self.program.is_legacy)

    def evaluate_sequence(self, node: ast.expr) -> Any:
        """Evaluate the input of a lag with explicit missing values, so that they move with their rows."""
        value = self.evaluate_node(node)
        if self.program.is_legacy or not (missing_mask := self.find_implicit_missing(node)).any():
            return value
        value = pandas.Series(value.astype(np.float64) if is_boolean(value) else value).mask(missing_mask)
        self.node_values[node], self.propagator.node_masks[node] = value, np.False_
        return value

    def _compute_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if self.columns.as_series and name in self.columns.values:
                # User code may modify its argument in place, and the column is evaluated more than once.
                return self.namespace[name].copy(deep=False)
            case ast.Name(name) if name in self.namespace:
                return self.namespace[name]
            case ast.Attribute() if get_dotted_name(node) in CONSTANTS:
                return CONSTANTS[str(get_dotted_name(node))]
            case ast.List(items) | ast.Tuple(items) if not any(isinstance(i, ast.Starred) for i in items):
                return (list if isinstance(node, ast.List) else tuple)(map(self.evaluate_node, items))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return self._record(
                    node, *self.operations.apply_operator(op, [self.evaluate_operand(operand)])
                )
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                operands = [self.evaluate_operand(left), self.evaluate_operand(right)]
                return self._record(node, *self.operations.apply_operator(op, operands))
            case ast.Compare(left, ops, rights) if all(type(op) in OPERATORS for op in ops):
                operands = list(map(self.evaluate_operand, [left, *rights]))
                result: Any = True
                for comparison in zip(ops, operands, operands[1:], strict=False):
                    result = result & self.operations.compare(*comparison)
                return result
            case ast.Call():
                return self._evaluate_call(node)
        if not self.columns.as_series:
            raise ValueError(f"{ast.unparse(node)} is not a column")
        return self._compute_python_node(node)

    def _compute_python_node(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            reads_other_rows = node.attr in LAG_METHODS or node.attr in CUMULATIVE_METHODS
            evaluate = self.evaluate_sequence if reads_other_rows else self.evaluate_node
            return getattr(evaluate(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            value = self.evaluate_node(node.value)
            if self.mode == "probe" and _list_stateful_calls(node.value):
                return value
            return (value.matrix if isinstance(value, Basis) else value)[self.evaluate_node(node.slice)]
        if isinstance(node, ast.Slice):
            return slice(*(part and self.evaluate_node(part) for part in (node.lower, node.upper, node.step)))
        if stateful_names := _list_stateful_calls(node):
            raise ValueError(
                f"{min(stateful_names)}() cannot store its fitted state inside {ast.unparse(node)}"
            )
        code = compile(ast.Expression(node), "<formula>", "eval")
        return eval(code, transforms.get_formulaic_namespace() | self.namespace)

    def _record(self, node: ast.expr, value: Any, is_integer: bool) -> Any:
        if is_integer:
            self.integer_nodes.add(node)
        return value

    def _evaluate_call(self, node: ast.Call) -> Any:
        name, node_index, state = get_dotted_name(node.func), self.node_indices[node], self.program.state
        operands = [
            Operand(arg, self.evaluate_sequence(arg), False)
            if arg is node.args[0] and self.is_lag_call(node)
            else self.evaluate_operand(arg)
            for arg in node.args
        ]
        options: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate_node(keyword.value)
            options |= value if keyword.arg is None else {keyword.arg: value}
        if name in STATEFUL_TRANSFORMS:
            x, *args = (operand.value for operand in operands)
            if self.mode == "probe":
                return x
            if self.mode == "fit":
                state[node_index] = transforms.fit_state(name, x, args, options, self.kept_mask)
            return transforms.apply_transform(name, x, args, options, state[node_index], self.kept_mask)
        function = (
            ELEMENTWISE_FUNCTIONS[name] if name in ELEMENTWISE_FUNCTIONS else self.evaluate_node(node.func)
        )
        if isinstance(function, np.ufunc) and len(operands) != function.nin:
            raise ValueError(f"{name}() takes {function.nin} argument{'s' * (function.nin > 1)}")
        if getattr(function, "__is_stateful_transform__", False):
            options["_state"] = (
                state.setdefault(node_index, {})
                if self.mode == "fit"
                else deepcopy(state.get(node_index, {}))
            )
        if self.columns.types:
            function, operands = self._match_precision(node, function, operands, options)
        return self._record(node, *self.operations.call_function(function, operands, options))

    def _match_precision(
        self, node: ast.Call, function: Callable[..., Any], operands: list[Operand], options: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[Operand]]:
        """Give a comparison that is written as a call the same meaning as its operator."""
        method = node.func
        if (
            not isinstance(method, ast.Attribute)
            or method.attr not in EQUALITY_FUNCTIONS | ORDERING_FUNCTIONS
        ):
            return function, operands
        constants = [*(operand.value for operand in operands), *options.values()]
        if self.reads_column(method.value):
            receiver = Operand(method.value, self.node_values.get(method.value), False)
            if (value := self.operations.match_precision(receiver, constants)) is not receiver.value:
                function = getattr(value, method.attr)
        return function, [o._replace(value=self.operations.match_precision(o, constants)) for o in operands]


def _list_stateful_calls(node: ast.expr) -> list[str]:
    return [name for call in find_calls(node) if (name := get_dotted_name(call.func)) in STATEFUL_TRANSFORMS]


def _is_summary(value: Any, n_rows: int) -> bool:
    """Whether `value` is a scalar, or an array that does not have one value per row."""
    if isinstance(value, np.ndarray):
        return value.shape[:1] != (n_rows,)
    return is_number(value) or isinstance(value, str | date | timedelta | np.generic)
