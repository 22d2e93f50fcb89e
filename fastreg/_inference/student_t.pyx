"""Two-sided p-values of Student's t and of the normal, for any number of statistics, on the thread pool.

With a = df / 2 and x = exp(-u) = df / (df + t^2), the p-value is the incomplete beta function I_x(a, 1/2).

- For u > 1 it is the power series x^a sqrt(1 - x) sum_k d_k x^k, where d_k = 1 / ((a + k) B(a + k, 1/2)).
- For u <= 1, the first n terms of that series leave I_x(a + n, 1/2). With T = a + n - 1/4, that is the integral of
  exp(-T s) h(s) / sqrt(s) / B from u to infinity, where h(s) = (sinh(s / 2) / (s / 2))^(-1/2). Integrating the Taylor
  series of h by parts gives erfc(sqrt(z)) + exp(-z) sqrt(z) Q(u), for z = T u and a polynomial Q, and B with it.

No sum cancels, so the relative error is a few units in the last place, times |log p| where that exceeds 1.
"""

from libc.math cimport INFINITY, M_LOG10E, M_PI, M_SQRT1_2, NAN, ceil, erf, exp, fabs, isinf, log, log1p, sqrt

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport LOG, PROBIT, pad_length

import numpy as np

cdef enum:
    MIN_RATE = 10  # the least T. The expansion is asymptotic in T, and from here on reaches float64 precision
    N_EXPANSION_TERMS = 20  # the Taylor series of h has the radius 2 pi, so at u = 1 the next term is below 1e-18
    N_SERIES_TERMS = 38  # exp(-38) is below the unit roundoff
    MIN_ASYMPTOTIC_Z = 50  # from here on, N_ERFC_TERMS of the asymptotic series of erfc reach float64 precision
    N_ERFC_TERMS = 20
    MAX_VECTOR_EXPONENT = 700  # the vector exp is clamped beyond this
    TILE_VALUES = 256
    VALUES_PER_TASK = 16384
    WORK_PER_VALUE = 60

# Below this, log1p(r) rounds to r, and the square root of z is taken from t, since r may have underflowed.
cdef double MAX_LINEAR_RATIO = 1e-17
# Above this p-value, its logarithm is computed from 1 - p.
cdef double MAX_DIRECT_LOG_P_VALUE = 0.95

# The Taylor coefficients of h follow from those of sinh(s / 2) / (s / 2), by the recurrence for a power of a series.
cdef double[N_EXPANSION_TERMS + 1] H_SERIES
cdef double[N_EXPANSION_TERMS + 1] SINH_SERIES
cdef double[N_ERFC_TERMS] ERFC_SERIES  # of sqrt(z) exp(z) erfc(sqrt(z)), in 1 / z


cdef void initialize_series() noexcept:
    cdef int j, k
    H_SERIES[0] = SINH_SERIES[0] = 1
    for j in range(2, N_EXPANSION_TERMS + 1, 2):
        SINH_SERIES[j] = SINH_SERIES[j - 2] / (4.0 * j * (j + 1))
        for k in range(2, j + 1, 2):
            H_SERIES[j] += (0.5 * k - j) / j * SINH_SERIES[k] * H_SERIES[j - k]
    ERFC_SERIES[0] = 1 / sqrt(M_PI)
    for j in range(1, N_ERFC_TERMS):
        ERFC_SERIES[j] = ERFC_SERIES[j - 1] * (0.5 - j)


initialize_series()


cdef struct Expansion:
    # The coefficients for one df. `rate` is T, `n_leading_terms` is n, and `series` has `n_series_terms` of the d_k.
    double df, rate, rate_per_df
    int n_leading_terms, n_series_terms
    double correction[N_EXPANSION_TERMS]
    double series[N_SERIES_TERMS]


cdef struct TailTaskData:
    const double* statistics
    const double* df
    double* out
    Py_ssize_t n_values, values_per_df
    bint returns_log10
    void* context


