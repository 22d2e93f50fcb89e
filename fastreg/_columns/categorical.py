"""Categorical columns: labels of any type, stored as integer codes into an array of levels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.category_codes import find_code_range, find_distinct_codes, renumber_codes
from fastreg._columns.factorize import factorize_fixed_width, factorize_objects
from fastreg._columns.label_sort import argsort_labels

# Rows per batch in operations for which NumPy would otherwise allocate a full-length temporary.
BATCH_ROWS = 1 << 16
# An integer column is used as its own codes if its maximum is below _MIN_DIRECT_LEVELS + n_rows //
# _ROWS_PER_DIRECT_LEVEL. This bounds the array of levels, which includes the unused values.
_MIN_DIRECT_LEVELS = 64
_ROWS_PER_DIRECT_LEVEL = 8
# Integers are numbered through a table of their range, instead of by hashing, if it has at most this many
# entries for each row. A hash table of as many distinct values would be larger.
_MAX_TABLE_ENTRIES_PER_ROW = 4
_MAX_TABLE_ENTRIES = 1 << 30


class CategoricalColumn:
    """Row i has the label ``levels[codes[i]]``, or is missing if its code is -1.

    The `levels` are distinct and may include unused ones. `has_declared_order` means that the dtype defines
    their order, and `is_sorted` that they are known to be in ascending order.
    """

    __slots__ = ("codes", "has_declared_order", "is_sorted", "levels")

    def __init__(
        self,
        codes: NDArray[Any],
        levels: NDArray[Any],
        has_declared_order: bool = False,
        is_sorted: bool = False,
    ) -> None:
        self.codes = codes
        self.levels = levels
        self.has_declared_order = has_declared_order
        self.is_sorted = is_sorted

    def __len__(self) -> int:
        return len(self.codes)

    def list_levels(self) -> list[Any]:
        """The levels as Python objects."""
        if self.levels.dtype.kind in "mM" and np.datetime_data(self.levels.dtype)[0] == "ns":
            # `tolist` converts values with nanosecond resolution to plain integers.
            microseconds = self.levels.astype(f"{self.levels.dtype.kind}8[us]")
            # Each level is converted separately, so that its type does not depend on the others in its chunk.
            return [
                rounded.item() if rounded == level else level
                for rounded, level in zip(microseconds, self.levels, strict=True)
            ]
        return list(self.levels.tolist())

    def has_missing(self) -> bool:
        return find_code_range(self.codes)[0] < 0

    def find_used_codes(self, kept_mask: NDArray[np.bool_] | None) -> NDArray[np.intp]:
        """The distinct codes in the rows where `kept_mask` is True, or in all rows if it is None."""
        return find_distinct_codes(self.codes, kept_mask, len(self.levels))

    def order_codes(self, used_codes: NDArray[np.intp]) -> NDArray[np.intp]:
        """`used_codes` in the dtype's declared order if there is one, otherwise sorted by level."""
        return used_codes if self.has_declared_order else self.sort_codes(used_codes)

    def sort_codes(self, used_codes: NDArray[np.intp]) -> NDArray[np.intp]:
        """`used_codes` sorted by level, using Python's comparison."""
        if self.is_sorted:
            return used_codes
        return used_codes[argsort_labels(take_in_batches(self.levels, used_codes))]

    def find_first_row(
        self, level_mask: NDArray[np.bool_], kept_mask: NDArray[np.bool_] | None
    ) -> int | None:
        """The first row in `kept_mask` whose level is set in `level_mask`, or None.

        `level_mask` has one entry per level, and a last entry for missing values.
        """
        rows = remap_codes(self.codes, level_mask)
        if kept_mask is not None:
            rows &= kept_mask
        return int(rows.argmax()) if rows.any() else None

    def mask_rows(self, missing_mask: NDArray[np.bool_]) -> CategoricalColumn:
        """A copy in which the rows set in `missing_mask` are also missing."""
        return self.replace_codes(np.where(missing_mask, np.int8(-1), self.codes))

    def replace_codes(self, codes: NDArray[Any]) -> CategoricalColumn:
        """A column with the same levels and other rows."""
        return CategoricalColumn(codes, self.levels, self.has_declared_order, self.is_sorted)


def is_missing(label: Any) -> bool:
    """Whether `label` is None, NaN, NaT or pandas' NA."""
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def is_masked(array: Any) -> bool:
    """Whether `array` is a masked array. Plain ndarrays skip the slow import of `numpy.ma`."""
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def make_object_array(items: Iterable[Any]) -> NDArray[np.object_]:
    """A 1-D object array of `items`. Unlike `np.array`, it does not unpack tuples into a second axis."""
    return np.fromiter(items, object)


def select_code_dtype(n_levels: int) -> type[np.signedinteger[Any]]:
    """The narrowest dtype for codes from -1 to `n_levels`."""
    return np.int8 if n_levels < 1 << 7 else np.int16 if n_levels < 1 << 15 else np.int32


def fits_direct_table(n_values: int, n_rows: int) -> bool:
    """Whether `renumber_codes` is faster than hashing for integers that span `n_values`."""
    return n_values <= min(_MAX_TABLE_ENTRIES_PER_ROW * n_rows, _MAX_TABLE_ENTRIES)


