# A growing list of the records that _engine/batch_predictor.pxd defines, which one solver appends to.

from libc.math cimport fabs

from fastreg._simd.interface cimport LeastSquares

cdef extern from *:
    # Terms that are this much larger than their sum leave a prediction about 12 digits.
    const double MAX_TERM_CANCELLATION "1e4"


cdef struct StridedVector:
    const double* data
    Py_ssize_t stride


cdef inline bint needs_center(StridedVector params, StridedVector shift, Py_ssize_t n_columns,
                              double center) noexcept nogil:
    """Whether the terms of the linear predictor at `shift`, which is `center`, cancel too much."""
    cdef double magnitude = 0
    cdef Py_ssize_t j
    for j in range(1, n_columns):
        magnitude += fabs(params.data[j * params.stride] * shift.data[j * shift.stride])
    return magnitude > MAX_TERM_CANCELLATION * fabs(center)


cdef class RecordList:
    cdef double* data
    cdef double* scratch  # one vector, followed by a record that takes the writes after a failed allocation
    cdef readonly Py_ssize_t n_records
    cdef Py_ssize_t n_columns, capacity
    cdef bint is_out_of_memory
    cdef double* append(self, Py_ssize_t fit_index, int kind) noexcept nogil
    cdef void add_center(self, Py_ssize_t fit_index, Py_ssize_t target, StridedVector shift,
                         double center) noexcept nogil
    cdef void add_center_if_needed(self, Py_ssize_t fit_index, Py_ssize_t target, StridedVector params,
                                   StridedVector shift, double center) noexcept nogil
    cdef void add_unshifted(self, Py_ssize_t fit_index, int kind, const double* vector,
                            const double* shift) noexcept nogil
    cdef void combine_dependency(self, double* total, const double* vector, StridedVector shift, double tolerance,
                                 Py_ssize_t index, Py_ssize_t n_dependencies) noexcept nogil
    cdef void add_dependencies(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                               double n_rows) noexcept nogil
    cdef void add_least_squares(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                                double n_rows) noexcept nogil
