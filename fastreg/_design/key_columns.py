"""Key columns: the labels that group rows for absorbed effects, clusters and periods, as dense codes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import (
    CategoricalColumn,
    make_object_array,
    remap_codes,
    take_in_batches,
)
from fastreg._columns.category_codes import is_function_of, number_pairs, renumber_codes

type KeptMask = NDArray[np.bool_] | None


class RawKey(NamedTuple):
    """The labels of one key, with a part for each of the `columns` that it combines."""

    name: str
    columns: tuple[str, ...]
    parts: tuple[CategoricalColumn, ...]


class KeyColumn:
    """Row i is in level ``codes[i]``. Every level has an active row, and an inactive row has any valid code.

    `level_parts` has an entry for each of the `columns`, whose row k is the label of level k in that column.
    The order of the levels is deterministic, but only `sort_levels` specifies it.
    """

    __slots__ = ("codes", "columns", "level_parts", "n_levels", "name")

    def __init__(
        self,
        name: str,
        columns: tuple[str, ...],
        codes: NDArray[np.int32],
        level_parts: Sequence[CategoricalColumn],
    ) -> None:
        self.name = name
        self.columns = columns
        self.codes = codes
        self.level_parts = level_parts
        self.n_levels = len(level_parts[0])

    @property
    def labels(self) -> NDArray[Any]:
        """The label of each level, which is a tuple for a combination of columns."""
        if len(self.level_parts) > 1:
            return make_object_array(self.list_labels())
        return take_in_batches(self.level_parts[0].levels, self.level_parts[0].codes)

    def list_labels(self) -> list[Any]:
        """The `labels` as Python objects, which compare equal between chunks."""
        parts = [
            CategoricalColumn(part.codes, take_in_batches(part.levels, part.codes)).list_levels()
            for part in self.level_parts
        ]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    def sort_levels(self, use_declared_order: bool = False) -> KeyColumn:
        """This key with its levels in ascending order, or optionally in the order that their dtype declares."""
        first_part, *other_parts = self.level_parts
        if first_part.is_sorted and not other_parts and (first_part.codes[1:] > first_part.codes[:-1]).all():
            return self
        ranks = []
        for part in self.level_parts:
            used_codes = part.find_used_codes(None)
            rank = np.empty(len(part.levels), np.intp)
            sorted_codes = part.order_codes(used_codes) if use_declared_order else part.sort_codes(used_codes)
            rank[sorted_codes] = np.arange(len(used_codes))
            ranks.append(rank[part.codes])
        order = np.lexsort(ranks[::-1])
        lookup = np.empty(self.n_levels, np.int32)
        lookup[order] = np.arange(self.n_levels)
        return self._select_levels(remap_codes(self.codes, lookup), order)

    def restrict(self, kept_mask: KeptMask) -> KeyColumn:
        """This key without the levels that have no row in `kept_mask`. The others keep their order."""
        codes, used_levels, _ = renumber_codes(self.codes, 0, self.n_levels, kept_mask)
        return self if len(used_levels) == self.n_levels else self._select_levels(codes, used_levels)

    def is_nested_in(self, other: KeyColumn, kept_mask: KeptMask) -> bool:
        """Whether the rows in `kept_mask` of each level lie in one level of `other`."""
        return self is other or (
            self.n_levels >= other.n_levels
            and is_function_of(other.codes, self.codes, self.n_levels, kept_mask)
        )

    def _select_levels(self, codes: NDArray[np.int32], levels: NDArray[Any]) -> KeyColumn:
        return KeyColumn(self.name, self.columns, codes, _take_level_parts(self.level_parts, levels))


class Keys[Key](NamedTuple):
    """The keys of one fit by role. A key that has several roles is one object."""

    absorbed: tuple[Key, ...] = ()
    clusters: tuple[Key, ...] = ()
    time: Key | None = None

    def list_with_roles(self) -> list[tuple[str, Key]]:
        """Each key after the name of the argument that gave it."""
        return [
            *(("absorb", key) for key in self.absorbed),
            *(("clusters", key) for key in self.clusters),
            *([] if self.time is None else [("time", self.time)]),
        ]

    def list_score_keys(self) -> tuple[Key, ...]:
        """The keys within whose combinations a covariance sums the scores."""
        return self.clusters if self.time is None else (self.time,)

    def transform[Result](self, function: Callable[[str, Key], Result]) -> Keys[Result]:
        """Call ``function(argument_name, key)`` once for each distinct key."""
        results: dict[int, Result] = {}
        for argument_name, key in self.list_with_roles():
            if id(key) not in results:
                results[id(key)] = function(argument_name, key)
        return Keys(
            tuple(results[id(key)] for key in self.absorbed),
            tuple(results[id(key)] for key in self.clusters),
            results.get(id(self.time)),
        )

    def restrict(self, kept_mask: KeptMask) -> Keys[KeyColumn]:
        """See `KeyColumn.restrict`."""
        return self.transform(lambda _, key: cast(KeyColumn, key).restrict(kept_mask))


NO_KEYS: Keys[Any] = Keys()


def make_numbered_key(name: str, codes: NDArray[np.int32], n_levels: int) -> KeyColumn:
    """A key whose labels are its codes."""
    levels = np.arange(n_levels, dtype=np.int32)
    return KeyColumn(name, (name,), codes, [CategoricalColumn(levels, levels, is_sorted=True)])


def encode_keys(raw_keys: Keys[RawKey], kept_mask: KeptMask, advice: str, first_row: int) -> Keys[KeyColumn]:
    """Apply `encode_key` to each key."""
    return raw_keys.transform(
        lambda argument_name, key: encode_key(key, kept_mask, argument_name, advice, first_row)
    )


def encode_key(
    key: RawKey, kept_mask: KeptMask, argument_name: str, advice: str, first_row: int = 0
) -> KeyColumn:
    """Number the labels of the rows in `kept_mask`, or of all rows if it is None.

    A missing label in such a row raises ValueError, whose message adds `first_row` to the row number and ends
    with `advice`.
    """
    encoded_parts = []
    for column, part in zip(key.columns, key.parts, strict=True):
        codes, used_codes, missing_row = renumber_codes(part.codes, 0, len(part.levels), kept_mask)
        if missing_row >= 0:
            source = "" if column == argument_name else f" of {column!r}"
            raise ValueError(
                f"{argument_name} has a missing label in row {first_row + missing_row}{source}; {advice}"
            )
        encoded_parts.append(KeyColumn(column, (column,), codes, [part.replace_codes(used_codes)]))
    combined = combine_keys(encoded_parts, kept_mask)
    return KeyColumn(key.name, key.columns, combined.codes, combined.level_parts)


def combine_keys(keys: Sequence[KeyColumn], kept_mask: KeptMask) -> KeyColumn:
    """The key with a level for each combination of levels of `keys` that occurs in `kept_mask`."""
    total = keys[0]
    for key in keys[1:]:
        codes, first_levels, second_levels = number_pairs(
            total.codes, total.n_levels, key.codes, key.n_levels, kept_mask
        )
        level_parts = _take_level_parts(total.level_parts, first_levels)
        level_parts += _take_level_parts(key.level_parts, second_levels)
        total = KeyColumn(f"{total.name}:{key.name}", total.columns + key.columns, codes, level_parts)
    return total


def _take_level_parts(parts: Sequence[CategoricalColumn], levels: NDArray[Any]) -> list[CategoricalColumn]:
    return [part.replace_codes(part.codes[levels]) for part in parts]
