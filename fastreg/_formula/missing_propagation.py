"""Three-valued logic: finding the rows in which an expression's value is missing although it is not NaN.

NumPy evaluates ``nan > 0`` to False, which would turn a missing value into data. As in R and SQL, a predicate
of a missing value is treated as missing, and so is every value that depends on it.
"""

import ast
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from fastreg._formula.arithmetic import is_boolean
from fastreg._formula.expression_syntax import get_dotted_name
from fastreg._formula.transforms import Basis

_MISSINGNESS_PREDICATES = frozenset({"isnan", "isfinite", "isna", "isnull", "notna", "notnull"})
# The operators and functions that give no NaN for finite inputs.
_TOTAL_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.BitAnd, ast.BitOr)
_TOTAL_FUNCTIONS = frozenset(
    {"I", "abs", "ceil", "center", "clip", "exp", "floor", "isin", "isnan", "maximum", "minimum", "round",
     "scale", "sign", "standardize", "where"}
)  # fmt: skip


@lru_cache(maxsize=1024)
def may_hide_computed_nan(tree: ast.expr) -> bool:
    """Whether a predicate in the allowlisted `tree` may receive a NaN although no column has one."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare() | ast.UnaryOp(ast.Invert()) | ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                operand: ast.expr = node
            case ast.Call(ast.Attribute(attr="where" | "isin"), [operand, *_]):
                pass
            case _:
                continue
        if any(map(_may_compute_nan, ast.walk(operand))):
            return True
    return False


def _may_compute_nan(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(op=ast.Div() | ast.FloorDiv() | ast.Mod(), right=ast.Constant(divisor)):
            return not divisor
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(int())):
            return False
        case ast.BinOp(op=op):
            return not isinstance(op, _TOTAL_OPERATORS)
        case ast.Call(function):
            return str(get_dotted_name(function)).removeprefix("np.") not in _TOTAL_FUNCTIONS
    return get_dotted_name(node) == "np.nan"


class MissingValuePropagator:
    """`node_values` has each node's value, and `missing_masks` each categorical column's missing rows.

    `node_masks` has the result of `find_implicit_missing` for nodes whose mask the evaluator determines.
    """

    def __init__(
        self, node_values: Mapping[ast.AST, Any], missing_masks: Mapping[str, Any], n_rows: int
    ) -> None:
        self.node_values, self.missing_masks, self.n_rows = node_values, missing_masks, n_rows
        self.node_masks: dict[ast.AST, Any] = {}

    def find_implicit_missing(self, node: ast.AST) -> Any:
        """A mask of the rows in which `node` is missing but not NaN, or False if there are none."""
        if node in self.node_masks or not self.has_value_per_row(node):
            return self.node_masks.get(node, np.False_)
        match node:
            case ast.Name(name):
                return self.missing_masks.get(name, np.False_)
            case ast.Call(function, [condition, if_true, if_false]) if (
                get_dotted_name(function) == "np.where"
            ):
                return self._find_missing(condition) | np.where(
                    self._as_booleans(condition),
                    self.find_implicit_missing(if_true),
                    self.find_implicit_missing(if_false),
                )
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                left_mask, right_mask = self._find_missing(left), self._find_missing(right)
                if not (missing_mask := left_mask | right_mask).any():
                    return np.False_
                return missing_mask & ~(
                    (~left_mask & self._find_dominant(node, op, left, right))
                    | (~right_mask & self._find_dominant(node, op, right, left))
                )
        function_name = getattr(getattr(node, "func", None), "attr", None)
        is_predicate = (
            getattr(self.node_values[node], "dtype", None) == np.bool_
            and function_name not in _MISSINGNESS_PREDICATES
        )
        return reduce(
            np.logical_or,
            map(self._find_missing if is_predicate else self.find_implicit_missing, self._find_inputs(node)),
            np.False_,
        )

    def _find_dominant(self, node: ast.AST, op: ast.operator, operand: ast.AST, other: ast.AST) -> Any:
        """The rows in which `operand` determines `node`: False or 0 for "and", and True for "or"."""
        if isinstance(op, ast.BitAnd):
            return ~self._as_booleans(operand)
        if is_boolean(self.node_values[node]):
            return self._as_booleans(operand)
        # The lowest bit of an integer covers a missing boolean, but no bits cover a missing integer.
        return is_boolean(self.node_values.get(other)) & np.asarray(self.node_values.get(operand, 0) % 2 == 1)

    def _find_missing(self, node: ast.AST) -> Any:
        if not self.has_value_per_row(node) or getattr(value := self.node_values[node], "ndim", 2) != 1:
            return self.find_implicit_missing(node)
        return self.find_implicit_missing(node) | np.asarray(
            value.isna() if hasattr(value, "isna") else value != value
        )

    def _as_booleans(self, node: ast.AST) -> Any:
        value = self.node_values[node]
        return value.to_numpy(bool, na_value=False) if hasattr(value, "isna") else np.asarray(value, bool)

    def has_value_per_row(self, node: ast.AST) -> bool:
        value = self.node_values.get(node)
        shape = getattr(value.matrix if isinstance(value, Basis) else value, "shape", None)
        return isinstance(shape, tuple) and shape[:1] == (self.n_rows,)

    def _find_inputs(self, node: ast.AST) -> list[ast.AST]:
        """The nearest descendants of `node` with one value per row, including a method call's receiver."""
        inputs = []
        for child in ast.iter_child_nodes(node):
            if self.has_value_per_row(child):
                inputs.append(child)
            elif isinstance(child, ast.Attribute | ast.keyword):
                inputs += self._find_inputs(child)
        return inputs
