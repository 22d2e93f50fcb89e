"""Groups and windows whose standard errors need more than float64, are 0, or need no residuals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.batch.single_fits import fit_single, simulate_data
from tests.batch.test_nearly_perfect_fits import simulate_quartic
from tests.support import oracles


def fit_beside_ordinary_group(X, y, **options):
    """Fit X and y as group 1, interleaved with a well-behaved group 0."""
    other_X, other_y = simulate_data(len(y), X.shape[1], options.get("family", "gaussian"))
    if "clusters" in options:
        options["clusters"] = np.repeat(options["clusters"], 2)
    X, y = np.stack([other_X, X], axis=1).reshape(2 * len(y), -1), np.column_stack([other_y, y]).ravel()
    return fr.grouped(X, y, np.arange(len(y)) % 2, **options)


@pytest.mark.parametrize("cov_type", ["HC0", "HC3", "cluster"])
@pytest.mark.parametrize("case", ["quartic", "outlier in y", "outlier in X"])
def test_robust_least_squares_errors_are_exact(case, cov_type):
    X, y = simulate_quartic() if case == "quartic" else simulate_data(60, 2)
    if case == "outlier in y":
        X[:, 1], y[0] = np.arange(60) < 30, 1e8
        X[:30, 0] = 0
    elif case == "outlier in X":
        X[0, 0] += 4e3 * X[:, 0].std()  # the oracle computes 1 - leverage, here 4e-6, in float64
    options = {"clusters": np.arange(60) % 12} if cov_type == "cluster" else {"cov_type": cov_type}
    fits = fit_beside_ordinary_group(X, y, **options)
    assert_array_equal(fits.status, "ok")
    expected = oracles.fit_ols(X, y, **options | {"cov_type": cov_type})
    oracles.assert_least_squares(fits.params[1], fits.std_errors[1], expected)


@pytest.mark.parametrize("cov_type", ["HC2", "HC3"])
@pytest.mark.parametrize("count", [1e2, 1e4, 1e7])
def test_poisson_errors_at_high_leverage(count, cov_type):
    X, y = simulate_data(30, 1, "poisson", seed=1)
    X[0], y[0] = X.mean() + 8 * X.std(), count
    fits, fit = (
        fit_beside_ordinary_group(X, y, family="poisson", cov_type=cov_type),
        fr.glm(X, y, family="poisson"),
    )
    expected = oracles.fit_glm(X, y, "poisson", "log", start=fit.params, cov_type=cov_type)
    oracles.assert_glm(fits.params[1], fits.std_errors[1], expected)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_leverage_one_gives_no_errors(family):
    X, y = simulate_data(30, 2, family)
    X[:, 1], y[0] = np.arange(30) == 0, 3
    fits = fit_beside_ordinary_group(X, y, family=family, cov_type="HC3")
    assert_array_equal(fits.status, ["ok", "too_few_rows"])
    assert np.isfinite(fits.params[1]).all() and np.isnan(fits.std_errors[1]).all()


def test_effects_that_match_the_clusters_give_no_test():
    level, y = np.arange(60) % 3, np.random.default_rng(0).normal(size=60)
    fits = fit_beside_ordinary_group(1.0 * (level[:, None] == [1, 2]), y, clusters=level)
    assert np.isfinite(fits.p_values[0]).all() and np.isnan(fits.p_values[1]).all()


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"family": "gamma", "link": "identity"}])
def test_exact_fits_give_no_test(options):
    X = np.random.default_rng(0).integers(1, 50, (20, 2)) / 8
    y = 1 + 3 * X[:, 0]
    fits = (
        fit_beside_ordinary_group(X, y, **options)
        if "family" not in options
        else fr.grouped(X, y, np.ones(20), **options)
    )
    assert_allclose(fits.params[-1], [1, 3, 0], atol=1e-9)
    assert np.isnan(fit_single(X, y, slice(None), **options).p_values).all()
    assert np.isnan(fits.p_values[-1]).all()
    assert np.isnan(fr.rolling(X, y, 8).p_values).all()


def test_poisson_group_without_residuals_gives_no_robust_test():
    fits = fit_beside_ordinary_group(
        np.arange(12.0)[:, None] % 4, np.full(12, 3), family="poisson", cov_type="HC0"
    )
    assert_allclose(fits.params[1], [np.log(3), 0], atol=1e-12)
    assert np.isnan(fits.p_values[1]).all()


def test_saturated_poisson_groups_have_finite_errors():
    fits = fr.grouped([0, 1, 0, 1], [10, 20, 4, 5], [0, 0, 1, 1], family="poisson")
    assert_allclose(fits.std_errors**2, [[1 / 10, 1 / 10 + 1 / 20], [1 / 4, 1 / 4 + 1 / 5]], rtol=1e-6)
    assert np.isfinite(fits.p_values).all()


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC3"])
def test_exact_poisson_fit_gives_no_robust_test(cov_type):
    X = np.arange(12.0)[:, None] % 4
    y, options = 3 * 2 ** X[:, 0], {"family": "poisson", "cov_type": cov_type}
    single, groups = fr.glm(X, y, **options), fit_beside_ordinary_group(X, y, **options)
    assert_allclose(single.params, np.log([3, 2]), rtol=1e-10)
    assert np.isnan(single.p_values).all() and np.isnan(groups.p_values[1]).all()
    assert np.isfinite(fr.glm(X, y, family="poisson").p_values).all()
