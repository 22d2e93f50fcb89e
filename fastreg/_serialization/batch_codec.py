"""Conversion between the constructor arguments of `GroupedFits` and `RollingFits` and the content of their files."""

import os
from typing import Any, Literal

import numpy as np

from fastreg._design.group_labels import GroupKeyNames
from fastreg._engine.batch_predictor import DIRECTION, RECORD_HEADER
from fastreg._serialization.fit_codec import read_schema, read_spec, serialize_spec
from fastreg._serialization.index_codec import read_index, serialize_index
from fastreg._serialization.json_file import write_document
from fastreg._serialization.json_reader import JsonReader
from fastreg._serialization.label_codec import read_labels, serialize_labels
from fastreg._serialization.schema_codec import serialize_schema

type BatchKind = Literal["grouped", "rolling"]

_ARRAY_NAMES = ("n_obs", "df_resid", "estimates", "deviance", "std_errors", "r2", "test_df", "records")
# The statuses of groups and windows are the first codes of _model/fit_status.pxd.
_N_STATUSES = 5


def save_batch(kind: BatchKind, fields: dict[str, Any], path: str | os.PathLike[str]) -> None:
    keys = fields["group_keys"]
    content = {
        "model": serialize_spec(fields["spec"]),
        "schema": serialize_schema(fields["schema"]),
        "target_axis": fields["estimates"].ndim == 3,
        "group_keys": None if keys is None else {"names": list(keys.names), "are_columns": keys.are_columns},
        "status": fields["codes"],
        **{name: fields[name] for name in _ARRAY_NAMES},
    }
    if kind == "grouped":
        content["groups"] = serialize_labels(fields["groups"], "groups")
        content["thetas"] = fields["thetas"]
    else:
        content["group_codes"] = fields["group_codes"]
        content["index"] = None if fields["index"] is None else serialize_index(fields["index"])
    write_document(path, kind, content)


def read_batch(kind: BatchKind, content: JsonReader) -> dict[str, Any]:
    schema, spec = read_schema(content), read_spec(content.read_object("model"))
    codes = content.read_stored_array("status", "i", -1)
    content.check_field(((codes >= 0) & (codes < _N_STATUSES)).all(), "status", f"codes below {_N_STATUSES}")
    n_fits, n_params, n_targets = len(codes), schema.width + spec.intercept, len(schema.target_names)
    target_shape = (n_targets,) if content.read_typed("target_axis", bool) else ()
    content.check_field(target_shape or n_targets == 1, "target_axis", f"true for {n_targets} targets")
    by_target, by_param = (n_fits, *target_shape), (n_fits, n_params, *target_shape)
    fields: dict[str, Any] = {
        "spec": spec,
        "schema": schema,
        "names": schema.names,
        "target_names": schema.target_names,
        "codes": codes.astype(np.int8, copy=False),
        "n_obs": content.read_array("n_obs", n_fits),
        "df_resid": content.read_array("df_resid", n_fits),
        "estimates": content.read_array("estimates", *by_param),
        "deviance": content.read_array("deviance", *by_target),
        "records": _read_records(content, n_fits, schema.width, n_targets),
        "group_keys": None,
    }
    for name, shape in (("std_errors", by_param), ("r2", by_target), ("test_df", (n_fits,))):
        fields[name] = content.read_array(name, *shape) if content.has_value(name) else None
    if kind == "grouped" or content.has_value("group_keys"):
        keys = content.read_object("group_keys")
        fields["group_keys"] = GroupKeyNames(
            keys.read_items("names", str), keys.read_typed("are_columns", bool)
        )
    if kind == "grouped":
        fields["thetas"] = content.read_array("thetas", n_fits, 2) if spec.family.estimates_theta else None
        return fields | {"groups": read_labels(content.read_object("groups"), n_fits)}
    index = read_index(content.read_object("index"), n_fits) if content.has_value("index") else None
    group_codes = None
    if content.has_value("group_codes"):
        group_codes = content.read_stored_array("group_codes", "i", n_fits)
        content.check_field(group_codes.max(initial=-1) < n_fits, "group_codes", f"codes below {n_fits}")
    return fields | {"index": index, "group_codes": group_codes}


def _read_records(content: JsonReader, n_fits: int, width: int, n_targets: int) -> np.ndarray:
    records = content.read_array("records", -1, RECORD_HEADER + 1 + width)
    fit_indices, kinds = records[:, 0], records[:, 1]
    are_sorted = (np.diff(fit_indices, prepend=0, append=n_fits - 1) >= 0).all() or not len(records)
    are_kinds_valid = np.isin(kinds, np.arange(DIRECTION, n_targets)).all()
    content.check_field(are_sorted and are_kinds_valid, "records", "valid kinds, in the order of their fits")
    return records
