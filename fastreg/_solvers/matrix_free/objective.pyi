from fastreg._engine.linear_operator import LinearOperator
from fastreg._engine.row_source import RowSource
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

class Likelihood(RowSource):
    linear_operator: LinearOperator
    n_passes: int
    def __init__(
        self,
        linear_operator: LinearOperator,
        family: FamilyCode,
        y: Floats,
        weight: Floats,
        offset: Floats | None,
    ) -> None: ...
