from typing import Any

import numpy as np
from numpy.typing import NDArray

def factorize_fixed_width(array: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[np.intp]]: ...
def factorize_objects(array: NDArray[np.object_]) -> tuple[NDArray[np.int32], list[Any]]: ...
def factorize_strings(
    data: NDArray[np.uint8], offsets: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.intp]]: ...
