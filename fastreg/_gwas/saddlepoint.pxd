# The saddlepoint approximation to the distribution of a score.

from fastreg._simd.genotype_interface cimport N_CUMULANTS, GenotypeKernels, ScoreSupport


cdef struct ScoreDistribution:
    # The distribution of sum(calls * y), for independent Bernoulli variables y with the log odds `eta`.
    const GenotypeKernels* kernels
    const double* calls
    const double* eta
    Py_ssize_t n_rows
    ScoreSupport support
    double log_normalizer  # sum(log(1 + exp(eta)))
    double cumulants[N_CUMULANTS]  # the mean, the variance, and so on


cdef struct SaddlepointTest:
    double statistic  # the normal quantile of the two-sided p-value, with the sign of the score
    double estimate  # the saddlepoint of the observed score, which maximises the likelihood of eta + t * calls


cdef SaddlepointTest run_saddlepoint_test(const ScoreDistribution* distribution) noexcept nogil
