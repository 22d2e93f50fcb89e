# The kernels of a scan's score test: covariate-adjusted calls, and the cumulant generating function of their score.

from fastreg._simd.genotype_interface cimport N_CUMULANTS, GenotypeKernels, ScoreSupport, TiltedCumulants

cdef enum:
    CUMULANT_CHUNK_ROWS = 512  # a product of this many factors from 1 to 2 cannot overflow

# With w = mu (1 - mu), the k-th cumulant of a Bernoulli variable is w P_k(w), times 1 - 2 mu for odd k. Each is w times
# the derivative of the previous one by mu. These are the coefficients of P_2 to P_10, of degree k // 2 - 1.
cdef double[9][5] BERNOULLI_POLYNOMIALS = [
    [1, 0, 0, 0, 0], [1, 0, 0, 0, 0], [1, -6, 0, 0, 0], [1, -12, 0, 0, 0], [1, -30, 120, 0, 0], [1, -60, 360, 0, 0],
    [1, -126, 1680, -5040, 0], [1, -252, 5040, -20160, 0], [1, -510, 17640, -151200, 362880],
]


cdef void multiply_calls_and_squares(PackedCalls calls, Matrix rows, Py_ssize_t width, double* scratch,
                                     Matrix out) noexcept nogil:
    multiply_call_panels(calls, rows, width, True, scratch, out)


cdef ScoreSupport adjust_calls(double* calls, double shift, const double* fitted_calls, const double* weight,
                               const double* y, Py_ssize_t n) noexcept nogil:
    cdef vec zero = splat(0), minimum = zero, maximum = zero, observed = zero, max_call = zero, call
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        call = (load(calls + i) - splat(shift) - load(fitted_calls + i)) * load(weight + i)
        store(calls + i, call)
        minimum = minimum + vmin(call, zero)
        maximum = maximum + vmax(call, zero)
        observed = fma(call, load(y + i), observed)
        max_call = vmax(max_call, vabs(call))
    cdef ScoreSupport support = ScoreSupport(lane_sum(minimum), lane_sum(maximum), lane_sum(observed), 0)
    update_maximum(&support.max_call, max_call)
    return support


cdef void sum_null_cumulants(const double* calls, const double* mean, Py_ssize_t n, double* out) noexcept nogil:
    cdef vec totals[N_CUMULANTS]
    cdef vec powers[2]  # w g^k for the current even k, and w (1 - 2 mu) g^k for the odd one
    cdef vec call, mu, w, factor
    cdef Py_ssize_t i
    cdef int k, degree
    for k in range(N_CUMULANTS):
        totals[k] = splat(0)
    for i from 0 <= i < n by LANES:
        call, mu = load(calls + i), load(mean + i)
        w = mu * (splat(1) - mu)
        totals[0] = fma(call, mu, totals[0])
        powers[0], powers[1] = w, w * fma(splat(-2), mu, splat(1)) * call
        for k in range(N_CUMULANTS - 1):
            powers[k % 2] = powers[k % 2] * (call * call)
            factor = splat(BERNOULLI_POLYNOMIALS[k][k // 2])
            for degree in range(k // 2 - 1, -1, -1):
                factor = fma(factor, w, splat(BERNOULLI_POLYNOMIALS[k][degree]))
            totals[k + 1] = fma(powers[k % 2], factor, totals[k + 1])
    for k in range(N_CUMULANTS):
        out[k] = lane_sum(totals[k])


cdef TiltedCumulants sum_tilted_cumulants(const double* calls, const double* eta, Py_ssize_t n,
                                          double t) noexcept nogil:
    """With x = eta + t g, log(1 + exp(x)) = max(x, 0) + log(1 + exp(-|x|)). One logarithm serves many factors."""
    cdef vec zero = splat(0), one = splat(1), value = zero, mean = zero, variance = zero, third = zero
    cdef vec product, call, x, larger_probability, probability, variance_term
    cdef double odds[CUMULANT_CHUNK_ROWS]
    cdef Py_ssize_t first, n_rows, i
    for first from 0 <= first < n by CUMULANT_CHUNK_ROWS:
        n_rows = min(n - first, <Py_ssize_t>CUMULANT_CHUNK_ROWS)
        # Two short loops overlap more iterations than one long chain of dependent operations.
        for i from 0 <= i < n_rows by LANES:
            store(odds + i, bounded_exp(-vabs(fma(splat(t), load(calls + first + i), load(eta + first + i)))))
        product = one
        for i from 0 <= i < n_rows by LANES:
            call = load(calls + first + i)
            x = fma(splat(t), call, load(eta + first + i))
            value = value + vmax(x, zero)
            product = product * (one + load(odds + i))
            larger_probability = one / (one + load(odds + i))
            probability = load(odds + i) * larger_probability
            variance_term = call * call * probability * larger_probability
            probability = where(is_positive(x), larger_probability, probability)
            mean = fma(call, probability, mean)
            variance = variance + variance_term
            third = fma(variance_term * call, fma(splat(-2), probability, one), third)
        value = value + vlog(product)
    return TiltedCumulants(lane_sum(value), lane_sum(mean), lane_sum(variance), lane_sum(third))


cdef double compute_log_normal_tail(double z) noexcept nogil:
    return lane(vlog(mills_ratio(splat(z))), 0) - HALF_LOG_TWO_PI - z * z / 2


cdef GenotypeKernels genotype_table
genotype_table.multiply_calls_and_squares = multiply_calls_and_squares
genotype_table.adjust_calls = adjust_calls
genotype_table.sum_null_cumulants = sum_null_cumulants
genotype_table.sum_tilted_cumulants = sum_tilted_cumulants
genotype_table.compute_log_normal_tail = compute_log_normal_tail

genotype_kernels = PyCapsule_New(&genotype_table, "fastreg.genotype_kernels", NULL)
