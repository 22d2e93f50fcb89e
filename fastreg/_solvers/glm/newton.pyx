"""Newton's method for a GLM, as a state machine that receives the sums of one pass and requests the next.

Each iteration does the following.

1. A pass evaluates the deviance, the score and, if requested, the Hessian at trial = params + step.
2. If the objective increased, shorten the step and return to 1. Otherwise accept `trial` (`process_sums`).
3. Solve Hessian @ step = score (`propose_step`). L-BFGS corrects a Hessian from an earlier iterate.
4. If the step changes no row's eta by more than the tolerance, apply it and stop (`test_convergence`).
5. Choose the Hessian of the next pass: none, observed or expected (`choose_next_pass`).

The status SINGULAR or SEPARATING means that the problem needs another basis, or that separated rows must be masked.
The caller then creates a new Newton with that basis or those separating directions.
"""

cimport cython
from libc.math cimport INFINITY, ceil, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.reductions cimport (
    DEVIANCE, INVALID, LARGEST_ETA_CHANGE, LARGEST_SENSITIVITY, NEWTON, PEARSON, get_sums_length, view_sums,
)
from fastreg._engine.arena cimport export_matrix, export_vector
from fastreg._engine.model_config cimport is_canonical, read_model_spec
from fastreg._linalg.lbfgs cimport (
    allocate_lbfgs_history, apply_backward_recursion, apply_forward_recursion, store_correction_pair,
)
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport BINOMIAL, CLOGLOG, NEGATIVE_BINOMIAL, POISSON
from fastreg._solvers.glm.cholesky_step cimport CholeskyStep, create_cholesky_step
from fastreg._solvers.glm.step_solver cimport (
    NO_HESSIAN, OBSERVED_HESSIAN, STEP_EXACT, STEP_FAILED, STEP_FINAL, STEP_NOT_NEEDED, STEP_OVERFLOWED, QuadraticModel,
)

import numpy as np

cdef enum:
    N_CORRECTION_PAIRS = 4  # of L-BFGS; a Hessian is reused for only a few steps
    MAX_BACKTRACKS = 60  # 2^-60 of a step is below its rounding error
    # Iteration limits of the internal fits, which model.max_iter does not govern.
    MAX_WARM_START_ITERATIONS = 10
    MAX_ESTIMATES_ITERATIONS = 200
    # With at most this many entries in [1, X], a pass without a Hessian saves too little to risk an extra pass.
    MAX_SMALL_PROBLEM_ENTRIES = 50_000

