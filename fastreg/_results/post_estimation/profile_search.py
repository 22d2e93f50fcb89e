"""The search for one bound of a profile-likelihood interval, in coordinates whose covariance is the identity."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastreg._utils.array_types import Floats

# Three evaluations are typical. Step halving, and Fisher scoring where the likelihood is not concave, need more.
_MAX_EVALUATIONS = 300
# A last correction of this many standard errors leaves an error of about its square.
_DISTANCE_TOLERANCE = 1e-5
# The same for the other coordinates, as a predicted decrease of the objective.
_DECREMENT_TOLERANCE = 1e-10
# The distance changes once the other coordinates' decrement is below this fraction of the objective's miss.
_MAX_DECREMENT_FRACTION = 0.1
# Limits the extrapolation of a profile that flattens.
_MAX_GROWTH = 4
# A profile that is still below its limit this many standard errors away has an asymptote there.
_MAX_DISTANCE = 1e6


class ProfileError(Exception):
    """The search did not converge."""


class QuadraticModel(NamedTuple):
    """The objective near a point is ``value - 2 score' step + step' H step``, and H^-1 is U U' for this U."""

    value: float
    score: Floats
    inverse_factor: Floats


class _ProfileStep(NamedTuple):
    """The minimum of a quadratic model at a fixed distance, and its derivatives by that distance."""

    step: Floats
    decrement: float
    slope: float
    tangent: Floats


def _solve_constrained(model: QuadraticModel, direction: Floats) -> _ProfileStep:
    factor = model.inverse_factor
    score, normal = np.einsum("i,ij->j", model.score, factor), np.einsum("i,ij->j", direction, factor)
    variance = (normal * normal).sum()
    multiplier = (normal * score).sum() / variance
    residual = score - multiplier * normal
    return _ProfileStep(
        np.einsum("ij,j->i", factor, residual),
        (residual * residual).sum(),
        -2 * multiplier,
        np.einsum("ij,j->i", factor, normal) / variance,
    )


def search_bound(
    direction: Floats, optimum: QuadraticModel, critical_value: float, noise: float
) -> Generator[Floats, QuadraticModel | None, float]:
    """Find the distance along the unit `direction` at which the profile is `critical_value` squared above `optimum`.

    This yields points, receives the model at each or None if it is invalid, and returns the distance. `noise` is
    the rounding error of a value. Each step is Newton's for the other coordinates, and once those are nearly
    optimal also for the square root of the profile, which is close to linear.
    """
    limit = critical_value**2
    lower, upper = 0.0, math.inf
    base, base_distance, max_value = np.zeros(len(direction)), 0.0, math.inf
    point, distance = critical_value * direction, critical_value
    for _ in range(_MAX_EVALUATIONS):
        model = yield point
        if model is None or not model.value - optimum.value <= max_value:
            point, distance = (base + point) / 2, (base_distance + distance) / 2
            continue
        value, (step, decrement, slope, tangent) = (
            model.value - optimum.value,
            _solve_constrained(model, direction),
        )
        profile = value - decrement
        if distance != base_distance and value > _MAX_GROWTH**2 * limit and decrement > limit:
            # The tangent has led far from the profile's path, where Newton's method is slow.
            point, distance = (base + point) / 2, (base_distance + distance) / 2
            continue
        base, base_distance = point, distance
        tolerance = _DECREMENT_TOLERANCE * limit + noise
        if decrement > max(_MAX_DECREMENT_FRACTION * min(abs(profile - limit), limit), tolerance):
            point, max_value = point + step, value + tolerance
            continue
        lower, upper = (distance, upper) if profile < limit else (lower, distance)
        root = math.sqrt(max(profile, 0))
        change = 2 * root * (critical_value - root) / slope if slope > 0 and root else math.inf
        if decrement <= tolerance and abs(change) <= (_DISTANCE_TOLERANCE + noise / limit) * min(
            distance, critical_value * _MAX_GROWTH
        ):
            return distance + change
        if distance > _MAX_DISTANCE and profile < limit:
            return math.inf
        if not lower <= distance + change <= min(upper, _MAX_GROWTH * distance):
            change = ((lower + upper) / 2 if upper < math.inf else _MAX_GROWTH * distance) - distance
        point, distance, max_value = point + step + change * tangent, distance + change, math.inf
    raise ProfileError
