"""Matching of the `y` of new rows to the outcomes that a formula computes, as in ``log(price) ~ area``."""

from typing import Any

import numpy as np

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import as_float64
from fastreg._columns.frame_adapters import Frame, as_frame
from fastreg._design.auxiliary_columns import AuxiliaryColumns, is_name_list
from fastreg._design.factors import Factor
from fastreg._design.schema import Schema
from fastreg._engine.table import Table
from fastreg._formula.transforms import Basis


def resolve_computed_outcomes(schema: Schema, X: Any, y: Any) -> Any:
    """`y` with each name of an outcome's input column replaced by the name of that outcome.

    Raises ValueError if `y` holds the values of such a column of `X`, and the outcome has other values.
    """
    schema = schema.remove_offsets()
    if schema.has_count_outcome and not (isinstance(y, str) or is_name_list(y)):
        raise ValueError(f"omit y: the outcome {schema.target_names[0]} and its trials are computed from X")
    if isinstance(y, str):
        return _find_outcome_name(schema, y)
    if is_name_list(y):
        return [_find_outcome_name(schema, name) for name in y]
    if schema.class_factor is None and (frame := as_frame(X, "X")) is not None:
        for outcome in schema.auxiliary_factors:
            if set(outcome.columns) <= set(frame.names):
                _check_transformed(outcome, frame, y, schema.target_names)
    return y


def _find_outcome_name(schema: Schema, name: str) -> str:
    matches = [outcome.name for outcome in schema.auxiliary_factors if name in outcome.columns]
    if name in schema.target_names or not matches:
        return name
    if len(matches) > 1:
        raise ValueError(f"y={name!r} is an input of the outcomes {matches}; pass y=fit.target_names")
    return matches[0]


def _check_transformed(outcome: Factor, frame: Frame, y: Any, target_names: tuple[str, ...]) -> None:
    frame.select_columns(outcome.columns)
    auxiliary = AuxiliaryColumns(len(y), None, [], "raise")
    auxiliary.read_arguments(y, None, None, None)
    if len(y) != frame.n_rows or len(auxiliary.target_names) != len(target_names):
        return
    is_matched_by_name = set(auxiliary.target_names) == set(target_names)
    position = (auxiliary.target_names if is_matched_by_name else target_names).index(outcome.name)
    values = Table(len(y), auxiliary.targets).read_dense_rows(0, len(y))[:, position]

    def has_values(column: Any) -> bool:
        is_numeric = not isinstance(column, CategoricalColumn | Basis)
        return is_numeric and np.array_equal(as_float64(column), values, equal_nan=True)

    for name in outcome.columns:
        if has_values(frame.read_column(name)) and not has_values(outcome.read_values(frame)):
            raise ValueError(
                f"y holds the untransformed values of column {name!r}, but the fit's outcome is "
                f"{outcome.name}; pass y=fit.target_names to compute it from X"
            )
