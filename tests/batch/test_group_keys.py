"""Several group keys, and pandas index levels as keys."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.batch.single_fits import assert_bitwise_equal

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"firm": RNG.choice(["b", "a"], 200), "year": RNG.choice([2021, 2019, 2020], 200)})
FRAME["x"], FRAME["y"] = RNG.normal(size=(2, 200))
KEYS, INDEXED = ["firm", "year"], FRAME.set_index(["firm", "year"])


@pytest.mark.parametrize(
    ("X", "y", "groups", "data"),
    [
        *(
            ("y ~ .", None, KEYS, data)
            for data in (FRAME, INDEXED, FRAME.set_index("year"), pl.from_pandas(FRAME), pa.table(FRAME))
        ),
        ("y ~ .", None, "firm:year", FRAME),
        (FRAME.drop(columns="y"), FRAME.y, KEYS, None),
        (INDEXED.x, INDEXED.y, KEYS, None),
        *(
            (FRAME.x, FRAME.y, groups, None)
            for groups in (FRAME[KEYS], [FRAME.firm, FRAME.year], dict(FRAME[KEYS]), INDEXED.index)
        ),
    ],
)
def test_several_keys_equal_a_tuple_for_each_row(X, y, groups, data):
    tuples = list(zip(FRAME.firm, FRAME.year, strict=True))
    fits = fr.grouped(X, y, groups, data=data)
    assert fits.groups.tolist() == sorted(set(tuples))
    assert_bitwise_equal(fits, fr.grouped(FRAME.x, FRAME.y, tuples))
    assert fits.to_frame().index.names == ["firm", "year", "term"]
    assert_bitwise_equal(
        fr.rolling(X, y, 9, groups=groups, data=data), fr.rolling(FRAME.x, FRAME.y, 9, groups=tuples)
    )


def test_a_group_is_found_by_its_label():
    fits = fr.grouped("y + I(2 * y) ~ x", data=FRAME, groups=KEYS)
    expected = fr.ols("y ~ x", data=FRAME.query("firm == 'b' and year == 2019")).params
    assert_allclose(fits.params[fits.get_group_index(("b", 2019)), :, 0], expected)
    assert_allclose(fits.to_frame().xs(("b", 2019, "y")).estimate, expected)
    with pytest.raises(KeyError):
        fits.get_group_index(("b", 1999))
    by_date = fr.grouped(FRAME.x, FRAME.y, FRAME.year.to_numpy().astype("M8[ns]"))
    assert by_date.get_group_index(by_date.groups[2]) == 2


def test_a_missing_label_in_any_key_raises_or_drops_its_row():
    data = FRAME.assign(year=FRAME.year.where(FRAME.index != 7))
    for table in (data, data.set_index(KEYS)):
        with pytest.raises(ValueError, match="missing label in row 7 of 'year'"):
            fr.grouped("y ~ x", data=table, groups=KEYS)
        fits = fr.grouped("y ~ x", data=table, groups=KEYS, missing="drop")
        assert_array_equal(fits.n_obs, data.groupby(KEYS).size())


def test_an_unknown_key_raises():
    with pytest.raises(ValueError, match="no column 'yaer'"):
        fr.grouped("y ~ x", data=FRAME, groups=["firm", "yaer"])
