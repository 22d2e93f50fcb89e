"""The low-level functions of `fastreg.kernels`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    FAMILIES,
    MODELS,
    SEEDS,
    fit_reference_model,
    make_deterministic_settings,
    make_family_argument,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")


@make_deterministic_settings(60)
@given(
    SEEDS, st.sampled_from([1, 7, 8, 9, 127, 129, 255, 257, 4095, 4097]), st.integers(1, 40), st.booleans()
)
def test_gram_is_the_weighted_cross_product(seed, n_rows, n_columns, is_weighted):
    X, y = simulate_problem(seed, n_rows=n_rows, n_columns=n_columns)
    weights = np.random.default_rng(seed).random(n_rows) if is_weighted else None
    scaled = X.T * weights if is_weighted else X.T
    gram, moment = fr.kernels.gram(X, y, weights)
    assert_allclose(gram, scaled @ X, rtol=1e-12, atol=1e-12 * n_rows, strict=True)
    assert_allclose(moment, scaled @ y, rtol=1e-12, atol=1e-12 * n_rows, strict=True)
    assert_array_equal(gram, gram.T)
    assert_allclose(fr.kernels.gram(X, weights=weights), gram, rtol=1e-12, atol=1e-12 * n_rows)


def test_gram_takes_several_targets():
    X = simulate_problem(1, n_columns=5)[0]
    assert_allclose(fr.kernels.gram(X[:, :3], X[:, 3:])[1], X[:, :3].T @ X[:, 3:], rtol=1e-12, strict=True)


@pytest.mark.parametrize("n_columns", [1, 2, 9, 64, 65, 203])
@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_cholesky_solve_matches_lapack_and_does_not_modify_its_input(n_columns, shape):
    rng = np.random.default_rng(n_columns)
    factor = rng.normal(size=(2 * n_columns + 3, n_columns))
    A, b = factor.T @ factor, rng.normal(size=(n_columns, *shape))
    A.flags.writeable = b.flags.writeable = False
    assert_allclose(
        fr.kernels.cholesky_solve(A, b), np.linalg.solve(A, b), rtol=1e-9, atol=1e-14, strict=True
    )


def test_cholesky_solve_is_invariant_to_diagonal_scaling():
    scales = np.array([1e-100, 1, 1e100])
    A = np.outer(scales, scales) * (np.eye(3) + 1)
    assert_allclose(fr.kernels.cholesky_solve(A, 4 * scales), 1 / scales, rtol=1e-14)


def test_cholesky_solve_names_the_pivot_that_fails():
    X = simulate_problem(2)[0]
    X = np.c_[X[:, :2], X[:, 0] / 3 + X[:, 1] / 7, X[:, 2]]
    for A in [X.T @ X, np.diag([1.0, 2, -1, 3])]:
        with pytest.raises(np.linalg.LinAlgError, match="pivot 2"):
            fr.kernels.cholesky_solve(A, np.ones(4))


@pytest.mark.parametrize(
    "A, b",
    [(np.ones((2, 3)), np.ones(2)), (np.eye(2), np.ones(3)), (np.eye(2), [1, np.nan]), ([[np.inf]], [1])],
)
def test_cholesky_solve_rejects_invalid_input(A, b):
    with pytest.raises(ValueError, match=r"\b(A|b)\b"):
        fr.kernels.cholesky_solve(A, b)


@pytest.mark.parametrize("family, link", MODELS)
def test_gradient_and_irls_step_follow_their_formulas(family, link):
    X, y = simulate_problem(3, family, link, n_rows=300)
    A, weights, offset = oracles.build_design_matrix(X), 1 + np.arange(300) % 3, np.linspace(0, 0.01, 300)
    params = 0.9 * fit_reference_model(X, y, family, link).params
    _, score, fisher, _ = oracles.compute_row_terms(y, A @ params + offset, family, link, FAMILIES[family])
    gradient = -A.T @ (weights * score)
    options = {"family": make_family_argument(family), "link": link, "weights": weights, "offset": offset}
    assert_allclose(fr.kernels.gradient(A, y, params, **options), gradient, rtol=1e-9)
    step = np.linalg.solve((A.T * (weights * fisher)) @ A, gradient)
    assert_allclose(fr.kernels.irls_step(A, y, params, **options), params - step, rtol=1e-9)


@pytest.mark.parametrize("kernel", [fr.kernels.gradient, fr.kernels.irls_step])
def test_glm_kernels_reject_invalid_input(kernel):
    X, y = simulate_problem(4, "binomial")
    for params in [np.zeros(2), [0, np.nan, 0]]:
        with pytest.raises(ValueError, match="params"):
            kernel(X, y, params)
    with pytest.raises(ValueError, match="params"):
        kernel(X, y, [-1, -1, -1], family="poisson", link="identity")
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="row 5"):
        kernel(X, y, np.zeros(3))
    with pytest.raises(ValueError, match="row 5"):
        fr.kernels.gram(X)


def test_kernels_and_fits_can_run_in_several_threads_at_once():
    def run_kernels_and_fit(seed):
        X, y = simulate_problem(seed, "binomial", n_rows=40_000, n_columns=6)
        return np.r_[
            fr.kernels.gram(X).ravel(), fr.kernels.irls_step(X, y, np.zeros(6)), fr.logistic(X, y).params
        ]

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(
            list(pool.map(run_kernels_and_fit, range(8))), list(map(run_kernels_and_fit, range(8)))
        )


def test_a_category_keeps_every_level_since_there_is_no_intercept():
    X, y = {"g": list("abcabc")}, np.arange(6.0)
    assert_array_equal(fr.kernels.gram(X), 2 * np.eye(3))
    assert_allclose(fr.kernels.irls_step(X, y, np.zeros(3), family="gaussian"), [1.5, 2.5, 3.5])


def test_masked_entries_are_rejected():
    with pytest.raises(ValueError, match=r"b\[1\]"):
        fr.kernels.cholesky_solve(np.eye(2), np.ma.array([1.0, 2], mask=[False, True]))


@pytest.mark.parametrize("row_count", [1, 7, 8, 13, 64, 255, 256, 257, 1001])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "int32"])
def test_short_arrays_give_exact_integer_products(row_count, layout):
    rng = np.random.default_rng(row_count)
    for column_count in (1, 3, 4, 9, 16, 17, 47, 130):
        integers = rng.integers(-99, 100, (row_count, column_count))
        y, params = rng.integers(-99, 100, row_count), rng.integers(-9, 10, column_count)
        X = {
            "C": integers.astype(float),
            "F": integers.astype(float, order="F"),
            "strided": np.repeat(integers.astype(float), 2, axis=0)[::2],
            "int32": integers.astype(np.int32),
        }[layout]
        matrix, cross_products = fr.kernels.gram(X, y, threads=2)
        assert_array_equal(matrix, integers.T @ integers)
        assert_array_equal(fr.kernels.gram(X), matrix)
        assert_array_equal(cross_products, integers.T @ y)
        assert_array_equal(fr.kernels.gradient(X, y, params), integers.T @ (integers @ params - y))


@pytest.mark.parametrize("row", [0, 7, 8, 12])
@pytest.mark.parametrize("column_count", [2, 9])
def test_short_arrays_report_a_non_finite_row(row, column_count):
    X = np.ones((13, column_count))
    X[row, 1] = np.inf
    for call in (
        lambda: fr.kernels.gram(X),
        lambda: fr.kernels.gradient(X, np.ones(13), np.zeros(column_count)),
    ):
        with pytest.raises(ValueError, match=f"row {row}"):
            call()
