from typing import Any

import numpy as np
from numpy.typing import NDArray

def find_code_range(array: NDArray[Any]) -> tuple[int, int]: ...
def find_distinct_codes(
    array: NDArray[Any], kept_mask: NDArray[np.bool_] | None, n_levels: int
) -> NDArray[np.intp]: ...
def renumber_codes(
    array: NDArray[Any], lowest: int, n_values: int, kept_mask: NDArray[np.bool_] | None
) -> tuple[NDArray[np.int32], NDArray[np.intp], int]: ...
def number_pairs(
    first: NDArray[np.int32],
    n_first: int,
    second: NDArray[np.int32],
    n_second: int,
    kept_mask: NDArray[np.bool_] | None,
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]: ...
def is_function_of(
    outer: NDArray[np.int32],
    inner: NDArray[np.int32],
    n_inner_levels: int,
    kept_mask: NDArray[np.bool_] | None,
) -> bool: ...
