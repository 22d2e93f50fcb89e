# The diagonal or block diagonal preconditioner of conjugate gradients.

from fastreg._solvers.matrix_free.objective cimport Likelihood
from fastreg._engine.arena cimport Arena
from fastreg._engine.table_source cimport TableSource
from fastreg._simd.interface cimport CholeskySystem


cdef class Preconditioner:
    cdef Likelihood likelihood
    cdef Arena arena
    cdef Py_ssize_t n_outputs, n_columns, n_coefficients
    cdef bint intercept, is_uniform
    cdef double l2
    cdef double block_cost  # of factorising the blocks, in passes; INFINITY if they are too large
    cdef double max_variance, max_sum_of_squares  # over the columns: weighted sums of squares, centred and not
    cdef Py_ssize_t n_uncapped_scales  # per output, or 0 if no scale is capped
    cdef double* mean  # of each column, weighted by each output's curvature
    cdef double* scale  # 1 / (variance + l2)
    cdef double* intercept_correction
    cdef TableSource weighted_source  # X with one output's curvature as `weight`
    cdef double* weight
    cdef double* sums
    cdef double* shift
    cdef double* scratch
    cdef CholeskySystem* blocks  # one for each output, or NULL while the diagonal is used
    cdef bint measure_diagonal(self) noexcept nogil
    cdef void cap_scales(self) noexcept with gil
    cdef bint allocate_blocks(self) noexcept with gil
    cdef bint factor_blocks(self) noexcept nogil
    cdef double get_max_assumed_curvature(self) noexcept nogil
    cdef double apply(self, const double* residual, double* out) noexcept nogil
    cdef void center_over_outputs(self, double* vector) noexcept nogil
    cdef double apply_diagonal(self, const double* residual, double* out) noexcept nogil
    cdef void apply_blocks(self, const double* residual, double* out) noexcept nogil
