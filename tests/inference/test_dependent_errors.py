"""Multi-way clusters, Newey-West and Driscoll-Kraay, against their definitions."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._inference.hac import compute_default_max_lag
from tests.support.oracles import assert_least_squares
from tests.support.sandwich_oracles import compute_sandwich, fit_sandwich, sum_meat

OPTIONS = [
    {"clusters": ["firm", "year"]},
    {"clusters": ["firm", "year", "region"]},
    {"cov_type": "HAC", "time": "year", "max_lag": 2},
]


def make_panel(seed, n_rows=150, n_firms=12, n_years=7):
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(n_firms, size=n_rows), 2000 + 2 * rng.integers(n_years, size=n_rows)
    panel = pd.DataFrame({"firm": firm, "year": year, "region": rng.choice(list("abcde"), n_rows)})
    panel["x"], panel["z"] = rng.normal(size=(2, n_rows)) + np.sin(firm)
    panel["y"] = panel.x + rng.normal(size=n_rows) + seed % 2 * np.cos(year)
    return panel.assign(w=rng.uniform(0.5, 2, n_rows), count=rng.poisson(np.exp(panel.x / 2)))


def get_oracle_options(panel, options):
    if "clusters" in options:
        return {"clusters": [panel[name].tolist() for name in options["clusters"]]}
    time = panel[options["time"]].tolist() if "time" in options else range(len(panel))
    return {"time": time, "max_lag": options["max_lag"]}


def fit_reference(panel, columns, options, weights=None):
    X = np.c_[np.ones(len(panel)), panel[columns]]
    return fit_sandwich(X, panel.y, None, weights, "HC1", **get_oracle_options(panel, options))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", [*OPTIONS, *({"cov_type": "HAC", "max_lag": lag} for lag in (0, 5, 400))])
def test_least_squares(options, seed):
    panel = make_panel(seed, 60 if options.get("max_lag") == 400 else 150)
    if seed >= 4:
        panel["z"] = panel.x + 1e-7 * panel.z + 1e4
    if seed == 3:
        panel.loc[5, "y"] = 1e7
    weights = panel.w if seed % 3 == 1 else None
    fit = fr.ols("y ~ x + z", data=panel, weights=weights, **options)
    assert_least_squares(fit.params, fit.std_errors, fit_reference(panel, ["x", "z"], options, weights))


def test_negative_eigenvalues_are_clipped_in_any_units():
    panel = make_panel(0, n_firms=4, n_years=3)
    X = np.c_[np.ones(150), panel[["x", "z", "w"]]]
    fit = fr.ols("y ~ x + z + w", data=panel, clusters=["firm", "year"])
    scores = X * fit.residuals(panel)[:, None]
    assert np.linalg.eigvalsh(sum_meat(scores, [panel.firm, panel.year])[0])[0] < 0
    assert_allclose(fit.cov, fit_reference(panel, ["x", "z", "w"], OPTIONS[0]).cov, rtol=1e-9)
    rescaled = fr.ols("y ~ I(1e6 * x) + z + w", data=panel, clusters=["firm", "year"])
    assert_allclose(rescaled.std_errors * [1, 1e6, 1, 1], fit.std_errors, rtol=1e-9)
    assert (fit.test_df, fit.cluster_counts) == (2, {"firm": 4, "year": 3})


@pytest.mark.parametrize("options", OPTIONS)
def test_poisson(options):
    panel = make_panel(1)
    fit = fr.glm("count ~ x + z", data=panel, family="poisson", **options)
    X, mean = np.c_[np.ones(150), panel[["x", "z"]]], fit.predict(panel)
    meat, count = sum_meat((X.T * (panel["count"].to_numpy() - mean)).T, **get_oracle_options(panel, options))
    expected = count / (count - 1) * 149 / 147 * compute_sandwich((X.T * mean) @ X, meat)
    assert_allclose(fit.std_errors, np.sqrt(np.diag(expected)), rtol=1e-7)
    assert fit.test_df == count - 1


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("layout", ["dense", "categories", "ill-conditioned"])
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], {"cov_type": "HAC", "max_lag": 9}])
def test_many_levels(options, layout, is_sorted, monkeypatch):
    monkeypatch.setattr("fastreg._inference.keyed_scores._MAX_BUFFERED_SCORES", 100)
    monkeypatch.setattr("fastreg._inference.keyed_scores._MAX_STORED_SCORES", 100)
    panel = make_panel(2, 9000, 300, 4000)
    panel = panel.sort_values(["year", "firm"]) if is_sorted else panel
    panel["w"] *= panel.x < 2
    panel["z"] = panel.x + 1e-3 * panel.z if layout == "ill-conditioned" else panel.z
    formula = "y ~ x + z" + " + C(firm % 20)" * (layout == "categories")
    fit, serial_fit = (fr.ols(formula, data=panel, weights="w", threads=n, **options) for n in (2, 1))
    assert_array_equal(fit.std_errors, serial_fit.std_errors)
    panel = panel[panel.w > 0]
    X = np.c_[np.ones(len(panel)), panel[["x", "z"]]]
    if layout == "categories":
        X = np.c_[X, pd.get_dummies(panel.firm % 20, drop_first=True)].astype(float)
    Q, R = np.linalg.qr(X * np.sqrt(panel.w.to_numpy())[:, None])
    scores = Q * (np.sqrt(panel.w) * fit.residuals(panel)).to_numpy()[:, None]
    meat, count = sum_meat(scores, **get_oracle_options(panel, options))
    eigenvalues, eigenvectors = np.linalg.eigh(meat)
    variances = np.linalg.solve(R, eigenvectors) ** 2 @ np.maximum(eigenvalues, 0)
    scale = count / (count - 1) * (len(X) - 1) / (len(X) - X.shape[1])
    assert_allclose(fit.std_errors, np.sqrt(scale * variances), rtol=1e-9)


@pytest.mark.parametrize("options", OPTIONS)
def test_streams_dropped_rows_and_storage(options, tmp_path):
    panel = make_panel(3)
    panel["year"] = pd.to_datetime(panel.year.astype(str)).mask(panel.index == 7)
    expected = fr.ols("y ~ x + z", data=panel.dropna(), **options)
    expected.save(tmp_path / "fit.json")
    fits = [fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(expected))]
    for data in (panel, fr.Chunks(lambda: [panel[90:], panel[:90]]), dd.from_pandas(panel, npartitions=3)):
        fits.append(fr.ols("y ~ x + z", data=data, missing="drop", **options))
    for fit in fits:
        assert_allclose(fit.p_values, expected.p_values, rtol=1e-9)
        assert (fit.cluster_counts, fit.max_lag) == (expected.cluster_counts, expected.max_lag)


@pytest.mark.parametrize("options", OPTIONS)
def test_frequency_weights_repeat_rows(options):
    panel = make_panel(4).drop_duplicates(["firm", "year"])
    fit = fr.ols("y ~ x", data=panel, weights="count", weight_kind="frequency", **options)
    expected = fr.ols("y ~ x", data=panel.loc[panel.index.repeat(panel["count"])], **options)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=1e-10)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("options", [*OPTIONS, {"cov_type": "HAC"}])
def test_grouped(options, family):
    panel = make_panel(5, 400)
    panel["group"] = np.where(panel.index < 30, 9, panel.index % 3)
    panel.loc[:29, "year"] = 2000
    panel.loc[40:50, "x"] = np.nan
    options = options | {"family": family, "missing": "drop"}
    fits = fr.grouped("count ~ x + z", data=panel, groups="group", **options)
    for group in range(3):
        expected = fr.glm("count ~ x + z", data=panel[panel.group == group], **options)
        assert_allclose(fits.std_errors[group], expected.std_errors, rtol=1e-6)
        assert_allclose(fits.p_values[group], expected.p_values, rtol=1e-4)
    assert fits.status[3] == ("ok" if len(options) == 3 and "cov_type" in options else "too_few_rows")


def test_a_nested_key_changes_only_the_degrees_of_freedom():
    panel = make_panel(6).eval("industry = firm // 3")
    fit = fr.ols("y ~ x", data=panel, clusters=["firm", "industry"])
    assert_allclose(fit.cov, fr.ols("y ~ x", data=panel, clusters="industry").cov, rtol=1e-12)


def test_default_max_lag():
    assert list(map(compute_default_max_lag, [2, 99, 100, 51_199, 51_200, 10**6])) == [1, 3, 4, 15, 16, 30]
    assert fr.ols("y ~ x", data=make_panel(0), cov_type="HAC").max_lag == 4


def test_time_labels_must_have_a_chronological_order():
    panel = make_panel(7)
    names = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul"]
    index = (panel.year - 2000) // 2
    expected = fr.ols("y ~ x", data=panel, **OPTIONS[2]).std_errors
    panel = panel.assign(a=index // 3, b=index % 3)
    for time in (panel.year.astype(str) + "-Q1", pd.Categorical.from_codes(index, names), "a:b"):
        assert_allclose(fr.ols("y ~ x", data=panel, **OPTIONS[2] | {"time": time}).std_errors, expected)
    for time in (np.take(names, index), (index + 5).astype(str), "01/02/" + panel.year.astype(str)):
        with pytest.raises(ValueError, match="may not be chronological"):
            fr.ols("y ~ x", data=panel, cov_type="HAC", time=time)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HAC", "max_lag": -1}, "max_lag must be at least 0"),
        ({"cov_type": "HAC", "clusters": "firm"}, "cannot be combined"),
        ({"cov_type": "HAC", "time": np.zeros(150)}, "at least 2 periods"),
        ({"cov_type": "HAC", "weights": "count", "weight_kind": "frequency"}, "needs time"),
        ({"cov_type": "HAC", "data": fr.Chunks(list)}, "on a stream needs time"),
        ({"clusters": {"a": np.arange(150), "b": np.zeros(150)}}, "but 'b' has 1"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        fr.ols("y ~ x", **{"data": make_panel(0)} | options)
