"""Integers and decimals beyond float64 give the fit of the stored values, or raise."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import fastreg as fr

EPOCH = 1_700_000_000_000_000_001
RNG = np.random.default_rng(0)
TICKS = RNG.integers(0, 1000, 200)
TIMES = EPOCH + TICKS
Z = RNG.normal(size=200)
Y = 0.01 * TICKS + Z + RNG.normal(size=200)

CONVERTERS = {
    "objects": lambda values: np.array(values, object),
    "list": list,
    "list with NaN": lambda values: [np.nan if value is None else value for value in values],
    "decimal objects": lambda values: pd.Series([value and Decimal(value) for value in values]),
    "arrow decimal": lambda values: pa.array(values, pa.decimal128(38, 2)),
    "polars decimal": lambda values: pl.Series(values).cast(pl.Decimal(38, 2)),
    "polars int128": lambda values: pl.Series(values, dtype=pl.Int128),
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_whole_numbers_keep_their_digits(convert):
    column = convert([None, *TIMES[1:].tolist()])
    assert_allclose(fr.ols(column, Y, missing="drop").coef, np.polyfit(TICKS[1:], Y[1:], 1)[0], rtol=1e-12)
    assert_allclose(fr.ols(Z, column, missing="drop").coef, np.polyfit(Z[1:], TICKS[1:], 1)[0], rtol=1e-12)


def test_categorical_outcome_keeps_its_digits():
    assert_allclose(
        fr.ols(Z, pd.Series(TIMES, dtype="category")).coef, np.polyfit(Z, TICKS, 1)[0], rtol=1e-12
    )


@pytest.mark.parametrize("convert", [list, pa.array, pl.Series])
def test_decimals_raise_only_if_rounding_is_significant(convert):
    seconds = [Decimal(time).scaleb(-9) for time in TIMES.tolist()]
    with pytest.raises(ValueError, match=r"holds 1700000000.*float64 would round"):
        fr.ols(convert(seconds), Y)
    prices = [Decimal(tick).scaleb(-2) for tick in TICKS.tolist()]
    assert_allclose(fr.ols(convert(prices), Y).coef, np.polyfit(TICKS / 100, Y, 1)[0], rtol=1e-12)
    assert fr.ols(Z, Y, weights=convert([Decimal("0.1")] * 200)).n_obs == 200


ROUNDING_CALLS = {
    "beyond int64": lambda: fr.ols(pl.Series([10**30 + t for t in TICKS.tolist()], dtype=pl.Int128), Y),
    "mixed rows": lambda: fr.ols(list(zip(TIMES.tolist(), Z.tolist(), strict=True)), Y),
    "mixed new row": lambda: fr.ols({"t": TIMES, "z": Z}, Y).predict([EPOCH, 0.5]),
    "sparse": lambda: fr.ols(scipy.sparse.csr_array(TIMES[:, None]), Y),
    "interaction": lambda: fr.ols("y ~ t * z", data={"t": TIMES, "z": Z, "y": Y}),
    "slope by level": lambda: fr.ols("y ~ C(g) * t", data={"t": TIMES, "g": Z > 0, "y": Y}),
    "identity": lambda: fr.ols("y ~ I(t)", data={"t": TIMES, "y": Y}),
    "transform": lambda: fr.ols("y ~ center(t)", data={"t": [None, *TIMES[1:]], "y": Y}, missing="drop"),
    "offset": lambda: fr.ols(Z, TIMES + 5 * (Z > 0), offset=TIMES),
    "scalar offset": lambda: fr.ols(Z, TIMES, offset=EPOCH),
    "decimal offset": lambda: fr.ols(Z, Y, offset=Decimal(EPOCH)),
    "residuals": lambda: fr.ols(Z, TIMES).residuals(Z, TIMES),
}


@pytest.mark.parametrize("call", ROUNDING_CALLS.values(), ids=ROUNDING_CALLS)
def test_significant_rounding_raises(call):
    with pytest.raises(ValueError, match="float64 would round"):
        call()


def test_negligible_or_excluded_rounding_is_accepted():
    wide = EPOCH + TICKS * 10**13
    assert_allclose(fr.ols(Z, wide, offset=Z).coef, 1e13 * np.polyfit(Z, TICKS, 1)[0], rtol=1e-9)
    fit = fr.ols(Z, np.r_[EPOCH, TICKS[1:]], offset=0, weights=np.arange(200) > 0)
    assert_allclose(fit.coef, np.polyfit(Z[1:], TICKS[1:], 1)[0], rtol=1e-12)


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, np.ndarray.tolist])
def test_prediction_keeps_digits(convert):
    expected = np.polyval(np.polyfit(TICKS, Y, 1), TICKS)
    assert_allclose(fr.ols(TIMES, Y).predict(convert(TIMES)), expected, atol=1e-12)


def test_polars_float16_is_aliased_at_its_own_precision():
    x = Z.astype(np.float16)
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols(pl.DataFrame({"a": x, "b": x * np.float16(3)}), Y)
    assert_allclose(fit.coef[0], np.polyfit(x.astype(float), Y, 1)[0])


def test_single_row_prediction_keeps_digits():
    expected = np.polyval(np.polyfit(TICKS, Y, 1), [0])
    assert_allclose(fr.ols({"t": TIMES}, Y).predict({"t": EPOCH}), expected, atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ t:z", "y ~ center(t)"])
def test_rounding_is_judged_by_the_training_rows(formula):
    table = pd.DataFrame({"t": EPOCH + TICKS * 10**13, "z": Z, "y": Y})
    fit = fr.ols(formula, data=table)
    assert_allclose(fit.predict(table[:1]), fit.predict(table)[:1])
