from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_likelihood import ColumnLikelihood
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.elastic_net.proximal_step import ProximalStep
from fastreg._solvers.glm.newton import Newton
from fastreg._utils.array_types import Floats

def run_coordinate_descent(
    source: ColumnLikelihood,
    spec: ModelSpec,
    columns: ColumnPenalty,
    shift: Floats,
    start: Floats,
    max_passes: float,
    null_deviance: float,
) -> tuple[Newton, ProximalStep]: ...
