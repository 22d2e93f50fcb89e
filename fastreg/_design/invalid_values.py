"""Location and reporting of the first invalid value, after a pass has detected that one exists."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import CategoricalColumns, CsrColumns, Table
lazy from fastreg._design.schema import Schema

type OutcomePredicate = Callable[[NDArray[np.float64]], NDArray[np.bool_]]
# Cells scanned per batch, which limits the dense float64 copy to 1 MB.
_BATCH_CELLS = 1 << 17


def check_table_values(
    table: Table, schema: Schema, first_row: int, is_valid_outcome: OutcomePredicate | None, outcome_rule: str
) -> None:
    """Raise ValueError for the first row with a value that is missing, infinite or out of its range."""
    collapsed, column_sources = _collapse_parts(table)
    sparse = next((part for part in table.parts if isinstance(part, CsrColumns)), None)
    outcome_columns = slice(collapsed.width, collapsed.width + table.n_targets)
    weight_column = outcome_columns.stop
    batch_rows = max(1, _BATCH_CELLS // (weight_column + 2))
    for start in range(0, table.n_rows, batch_rows):
        rows = collapsed.read_dense_rows(start, min(start + batch_rows, table.n_rows))
        if sparse is not None:
            _copy_non_finite_entries(sparse, start, rows[:, column_sources.index(sparse)])
        is_missing = np.isnan(rows)
        is_invalid = np.isinf(rows) if table.drop_missing else ~np.isfinite(rows)
        is_invalid[:, weight_column] |= rows[:, weight_column] < 0
        if is_valid_outcome is not None:
            with np.errstate(all="ignore"):
                is_out_of_range = ~is_valid_outcome(rows[:, outcome_columns])
            is_invalid[:, outcome_columns] |= is_out_of_range & ~is_missing.any(axis=1, keepdims=True)
        if table.weights is not None:
            is_invalid[rows[:, weight_column] == 0] = False
        if not is_invalid.any():
            continue
        row, column = divmod(int(is_invalid.argmax()), is_invalid.shape[1])
        value = float(rows[row, column])
        if column < collapsed.width:
            column_description = (
                f"X column {_get_source_name(table, schema, column_sources[column], start + row, value)!r}"
            )
        elif column < weight_column:
            name = schema.target_names[column - collapsed.width]
            column_description = "y" if name == "y" else f"y column {name!r}"
        else:
            column_description = "weights" if column == weight_column else "offset"
        rule = "zero or positive" if column == weight_column else outcome_rule
        raise ValueError(_format_error(column_description, first_row + start + row, value, rule))


def _format_error(column_description: str, row: int, value: float, rule: str) -> str:
    if np.isnan(value):
        return (
            f"{column_description} has a missing value (NaN or null) in row {row}; "
            "fill it in, or leave such rows out of a fit with missing='drop'"
        )
    if np.isinf(value):
        return f"{column_description} is infinite ({value}) in row {row}; fix the value or remove the row"
    return f"{column_description} must be {rule}, but row {row} holds {value!r}"


def _collapse_parts(table: Table) -> tuple[Table, list[Any]]:
    """Collapse each coded or sparse part to one column.

    Returns the collapsed table and the source of each column: its model column position, or the collapsed
    part.
    """
    parts: list[Any] = []
    column_sources: list[Any] = []
    column = 0
    for part in table.parts:
        width = _get_part_width(part)
        if isinstance(part, CategoricalColumns):
            parts.append(
                CategoricalColumns(part.codes, np.zeros(len(part.positions), np.int32), 1, part.values)
            )
        else:
            parts.append(np.broadcast_to(0.0, table.n_rows) if isinstance(part, CsrColumns) else part)
        column_sources += (
            [part] if isinstance(part, CategoricalColumns | CsrColumns) else range(column, column + width)
        )
        column += width
    return Table(
        table.n_rows, parts, table.targets, table.weights, table.offset, table.drop_missing
    ), column_sources


def _get_part_width(part: Any) -> int:
    if isinstance(part, CategoricalColumns | CsrColumns):
        return part.width
    return 1 if part.ndim == 1 else int(part.shape[1])


def _copy_non_finite_entries(sparse: CsrColumns, start: int, column: NDArray[np.float64]) -> None:
    """Write a non-finite entry of each row, if any, to `column`. Infinity takes precedence over NaN."""
    indptr = sparse.indptr[start : start + len(column) + 1]
    data = sparse.data[indptr[0] : indptr[-1]]
    for predicate in (np.isnan, np.isinf):
        entries = np.flatnonzero(predicate(data))
        column[np.searchsorted(indptr, entries + indptr[0], side="right") - 1] = data[entries]


def _get_source_name(table: Table, schema: Schema, source: Any, row: int, value: float) -> str:
    """The term name for the column of the collapsed table that came from `source`."""
    if isinstance(source, int):
        return schema.get_term_name(source)
    part_index = next(k for k, part in enumerate(table.parts) if part is source)
    start = sum(map(_get_part_width, table.parts[:part_index]))
    if isinstance(source, CsrColumns):
        entries = slice(source.indptr[row], source.indptr[row + 1])
        predicate = np.isnan if np.isnan(value) else np.isinf
        return schema.get_term_name(start + int(source.indices[entries][predicate(source.data[entries])][0]))
    return schema.get_term_name(start, is_empty=source.width == 0)
