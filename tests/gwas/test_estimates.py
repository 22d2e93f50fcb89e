"""Each test of a scan is the exact fit to its own complete cases."""

import numpy as np
import pytest

import fastreg as fr
from fastreg._gwas.scan_driver import ScanDriver
from tests.support import oracles

from .support import assert_within_tolerance, convert_to_int8, fit_single_variant, simulate_study

parametrize_families = pytest.mark.parametrize("family", ["gaussian", "binomial"])


def assert_matches_oracle(result, G, y, C, family, columns=None, **options):
    for j in range(G.shape[1]) if columns is None else columns:
        X = np.c_[C, G[:, j]]
        is_complete = ~np.isnan(np.c_[X, y]).any(axis=1)
        expected = (oracles.fit_ols if family == "gaussian" else oracles.fit_glm)(
            X[is_complete], y[is_complete], **options
        )
        assert_within_tolerance(result, j, expected.params[-1], expected.std_errors[-1], family)
        assert result.n_obs[j] == is_complete.sum()
        assert result.effect_allele_frequency[j] == pytest.approx(G[is_complete, j].mean() / 2, rel=1e-12)


@pytest.fixture
def disable_fallback(monkeypatch):
    """Ordinary variants must not need the single-fit fallback, which would mask bugs in the kernels."""
    monkeypatch.delattr(ScanDriver, "_run_fallback_test")


