"""Encoding of new rows with a fixed schema, for prediction, residuals and the chunks of a stream."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray
lazy from numpy.typing import NDArray

from fastreg._columns.arrays import REAL_KINDS, as_array, is_number
from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import as_single_array, read_column
from fastreg._columns.exact_numbers import EXACT_INTEGER_LIMIT
from fastreg._columns.frame_adapters import Frame, MappingFrame, as_frame
from fastreg._columns.series_adapters import is_series
from fastreg._columns.sparse import is_sparse
from fastreg._design.auxiliary_columns import (
    AuxiliaryColumns,
    check_target_names,
    collect_column_names,
    is_name_list,
    wrap_label_list,
)
from fastreg._design.column_blocks import build_parts
from fastreg._design.dataset import Dataset
from fastreg._design.dataset_assembly import assemble_dataset, read_matrix
from fastreg._design.factors import Factor
from fastreg._design.level_matching import match_levels
from fastreg._design.term_layout import Design
from fastreg._engine.table import Table
from fastreg._utils.optional_imports import is_library_instance
from fastreg._utils.validation import check_choice
lazy from fastreg._design.key_arguments import list_key_columns
lazy from fastreg._design.schema import Schema
lazy from fastreg._formula.expression_evaluator import GroupReader


def wrap_numeric_rows(schema: Schema, X: Any) -> Table | None:
    """Wrap a numeric array or row without encoding, or return None if `encode_dataset` is needed."""
    if type(X) is list and X and {float, int}.issuperset(map(type, X)):
        if not -EXACT_INTEGER_LIMIT < min(X) <= max(X) < EXACT_INTEGER_LIMIT:
            return None
        X = np.array(X)
    if type(X) is not ndarray or schema.design is not None or X.dtype.kind not in REAL_KINDS:
        return None
    if X.shape[1:] == (schema.width,):
        return Table(len(X), (X,))
    return Table(1, (X[None],)) if X.shape == (schema.width,) and schema.width else None


def encode_dataset(
    schema: Schema,
    X: Any,
    y: Any = None,
    weights: Any = None,
    offset: Any = None,
    unseen: str = "raise",
    missing: str = "raise",
    clusters: Any = None,
    first_row: int = 0,
    time: Any = None,
    absorb: Any = None,
    read_group_codes: Callable[[int], NDArray[np.intp]] | None = None,
) -> Dataset:
    """Encode new rows as the model columns of `schema`, matching columns by name and levels by value.

    `y`, `weights`, `offset` and the keys may name columns of `X`, and `y` may name computed outcomes from
    `schema.target_names`. With ``unseen="zero"``, an unseen level is zero in all its factor's columns.
    A formula's lags stay within the groups of ``read_group_codes(n_rows)``.
    """
    check_choice(unseen, "unseen", ("raise", "zero"))
    design, has_class_outcome = schema.design, schema.class_factor is not None
    if has_class_outcome:
        y = wrap_label_list(y)
    frame = as_frame(X, "X") or _as_named_frame(schema, X)
    if frame is None:
        if schema.auxiliary_factors and schema.offsets:
            raise TypeError(
                f"the fit has {schema.offsets[0].name}, so X must be a table or a dict; or pass offset="
            )
        part, n_rows = _read_positional_matrix(schema, X)
        is_column = is_library_instance(X, "pandas", "Series") and n_rows == len(X)
        auxiliary = AuxiliaryColumns(
            n_rows, None, [("X", X.index)] if is_column else [], missing, has_class_outcome
        )
        auxiliary.read_arguments(y, weights, offset, clusters, time, absorb)
        return _match_targets_and_assemble(schema, [part], auxiliary, first_row)

    columns = _get_input_columns(schema, frame)
    auxiliary_factors = _resolve_outcomes(schema, y)
    y = None if auxiliary_factors else y
    auxiliary_factors += schema.offsets if schema.auxiliary_factors else []
    factor_columns = [name for factor in auxiliary_factors for name in factor.columns]
    key_columns = (
        () if clusters is time is absorb is None else list_key_columns(frame.names, clusters, time, absorb)
    )
    frame.select_columns(
        [*columns, *factor_columns, *collect_column_names(frame.names, y, weights, offset, *key_columns)]
    )
    auxiliary = AuxiliaryColumns(frame.n_rows, frame, frame.get_pandas_indexes(), missing, has_class_outcome)
    auxiliary.read_arguments(y, weights, offset, clusters, time, absorb)
    read_groups = None if read_group_codes is None else partial(read_group_codes, frame.n_rows)
    for factor in auxiliary_factors:
        auxiliary.add_factor(factor, factor.read_values(frame, None, read_groups))
    if design is not None:
        return _match_targets_and_assemble(
            schema,
            _build_design_parts(design, frame, auxiliary, unseen, first_row, read_groups),
            auxiliary,
            first_row,
        )
    parts = frame.read_columns(columns)
    if CategoricalColumn in map(type, parts):
        name = columns[list(map(type, parts)).index(CategoricalColumn)]
        raise TypeError(f"X column {name!r} holds text or categories, but the fit had numbers")
    return _match_targets_and_assemble(schema, parts, auxiliary, first_row)


def _match_targets_and_assemble(
    schema: Schema, parts: list[Any], auxiliary: AuxiliaryColumns, first_row: int
) -> Dataset:
    if auxiliary.targets and schema.target_names:
        if len(auxiliary.target_names) != len(schema.target_names):
            raise ValueError(
                f"y has {len(auxiliary.target_names)} columns, but the fit has {len(schema.target_names)}"
            )
        check_target_names(auxiliary.target_names, schema.target_names)
        if len(auxiliary.targets) > 1 and set(auxiliary.target_names) == set(schema.target_names):
            auxiliary.targets = [
                auxiliary.targets[auxiliary.target_names.index(name)] for name in schema.target_names
            ]
    return assemble_dataset(
        schema, parts, auxiliary, schema.design is None or schema.design.intercept, first_row
    )


def _resolve_outcomes(schema: Schema, y: Any) -> list[Factor]:
    """The factors that `y` names if any of them is a computed outcome, otherwise an empty list."""
    names = [y] if isinstance(y, str) else y if is_name_list(y) else []
    computed = {outcome.name: outcome for outcome in schema.auxiliary_factors}
    return [computed.get(name, Factor(name)) for name in names] if computed.keys() & set(names) else []


def _get_input_columns(schema: Schema, frame: Frame) -> tuple[str, ...]:
    """If the schema has no column names, match a dataframe by position unless it has the default names."""
    if schema.columns is not None:
        return schema.columns
    if isinstance(frame, MappingFrame) or set(schema.names) <= set(frame.names):
        return schema.names
    if len(frame.names) != schema.width:
        raise _make_width_error(schema, len(frame.names))
    return frame.names


def _as_named_frame(schema: Schema, X: Any) -> Frame | None:
    """Wrap records and Series by name, and unnamed labels as a schema's only column; otherwise None."""
    columns = schema.columns
    if columns is None:
        return None
    if isinstance(X, np.void):
        return as_frame(np.array([X]), "X")
    records = X if isinstance(X, list) else [X]
    if records and all(hasattr(record, "_asdict") for record in records):
        return as_frame([record._asdict() for record in records], "X")
    name = getattr(X, "name", None) if is_series(X) else None
    if len(columns) == 1 and str(name) == columns[0]:
        return MappingFrame({name: X}, "X")
    if is_library_instance(X, "pandas", "Series"):
        keys = set(map(str, X.index)) if X.index.dtype.kind == "O" or len(X) == len(columns) > 1 else set()
        if keys >= set(columns) or (X.index.dtype.kind == "O" and len(columns) > 1):
            if not X.index.is_unique:
                raise ValueError("X is one row, but its index repeats a name")
            return MappingFrame(X.to_dict(), "X")
    if len(columns) == 1 and isinstance(name, str) and name:
        return MappingFrame({name: X}, "X")
    if schema.design is None:
        return None
    factors = schema.design.factors
    if len(factors) == 1 and factors[0].expression is None and factors[0].levels is not None:
        return MappingFrame({columns[0]: X if is_series(X) else as_array(X, "X")}, "X")
    raise TypeError(
        "the fit has categories, interactions or transforms, so X must be a table or a dict with the "
        f"columns {', '.join(map(repr, columns))}, not {type(X).__name__}"
    )


