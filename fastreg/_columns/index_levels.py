"""The named levels of a pandas index, which serve as key columns."""

from typing import Any

lazy import pandas

from fastreg._utils.optional_imports import is_library_instance


def list_index_levels(table: Any) -> list[str | None]:
    """The name of each level of the index of `table`. A table of another library has none."""
    if not is_library_instance(table, "pandas", "DataFrame", "Series"):
        return []
    return [None if name is None else str(name) for name in table.index.names]


def read_index_level(table: Any, name: str) -> Any:
    """The labels in the level `name`, which must be one of `list_index_levels`."""
    index, level = table.index, list_index_levels(table).index(name)
    if isinstance(index, pandas.MultiIndex):
        return pandas.Categorical.from_codes(index.codes[level], index.levels[level], validate=False)
    return index
