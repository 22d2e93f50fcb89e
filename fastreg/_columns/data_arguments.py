"""The unvalidated data arguments of a public call."""

from typing import Any, NamedTuple


class DataArguments(NamedTuple):
    """Each field holds row data or names columns of `data`. A chunk of a stream has the same fields."""

    X: Any
    y: Any = None
    data: Any = None
    weights: Any = None
    offset: Any = None
    clusters: Any = None
    time: Any = None
    absorb: Any = None
    endogenous: Any = None
    instruments: Any = None
    has_class_outcome: Any = False  # whether y holds the labels of a multinomial model
