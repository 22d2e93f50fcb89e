"""Plots of fits and scans, drawn with Matplotlib."""

from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes

from fastreg._results.axis_names import ensure_target_axis
from fastreg._results.single_fit import Fit
from fastreg.plot._coordinates import compute_binned_means, find_single_predictor, select_default_terms
from fastreg.plot._diagnostics import draw_leverage, draw_normal_qq
from fastreg.plot._drawing import LITERAL_TEXT, draw_legend, draw_scatter, ensure_axes
from fastreg.plot._paths import draw_cv_curve, draw_path
from fastreg.plot._scans import manhattan, qq
lazy from fastreg._results.axis_names import list_axis_names, list_class_names
lazy from fastreg._results.prediction import ResidualKind

__all__ = [
    "coefficients",
    "convergence",
    "draw_cv_curve",
    "draw_leverage",
    "draw_normal_qq",
    "draw_path",
    "fit_line",
    "manhattan",
    "qq",
    "residuals",
]

# The fraction of the distance between two terms over which the markers of several targets are spread.
_TARGET_SPREAD = 0.8
# More markers than this merge into a thick line.
_MAX_MARKED_ITERATIONS = 100
# An objective whose maximum exceeds its minimum by this factor gets a logarithmic axis.
_MIN_LOG_SCALE_RATIO = 10


def fit_line(fit: Fit, X: object, y: object = None, *, offset: object = None, ax: Axes | None = None) -> Axes:
    """Draw the data with the fitted curve.

    With one numeric column and no offset this is `y` against that column, with the curve and its
    95% confidence band. Otherwise it is `y` against the fitted mean, with the line of equality.

    Parameters
    ----------
    fit
        The result of a fitting function.
    X, y, offset
        Rows, in the form that `fit.residuals` accepts.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> x, y = [1, 2, 3, 4], [1.2, 1.9, 3.2, 3.9]
    >>> fit_line(fr.ols(x, y), x, y).get_xlabel()
    'x0'
    """
    fitted = ensure_target_axis(fit.predict(X, offset=offset))
    observed = fitted + ensure_target_axis(fit.residuals(X, y, offset=offset))
    predictor = find_single_predictor(fit, X) if offset is None and not fit._spec.has_offset else None
    ax = ensure_axes(ax)
    if predictor is None:
        for k in range(fitted.shape[1]):
            draw_scatter(ax, fitted[:, k], observed[:, k], f"C{k}")
        limits = [np.nanmin(fitted), np.nanmax(fitted)]
        ax.plot(limits, limits, color="black")
        ax.set_xlabel("Fitted mean")
    else:
        name, x, grid, grid_rows = predictor
        curves = ensure_target_axis(fit.predict(grid_rows))
        bands = None
        if fit.has_errors and fit.family != "multinomial":
            bands = fit.predict_interval(grid_rows, kind="confidence").reshape(len(grid), 2, -1)
        for k in range(fitted.shape[1]):
            draw_scatter(ax, x, observed[:, k], f"C{k}")
            ax.plot(grid, curves[:, k], color="black")
            if bands is not None:
                ax.fill_between(grid, *bands[:, :, k].T, color="black", alpha=0.15, linewidth=0, zorder=2)
        ax.set_xlabel(name, **LITERAL_TEXT)
    ax.set_ylabel(fit.target_names[0] if fitted.shape[1] == 1 else "Observed", **LITERAL_TEXT)
    draw_legend(ax, list_class_names(fit._schema) or fit.target_names)
    return ax


