from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

def convert_to_influence(
    rows: Floats,
    family: FamilyCode,
    y: Floats,
    y_shift: float,
    weight: Floats | None,
    has_frequency_weights: bool,
    deviance: float,
    df_resid: float,
    dispersion: float,
    estimates_dispersion: bool,
    rank: float,
    context: ExecutionContext,
) -> tuple[float, float]: ...
