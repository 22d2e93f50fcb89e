"""The derivative of an expression with respect to a column, by the chain rule on its evaluated syntax tree."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import as_float64
from fastreg._columns.frame_adapters import Frame, replace_column
from fastreg._formula.expression_evaluator import Expression
from fastreg._formula.expression_syntax import get_called_name, list_names
from fastreg._formula.transform_derivatives import differentiate_transform
from fastreg._formula.transforms import CUT_FUNCTIONS, ELEMENTWISE_FUNCTIONS, STATEFUL_TRANSFORMS, Basis
from fastreg._formula.tree_evaluator import TreeEvaluator
from fastreg._utils.array_types import Floats

# The first step of a central difference, as a fraction of the column's spread. Each retry divides it.
_FIRST_STEP_FRACTION, _STEP_DIVISOR, _MAX_STEPS = 1e-3, 16, 9
# If halving the step changes a difference by at most this fraction, their extrapolation has about twice its digits.
_DIFFERENCE_TOLERANCE = 1e-5
# The relative rounding error of the values of user code.
_VALUE_ROUNDOFF = 1e-14


def _compute_step(x: Floats) -> Floats:
    """The slope of max(x, 0). At the kink it is the average of the two sides, as a central difference gives."""
    return np.heaviside(x, 0.5)


def _differentiate_clip(x: Floats, lower: Floats, upper: Floats) -> tuple[Floats, ...]:
    above, below = _compute_step(x - lower), _compute_step(upper - x)
    return above * below, 1 - above, 1 - below


def _differentiate_power(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    return np.where(y == 0, 0, y * x ** (y - 1)), np.where(x == 0, 0, x**y * np.log(x))


# The partial derivatives of each function with respect to its positional arguments.
_PARTIAL_DERIVATIVES: dict[Any, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("I", "offset", ast.UAdd), lambda x: (1,)),
    **dict.fromkeys(("abs", "absolute"), lambda x: (np.sign(x),)),
    **dict.fromkeys(("exp", "expm1"), lambda x: (np.exp(x),)),
    **dict.fromkeys(("power", ast.Pow), _differentiate_power),
    ast.USub: lambda x: (-1,),
    ast.Add: lambda x, y: (1, 1),
    ast.Sub: lambda x, y: (1, -1),
    ast.Mult: lambda x, y: (y, x),
    ast.Div: lambda x, y: (1 / y, -x / y / y),
    ast.Mod: lambda x, y: (1, -(x // y)),
    "arccos": lambda x: (-1 / np.sqrt((1 - x) * (1 + x)),),
    "arccosh": lambda x: (1 / np.sqrt((x - 1) * (x + 1)),),
    "arcsin": lambda x: (1 / np.sqrt((1 - x) * (1 + x)),),
    "arcsinh": lambda x: (1 / np.hypot(x, 1),),
    "arctan": lambda x: (1 / (1 + x * x),),
    "arctan2": lambda y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "arctanh": lambda x: (1 / ((1 - x) * (1 + x)),),
    "cbrt": lambda x: (1 / (3 * np.cbrt(x) ** 2),),
    "clip": _differentiate_clip,
    "cos": lambda x: (-np.sin(x),),
    "cosh": lambda x: (np.sinh(x),),
    "exp2": lambda x: (np.log(2) * np.exp2(x),),
    "exp10": lambda x: (np.log(10) * 10**x,),
    "hypot": lambda x, y: (x / np.hypot(x, y), y / np.hypot(x, y)),
    "log": lambda x: (1 / x,),
    "log1p": lambda x: (1 / (1 + x),),
    "log2": lambda x: (1 / (np.log(2) * x),),
    "log10": lambda x: (1 / (np.log(10) * x),),
    "maximum": lambda x, y: (_compute_step(x - y), _compute_step(y - x)),
    "minimum": lambda x, y: (_compute_step(y - x), _compute_step(x - y)),
    "nan_to_num": lambda x: (np.isfinite(x),),
    "reciprocal": lambda x: (-1 / (x * x),),
    "sin": lambda x: (np.cos(x),),
    "sinh": lambda x: (np.cosh(x),),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "square": lambda x: (2 * x,),
    "tan": lambda x: (1 / np.cos(x) ** 2,),
    "tanh": lambda x: (1 / np.cosh(x) ** 2,),
    "where": lambda condition, x, y: (None, condition != 0, condition == 0),
}
_STEP_OPERATIONS = frozenset(
    {"ceil", "floor", "round", "sign", ast.FloorDiv, ast.BitAnd, ast.BitOr, ast.Invert, *CUT_FUNCTIONS}
)


class _NoRuleError(Exception):
    """The expression has an operation without a known derivative, such as a function of the user's."""


