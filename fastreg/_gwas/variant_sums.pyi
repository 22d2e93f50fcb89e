from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

class VariantSums:
    def __init__(
        self, rows: Floats, n_null_params: int, is_weighted: bool, n_variants: int, context: ExecutionContext
    ) -> None: ...
