"""The diagnostic plots draw the influence measures."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from fastreg import plot


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def get_markers(ax):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == "o"])


def test_normal_qq_draws_the_sorted_residuals_of_the_rows_used(data, ax):
    fit = fr.ols("y ~ x + city", data=data, weights="w")
    quantiles, residuals = get_markers(plot.draw_normal_qq(fit, data, ax=ax)).T
    assert_allclose(residuals, np.sort(fit.compute_influence(data).studentized_residual[data.w > 0]))
    assert_allclose(quantiles, stats.norm.ppf((np.arange(fit.n_obs) + 0.5) / fit.n_obs))


def test_an_influential_row_is_labelled_and_lies_on_its_contour(data, ax):
    table = data[:20].set_axis([f"$row {i}" for i in range(20)])
    table.loc["$row 3", ["x", "y"]] = 8, -5
    fit = fr.ols("y ~ x", data=table)
    assert_allclose(
        get_markers(plot.draw_leverage(fit, table, ax=ax)), fit.compute_influence(table).iloc[:, :2]
    )
    assert ax.texts[0].get_text() == "$row 3"
    [contour] = [line for line in ax.lines if line.get_label() == "Cook's distance 1"]
    leverage, residual = contour.get_xydata()[-1]
    internal_square = residual**2 * fit.df_resid / (fit.df_resid - 1 + residual**2)
    assert_allclose(internal_square * leverage / (1 - leverage) / fit.rank, 1)
    ax.figure.draw_without_rendering()


def test_plots_use_the_stored_outcome_and_offset(data, ax):
    fit = fr.glm("k ~ x", data=data, family="poisson", offset="z / 5")
    assert_allclose(
        get_markers(plot.fit_line(fit, data, ax=ax)), np.c_[fit.predict(data), data.k], atol=1e-12
    )
    assert plot.residuals(fit, data, ax=ax).get_ylabel() == "Pearson residual"
