# The deviance and its derivatives on a working set of columns, which are stored by column.

from fastreg._engine.arena cimport Arena
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.row_source cimport RowSource
from fastreg._simd.interface cimport Columns, pad_length
from fastreg._solvers.matrix_free.objective cimport Likelihood


cdef struct StoredColumn:
    int* rows  # NULL for a dense column, whose values are shifted and padded
    double* values
    Py_ssize_t n_entries


cdef struct RowScan:
    # A pass over X that counts the sparse entries in each block of rows or, if `counts` is NULL, copies columns.
    void* source
    int* counts  # for each block and layout column
    const int* slots  # for each layout column, its index among the `n_columns` to copy, or -1
    StoredColumn* parts  # for each block and copied column, where its entries are appended
    Py_ssize_t n_columns
    int* selected  # scratch for each worker


cdef class ColumnLikelihood(RowSource):
    # Coefficient j * n_outputs + c belongs to column j and output c. Column 0 is the column of ones.
    cdef Likelihood likelihood  # of all columns
    cdef Arena arena
    cdef StoredColumn* columns
    cdef Py_ssize_t n_columns, n_outputs, n_row_blocks
    cdef readonly Py_ssize_t n_entries
    cdef object entry_counts, layout_indices
    cdef bint has_intercept

    # From the last pass, for each output and row.
    cdef Columns residuals  # minus the derivative with respect to eta; followed by two columns of scratch
    cdef Columns curvatures
    cdef Columns etas
    # From the last pass, for each coefficient, with the curvatures as weights.
    cdef double* gradient
    cdef double* means  # 0 without an intercept
    cdef double* squares  # about the mean
    cdef double* norms  # about zero

    cdef void multiply(self, const double* vector, Columns out) noexcept nogil
    cdef void sum_column(self, Py_ssize_t j, Py_ssize_t output, double* gradient) noexcept nogil
    cdef void compute_residuals(self, double* totals) noexcept nogil
    cdef int scan_rows(self, RowScan scan) except -1
    cdef void scan_block(self, const RowScan* scan, Py_ssize_t block, int worker) noexcept nogil


cdef inline double* get_output(Columns values, Py_ssize_t output) noexcept nogil:
    return values.data + output * values.stride


cdef inline double dot_column(StoredColumn column, const double* vector) noexcept nogil:
    if not column.rows:
        return simd.dot(column.values, vector, pad_length(column.n_entries))
    cdef double[4] totals = [0, 0, 0, 0]  # independent sums hide the latency of the addition
    cdef Py_ssize_t n_blocked = column.n_entries & -4, k
    cdef int i
    for k in range(0, n_blocked, 4):
        for i in range(4):
            totals[i] += column.values[k + i] * vector[column.rows[k + i]]
    for k in range(n_blocked, column.n_entries):
        totals[0] += column.values[k] * vector[column.rows[k]]
    return (totals[0] + totals[1]) + (totals[2] + totals[3])


cdef inline void add_column(StoredColumn column, double scale, const double* weight, double* out) noexcept nogil:
    """out += scale * weight * column. `weight` may be NULL."""
    cdef Py_ssize_t k, row
    if column.rows:
        for k in range(column.n_entries):
            row = column.rows[k]
            out[row] += scale * column.values[k] * weight[row] if weight else scale * column.values[k]
    else:
        for k in range(column.n_entries):
            out[k] += scale * column.values[k] * weight[k] if weight else scale * column.values[k]
