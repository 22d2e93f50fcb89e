"""Windows by time and exponential weights, each beside windows of as many rows."""

from functools import partial
from typing import Any

import numpy as np

import fastreg as fr

from .. import data
from ..harness import Baseline, Case, Comparison

WINDOW = 250
MAX_TIME_RATIO = 1.5
# The mean interval between rows is a minute, and a half-life is worth about three times as many rows.
OPTIONS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "time": ("a window of a duration, at random times", {"window": f"{WINDOW}min"}, True),
    "halflife": ("a half-life in rows", {"halflife": WINDOW / 3}, False),
    "halflife-time": ("a half-life of a duration, at random times", {"halflife": f"{WINDOW // 3}min"}, True),
}


def compare_windows(
    options: dict[str, Any], has_times: bool, row_count: int, column_count: int
) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    times = np.random.default_rng(0).exponential(60_000, row_count).cumsum().astype("M8[ms]")
    return Comparison(
        partial(fr.rolling, X, y, time=times if has_times else None, **options),
        baseline=Baseline(f"windows of {WINDOW} rows", partial(fr.rolling, X, y, WINDOW), MAX_TIME_RATIO),
    )


CASES = [
    Case(
        f"rolling-{key}",
        f"`rolling` with {title}",
        row_count,
        column_count,
        partial(compare_windows, *arguments),
    )
    for key, (title, *arguments) in OPTIONS.items()
    for row_count, column_count in [(1_000_000, 1), (500_000, 8), (100_000, 30)]
]
