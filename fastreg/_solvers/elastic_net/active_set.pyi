from numpy.typing import ArrayLike

from fastreg._utils.array_types import Floats

class ActiveSet:
    def __init__(self, capacity: int) -> None: ...
    def minimize(
        self,
        gram: Floats,
        score: Floats,
        l1: float,
        l2: float,
        l1_factors: ArrayLike,
        l2_factors: ArrayLike,
        lower: ArrayLike,
        upper: ArrayLike,
        start: Floats | None = None,
    ) -> Floats: ...
