# exp, log, the normal tail and log-factorials on vectors, each to a few units in the last place.

cdef extern from *:
    # The high part of log(2) has 32 bits, so that its product with an exponent is exact.
    const double LN2_HIGH "0.6931471803691238"
    const double LN2_LOW "1.9082149292705877e-10"
    const double INVERSE_LN2 "1.4426950408889634"
    const double SQRT_HALF "0.7071067811865476"
    const double INVERSE_SQRT_TWO_PI "0.3989422804014327"
    const double HALF_LOG_TWO_PI "0.9189385332046728"
    const double ROUNDING_BIAS "6755399441055744.0"  # 1.5 * 2^52: adding it leaves an integer in the low bits
    # exp(x) is a finite, normal double between these.
    const double MIN_EXP_ARGUMENT "(-708.0)"
    const double MAX_EXP_ARGUMENT "709.0"
    # The limit on |x| in `bounded_exp`, which leaves a factor of about 1e4 before overflow or underflow.
    const double BOUNDED_EXP_LIMIT "700.0"

cdef enum:
    EXPONENT_BIAS = 1023
    MIN_STIRLING_ARGUMENT = 8  # from here up, STIRLING_SERIES is accurate to float64 rounding


cdef inline vec polynomial(const double* c, int n, vec x) noexcept nogil:
    """c[0] + c[1] x + ... for even n. Even and odd terms are separate Horner chains, which halves the latency."""
    cdef vec square = x * x, even = splat(c[n - 2]), odd = splat(c[n - 1])
    cdef int i
    for i in range(n - 4, -1, -2):
        even = fma(even, square, splat(c[i]))
        odd = fma(odd, square, splat(c[i + 1]))
    return fma(odd, x, even)


cdef double[12] EXP_SERIES = [
    1 / 2.0, 1 / 6.0, 1 / 24.0, 1 / 120.0, 1 / 720.0, 1 / 5040.0, 1 / 40320.0, 1 / 362880.0, 1 / 3628800.0,
    1 / 39916800.0, 1 / 479001600.0, 1 / 6227020800.0,
]
cdef double[10] ATANH_SERIES = [
    2 / 3.0, 2 / 5.0, 2 / 7.0, 2 / 9.0, 2 / 11.0, 2 / 13.0, 2 / 15.0, 2 / 17.0, 2 / 19.0, 2 / 21.0,
]
cdef double[8] STIRLING_SERIES = [
    1 / 12.0, -1 / 360.0, 1 / 1260.0, -1 / 1680.0, 1 / 1188.0, -691 / 360360.0, 1 / 156.0, -3617 / 122400.0,
]
# (x + 4) * mills_ratio(x) in powers of (x - 4) / (x + 4), from scripts/mills_coefficients.py.
cdef double[24] MILLS_SERIES = [
    1.8932190633084853, -1.523770910819983, 0.9704095548676185, -0.46754096299837045, 0.15139176231101523,
    -0.01890045086073445, -0.008722295247696894, 0.004087855669592027, 0.00033424436090694754,
    -0.000579269227909388, -4.781815834111735e-06, 8.809542096224811e-05, 1.7911870822522725e-06,
    -1.4842471487746988e-05, -1.5664275229520689e-06, 2.567381170594176e-06, 6.634658051244073e-07,
    -3.9896597010923747e-07, -1.9738931713497465e-07, 4.366327169416851e-08, 4.023625296905201e-08,
    -1.0471399141324065e-09, -4.225794749133924e-09, -3.744020186309987e-10,
]


cdef inline vec clamp(vec x, double low, double high) noexcept nogil:
    return vmin(splat(high), vmax(splat(low), x))


cdef inline vec reduce_exp(vec x, vec* power) noexcept nogil:
    """exp(x) = power * (1 + result), where power is a power of 2. For -708 <= x <= 709."""
    cdef vec rounded = fma(x, splat(INVERSE_LN2), splat(ROUNDING_BIAS))
    cdef vec n = rounded - splat(ROUNDING_BIAS)
    cdef vec r = fma(n, splat(-LN2_LOW), fma(n, splat(-LN2_HIGH), x))
    power[0] = from_bits((as_bits(rounded) << 52) + as_bits(splat(1)))
    return fma(r * r, polynomial(EXP_SERIES, 12, r), r)


cdef inline vec bounded_exp(vec x) noexcept nogil:
    """exp(x), clamped to [1e-304, 1e304] so that its reciprocal is finite too."""
    cdef vec power = splat(0)
    cdef vec expm1_reduced = reduce_exp(clamp(x, -BOUNDED_EXP_LIMIT, BOUNDED_EXP_LIMIT), &power)
    return fma(power, expm1_reduced, power)


