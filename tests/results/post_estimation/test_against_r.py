"""Tests, effects and diagnostics against R's stats, car, marginaleffects and logistf."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

REFERENCE = json.loads((Path(__file__).parents[2] / "reference/post_estimation_reference.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])


@pytest.fixture(params=REFERENCE["cases"], ids=lambda case: case["formula"], scope="module")
def case(request):
    return request.param


def fit_case(case, key="formula"):
    options = case["options"] or {}
    return (fr.glm if "family" in options else fr.ols)(case[key], data=DATA, **options)


def get_chi_square(fit, statistic, df):
    return statistic if np.isinf(fit.test_df) else statistic * df


def test_terms_match_car(case):
    fit = fit_case(case)
    table = fit.test_terms(list(case["term_df"]))
    assert len(fit.test_terms()) == len(table)
    assert table.df.tolist() == list(case["term_df"].values())
    expected = list(case["term_chi_squares"].values())
    assert_allclose(get_chi_square(fit, table.statistic, table.df), expected, rtol=1e-6)


def test_hypothesis_matches_car(case):
    fit = fit_case(case)
    assert_allclose(fit.test_hypothesis("2 * z = 0.1").statistic, case["hypothesis_chi_square"], rtol=1e-6)
    assert_allclose(
        fit.estimate_contrast("2 * z - 0.1").t_value ** 2, case["hypothesis_chi_square"], rtol=1e-6
    )


def test_comparison_matches_anova(case):
    small, large = fit_case(case, "nested"), fit_case(case)
    expected = (
        case["nested_p_value"] or large.test_hypothesis(sorted({*large.names} - {*small.names})).p_value
    )
    assert_allclose(fr.compare_fits(small, large).p_value, expected, rtol=1e-6)


def test_effects_match_marginaleffects(case):
    effects = fit_case(case).compute_marginal_effects(DATA)
    assert sorted(effects.index) == sorted(case["effects"])
    actual = effects.loc[list(case["effects"]), ["estimate", "std_error"]]
    assert_allclose(actual, list(case["effects"].values()), rtol=1e-4)


def test_influence_matches_stats(case):
    influence = fit_case(case).compute_influence(DATA)
    assert_allclose(influence, pd.DataFrame(case["influence"]), rtol=1e-5, atol=1e-8)


def test_profile_interval_matches_confint(case):
    fit = fit_case(case)
    if case["profile_interval"] is None:
        with pytest.raises(ValueError, match="cov_type"):
            fit.compute_profile_intervals(DATA)
        return
    actual = fit.compute_profile_intervals(DATA, level=0.9)[fit.names.index("z")]
    # R interpolates the profile with a spline.
    assert_allclose(actual, case["profile_interval"], atol=2e-4)


def test_penalized_profile_matches_logistf():
    fit = fr.logistic("binary ~ x + z + I((binary == 1) & (x > 3.7))", data=DATA, firth=True)
    assert_allclose(fit.compute_profile_intervals(DATA), REFERENCE["firth_intervals"], rtol=1e-6)


def test_vif_matches_car():
    fits = {
        "linear": fr.ols("real ~ x + log(x) + z + dummy", data=DATA, weights="w", cov_type="HC1"),
        "poisson": fr.glm("count ~ x + log(x) + z + dummy", data=DATA, family="poisson"),
    }
    for name, fit in fits.items():
        assert fit.compute_vif().to_dict() == pytest.approx(REFERENCE["vif"][name], rel=1e-6)
