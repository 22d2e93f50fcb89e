"""Fast path that encodes one row, given as a dict, as model columns in a few microseconds.

It returns None for unsupported or invalid input. The caller then falls back to `encode_dataset`, which raises
any errors.
"""

import ast
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastreg._design.factors import Factor
from fastreg._design.schema import Schema
from fastreg._design.term_layout import Design, TermBlock
from fastreg._formula.arithmetic import EXACT_INTEGER_LIMIT
from fastreg._formula.expression_evaluator import Expression
from fastreg._formula.expression_syntax import OPERATORS, get_dotted_name

type RowEncoder = Callable[[Any, str], list[float] | None]
type _Getter = Callable[[dict[Any, Any]], Any]

_NUMERIC_TYPES = frozenset({float, int, bool, np.bool_, *(np.dtype(code).type for code in "efdbhilqBHILQ")})
_SCALAR_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "I": float,
    **{prefix + "abs": abs for prefix in ("", "np.")},
    **{
        prefix + name: getattr(math, name)
        for name in ("cos", "exp", "expm1", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh")
        for prefix in ("", "np.")
    },
}
_NO_COLUMN = -1
# Larger literals use the general path, because converting them to float could overflow.
_MAX_LITERAL = 1e300


class _UnsupportedTermError(Exception):
    """The design has a term that only `encode_dataset` can evaluate."""


def make_row_encoder(schema: Schema) -> RowEncoder:
    """Build a function that encodes a dict of scalars, or returns None if `encode_dataset` is needed."""
    design = schema.design
    names = schema.names if design is None else ()
    numeric_columns = list(enumerate(names))
    categorical_lookups: list[tuple[str, dict[Any, int]]] = []
    interaction_writers: list[Callable[[dict[Any, Any], str, list[float]], None]] = []
    start = len(names)
    try:
        for block, width in zip(design.blocks, design.widths, strict=True) if design else ():
            assert design is not None
            (i, reduced), *other_codings = block.codings
            factor = design.factors[i]
            key = _get_input_column(factor)
            if other_codings or block.scale != 1 or key is None:
                interaction_writers.append(_make_interaction_writer(design, block, start))
            elif factor.levels is None:
                numeric_columns.append((start, key))
            else:
                categorical_lookups.append((key, _make_level_lookup(factor, reduced, start, 1)))
            start += width
    except _UnsupportedTermError:
        return lambda mapping, unseen: None
    if not names and design is None:
        # With no column to inspect, the row count of the input is unknown.
        return lambda mapping, unseen: None
    zeros = [0.0] * start

    def encode_row(mapping: Any, unseen: str) -> list[float] | None:
        if type(mapping) is not dict or (unseen != "raise" and unseen != "zero"):
            return None
        row = zeros.copy()
        try:
            for column, key in numeric_columns:
                value = mapping[key]
                if type(value) is not float:
                    value = _as_finite_float(value)
                if value - value:  # NaN or infinite
                    return None
                row[column] = value
            for key, lookup in categorical_lookups:
                level_column = lookup.get(mapping[key])
                if level_column is None:
                    _check_unseen_level(mapping[key], lookup, unseen)
                elif level_column >= 0:
                    row[level_column] = 1.0
            for write_entry in interaction_writers:
                write_entry(mapping, unseen, row)
        except KeyError, TypeError, ValueError, ArithmeticError:
            return None
        return row

    return encode_row


def _as_finite_float(value: Any) -> float:
    if type(value) not in _NUMERIC_TYPES:
        raise TypeError
    number = float(value)
    # This also rejects NaN. An integer beyond the limit keeps its digits only in the general path.
    if not -EXACT_INTEGER_LIMIT < number < EXACT_INTEGER_LIMIT:
        raise ValueError
    return number


def _check_unseen_level(level: Any, lookup: dict[Any, int], unseen: str) -> None:
    """A label of another type than the levels may represent one of them, which the general path decides."""
    if unseen != "zero" or type(level) not in (str, int) or type(level) is not type(next(iter(lookup), None)):
        raise KeyError(level)


def _get_input_column(factor: Factor) -> str | None:
    """The name of the input column if `factor` uses it untransformed, otherwise None."""
    if factor.expression is None:
        return factor.name
    tree = factor.expression.tree
    return tree.id if isinstance(tree, ast.Name) else None


