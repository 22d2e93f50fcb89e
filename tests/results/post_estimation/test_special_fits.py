"""Post-estimation with absorbed effects, instruments and an estimated theta, against equivalent plain fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr

TERMS = "log(x) + z * city"


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_absorbed_effects_equal_dummies(data, family, cov_type):
    def fit_model(formula):
        return fr.glm(f"k ~ {formula}", data=data, family=family, cov_type=cov_type)

    absorbed, dummies = fit_model(f"{TERMS} | years + w"), fit_model(f"{TERMS} + C(years) + C(w)")
    tests = absorbed.test_terms()
    assert_allclose(tests, dummies.test_terms(tests.index), rtol=1e-6)
    assert_allclose(
        absorbed.estimate_contrast("z - log(x)"), dummies.estimate_contrast("z - log(x)"), rtol=1e-6
    )
    comparisons = [
        fr.compare_fits(fit_model(small), large).statistic
        for small, large in (("z | years + w", absorbed), ("z + C(years) + C(w)", dummies))
    ]
    assert_allclose(*comparisons, rtol=1e-6)
    columns = [dummies.names.index(name) for name in absorbed.names]
    assert_allclose(absorbed.build_design_matrix(data), dummies.build_design_matrix(data)[:, columns])
    if family == "gaussian":
        expected = dummies.compute_marginal_effects(data, variables=["x", "z", "city"])
        pd.testing.assert_frame_equal(absorbed.compute_marginal_effects(data), expected)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(("small", "equivalent"), [("z", "z"), ("z | w", "z + C(w)")])
def test_comparison_of_different_absorbed_effects(data, family, small, equivalent):
    actual, expected = (
        fr.compare_fits(*(fr.glm(f"k ~ {terms}", data=data, family=family) for terms in pair))
        for pair in ((small, "z + x | years + w"), (equivalent, "z + x + C(years) + C(w)"))
    )
    assert_allclose([actual.statistic, actual.df], [expected.statistic, expected.df], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
def test_a_column_that_the_effects_explain_leaves_the_other_terms_testable(data):
    fit, expected = (fr.ols(f"y ~ x + z {term} | years", data=data) for term in ("+ sqrt(years)", ""))
    assert_allclose(fit.test_terms(["x", "z"]), expected.test_terms())


def test_calls_that_need_the_covariance_of_absorbed_effects_raise(data):
    fit = fr.glm("k ~ x | years", data=data, family="poisson")
    for call in (fit.compute_influence, fit.compute_profile_intervals, fit.compute_marginal_effects):
        with pytest.raises(ValueError, match=r"write C\(years\)"):
            call(data)
    with pytest.raises(ValueError, match="Wald test"):
        fr.compare_fits(
            *(fr.ols(formula, data=data, cov_type="HC1") for formula in ("y ~ x | w", "y ~ x + z | years"))
        )


@pytest.mark.parametrize("effects", ["", "| years"])
def test_instruments(data, effects):
    data = data.assign(d=data.z + data.y / 4 + data.x / 2)
    fit = fr.ols(f"y ~ city {effects} | d + I(d ** 2) ~ z + x + I(z ** 2)", data=data, cov_type="HC1")
    gradient = np.append(np.zeros(len(fit.names) - 2), [1, 2 * data.d.mean()])
    actual = fit.compute_marginal_effects(data).loc["d", ["estimate", "std_error"]]
    assert_allclose(actual, [gradient @ fit.params, np.sqrt(gradient @ fit.cov @ gradient)])
    assert_allclose(fit.test_terms().statistic["I(d ** 2)"], fit.t_values[-1] ** 2)
    assert fit.build_design_matrix(data).shape == (len(data), len(fit.names))
    with pytest.raises(ValueError, match="instruments"):
        fit.compute_influence(data)


def test_estimated_theta(data):
    data = data.assign(k=data.k * data.years)
    small, large = (
        fr.glm(formula, data=data, family=fr.NegativeBinomial()) for formula in ("k ~ z", "k ~ z + x")
    )
    logliks = [
        stats.nbinom.logpmf(data.k, fit.theta, fit.theta / (fit.theta + fit.predict(data))).sum()
        for fit in (small, large)
    ]
    assert_allclose(fr.compare_fits(small, large).statistic, 2 * (logliks[1] - logliks[0]))
    known = fr.glm("k ~ z + x", data=data, family=fr.NegativeBinomial(large.theta))
    for name in ("compute_influence", "compute_profile_intervals", "compute_marginal_effects"):
        assert_allclose(getattr(large, name)(data), getattr(known, name)(data), rtol=1e-5)
    with pytest.raises(ValueError, match="theta or power"):
        fr.compare_fits(small, known)


def test_a_model_without_variables_has_empty_tables(data):
    fit = fr.logistic("event ~ 1", data=data)
    assert fit.test_terms().empty and fit.compute_vif().empty and fit.compute_marginal_effects(data).empty


def test_comparison_of_multinomial_fits(data):
    small, large = (
        fr.glm(f"city ~ {terms}", data=data, family="multinomial") for terms in ("x", "x + z + flag")
    )
    test = fr.compare_fits(small, large)
    assert_allclose([test.statistic, test.df], [2 * (large.loglik - small.loglik), 4])
    small, large = (
        fr.glm(fit.formula, data=data, family="multinomial", cov_type="HC0") for fit in (small, large)
    )
    assert fr.compare_fits(small, large) == large.test_hypothesis(["z", "flag"])
