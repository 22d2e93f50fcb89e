"""Sorting of labels in steps that are short enough for Python to handle Ctrl-C between them."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One call sorts or searches about this many labels, which takes under 0.1 s for text.
_LABELS_PER_STEP = 1 << 15
# The number of sampled labels for each bucket, which keeps the buckets within a few times their expected size.
_SAMPLES_PER_BUCKET = 16
# NumPy sorts this many numbers in about 0.2 s.
_MAX_NUMBERS_PER_STEP = 1 << 21


def argsort_labels(labels: Sequence[Any] | NDArray[Any]) -> NDArray[np.intp]:
    """The permutation that sorts `labels`. Incomparable labels are sorted by type name, then by `str`."""
    array = labels if isinstance(labels, np.ndarray) else np.fromiter(labels, object)
    try:
        return _argsort_in_buckets(array)
    except TypeError:
        return _argsort_in_buckets(
            np.fromiter(((type(label).__name__, str(label)) for label in array), object)
        )


def _argsort_in_buckets(labels: NDArray[Any]) -> NDArray[np.intp]:
    """A sample sort: assign each label to a range between two sampled ones, and sort each range."""
    if len(labels) <= (_LABELS_PER_STEP if labels.dtype.kind in "OUS" else _MAX_NUMBERS_PER_STEP):
        return _argsort(labels)
    n_buckets = len(labels) // _LABELS_PER_STEP + 1
    sample = labels[np.random.default_rng(0).integers(len(labels), size=n_buckets * _SAMPLES_PER_BUCKET)]
    splitters = sample[_argsort(sample)[_SAMPLES_PER_BUCKET::_SAMPLES_PER_BUCKET]]
    # NumPy sorts integers of up to 16 bits in linear time.
    buckets = np.empty(len(labels), np.min_scalar_type(n_buckets))
    for start in range(0, len(labels), _LABELS_PER_STEP):
        batch = labels[start : start + _LABELS_PER_STEP]
        buckets[start : start + len(batch)] = (
            list(map(partial(bisect_left, splitters.tolist()), batch.tolist()))
            if labels.dtype == object
            else splitters.searchsorted(batch)
        )
    order = np.argsort(buckets, kind="stable")
    for start, stop in pairwise([0, *np.bincount(buckets).cumsum()]):
        indices = order[start:stop]
        order[start:stop] = indices[_argsort(labels[indices])]
    return order


def _argsort(labels: NDArray[Any]) -> NDArray[np.intp]:
    if labels.dtype != object:
        return np.argsort(labels)
    return np.array(sorted(range(len(labels)), key=labels.tolist().__getitem__), np.intp)
