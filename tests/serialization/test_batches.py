"""Saved and pickled groups and windows keep every bit, label and prediction."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastreg as fr
from fastreg._serialization.json_file import read_document, write_document

RNG = np.random.default_rng(0)
DATES = pd.date_range("2024-10-26", periods=60, freq="h", tz="Europe/Oslo", name="date")
DATA = pd.DataFrame({"firm": RNG.choice(["a", "b"], 60), "kind": ["u", "v"] * 25 + ["w"] * 10, "date": DATES})
DATA = DATA.assign(x=RNG.normal(size=60), y=RNG.poisson(3, 60) * (DATA.kind != "u"), day=DATES.normalize())


def assert_same_fits(actual, expected, data):
    assert type(actual) is type(expected) and repr(actual) == repr(expected)
    assert actual.params.tobytes() == expected.params.tobytes() and not actual.params.flags.writeable
    pd.testing.assert_frame_equal(
        actual.to_frame(), expected.to_frame(), check_exact=True, check_index_type=False
    )
    options = {"lag": 1} if isinstance(expected, fr.RollingFits) else {}
    assert_array_equal(actual.residuals(data, **options), expected.residuals(data, **options))


@pytest.mark.parametrize(
    "fit",
    [
        lambda: fr.grouped("y ~ x + kind", data=DATA, groups="day", family="poisson", offset="x"),
        lambda: fr.grouped("y + x ~ kind", data=DATA, groups=["firm", "day"], l1=1.0),
        lambda: fr.grouped("y ~ bs(x, df=4)", data=DATA, groups="firm", clusters="kind"),
        lambda: fr.rolling("y ~ x + kind", data=DATA, window="20h", time="date", groups="firm"),
        lambda: fr.rolling("sqrt(y) ~ x - 1", data=DATA, halflife=5),
    ],
)
def test_files_and_pickles_round_trip(fit, tmp_path):
    fits = fit()
    fits.save(tmp_path / "fits.zip")
    assert_same_fits(fr.load(tmp_path / "fits.zip"), fits, DATA)
    assert_same_fits(pickle.loads(pickle.dumps(fits)), fits, DATA)


@pytest.mark.parametrize(
    "index",
    [
        DATES,
        pd.RangeIndex(120, 0, -2),
        pd.period_range("2020Q1", periods=60, freq="Q-NOV"),
        pd.interval_range(0, 60),
        pd.Index(DATA.kind),
        pd.Index([1, None, 3] * 20, "Int64"),
        pd.Index([1, "a", (2, 3)] * 20),
        pd.CategoricalIndex(DATA.kind, ordered=True),
        pd.MultiIndex.from_arrays([DATA.firm.where(DATA.x > -1), DATES], names=["company", None]),
    ],
)
def test_every_pandas_index_round_trips(index, tmp_path):
    data = DATA.set_axis(index)
    fits = fr.rolling("y ~ x", data=data, window=9)
    fits.save(tmp_path / "fits.zip")
    assert_same_fits(fr.load(tmp_path / "fits.zip"), fits, data)


def test_a_formula_with_code_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="cannot be saved"):
        fr.grouped("y ~ x.cumsum()", data=DATA, groups="firm").save(tmp_path / "fits.zip")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("status", np.full(60, 9)),
        ("estimates", np.zeros((60, 3))),
        ("n_obs", np.zeros(60, "f4")),
        ("records", np.array([[60.0, -1, 0, 0]])),
        ("records", np.array([[0.0, 1, 0, 0]])),
        ("group_codes", np.full(60, 2**40)),
    ],
)
def test_inconsistent_arrays_are_corrupt(name, array, tmp_path):
    path = tmp_path / "fits.zip"
    fr.rolling(DATA.x.to_numpy(), DATA.y.to_numpy(), 9).save(path)
    with np.load(path) as archive:
        content = read_document(path)[1].values
        arrays = {key: archive[value["npy"]] for key, value in content.items() if "npy" in str(value)}
    write_document(path, "rolling", content | arrays | {name: array})
    with pytest.raises(ValueError, match=f"is corrupt: field 'content.{name}'"):
        fr.load(path)
