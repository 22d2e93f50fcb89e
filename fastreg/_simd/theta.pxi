# The derivatives of the negative binomial log-likelihood with respect to theta.
#
# A row's score is A - B. With R(z) = digamma(z) - log(z) and u = (y - mu) / (mu + theta),
#     A = R(y + theta) - R(theta), the derivative of the saturated log-likelihood, and
#     B = u - log(1 + u), the derivative of half the deviance.
# Neither is negative, and each is computed to full relative accuracy for any y and theta.

from fastreg._simd.theta_interface cimport ThetaKernels

# The asymptotic series of -R and of R' from their third terms on, z^-4 and z^-5, in powers of z^-2.
cdef double[8] DIGAMMA_TAIL_SERIES = [
    -1 / 120.0, 1 / 252.0, -1 / 240.0, 1 / 132.0, -691 / 32760.0, 1 / 12.0, -3617 / 8160.0, 43867 / 14364.0,
]
cdef double[6] TRIGAMMA_TAIL_SERIES = [-1 / 30.0, 1 / 42.0, -1 / 30.0, 5 / 66.0, -691 / 2730.0, 7 / 6.0]


cdef struct ValueAndSlope:
    vec value
    vec slope


cdef inline ValueAndSlope sum_series_tails(vec inverse) noexcept nogil:
    """R and R' at z = 1 / inverse without their first two terms, for z >= MIN_STIRLING_ARGUMENT."""
    cdef vec square = inverse * inverse, fourth_power = square * square
    return ValueAndSlope(-fourth_power * polynomial(DIGAMMA_TAIL_SERIES, 8, square),
                         fourth_power * inverse * polynomial(TRIGAMMA_TAIL_SERIES, 6, square))


cdef inline ValueAndSlope subtract_series(vec y, vec a, vec b, ValueAndSlope tails_at_a) noexcept nogil:
    """A and its slope for a = 1 / theta and b = 1 / (y + theta). The leading terms share the factor a - b."""
    cdef vec difference = (y * b) * a, total = a + b
    cdef ValueAndSlope tails = sum_series_tails(b)
    return ValueAndSlope(
        fma(difference, fma(total, splat(1 / 12.0), splat(0.5)), tails.value - tails_at_a.value),
        fma(-difference, fma(fma(total, total, -a * b), splat(1 / 6.0), splat(0.5) * total),
            tails.slope - tails_at_a.slope),
    )


cdef inline ValueAndSlope compute_recurrence_terms(vec z) noexcept nogil:
    """digamma(z) - digamma(z + MIN_STIRLING_ARGUMENT) and its slope, from the rising factorial P of z."""
    cdef double max_argument = 1e30  # beyond this P would overflow, and the result is negligible
    cdef vec product = splat(1), first = splat(0), half_second = splat(0), factor
    cdef int k
    z = vmin(z, splat(max_argument))
    for k in range(MIN_STIRLING_ARGUMENT):
        factor = z + splat(k)
        half_second = fma(half_second, factor, first)
        first = fma(first, factor, product)
        product = product * factor
    product = splat(1) / product
    first = first * product
    return ValueAndSlope(-first, fma(first, first, splat(-2) * half_second * product))


cdef inline vec subtract_log1p(vec u, vec one_plus_u) noexcept nogil:
    """u - log(1 + u). Near 0, the terms of `log_near_one` after its first are the result."""
    cdef bits biased = get_biased_exponent(as_bits(one_plus_u))
    cdef vec exponent = from_integers(biased, EXPONENT_BIAS)
    cdef vec f = where(equal(exponent, splat(0)), u, get_mantissa(as_bits(one_plus_u), biased) - splat(1))
    cdef vec s = f / (splat(2) + f), square = s * s
    return fma(s, fma(-square, polynomial(ATANH_SERIES, 10, square), f),
               fma(exponent, splat(-(LN2_HIGH + LN2_LOW)), u - f))


cdef void add_saturated_terms(double theta, const double* y, const double* weight, Py_ssize_t n,
                              double* totals) noexcept nogil:
    """A theta below MIN_STIRLING_ARGUMENT is increased by that much, and the recurrence adds the difference."""
    cdef double shift = MIN_STIRLING_ARGUMENT if theta < MIN_STIRLING_ARGUMENT else 0
    cdef vec a = splat(1 / (theta + shift)), total = splat(0), total_slope = splat(0), count, w, b, ratio
    cdef ValueAndSlope tails = sum_series_tails(a), at_theta = compute_recurrence_terms(splat(theta)), terms, at_count
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        count = load(y + i)
        w = where(is_positive(count), load(weight + i), splat(0))
        b = splat(1) / (count + splat(theta + shift))
        terms = subtract_series(count, a, b, tails)
        if shift:
            # With z = y + theta, the logarithms in R add log(theta (z + shift) / (z (theta + shift))).
            at_count = compute_recurrence_terms(count + splat(theta))
            ratio = splat(shift) / (count + splat(theta))
            terms.value = (terms.value + (at_count.value - at_theta.value)
                           + vlog((splat(1) + ratio) * (splat(theta) * a)))
            terms.slope = terms.slope + (at_count.slope - at_theta.slope) + (splat(shift / theta) * a - ratio * b)
        total = fma(w, terms.value, total)
        total_slope = fma(w, terms.slope, total_slope)
    totals[0] += lane_sum(total)
    totals[2] += lane_sum(total_slope)


cdef void add_theta_terms(double theta, const double* y, const double* mu, const double* weight, Py_ssize_t n,
                          double* totals) noexcept nogil:
    cdef vec total = splat(0), total_slope = splat(0), w, scale, u, shifted_count, value
    cdef Py_ssize_t i
    add_saturated_terms(theta, y, weight, n, totals)
    for i from 0 <= i < n by LANES:
        w = load(weight + i)
        shifted_count = load(y + i) + splat(theta)
        scale = splat(1) / (load(mu + i) + splat(theta))
        u = (load(y + i) - load(mu + i)) * scale
        value = w * subtract_log1p(u, shifted_count * scale)
        total = total + where(is_positive(w), value, splat(0))
        total_slope = total_slope - where(is_positive(w), w * u * (u / shifted_count), splat(0))
    totals[1] += lane_sum(total)
    totals[3] += lane_sum(total_slope)


cdef ThetaKernels theta_table
theta_table.add_theta_terms = add_theta_terms

theta_kernels = PyCapsule_New(&theta_table, "fastreg.theta_kernels", NULL)
