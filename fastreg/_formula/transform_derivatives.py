"""The derivatives of the stateful transforms: scalings, polynomials and splines."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from numpy.typing import NDArray

from fastreg._formula.transforms import Basis, apply_transform, name_basis_options
from fastreg._utils.array_types import Floats

_DEFAULT_SPLINE_DEGREE = 3


def differentiate_transform(
    name: str, x: Floats, args: list[Any], options: dict[str, Any], state: dict[str, Any],
    kept_mask: NDArray[np.bool_] | None,
) -> Floats | None:  # fmt: skip
    """The derivative of `apply_transform` by `x`, or None for a step function. It is arbitrary in excluded rows."""
    options_by_name = name_basis_options(name, args, options)
    if name == "poly":
        degree = options_by_name.get("degree", 1)
        if options_by_name.get("raw"):
            return np.array([k * x ** (k - 1) for k in range(1, degree + 1)]).T
        return _differentiate_orthogonal_polynomials(x, degree, state)
    if "knots" not in state:
        return np.full(len(x), 1 if state["scale"] is None else 1 / state["scale"])

    def evaluate_spline(points: Floats) -> Floats:
        basis: Basis = apply_transform(name, points, args, options, state, None)
        return basis.matrix

    knots, degree = np.unique(state["knots"]), options_by_name.get("degree", _DEFAULT_SPLINE_DEGREE)
    x = np.where(np.isfinite(x) if kept_mask is None else np.isfinite(x) & kept_mask, x, knots[0])
    if state.get("cyclic") and options_by_name.get("extrapolation", "extend") == "extend":
        is_outside = (x < knots[0]) | (x > knots[-1])
        x = np.where(is_outside, knots[0] + (x - knots[0]) % (knots[-1] - knots[0]), x)
    if not degree:
        return None
    derivatives = _differentiate_pieces(evaluate_spline, x, knots, degree, "right")
    if degree == 1 or len(state["knots"]) - len(knots) > 2 * degree * (name == "bs"):
        # A linear spline or a repeated knot can have a kink, at which a central difference averages both sides.
        return (derivatives + _differentiate_pieces(evaluate_spline, x, knots, degree, "left")) / 2
    return derivatives


def _differentiate_orthogonal_polynomials(x: Floats, degree: int, state: dict[str, Any]) -> Floats:
    """Differentiate the three-term recurrence of the monic polynomials, and normalise."""
    alphas, squared_norms = state["alpha"], state["norms2"]
    derivatives = np.empty((degree, len(x)))
    zeros = np.zeros(len(x))
    previous_value, value, previous_slope, slope = zeros, zeros + 1, zeros, zeros
    for k in range(degree):
        ratio, centered = squared_norms[k] / squared_norms[k - 1] if k else 0, x - alphas[k]
        previous_slope, slope = slope, value + centered * slope - ratio * previous_slope
        previous_value, value = value, centered * value - ratio * previous_value
        derivatives[k] = slope / np.sqrt(squared_norms[k + 1])
    return derivatives.T


def _differentiate_pieces(
    evaluate: Callable[[Floats], Floats], x: Floats, knots: Floats, degree: int, side: Any
) -> Floats:
    """Interpolate each polynomial piece that `x` reaches at `degree` + 1 points, and differentiate that.

    At an interior knot, `side` selects the piece. A boundary knot belongs to the piece inside.
    """
    span = knots[-1] - knots[0]
    edges = np.concatenate([[min(x.min(), knots[0] - span)], knots, [max(x.max(), knots[-1] + span)]])
    pieces = 1 + np.searchsorted(knots[1:-1], x, side) - (x < knots[0]) + (x > knots[-1])
    nodes = chebyshev.chebpts1(degree + 1)
    derivatives = np.empty((evaluate(knots[:1]).shape[1], len(x)))
    for piece in np.flatnonzero(np.bincount(pieces)):
        rows = np.flatnonzero(pieces == piece)
        center, radius = (edges[piece + 1] + edges[piece]) / 2, (edges[piece + 1] - edges[piece]) / 2
        points = center + radius * nodes
        vandermonde = polynomial.polyvander((points - center) / radius, degree)
        coefficients = polynomial.polyder(np.linalg.solve(vandermonde, evaluate(points))) / radius
        derivatives[:, rows] = polynomial.polyval((x[rows] - center) / radius, coefficients)
    return derivatives.T
