"""The centred moments of each training set, as sums over the other folds."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastreg._linalg.gram_transform import combine_gram_columns
from fastreg._solvers.gram_statistics import GramStatistics
from fastreg._utils.array_types import Floats

# If the mean explains more of a column's sum of squares, centring in float64 would lose over two digits.
_MAX_MEAN_FRACTION = 0.99
# A standard deviation below this fraction of the mean's distance from the shift is the rounding error of that mean.
_CONSTANT_TOLERANCE = 1e-15
# The sums of a first level are those of the ones minus the other levels, which leaves this much if it is absent.
_MIN_INTEGER_VARIANCE = 1e-28


class Moments(NamedTuple):
    """The total weight, and the means and centred cross-products of [X, y]. The means are `shift + mean`."""

    weight: float
    shift: Floats
    mean: Floats
    scatter: Floats

    def merge(self, other: Moments) -> Moments:
        """The update of Chan, Golub and LeVeque, which adds only positive semidefinite terms."""
        weight, difference = self.weight + other.weight, other.get_mean_from(self.shift) - self.mean
        scatter = np.outer(difference, difference)
        scatter *= self.weight * (other.weight / weight)
        scatter += self.scatter
        scatter += other.scatter
        return Moments(weight, self.shift, self.mean + difference * (other.weight / weight), scatter)

    def get_mean_from(self, shift: Floats) -> Floats:
        """Return the means minus `shift`."""
        return (self.shift - shift) + self.mean

    def compute_std_devs(self) -> Floats:
        """Return the standard deviations of X, with the total weight as divisor; exactly 0 for a constant."""
        std_devs = np.sqrt(np.maximum(self.scatter.diagonal(), 0) / self.weight)
        return np.where(std_devs > _CONSTANT_TOLERANCE * abs(self.mean), std_devs, 0)[:-1]


def compute_moments(statistics: GramStatistics) -> Moments:
    gram, n_columns = statistics.high_low[0], len(statistics.shift)
    weight = float(gram[0, 0])
    mean = remainder = gram[0, 1:] / weight
    if (mean * gram[0, 1:] > _MAX_MEAN_FRACTION * gram.diagonal()[1:]).any():
        terms = [(j, j, 1.0) for j in range(n_columns)] + [(1 + j, 0, -value) for j, value in enumerate(mean)]
        gram = combine_gram_columns(statistics.high_low, n_columns, terms)[0]
        remainder = gram[0, 1:] / weight
    scatter = gram[1:, 1:] - weight * np.outer(remainder, remainder)
    is_constant = (statistics.roundoff[1:] == 0) & (scatter.diagonal() < _MIN_INTEGER_VARIANCE * weight)
    is_constant[-1] = False
    scatter[is_constant] = scatter[:, is_constant] = 0
    mean = np.where(is_constant, mean.round(), mean)
    return Moments(weight, statistics.shift[1:], mean, scatter)


def iterate_complements[T](
    parts: Sequence[T], add: Callable[[T, T], T], rest: T | None = None
) -> Iterator[T]:
    """For each of `parts`, yield the sum of the others and of `rest`, in O(n log n) additions.

    Subtracting a part from the total would leave nothing but rounding error if that part has an outlier.
    """
    if len(parts) == 1:
        assert rest is not None
        yield rest
        return
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    for inside, outside in (halves, halves[::-1]):
        total = reduce(add, outside)
        yield from iterate_complements(inside, add, total if rest is None else add(rest, total))


def iterate_training_moments(statistics: Sequence[GramStatistics]) -> Iterator[Moments]:
    """Yield the moments of all folds and then, if there are several, those without each in turn."""
    moments = [compute_moments(part) for part in statistics]
    yield reduce(Moments.merge, moments)
    if len(moments) > 1:
        yield from iterate_complements(moments, Moments.merge)
