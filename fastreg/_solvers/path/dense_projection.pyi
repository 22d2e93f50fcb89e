import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

class DenseProjection:
    """The matrix ``[1, X - shift]`` of the rows at the increasing `row_indices`, of which there is at least one."""

    def __init__(
        self, table: Table, row_indices: NDArray[np.int64], shift: Floats, context: ExecutionContext
    ) -> None: ...
    def gather_columns(self, indices: NDArray[np.intp]) -> Floats:
        """Return the columns at `indices`, which are above 0, as rows."""
    def project(self, multipliers: Floats, squared: bool = False) -> Floats:
        """Return `multipliers` times the matrix or, if `squared`, times the squares of its entries."""
