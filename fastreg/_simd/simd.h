/* The vector type and the primitives that Cython cannot express, on which all kernels are built. */
#ifndef FASTREG_SIMD_H
#define FASTREG_SIMD_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
/* Kernels pass block sizes and modes as constants, and rely on inlining to fold them away. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#define prefetch(address) __builtin_prefetch(address, 0, 2)
#else
#define prefetch(address) ((void)(address))
#endif
#define PRIMITIVE static CYTHON_INLINE

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#elif defined(__GNUC__) && defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Marks the padding after an aligned block as inaccessible, so that AddressSanitizer detects small overruns. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define poison_memory ASAN_POISON_MEMORY_REGION
#else
#define poison_memory(start, n_bytes) ((void)0)
#endif

#ifndef BASELINE_ONLY
#define cpu_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#ifdef SPLIT_VECTORS
#define cpu_has_avx512() cpu_has_avx2()
#else
#define cpu_has_avx512() (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
#endif
#else
#define cpu_has_avx2() 0
#define cpu_has_avx512() 0
#endif

#ifndef LANES
#if defined(__GNUC__)
#define LANES 2
#else
#define LANES 1
#endif
#endif

#if LANES > 1
typedef double vec __attribute__((vector_size(8 * LANES)));
typedef uint64_t bits __attribute__((vector_size(8 * LANES)));
#define lane(v, i) ((v)[i])
#define less(a, b) ((bits)((a) < (b)))
#define equal(a, b) ((bits)((a) == (b)))
#else
typedef double vec;
typedef uint64_t bits;
#define lane(v, i) (v)
#define less(a, b) (0 - (bits)((a) < (b)))
#define equal(a, b) (0 - (bits)((a) == (b)))
#endif
#define LANEWISE(value) vec r; for (int i = 0; i < LANES; i++) lane(r, i) = (value); return r

#if LANES == 8 && defined(__AVX512F__)
#define INTRINSIC(name) _mm512_##name##_pd
#elif LANES == 4 && defined(__AVX2__)
#define INTRINSIC(name) _mm256_##name##_pd
#elif LANES == 2 && defined(__x86_64__)
#define INTRINSIC(name) _mm_##name##_pd
#elif LANES == 2 && defined(__aarch64__)
#define NEON 1
#endif

#if LANES == 8 || defined(NEON)
#define N_REGISTERS 32
#else
#define N_REGISTERS 16
#endif

PRIMITIVE vec load(const void *from) { vec v; memcpy(&v, from, sizeof v); return v; }
PRIMITIVE void store(double *to, vec v) { memcpy(to, &v, sizeof v); }
PRIMITIVE bits as_bits(vec v) { bits b; memcpy(&b, &v, sizeof b); return b; }
PRIMITIVE vec from_bits(bits b) { return load(&b); }
PRIMITIVE vec splat(double x) { vec zero = {0}; return x - zero; }

/* A load that stays in a register. Under register pressure, compilers would repeat it for each use. */
#ifdef INTRINSIC
PRIMITIVE vec load_once(const void *from) { vec v = load(from); __asm__("" : "+v"(v)); return v; }
#elif defined(NEON)
PRIMITIVE vec load_once(const void *from) { vec v = load(from); __asm__("" : "+w"(v)); return v; }
#else
#define load_once load
#endif

#if LANES == 4 && defined(__AVX2__)
PRIMITIVE vec where(bits mask, vec a, vec b) { return _mm256_blendv_pd(b, a, (vec)mask); }
PRIMITIVE int any_set(bits mask) { return _mm256_movemask_pd((vec)mask); }
#elif LANES == 8 && defined(__AVX512F__)
PRIMITIVE vec where(bits mask, vec a, vec b) { return _mm512_mask_blend_pd(_mm512_movepi64_mask((__m512i)mask), b, a); }
PRIMITIVE int any_set(bits mask) { return _mm512_movepi64_mask((__m512i)mask); }
#elif defined(NEON)
PRIMITIVE vec where(bits mask, vec a, vec b) { return vbslq_f64((uint64x2_t)mask, a, b); }
PRIMITIVE int any_set(bits mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
#else
PRIMITIVE vec where(bits mask, vec a, vec b) { return from_bits((mask & as_bits(a)) | (~mask & as_bits(b))); }
PRIMITIVE int any_set(bits mask) { uint64_t any = 0; for (int i = 0; i < LANES; i++) any |= lane(mask, i); return any != 0; }
#endif

/* vec_max and vec_min return b when either is NaN. */
#ifdef INTRINSIC
#define vec_sqrt INTRINSIC(sqrt)
#define vec_max INTRINSIC(max)
#define vec_min INTRINSIC(min)
#else
#ifdef NEON
#define vec_sqrt vsqrtq_f64
#else
PRIMITIVE vec vec_sqrt(vec a) { LANEWISE(sqrt(lane(a, i))); }
#endif
PRIMITIVE vec vec_max(vec a, vec b) { return where(less(b, a), a, b); }
PRIMITIVE vec vec_min(vec a, vec b) { return where(less(a, b), a, b); }
#endif

/* a * b + c, in one rounding where HAS_FMA. */
#if defined(__FMA__) && defined(INTRINSIC)
#define HAS_FMA 1
#define vec_fma INTRINSIC(fmadd)
#elif defined(NEON)
#define HAS_FMA 1
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f64(c, a, b); }
#elif defined(__FMA__) || defined(__aarch64__)
#define HAS_FMA 1
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { LANEWISE(fma(lane(a, i), lane(b, i), lane(c, i))); }
#else
#define HAS_FMA 0
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
#endif

