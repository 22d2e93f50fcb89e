from collections.abc import Callable
from typing import Any

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

class PassSums:
    values: Floats
    n_columns: int
    output: Any
    maxima: Floats
    max_abs: Floats
    totals: Floats
    gradient: Floats
    squares: Floats
    products: Floats
    matrix: Floats
    def __init__(self, n_columns: int, has_matrix: bool) -> None: ...
    def get_matrix_part(self, low: bool) -> Floats: ...
    def set_double_double_matrix(self, high_low: Floats) -> None: ...
    def get_double_double_gradient(self) -> Floats: ...
    def get_double_double_matrix(self) -> Floats: ...
    def merge(self, other: PassSums) -> None: ...

class RowSource:
    context: ExecutionContext
    width: int
    n_targets: int
    n_resident_rows: int
    def compute_center(self, subtract_offset: bool = False) -> Floats: ...
    def compute_sums(self, pass_spec: PassSpec) -> PassSums: ...

class CallbackRowSource(RowSource):
    def __init__(
        self,
        callback: Callable[[PassSpec], PassSums],
        width: int,
        shift: Floats,
        roundoff: Floats,
        context: ExecutionContext,
        viewed_source: RowSource | None = None,
        relative_matrix_cost: float = 1,
    ) -> None: ...
