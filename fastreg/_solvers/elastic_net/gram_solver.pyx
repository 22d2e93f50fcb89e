"""The elastic net for least squares from a Gram matrix, and what it shares with that for a GLM.

The matrix is summed in float64. If the active columns are ill-conditioned, or a deviance or a variance cancels, it is
summed again in double-double, and scores in that precision refine the solution.
"""

cimport cython
from libc.math cimport fma, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_matrix, export_vector
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport read_model_spec
from fastreg._engine.reductions cimport MOMENTS, PassRequest
from fastreg._simd.interface cimport Columns, Matrix, pad_length
from fastreg._simd.tolerances cimport MIN_SAFE_SQUARE
from fastreg._solvers.elastic_net.active_set cimport create_active_set, symmetrize
from fastreg._solvers.elastic_net.optimality cimport MAX_ROUNDING_MULTIPLE, KktTest, compute_violation_ratio
from fastreg._solvers.glm.newton cimport CONVERGED, EMPTY, INTERRUPTED, INVALID_ROWS, NOT_CONVERGED, RUNNING
from fastreg._solvers.least_squares.cholesky_solver cimport NO_ROWS, SOLVED, LeastSquaresStatus

import numpy as np

from fastreg._model.solution import Solution

cdef enum:
    N_REFINEMENTS = 3  # each gains at least four digits, since no relative pivot is below 1e-11

cdef extern from *:
    # A float64 matrix gives ten digits of a deviance or a variance that is at least this fraction of its terms, and
    # nine digits of the coefficients if each relative pivot is at least the second.
    const double MIN_FLOAT64_FRACTION "1e-5"
    const double MIN_FLOAT64_PIVOT "1e-6"
    const double CONSTANT_VARIANCE_FRACTION "1e-28"  # of the mean square: the rounding error of double-double sums


cdef ColumnPenalty copy_column_penalty(object columns, Arena arena) except *:
    return ColumnPenalty(arena.copy_vector(columns.l1_factors), arena.copy_vector(columns.l2_factors),
                         arena.copy_vector(columns.lower), arena.copy_vector(columns.upper))


cdef inline double compute_variance(Matrix gram, Py_ssize_t j, bint has_low_parts) noexcept nogil:
    """The weighted variance of column j, from the lower triangle of `gram`."""
    cdef const double* row = gram.data + j * gram.ld
    cdef double weight = gram.data[0], mean = row[0] / weight, product = mean * row[0]
    # The sum of squares about `mean` is squares - mean * total - mean * (total - mean * weight).
    cdef double remainder = fma(-mean, weight, row[0]), squares = row[j] - product - fma(mean, row[0], -product)
    if has_low_parts:
        remainder += row[gram.low_offset] - mean * gram.data[gram.low_offset]
        squares += row[gram.low_offset + j] - mean * row[gram.low_offset]
    return (squares - mean * remainder) / weight


