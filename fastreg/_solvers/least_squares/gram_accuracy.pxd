# Whether a solve from a double-double Gram matrix meets the accuracy guarantee without a pass over the residuals.
#
# `lane` selects one problem of a batch, and is 0 otherwise. The error bound is that of _simd/tolerances.pxd.

from libc.math cimport fabs, sqrt

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport LeastSquares
from fastreg._simd.tolerances cimport ESTIMATE_RELATIVE_TOLERANCE, ESTIMATE_STD_ERROR_TOLERANCE

cdef extern from *:
    const double DOUBLE_DOUBLE_GRAM_EPSILON "1e-31"  # 8 u^2, the relative error of a double-double Gram matrix
    # Above this ratio of `sum_term_squares` to the residual sum of squares, that sum has fewer than 10 digits.
    const double MAX_GRAM_CANCELLATION "1e21"
    # A residual sum of squares below this fraction of the total sum of squares is rounding error: the fit is exact.
    const double MIN_RESIDUAL_FRACTION "1e-20"


cdef inline double get_lane_value(const LeastSquares* problem, const double* values, Py_ssize_t index,
                                  Py_ssize_t lane) noexcept nogil:
    return values[index * simd.lanes + lane if problem.system.is_batch else index]


cdef inline double sum_term_squares(const LeastSquares* problem, Py_ssize_t target, Py_ssize_t lane) noexcept nogil:
    """Return the sum of squares of the terms that cancel in the residuals of `target`."""
    cdef Py_ssize_t n_params = problem.system.size, diagonal_stride = problem.gram.ld + 1, j
    cdef double total = get_lane_value(problem, problem.gram.data, (n_params + target) * diagonal_stride, lane)
    cdef double estimate
    for j in range(1, n_params):
        estimate = get_lane_value(problem, problem.params, j * problem.system.n_rhs + target, lane)
        total += estimate * get_lane_value(problem, problem.gram.data, j * diagonal_stride, lane) * estimate
    return total


cdef inline double get_floored_residual_ss(const LeastSquares* problem, Py_ssize_t target,
                                           Py_ssize_t lane) noexcept nogil:
    return max(get_lane_value(problem, problem.residual_ss, target, lane),
               MIN_RESIDUAL_FRACTION * get_lane_value(problem, problem.total_ss, target, lane))


cdef inline bint has_severe_cancellation(const LeastSquares* problem, Py_ssize_t target,
                                         Py_ssize_t lane) noexcept nogil:
    """Whether the residual sum of squares of an unpenalised `target` has fewer than 10 digits."""
    return not problem.l2 and (sum_term_squares(problem, target, lane)
                               > MAX_GRAM_CANCELLATION * get_floored_residual_ss(problem, target, lane) > 0)


cdef inline bint has_accurate_deviance(const LeastSquares* problem, Py_ssize_t lane) noexcept nogil:
    """Whether each target's residual sum of squares has 10 digits, or is certain to be that of an exact fit."""
    cdef Py_ssize_t target
    for target in range(problem.system.n_rhs if problem.n_obs[lane] > problem.rank[lane] else 0):
        if has_severe_cancellation(problem, target, lane) and (
            get_lane_value(problem, problem.residual_ss, target, lane)
            + DOUBLE_DOUBLE_GRAM_EPSILON * sum_term_squares(problem, target, lane)
            > MIN_RESIDUAL_FRACTION * get_lane_value(problem, problem.total_ss, target, lane)
        ):
            return False
    return True


cdef inline bint has_accurate_estimates(const LeastSquares* problem, Py_ssize_t lane) noexcept nogil:
    """Whether the error bound of every estimate is within the tolerance, for each target with severe cancellation."""
    cdef Py_ssize_t n_targets = problem.system.n_rhs, target, j
    cdef double df = max(problem.n_obs[lane] - problem.rank[lane], 1), unscaled_error, sigma, estimate
    for target in range(n_targets):
        if not has_severe_cancellation(problem, target, lane):
            continue
        unscaled_error = (DOUBLE_DOUBLE_GRAM_EPSILON * sqrt(problem.condition[lane])
                          * sqrt(sum_term_squares(problem, target, lane)))
        sigma = sqrt(get_floored_residual_ss(problem, target, lane) / df)
        for j in range(problem.system.size if unscaled_error > ESTIMATE_STD_ERROR_TOLERANCE * sigma else 0):
            estimate = get_lane_value(problem, problem.params, j * n_targets + target, lane)
            if (unscaled_error * get_lane_value(problem, problem.unscaled_std_errors, j, lane)
                    > ESTIMATE_RELATIVE_TOLERANCE * fabs(estimate)):
                return False
    return True


cdef inline bint is_gram_sufficient(const LeastSquares* problem, Py_ssize_t lane) noexcept nogil:
    return has_accurate_deviance(problem, lane) and has_accurate_estimates(problem, lane)
