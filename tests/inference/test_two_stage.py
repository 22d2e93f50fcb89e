"""Two-stage least squares, against its definition in 80-digit arithmetic."""

import json
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from fastreg._inference import two_stage_fit
from tests.support.oracles import assert_least_squares
from tests.support.sandwich_oracles import fit_sandwich

FORMULA = "y ~ x | d + e ~ a + b + c"
COVARIANCES = [
    *({"cov_type": name} for name in ("classical", "HC0", "HC1", "HC2", "HC3")),
    {"clusters": ["firm"]},
    {"clusters": ["firm", "year"]},
    {"cov_type": "HAC", "time": "year", "max_lag": 2},
]


def make_data(seed, n_rows=120, strength=1.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n_rows, 7)), columns=[*"xabcuvt"])
    noise = data[["u", "v"]].to_numpy()
    if strength < 1:
        basis = np.linalg.qr(np.c_[np.ones(n_rows), data[[*"xabc"]]]).Q
        noise = noise - basis @ (basis.T @ noise)
    data["d"] = strength * (data.a + data.b) + data.x + noise[:, 0]
    data["e"] = data.c - data.b + noise[:, 1]
    data["y"] = 1 + data.x + 2 * data.d - data.e + noise[:, 0] + data.t * (1 + data.a**2 / 4)
    firm, year = rng.integers(30, size=(2, n_rows))
    return data.assign(firm=firm, year=year, w=rng.uniform(0.5, 2, n_rows), g=rng.choice(list("pqr"), n_rows))


def fit_reference(data, options, weights=None, intercept=True):
    oracle_options = dict(options)
    if "clusters" in options:
        oracle_options["clusters"] = [data[name].tolist() for name in options["clusters"]]
    if "time" in options:
        oracle_options["time"] = data.year.tolist()
    R, W = (np.c_[np.ones((len(data), int(intercept))), data[list(names)]] for names in ("xde", "xabc"))
    return fit_sandwich(R, data.y, W, weights, **oracle_options)


def assert_matches_reference(data, options, weights=None, intercept=True):
    fit = fr.ols(FORMULA, data=data, weights=weights, intercept=intercept, **options)
    expected = fit_reference(data, options, weights, intercept)
    assert_least_squares(fit.params, fit.std_errors, expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=2e-9)
    return fit, expected


@pytest.mark.parametrize("tries_float64", [False, True])
@pytest.mark.parametrize("seed", range(len(COVARIANCES)))
def test_estimates_and_tests(seed, tries_float64, monkeypatch):
    monkeypatch.setattr(two_stage_fit, "_MAX_DIRECT_PRODUCTS", 0 if tries_float64 else np.inf)
    data, options = make_data(seed), COVARIANCES[seed]
    weights, intercept = (data.w if (seed + tries_float64) % 2 else None), seed != 2
    fit, expected = assert_matches_reference(data, options, weights, intercept)
    test = fit.test_overidentification()
    assert (test.method, test.df) == ("Hansen" if seed else "Sargan", 1)
    assert_allclose(test.statistic, expected.overidentification, rtol=1e-8)
    for name in "de":
        first_stage = fr.ols(
            f"{name} ~ x + a + b + c", data=data, weights=weights, intercept=intercept, **options
        )
        assert_allclose(fit.first_stage_f[name], first_stage.test_hypothesis([*"abc"]).statistic, rtol=1e-8)
    assert_allclose(fit.f_statistic, fit.test_hypothesis([*"xde"]).statistic, rtol=1e-9)


@pytest.mark.parametrize("difficulty", ["weak", "collinear", "offsets", "tiny residuals", "outlier"])
@pytest.mark.parametrize("index", [0, 2, 5, 6, 7])
def test_difficult_data(index, difficulty, monkeypatch):
    monkeypatch.setattr(two_stage_fit, "_MAX_DIRECT_PRODUCTS", 0)
    data = make_data(index, 80, 1e-7 if difficulty == "weak" else 1)
    if difficulty == "collinear":
        data["b"], data["e"] = data.a + 1e-7 * data.b, data.d + 1e-6 * data.e
    elif difficulty == "offsets":
        data = data.assign(x=data.x + 1e9, d=1e-9 * data.d + 1e-4, a=1e8 * data.a, y=data.y + 1e7)
    elif difficulty == "tiny residuals":
        data["y"] = data.x + 2 * data.d - data.e + 1e-12 * data.t
    elif difficulty == "outlier":
        data.loc[3, "y"] = 1e7
    assert_matches_reference(data, COVARIANCES[index])