@parametrize_families
@pytest.mark.parametrize("convert_genotypes", [convert_to_int8, np.asarray])
def test_missing_calls_traits_and_covariates_are_dropped_per_test(
    family, convert_genotypes, disable_fallback
):
    G, y, C = simulate_study(1, n_samples=101, n_variants=3, family=family)
    G[::9, 1] = y[5::20] = C[7, 1] = np.nan
    G[5, 2] = np.nan
    result = fr.scan(convert_genotypes(G), y, covariates=C, family=family)
    assert_matches_oracle(result, G, y, C, family)
    assert list(result.status) == ["ok"] * 3


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_equal_single_fits(seed, disable_fallback):
    rng = np.random.default_rng(seed)
    family = "gaussian" if seed % 3 else "binomial"
    n_samples, n_variants = rng.choice([257, 640, 1023, 4097, 9001]), rng.choice([1, 7, 65, 130])
    G, y, C = simulate_study(
        seed, n_samples, n_variants, family, rng.choice([0, 0.002, 0.3]), rng.choice([0, 1, 5, 10, 14, 18])
    )
    y[rng.random(n_samples) < rng.choice([0, 0.1])] = np.nan
    genotypes = [convert_to_int8(G), convert_to_int8(G, "C"), G, np.asfortranarray(G)][seed % 4]
    result = fr.scan(genotypes, y, covariates=C, family=family)
    for j in {0, n_variants // 2, n_variants - 1}:
        fit = fit_single_variant(G[:, j], y, C, family)
        assert_within_tolerance(result, j, fit.params[-1], fit.std_errors[-1], family)
        assert result.n_obs[j] == fit.n_obs
        assert result.p_values[j] == pytest.approx(fit.p_values[-1], rel=1e-4)


def test_variants_beyond_the_first_block_equal_a_projection():
    G, y, C = simulate_study(2, n_samples=70, n_variants=19_000)
    G[3, 9000] = 5
    basis = np.linalg.qr(np.c_[np.ones(70), C]).Q
    residuals = G - basis @ (basis.T @ G)
    result = fr.scan(convert_to_int8(G), y, covariates=C, threads=1)
    np.testing.assert_allclose(result.coef, y @ residuals / (residuals**2).sum(axis=0), atol=1e-12)


@pytest.mark.parametrize(("family", "n_traits"), [("gaussian", 1), ("gaussian", 70), ("binomial", 3)])
def test_each_trait_uses_its_own_complete_rows(family, n_traits, disable_fallback):
    G, _, C = simulate_study(3, n_variants=5)
    G[::11, 1] = np.nan
    Y = np.column_stack([simulate_study(seed, family=family)[1] for seed in range(n_traits)])
    Y[:30, n_traits // 2] = np.nan
    result = fr.scan(convert_to_int8(G), Y, covariates=C, family=family)
    assert result.coef.shape == result.status.shape == result.n_obs.shape == (5, n_traits)
    for j, trait in np.ndindex(2, n_traits):
        fit = fit_single_variant(G[:, j], Y[:, trait], C, family)
        assert_within_tolerance(result, (j, trait), fit.params[-1], fit.std_errors[-1], family)


@parametrize_families
def test_offsets_and_ill_conditioned_covariates_lose_no_accuracy(family):
    G, y, C = simulate_study(4, n_samples=90, n_variants=4, family=family)
    year = np.round(1990 + 30 * np.random.default_rng(0).random(90), 1)
    C = np.c_[year, year**2, year**3, 1.7e9 + C[:, 0]]
    G[::7, 1] = np.nan
    G[:, 2] = 1e9 + G[:, 2] / 3
    G[:, 3] *= 1e-30
    y = y + 1e8 * (family == "gaussian")
    assert_matches_oracle(fr.scan(G, y, covariates=C, family=family), G, y, C, family)


@pytest.mark.parametrize("missing_rate", [0, 0.1])
def test_nearly_perfect_fits_and_nearly_aliased_variants(missing_rate):
    G, y, C = simulate_study(5, n_samples=80, n_variants=3)
    y = 3 * G[:, 0] + 1e-7 * y
    C[:, 0] = G[:, 1] + 1e-7 * C[:, 0]
    G[np.random.default_rng(0).random(G.shape) < missing_rate] = np.nan
    assert_matches_oracle(fr.scan(convert_to_int8(G), y, covariates=C), G, y, C, "gaussian")


def test_an_outlier_in_a_row_with_a_missing_call_has_no_effect():
    G, y, C = simulate_study(6, n_samples=80, n_variants=2)
    y[3], C[4, 0], G[3:5, 1] = 1e9, 1e9, np.nan
    assert_matches_oracle(fr.scan(convert_to_int8(G), y, covariates=C), G, y, C, "gaussian")


def test_log10_p_stays_finite_where_p_underflows():
    G, y, _ = simulate_study(7, n_samples=2000, n_variants=1)
    result = fr.scan(G, y + 5 * G[:, 0])
    assert result.p_values[0] == 0
    assert result.log10_p_values[0] == pytest.approx(oracles.compute_log10_p_value(result.t_values[0], 1998))


@parametrize_families
@pytest.mark.parametrize("convert_genotypes", [convert_to_int8, np.asarray])
def test_untestable_variants_report_their_status(family, convert_genotypes):
    G, y, C = simulate_study(8, n_variants=6, family=family)
    C[:, 1] = G[:, 1]
    G[:, 2], G[:, 3], G[3:, 4] = 2, np.nan, np.nan
    G[:3, 4], G[::5, 2] = (0, 1, 2), np.nan
    y[:3] = 0, 1, 0
    result = fr.scan(convert_genotypes(G), y, covariates=C, family=family)
    assert list(result.status) == ["ok", "aliased", "aliased", "too_few_rows", "too_few_rows", "ok"]
    assert np.isnan([result.coef[1:5], result.p_values[1:5]]).all()
    assert list(result.n_obs[2:5]) == [162, 0, 3]
    assert_matches_oracle(result, G, y, C, family, [0, 5])


@parametrize_families
def test_a_rounded_sum_of_the_covariates_is_aliased(family):
    G, y, C = simulate_study(9, n_variants=2, family=family)
    G[:, 1] = 3e4 + C.sum(axis=1)
    assert list(fr.scan(G.astype(np.float32), y, covariates=C, family=family).status) == ["ok", "aliased"]


@parametrize_families
def test_aliased_covariates_are_dropped(family):
    G, y, C = simulate_study(10, n_variants=2, family=family)
    rare = 1.0 * (np.arange(len(y)) < 6)
    G[:6, 1], y[:2] = np.nan, (0, 1)
    result = fr.scan(G, y, covariates=np.c_[C, C.sum(axis=1), np.ones(len(y)), rare], family=family)
    assert_matches_oracle(result, G, y, np.c_[C, rare], family, [0])
    assert_matches_oracle(result, G, y, C, family, [1])
    assert result.p_values[1] == pytest.approx(
        fit_single_variant(G[:, 1], y, C, family).p_values[-1], rel=1e-6
    )


def test_separating_variants_get_firths_fit(disable_fallback):
    G, y, C = simulate_study(11, n_samples=70, n_variants=4, family="binomial")
    G[:, 1] = np.arange(70) == y.argmax()
    G[:, 2] = 2 * y
    G[:, 3] = np.where(y == 1, 2, G[:, 3])
    G[::9, 3] = np.nan
    result = fr.scan(convert_to_int8(G), y, covariates=C, family="binomial")
    assert list(result.status) == ["ok", "firth", "firth", "firth"]
    assert_matches_oracle(result, G, y, C, "binomial", [1, 2, 3], firth=True)


def test_a_variant_that_separates_only_jointly_with_a_covariate_gets_firths_fit():
    G, y, _ = simulate_study(12, n_samples=70, n_variants=2, family="binomial")
    C = 1.0 * (np.arange(70) % 2)
    G[:, 1] = C
    G[np.flatnonzero((y == 1) & (C == 0))[:3], 1] = 1
    result = fr.scan(G, y, covariates=C, family="binomial")
    assert list(result.status) == ["ok", "firth"]
    assert_matches_oracle(result, G, y, C, "binomial", [1], firth=True)


def test_a_separating_covariate_gives_the_limiting_fit():
    G, y, C = simulate_study(13, n_samples=90, n_variants=3, family="binomial")
    batch = np.arange(90) < 10
    y[batch], G[:, 2], G[3, 1] = 0, np.arange(90) < 4, np.nan
    result = fr.scan(G, y, covariates=np.c_[C, batch], family="binomial")
    assert list(result.status) == ["ok", "ok", "firth"]
    assert list(result.n_obs) == [90, 89, 90]
    for j in (0, 1):
        expected = oracles.fit_glm(np.c_[C, G[:, j]][~batch], y[~batch])
        assert_within_tolerance(result, j, expected.params[-1], expected.std_errors[-1], "binomial")


def test_rare_variants_of_a_rare_disease_converge():
    rng = np.random.default_rng(14)
    G, C = rng.binomial(2, 0.004, (1500, 60)).astype(float), rng.standard_normal((1500, 2))
    y = 1.0 * (rng.random(1500) < 0.02 + 0.7 * G[:, 0])
    result = fr.scan(convert_to_int8(G), y, covariates=C, family="binomial")
    assert set(result.status) == {"ok", "firth"}
    for j in range(60):
        separated = np.isinf(fit_single_variant(G[:, j], y, C, "binomial").params[-1])
        assert result.status[j] == ("firth" if separated else "ok")
        fit = fit_single_variant(G[:, j], y, C, "binomial", firth=separated)
        assert_within_tolerance(result, j, fit.params[-1], fit.std_errors[-1], "binomial")


@parametrize_families
def test_a_degenerate_trait_does_not_affect_the_others(family):
    G, y, C = simulate_study(15, n_variants=3, family=family, missing_rate=0.05)
    result = fr.scan(G, np.c_[np.full(len(y), np.nan), np.ones(len(y)), y], covariates=C, family=family)
    assert set(result.status[:, 0]) == {"too_few_rows"}
    assert set(result.status[:, 1]) == {"perfect_fit" if family == "gaussian" else "separated"}
    with np.errstate(invalid="ignore"):
        assert np.isnan(result.p_values[:, :2]).all()
    np.testing.assert_allclose(result.coef[:, 2], fr.scan(G, y, covariates=C, family=family).coef, rtol=1e-10)


@parametrize_families
def test_results_are_bitwise_equal_for_any_thread_count(family):
    G, y, C = simulate_study(
        16, n_samples=4500 if family == "gaussian" else 600, n_variants=400, family=family, missing_rate=0.001
    )
    for genotypes in (G, convert_to_int8(G)):
        serial_result, *parallel_results = (
            fr.scan(genotypes, y, covariates=C, family=family, threads=t) for t in (1, 2, 5)
        )
        for parallel_result in parallel_results:
            assert np.array_equal(
                [serial_result.coef, serial_result.std_errors],
                [parallel_result.coef, parallel_result.std_errors],
            )
