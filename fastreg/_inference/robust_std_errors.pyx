"""The float64 robust standard errors of a Solution, with the tests of their accuracy."""

cimport cython
from libc.math cimport fabs, isfinite, log10

from fastreg._engine.arena cimport Arena, export_matrix, export_vector, get_pointer
from fastreg._engine.reductions cimport CLUSTER_SCORES, PassRequest
from fastreg._engine.row_source cimport RowSource, create_pass_spec, read_matrix, read_vector
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._inference.sandwich cimport SANDWICH_DEFINED, Bread, Sandwich, estimate_condition
from fastreg._linalg.cholesky cimport allocate_system, factor_system, load_system
from fastreg._simd.interface cimport CholeskySystem, Matrix
from fastreg._simd.tolerances cimport GRAM_EPSILON

import numpy as np

from fastreg._inference.meat import clip_signed_meat

cdef object empty = np.empty
# The limit on |log10| of a squared score, which leaves a margin within the range of float64.
cdef double MAX_SCORE_LOG10 = 280


cpdef bint is_score_in_range(double log10_square) noexcept:
    return not fabs(log10_square) > MAX_SCORE_LOG10


@cython.final
cdef class RobustStdErrors:
    """The robust standard errors of each target of a Solution, set by `sum_scores` or `load_stored_meats`.

    `std_errors` has the shape of the solution's `params`, and is 0 where they are aliased.
    """

    cdef object solution
    cdef Sandwich sandwich
    cdef Arena arena
    cdef Py_ssize_t n_params, n_targets
    cdef Matrix all_std_errors
    cdef readonly object meats

    def __cinit__(self, solution, spec):
        self.solution = solution
        self.n_params = len(solution.params)
        self.n_targets = solution.params.size // self.n_params
        self.sandwich = Sandwich.__new__(Sandwich, self.n_params, spec)
        self.arena = self.sandwich.arena
        self.sandwich.bread = Bread(
            read_vector(solution.shift, self.n_params + self.n_targets, self.arena),
            read_matrix(solution.inverse_cholesky_factor, self.n_params, self.n_params, self.arena),
            read_vector(solution.intercept_factor_row, self.n_params, self.arena),
            read_vector(solution.unscaled_std_errors, self.n_params, self.arena),
        )
        self.all_std_errors = Matrix(self.arena.allocate_doubles(self.n_params * self.n_targets), self.n_targets, 0)
        self.meats = empty((self.n_targets, self.n_params, self.n_params))

    @property
    def condition(self):
        """The condition number of the information. The Solution of a GLM has only 0 or infinity."""
        cdef double condition = self.solution.condition
        return condition if condition and isfinite(condition) else estimate_condition(self.sandwich.bread,
                                                                                      self.n_params)

    @property
    def std_errors(self):
        if self.solution.params.ndim == 1:
            return export_vector(self.all_std_errors.data, self.n_params)
        return export_matrix(self.all_std_errors, self.n_params, self.n_targets)

    def find_out_of_range_column(self, bint intercept):
        """Return the first column of [1, X] whose squared scores would overflow or underflow float64, or -1.

        A squared score is about a row's deviance times its information, a wider range than the fit needed.
        """
        cdef Matrix inverse_factor = self.sandwich.bread.inverse_cholesky_factor
        cdef const double* deviance = read_vector(self.solution.deviance, self.n_targets, self.arena)
        cdef double log_n_obs = log10(self.solution.n_obs), log_information
        cdef Py_ssize_t target, j
        for target in range(self.n_targets):
            for j in range(self.n_params if deviance[target] else 0):
                if j == 0 and not intercept:
                    log_information = log10(self.solution.total_weight)
                elif inverse_factor.data[j * inverse_factor.ld + j]:
                    log_information = -2 * log10(fabs(inverse_factor.data[j * inverse_factor.ld + j]))
                else:
                    continue
                if not is_score_in_range(log10(deviance[target]) + log_information - 2 * log_n_obs):
                    return j
        return -1

    def sum_scores(self, RowSource source not None, bint whitens_rows, estimator, precision):
        """Run a float64 pass for each target. Return whether every covariance is defined and accurate.

        `estimator` is the CovarianceEstimator, and `precision` the SolverPrecision of the solution.
        """
        cdef Sandwich sandwich = self.sandwich
        cdef PassRequest* request = &sandwich.request
        cdef Py_ssize_t n_params = self.n_params, n_targets = self.n_targets, target, j
        if 1 + source.width != n_params or source.n_targets != n_targets:
            raise ValueError(f"expected source.width={n_params - 1} and source.n_targets={n_targets}; "
                             f"got {source.width} and {source.n_targets}")
        cdef const double* params = self.arena.copy_vector(self.solution.params)
        cdef const double* centered_intercept = read_vector(self.solution.centered_intercept, n_targets, self.arena)
        if self.solution.degeneracy is not None:
            directions = self.solution.degeneracy.directions
            request.n_directions = len(directions)
            request.n_vectors = 1 + request.n_directions
            request.vectors = self.arena.copy_matrix(np.vstack([np.zeros(n_params), directions]))
            sandwich.coef = request.vectors.data
        for target in range(n_targets):
            request.target = target
            sandwich.prepare_pass(whitens_rows)
            sandwich.coef[0] = centered_intercept[target]
            for j in range(1, n_params):
                sandwich.coef[j] = params[j * n_targets + target]
            if not self.sum_target_scores(source, estimator, precision, target):
                return False
            self.store_target(target)
        return True

    cdef bint sum_target_scores(self, RowSource source, estimator, precision, Py_ssize_t target) except -1:
        cdef Sandwich sandwich = self.sandwich
        cdef ExecutionContext context = source.context
        cdef bint is_finite
        signed_meat = None
        if not estimator.is_compiled:
            meat = estimator.sum_meat(create_pass_spec(&sandwich.request, self.n_params + self.n_targets))
            is_finite = self.load_meat(meat.total, context)
            if meat.magnitude is not None:
                if not self.finalize(is_finite, estimator, context):
                    return False
                signed_meat = export_matrix(sandwich.meat, self.n_params, self.n_params)
                sandwich.prepare_pass(sandwich.request.whitens_scores)
                is_finite = self.load_meat(meat.magnitude, context)
        elif sandwich.request.kind == CLUSTER_SCORES:
            is_finite = sandwich.sum_cluster_scores(source)
        else:
            with nogil:
                is_finite = sandwich.sum_row_scores(source)
        return (self.finalize(is_finite, estimator, context) and self.are_std_errors_accurate(precision, target)
                and self.is_meat_resolved(estimator.n_clusters, context)
                and (signed_meat is None or self.load_signed_meat(signed_meat, context)))

    cdef bint load_meat(self, high_low, ExecutionContext context) except -1:
        cdef Matrix meat = read_matrix(high_low[0], self.n_params, self.n_params, self.arena)
        with nogil:
            return self.sandwich.load_meat(meat, context)

    cdef bint finalize(self, bint is_finite, estimator, ExecutionContext context) except -1:
        cdef double n_obs = self.solution.n_obs, df_resid = estimator.df_resid
        cdef Py_ssize_t n_clusters = estimator.n_clusters
        cdef bint is_defined
        with nogil:
            is_defined = self.sandwich.finalize(is_finite, n_obs, df_resid, n_clusters, context) == SANDWICH_DEFINED
        context.check_status()
        return is_defined

    cdef bint load_signed_meat(self, signed_meat, ExecutionContext context) except -1:
        """Replace the sum of the terms' magnitudes, whose error is known, if cancellation leaves enough digits."""
        cdef Sandwich sandwich = self.sandwich
        cdef Py_ssize_t n_params = self.n_params
        meat, amplification = clip_signed_meat(signed_meat, export_matrix(sandwich.meat, n_params, n_params),
                                               export_matrix(sandwich.left_factor, n_params, n_params))
        sandwich.tolerance /= <double>amplification
        if not sandwich.is_within_tolerance():
            return False
        self.set_meat(meat, context)
        return True

    cdef int set_meat(self, meat, ExecutionContext context) except -1:
        self.sandwich.meat = read_matrix(meat, self.n_params, self.n_params, self.arena)
        with nogil:
            self.sandwich.compute_std_errors(context)
        context.check_status()
        return 0

    cdef bint are_std_errors_accurate(self, precision, Py_ssize_t target) except -1:
        if not precision.term_squares:
            return self.sandwich.is_glm_accurate(precision.eta_change, self.solution.pearson_chi2)
        return self.sandwich.is_least_squares_accurate(self.solution.condition, precision.is_double_double,
                                                       precision.term_squares[target])

    cdef bint is_meat_resolved(self, Py_ssize_t n_clusters, ExecutionContext context) except -1:
        """Whether the variance of any other combination of the estimates, such as a prediction, is accurate too.

        The factorisation drops a column for each direction whose variance is not far enough above its error. The
        scores of the clusters sum to 0, so with few clusters the rank of the meat is one less than their count.
        """
        cdef Sandwich sandwich = self.sandwich
        cdef Matrix inverse_factor = sandwich.bread.inverse_cholesky_factor
        cdef CholeskySystem system = allocate_system(self.n_params, 0, False, False, self.arena)
        cdef double min_std_error = sandwich.residual_error / sandwich.tolerance
        cdef Py_ssize_t rank = 0, meat_rank = 0, j
        load_system(&system, sandwich.meat)
        for j in range(self.n_params):
            system.noise[j] = (GRAM_EPSILON * sandwich.rounding_scales[j] / (2 * sandwich.tolerance)
                               + min_std_error * min_std_error)
        with nogil:
            factor_system(&system, context)
        context.check_status()
        for j in range(self.n_params):
            rank += inverse_factor.data[j * inverse_factor.ld + j] != 0
            meat_rank += system.pivot[j] > 0
        return meat_rank >= (min(rank, n_clusters - 1) if n_clusters else rank)

    def load_stored_meats(self):
        """Compute the standard errors from `solution.robust_covariance.meat`, without a pass."""
        cdef ExecutionContext context = ExecutionContext()
        cdef Py_ssize_t target
        meats = self.solution.robust_covariance.meat
        for target in range(self.n_targets):
            self.set_meat(meats[target], context)
            self.store_target(target)

    cdef int store_target(self, Py_ssize_t target) except -1:
        cdef Matrix meat = self.sandwich.meat
        cdef double* stored_meat = get_pointer(self.meats) + target * self.n_params * self.n_params
        cdef Py_ssize_t i, j
        for i in range(self.n_params):
            for j in range(self.n_params):
                stored_meat[i * self.n_params + j] = meat.data[i * meat.ld + j]
            self.all_std_errors.data[i * self.n_targets + target] = self.sandwich.std_errors[i]
        return 0