class ExpressionDerivatives:
    """The derivatives of a numeric, row-wise `expression` at the rows of `frame` in `kept_mask`."""

    def __init__(self, expression: Expression, frame: Frame, kept_mask: NDArray[np.bool_] | None) -> None:
        self._expression, self._frame, self._kept_mask = expression, frame, kept_mask
        self._evaluator: TreeEvaluator = expression.evaluate_nodes(frame, kept_mask)

    def compute_derivative(self, name: str) -> Floats | None:
        """The derivative by the column `name`, shaped as the values, or None if it enters only through steps.

        It is not finite in a row where the expression is not differentiable.
        """
        with np.errstate(all="ignore"):
            try:
                derivative = self._differentiate_node(self._expression.tree, name)
            except _NoRuleError:
                return self._compute_central_differences(name)
            if derivative is None or np.ndim(derivative) == 2:
                return derivative
            return np.broadcast_to(np.asarray(derivative, np.float64), self._frame.n_rows)

    def _differentiate_node(self, node: ast.expr, name: str) -> Any:
        evaluator = self._evaluator
        if name not in list_names(node) or evaluator.is_aggregate(node):
            return None
        value, function_name = evaluator.node_values.get(node), get_called_name(node)
        operation: object = None
        operands: list[ast.expr] = []
        match node:
            case ast.Name():
                return None if isinstance(self._frame.read_column(name), CategoricalColumn) else 1.0
            case ast.UnaryOp(op, operand):
                operation, operands = type(op), [operand]
            case ast.BinOp(left, op, right):
                operation, operands = type(op), [left, right]
            case ast.Call(_, [x, *args], keywords) if function_name in STATEFUL_TRANSFORMS:
                if (inner := self._differentiate_node(x, name)) is None:
                    return None
                outer = differentiate_transform(
                    str(function_name),
                    self._get_floats(x),
                    [evaluator.evaluate_node(arg) for arg in args],
                    {str(keyword.arg): evaluator.evaluate_node(keyword.value) for keyword in keywords},
                    evaluator.program.state[evaluator.node_indices[node]],
                    self._kept_mask,
                )
                return None if outer is None else (outer.T * inner).T
            case ast.Call(_, args, keywords) if function_name in ELEMENTWISE_FUNCTIONS:
                operation = str(function_name).removeprefix("np.")
                operands = [] if keywords else args
            case ast.Call(ast.Attribute(attr="round")):
                operation = "round"
        is_boolean = getattr(getattr(value, "dtype", None), "kind", "") == "b" and operation != "I"
        if operation in _STEP_OPERATIONS or is_boolean or isinstance(node, ast.Compare):
            return None
        if not operands or operation not in _PARTIAL_DERIVATIVES:
            raise _NoRuleError
        derivatives = [self._differentiate_node(operand, name) for operand in operands]
        if all(derivative is None for derivative in derivatives):
            return None
        try:
            partials = _PARTIAL_DERIVATIVES[operation](*map(self._get_floats, operands))
        except TypeError as error:
            raise _NoRuleError from error
        # An operand that has no influence in a row may be undefined there, as one branch of np.where is.
        terms = [
            np.where((partial == 0) | (derivative == 0), 0, partial * derivative)
            for partial, derivative in zip(partials, derivatives, strict=True)
            if partial is not None and derivative is not None
        ]
        return sum(terms) if terms else None

    def _get_floats(self, node: ast.expr) -> Floats:
        value = self._evaluator.node_values[node]
        if value is None or isinstance(value, Basis) or np.ndim(value) > 1:
            raise _NoRuleError
        return np.asarray(value, np.float64)

    def _compute_central_differences(self, name: str) -> Floats | None:
        """Richardson's extrapolation, from the first step at which a row's differences agree."""
        if self._evaluator.columns.types.get(name) == "bool":
            return None
        try:
            column = self._frame.read_column(name)
        except TypeError:  # dates
            return None
        if isinstance(column, CategoricalColumn):
            return None
        x = as_float64(column)
        is_pending = np.isfinite(x) if self._kept_mask is None else np.isfinite(x) & self._kept_mask
        used = x[is_pending]
        step = _FIRST_STEP_FRACTION * ((used.std() or np.abs(used).max() or 1) if len(used) else 1)
        derivatives = np.zeros_like(self._evaluate_at(name, x))
        for _ in range(_MAX_STEPS):
            (coarse, _), (fine, noise) = (self._compute_difference(name, x, h) for h in (step, step / 2))
            agrees = np.abs(fine - coarse) <= _DIFFERENCE_TOLERANCE * np.abs(fine) + noise
            is_resolved = is_pending & np.atleast_2d(agrees).all(axis=0)
            derivatives[..., is_resolved] = (fine + (fine - coarse) / 3)[..., is_resolved]
            is_pending, step = is_pending & ~is_resolved, step / _STEP_DIVISOR
            if not is_pending.any():
                break
        derivatives[..., is_pending] = np.nan
        return derivatives.T

    def _compute_difference(self, name: str, x: Floats, step: float) -> tuple[Floats, Floats]:
        """The central difference and its rounding error."""
        upper, lower = self._evaluate_at(name, x + step), self._evaluate_at(name, x - step)
        width = (x + step) - (x - step)
        return (upper - lower) / width, _VALUE_ROUNDOFF * (np.abs(upper) + np.abs(lower)) / width

    def _evaluate_at(self, name: str, x: Floats) -> Floats:
        """The values where column `name` is `x`, with the rows along the last axis."""
        frame = replace_column(self._frame, self._expression.columns, name, x)
        value = self._expression.transform(frame, False, self._kept_mask)
        assert not isinstance(value, CategoricalColumn)
        return value.matrix.T if isinstance(value, Basis) else as_float64(value)
