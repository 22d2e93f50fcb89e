"""Date columns in the comparisons of an expression. Their values are datetime64, in UTC if they have a time zone."""

from typing import Any

import numpy as np
lazy import pandas

# The type of a date column is this name, followed by a space and its time zone if it has one.
_TYPE_NAME = "datetime"


def is_date_type(column_type: object) -> bool:
    return isinstance(column_type, str) and column_type.partition(" ")[0] == _TYPE_NAME


def get_time_zone(date_type: str) -> str:
    """The name of the time zone, or an empty string."""
    return date_type.partition(" ")[2]


def find_date_type(series: Any) -> str | None:
    """The type of `series`, or None unless it holds dates or datetimes."""
    if pandas.api.types.infer_dtype(series) not in ("date", "datetime", "datetime64"):
        return None
    zone = pandas.DatetimeIndex(series).tz
    return _TYPE_NAME if zone is None else f"{_TYPE_NAME} {zone}"


def convert_dates(values: Any, date_type: str, argument_name: str) -> Any:
    """Convert a Series or a scalar of dates or text. Values without a time zone are in that of `date_type`."""
    zone = get_time_zone(date_type)
    items = values if np.ndim(values) else [values]
    try:
        if (
            pandas.api.types.infer_dtype(items) in ("integer", "floating", "boolean")
            and pandas.notna(items).any()
        ):
            raise ValueError("a number is not a date")
        dates = pandas.DatetimeIndex(items)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument_name} must hold dates, or text such as '2024-03-01': {error}") from error
    if zone:
        dates = (dates.tz_localize(zone) if dates.tz is None else dates).tz_convert(None)
    elif dates.tz is not None:
        raise ValueError(f"{argument_name} has the time zone {dates.tz}, but the compared dates have none")
    return dates.to_numpy() if np.ndim(values) else dates.to_numpy()[0]
