from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.group_index import GroupIndex
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

class WindowBounds:
    group_index: GroupIndex
    halflife: float
    def __init__(
        self,
        group_index: GroupIndex,
        times: NDArray[np.int64] | Floats | None,
        length: float | None,
        halflife: float,
        context: ExecutionContext,
    ) -> None: ...
    def iterate_windows(self, is_selected: NDArray[np.bool_]) -> Iterator[tuple[int, int, int]]: ...
    def list_recent_rows(
        self, start: int, stop: int, is_active: NDArray[np.bool_], max_age: float
    ) -> tuple[int, NDArray[np.int64], Floats]: ...
