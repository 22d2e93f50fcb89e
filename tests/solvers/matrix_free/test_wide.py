"""Penalised fits with very many columns, against Newton's method in extended precision."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr

# The score and the expected curvature of one row, from its linear predictor.
ROW_DERIVATIVES = {
    "gaussian": lambda eta, y: (y - eta, np.ones_like(eta)),
    "binomial": lambda eta, y: (y - 1 / (1 + np.exp(-eta)), 1 / (2 + 2 * np.cosh(eta))),
    "poisson": lambda eta, y: (y - np.exp(eta), np.exp(eta)),
    "gamma": lambda eta, y: (y * np.exp(-eta) - 1, y * np.exp(-eta)),
    "inverse_gaussian": lambda eta, y: (
        y * np.exp(-2 * eta) - np.exp(-eta),
        2 * y * np.exp(-2 * eta) - np.exp(-eta),
    ),
}


def compute_optimum(X, y, family, l2, start, weights=1.0, offset=0.0, intercept=True):
    """Newton's method from `start`, with a long double gradient: it converges to the exact optimum."""
    X = np.asarray(X.toarray() if sparse.issparse(X) else X, np.longdouble)
    mean = X.mean(axis=0) * intercept
    A = np.column_stack([np.ones(len(X)), X - mean]) if intercept else X
    penalty = np.full(A.shape[1], l2, float)
    params = np.array(start, np.longdouble)
    if intercept:
        penalty[0] = 0
        params[0] += mean @ params[1:]
    for _ in range(4):
        score, curvature = ROW_DERIVATIVES[family](A @ params + offset, y)
        hessian = A.astype(float).T @ (A.T * weights * curvature).astype(float).T + np.diag(penalty)
        scale = np.diag(hessian) ** -0.5
        gradient = (A.T @ (weights * score) - penalty * params).astype(float)
        params += scale * np.linalg.solve(hessian * scale * scale[:, None], scale * gradient)
    if intercept:
        params[0] -= mean @ params[1:]
    return params.astype(float)


def assert_optimal(fit, X, y, **options):
    expected = compute_optimum(X, y, fit.family, fit.l2, fit.params, **options)
    tolerance = 1e-10 if fit.family == "gaussian" else 1e-8
    slopes = slice(int(options.get("intercept", True)), None)
    assert_allclose(fit.params, expected, rtol=tolerance, atol=tolerance * np.abs(expected[slopes]).max())


def generate_problem(n_rows, n_columns, family="gaussian", density=None, seed=0):
    rng = np.random.default_rng(seed)
    if density:
        X = sparse.random(n_rows, n_columns, density, "csr", random_state=rng)
    else:
        X = rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_rows, 1))
    eta = X @ rng.normal(size=n_columns)
    eta = (eta - eta.mean()) / eta.std()
    outcomes = {
        "gaussian": eta + rng.normal(size=n_rows),
        "binomial": rng.random(n_rows) < 1 / (1 + np.exp(-eta)),
        "poisson": rng.poisson(np.exp(eta)),
    }
    return X, outcomes.get(family, rng.gamma(3, np.exp(eta / 2) / 3))


SHAPES = {
    "few rows": (37, 301, None),
    "dense": (600, 163, None),
    "sparse": (150, 811, 0.02),
    "tall and sparse": (1500, 705, 0.005),
}


