"""Plots of a regularisation path and of its cross-validation."""

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg.plot._drawing import draw_legend, ensure_axes
lazy from fastreg._results.path_fit import PathFit

# Matplotlib's default cycle has ten colours, of which the eighth is the grey of the other coefficients.
_N_COLORED_COEFFICIENTS = 7
_MAX_COUNT_TICKS = 8


def draw_path(path: PathFit, *, ax: Axes | None = None) -> Axes:
    """Draw each coefficient against the penalty. The first to leave 0 are coloured and named.

    Coefficients are in the units of their columns. With cross-validation, vertical lines mark
    `best_index` and `one_se_index`.

    Examples
    --------
    >>> import fastreg as fr
    >>> path = fr.fit_path([[1, 0], [2, 1], [3, 0], [4, 1]], [1.0, 2.5, 3.0, 4.5])
    >>> [text.get_text() for text in draw_path(path).get_legend().get_texts()]
    ['x0', 'x1']
    """
    ax, coef = ensure_axes(ax), path.coef
    names = path.names[len(path.names) - coef.shape[1] :]
    entered = np.flatnonzero(coef.any(axis=0))
    entered = entered[
        np.lexsort((-abs(coef[:, entered]).max(axis=0), (coef[:, entered] != 0).argmax(axis=0)))
    ]
    colored, others = entered[:_N_COLORED_COEFFICIENTS], entered[_N_COLORED_COEFFICIENTS:]
    if len(others):
        # One line with gaps draws thousands of coefficients far faster than a line for each.
        values = np.vstack([coef[:, others], np.full(len(others), np.nan)])
        ax.plot(
            np.tile(np.append(path.penalties, np.nan), len(others)), values.T.ravel(), "0.75", linewidth=0.7
        )
    for k, column in enumerate(colored):
        ax.plot(path.penalties, coef[:, column], color=f"C{k}", marker="o" if len(path) == 1 else None)
    ax.axhline(0, color="black", linewidth=0.7)
    ax.set_ylabel("Coefficient")
    _draw_penalty_axis(ax, path)
    draw_legend(ax, [names[column] for column in colored], min_entries=1)
    return ax


def draw_cv_curve(path: PathFit, *, ax: Axes | None = None) -> Axes:
    """Draw `cv_mean` against the penalty, with a band of one `cv_std_error` and lines at the two choices.

    Examples
    --------
    >>> import fastreg as fr
    >>> path = fr.fit_path([1, 2, 3, 4, 5, 6], [1.2, 1.9, 3.2, 3.9, 5.3, 5.8], cv=3)
    >>> draw_cv_curve(path).get_ylabel()
    'Held-out deviance per unit of weight'
    """
    mean, std_error = path.cv_mean, path.cv_std_error
    ax = ensure_axes(ax)
    ax.fill_between(path.penalties, mean - std_error, mean + std_error, color="C0", alpha=0.2, linewidth=0)
    ax.plot(path.penalties, mean, color="C0", marker="o", markersize=3)
    ax.set_ylabel("Held-out deviance per unit of weight")
    _draw_penalty_axis(ax, path)
    ax.legend()
    return ax


def _draw_penalty_axis(ax: Axes, path: PathFit) -> None:
    """Draw the strengths from left to right in the order of the path, with the non-zero counts above."""
    positive = path.penalties[path.penalties > 0]
    if len(positive) == len(path):
        ax.set_xscale("log")
    elif len(positive):
        ax.set_xscale("symlog", linthresh=positive[-1])
    ax.xaxis.set_inverted(True)
    ax.set_xlabel("Penalty")
    if path.n_folds:
        ax.axvline(path.penalties[path.best_index], color="black", linestyle="--", linewidth=1, label="best")
        ax.axvline(
            path.penalties[path.one_se_index], color="black", linestyle=":", linewidth=1, label="one_se"
        )
    ticks = np.unique(np.linspace(0, len(path) - 1, _MAX_COUNT_TICKS).round().astype(int))
    top = ax.secondary_xaxis("top")
    top.set_xticks(path.penalties[ticks], [f"{count:,}" for count in path.nonzero_counts[ticks]])
    top.minorticks_off()
    top.set_xlabel("Non-zero coefficients")
