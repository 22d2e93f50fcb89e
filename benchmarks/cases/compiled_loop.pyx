# cython: boundscheck=False
"""A compiled loop over `fastreg.cython_api`, which excludes the cost of a call from Python."""

from fastreg.cython_api cimport fit_least_squares


def repeat_fit(const double[:, ::1] X, const double[::1] y, double[:, ::1] out, Py_ssize_t repeat_count):
    cdef int status = 0
    with nogil:
        for _ in range(repeat_count):
            status |= fit_least_squares(&X[0, 0], X.shape[0], X.shape[1], X.shape[1], 1, &y[0], NULL, &out[0, 0],
                                        &out[1, 0])
    if status:
        raise RuntimeError(f"fit_least_squares returned status={status}")
