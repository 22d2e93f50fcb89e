"""Predict from a SciPy CSR matrix in one pass that also validates it, with no cost per column.

A Table validates the indices in a separate pass and plans a layout over all columns. Either step takes longer than this
product.
"""

from libc.stdint cimport int32_t
from libc.string cimport memcpy

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.csr_validation cimport has_invalid_indices, has_invalid_indptr
from fastreg._engine.table cimport describe_array
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport is_contiguous
from fastreg._simd.interface cimport IDENTITY, Columns, Link, SparseEntries, StridedBlock, pad_length

import numpy as np

cdef enum:
    TILE_ROWS = 256
    TASK_ROWS = 4 * TILE_ROWS
    CYCLES_PER_ENTRY = 4  # estimated cost of one stored entry or one row


cdef struct CsrPrediction:
    SparseEntries matrix
    Py_ssize_t n_entries
    int32_t width
    const double* coef
    double intercept
    Link link
    double* out
    bint failed
    void* context


cdef bint is_in_bounds(const CsrPrediction* prediction, SparseEntries tile) noexcept nogil:
    """The product needs no sorted or unique indices, so only their range is checked."""
    return not (
        has_invalid_indptr(<const int32_t*>tile.row_start, tile.n_rows, prediction.n_entries)
        or has_invalid_indices(<const int32_t*>tile.index, tile.row_start[0], tile.row_start[tile.n_rows],
                               prediction.width, NULL)
    )


cdef void predict_rows(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef CsrPrediction* prediction = <CsrPrediction*>task_data
    cdef double[TILE_ROWS] eta, non_finite_flags
    cdef SparseEntries tile = prediction.matrix
    cdef Py_ssize_t stop = min((task + 1) * TASK_ROWS, prediction.matrix.n_rows), first, n_padded, i
    for first from task * TASK_ROWS <= first < stop by TILE_ROWS:
        tile.row_start = prediction.matrix.row_start + first
        tile.n_rows = min(<Py_ssize_t>TILE_ROWS, stop - first)
        n_padded = pad_length(tile.n_rows)
        if not is_in_bounds(prediction, tile):
            prediction.failed = True
            return
        for i in range(n_padded):
            eta[i] = prediction.intercept
        simd.multiply_sparse(tile, prediction.coef, eta)
        if simd.find_non_finite(Columns(&eta[0], 1, n_padded, 0, 0), non_finite_flags):
            prediction.failed = True
        if prediction.link != IDENTITY:
            simd.apply_inverse_link(prediction.link, eta, n_padded)
        memcpy(prediction.out + first, eta, tile.n_rows * sizeof(double))
    cdef double work = TASK_ROWS * (1.0 + prediction.n_entries // prediction.matrix.n_rows)
    (<ExecutionContext>prediction.context).poll_cancellation(worker, work)


cdef void* get_contiguous_data(object array, object dtype) except? NULL:
    """Return the data pointer of `array`, or NULL unless it is a 1-D ndarray of `dtype` readable as a C array."""
    cdef StridedBlock block
    if type(array) is not np.ndarray or array.dtype != dtype or array.ndim != 1:
        return NULL
    describe_array(&block, array)
    return <void*>block.data if is_contiguous(&block) else NULL


def predict_csr(X, coef, double intercept, int link, threads):
    """Return each row's mean, or None if the caller must use the general path.

    That is, unless X is a valid, finite CSR matrix with int32 indices, float64 data and len(coef) columns.
    """
    if X.format != "csr" or X.shape[1:] != coef.shape or not 0 < len(coef) < 2 ** 31:
        return None
    indptr, indices, data = X.indptr, X.indices, X.data
    cdef Py_ssize_t n_rows = X.shape[0]
    cdef SparseEntries matrix = SparseEntries(
        <int*>get_contiguous_data(indptr, np.int32), <int*>get_contiguous_data(indices, np.int32),
        <double*>get_contiguous_data(data, np.float64), n_rows, 0,
    )
    cdef const double* coef_data = <const double*>get_contiguous_data(coef, np.float64)
    if not (matrix.row_start and matrix.index and matrix.value and coef_data and len(indptr) == n_rows + 1 > 1):
        return None
    cdef ExecutionContext context = ExecutionContext(threads)
    out = np.empty(n_rows)
    cdef CsrPrediction prediction = CsrPrediction(
        matrix, min(len(indices), len(data)), len(coef), coef_data, intercept, <Link>link, get_pointer(out), False,
        <void*>context,
    )
    cdef double work = <double>CYCLES_PER_ENTRY * (n_rows + prediction.n_entries)
    with nogil:
        context.run_tasks(predict_rows, &prediction, (n_rows - 1) // TASK_ROWS + 1, context.choose_worker_count(work))
    context.check_status()
    return None if prediction.failed else out
