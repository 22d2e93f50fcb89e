import numpy as np
from numpy.typing import NDArray

from fastreg._utils.array_types import Floats

def split_columns(
    lines: list[str], separator: str | None, n_columns: int, column_indices: list[int]
) -> tuple[list[bytes], int]: ...
def parse_decimals(column: bytes) -> tuple[Floats, NDArray[np.intp]]: ...
