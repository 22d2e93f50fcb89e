"""Serialisation of a 1-D array of labels, as arrays in an archive wherever their type allows."""

import datetime as dt
from fractions import Fraction
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from fastreg._columns.categorical import make_object_array
from fastreg._serialization.json_reader import CorruptFileError, JsonReader
from fastreg._serialization.literal_codec import deserialize_literal, serialize_literal
from fastreg._utils.optional_imports import import_optional_dependency, is_library_instance

# Literals have no fixed fields; decoding them raises built-in errors.
DECODING_ERRORS = (
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    OSError,
)
_ENCODINGS = ("array", "objects", "text", "tuples", "literals")
# An array of the first dtype gives back objects of exactly this type from `astype(object)`.
_DTYPE_BY_TYPE: dict[type, str] = {
    bool: "?", int: "i8", float: "f8", complex: "c16", dt.date: "M8[D]",
}  # fmt: skip


def serialize_labels(labels: np.ndarray, argument_name: str) -> dict[str, Any]:
    """Content for `write_document`. Raises ValueError if a label has a type that only code could restore."""
    if labels.dtype.kind not in "OT":
        return {"encoding": "array", "values": labels}
    items = labels.tolist()
    label_types = set(map(type, items))
    if label_types <= {str}:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return {
            "encoding": "text",
            "utf8": np.frombuffer("".join(items).encode(errors="surrogatepass"), np.uint8),
            "lengths": lengths.astype(np.min_scalar_type(lengths.max(initial=0))),
        }
    if label_types == {tuple} and len(set(map(len, items))) == 1 and items[0]:
        fields = zip(*items, strict=True)
        return {
            "encoding": "tuples",
            "fields": [serialize_labels(make_object_array(field), argument_name) for field in fields],
        }
    dtype = _DTYPE_BY_TYPE.get(label_types.pop()) if len(label_types) == 1 else None
    if dtype is not None and (dtype != "i8" or -(2**63) <= min(items) <= max(items) < 2**63):
        return {"encoding": "objects", "values": labels.astype(dtype)}
    try:
        return {"encoding": "literals", "values": list(map(_serialize_label, items))}
    except TypeError as error:
        raise ValueError(f"{argument_name} cannot be saved: {error}; use text, numbers or dates") from error


def read_labels(reader: JsonReader, n_labels: int = -1) -> np.ndarray:
    """The inverse of `serialize_labels`. An `n_labels` of -1 accepts any length."""
    try:
        labels = _decode_labels(reader)
    except CorruptFileError:
        raise
    except DECODING_ERRORS as error:
        raise CorruptFileError(f"its labels are invalid: {error}") from error
    reader.check_field(n_labels in (-1, len(labels)), "encoding", f"an encoding of {n_labels} labels")
    labels.flags.writeable = False
    return labels


def _decode_labels(reader: JsonReader) -> np.ndarray:
    match reader.read_choice("encoding", _ENCODINGS):
        case "text":
            text = reader.read_stored_array("utf8", "u", -1).tobytes().decode(errors="surrogatepass")
            bounds = [0, *reader.read_stored_array("lengths", "u", -1).cumsum().tolist()]
            reader.check_field(bounds[-1] == len(text), "lengths", f"a total of {len(text)} characters")
            return make_object_array([text[start:stop] for start, stop in pairwise(bounds)])
        case "tuples":
            fields = [_decode_labels(field).tolist() for field in reader.read_objects("fields")]
            return make_object_array(zip(*fields, strict=True))
        case "literals":
            return make_object_array(map(_deserialize_label, reader.read_typed("values", list)))
        case encoding:
            values = reader.read_stored_array("values", "biufcmMSUV", -1)
            return values.astype(object) if encoding == "objects" else values


def serialize_time_zone(zone: dt.tzinfo | None) -> str | float | None:
    """An IANA name, or the offset in seconds of a fixed zone. Any other zone is stored as UTC."""
    if zone is None:
        return None
    # zoneinfo has a `key`, and pytz a `zone`.
    name: str | None = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or (zone.utcoffset(None) or dt.timedelta()).total_seconds()


def deserialize_time_zone(value: str | float | None) -> dt.tzinfo | None:
    if value is None:
        return None
    return ZoneInfo(value) if isinstance(value, str) else dt.timezone(dt.timedelta(seconds=value))


def _serialize_label(label: Any) -> Any:
    """A literal, with further tags for what the literals of a schema reject or give back as another type."""
    if is_library_instance(label, "pandas", "Timestamp"):
        return {"timestamp": [serialize_literal(label.asm8), serialize_time_zone(label.tzinfo)]}
    if is_library_instance(label, "pandas", "Timedelta"):
        return {"pandas_timedelta": serialize_literal(label.asm8)}
    if isinstance(label, dt.datetime) and label.tzinfo is not None and label == label:
        return {"zoned_datetime": [label.isoformat(), serialize_time_zone(label.tzinfo)]}
    match label:
        case tuple() | frozenset():
            return {"tuple" if isinstance(label, tuple) else "frozenset": list(map(_serialize_label, label))}
        case Fraction():
            return {"fraction": list(label.as_integer_ratio())}
        case complex():
            return {"complex": serialize_literal([label.real, label.imag])}
    return None if type(label).__name__ in ("NAType", "NaTType") else serialize_literal(label)


def _deserialize_label(value: Any) -> Any:
    match value:
        case {"timestamp": [instant, zone]}:
            pandas = import_optional_dependency("pandas", "A label that is a Timestamp")
            timestamp, zone = pandas.Timestamp(deserialize_literal(instant)), deserialize_time_zone(zone)
            return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)
        case {"pandas_timedelta": duration}:
            pandas = import_optional_dependency("pandas", "A label that is a Timedelta")
            return pandas.Timedelta(deserialize_literal(duration))
        case {"zoned_datetime": [text, zone]}:
            return dt.datetime.fromisoformat(text).astimezone(deserialize_time_zone(zone))
        case {"tuple": items}:
            return tuple(map(_deserialize_label, items))
        case {"frozenset": items}:
            return frozenset(map(_deserialize_label, items))
        case {"fraction": [int(numerator), int(denominator)]}:
            return Fraction(numerator, denominator)
        case {"complex": parts}:
            return complex(*deserialize_literal(parts))
    return deserialize_literal(value)