cdef inline vec vexp(vec x) noexcept nogil:
    """exp(x): 0 below -708, where it turns subnormal, and infinite above 709."""
    cdef vec power = splat(0)
    cdef vec expm1_reduced = reduce_exp(clamp(x, MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT), &power)
    cdef vec overflow_factor = where(less(splat(MAX_EXP_ARGUMENT), x), splat(INFINITY), splat(1))
    return where(less(x, splat(MIN_EXP_ARGUMENT)), splat(0), fma(power, expm1_reduced, power) * overflow_factor)


cdef inline vec vexpm1(vec x) noexcept nogil:
    cdef vec power = splat(0)
    cdef vec expm1_reduced = reduce_exp(clamp(x, MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT), &power)
    return fma(power, expm1_reduced, power - splat(1))


cdef inline vec log_near_one(vec f) noexcept nogil:
    """log(1 + f) = 2 atanh(s) with s = f / (2 + f), for 1 + f within a factor sqrt(2) of 1."""
    cdef vec s = f / (splat(2) + f)
    cdef vec square = s * s
    return fma(s, fma(square, polynomial(ATANH_SERIES, 10, square), -f), f)


cdef inline vec from_integers(bits integers, double bias) noexcept nogil:
    """integers - bias as doubles, for lanes that hold integers below 2^51."""
    return from_bits(integers | as_bits(splat(ROUNDING_BIAS))) - splat(ROUNDING_BIAS + bias)


cdef inline bits get_biased_exponent(bits x) noexcept nogil:
    """1023 + e, where x / 2^e is within a factor sqrt(2) of 1."""
    return (x + (as_bits(splat(1)) - as_bits(splat(SQRT_HALF)))) >> 52


cdef inline vec get_mantissa(bits x, bits biased) noexcept nogil:
    return from_bits(x - (biased << 52) + as_bits(splat(1)))


cdef inline vec log_with_hint(vec x, vec x_minus_one) noexcept nogil:
    """log(x) for x > 0. Near 1 it uses `x_minus_one`, which callers often have more accurately. log(0) is -709."""
    cdef bits biased = get_biased_exponent(as_bits(x))
    cdef vec exponent = from_integers(biased, EXPONENT_BIAS)
    cdef vec mantissa = get_mantissa(as_bits(x), biased)
    cdef vec f = where(equal(exponent, splat(0)), x_minus_one, mantissa - splat(1))
    return fma(exponent, splat(LN2_HIGH), fma(exponent, splat(LN2_LOW), log_near_one(f)))


cdef inline vec vlog(vec x) noexcept nogil:
    return log_with_hint(x, x - splat(1))


cdef inline vec vlog1p(vec x) noexcept nogil:
    return log_with_hint(splat(1) + x, x)


cdef inline vec mills_ratio(vec x) noexcept nogil:
    """The upper tail probability of the normal distribution divided by its density, for x >= 0."""
    cdef vec inverse = splat(1) / (x + splat(4))
    return polynomial(MILLS_SERIES, 24, (x - splat(4)) * inverse) * inverse


cdef inline vec normal_density(vec x) noexcept nogil:
    # The rounding of x^2 would cost x^2 / 2 units in the last place.
    cdef DoubleDouble square = two_product(x, x)
    cdef vec density = vexp(splat(-0.5) * square.high) * splat(INVERSE_SQRT_TWO_PI)
    return fma(density, splat(-0.5) * square.low, density)


cdef inline vec stirling_remainder(vec z) noexcept nogil:
    """log z! - (z log z - z) for z >= 0. Likelihoods written with it have no large terms to cancel."""
    cdef bits is_small = less(z, splat(MIN_STIRLING_ARGUMENT))
    cdef vec shifted = where(is_small, z + splat(MIN_STIRLING_ARGUMENT), z)
    cdef vec inverse = splat(1) / shifted, log_shifted = vlog(shifted)
    cdef vec remainder = fma(inverse, polynomial(STIRLING_SERIES, 8, inverse * inverse),
                             fma(splat(0.5), log_shifted, splat(HALF_LOG_TWO_PI)))
    cdef vec rising_factorial = splat(1)
    cdef int i
    if not any_set(is_small):
        return remainder
    # z! = (z + 8)! / ((z + 1) ... (z + 8))
    for i in range(1, MIN_STIRLING_ARGUMENT + 1):
        rising_factorial = rising_factorial * (z + splat(i))
    cdef vec small_remainder = (
        remainder + (shifted * log_shifted - splat(MIN_STIRLING_ARGUMENT)) - vlog(rising_factorial) - z * vlog(z)
    )
    return where(is_small, where(is_positive(z), small_remainder, splat(0)), remainder)
