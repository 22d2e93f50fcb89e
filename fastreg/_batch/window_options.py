"""Validation of the `window`, `halflife` and `time` of `rolling`, and their conversion to the units of `time`."""

import math
import sys
from fractions import Fraction
from numbers import Integral
from typing import Any, NamedTuple

from fastreg._design.auxiliary_columns import check_indexes_equal, check_row_count
from fastreg._design.dataset import Dataset
from fastreg._design.group_labels import get_named_column
from fastreg._utils.optional_imports import is_library_instance
from fastreg._utils.validation import check_count, check_number
lazy from fastreg._columns.durations import parse_duration
lazy from fastreg._columns.time_column import TimeColumn, read_time_column

_TIME_INDEX_CLASSES = ("DatetimeIndex", "TimedeltaIndex", "PeriodIndex")


class WindowSpan(NamedTuple):
    """The `value` of the argument `name`: a window's length or a half-life. `seconds` is None for a number."""

    name: str
    value: Any
    seconds: Fraction | None

    @classmethod
    def from_arguments(cls, window: object, halflife: object, has_time: bool) -> WindowSpan | None:
        """None for expanding windows."""
        if window is not None and halflife is not None:
            raise ValueError(
                f"window={window!r} and halflife={halflife!r} cannot be combined: the weights of halflife apply "
                "to all earlier rows, so pass window=None"
            )
        name, value = ("window", window) if halflife is None else ("halflife", halflife)
        if value is None:
            return None
        if type(value) is not int and (seconds := parse_duration(value, name)) is not None:
            return cls(name, value, seconds)
        if name == "window" and not has_time:
            return cls(name, check_count(value, name), None)
        number = check_number(value, name, positive=True)
        return cls(name, int(value) if isinstance(value, Integral) else number, None)

    def convert_units(self, times: TimeColumn | None) -> tuple[float | None, float]:
        """The `length` and the `halflife` of `WindowBounds`."""
        tick_seconds = None if times is None else times.tick_seconds
        if self.seconds and not tick_seconds:
            raise TypeError(
                f"{self.name}={self.value!r} is a duration, but time holds plain numbers; pass dates as time, "
                f"or a number in the units of time as {self.name}"
            )
        if tick_seconds and not self.seconds:
            raise TypeError(
                f"time holds dates or durations, so {self.name}={self.value!r} needs a unit, as in "
                f"'{self.value}D'; to count rows, omit time"
            )
        ticks: Any = self.seconds / tick_seconds if self.seconds and tick_seconds else self.value
        if self.name == "halflife":
            return None, float(min(max(ticks, sys.float_info.min), sys.float_info.max))
        # A difference of integers is below `ticks` exactly if it is below its ceiling.
        return (ticks if times is not None and times.values.dtype.kind == "f" else math.ceil(ticks)), 0.0


def read_times(time: Any, span: WindowSpan | None, table: Any, dataset: Dataset) -> TimeColumn | None:
    """`time` may name a column or an index level of `table`, whose index is the default for a duration."""
    if time is None:
        if span is None or span.seconds is None:
            return None
        time = dataset.pandas_indexes[0][1] if dataset.pandas_indexes else None
        if not is_library_instance(time, "pandas", *_TIME_INDEX_CLASSES):
            raise TypeError(
                f"{span.name}={span.value!r} is a duration, so it needs time=: the time of each row, or the "
                "name of its column"
            )
    elif isinstance(time, str):
        time = get_named_column(table, time, "time", dataset.table.n_rows)
    if is_library_instance(time, "pandas", "Series"):
        check_indexes_equal([*dataset.pandas_indexes, ("time", time.index)])
    times = read_time_column(time, "time")
    check_row_count("time", len(times.values), dataset.table.n_rows)
    if times.missing_mask is not None and not dataset.table.drop_missing:
        raise ValueError(
            f"time is missing in row {times.missing_mask.argmax()}; pass missing='drop' to leave such rows out"
        )
    return times
