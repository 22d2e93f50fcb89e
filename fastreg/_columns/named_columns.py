"""Splitting of an argument that holds several columns into named columns, without copies."""

from collections.abc import Mapping
from typing import Any

from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.series_adapters import is_series
from fastreg._utils.optional_imports import is_library_instance


def split_named_columns(value: Any, argument_name: str, default_name: str) -> dict[str, Any] | None:
    """The columns of a dict, a table or a series, or None if `value` has no names. pandas keeps its index."""
    if isinstance(value, Mapping):
        return {str(name): column for name, column in value.items()}
    if is_series(value):
        name = getattr(value, "name", None)
        return {default_name if name in (None, "") else str(name): value}
    if (frame := as_frame(value, argument_name)) is None:
        return None
    frame.select_columns(frame.names)
    is_pandas = is_library_instance(value, "pandas", "DataFrame")
    return {
        name: value.iloc[:, position] if is_pandas else frame.get_native_column(position)
        for name, position in zip(frame.names, frame.get_column_positions(frame.names), strict=True)
    }
