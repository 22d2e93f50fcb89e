"""The operators, comparisons and function calls of an expression, applied according to their operands' types."""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from fastreg._formula import arithmetic
from fastreg._formula.arithmetic import INTEGER_FUNCTIONS, as_float, get_dtype_kind, is_boolean
from fastreg._formula.column_values import NARROW_FLOAT_TYPES, UNSIGNED_TYPES, ColumnValues
from fastreg._formula.comparisons import rank_levels, round_to_constants
from fastreg._formula.dates import convert_dates, get_time_zone, is_date_type
from fastreg._formula.expression_syntax import OPERATORS, list_names
from fastreg._formula.transforms import ELEMENTWISE_FUNCTIONS, Basis

_BITWISE_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}


class Operand(NamedTuple):
    """The `value` of `node`. `is_integer` also covers integers that are held as float64 or as objects."""

    node: ast.expr
    value: Any
    is_integer: bool


class Operations:
    """The operations on `columns`. Those that may return integers also return whether they did.

    With `is_legacy`, numbers are float64 and ``&``, ``|`` and ``~`` are logical, as in format version 1.
    `differs_from_legacy` records whether that would have changed a result.
    """

    def __init__(self, columns: ColumnValues, is_legacy: bool) -> None:
        self.columns, self.is_legacy, self.differs_from_legacy = columns, is_legacy, False

    def apply_operator(self, op: ast.AST, operands: list[Operand]) -> tuple[Any, bool]:
        function = OPERATORS[type(op)]
        if isinstance(op, ast.BitAnd | ast.BitOr | ast.Invert):
            if self.is_legacy or all(map(_is_logical, operands)):
                return function(*(operand.value for operand in operands)), False
            return self._apply_bitwise(op, operands), True
        if (result := self._apply_to_integers(function, operands)) is not None:
            return result, True
        return function(*(_coerce_operand(operand, op) for operand in operands)), False

    def call_function(
        self, function: Any, operands: list[Operand], options: dict[str, Any]
    ) -> tuple[Any, bool]:
        values = [operand.value for operand in operands]
        if self.is_legacy:
            return function(*values, **options), False
        if function is ELEMENTWISE_FUNCTIONS["I"] and len(operands) == 1 and not options:
            return values[0], operands[0].is_integer
        if not isinstance(function, np.ufunc) and all(
            function is not candidate for candidate in ELEMENTWISE_FUNCTIONS.values()
        ):
            return _recognize_integers(function(*values, **options))
        if not options and (result := self._apply_to_integers(function, operands)) is not None:
            return result, True
        if function is np.isin:
            return function(*values, **options), False
        # NumPy has no floating-point functions for objects, and computes those of booleans in float16.
        has_float_result = isinstance(function, np.ufunc) and _has_float64_loop(function)
        values = [
            as_float(value)
            if (is_integer and get_dtype_kind(value) == "O")
            or (has_float_result and (is_boolean(value) or type(value) is int))
            else value
            for _, value, is_integer in operands
        ]
        return function(*values, **options), False

    def compare(self, op: ast.cmpop, left: Operand, right: Operand) -> Any:
        function = OPERATORS[type(op)]
        if self.is_legacy:
            return function(left.value, right.value)
        if self._get_date_type(left) or self._get_date_type(right):
            return function(self._convert_dates(left, right), self._convert_dates(right, left))
        if not isinstance(op, ast.Eq | ast.NotEq) and (order := self._find_order([left, right])):
            self.differs_from_legacy = True
            return function(rank_levels(left.value, order), rank_levels(right.value, order))
        if left.is_integer or right.is_integer:
            self.differs_from_legacy |= any(
                operand.is_integer and _is_large(operand.value) for operand in (left, right)
            )
            left, right = _convert_whole_constants([left, right])
        return function(self.match_precision(left, [right.value]), self.match_precision(right, [left.value]))

    def _get_date_type(self, operand: Operand) -> str:
        """The type of `operand` if it is a date column, otherwise an empty string."""
        column_type = self.columns.types.get(operand.node.id) if isinstance(operand.node, ast.Name) else None
        return str(column_type) if is_date_type(column_type) else ""

    def _convert_dates(self, operand: Operand, other: Operand) -> Any:
        date_type, other_type = self._get_date_type(operand), self._get_date_type(other)
        if not date_type:
            return convert_dates(operand.value, other_type, ast.unparse(operand.node))
        if other_type and bool(get_time_zone(date_type)) != bool(get_time_zone(other_type)):
            raise ValueError(
                f"only one of {ast.unparse(operand.node)} and {ast.unparse(other.node)} has a time zone"
            )
        return operand.value

    def match_precision(self, operand: Operand, constants: list[Any]) -> Any:
        """The value of `operand` for a comparison with `constants` in the precision of its columns."""
        if (column_type := self.columns.get_common_type(operand.node)) not in NARROW_FLOAT_TYPES:
            return operand.value
        return round_to_constants(operand.value, str(column_type), constants)

    def _find_order(self, operands: list[Operand]) -> tuple[Any, ...] | None:
        """The order of the categories that `operands` hold as arrays. A Series has its order in its dtype."""
        orders = set()
        for node, value, is_integer in operands:
            has_labels = isinstance(node, ast.Name) or (get_dtype_kind(value) in "OU" and not is_integer)
            for name in list_names(node) if has_labels and isinstance(value, np.ndarray) else ():
                if name in self.columns.unordered_names:
                    raise ValueError(
                        f"the categories of {name} are unordered, so they would be compared as text; "
                        "order them, or list the levels with np.isin"
                    )
                if isinstance(order := self.columns.types.get(name), tuple):
                    orders.add(order)
        if len(orders) > 1:
            raise ValueError("the compared categories have different ordered levels")
        return orders.pop() if orders else None

    def _apply_to_integers(self, function: Any, operands: list[Operand]) -> Any:
        """The exact result, or None unless `function` maps these `operands` to integers."""
        if self.is_legacy or not any(operand.is_integer for operand in operands):
            return None
        exact_function = INTEGER_FUNCTIONS.get(function)
        if function is np.where and len(operands) == 3:
            exact_function, operands = partial(np.where, np.asarray(operands[0].value)), operands[1:]
        elif function in (np.round, np.nan_to_num) and len(operands) > 1:
            return None
        operands = _convert_whole_constants(operands)
        if exact_function is None or not all(map(_is_integer_compatible, operands)):
            return None
        values = [operand.value for operand in operands]
        if exact_function is operator.pow and np.any(as_float(values[1]) < 0):
            return None
        result, is_large = arithmetic.compute_exactly(exact_function, values)
        self.differs_from_legacy |= is_large
        return result

    def _apply_bitwise(self, op: ast.AST, operands: list[Operand]) -> Any:
        values = [operand.value for operand in operands]
        if not isinstance(op, ast.Invert):
            self.differs_from_legacy |= not all(map(arithmetic.is_binary, values))
            return arithmetic.apply_bitwise(_BITWISE_OPERATORS[type(op)], *values)
        if not operands[0].is_integer:
            raise ValueError(
                f"~ needs booleans or integers, but {ast.unparse(operands[0].node)} holds floats other than "
                "0 and 1; compare first, as in ~(x > 0)"
            )
        self.differs_from_legacy = True
        column_type = self.columns.get_common_type(operands[0].node)
        all_bits = int(np.iinfo(str(column_type)).max) if column_type in UNSIGNED_TYPES else -1
        return arithmetic.compute_exactly(operator.sub, [all_bits, values[0]])[0]


