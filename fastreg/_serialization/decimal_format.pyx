"""Format many numbers in scientific notation, with exponents beyond the range of float64."""

from libc.math cimport fabs, floor, isfinite, llround, log10, pow

cdef enum:
    N_DIGITS = 10  # an estimate is guaranteed no more
    MAX_LENGTH = 40  # of a sign, the digits, a point and a 64-bit exponent

cdef long long MANTISSA_LIMIT = llround(pow(10, N_DIGITS))
# An exponent up to this converts to an integer exactly.
cdef double MAX_EXPONENT = 1e15


cdef inline char* write_digits(char* end, long long number) noexcept:
    """Write `number` >= 0 so that it ends at `end`, and return its start."""
    while True:
        end -= 1
        end[0] = c"0" + number % 10
        number //= 10
        if not number:
            return end


cdef str format_number(double value, long long exponent):
    cdef char text[MAX_LENGTH]
    cdef char* end = &text[0] + <int>MAX_LENGTH
    cdef char* start = end
    cdef int power = <int>floor(log10(fabs(value))), shift = N_DIGITS - 1 - power
    # One factor of 10^shift would overflow for the smallest values.
    cdef double half_scale = pow(10, shift // 2)
    cdef long long mantissa = llround(fabs(value) * half_scale * (half_scale * pow(10, shift - shift // 2 * 2)))
    exponent += power + (mantissa >= MANTISSA_LIMIT)
    while mantissa % 10 == 0:
        mantissa //= 10
    if exponent:
        start = write_digits(start, abs(exponent)) - 1 - (exponent < 0)
        start[0] = c"e"
        if exponent < 0:
            start[1] = c"-"
    start = write_digits(start, mantissa)
    if mantissa >= 10:
        start -= 1
        start[0], start[1] = start[1], c"."
    if value < 0:
        start -= 1
        start[0] = c"-"
    return start[:end - start].decode("ascii")


def format_numbers(const double[:] values, const double[:] exponents):
    """Return each values[i] * 10^exponents[i] to N_DIGITS significant digits, as in "-1.25e-400"."""
    cdef Py_ssize_t i
    cdef list texts = []
    if values.shape[0] != exponents.shape[0]:
        raise ValueError(f"expected {values.shape[0]} exponents, one for each value; got {exponents.shape[0]}")
    for i in range(values.shape[0]):
        if not isfinite(values[i]) or not fabs(exponents[i]) <= MAX_EXPONENT:
            raise ValueError(f"expected a finite number; got the value {values[i]} and the exponent {exponents[i]}")
        texts.append(format_number(values[i], <long long>exponents[i]) if values[i] else "0")
    return texts
