"""The result of `fit_path`: its fits, tables, files and plots, and the validation of its options."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg import plot
from fastreg._serialization.json_file import compute_checksum
from tests.streaming.support import make_shop_frame

FRAME = make_shop_frame()
GLMNET = json.loads((Path(__file__).parents[1] / "reference" / "path_reference.json").read_text())


@pytest.fixture(scope="module")
def path():
    options = {"offset": "o", "penalty_factors": {"shop": 0.5}, "bounds": (-0.1, np.inf), "l1_ratio": 0.8}
    return fr.fit_path("count ~ x + z + shop", data=FRAME, family="poisson", cv=4, penalties=20, **options)


@pytest.mark.parametrize("case", GLMNET["cases"], ids=lambda case: case["name"])
def test_paths_agree_with_glmnet(case):
    data, options = GLMNET["data"], case["options"]
    options |= {name: data[name] for name in ("weights", "offset") if name in options}
    path = fr.fit_path(
        np.array(data["X"]), data[case["outcome"]], cv=data["folds"], penalties=12, min_ratio=0.01, **options
    )
    assert_allclose(path.penalties, case["penalties"], rtol=1e-6)
    assert_allclose(path.params, case["params"], rtol=1e-4, atol=2e-6)
    assert_allclose(path.cv_mean, case["cv_mean"], rtol=1e-5)
    assert_allclose(path.cv_std_error, case["cv_std_error"], rtol=1e-4)
    assert (path.best_index, path.one_se_index) == (case["best_index"], case["one_se_index"])


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("hit", "binomial"), ("cost", "gamma")])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("terms", ["x + z + shop", "z + town:shop:size + town:C(w):shop"])
def test_get_fit_equals_the_single_fit(outcome, family, intercept, terms):
    options = {"data": FRAME, "family": family, "weights": "z", "intercept": intercept}
    path = fr.fit_path(f"{outcome} ~ {terms}", l1_ratio=0.5, penalties=8, min_ratio=0.1, **options)
    fit, strength = path.get_fit(-2), path.penalties[-2] / 2
    expected = fr.glm(f"{outcome} ~ {terms}", l1=strength, l2=strength, standardize=True, **options)
    assert fit.names == expected.names == path.names and not fit.has_errors
    assert_array_equal(fit.params, path.params[-2])
    assert_allclose(fit.predict(FRAME), expected.predict(FRAME), rtol=1e-4, atol=1e-6)
    for name in ("l1", "l2", "deviance", "null_deviance", "loglik", "n_obs", "rank", "dispersion"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-5, err_msg=name)
    assert "l1" in str(fit.summary()).lower()


def test_get_fit_by_rule(path):
    assert_array_equal(path.get_fit("best").params, path.params[path.cv_mean.argmin()])
    assert_array_equal(path.get_fit("one_se").params, path.params[path.one_se_index])
    with pytest.raises(IndexError, match="index=20 is out of range"):
        path.get_fit(20)
    with pytest.raises(ValueError, match="'best' or 'one_se', not 'min'"):
        path.get_fit("min")
    with pytest.raises(TypeError, match=r"not 0\.5"):
        path.get_fit(0.5)
    with pytest.raises(ValueError, match="cv=None"):
        fr.fit_path("y ~ x", data=FRAME).get_fit("best")


def test_to_frame(path):
    frame = path.to_frame()
    assert list(frame) == [
        "penalty",
        "nonzero_count",
        "deviance",
        "kkt_violation",
        "cv_mean",
        "cv_std_error",
        *path.names,
    ]
    assert_array_equal(frame[list(path.names)], path.params)
    assert not path.params.flags.writeable and not path.penalties.flags.writeable


@pytest.mark.parametrize("has_cv", [True, False])
def test_files_and_pickles_restore_the_path(path, has_cv, tmp_path):
    if not has_cv:
        path = fr.fit_path("y ~ x + shop", data=FRAME, penalties=[1e6])
    path.save(tmp_path / "path.json")
    for restored in (fr.load(tmp_path / "path.json"), pickle.loads(pickle.dumps(path))):
        assert repr(restored) == repr(path) and restored.to_frame().equals(path.to_frame())
        assert_array_equal(restored.get_fit(-1).predict(FRAME), path.get_fit(-1).predict(FRAME))
        assert str(restored.get_fit(-1).summary()) == str(path.get_fit(-1).summary())


@pytest.mark.parametrize(
    ("field", "value"), [("nonzero_indices", [10**6]), ("penalties", []), ("l1_ratio", 2), ("deviance", [1])]
)
def test_an_invalid_field_is_reported(path, field, value, tmp_path):
    path.save(file := tmp_path / "path.json")
    document = json.loads(file.read_text())
    document["content"]["path"][field] = value
    file.write_text(json.dumps(document | {"sha256": compute_checksum(document["content"])}))
    with pytest.raises(ValueError, match=field):
        fr.load(file)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"l1_ratio": 1.5}, ValueError, "l1_ratio must be from 0 to 1"),
        ({"penalties": [1, 2]}, ValueError, "1 is followed by 2"),
        ({"penalties": [1, np.nan]}, ValueError, "finite"),
        ({"penalties": 0.5}, TypeError, "penalties, unless it is a sequence, must be an integer"),
        ({"penalties": []}, TypeError, "at least one"),
        ({"penalties": [1], "min_ratio": 0.1}, ValueError, "only to a grid"),
        ({"min_ratio": 1}, ValueError, "below 1"),
        ({"cv": 1}, ValueError, "cv must be at least 2"),
        ({"cv": True}, TypeError, "cv must be an integer"),
        ({"cv": 241}, ValueError, "cv=241 is more than the number of rows"),
        ({"cv": [1, 2]}, ValueError, "^cv has 2 rows"),
        ({"cv": np.ones(240)}, ValueError, "at least 2 folds"),
        ({"cv": np.r_[np.nan, np.arange(239) % 2]}, ValueError, "^cv"),
        ({"cv": ["shop", "town"]}, ValueError, "cv must be one column"),
        ({"seed": -1}, ValueError, "seed"),
        ({"y": ["y", "z"]}, ValueError, "y has 2 columns"),
    ],
)
def test_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        fr.fit_path(["x"], **{"y": "y", "data": FRAME} | options)


def test_plots_show_the_path_and_the_choices(path):
    axes = plot.draw_path(path, ax=Figure().subplots())
    first = path.names.index(axes.get_legend().get_texts()[0].get_text())
    assert path.params[1, first] != 0
    assert_array_equal(axes.lines[0].get_xydata(), np.c_[path.penalties, path.params[:, first]])
    axes = plot.draw_cv_curve(path, ax=Figure().subplots())
    curve, best, one_se = axes.lines
    assert_array_equal(curve.get_ydata(), path.cv_mean)
    assert (best.get_xdata()[0], one_se.get_xdata()[0]) == tuple(
        path.penalties[[path.best_index, path.one_se_index]]
    )
    for penalties in ([10, 1, 0], [1e9]):
        plot.draw_path(fr.fit_path("y ~ x + town", data=FRAME, penalties=penalties), ax=Figure().subplots())
