import numpy as np
from numpy.typing import NDArray

from fastreg._engine.row_source import RowSource
from fastreg._model.solution import NullModel, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Newton
from fastreg._utils.array_types import Floats

def get_slope_tolerance(tol: float) -> float: ...
def unshift_estimates(
    coef: Floats, inverse_factor: Floats | None, shift: Floats
) -> tuple[Floats, Floats, Floats]: ...

class GlmSolver:
    newton: Newton
    mean_outcome: float
    has_start: bool
    can_separate: bool
    def __init__(
        self, spec: ModelSpec, width: int, start: Floats | None = None, is_suggested_start: bool = False
    ) -> None: ...
    def run(self, source: RowSource, null_model_only: bool = False) -> int: ...
    def run_with_exclusions(self, source: RowSource, excluded: NDArray[np.bool_]) -> int: ...
    def get_null_model(self) -> NullModel: ...
    def get_solution(self) -> Solution: ...
