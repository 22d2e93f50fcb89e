from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

def matmul_double_double(b: Floats, a: Floats, context: ExecutionContext) -> Floats: ...
def factor_double_double(
    high_low: Floats, noise: Floats, context: ExecutionContext
) -> tuple[Floats, Floats]: ...
