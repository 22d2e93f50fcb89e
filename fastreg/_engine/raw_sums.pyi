from typing import Any

from fastreg._engine.table import Table
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

def view_plain_arrays(X: Any, y: Any, weights: Any, offset: Any) -> Table | None: ...
def compute_raw_gram(
    table: Table, is_single_target: bool, threads: int | None
) -> tuple[Floats, Floats] | int: ...
def compute_raw_derivatives(
    table: Table, family: FamilyCode, params: Floats, needs_matrix: bool, threads: int | None
) -> tuple[Floats, Floats | None] | None: ...
