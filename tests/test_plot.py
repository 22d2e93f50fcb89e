"""The plots draw the correct values, keep every outlier, and render names literally."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastreg as fr
from fastreg import plot

matplotlib = pytest.importorskip("matplotlib")

INVALID_MATHTEXT = r"cost $\oops{$"


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    return Figure().subplots()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_markers(ax, marker="o"):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def get_curves(ax):
    return [line.get_xydata() for line in ax.lines if str(line.get_color()) == "black"]


def get_label_texts(labels):
    return [label.get_text() for label in labels]


def render_figure(ax):
    ax.figure.savefig(io.BytesIO(), format="png")


def make_scan_stub(log10_p_values, **variants):
    variants = {name: np.array(values) for name, values in variants.items()}
    log10_p_values = np.array(log10_p_values, float)
    z = -special.ndtri_exp(log10_p_values * np.log(10) - np.log(2))
    ones = np.ones(z.shape)
    result = fr.ScanResult(
        codes=np.zeros(z.shape, np.int8), n_obs=ones, estimates=z, std_errors=ones, test_df=ones * np.inf,
        mean_call=ones, family="binomial", trait_names=("ldl", "hdl")[: z.ndim], variant_names=None,
        variant_columns=tuple(variants), **variants,
    )  # fmt: skip
    # The cache holds the exact heights, which the quantiles would round.
    result._cache["log10_p_values"] = log10_p_values
    return result


def test_fit_line_draws_the_data_the_line_and_its_band(ax, rng):
    x = rng.uniform(0, 5, 40)
    y = 1 + 2 * x + rng.normal(size=40)
    assert plot.fit_line(fr.ols(x, y), x, y, ax=ax) is ax
    assert_allclose(get_markers(ax), np.c_[x, y])
    (line,) = get_curves(ax)
    polynomial, residual_ss = np.polyfit(x, y, 1, full=True)[:2]
    assert_allclose(line[:, 1], np.polyval(polynomial, line[:, 0]))
    leverage = 1 / 40 + (x.max() - x.mean()) ** 2 / (40 * x.var())
    upper_bound = line[-1, 1] + stats.t.ppf(0.975, 38) * np.sqrt(residual_ss[0] / 38 * leverage)
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].max(), upper_bound)


def test_fit_line_follows_the_link(ax, rng):
    x = rng.normal(size=200)
    y = x + rng.logistic(size=200) > 0
    fit = fr.logistic(x, y)
    (curve,) = get_curves(plot.fit_line(fit, x, y, ax=ax))
    assert_allclose(curve[:, 1], 1 / (1 + np.exp(-fit.intercept - fit.coef * curve[:, 0])))


def test_fit_line_of_several_columns_is_observed_against_fitted(ax, rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    A = np.c_[np.ones(30), X]
    plot.fit_line(fr.ols(X, y), X, y, ax=ax)
    assert_allclose(get_markers(ax), np.c_[A @ np.linalg.lstsq(A, y, rcond=None)[0], y])


def test_fit_line_draws_each_target(ax, rng):
    x, Y = rng.normal(size=30), rng.normal(size=(30, 2))
    plot.fit_line(fr.ols(x, Y), x, Y, ax=ax)
    for line, y in zip(get_curves(ax), Y.T, strict=True):
        assert_allclose(line[:, 1], np.polyval(np.polyfit(x, y, 1), line[:, 0]))
    assert len(ax.get_legend().get_texts()) == 2


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_fit_line_finds_its_column_in_a_table_and_keeps_the_name_literal(library, ax, rng):
    x, y = rng.normal(size=(2, 30))
    table = pytest.importorskip(library).DataFrame({"other": -x, INVALID_MATHTEXT: x, "y": y})
    plot.fit_line(fr.ols([INVALID_MATHTEXT], "y", data=table), table, table["y"], ax=ax)
    render_figure(ax)
    assert ax.get_xlabel() == INVALID_MATHTEXT
    assert_allclose(get_markers(ax), np.c_[x, y])


def test_fit_line_draws_a_formula_in_one_column_as_a_curve(ax, rng):
    pytest.importorskip("formulaic")
    x, y = rng.normal(size=(2, 30))
    table = pytest.importorskip("pandas").DataFrame({"y": y, "x": x})
    (curve,) = get_curves(plot.fit_line(fr.ols("y ~ x + I(x**2)", data=table), table, "y", ax=ax))
    assert_allclose(curve[:, 1], np.polyval(np.polyfit(x, y, 2), curve[:, 0]))


def test_fit_line_draws_no_curve_between_integer_categories(ax, rng):
    pytest.importorskip("formulaic")
    table = pytest.importorskip("pandas").DataFrame({"y": rng.normal(size=30), "k": np.arange(30) % 3})
    plot.fit_line(fr.ols("y ~ C(k)", data=table), table, "y", ax=ax)
    assert_allclose(get_markers(ax)[:, 0], table.groupby("k")["y"].transform("mean"))


def test_residuals_of_counts_are_pearson_residuals(ax, rng):
    x, offset = rng.normal(size=(2, 100))
    y = rng.poisson(np.exp(x + offset))
    fit = fr.glm(x, y, family="poisson", offset=offset)
    mean = np.exp(fit.intercept + fit.coef * x + offset)
    plot.residuals(fit, x, y, offset=offset, ax=ax)
    assert_allclose(get_markers(ax), np.c_[mean, (y - mean) / np.sqrt(mean)])


def test_the_residual_trend_shows_an_omitted_quadratic_term(ax, rng):
    x = rng.uniform(-1, 1, 20_000)
    y = x + x**2
    (trend,) = get_curves(plot.residuals(fr.ols(x, y), x, y, ax=ax))
    assert_allclose(trend[:, 1], (trend[:, 0] - 1 / 3) ** 2 - 1 / 3, atol=0.03)


def test_thinning_keeps_a_marker_near_every_point(ax, rng):
    from scipy.spatial import KDTree

    points = rng.standard_t(3, size=(200_000, 2))
    x, y = points.T
    markers = get_markers(plot.fit_line(fr.ols(x, y), x, y, ax=ax))
    assert len(markers) < len(points) / 10
    span = np.ptp(points, axis=0)
    assert KDTree(markers / span).query(points / span)[0].max() < 0.004


def test_coefficients_draws_estimates_and_intervals(ax, rng):
    fit = fr.ols(rng.normal(size=(30, 3)), rng.normal(size=30))
    plot.coefficients(fit, level=0.8, ax=ax)
    assert get_label_texts(ax.get_yticklabels()) == ["x0", "x1", "x2"]
    assert_allclose(get_markers(ax), np.c_[fit.coef, range(3)], atol=1e-15)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], fit.conf_int(0.8)[1:])


def test_coefficients_keeps_names_literal(ax, rng):
    table = pytest.importorskip("pandas").DataFrame(
        rng.normal(size=(30, 2)), columns=[INVALID_MATHTEXT, "_b"]
    )
    render_figure(plot.coefficients(fr.ols(table, rng.normal(size=30), l2=1.0), ax=ax))
    assert get_label_texts(ax.get_yticklabels()) == [INVALID_MATHTEXT, "_b"]


def test_coefficients_of_a_wide_fit_keeps_the_largest_statistics_and_sets_a_title(ax, rng):
    X = rng.normal(size=(300, 100))
    plot.coefficients(fr.ols(X, X[:, 97] + rng.normal(size=300)), ax=ax)
    assert "x97" in get_label_texts(ax.get_yticklabels())
    assert "30 of 100" in ax.get_title()


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning", "ignore::fastreg.SeparationWarning")
def test_coefficients_marks_aliased_and_separated_terms(ax, rng):
    x, rare = rng.normal(size=100), np.arange(100) < 5
    fit = fr.logistic(np.c_[x, 2 * x, rare], rare | (rng.random(100) < 0.5))
    render_figure(plot.coefficients(fit, ax=ax))
    assert get_label_texts(ax.texts) == ["aliased", "+inf (separated)"]


def test_coefficients_rejects_an_unknown_term_by_name(ax):
    with pytest.raises(ValueError, match="'height'"):
        plot.coefficients(fr.ols([1, 2, 3], [1, 3, 2]), terms=["height"], ax=ax)


def test_convergence_draws_the_history(ax):
    fit = fr.gradient_descent([1, 2, 3], [2, 4, 7], learning_rate=0.01, tol=0, max_iter=20)
    assert_allclose(plot.convergence(fit, ax=ax).lines[0].get_ydata(), fit.history)


def test_convergence_rejects_a_fit_without_history(ax):
    with pytest.raises(ValueError, match="gradient_descent"):
        plot.convergence(fr.ols([1, 2, 3], [1, 3, 2]), ax=ax)


def test_manhattan_orders_variants_by_chromosome_and_position(ax):
    chromosome = ["2", "10", "2", INVALID_MATHTEXT, "10"]
    result = make_scan_stub([-2, -3, -1, -5, -4], chromosome=chromosome, position=[900, 5, 100, 7, 60])
    render_figure(plot.manhattan(result, ax=ax))
    markers = get_markers(ax)
    assert markers[np.argsort(markers[:, 0]), 1].tolist() == [1, 2, 3, 4, 5]
    assert get_label_texts(ax.get_xticklabels()) == ["2", "10", INVALID_MATHTEXT]


def test_manhattan_spreads_variants_of_unknown_position(ax):
    plot.manhattan(make_scan_stub([-1, -2, -3], chromosome=["0"] * 3, position=[0] * 3), ax=ax)
    assert get_markers(ax).tolist() == [[0, 1], [1, 2], [2, 3]]


def test_manhattan_keeps_every_significant_variant_when_thinning(ax, rng):
    log10_p_values = np.log10(rng.random((200_000, 2)))
    log10_p_values[[10, 70_000, 90_000], 0] = -400, -9, np.nan
    log10_p_values[[150_000, 160_000], 1] = -20, -np.inf
    plot.manhattan(make_scan_stub(log10_p_values), ax=ax)
    markers = np.vstack([get_markers(ax), get_markers(ax, "s")])
    assert sorted(markers[markers[:, 1] > 8].tolist()) == [[10, 400], [70_000, 9], [150_000, 20]]
    assert get_markers(ax, "^")[:, 0].tolist() == [160_000]


def test_scan_plots_name_the_traits_and_keep_coinciding_hits_visible(ax):
    result = make_scan_stub([[-9, -9], [-1, -2], [-3, np.nan]])
    plot.manhattan(result, ax=ax)
    assert get_label_texts(ax.get_legend().get_texts()) == ["ldl", "hdl"]
    hit_lines = [line for line in ax.lines if [0, 9] in line.get_xydata().tolist()]
    assert [(line.get_marker(), line.get_mfc()) for line in hit_lines] == [("o", "none"), ("s", "none")]
    plot.qq(result, ax=ax)
    assert [text[:6] for text in get_label_texts(ax.get_legend().get_texts())] == ["ldl: λ", "hdl: λ"]


def test_manhattan_labels_the_lead_variant_of_each_peak(ax):
    result = make_scan_stub(
        [-9, -20, -8, -2, -30],
        chromosome=[*"11122"],
        position=[1, 2, 9000, 1, 5000],
        id=["a", INVALID_MATHTEXT, "c", "d", "."],
    )
    render_figure(plot.manhattan(result, max_labels=9, ax=ax))
    assert get_label_texts(ax.texts) == ["2:5000", INVALID_MATHTEXT, "c"]


def test_manhattan_draws_a_subset_at_its_columns(ax):
    result = make_scan_stub([-1, -9, -2, -8])
    plot.manhattan(result[result.p_values < 1e-5], max_labels=1, ax=ax)
    assert_allclose(get_markers(ax), [[1, 9], [3, 8]])
    assert get_label_texts(ax.texts) == ["1"]
    render_figure(plot.manhattan(result[[]], max_labels=1, ax=ax))


def test_qq_ranks_only_the_tests_that_have_a_p_value(ax):
    plot.qq(make_scan_stub([-0.1, np.nan, -500, -1, -0.5]), ax=ax)
    assert_allclose(get_markers(ax), np.c_[-np.log10([1 / 8, 3 / 8, 5 / 8, 7 / 8]), [500, 1, 0.5, 0.1]])


def test_qq_reports_the_inflation(ax):
    statistics = 1.25 * stats.chi2.ppf(np.arange(0.5, 10_001) / 10_001, 1)
    plot.qq(make_scan_stub(np.log10(stats.chi2.sf(statistics, 1))), ax=ax)
    assert get_label_texts(ax.get_legend().get_texts()) == ["λ = 1.250"]


def test_qq_rejects_a_scan_without_p_values(ax):
    with pytest.raises(ValueError, match="no p-values"):
        plot.qq(make_scan_stub([np.nan]), ax=ax)
