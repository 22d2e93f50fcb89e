"""A window of a duration equals the least squares fit of the rows in (t - window, t]."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.batch.single_fits import (
    assert_bitwise_equal,
    assert_matches_single_fit,
    draw_window_options,
    fit_single,
    simulate_data,
    simulate_times,
)
from tests.support import oracles

HOURS = np.array([0, 5, 23, 24, 24, 47, 48, 49, 100, 101, 102, 124])
# The clocks in Oslo go back within these times.
TIMES = np.datetime64("2024-10-26T00", "s") + HOURS.astype("m8[h]")
ROWS_WITHIN_A_DAY = [1, 2, 3, 3, 4, 3, 2, 3, 1, 2, 3, 3]
X, Y = np.random.default_rng(0).normal(size=(2, len(HOURS)))


@pytest.mark.parametrize("widths", [(1, 7), (12, 30)], ids=["direct", "woodbury"])
@pytest.mark.parametrize("seed", range(30))
def test_windows_equal_single_fits_under_any_mix_of_options(seed, widths):
    rng = np.random.default_rng(seed)
    n_rows, window = int(rng.choice([9, 700, 4000])), int(rng.choice([1, 12, 70, 300, 2000]))
    X, y = simulate_data(n_rows, int(rng.integers(*widths)), seed=seed)
    times, groups = simulate_times(rng, n_rows), rng.integers(rng.choice([1, 3]), size=n_rows)
    y, options, is_active = draw_window_options(rng, X, y)
    min_obs = int(rng.integers(1, 20))
    fits = fr.rolling(X, y, window, time=times, min_obs=min_obs, groups=groups, **options)
    for i in rng.choice(n_rows, min(n_rows, 60), replace=False):
        rows = np.flatnonzero((groups[: i + 1] == groups[i]) & (times[: i + 1] > times[i] - window))
        if is_active[rows].sum() < min_obs:
            assert np.isnan(fits.params[i]).all() and fits.status[i] == "too_few_rows"
        elif is_active[rows].sum() > len(fits.names):
            assert_matches_single_fit(fits, i, fit_single(X, y, rows, **options))


@pytest.mark.parametrize(
    "time",
    [
        *(TIMES.astype(dtype) for dtype in ("M8[h]", "M8[15m]", "M8[ms]", "M8[ns]", ">M8[s]", object)),
        TIMES - TIMES[3],
        (TIMES - TIMES[0]).tolist(),
        [time.replace(tzinfo=dt.UTC).astimezone(ZoneInfo("Europe/Oslo")) for time in TIMES.tolist()],
        list(pd.DatetimeIndex(TIMES, tz="UTC").tz_convert("Europe/Oslo")),
        pd.DatetimeIndex(TIMES, tz="UTC").tz_convert("Europe/Oslo"),
        pd.Series(TIMES).dt.tz_localize("UTC").astype("category"),
        pd.Series(TIMES).astype("timestamp[us][pyarrow]"),
        pd.Series(TIMES).dt.to_period("h"),
        pl.Series(TIMES.astype("M8[ms]")).dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Oslo"),
        pl.Series((TIMES - TIMES[0]).astype("m8[us]")),
        pa.chunked_array([TIMES[:5], TIMES[5:]]).cast(pa.timestamp("ns", "Europe/Oslo")),
        pa.array(TIMES).dictionary_encode(),
    ],
)
def test_every_type_of_time_measures_elapsed_time(time):
    assert fr.rolling(X, Y, "1D", time=time).n_obs.tolist() == ROWS_WITHIN_A_DAY


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pl.Series, pa.array])
def test_dates_round_a_partial_day_up(convert):
    dates = convert(np.array([0, 1, 2, 4], "M8[D]"))
    assert fr.rolling(X[:4], Y[:4], "36h", time=dates).n_obs.tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize(
    "window",
    ["24h", "1d", "1 day", "23h 60min", "0.5D12h", "86400000ms", dt.timedelta(1), pd.Timedelta("1D"),
     np.timedelta64(1440, "m"), pd.offsets.Day(), pd.offsets.Hour(24)],
)  # fmt: skip
def test_every_spelling_of_a_duration_agrees(window):
    assert fr.rolling(X, Y, window, time=TIMES).n_obs.tolist() == ROWS_WITHIN_A_DAY


def test_numbers_are_in_their_own_units_and_keep_every_digit():
    for time, window in [(HOURS / 8, 3.0), (HOURS + 2**62, 24), (HOURS.astype("u8") + (2**63 - 30), 23.5)]:
        assert fr.rolling(X, Y, window, time=time).n_obs.tolist() == ROWS_WITHIN_A_DAY
    extremes = np.array([-(2**63) + 1, 0, 2**63 - 1], "M8[ns]")
    assert fr.rolling(X[:3], Y[:3], "200000D", time=extremes).n_obs.tolist() == [1, 2, 2]
    assert fr.rolling(X[:3], Y[:3], "900000D", time=extremes).n_obs.tolist() == [1, 2, 3]


def test_time_may_be_a_column_an_index_level_or_the_index():
    frame, expected = (
        pd.DataFrame({"x": X, "y": Y, "date": TIMES, "id": 1}),
        fr.rolling(X, Y, "2D", time=TIMES),
    )
    for fits in (
        fr.rolling("y ~ .", data=frame, window="2D", time="date", groups="id"),
        fr.rolling(frame[["x", "date"]], Y, "2D", time="date"),
        fr.rolling("y ~ .", data=frame.set_index(["id", "date"]), window="2D", time="date", groups="id"),
        fr.rolling("y ~ x", data=frame.set_index("date"), window="2D"),
        fr.rolling("y ~ x", data=pl.from_pandas(frame.astype({"date": "M8[us]"})), window="2D", time="date"),
    ):
        assert_bitwise_equal(fits, expected)


def test_a_missing_time_raises_or_drops_its_row():
    times = np.where(np.arange(12) == 4, np.datetime64("NaT", "s"), TIMES)
    with pytest.raises(ValueError, match="time is missing in row 4"):
        fr.rolling(X, Y, "2D", time=times)
    expected = fr.rolling(np.delete(X, 4), np.delete(Y, 4), "2D", time=np.delete(TIMES, 4))
    for time in (times, pa.array(times), times.tolist()):
        fits = fr.rolling(X, Y, "2D", time=time, missing="drop")
        assert_array_equal(np.delete(fits.params, 4, axis=0), expected.params)
        assert fits.status[4] == "too_few_rows"
        assert_array_equal(np.delete(fits.predict(X, lag=1), 4), expected.predict(np.delete(X, 4), lag=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "1D", "time": TIMES[::-1]}, "time decreases from row 0 to row 1"),
        ({"window": None, "time": -HOURS, "groups": np.arange(12) % 2}, "row 0 to row 2 of the same group"),
        ({"window": "1D"}, "needs time="),
        ({"window": 5, "time": TIMES}, "needs a unit"),
        ({"window": "1D", "time": HOURS}, "time holds plain numbers"),
        ({"window": "1D", "time": TIMES.astype(str)}, "parse text first"),
        ({"window": "1D", "time": TIMES[:5]}, "time has 5 rows"),
        ({"window": 1, "time": HOURS * np.array([1] * 11 + [np.inf])}, "infinite in row 11"),
        ({"window": 5, "halflife": 2}, "cannot be combined"),
        ({"halflife": 0}, "halflife must be finite and above 0"),
        *(
            ({"window": window, "time": TIMES}, "not a positive duration")
            for window in ("3M", "1mo", "1y", "0D", "-1D", "5", "", np.timedelta64(1, "M"), dt.timedelta(-1))
        ),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.rolling(X, Y, **options)


@pytest.mark.parametrize("width", [2, 14])
def test_an_outlier_has_no_effect_once_it_has_left(width):
    X, y = simulate_data(1500, width)
    times = np.random.default_rng(0).integers(0, 3, 1500).cumsum()
    X[:, 0] += 1.7e12
    X[700], y[700] = 1e30, -1e30
    fits, first = fr.rolling(X, y, 100, time=times), np.searchsorted(times, times[700] + 100)
    for i in (699, first, first + 1):
        rows = slice(np.searchsorted(times, times[i] - 99), i + 1)
        oracles.assert_least_squares(fits.params[i], fits.std_errors[i], oracles.fit_ols(X[rows], y[rows]))


@pytest.mark.parametrize("width", [2, 14])
def test_long_series_agree_with_pandas_for_any_thread_count(width):
    X, y = simulate_data(70_000, width)
    times = simulate_times(np.random.default_rng(1), len(y)).astype("M8[s]")
    fits = fr.rolling(X, y, "200s", time=times, threads=1)
    assert_bitwise_equal(fr.rolling(X, y, "200s", time=times, threads=3), fits)
    assert_allclose(fits.n_obs, pd.Series(y, times).rolling("200s").count())
