from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._utils.array_types import Floats

class GrowingGram:
    """There is no intercept and there are no weights, so `y` and the columns must be centred and scaled."""

    def __init__(self, y: Floats, max_columns: int, context: ExecutionContext) -> None: ...
    def add_columns(self, values: Floats, columns: ColumnPenalty) -> None:
        """Add each row of `values` as a column."""
    def compute_residuals(self, coef: Floats) -> Floats:
        """Return a row of residuals for each row of `coef`."""
    def solve(self, l1: float, l2: float, start: Floats) -> Floats:
        """Return the coefficients, or `start` if the active-set method fails."""
