import numpy as np

from fastreg._engine.row_source import RowSource
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Status
from fastreg._utils.array_types import Floats

class GradientDescent:
    objective: float
    initial_objective: float
    deviance: float
    status: Status
    def __init__(
        self,
        source: RowSource,
        spec: ModelSpec,
        shift: Floats,
        start: Floats,
        learning_rate: float,
        inverse_factor: Floats | None,
        inverse_hessian_scale: float,
        gram: Floats | None,
        basis: Floats | None,
    ) -> None: ...
    def run_steps(self, n_steps: int) -> Floats: ...
    def run_epoch(self, generator: np.random.Generator, batch_size: int) -> Floats: ...
    def get_coefficients(self) -> Floats: ...
