"""GLMs meet the accuracy guarantee on ill-conditioned designs, in any units and for any row count."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    FAMILIES,
    MODELS,
    SEEDS,
    fit_model,
    fit_reference_model,
    make_conditioned_matrix,
    make_deterministic_settings,
    simulate_outcomes,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")
ROW_COUNTS = st.sampled_from([63, 64, 65, 127, 128, 129, 255, 256, 257, 4095, 4097])


def assert_matches_oracle(X, y, family, link=None, n_repeats=1, **options):
    expected = fit_reference_model(X, y, family, link, **options)
    expected = oracles.rescale_for_repeated_rows(
        expected, len(y), n_repeats, family in ("binomial", "poisson", "negative_binomial")
    )
    rows = np.tile(np.arange(len(y)), n_repeats)
    fit = fit_model(X[rows], y[rows], family, link, **options)
    oracles.assert_glm(fit.params, fit.std_errors, expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-6)


@make_deterministic_settings(120)
@given(SEEDS, st.sampled_from(MODELS), ROW_COUNTS, st.integers(1, 4), st.integers(0, 8))
def test_any_condition_number_and_units(seed, model, n_rows, n_columns, decades):
    rng = np.random.default_rng(seed)
    X, basis = make_conditioned_matrix(rng, n_rows, n_columns, 10.0**decades)
    assert_matches_oracle(
        X * 10 ** rng.uniform(-9, 9, n_columns), simulate_outcomes(rng, 0.3 * basis[:, 0], *model), *model
    )


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
@pytest.mark.parametrize("decades", [9, 10])
def test_extreme_condition_numbers_are_as_accurate_as_qr(family, decades):
    rng = np.random.default_rng(decades)
    X, basis = make_conditioned_matrix(rng, 300, 3, 10.0**decades)
    y = simulate_outcomes(rng, 0.3 * basis[:, 2], family)
    fit, expected = fit_model(X, y, family), fit_reference_model(X, y, family)
    rounding = 10.0**decades * 2.0**-53
    assert np.all(np.abs(fit.params - expected.params) < 10 * rounding * expected.std_errors)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=10 * rounding)


@make_deterministic_settings(40)
@given(SEEDS, st.sampled_from(MODELS), st.integers(0, 12))
def test_any_offset_of_the_columns(seed, model, decades):
    X, y = simulate_problem(seed, *model)
    assert_matches_oracle(X + 10.0**decades * np.array([1, -0.3, 0]), y, *model)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e9, 1e30])
@pytest.mark.parametrize("family, link", [m for m in MODELS if m[0] not in ("binomial", "negative_binomial")])
def test_the_units_of_y_do_not_matter(family, link, scale):
    X, y = simulate_problem(1, family, link)
    fit, expected = fit_model(X, scale * y, family, link), fit_reference_model(X, y, family, link)
    assert_allclose(fit.predict(X), scale * expected.fitted, rtol=1e-7)
    assert_allclose(
        fit.pearson_chi2 / fit.deviance, fit_model(X, y, family, link).pearson_chi2 / expected.deviance
    )


@pytest.mark.parametrize("family, link", MODELS)
def test_final_pass_of_a_tall_problem_uses_all_rows(family, link):
    assert_matches_oracle(*simulate_problem(2, family, link, n_rows=101), family, link, n_repeats=3001)


@make_deterministic_settings(40)
@given(
    SEEDS,
    st.sampled_from(MODELS),
    st.sampled_from([25, 400]),
    st.integers(0, 4),
    st.sampled_from([0, 19, 40]),
)
def test_intermediate_float32_hessians_do_not_reduce_accuracy(seed, model, n_repeats, decades, unit_decades):
    rng = np.random.default_rng(seed)
    X, basis = make_conditioned_matrix(rng, 257, 11, 10.0**decades)
    units = 10 ** rng.uniform(-unit_decades, unit_decades, 11)
    assert_matches_oracle(
        X * units, simulate_outcomes(rng, 0.3 * basis[:, 10], *model), *model, n_repeats=n_repeats
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("n_repeats", [1, 2000])
def test_a_cubic_in_years(family, n_repeats):
    years = np.linspace(1980, 2025, 101)
    y = simulate_outcomes(np.random.default_rng(3), np.sin(years / 9), family)
    assert_matches_oracle(years[:, None] ** [1, 2, 3], y, family, n_repeats=n_repeats)


@pytest.mark.parametrize("rare", ["column", "outcome"])
def test_rare_rows_that_a_subsample_omits_affect_the_fit(rare):
    X, y = simulate_problem(4, "binomial", n_rows=64, n_columns=2)
    X, counts = np.c_[X, np.arange(64) < 4], np.full(64, 5000)
    y[:4] = [0, 1, 1, 0]
    counts[(X[:, 2] if rare == "column" else y) == 1] = 1
    rows = np.random.default_rng(4).permutation(np.repeat(np.arange(64), counts))
    fit = fr.logistic(X[rows], y[rows])
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(X, y, weights=counts))


@make_deterministic_settings(60)
@given(SEEDS, st.sampled_from(["logit", "probit", "cloglog"]))
def test_heavy_tailed_columns_converge(seed, link):
    rng = np.random.default_rng(seed)
    X = np.r_[rng.standard_cauchy((150, 2)), np.eye(2), np.eye(2), np.zeros((2, 2))]
    y = np.r_[X[:150] @ [1, -2] + rng.logistic(size=150) > 0, 0, 0, 1, 1, 0, 1]
    assert_matches_oracle(X, y, "binomial", link)


@pytest.mark.parametrize("family", ["poisson", "gamma", "negative_binomial", "tweedie"])
def test_means_over_many_decades(family):
    rng = np.random.default_rng(5)
    x = np.linspace(-5, 14, 200)
    assert_matches_oracle(x, simulate_outcomes(rng, x, family), family)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
@pytest.mark.parametrize("level", [-800, -40, 40, 800])
def test_the_intercept_absorbs_a_huge_offset(family, level):
    X, y = simulate_problem(6, family)
    assert_matches_oracle(X, y, family, offset=level + np.linspace(-1, 1, len(y)))


@pytest.mark.parametrize("family", ["gamma", "negative_binomial", "tweedie"])
def test_a_row_whose_mean_overflows_or_underflows(family):
    X, y = simulate_problem(8, family, n_columns=1)
    y[0], weights = (0 if family == "tweedie" else 1), np.r_[1e-3, np.ones(119)]
    X[0] = -1e4 if family == "tweedie" else 3500
    fit = fit_model(X, y, family, weights=weights)
    eta, family_parameter = fit.predict_linear(X), FAMILIES[family]
    assert abs(eta[0]) > 750
    # At such an eta the deviance is linear in eta, so it is extrapolated from the clipped value.
    clipped_eta = np.clip(eta, -200, 200)
    deviance, score, _, _ = oracles.compute_row_terms(y, clipped_eta, family, "log", family_parameter)
    assert_allclose(fit.deviance, weights @ (deviance - 2 * score * (eta - clipped_eta)), rtol=1e-9)
    assert_allclose((weights * score) @ oracles.build_design_matrix(X), 0, atol=1e-8)


@pytest.mark.parametrize("family, link", [("binomial", "cloglog"), ("negative_binomial", "log")])
def test_large_weights_on_a_misspecified_model(family, link):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = simulate_problem(seed, family, link)
        assert_matches_oracle(
            X, y, family, link, weights=10 ** rng.uniform(3, 8, 120), offset=rng.normal(size=120)
        )


@pytest.mark.parametrize("family, link", [m for m in MODELS if m[0] != "binomial"])
def test_a_perfect_fit_converges(family, link):
    X = np.random.default_rng(7).random((50, 2))
    y = oracles.LINKS[link][1](1 + X @ [0.5, 0.25])
    assert_allclose(fit_model(X, y, family, link).params, [1, 0.5, 0.25], rtol=1e-9)


@pytest.mark.parametrize("rate", [1e-3, 1e-4])
def test_a_rare_level_that_a_full_step_would_overshoot(rate):
    X, y = np.c_[[0, 0, 1, 1], [0.0, 1, 0, 1]][[0, 0, 1, 1, 2, 3]], np.array([0, 1, 0, 1, 0, 1])
    weights, offset = np.array([1e9, 1e9 * rate, 1e9, 3e9 * rate, 1, 1]), np.array([0, 0, 0, 0, -3, -3])
    fit = fr.logistic(X, y, weights=weights, offset=offset)
    start = [np.log(rate), 3 - np.log(rate), np.log(3)]
    oracles.assert_glm(
        fit.params, fit.std_errors, oracles.fit_glm(X, y, weights=weights, offset=offset, start=start)
    )


@pytest.mark.parametrize("seed", [55, 102, 175, 214, 252, 262])
def test_tall_weighted_fits_whose_observed_information_is_far_from_the_expected(seed):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.normal(size=(100, 1)), rng.gamma(2, size=100), 10 ** rng.uniform(0, 6, 100)
    rows = np.arange(400_000) % 100
    fit = fit_model(X[rows], y[rows], "inverse_gaussian", "log", weights=weights[rows])
    expected = fit_reference_model(X, y, "inverse_gaussian", "log", weights=weights, start=fit.params)
    oracles.assert_glm(fit.params, fit.std_errors, oracles.rescale_for_repeated_rows(expected, 100, 4000))
