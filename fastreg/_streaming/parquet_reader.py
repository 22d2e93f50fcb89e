"""Read a PyArrow Dataset with bounded read-ahead. Arrow's own scanner buffers up to a gigabyte."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pyarrow.dataset import FilteredDataset, ParquetFileFormat, ParquetFragmentScanOptions, scalar
from pyarrow.fs import LocalFileSystem

# Enough concurrent reads to overlap decoding with the fit, and few enough to bound the memory.
_MAX_PENDING_READS = 2
# Large enough that Arrow never splits a row group into batches.
_UNLIMITED_BATCH_ROWS = 1 << 30


def read_tables(dataset: Any, column_names: list[str], chunk_rows: int) -> Iterator[Any]:
    """Yield tables in row order, each of about `chunk_rows` rows or of one larger row group."""
    source, condition = _split_filter(dataset)
    if not isinstance(getattr(source, "format", None), ParquetFileFormat):
        yield from dataset.to_batches(
            columns=column_names, batch_size=chunk_rows, batch_readahead=1, fragment_readahead=1
        )
        return
    options = {
        "schema": dataset.schema,
        "columns": column_names,
        "filter": condition,
        "batch_size": _UNLIMITED_BATCH_ROWS,
    }
    if _is_local_with_default_options(source):
        # A page that is read on its own is decoded while it is still in cache, unlike a whole row group.
        options["fragment_scan_options"] = ParquetFragmentScanOptions(
            pre_buffer=False, use_buffered_stream=True
        )
    pending_reads: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(_MAX_PENDING_READS) as pool:
        for file in source.get_fragments(condition):
            for fragment in _split_into_fragments(file, chunk_rows):
                pending_reads.append(pool.submit(fragment.to_table, **options))
                if len(pending_reads) > _MAX_PENDING_READS:
                    yield pending_reads.popleft().result()
        while pending_reads:
            yield pending_reads.popleft().result()


def _split_filter(dataset: Any) -> tuple[Any, Any]:
    """The unfiltered dataset, which `get_fragments` requires, and the filter expression or None."""
    always_true = scalar(True)
    # Only a FilteredDataset exposes the expression that was passed to `Dataset.filter`.
    source, condition = FilteredDataset(dataset, always_true), None
    while isinstance(source, FilteredDataset):
        if not (expression := source.filter_expression).equals(always_true):
            condition = expression if condition is None else expression & condition
        source = source.child
    return source, condition


def _is_local_with_default_options(dataset: Any) -> bool:
    """Whether small reads are cheap, and no scan option, such as a decryption key, would be overridden."""
    scan_options = dataset.format.default_fragment_scan_options
    for key in ("decryption_properties", "parquet_decryption_config"):
        # Builds without encryption raise, and `equals` ignores keys.
        with suppress(NotImplementedError):
            if getattr(scan_options, key, None) is not None:
                return False
    return isinstance(dataset.filesystem, LocalFileSystem) and scan_options.equals(
        ParquetFragmentScanOptions()
    )


def _split_into_fragments(file: Any, chunk_rows: int) -> Iterator[Any]:
    """Yield consecutive row groups of `file`. A fragment ends once it has `chunk_rows` / 2 rows."""
    row_group_ids, n_rows = [], 0
    for group in file.row_groups:
        row_group_ids.append(group.id)
        n_rows += group.num_rows
        if 2 * n_rows >= chunk_rows:
            yield file.subset(row_group_ids=row_group_ids)
            row_group_ids, n_rows = [], 0
    if n_rows:
        yield file.subset(row_group_ids=row_group_ids)
