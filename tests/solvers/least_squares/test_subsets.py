"""Fits that are split by their targets or columns agree with NumPy and with the unsplit factorisation."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from fastreg import _estimation


def make_targets(n_targets, n_rows=300, width=5):
    rng = np.random.default_rng(n_targets)
    X = rng.normal(size=(n_rows, width)) + 3
    return X, X @ rng.normal(size=(width, n_targets)) + rng.normal(size=(n_rows, n_targets)), rng


def fit_with_numpy(X, Y, weights):
    """Return the estimates and their classical standard errors."""
    scale = np.sqrt(weights)[:, None]
    design = np.column_stack([np.ones(len(X)), X]) * scale
    params, residual_ss = np.linalg.lstsq(design, Y * scale)[:2]
    variances = np.linalg.inv(design.T @ design).diagonal()
    return params, np.sqrt(np.outer(variances, residual_ss / (np.count_nonzero(weights) - len(params))))


@pytest.mark.parametrize("n_targets", [11, 19, 40, 1100])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_many_targets_match_numpy(n_targets, is_weighted, order):
    X, Y, rng = make_targets(n_targets)
    weights, offset = rng.integers(0, 4, len(X)) / 3, rng.normal(size=len(X))
    fit = fr.ols(X, Y.copy(order), weights=weights if is_weighted else None, offset=offset)
    params, std_errors = fit_with_numpy(X, Y - offset[:, None], weights if is_weighted else np.ones(len(X)))
    assert_allclose(fit.params, params, atol=1e-11)
    assert_allclose(fit.std_errors, std_errors, rtol=1e-10)
    assert_allclose(fit.predict(X[:3], offset=offset[:3]), params[0] + X[:3] @ params[1:] + offset[:3, None])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_targets_share_their_complete_rows(is_weighted):
    X, Y, rng = make_targets(1100)
    weights = rng.random(len(X)) if is_weighted else np.ones(len(X))
    Y[3, 0] = Y[7, -1] = X[9, 2] = np.nan
    options = {"weights": weights if is_weighted else None, "missing": "drop"}
    fit, complete = fr.ols(X, Y, **options), np.delete(np.arange(len(X)), [3, 7, 9])
    params, std_errors = fit_with_numpy(X[complete], Y[complete], weights[complete])
    assert fit.n_obs == len(complete)
    assert_allclose(fit.params, params, atol=1e-11)
    assert_allclose(fit.std_errors, std_errors, rtol=1e-10)
    with pytest.raises(ValueError, match="missing"):
        fr.ols(X, Y)
    Y[3, -1] = np.inf
    with pytest.raises(ValueError, match="infinite"):
        fr.ols(X, Y, **options)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"clusters": np.arange(300) % 40}])
def test_each_target_matches_its_own_fit(options):
    """The nearly perfect target needs double-double, and the targets of other blocks do not."""
    X, Y, rng = make_targets(40 if options else 1100)
    Y[:, 20] = X @ np.arange(5) + 1e-9 * rng.normal(size=len(X))
    table = pd.DataFrame(X).assign(level=pd.Categorical(np.arange(len(X)) % 12), twice=2 * X[:, 0])
    options = options | {"weights": rng.random(len(X))}
    with warnings.catch_warnings(action="ignore"):
        fit = fr.ols(table, Y, **options)
        for target in (0, 20, -1):
            single = fr.ols(table, Y[:, target], **options)
            assert_allclose(fit.params[:, target], single.params, rtol=1e-9, atol=1e-17)
            assert_allclose(fit.std_errors[:, target], single.std_errors, rtol=1e-9)
            assert_allclose(fit.cov[..., target].diagonal(), single.std_errors**2, rtol=1e-8)


def test_accumulated_and_grouped_targets_match_numpy(tmp_path):
    X, Y, _ = make_targets(45)
    accumulator = fr.Accumulator()
    accumulator.update(X[:100], Y[:100])
    accumulator.update(X[100:], Y[100:])
    accumulator.save(tmp_path / "sums.json")
    params, std_errors = fit_with_numpy(X, Y, np.ones(len(X)))
    assert_allclose(fr.load(tmp_path / "sums.json").fit().std_errors, std_errors, rtol=1e-10)
    assert_allclose(fr.grouped(X, Y, np.zeros(len(X), int)).params[0], params, atol=1e-11)


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_not_quadratic_in_targets():
    X, Y, _ = make_targets(5000, n_rows=50)
    assert measure_peak_bytes(lambda: fr.ols(X, Y)) < 40e6


def make_wide_design(kind, rng, n_rows=30, width=260):
    X = rng.normal(size=(n_rows, width))
    if kind == "late rank":
        X[:, :200] = rng.integers(-3, 4, (n_rows, 4)) @ rng.integers(-3, 4, (4, 200))
    elif kind == "low rank":
        X = rng.integers(-3, 4, (n_rows, 7)) @ rng.integers(-3, 4, (7, width))
    elif kind == "float32":
        X = (X[:, :9] @ rng.normal(size=(9, width))).astype(np.float32)
    elif kind == "sparse":
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.01))
    elif kind == "categories":
        X = pd.DataFrame({f"c{k}": pd.Categorical(rng.integers(0, 9, n_rows) % (k + 2)) for k in range(40)})
    elif kind == "missing":
        X[2, -1] = X[5, 100] = np.nan
    return X


@pytest.mark.parametrize(
    "kind", ["full rank", "late rank", "low rank", "float32", "sparse", "categories", "missing"]
)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_wide_design_matches_the_unsplit_factorization(kind, intercept, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = make_wide_design(kind, rng), rng.normal(size=(30, 2))
    options = {"intercept": intercept, "weights": rng.integers(0, 9, 30), "missing": "drop"}
    options["cov_type"] = "HC1" if intercept else "classical"
    fit = fr.ols(X, y, **options)
    monkeypatch.setattr(_estimation, "_MAX_UNSPLIT_WIDTH", 10**6)
    expected = fr.ols(X, y, **options)
    assert_array_equal(fit.aliased, expected.aliased)
    assert_allclose(fit.params, expected.params, rtol=1e-9, atol=1e-10)
    assert_allclose(fit.cov, expected.cov, rtol=1e-7, atol=1e-10)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=1e-9)
    dependencies, expected_dependencies = (each._solution.degeneracy.dependencies for each in (fit, expected))
    scales = np.abs(expected_dependencies).max(axis=1, keepdims=True)
    assert_allclose(dependencies / scales, expected_dependencies / scales, atol=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_wide_design_interpolates_with_its_first_columns():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(40, 500)), rng.normal(size=40)
    fit = fr.ols(X, y)
    assert_allclose(fit.params[:40], np.linalg.solve(np.column_stack([np.ones(40), X[:, :39]]), y), rtol=1e-9)
    assert np.isnan(fit.params[40:]).all()
    assert_allclose(fit.predict(X), y, rtol=1e-9)
    X[7, 321] = 1e200
    with pytest.raises(ValueError, match="'x321' of X"):
        fr.ols(X, y)
