from collections.abc import Callable

from fastreg._batch.group_keys import GroupKeys
from fastreg._batch.result_buffer import BatchResultBuffer
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._utils.array_types import Floats

def fit_groups(
    table: Table,
    group_index: GroupIndex,
    clusters: GroupKeys | None,
    results: BatchResultBuffer,
    spec: ModelSpec,
    columns: ColumnPenalty | None,
    start: Floats | None,
    context: ExecutionContext,
    n_stages: int,
    advance: Callable[[int], object],
) -> None: ...
