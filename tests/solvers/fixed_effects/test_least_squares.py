"""Least squares with absorbed effects equals the dummy regression."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import splu

import fastreg as fr
from tests.support import oracles, panels


def make_problem(seed, structure, effect_scale=1.0):
    rng = np.random.default_rng(seed)
    factors = panels.make_factors(rng, structure)
    columns = effect_scale * panels.draw_effects(rng, factors, 3)
    columns += rng.normal(size=columns.shape)
    return rng, factors, columns[:, :2], columns @ [1, -2, 1]


def check_fit(fit, X, y, factors, rows=slice(None), **options):
    expected = panels.select_slopes(panels.fit_dummy_regression(X, y, factors, rows, **options), X.shape[1])
    is_kept = ~np.isnan(fit.params)
    oracles.assert_least_squares(fit.params[is_kept], fit.std_errors[is_kept], expected)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)
    return expected


@pytest.mark.parametrize("structure", panels.STRUCTURES)
@pytest.mark.parametrize("effect_scale", [1, 1e9])
def test_equals_dummy_regression(structure, effect_scale):
    rng, factors, X, y = make_problem(1, structure, effect_scale)
    options = {"weights": 10 ** rng.uniform(-3, 3, len(y)), "offset": effect_scale * rng.normal(size=len(y))}
    y += options["offset"]
    fit = fr.ols(X, y, absorb=factors, cov_type="HC1", **options)
    expected = check_fit(fit, X, y, factors, cov_type="HC1", **options)
    predictions = fit.predict(X, absorb=factors, offset=options["offset"])
    assert_allclose(predictions, expected.fitted, rtol=0, atol=1e-8 + 1e-13 * effect_scale)


@pytest.mark.parametrize("structure", panels.STRUCTURES)
def test_statistics_equal_those_of_dummies(structure):
    rng, factors, X, y = make_problem(2, structure)
    weights, dummies = rng.uniform(0.5, 2, len(y)), panels.build_dummies(factors)
    fit = fr.ols(X, y, absorb=factors, weights=weights)
    check_fit(fit, X, y, factors, weights=weights)
    with pytest.warns(fr.CollinearityWarning):
        expected, effects_only = (fr.ols(A, y, weights=weights) for A in (np.c_[X, dummies], dummies))
    for name in ("n_obs", "df_resid", "r2", "adj_r2", "sigma", "loglik", "aic", "bic", "null_deviance"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-10, err_msg=name)
    assert_allclose(fit.within_r2, 1 - expected.deviance / effects_only.deviance, rtol=1e-10)
    assert_allclose(fit.f_statistic, (effects_only.deviance - fit.deviance) / 2 / fit.dispersion, rtol=1e-10)


@pytest.mark.parametrize("structure", ["one factor", "chain", "three factors"])
@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_ill_conditioned_columns(structure, cov_type):
    rng, factors, X, y = make_problem(3, structure)
    years = rng.uniform(1990, 2020, len(y))
    for columns in (years[:, None] ** [1, 2, 3, 4], np.c_[X[:, 0], X[:, 0] + 1e-8 * X[:, 1], 1.7e12 + years]):
        check_fit(
            fr.ols(columns, y, absorb=factors, cov_type=cov_type), columns, y, factors, cov_type=cov_type
        )


def test_nearly_perfect_fit():
    rng, factors, X, _ = make_problem(4, "mixed")
    y = X @ [1, 2] + panels.draw_effects(rng, factors, 1)[:, 0] + 1e-8 * rng.normal(size=len(X))
    check_fit(fr.ols(X, y, absorb=factors, cov_type="HC1"), X, y, factors, cov_type="HC1")


def test_clusters_that_cross_the_effects():
    rng, factors, X, y = make_problem(5, "three factors")
    clusters = rng.integers(0, 9, len(y))
    check_fit(fr.ols(X, y, absorb=factors, clusters=clusters), X, y, factors, clusters=clusters)


@pytest.mark.parametrize("seed", range(2))
def test_singletons_and_dropped_rows_are_removed(seed):
    rng = np.random.default_rng(seed)
    factors = {"worker": rng.integers(0, 30, 80), "firm": rng.integers(0, 22, 80)}
    X, y, weights = rng.normal(size=(80, 2)), rng.normal(size=80), rng.integers(0, 9, 80) * 1.0
    X[rng.integers(0, 80, 3), 0] = np.nan
    is_complete = (weights > 0) & ~np.isnan(X[:, 0])
    rows = panels.find_informative_rows(factors, is_kept=is_complete)
    fit = fr.ols(X, y, absorb=factors, weights=weights, missing="drop", cov_type="HC1")
    assert (fit.n_obs, fit.removed_row_count) == (rows.sum(), is_complete.sum() - rows.sum())
    check_fit(fit, X, y, factors, rows, weights=weights, cov_type="HC1")


def test_frequency_weights_repeat_rows():
    rng = np.random.default_rng(6)
    data = pd.DataFrame(rng.normal(size=(60, 2)), columns=["x", "y"])
    data = data.assign(a=rng.integers(0, 35, 60), b=rng.integers(0, 4, 60), n=rng.integers(0, 3, 60))
    fit = fr.ols("y ~ x | a + b", data=data, weights="n", weight_kind="frequency", cov_type="HC1")
    expected = fr.ols("y ~ x | a + b", data=data.loc[data.index.repeat(data.n)], cov_type="HC1")
    assert expected.removed_row_count
    for name in ("n_obs", "removed_row_count", "df_resid", "params", "std_errors", "loglik"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-10, err_msg=name)


@pytest.mark.parametrize("structure", ["one factor", "chain", "three factors"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_explained_columns_are_aliased(structure, dtype):
    rng, factors, X, y = make_problem(7, structure)
    explained = 100 + panels.draw_effects(rng, factors, 2)
    columns = np.c_[explained[:, 0], X, X[:, 0] - explained[:, 1], np.full(len(y), 0.1)].astype(dtype)
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols(columns, y, absorb=factors, cov_type="HC1")
    assert fit.aliased == ("x0", "x3", "x4")
    expected = check_fit(fit, columns[:, 1:3].astype(float), y, factors, cov_type="HC1")
    assert_allclose(fit.predict(columns, absorb=factors), expected.fitted, atol=1e-9)
    for column in (0, 3, 4):
        with pytest.raises(ValueError, match=f"'x{column}' was aliased"):
            fit.predict(columns + (np.arange(5) == column), absorb=factors)


def test_whole_float32_numbers_are_exact():
    rng, factors, _, y = make_problem(8, "balanced")
    X = (8e6 + 1000 * factors["worker"] + rng.integers(0, 2, len(y)))[:, None]
    check_fit(fr.ols(X.astype(np.float32), y, absorb=factors), X, y, factors)


def test_several_targets_and_no_columns():
    _, factors, X, y = make_problem(9, "mixed")
    fit = fr.ols(X[:, :1], np.c_[y, X[:, 1]], absorb=factors, cov_type="HC1")
    for target, values in enumerate([y, X[:, 1]]):
        expected = panels.fit_dummy_regression(X[:, :1], values, factors, cov_type="HC1")
        oracles.assert_least_squares(
            fit.params[:, target], fit.std_errors[:, target], panels.select_slopes(expected, 1)
        )
        assert_allclose(fit.predict(X[:, :1], absorb=factors)[:, target], expected.fitted, atol=1e-9)
    data = pd.DataFrame(factors).assign(y=y)
    for options in ({}, {"cov_type": "HC1"}, {"clusters": "firm"}):
        fit = fr.ols("y ~ 1 | firm + worker", data=data, **options)
        assert fit.names == () and fit.std_errors.shape == (0,) and str(fit.summary())
        assert_allclose(
            fit.predict(data), panels.fit_dummy_regression(X[:, :0], y, factors).fitted, atol=1e-9
        )


def test_categorical_and_sparse_columns():
    rng, factors, X, y = make_problem(10, "balanced")
    data = pd.DataFrame(factors).assign(y=y, x=X[:, 0], job=rng.integers(0, 8, len(y)))
    columns = np.c_[X[:, 0], data.job.to_numpy()[:, None] == np.arange(1, 8)]
    for formula in ("y ~ x + C(job) | worker + year", "y ~ 0 + x + C(job) | worker + year"):
        expected = check_fit(fr.ols(formula, data=data), columns, y, factors)
    check_fit(fr.ols(scipy.sparse.csr_array(columns), y, absorb=factors), columns, y, factors)
    fit = fr.ols("y ~ x + C(job, Sum) | worker + year", data=data)
    assert_allclose(fit.predict(data), expected.fitted, atol=1e-9)


def test_ridge_leaves_the_effects_unpenalized():
    _, factors, X, y = make_problem(11, "mixed")
    dummies = panels.build_dummies(factors)
    demeaned = X - dummies @ np.linalg.lstsq(dummies, X)[0]
    expected = np.linalg.solve(demeaned.T @ demeaned + 7 * np.eye(2), demeaned.T @ y)
    assert_allclose(fr.ols(X, y, absorb=factors, l2=7.0).params, expected, rtol=1e-10)


def make_large_panel(structure):
    """Return the factors of 48,000 rows, enough for several blocks in each pass."""
    rng = np.random.default_rng(12)
    worker, year = np.divmod(np.arange(48_000), 8)
    moves = np.cumsum((rng.random((6000, 8)) < 0.05) * rng.integers(-2, 3, (6000, 8)), axis=1).ravel()
    factors = {
        "mixed": {"worker": worker, "firm": rng.integers(0, 300, len(worker)), "year": year},
        "few movers": {"worker": worker, "firm": worker // 10 + moves + 20, "year": year},
        "dense chain": {"worker": worker, "firm": worker // 3 + rng.integers(0, 4, len(worker))},
    }[structure]
    order = np.arange(len(worker)) if structure == "mixed" else rng.permutation(len(worker))
    return rng, {name: codes[order] for name, codes in factors.items()}


@pytest.mark.parametrize("structure", ["mixed", "few movers", "dense chain"])
def test_large_panel_on_any_thread_count(structure):
    rng, factors = make_large_panel(structure)
    columns = panels.draw_effects(rng, factors, 6) + rng.normal(size=(48_000, 6))
    weights = rng.uniform(0.5, 2, len(columns))
    serial, parallel = (
        fr.ols(
            columns[:, 1:], columns[:, 0], absorb=factors, weights=weights, cov_type="HC0", threads=threads
        )
        for threads in (1, 3)
    )
    assert_array_equal([serial.params, serial.std_errors], [parallel.params, parallel.std_errors])
    # A tiny ridge makes the sparse factorisation regular, and refinement removes its bias.
    rows = np.arange(len(columns))
    dummies = scipy.sparse.hstack(
        [scipy.sparse.csc_array((rows * 0.0 + 1, (rows, c))) for c in factors.values()]
    )
    gram = dummies.T @ dummies.multiply(weights[:, None])
    factor = splu((gram + 1e-10 * scipy.sparse.eye_array(gram.shape[0])).tocsc(), "MMD_AT_PLUS_A", 0)
    for _ in range(4):
        columns -= dummies @ factor.solve(dummies.T @ (weights[:, None] * columns))
    expected = fr.ols(columns[:, 1:], columns[:, 0], weights=weights, intercept=False, cov_type="HC0")
    assert_allclose(serial.params, expected.params, rtol=1e-10, atol=1e-12)
    assert_allclose(serial.std_errors, expected.std_errors, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HC3"}, "leverage"),
        ({"absorb": np.arange(6)}, "fit every row perfectly"),
        ({"X": [1, 2, 3, 4, 5, np.nan]}, "row 5"),
        ({"X": [np.inf, 2, 3, 4, 5, 6]}, "row 0"),
        ({"offset": [0, 0, 0, 0, 0, np.nan]}, "row 5"),
        ({"weights": [1, 1, -1, 1, 1, 1]}, "weights"),
        ({"weights": np.zeros(6)}, "no rows"),
        ({"X": np.arange(6) * 1e-170}, "rescale"),
        ({"X": np.arange(6) * 1e170}, "rescale"),
    ],
)
def test_invalid_input_raises(options, message):
    arguments = {"X": [1, 2, 4, 4, 7, 6], "y": [1, 3, 2, 5, 4, 7], "absorb": [0, 0, 1, 1, 1, 2]}
    with pytest.raises(ValueError, match=message):
        fr.ols(**arguments | options)


@pytest.mark.parametrize("structure", ["chain", "three factors"])
def test_extreme_weights(structure):
    rng, factors, X, y = make_problem(13, structure, 1e4)
    weights = 10 ** rng.uniform(-6, 6, len(y))
    fit = fr.ols(X, y, absorb=factors, weights=weights, cov_type="HC0")
    expected = check_fit(fit, X, y, factors, weights=weights, cov_type="HC0")
    assert_allclose(fit.predict(X, absorb=factors), expected.fitted, rtol=0, atol=1e-7)
