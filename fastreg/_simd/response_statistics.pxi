# Validates y against a family's support, and sums the part of the log-likelihood that depends only on y.

cdef extern from *:
    # The relative distance from an integer that a count may have. It accepts successes / trials * trials, also when
    # the proportion was stored in float32.
    const double COUNT_TOLERANCE "2e-7"


cdef bint has_valid_outcomes(const FamilyConfig* family, const double* y, const double* weight,
                             Py_ssize_t n) noexcept nogil:
    cdef Distribution distribution = family.distribution
    cdef double low = 0, high = 1 if distribution == BINOMIAL else INFINITY
    cdef bint excludes_zero = distribution == GAMMA or distribution == INVERSE_GAUSSIAN or (
        distribution == TWEEDIE and family.parameter >= 2
    )
    cdef bits invalid = less(splat(0), splat(0)), outside
    cdef Py_ssize_t i
    if distribution == GAUSSIAN:
        return True
    for i from 0 <= i < n by LANES:
        outside = ~is_positive(load(y + i)) if excludes_zero else less(load(y + i), splat(low))
        invalid |= (outside | less(splat(high), load(y + i))) & is_positive(load(weight + i))
    return not any_set(invalid)


cdef inline bits is_fractional(vec count) noexcept nogil:
    return less(splat(COUNT_TOLERANCE) * count, vabs(count - vround(count)))


cdef enum:
    N_TABULATED = 256  # most counts are smaller

cdef double[N_TABULATED] STIRLING_REMAINDERS


cdef void tabulate_stirling_remainders() noexcept nogil:
    cdef int count
    for count in range(N_TABULATED):
        STIRLING_REMAINDERS[count] = lane(stirling_remainder(splat(count)), 0)


tabulate_stirling_remainders()


cdef inline vec look_up_stirling_remainder(vec count) noexcept nogil:
    """`stirling_remainder` of integers, from the table if every lane is below N_TABULATED."""
    cdef double[PAD] remainders
    cdef int i
    if any_set(~less(vabs(count - splat(N_TABULATED / 2.0 - 0.5)), splat(N_TABULATED / 2.0))):
        return stirling_remainder(count)
    for i in range(LANES):
        remainders[i] = STIRLING_REMAINDERS[<int>(lane(count, i) + 0.5)]
    return load(remainders)


cdef double compute_loglik_constant(const FamilyConfig* family, const double* y, const double* weight, Py_ssize_t n,
                                    bint has_frequency_weights) noexcept nogil:
    """The saturated log-likelihood of a discrete family; the sum of w log y for a continuous one."""
    cdef Distribution distribution = family.distribution
    cdef vec total = splat(0), theta = splat(family.parameter), outcome, w, trials, successes, term
    cdef vec theta_remainder = stirling_remainder(theta) if distribution == NEGATIVE_BINOMIAL else splat(0)
    cdef bits has_fractional_count = less(total, total)
    cdef Py_ssize_t i
    if distribution == GAUSSIAN:
        return 0
    for i from 0 <= i < n by LANES:
        outcome = load(y + i)
        w = load(weight + i)
        if distribution == BINOMIAL:
            trials = splat(1) if has_frequency_weights else w
            if not any_set(is_positive(w) & (is_positive(outcome * (splat(1) - outcome)) | ~equal(trials, splat(1)))):
                continue
            has_fractional_count |= is_fractional(trials) | is_fractional(outcome * trials)
            # With 0 or `trials` successes the binomial coefficient is 1, and the term is 0.
            if any_set(has_fractional_count) or not any_set(is_positive(w * outcome * (splat(1) - outcome))):
                continue
            successes = vround(outcome * trials)
            term = (stirling_remainder(trials) - stirling_remainder(successes)
                    - stirling_remainder(vabs(trials - successes)))
            total = fma(term, w if has_frequency_weights else splat(1), total)
        elif distribution == POISSON or distribution == NEGATIVE_BINOMIAL:
            has_fractional_count |= is_fractional(outcome)
            term = -look_up_stirling_remainder(outcome)
            if distribution == NEGATIVE_BINOMIAL:
                term = term + (stirling_remainder(outcome + theta) - theta_remainder) - vlog1p(outcome / theta)
            total = fma(w, term, total)
        else:
            total = fma(w, vlog(outcome), total)
    return NAN if any_set(has_fractional_count) else lane_sum(total)


cdef double sum_of_logs(const double* x, const double* factor, Py_ssize_t n) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        total = fma(load(factor + i), where(is_positive(load(x + i)), vlog(load(x + i)), splat(0)), total)
    return lane_sum(total)


cdef double log_of_product(const double* x, Py_ssize_t n) noexcept nogil:
    """Add the exponents and multiply the mantissas, so that each lane needs only one logarithm."""
    cdef bits exponents = as_bits(splat(0)), exponent, value
    cdef vec product = splat(1)
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        value = as_bits(where(is_positive(load(x + i)), load(x + i), splat(1)))
        exponent = get_biased_exponent(value)
        exponents += exponent
        product = product * get_mantissa(value, exponent)
    cdef vec power = from_integers(exponents, EXPONENT_BIAS * (n // LANES))
    return lane_sum(fma(power, splat(LN2_HIGH + LN2_LOW), vlog(product)))
