"""The lines of a summary that describe the model and its covariance."""

import pandas as pd

import fastreg as fr
from tests.inference.test_two_stage import make_data


def test_a_panel_fit_with_instruments():
    data = make_data(0, 600)
    data = pd.concat([data, data[:1].assign(firm=99)])
    formula = "y ~ x | firm + g | d ~ a + b"
    fit = fr.ols(formula, data=data, clusters=["firm", "year"])
    summary = fit.summary()
    assert str(summary).splitlines()[:5] == [
        "Two-stage least squares for y",
        f"Formula: {formula}",
        "Fixed effects: firm (30 levels), g (3 levels)",
        "Rows removed because an effect fits them perfectly: 1",
        "Instruments: a, b",
    ]
    for text in (str(summary), summary._repr_html_()):
        assert "clustered by firm (30), year (30)" in text and "Tests: t on 29 df" in text
        assert f"First-stage F: d {fit.first_stage_f['d']:.6g}" in text and "Hansen test" in text
        assert f"Within: {fit.within_r2:.6g}" in text and "AIC" not in text


def test_hac_errors_and_z_tests():
    data = make_data(0)
    assert "HAC, max_lag=4, 120 periods   Tests: t on 119 df" in str(
        fr.ols("y ~ x", data=data, cov_type="HAC").summary()
    )
    assert "Standard errors: classical   Tests: z" in str(fr.logistic("I(y > 0) ~ a", data=data).summary())
