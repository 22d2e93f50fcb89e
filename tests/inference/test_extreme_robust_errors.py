"""Robust covariances beside outliers, at high leverage and with variances of 0, against 80-digit arithmetic."""

import json
import pickle
import warnings
from typing import NamedTuple

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import fastreg as fr

mp = mpmath.mp.clone()
mp.dps = 80

# The mean, its derivative and the variance, as functions of eta.
MODELS = {
    "gaussian": lambda eta: (eta, 1, 1),
    "poisson": lambda eta: (mp.exp(eta),) * 3,
    "gamma": lambda eta: (mp.exp(eta), mp.exp(eta), mp.exp(2 * eta)),
}


class ExactFit(NamedTuple):
    params: mpmath.matrix
    cov: mpmath.matrix

    def compute_std_errors(self, rows=None):
        """The standard error of each parameter, or of each of the linear combinations in `rows`."""
        vectors = map(mp.matrix, (np.eye(self.cov.rows) if rows is None else rows).tolist())
        return np.array([mp.sqrt(abs(mp.fdot(v, self.cov * v))) for v in vectors], float)


def fit_exactly(X, y, start, family="gaussian", cov_type="HC0", clusters=None, weights=None):
    rows = [mp.matrix([1, *row]) for row in np.reshape(X, (len(y), -1)).tolist()]
    params, size = mp.matrix(start.tolist()), len(start)
    weights = [1] * len(y) if weights is None else weights.tolist()
    for _ in range(2 if family == "gaussian" else 4):
        scores, curvatures, hessian = [], [], mp.zeros(size)
        for row, outcome, weight in zip(rows, y.tolist(), weights, strict=True):
            mean, slope, variance = MODELS[family](mp.fdot(row, params))
            scores.append(row * (weight * (outcome - mean) * slope / variance))
            curvatures.append(mp.mpf(weight) * slope**2 / variance)
            hessian += row * row.T * (curvatures[-1] * (outcome / mean if family == "gamma" else 1))
        params += mp.lu_solve(hessian, sum(scores))
    bread = sum(row * row.T * curvature for row, curvature in zip(rows, curvatures, strict=True)) ** -1
    scale, power = 1, {"HC2": 1, "HC3": 2}.get(cov_type, 0)
    if clusters is not None:
        scores = [sum(scores[i] for i in np.flatnonzero(clusters == label)) for label in np.unique(clusters)]
        scale = mp.mpf(len(scores)) / (len(scores) - 1) * (len(y) - 1) / (len(y) - size)
    elif power:
        scores = [
            score / mp.sqrt(1 - curvature * mp.fdot(row, bread * row)) ** power
            for score, curvature, row in zip(scores, curvatures, rows, strict=True)
        ]
    return ExactFit(params, bread * sum(score * score.T for score in scores) * bread * scale)


def split_into_chunks(table, n_rows=25):
    return fr.Chunks(lambda: (table[start : start + n_rows] for start in range(0, len(table), n_rows)))


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("cov_type", ["HC0", "HC2", "HC3"])
@pytest.mark.parametrize("outlier", [99, 9999, 99999])
def test_glm_with_high_leverage_row(family, cov_type, outlier):
    rng = np.random.default_rng(outlier)
    x, y = rng.normal(size=30), rng.poisson(3, 30) + 1.0
    x[4] = outlier
    fit = fr.glm(x, y, family=family, link="log", cov_type=cov_type)
    expected = fit_exactly(x, y, fit.params, family, cov_type).compute_std_errors()
    assert_allclose(fit.std_errors, expected, rtol=1e-6)
    streamed = fr.glm(
        fr.Chunks(lambda: [(x[:9], y[:9]), (x[9:], y[9:])]), family=family, link="log", cov_type=cov_type
    )
    assert_allclose(streamed.std_errors, expected, rtol=1e-6)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_glm_with_leverage_one_raises(family):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=40), np.arange(40) == 3]
        with pytest.raises(ValueError, match="leverage 1"):
            fr.glm(X, rng.poisson(3, 40) + 1, family=family, cov_type="HC2")


@pytest.mark.parametrize("cov_type", ["HC2", "HC3"])
@pytest.mark.parametrize("outlier", [1e3, 3e5])
def test_least_squares_with_leverage_near_one(cov_type, outlier):
    rng = np.random.default_rng(1)
    X, y, weights = rng.normal(size=(40, 2)), rng.normal(size=40), rng.uniform(0.5, 2, 40)
    X[0, 1] = outlier
    fit = fr.ols(X, y, weights=weights, cov_type=cov_type)
    expected = fit_exactly(X, y, fit.params, cov_type=cov_type, weights=weights)
    assert_allclose(fit.std_errors, expected.compute_std_errors(), rtol=1e-9)


def make_levels_table(outlier_level, outlier, n_levels=3):
    level = np.arange(20 * n_levels) % n_levels
    y = np.random.default_rng(2).uniform(1, 5, len(level))
    y[outlier_level] = outlier
    table = pd.DataFrame({"level": level, "y": y, "cluster": np.arange(len(y)) % 11})
    return table, np.eye(n_levels)[level][:, 1:]


