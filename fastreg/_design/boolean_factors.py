"""Selection of the boolean variables that need a column for each of their two levels."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column, as_float64
from fastreg._columns.frame_adapters import Frame
from fastreg._design.factors import Factor
from fastreg._engine.table import Table
from fastreg._formula.parser import FormulaTerm
from fastreg._formula.transforms import Basis

# Inspecting this many leading rows rules out nearly every numeric column without factorising it.
_SAMPLE_ROWS = 64


@lru_cache(maxsize=256)
def find_fully_coded_variables(terms: tuple[FormulaTerm, ...]) -> tuple[int, ...]:
    """The variables that R codes with all their levels, because an interaction lacks its margin without them.

    In any other term, the single 0/1 column of a boolean is its treatment coding.
    """
    variable_sets = {frozenset(term.variables) for term in terms}
    return tuple(
        sorted(
            {i for term in variable_sets if len(term) > 1 for i in term if term - {i} not in variable_sets}
        )
    )


def read_boolean_levels(
    factor: Factor, value: Column | Basis, frame: Frame, kept_mask: NDArray[np.bool_] | None
) -> Column | Basis:
    """Read `factor` as categorical if it is boolean. Otherwise return `value`, its values in `frame`."""
    if isinstance(value, CategoricalColumn | Basis):
        return value
    sample = Table(frame.n_rows, [value]).read_dense_rows(0, _SAMPLE_ROWS)[:, 0]
    if not ((sample == 0) | (sample == 1) | np.isnan(sample)).all():
        return value
    categorical = factor._replace(levels=()).read_values(frame, kept_mask)
    assert isinstance(categorical, CategoricalColumn)
    levels = categorical.list_levels()
    if not levels or any(type(level) is not bool for level in levels):
        return value
    if factor.expression is None:
        return categorical
    # The second evaluation gives only the type: unlike `value`, its lags do not stay within groups.
    codes = np.nan_to_num(as_float64(value), nan=-1, posinf=-1).astype(np.int8)
    return CategoricalColumn(codes, np.array([False, True]), is_sorted=True)
