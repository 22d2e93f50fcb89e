"""The content of a saved scan, to and from the state of a `ScanResult`."""

from typing import Any

from fastreg._columns.categorical import make_object_array
from fastreg._model.fit_status import STATUS_FILTERED
from fastreg._serialization.json_reader import JsonReader
from fastreg._serialization.label_codec import read_labels, serialize_labels

_FLOAT_ARRAYS = ("n_obs", "estimates", "std_errors", "test_df", "mean_call")
_VARIANT_COLUMNS = ("chromosome", "id", "position", "effect_allele", "other_allele")


def serialize_scan(state: dict[str, Any]) -> dict[str, Any]:
    names = state["variant_names"]
    return {
        "family": state["family"],
        "trait_names": list(state["trait_names"]),
        "has_trait_axis": state["codes"].ndim == 2,
        "status_codes": state["codes"],
        **{name: state[name] for name in (*_FLOAT_ARRAYS, "score_statistics", "variant_indices")},
        "variant_names": None
        if names is None
        else serialize_labels(make_object_array(names), "variant_names"),
        "variants": {name: serialize_labels(state[name], name) for name in state["variant_columns"]} or None,
    }


def read_scan(content: JsonReader) -> dict[str, Any]:
    trait_names = content.read_items("trait_names", str)
    trait_shape = (len(trait_names),) if content.read_typed("has_trait_axis", bool) else ()
    content.check_field(len(trait_names) == 1 or trait_shape > (0,), "trait_names", "a name for each trait")
    codes = content.read_stored_array("status_codes", "i", -1, *trait_shape)
    are_codes_valid = ((codes >= 0) & (codes <= STATUS_FILTERED)).all()
    content.check_field(are_codes_valid, "status_codes", f"codes from 0 to {STATUS_FILTERED}")
    state: dict[str, Any] = {
        "family": content.read_choice("family", ("gaussian", "binomial")),
        "trait_names": trait_names,
        "codes": codes,
        "variant_names": None,
        "variant_columns": (),
        **{name: content.read_array(name, *codes.shape) for name in _FLOAT_ARRAYS},
    }
    if content.has_value("score_statistics"):
        state["score_statistics"] = content.read_array("score_statistics", *codes.shape)
    if content.has_value("variant_indices"):
        state["variant_indices"] = content.read_stored_array("variant_indices", "i", len(codes))
    if content.has_value("variant_names"):
        state["variant_names"] = tuple(read_labels(content.read_object("variant_names"), len(codes)))
    if content.has_value("variants"):
        variants, state["variant_columns"] = content.read_object("variants"), _VARIANT_COLUMNS
        state |= {name: read_labels(variants.read_object(name), len(codes)) for name in _VARIANT_COLUMNS}
    return state
