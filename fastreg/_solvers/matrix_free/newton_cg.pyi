from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Newton
from fastreg._solvers.matrix_free.objective import Likelihood
from fastreg._utils.array_types import Floats

def run_newton_cg(
    likelihood: Likelihood,
    spec: ModelSpec,
    start: Floats,
    least_norm: bool,
    max_passes: float,
    reference_deviance: float,
) -> tuple[Newton, Floats, bool]: ...
