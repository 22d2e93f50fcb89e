"""The formatting of a fit as text, as HTML and as a data frame."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import simulate_problem


def get_row_cells(summary, name):
    return next(line.split()[1:] for line in str(summary).splitlines() if line.startswith(name))


def test_the_text_shows_each_term_and_the_fit_statistics():
    fit = fr.ols(*simulate_problem(1))
    summary = fit.summary()
    expected = [fit.params[2], fit.std_errors[2], fit.t_values[2], fit.p_values[2], *fit.conf_int()[2]]
    assert_allclose(np.array(get_row_cells(summary, "x1"), float), expected, rtol=5e-3)
    assert_allclose(float(get_row_cells(summary, "R-squared")[0]), fit.r2, rtol=1e-5)
    assert repr(summary) == str(summary)


def test_a_glm_shows_z_tests_and_the_pearson_ratio():
    X, y = simulate_problem(2, "poisson")
    summary = fr.glm(X, y, family="poisson").summary()
    ratio = oracles.fit_glm(X, y, "poisson", dispersion="pearson").dispersion
    assert_allclose(float(get_row_cells(summary, "Dispersion")[-1]), ratio, rtol=1e-5)
    assert "z" in str(summary).splitlines()[2].split()


def test_a_p_value_below_the_smallest_float_is_printed():
    X, y = simulate_problem(3, n_rows=1000, n_columns=1)
    fit = fr.ols(X, y + 20 * X[:, 0])
    mantissa, exponent = get_row_cells(fit.summary(), "x0")[3].split("e")
    assert_allclose(
        np.log10(float(mantissa)) + int(exponent),
        oracles.compute_log10_p_value(fit.t_values[1], 998),
        atol=3e-3,
    )


def test_aliased_and_separated_terms_are_named():
    X, y = simulate_problem(4, "binomial")
    with pytest.warns(fr.CollinearityWarning), pytest.warns(fr.SeparationWarning):
        summary = fr.logistic(np.c_[X, X[:, 0], y * (X[:, 0] > 1)], y).summary()
    assert get_row_cells(summary, "Aliased")[-1] == "x3" and get_row_cells(summary, "x3")[0] == "nan"
    assert get_row_cells(summary, "Separated")[-1] == "x4" and get_row_cells(summary, "x4")[0] == "inf"


def test_fits_without_errors_show_their_estimates():
    X, y = simulate_problem(5, "binomial")
    for fit in [fr.ols(X, y, l2=2), fr.logistic(X, y, l2=2), fr.gradient_descent(X, y)]:
        assert_allclose(
            np.array(get_row_cells(fit.summary(), "x0"), float), [fit.coef[0]], rtol=1e-5, strict=True
        )
        assert "no standard errors" in str(fit.summary())


def test_names_are_escaped_in_html():
    pandas = pytest.importorskip("pandas")
    X, y = simulate_problem(6)
    targets = pandas.DataFrame({"<i>": y, "z": y**2})
    html = fr.ols(pandas.DataFrame(X, columns=["<b>&", "u", "v"]), targets).summary()._repr_html_()
    assert "&lt;b&gt;&amp;" in html and "&lt;i&gt;" in html
    assert "<b>" not in html and "<i>" not in html


def test_the_frame_has_a_row_for_each_target_and_term():
    pytest.importorskip("pandas")
    X, y = simulate_problem(7)
    single_target_fit, multi_target_fit = fr.ols(X, y**2), fr.ols(X, np.c_[y, y**2])
    frame = single_target_fit.to_frame()
    assert list(frame.index) == list(single_target_fit.names)
    assert_array_equal(
        frame[["estimate", "std_error"]].T, [single_target_fit.params, single_target_fit.std_errors]
    )
    assert_array_equal(frame[["conf_low", "conf_high"]], single_target_fit.conf_int())
    assert_allclose(multi_target_fit.to_frame().loc["y1"], frame, rtol=1e-8)
