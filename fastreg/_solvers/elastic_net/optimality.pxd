# The tolerances of the KKT conditions, which every elastic net solver tests.

from libc.float cimport DBL_EPSILON
from libc.math cimport fabs, sqrt

from fastreg._engine.model_config cimport Penalty
from fastreg._solvers.elastic_net.active_set cimport compute_violation

cdef extern from *:
    # A score must also be below this fraction of `tol` times its Cauchy-Schwarz bound, which decides for an
    # unpenalised coefficient or a strong penalty.
    const double SCORE_TOLERANCE_FRACTION "1e-3"
    # The rounding error of a score in unit roundoffs of its terms: the typical one, and the one that is accepted once
    # further steps gain nothing.
    const double TYPICAL_ROUNDING_MULTIPLE "4.0"
    const double MAX_ROUNDING_MULTIPLE "256.0"


cdef struct KktTest:
    const Penalty* penalty
    Py_ssize_t size
    const double* coef
    const double* score  # minus the gradient of deviance / 2 and the ridge term
    const double* norms  # the square roots of the Hessian's diagonal
    const double* shift  # of each coefficient's column
    double tol, objective
    double mean_magnitude  # the norm of the means, if it is not that of the terms of eta
    double* tolerances  # the output


cdef inline double compute_violation_ratio(const KktTest* test, double rounding_multiple) noexcept nogil:
    """Fill `tolerances`, and return the largest KKT violation divided by its tolerance."""
    cdef const Penalty* penalty = test.penalty
    cdef double residual_norm = sqrt(fabs(test.objective)), magnitude = residual_norm + test.mean_magnitude
    cdef double intercept_tolerance = test.tol * penalty.l1, ratio = 0, tolerance, violation, factor
    cdef Py_ssize_t j
    for j in range(test.size):
        magnitude += test.norms[j] * fabs(test.coef[j])
    for j in range(test.size - 1, -1, -1):
        factor = penalty.columns.l1_factors[j]
        tolerance = SCORE_TOLERANCE_FRACTION * test.tol * test.norms[j] * residual_norm
        if penalty.l1:
            # The score of a raw column is that of the shifted one plus its shift times the intercept's. Each of the
            # two gets half of the tolerance.
            tolerance = min(tolerance, test.tol * penalty.l1 * (factor if 0 < factor < 1 else 1) / 2)
            if j < penalty.n_unpenalized:
                tolerance = min(tolerance, intercept_tolerance)
            elif tolerance and tolerance < intercept_tolerance * fabs(test.shift[j]):
                intercept_tolerance = tolerance / fabs(test.shift[j])
        test.tolerances[j] = tolerance = max(tolerance, rounding_multiple * DBL_EPSILON * test.norms[j] * magnitude)
        violation = compute_violation(test.score[j], test.coef[j], penalty.l1 * factor, penalty.columns.lower[j],
                                      penalty.columns.upper[j])
        if violation > ratio * tolerance:
            ratio = violation / tolerance
    return ratio


cdef inline double clip_coefficient(const Penalty* penalty, Py_ssize_t j, double value) noexcept nogil:
    return min(max(value, penalty.columns.lower[j]), penalty.columns.upper[j])
