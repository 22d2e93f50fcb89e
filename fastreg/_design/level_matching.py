"""Matching of the labels of new rows with the levels of a fitted factor."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.category_codes import find_code_range
from fastreg._columns.exact_numbers import exceeds_exact_integers
from fastreg._design.column_blocks import find_level_positions
from fastreg._design.factors import Factor
lazy from fastreg._columns.label_types import find_label_types, match_labels


def match_levels(
    factor: Factor,
    column: CategoricalColumn,
    find_kept_mask: Callable[[], NDArray[np.bool_] | None],
    unseen: str,
    first_row: int,
) -> NDArray[np.int32]:
    """The position in `factor.levels` of each level of `column`, or -1 for an unseen level.

    A label of another type matches the level that has its value, or raises: it is never an unseen level. Only
    the rows in the result of `find_kept_mask` are checked.
    """
    positions = find_level_positions(factor, column)
    has_large_floats = column.levels.dtype.kind == "f" and exceeds_exact_integers(column.levels)
    if not has_large_floats and find_code_range(positions)[0] == 0:
        return positions
    is_unmatched = np.append(positions < 0, False)
    if not has_large_floats and column.find_first_row(is_unmatched, None) is None:
        return positions
    name, levels, labels = f"X column {factor.name!r}", factor.levels or (), column.list_levels()
    kept_mask = find_kept_mask()
    used_codes = column.find_used_codes(kept_mask)
    level_types = find_label_types(levels)
    find_label_types([labels[code] for code in used_codes]).check_not_rounded(level_types, name)
    unmatched_codes = used_codes[is_unmatched[used_codes]]
    unmatched_labels = [labels[code] for code in unmatched_codes]
    for kind, label in find_label_types(unmatched_labels).example_by_kind.items():
        if levels and kind not in level_types.example_by_kind:
            fitted_kind, level = min(level_types.example_by_kind.items())
            raise ValueError(
                f"{name} holds {kind} such as {label!r}, but its levels in the training data were "
                f"{fitted_kind} such as {level!r}; convert it to that type"
            )
    positions[unmatched_codes] = match_labels(name, unmatched_labels, levels)
    is_unseen = np.append(positions < 0, False)
    if unseen == "raise" and (row := column.find_first_row(is_unseen, kept_mask)) is not None:
        raise ValueError(
            f"{name} holds {labels[column.codes[row]]!r} in row {first_row + row}, "
            "a level absent from the training data; unseen='zero' gives a new level 0 in each column of its "
            "factor, which under treatment coding predicts it as the reference level"
        )
    return positions
