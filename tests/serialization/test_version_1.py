"""The files in version_1/ are never rewritten: every later fastreg must read them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.serialization.cases import (
    FIT_FACTORIES,
    ROW_INDEX,
    TABLE,
    collect_fit_values,
    make_fit,
    update_accumulator,
)
from tests.support import oracles

pytest.importorskip("formulaic")

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("name", FIT_FACTORIES)
def test_a_loaded_fit_matches_a_new_fit_of_the_same_rows(name):
    loaded = fr.load(VERSION_1_DIRECTORY / f"{name}.json")
    if name == "unconverged":
        # The iterate after one step depends on the solver's implementation, so only consistency is checked.
        assert not loaded.has_errors
        assert_allclose(
            loaded.predict_linear(TABLE), loaded.intercept + np.c_[TABLE["x"], TABLE["z"]] @ loaded.coef
        )
        return
    actual, expected = collect_fit_values(loaded), collect_fit_values(make_fit(name))
    assert actual.keys() == expected.keys()
    for key in expected.keys() - {"n_iter"}:
        if isinstance(expected[key], str | tuple):
            assert actual[key] == expected[key]
        else:
            assert_allclose(actual[key], expected[key], rtol=1e-6, atol=1e-10, err_msg=key)


def test_a_loaded_accumulator_accepts_a_new_level():
    fit = update_accumulator(fr.load(VERSION_1_DIRECTORY / "accumulator.json"), ROW_INDEX % 3 == 1).fit()
    X = np.c_[TABLE["x"], TABLE["x"] ** 2, TABLE["city"] == "Oslo", TABLE["city"] == "Łódź"]
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, TABLE["y"], TABLE["w"]))
