"""HC0 to HC3 and cluster-robust standard errors."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from tests.support import oracles
from tests.support.problems import MODELS, fit_model, fit_reference_model, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")


def list_robust_options(n):
    return [*({"cov_type": f"HC{k}"} for k in range(4)), {"clusters": np.arange(n) * 7 % 23}]


@pytest.mark.parametrize("n, p", [(30, 1), (257, 4), (4099, 2), (300, 14)])
@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares_covariance_is_the_sandwich(n, p, intercept):
    X, y = simulate_problem(n, n_rows=n, n_columns=p)
    for options in list_robust_options(n):
        options |= {"weights": 1 + X[:, 0] ** 2, "intercept": intercept}
        assert_allclose(
            fr.ols(X, y, **options).cov, oracles.fit_ols(X, y, **options).cov, rtol=1e-8, atol=1e-14
        )


@pytest.mark.parametrize("family, link", MODELS)
def test_glm_std_errors_are_the_sandwich(family, link):
    X, y = simulate_problem(1, family, link, n_rows=300)
    for options in list_robust_options(300):
        fit = fit_model(X, y, family, link, **options)
        oracles.assert_glm(fit.params, fit.std_errors, fit_reference_model(X, y, family, link, **options))


@pytest.mark.parametrize("options", list_robust_options(150))
@pytest.mark.parametrize("design", ["timestamps", "cubic"])
def test_sandwiches_are_accurate_on_ill_conditioned_designs(design, options):
    steps = np.linspace(0, 40, 150)
    X = 1.7e12 + 50 * steps if design == "timestamps" else (1985 + steps[:, None]) ** [1, 2, 3]
    y = simulate_problem(2, "binomial", n_rows=150)[1]
    fit = fr.ols(X, y, **options)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, **options))
    fit = fr.logistic(X, y, **options)
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(X, y, **options))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
def test_cluster_tests_use_t_with_n_clusters_minus_one_df(family):
    X, y = simulate_problem(3, family)
    fit = fit_model(X, y, family, clusters=np.arange(120) % 6)
    assert_allclose(fit.p_values, 2 * stats.t.sf(np.abs(fit.t_values), 5), rtol=1e-10)
    assert_allclose(fit.conf_int()[:, 1], fit.params + stats.t.ppf(0.975, 5) * fit.std_errors)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda g: g * -(10**15),
        lambda g: g / 7,
        lambda g: g.astype(np.uint8),
        lambda g: [f"firm {label}" for label in g],
        lambda g: g.astype("S3"),
        lambda g: g.astype("datetime64[D]"),
        lambda g: g.astype(str).astype(object),
    ],
)
def test_cluster_labels_of_any_type_in_any_order(relabel):
    X, y = simulate_problem(4)
    groups = np.random.default_rng(4).integers(0, 15, len(y))
    fit = fr.ols(X, y, clusters=relabel(groups))
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, clusters=groups))


def test_one_row_in_each_cluster_is_hc1():
    X, y = simulate_problem(5, n_rows=70_000)
    clusters = np.random.default_rng(5).permutation(len(y))
    assert_allclose(fr.ols(X, y, clusters=clusters).cov, fr.ols(X, y, cov_type="HC1").cov, rtol=1e-9)


def test_a_single_cluster_raises():
    X, y = simulate_problem(6)
    with pytest.raises(ValueError, match="cluster"):
        fr.ols(X, y, clusters=np.zeros(120))
    with pytest.raises(ValueError, match="cluster"):
        fr.ols(X, y, clusters=np.arange(120) < 50, weights=np.arange(120) < 50)


@pytest.mark.parametrize("options", list_robust_options(120))
def test_an_aliased_column_does_not_change_the_other_std_errors(options):
    X, y = simulate_problem(7)
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols(np.c_[X[:, 0], 2 * X[:, 0], X[:, 1:]], y, **options)
    kept = [0, 1, 3, 4]
    oracles.assert_least_squares(fit.params[kept], fit.std_errors[kept], oracles.fit_ols(X, y, **options))


def test_confidence_intervals_follow_the_robust_covariance():
    X, y = simulate_problem(8)
    expected, A = oracles.fit_ols(X, y, cov_type="HC2"), oracles.build_design_matrix(X)
    critical_value = mpmath.findroot(
        lambda t: mpmath.betainc(58, 0.5, 0, 116 / (116 + t * t), True) - 0.05, 2
    )
    half_width = float(critical_value) * np.linalg.norm(A @ expected.covariance_factor, axis=1)
    interval = fr.ols(X, y, cov_type="HC2").predict_interval(X, kind="confidence")
    assert_allclose(interval, np.c_[expected.fitted - half_width, expected.fitted + half_width], rtol=1e-9)


@pytest.mark.parametrize("n_clusters", [3, 700, 30_000])
def test_the_scores_of_a_cluster_are_summed_over_every_block_of_rows(n_clusters):
    X, y = simulate_problem(4, n_rows=70_001, n_columns=3)
    raw_labels = 1 + np.random.default_rng(0).integers(0, n_clusters, len(y))
    labels, clusters = np.unique(raw_labels, return_inverse=True)
    A = np.c_[np.ones(len(y)), X]
    scores = np.zeros((len(labels), 4))
    np.add.at(scores, clusters, A * (y - A @ np.linalg.lstsq(A, y, rcond=None)[0])[:, None])
    influence = np.linalg.solve(A.T @ A, scores.T)
    scale = len(labels) / (len(labels) - 1) * (len(y) - 1) / (len(y) - 4)
    assert_allclose(fr.ols(X, y, clusters=raw_labels).cov, scale * influence @ influence.T, rtol=1e-8)
