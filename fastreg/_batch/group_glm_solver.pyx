"""The fit of one group's GLM without the GIL, which includes aliased columns and separated rows.

It runs the solvers and the separation detector of a single fit in the same order as _solvers/glm/driver.py, for as
long as that needs no change of basis. The groups that need one are left to that driver.
"""

cimport cython
from libc.math cimport NAN
from libc.string cimport memcpy, memset

from fastreg._simd.interface cimport BINOMIAL
from fastreg._solvers.glm.cholesky_step cimport create_cholesky_step
from fastreg._solvers.glm.newton cimport (
    CONSTANT_OUTCOME, CONVERGED, NOT_CONVERGED, RUNNING, SEPARATING, SINGULAR, STANDARD_ERRORS,
)
from fastreg._solvers.glm.newton_driver cimport undo_shift
from fastreg._solvers.glm.separation_detector cimport (
    NO_DEVIANCE_THRESHOLD, allocate_column_sums, find_infinite_limits, guess_direction,
)
from fastreg._solvers.least_squares.cholesky_solver cimport SOLVED

from fastreg._solvers.glm import driver

cdef enum:
    MAX_DIRECTIONS = 6  # one direction usually separates all the rows that can be; a group with more is left PENDING

cdef double WHITENING_CONDITION = driver.WHITENING_CONDITION
cdef double RELATIVE_DEVIANCE_THRESHOLD = driver.RELATIVE_DEVIANCE_THRESHOLD
cdef double THRESHOLD_DIVISOR = driver.THRESHOLD_DIVISOR
cdef Py_ssize_t MAX_RESTARTS = driver.MAX_RESTARTS