@lru_cache(maxsize=256)
def _has_float64_loop(function: np.ufunc) -> bool:
    return "d->d" in function.types


def _is_logical(operand: Operand) -> bool:
    """Booleans with missing values are held as floats."""
    return not operand.is_integer and (
        get_dtype_kind(operand.value) != "f" or arithmetic.is_binary(operand.value)
    )


def _is_integer_compatible(operand: Operand) -> bool:
    value = operand.value
    return operand.is_integer or is_boolean(value) or (isinstance(value, float) and value != value)


def _is_large(integers: Any) -> bool:
    return get_dtype_kind(integers) != "f" and (
        arithmetic.find_max_magnitude(integers) >= arithmetic.EXACT_INTEGER_LIMIT
    )


def _convert_whole_constants(operands: list[Operand]) -> list[Operand]:
    """Convert a constant such as 1.7e18 to an integer if another operand would be rounded as a float."""
    are_whole = [isinstance(operand.value, float) and operand.value.is_integer() for operand in operands]
    if not any(are_whole) or not any(operand.is_integer and _is_large(operand.value) for operand in operands):
        return operands
    return [
        Operand(operand.node, int(operand.value), True) if is_whole else operand
        for operand, is_whole in zip(operands, are_whole, strict=True)
    ]


def _recognize_integers(value: Any) -> tuple[Any, bool]:
    """Identify the Python integers that user code returns, as `shift` and `diff` do for large integers."""
    if (
        get_dtype_kind(value) != "O"
        or not isinstance(value, pandas.Series)
        or value.dtype != object
        or pandas.api.types.infer_dtype(value) not in ("integer", "integer-na")
    ):
        return value, False
    value = value.where(value.notna(), np.nan)
    return (arithmetic.narrow_integers(value) if value.hasnans else value), True


def _coerce_operand(operand: Operand, op: ast.AST) -> Any:
    """Convert an operand of `op`: booleans to integers, and both operands of a power to floating point."""
    value = operand.value
    if isinstance(value, Basis):
        raise ValueError("a transform with several columns cannot be used in arithmetic")
    dtype = getattr(value, "dtype", None)
    if operand.is_integer and dtype == np.dtype(object):
        return as_float(value)
    if (isinstance(value, str | list | tuple) or dtype == np.dtype(object)) and isinstance(
        op, ast.Mult | ast.Mod
    ):
        raise ValueError("text and lists cannot be multiplied or divided")
    if isinstance(op, ast.Pow):
        return value * 1.0
    return value.astype(np.int64) if dtype == np.dtype(np.bool_) else value
