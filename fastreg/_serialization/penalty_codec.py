"""The options of a Penalty as JSON fields of a model."""

from typing import Any

from fastreg._model.penalties import ColumnValues, Penalty
from fastreg._serialization.json_file import serialize_numbers
from fastreg._serialization.json_reader import JsonReader


def serialize_penalty(penalty: Penalty) -> dict[str, Any]:
    """The fields of a model. The object "penalty" is omitted if `l2` is the only option."""
    if penalty == Penalty(penalty.l2):
        return {"l2": penalty.l2}
    lower, upper = penalty.bounds or (None, None)
    return {
        "l2": penalty.l2,
        "penalty": {
            "l1": penalty.l1,
            "factors": _serialize_values(penalty.factors),
            "standardize": penalty.standardize,
            "lower": _serialize_values(lower),
            "upper": _serialize_values(upper),
        },
    }


def read_penalty(model: JsonReader) -> Penalty:
    l2 = model.read_non_negative("l2")
    if "penalty" not in model:
        return Penalty(l2)
    reader = model.read_object("penalty")
    return Penalty(
        l2,
        reader.read_non_negative("l1"),
        _read_values(reader, "factors") if reader.has_value("factors") else None,
        reader.read_typed("standardize", bool),
        (_read_values(reader, "lower"), _read_values(reader, "upper")) if reader.has_value("lower") else None,
    )


def _serialize_values(values: ColumnValues | None) -> Any:
    if isinstance(values, frozendict):
        return {name: serialize_numbers(value) for name, value in values.items()}
    return serialize_numbers(values)


def _read_values(reader: JsonReader, name: str) -> ColumnValues:
    values = reader.values[name] if reader.has_value(name) else None
    if isinstance(values, dict):
        return frozendict((key, reader.read_object(name).read_number(key)) for key in values)
    if isinstance(values, list):
        return tuple(reader.read_array(name, len(values)).tolist())
    return reader.read_number(name)