cdef extern from *:
    # The line search.
    const double OBJECTIVE_ROUNDING "1e-10"  # a smaller relative increase of the objective is rounding error
    const double ETA_NOISE_FLOOR "1e-7"  # rounding error can hide the effect of a smaller change of eta
    const double BACKTRACK_FRACTION "0.5"
    # A relative increase of the objective beyond LARGE_OBJECTIVE_INCREASE would need several halvings.
    const double LARGE_OBJECTIVE_INCREASE "10.0"
    const double FAST_BACKTRACK_FRACTION "0.125"

    # The tolerance on the change of eta, as a fraction of model.tol. Most weights, and Pearson's dispersion, change
    # faster than eta.
    const double DEFAULT_TOLERANCE_FRACTION "0.3"
    const double FIRTH_TOLERANCE_FRACTION "0.003"  # Firth's steps converge linearly, not quadratically
    # Near a probability of 1, the information of a cloglog row changes exp(eta) times as fast as its eta.
    const double CLOGLOG_TOLERANCE_FRACTION "0.05"

    # The convergence test.
    const double STALLED_DECREMENT_RATIO "0.1"  # near an optimum each step reduces the decrement by a larger factor
    const double NEGLIGIBLE_ETA_CHANGE "1e-13"  # converged whatever the decrement, which is noise in a perfect fit
    const double DECREMENT_TOLERANCE_FRACTION "0.1"  # of tol^2 * deviance
    const double STD_ERROR_TOLERANCE_FRACTION "0.06"  # of tol^2: a distance of about tol / 4 standard errors
    # A warm start needs only to reach the region of quadratic convergence. It ends when the next change of eta is
    # below the tolerance, or when the last one was moderate and the changes contract quickly.
    const double WARM_START_ETA_TOLERANCE "0.5"
    const double WARM_START_MAX_LAST_ETA_CHANGE "1.0"
    const double WARM_START_CONTRACTION_RATE "0.2"
    # Each step changes the eta of a separated row by more than this. For a cloglog row whose probability tends to 1,
    # the change is only 1 / exp(eta).
    const double MIN_SEPARATING_ETA_CHANGE "0.02"
    const double MIN_CLOGLOG_SEPARATING_ETA_CHANGE "1e-3"

    # The choice of the Hessian.
    const double CURRENT_FACTOR_CONTRACTION_RATE "0.01"  # below this, a factor from an earlier pass gains two digits
    # The contraction rate of a Newton step, divided by the root mean square change of eta. The curvature changes in
    # proportion to the latter.
    const double NEWTON_CONTRACTION_PER_ETA_CHANGE "0.3"
    const double NEAR_FINAL_ERROR_RATIO "10.0"  # a pass may be final if its predicted error is within this factor
    const double MAX_REUSE_CONTRACTION_RATE "0.25"  # with slower convergence, recompute the Hessian
    # With many sparse columns a Hessian costs at least EXPENSIVE_MATRIX_COST passes, and even slow steps are cheaper.
    # They are allowed during the first 1 / SLOW_ITERATION_DIVISOR of model.max_iter.
    const double EXPENSIVE_MATRIX_COST "20.0"
    const double MAX_EXPENSIVE_REUSE_CONTRACTION_RATE "0.8"
    const int SLOW_ITERATION_DIVISOR "3"


cdef Newton create_newton(Arena arena):
    """Newton's method with Cholesky steps, which `configure_cholesky` then sizes. It keeps `arena` alive."""
    cdef Newton newton = Newton.__new__(Newton)
    newton.arena, newton.step_solver = arena, CholeskyStep.__new__(CholeskyStep)
    return newton