def _make_level_lookup(factor: Factor, reduced: bool, start: int, stride: int) -> dict[Any, int]:
    if reduced and factor.contrast is not None:
        raise _UnsupportedTermError
    columns = {level: start + stride * k for k, level in enumerate(factor.list_column_keys(reduced))}
    return dict.fromkeys(factor.levels or (), _NO_COLUMN) | columns


def _make_interaction_writer(
    design: Design, block: TermBlock, start: int
) -> Callable[[dict[Any, Any], str, list[float]], None]:
    """Build a function that writes the single nonzero entry of `block` into a row."""
    getters: list[_Getter] = []
    categorical_lookups = []
    stride = 1
    for i, reduced in block.codings:
        factor = design.factors[i]
        key = _get_input_column(factor)
        if factor.levels is not None and key is not None:
            categorical_lookups.append((key, _make_level_lookup(factor, reduced, 0, stride)))
        elif factor.levels is not None or factor.fields is not None:
            raise _UnsupportedTermError
        elif factor.expression is None:
            getters.append(_make_column_getter(factor.name))
        else:
            getters.append(_compile_scalar_expression(factor.expression, factor.expression.tree))
        stride *= factor.count_columns(reduced)
    scale = float(block.scale)

    def write_entry(mapping: dict[Any, Any], unseen: str, row: list[float]) -> None:
        value, column, has_column = scale, start, True
        for getter in getters:
            value *= getter(mapping)
        if type(value) is not float or value - value:
            raise ValueError
        for key, lookup in categorical_lookups:
            column_offset = lookup.get(mapping[key])
            if column_offset is None:
                _check_unseen_level(mapping[key], lookup, unseen)
            if column_offset is None or column_offset < 0:
                has_column = False
            else:
                column += column_offset
        if has_column:
            row[column] = value

    return write_entry


def _make_column_getter(name: str) -> _Getter:
    return lambda mapping: _as_finite_float(mapping[name])


def _compile_sum(add: Callable[[float, float], float], get_left: _Getter, get_right: _Getter) -> _Getter:
    """A sum can cancel the leading digits of rounded integers, so large terms need the exact general path."""

    def get_sum(mapping: dict[Any, Any]) -> float:
        left, right = get_left(mapping), get_right(mapping)
        if abs(left) >= EXACT_INTEGER_LIMIT or abs(right) >= EXACT_INTEGER_LIMIT:
            raise OverflowError
        return add(left, right)

    return get_sum


def _compile_scalar_expression(expression: Expression, node: ast.expr) -> _Getter:
    """Compile arithmetic, elementary functions and scaling transforms to a function of one row."""
    match node:
        case ast.Name(name) if name in expression.columns:
            return _make_column_getter(name)
        case ast.Constant(int(constant) | float(constant)) if abs(constant) < _MAX_LITERAL:
            number = float(constant)
            return lambda mapping: number
        case ast.UnaryOp(ast.USub(), operand):
            get_operand = _compile_scalar_expression(expression, operand)
            return lambda mapping: -get_operand(mapping)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow() as op, right):
            get_left, get_right, binary_operator = (
                _compile_scalar_expression(expression, left),
                _compile_scalar_expression(expression, right),
                OPERATORS[type(op)],
            )
            binary_operator = math.pow if isinstance(op, ast.Pow) else binary_operator
            if isinstance(op, ast.Add | ast.Sub):
                return _compile_sum(binary_operator, get_left, get_right)
            return lambda mapping: binary_operator(get_left(mapping), get_right(mapping))
        case ast.Call(function, [argument], []) if get_dotted_name(function) in _SCALAR_FUNCTIONS:
            get_operand, scalar_function = (
                _compile_scalar_expression(expression, argument),
                _SCALAR_FUNCTIONS[str(get_dotted_name(function))],
            )
            return lambda mapping: scalar_function(get_operand(mapping))
        case ast.Call(ast.Name("center" | "scale" | "standardize"), [argument], []):
            get_operand, state = (
                _compile_scalar_expression(expression, argument),
                expression.state[expression.list_calls().index(node)],
            )
            center, scale = float(state["center"]), 1.0 if state["scale"] is None else float(state["scale"])
            return lambda mapping: (get_operand(mapping) - center) / scale
    raise _UnsupportedTermError
