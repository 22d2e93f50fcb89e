# cython: boundscheck=False
"""Leave-one-out estimates, from a Cython loop that calls fastreg without the GIL."""

from fastreg.cython_api cimport STATUS_OK, Status, fit_least_squares

import numpy as np


def fit_without_each_row(const double[:, ::1] X, const double[::1] y):
    cdef Py_ssize_t row_count = X.shape[0], column_count = X.shape[1], row
    cdef double[::1] weights = np.ones(row_count)
    cdef double[:, ::1] params = np.empty((row_count, 1 + column_count))
    cdef int status = STATUS_OK
    if len(y) != row_count:
        raise ValueError(f"y has {len(y)} rows, but X has {row_count}")
    with nogil:
        for row in range(row_count):
            weights[row] = 0
            status = fit_least_squares(&X[0, 0], row_count, column_count, column_count, 1, &y[0], &weights[0],
                                       &params[row, 0], NULL)
            weights[row] = 1
            if status != STATUS_OK:
                break
    if status != STATUS_OK:
        raise ValueError(f"the fit without row {row} returned {(<object><Status>status).name}")
    return np.asarray(params)
