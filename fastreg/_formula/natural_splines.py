"""R's ``ns``: the combinations of cubic B-splines that have no curvature at the boundary knots."""

from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._formula import basis_kernels
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS
from fastreg._utils.validation import check_count, check_flag

PARAMETERS = ("df", "knots", "intercept", "lower_bound", "upper_bound")
_DEGREE = 3
# A quantile that equals a boundary knot moves this fraction of the distance to the next knot, as in R.
_BOUNDARY_TIE_FRACTION = 1 / 8


def fit_knots(
    x: Floats, df: Any = None, knots: Any = None, intercept: bool = False, lower_bound: Any = None,
    upper_bound: Any = None,
) -> dict[str, Any]:  # fmt: skip
    """The state of ``ns`` on the finite `x`. Its knots include the two boundary knots."""
    lower = float(x.min() if lower_bound is None else lower_bound)
    upper = float(x.max() if upper_bound is None else upper_bound)
    if not -np.inf < lower < upper < np.inf:
        raise ValueError(f"lower_bound={lower!r} must be below upper_bound={upper!r}, and both finite")
    min_df = 1 + check_flag(intercept, "intercept")
    if knots is None and df is not None:
        if check_count(df, "df") < min_df:
            raise ValueError(f"df={df} must be at least {min_df} with intercept={intercept}")
        interior = _compute_quantile_knots(x, df - min_df, lower, upper)
    else:
        interior = np.sort(np.array([] if knots is None else knots, np.float64), axis=None)
    if not ((lower < interior) & (interior < upper)).all():
        raise ValueError(f"knots={interior.tolist()} must lie strictly between {lower!r} and {upper!r}")
    if (tied := interior[_DEGREE:][interior[_DEGREE:] == interior[:-_DEGREE]]).size:
        raise ValueError(
            f"more than {_DEGREE} knots equal {float(tied[0])!r}; lower df, or pass distinct knots"
        )
    return {"knots": [lower, *interior.tolist(), upper], "lower_bound": lower, "upper_bound": upper}


def _compute_quantile_knots(x: Floats, n_knots: int, lower: float, upper: float) -> Floats:
    inside = x[(lower <= x) & (x <= upper)]
    if n_knots >= len(inside):
        raise ValueError(f"df gives {n_knots} knots, but only {len(inside)} rows are within the bounds")
    knots = np.quantile(inside, np.linspace(0, 1, n_knots + 2)[1:-1])
    for bound, nearest in ((lower, 0), (upper, -1)):
        if (is_tied := knots == bound).any():
            if is_tied.all():
                raise ValueError(f"every knot equals the bound {bound!r}, which most rows hold; pass knots=")
            knots[is_tied] += _BOUNDARY_TIE_FRACTION * (knots[~is_tied][nearest] - bound)
    return knots


def evaluate_basis(x: Floats, state: dict[str, Any], intercept: bool) -> Floats:
    """R's columns at `x`. They are linear beyond the boundary knots."""
    knots = np.array(state["knots"], np.float64)
    coefficients = np.eye(len(knots) + _DEGREE - 1)[:, not intercept :]
    splines = BSpline(np.pad(knots, _DEGREE, "edge"), coefficients, _DEGREE)
    null_space = np.linalg.qr(splines(knots[[0, -1]], 2).T, mode="complete")[0][:, 2:]
    # The curvature jumps at a repeated knot, so the entry that ends an interval takes the limit from the left.
    ends_interval = np.append(knots[1:] == knots[:-1], False)
    curvatures = splines(np.where(ends_interval, np.nextafter(knots, -np.inf), knots), 2) @ null_space
    curvatures[[0, -1]] = 0
    return basis_kernels.evaluate_cubic_splines(
        x, knots, splines(knots) @ null_space, curvatures, ExecutionContext(FORMULA_THREADS.get())
    )
