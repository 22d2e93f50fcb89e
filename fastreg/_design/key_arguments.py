"""Reading of the arguments that give key columns: absorb, clusters and time."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import read_categorical
from fastreg._columns.frame_adapters import Frame
from fastreg._columns.named_columns import split_named_columns
from fastreg._columns.series_adapters import is_series
from fastreg._design.key_columns import Keys, RawKey

# A longer list of strings is a label for each row. No model has this many keys.
_MAX_KEY_NAMES = 32
_COMBINATION = re.compile(r"[^:^()]+(?:[:^][^:^()]+)+")
_COMBINATION_OPERATOR = re.compile(r"[:^]")


class KeyNames(tuple[tuple[str, ...], ...]):
    """Keys that are already parsed: for each, the names of the columns that it combines."""

    __slots__ = ()


def is_key_name_list(value: Any) -> bool:
    """Whether `value` can be a list of names of keys, rather than a label for each row."""
    return isinstance(value, KeyNames) or (
        isinstance(value, list | tuple)
        and 0 < len(value) <= _MAX_KEY_NAMES
        and all(isinstance(item, str) for item in value)
        and len(set(value)) == len(value)
    )


def parse_key_names(value: Any, available_columns: Collection[str]) -> KeyNames | None:
    """The keys that `value` names, or None if it holds labels. ``a:b`` and ``a^b`` combine two columns."""
    if isinstance(value, KeyNames):
        return value
    if isinstance(value, str):
        return _split_key_names([value], available_columns)
    if not is_key_name_list(value):
        return None
    names = _split_key_names(value, available_columns)
    return names if any(key[0] in available_columns for key in names) else None


def _split_key_names(names: Iterable[str], available_columns: Collection[str]) -> KeyNames:
    return KeyNames(
        tuple(map(str.strip, _COMBINATION_OPERATOR.split(name)))
        if name not in available_columns and _COMBINATION.fullmatch(name)
        else (name,)
        for name in names
    )


def list_key_columns(available_columns: Collection[str], *key_arguments: Any) -> list[str]:
    """The names of the columns that the `key_arguments` read."""
    names = [parse_key_names(value, available_columns) for value in key_arguments if value is not None]
    return [column for keys in names for key in keys or () for column in key]


class KeyReader:
    """Reads each column and each key once, however many arguments name it.

    Names refer to `frame`. ``resolve_column(value, argument_name)`` returns the column that a name stands for.
    """

    def __init__(self, frame: Frame | None, n_rows: int, resolve_column: Callable[[Any, str], Any]) -> None:
        self.frame, self.n_rows, self.resolve_column = frame, n_rows, resolve_column
        # Keyed by a name, or by the id of an argument. Each entry holds its argument, so the id stays unique.
        self.parts: dict[str | int, tuple[Any, CategoricalColumn]] = {}
        self.keys: dict[tuple[str | int, ...], RawKey] = {}

    def read_keys(self, absorb: Any, clusters: Any, time: Any) -> Keys[RawKey]:
        absorbed_keys, cluster_keys = self.read(absorb, "absorb"), self.read(clusters, "clusters")
        time_keys = self.read(time, "time")
        if len(time_keys) > 1:
            raise ValueError(
                f"time must be one column, but it has {len(time_keys)}; write 'year:month' to combine two"
            )
        return Keys(absorbed_keys, cluster_keys, time_keys[0] if time_keys else None)

    def read(self, value: Any, argument_name: str) -> tuple[RawKey, ...]:
        """Read a name, a list of names, a column, or a dict, table, matrix or list of columns."""
        if value is None:
            return ()
        keys = tuple(
            self._read_key(sources, argument_name) for sources in self._split_keys(value, argument_name)
        )
        if not keys:
            raise ValueError(f"{argument_name} has no columns")
        return tuple({id(key): key for key in keys}.values())

    def _split_keys(self, value: Any, argument_name: str) -> list[dict[str, Any]]:
        """For each key, its columns by name. A column is a name in `frame` or holds the labels."""
        columns: Sequence[Any] = () if self.frame is None else self.frame.names
        names = parse_key_names(value, columns)
        if is_key_name_list(value) and not isinstance(value, KeyNames):
            # A list with an entry for each row holds labels, unless all of them are names.
            names = _split_key_names(value, columns)
            if len(value) == self.n_rows and not all(key[0] in columns for key in names):
                names = None
        if names is not None:
            return [{column: column for column in key} for key in names]
        if (named_columns := split_named_columns(value, argument_name, argument_name)) is not None:
            return [{name: column} for name, column in named_columns.items()]
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.shape[1] > 1:
            columns = list(value.T)
        elif isinstance(value, list | tuple) and value and all(map(self._is_column, value)):
            columns = list(value)
        else:
            return [{argument_name: value}]
        return [{f"{argument_name}{position}": column} for position, column in enumerate(columns)]

    def _is_column(self, item: Any) -> bool:
        return (isinstance(item, np.ndarray | list) or is_series(item)) and len(item) == self.n_rows

    def _read_key(self, columns: dict[str, Any], argument_name: str) -> RawKey:
        identity = tuple(column if isinstance(column, str) else id(column) for column in columns.values())
        if identity not in self.keys:
            for part_identity, (name, column) in zip(identity, columns.items(), strict=True):
                if part_identity not in self.parts:
                    self.parts[part_identity] = column, self._read_part(column, name, argument_name)
            parts = tuple(self.parts[part_identity][1] for part_identity in identity)
            self.keys[identity] = RawKey(":".join(columns), tuple(columns), parts)
        return self.keys[identity]

    def _read_part(self, column: Any, name: str, argument_name: str) -> CategoricalColumn:
        description = argument_name if name == argument_name else f"{argument_name} column {name!r}"
        part = read_categorical(self.resolve_column(column, argument_name), description)
        if len(part) != self.n_rows:
            raise ValueError(f"{description} has {len(part)} rows, but X has {self.n_rows}")
        return part
