"""The score test, against a plain NumPy saddlepoint approximation, exact tails and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fastreg as fr

from .support import (
    assert_scans_agree,
    convert_to_dosages,
    convert_to_int8,
    fit_single_variant,
    simulate_study,
)


def run_score_scan(G, y, covariates=None, **options):
    return fr.scan(G, y, covariates=covariates, family="binomial", test="score", **options)


def fit_null_model(X, y):
    """Return the linear predictor, by Newton's method."""
    eta = np.zeros(len(y))
    for _ in range(12):
        mu = special.expit(eta)
        eta += X @ np.linalg.solve(X.T * (mu * (1 - mu)) @ X, X.T @ (y - mu))
    return eta


def compute_reference_test(calls, y, X, eta):
    """Return log(p), the estimate of the variant alone, and the score's z."""
    is_called = ~np.isnan(calls)
    calls, y, X, eta = calls[is_called], y[is_called], X[is_called], eta[is_called]
    mu = special.expit(eta)
    weights = mu * (1 - mu)
    g = calls - X @ np.linalg.lstsq(np.einsum("ij,i,ik->jk", X, weights, X), (calls * weights) @ X)[0]
    score, variance = g @ (y - mu), weights @ g**2
    z = score / np.sqrt(variance)
    if abs(z) < 2:
        return np.log(2 * stats.norm.sf(abs(z))), score / variance, z

    def compute_log_tail(score):
        if not np.minimum(g, 0).sum() < score + g @ mu < np.maximum(g, 0).sum():
            return -np.inf, np.nan
        t = optimize.brentq(lambda t: g @ (special.expit(eta + t * g) - mu) - score, -1e9, 1e9, maxiter=500)
        tilted = special.expit(eta + t * g)
        w = np.sqrt(2 * (t * (score + g @ mu) - np.sum(np.logaddexp(0, eta + t * g) - np.logaddexp(0, eta))))
        v = abs(t) * np.sqrt(g**2 @ (tilted * (1 - tilted)))
        return min(stats.norm.logsf(w + np.log(v / w) / w), -w * w / 2), t

    log_tail, estimate = compute_log_tail(score)
    return np.logaddexp(log_tail, compute_log_tail(-score)[0]), estimate, z


def simulate_unbalanced_study(seed, n_samples, n_variants, missing_rate):
    rng = np.random.default_rng(seed)
    C = rng.normal(size=(n_samples, seed % 4 * 5))
    y = 1.0 * (C[:, :2].sum(axis=1) / 2 + rng.logistic(size=n_samples) > 3)
    frequencies = np.geomspace(0.003, 0.4, n_variants) * (
        1 + y[:, None] * rng.choice([-0.9, 0, 1], n_variants)
    )
    G = rng.binomial(2, frequencies).astype(float)
    G[:, ::3] = 2 - G[:, ::3]
    G[rng.random(G.shape) < missing_rate] = np.nan
    return G, y, C


@pytest.mark.parametrize(("seed", "missing_rate"), [(0, 0), (1, 0.05), (2, 0), (3, 0.05)])
@pytest.mark.parametrize("has_dosages", [False, True])
def test_p_values_and_estimates_match_the_reference(has_dosages, missing_rate, seed):
    G, y, C = simulate_unbalanced_study(seed, 4500 if seed == 1 else 1500, 40, missing_rate)
    G = convert_to_dosages(G) if has_dosages else G
    result = run_score_scan(G if has_dosages else convert_to_int8(G), np.r_[np.nan, y[1:]], C)
    G, y, C, X = G[1:], y[1:], C[1:], np.c_[np.ones(len(y)), C][1:]
    eta = fit_null_model(X, y)
    assert result.test == "score"
    assert set(result.status) == {"ok"}
    assert np.array_equal(result.n_obs, np.isfinite(G).sum(axis=0))
    assert (result.p_values < 1e-3).any()
    for j, calls in enumerate(G.T):
        log_p, estimate, z = compute_reference_test(calls, y, X, eta)
        assert_allclose(result.log10_p_values[j] * np.log(10), log_p, atol=1e-5, rtol=0)
        assert np.sign(result.t_values[j]) == np.sign(z)
        if np.isclose(result.coef[j] / result.std_errors[j], result.t_values[j], rtol=1e-12):
            assert log_p >= np.log(1e-3)
            assert_allclose(result.coef[j], estimate, rtol=1e-5)
        else:
            assert log_p < np.log(1e-3) or abs(estimate) > 1.9
            fit = fit_single_variant(calls, y, C, "binomial", firth=True)
            assert_allclose(
                [result.coef[j], result.std_errors[j]], [fit.params[-1], fit.std_errors[-1]], rtol=1e-5
            )


