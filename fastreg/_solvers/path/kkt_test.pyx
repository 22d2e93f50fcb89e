"""The test of the KKT conditions that every model of a path must pass."""

cimport cython
from libc.math cimport INFINITY, fabs, isfinite

from fastreg._simd.tolerances cimport UNIT_ROUNDOFF
from fastreg._solvers.elastic_net.active_set cimport compute_violation

import numpy as np

cdef extern from *:
    const double SCORE_ROUNDOFF_MULTIPLE "32.0"  # of the unit roundoff of a score's terms, as the bound on its error


@cython.final
cdef class KktTest:
    def __cinit__(self, columns, scales, shift, double tol, double residual_norm, double noise_norm,
                  bint tests_raw_columns=True):
        self.values = np.array([*columns, scales, shift * tests_raw_columns], float).reshape(6, len(shift))
        self.max_scale = 1 if tests_raw_columns else INFINITY
        self.size, self.tol, self.residual_norm, self.noise_norm = len(shift), tol, residual_norm, noise_norm
        self.l1_factors, self.l2_factors = &self.values[0, 0], &self.values[1, 0]
        self.lower, self.upper = &self.values[2, 0], &self.values[3, 0]
        self.scales, self.shift = &self.values[4, 0], &self.values[5, 0]

    def measure_violations(self, const double[::1] norms, double l1, double l2, const double[::1] coef,
                           const double[::1] scores):
        if not len(norms) == len(coef) == len(scores) == self.size:
            raise ValueError(f"norms, coef and scores must have {self.size} values")
        return self.measure_model(&norms[0], l1, l2, &coef[0], &scores[0])

    cdef (double, double, double) measure_model(self, const double* norms, double l1, double l2, const double* coef,
                                                const double* score) noexcept:
        cdef double level = l1, noise = self.noise_norm, total = 0
        cdef double violation, tolerance, max_violation = 0, max_excess = 0, max_rounding = 0
        cdef Py_ssize_t j
        for j in range(self.size):
            total += score[j] + coef[j]
            noise += norms[j] * fabs(coef[j])
            if not l1:
                level = max(level, l2 * self.l2_factors[j] * fabs(coef[j]) / self.scales[j])
        if not isfinite(total):
            return INFINITY, INFINITY, 0
        noise *= SCORE_ROUNDOFF_MULTIPLE * UNIT_ROUNDOFF
        # The score of an unshifted column has this violation of the intercept, times its shift, added to it.
        cdef double intercept_violation = max(fabs(score[0]) - noise * norms[0], 0.0)
        for j in range(self.size):
            is_inside = coef[j] == 0 and fabs(score[j]) + fabs(self.shift[j] * score[0]) <= l1 * self.l1_factors[j]
            if is_inside or self.lower[j] == self.upper[j]:
                continue
            violation = compute_violation(score[j] - l2 * self.l2_factors[j] * coef[j], coef[j],
                                          l1 * self.l1_factors[j], self.lower[j], self.upper[j])
            # No score exceeds norm * residual_norm, so that limit keeps the test strict for a column in small units.
            tolerance = self.tol * min(level * min(self.scales[j], self.max_scale), norms[j] * self.residual_norm)
            if violation:
                max_violation = max(max_violation, violation / self.scales[j] / (level or self.residual_norm))
            if coef[j] and norms[j]:
                max_rounding = max(max_rounding, noise * norms[j] / tolerance)
            violation += fabs(self.shift[j]) * intercept_violation
            if violation:
                max_excess = max(max_excess, violation / max(tolerance, noise * norms[j]))
        return max_violation, max_excess, max_rounding
