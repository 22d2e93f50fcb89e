"""Each row's prediction and residual equal those of the single fit of its group or window."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from tests.batch.single_fits import fit_single, simulate_data
from tests.batch.test_nearly_perfect_fits import simulate_quartic

pytestmark = pytest.mark.filterwarnings(
    "ignore::fastreg.CollinearityWarning", "ignore::fastreg.SeparationWarning"
)


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    columns = {"firm": rng.choice(["b", "a", "c"], 600), "year": rng.choice([2021, 2020], 600)}
    columns |= {
        "x": rng.normal(size=600),
        "kind": rng.choice(["u", "v", "w"], 600),
        "size": rng.uniform(1, 2, 600),
    }
    return pd.DataFrame(columns).assign(y=lambda frame: 1 + rng.poisson(np.exp(1 + frame.x / 2)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"l2": 3.0},
        {"l1": 30.0, "family": "poisson"},
        {"family": "poisson"},
        {"family": "binomial", "link": "probit"},
        {"family": "gamma", "link": "log", "cov_type": "HC1"},
    ],
)
def test_groups_match_single_fits(options):
    X, y = simulate_data(900, family=options.get("family", "gaussian"))
    rng = np.random.default_rng(0)
    groups, weights, offset = rng.integers(3, size=900) * 7, rng.uniform(0.5, 2, 900), rng.normal(0, 0.1, 900)
    fits = fr.grouped(X, y, groups, weights=weights, offset=offset, **options)
    rows = groups == 7
    fit = fit_single(X, y, rows, weights=weights, offset=offset, **options)
    for method in ("predict", "predict_linear"):
        actual = getattr(fits, method)(sparse.csr_array(X), groups=groups, offset=offset)
        assert_allclose(actual[rows], getattr(fit, method)(X[rows], offset=offset[rows]), 1e-6, 1e-7)
    for kind in ("pearson", "deviance"):
        expected = fit.residuals(X[rows], y[rows], kind=kind, weights=weights[rows], offset=offset[rows])
        actual = fits.residuals(X, y, groups=groups, kind=kind, weights=weights, offset=offset)
        assert_allclose(actual[rows], expected, 1e-6, 1e-7)
    with pytest.raises(ValueError, match="made with weights"):
        fits.residuals(X, y, groups=groups, kind="pearson", offset=offset)
    with pytest.raises(ValueError, match="made with an offset"):
        fits.predict(X, groups=groups)


def test_formulas_read_their_keys_outcome_and_offset_from_any_table(panel):
    formula = "log(y) ~ center(x) * C(kind, Sum) + offset(log(size))"
    fits = fr.grouped(formula, data=panel.set_index("firm"), groups=["firm", "year"])
    rows = panel[(panel.firm == "c") & (panel.year == 2020)]
    expected = fr.ols(formula, data=rows).residuals(rows)
    assert_allclose(fits.residuals(panel)[rows.index], expected, atol=1e-12)
    assert_allclose(fits.residuals(pl.from_pandas(rows.astype({"year": float}))), expected, atol=1e-12)
    keys = {"year": rows.year, "firm": rows.firm}
    assert_allclose(fits.residuals(rows.drop(columns="firm"), groups=keys), expected, atol=1e-12)
    assert_allclose(fits.predict(rows.iloc[0].to_dict()), fits.predict(rows)[:1])
    assert fits.predict(panel[:0]).shape == (0,)


def test_unseen_groups_and_missing_values(panel):
    fits = fr.grouped("y ~ x", data=panel, groups="firm")
    new = {"firm": ["a", "z", "b"], "x": [1, 1, 1]}
    with pytest.raises(ValueError, match="row 1 is in the group 'z'"):
        fits.predict(new)
    assert_allclose(
        fits.predict(new, unseen_groups="nan"), [fits.params[0].sum(), np.nan, fits.params[1].sum()]
    )
    with pytest.raises(ValueError, match="holds numbers"):
        fits.predict({"firm": 1, "x": 1.0}, unseen_groups="nan")
    with pytest.raises(TypeError, match="groups is missing"):
        fits.predict(np.ones(3))
    for incomplete in ({"firm": ["a", None], "x": [1, 1]}, {"firm": "a", "x": [1, np.nan]}):
        with pytest.raises(ValueError, match="row 1"):
            fits.predict(incomplete)
        values = fr.grouped("y ~ x", data=panel, groups="firm", missing="drop").predict(incomplete)
        assert_allclose(values, [fits.params[0].sum(), np.nan])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_only_rows_that_violate_a_dependency_are_nan(panel, family):
    data = panel[(panel.firm != "a") | (panel.kind != "u")].assign(z=lambda frame: frame.x / 3 + frame.year)
    formula = "y ~ x + kind + year + z"
    fits = fr.grouped(formula, data=data, groups=["firm", "year"], family=family)
    rows = data[(data.firm == "a") & (data.year == 2020)]
    fit = fr.glm(formula, data=rows, family=family)
    assert_allclose(fits.predict(rows), fit.predict(rows), 1e-7)
    assert np.isnan(fits.predict(rows.assign(kind="u"))).all()
    assert np.isnan(fits.predict(rows.assign(z=rows.z + 1e-3))).all()
    assert_allclose(fits.predict(rows.assign(z=0), unseen="zero"), fit.predict(rows), 1e-7)


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "HC0"}, {"start": np.zeros(4)}, {"clusters": ["year", "size"]}]
)
def test_separated_groups_predict_limits_and_failed_groups_nan(panel, options):
    data = panel.assign(y=(panel.y > 3) & ((panel.firm != "a") | (panel.kind != "u")) & (panel.firm != "c"))
    fits = fr.grouped("y ~ x + kind", data=data, groups="firm", family="binomial", **options)
    predictions, rows = fits.predict(data), data[data.firm == "a"]
    assert fits.status.tolist() == ["separated", "ok", "separated"]
    assert_allclose(predictions[rows.index], fr.logistic("y ~ x + kind", data=rows).predict(rows), 1e-6)
    assert (predictions[rows.index][rows.kind == "u"] == 0).all() and np.isnan(
        predictions[data.firm == "c"]
    ).all()


@pytest.mark.parametrize(("width", "n_targets"), [(2, 1), (13, 2), (1, 40)])
def test_timestamps_keep_their_digits(width, n_targets):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, width))).rename(columns=str)
    frame["0"] = 1_700_000_000_000_000_000 + 7 * np.arange(400)
    Y = np.arange(400)[:, None] + rng.normal(size=(400, n_targets))
    expected = fr.ols(frame[200:399], Y[200:399]).predict(frame[399:])[0]
    assert_allclose(fr.rolling(frame, Y, 199).predict(frame, lag=1)[-1], expected, 1e-11)
    groups = np.arange(400) // 200
    expected = fr.ols(frame[200:], Y[200:]).residuals(frame[200:], Y[200:])
    assert_allclose(
        fr.grouped(frame, Y, groups).residuals(frame, Y, groups=groups)[200:], expected, atol=1e-10
    )


def test_fits_of_the_fallback_solver_predict():
    X, y = simulate_quartic()
    assert_allclose(fr.grouped(X, y, np.arange(60) % 2).predict(X, groups=np.arange(60) % 2), y, atol=1e-6)
    assert_allclose(fr.rolling(X, y, 30).predict(X)[29:], y[29:], atol=1e-6)


@pytest.mark.parametrize("lag", [0, 1, 3, 10**30])
def test_windows_match_single_fits_of_earlier_rows(panel, lag):
    fits = fr.rolling("y ~ x + kind", data=panel, window=30, groups=["firm", "year"])
    rows = panel[(panel.firm == "b") & (panel.year == 2021)]
    predictions = fits.predict(panel, lag=lag)[rows.index]
    assert np.isnan(predictions[: 29 + lag]).all()
    for i in range(29 + lag, len(rows), 9):
        fit = fr.ols("y ~ x + kind", data=rows[i - lag - 29 : i - lag + 1])
        assert_allclose(predictions[i], fit.predict(rows[i : i + 1]))
    assert_array_equal(fits.residuals(panel, lag=lag)[rows.index], rows.y - predictions)


@pytest.mark.parametrize("options", [{"window": 9, "time": np.arange(600) // 20}, {"halflife": 8}])
def test_a_forecast_ignores_its_own_outcome_and_later_rows(panel, options):
    changed = panel.assign(y=panel.y.where(panel.index < 310, -5), x=panel.x.where(panel.index <= 310, 9))
    first, second = (
        fr.rolling("y ~ x + lag(y)", data=data, groups="firm", missing="drop", **options).predict(data, lag=1)
        for data in (panel, changed)
    )
    assert np.isfinite(first[100:]).all()
    assert_allclose(first[:311], second[:311], 1e-9)


@pytest.mark.parametrize("term", ["lag(x)", "x.diff()", "x.cumsum()", "center(lag(x))"])
def test_lags_stay_within_groups(panel, term):
    fits = fr.grouped(f"y ~ {term}", data=panel, groups="firm", missing="drop")
    squares = pd.Series(fits.residuals(panel) ** 2).groupby(panel.firm).sum()
    assert_allclose(squares, fits.deviance)


@pytest.mark.parametrize("term", ["I(x - x.iloc[0])", "I(lag(x) - x.mean())"])
def test_a_lag_with_an_aggregate_does_not_predict(panel, term):
    with pytest.raises(ValueError, match="compute it as a column"):
        fr.grouped(f"y ~ {term}", data=panel, groups="firm", missing="drop").predict(panel)


def test_a_level_that_the_window_lacks_has_no_forecast():
    data = pd.DataFrame({"kind": list("aaaabab"), "y": [1.0, 2, 3, 4, 9, 6, 7]})
    fits = fr.rolling("y ~ kind", data=data, window=3)
    assert_allclose(fits.predict(data, lag=1), [np.nan, np.nan, np.nan, 2, np.nan, 3.5, 9])


def test_windows_reject_other_rows(panel):
    fits = fr.rolling("y ~ x", data=panel, window=30, groups="firm")
    for data, message in [
        (panel[:-1], "599 rows, but there are 600 windows"),
        (panel[::-1], "index of X differs"),
        (panel[::-1].reset_index(drop=True), "groups of the rows of X differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            fits.predict(data)
    with pytest.raises(ValueError, match="lag must be at least 0"):
        fits.predict(panel, lag=-1)
    assert_array_equal(fits.predict(panel.x.to_numpy(), lag=1), fits.predict(panel, lag=1))


def test_a_formula_that_cannot_be_pickled_loses_only_its_predictions(panel):
    def square(x):
        return x * x

    fits = fr.grouped("y ~ square(x)", data=panel, groups="firm")
    restored = pickle.loads(pickle.dumps(fits))
    assert_array_equal(restored.params, fits.params)
    with pytest.raises(ValueError, match="cannot be pickled"):
        restored.predict(panel)
