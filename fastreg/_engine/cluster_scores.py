"""Merge the output of CLUSTER_SCORES passes."""

from fastreg._utils.array_types import Floats


def merge_cluster_scores(total: Floats, addend: Floats) -> Floats:
    """Add `addend` to `total` in place, and return `total`.

    Both have the shape (n_clusters, n_parts, n_columns). In double-double, the parts are the high and the low.
    """
    if total.shape[1] == 1:
        total += addend
    else:
        high, error = _two_sum(total[:, 0], addend[:, 0])
        total[:, 0], total[:, 1] = _two_sum(high, error + total[:, 1] + addend[:, 1])
    return total


def add_double_double_matrices(first: Floats, second: Floats) -> Floats:
    """Return the sum of two arrays whose first axis selects the high or the low part."""
    return merge_cluster_scores(first.copy().swapaxes(0, 1), second.swapaxes(0, 1)).swapaxes(0, 1)


def _two_sum(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Knuth's TwoSum: a + b rounded, and its rounding error."""
    rounded = a + b
    rounded_b = rounded - a
    return rounded, (a - (rounded - rounded_b)) + (b - rounded_b)
