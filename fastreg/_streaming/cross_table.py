"""The cross-tabulation of the keys of a stream: each combination of their levels, with its rows and weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn, concatenate_categoricals, factorize_array
from fastreg._columns.label_types import LabelTypes, check_label_precision, find_label_types
from fastreg._design.dataset import Dataset
from fastreg._design.key_columns import KeptMask, KeyColumn, Keys, RawKey, combine_keys, encode_key
from fastreg._design.level_index import get_level_labels
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.fixed_effects.absorbed_design import read_floats

# Repeated cells are merged once the parts have this many cells, and twice as many as the first part.
_MIN_MERGED_CELLS = 1 << 20


class Cells(NamedTuple):
    """The `keys` have an entry for each cell."""

    keys: Keys[KeyColumn]
    row_counts: Floats
    weights: Floats


def group_entries(keys: Keys[KeyColumn], kept_mask: KeptMask) -> tuple[KeyColumn, Keys[KeyColumn]]:
    """Return the combination of all `keys`, and the keys with one entry for each of its levels."""
    combination = combine_keys(list(dict.fromkeys(key for _, key in keys.list_with_roles())), kept_mask)
    entries = np.arange(len(combination.codes)) if kept_mask is None else np.flatnonzero(kept_mask)
    examples = np.empty(combination.n_levels, np.intp)
    examples[combination.codes[entries]] = entries
    return combination, keys.transform(
        lambda _, key: KeyColumn(key.name, key.columns, key.codes[examples], key.level_parts)
    )


def _merge_cells(keys: Keys[KeyColumn], row_counts: Floats, weights: Floats, kept_mask: KeptMask) -> Cells:
    combination, cell_keys = group_entries(keys, kept_mask)
    totals = (
        np.bincount(combination.codes, values, combination.n_levels) for values in (row_counts, weights)
    )
    return Cells(cell_keys, *totals)


def _concatenate_labels(argument_name: str, chunks: Sequence[NDArray[Any]]) -> CategoricalColumn:
    """Raises ValueError if the types of the labels could make one value count as two."""
    if chunks[0].dtype.kind != "O" and all(labels.dtype == chunks[0].dtype for labels in chunks):
        return factorize_array(np.concatenate(chunks))
    columns = [factorize_array(labels) for labels in chunks]
    levels, label_types = [column.list_levels() for column in columns], LabelTypes({})
    for chunk_levels in levels:
        label_types = label_types.merge(find_label_types(chunk_levels), argument_name)
    total = concatenate_categoricals(zip((column.codes for column in columns), levels, strict=True))
    check_label_precision(argument_name, total.levels.tolist())
    return total


def _concatenate_keys(argument_name: str, keys: Sequence[KeyColumn]) -> KeyColumn:
    first_levels = np.cumsum([0, *(key.n_levels for key in keys)])
    levels = np.concatenate([key.codes + first for key, first in zip(keys, first_levels, strict=False)])
    columns = (
        _concatenate_labels(argument_name, chunks)
        for chunks in zip(*map(get_level_labels, keys), strict=True)
    )
    key = encode_key(RawKey(keys[0].name, keys[0].columns, tuple(columns)), None, argument_name, "")
    return KeyColumn(key.name, key.columns, key.codes[levels], key.level_parts)


class CrossTable:
    """The cells of some chunks. A cell may be in several `parts`."""

    def __init__(self, dataset: Dataset | None = None) -> None:
        self.parts: list[Cells] = []
        self.n_cells = 0
        if dataset is not None:
            is_active, weights = dataset.table.compute_active_mask(), dataset.table.weights
            row_counts = is_active.astype(np.float64)
            row_weights = row_counts if weights is None else np.where(is_active, read_floats(weights), 0)
            self.parts.append(_merge_cells(dataset.keys, row_counts, row_weights, is_active))
            self.n_cells = len(self.parts[0].weights)

    def merge_from(self, other: CrossTable) -> None:
        self.parts += other.parts
        self.n_cells += other.n_cells
        if self.parts and self.n_cells > max(_MIN_MERGED_CELLS, 2 * len(self.parts[0].weights)):
            self.merge_parts()

    def merge_parts(self) -> Cells:
        """Return the distinct cells, which become the only part."""
        if len(self.parts) > 1:
            part_keys = [[key for _, key in part.keys.list_with_roles()] for part in self.parts]
            keys = self.parts[0].keys.transform(
                lambda name, key: _concatenate_keys(
                    name, [keys[part_keys[0].index(key)] for keys in part_keys]
                )
            )
            row_counts = np.concatenate([part.row_counts for part in self.parts])
            weights = np.concatenate([part.weights for part in self.parts])
            self.parts = [_merge_cells(keys, row_counts, weights, None)]
            self.n_cells = len(self.parts[0].weights)
        return self.parts[0]
