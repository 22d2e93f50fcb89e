"""Plots of the influence measures of a fit."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from scipy import special

from fastreg._utils.validation import check_count
from fastreg.plot._coordinates import N_CURVE_POINTS
from fastreg.plot._drawing import LITERAL_TEXT, draw_scatter, ensure_axes
lazy from fastreg._results.single_fit import Fit

# The conventional thresholds of Cook's distance for a row to inspect and for an influential one.
_COOKS_DISTANCE_CONTOURS = {0.5: ":", 1.0: "--"}


def draw_normal_qq(
    fit: Fit, X: object, y: object = None, *, weights: object = None, offset: object = None,
    target: str | None = None, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Draw the studentised residuals against normal quantiles, with the pointwise 95% band of a normal sample.

    Parameters
    ----------
    fit
        The result of a fitting function. The residuals of a binary outcome or of small counts are never normal.
    X, y, weights, offset, target
        As in `fit.compute_influence`. Each row is one point, whatever its weight.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> x, y = [1, 2, 3, 4, 5], [1.2, 1.9, 3.2, 3.9, 5.4]
    >>> draw_normal_qq(fr.ols(x, y), x, y).get_xlabel()
    'Normal quantile'
    """
    influence = fit.compute_influence(X, y, weights=weights, offset=offset, target=target)
    residuals = np.sort(influence["studentized_residual"].dropna().to_numpy())
    if not (n_rows := len(residuals)):
        raise ValueError(
            f"no row has a studentised residual: the fit is exact, or df_resid={fit.df_resid} is below 2"
        )
    ax = ensure_axes(ax)
    quantiles = special.ndtri(np.arange(0.5, n_rows) / n_rows)
    grid = np.linspace(quantiles[0], quantiles[-1], N_CURVE_POINTS)
    ranks = special.ndtr(grid) * n_rows + 0.5
    band = special.ndtri(special.betaincinv(ranks, n_rows + 1 - ranks, [[0.025], [0.975]]))
    ax.fill_between(grid, *band, color="black", alpha=0.12, linewidth=0)
    ax.plot(grid, grid, color="grey", linewidth=1)
    draw_scatter(ax, quantiles, residuals, "C0", shade_by_density=False)
    ax.set(xlabel="Normal quantile", ylabel="Studentised residual")
    return ax


def draw_leverage(
    fit: Fit, X: object, y: object = None, *, weights: object = None, offset: object = None,
    target: str | None = None, label_count: int = 3, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Draw the studentised residuals against the leverages, with contours of Cook's distance for least squares.

    Parameters
    ----------
    fit
        The result of a fitting function.
    X, y, weights, offset, target
        As in `fit.compute_influence`.
    label_count
        The number of rows, those with the largest Cook's distance, to label with their pandas index or position.
    ax
        The Axes to draw on; by default a new figure's.

    Examples
    --------
    >>> import fastreg as fr
    >>> x, y = [1, 2, 3, 4, 9], [1.2, 1.9, 3.2, 3.9, 5.4]
    >>> [text.get_text() for text in draw_leverage(fr.ols(x, y), x, y, label_count=1).texts]
    ['4']
    """
    label_count = check_count(label_count, "label_count", minimum=0)
    influence = fit.compute_influence(X, y, weights=weights, offset=offset, target=target)
    leverages, residuals, _ = influence.to_numpy().T
    ax = ensure_axes(ax)
    draw_scatter(ax, leverages, residuals, "C0")
    ax.axhline(0, color="grey", linestyle="--", linewidth=1)
    for label, row in influence.dropna().nlargest(label_count, "cooks_distance").iterrows():
        position = row["leverage"], row["studentized_residual"]
        ax.annotate(
            str(label),
            position,
            (-4, 3),
            textcoords="offset points",
            ha="right",
            size="small",
            **LITERAL_TEXT,
        )
    ax.margins(0.08)
    ax.set(xlabel="Leverage", ylabel="Studentised residual", xlim=(0, None))
    if n_omitted := np.count_nonzero(np.isnan(residuals) & (leverages > 0.5)):
        ax.set_title(f"Rows of leverage 1, not drawn: {n_omitted:,}", size="medium")
    if fit._spec.family.is_linear and fit._spec.estimates_dispersion and fit.df_resid > 1:
        _draw_distance_contours(ax, fit.n_obs - fit.df_resid, fit.df_resid)
    return ax


def _draw_distance_contours(ax: Axes, n_params: float, df_resid: float) -> None:
    """Draw the contours that cross the limits of `ax`, which stay as they are."""
    x_limits, y_limits = ax.get_xlim(), ax.get_ylim()
    leverages, lines = np.linspace(0, min(x_limits[1], 1), N_CURVE_POINTS)[1:], []
    for distance, linestyle in _COOKS_DISTANCE_CONTOURS.items():
        # The squared residual in units of the whole fit's sigma, which cannot exceed df_resid.
        squares = distance * n_params * (1 - leverages) / leverages
        squares[squares >= df_resid] = np.nan
        residuals = np.sqrt(squares * (df_resid - 1) / (df_resid - squares))
        if (residuals < max(map(abs, y_limits))).any():
            curves = ax.plot(
                leverages, residuals, leverages, -residuals, color="firebrick", linestyle=linestyle
            )
            curves[0].set_label(f"Cook's distance {distance:g}")
            lines.append(curves[0])
    if lines:
        ax.legend(handles=lines, fontsize="small")
    ax.set(xlim=x_limits, ylim=y_limits)
