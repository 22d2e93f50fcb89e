"""Find the levels of a key of new rows among stored levels, by their labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn, factorize_array, take_in_batches
from fastreg._design.factors import Factor
from fastreg._design.key_columns import KeyColumn
from fastreg._design.level_matching import match_levels


class _LabelIndex:
    """The distinct labels of one column."""

    def __init__(self, name: str, column: CategoricalColumn) -> None:
        self.name, self.column = name, column

    @cached_property
    def code_by_label(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.column.list_levels())}

    def find_codes(self, labels: NDArray[Any]) -> NDArray[Any]:
        """The code of each label, or -1. Raises ValueError for labels whose type no stored one has."""
        levels, column = self.column.levels, CategoricalColumn(np.arange(len(labels)), labels)
        if self.column.is_sorted and labels.dtype == levels.dtype:
            codes = np.minimum(np.searchsorted(levels, labels), len(levels) - 1)
            return np.where(levels[codes] == labels, codes, -1)
        if labels.dtype.kind != "f":
            codes = np.array([self.code_by_label.get(label, -1) for label in column.list_levels()], np.intp)
            if (codes >= 0).all():
                return codes
        return match_levels(
            Factor(self.name, levels=tuple(self.code_by_label)), column, lambda: None, "zero", 0
        )


class LevelIndex:
    """The levels of a key that combines `columns`. `labels` has, for each of those, the label of every level."""

    def __init__(self, columns: Sequence[str], labels: Sequence[NDArray[Any]]) -> None:
        self.label_indexes: list[_LabelIndex] = []
        # For each column, the sorted pairs of an index among the combinations so far and a code in that column.
        self.pairs: list[NDArray[np.int64]] = []
        combinations = np.zeros(len(labels[0]), np.int64)
        for name, column in zip(columns, map(factorize_array, labels), strict=True):
            self.label_indexes.append(_LabelIndex(name, column))
            pairs, combinations = np.unique(
                combinations * len(column.levels) + column.codes, return_inverse=True
            )
            self.pairs.append(pairs)
        self.levels = np.argsort(combinations)

    def find_levels(self, key: KeyColumn) -> NDArray[np.intp]:
        """The stored level of each level of `key`, or -1."""
        combinations, is_found = np.zeros(key.n_levels, np.int64), np.ones(key.n_levels, bool)
        for index, pairs, labels in zip(self.label_indexes, self.pairs, get_level_labels(key), strict=True):
            codes = index.find_codes(labels)
            new_pairs = combinations * len(index.column.levels) + codes
            combinations = np.minimum(np.searchsorted(pairs, new_pairs), len(pairs) - 1)
            is_found &= (codes >= 0) & (pairs[combinations] == new_pairs)
        return np.where(is_found, self.levels[combinations], -1)


def get_level_labels(key: KeyColumn) -> tuple[NDArray[Any], ...]:
    """For each column of `key`, the label of every level."""
    return tuple(take_in_batches(part.levels, part.codes) for part in key.level_parts)
