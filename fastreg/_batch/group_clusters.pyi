from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.group_index import GroupIndex
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext

class GroupClusters:
    codes: NDArray[np.int32]
    counts: NDArray[np.intp]
    def __init__(
        self,
        table: Table,
        group_index: GroupIndex,
        clusters: NDArray[Any],
        n_clusters: int,
        context: ExecutionContext,
    ) -> None: ...
