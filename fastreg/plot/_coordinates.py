"""The coordinates and selections that the plots draw, computed without Matplotlib."""

from typing import Any, NamedTuple

import numpy as np
lazy import narwhals as nw

from fastreg._results.axis_names import ensure_target_axis
from fastreg._utils.array_types import Floats
lazy from fastreg._results.single_fit import Fit

# Enough for a curve to look smooth on a figure of the default size.
N_CURVE_POINTS = 200

# More labels than this overlap on a figure of the default size.
_MAX_TERMS = 30
# Fewer bins show no curvature, and more add only noise to the trend.
_MIN_BINS, _MAX_BINS = 3, 40
# The gap between chromosomes, as a fraction of their total length.
_CHROMOSOME_GAP_FRACTION = 0.005


class SinglePredictor(NamedTuple):
    """The only input column of a fit. `grid` spans its `values`, and `grid_rows` is that grid as an X."""

    name: str
    values: Floats
    grid: Floats
    grid_rows: object


class GenomeLayout(NamedTuple):
    """Each variant's x coordinate, whether its chromosome index is odd, and each chromosome's midpoint."""

    x: Floats
    is_odd_chromosome: np.ndarray
    midpoints: dict[str, float]


def compute_binned_means(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The means of `x` and `y` in bins of `x` with nearly equal counts; empty if there are too few points."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    n_bins = min(int(np.sqrt(len(x)) / 2), _MAX_BINS)
    if n_bins < _MIN_BINS:
        return x[:0], y[:0]
    bins = np.searchsorted(np.sort(x)[np.arange(1, n_bins) * len(x) // n_bins], x)
    counts = np.bincount(bins)
    is_occupied = counts > 0
    counts = counts[is_occupied]
    return np.bincount(bins, x)[is_occupied] / counts, np.bincount(bins, y)[is_occupied] / counts


def find_single_predictor(fit: Fit, X: Any) -> SinglePredictor | None:
    """None unless `fit` reads exactly one column of `X`, and that column is numeric and not aliased."""
    schema = fit._schema
    names = fit.names[-schema.width :] if schema.columns is None else schema.columns
    if len(names) != 1 or schema.levels or fit.aliased:
        return None
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if is_frame := isinstance(frame, nw.DataFrame):
        labels = {str(label): label for label in frame.columns}
        X = frame.get_column(labels.get(names[0], frame.columns[0])).to_numpy()
    x = np.ravel(X.toarray() if hasattr(X, "toarray") else X)
    if x.dtype.kind not in "biuf":
        return None
    grid = np.linspace(float(np.nanmin(x)), float(np.nanmax(x)), N_CURVE_POINTS)
    grid_rows: object = grid[:, None]
    if is_frame and not schema.is_positional:
        grid_rows = nw.from_dict({names[0]: grid}, backend=frame.implementation).to_native()
    return SinglePredictor(names[0], x.astype(float), grid, grid_rows)


def select_default_terms(fit: Fit) -> tuple[np.ndarray, str]:
    """The indices into `fit.params` to draw, and a title that is empty unless some slopes are omitted."""
    slopes = np.arange(len(fit.params))[-len(fit.coef) :]
    if len(slopes) <= _MAX_TERMS:
        return slopes, ""
    magnitudes = np.where(
        np.isinf(fit.params), np.inf, np.abs(fit.t_values if fit.has_errors else fit.params)
    )
    largest = np.argsort(-ensure_target_axis(magnitudes)[slopes].max(axis=1), kind="stable")[:_MAX_TERMS]
    measure = "test statistics" if fit.has_errors else "estimates"
    return slopes[np.sort(largest)], f"The {_MAX_TERMS} of {len(slopes):,} terms with the largest {measure}"


def compute_genome_layout(chromosome: np.ndarray, position: np.ndarray) -> GenomeLayout:
    """Concatenate the chromosomes along the x axis, in order of first appearance."""
    run_starts = np.flatnonzero(np.r_[True, chromosome[1:] != chromosome[:-1]])
    code_by_name: dict[str, int] = {}
    run_codes = [code_by_name.setdefault(str(name), len(code_by_name)) for name in chromosome[run_starts]]
    codes = np.repeat(run_codes, np.diff(np.r_[run_starts, len(chromosome)]))
    # A .bim file has 0 for an unknown position. If all are unknown, the variant's index replaces it.
    x = np.array(position if np.any(position) else np.arange(len(codes)), float)
    low, high = np.full(len(code_by_name), np.inf), np.full(len(code_by_name), -np.inf)
    np.minimum.at(low, codes, x)
    np.maximum.at(high, codes, x)
    widths = high - low + max(_CHROMOSOME_GAP_FRACTION * (high - low).sum(), 1)
    left_edges = np.cumsum(widths) - widths
    midpoints = dict(zip(code_by_name, left_edges + (high - low) / 2, strict=True))
    return GenomeLayout(x + (left_edges - low)[codes], codes % 2 == 1, midpoints)
