# The function table of the score test's kernels, which the capsule `genotype_kernels` holds.

from fastreg._simd.interface cimport Matrix, PackedCalls

cdef enum:
    N_CUMULANTS = 10


cdef struct ScoreSupport:
    # Over the adjusted calls g: the least and greatest value that sum(g y) can have, its observed value, and max |g|.
    double minimum, maximum, observed, max_call


cdef struct TiltedCumulants:
    # K(t) = sum(log(1 + exp(eta + t g))) and its first three derivatives.
    double value, mean, variance, third


cdef struct GenotypeKernels:
    # As `multiply_calls` in interface.pxd, but column 1 of `rows` is multiplied by the squares of the calls.
    void (*multiply_calls_and_squares)(PackedCalls calls, Matrix rows, Py_ssize_t width, double* scratch,
                                       Matrix out) noexcept nogil
    # calls = (calls - shift - fitted_calls) * weight.
    ScoreSupport (*adjust_calls)(double* calls, double shift, const double* fitted_calls, const double* weight,
                                 const double* y, Py_ssize_t n) noexcept nogil
    # out[k - 1] = the k-th derivative of K at t = 0, for k up to N_CUMULANTS. `mean` is the inverse logit of eta.
    void (*sum_null_cumulants)(const double* calls, const double* mean, Py_ssize_t n, double* out) noexcept nogil
    TiltedCumulants (*sum_tilted_cumulants)(const double* calls, const double* eta, Py_ssize_t n,
                                            double t) noexcept nogil
    # The logarithm of the upper tail probability of the standard normal distribution, for z >= 0.
    double (*compute_log_normal_tail)(double z) noexcept nogil