def test_categorical_and_transformed_terms():
    data = make_data(1, 300).assign(h=lambda data: np.where(data.d > 0, "high", "low"))
    fit = fr.ols("y ~ 0 + x | h + I(e ** 2) ~ g + g:c + I(c ** 2) + x", data=data, cov_type="HC1")
    assert fit.names == ("x", "h[high]", "h[low]", "I(e ** 2)")
    dummies = pd.get_dummies(data.g).to_numpy(float)
    R = np.c_[data.x, data.h == "high", data.h == "low", data.e**2]
    W = np.c_[data.x, dummies, dummies * data[["c"]].to_numpy(), data.c**2]
    assert_least_squares(fit.params, fit.std_errors, fit_sandwich(R, data.y, W, cov_type="HC1"))
    assert_allclose(fit.predict(data[["x", "h", "e"]]), R @ fit.params)
    assert_allclose(fit.residuals(data), data.y - R @ fit.params)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"clusters": ["firm", "year"]}])
def test_many_exogenous_levels_offsets_and_targets(options):
    data = make_data(2, 4000)
    fit, serial_fit = (
        fr.ols("y + t ~ C(firm) | d ~ a + b", data=data, offset="x", threads=n, **options) for n in (2, 1)
    )
    assert_array_equal(fit.std_errors, serial_fit.std_errors)
    dummies = pd.get_dummies(data.firm, drop_first=True).to_numpy(float)
    options = {key: data[value] if key == "clusters" else value for key, value in options.items()}
    expected = fr.ols(dummies, data.t - data.x, endogenous=data.d, instruments=data[["a", "b"]], **options)
    assert_allclose(fit.std_errors[:, 1], expected.std_errors, rtol=1e-9)
    assert_allclose(fit.first_stage_f["d"], expected.first_stage_f["d"], rtol=1e-8)
    assert_allclose(
        fit.test_overidentification(target="t").p_value, expected.test_overidentification().p_value
    )


@pytest.mark.parametrize("options", [COVARIANCES[0], COVARIANCES[6], COVARIANCES[7]])
def test_input_types_and_storage(options, tmp_path):
    data = make_data(3)
    data.loc[5, "b"] = np.nan
    expected = fr.ols("y ~ x + g | d ~ a + np.exp(b)", data=data.dropna(), **options)
    expected.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["version"] == 2
    fits = [fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(expected))]
    options = options | {"missing": "drop"}
    chunks = fr.Chunks(lambda: (chunk for _, chunk in data.groupby("g")))
    for source in (data, chunks, pl.from_pandas(data).lazy(), dd.from_pandas(data, npartitions=3)):
        fits.append(fr.ols("y ~ x + g | d ~ a + np.exp(b)", data=source, **options))
    fits.append(fr.ols(["x", "g"], "y", data=data, endogenous="d", instruments=["a", "np.exp(b)"], **options))
    fits.append(
        fr.ols("y ~ x + g", data=data, endogenous="d", instruments=np.c_[data.a, np.exp(data.b)], **options)
    )
    for fit in fits:
        assert fit.names == expected.names
        assert_allclose(fit.p_values, expected.p_values, rtol=1e-8)
        assert_allclose(fit.first_stage_f["d"], expected.first_stage_f["d"])
        assert_allclose(fit.test_overidentification().statistic, expected.test_overidentification().statistic)
        assert_allclose(fit.predict_interval(data[:3]), expected.predict_interval(data[:3]))


def test_arrays():
    data = make_data(4)
    X, D, Z, y = (data[list(names)].to_numpy() for names in ("x", "de", "abc", "y"))
    expected = fr.ols("y ~ . | d + e ~ a + b + c", data=data[[*"yxdeabc"]])
    for convert in (np.asarray, lambda array: da.from_array(array, chunks={0: 50})):
        fit = fr.ols(convert(X), convert(y[:, 0]), endogenous=convert(D), instruments=convert(Z))
        assert fit.names == ("Intercept", "x0", "d0", "d1")
        assert_allclose(fit.std_errors, expected.std_errors)
        assert_allclose(fit.predict(np.c_[X, D]), expected.predict(data))


def test_frequency_weights_repeat_rows():
    data = make_data(5).eval("count = firm % 4")
    for options in COVARIANCES[:6]:
        fit = fr.ols(FORMULA, data=data, weights="count", weight_kind="frequency", **options)
        expected = fr.ols(FORMULA, data=data.loc[data.index.repeat(data["count"])], **options)
        assert_allclose(fit.std_errors, expected.std_errors)
        assert_allclose(fit.first_stage_f["d"], expected.first_stage_f["d"])
        assert_allclose(fit.test_overidentification().statistic, expected.test_overidentification().statistic)


