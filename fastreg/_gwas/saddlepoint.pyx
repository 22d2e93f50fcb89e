"""Two-sided p-values of a score from the saddlepoint approximation, in Barndorff-Nielsen's form.

With K the cumulant generating function and K'(t) = s, let w = sqrt(2 (t s - K(t))) and v = |t| sqrt(K''(t)). The tail
beyond s has the probability of the normal tail beyond w + log(v / w) / w. The p-value adds the tail of the observed
score and that of its mirror image about the mean.
"""

from libc.math cimport INFINITY, M_LN2, M_PI, copysign, exp, fabs, log, log1p, sqrt

from fastreg._simd.genotype_interface cimport TiltedCumulants

cdef enum:
    MAX_ITERATIONS = 200  # a score at the edge of its support takes about 20, and bisection fewer than 100
    N_START_ITERATIONS = 5  # on the Taylor series of K, which costs no pass over the rows
    N_QUANTILE_ITERATIONS = 8  # Newton's method on the concave log tail has then converged for any p-value

# The Taylor series of K converges while |t| max |call| < pi. Up to the first limit, its truncation changes a p-value by
# less than a relative 1e-5. Up to the second, its root is a start that usually needs one pass over the rows.
cdef double MAX_SERIES_ETA_CHANGE = 0.6
cdef double MAX_START_ETA_CHANGE = 2.5
# The limit on (s - K')^2 / K''. The last step is applied to the results, whose relative error is then of this order.
cdef double MAX_DECREMENT = 1e-6
# A step is shortened if it would reduce K'' by more than this fraction.
cdef double MAX_VARIANCE_REDUCTION = 0.98
# A score beyond its support by less than this fraction of the support's width differs from the edge by rounding.
cdef double SUPPORT_TOLERANCE = 1e-11


cdef struct TailProbability:
    double log_probability, saddlepoint


cdef TiltedCumulants sum_taylor_series(const double* cumulants, double t) noexcept nogil:
    cdef double derivatives[4]
    cdef int order, k
    for order in range(4):
        derivatives[order] = 0
        for k in range(N_CUMULANTS, order - 1, -1):
            derivatives[order] = (cumulants[k - 1] if k else 0) + derivatives[order] * t / (k + 1 - order)
    return TiltedCumulants(derivatives[0], derivatives[1], derivatives[2], derivatives[3])


cdef TiltedCumulants evaluate_generating_function(const ScoreDistribution* distribution, double t) noexcept nogil:
    if fabs(t) * distribution.support.max_call <= MAX_SERIES_ETA_CHANGE:
        return sum_taylor_series(distribution.cumulants, t)
    cdef TiltedCumulants cumulants = distribution.kernels.sum_tilted_cumulants(distribution.calls, distribution.eta,
                                                                               distribution.n_rows, t)
    cumulants.value -= distribution.log_normalizer
    return cumulants


cdef double compute_step(TiltedCumulants cumulants, double score) noexcept nogil:
    """The change of t that solves K'(t) = `score` if K'' changes exponentially, as it does in the tails."""
    cdef double step = (score - cumulants.mean) / cumulants.variance, growth_rate = cumulants.third / cumulants.variance
    return log1p(max(growth_rate * step, -MAX_VARIANCE_REDUCTION)) / growth_rate if growth_rate else step


cdef double choose_start(const ScoreDistribution* distribution, double score) noexcept nogil:
    cdef double limit = MAX_START_ETA_CHANGE / distribution.support.max_call, t = 0, next_t
    for _ in range(N_START_ITERATIONS):
        next_t = t + compute_step(sum_taylor_series(distribution.cumulants, t), score)
        if not fabs(next_t) < limit or not next_t * (score - distribution.cumulants[0]) > 0:
            return t or next_t
        t = next_t
    return t


cdef TailProbability compute_tail_probability(const ScoreDistribution* distribution, double score) noexcept nogil:
    """Solve K'(t) = `score` for u = |t|, by corrected Newton steps inside a bracket."""
    cdef ScoreSupport support = distribution.support
    cdef double sign = copysign(1, score - distribution.cumulants[0]), lower = 0, upper = INFINITY
    cdef double margin = SUPPORT_TOLERANCE * (support.maximum - support.minimum), residual = 0, step = 0
    cdef TiltedCumulants cumulants
    if not support.minimum - margin <= score <= support.maximum + margin:
        return TailProbability(-INFINITY, sign * INFINITY)
    score = min(max(score, support.minimum), support.maximum)
    cdef double u = sign * choose_start(distribution, score)
    for _ in range(MAX_ITERATIONS):
        cumulants = evaluate_generating_function(distribution, sign * u)
        residual = sign * (score - cumulants.mean)
        step = residual / cumulants.variance
        if residual * step < MAX_DECREMENT:
            break
        if residual > 0:
            lower = u
        else:
            upper = u
        u += sign * compute_step(cumulants, score)
        if not lower < u < upper:
            u = (lower + upper) / 2
    cdef double growth_rate = sign * cumulants.third / cumulants.variance
    cdef double exponent = sign * u * score - cumulants.value + residual * step / 2
    cdef double w = sqrt(2 * exponent), v = (u + step) * sqrt(cumulants.variance * exp(growth_rate * step))
    cdef double log_probability = distribution.kernels.compute_log_normal_tail(max(w + log(v / w) / w, 0))
    # The approximation diverges at the edge of the support, where Chernoff's bound exp(-exponent) is exact.
    return TailProbability(min(log_probability, -exponent), sign * (u + step))


cdef double compute_normal_quantile(const GenotypeKernels* kernels, double log_probability) noexcept nogil:
    """The z >= 0 whose upper tail has `log_probability`, which is at most log(1 / 2)."""
    cdef double z = sqrt(-2 * log_probability), log_tail
    for _ in range(N_QUANTILE_ITERATIONS):
        log_tail = kernels.compute_log_normal_tail(z)
        z = max(z + (log_tail - log_probability) * exp(log_tail + z * z / 2) * sqrt(2 * M_PI), 0)
    return z


cdef SaddlepointTest run_saddlepoint_test(const ScoreDistribution* distribution) noexcept nogil:
    """The observed score must differ from its mean, where w and v are both 0, by about a standard deviation or more."""
    cdef double observed_score = distribution.support.observed
    cdef TailProbability observed = compute_tail_probability(distribution, observed_score)
    cdef TailProbability mirrored = compute_tail_probability(distribution,
                                                             2 * distribution.cumulants[0] - observed_score)
    cdef double log_p_value = max(observed.log_probability, mirrored.log_probability) + log1p(
        exp(-fabs(observed.log_probability - mirrored.log_probability))
    )
    cdef double z = compute_normal_quantile(distribution.kernels, min(log_p_value, 0) - M_LN2)
    return SaddlepointTest(copysign(z, observed.saddlepoint), observed.saddlepoint)
