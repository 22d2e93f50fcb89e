"""The lazy attributes of batch results, each timed with its fit."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import fastreg as fr

from .. import data
from ..harness import Baseline, Case, Comparison

WINDOW = 250
# An attribute may take three times as long as the fit, and the timed call includes the fit.
MAX_TIME_RATIO = 1 + 3


def compare_rolling_attribute(read: Callable[[Any], Any], row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    fit = partial(fr.rolling, X, y, WINDOW)
    return Comparison(lambda: read(fit()), baseline=Baseline("the fit alone", fit, MAX_TIME_RATIO))


CASES = [
    Case(
        f"rolling-{key}",
        f"`rolling` and its `{name}`",
        500_000,
        8,
        partial(compare_rolling_attribute, getter(name)),
    )
    for key, name, getter in [
        ("p-values", "p_values", attrgetter),
        ("log10-p-values", "log10_p_values", attrgetter),
        ("intervals", "conf_int", methodcaller),
    ]
]
