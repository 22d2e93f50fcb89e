# The function table of theta.pxi.

cdef struct ThetaKernels:
    # Add the weighted sums of A, B, dA / dtheta and dB / dtheta, which theta.pxi defines, to totals[0] to totals[3].
    void (*add_theta_terms)(double theta, const double* y, const double* mu, const double* weight, Py_ssize_t n,
                            double* totals) noexcept nogil
