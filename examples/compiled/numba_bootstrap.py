"""A bootstrap whose fits run in Numba's `prange`. It needs Numba."""

import ctypes

import numba
import numpy as np
from numba.extending import get_cython_function_address

import fastreg as fr

pointer, count = ctypes.c_void_p, ctypes.c_ssize_t
signature = ctypes.CFUNCTYPE(ctypes.c_int, pointer, count, count, count, count, *[pointer] * 4)
fit_least_squares = signature(get_cython_function_address("fastreg.cython_api", "fit_least_squares"))


@numba.njit
def fit_weighted(X, y, weights, params):
    """`X` is C-contiguous, and the 0 is a NULL `std_errors`."""
    row_count, column_count = X.shape
    return fit_least_squares(
        X.ctypes, row_count, column_count, column_count, 1, y.ctypes, weights.ctypes, params.ctypes, 0
    )


@numba.njit(parallel=True)
def fit_resamples(X, y, counts):
    """A resample is a weight for each row, so `X` is never copied."""
    params, statuses = np.empty((len(counts), 1 + X.shape[1])), np.empty(len(counts), np.int32)
    for i in numba.prange(len(counts)):
        statuses[i] = fit_weighted(X, y, counts[i], params[i])
    return params, statuses


rng = np.random.default_rng(0)
X = rng.normal(size=(500, 3))
y = 1 + X @ [2, 0, -1] + (1 + abs(X[:, 0])) * rng.normal(size=500)
counts = rng.multinomial(500, np.full(500, 1 / 500), size=5000).astype(float)

params, statuses = fit_resamples(X, y, counts)
assert not statuses.any()
np.testing.assert_allclose(params[-1], fr.ols(X, y, weights=counts[-1]).params, rtol=1e-10)
print("bootstrap errors:", params.std(axis=0).round(4))
print("HC0 errors:      ", fr.ols(X, y, cov_type="HC0").std_errors.round(4))