def _read_positional_matrix(schema: Schema, X: Any) -> tuple[Any, int]:
    """Read an X without column names as one table part; return it with its row count."""
    if is_series(X):
        column = read_column(X, "X")
        if isinstance(column, CategoricalColumn):
            raise TypeError("X holds text or categories, but the fit had numbers")
        X = as_single_array(column)
    elif is_sparse(X):
        X = X.reshape(1, -1) if X.ndim == 1 and schema.width > 1 else X
    elif schema.width == 1 and isinstance(X, int | float | np.number):
        X = [X]
    elif isinstance(X, list | tuple) and len(X) == schema.width > 1 and all(map(is_number, X)):
        X = [X]  # Rounding is judged for each column, so a row must not be converted as one column.
    part, n_rows, width = read_matrix(X)
    if isinstance(part, ndarray) and part.ndim == 1 and schema.width != 1:
        if schema.width == 0 or (n_rows == 0 and schema.width > 1):
            return np.empty((n_rows, schema.width)), n_rows
        part, n_rows, width = part[None, :], 1, n_rows
    if width != schema.width:
        raise _make_width_error(schema, width)
    return part, n_rows


def _make_width_error(schema: Schema, width: int) -> ValueError:
    return ValueError(f"X has {width} column{'s' * (width != 1)}, but the fit has {schema.width}")


def _build_design_parts(
    design: Design,
    frame: Frame,
    auxiliary: AuxiliaryColumns,
    unseen: str,
    first_row: int,
    read_groups: GroupReader | None = None,
) -> list[Any]:
    """Excluded rows are not checked for unseen levels or for values outside a spline's bounds."""
    stateful_expressions = {
        i: f.expression
        for i, f in enumerate(design.factors)
        if f.expression and f.expression.has_stateful_transform()
    }
    value_by_factor = {
        i: factor.read_values(frame, None, read_groups)
        for i, factor in enumerate(design.factors)
        if i not in stateful_expressions
    }
    if stateful_expressions:
        probes = (
            [
                expression.probe_missing_rows(frame, read_groups)
                for expression in stateful_expressions.values()
            ]
            if auxiliary.drop_missing
            else []
        )
        kept_mask = auxiliary.find_kept_mask([*value_by_factor.values(), *probes])
        value_by_factor |= {
            i: design.factors[i].read_values(frame, kept_mask, read_groups) for i in stateful_expressions
        }
    values = [value_by_factor[i] for i in range(len(value_by_factor))]
    find_kept_mask = partial(auxiliary.find_kept_mask, values)
    level_positions = {
        i: match_levels(factor, value, find_kept_mask, unseen, first_row)
        for i, (factor, value) in enumerate(zip(design.factors, values, strict=True))
        if isinstance(value, CategoricalColumn)
    }
    return build_parts(design, values, level_positions)
