"""The Gram, scatter and Cholesky kernels, at sizes just below and above each vector, panel and tile size."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table import CategoricalColumns, CsrColumns, Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import factor_matrix, matmul_transposed
from tests.simd.support import run_pass

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 13, 16, 17, 23, 24, 25, 47, 48, 49, 61, 97, 108]
ROW_COUNTS = [1, 7, 9, 127, 129, 257, 1000]


def draw_integers(shape, limit, seed=0):
    """Random integers, whose sums of products are exact in any order."""
    return np.random.default_rng(seed).integers(-limit, limit, shape)


def compute_gram(X, weights):
    A = np.c_[np.ones(len(X), X.dtype), X]
    return (A.T if weights is None else A.T * weights) @ A


def sum_high_and_low(result):
    """The lower triangle of a double-double matrix of integers, as Python integers."""
    ld = -(-result.n_columns // 8) * 8
    high_low = result.values[:, -ld * ld :].reshape(2, ld, ld)[:, : result.n_columns, : result.n_columns]
    return np.frompyfunc(int, 1, 1)(np.tril(high_low)).sum(axis=0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
def test_the_gram_matrix_of_small_integers_is_exact(width, weighted):
    for n in ROW_COUNTS:
        X, shift = draw_integers((n, width), 1000), draw_integers(width, 1000, 1)
        weights = np.abs(draw_integers(n, 5)) if weighted else None
        table = Table(n, [X.astype(float)], weights=weights)
        actual = run_pass(table, ReductionKind.MOMENTS, 1 + width, shift=np.r_[0.0, shift])
        assert_array_equal(actual.matrix, compute_gram(X - shift, weights))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "make_parts",
    [
        lambda X: [X],
        lambda X: [np.asfortranarray(X)],
        lambda X: [np.c_[X, X][:, : X.shape[1]]],
        lambda X: [X[::-1].copy()[::-1]],
        lambda X: list(X.T.copy()),
        lambda X: [X[:, 0].astype(float), np.asfortranarray(X[:, 1:])],
    ],
    ids=["rows", "fortran", "slice", "reversed", "columns", "mixed"],
)
def test_in_place_products_of_small_integers_are_exact(make_parts, dtype):
    for n, width in zip(itertools.cycle(ROW_COUNTS), WIDTHS[::-1], strict=False):
        X, y = draw_integers((n, width + 1), 1000), draw_integers(n, 9)
        shift, coef = np.r_[0, draw_integers(width + 1, 99, 1), 0], draw_integers(width + 2, 9, 2)
        table, A = Table(n, make_parts(X.astype(dtype)), [y]), np.c_[np.ones(n, int), X] - shift[:-1]
        actual = run_pass(
            table, ReductionKind.NEWTON, width + 2, needs_matrix=False, shift=shift, vectors=coef[None]
        )
        assert_array_equal(actual.gradient, (y - A @ coef) @ A)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_float32_hessian_pass_keeps_its_gradient_in_float64(width):
    for n in [16, 128, 1000]:
        X, y, weights = draw_integers((n, width), 20), draw_integers(n, 2**30, 1), draw_integers(n, 4, 2) ** 2
        table, A = Table(n, [X.astype(float)], [y], weights), np.c_[np.ones(n, int), X]
        actual = run_pass(
            table, ReductionKind.NEWTON, 1 + width, vectors=np.zeros((1, 1 + width)), use_float32_hessian=True
        )
        assert_array_equal(actual.matrix, compute_gram(X, weights))
        assert_array_equal(actual.gradient, weights * y @ A)
    X = np.full((64, width), 1 + 2.0**-30)
    actual = run_pass(
        Table(64, [X], [np.ones(64)]),
        ReductionKind.NEWTON,
        1 + width,
        vectors=np.zeros((1, 1 + width)),
        use_float32_hessian=True,
    )
    assert_array_equal(actual.matrix, 64)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("n", "width"), [(1, 1), (9, 3), (257, 7), (130, 8), (33, 13), (9, 49), (9000, 2)])
def test_the_double_double_gram_matrix_keeps_ninety_bits(n, width, weighted):
    X, weights = draw_integers((n, width), 2**40), np.abs(draw_integers(n, 5)) if weighted else None
    actual = run_pass(
        Table(n, [X.astype(float)], weights=weights), ReductionKind.MOMENTS, 1 + width, use_double_double=True
    )
    assert_array_equal(sum_high_and_low(actual), np.tril(compute_gram(X.astype(object), weights)))


@pytest.mark.parametrize("use_double_double", [False, True])
@pytest.mark.parametrize("n_dense", [0, 1, 3, 4, 8, 9])
@pytest.mark.parametrize("n", [1, 9, 257, 700])
def test_categorical_and_sparse_columns_give_the_dense_gram_matrix(n, n_dense, use_double_double):
    rng = np.random.default_rng(n)
    limit = 2**28 if use_double_double else 1000
    dense, codes, weights = draw_integers((n, n_dense), limit), rng.integers(0, 12, n), rng.integers(0, 4, n)
    sparse_columns = draw_integers((n, 19), limit, 1) * (rng.random((n, 19)) < 0.1)
    csr = sparse.csr_array(sparse_columns)
    parts = [
        CategoricalColumns(codes, np.arange(-1, 11), 11),
        dense,
        CsrColumns(csr.indptr, csr.indices, csr.data, 19),
    ]
    X = np.c_[np.eye(12, dtype=int)[codes, 1:], dense, sparse_columns]
    actual = run_pass(
        Table(n, parts, weights=weights),
        ReductionKind.MOMENTS,
        1 + X.shape[1],
        use_double_double=use_double_double,
    )
    if use_double_double:
        assert_array_equal(sum_high_and_low(actual), np.tril(compute_gram(X.astype(object), weights)))
    else:
        assert_array_equal(actual.matrix, compute_gram(X, weights))


@pytest.mark.parametrize("use_double_double", [False, True])
@pytest.mark.parametrize("n_coded", [0, 1])
@pytest.mark.parametrize("leading, trailing", [(0, 0), (3, 0), (0, 1), (2, 9)])
@pytest.mark.parametrize("lengths", [(0, 1), (4, 5), (3, 6), (0, 20)], ids=str)
def test_sparse_gram_is_exact_with_nearly_dense_leading_and_trailing_columns(
    lengths, leading, trailing, n_coded, use_double_double
):
    rng, n = np.random.default_rng(0), 601
    middle = rng.random((n, 90)).argsort(axis=1) < rng.integers(*lengths, (n, 1))
    stored = np.c_[rng.random((n, leading)) < 0.9, middle, rng.random((n, trailing)) < 0.9]
    X, y = (
        draw_integers(stored.shape, 2**24 if use_double_double else 1000, 1) * stored,
        draw_integers((n, 1), 9),
    )
    csr, codes, weights = sparse.csr_array(X), rng.integers(0, 5, n), rng.integers(0, 4, n)
    parts = [
        CsrColumns(csr.indptr, csr.indices, csr.data, X.shape[1]),
        *[CategoricalColumns(codes, range(5), 5)] * n_coded,
    ]
    A = np.c_[np.ones(n, int), X, np.eye(5, dtype=int)[codes, : 5 * n_coded], y]
    actual = run_pass(
        Table(n, parts, [y], weights), ReductionKind.MOMENTS, A.shape[1], use_double_double=use_double_double
    )
    assert_array_equal(
        np.tril(sum_high_and_low(actual) if use_double_double else actual.matrix), np.tril(A.T * weights @ A)
    )


@pytest.mark.parametrize("size", [*WIDTHS, 209])
def test_cholesky_agrees_with_lapack(size):
    X = np.random.default_rng(size).standard_normal((2 * size + 5, size))
    A = X.T @ X
    pivots, inverse_factor, dependencies = factor_matrix(A, np.zeros(size), ExecutionContext(2))
    lower = np.linalg.cholesky(A)
    assert_allclose(pivots, lower.diagonal() ** 2, rtol=1e-13)
    assert_allclose(inverse_factor, np.linalg.inv(lower).T, atol=1e-14)
    assert dependencies.shape == (0, size)


@pytest.mark.parametrize(("size", "dependent_column"), [(3, 2), (9, 8), (25, 16), (50, 17), (50, 49)])
def test_cholesky_drops_a_dependent_column_and_returns_its_combination(size, dependent_column):
    X = draw_integers((3 * size, size), 100).astype(float)
    X[:, dependent_column] = X[:, 0] - 2 * X[:, 1]
    A, kept = X.T @ X, np.arange(size) != dependent_column
    pivots, inverse_factor, dependencies = factor_matrix(A, 1e-13 * A.diagonal(), ExecutionContext(1))
    assert_array_equal(pivots != 0, kept)
    assert_allclose(dependencies, [np.r_[-1, 2, np.zeros(size - 2)] + ~kept], atol=1e-12)
    assert_allclose(
        (inverse_factor @ inverse_factor.T)[kept][:, kept] @ A[kept][:, kept], np.eye(size - 1), atol=1e-12
    )


@pytest.mark.parametrize(("rows", "columns", "terms"), [(1, 1, 1), (4, 5, 9), (49, 17, 193), (97, 33, 7)])
def test_products_of_rows_are_exact_for_integers(rows, columns, terms):
    b, a = draw_integers((rows, terms), 1000), draw_integers((columns, terms), 1000, 1)
    assert_array_equal(matmul_transposed(b, a, ExecutionContext(2)), b @ a.T)