def test_redundant_columns():
    data = make_data(6).eval("total = a + b")
    expected = fr.ols(FORMULA, data=data, cov_type="HC1")
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols("y ~ x + I(2 * x) | d + e + I(d - x) ~ a + b + total + c", data=data, cov_type="HC1")
    assert fit.aliased == ("I(2 * x)", "I(d - x)")
    assert_allclose(fit.std_errors[[0, 1, 3, 4]], expected.std_errors)
    assert_allclose(fit.test_overidentification().p_value, expected.test_overidentification().p_value)
    assert_allclose(fit.predict(data), expected.predict(data))
    assert fr.ols("y ~ x | total ~ a + b", data=data).first_stage_f == {"total": np.inf}


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | d + e ~ a", "not identified: it has 2 endogenous columns, but 1 instrument "),
        ("y ~ x | d ~ I(2 * x)", "not identified"),
        ("y ~ x | d ~ x", "not identified"),
        ("y ~ x | d ~ a + b", "not identified: the instruments predict nothing of 'd'"),
        ("y ~ x + d | d ~ a", "also exogenous"),
        ("y ~ x | d ~ d + a", "also endogenous"),
        ("y ~ x | d ~ y", "also the outcome"),
        ("y ~ x | d ~ absent", "no column 'absent'"),
    ],
)
def test_invalid_models(formula, message):
    with pytest.raises(ValueError, match=message):
        fr.ols(formula, data=make_data(7, strength=0))


def test_unsupported_combinations():
    data = make_data(8)
    fit = fr.ols("y ~ x | d ~ a", data=data)
    for call, message in [
        (lambda: fr.ols(FORMULA, data=data, l2=1), "penalty"),
        (lambda: fr.glm(FORMULA, data=data, family="poisson"), "need least squares"),
        (lambda: fr.ols("y ~ x", data=data, endogenous="d"), "instruments is None"),
        (lambda: fr.ols(sparse.eye(120), data.y, endogenous=data.d, instruments=data.a), "sparse"),
        (lambda: fr.ols(data[["x"]], data.y, endogenous=data.d[::-1], instruments=data.a), "index"),
        (lambda: fr.grouped(FORMULA, data=data, groups="g"), "only ols"),
        (lambda: fr.glm(FORMULA, data=data, family="gaussian", dispersion=2), "dispersion=2"),
        (lambda: fr.ols(data.x, data.y, endogenous=[1, 2], instruments=data.a), "endogenous has 2 rows"),
        (lambda: fr.ols(FORMULA, data=data.eval("y = y / 1e100\na = a / 1e90"), cov_type="HC1"), "underflow"),
        (fit.test_overidentification, "exactly identified"),
        (lambda: fit.compute_influence(data), "instruments"),
        (lambda: fr.compare_fits(fr.ols("y ~ x", data=data), fit), "instruments"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
@pytest.mark.parametrize("n_rows", [300, 9000])
@pytest.mark.parametrize("options", [COVARIANCES[0], COVARIANCES[2], COVARIANCES[7]])
def test_absorbed_effects_equal_dummies(options, n_rows, tmp_path):
    data = make_data(9, n_rows).eval("size = firm ** 2")
    options = options | {"weights": "w"}
    expected = fr.ols("y ~ C(firm) + g + x | d + e ~ a + b + c", data=data, **options)
    for source in (data, fr.Chunks(lambda: [data[:100], data[100:]])):
        for formula in (
            "y ~ x | firm + g | d + e ~ a + b + c",
            "y ~ size + x | firm + g | d + e ~ a + I(size + 1) + b + c",
        ):
            fit = fr.ols(formula, data=source, **options)
            assert_allclose(fit.params[-3:], expected.params[-3:], rtol=1e-10)
            assert_allclose(fit.std_errors[-3:], expected.std_errors[-3:], rtol=1e-9)
            assert fit.first_stage_f == pytest.approx(expected.first_stage_f, rel=1e-8)
            assert_allclose(fit.predict(data), expected.predict(data), atol=1e-8)
            assert_allclose([fit.r2, fit.sigma], [expected.r2, expected.sigma])
    with pytest.raises(ValueError, match="not identified"):
        fr.ols("y ~ x | firm | d ~ size", data=data)