@cython.final
cdef class Newton:
    """Coefficients refer to the shifted columns, multiplied by `request.basis` if there is one."""

    def __init__(self, spec, Py_ssize_t n_params, Py_ssize_t n_directions=0):
        cdef Arena arena = Arena()
        self.configure(read_model_spec(spec), create_cholesky_step(n_params, arena), n_directions, arena)

    cdef int configure(self, ModelConfig model, StepSolver step_solver, Py_ssize_t n_directions,
                       Arena arena) except -1:
        self.arena, self.step_solver = arena, step_solver
        return self.allocate_state(model, n_directions, arena)

    cdef int configure_cholesky(self, ModelConfig model, Py_ssize_t n_params, Arena arena) except -1 nogil:
        (<CholeskyStep>self.step_solver).configure(n_params, arena)
        return self.allocate_state(model, 0, arena)

    cdef int allocate_state(self, ModelConfig model, Py_ssize_t n_directions, Arena arena) except -1 nogil:
        cdef Py_ssize_t n_params = self.step_solver.size, ld = self.step_solver.ld
        self.model = model
        self.n_params = n_params
        self.ld = ld
        self.has_canonical_link = is_canonical(self.model.family)
        allocate_lbfgs_history(&self.lbfgs_history, n_params,
                               0 if self.step_solver.is_proximal else N_CORRECTION_PAIRS, arena)
        self.sums = arena.allocate_doubles(2 * get_sums_length(ld, self.step_solver.needs_hessian))
        self.params = arena.allocate_zeros((9 + n_directions) * ld)
        self.score = self.params + ld
        self.last_score = self.params + 2 * ld
        self.unpenalized_score = self.params + 3 * ld
        self.column_max_abs = self.params + 4 * ld
        self.excluded = self.params + 5 * ld
        self.score_change = self.params + 6 * ld
        self.trial = self.params + 7 * ld
        self.step = self.params + 8 * ld
        self.excluded[0] = not self.model.intercept
        if self.model.firth:
            self.firth_inverse_factor = Matrix(arena.allocate_zeros(n_params * ld), ld, 0)
        self.request.kind = NEWTON
        self.request.n_columns = n_params
        self.request.family = self.model.family
        self.request.vectors = Matrix(self.trial, ld, 0)
        self.request.n_leading = 2
        self.request.needs_max_abs = True
        self.request.n_directions = n_directions
        self.request.n_vectors = 2 + n_directions
        return 0

    cdef Matrix get_inverse_factor(self) noexcept nogil:
        return self.step_solver.get_inverse_factor()

    cdef Iterate get_iterate(self) noexcept nogil:
        return Iterate(self.params, self.score, self.objective, self.deviance, self.pearson, self.n_rows,
                       self.n_iter, self.has_taken_step, self.last_eta_change)

    cdef void reset_state(self, Goal goal, Py_ssize_t tile_step, double contraction_rate) noexcept nogil:
        """Prepare to iterate from `trial`, with passes that read every `tile_step`-th tile.

        If contraction_rate < 1, the first step reuses the step solver's factor, which reduces the error at that rate.
        """
        self.goal = goal
        self.status = RUNNING
        self.has_taken_step = self.retry_at_same_point = False
        self.has_observed_factor = self.next_pass_may_be_final = self.has_column_max_abs = False
        self.n_iter = self.n_backtracks = self.lbfgs_history.n_pairs = 0
        self.objective = self.decrement = self.eta_change_bound = INFINITY
        self.contraction_rate = contraction_rate
        self.penalty = self.model.penalty
        self.penalty.l1 /= tile_step
        self.penalty.l2 /= tile_step
        memset(self.step, 0, self.ld * sizeof(double))
        self.request.tile_step = tile_step
        self.request.needs_matrix = not contraction_rate < 1
        self.request.needs_max_abs = self.request.needs_matrix
        self.request.n_leading = 2
        self.request.n_vectors = 2 + self.request.n_directions
        self.request.use_observed_hessian = not self.has_canonical_link
        self.request.inverse_cholesky_factor.data = NULL

    cdef Status run_iterations(self, RowSource source) noexcept nogil:
        self.n_rows = source.n_rows
        self.matrix_cost = self.float32_matrix_cost = 0
        if source.n_rows * self.n_params > MAX_SMALL_PROBLEM_ENTRIES and not self.request.basis.data:
            self.matrix_cost = source.matrix_cost
        if self.matrix_cost and self.n_params > 1 and not self.model.firth:
            self.float32_matrix_cost = source.float32_matrix_cost
        while self.status == RUNNING:
            self.request.use_float32_hessian = self.request.needs_matrix and self.can_use_float32_hessian()
            # Only a proximal solver ends at a pass without a Hessian. For the others it skips the test's statistics.
            self.request.needs_max_abs = self.request.needs_matrix and not (self.has_column_max_abs
                                                                            or self.step_solver.is_proximal)
            self.request.n_leading = 1 + (self.request.needs_matrix or self.request.n_directions > 0
                                          or self.step_solver.is_proximal)
            self.request.n_vectors = self.request.n_leading + self.request.n_directions
            if source.run(&self.request, self.sums):
                self.process_sums(view_sums(self.sums, self.ld, False), source.context)
            if source.context.cancel_flag[0]:
                self.status = INTERRUPTED
        return self.status

    cdef void process_sums(self, SumsView sums, ExecutionContext context) noexcept nogil:
        """Accept or reject `trial`, given the sums of a pass at it, and set up the next pass or the final status."""
        cdef double objective = sums.totals[<int>DEVIANCE]
        cdef bint is_factored = False
        cdef Py_ssize_t j
        memcpy(self.score, sums.gradient, self.n_params * sizeof(double))
        if self.request.inverse_cholesky_factor.data:
            # This pass computed Firth's score at a point that is already accepted.
            self.request.inverse_cholesky_factor.data = NULL
            if self.factor_hessian(sums, context):
                self.propose_step(False)
            else:
                self.status = SINGULAR
            return

        objective += self.add_penalty()
        for j in range(self.n_params):
            objective += 0 * self.score[j]  # NaN unless the score is finite
        if self.model.firth and isfinite(objective):
            is_factored = self.factor_hessian(sums, context)
            if is_factored:
                objective -= self.step_solver.compute_log_determinant()
            elif self.has_taken_step:
                objective = INFINITY

        # Before the first pass, self.objective is INFINITY or a limit that the caller set for the start.
        cdef bint is_first_pass = not (self.has_taken_step or self.retry_at_same_point)
        if is_first_pass and (sums.maxima[<int>INVALID] or not fabs(objective) < self.objective):
            self.status = INVALID_START
            return
        if self.should_reject_trial(sums, objective):
            if objective < self.objective + LARGE_OBJECTIVE_INCREASE * fabs(self.objective):
                self.shorten_step(BACKTRACK_FRACTION)
            else:
                self.shorten_step(FAST_BACKTRACK_FRACTION)
            return
        self.accept_trial(sums, objective)

        # The final pass computes the expected information, for the standard errors. A step with that gains at most a
        # digit, so the step is computed from a recent observed factor before the factor is overwritten.
        self.step_uses_observed_hessian = (self.has_observed_factor and not self.request.use_observed_hessian
                                           and self.contraction_rate < CURRENT_FACTOR_CONTRACTION_RATE)
        if self.step_uses_observed_hessian:
            self.solve_for_step(False)
        elif self.has_taken_step and not self.has_canonical_link:
            self.predicted_decrement = self.step_solver.compute_squared_norm(self.score)

        if self.request.needs_matrix and not self.model.firth:
            is_factored = self.factor_hessian(sums, context)
            self.has_observed_factor = is_factored and self.request.use_observed_hessian
        cdef bint factorization_failed = self.request.needs_matrix and not is_factored
        self.retry_at_same_point = factorization_failed and (self.request.use_observed_hessian
                                                             or self.request.use_float32_hessian)
        if self.retry_at_same_point and self.request.use_float32_hessian:
            self.allows_float32_hessian = False
        elif self.retry_at_same_point:
            # Away from the optimum the observed information can be indefinite. The expected information cannot.
            self.request.use_observed_hessian = False
        elif factorization_failed:
            self.status = SINGULAR
        elif self.model.firth:
            self.request_firth_score()
        elif self.goal == ESTIMATES and self.n_params == 1 and self.excluded[0]:
            self.status = CONVERGED  # a null model without an intercept has no parameter
        else:
            self.propose_step(self.request.needs_matrix)

    cdef double add_penalty(self) noexcept nogil:
        """Subtract the ridge term's gradient at `trial` from the score. Return the penalty on the deviance's scale."""
        cdef Penalty penalty = self.penalty
        cdef double total = 0, gradient
        cdef Py_ssize_t j
        for j in range(penalty.n_unpenalized, self.n_params if penalty.l1 else 0):
            total += 2 * penalty.l1 * penalty.columns.l1_factors[j] * fabs(self.trial[j])
        for j in range(0 if penalty.metric.data else penalty.n_unpenalized, self.n_params if penalty.l2 else 0):
            if penalty.metric.data:
                gradient = penalty.l2 * simd.dot(penalty.metric.data + j * penalty.metric.ld, self.trial, self.ld)
            elif penalty.columns.l2_factors:
                gradient = penalty.l2 * penalty.columns.l2_factors[j] * self.trial[j]
            else:
                gradient = penalty.l2 * self.trial[j]
            self.score[j] -= gradient
            total += gradient * self.trial[j]
        return total

    cdef bint factor_hessian(self, SumsView sums, ExecutionContext context) noexcept nogil:
        """Return False if the penalised Hessian is not numerically positive definite."""
        cdef QuadraticModel model = QuadraticModel(sums.matrix, self.request.use_float32_hessian, &self.penalty,
                                                   self.excluded, self.request.shift, self.roundoff)
        if self.step_solver.needs_hessian:
            self.total_curvature = sums.matrix.data[0]
        return self.step_solver.set_quadratic_model(&model, context)

    cdef bint should_reject_trial(self, SumsView sums, double objective) noexcept nogil:
        """Whether `objective` is not finite, or exceeds the accepted one by more than rounding error explains."""
        if not isfinite(objective):
            return True
        cdef bint has_increased = objective > self.objective + OBJECTIVE_ROUNDING * fabs(self.objective)
        # A pass without a Hessian may not have measured the change of eta.
        cdef bint is_step_significant = (sums.maxima[<int>LARGEST_ETA_CHANGE] > ETA_NOISE_FLOOR
                                         or not self.request.needs_matrix)
        return has_increased and is_step_significant and not self.retry_at_same_point

    cdef void shorten_step(self, double fraction) noexcept nogil:
        cdef Py_ssize_t j
        self.n_backtracks += 1
        if self.n_backtracks > MAX_BACKTRACKS:
            self.status = NOT_CONVERGED
        for j in range(self.n_params):
            self.step[j] *= fraction
            self.trial[j] = self.params[j] + self.step[j]
        self.request.needs_matrix = True
        self.request.use_observed_hessian = not self.has_canonical_link

    cdef void accept_trial(self, SumsView sums, double objective) noexcept nogil:
        if self.request.needs_max_abs:
            memcpy(self.column_max_abs, sums.max_abs, self.n_params * sizeof(double))
            self.has_column_max_abs = True
        self.last_eta_change = INFINITY
        if self.request.n_leading > 1:
            # A shortened step understates the distance to the optimum.
            if self.has_taken_step and not self.n_backtracks:
                self.last_eta_change = sums.maxima[<int>LARGEST_ETA_CHANGE]
            self.max_sensitivity = sums.maxima[<int>LARGEST_SENSITIVITY]
        self.objective = objective
        self.deviance = sums.totals[<int>DEVIANCE]
        self.pearson = sums.totals[<int>PEARSON]
        memcpy(self.params, self.trial, self.n_params * sizeof(double))
        memcpy(self.unpenalized_score, sums.gradient, self.n_params * sizeof(double))

    cdef void request_firth_score(self) noexcept nogil:
        """Request a second pass at this point, since the leverages in Firth's score depend on its information."""
        cdef Matrix inverse_factor = self.get_inverse_factor()
        cdef Py_ssize_t i, j
        for i in range(self.n_params):
            for j in range(i + 1):
                self.firth_inverse_factor.data[i * self.ld + j] = inverse_factor.data[j * inverse_factor.ld + i]
        self.request.inverse_cholesky_factor = self.firth_inverse_factor

    cdef void propose_step(self, bint has_current_hessian) noexcept nogil:
        """Compute the next step and test convergence. If `has_current_hessian`, the factor is the one at `params`."""
        cdef double last_decrement = self.decrement, information_error = 0
        cdef bint is_fisher_scoring = not (self.has_canonical_link or self.request.use_observed_hessian)
        cdef StepStatus step_status = STEP_EXACT
        cdef Py_ssize_t j
        if not self.step_uses_observed_hessian:
            if has_current_hessian and self.has_taken_step and is_fisher_scoring:
                information_error = self.estimate_information_error()
            step_status = self.solve_for_step(has_current_hessian)
        if step_status == STEP_NOT_NEEDED:
            self.status = CONVERGED
        elif step_status == STEP_OVERFLOWED and not self.has_taken_step:
            self.status = INVALID_START
        elif step_status == STEP_FAILED or step_status == STEP_OVERFLOWED:
            self.status = NOT_CONVERGED
        if self.status != RUNNING:
            return
        self.decrement = simd.dot(self.step, self.last_score, self.ld)
        for j in range(self.n_params):
            self.trial[j] = self.params[j] + self.step[j]
        self.has_taken_step = True
        self.n_backtracks = 0
        self.n_iter += 1
        if step_status == STEP_FINAL:
            memcpy(self.params, self.trial, self.n_params * sizeof(double))
            self.status = CONVERGED
        elif step_status == STEP_EXACT:
            self.test_convergence(has_current_hessian, last_decrement, information_error)
        elif self.step_solver.is_proximal:
            self.request.needs_matrix = self.step_solver.next_hessian != NO_HESSIAN
            self.request.use_observed_hessian = (self.step_solver.next_hessian == OBSERVED_HESSIAN
                                                 and not self.has_canonical_link)

    cdef StepStatus solve_for_step(self, bint has_current_hessian) noexcept nogil:
        """With a Hessian from an earlier iterate, the L-BFGS history corrects the step. `score` is overwritten."""
        if has_current_hessian or self.step_solver.is_proximal:
            self.lbfgs_history.n_pairs = 0
        elif self.has_taken_step:
            store_correction_pair(&self.lbfgs_history, self.step, self.last_score, self.score)
        memcpy(self.last_score, self.score, self.ld * sizeof(double))
        apply_backward_recursion(&self.lbfgs_history, self.score)
        cdef Iterate iterate = self.get_iterate()
        cdef StepStatus status = self.step_solver.solve_step(&iterate, self.step)
        apply_forward_recursion(&self.lbfgs_history, self.step)
        return status

    cdef double estimate_information_error(self) noexcept nogil:
        """The relative error of the expected information as a Hessian, along the last step and the next; at most 1."""
        cdef double* score_change = self.score_change
        cdef Py_ssize_t j
        for j in range(self.n_params):
            score_change[j] = 0 if self.excluded[j] else self.last_score[j] - self.score[j]
        cdef double observed_curvature = simd.dot(self.step, score_change, self.ld)
        cdef double expected_curvature = self.step_solver.compute_squared_norm(score_change)
        if not (observed_curvature > 0 and self.predicted_decrement > 0):
            return 1
        cdef double decrement = self.step_solver.compute_squared_norm(self.score)
        return min(fabs(expected_curvature / observed_curvature - 1)
                   + fabs(decrement / self.predicted_decrement - 1), 1)

    cdef double get_eta_tolerance(self) noexcept nogil:
        """The largest change of eta that the final step may cause.

        The standard errors are computed before that step, so their relative error is up to half of this.
        """
        if self.model.firth:
            return FIRTH_TOLERANCE_FRACTION * self.model.tol
        if self.model.family.link == CLOGLOG:
            return CLOGLOG_TOLERANCE_FRACTION * self.model.tol
        # These weights change no faster than eta. A small problem keeps the margin, which costs it little.
        cdef bint has_stable_weights = self.has_canonical_link and self.model.family.distribution in (BINOMIAL, POISSON)
        if has_stable_weights and self.matrix_cost:
            return self.model.tol
        return DEFAULT_TOLERANCE_FRACTION * self.model.tol

    cdef bint is_within_std_error_tolerance(self, double squared_distance) noexcept nogil:
        """Whether a distance in the norm of the information is well below `model.tol` standard errors."""
        cdef double rows_times_dispersion = self.pearson or self.deviance, tol = self.model.tol
        if self.model.family.distribution in (BINOMIAL, POISSON, NEGATIVE_BINOMIAL):
            rows_times_dispersion = self.n_rows
        return squared_distance * self.n_rows <= STD_ERROR_TOLERANCE_FRACTION * tol * tol * rows_times_dispersion

    cdef Py_ssize_t get_iteration_limit(self) noexcept nogil:
        if self.goal == STANDARD_ERRORS:
            return self.model.max_iter
        return MAX_WARM_START_ITERATIONS if self.goal == SUBSAMPLE_WARM_START else MAX_ESTIMATES_ITERATIONS

    cdef void test_convergence(self, bint has_current_hessian, double last_decrement,
                               double information_error) noexcept nogil:
        """Stop if the proposed step is small enough or indicates separation, and otherwise choose the next pass."""
        cdef double last_eta_change_bound = self.eta_change_bound, tolerance = self.get_eta_tolerance()
        cdef double sum_of_squares = 0
        cdef Py_ssize_t j
        # The next pass would measure the change of eta, but this estimate can make that pass unnecessary.
        for j in range(self.n_params):
            sum_of_squares += (self.column_max_abs[j] * self.step[j]) ** 2
        self.eta_change_bound = self.max_sensitivity * sqrt(sum_of_squares)

        cdef bint is_stalled = self.decrement > STALLED_DECREMENT_RATIO * last_decrement
        # A stalled decrement may be rounding error, which would corrupt the L-BFGS correction of a reused factor.
        self.has_observed_factor &= not (is_stalled and has_current_hessian)
        cdef double noise_floor = ETA_NOISE_FLOOR if is_stalled and has_current_hessian else 0
        cdef bint is_eta_converged = min(self.eta_change_bound, self.last_eta_change) <= max(tolerance, noise_floor)
        cdef bint is_decrement_converged = (
            (is_stalled or self.decrement <= DECREMENT_TOLERANCE_FRACTION * tolerance * tolerance * self.deviance)
            and self.is_within_std_error_tolerance(information_error * information_error * self.decrement)
        )
        cdef bint is_step_small = is_eta_converged and (self.eta_change_bound < NEGLIGIBLE_ETA_CHANGE
                                                        or is_decrement_converged)
        if self.goal == SUBSAMPLE_WARM_START:
            if self.eta_change_bound < WARM_START_ETA_TOLERANCE or (
                self.last_eta_change < WARM_START_MAX_LAST_ETA_CHANGE
                and self.eta_change_bound < WARM_START_CONTRACTION_RATE * last_eta_change_bound
            ):
                self.apply_final_step()
        elif is_step_small and self.request.needs_matrix and not self.request.use_float32_hessian:
            # Standard errors need the expected information.
            if not (self.request.use_observed_hessian and self.goal == STANDARD_ERRORS):
                self.apply_final_step()
        if self.status != RUNNING:
            return

        # Under separation some etas continue to change although the deviance has almost stopped decreasing.
        cdef double min_eta_change = MIN_SEPARATING_ETA_CHANGE
        if self.model.family.link == CLOGLOG:
            min_eta_change = MIN_CLOGLOG_SEPARATING_ETA_CHANGE
        cdef bint may_be_separated = (is_stalled and min_eta_change < self.last_eta_change < INFINITY
                                      and self.decrement < self.separation_threshold)
        self.allows_float32_hessian &= not may_be_separated
        if may_be_separated and has_current_hessian and not self.request.use_float32_hessian:
            self.status = SEPARATING
        elif self.n_iter >= self.get_iteration_limit():
            self.status = NOT_CONVERGED
        elif not self.model.firth:
            self.choose_next_pass(is_step_small, last_eta_change_bound)

    cdef void choose_next_pass(self, bint is_step_small, double last_eta_change_bound) noexcept nogil:
        """Reuse the Hessian while that is cheaper, and request the expected information for the final pass."""
        cdef double step_contraction  # the factor by which the proposed step reduces the error
        cdef bint is_fisher_scoring = self.request.needs_matrix and not (self.request.use_observed_hessian
                                                                         or self.has_canonical_link)
        if self.request.needs_matrix:
            step_contraction = (NEWTON_CONTRACTION_PER_ETA_CHANGE * self.max_sensitivity
                                * sqrt(self.decrement / self.total_curvature))
            # A Newton step's error comes from the mean change of curvature along it. Later steps meet all of it.
            self.contraction_rate = 2 * step_contraction
        else:
            if last_eta_change_bound < INFINITY:
                self.contraction_rate = self.eta_change_bound / last_eta_change_bound
            step_contraction = self.contraction_rate
        # The predicted error after the proposed step, divided by the tolerance.
        cdef double error_ratio = self.eta_change_bound * step_contraction / self.get_eta_tolerance()
        cdef bint expects_final_pass = is_step_small or error_ratio <= 1
        self.request.use_observed_hessian = not self.has_canonical_link and (is_fisher_scoring
                                                                             or not expects_final_pass)
        self.next_pass_may_be_final = self.goal != SUBSAMPLE_WARM_START and (is_step_small
                                                                             or error_ratio <= NEAR_FINAL_ERROR_RATIO)

        cdef double matrix_cost = self.float32_matrix_cost if self.can_use_float32_hessian() else self.matrix_cost
        cdef double max_contraction_rate = MAX_REUSE_CONTRACTION_RATE
        if matrix_cost >= EXPENSIVE_MATRIX_COST and SLOW_ITERATION_DIVISOR * self.n_iter < self.model.max_iter:
            max_contraction_rate = MAX_EXPENSIVE_REUSE_CONTRACTION_RATE
        # Reusing the Hessian takes log(error_ratio) / -log(contraction_rate) more passes to reach the tolerance.
        self.request.needs_matrix = expects_final_pass or self.goal != STANDARD_ERRORS or not (
            self.contraction_rate < max_contraction_rate
            and ceil(log(error_ratio) / -log(self.contraction_rate)) <= matrix_cost
        )

    cdef bint can_use_float32_hessian(self) noexcept nogil:
        """Whether the next pass may accumulate its Hessian in float32, which the final pass never does."""
        return self.float32_matrix_cost and self.allows_float32_hessian and not self.next_pass_may_be_final

    cdef void apply_final_step(self) noexcept nogil:
        """Accept `trial` without another pass, and take its deviance from the quadratic model."""
        cdef Matrix inverse_factor = self.get_inverse_factor()
        cdef Py_ssize_t i, j
        self.status = CONVERGED
        memcpy(self.params, self.trial, self.n_params * sizeof(double))
        self.deviance = max(self.deviance - 2 * simd.dot(self.unpenalized_score, self.step, self.ld)
                            + self.decrement, 0)
        # The pass for Firth's score overwrote the factor of the expected information.
        for i in range(self.n_params if self.model.firth else 0):
            for j in range(i + 1):
                inverse_factor.data[j * inverse_factor.ld + i] = self.firth_inverse_factor.data[i * self.ld + j]

    def run(self, RowSource source not None, shift, start, excluded, basis, penalty_metric, directions):
        """Iterate from `start`, holding the `excluded` coefficients fixed, and return the Status.

        `basis`, and `penalty_metric`, the matrix of sum(coef ** 2) in that basis, may be None.
        """
        cdef Py_ssize_t n_params = self.n_params, i, j
        if 1 + source.width != n_params or source.n_targets != 1 or len(shift) != n_params + 1:
            raise ValueError(f"expected source.width={n_params - 1}, source.n_targets=1 and len(shift)={n_params + 1}; "
                             f"got {source.width}, {source.n_targets} and {len(shift)}")
        for matrix in (basis, penalty_metric):
            if matrix is not None and np.shape(matrix) != (n_params, n_params):
                raise ValueError(f"basis and penalty_metric must have shape {(n_params, n_params)}; "
                                 f"got {np.shape(matrix)}")
        self.request.shift = self.arena.copy_vector(shift)
        if basis is not None:
            self.request.basis = self.arena.copy_matrix(basis)
        if penalty_metric is not None:
            self.model.penalty.metric = self.arena.copy_matrix(penalty_metric)
        for j in range(n_params):
            self.params[j] = self.trial[j] = start[j]
            self.excluded[j] = excluded[j]
            for i in range(self.request.n_directions):
                self.step[(1 + i) * self.ld + j] = directions[i][j]
        with nogil:
            self.reset_state(STANDARD_ERRORS, 1, 1)
            self.run_iterations(source)
        source.context.check_status()
        return <int>self.status

    def get_params(self):
        """The last accepted coefficients."""
        return export_vector(self.params, self.n_params)

    def get_step(self):
        """The latest step."""
        return export_vector(self.step, self.n_params)

    def export_inverse_factor(self):
        """The upper triangular U for which U U' is the inverse of the latest information matrix."""
        return export_matrix(self.get_inverse_factor(), self.n_params, self.n_params)
