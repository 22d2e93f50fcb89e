"""Read DuckDB relations and objects with ``__arrow_c_stream__`` as Arrow tables of bounded size."""

import re
from collections.abc import Iterator
from typing import Any

from fastreg._utils.optional_imports import import_optional_dependency

# The operators of DuckDB's plans that keep the order of a table's rows. Each box of a plan starts with one.
_OPERATOR_TITLE = re.compile(r"╭─ ([^─]+) ─")
_ORDER_PRESERVING_OPERATOR = re.compile(r".*Scan|Read .*|Range|Projection|Filter|.*Limit")


class ArrowStreamReader:
    """Each pass exports the stream of `source` again. The first pass uses the export that gave `schema`."""

    def __init__(self, source: Any) -> None:
        self.pyarrow = import_optional_dependency("pyarrow", "An Arrow stream")
        self.source = source
        self.first_reader = self.pyarrow.RecordBatchReader.from_stream(source)
        self.schema = self.first_reader.schema

    def read_tables(self, column_names: list[str], chunk_rows: int) -> Iterator[Any]:
        reader, self.first_reader = self.first_reader, None
        if reader is None:
            try:
                reader = self.pyarrow.RecordBatchReader.from_stream(self.source)
            except OSError, RuntimeError, ValueError:
                # Some exhausted streams raise and others are empty. The caller reports a pass without rows.
                return
        batches, n_rows, n_bytes = [], 0, 0
        for batch in reader:
            # An imported batch is released as a whole, so its unused columns count against the memory too.
            batches.append(batch.select(column_names))
            n_rows, n_bytes = n_rows + batch.num_rows, n_bytes + batch.get_total_buffer_size()
            if n_rows >= chunk_rows or n_bytes >= 8 * chunk_rows * len(column_names):
                yield self.pyarrow.Table.from_batches(batches)
                batches, n_rows, n_bytes = [], 0, 0
        if n_rows:
            yield self.pyarrow.Table.from_batches(batches)


def read_relation(relation: Any, column_names: list[str], chunk_rows: int) -> Iterator[Any]:
    """Run the DuckDB `relation` for `column_names` alone."""
    import_optional_dependency("pyarrow", "A DuckDB relation")
    projection = ", ".join('"{}"'.format(name.replace('"', '""')) for name in column_names)
    yield from relation.project(projection).to_arrow_reader(chunk_rows)


def find_unordered_operator(relation: Any) -> str | None:
    """An operator of the DuckDB `relation` after which the row order may differ between runs, or None."""
    operators = _OPERATOR_TITLE.findall(relation.explain()) or ["query"]
    return next((name for name in operators if not _ORDER_PRESERVING_OPERATOR.fullmatch(name)), None)