cdef inline double evaluate_polynomial(const double* coefficients, int n_terms, double x) noexcept nogil:
    cdef double total = 0
    cdef int k
    for k in range(n_terms - 1, -1, -1):
        total = total * x + coefficients[k]
    return total


cdef void initialize_expansion(Expansion* expansion, double df) noexcept nogil:
    cdef double a = df / 2, coefficient = 0
    cdef int n = <int>ceil(max(<double>MIN_RATE + 0.25 - a, 0.0)), j
    cdef double rate = a + n - 0.25, inverse_rate = 1 / rate
    expansion.df, expansion.rate, expansion.n_leading_terms, expansion.n_series_terms = df, rate, n, n + 1
    expansion.rate_per_df = 0.5 if isinf(df) else rate / df
    for j in range(N_EXPANSION_TERMS, 0, -1):
        coefficient = expansion.correction[j - 1] = (H_SERIES[j] + (j + 0.5) * coefficient) * inverse_rate
    # The p-value at u = 0 is 1, which makes B(a + n, 1/2) = 1 / (scale sqrt(T)).
    cdef double scale = ERFC_SERIES[0] / (1 + coefficient / 2)
    for j in range(N_EXPANSION_TERMS):
        expansion.correction[j] *= scale
    expansion.series[n] = scale * sqrt(rate) / (a + n)
    for j in range(n - 1, -1, -1):
        expansion.series[j] = expansion.series[j + 1] * ((a + j + 1) / (a + j + 0.5))


cdef double sum_power_series(Expansion* expansion, double u, double x) noexcept nogil:
    """Return the p-value divided by x^a, for u > 1."""
    cdef int n_terms = <int>ceil(<double>N_SERIES_TERMS / u), k
    cdef double a = expansion.df / 2
    for k in range(expansion.n_series_terms, n_terms):
        expansion.series[k] = expansion.series[k - 1] * ((a + k - 0.5) / (a + k))
        expansion.n_series_terms = k + 1
    return sqrt(1 - x) * evaluate_polynomial(expansion.series, n_terms, x)


cdef inline double scale_tail(double factor, double exponent, double power, bint returns_log10) noexcept nogil:
    """Return factor * exp(-exponent), or its log10. `power` is the vector exp(-exponent)."""
    if returns_log10:
        return (log(factor) - exponent) * M_LOG10E
    return factor * (power if exponent < MAX_VECTOR_EXPONENT else exp(-exponent))


