# Declares the primitives of simd.h, and defines the lane operations derived from them.
#
# Kernels loop with `for i from 0 <= i < n by LANES`, since Cython compiles range() only for a literal step.

from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint64_t

cdef extern from "simd.h" nogil:
    # Cython treats these as scalars, wider than double and uint64_t so that mixed arithmetic keeps their type. In C
    # they are vectors.
    ctypedef long double vec
    ctypedef unsigned long long bits
    ctypedef float float_vec
    enum:
        LANES
        HAS_FMA
        N_REGISTERS
    vec load(const void*)
    vec load_once(const void*)
    void store(double*, vec)
    vec splat(double)
    double lane(vec, int)
    bits as_bits(vec)
    vec from_bits(bits)
    bits less(vec, vec)
    bits equal(vec, vec)
    bint any_set(bits)
    vec where(bits, vec, vec)
    vec fma "vec_fma"(vec, vec, vec)
    vec vsqrt "vec_sqrt"(vec)
    vec vmax "vec_max"(vec, vec)
    vec vmin "vec_min"(vec, vec)
    void add_lane_sums(double*, vec, vec, vec, vec, double)
    vec load_floats(const void*)
    float_vec as_float_vec(vec)
    vec from_float_vec(float_vec)
    float_vec narrow_to_floats(vec, vec)
    float_vec fma_floats(float_vec, float_vec, float_vec)
    void add_float_lane_sums(double*, float_vec, float_vec, float_vec, float_vec)
    vec interleave_low(vec, vec)
    vec interleave_high(vec, vec)
    void transpose_4x4(const char**, const double*, double*, size_t)
    void prefetch(const void*)


cdef inline vec vabs(vec x) noexcept nogil:
    return from_bits(as_bits(x) & ~as_bits(splat(-0.0)))


cdef inline bits is_positive(vec x) noexcept nogil:
    return less(splat(0), x)


cdef inline vec vround(vec x) noexcept nogil:
    # Doubles from 2^52 up have no fractional bits, so adding 2^52 rounds to an integer.
    cdef vec limit = splat(4503599627370496.0)
    cdef vec magnitude = vabs(x)
    cdef vec rounded = where(less(magnitude, limit), (magnitude + limit) - limit, magnitude)
    return where(less(x, splat(0)), -rounded, rounded)


cdef inline double lane_sum(vec x) noexcept nogil:
    cdef double total = 0
    cdef int i
    for i in range(LANES):
        total += lane(x, i)
    return total


cdef inline void transpose_vectors(vec* v) noexcept nogil:
    """Transpose LANES vectors in place, by log2(LANES) perfect shuffles."""
    cdef vec shuffled[PAD]
    cdef int n_stages = 3 if LANES == 8 else LANES // 2, _stage, i
    for _stage in range(n_stages):
        for i in range(LANES // 2):
            shuffled[2 * i] = interleave_low(v[i], v[i + LANES // 2])
            shuffled[2 * i + 1] = interleave_high(v[i], v[i + LANES // 2])
        for i in range(LANES):
            v[i] = shuffled[i]


cdef inline void update_maximum(double* maximum, vec x) noexcept nogil:
    cdef int i
    for i in range(LANES):
        maximum[0] = max(maximum[0], lane(x, i))