def test_firth_threshold_changes_estimates_but_no_p_value():
    G, y, C = simulate_study(1, family="binomial")
    result = run_score_scan(G, y, C, firth_threshold=1)
    assert np.array_equal(result.p_values, run_score_scan(G, y, C, firth_threshold=0).p_values)
    expected = [fit_single_variant(calls, y, C, "binomial", firth=True).params[-1] for calls in G.T]
    assert_allclose(result.coef, expected, rtol=1e-6, atol=1e-8)


def test_null_p_values_are_calibrated_at_one_case_in_a_hundred():
    """Variants are drawn as lists of carriers, which is quick. Each trait has its own cases and covariate."""
    rng, n_samples, n_variants, p_values = np.random.default_rng(0), 3030, 20_000, []
    G = np.zeros((n_variants, n_samples), np.int8)
    carrier_counts = np.geomspace(60, 600, n_variants).astype(int)
    G[
        np.repeat(np.arange(n_variants), carrier_counts), rng.integers(n_samples, size=carrier_counts.sum())
    ] = 1
    for _ in range(10):
        risk = rng.normal(size=n_samples)
        y = stats.rankdata(-risk - rng.logistic(size=n_samples)) <= 30
        p_values.append(run_score_scan(G.T, y, risk, firth_threshold=0).p_values)
    for level in 1e-2, 1e-3, 1e-4, 1e-5:
        expected = level * np.size(p_values)
        assert stats.poisson.ppf(1e-3, 0.7 * expected) <= np.sum(np.less(p_values, level))
        assert np.sum(np.less(p_values, level)) <= stats.poisson.isf(1e-3, expected)


def test_a_score_at_the_edge_of_its_support_has_the_probability_of_that_point():
    y = np.arange(5000) < 400
    result = run_score_scan(y, y)
    assert_allclose(result.log10_p_values, 400 * np.log10(0.08) + 4600 * np.log10(0.92), rtol=1e-8)
    assert_allclose(result.coef, np.log(400.5 * 4600.5 / 0.25), rtol=1e-6)


def test_degenerate_variants_and_traits_have_a_status():
    G, y, C = simulate_study(2, family="binomial")
    G[:, 0], G[:, 1], C[:, 0], G[3:, 3] = 1, np.nan, G[:, 2] * 3, np.nan
    for genotypes in G, convert_to_int8(G):
        result = run_score_scan(genotypes, np.c_[y, 0 * y], C)
        assert list(result.status[:5, 0]) == ["aliased", "too_few_rows", "aliased", "too_few_rows", "ok"]
        assert set(result.status[4:, 1]) == {"separated"}
        assert np.array_equal(np.isnan(result.p_values), result.status != "ok")
        assert set(run_score_scan(genotypes, C[:, 1] > 50, C).status[4:]) == {"separated"}
    G[5, 4] = np.inf
    with pytest.raises(ValueError, match="column 4 is infinite"):
        run_score_scan(G, y, min_maf=0.01)
    with pytest.raises(ValueError, match=r"has the value 0\.5"):
        run_score_scan(G, y / 2)


def test_a_variant_that_the_covariates_nearly_explain_keeps_its_digits():
    G, y, C = simulate_study(3, family="binomial")
    result = run_score_scan(C[:, :1] + 1e-4 * G, y, C, firth_threshold=0)
    assert_allclose(result.t_values, run_score_scan(G, y, C).t_values, rtol=1e-6)


def test_samples_that_a_covariate_separates_add_nothing():
    G, y, C = simulate_study(4, n_samples=600, family="binomial", missing_rate=0.02)
    y[:30] = 0
    covariates = np.c_[C, np.arange(600) < 30]
    result = run_score_scan(G, y, covariates)
    assert_allclose(result.t_values, run_score_scan(G[30:], y[30:], C[30:]).t_values, rtol=1e-6)
    assert result.p_values[0] < 1e-3
    assert_allclose(
        result.coef[0], fit_single_variant(G[:, 0], y, covariates, "binomial", firth=True).params[-1]
    )


def test_a_category_whose_calls_are_all_missing_is_left_out():
    G, y, C = simulate_study(5, n_samples=600, n_variants=30, family="binomial")
    G[:40], X = np.nan, np.c_[np.ones(600), C, np.arange(600) < 40]
    eta = fit_null_model(X, y)
    expected = [compute_reference_test(calls, y, X, eta)[0] for calls in G.T]
    result = run_score_scan(G, y, X[:, 1:])
    assert_allclose(np.log(result.p_values), expected, atol=1e-5)
    assert_scans_agree(run_score_scan(convert_to_int8(G, "C"), y, X[:, 1:]), result)
