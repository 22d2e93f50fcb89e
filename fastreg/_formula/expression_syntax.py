"""Parsing of the Python expressions in a formula, and the allowlist of syntax for saved formulas."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fastreg._formula.transforms import CONSTANTS, ELEMENTWISE_FUNCTIONS, STATEFUL_TRANSFORMS

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STRING_OR_QUOTED_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_PLACEHOLDER = "_fastreg_quoted_"
_SHADOWED = "is_shadowed"


class _QuotedNameRestorer(ast.NodeTransformer):
    """Replaces each backtick placeholder and each ``Q("name")`` by an `ast.Name` with the unquoted name."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id.startswith(_PLACEHOLDER):
            node.id = self.names[int(node.id.removeprefix(_PLACEHOLDER))]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return ast.copy_location(ast.Name(name, ast.Load()), node)
        return self.generic_visit(node)


@lru_cache(maxsize=1024)
def parse_expression(code: str, shadowed_names: frozenset[str] = frozenset()) -> ast.expr:
    """Parse `code` to a syntax tree. The tree is cached and must not be mutated.

    The `shadowed_names` refer to the caller's objects, so they have no dotted name and are not allowlisted.
    """
    names: list[str] = []

    def insert_placeholder(match: re.Match[str]) -> str:
        if match[1] is not None:
            return match[1]
        names.append(match[2])
        return f" {_PLACEHOLDER}{len(names) - 1} "

    try:
        tree = ast.parse(_STRING_OR_QUOTED_NAME.sub(insert_placeholder, code).strip(), mode="eval")
        body: ast.expr = _QuotedNameRestorer(names).visit(tree).body
    except (SyntaxError, RecursionError, MemoryError, IndexError) as error:
        raise ValueError(f"{code!r} is not a valid expression") from error
    for node in ast.walk(body) if shadowed_names else ():
        if isinstance(node, ast.Name) and node.id in shadowed_names:
            vars(node)[_SHADOWED] = True
    return body


def get_dotted_name(node: ast.AST) -> str | None:
    """The source text of a name such as ``x`` or ``np.log``, or None for any other node."""
    if isinstance(node, ast.Attribute):
        prefix = get_dotted_name(node.value)
        return prefix and f"{prefix}.{node.attr}"
    return node.id if isinstance(node, ast.Name) and not hasattr(node, _SHADOWED) else None


def get_called_name(node: ast.AST) -> str | None:
    """The dotted name of the function that `node` calls, or None if it is no call."""
    return get_dotted_name(node.func) if isinstance(node, ast.Call) else None


def list_names(tree: ast.AST) -> set[str]:
    """Every bare name in `tree`."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def is_allowlisted_call(node: ast.AST) -> bool:
    """Whether `node` calls an allowlisted elementwise function or stateful transform."""
    return isinstance(node, ast.Call) and (
        get_dotted_name(node.func) in ELEMENTWISE_FUNCTIONS
        or get_dotted_name(node.func) in STATEFUL_TRANSFORMS
    )


def walk_operands(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, without descending into allowlisted function or constant names."""
    yield node
    if isinstance(node, ast.Attribute) and get_dotted_name(node) in CONSTANTS:
        return
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func and is_allowlisted_call(node)):
            yield from walk_operands(child)


@lru_cache(maxsize=1024)
def find_calls(tree: ast.expr) -> tuple[ast.Call, ...]:
    """The calls in `tree`, in breadth-first order. Saved files identify a call by its index in this order."""
    return tuple(node for node in ast.walk(tree) if isinstance(node, ast.Call))


@lru_cache(maxsize=1024)
def find_disallowed_node(tree: ast.expr) -> ast.AST | None:
    """The first node of `tree` that is not a name, a literal, an operator or an allowlisted call, or None."""
    return next((node for node in walk_operands(tree) if not _is_allowlisted(node)), None)


def _is_allowlisted(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return value is None or isinstance(value, int | float | str)
        case ast.BinOp(op=op) | ast.UnaryOp(op=op):
            return type(op) in OPERATORS
        case ast.Compare(ops=ops):
            return all(type(op) in OPERATORS for op in ops)
        case ast.Attribute():
            return get_dotted_name(node) in CONSTANTS
        case ast.keyword(arg=name):
            return name is not None and not name.startswith("_") and name not in ("out", "copy", "where")
        case ast.Call():
            return is_allowlisted_call(node)
    return isinstance(node, ast.Name | ast.List | ast.Tuple | ast.Load) or type(node) in OPERATORS
