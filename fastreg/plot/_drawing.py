"""The Matplotlib primitives that the plots share: Axes, legends and thinned scatter plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency

# Text properties for the user's names, which may contain $, _ or \.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

# Outlines are drawn over discs, and hide little of each other.
_OUTLINE_STYLE: dict[str, Any] = {"markerfacecolor": "none", "markeredgewidth": 1, "zorder": 2.5}

# Matplotlib's default colour cycle repeats after this many colours.
_MAX_LEGEND_ENTRIES = 10
# Up to this count, every point gets its own marker.
_MAX_UNTHINNED_POINTS = 5000
# The cells of this grid are smaller than a marker, so one marker in each cell covers all its points.
_GRID_COLUMNS, _GRID_ROWS = 500, 350
# Each shade is one Matplotlib artist, and is lighter than the next by this fraction of white.
_N_SHADES, _LIGHTNESS_STEP = 5, 0.12
# The logarithmic scale of shades spans at least this count, so that nearly empty cells are never the darkest.
_MIN_SHADE_SCALE = 32


def ensure_axes(ax: Axes | None, **figure_options: Any) -> Axes:
    """Return `ax`, or the Axes of a new figure if it is None."""
    if ax is not None:
        return ax
    return import_optional_dependency("matplotlib.pyplot", "fastreg.plot").subplots(
        layout="constrained", **figure_options
    )[1]


def draw_legend(
    ax: Axes, labels: Sequence[str], min_entries: int = 2, outline_markers: Sequence[str] | None = None
) -> None:
    """Label colour k of the cycle with ``labels[k]``, unless there are too many to distinguish."""
    if min_entries <= len(labels) <= _MAX_LEGEND_ENTRIES:
        handles = [Line2D([], [], color=f"C{k}", marker="o", linestyle="") for k in range(len(labels))]
        for handle, marker in zip(handles, outline_markers or (), strict=False):
            handle.set(marker=marker, **_OUTLINE_STYLE)
        # A legend with several entries goes outside the Axes, where it hides no point.
        anchor = (1, 1) if len(labels) > 1 else (0, 1)
        legend = ax.legend(handles, [str(label) for label in labels], loc="upper left", bbox_to_anchor=anchor)
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)


def draw_scatter(
    ax: Axes,
    x: Floats,
    y: Floats,
    color: str,
    shade_by_density: bool = True,
    outline_marker: str | None = None,
) -> None:
    """Draw the points, with triangles at the edge of `ax` for infinite `y`.

    Many points are thinned to one in each occupied cell of a fine grid, which keeps every outlier. The markers
    are discs, or outlines of the shape `outline_marker`.
    """
    style: dict[str, Any] = {"color": color, "linestyle": "", "markeredgewidth": 0}
    for infinity, edge, marker in ((np.inf, 1, "^"), (-np.inf, 0, "v")):
        if len(edge_x := x[y == infinity]):
            edge_style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(edge_x, np.full(len(edge_x), edge), marker=marker, **edge_style, **style)
    style |= {"marker": "o"} if outline_marker is None else {"marker": outline_marker, **_OUTLINE_STYLE}
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) <= _MAX_UNTHINNED_POINTS:
        ax.plot(x, y, markersize=4, alpha=0.7 if shade_by_density else 1, **style)
        return
    cells = _compute_cell_indices(x, _GRID_COLUMNS) * _GRID_ROWS + _compute_cell_indices(y, _GRID_ROWS)
    counts = np.bincount(cells)
    point_by_cell = np.empty(len(counts), np.intp)
    point_by_cell[cells] = np.arange(len(cells))
    point_by_cell, counts = point_by_cell[counts > 0], counts[counts > 0]
    shades = np.zeros(len(counts), int)
    if shade_by_density:
        shade_scale = max(int(counts.max()) + 1, _MIN_SHADE_SCALE)
        shades = (_N_SHADES * np.log(counts) / np.log(shade_scale)).astype(int)
    rgb = np.array(import_optional_dependency("matplotlib.colors", "fastreg.plot").to_rgb(color))
    for shade in np.unique(shades):
        if shade_by_density:
            style["color"] = rgb + (1 - rgb) * _LIGHTNESS_STEP * (_N_SHADES - 1 - shade)
        points = point_by_cell[shades == shade]
        ax.plot(x[points], y[points], markersize=3, rasterized=True, **style)


def _compute_cell_indices(values: Floats, n_cells: int) -> np.ndarray:
    return ((values - values.min()) / (np.ptp(values) or 1) * (n_cells - 1)).astype(np.intp)