/* A float_vec holds 2 * LANES floats. narrow_to_floats rounds two vecs into one float_vec, and
   load_floats reads LANES floats as a vec of doubles. */
#if LANES > 1
typedef float float_vec __attribute__((vector_size(8 * LANES)));
#define float_lane(v, i) ((v)[i])
#else
typedef struct { float values[2]; } float_vec;
#define float_lane(v, i) ((v).values[i])
#endif
PRIMITIVE float_vec as_float_vec(vec v) { float_vec s; memcpy(&s, &v, sizeof s); return s; }
PRIMITIVE vec from_float_vec(float_vec s) { return load(&s); }
#if LANES >= 4 && defined(INTRINSIC)
#if LANES == 4
#define fma_floats _mm256_fmadd_ps
#define fold_to_eight_floats(v) (v)
PRIMITIVE vec load_floats(const void *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
PRIMITIVE float_vec narrow_to_floats(vec a, vec b) { return _mm256_set_m128(_mm256_cvtpd_ps(b), _mm256_cvtpd_ps(a)); }
#else
#define fma_floats _mm512_fmadd_ps
PRIMITIVE __m256 fold_to_eight_floats(float_vec v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }
PRIMITIVE vec load_floats(const void *from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
PRIMITIVE float_vec narrow_to_floats(vec a, vec b) { return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(a)), _mm512_cvtpd_ps(b), 1); }
#endif
PRIMITIVE void add_float_lane_sums(double *to, float_vec v0, float_vec v1, float_vec v2, float_vec v3) {
    __m256 v = _mm256_hadd_ps(_mm256_hadd_ps(fold_to_eight_floats(v0), fold_to_eight_floats(v1)), _mm256_hadd_ps(fold_to_eight_floats(v2), fold_to_eight_floats(v3)));
    _mm256_storeu_pd(to, _mm256_loadu_pd(to) + _mm256_cvtps_pd(_mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1)));
}
#elif defined(NEON)
PRIMITIVE float_vec fma_floats(float_vec a, float_vec b, float_vec c) { return vfmaq_f32(c, a, b); }
PRIMITIVE vec load_floats(const void *from) { float32x2_t f; memcpy(&f, from, sizeof f); return vcvt_f64_f32(f); }
PRIMITIVE float_vec narrow_to_floats(vec a, vec b) { return vcvt_high_f32_f64(vcvt_f32_f64(a), b); }
PRIMITIVE void add_float_lane_sums(double *to, float_vec v0, float_vec v1, float_vec v2, float_vec v3) {
    float32x4_t v = vpaddq_f32(vpaddq_f32(v0, v1), vpaddq_f32(v2, v3));
    store(to, load(to) + vcvt_f64_f32(vget_low_f32(v)));
    store(to + 2, load(to + 2) + vcvt_high_f64_f32(v));
}
#else
PRIMITIVE vec load_floats(const void *from) { float f[LANES]; memcpy(f, from, sizeof f); LANEWISE(f[i]); }
#if LANES > 1
PRIMITIVE float_vec fma_floats(float_vec a, float_vec b, float_vec c) { return a * b + c; }
#else
PRIMITIVE float_vec fma_floats(float_vec a, float_vec b, float_vec c) { for (int i = 0; i < 2; i++) c.values[i] += a.values[i] * b.values[i]; return c; }
#endif
PRIMITIVE float_vec narrow_to_floats(vec a, vec b) {
    float_vec r;
    for (int i = 0; i < LANES; i++) { float_lane(r, i) = (float)lane(a, i); float_lane(r, LANES + i) = (float)lane(b, i); }
    return r;
}
PRIMITIVE void add_float_lane_sums(double *to, float_vec v0, float_vec v1, float_vec v2, float_vec v3) {
    float_vec v[4] = {v0, v1, v2, v3};
    for (int j = 0; j < 4; j++) { float sum = 0; for (int i = 0; i < 2 * LANES; i++) sum += float_lane(v[j], i); to[j] += sum; }
}
#endif

