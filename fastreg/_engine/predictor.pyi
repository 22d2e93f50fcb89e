from fastreg._engine.table import Table
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

class Predictor:
    def __init__(
        self,
        family: FamilyCode,
        shift: Floats,
        vectors: Floats,
        n_outputs: int,
        n_directions: int,
        inverse_factor: Floats | None = None,
    ) -> None: ...
    def predict_table(
        self, table: Table, output_kind: int, is_single_target: bool, threads: int | None = None
    ) -> tuple[Floats, bool, bool]: ...
    def predict_row(self, row: list[float], output_kind: int) -> Floats | None: ...
