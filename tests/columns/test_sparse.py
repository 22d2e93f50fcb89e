"""SciPy sparse input stays sparse and unmodified, and corrupt matrices are rejected."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from tests.support.datasets import get_dense_X, get_dense_y

DENSE = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 4, 0], [0, 5, 0, 6.0]])


@pytest.mark.parametrize("container_type", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("dtype", ["f8", "i1", "?"])
def test_every_format_equals_dense(container_type, layout, dtype):
    matrix = getattr(sparse, f"{layout}_{container_type}")(DENSE.astype(dtype))
    assert_array_equal(get_dense_X(build_dataset(matrix, None)), DENSE.astype(dtype))


def test_canonical_csr_is_not_copied():
    matrix = sparse.csr_array(DENSE)
    assert np.shares_memory(build_dataset(matrix, None).table.parts[0].data, matrix.data)


@pytest.mark.parametrize("constructor", [sparse.csr_array, sparse.csc_array])
def test_unsorted_and_repeated_entries_are_summed_in_a_copy(constructor):
    matrix = constructor(
        (np.array([1.0, 2, 4, 8]), np.array([2, 0, 2, 1]), np.array([0, 3, 3, 4])), shape=(3, 3)
    )
    before = pickle.dumps((matrix.data, matrix.indices, matrix.indptr))
    assert_array_equal(get_dense_X(build_dataset(matrix, None)), matrix.toarray())
    assert pickle.dumps((matrix.data, matrix.indices, matrix.indptr)) == before


def test_sparse_outcome():
    assert_array_equal(get_dense_y(build_dataset(DENSE, sparse.csc_array(DENSE[:, :2]))), DENSE[:, :2])


@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize(
    ("layout", "array"),
    [(layout, array) for layout in ("csr", "csc", "bsr") for array in ("indices", "indptr")]
    + [("coo", "row"), ("coo", "col")],
)
def test_invalid_indices_are_rejected(layout, array, value):
    matrix = sparse.coo_array(DENSE).asformat(layout)
    getattr(matrix, array)[-1] = value
    with pytest.raises(ValueError, match="X is a corrupt"):
        build_dataset(matrix, None)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dia"])
def test_truncated_data_arrays_are_rejected(layout):
    matrix = sparse.coo_array(DENSE).asformat(layout)
    matrix.data = matrix.data[:-1]
    with pytest.raises(ValueError, match="X is a corrupt"):
        build_dataset(matrix, None)


def test_complex_is_rejected():
    with pytest.raises(TypeError, match="complex"):
        build_dataset(sparse.csr_array(DENSE * 1j), None)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_predictions_from_csr_equal_those_from_dense(family):
    rng = np.random.default_rng(0)
    X = sparse.random(3001, 40, 0.1, "csr", random_state=rng)
    fit = fr.glm(X, rng.random(3001), family=family)
    eta = fit.intercept + X.toarray() @ fit.coef
    assert_allclose(fit.predict_linear(X), eta, atol=1e-14)
    assert_allclose(fit.predict(X), eta if family == "gaussian" else 1 / (1 + np.exp(-eta)), atol=1e-14)


@pytest.mark.parametrize(
    ("array", "value", "message"),
    [("data", np.nan, "row 3"), ("data", np.inf, "row 3")]
    + [(array, value, "corrupt") for array in ("indices", "indptr") for value in (-1, 10**6)],
)
def test_predictions_reject_an_invalid_csr_matrix(array, value, message):
    matrix = sparse.csr_array(DENSE)
    fit = fr.ols(matrix, [1, 2, 3, 5], l2=1.0)
    getattr(matrix, array)[-1] = value
    with pytest.raises(ValueError, match=message):
        fit.predict(matrix)
