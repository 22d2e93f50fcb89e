"""P-values and critical values, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._inference.distributions import compute_critical_value, compute_log10_p_values, compute_p_values


def compute_exact_p_value(t, df):
    """Call at a working precision of at least 60 digits."""
    t, df = mp.mpf(float(t)), mp.mpf(float(df))
    if mp.isinf(df):
        return mp.erfc(t / mp.sqrt(2))
    a, x = df / 2, df / (df + t * t)
    if x < 0.5:
        return mp.betainc(a, 0.5, 0, x, regularized=True)
    # The complement is a series of positive terms, and its subtraction cancels up to t^2 / 4 digits.
    with mp.extradps(int(t * t / 4)):
        y = t * t / (df + t * t)
        series = mp.hyper([a + 0.5, 1], [1.5], y, maxterms=10**5)
        return 1 - 2 * mp.sqrt(y) * (1 - y) ** a / mp.beta(a, 0.5) * series


@pytest.mark.parametrize(
    "df", [0.05, 0.7, 1, 2, 3, 7.3, 19, 20.49, 20.5, 21, 58, 241, 1200, 1e5, 1e9, 1e18, np.inf]
)
def test_p_values_match_mpmath(df):
    rng = np.random.default_rng(0)
    t = np.r_[1e-25, 1e-9, 10 ** rng.uniform(-4, 0, 6), rng.uniform(1, 12, 10), rng.uniform(12, 37, 6), 45]
    if df < 1e4:
        # The power series starts at t^2 = (e - 1) df.
        t = np.r_[t, np.sqrt((np.e - 1) * df) * np.array([0.999, 1.001, 3, 100]), 1e100, 1e200]
    with mp.workdps(80):
        exact = [compute_exact_p_value(value, df) for value in t]
        expected, expected_log10 = np.array([[float(p), float(mp.log10(p))] for p in exact]).T
    rtol = 1e-15 * np.maximum(10, -expected_log10)
    assert (np.abs(compute_p_values(-t, df) - expected) <= rtol * expected + 1e-322).all()
    assert_allclose(compute_log10_p_values(t, df), expected_log10, rtol=1e-13)


@pytest.mark.parametrize("df", [1, 30, np.inf])
def test_limits_and_invalid_arguments(df):
    t = np.array([0, np.inf, -np.inf, np.nan])
    assert_array_equal(compute_p_values(t, df), [1, 0, 0, np.nan])
    assert_array_equal(compute_log10_p_values(t, df), [0, -np.inf, -np.inf, np.nan])
    invalid_df = np.array([0, -1, np.nan])
    assert np.isnan(compute_p_values(np.ones(3), invalid_df)).all()
    assert np.isnan(compute_critical_value(0.95, invalid_df)).all()
    assert np.isnan([compute_critical_value(0.95, value) for value in invalid_df.tolist()]).all()


@pytest.mark.parametrize("shape", [(40_000,), (6000, 7), (60, 300, 2), (0, 3)])
def test_batch_equals_single_values_bitwise(shape):
    rng = np.random.default_rng(1)
    t = np.asfortranarray(rng.standard_cauchy(shape))
    df = rng.choice([0, 2, 11.5, 300, np.inf], shape[0], p=[0.02, 0.04, 0.04, 0.86, 0.04])
    for compute in compute_p_values, compute_log10_p_values:
        batch = compute(t, df)
        assert batch.shape == shape
        for row in range(0, shape[0], 53):
            assert_array_equal(batch[row], compute(t[row], df[row]))


@pytest.mark.parametrize("level", [0.5, 0.95, 1 - 1e-12])
def test_critical_values_invert_the_p_value(level):
    df = np.array([3, 3, 100, 1500, 4900, 6e4, 1e9, np.inf])
    critical_values = compute_critical_value(level, df)
    assert_array_equal(critical_values, [compute_critical_value(level, value) for value in df.tolist()])
    with mp.workdps(60):
        p_values = [float(compute_exact_p_value(*pair)) for pair in zip(critical_values, df, strict=True)]
    assert_allclose(p_values, 1 - level, rtol=1e-13)


def test_batch_frames_are_writable_and_do_not_alias_their_results():
    pytest.importorskip("pandas")
    X, y = np.random.default_rng(2).random((30, 2)), np.arange(30.0)
    for result in fr.rolling(X, y, 10), fr.grouped(X, y, y // 10), fr.scan(X, y):
        frame, expected = result.to_frame(), result.to_frame()
        frame.iloc[-1] = frame.iloc[-2]
        assert result.to_frame().equals(expected)
        assert frame["status"].dtype == "str"