def residuals(
    fit: Fit,
    X: object,
    y: object = None,
    *,
    kind: ResidualKind = "pearson",
    weights: object = None,
    offset: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw residuals against the fitted mean, with a line through their local averages.

    Parameters
    ----------
    fit
        The result of a fitting function.
    X, y, kind, weights, offset
        As in `fit.residuals`. Pearson residuals average zero wherever the model is correctly specified.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> x, y = [1, 2, 3, 4], [1.2, 1.9, 3.2, 3.9]
    >>> residuals(fr.ols(x, y), x, y).get_ylabel()
    'Residual'
    """
    residual_values = ensure_target_axis(fit.residuals(X, y, kind=kind, weights=weights, offset=offset))
    fitted = ensure_target_axis(fit.predict(X, offset=offset))
    ax = ensure_axes(ax)
    for k in range(fitted.shape[1]):
        draw_scatter(ax, fitted[:, k], residual_values[:, k], f"C{k}")
        ax.plot(*compute_binned_means(fitted[:, k], residual_values[:, k]), color="black")
    ax.axhline(0, color="grey", linestyle="--", linewidth=1)
    is_unscaled = kind == "response" or (
        fit.family == "gaussian" and weights is fit._spec.argument_names.weights is None
    )
    ax.set(xlabel="Fitted mean", ylabel="Residual" if is_unscaled else f"{kind.capitalize()} residual")
    draw_legend(ax, list_class_names(fit._schema) or fit.target_names)
    return ax


def coefficients(
    fit: Fit, *, terms: Sequence[str] | None = None, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Draw estimates with their confidence intervals. Aliased and separated terms are marked as such.

    Parameters
    ----------
    fit
        The result of a fitting function.
    terms
        The names to show. By default all but the intercept, limited to the 30 with the largest absolute
        test statistics (or estimates, for a fit without standard errors).
    level
        The confidence level, for a fit that has standard errors.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> fit = fr.ols([[1, 0], [2, 1], [3, 0], [4, 1], [5, 1]], [1.2, 2.9, 3.2, 4.9, 6.1])
    >>> [label.get_text() for label in coefficients(fit).get_yticklabels()]
    ['x0', 'x1']
    """
    names = list(fit.names)
    if terms is None:
        term_indices, title = select_default_terms(fit)
    elif unknown_terms := [term for term in terms if term not in names]:
        raise ValueError(f"terms contains {unknown_terms[0]!r}, which is not in fit.names")
    else:
        term_indices, title = np.array([names.index(term) for term in terms], int), ""
    estimates = ensure_target_axis(fit.params)[term_indices]
    intervals = fit.conf_int(level).reshape(len(names), 2, -1)[term_indices] if fit.has_errors else None
    ax = ensure_axes(ax)
    ax.axvline(0, color="grey", linestyle="--", linewidth=1)
    n_targets = estimates.shape[1]
    for k, values in enumerate(estimates.T):
        y_positions = (
            np.arange(len(term_indices)) + _TARGET_SPREAD * (k + 1) / (n_targets + 1) - _TARGET_SPREAD / 2
        )
        ax.plot(values, y_positions, "o", color=f"C{k}", markersize=4)
        if intervals is not None:
            ax.hlines(y_positions, *intervals[:, :, k].T, color=f"C{k}")
        for value, y_position in zip(values, y_positions, strict=True):
            if not np.isfinite(value):
                annotation = "aliased" if np.isnan(value) else f"{value:+} (separated)"
                ax.text(
                    0.5, y_position, annotation, transform=ax.get_yaxis_transform(), ha="center", va="center"
                )
    ax.set_yticks(range(len(term_indices)), [str(names[j]) for j in term_indices], **LITERAL_TEXT)
    xlabel = f"Estimate and {100 * level:g}% confidence interval" if fit.has_errors else "Estimate"
    ax.set(xlabel=xlabel, ylim=(len(term_indices) - 0.5, -0.5))
    if title:
        ax.set_title(title)
    draw_legend(ax, list_axis_names(fit._schema))
    return ax


def convergence(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the objective of a gradient descent at each step or epoch.

    Parameters
    ----------
    fit
        The result of `gradient_descent`, or the `fit` of its `ConvergenceError`.
    ax
        The Axes to draw on; by default a new figure's. Reuse one to compare learning rates.

    Examples
    --------
    >>> import fastreg as fr
    >>> fit = fr.gradient_descent([1, 2, 3], [2, 4, 7], learning_rate=0.01, tol=0, max_iter=20)
    >>> convergence(fit).get_ylabel()
    'Objective'
    """
    history = getattr(fit, "history", None)
    if history is None or not len(history):
        raise ValueError("this fit has no history to draw: only gradient_descent records one")
    ax = ensure_axes(ax)
    ax.plot(
        np.arange(1, len(history) + 1), history, marker="." if len(history) <= _MAX_MARKED_ITERATIONS else ""
    )
    if np.min(history) > 0 and np.max(history) > _MIN_LOG_SCALE_RATIO * np.min(history):
        ax.set_yscale("log")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Iteration", ylabel="Objective")
    return ax
