from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._utils.array_types import Floats

NEEDS_FALLBACK: int

def encode_bed_rows(calls: NDArray[np.int8], out: NDArray[np.uint8]) -> None: ...

class GenotypeBlock:
    n_samples: int
    n_variants: int
    may_have_negative_calls: bool
    def __init__(
        self, array: NDArray[Any], n_samples: int, is_bed: bool, missing_value: float = ...
    ) -> None: ...
    def read_masked_column(self, variant: int) -> NDArray[Any]: ...

class VariantFilter:
    def __init__(
        self, min_frequency: float, min_minor_sum: float, max_missing_fraction: float, n_samples: float
    ) -> None: ...
    def excludes(self, n_called: float, call_sum: float) -> bool: ...

class ScanResultBuffer:
    score_statistics: Floats | None
    values: Floats
    status_codes: NDArray[np.int8]
    def __init__(self, n_variants: int, n_traits: int, is_score_test: bool) -> None: ...
    def find_fallback_tests(self, first_variant: int, stop_variant: int) -> list[tuple[int, int]]: ...
