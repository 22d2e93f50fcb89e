from typing import Any

from fastreg._batch.prediction_records import RecordList
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats

PENDING: int
OUT_OF_RANGE: int

class BatchResultBuffer:
    fields: dict[str, Any]
    record_lists: list[RecordList]
    n_fits: int
    n_params: int
    n_targets: int
    def __init__(self, n_fits: int, width: int, n_targets: int, spec: ModelSpec) -> None: ...
    def create_record_list(self) -> RecordList: ...
    def collect_records(self) -> Floats: ...
    def get_min_status_code(self) -> int: ...
    def set_rank(self, fit_index: int, n_rows: float, rank: float) -> None: ...
