"""The chronological order of the labels of a time key."""

import re
from typing import Any

import numpy as np

from fastreg._columns.categorical import CategoricalColumn, factorize_array
from fastreg._design.key_columns import KeptMask, KeyColumn, make_numbered_key

_DIGIT = re.compile(r"\d")
# After each digit is replaced by 0: one number, or several of which the first is a year.
_SORTABLE_PATTERN = re.compile(r"\D*(?:0+\D*|0000(?:\D.*)?)")
_TIME_TYPES = (np.datetime64, np.timedelta64)


def sort_periods(key: KeyColumn) -> KeyColumn:
    """`key` with its levels in chronological order. Raises ValueError if the labels do not determine it."""
    parts = [_rank_labels(part) for part in key.level_parts]
    return KeyColumn(key.name, key.columns, key.codes, parts).sort_levels()


def number_rows(n_rows: int, kept_mask: KeptMask) -> KeyColumn:
    """The key that makes each row in `kept_mask` a period."""
    if kept_mask is None:
        return make_numbered_key("row", np.arange(n_rows, dtype=np.int32), n_rows)
    codes = np.maximum(np.cumsum(kept_mask, dtype=np.int32) - 1, 0)
    return make_numbered_key("row", codes, int(np.count_nonzero(kept_mask)))


def _rank_labels(part: CategoricalColumn) -> CategoricalColumn:
    """A column with the rows of `part` whose ascending order is chronological."""
    if part.levels.dtype.kind not in "OUS":
        return part
    used_codes = part.find_used_codes(None)
    labels = part.levels[used_codes].tolist()
    if time_type := next((type(label) for label in labels if isinstance(label, _TIME_TYPES)), None):
        # Labels from chunks are Python objects unless they have nanoseconds, and the two do not compare.
        return factorize_array(np.array([time_type(label, "ns") for label in part.levels[part.codes]]))
    if any(isinstance(label, str | bytes) for label in labels) and not _is_sortable_text(labels):
        if part.has_declared_order and labels != sorted(labels, key=str):
            return CategoricalColumn(part.codes, np.arange(len(part.levels)), is_sorted=True)
        raise ValueError(
            f"time holds text such as {labels[0]!r}, whose alphabetical order may not be chronological; "
            "convert it to dates or numbers"
        )
    try:
        min(labels)
    except TypeError as error:
        raise ValueError(f"time holds labels that have no order ({error}); use dates or numbers") from error
    return part


def _is_sortable_text(labels: list[Any]) -> bool:
    """Whether the labels differ only in digits whose significance decreases, as in 2024-03 or 2024Q1."""
    patterns = {_DIGIT.sub("0", str(label)) for label in labels}
    return len(patterns) == 1 and _SORTABLE_PATTERN.fullmatch(patterns.pop()) is not None
