"""Formula expressions as the value of `weights`, `offset` or a key, as in ``offset="log(exposure)"``.

A fit stores the text and evaluates it on new rows, also after loading. It is therefore limited to the allowlist of
saved formulas, reads no variable of the caller, and depends on one row at a time.
"""

import ast
from collections.abc import Collection

from fastreg._columns.column_reader import Column
from fastreg._columns.frame_adapters import Frame
from fastreg._formula.expression_evaluator import Expression
from fastreg._formula.expression_syntax import find_disallowed_node, is_allowlisted_call, walk_operands
from fastreg._formula.r_syntax import check_token
from fastreg._formula.transforms import Basis


def parse_option(text: str, available_columns: Collection[str]) -> Expression | None:
    """The expression in `text`, or None if it is more likely a misspelt name, such as "unit-price"."""
    try:
        tree = Expression(text, (), {}).tree
    except ValueError:
        return None
    nodes = list(walk_operands(tree))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = tuple(
        dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node not in functions)
    )
    is_call = any(map(is_allowlisted_call, nodes))
    is_expression = is_call or all(name in available_columns for name in names)
    return Expression(text, names, {}) if names and is_expression else None


def list_expression_columns(text: str, available_columns: Collection[str]) -> tuple[str, ...]:
    """The columns that `text` reads, which is not one of `available_columns`."""
    expression = parse_option(text, available_columns)
    return (text,) if expression is None else expression.columns


def evaluate_option(text: str, frame: Frame, argument_name: str) -> Column:
    """The values of `text`, which is not a column of `frame`."""
    expression = parse_option(text, frame.names)
    if expression is None:
        raise frame.make_missing_column_error(text)
    if "`" not in text:
        check_token(text, "python")
    if find_disallowed_node(expression.tree) is None and not expression.has_stateful_transform():
        fitted, values = expression.fit_transform(frame, None)
        if not (fitted.row_dependence or isinstance(values, Basis)):
            return values
    raise ValueError(
        f"{argument_name}={text!r} must compute each row's value from that row, with operators and the functions "
        "of a saved formula; compute it as a column instead"
    )
