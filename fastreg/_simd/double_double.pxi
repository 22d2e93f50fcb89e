# Double-double arithmetic: a number represented as high + low, accurate to about 32 digits.

cdef extern from *:
    const double VELTKAMP_FACTOR "134217729.0"  # 2^27 + 1


cdef struct DoubleDouble:
    vec high
    vec low


cdef inline DoubleDouble double_double(vec high, vec low) noexcept nogil:
    cdef DoubleDouble result
    result.high = high
    result.low = low
    return result


cdef inline DoubleDouble two_sum(vec a, vec b) noexcept nogil:
    """a + b and its rounding error (Knuth)."""
    cdef vec total = a + b
    cdef vec b_part = total - a
    return double_double(total, (a - (total - b_part)) + (b - b_part))


cdef inline DoubleDouble split_significand(vec x) noexcept nogil:
    """x as two numbers of 26 bits, whose products are exact (Veltkamp)."""
    cdef vec scaled = x * splat(VELTKAMP_FACTOR)
    cdef vec high = scaled - (scaled - x)
    return double_double(high, x - high)


cdef inline DoubleDouble two_product(vec a, vec b) noexcept nogil:
    """a * b and its rounding error (Dekker, where there is no FMA)."""
    cdef vec product = a * b
    if HAS_FMA:
        return double_double(product, fma(a, b, -product))
    cdef DoubleDouble x = split_significand(a), y = split_significand(b)
    cdef vec error = (((x.high * y.high - product) + x.high * y.low) + x.low * y.high) + x.low * y.low
    return double_double(product, error)


cdef inline DoubleDouble renormalize(DoubleDouble x) noexcept nogil:
    return two_sum(x.high, x.low)


cdef inline DoubleDouble dd_negate(DoubleDouble x) noexcept nogil:
    return double_double(-x.high, -x.low)


# dd_add and dd_multiply do not renormalise, so that a long sum is renormalised only once, at its end.

cdef inline DoubleDouble dd_add(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble total = two_sum(a.high, b.high)
    return double_double(total.high, a.low + (b.low + total.low))


cdef inline DoubleDouble dd_multiply(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble product = two_product(a.high, b.high)
    return double_double(product.high, fma(a.low, b.high, fma(a.high, b.low, product.low)))


cdef inline DoubleDouble dd_inverse_sqrt(DoubleDouble x) noexcept nogil:
    """1 / sqrt(x), by one Newton step from the float64 value."""
    cdef DoubleDouble estimate = double_double(splat(1) / vsqrt(x.high), splat(0))
    cdef DoubleDouble one = dd_multiply(dd_multiply(x, estimate), estimate)
    return two_sum(estimate.high, splat(0.5) * estimate.high * ((splat(1) - one.high) - one.low))


cdef inline void dd_accumulate(double* high, double* low, DoubleDouble x) noexcept nogil:
    cdef DoubleDouble total = renormalize(dd_add(double_double(load(high), load(low)), x))
    store(high, total.high)
    store(low, total.low)


cdef void add_double_double(double* high, double* low, const double* addend_high, const double* addend_low,
                            Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        dd_accumulate(high + i, low + i,
                      double_double(load(addend_high + i), load(addend_low + i) if addend_low else splat(0)))


cdef void add_linear_combination(double* high, double* low, Columns x, Matrix factors, double sign) noexcept nogil:
    cdef DoubleDouble total[PAD]
    cdef DoubleDouble factor
    cdef const double* address
    cdef Py_ssize_t i, j
    cdef int k
    for i from 0 <= i < x.n_rows by PAD:
        for k in range(PAD // LANES):
            total[k] = double_double(splat(0), splat(0))
        for j in range(x.n_columns):
            factor = double_double(splat(factors.data[j]),
                                   splat(factors.data[factors.low_offset + j] if factors.low_offset else 0))
            for k in range(PAD // LANES):
                address = x.data + j * x.stride + i + k * LANES
                total[k] = dd_add(total[k],
                                  dd_multiply(factor, double_double(load(address), load(address + x.low_offset))))
        for k in range(PAD // LANES):
            dd_accumulate(high + i + k * LANES, low + i + k * LANES,
                          double_double(splat(sign) * total[k].high, splat(sign) * total[k].low))
