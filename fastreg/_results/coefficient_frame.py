"""The columns of a table of estimates, for a fit's coefficients and for quantities derived from them."""

from collections.abc import Mapping, Sequence

import numpy as np
lazy import pandas

from fastreg._inference.distributions import compute_critical_value
from fastreg._results.coefficient_table import CoefficientTable
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.validation import check_flag


class DerivedEstimates(CoefficientTable):
    """Functions of a fit's parameters. `is_exact_fit` marks errors that are only rounding error."""

    __slots__ = ("_errors", "_is_exact_fit", "_test_df", "_values")

    def __init__(
        self, values: Floats, errors: Floats, test_df: float, is_exact_fit: bool | np.ndarray = False
    ) -> None:
        self._values, self._errors, self._test_df, self._is_exact_fit = values, errors, test_df, is_exact_fit
        self._cache = {}

    @property
    def _estimates(self) -> Floats:
        return self._values

    @property
    def std_errors(self) -> Floats:
        return self._errors

    @property
    def test_df(self) -> float:
        return self._test_df

    @property
    def _has_zero_variance(self) -> np.ndarray:
        return (self._errors == 0) | self._is_exact_fit


def build_estimate_columns(
    table: CoefficientTable, has_errors: bool, level: float = 0.95, exponentiate: bool = False
) -> dict[str, Floats]:
    """The columns of `to_frame`. As in R's broom, `exponentiate` leaves the errors on the linear scale."""
    compute_critical_value(level, np.inf)
    columns = {"estimate": table._estimates}
    if has_errors:
        intervals = table._compute_intervals(level, bounds_axis=1)
        columns |= table._get_test_columns() | {"conf_low": intervals[:, 0], "conf_high": intervals[:, 1]}
    if check_flag(exponentiate, "exponentiate"):
        with np.errstate(over="ignore", under="ignore"):
            for name in columns.keys() & {"estimate", "conf_low", "conf_high"}:
                columns[name] = np.exp(columns[name])
    return columns


def build_term_frame(
    columns: Mapping[str, np.ndarray], names: Sequence[str], target_names: Sequence[str]
) -> pandas.DataFrame:
    """A DataFrame indexed by term, or by target and term if the `columns` have an axis for the targets."""
    import_optional_dependency("pandas", "A table of results")
    if next(iter(columns.values())).ndim == 2:
        index = pandas.MultiIndex.from_product([target_names, names], names=["target", "term"])
    else:
        index = pandas.Index(names, name="term")
    return pandas.DataFrame({name: values.T.ravel() for name, values in columns.items()}, index=index)
