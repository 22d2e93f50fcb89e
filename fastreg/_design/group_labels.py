"""Factorisation of one or several group keys of any type into sorted labels and integer codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn, compact_codes
from fastreg._columns.column_reader import read_categorical
from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.index_levels import list_index_levels, read_index_level
from fastreg._columns.series_adapters import is_series
from fastreg._design.auxiliary_columns import check_indexes_equal
from fastreg._design.key_arguments import KeyReader, is_key_name_list, parse_key_names
from fastreg._design.key_columns import RawKey, encode_key
from fastreg._utils.optional_imports import is_library_instance

_MISSING_LABEL_ADVICE = "give every row a label, or remove the row"


class GroupKeyNames(NamedTuple):
    """The name of each key, and whether those are columns or index levels that new rows have too."""

    names: tuple[str, ...]
    are_columns: bool


_UNNAMED_KEY = GroupKeyNames(("groups",), False)


class Groups(NamedTuple):
    """The sorted `labels`, which are tuples for several keys, and each row's index into them."""

    labels: NDArray[Any]
    codes: NDArray[np.intp]
    keys: GroupKeyNames


def list_group_columns(groups: Any, table: Any, n_rows: int | None = None) -> list[str]:
    """The columns and pandas index levels of `table` that `groups` names. It is empty if `groups` has labels."""
    if not (isinstance(groups, str) or is_key_name_list(groups)):
        return []
    frame = as_frame(table, "data")
    available_names = [*(() if frame is None else frame.names), *filter(None, list_index_levels(table))]
    names = [name for key in parse_key_names(groups, available_names) or () for name in key]
    if isinstance(groups, str) or set(available_names).issuperset(names or [None]):
        return list(dict.fromkeys(names))
    # Other text is a label for each row, if it has that length.
    return list(groups) if available_names and n_rows not in (None, len(groups)) else []


def get_named_column(table: Any, name: str, argument_name: str, n_rows: int) -> Any:
    """The column `name` of `table`, or else its pandas index level of that name."""
    frame = as_frame(table, "data")
    if (frame is None or name not in frame.names) and name in list_index_levels(table):
        return read_index_level(table, name)
    if frame is None:
        raise TypeError(f"{argument_name}={name!r} is a column name, which needs the table as data=")
    frame.select_columns([name])
    frame.n_rows = n_rows  # to which a dict's scalar is broadcast
    return frame.get_native_column(frame.get_column_position(name))


def factorize_groups(
    groups: Any, n_rows: int, table: Any = None, drop_missing: bool = False,
    pandas_indexes: Sequence[tuple[str, Any]] = (), key_order: Sequence[str] = (),
) -> Groups:  # fmt: skip
    """Read `groups`: labels, one or several names in `table`, or a dict, table or list of columns.

    `table` is the call's ``data``, or else its ``X``. The pandas index of `groups` must equal the
    `pandas_indexes` of the other arguments. A missing label raises ValueError, unless `drop_missing`, in which
    case its row gets the code ``len(labels)``. Keys whose names are those of `key_order` are put in that order.
    """
    if type(groups) is np.ndarray and groups.shape == (n_rows,) and not groups.dtype.names:
        # Searching for names and several keys would double the time of a small call.
        keys, parts = _UNNAMED_KEY, [read_categorical(groups, "groups")]
    else:
        keys, parts = _read_keys(groups, n_rows, table, pandas_indexes, key_order)
    kept_mask = None
    if drop_missing and any(part.has_missing() for part in parts):
        kept_mask = np.logical_and.reduce([part.codes >= 0 for part in parts])
    if len(parts) == 1:
        labels, codes = compact_codes(parts[0], kept_mask, "groups", _MISSING_LABEL_ADVICE)
    else:
        raw_key = RawKey("groups", keys.names, tuple(parts))
        key = encode_key(raw_key, kept_mask, "groups", _MISSING_LABEL_ADVICE).sort_levels()
        labels, codes = key.labels, key.codes
    if kept_mask is not None:
        codes = np.where(kept_mask, codes, np.intp(len(labels)))
    return Groups(labels, codes.astype(np.intp, copy=False), keys)


def _read_keys(
    groups: Any, n_rows: int, table: Any, pandas_indexes: Sequence[tuple[str, Any]], key_order: Sequence[str]
) -> tuple[GroupKeyNames, list[CategoricalColumn]]:
    if names := list_group_columns(groups, table, n_rows):
        groups = {name: get_named_column(table, name, "groups", n_rows) for name in names}
    elif is_library_instance(groups, "pandas", "MultiIndex"):
        groups = {name: column.array for name, column in groups.to_frame(index=False).items()}
    elif is_key_name_list(groups):
        groups = {"groups": groups}
    elif isinstance(groups, list | tuple) and groups and all(map(is_series, groups)):
        named_columns = {getattr(column, "name", None): column for column in groups}
        groups = named_columns if len(named_columns) == len(groups) and all(named_columns) else groups

    def check_column(column: Any, argument_name: str) -> Any:
        if isinstance(column, str):
            raise TypeError(f"{argument_name} must hold a label for each row, not {column!r}")
        if is_library_instance(column, "pandas", "Series", "DataFrame"):
            check_indexes_equal([*pandas_indexes, (argument_name, column.index)])
        return column

    keys = KeyReader(None, n_rows, check_column).read(groups, "groups")
    if sorted(key.name for key in keys) == sorted(key_order):
        keys = tuple(sorted(keys, key=lambda key: key_order.index(key.name)))
    return GroupKeyNames(tuple(key.name for key in keys), bool(names)), [key.parts[0] for key in keys]