def remap_codes(codes: NDArray[Any], lookup: NDArray[Any]) -> NDArray[Any]:
    """Compute ``lookup[codes]`` in batches, which avoids an intp copy of all the `codes`."""
    if len(codes) <= BATCH_ROWS:
        return lookup.take(codes, mode="wrap")
    result = np.empty(len(codes), lookup.dtype)
    for start in range(0, len(codes), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        lookup.take(codes[rows], out=result[rows], mode="wrap")
    return result


def take_in_batches(array: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Compute ``array[indices]`` in batches, between which Python can handle Ctrl-C."""
    if len(indices) <= BATCH_ROWS:
        return array[indices]
    result = np.empty(len(indices), array.dtype)
    for start in range(0, len(indices), BATCH_ROWS):
        result[start : start + BATCH_ROWS] = array[indices[start : start + BATCH_ROWS]]
    return result


def concatenate_categoricals(
    chunks: Iterable[tuple[NDArray[Any], Iterable[Any]]], has_declared_order: bool = False
) -> CategoricalColumn:
    """Concatenate `chunks`, each a pair of codes and its own list of levels, into one column."""
    code_by_level: dict[Any, int] = {}
    chunk_codes = [np.empty(0, np.int8)]
    for codes, levels in chunks:
        lookup = [
            -1
            if type(level) is not str and is_missing(level)
            else code_by_level.setdefault(level, len(code_by_level))
            for level in levels
        ]
        chunk_codes.append(remap_codes(codes, np.array([*lookup, -1], select_code_dtype(len(code_by_level)))))
    return CategoricalColumn(
        chunk_codes[1] if len(chunk_codes) == 2 else np.concatenate(chunk_codes),
        make_object_array(code_by_level),
        has_declared_order,
    )


def factorize_array(array: NDArray[Any]) -> CategoricalColumn:
    """Factorise a 1-D array of any dtype. NaN, NaT, None and masked entries are missing."""
    if is_masked(array):
        return factorize_array(np.asarray(array.data)).mask_rows(np.ma.getmaskarray(array))
    kind = array.dtype.kind
    if kind in "OT":
        return concatenate_categoricals([factorize_objects(array.astype(object, copy=False))])
    if kind == "b":
        return CategoricalColumn(array.astype(np.int8), np.array([False, True]), is_sorted=True)
    if kind == "i" and array.dtype.isnative and array.flags.aligned and len(array):
        lowest, highest = find_code_range(array)
        if lowest == 0 and highest < _MIN_DIRECT_LEVELS + len(array) // _ROWS_PER_DIRECT_LEVEL:
            # Small non-negative integers serve as their own codes, without a copy.
            return CategoricalColumn(array, np.arange(highest + 1), is_sorted=True)
        lowest = lowest or int(array.min())
        if fits_direct_table(highest - lowest + 1, len(array)):
            codes, offsets, _ = renumber_codes(array, lowest, highest - lowest + 1, None)
            return CategoricalColumn(
                codes.astype(select_code_dtype(len(offsets)), copy=False),
                (offsets + lowest).astype(array.dtype, copy=False),
                is_sorted=True,
            )
    codes, first_rows = factorize_fixed_width(array)
    values = take_in_batches(array, first_rows)
    order = argsort_labels(values)
    values = take_in_batches(values, order)
    is_present = values == values
    # Values that differ in their bytes may still be equal, such as 0.0 and -0.0.
    starts_level = is_present.copy()
    starts_level[1:] &= values[1:] != values[:-1]
    lookup = np.empty(len(values), select_code_dtype(len(values)))
    lookup[order] = np.where(is_present, starts_level.cumsum() - 1, -1)
    return CategoricalColumn(remap_codes(codes, lookup), values[starts_level], is_sorted=True)


def compact_codes(
    categorical: CategoricalColumn,
    kept_mask: NDArray[np.bool_] | None,
    argument_name: str,
    advice: str,
    first_row: int = 0,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sorted distinct labels of the rows in `kept_mask`, and each row's index into them.

    A row whose label occurs in no kept row gets index 0. The indices may alias the user's array. A missing
    label in a kept row raises ValueError, whose message ends with `advice` and adds `first_row` to the row
    number.
    """
    n_levels, has_missing = len(categorical.levels), categorical.has_missing()
    if (
        has_missing
        and (row := categorical.find_first_row(np.arange(n_levels + 1) == n_levels, kept_mask)) is not None
    ):
        raise ValueError(f"{argument_name} has a missing label in row {first_row + row}; {advice}")
    used_codes = categorical.sort_codes(categorical.find_used_codes(kept_mask))
    if categorical.is_sorted and len(used_codes) == n_levels and not has_missing:
        return categorical.levels, categorical.codes
    lookup = np.zeros(n_levels + 1, select_code_dtype(n_levels))
    lookup[used_codes] = np.arange(len(used_codes))
    return take_in_batches(categorical.levels, used_codes), remap_codes(categorical.codes, lookup)
