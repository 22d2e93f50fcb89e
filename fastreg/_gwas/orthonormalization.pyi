from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._utils.array_types import Floats

def combine_columns(table: Table, shift: Floats, vectors: Floats, context: ExecutionContext) -> Floats: ...
def orthonormalize_columns(
    table: Table, solver: LeastSquaresSolver, context: ExecutionContext
) -> tuple[Floats, float, bool]: ...
