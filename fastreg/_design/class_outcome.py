"""Encode the labels of a multinomial outcome as class indices. The schema holds the classes as a factor."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn, remap_codes, select_code_dtype
from fastreg._design.auxiliary_columns import AuxiliaryColumns
from fastreg._design.column_blocks import find_level_positions
from fastreg._design.factors import Factor, fit_factor
from fastreg._design.schema import Schema


def encode_classes(schema: Schema, parts: list[Any], auxiliary: AuxiliaryColumns, first_row: int) -> Schema:
    """Replace the target of `auxiliary` by class indices, and return `schema` with the classes.

    Unless `schema` has classes, they are the labels of the active rows.
    """
    labels = auxiliary.labels
    assert labels is not None
    has_inactive_rows = auxiliary.drop_missing or auxiliary.weights is not None
    kept_mask = auxiliary.build_table(parts).compute_active_mask() if has_inactive_rows else None
    if schema.class_factor is None:
        expression = next((f.expression for f in schema.remove_offsets().auxiliary_factors), None)
        factor = fit_factor(auxiliary.target_names[0], expression, labels, kept_mask, True)
        if factor.contrast is not None:
            raise ValueError(
                f"the outcome {factor.name} has contrasts, but family='multinomial' compares each class with a "
                "reference; choose that with contr.treatment() or levels="
            )
        if any(isinstance(label, float) and math.isinf(label) for label in factor.levels or ()):
            raise ValueError(f"the outcome {factor.name!r} holds infinity, which is not a valid label")
        schema = schema.replace_auxiliary_factors((factor, *schema.offsets))
    assert schema.class_factor is not None
    indices = _find_class_indices(schema.class_factor, labels, kept_mask, first_row)
    auxiliary.targets = [np.ma.MaskedArray(indices, labels.codes < 0) if labels.has_missing() else indices]
    return schema


def list_classes(factor: Factor) -> tuple[Any, ...]:
    """The levels of `factor`, with its reference first."""
    levels = factor.levels or ()
    if not factor.reference or factor.reference[0] not in levels:
        return levels
    return (levels[factor.get_reference_position()], *factor.list_column_keys(reduced=True))


def _find_class_indices(
    factor: Factor, labels: CategoricalColumn, kept_mask: NDArray[np.bool_] | None, first_row: int
) -> NDArray[Any]:
    """An excluded row gets the index 0 if its label is missing or is not a class."""
    classes = list_classes(factor)
    positions = find_level_positions(factor._replace(levels=classes), labels)
    is_unseen = np.append(positions < 0, False)
    if is_unseen.any() and (row := labels.find_first_row(is_unseen, kept_mask)) is not None:
        raise ValueError(
            f"y holds {labels.list_levels()[labels.codes[row]]!r} in row {first_row + row}, which is not "
            f"among the classes of the fit, {list(classes)!r:.200}"
        )
    lookup = np.pad(np.maximum(positions, 0), (0, 1)).astype(select_code_dtype(len(classes)))
    return remap_codes(labels.codes, lookup)
