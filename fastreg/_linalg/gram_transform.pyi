from collections.abc import Sequence

from fastreg._utils.array_types import Floats

# high_low, the shift, and the new index of each column (None if the indices are unchanged).
type _ShiftedGram = tuple[Floats, Floats, Sequence[int] | None]

def merge_gram_matrices(
    n_columns: int, first: _ShiftedGram, second: _ShiftedGram
) -> tuple[Floats, Floats]: ...
def remove_gram_shift(high_low: Floats, shift: Floats) -> Floats: ...
def combine_gram_columns(
    high_low: Floats, n_columns: int, terms: Sequence[tuple[int, int, float]]
) -> Floats: ...
