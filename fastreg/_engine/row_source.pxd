# The interface for running a pass over rows, and the mergeable sums that a pass returns.

from fastreg._engine.reductions cimport PassRequest
from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport Matrix


cdef class PassSums:
    cdef readonly object values
    cdef readonly Py_ssize_t n_columns
    cdef public object output
    cdef Py_ssize_t ld, sums_size
    cdef double* start


cdef class RowSource:
    cdef readonly ExecutionContext context
    cdef readonly Py_ssize_t width, n_targets
    cdef Py_ssize_t n_rows  # 0 unless the rows are in memory
    cdef double matrix_cost  # time of a Newton pass with a matrix, relative to one without
    cdef double float32_matrix_cost  # the same with use_float32_hessian, or 0 if that is no faster
    cdef double rounding_growth  # if above 1, the last pass's rounding error relative to that of BLOCK_ROWS rows
    cdef bint run(self, const PassRequest* request, double* sums) noexcept nogil
    cdef bint find_center(self, bint subtract_offset, double* center) noexcept nogil
    cdef void find_roundoff(self, double* roundoff) noexcept nogil


cdef const double* read_vector(object values, Py_ssize_t n_columns, Arena arena) except NULL
cdef Matrix read_matrix(object values, Py_ssize_t n_rows, Py_ssize_t n_columns, Arena arena) except *
cdef object create_pass_spec(const PassRequest* request, Py_ssize_t n_total_columns)
cdef PassRequest read_pass_spec(object pass_spec, RowSource source, Arena arena) except *
cdef void merge_sums(double* total, const double* high, const double* low, Py_ssize_t ld,
                     Py_ssize_t sums_size) noexcept nogil
