"""The Manhattan and Q-Q plots of a scan."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from scipy import special

from fastreg._results.axis_names import ensure_target_axis
from fastreg._utils.array_types import Floats
from fastreg._utils.validation import check_count
from fastreg.plot._coordinates import N_CURVE_POINTS, compute_genome_layout
from fastreg.plot._drawing import LITERAL_TEXT, draw_legend, draw_scatter, ensure_axes
lazy from fastreg._results.scan_result import ScanResult

# The colours of even and odd chromosomes: of one trait, and of the weak tests of several.
_CHROMOSOME_COLORS, _BACKGROUND_COLORS = ("#1f4e79", "#6fa8dc"), ("#a6a6a6", "#d0d0d0")
# Several traits get outlines of different shapes, which stay visible where they coincide.
_TRAIT_MARKERS = "osDpPXh*<>"
# Besides its hits, a trait shows this many of its strongest tests in its colour. More would cover the other traits.
_MAX_COLORED_TESTS = 200
# Labels are vertical, and overlap if they are closer than this fraction of the x axis.
_MIN_LABEL_DISTANCE = 0.015
# The room above the highest point for its label, as a fraction of its height.
_LABEL_MARGIN = 0.3


def manhattan(
    result: ScanResult, *, threshold: float | None = 5e-8, max_labels: int = 0, ax: Axes | None = None
) -> Axes:
    """Draw each variant's -log10 p along the genome, or by column for a scan of an array.

    Parameters
    ----------
    result
        The result of `scan`, or a subset of it. Of several traits, each has its own colour and marker for its
        strongest tests, and the other tests are grey.
    threshold
        The p-value to mark with a line, if any.
    max_labels
        Write the ID of the lead variant above this many of the highest peaks that pass `threshold`.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> rng = np.random.default_rng(0)
    >>> manhattan(fr.scan(rng.integers(3, size=(50, 20)), rng.normal(size=50))).get_xlabel()
    'Column'
    """
    if threshold is not None and not 0 < threshold <= 1:
        raise ValueError(f"threshold must be a p-value above 0, such as 5e-8, not {threshold!r}")
    max_labels = check_count(max_labels, "max_labels", 0)
    heights = -ensure_target_axis(result.log10_p_values)
    hit_height = np.inf if threshold is None else -np.log10(threshold)
    ax = ensure_axes(ax, figsize=(10, 4))
    x, is_odd_chromosome = result.variant_indices.astype(float), np.zeros(len(heights), bool)
    variants = result.variants
    if variants is not None and len(heights):
        x, is_odd_chromosome, midpoints = compute_genome_layout(variants["chromosome"], variants["position"])
        ax.set_xticks(list(midpoints.values()), list(midpoints), size="small", **LITERAL_TEXT)
    markers = _choose_markers(heights.shape[1])
    is_colored = np.zeros(heights.shape, bool)
    for k, marker in enumerate(markers or ()):
        is_colored[:, k] = heights[:, k] >= min(hit_height, _find_min_colored_height(heights[:, k]))
        draw_scatter(ax, x[is_colored[:, k]], heights[is_colored[:, k], k], f"C{k}", False, marker)
    colors = _BACKGROUND_COLORS if markers else _CHROMOSOME_COLORS
    for is_odd, color in zip((False, True), colors, strict=True):
        is_drawn = (is_odd_chromosome == is_odd)[:, None] & ~is_colored
        draw_scatter(
            ax, np.broadcast_to(x[:, None], heights.shape)[is_drawn], heights[is_drawn], color, False
        )
    if threshold is not None:
        ax.axhline(hit_height, color="firebrick", linestyle="--", linewidth=1)
    ax.margins(x=0.01)
    ax.set(xlabel="Column" if variants is None else "Chromosome", ylabel="-log10 p", ylim=(0, None))
    if max_labels:
        _label_peaks(
            ax, result, x, np.fmax.reduce(heights, axis=1), hit_height if threshold else 0, max_labels
        )
    draw_legend(ax, result.trait_names, outline_markers=markers)
    return ax


def _choose_markers(n_traits: int) -> list[str] | None:
    return [_TRAIT_MARKERS[k % len(_TRAIT_MARKERS)] for k in range(n_traits)] if n_traits > 1 else None


def _find_min_colored_height(heights: Floats) -> float:
    heights = heights[~np.isnan(heights)]
    return (
        np.partition(heights, -_MAX_COLORED_TESTS)[-_MAX_COLORED_TESTS]
        if len(heights) > _MAX_COLORED_TESTS
        else 0
    )


def _label_peaks(
    ax: Axes, result: ScanResult, x: Floats, heights: Floats, min_height: float, max_labels: int
) -> None:
    """Label the highest variant, pass over its neighbours, and repeat."""
    names = (result.variants or {}).get("id", result._variant_names or result.variant_indices)
    candidates = np.flatnonzero(np.isfinite(heights) & (heights >= min_height))
    if len(candidates):
        ax.set_ylim(top=max(ax.get_ylim()[1], (1 + _LABEL_MARGIN) * heights[candidates].max()))
    for _ in range(max_labels):
        if not len(candidates):
            return
        lead = candidates[heights[candidates].argmax()]
        name = str(names[lead])
        if name == "." and (variants := result.variants):
            name = f"{variants['chromosome'][lead]}:{variants['position'][lead]}"
        ax.annotate(
            name, (x[lead], heights[lead]), (0, 5), textcoords="offset points", rotation=90, ha="center",
            va="bottom", size="small", **LITERAL_TEXT,
        )  # fmt: skip
        candidates = candidates[np.abs(x[candidates] - x[lead]) > _MIN_LABEL_DISTANCE * np.ptp(ax.get_xlim())]


def qq(result: ScanResult, *, ax: Axes | None = None) -> Axes:
    """Draw observed against expected -log10 p, with the pointwise 95% band of independent null tests.

    Parameters
    ----------
    result
        The result of `scan`. The legend gives each trait's genomic inflation factor: its median
        chi-square divided by the median expected under the null.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> rng = np.random.default_rng(0)
    >>> qq(fr.scan(rng.integers(3, size=(50, 20)), rng.normal(size=50))).get_xlabel()
    'Expected -log10 p'
    """
    log10_p_by_trait = [
        np.sort(log10_p[~np.isnan(log10_p)]) for log10_p in ensure_target_axis(result.log10_p_values).T
    ]
    n_tests = max(map(len, log10_p_by_trait))
    if not n_tests:
        raise ValueError("result has no p-values to draw: result.status gives the reason for each test")
    ax = ensure_axes(ax)
    ranks = np.geomspace(1, n_tests, N_CURVE_POINTS)
    expected = -np.log10((ranks - 0.5) / n_tests)
    band = -np.log10(special.betaincinv(ranks, n_tests + 1 - ranks, [[0.025], [0.975]]))
    ax.fill_between(expected, *band, color="black", alpha=0.12, linewidth=0)
    ax.plot(expected, expected, color="grey", linewidth=1)
    markers = _choose_markers(len(log10_p_by_trait))
    for k, log10_p in enumerate(log10_p_by_trait):
        expected = -np.log10(np.arange(0.5, len(log10_p)) / len(log10_p))
        if not markers:
            draw_scatter(ax, expected, -log10_p, f"C{k}", False)
            continue
        # Outlines at every rank would cover those of the earlier traits, so the higher ranks are spread evenly.
        drawn_ranks = np.unique(np.geomspace(1, len(log10_p) + 1, _MAX_COLORED_TESTS).astype(int))[:-1] - 1
        draw_scatter(ax, expected[drawn_ranks], -log10_p[drawn_ranks], f"C{k}", False, markers[k])
    labels = [
        f"{f'{name}: ' if markers else ''}λ = {inflation:.3f}"
        for name, inflation in zip(result.trait_names, np.ravel(result.genomic_inflation), strict=True)
    ]
    ax.set(xlabel="Expected -log10 p", ylabel="Observed -log10 p")
    draw_legend(ax, labels, min_entries=1, outline_markers=markers)
    return ax
