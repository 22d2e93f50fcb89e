"""Durations from text and timedelta objects, as exact numbers of seconds."""

import datetime as dt
import re
from fractions import Fraction
from typing import Any

import numpy as np

from fastreg._utils.optional_imports import is_library_instance

_SECONDS_BY_NUMPY_UNIT = {
    "W": Fraction(7 * 86400), "D": Fraction(86400), "h": Fraction(3600), "m": Fraction(60),
    **{unit: Fraction(1, 1000**power) for power, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])},
}  # fmt: skip
# The spellings of pandas and Polars. "M" and "MS" are months there, so only days and weeks have capitals.
_SPELLINGS = {
    "W": "W w week weeks",
    "D": "D d day days",
    "h": "h H hr hour hours",
    "m": "m min minute minutes",
    "s": "s S sec second seconds",
    "ms": "ms millisecond milliseconds",
    "us": "us µs microsecond microseconds",
    "ns": "ns nanosecond nanoseconds",
}
_UNIT_BY_SPELLING = {spelling: unit for unit, text in _SPELLINGS.items() for spelling in text.split()}
_TERM = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([^\W\d]+)\s*")


def get_tick_seconds(dtype: np.dtype[Any]) -> Fraction | None:
    """The length of one tick of a datetime64 or timedelta64 `dtype`, or None if it varies or is generic."""
    unit, count = np.datetime_data(dtype)
    return count * _SECONDS_BY_NUMPY_UNIT[unit] if unit in _SECONDS_BY_NUMPY_UNIT else None


def parse_duration(value: Any, argument_name: str) -> Fraction | None:
    """The seconds of a positive duration, or None if `value` is not text, a timedelta or a pandas offset."""
    seconds: Fraction | None
    if is_library_instance(value, "pandas.tseries.offsets", "BaseOffset"):
        value = f"{value.n}{value.rule_code}"
    if isinstance(value, str):
        terms = _TERM.findall(value)
        is_valid = not _TERM.sub("", value) and all(unit in _UNIT_BY_SPELLING for _, unit in terms)
        parts = (Fraction(count) * _SECONDS_BY_NUMPY_UNIT[_UNIT_BY_SPELLING[unit]] for count, unit in terms)
        seconds = sum(parts, Fraction()) if is_valid else None
    elif isinstance(value, np.timedelta64) or is_library_instance(value, "pandas", "Timedelta"):
        duration: Any = getattr(value, "asm8", value)
        tick_seconds = get_tick_seconds(duration.dtype)
        seconds = tick_seconds and tick_seconds * int(duration.astype(np.int64))
    elif isinstance(value, dt.timedelta):
        seconds = Fraction(value // dt.timedelta(microseconds=1), 10**6)
    else:
        return None
    if seconds is None or seconds <= 0:
        raise ValueError(
            f"{argument_name}={value!r} is not a positive duration of fixed length, such as '90D' or '1h30min'. "
            "The units are W, D, h, min, s, ms, us and ns; for months or years, pass their numbers as time"
        )
    return seconds
