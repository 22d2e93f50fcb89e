from typing import Any

from numpy.typing import NDArray

from fastreg._engine.table_source import TableSource
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

class ModelBatch:
    def __init__(self, source: TableSource, family: FamilyCode, shift: Floats, coef: Floats) -> None: ...
    def compute_scores(self, folds: NDArray[Any] | None, held_out_folds: NDArray[Any]) -> Floats: ...
    def compute_deviances(self) -> Floats: ...
