"""Serialisation of levels and fitted state to strict JSON, preserving types and exact values."""

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np

from fastreg._utils.optional_imports import import_optional_dependency, is_library_instance


def serialize_literal(value: Any) -> Any:
    """Return `value` if JSON has its type, otherwise ``{type_tag: content}``; TypeError if unsupported."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"numpy_time": [value.dtype.str[1:], int(value.astype(np.int64))]}
    if isinstance(value, np.generic):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, Enum) and isinstance(value, str | int):
        value = value.value
    if is_library_instance(value, "pandas", "Interval"):
        return {"interval": serialize_literal([value.left, value.right, value.closed])}
    if is_library_instance(value, "pandas", "Period"):
        return {"period": [value.ordinal, value.freqstr]}
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case list():
            return [serialize_literal(item) for item in value]
        case tuple():
            return {"tuple": serialize_literal(list(value))}
        case dict():
            return {"dict": [serialize_literal([key, item]) for key, item in value.items()]}
        case np.ndarray() if value.dtype.kind in "fiub":
            return {"array": serialize_literal(value.tolist())}
        case bytes():
            return {"bytes": value.hex()}
        case Decimal() | UUID():
            return {type(value).__name__.lower(): str(value)}
        case dt.timedelta() if not getattr(value, "nanoseconds", 0):
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        case dt.datetime() if not getattr(value, "nanosecond", 0):
            return {"datetime": value.isoformat()}
        case dt.date() | dt.time() if not isinstance(value, dt.datetime):
            return {"date" if isinstance(value, dt.date) else "time": value.isoformat()}
    raise TypeError(f"{value!r} is a {type(value).__name__}")


def deserialize_literal(value: Any) -> Any:
    """The inverse of `serialize_literal`."""
    if isinstance(value, list):
        return [deserialize_literal(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((type_tag, content),) = value.items()
    return _DESERIALIZERS[type_tag](deserialize_literal(content))


def _deserialize_numpy_time(content: list[Any]) -> Any:
    dtype, ticks = content
    if dtype[:3] not in ("M8[", "m8["):
        raise ValueError(f"{dtype!r} is not a datetime64 or timedelta64 dtype")
    return np.int64(ticks).astype(dtype)


def _deserialize_interval(content: list[Any]) -> Any:
    pandas = import_optional_dependency("pandas", "A level that is an interval")
    pandas_types = {dt.datetime: pandas.Timestamp, dt.timedelta: pandas.Timedelta}
    return pandas.Interval(
        *(pandas_types[type(item)](item) if type(item) in pandas_types else item for item in content)
    )


_DESERIALIZERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "array": lambda content: np.array(content, np.float64),
    "bytes": bytes.fromhex,
    "decimal": Decimal,
    "uuid": UUID,
    "timedelta": lambda content: dt.timedelta(*content),
    "datetime": dt.datetime.fromisoformat,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "numpy_time": _deserialize_numpy_time,
    "interval": _deserialize_interval,
    "period": lambda content: import_optional_dependency("pandas", "A level that is a period").Period(
        ordinal=content[0], freq=content[1]
    ),
}
