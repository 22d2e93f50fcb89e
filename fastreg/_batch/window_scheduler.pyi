from collections.abc import Callable

from fastreg._batch.result_buffer import BatchResultBuffer
from fastreg._batch.window_bounds import WindowBounds
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec

class WindowScheduler:
    def __init__(
        self,
        table: Table,
        bounds: WindowBounds,
        results: BatchResultBuffer,
        spec: ModelSpec,
        min_rows: int,
        context: ExecutionContext,
        n_stages: int,
        advance: Callable[[int], object],
    ) -> None: ...
    def fit_windows(self) -> bool: ...
