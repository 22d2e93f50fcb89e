"""Fast fitting and evaluation of formulaic's spline and polynomial bases, with its values and state keys.

Each function returns None for a case that it does not cover. formulaic then handles it, or raises its error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._formula import basis_kernels
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS

type State = dict[str, Any]
type Options = dict[str, Any]

_CUBIC_PARAMETERS = ("df", "knots", "lower_bound", "upper_bound", "constraints", "cyclic", "extrapolation")
# The positional parameters of each basis that follow x.
BASIS_PARAMETERS = {
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound", "extrapolation"),
    **dict.fromkeys(("cc", "cr", "cs"), _CUBIC_PARAMETERS),
}
# formulaic validates the options on about this many order statistics, which takes under a millisecond.
_SAMPLE_ROWS = 1024
# With fewer knots, an interval of a cyclic spline has the same neighbour on both sides.
_MIN_CYCLIC_KNOTS = 4


def fit_basis(name: str, x: Floats, options: Options, fit_sample: Callable[[Floats], State]) -> State | None:
    """The state of the basis `name` on the finite `x`. `fit_sample` returns formulaic's state on other values."""
    if len(x) <= 2 * _SAMPLE_ROWS:
        return None
    if name == "poly":
        return (
            _fit_polynomials(x, options.get("degree", 1)) if fit_sample(x[:: len(x) // _SAMPLE_ROWS]) else {}
        )
    # The knots of cubic splines are quantiles of the distinct values.
    ordered = np.sort(x) if name == "bs" else np.unique(x)
    state = fit_sample(np.append(ordered[: -1 : max(len(ordered) // _SAMPLE_ROWS, 1)], ordered[-1]))
    if ordered[0] < state["lower_bound"] or ordered[-1] > state["upper_bound"]:
        return None
    if options.get("df"):
        n_end_knots = 1 + (options.get("degree", 3) if name == "bs" else 0)
        n_points = len(state["knots"]) - 2 * n_end_knots + 2
        fractions = np.linspace(0, 1, n_points) if name == "bs" else np.linspace(0, 100, n_points) / 100
        state["knots"][n_end_knots:-n_end_knots] = _compute_quantiles(ordered, fractions[1:-1]).tolist()
    if isinstance(options.get("constraints"), str):
        free_basis = _evaluate_cubic_splines(x, state | {"constraints": None}, _create_context())
        if free_basis is None:
            return None
        state["constraints"] = free_basis.mean(axis=0)[None]
    return state


def _compute_quantiles(ordered: Floats, fractions: Floats) -> Floats:
    """The bits of `np.quantile`, without partitioning the `ordered` values again."""
    positions = (len(ordered) - 1) * fractions
    indices = positions.astype(np.intp)
    lower, upper = ordered[indices], ordered[np.minimum(indices + 1, len(ordered) - 1)]
    weights = positions - indices
    return np.where(weights < 0.5, lower + (upper - lower) * weights, upper - (upper - lower) * (1 - weights))


def _fit_polynomials(x: Floats, degree: int) -> State:
    """The coefficients of the three-term recurrence, by the Stieltjes procedure."""
    alphas, squared_norms = {0: x.sum() / len(x)}, {0: np.float64(len(x))}
    previous: Any = 0.0
    current: Any = 1.0
    squares = np.empty(len(x))
    for k in range(1, degree + 1):
        following = x - alphas[k - 1]
        if k > 1:
            following *= current
            previous *= squared_norms[k - 1] / squared_norms[k - 2]
            following -= previous
        previous, current = current, following
        squared_norms[k] = np.square(current, out=squares).sum()
        if k < degree:
            alphas[k] = np.multiply(x, squares, out=squares).sum() / squared_norms[k]
    return {"alpha": alphas, "norms2": squared_norms}


def evaluate_basis(name: str, x: Floats, options: Options, state: State) -> tuple[Floats, int] | None:
    """The basis `name` at the finite `x`, and the number that names its first column."""
    if not len(x) or not state:
        return None
    if name == "poly":
        degree = options.get("degree", 1)
        alphas, norms = (
            [state["alpha"][k] for k in range(degree)],
            [state["norms2"][k] for k in range(degree + 1)],
        )
        return basis_kernels.evaluate_polynomials(x, alphas, norms, _create_context()), 1
    extrapolation = options.get("extrapolation", "raise" if name == "bs" else "extend")
    lower, upper = state["lower_bound"], state["upper_bound"]
    if extrapolation == "clip":
        x = np.clip(x, lower, upper)
    elif extrapolation != "extend" and (x.min() < lower or x.max() > upper):
        return None
    if name != "bs":
        matrix = _evaluate_cubic_splines(x, state, _create_context())
        return None if matrix is None else (matrix, 1)
    knots, degree = np.array(state["knots"], np.float64), options.get("degree", 3)
    if degree > basis_kernels.MAX_SPLINE_DEGREE or not (np.diff(knots) >= 0).all():
        return None
    include_intercept = bool(options.get("include_intercept"))
    matrix = basis_kernels.evaluate_b_splines(x, knots, degree, include_intercept, _create_context())
    return matrix, int(not include_intercept)


def _evaluate_cubic_splines(x: Floats, state: State, context: ExecutionContext) -> Floats | None:
    """The natural or cyclic cardinal splines, or their combinations that satisfy the constraints."""
    knots, is_cyclic = np.array(state["knots"], np.float64), bool(state["cyclic"])
    if is_cyclic and len(knots) < _MIN_CYCLIC_KNOTS:
        return None
    n_free = len(knots) - is_cyclic
    # The row of each knot. The last knot of a cyclic spline is the first again.
    rows = np.arange(len(knots)) % n_free
    # A continuous first derivative at each knot: continuity @ curvatures = slope_changes @ values.
    continuity, slope_changes = np.zeros((2, n_free, n_free))
    for left, right, width in zip(rows, rows[1:], np.diff(knots), strict=False):
        block = np.ix_([left, right], [left, right])
        continuity[block] += np.array([[2, 1], [1, 2]]) * width / 6
        slope_changes[block] += np.array([[-1, 1], [1, -1]]) / width
    values, curvatures = np.eye(n_free), np.zeros((n_free, n_free))
    if (constraints := state["constraints"]) is not None:
        values = np.linalg.qr(np.transpose(constraints), mode="complete")[0][:, len(constraints) :]
    # A natural spline has no curvature at its end knots.
    curved = slice(None) if is_cyclic else slice(1, -1)
    curvatures[curved] = np.linalg.solve(continuity[curved, curved], slope_changes[curved])
    if is_cyclic and (is_outside := (x < knots[0]) | (x > knots[-1])).any():
        x = np.where(is_outside, knots[0] + (x - knots[0]) % (knots[-1] - knots[0]), x)
    return basis_kernels.evaluate_cubic_splines(x, knots, values[rows], (curvatures @ values)[rows], context)


def _create_context() -> ExecutionContext:
    return ExecutionContext(FORMULA_THREADS.get())