@cython.final
cdef class GroupGlmSolver:
    """Reusable for any number of groups with `width` columns."""

    def __cinit__(self, spec, Py_ssize_t width, start, bint prefers_scatter):
        self.arena = Arena()
        self.glm = GlmSolver(spec, width, start)
        self.glm.newton.configure(self.glm.model, create_cholesky_step(1 + width, self.arena), MAX_DIRECTIONS,
                                  self.glm.arena)
        self.gram_solver = LeastSquaresSolver(width, 0, spec.intercept, spec.penalty.l2, spec.has_frequency_weights)
        self.detector = SeparationDetector(spec, 1 + width, MAX_DIRECTIONS)
        self.detector.request.shift = self.glm.shift
        self.detector.excluded = self.glm.newton.excluded
        self.limits = self.arena.allocate_doubles(1 + width)
        if prefers_scatter and self.glm.can_separate:
            self.column_sums = allocate_column_sums(width, self.arena)
            self.guessed_direction = self.arena.allocate_doubles(1 + width)

    cdef Status fit(self, RowSource source) noexcept nogil:
        """Return CONVERGED, EMPTY or INVALID_ROWS, SEPARATING if every row is separated, or another status.

        Any other status means that the group needs the single-fit driver.
        """
        cdef Py_ssize_t n_params = self.glm.newton.n_params
        memset(self.limits, 0, n_params * sizeof(double))
        memset(self.glm.newton.excluded, 0, n_params * sizeof(double))
        self.glm.newton.excluded[0] = not self.glm.model.intercept
        self.glm.newton.request.n_directions = 0
        self.rank = n_params - (not self.glm.model.intercept)
        self.is_separated = False
        cdef bint has_guess = self.column_sums and guess_direction(source, self.glm.model.family, self.column_sums,
                                                                   self.guessed_direction)
        cdef Status status = self.glm.fit_null_model(source) if has_guess else self.glm.fit(source)
        if status == RUNNING or status == SINGULAR or status == SEPARATING or status == CONSTANT_OUTCOME:
            return self.fit_degenerate(source, status)
        return status

    cdef Status fit_degenerate(self, RowSource source, Status status) noexcept nogil:
        """Continue after `status`, which is RUNNING if there is a guessed direction and only a null model."""
        cdef const double* pivot = self.gram_solver.problem.system.pivot
        cdef Py_ssize_t n_params = self.glm.newton.n_params, j
        # This pass also finds any invalid value of X, which the null model does not read.
        if self.gram_solver.fit(source) != SOLVED:
            return NOT_CONVERGED
        if status == CONSTANT_OUTCOME:
            return (SEPARATING if self.glm.mean_outcome == 0 or self.glm.model.family.distribution == BINOMIAL
                    else NOT_CONVERGED)
        if self.glm.model.penalty.l2 or not self.gram_solver.problem.condition[0] < WHITENING_CONDITION:
            return NOT_CONVERGED
        cdef bint has_aliased_columns = self.gram_solver.problem.rank[0] < self.rank
        if self.glm.start and (has_aliased_columns or status == RUNNING):
            return NOT_CONVERGED
        self.rank = self.gram_solver.problem.rank[0]
        for j in range(1, n_params):
            self.glm.newton.excluded[j] = not pivot[j]
        self.detector.n_directions = self.detector.n_null_vectors = 0
        self.detector.n_active_rows = self.glm.n_rows
        if status == RUNNING:
            status = self.start_from_guess(source)
        elif has_aliased_columns:
            status = self.glm.fit(source)
        if self.detector.n_active_rows and (status == SINGULAR or status == SEPARATING):
            status = self.restart_until_converged(source)
        if status != CONVERGED:
            return status
        if self.glm.search is not None and self.glm.search.find_better_start(
            self.glm.newton, source, self.glm.n_rows, self.glm.null_intercept, self.glm.mean_outcome
        ):
            return NOT_CONVERGED
        find_infinite_limits(self.detector.directions, self.detector.n_directions, self.detector.null_vectors,
                             self.detector.n_null_vectors, self.glm.shift, self.gram_solver.problem.unscaled_std_errors,
                             n_params, self.limits)
        for j in range(n_params):
            self.is_separated |= self.limits[j] != 0
            if j and not pivot[j]:
                self.limits[j] = NAN
        return CONVERGED

    cdef Status start_from_guess(self, RowSource source) noexcept nogil:
        """Mask the rows that `guessed_direction` separates, and iterate from the null model unless none is left."""
        cdef Py_ssize_t n_params = self.glm.newton.n_params, j
        memcpy(self.glm.shift, self.gram_solver.shift, n_params * sizeof(double))
        for j in range(1, n_params):
            if self.glm.newton.excluded[j]:
                self.guessed_direction[j] = 0
            self.guessed_direction[0] += self.glm.shift[j] * self.guessed_direction[j]
        memset(self.glm.newton.params, 0, n_params * sizeof(double))
        self.glm.newton.params[0] = self.glm.null_intercept
        if self.glm.newton.separation_threshold:
            self.mask_separated_rows(source, self.guessed_direction, NO_DEVIANCE_THRESHOLD)
        if not self.detector.n_active_rows:
            return SEPARATING
        self.restart_newton(source, self.glm.model.max_iter)
        return self.glm.newton.status

    cdef bint mask_separated_rows(self, RowSource source, const double* step, double deviance_threshold) noexcept nogil:
        """Give Newton's method any separating direction that `step` reveals, and return whether there was one."""
        cdef Py_ssize_t ld = self.glm.newton.ld
        memcpy(self.detector.coef, self.glm.newton.params, ld * sizeof(double))
        if not self.detector.add_direction(source, step, deviance_threshold):
            return False
        memcpy(self.glm.newton.params, self.detector.coef, ld * sizeof(double))
        memcpy(self.glm.newton.step + ld, self.detector.directions.data,
               self.detector.n_directions * ld * sizeof(double))
        self.glm.newton.request.n_directions = self.detector.n_directions
        return True

    cdef Status restart_until_converged(self, RowSource source) noexcept nogil:
        """Mask separated rows as Newton's method reveals them. Return a status as `fit` does."""
        cdef Py_ssize_t n_iter = self.glm.newton.n_iter
        cdef double deviance_threshold = RELATIVE_DEVIANCE_THRESHOLD * self.glm.null_deviance / self.glm.n_rows
        for _ in range(MAX_RESTARTS):
            if n_iter >= self.glm.model.max_iter or not self.glm.newton.separation_threshold:
                break
            if self.mask_separated_rows(source, self.glm.newton.step, deviance_threshold):
                if not self.detector.n_active_rows:
                    return SEPARATING
            elif self.glm.newton.status == SEPARATING and self.detector.n_directions < MAX_DIRECTIONS:
                self.glm.newton.separation_threshold = self.glm.newton.decrement / THRESHOLD_DIVISOR
            else:
                break
            if self.restart_newton(source, self.glm.model.max_iter - n_iter):
                return CONVERGED
            n_iter += self.glm.newton.n_iter
            if self.glm.newton.status != SINGULAR and self.glm.newton.status != SEPARATING:
                break
        return NOT_CONVERGED

    cdef bint restart_newton(self, RowSource source, Py_ssize_t max_iter) noexcept nogil:
        """Iterate from `glm.newton.params` for at most `max_iter` steps, and return whether that converged."""
        memcpy(self.glm.newton.trial, self.glm.newton.params, self.glm.newton.ld * sizeof(double))
        self.glm.newton.model.max_iter = max_iter
        self.glm.newton.allows_float32_hessian = False
        self.glm.newton.roundoff = NULL  # aliasing is already decided
        self.glm.newton.reset_state(STANDARD_ERRORS, 1, 1)
        self.glm.newton.run_iterations(source)
        self.glm.newton.model.max_iter = self.glm.model.max_iter
        self.glm.newton.roundoff = self.glm.roundoff
        if self.glm.newton.status != CONVERGED:
            return False
        undo_shift(self.glm.newton.params, self.glm.newton.get_inverse_factor(), self.glm.shift,
                   self.glm.newton.n_params, self.glm.params, self.glm.intercept_factor_row,
                   self.glm.unscaled_std_errors)
        return True
