"""Labels keep their digits and time zones, and a change of type never creates a level."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._columns import label_sort
from fastreg._columns.categorical import factorize_array

RNG = np.random.default_rng(0)
CODES = np.arange(60) % 3
X = RNG.normal(size=60)
Y = CODES + RNG.normal(size=60)
MEANS = np.array([Y[code == CODES].mean() for code in range(3)])
LIBRARIES = {"pandas": lambda s: s, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: pa.array(labels, pa.decimal128(38, 0)),
        lambda labels: pa.chunked_array([labels[:1], labels[1:]], pa.decimal256(50, 2)),
        lambda labels: pd.Series(labels, dtype=pd.ArrowDtype(pa.decimal128(38, 0))),
        lambda labels: pl.Series(labels).cast(pl.Decimal(38, 0)),
        lambda labels: pl.Series(labels, dtype=pl.Int128),
    ],
)
def test_large_labels_stay_distinct(convert):
    labels = convert([None, *(10**17 + CODES[1:]).tolist()])
    expected = fr.ols(X[1:], Y[1:], clusters=CODES[1:]).std_errors
    assert_allclose(fr.ols(X, Y, clusters=labels, missing="drop").std_errors, expected)
    assert list(fr.grouped(X, Y, groups=labels, missing="drop").groups) == [10**17 + k for k in range(3)]


@pytest.mark.parametrize("fit_library", LIBRARIES)
@pytest.mark.parametrize("step", ["1D", "1h", "1ns"])
def test_time_zone_levels_match_across_libraries(fit_library, step, tmp_path):
    # The clocks go back an hour after the first time, so it and the next hour have the same local time.
    times = pd.date_range("2020-10-25 00:30", periods=3, freq=step, tz="UTC", unit="ns").tz_convert(
        "Europe/Oslo"
    )
    frame = pd.DataFrame({"t": times[CODES], "x": X, "y": Y})
    table = LIBRARIES[fit_library](frame)
    groups = fr.grouped("y ~ x", data=table, groups="t").groups
    assert [pd.Timestamp(group).isoformat() for group in groups] == [time.isoformat() for time in times]
    fits = [fr.ols("y ~ C(t)", data=table)]
    if step != "1ns":
        fits[0].save(tmp_path / "fit.json")
        fits.append(fr.load(tmp_path / "fit.json"))
    for fit in fits:
        for convert in LIBRARIES.values():
            assert_allclose(fit.predict(convert(frame), unseen="zero"), MEANS[CODES])


DAYS = [dt.datetime(2020, 1, day) for day in (1, 2, 3)]
INCOMPATIBLE_LABELS = {
    "text and numbers": (np.array(["1", "2", "3"]), np.array([1, 2, 3])),
    "numbers and text": (np.array([1, 2, 3]), np.array(["1", "2", "3"])),
    "text and bytes": (np.array(["a", "b", "c"]), np.array([b"a", b"b", b"c"])),
    "datetimes and dates": (np.array(DAYS), np.array([day.date() for day in DAYS])),
    "naive and aware": (np.array(DAYS), np.array([day.replace(tzinfo=dt.UTC) for day in DAYS])),
    "integers and rounded floats": (10**17 + np.arange(3), 1e17 + np.arange(3.0)),
}
FRACTIONS = np.array([0.1, 0.2, 0.3])
EQUIVALENT_LABELS = {
    "float64 and float32": (FRACTIONS, FRACTIONS.astype(np.float32)),
    "float32 and float64": (FRACTIONS.astype(np.float32), FRACTIONS),
    "floats and decimals": (FRACTIONS, np.array([Decimal(str(value)) for value in FRACTIONS])),
    "decimals and floats": (np.array([Decimal(str(value)) for value in FRACTIONS]), FRACTIONS),
}


@pytest.mark.parametrize("unseen", ["raise", "zero"])
@pytest.mark.parametrize(("levels", "labels"), INCOMPATIBLE_LABELS.values(), ids=INCOMPATIBLE_LABELS)
def test_prediction_rejects_labels_of_another_kind(levels, labels, unseen):
    fit = fr.ols("y ~ C(g)", data={"g": levels[CODES], "y": Y})
    with pytest.raises(ValueError, match=r"'C\(g\)' holds .* such as"):
        fit.predict({"g": labels}, unseen=unseen)


@pytest.mark.parametrize(("levels", "labels"), EQUIVALENT_LABELS.values(), ids=EQUIVALENT_LABELS)
def test_prediction_matches_numbers_of_another_precision(levels, labels):
    fit = fr.ols("y ~ C(g)", data={"g": levels[CODES], "y": Y})
    assert_allclose(fit.predict({"g": labels}, unseen="zero"), MEANS)
    assert_allclose(fit.predict({"g": [0.7]}, unseen="zero"), MEANS[:1])


@pytest.mark.parametrize(("formula", "clusters"), [("y ~ C(g)", None), ("y ~ x", "g")])
@pytest.mark.parametrize("name", INCOMPATIBLE_LABELS | EQUIVALENT_LABELS)
def test_type_that_changes_between_chunks_raises(name, formula, clusters):
    chunks = [{"g": g[CODES], "x": X, "y": Y} for g in (INCOMPATIBLE_LABELS | EQUIVALENT_LABELS)[name]]
    with pytest.raises(ValueError, match=r"in every chunk|type throughout"):
        fr.ols(formula, data=fr.Chunks(lambda: chunks), clusters=clusters)


@pytest.mark.parametrize(
    "label_pair",
    [
        (np.arange(3), np.arange(3.0)),
        (np.array([0, 1000, 2000], "M8[ns]"), np.array([0, 1000, 2001], "M8[ns]")),
    ],
)
def test_equal_values_are_one_cluster_across_chunks(label_pair):
    chunks = [{"g": g[CODES], "x": X, "y": Y} for g in label_pair]
    fit = fr.ols("y ~ x", data=fr.Chunks(lambda: chunks), clusters="g")
    assert fit.test_df == len(np.unique(label_pair)) - 1


@pytest.mark.parametrize("null_bytes", [b"\xff", b"b"])
def test_bytes_under_a_null_are_not_a_label(null_bytes):
    values = pa.array([null_bytes, b"a", b"b", b"a", b"b"])
    validity = pa.array([None, 0, 0, 0, 0]).buffers()[0]
    column = pa.Array.from_buffers(pa.string(), 5, [validity, *values.buffers()[1:]])
    assert_allclose(fr.ols({"g": column}, [9, 1, 5, 3, 7], missing="drop").params, [2, 4])


@pytest.mark.parametrize("dtype", [object, str, float])
@pytest.mark.parametrize("seed", range(3))
def test_bucketed_sort_matches_a_plain_sort(monkeypatch, dtype, seed):
    monkeypatch.setattr(label_sort, "_LABELS_PER_STEP", 16)
    monkeypatch.setattr(label_sort, "_MAX_NUMBERS_PER_STEP", 16)
    labels = np.random.default_rng(seed).integers(-500, 500, 2000).astype(str).astype(dtype)
    assert_array_equal(labels[label_sort.argsort_labels(labels)], sorted(labels))
    column = factorize_array(labels)
    assert_array_equal(column.levels[column.codes], labels)
    assert len(column.levels) == len(set(labels))


@pytest.mark.parametrize("formula", ["y ~ C(g)", "y ~ C(g):x"])
@pytest.mark.parametrize(("levels", "label"), [(["1", "2", "3"], 2), ([1, 2, 3], "2")])
def test_single_row_prediction_rejects_a_label_of_another_kind(formula, levels, label):
    fit = fr.ols(formula, data={"g": np.array(levels)[CODES], "x": X, "y": Y})
    with pytest.raises(ValueError, match="convert it to that type"):
        fit.predict({"g": label, "x": 1.0}, unseen="zero")
