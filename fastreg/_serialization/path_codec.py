"""Conversion between a path and its file or its pickle state. Only the coefficients that are not 0 are stored."""

import os
from typing import Any

import numpy as np

from fastreg._design.schema import Schema
from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._serialization import pickle_state
from fastreg._serialization.fit_codec import read_fit, serialize_fit
from fastreg._serialization.json_file import serialize_numbers, write_document
from fastreg._serialization.json_reader import JsonReader
from fastreg._utils.array_types import Floats

# The stored name of each array of a PathSolution other than `coef`.
_ARRAY_NAMES = {
    "strengths": "penalties",
    "deviances": "deviance",
    "pearson_chi2": "pearson",
    "n_iter": "n_iter",
    "kkt_violations": "kkt_violations",
    "fold_deviances": "fold_deviances",
    "fold_weights": "fold_weights",
}


def _get_arrays(solution: PathSolution) -> dict[str, Any]:
    indices = np.flatnonzero(solution.coef)
    arrays = {name: getattr(solution, field) for field, name in _ARRAY_NAMES.items()}
    return arrays | {"nonzero_indices": indices, "nonzero_values": solution.coef.ravel()[indices]}


def _expand_coefficients(indices: Any, values: Floats, n_strengths: int, n_columns: int) -> Floats:
    coef = np.zeros(n_strengths * n_columns)
    coef[indices] = values
    return coef.reshape(n_strengths, n_columns)


def dump_path(solution: PathSolution, spec: PathSpec, schema: Schema) -> pickle_state.State:
    return _get_arrays(solution) | {
        "l1_ratio": spec.l1_ratio,
        "stop_reason": solution.stop_reason,
        "null_solution": pickle_state.dump_solution(solution.null_solution),
        "spec": pickle_state.dump_spec(spec.get_model_at(1)),
        "schema": pickle_state.dump_schema(schema),
    }


def load_path(state: pickle_state.State) -> tuple[PathSolution, PathSpec, Schema]:
    schema, strengths = pickle_state.load_schema(state["schema"]), state["penalties"]
    solution = PathSolution(
        **{field: state[name] for field, name in _ARRAY_NAMES.items()},
        coef=_expand_coefficients(
            state["nonzero_indices"], state["nonzero_values"], len(strengths), 1 + schema.width
        ),
        null_solution=pickle_state.load_solution(state["null_solution"]),
        stop_reason=state["stop_reason"],
    )
    return solution, PathSpec(pickle_state.load_spec(state["spec"]), state["l1_ratio"], strengths), schema


def save_path(solution: PathSolution, spec: PathSpec, schema: Schema, path: str | os.PathLike[str]) -> None:
    arrays = _get_arrays(solution)
    fields = {name: serialize_numbers(values) for name, values in arrays.items()}
    fields |= {
        "nonzero_indices": arrays["nonzero_indices"].tolist(),
        "l1_ratio": spec.l1_ratio,
        "stop_reason": solution.stop_reason,
    }
    content = serialize_fit(solution.null_solution, spec.get_model_at(1), schema)
    write_document(path, "path", content | {"path": fields}, 2)


def read_path(content: JsonReader) -> tuple[PathSolution, PathSpec, Schema]:
    (null_solution, model, schema), reader = read_fit(content), content.read_object("path")
    strengths, fold_weights = (
        reader.read_array(name, -1, finite=True) for name in ("penalties", "fold_weights")
    )
    n_strengths, n_columns = len(strengths), 1 + schema.width
    reader.check_field(
        n_strengths and (strengths >= 0).all(), "penalties", "at least one strength, none negative"
    )
    reader.check_field(
        len(fold_weights) != 1 and (fold_weights > 0).all(), "fold_weights", "none, or several above 0"
    )
    reader.check_field((l1_ratio := reader.read_non_negative("l1_ratio")) <= 1, "l1_ratio", "at most 1")
    content.read_object("estimates").check_field(null_solution.params.ndim == 1, "target_axis", "false")
    indices = reader.read_array("nonzero_indices", -1, finite=True)
    are_valid = ((indices >= 0) & (indices < n_strengths * n_columns) & (indices % 1 == 0)).all()
    reader.check_field(are_valid, "nonzero_indices", f"integers from 0 to {n_strengths * n_columns - 1}")
    values = reader.read_array("nonzero_values", len(indices), finite=True)
    solution = PathSolution(
        strengths=strengths,
        coef=_expand_coefficients(indices.astype(np.intp), values, n_strengths, n_columns),
        deviances=reader.read_array("deviance", n_strengths),
        pearson_chi2=reader.read_array("pearson", n_strengths) if reader.has_value("pearson") else None,
        n_iter=reader.read_array("n_iter", n_strengths, finite=True),
        kkt_violations=reader.read_array("kkt_violations", n_strengths),
        fold_deviances=reader.read_array("fold_deviances", n_strengths, len(fold_weights)),
        fold_weights=fold_weights,
        null_solution=null_solution,
        stop_reason=reader.read_typed("stop_reason", str) if reader.has_value("stop_reason") else None,
    )
    return solution, PathSpec(model, l1_ratio, strengths), schema
