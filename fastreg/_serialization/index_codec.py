"""Serialisation of a pandas index, without an object for each row where its type has a compact form."""

from importlib.util import find_spec
from typing import Any

import numpy as np
lazy import pandas

from fastreg._columns.categorical import make_object_array
from fastreg._serialization.json_reader import CorruptFileError, JsonReader
from fastreg._serialization.label_codec import (
    DECODING_ERRORS,
    deserialize_time_zone,
    read_labels,
    serialize_labels,
    serialize_time_zone,
)

_INDEX_TYPES = ("range", "multi", "categorical", "period", "zoned", "labels", "nullable", "inferred")


def serialize_index(index: pandas.Index) -> dict[str, Any]:
    return {
        "names": serialize_labels(make_object_array(index.names), "the index"),
        **_serialize_values(index),
    }


def _serialize_values(index: Any) -> dict[str, Any]:
    match index:
        case pandas.RangeIndex():
            return {"type": "range", "range": [int(index.start), int(index.stop), int(index.step)]}
        case pandas.MultiIndex():
            levels = list(map(_serialize_values, index.levels))
            return {"type": "multi", "levels": levels, "codes": np.array(index.codes)}
        case pandas.CategoricalIndex():
            levels = [_serialize_values(index.categories)]
            return {
                "type": "categorical",
                "levels": levels,
                "codes": index.codes[None],
                "ordered": index.ordered,
            }
        case pandas.PeriodIndex():
            return {"type": "period", "ordinals": index.array.view("i8"), "frequency": index.freqstr}
        case pandas.DatetimeIndex() if index.tz is not None:
            return {
                "type": "zoned",
                "utc": index.tz_convert(None).to_numpy(),
                "zone": serialize_time_zone(index.tz),
            }
    if isinstance(index.dtype, np.dtype):
        return {"type": "labels", "labels": serialize_labels(index.to_numpy(), "the index")}
    arrays = pandas.arrays
    is_nullable = isinstance(index.array, arrays.IntegerArray | arrays.FloatingArray | arrays.BooleanArray)
    return {
        "type": "nullable" if is_nullable else "inferred",
        "labels": serialize_labels(index.to_numpy(object), "the index"),
    }


def read_index(reader: JsonReader, n_rows: int) -> pandas.Index | None:
    """The inverse of `serialize_index`, or None if pandas is not installed, since nothing then uses an index."""
    if find_spec("pandas") is None:
        return None
    try:
        index = _read_values(reader)
        index.names = read_labels(reader.read_object("names"), index.nlevels).tolist()
        reader.check_field(len(index) == n_rows, "type", f"an index of {n_rows} rows")
    except CorruptFileError:
        raise
    except DECODING_ERRORS as error:
        raise CorruptFileError(f"its index is invalid: {error}") from error
    return index


def _read_values(reader: JsonReader) -> pandas.Index:
    match index_type := reader.read_choice("type", _INDEX_TYPES):
        case "range":
            return pandas.RangeIndex.from_range(range(*reader.read_items("range", int)))
        case "multi" | "categorical":
            levels = list(map(_read_values, reader.read_objects("levels")))
            codes: Any = reader.read_stored_array("codes", "i", len(levels), -1)
            if index_type == "multi":
                return pandas.MultiIndex(levels, list(codes))
            ordered = reader.read_typed("ordered", bool)
            return pandas.CategoricalIndex(pandas.Categorical.from_codes(codes[0], levels[0], ordered))
        case "period":
            ordinals = reader.read_stored_array("ordinals", "i", -1)
            return pandas.PeriodIndex.from_ordinals(ordinals, freq=reader.read_typed("frequency", str))
        case "zoned":
            utc = pandas.DatetimeIndex(reader.read_stored_array("utc", "M", -1), tz="UTC")
            return utc.tz_convert(deserialize_time_zone(reader.values["zone"]))
    labels = read_labels(reader.read_object("labels"))
    if index_type == "nullable":
        return pandas.Index(pandas.array(labels))
    index: pandas.Index = pandas.Index(labels, labels.dtype, tupleize_cols=False)
    return index.infer_objects() if index_type == "inferred" else index
