"""Aliased, separated and clustered groups in the compiled loop, against single fits and exact arithmetic."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._batch.fallback_solver import FallbackSolver
from tests.batch.single_fits import assert_bitwise_equal, fit_single, simulate_data
from tests.support import oracles

N_GROUPS, GROUP_ROWS = 60, 30


def simulate_degenerate_groups(family, seed):
    """Interleaved groups with rare outcomes, a rare indicator, and in every third group a dependent column."""
    rng = np.random.default_rng(seed)
    n_rows = N_GROUPS * GROUP_ROWS
    labels = np.arange(n_rows) % N_GROUPS
    X = np.column_stack([rng.normal(3, 1, (n_rows, 3)).round(2), rng.random(n_rows) < 0.07])
    X[:, 2] = np.where(labels % 3, X[:, 2], 2 * X[:, 0])
    eta = X[:, 0] - 3 + rng.uniform(-4, 0, N_GROUPS)[labels]
    y = eta > rng.logistic(size=n_rows) if family == "binomial" else rng.poisson(np.exp(eta))
    return X, 1.0 * y, labels


@pytest.fixture
def fallback_indices(monkeypatch):
    """The groups that the compiled loop has left to the single-fit solvers."""
    indices, fit_rows = [], FallbackSolver.fit_selected_rows

    def record_index(solver, problem, index):
        indices.append(index)
        fit_rows(solver, problem, index)

    monkeypatch.setattr(FallbackSolver, "fit_selected_rows", record_index)
    return indices


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("binomial", {}),
        ("binomial", {"link": "probit", "intercept": False}),
        ("binomial", {"link": "cloglog", "cov_type": "HC1"}),
        ("binomial", {"firth": True}),
        ("binomial", {"clusters": np.arange(N_GROUPS * GROUP_ROWS) % 7}),
        ("poisson", {"dispersion": "pearson"}),
        ("poisson", {"weights": np.arange(N_GROUPS * GROUP_ROWS) % 7, "weight_kind": "frequency"}),
        ("poisson", {"offset": np.sin(np.arange(N_GROUPS * GROUP_ROWS)), "cov_type": "HC0"}),
    ],
)
def test_groups_equal_single_fits(family, options, fallback_indices):
    X, y, labels = simulate_degenerate_groups(family, len(str(sorted(options))))
    fits = fr.grouped(X, y, labels, family=family, **options)
    assert len(fallback_indices) <= N_GROUPS // 4
    assert "aliased" in fits.status
    for group in range(N_GROUPS):
        try:
            fit = fit_single(X, y, labels == group, family=family, **options)
        except fr.SeparationError:
            assert fits.status[group] == "separated"
            assert np.isnan(fits.params[group]).all()
            continue
        assert fits.status[group] == ("separated" if fit.separated else "aliased" if fit.aliased else "ok")
        assert fits.df_resid[group] == fit.df_resid
        assert_allclose(fits.params[group], fit.params, rtol=1e-8, atol=1e-9)
        assert_allclose(fits.std_errors[group], fit.std_errors, rtol=2e-6)
        assert_allclose(fits.p_values[group], fit.p_values, rtol=1e-3, atol=1e-12)
        assert_allclose(fits.deviance[group], fit.deviance, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separated_groups_agree_with_a_linear_program(family):
    X, y, labels = simulate_degenerate_groups(family, 0)
    fits = fr.grouped(X, y, labels, family=family)
    for group in range(20):
        rows = labels == group
        assert (fits.status[group] == "separated") == oracles.find_separated_rows(
            X[rows], y[rows], family
        ).any()


def test_bits_of_degenerate_clustered_groups_do_not_depend_on_threads():
    X, y, labels = simulate_degenerate_groups("binomial", 1)
    # The last group is large enough to be shared among threads.
    large_X, large_y = simulate_data(30_000, 4, "binomial")
    X, y, labels = np.vstack([X, large_X]), np.r_[y, large_y], np.r_[labels, np.full(30_000, N_GROUPS)]
    clusters = np.arange(len(y)) % 11
    fits = [fr.grouped(X, y, labels, family="binomial", clusters=clusters, threads=n) for n in (1, 3)]
    assert_bitwise_equal(*fits)
    expected = fr.logistic(large_X, large_y, clusters=clusters[-30_000:])
    assert_allclose(fits[0].std_errors[-1], expected.std_errors, rtol=1e-6)


def test_clustered_least_squares_groups_are_exact(fallback_indices):
    X, y = simulate_data(240)
    rng = np.random.default_rng(0)
    labels, clusters, weights = (
        rng.integers(0, 4, 240),
        rng.integers(0, 10**12, 9)[rng.integers(0, 9, 240)],
        rng.uniform(1, 2, 240),
    )
    weights[clusters == clusters[0]] = 0
    clusters[labels == 3] = 5
    level = rng.choice(list("abc"), 240)
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(level=level)
    Y, design = np.column_stack([y, y**2]), np.column_stack([X, level == "b", level == "c"])
    fits = fr.grouped(table, Y, labels, clusters=clusters, weights=weights)
    assert not fallback_indices
    assert_array_equal(fits.status, ["ok", "ok", "ok", "too_few_rows"])
    assert np.isnan(fits.std_errors[3]).all()
    for group, target in np.ndindex(3, 2):
        rows = (labels == group) & (weights > 0)
        expected = oracles.fit_ols(
            design[rows], Y[rows, target], weights[rows], cov_type="cluster", clusters=clusters[rows]
        )
        oracles.assert_least_squares(
            fits.params[group, :, target], fits.std_errors[group, :, target], expected
        )
        assert fits.test_df[group] == len(set(clusters[rows])) - 1


def test_groups_with_many_rare_levels_have_the_limits_of_single_fits(fallback_indices):
    rng = np.random.default_rng(0)
    level = pd.Categorical(np.arange(1200) % 15)
    table, y = pd.DataFrame({"x": rng.normal(size=1200), "level": level}), 1.0 * (rng.random(1200) < 0.3)
    labels = np.arange(1200) // 60
    fits = fr.grouped(table, y, labels, family="binomial")
    assert len(fallback_indices) <= 2
    for group in range(20):
        assert_allclose(
            fits.params[group], fit_single(table, y, labels == group, family="binomial").params, atol=1e-7
        )


def test_missing_value_in_a_group_of_constant_outcomes_raises():
    X, y = simulate_data(40, family="binomial")
    y[:20], X[3, 1] = 0, np.nan
    with pytest.raises(ValueError, match="row 3"):
        fr.grouped(X, y, np.arange(40) // 20, family="binomial")
