"""The panels of the Cholesky factorisation, and the solve without an inverse factor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastreg import kernels
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._linalg.cholesky import factor_matrix


@pytest.mark.parametrize("size", [0, 1, 24, 25, 31, 32, 33, 63, 65, 97, 330])
@pytest.mark.parametrize("n_rhs", [0, 1, 3, 40])
def test_solve_matches_numpy(size, n_rhs):
    rng = np.random.default_rng(size)
    X, b = rng.normal(size=(2 * size, size)), rng.normal(size=(n_rhs, size)).T
    A = X.T @ X
    assert_allclose(kernels.cholesky_solve(A[::-1, ::-1], b), np.linalg.solve(A[::-1, ::-1], b), atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_singular_matrix_raises_although_rounding_leaves_a_positive_pivot(seed):
    """The last column is the small difference of two others, whose rounding errors dominate its pivot."""
    X = np.random.default_rng(seed).integers(-9, 10, (200, 10 + 4 * seed))
    X[:, 1] = 10_001 * X[:, 0] + X[:, -1]
    with pytest.raises(np.linalg.LinAlgError, match=f"pivot {X.shape[1] - 1} "):
        kernels.cholesky_solve(X.T @ X, X[0])


@pytest.mark.parametrize("index", [(99, 3), (3, 99), (40, 41), (70, 70)])
def test_every_entry_is_validated(index):
    A = np.eye(100)
    A[index] = np.inf
    with pytest.raises(ValueError, match=rf"A\[{index[0]}, {index[1]}\] is not"):
        kernels.cholesky_solve(A, np.ones(100))
    A[index] = -0.1
    with pytest.raises(ValueError, match="positive definite" if index[0] == index[1] else "symmetric"):
        kernels.cholesky_solve(A, np.ones(100))


def test_noise_of_an_earlier_panel_drops_a_column():
    X = np.random.default_rng(0).normal(size=(900, 600))
    X[:, 170] = X[:, 5] + 1e-3 * X[:, 170]
    A, noise = X.T @ X, np.zeros(600)
    noise[5] = 1e-4 * A[5, 5]
    pivots, inverse_factor, _ = factor_matrix(A, noise, ExecutionContext(3))
    assert np.flatnonzero(pivots == 0).tolist() == [170]
    kept = np.ix_(pivots > 0, pivots > 0)
    assert_allclose((inverse_factor @ inverse_factor.T)[kept], np.linalg.inv(A[kept]), atol=1e-14)
    assert_array_equal(inverse_factor, factor_matrix(A, noise, ExecutionContext(1))[1])
