"""Adjustment of the operands of a comparison to the precision and the order of the compared column."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import factorize_array, remap_codes
from fastreg._formula.arithmetic import get_dtype_kind

# The pandas methods and NumPy functions that compare their first operand with the others.
EQUALITY_FUNCTIONS = frozenset({"eq", "ne", "isin", "equal", "not_equal"})
ORDERING_FUNCTIONS = frozenset(
    {"lt", "le", "gt", "ge", "between", "less", "less_equal", "greater", "greater_equal"}
)


def round_to_constants(values: Any, dtype_name: str, constants: list[Any]) -> Any:
    """Replace each of the widened `values` that equals one of `constants` in `dtype_name` by that constant.

    Comparing the result in float64 then equals comparing in the narrow dtype, in which 0.2 is 0.2. Constants
    outside that dtype's normal range are skipped, because distinct values would overflow or underflow to them.
    """
    if get_dtype_kind(values) != "f" or not np.ndim(values):
        return values
    limits = np.finfo(dtype_name)
    narrow_values, result = np.asarray(values).astype(dtype_name), values.copy()
    for constant in constants:
        is_collection = isinstance(constant, list | tuple | set | frozenset)
        for number in constant if is_collection else [constant]:
            is_real = isinstance(number, int | float | np.integer | np.floating)
            if is_real and float(limits.tiny) <= abs(number) <= float(limits.max):
                result[narrow_values == limits.dtype.type(number)] = number
    return result


def rank_levels(labels: Any, order: tuple[Any, ...]) -> NDArray[np.float64]:
    """The index in `order` of a label or of each of `labels`, with NaN for missing values."""
    column = factorize_array(np.asarray(labels, object).reshape(-1))
    rank_by_level = {level: rank for rank, level in enumerate(order)}
    levels = column.list_levels()
    if unknown_levels := [level for level in levels if level not in rank_by_level]:
        raise ValueError(f"{unknown_levels[0]!r} is not among the ordered levels {list(order)!r}")
    ranks = np.array([*(rank_by_level[level] for level in levels), np.nan])
    return remap_codes(column.codes, ranks).reshape(np.shape(labels))
