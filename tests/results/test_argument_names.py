"""A fit stores its formula and the names of its outcome, weights and offset."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, log_time = rng.normal(size=(2, 60))
    count = 1 + rng.poisson(np.exp(x + log_time))
    return pd.DataFrame({"x": x, "log_time": log_time, "count": count, "w": rng.uniform(1, 3, 60)})


def reload_json(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    return fr.load(tmp_path / "fit.json")


@pytest.mark.parametrize(
    "reload", [lambda fit, _: fit, reload_json, lambda fit, _: pickle.loads(pickle.dumps(fit))]
)
def test_residuals_and_predictions_use_the_stored_names(data, reload, tmp_path):
    fit = fr.glm("count ~ x", data=data, family="poisson", weights="w", offset="log_time")
    fit = reload(fit, tmp_path)
    mean = np.exp(fit.params[0] + fit.params[1] * data.x + data.log_time)
    assert fit.formula == "count ~ x"
    assert_allclose(fit.predict(data), mean)
    assert_allclose(fit.predict(data.iloc[0].to_dict()), mean[:1])
    assert_allclose(fit.predict(data, offset=0), mean / np.exp(data.log_time))
    assert_allclose(fit.residuals(data), data["count"] - mean)
    assert_allclose(fit.residuals(data, kind="pearson"), (data["count"] - mean) * np.sqrt(data.w / mean))
    assert_array_equal(fit.predict_interval(data), fit.predict_interval(data, offset="log_time"))


@pytest.mark.parametrize(
    ("X", "y"),
    [("log(count) ~ x", None), ("count + log(w) ~ x", None), (["x"], "count"), ("x", ["count", "w"])],
)
def test_the_outcome_is_read_from_the_table(data, X, y):
    fit = fr.ols(X, y, data=data)
    assert fit.formula == (X if isinstance(X, str) else None)
    assert_array_equal(fit.residuals(data), fit.residuals(data, list(fit.target_names)))


def test_the_name_of_a_series_is_not_a_column_name(data):
    fit = fr.ols(["x"], np.log(data["count"]), data=data)
    with pytest.raises(TypeError, match="y is None"):
        fit.residuals(data)


def test_an_array_cannot_supply_a_named_offset(data):
    fit = fr.ols("count ~ x", data=data, offset="log_time")
    for X in (np.ones((2, 1)), data[["x"]]):
        with pytest.raises(ValueError, match=r"offset is None.*'log_time'"):
            fit.predict(X)
