# The deviance, its score and products with its Hessian, without a p x p matrix.

from fastreg._engine.arena cimport Arena
from fastreg._engine.linear_operator cimport LinearOperator
from fastreg._engine.row_source cimport RowSource
from fastreg._simd.interface cimport Columns, FamilyConfig, RowSelection


cdef class Likelihood(RowSource):
    cdef readonly LinearOperator linear_operator
    cdef readonly Py_ssize_t n_passes
    cdef Arena arena
    cdef FamilyConfig family
    cdef Py_ssize_t n_outputs, stride
    cdef const double* y
    cdef const double* weight
    cdef const double* offset
    cdef double* row_cache  # for each output and row, from the last score pass: the curvature, or a class probability
    cdef double eta_change  # the step solver's estimate, which `run` reports as LARGEST_ETA_CHANGE
    cdef bint unit_weights
    cdef bint multiply_by_hessian(self, const double* vector, double* out) noexcept nogil
    cdef bint sum_columns(self, bint squared, double* out) noexcept nogil
    cdef void compute_curvature(self, Py_ssize_t output, Py_ssize_t first_row, Py_ssize_t n_rows,
                                double* out) noexcept nogil
    cdef bint flip_negative_curvature(self) noexcept nogil


# Row callbacks of LinearOperator, whose `callback_data` is a Likelihood.
cdef void compute_glm_scores(void* callback_data, RowSelection rows, Columns eta, double* totals) noexcept nogil
cdef void compute_multinomial_scores(void* callback_data, RowSelection rows, Columns eta, double* totals) noexcept nogil
cdef void apply_curvature(void* callback_data, RowSelection rows, Columns eta_change, double* totals) noexcept nogil