@pytest.mark.parametrize("family", ROW_DERIVATIVES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_family_reaches_the_optimum_with_weights_and_an_offset(shape, family):
    n_rows, n_columns, density = SHAPES[shape]
    X, y = generate_problem(n_rows, n_columns, family, density)
    rng = np.random.default_rng(1)
    options = {"weights": rng.integers(0, 4, n_rows) / 2, "offset": rng.normal(size=n_rows) / 4}
    assert_optimal(fr.glm(X, y, family=family, l2=0.7, **options), X, y, **options)


@pytest.mark.parametrize("seed", range(16))
def test_scales_offsets_and_penalties_of_any_size(seed):
    rng = np.random.default_rng(seed)
    family = ("gaussian", "binomial")[seed % 2]
    X, y = generate_problem(*((30, 200), (400, 160))[seed // 2 % 2], family, seed=seed)
    X = X * 10 ** rng.uniform(-2, 2, X.shape[1])
    intercept = seed < 12
    X[:, 5] = 1.7e9 * intercept + 1e6 * rng.random(len(X))
    X[:, 6], X[:, 7] = 0.1, X[:, 8]
    fit = fr.glm(X, y, family=family, l2=10 ** rng.uniform(-2, 3), intercept=intercept)
    assert_optimal(fit, X, y, intercept=intercept)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_rows_that_are_smooth_curves_or_duplicates(family):
    rng = np.random.default_rng(0)
    X = np.exp(-((np.linspace(0, 1, 400) - rng.random((40, 1))) ** 2) * 20)
    X[1] = X[0]
    y = (rng.random(40) < X[:, 200]).astype(float)
    assert_optimal(fr.glm(X, y, family=family, l2=1e-3), X, y)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("shape", [(40, 200), (310, 480)])
def test_columns_of_nearly_low_rank_or_far_from_zero(shape, family):
    X, y = generate_problem(*shape, family)
    rng = np.random.default_rng(0)
    for ill_conditioned in (
        X[:, :5] @ rng.normal(size=(5, shape[1])) + 1e-6 * X,
        X + 10 ** rng.uniform(0, 8, shape[1]),
    ):
        assert_optimal(fr.glm(ill_conditioned, y, family=family, l2=1.0), ill_conditioned, y)


@pytest.mark.parametrize("l2", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("shape", [*SHAPES.values(), (3000, 8, None), (3000, 60, 0.1)])
def test_a_weak_penalty_alone_determines_dependent_columns(shape, family, l2):
    """The optimum is orthogonal to the null vector, which is exact here, and so are the repeated rows."""
    n_rows, n_columns, density = shape
    X, y = generate_problem(n_rows, n_columns, family, density)
    X = (X.toarray() if density else X) * 2.0**30 // 1 / 2.0**24
    X[:, 2] = X[:, 0] + X[:, 1]
    X, y = np.vstack([X, X]), np.r_[y, y[::-1]] + 0.1
    coef = fr.glm(sparse.csr_array(X) if density else X, y, family=family, l2=l2).coef
    assert abs(coef[0] + coef[1] - coef[2]) < (1e-10 if family == "gaussian" else 1e-8) * np.abs(coef).max()


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_the_levels_of_a_category_sum_to_zero_under_a_weak_penalty(link):
    """The unpenalised intercept can absorb any constant that is added to all levels."""
    rng = np.random.default_rng(0)
    codes, x, offset = rng.integers(12, size=20_000), rng.normal(size=20_000), rng.normal(size=20_000) / 4
    y = x + codes / 12 + rng.logistic(size=20_000) > 0
    x[::50] = np.nan
    table, options = {"level": codes.astype(str), "x": x}, {"link": link, "offset": offset, "missing": "drop"}
    fit, unpenalized = fr.logistic(table, y, l2=1e-9, **options), fr.logistic(table, y, **options)
    assert abs(fit.coef[:12].sum()) < 1e-8
    assert_allclose(
        [fit.coef[-1], fit.deviance, fit.n_obs],
        [unpenalized.coef[-1], unpenalized.deviance, unpenalized.n_obs],
        1e-8,
    )


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_empty_sparse_columns_get_no_effect_and_change_nothing(family):
    X, y = generate_problem(200, 400, family, 0.02)
    indices = np.sort(np.random.default_rng(0).choice(50_000, 400, replace=False))
    hashed = sparse.csr_array((X.data, indices[X.indices], X.indptr), shape=(200, 50_000))
    fit = fr.glm(hashed, y, family=family, l2=0.5)
    expected = compute_optimum(X, y, family, 0.5, np.append(fit.intercept, fit.coef[indices]))
    assert_allclose(np.append(fit.intercept, fit.coef[indices]), expected, atol=1e-9)
    assert not np.delete(fit.coef, indices).any()


@pytest.mark.parametrize("mean_length", [1, 6, 11])
def test_sparse_rows_of_ragged_lengths(mean_length):
    X, y = generate_problem(1000, 320, density=mean_length / 320)
    fit = fr.ols(X, y, l2=0.5)
    assert_optimal(fit, X, y)
    assert_allclose(fit.predict(X), fit.intercept + X @ fit.coef, atol=1e-13)


@pytest.mark.parametrize("shape", ["few rows", "sparse"])
def test_several_targets_and_their_sums_of_squares(shape):
    n_rows, n_columns, density = SHAPES[shape]
    X, y = generate_problem(n_rows, 2 * n_columns, density=density)
    Y = np.column_stack([y, 1e6 + y[::-1]])
    fit = fr.ols(X, Y, l2=2.0)
    for k in range(2):
        assert_allclose(fit.params[:, k], fr.ols(X, Y[:, k], l2=2.0).params, rtol=1e-9, atol=1e-12)
    assert_allclose(fit.predict(X), fit.intercept + X @ fit.coef)
    assert_allclose(fit.deviance, ((Y - fit.predict(X)) ** 2).sum(axis=0), rtol=1e-6)
    assert_allclose(fit.null_deviance, n_rows * Y.var(axis=0))


@pytest.mark.parametrize("shape", ["few rows", "dense"])
def test_dropped_rows_do_not_affect_the_fit(shape):
    X, y = generate_problem(*SHAPES[shape][:2], "poisson")
    X_with_nan, y = X.copy(), y.astype(float)
    X_with_nan[0, 7] = y[1] = np.nan
    fit = fr.glm(X_with_nan, y, family="poisson", l2=1.0, missing="drop")
    assert_optimal(fit, X[2:], y[2:])
    mean = fit.predict(X[2:])
    assert fit.n_obs == len(y) - 2
    assert_allclose(fit.pearson_chi2, ((y[2:] - mean) ** 2 / mean).sum(), rtol=1e-4)
    assert_allclose(fit.deviance, (fit.residuals(X[2:], y[2:], kind="deviance") ** 2).sum(), rtol=1e-7)


@pytest.mark.parametrize("shape", ["few rows", "dense"])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_errors_name_the_column_and_row_of_an_infinite_value(shape, family):
    X, y = generate_problem(*SHAPES[shape][:2], family)
    X[3, 120] = np.inf
    for missing in ("raise", "drop"):
        with pytest.raises(ValueError, match=r"'x120' is infinite .* row 3"):
            fr.glm(X, y, family=family, l2=1.0, missing=missing)


@pytest.mark.parametrize("shape", ["few rows", "dense"])
def test_layouts_and_tables_agree(shape):
    pd = pytest.importorskip("pandas")
    X, y = generate_problem(*SHAPES[shape][:2], "binomial")
    X = (10 * X).round()
    mixed = pd.DataFrame(X).astype({0: "int32", 9: "float32"})
    for converted in (np.asfortranarray(X), X.astype(np.int16), X.astype(">f8"), np.ma.array(X), mixed):
        assert_optimal(fr.logistic(converted, y, l2=50.0), X, y)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_columns_that_explain_nothing_get_no_effect(family):
    X, y = generate_problem(150, 5_000, "binomial", 0.002)
    fit = fr.glm(sparse.vstack([X, X]), np.r_[y, ~y] * 0.6 + 0.1, family=family, l2=1.0)
    assert_allclose(fit.coef, 0, atol=1e-14)
    assert_allclose(fit.predict(X), 0.4)
    with pytest.raises(ValueError, match="too large"):
        fr.glm(X * 1e200, y, family=family, l2=1.0)


def test_a_category_with_too_many_levels_for_a_gram_matrix():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(40_000, size=60_000), rng.normal(size=60_000)
    y = rng.random(60_000) < 0.3 + 0.4 * (codes % 2)
    table = {"id": codes.astype(str), "x": x}
    fit = pickle.loads(pickle.dumps(fr.logistic(table, y, l2=2.0)))
    residuals = y - fit.predict(table)
    levels = np.unique(table["id"], return_inverse=True)[1]
    assert_allclose(np.append(np.bincount(levels, residuals), x @ residuals), 2 * fit.coef, atol=1e-7)
    assert abs(residuals.sum()) < 1e-7


@pytest.mark.parametrize("shape", [(60, 30_000, None), (3_000, 200, None), (5_000, 30_000, 0.0005)])
def test_results_are_bitwise_identical_for_any_thread_count(shape):
    n_rows, n_columns, density = shape
    X, y = generate_problem(n_rows, n_columns, "binomial", density)
    assert_array_equal(*(fr.logistic(X, y, l2=1.0, threads=threads).params for threads in (1, 3)))


@pytest.mark.parametrize("shape", ["few rows", "sparse"])
def test_start_and_max_iter_are_applied(shape):
    n_rows, n_columns, density = SHAPES[shape]
    X, y = generate_problem(n_rows, n_columns, "binomial", density)
    with pytest.raises(fr.ConvergenceError, match="max_iter") as caught:
        fr.logistic(X, y, l2=0.1, max_iter=2)
    assert caught.value.fit.predict(X).shape == (n_rows,)
    fit = fr.logistic(X, y, l2=0.1)
    assert fr.logistic(X, y, l2=0.1, start=fit.params).n_iter < 3
