"""Evaluation of an expression so that lags and other uses of the row order stay within each group."""

import ast
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._formula.row_dependence import RowDependence, list_row_wise_operands, list_sequence_methods
from fastreg._formula.tree_evaluator import TreeEvaluator

_POSITIONAL_ACCESSORS = frozenset({"iloc", "iat", "loc", "at", "values"})


def uses_row_order(evaluator: TreeEvaluator, dependence: RowDependence) -> bool:
    """Whether the evaluated tree, or one of its aggregates, depends on the order of the rows."""
    return RowDependence.ROW_ORDER in dependence or any(
        _is_positional_aggregate(evaluator, node) or list_sequence_methods(evaluator, node)
        for node in evaluator.node_values
        if evaluator.is_aggregate(node)
    )


class GroupEvaluator(TreeEvaluator):
    """Repeats the evaluation `ungrouped`, with each operation that is not row-wise applied group by group.

    Stateful transforms and aggregates are still fitted on all the groups, which share their model columns.
    """

    def __init__(self, ungrouped: TreeEvaluator, group_codes: NDArray[np.intp]) -> None:
        state = ungrouped.program.state
        program = ungrouped.program._replace(state={k: v for k, v in state.items() if isinstance(v, dict)})
        super().__init__(program, ungrouped.columns, ungrouped.mode, ungrouped.kept_mask)
        self.ungrouped, self.group_codes = ungrouped, group_codes

    def _compute_node(self, node: ast.expr) -> Any:
        ungrouped = self.ungrouped
        if not _is_positional_aggregate(ungrouped, node) and (
            not ungrouped.propagator.has_value_per_row(node)
            or not self.reads_column(node)
            or list_row_wise_operands(ungrouped, node) is not None
        ):
            return super()._compute_node(node)
        if node in ungrouped.integer_nodes:
            self.integer_nodes.add(node)
        # pandas computes the commonest lags for all the groups at once.
        match node:
            case ast.Call(ast.Attribute(receiver, "shift" | "diff" as method), args, []):
                pass
            case ast.Call(_, [receiver, *args], []) if self.is_lag_call(node):
                method = "shift"
            case _:
                return self._evaluate_each_group(node)
        series = ungrouped.node_values.get(receiver)
        if not isinstance(series, pandas.Series) or series.dtype.kind != "f":
            return self._evaluate_each_group(node)
        groups = self.evaluate_sequence(receiver).groupby(self.group_codes, sort=False)
        return getattr(groups, method)(*map(self.evaluate_node, args))

    def _evaluate_each_group(self, node: ast.expr) -> Any:
        self._fit_descendants(node)
        order = np.argsort(self.group_codes, kind="stable")
        missing_mask, pieces = np.zeros(len(order), np.bool_), []
        for rows in np.split(order, np.flatnonzero(np.diff(self.group_codes[order])) + 1):
            evaluator = self.take_rows(rows)
            value = evaluator.evaluate_node(node)
            missing_mask[rows] = evaluator.find_implicit_missing(node)
            container = pandas.DataFrame if np.ndim(value) == 2 else pandas.Series
            pieces.append(container(value if np.ndim(value) else [value] * len(rows)).set_axis(rows))
        self.propagator.node_masks[node] = missing_mask
        result = pandas.concat(pieces).sort_index().reset_index(drop=True)
        return result.to_numpy() if isinstance(self.ungrouped.node_values[node], np.ndarray) else result

    def _fit_descendants(self, node: ast.AST) -> None:
        """Fit the state inside `node` again, since its inputs may hold lags."""
        for child in ast.iter_child_nodes(node):
            has_state = self.node_indices.get(child) in self.ungrouped.program.state
            if (
                has_state
                and isinstance(child, ast.expr)
                and not _is_positional_aggregate(self.ungrouped, child)
            ):
                self.evaluate_node(child)
            else:
                self._fit_descendants(child)


def _is_positional_aggregate(evaluator: TreeEvaluator, node: ast.AST) -> bool:
    """Whether `node` selects one row by its position, as ``x.iloc[0]`` does."""
    match node:
        case ast.Subscript(ast.Attribute(receiver, accessor)) if accessor in _POSITIONAL_ACCESSORS:
            pass
        case ast.Subscript(receiver):
            pass
        case _:
            return False
    return (
        evaluator.is_aggregate(node)
        and evaluator.propagator.has_value_per_row(receiver)
        and not np.ndim(evaluator.node_values[node])
    )
