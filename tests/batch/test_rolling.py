"""Every window equals the least squares fit of its rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from tests.batch.single_fits import (
    assert_bitwise_equal,
    assert_matches_single_fit,
    draw_window_options,
    fit_single,
    simulate_data,
)
from tests.support import oracles


def get_window_rows(i, window, groups=None):
    rows = np.arange(i + 1) if groups is None else np.flatnonzero(groups[: i + 1] == groups[i])
    return rows[-window:] if window else rows


def assert_matches_oracle(fits, X, y, window, last_rows, weights=None):
    for i in last_rows:
        rows = get_window_rows(i, window)
        expected = oracles.fit_ols(X[rows], y[rows], None if weights is None else weights[rows])
        oracles.assert_least_squares(fits.params[i], fits.std_errors[i], expected)
        assert fits.status[i] == "ok"


@pytest.mark.parametrize("widths", [(1, 7), (12, 40)], ids=["direct", "woodbury"])
@pytest.mark.parametrize("seed", range(60))
def test_windows_equal_single_fits_under_any_mix_of_options(seed, widths):
    rng = np.random.default_rng(seed)
    n_rows, width = int(rng.choice([7, 90, 700, 3000])), int(rng.integers(*widths))
    window = [1, 2, 9, 33, 64, 100, 260, 1500, None][seed % 9]
    X, y = simulate_data(n_rows, width, seed=seed)
    groups = rng.integers(rng.integers(1, 6), size=n_rows) if rng.random() < 0.5 else None
    y, options, is_active = draw_window_options(rng, X, y)
    min_obs = int(rng.integers(1, min(window or 20, 40) + 1))
    fits = fr.rolling(X, y, window, min_obs=min_obs, groups=groups, **options)
    for i in range(n_rows) if n_rows < 100 else rng.choice(n_rows, 80, replace=False):
        rows = get_window_rows(i, window, groups)
        if is_active[rows].sum() < min_obs:
            assert np.isnan(fits.params[i]).all() and fits.status[i] == "too_few_rows"
            continue
        fit = fit_single(X, y, rows, **options)
        if is_active[rows].sum() > len(fit.params):
            assert_matches_single_fit(fits, i, fit)
            assert fits.status[i] == "ok"
        else:
            assert_allclose(fits.params[i], fit.params, rtol=1e-7, atol=1e-14)


@pytest.mark.parametrize("magnitude", [3e9, 1e15])
@pytest.mark.parametrize("variable", ["x", "y"])
def test_windows_are_accurate_during_and_after_an_outlier(magnitude, variable):
    X, y = simulate_data(70, 2)
    (X[:, 0] if variable == "x" else y)[[0, 24, 41]] = magnitude
    assert_matches_oracle(fr.rolling(X, y, 12), X, y, 12, range(11, 70))


def test_an_outlier_in_every_column_of_a_row_causes_no_aliasing():
    X, y = simulate_data(100, 2)
    X = X / X.std(axis=0)
    for row in range(30, 60):
        with_outlier = X.copy()
        with_outlier[row] = 2e10
        assert (fr.rolling(with_outlier, y, 40).status[39:] == "ok").all()


@pytest.mark.parametrize("window", [20, 3000, None])
def test_timestamp_columns_lose_no_accuracy(window):
    rng = np.random.default_rng(1)
    seconds = 1.7e9 + np.cumsum(rng.exponential(0.01, 9000))
    X = np.c_[seconds, rng.standard_normal(9000)]
    y = 1e6 + 4 * (seconds - 1.7e9) + X[:, 1] + rng.standard_normal(9000) / 100
    assert_matches_oracle(fr.rolling(X, y, window), X, y, window, [2999, 3000, 5123, 8999])


def test_nearly_perfect_fits_have_accurate_standard_errors():
    X, noise = simulate_data(200, 2)
    y = X @ (1 / X.std(axis=0)) + 1e-7 * noise
    weights = np.random.default_rng(0).uniform(0.1, 5, 200)
    assert_matches_oracle(fr.rolling(X, y, 90, weights=weights), X, y, 90, range(89, 200, 9), weights)


@pytest.mark.parametrize("width, window, n_targets", [(50, 120, 1), (140, 400, 1), (12, 200, 60)])
def test_wide_windows_equal_single_fits(width, window, n_targets):
    X, y = simulate_data(window + 280, width)
    y = y[:, None] + np.random.default_rng(0).standard_normal((len(y), n_targets))
    fits = fr.rolling(X, y, window)
    for i in range(window - 1, len(y), 19):
        assert_matches_single_fit(fits, i, fit_single(X, y, get_window_rows(i, window)))


@pytest.mark.parametrize("outlier_scale", [1, 30, 1e4])
@pytest.mark.parametrize("gap", [1, 1e-2, 1e-5])
def test_woodbury_windows_are_accurate_with_outliers_and_near_collinearity(outlier_scale, gap):
    X, y = simulate_data(130, 12)
    X[:, 1] = X[:, 0] + gap * X[:, 1] * X[:, 0].std() / X[:, 1].std()
    X[70] *= outlier_scale
    assert_matches_oracle(fr.rolling(X, y, 50), X, y, 50, [49, 69, 70, 75, 119, 120, 125])


def test_woodbury_windows_alias_a_column_that_varies_by_one_float32_ulp():
    X, y = simulate_data(200, 12)
    X[:, 3] = 3000.5 + 2.0**-12 * np.random.default_rng(0).integers(2, size=200)
    assert (fr.rolling(X.astype(np.float32), y, 80).status[79:] == "aliased").all()


def test_an_invalid_value_raises_even_if_no_woodbury_window_contains_it():
    X, y = simulate_data(200, 12)
    X[7, 3] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        fr.rolling(X, y, 80, groups=np.arange(200) < 20)


def test_a_column_is_aliased_only_while_it_is_constant():
    X, y = simulate_data(120, 3)
    X[40:70, 1] = 0.3
    fits = fr.rolling(X, y, 15)
    assert_array_equal(np.flatnonzero(fits.status == "aliased"), np.arange(54, 70))
    for i in range(14, 120):
        assert_matches_single_fit(fits, i, fit_single(X, y, get_window_rows(i, 15)))


def test_integers_in_float32_are_treated_as_exact():
    steps = np.arange(40, dtype=np.float32) + 12_000_000
    fits = fr.rolling(steps, np.arange(40.0) * 2, 5)
    assert_allclose(fits.coef[4:], 2, rtol=1e-12)


def test_min_obs_defaults_to_the_window_or_the_number_of_parameters():
    X, y = simulate_data(30, 2)
    fits = fr.rolling(X, y, 10)
    assert_array_equal(fits.n_obs, np.minimum(np.arange(1, 31), 10))
    assert_array_equal(np.isnan(fits.params).all(axis=1), np.arange(30) < 9)
    assert_array_equal(np.isnan(fr.rolling(X, y, None).params).any(axis=1), np.arange(30) < 2)
    assert (fr.rolling(X, y, 10**30).status == "too_few_rows").all()
    assert fr.rolling(X[:0], y[:0], 5).params.shape == (0, 3)


@pytest.mark.parametrize("width", [3, 14])
@pytest.mark.parametrize("window", [40, None])
def test_results_are_bitwise_independent_of_threads_and_progress(window, width):
    X, y = simulate_data(20_000, width)
    X[::1700, 0] = 1e12
    groups = np.random.default_rng(0).integers(3, size=len(y))
    single_threaded = fr.rolling(X, y, window, groups=groups, threads=1)
    assert_bitwise_equal(single_threaded, fr.rolling(X, y, window, groups=groups, threads=5))
    pytest.importorskip("tqdm")
    assert_bitwise_equal(single_threaded, fr.rolling(X, y, window, groups=groups, progress=True))


def test_formulas_categories_and_sparse_columns_equal_dummies():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("formulaic")
    X, y = simulate_data(600, 1)
    levels = np.random.default_rng(0).integers(9, size=600)
    frame = pandas.DataFrame({"x": X[:, 0], "c": levels.astype(str), "y": y, "g": np.arange(600) % 2})
    dummies = np.c_[X, np.eye(9)[levels, 1:]]
    expected = fr.rolling(dummies, y, 100, groups=frame.g)
    formula_fits = fr.rolling("y ~ x + c", data=frame, window=100, groups="g")
    assert formula_fits.names[:3] == ("Intercept", "x", "c[T.1]")
    for fits in (formula_fits, fr.rolling(sparse.csr_array(dummies), y, 100, groups=frame.g)):
        assert_allclose(fits.params, expected.params, rtol=1e-8)
        assert_allclose(fits.std_errors, expected.std_errors, rtol=1e-9)


def test_an_overflowing_value_fails_only_the_windows_that_contain_it():
    X, y = simulate_data(60, 2)
    X[20, 0] = 1e200
    fits = fr.rolling(X, y, 10)
    assert_array_equal(np.flatnonzero(fits.status == "not_converged"), np.arange(20, 30))
    assert_matches_oracle(fits, X, y, 10, [19, 30, 31])
    for scale in (1e200, 1e-200):
        with pytest.raises(ValueError, match="rescale"):
            fr.rolling(y * scale, y, 10)


@pytest.mark.parametrize("window", [5, 100])
def test_invalid_values_are_reported_even_if_no_window_is_full(window):
    X, y = simulate_data(30, 2)
    with pytest.raises(ValueError, match=r"weights.*row 29"):
        fr.rolling(X, y, window, weights=np.r_[np.ones(29), -1])
    X[17, 1] = np.nan
    with pytest.raises(ValueError, match=r"'x1'.*missing.*row 17"):
        fr.rolling(X, y, window)
    y[3] = np.inf
    with pytest.raises(ValueError, match=r"y is infinite.*row 3"):
        fr.rolling(X, y, window, missing="drop")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "window is missing"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.5}, TypeError, "window must be an integer"),
        ({"window": 5, "min_obs": 6}, ValueError, "min_obs is 6"),
        ({"window": 5, "cov_type": "HC1"}, ValueError, "only classical"),
        ({"window": 5, "groups": [1, 2]}, ValueError, "groups has 2 rows"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        fr.rolling(*simulate_data(20), **options)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, df=4)", "I(x - x.mean())", "I(x.rank())"])
def test_a_term_that_depends_on_later_rows_raises(term):
    pytest.importorskip("formulaic")
    data = dict(zip("xy", np.random.default_rng(0).random((2, 60)), strict=True))
    with pytest.raises(ValueError, match="would depend on later"):
        fr.rolling(f"y ~ {term}", data=data, window=30)


@pytest.mark.parametrize(
    "term", ["poly(x, 2, raw=True)", "bs(x, knots=[0.5], lower_bound=0, upper_bound=1)", "I(x.cumsum())"]
)
def test_a_term_that_depends_only_on_earlier_rows_equals_the_single_fit(term):
    pytest.importorskip("formulaic")
    data = dict(zip("xy", np.random.default_rng(0).random((2, 60)), strict=True))
    expected = fr.ols(f"y ~ {term}", data={name: column[:30] for name, column in data.items()})
    np.testing.assert_allclose(fr.rolling(f"y ~ {term}", data=data, window=30).params[29], expected.params)
