"""The recovered effects of absorbed factors, predictions from them, and their storage."""

import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import panels


def make_table(structure):
    rng = np.random.default_rng(0)
    factors = panels.make_factors(rng, structure)
    data = pd.DataFrame(factors).assign(x=2000 + rng.normal(size=70), y=rng.poisson(5, 70))
    return data.assign(worker=[f"w{code:02}" for code in data.worker]), f"y ~ x | {' + '.join(factors)}"


@pytest.mark.parametrize("structure", panels.STRUCTURES)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_effects_add_up_to_the_linear_predictor(structure, family):
    data, formula = make_table(structure)
    fit = fr.glm(formula, data=data, family=family)
    effects = fit.get_fixed_effects()
    total = sum(data[name].map(series) for name, series in effects.items())
    assert_allclose(total + fit.params[0] * data.x, fit.predict_linear(data), atol=1e-10)
    assert all(series.index.tolist() == sorted(set(data[name])) for name, series in effects.items())
    assert all(series.iloc[0] == 0 for series in list(effects.values())[1:])


def test_each_component_has_a_reference_level():
    data, formula = make_table("disconnected")
    assert not fr.ols(formula, data=data).get_fixed_effects()["firm"][[0, 2, 4]].any()


@pytest.mark.parametrize("formula", ["y ~ x | worker + firm", "y ~ x | worker + firm + shift"])
def test_row_that_joins_components_raises(formula):
    data = make_table("disconnected")[0].assign(shift=np.arange(70) % 2)
    fit = fr.ols(formula, data=data)
    assert np.isfinite(fit.predict(data.assign(firm=data.firm ^ 1, shift=0))).all()
    with pytest.raises(ValueError, match=r"row 0 cannot be predicted: worker='w\d+' and firm=\d"):
        fit.predict(data.assign(firm=(data.firm + 2) % 6))


def test_unseen_and_missing_labels():
    data, formula = make_table("balanced")
    fit, new = fr.ols(formula, data=data), data.iloc[:3].assign(year=[0, 77, 1])
    with pytest.raises(ValueError, match="'year' holds 77 in row 1"):
        fit.predict(new)
    assert_allclose(
        fit.predict(new, unseen="zero")[1],
        fit.predict(new.assign(year=0))[1] - fit._absorbed_factors[1].effects[0, 0],
    )
    with pytest.raises(ValueError, match="missing label in row 1"):
        fit.predict(new.assign(year=[0, None, 1]))
    with pytest.raises(ValueError, match="no column 'year'"):
        fit.predict(new.drop(columns="year"))
    predictions = fr.ols(formula, data=data, missing="drop").predict(new.assign(year=[0, None, 1]))
    assert_allclose(predictions, fit.predict(new.assign(year=[0, 0, 1])) * [1, np.nan, 1])


def test_any_form_of_rows():
    data, formula = make_table("balanced")
    fit = fr.ols(formula, data=data)
    expected = fit.predict(data)
    assert_allclose(fit.residuals(data), data.y - expected, atol=1e-12)
    for rows in (pl.from_pandas(data), pl.from_pandas(data).lazy(), data.astype({"worker": "category"})):
        assert_array_equal(fit.predict(rows), expected)
    for row in (data.iloc[0].to_dict(), data.iloc[0], data.iloc[:1].to_dict("records")):
        assert_array_equal(fit.predict(row), expected[:1])
    assert fit.predict(data.iloc[:0]).shape == fit.predict([]).shape == (0,)
    for absorb in (
        {"year": data.year, "worker": data.worker},
        [data.worker.to_numpy(), data.year.to_numpy()],
    ):
        assert_array_equal(fit.predict(data[["x"]], absorb=absorb), expected)
    with pytest.raises(ValueError, match="but the fit has"):
        fit.predict(data, absorb="year")
    with pytest.raises(ValueError, match="no absorbed effects"):
        fr.ols("y ~ x", data=data).predict(data, absorb="year")
    with pytest.raises(ValueError, match="predict_interval"):
        fit.predict_interval(data)


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning", "ignore::fastreg.SeparationWarning")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_saved_and_pickled_fits_are_equal(family, tmp_path):
    data = make_table("three factors")[0]
    data = data.assign(
        half=data.firm % 2 == 0, z=data.year**2, flag=data.index < 2, y=data.y * (data.index > 1)
    )
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.year, "D")
    fit = fr.glm("y ~ x + z + flag | worker + day:half", data=data, family=family, clusters="firm")
    fit.save(tmp_path / "fit")
    assert json.loads(zipfile.ZipFile(tmp_path / "fit").read("document.json"))["version"] == 2
    assert fit.get_fixed_effects()["day:half"].index.names == ["day", "half"]
    for copy in (fr.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        for name in ("params", "std_errors", "df_resid", "aic", "removed_row_count", "aliased", "separated"):
            assert_array_equal(getattr(copy, name), getattr(fit, name), name)
        assert_array_equal(copy.predict(data), fit.predict(data))
        for name, series in fit.get_fixed_effects().items():
            pd.testing.assert_series_equal(copy.get_fixed_effects()[name], series)
