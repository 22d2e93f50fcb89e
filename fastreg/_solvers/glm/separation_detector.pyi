import numpy as np
from numpy.typing import NDArray

from fastreg._engine.row_source import RowSource
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.reparameterization import Reparameterization
from fastreg._utils.array_types import Floats

class SeparationDetector:
    n_active_rows: float
    def __init__(self, spec: ModelSpec, n_params: int, max_directions: int) -> None: ...
    def run(
        self,
        source: RowSource,
        coordinates: Reparameterization,
        step: Floats,
        n_active_rows: float,
        deviance_threshold: float | None,
    ) -> tuple[Floats, Floats, NDArray[np.bool_], Floats] | None: ...

def guess_separating_direction(source: RowSource, spec: ModelSpec) -> Floats | None: ...
def compute_infinite_limits(
    directions: Floats, null_vectors: Floats, shift: Floats, unscaled_std_errors: Floats
) -> Floats: ...
