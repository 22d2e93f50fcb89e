from typing import Any

from fastreg._engine.row_source import RowSource
from fastreg._engine.thread_pool import ExecutionContext

class GroupIndex:
    n_groups: int
    n_rows: int
    def __init__(self, codes: Any, n_groups: int, n_rows: int, context: ExecutionContext) -> None: ...
    @property
    def is_shuffled(self) -> bool: ...
    def select_group(self, source: RowSource, group: int) -> None: ...
