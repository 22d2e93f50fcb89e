"""Least squares with absorbed effects on a stream equals the fit in memory."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._streaming import cross_table

pytestmark = pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")


def make_table(effect_scale=1.0):
    rng = np.random.default_rng(0)
    worker, firm = rng.integers(0, 150, 400), rng.integers(0, 30, 400)
    data = pd.DataFrame(
        {"worker": [f"w{code}" for code in worker], "firm": firm, "year": rng.integers(0, 6, 400)}
    )
    effects = effect_scale * (np.sin(worker) + np.cos(firm))
    x = np.where(rng.random(400) < 0.05, np.nan, effects + rng.normal(size=400))
    return data.assign(
        x=x, y=x + effects + rng.normal(size=400), z=np.sqrt(firm), w=rng.integers(0, 4, 400),
        job=rng.choice(["a", "b", "c"], 400), half=data.year % 2,
    )  # fmt: skip


def split_table(data):
    return fr.Chunks(lambda: (data.iloc[start : start + 90] for start in range(0, len(data), 90)))


@pytest.fixture(autouse=True)
def keep_short_chunks(monkeypatch):
    monkeypatch.setattr("fastreg._streaming.local_stream.coalesce_short_chunks", iter)
    monkeypatch.setattr(cross_table, "_MIN_MERGED_CELLS", 0)


def check_equal(fit, expected):
    assert (fit.names, fit.aliased) == (expected.names, expected.aliased)
    for name in (
        "n_obs",
        "removed_row_count",
        "df_resid",
        "test_df",
        "params",
        "std_errors",
        "r2",
        "within_r2",
    ):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("factors", ["worker", "worker + firm", "firm:half + worker + year"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov_type": "HC1", "weights": "w", "weight_kind": "frequency"},
        {"clusters": "worker", "weights": "w", "offset": "z"},
        {"clusters": ["firm", "year"]},
        {"cov_type": "HAC", "time": "year", "max_lag": 1},
    ],
    ids=str,
)
def test_chunks_equal_memory(factors, options):
    data, formula = make_table(), f"y ~ x + z + job | {factors}"
    fit, expected = (
        fr.ols(formula, data=rows, missing="drop", **options) for rows in (split_table(data), data)
    )
    check_equal(fit, expected)
    if factors.count("+") < 2:
        for name, series in expected.get_fixed_effects().items():
            pd.testing.assert_series_equal(fit.get_fixed_effects()[name], series, atol=1e-8)


@pytest.mark.parametrize(
    "make_stream",
    [split_table, lambda data: dd.from_pandas(data, npartitions=3), lambda data: pl.from_pandas(data).lazy()],
)
def test_huge_effects_on_any_source(make_stream):
    data = make_table(1e9)
    fit, expected = (
        fr.ols("y ~ x | worker + firm", data=rows, missing="drop", clusters="firm")
        for rows in (make_stream(data), data)
    )
    check_equal(fit, expected)


def test_arrays_with_labels_for_all_rows():
    data = make_table().dropna()
    X, y = data[["x"]].to_numpy(), data.y.to_numpy()
    chunks, absorb = (
        fr.Chunks(lambda: [(X[:100], y[:100]), (X[100:], y[100:])]),
        {"firm": data.firm.to_numpy()},
    )
    check_equal(fr.ols(chunks, absorb=absorb), fr.ols(X, y, absorb=absorb))


def test_unsupported_and_inconsistent_streams_raise():
    data = make_table().dropna()
    with pytest.raises(ValueError, match="absorb on a stream needs least squares"):
        fr.glm("w ~ x | firm", data=split_table(data), family="poisson")
    with pytest.raises(ValueError, match="absorb holds"):
        fr.ols("y ~ x | firm", data=fr.Chunks(lambda: [data, data.astype({"firm": str})]))
    tables = iter([data, data.assign(firm=data.firm + 1)])
    with pytest.raises(ValueError, match="changed between passes"):
        fr.ols("y ~ x | firm", data=fr.Chunks(lambda: [next(tables)]))
