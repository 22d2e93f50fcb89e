"""The last axis of a fit's `params`: its targets, or the classes of a multinomial fit."""

import math

import numpy as np

from fastreg._utils.array_types import Floats
lazy from fastreg._design.class_outcome import list_classes
lazy from fastreg._design.schema import Schema


def list_class_names(schema: Schema) -> tuple[str, ...]:
    """The classes as text, the reference first, or nothing unless the fit is multinomial."""
    return () if schema.class_factor is None else tuple(map(str, list_classes(schema.class_factor)))


def list_axis_names(schema: Schema) -> tuple[str, ...]:
    return list_class_names(schema)[1:] or schema.target_names


def describe_axis_entry(schema: Schema, index: int) -> str:
    classes = list_class_names(schema)
    return (
        f"{schema.target_names[0]}: {classes[1 + index]} vs {classes[0]}"
        if classes
        else schema.target_names[index]
    )


def ensure_target_axis(values: Floats) -> Floats:
    """`values` with a column for each target, even if there is only one."""
    return np.reshape(values, (len(values), math.prod(np.shape(values)[1:])))
