# The test of the KKT conditions that every model of a path must pass.

cdef class KktTest:
    cdef const double[:, ::1] values
    cdef const double* l1_factors
    cdef const double* l2_factors
    cdef const double* lower
    cdef const double* upper
    cdef const double* scales
    cdef const double* shift
    cdef Py_ssize_t size
    cdef double tol, max_scale, residual_norm, noise_norm
    cdef (double, double, double) measure_model(self, const double* norms, double l1, double l2, const double* coef,
                                                const double* score) noexcept
