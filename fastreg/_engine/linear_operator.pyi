import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

class LinearOperator:
    table: Table
    context: ExecutionContext
    n_outputs: int
    n_coefficients: int
    def __init__(
        self,
        table: Table,
        n_outputs: int,
        shift: Floats | None,
        context: ExecutionContext,
        use_double_double: bool = False,
    ) -> None: ...
    def pack_coefficients(self, coefficients: Floats) -> Floats: ...
    def get_column_positions(self) -> NDArray[np.intp]: ...
    def unpack_coefficients(self, vector: Floats) -> Floats: ...
    def multiply_adjoint(self, multipliers: Floats, squared: bool = False) -> Floats: ...
    def predict(self, coefficients: Floats, link: int, use_softmax: bool) -> tuple[Floats, bool]: ...

def apply_inverse_link(
    eta: Floats, link: int, use_softmax: bool = False, threads: int | None = None
) -> tuple[Floats, bool]: ...
