"""A fit's estimates in the form that tests and the delta method read."""

from collections.abc import Callable, Sequence

import numpy as np
lazy import pandas

from fastreg._inference.linear_hypothesis import FactoredEstimates, LinearCombinations
from fastreg._results.coefficient_frame import DerivedEstimates, build_estimate_columns, build_term_frame
from fastreg._results.fit_statistics import FitStatistics
from fastreg._utils.array_types import Floats


def find_target_index(fit: FitStatistics, target: str | None) -> int:
    """The position of `target` in the fit's targets. None is valid if there is only one."""
    if target is None and len(fit.target_names) == 1:
        return 0
    if target not in fit.target_names:
        raise ValueError(f"target must be one of the fit's target_names {fit.target_names}, not {target!r}")
    return fit.target_names.index(target)


def get_factored_estimates(fit: FitStatistics, target_index: int) -> FactoredEstimates:
    """Raises ValueError if `fit` has no standard errors."""
    fit._check_has_errors()
    return FactoredEstimates.from_solution(
        fit._solution, np.ravel(fit.dispersion)[target_index], target_index
    )


def is_exact_fit(fit: FitStatistics) -> np.ndarray:
    """For each target, whether the standard errors are only rounding error."""
    return np.ravel(fit._spec.errors_depend_on_residuals & fit._solution.is_exact_fit)


def stack_targets(fit: FitStatistics, values: Sequence[Floats]) -> Floats:
    """The `values` of each target, with a last axis for the targets if the fit's results have one."""
    return np.stack(values, axis=-1) if fit.params.ndim == 2 else values[0]


def compute_std_errors(
    fit: FitStatistics, combine: Callable[[FactoredEstimates], LinearCombinations]
) -> Floats:
    """The standard errors of the combinations that `combine` forms from each target's estimates."""
    errors = [
        combine(get_factored_estimates(fit, k)).compute_std_errors() for k in range(len(fit.target_names))
    ]
    return stack_targets(fit, errors) * (np.nan if fit._has_undefined_errors else 1)


def build_derived_frame(
    fit: FitStatistics, names: Sequence[str], values: Floats, errors: Floats | None, level: float,
    exponentiate: bool = False, axis_names: Sequence[str] | None = None,
) -> pandas.DataFrame:  # fmt: skip
    """The table of `to_frame` for functions of the parameters. `axis_names` default to the target names."""
    table = DerivedEstimates(values, values if errors is None else errors, fit.test_df, is_exact_fit(fit))
    columns = build_estimate_columns(table, errors is not None, level, exponentiate)
    return build_term_frame(columns, names, axis_names or fit.target_names)
