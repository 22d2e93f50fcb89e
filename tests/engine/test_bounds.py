"""No input makes a kernel read or write outside its arrays."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import fastreg as fr
from fastreg._engine.reductions import MaxStatistic, ReductionKind
from fastreg._engine.table import CategoricalColumns, CsrColumns, Table
from tests.simd.conftest import cpu_target  # noqa: F401
from tests.simd.support import run_pass
from tests.support.subprocesses import linux_only


def copy_with_guard_pages(array, at_end):
    """Copy `array` so that it ends (`at_end`) or starts at a guard page, where any access segfaults."""
    padded_bytes = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, padded_bytes + 2 * mmap.PAGESIZE), np.uint8)
    for guard_offset in (0, mmap.PAGESIZE + padded_bytes):
        address = ctypes.c_void_p(memory.ctypes.data + guard_offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (padded_bytes - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


def compute_all_results(X, y, weights, groups):
    fit = fr.ols(X, y, weights=weights, offset=weights, clusters=groups)
    return [
        fit.std_errors,
        fit.predict(X, offset=weights),
        fr.logistic(X, y, l2=1).params,
        fr.gradient_descent(X, y, batch_size=7, learning_rate=1e-4, max_iter=2, tol=0).params,
        fr.standardize(X),
        fr.grouped(X, y, groups).params,
        fr.rolling(X, y, 30).params,
        fr.scan(X, y).coef,
        fr.scan(X, y, family="binomial").coef,
    ]


@linux_only
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "?"])
def test_arrays_adjacent_to_a_page_boundary(dtype, order):
    rng = np.random.default_rng(0)
    for n_rows, width in [(64, 1), (67, 2), (72, 3), (129, 5), (256, 9), (263, 17)]:
        X, y = (
            np.asarray(rng.integers(0, 3, (n_rows, width)), dtype, order),
            rng.integers(0, 2, n_rows).astype(dtype),
        )
        arrays = [X, y, rng.random(n_rows), np.arange(n_rows) % 3]
        expected = compute_all_results(*arrays)
        for at_end in (True, False):
            actual = compute_all_results(*(copy_with_guard_pages(array, at_end) for array in arrays))
            for result, expected_result in zip(actual, expected, strict=True):
                assert_array_equal(result, expected_result)


def make_sparse_problem(matrix_type):
    rng = np.random.default_rng(0)
    return matrix_type(rng.standard_normal((301, 20)) * (rng.random((301, 20)) < 0.1)), rng.standard_normal(
        301
    )


@linux_only
def test_a_sparse_matrix_that_ends_at_a_page_boundary():
    X, y = make_sparse_problem(sparse.csr_array)
    expected = fr.ols(X, y).params
    X.data, X.indices, X.indptr = (
        copy_with_guard_pages(array, True) for array in (X.data, X.indices, X.indptr)
    )
    assert_array_equal(fr.ols(X, y).params, expected)


@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("field", ["indices", "indptr"])
@pytest.mark.parametrize("index", [0, 7, -1])
@pytest.mark.parametrize("value", [-1, -(2**31), 10**6, 2**31 - 1])
def test_invalid_sparse_indices_raise_value_error(matrix_type, field, index, value):
    X, y = make_sparse_problem(matrix_type)
    fit = fr.ols(X, y)
    getattr(X, field)[index] = value
    for call in (lambda: fr.ols(X, y), lambda: fit.predict(X), lambda: fr.covariance(X)):
        with pytest.raises(ValueError, match="corrupt"):
            call()


def test_a_sparse_part_with_too_few_values_raises_value_error():
    with pytest.raises(ValueError, match="row 1"):
        CsrColumns(np.array([0, 1, 3]), np.array([0, 0, 1]), np.ones(2), 2)


@pytest.mark.parametrize("n_levels", [2, 30], ids=["expanded", "scattered"])
@pytest.mark.parametrize("code", [-2, 30, 2**31, 2**63 - 1, -(2**63)])
def test_a_code_out_of_range_only_invalidates_the_sums(code, n_levels):
    codes = np.arange(100) % n_levels
    codes[57] = code
    actual = run_pass(
        Table(100, [CategoricalColumns(codes, np.arange(n_levels), n_levels)]),
        ReductionKind.MOMENTS,
        1 + n_levels,
    )
    assert actual.maxima[MaxStatistic.INVALID] or not np.isfinite(actual.matrix.diagonal()).all()


def test_a_categorical_code_out_of_range_raises_value_error():
    pd = pytest.importorskip("pandas")
    codes = np.arange(100, dtype=np.int8) % 3
    codes[57] = 100
    frame = pd.DataFrame({"level": pd.Categorical.from_codes(codes, list("abc"), validate=False)})
    with pytest.raises(ValueError, match="level"):
        fr.ols(frame, np.arange(100.0))
