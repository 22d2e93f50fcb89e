"""Coalesce short chunks of arrays. Each chunk costs a factorisation and a merge, whatever its length."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastreg._columns.arrays import is_numeric_ndarray

# The target size of a buffer of narrow rows: 1 MB of float64, which stays in cache.
_CACHE_VALUES = 1 << 17
# Narrower rows count as this wide, which limits a buffer to 16,384 of them.
_MIN_EFFECTIVE_WIDTH = 8
# Wide rows must amortise the p x p work per chunk. They get the preferred number of rows per column up to
# _MAX_PREFERRED_VALUES, and the minimum number up to _MAX_BUFFER_VALUES (128 MB of float64).
_PREFERRED_ROWS_PER_COLUMN = 32
_MAX_PREFERRED_VALUES = 8 * _CACHE_VALUES
_MIN_ROWS_PER_COLUMN = 8
_MAX_BUFFER_VALUES = 1 << 24


def coalesce_short_chunks(chunks: Iterable[Any]) -> Iterator[Any]:
    """Yield the same rows in order. A short chunk is copied immediately, as its arrays may be reused."""
    buffers: list[Any] = []
    n_buffered, buffer_layout = 0, None
    for chunk in chunks:
        layout = _get_short_chunk_layout(chunk)
        if n_buffered and (layout != buffer_layout or n_buffered + len(chunk[0]) > len(buffers[0])):
            yield tuple(buffer[:n_buffered] for buffer in buffers)
            n_buffered = 0
        if layout is None:
            yield chunk
            continue
        if not n_buffered:
            capacity, buffer_layout = _choose_buffer_rows(chunk), layout
            buffers = [np.empty((capacity, *shape), dtype) for dtype, shape in layout]
        for buffer, array in zip(buffers, chunk, strict=True):
            buffer[n_buffered : n_buffered + len(array)] = array
        n_buffered += len(chunk[0])
    if n_buffered:
        yield tuple(buffer[:n_buffered] for buffer in buffers)


def _choose_buffer_rows(chunk: tuple[Any, ...]) -> int:
    """The number of rows in a buffer for chunks that are as wide as `chunk`."""
    width = max(1, *(array[:1].size for array in chunk))
    cache_rows = _CACHE_VALUES // max(width, _MIN_EFFECTIVE_WIDTH)
    preferred_rows = min(_PREFERRED_ROWS_PER_COLUMN * width, _MAX_PREFERRED_VALUES // width)
    return min(max(cache_rows, preferred_rows, _MIN_ROWS_PER_COLUMN * width), _MAX_BUFFER_VALUES // width)


def _get_short_chunk_layout(chunk: Any) -> list[Any] | None:
    """The dtype and row shape of each array, or None unless `chunk` is valid and fills at most half a buffer.

    An invalid chunk is passed through unchanged, so that its encoder reports the error.
    """
    if type(chunk) is not tuple or not chunk or not all(map(is_numeric_ndarray, chunk)):
        return None
    n_rows = len(chunk[0])
    if not 0 < 2 * n_rows <= _choose_buffer_rows(chunk):
        return None
    return [(array.dtype, array.shape[1:]) for array in chunk] if {*map(len, chunk)} == {n_rows} else None
