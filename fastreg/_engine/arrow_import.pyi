from typing import Any

import numpy as np
from numpy.typing import NDArray

def borrow_columns(source: Any) -> list[Any]:
    """Return an ArrowColumn per column of `source`, or None for a column that is not numeric.

    `source` is a table or a series with ``__arrow_c_stream__``.
    """

class ArrowColumn:
    """Integers or floats that are read in place."""

    dtype: np.dtype[Any]
    ndim: int
    is_chunked: bool
    def __len__(self) -> int: ...
    def concatenate_chunks(self) -> NDArray[Any]:
        """Return one array: masked if there are nulls, and a view if there is one chunk."""
