"""With `halflife`, each row's result is the weighted fit of all the rows up to it."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.batch.single_fits import (
    assert_bitwise_equal,
    draw_window_options,
    fit_single,
    simulate_data,
    simulate_times,
)
from tests.batch.test_nearly_perfect_fits import simulate_quartic
from tests.support import oracles


def assert_matches_oracle(fits, X, y, times, halflife, last_row, weights=None):
    ages = (times[last_row] - times[: last_row + 1]) / halflife
    rows = np.flatnonzero(ages < 400)
    decay = np.exp2(-ages[rows])
    expected = oracles.fit_ols(X[rows], y[rows], decay if weights is None else decay * weights[rows])
    n_obs, rank = decay.sum() ** 2 / (decay @ decay), len(expected.params)
    expected.covariance_factor *= np.sqrt((len(rows) - rank) / (n_obs - rank))
    oracles.assert_least_squares(fits.params[last_row], fits.std_errors[last_row], expected)
    assert fits.n_obs[last_row] == pytest.approx(n_obs, 1e-12) and fits.status[last_row] == "ok"


@pytest.mark.parametrize("widths", [(1, 7), (12, 30)], ids=["direct", "woodbury"])
@pytest.mark.parametrize("seed", range(30))
def test_windows_equal_single_fits_under_any_mix_of_options(seed, widths):
    rng = np.random.default_rng(seed)
    n_rows, halflife = int(rng.choice([60, 700, 6000])), rng.choice([6.5, 30, 400, 1e9])
    X, y = simulate_data(n_rows, int(rng.integers(*widths)), seed=seed)
    times, groups = (
        simulate_times(rng, n_rows) if seed % 2 else None,
        rng.integers(rng.choice([1, 3]), size=n_rows),
    )
    y, options, is_active = draw_window_options(rng, X, y)
    fits = fr.rolling(X, y, halflife=halflife, time=times, min_obs=9, groups=groups, **options)
    weights, is_frequency = (
        options.pop("weights", np.ones(n_rows)),
        options.pop("weight_kind", "") == "frequency",
    )
    for i in rng.choice(n_rows, 30, replace=False):
        rows = np.flatnonzero(groups[: i + 1] == groups[i])
        clock = (np.arange(len(rows)) if times is None else times[rows])[is_active[rows]]
        rows = rows[is_active[rows]]
        if len(rows) < 9:
            assert np.isnan(fits.params[i]).all() and fits.status[i] == "too_few_rows"
            continue
        decay = np.zeros(n_rows)
        decay[rows] = np.exp2((clock - clock[-1]) / halflife)
        counts = decay * weights if is_frequency else decay
        n_obs = counts.sum() ** 2 / (counts @ decay)
        assert fits.n_obs[i] == pytest.approx(n_obs, 1e-11)
        if min(n_obs, np.count_nonzero(decay > 1e-6)) < len(fits.names) + 0.1:
            continue
        fit = fit_single(X, y, decay > 1e-100, weights=weights * decay, **options)
        assert fits.status[i] == "ok"
        assert_allclose(fits.params[i], fit.params, 1e-6)
        assert_allclose(fits.deviance[i], fit.deviance * n_obs / counts.sum(), 1e-8)
        assert_allclose(fits.r2[i], fit.r2, 1e-8, 1e-12)
        if fit.has_errors:
            assert_allclose(
                fits.std_errors[i], fit.std_errors * np.sqrt(fit.df_resid / fits.df_resid[i]), 1e-8
            )


@pytest.mark.parametrize("width", [2, 12])
def test_trends_level_shifts_and_outliers_meet_the_guarantee(width):
    X, y = simulate_data(1500, width)
    times = np.arange(1500)
    X[:, 0] = 1.7e12 + 1000 * times
    X[:300, 1] += 1e9
    X[600, 1], y[750] = 1e15, 1e15
    fits = fr.rolling(X, y, halflife=6)
    for i in (299, 310, 480, 599, 700, 1000, 1499)[:: 1 if width == 2 else 3]:
        assert_matches_oracle(fits, X, y, times, 6, i)


def test_ill_conditioned_and_nearly_perfect_windows_meet_the_guarantee():
    X, y = simulate_quartic(200)
    weights = np.random.default_rng(0).uniform(0.5, 2, 200)
    fits = fr.rolling(X, y, halflife=10, weights=weights)
    for i in (30, 199):
        assert_matches_oracle(fits, X, y, np.arange(200), 10, i, weights)


@pytest.mark.parametrize("gap", [40, 800, 1100, 10**15])
def test_a_gap_leaves_the_fit_of_the_later_rows(gap):
    X, y = simulate_data(400, 2)
    times = np.arange(400) + 10 * gap * (np.arange(400) >= 200)
    fits = fr.rolling(X, y, halflife=10, time=times)
    assert fits.status[200:203].tolist() == ["too_few_rows"] * 3 and set(fits.status[203:]) == {"ok"}
    for i in (204, 399):
        assert_matches_oracle(fits, X, y, times, 10, i)


def test_dropped_rows_repeat_the_last_fit_however_many_they_are():
    X, y = simulate_data(9000, 2)
    y[100:8900] = np.nan
    fits = fr.rolling(X, y, halflife=3, missing="drop", l2=0.5)
    assert_allclose(fits.params[100:8900], np.tile(fits.params[99], (8800, 1)), 1e-10)
    assert_allclose(fits.deviance[100:8900], fits.deviance[99], 1e-10)
    expected = fr.rolling(X[8900:], y[8900:], halflife=3, l2=0.5)
    assert_allclose(fits.params[8910:], expected.params[10:], 1e-9)


def test_a_column_of_only_old_rows_is_estimated_until_it_is_aliased():
    x, y = np.random.default_rng(0).normal(size=(2, 4000))
    X = np.column_stack([x, np.arange(4000) == 10])
    fits = fr.rolling(X, y, halflife=3)
    assert set(fits.status[12:]) == {"ok", "aliased"} and fits.status[-1] == "aliased"
    assert_allclose(
        fits.params[20:, :2], fr.rolling(x, y, halflife=3, weights=1 - X[:, 1]).params[20:], 1e-9, 1e-12
    )
    assert fits.params[2000, 2] == pytest.approx(y[10] - fits.params[2000, :2] @ [1, x[10]], 1e-9)


def test_the_effective_sample_size_has_its_closed_form():
    x, y = np.random.default_rng(0).normal(size=(2, 50_000))
    ratio = mpmath.mpf(2) ** (-1 / mpmath.mpf(700))
    assert fr.rolling(x, y, halflife=700).n_obs[-1] == pytest.approx(float((1 + ratio) / (1 - ratio)), 1e-12)
    assert_array_equal(fr.rolling(x[:9], y[:9], halflife="1D", time=np.zeros(9, "M8[s]")).n_obs, range(1, 10))


def test_tests_of_a_null_slope_keep_their_size():
    x, y = np.random.default_rng(0).normal(size=(2, 200_000))
    fits = fr.rolling(x, y, halflife=15)
    assert np.mean(fits.p_values[1000::10, 1] < 0.05) == pytest.approx(0.05, abs=0.012)
    assert np.mean(fits.sigma[1000:] ** 2) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("width", "halflife"), [(2, 4), (2, 9000), (14, 300)])
def test_bits_do_not_depend_on_threads(width, halflife):
    X, y = simulate_data(40_000, width)
    X[30_000:, 0] = X[30_000:, 1] * (1 + 1e-7 * y[:10_000])
    fits = fr.rolling(X, y, halflife=halflife, threads=1)
    assert_bitwise_equal(fr.rolling(X, y, halflife=halflife, threads=3), fits)
    weights = np.exp2(np.arange(-39_999, 1) / halflife)
    assert_allclose(fits.params[-1], fit_single(X, y, weights > 1e-100, weights=weights).params, 1e-7)


def test_invalid_values_raise_with_their_row():
    X, y = simulate_data(3000, 2)
    with pytest.raises(ValueError, match="row 1500"):
        fr.rolling(X, y, halflife=2, weights=np.where(np.arange(3000) == 1500, -1.0, 1))
    X[2000, 1] = np.nan
    with pytest.raises(ValueError, match="row 2000"):
        fr.rolling(X, y, halflife=2)
