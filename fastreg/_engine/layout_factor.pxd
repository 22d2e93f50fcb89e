# A pass's inverse Cholesky factor in the column order of a layout that keeps sparse columns sparse.

from libc.string cimport memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.reductions cimport PassRequest
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout
from fastreg._simd.interface cimport GRAM_PANEL, Columns, Matrix, pad_length

cdef enum:
    FACTOR_TILE_ROWS = 256  # rows of the factor per call of the Gram kernel, and between polls for cancellation


cdef inline Py_ssize_t get_layout_factor_length(const ColumnLayout* layout) noexcept nogil:
    cdef Py_ssize_t ld = pad_length(layout.n_columns)
    return 2 * ld * (ld + GRAM_PANEL)


cdef inline void load_layout_factor(PassRequest* request, const ColumnLayout* layout, Py_ssize_t n_rows,
                                    double* buffer, ExecutionContext context) noexcept nogil:
    """Set request.transposed_factor and request.quadratic_form, in `buffer`, for a pass over `n_rows` rows."""
    cdef Matrix factor = request.inverse_cholesky_factor
    cdef Py_ssize_t n_columns = layout.n_columns, ld = pad_length(n_columns), first, i, j
    cdef Matrix transposed = Matrix(buffer, ld, 0), form = Matrix(buffer + ld * ld, ld, 0)
    cdef double value
    memset(buffer, 0, 2 * ld * ld * sizeof(double))
    for j in range(n_columns):
        for i in range(request.n_columns if 0 <= layout.position[j] < request.n_columns else 0):
            transposed.data[j * ld + i] = factor.data[i * factor.ld + layout.position[j]]
    request.transposed_factor = transposed
    # With fewer rows than columns, the Gram matrix of the factor would cost more than it saves.
    if n_rows < n_columns:
        return
    for first from 0 <= first < ld by FACTOR_TILE_ROWS:
        simd.add_gram(Columns(buffer + first, n_columns, min(<Py_ssize_t>FACTOR_TILE_ROWS, ld - first), ld, 0), NULL,
                      buffer + 2 * ld * ld, form, NULL)
        if not context.poll_cancellation(0, <double>FACTOR_TILE_ROWS * ld * ld):
            return
    for i in range(n_columns):
        for j in range(i):
            value = 2 * form.data[i * ld + j]
            form.data[i * ld + j] = value
            form.data[j * ld + i] = value if i >= layout.n_dense else 0
    request.quadratic_form = form
