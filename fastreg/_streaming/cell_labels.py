"""The cells of a stream: the combinations of its cluster keys, or its periods, which chunks share by label."""

from typing import Any

import numpy as np

from fastreg._columns.categorical import factorize_array, make_object_array
from fastreg._columns.label_types import LabelTypes, check_label_precision, find_label_types
from fastreg._design.dataset import Dataset
from fastreg._design.key_columns import (
    NO_KEYS,
    KeyColumn,
    Keys,
    RawKey,
    combine_keys,
    encode_key,
    make_numbered_key,
)


def find_cells(dataset: Dataset) -> KeyColumn | None:
    """The key by which a chunk sums its scores, or None if it has no cluster key and no time."""
    if not (keys := dataset.keys.list_score_keys()):
        return None
    return combine_keys(keys, dataset.table.compute_active_mask() if len(keys) > 1 else None)


class CellLabels:
    """The distinct `labels` of the cells of some chunks, in a fixed order. `layout` has the keys without rows."""

    def __init__(self, dataset: Dataset | None = None) -> None:
        self.labels: dict[Any, None] = {}
        self.types: list[LabelTypes] = []
        self.layout: Keys[RawKey] = NO_KEYS
        if dataset is not None and (cells := find_cells(dataset)) is not None:
            self.labels = dict.fromkeys(cells.list_labels())
            keys = dataset.keys._replace(absorbed=())
            self.layout = keys.transform(lambda _, key: RawKey(key.name, key.columns, ()))
            self.types = [find_label_types(set(column)) for column in self._list_columns()]

    @property
    def argument_name(self) -> str:
        return "clusters" if self.layout.clusters else "time"

    def merge_from(self, other: CellLabels) -> None:
        if not other.labels:
            return
        pairs = zip(self.types or other.types, other.types, strict=True)
        self.types = [types.merge(other_types, other.argument_name) for types, other_types in pairs]
        self.layout = other.layout
        self.labels |= other.labels

    def _list_columns(self) -> list[Any]:
        """For each column of each key, its label in every cell."""
        n_columns = sum(len(key.columns) for key in self.layout.list_score_keys())
        return [self.labels] if n_columns == 1 else list(zip(*self.labels, strict=True))

    def build_keys(self) -> Keys[KeyColumn]:
        """The keys, with an entry for each cell. Raises ValueError if the chunks rounded a label differently."""
        columns = self._list_columns()
        for column in columns:
            check_label_precision(self.argument_name, set(column))
        if len(self.layout.clusters) == 1:
            codes = np.arange(len(self.labels), dtype=np.int32)
            return Keys(clusters=(make_numbered_key(self.layout.clusters[0].name, codes, len(codes)),))
        parts = (factorize_array(make_object_array(column)) for column in columns)
        return self.layout.transform(
            lambda name, key: encode_key(
                key._replace(parts=tuple(next(parts) for _ in key.columns)), None, name, ""
            )
        )
