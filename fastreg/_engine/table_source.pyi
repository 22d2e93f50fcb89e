from fastreg._engine.row_source import RowSource
from fastreg._engine.table import Table, Values
from fastreg._engine.thread_pool import ExecutionContext

class TableSource(RowSource):
    table: Table
    def __init__(
        self, table: Table, context: ExecutionContext, clusters: Values | None = None, n_clusters: int = 0
    ) -> None: ...
