"""Inspect the plan of a Polars LazyFrame for results that may differ between executions.

The plan is read through the node visitor that Polars provides for external engines, because `explain` omits
the ``maintain_order`` of a join.
"""

from typing import Any

import polars as pl


def has_float32_reductions(query: pl.LazyFrame) -> bool:
    """Whether `query` may contain float32 sums, whose rounding depends on how its threads are scheduled."""
    return pl.Float32 in query.collect_schema().dtypes() or "AGGREGATE" in query.explain(optimized=False)


def find_unordered_operation(query: pl.LazyFrame) -> str | None:
    """The name of an operation that leaves the row order of `query` undefined, or None if it is defined."""
    return _find_unordered_node(query, query._ldf.visit())


def _find_unordered_node(query: pl.LazyFrame, visitor: Any) -> str | None:
    inputs = visitor.get_inputs()
    try:
        node = visitor.view_current_node()
    except NotImplementedError:
        # Python callbacks and sources have no view, and return rows in the order that they produce them.
        node = None
    match type(node).__name__:
        case "GroupBy" if node.keys and not node.maintain_order:
            return "group_by"
        case "Distinct" if not node.options[2]:
            return "unique"
        case "Union" if not node.maintain_order:
            return "union"
        case "Select" if any(_is_unordered_unique(visitor, expression) for expression in node.expr):
            return "unique"
        case "Join":
            join_type, *_, maintained_side = node.options
            if maintained_side == "none" and join_type[0] != "AsOf":
                return "join"
            inputs = {"left": inputs[:1], "none": inputs[:1], "right": inputs[1:]}.get(
                maintained_side, inputs
            )
        case "Sort":
            sort_node, is_stable = visitor.get_node(), node.sort_options[0]
            operation = _find_unordered_input(query, visitor, inputs) if is_stable else "sort"
            visitor.set_node(sort_node)
            return None if operation is None or _has_unique_sort_key(query, visitor, node) else operation
    return _find_unordered_input(query, visitor, inputs)


def _find_unordered_input(query: pl.LazyFrame, visitor: Any, inputs: list[int]) -> str | None:
    for input_node in inputs:
        visitor.set_node(input_node)
        if (operation := _find_unordered_node(query, visitor)) is not None:
            return operation
    return None


def _is_unordered_unique(visitor: Any, expression: Any) -> bool:
    return getattr(_view_expression(visitor, expression), "function_data", None) == ("unique", False)


def _has_unique_sort_key(query: pl.LazyFrame, visitor: Any, node: Any) -> bool:
    """Whether the sort `node` has no ties. This runs `query`, which must still have the key columns."""
    keys = [_view_expression(visitor, key) for key in node.by_column]
    names = {key.name for key in keys if type(key).__name__ == "Column"} & {*query.collect_schema()}
    return bool(names) and not query.select(pl.selectors.by_name(*names)).collect().is_duplicated().any()


def _view_expression(visitor: Any, expression: Any) -> Any:
    """The view of `expression`, or None for a Python callback, which has no view."""
    try:
        return visitor.view_expression(expression.node)
    except NotImplementedError:
        return None