cdef class ElasticNetSolver:
    """Reusable for any number of problems of one shape. `columns` is a ColumnPenalty that is not standardised."""

    cdef int configure(self, spec, columns, Py_ssize_t n_targets) except -1:
        self.n_params, self.n_targets = len(columns.lower), n_targets
        self.ld = pad_length(self.n_params + n_targets)
        self.arena = Arena.__new__(Arena)
        self.model = read_model_spec(spec)
        self.active_set = active_set = create_active_set(self.n_params)
        cdef ColumnPenalty given = copy_column_penalty(columns, self.arena)
        cdef Py_ssize_t n_bytes = self.n_params * sizeof(double)
        self.model.penalty.columns = ColumnPenalty(
            <double*>memcpy(active_set.l1_factors, given.l1_factors, n_bytes),
            <double*>memcpy(active_set.l2_factors, given.l2_factors, n_bytes),
            <double*>memcpy(active_set.lower, given.lower, n_bytes),
            <double*>memcpy(active_set.upper, given.upper, n_bytes),
        )
        if not self.model.intercept:
            active_set.lower[0] = active_set.upper[0] = 0
        if spec.penalty.standardize:
            self.factors = given.l1_factors
        self.shift = self.arena.allocate_zeros((1 + n_targets) * self.ld + 2 * n_targets)
        self.coef = self.shift + self.ld
        self.deviance = self.coef + n_targets * self.ld
        self.null_deviance = self.deviance + n_targets
        return 0

    cdef Status fit(self, RowSource source) noexcept nogil:
        """Return CONVERGED, or the reason why the results are not the optimum."""
        return NOT_CONVERGED

    cdef Status sum_moments(self, RowSource source, bint is_shifted, bint use_double_double) noexcept nogil:
        """Sum the Gram matrix into `moments`, and return RUNNING if it is valid."""
        cdef Matrix gram = self.moments.problem.gram
        cdef PassRequest request
        cdef Py_ssize_t j
        memset(&request, 0, sizeof(PassRequest))
        request.kind = MOMENTS
        request.n_columns = self.n_params + self.moments.problem.system.n_rhs
        request.needs_matrix = True
        request.shift = self.moments.shift
        request.use_double_double = self.moments.use_double_double = use_double_double
        if is_shifted:
            source.find_center(True, self.moments.shift)
        if not source.run(&request, self.moments.sums):
            return INTERRUPTED
        cdef LeastSquaresStatus status = self.moments.read_sums()
        self.n_rows, self.n_obs = self.moments.n_rows, self.moments.n_obs
        self.invalid_column = self.moments.invalid_column
        if status != SOLVED:
            return EMPTY if status == NO_ROWS else INVALID_ROWS
        for j in range(request.n_columns):
            if gram.data[j * gram.ld + j] < MIN_SAFE_SQUARE and gram.data[j * gram.ld]:
                self.invalid_column = j
                return INVALID_ROWS
        return RUNNING

    cdef bint standardize_penalty(self) noexcept nogil:
        """Scale the factors by the standard deviations in `moments`. Return False if those need double-double."""
        cdef Matrix gram = self.moments.problem.gram
        cdef double variance, mean_square
        cdef Py_ssize_t j
        for j in range(1, self.n_params if self.factors else 0):
            variance = compute_variance(gram, j, self.moments.use_double_double)
            mean_square = gram.data[j * gram.ld + j] / gram.data[0]
            if variance < MIN_FLOAT64_FRACTION * mean_square and not self.moments.use_double_double:
                return False
            if variance < CONSTANT_VARIANCE_FRACTION * mean_square:
                variance = 0
            self.active_set.l1_factors[j] = self.factors[j] * sqrt(variance)
            self.active_set.l2_factors[j] = self.factors[j] * variance
        return True

    cdef double get_intercept(self, Py_ssize_t target) noexcept nogil:
        """The intercept for the raw columns."""
        cdef const double* coef = self.coef + target * self.ld
        return coef[0] + self.shift[self.n_params + target] - simd.dot(coef, self.shift, self.ld)

    cdef Py_ssize_t count_free_parameters(self) noexcept nogil:
        """The intercept, and the slopes that are neither zero nor at a bound. The largest count of any target."""
        cdef Py_ssize_t max_count = 0, count, target, j
        cdef double value
        for target in range(self.n_targets):
            count = self.model.intercept
            for j in range(1, self.n_params):
                value = self.coef[target * self.ld + j]
                count += value != 0 and self.active_set.lower[j] < value < self.active_set.upper[j]
            max_count = max(max_count, count)
        return max_count

    def run(self, RowSource source not None):
        """Fit the model to `source`, and return the Status."""
        cdef Status status
        if 1 + source.width != self.n_params or source.n_targets != self.n_targets:
            raise ValueError(f"expected source.width={self.n_params - 1} and source.n_targets={self.n_targets}; "
                             f"got {source.width} and {source.n_targets}")
        with nogil:
            status = self.fit(source)
        source.context.check_status()
        return <int>status

    def export_results(self, bint is_single_target):
        """Return the fields of a Solution that depend on the coefficients, by name."""
        cdef Py_ssize_t n_targets = self.n_targets, target
        coef = export_matrix(Matrix(self.coef, self.ld, 0), n_targets, self.n_params).T
        params = coef.copy()
        for target in range(n_targets):
            params[0, target] = self.get_intercept(target)
        params.flags.writeable = False
        index = 0 if is_single_target and n_targets == 1 else slice(None)
        deviance, null_deviance = export_vector(self.deviance, 2 * n_targets).reshape(2, -1)[:, index]
        return {
            "params": params[:, index],
            "centered_intercept": coef[0, index],
            "shift": export_vector(self.shift, self.n_params + n_targets),
            "deviance": deviance,
            "null_deviance": null_deviance,
            "explained_deviance": null_deviance - deviance,
            "rank": self.count_free_parameters(),
            "n_obs": self.n_obs,
        }