@pytest.mark.parametrize(
    "options", [{"cov_type": "HC0"}, {"cov_type": "HC3"}, {"clusters": "cluster"}], ids=str
)
@pytest.mark.parametrize("outlier_level", [0, 2])
@pytest.mark.parametrize("outlier", [1e4, 1e9])
def test_outlier_in_another_level(options, outlier_level, outlier, tmp_path):
    table, X = make_levels_table(outlier_level, outlier)
    fit = fr.ols("y ~ C(level)", data=table, **options)
    clusters = table.cluster.to_numpy() if "clusters" in options else None
    expected = fit_exactly(X, table.y, fit.params, cov_type=options.get("cov_type"), clusters=clusters)
    errors, expected_cov = expected.compute_std_errors(), np.array(expected.cov.tolist(), float)
    half_widths = stats.t.ppf(0.975, fit.test_df) * expected.compute_std_errors(np.c_[np.ones(3), X[:3]])
    slopes = expected.params[1:]
    f_statistic = float(mp.fdot(slopes, mp.lu_solve(expected.cov[1:, 1:], slopes))) / 2
    fit.save(tmp_path / "fit.json")
    streamed = fr.ols("y ~ C(level)", data=split_into_chunks(table), **options)
    for actual in (fit, fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit)), streamed):
        assert_allclose(actual.std_errors, errors, rtol=1e-9)
        assert_allclose((actual.cov - expected_cov) / np.outer(errors, errors), 0, atol=2e-9)
        # Under an outlier in the reference level, the other levels' means are differences of large estimates.
        rtol = 1e-9 if outlier_level else 1e-7
        bounds = actual.predict_interval(table[:3], kind="confidence")
        assert_allclose((bounds[:, 1] - bounds[:, 0]) / 2, half_widths, rtol=rtol)
        assert_allclose(actual.f_statistic, f_statistic, rtol=10 * rtol)
    assert json.loads((tmp_path / "fit.json").read_text())["version"] == 2


@pytest.mark.parametrize(("n_targets", "n_zero_columns"), [(300, 0), (1, 400)])
def test_outlier_in_a_problem_that_is_solved_in_parts(n_targets, n_zero_columns):
    table, X = make_levels_table(2, 1e9)
    Y = np.c_[np.random.default_rng(6).normal(size=(len(X), n_targets - 1)), table.y]
    with warnings.catch_warnings(action="ignore", category=fr.CollinearityWarning):
        fit = fr.ols(np.c_[X, np.zeros((len(X), n_zero_columns))], Y, cov_type="HC0")
    for target in (0, -1):
        expected = fit_exactly(X, Y[:, target], fit.params[:3, target]).compute_std_errors()
        assert_allclose(fit.std_errors[:3, target], expected, rtol=1e-9)
        assert_allclose(np.sqrt(np.diag(fit.cov[:3, :3, target])), expected, rtol=1e-9)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_glm_with_outlier_in_another_level(family):
    table, X = make_levels_table(2, 1e9)
    fit = fr.glm(X, table.y, family=family, link="log", cov_type="HC0")
    assert_allclose(
        fit.std_errors, fit_exactly(X, table.y, fit.params, family).compute_std_errors(), rtol=1e-6
    )


@pytest.mark.parametrize("outlier", [1e13, 1e20, 3e38])
def test_outlier_beyond_double_double_raises(outlier):
    table, X = make_levels_table(2, outlier)
    with pytest.raises(ValueError, match="check y for outliers"):
        fr.ols(X, table.y, cov_type="HC0")


@pytest.mark.parametrize("seed", range(12))
def test_random_outliers_and_scales(seed):
    rng = np.random.default_rng(seed)
    level = np.arange(36) % 3
    x = rng.normal(size=36) * (level == 1) + rng.choice([0, 1e6])
    X = np.c_[x, level == 1, level == 2]
    Y = rng.normal(size=(36, 2)) * 10 ** rng.uniform(-4, 4, (3, 2))[level]
    weights, cov_type = rng.uniform(0.1, 10, 36), rng.choice(["HC0", "HC2", "HC3"]).item()
    fit = fr.ols(X, Y, weights=weights, cov_type=cov_type)
    for target, y in enumerate(Y.T):
        expected = fit_exactly(X, y, fit.params[:, target], cov_type=cov_type, weights=weights)
        errors, params = expected.compute_std_errors(), np.array(list(expected.params), float)
        assert_allclose(fit.std_errors[:, target], errors, rtol=1e-9)
        assert np.all(
            np.abs(fit.params[:, target] - params) <= np.maximum(1e-10 * np.abs(params), 1e-8 * errors)
        )


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
@pytest.mark.parametrize("n_levels", [4, 40])
def test_fixed_effects_that_match_clusters_have_no_test(family, n_levels):
    table, _ = make_levels_table(0, 2.0, n_levels)
    for data in (table, split_into_chunks(table, 300)):
        fit = fr.glm("y ~ C(level)", data=data, family=family, clusters="level")
        assert_array_equal(fit.std_errors, 0)
        assert np.isnan([fit.t_values, fit.p_values, fit.log10_p_values]).all()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_level_with_constant_outcome_has_no_test(family, intercept):
    table, X = make_levels_table(0, 2.0)
    y = np.where(table.level == 0, 2.1, table.y)
    X = X if intercept else np.c_[table.level == 0, X]
    fit = fr.glm(X, y, family=family, intercept=intercept, cov_type="HC3")
    assert fit.std_errors[0] == 0
    assert_array_equal(np.isnan(fit.p_values), [True, False, False])


