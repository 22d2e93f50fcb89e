from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.arrow_import import ArrowColumn

# An array is 1-D (one column) or 2-D, of any real or boolean dtype, stride, alignment and byte order. NaN, null
# and masked entries are missing.
type Values = NDArray[Any] | ArrowColumn

class CategoricalColumns:
    """Indicator columns stored as one code per row.

    Row i has ``values[i]`` (or 1) in column ``positions[codes[i]]`` of `width`, and no entry if that position
    is -1. A negative or missing code is missing. A code >= len(positions) is invalid.
    """

    codes: Values
    positions: NDArray[np.int32]
    width: int
    values: Values | None
    def __init__(
        self, codes: Values, positions: NDArray[np.int32], width: int, values: Values | None = None
    ) -> None: ...

class CsrColumns:
    """Columns in CSR format. Out-of-range, unsorted or repeated indices raise ValueError."""

    indptr: NDArray[Any]
    indices: NDArray[Any]
    data: NDArray[Any]
    width: int
    def __init__(
        self, indptr: NDArray[Any], indices: NDArray[Any], data: NDArray[Any], width: int
    ) -> None: ...

type TablePart = Values | CategoricalColumns | CsrColumns

class Table:
    """The columns of one problem, read in place. At most one part is `CsrColumns`.

    A row is inactive if its weight is zero, or if `drop_missing` is set and any of its values is missing.
    """

    n_rows: int
    width: int
    n_targets: int
    parts: Sequence[TablePart]
    targets: Sequence[Values]
    weights: Values | None
    offset: Values | None
    drop_missing: bool
    prefers_scatter: bool  # whether passes keep categorical and CSR columns as sparse entries
    def __init__(
        self,
        n_rows: int,
        parts: Sequence[TablePart],
        targets: Sequence[Values] = (),
        weights: Values | None = None,
        offset: Values | None = None,
        drop_missing: bool = False,
    ) -> None: ...
    def compute_active_mask(self) -> NDArray[np.bool_]:
        """Return True for each active row."""
    def read_dense_rows(self, start: int, stop: int) -> NDArray[np.float64]:
        """Return rows of ``[X, y, weight, offset]``, inactive ones included, with NaN where missing."""
    def get_roundoff(self) -> NDArray[np.float64]:
        """Return the unit roundoff of the dtype of each column of ``[1, X, y]``; 0 for integers."""
