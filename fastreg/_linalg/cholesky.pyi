from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

def factor_matrix(
    matrix: Floats, noise: Floats, context: ExecutionContext
) -> tuple[Floats, Floats, Floats]: ...
def matmul_transposed(b: Floats, a: Floats, context: ExecutionContext) -> Floats: ...