def test_tiny_variance_is_not_taken_for_zero():
    table, X = make_levels_table(2, 1e7)
    y = np.where(table.level == 0, 3 + 1e-8 * table.y, table.y)
    with pytest.raises(ValueError, match="cannot be computed accurately"):
        fr.ols(X, y, cov_type="HC0")


def test_fixed_effects_that_match_clusters_beside_a_slope():
    table, X = make_levels_table(0, 2.0, 6)
    table["x"] = np.random.default_rng(3).integers(0, 9, len(table)).astype(float)
    # Level 1 has the mean x of the reference level, so its contrast does not depend on the slope.
    table.loc[table.level == 1, "x"] = table.x[table.level == 0].to_numpy()[::-1]
    fit = fr.ols("y ~ x + C(level)", data=table, clusters="level")
    expected = fit_exactly(np.c_[table.x, X], table.y, fit.params, clusters=table.level.to_numpy())
    assert_allclose(fit.std_errors, expected.compute_std_errors(), rtol=1e-9, atol=1e-30)
    assert_array_equal(np.isnan(fit.p_values), np.arange(7) == 2)


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
@pytest.mark.parametrize("n_rows", [10, 5000])
def test_exact_fit_has_no_test(cov_type, n_rows):
    X = np.random.default_rng(4).normal(size=(n_rows, 3))
    fit = fr.ols(X, np.c_[X[:, 1], X[:, 1] + np.sin(np.arange(n_rows)) / 1e9], cov_type=cov_type)
    assert_array_equal(np.isnan(fit.p_values), [[True, False]] * 4)
    assert_array_equal(np.isnan(fit.f_p_value), [True, False])


def test_saturated_fit_with_known_dispersion():
    counts = np.array([7.0, 20.0])
    fit = fr.glm([0, 1], counts, family="poisson")
    expected_cov = [[1 / 7, -1 / 7], [-1 / 7, 1 / 7 + 1 / 20]]
    assert_allclose(fit.cov, expected_cov, rtol=1e-6)
    assert_allclose(fit.std_errors**2, np.diag(expected_cov), rtol=1e-6)
    half_widths = np.outer(stats.norm.ppf(0.975) / np.sqrt(counts), [-1, 1])
    assert_allclose(fit.predict_interval([0, 1]), counts[:, None] * np.exp(half_widths), rtol=1e-6)
    assert np.isfinite(fit.to_frame().to_numpy()).all()
    assert_allclose(
        fr.glm([0, 1], counts, family="gamma", link="log", dispersion=2.0).std_errors ** 2, [2, 4], rtol=1e-6
    )
    for options in ({"dispersion": "pearson"}, {"cov_type": "HC0"}):
        assert np.isnan(fr.glm([0, 1], counts, family="poisson", **options).std_errors).all()


@pytest.mark.parametrize("center", [0, 2000])
@pytest.mark.parametrize("layout", ["categorical", "csr"])
def test_sparse_leverages_match_dense_columns(center, layout):
    """With center=2000 the powers of x are nearly collinear, so that x' C x cancels."""
    rng = np.random.default_rng(5)
    level, x = np.arange(1500) % 60, rng.uniform(-10, 10, 1500) + center
    y = rng.normal(size=1500) + (x - center) / 10
    dense = np.c_[x, x**2, np.eye(60)[level][:, 1:]]
    X = pd.DataFrame({"x": x, "square": x**2, "level": pd.Categorical(level)})
    if layout == "csr":
        X = sparse.csr_array(dense)
    for cov_type in ("classical", "HC3"):
        actual, expected = fr.ols(X, y, cov_type=cov_type), fr.ols(dense, y, cov_type=cov_type)
        assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-9)
        for n_rows in (5, 1500):
            assert_allclose(
                np.diff(actual.predict_interval(X[:n_rows], kind="confidence")),
                np.diff(expected.predict_interval(dense[:n_rows], kind="confidence")),
                rtol=1e-9,
            )
    actual, expected = fr.logistic(X, y > 1, firth=True), fr.logistic(dense, y > 1, firth=True)
    assert_allclose((actual.params - expected.params) / expected.std_errors, 0, atol=1e-6)
    assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-6)
