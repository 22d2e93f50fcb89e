from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.group_index import GroupIndex
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats

RECORD_HEADER: int
DEPENDENCY: int
FINITE_PARAMS: int
DIRECTION: int

def predict_batch(
    table: Table,
    fit_indices: NDArray[Any],
    params: Floats,
    deviance: Floats,
    records: Floats,
    spec: ModelSpec,
    output_kind: int,
    checks_dependencies: bool,
    context: ExecutionContext,
) -> tuple[Floats, bool]: ...
def find_lagged_rows(group_index: GroupIndex, lag: int) -> NDArray[np.intp]: ...