@cython.final
cdef class LeastSquaresElasticNet(ElasticNetSolver):
    def __cinit__(self, spec, columns, Py_ssize_t n_targets, start=None):
        """`start` holds slopes for [1, X], from which every target begins."""
        self.configure(spec, columns, n_targets)
        self.moments = LeastSquaresSolver(self.n_params - 1, n_targets, spec.intercept, 0, spec.has_frequency_weights)
        self.moments.needs_only_gram = True
        self.score = self.arena.allocate_zeros(3 * self.ld)
        self.tolerances = self.score + 2 * self.ld
        if start is not None:
            self.start = self.arena.copy_vector(np.clip(start, columns.lower, columns.upper))
            self.start[0] = 0

    cdef Status fit(self, RowSource source) noexcept nogil:
        cdef Status status = self.sum_moments(source, self.model.intercept, False)
        if status == RUNNING:
            status = self.solve_targets(source.context)
        if status == NOT_CONVERGED:
            status = self.sum_moments(source, self.model.intercept, True)
        return self.solve_targets(source.context) if status == RUNNING else status

    cdef Status solve_targets(self, ExecutionContext context) noexcept nogil:
        """Return NOT_CONVERGED also if the Gram matrix is not precise enough."""
        cdef Matrix gram = self.moments.problem.gram
        cdef Py_ssize_t n_columns = self.n_params + self.n_targets, target
        cdef bint is_solved = self.standardize_penalty()
        memcpy(self.shift, self.moments.shift, n_columns * sizeof(double))
        symmetrize(gram, 0, n_columns)
        if self.moments.use_double_double:
            symmetrize(Matrix(gram.data + gram.low_offset, gram.ld, 0), 0, n_columns)
        self.active_set.set_matrix(gram, self.n_params)
        for target in range(self.n_targets):
            is_solved = is_solved and self.solve_target(target, context)
        return INTERRUPTED if context.cancel_flag[0] else CONVERGED if is_solved else NOT_CONVERGED

    cdef double compute_score(self, Py_ssize_t target, const double* coef) noexcept nogil:
        """Set `score` to X'r, and return the deviance. In float64, `coef` must be the solution of `active_set`."""
        cdef Matrix gram = self.moments.problem.gram
        cdef Py_ssize_t y = self.n_params + target, n_bytes = self.ld * sizeof(double), j
        cdef const double* products = gram.data + y * gram.ld
        if self.moments.use_double_double:
            memcpy(self.score, products, n_bytes)
            memcpy(self.score + self.ld, products + gram.low_offset, n_bytes)
            simd.add_linear_combination(self.score, self.score + self.ld,
                                        Columns(gram.data, self.n_params, self.ld, gram.ld, gram.low_offset),
                                        Matrix(<double*>coef, self.ld, 0), -1)
        else:
            memcpy(self.score, self.active_set.score, self.n_params * sizeof(double))
            self.score[y] = products[y]
            for j in range(self.n_params):
                self.score[y] -= coef[j] * products[j]
        # r'r = y'r - coef' X'r.
        cdef double deviance = self.score[y]
        for j in range(self.n_params):
            deviance -= coef[j] * self.score[j]
        return max(deviance, 0.0)

    cdef bint solve_target(self, Py_ssize_t target, ExecutionContext context) noexcept nogil:
        cdef Matrix gram = self.moments.problem.gram
        cdef Py_ssize_t y = self.n_params + target, j, _refinement
        cdef bint use_double_double = self.moments.use_double_double
        cdef double* coef = self.coef + target * self.ld
        cdef double l1 = self.model.penalty.l1, l2 = self.model.penalty.l2
        self.active_set.set_origin(NULL, gram.data + y * gram.ld)
        if self.start:
            memcpy(self.active_set.coef, self.start, self.n_params * sizeof(double))
        for _refinement in range(1 + N_REFINEMENTS * use_double_double):
            if not self.active_set.solve(l1, l2, context):
                return False
            memcpy(coef, self.active_set.coef, self.n_params * sizeof(double))
            self.deviance[target] = self.compute_score(target, coef)
            self.active_set.set_origin(coef, self.score)

        cdef double total_squares = gram.data[y * gram.ld + y], term_squares = total_squares
        cdef bint has_slopes = False
        self.null_deviance[target] = total_squares
        if self.model.intercept:
            self.null_deviance[target] = max(gram.data[0] * compute_variance(gram, y, use_double_double), 0.0)
        for j in range(1, self.n_params):
            term_squares += (self.active_set.norms[j] * coef[j]) ** 2
            has_slopes |= coef[j] != 0
            self.score[j] -= l2 * self.active_set.l2_factors[j] * coef[j]
        if not has_slopes:
            self.deviance[target] = self.null_deviance[target]
        if not use_double_double:
            if self.deviance[target] < MIN_FLOAT64_FRACTION * term_squares:
                return False
            if self.active_set.find_min_relative_pivot() < MIN_FLOAT64_PIVOT:
                return False
        cdef KktTest test = KktTest(&self.model.penalty, self.n_params, coef, self.score, self.active_set.norms,
                                    self.shift, self.model.tol, self.deviance[target], sqrt(total_squares),
                                    self.tolerances)
        return compute_violation_ratio(&test, MAX_ROUNDING_MULTIPLE) <= 1

    def run_on_moments(self, ExecutionContext context not None):
        """Like `run`, for the Gram matrix that `moments.solve_from_gram` has loaded."""
        cdef Status status
        self.n_rows, self.n_obs = self.moments.n_rows, self.moments.n_obs
        with nogil:
            status = self.solve_targets(context)
        context.check_status()
        return <int>status

    def get_solution(self, bint is_single_target):
        return Solution(**self.export_results(is_single_target), total_weight=self.moments.problem.gram.data[0],
                        log_weight=self.moments.log_weight)