/* Alternate the lanes of a and b: those of their low halves, or of their high halves. */
#if LANES == 1
#define interleave(a, b, half) (a)
#else
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif
#if LANES == 8
#define interleave(a, b, half) SHUFFLE(a, b, 4 * half, 4 * half + 8, 4 * half + 1, 4 * half + 9, 4 * half + 2, 4 * half + 10, 4 * half + 3, 4 * half + 11)
#elif LANES == 4
#define interleave(a, b, half) SHUFFLE(a, b, 2 * half, 2 * half + 4, 2 * half + 1, 2 * half + 5)
#else
#define interleave(a, b, half) SHUFFLE(a, b, half, half + 2)
#endif
#endif
PRIMITIVE vec interleave_low(vec a, vec b) { return interleave(a, b, 0); }
PRIMITIVE vec interleave_high(vec a, vec b) { return interleave(a, b, 1); }

/* add_lane_sums: to[i] += sign * (the sum of the lanes of v[i]), for four vectors.
   transpose_4x4: to[j * stride + i] = rows[i][j] - shift[j], for four rows of four doubles. */
#if LANES >= 4 && defined(__AVX2__)
PRIMITIVE __m256d fold_to_four_lanes(vec v) { __m256d q[LANES / 4]; memcpy(q, &v, sizeof v); if (LANES == 8) q[0] += q[LANES / 4 - 1]; return q[0]; }
PRIMITIVE __m256d add_adjacent_lanes(__m256d a, __m256d b) { return _mm256_unpacklo_pd(a, b) + _mm256_unpackhi_pd(a, b); }
PRIMITIVE void add_lane_sums(double *to, vec v0, vec v1, vec v2, vec v3, double sign) {
    __m256d a = add_adjacent_lanes(fold_to_four_lanes(v0), fold_to_four_lanes(v1)), b = add_adjacent_lanes(fold_to_four_lanes(v2), fold_to_four_lanes(v3));
    __m256d sums = _mm256_blend_pd(a, b, 12) + _mm256_permute2f128_pd(a, b, 0x21);
    _mm256_storeu_pd(to, _mm256_fmadd_pd(sums, _mm256_set1_pd(sign), _mm256_loadu_pd(to)));
}
PRIMITIVE void transpose_4x4(const char *const *rows, const double *shift, double *to, size_t stride) {
    __m256d r[4], center = _mm256_loadu_pd(shift);
    for (int i = 0; i < 4; i++) r[i] = _mm256_loadu_pd((const double *)rows[i]) - center;
    __m256d even01 = _mm256_unpacklo_pd(r[0], r[1]), odd01 = _mm256_unpackhi_pd(r[0], r[1]);
    __m256d even23 = _mm256_unpacklo_pd(r[2], r[3]), odd23 = _mm256_unpackhi_pd(r[2], r[3]);
    _mm256_storeu_pd(to, _mm256_permute2f128_pd(even01, even23, 0x20));
    _mm256_storeu_pd(to + stride, _mm256_permute2f128_pd(odd01, odd23, 0x20));
    _mm256_storeu_pd(to + 2 * stride, _mm256_permute2f128_pd(even01, even23, 0x31));
    _mm256_storeu_pd(to + 3 * stride, _mm256_permute2f128_pd(odd01, odd23, 0x31));
}
#elif defined(NEON)
PRIMITIVE void add_lane_sums(double *to, vec v0, vec v1, vec v2, vec v3, double sign) {
    store(to, vfmaq_n_f64(load(to), vpaddq_f64(v0, v1), sign));
    store(to + 2, vfmaq_n_f64(load(to + 2), vpaddq_f64(v2, v3), sign));
}
PRIMITIVE void transpose_4x4(const char *const *rows, const double *shift, double *to, size_t stride) {
    for (int j = 0; j < 4; j += 2) for (int i = 0; i < 4; i += 2) {
        vec a = load(rows[i] + 8 * j) - load(shift + j), b = load(rows[i + 1] + 8 * j) - load(shift + j);
        store(to + j * stride + i, vzip1q_f64(a, b));
        store(to + (j + 1) * stride + i, vzip2q_f64(a, b));
    }
}
#else
PRIMITIVE void add_lane_sums(double *to, vec v0, vec v1, vec v2, vec v3, double sign) {
    vec v[4] = {v0, v1, v2, v3};
    for (int j = 0; j < 4; j++) { double sum = 0; for (int i = 0; i < LANES; i++) sum += lane(v[j], i); to[j] += sign * sum; }
}
PRIMITIVE void transpose_4x4(const char *const *rows, const double *shift, double *to, size_t stride) {
    double r[4][4];
    for (int i = 0; i < 4; i++) for (int j = 0; j < 4; j++) { memcpy(&r[i][j], rows[i] + 8 * j, 8); r[i][j] -= shift[j]; }
    for (int j = 0; j < 4; j++) for (int i = 0; i < 4; i++) to[j * stride + i] = r[i][j];
}
#endif

#endif
