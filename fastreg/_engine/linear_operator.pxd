# Products with X and X' that form no Gram matrix.

from fastreg._engine.arena cimport Arena
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout, Tile
from fastreg._simd.interface cimport Columns, RowSelection

# Replaces `values`, the products X @ vectors for `rows`, with the multipliers of those rows, and zeroes the padding. It
# may use the two columns after `values` as scratch, and add to the PAD entries of `totals`.
ctypedef void (*RowCallback)(void* callback_data, RowSelection rows, Columns values, double* totals) noexcept nogil


cdef struct FusedProduct:
    # out = X' row_callback(X vectors). If `squared`, the entries of X' are squared. If `vectors` is NULL the first
    # product is skipped, and if `out` is NULL the second.
    const double* vectors
    RowCallback row_callback
    void* callback_data
    double* out
    bint squared, use_double_double


cdef class LinearOperator:
    cdef readonly Table table
    cdef readonly ExecutionContext context
    cdef readonly Py_ssize_t n_outputs, n_coefficients
    cdef Arena arena
    cdef ColumnLayout layout
    cdef bint in_place, use_double_double
    cdef Py_ssize_t dense_ld, stride, slot_length, n_tasks
    cdef int n_workers
    cdef double work
    cdef Tile* tiles
    cdef double* shift
    cdef double* row_values
    cdef double* ones
    cdef double* dense_vectors
    cdef double* slots
    cdef FusedProduct product
    cdef double* totals
    cdef bint apply_fused_product(self, FusedProduct product) noexcept nogil
    cdef void run_task(self, Py_ssize_t task, int worker) noexcept nogil
    cdef Py_ssize_t get_low_offset(self) noexcept nogil
    cdef void apply_to_row_major(self, Tile* tile, RowSelection rows, Columns values, double* slot) noexcept nogil
    cdef void apply_to_csr(self, RowSelection rows, Columns values, double* slot) noexcept nogil
    cdef void apply_to_tile(self, Tile* tile, RowSelection rows, Columns values, double* slot) noexcept nogil
