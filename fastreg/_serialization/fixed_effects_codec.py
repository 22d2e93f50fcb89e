"""Conversion between the absorbed effects of a fit and their part of its saved file."""

from typing import Any

import numpy as np

from fastreg._model.fixed_effects import FactorEffects, FixedEffects
from fastreg._model.solution import Solution
from fastreg._serialization.json_reader import JsonReader
from fastreg._serialization.label_codec import read_labels, serialize_labels


def serialize_fixed_effects(solution: Solution) -> dict[str, Any]:
    """The content has arrays, so the file is an archive of version 2."""
    assert solution.fixed_effects is not None
    return {
        "rank": int(solution.absorbed_rank),
        "removed_row_count": solution.fixed_effects.removed_row_count,
        "factors": [
            {
                "name": factor.name,
                "columns": list(factor.columns),
                "labels": [
                    serialize_labels(part, f"the levels of {factor.name!r}") for part in factor.labels
                ],
                "ordered": factor.is_ordered,
                "effects": np.ascontiguousarray(factor.effects),
                "null_effects": factor.null_effects,
            }
            for factor in solution.fixed_effects.factors
        ],
    }


def read_fixed_effects(reader: JsonReader, solution: Solution) -> None:
    """Add the effects to `solution`, which must have its `degeneracy`."""
    n_vectors, degeneracy = solution.params.size // len(solution.params), solution.degeneracy
    if degeneracy is not None:
        n_vectors += len(degeneracy.directions) + len(degeneracy.dependencies)
    factors = tuple(_read_factor(factor, n_vectors) for factor in reader.read_objects("factors"))
    reader.check_field(factors, "factors", "at least one factor")
    solution.fixed_effects = FixedEffects(factors, reader.read_non_negative("removed_row_count"))
    solution.absorbed_rank = reader.read_count("rank", sum(solution.fixed_effects.level_counts))


def _read_factor(reader: JsonReader, n_vectors: int) -> FactorEffects:
    effects, columns = reader.read_array("effects", -1, n_vectors), reader.read_items("columns", str)
    reader.check_field(len(effects), "effects", "at least one level")
    labels = tuple(read_labels(part, len(effects)) for part in reader.read_objects("labels"))
    reader.check_field(0 < len(labels) == len(columns), "labels", "an entry for each of one or more columns")
    return FactorEffects(
        name=reader.read_typed("name", str),
        columns=columns,
        labels=labels,
        is_ordered=reader.read_typed("ordered", bool),
        effects=effects,
        null_effects=reader.read_array("null_effects", len(effects), finite=True),
    )
