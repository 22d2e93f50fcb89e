import numpy as np
from numpy.typing import NDArray

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

def sum_window_products(scores: Floats, window: int, context: ExecutionContext) -> Floats: ...
def sum_sorted_window_products(
    table: Table,
    codes: NDArray[np.int32],
    n_levels: int,
    pass_spec: PassSpec,
    window: int,
    context: ExecutionContext,
) -> Floats: ...
def sum_scores_by_code(scores: Floats, codes: NDArray[np.int32], n_levels: int) -> Floats: ...
