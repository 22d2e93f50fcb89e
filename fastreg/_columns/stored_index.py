"""Detection of the columns in which Arrow and Parquet store the index of a pandas DataFrame."""

import json
import re
from functools import lru_cache
from typing import Any

# Polars discards the metadata that lists the index columns, but an unnamed index keeps this name.
_UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__")


def remove_index_columns(names: tuple[str, ...], arrow_schema: Any = None) -> tuple[str, ...]:
    """`names` without the index columns. `arrow_schema` is the table's schema if it is an Arrow table."""
    metadata = None if arrow_schema is None else arrow_schema.metadata
    return _filter_names(names, metadata.get(b"pandas") if metadata else None)


@lru_cache(maxsize=64)
def _filter_names(names: tuple[str, ...], pandas_metadata: bytes | None) -> tuple[str, ...]:
    index_columns = json.loads(pandas_metadata).get("index_columns", []) if pandas_metadata else []
    return tuple(
        name for name in names if name not in index_columns and not _UNNAMED_INDEX_PATTERN.fullmatch(name)
    )