cdef void compute_tile(Expansion* expansion, const double* statistics, int n_values, bint returns_log10,
                       double* out) noexcept nogil:
    """Compute up to TILE_VALUES results that share their df. Each stage is a loop, so that most are vectorised."""
    cdef double u[TILE_VALUES]
    cdef double exponent[TILE_VALUES]  # z, or a u for u > 1
    cdef double deviate[TILE_VALUES]  # sqrt(2 z), which is exactly |t| for the normal
    cdef double root[TILE_VALUES]  # sqrt(z)
    cdef double power[TILE_VALUES]
    cdef double normal_tail[TILE_VALUES]
    cdef double correction[TILE_VALUES]
    cdef double df = expansion.df, t, ratio, x, remainder, p
    cdef int n_padded = pad_length(n_values), i
    for i in range(n_values):
        t = fabs(statistics[i])
        ratio = 0 if isinf(df) else t * t / df
        u[i] = 2 * log(t) - log(df) if isinf(ratio) else log1p(ratio)
        if ratio < MAX_LINEAR_RATIO:
            exponent[i], deviate[i] = t * t * expansion.rate_per_df, t * sqrt(2 * expansion.rate_per_df)
        else:
            exponent[i] = u[i] * (df / 2 if u[i] > 1 else expansion.rate)
            deviate[i] = sqrt(2 * exponent[i])
    for i in range(n_values, n_padded):
        u[i] = exponent[i] = deviate[i] = 0
    for i in range(n_padded):
        power[i], normal_tail[i] = -exponent[i], -deviate[i]
        root[i] = M_SQRT1_2 * deviate[i]
        correction[i] = root[i] * evaluate_polynomial(expansion.correction, N_EXPANSION_TERMS, u[i])
    simd.apply_inverse_link(LOG, power, n_padded)
    simd.apply_inverse_link(PROBIT, normal_tail, n_padded)
    for i in range(n_values):
        t = fabs(statistics[i])
        if not t < INFINITY:
            out[i] = t if t != t else -INFINITY if returns_log10 else 0
        elif u[i] > 1:
            out[i] = scale_tail(sum_power_series(expansion, u[i], df / (df + t * t)), exponent[i], power[i],
                                returns_log10)
        elif exponent[i] > MIN_ASYMPTOTIC_Z:
            out[i] = scale_tail(evaluate_polynomial(ERFC_SERIES, N_ERFC_TERMS, 1 / exponent[i]) / root[i]
                                + correction[i], exponent[i], power[i], returns_log10)
        else:
            remainder = power[i] * correction[i]
            if expansion.n_leading_terms:
                x = df / (df + t * t)
                remainder += (exp(-df / 2 * u[i]) * t * sqrt(x / df)
                              * evaluate_polynomial(expansion.series, expansion.n_leading_terms, x))
            p = min(2 * normal_tail[i] + remainder, 1.0) if t else 1
            if returns_log10:
                p = M_LOG10E * (log1p(remainder - erf(root[i])) if p > MAX_DIRECT_LOG_P_VALUE else log(p))
            out[i] = p


cdef void run_tail_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const TailTaskData* data = <const TailTaskData*>task_data
    cdef Py_ssize_t start = task * VALUES_PER_TASK, task_stop = min(start + VALUES_PER_TASK, data.n_values)
    cdef Py_ssize_t row, stop, max_stop, i
    cdef double df
    cdef Expansion expansion
    expansion.df = NAN
    while start < task_stop:
        row, max_stop = start // data.values_per_df, min(start + TILE_VALUES, task_stop)
        df, stop = data.df[row], (row + 1) * data.values_per_df
        while stop < max_stop and data.df[row + 1] == df:
            row, stop = row + 1, stop + data.values_per_df
        stop = min(stop, max_stop)
        if df > 0:
            if df != expansion.df:
                initialize_expansion(&expansion, df)
            compute_tile(&expansion, data.statistics + start, stop - start, data.returns_log10, data.out + start)
        else:
            for i in range(start, stop):
                data.out[i] = NAN
        start = stop
    (<ExecutionContext>data.context).poll_cancellation(worker, VALUES_PER_TASK * WORK_PER_VALUE)


def compute_tail_probabilities(const double[::1] statistics, const double[::1] df, bint returns_log10):
    """Return the two-sided p-values, or their log10. Each `df` covers an equal run of consecutive `statistics`."""
    cdef Py_ssize_t n_values = statistics.shape[0]
    out = np.empty(n_values)
    if not n_values:
        return out
    if not df.shape[0] or n_values % df.shape[0]:
        raise ValueError(f"len(statistics)={n_values} must be a multiple of len(df)={df.shape[0]}")
    cdef ExecutionContext context = ExecutionContext(None)
    cdef TailTaskData data = TailTaskData(&statistics[0], &df[0], get_pointer(out), n_values, n_values // df.shape[0],
                                          returns_log10, <void*>context)
    cdef Py_ssize_t n_tasks = (n_values - 1) // VALUES_PER_TASK + 1
    cdef int n_workers = context.choose_worker_count(<double>n_values * <double>WORK_PER_VALUE) if n_tasks > 1 else 1
    with nogil:
        context.run_tasks(run_tail_task, &data, n_tasks, n_workers)
    context.check_status()
    return out
