"""Newton's method with each step found by conjugate gradients, so that it needs no Hessian matrix.

See Nocedal and Wright, Numerical Optimization, section 7.1. Every norm here is a squared preconditioned norm, which
has the scale of the deviance.

Along a nearly null vector of X only the penalty determines the coefficients, so a rounding error e in X'r changes them
by e / l2. With double-double products, the iteration refines a fit until that error is removed.
"""

cimport cython
from libc.math cimport INFINITY, fabs, isfinite, pow, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, export_vector, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport ModelConfig, read_model_spec
from fastreg._simd.interface cimport GAUSSIAN, IDENTITY, pad_length
from fastreg._simd.tolerances cimport UNIT_ROUNDOFF
from fastreg._solvers.glm.newton cimport CONVERGED, ESTIMATES, Newton
from fastreg._solvers.glm.step_solver cimport (
    STEP_FAILED, STEP_FINAL, STEP_NOT_NEEDED, STEP_OVERFLOWED, STEP_TRUNCATED, Iterate, StepSolver, StepStatus,
)
from fastreg._solvers.matrix_free.objective cimport Likelihood
from fastreg._solvers.matrix_free.preconditioner cimport Preconditioner

cdef enum:
    MAX_FAST_STEP_PASSES = 8  # after a step with more passes, measuring the diagonal again is worth its cost
    MAX_REFINEMENTS = 8

cdef extern from *:
    # The convergence test.
    const double SCORE_NOISE_FLOOR "1e-31"  # a norm below this fraction of the reference deviance is rounding error
    const double UNPENALIZED_NOISE_MARGIN "1e4"  # without a penalty, nothing bounds a step on such a score
    # The iteration can miss a direction along nearly collinear columns. If model.tol is below this, the test assumes
    # the worst such direction, whose only curvature is the penalty's.
    const double STRICT_TOLERANCE "1e-8"
    # The reference deviance of a penalised GLM decreases with the objective, but not below this fraction of itself.
    const double MIN_REFERENCE_FRACTION "1e-8"
    # Without a penalty the deviance of separable classes only tends to 0. Stop at this fraction of its initial value.
    const double SEPARATED_DEVIANCE_FRACTION "1e-10"

    # A step is stalled if it reduces neither the score's norm nor the decrement by more than STALL_FACTOR, and the
    # decrement is negligible: a fraction of the reference deviance plus a fraction of the initial objective. The
    # second term is for columns that explain nothing, whose initial score is already rounding error.
    const double STALL_FACTOR "4.0"
    const double NEGLIGIBLE_REFERENCE_FRACTION "1e-20"
    const double NEGLIGIBLE_OBJECTIVE_FRACTION "1e-26"

    # The inner solve. It reduces the residual's norm by the forcing term of Eisenstat and Walker (1996),
    # min(MAX_FORCING_TERM, (score_norm / last_score_norm) ** FORCING_EXPONENT), which is 0 for a quadratic objective.
    const double MAX_FORCING_TERM "0.03"
    const double FORCING_EXPONENT "1.5"
    const double INNER_TARGET_FRACTION "0.5"  # of the target norm, so that the next score passes the test
    # Once the score's norm is below this fraction of the initial one, the diagonal hardly changes.
    const double STABLE_DIAGONAL_FRACTION "1e-5"
    # No pass measures the change of eta, so Newton's line search gets this multiple of sqrt(decrement / objective).
    const double ETA_CHANGE_MULTIPLE "0.1"

    # Refinement.
    const double ALLOWED_ERROR_MULTIPLE "100.0"  # of model.tol: the relative error that is allowed in the slopes
    const double REFINEMENT_ERROR_FRACTION "0.1"  # of the allowed error: the accuracy of a refinement step
    const double SCORE_NOISE_MARGIN "10.0"  # the safety factor on `estimate_score_noise`


@cython.final
cdef class ConjugateGradientStep(StepSolver):
    """`model.tol` is the allowed error, as a fraction of the distance between the fit and the null model."""

    cdef ModelConfig model
    cdef Arena arena
    cdef Likelihood likelihood
    cdef Preconditioner preconditioner
    cdef Iterate iterate
    cdef double* residual
    cdef double* preconditioned_residual
    cdef double* direction
    cdef double* product
    cdef double l2, decrement, max_passes
    cdef double reference_deviance  # approximately the deviance that the fit explains
    cdef double initial_objective, initial_score_norm, last_score_norm
    cdef double max_inverse_curvature  # relative to the preconditioner, over the search directions so far
    cdef Py_ssize_t last_factorization_pass, last_step_passes
    cdef Py_ssize_t n_stalls  # stalled steps, or refinement steps
    cdef bint has_warm_start, is_refining
    cdef double allowed_error  # in each slope, during refinement

    def __cinit__(self, Likelihood likelihood not None, spec, bint least_norm, double max_passes,
                  double reference_deviance):
        self.model = read_model_spec(spec)
        self.model.penalty.n_unpenalized = likelihood.n_outputs
        self.l2 = self.model.penalty.l2
        self.size = likelihood.linear_operator.n_coefficients
        self.ld = pad_length(self.size)
        self.arena = Arena()
        self.likelihood = likelihood
        self.preconditioner = Preconditioner(likelihood, self.l2, self.model.intercept, least_norm)
        self.residual = self.arena.allocate_zeros(4 * self.ld)
        self.preconditioned_residual = self.residual + self.ld
        self.direction = self.residual + 2 * self.ld
        self.product = self.residual + 3 * self.ld
        self.max_passes = max_passes
        self.reference_deviance = reference_deviance
        self.has_warm_start = reference_deviance > 0
        self.is_refining = likelihood.linear_operator.use_double_double
        self.max_inverse_curvature = 1
        self.decrement = INFINITY

    cdef StepStatus solve_step(self, const Iterate* iterate, double* step) noexcept nogil:
        cdef double tolerance = self.model.tol ** 2, last_decrement = self.decrement
        cdef double score_norm, forcing_term, negligible_decrement
        cdef Py_ssize_t passes_before
        cdef bint is_slow
        self.iterate = iterate[0]
        if not iterate.started and not self.preconditioner.measure_diagonal():
            return STEP_FAILED
        memcpy(self.residual, iterate.score, self.size * sizeof(double))
        # No step changes the sum of the score over the classes, which is rounding error.
        self.preconditioner.center_over_outputs(self.residual)
        score_norm = self.preconditioner.apply(self.residual, self.preconditioned_residual)
        if not isfinite(score_norm):
            return STEP_OVERFLOWED
        if self.is_refining:
            return self.solve_refinement_step(step)
        if not iterate.started:
            self.initial_objective = iterate.objective
            self.initial_score_norm = self.last_score_norm = score_norm
            if not self.has_warm_start:
                self.reference_deviance = min(score_norm, iterate.objective)
        if score_norm <= self.compute_target_norm() or self.n_stalls > 1 or (
            not (self.l2 or self.is_quadratic())
            and iterate.deviance < SEPARATED_DEVIANCE_FRACTION * self.initial_objective
        ):
            return STEP_NOT_NEEDED
        if iterate.n_iter >= self.model.max_iter or self.likelihood.n_passes >= self.max_passes:
            return STEP_FAILED

        forcing_term = 0
        if not self.is_quadratic():
            forcing_term = min(MAX_FORCING_TERM, pow(score_norm / self.last_score_norm, FORCING_EXPONENT))
        is_slow = iterate.started and STALL_FACTOR * score_norm > self.last_score_norm
        if self.update_preconditioner():
            score_norm = self.preconditioner.apply(self.residual, self.preconditioned_residual)
        self.last_score_norm = score_norm
        passes_before = self.likelihood.n_passes
        self.run_conjugate_gradients(forcing_term * score_norm, step)
        self.last_step_passes = self.likelihood.n_passes - passes_before
        self.decrement = simd.dot(step, iterate.score, self.ld)
        negligible_decrement = (max(tolerance, NEGLIGIBLE_REFERENCE_FRACTION) * self.reference_deviance
                                + NEGLIGIBLE_OBJECTIVE_FRACTION * self.initial_objective)
        if self.l2:
            negligible_decrement += self.size * self.estimate_score_noise() ** 2 / self.l2
        if is_slow and last_decrement / STALL_FACTOR <= self.decrement < negligible_decrement:
            self.n_stalls += 1
        self.likelihood.eta_change = ETA_CHANGE_MULTIPLE * sqrt(self.decrement / self.initial_objective)
        return STEP_TRUNCATED

    cdef StepStatus solve_refinement_step(self, double* step) noexcept nogil:
        """Rounding the coefficients puts a floor under the score, so this tests convergence by the step instead."""
        if self.update_preconditioner():
            self.preconditioner.apply(self.residual, self.preconditioned_residual)
        self.allowed_error = self.compute_allowed_error()
        cdef double score_norm = simd.dot(self.residual, self.preconditioned_residual, self.ld)
        cdef bint is_solved = score_norm <= self.compute_target_norm()
        if is_solved:
            memset(step, 0, self.size * sizeof(double))
        else:
            is_solved = self.run_conjugate_gradients(0, step)
        self.n_stalls += 1
        if is_solved and self.compute_max_abs_slope(step) <= self.allowed_error:
            return STEP_FINAL
        if self.n_stalls >= MAX_REFINEMENTS or self.likelihood.n_passes >= self.max_passes:
            return STEP_FAILED
        return STEP_TRUNCATED

    cdef double compute_max_abs_slope(self, const double* vector) noexcept nogil:
        cdef double max_abs = 0
        cdef Py_ssize_t j
        for j in range(self.likelihood.n_outputs, self.size):
            max_abs = max(max_abs, fabs(vector[j]))
        return max_abs

    cdef double compute_allowed_error(self) noexcept nogil:
        """The allowed error of a slope, relative to the largest slope or, if greater, the smallest standard error."""
        cdef double dispersion = self.get_residual_sum_of_squares() / self.iterate.n_rows
        cdef double min_std_error = sqrt(dispersion / (self.l2 + self.preconditioner.max_sum_of_squares))
        cdef double max_slope = self.compute_max_abs_slope(self.iterate.params)
        return ALLOWED_ERROR_MULTIPLE * self.model.tol * max(max_slope, min_std_error)

    cdef double estimate_score_noise(self) noexcept nogil:
        """The rounding error of one entry of X'r, including that of each partial sum over the rows."""
        return UNIT_ROUNDOFF * sqrt(self.preconditioner.max_sum_of_squares * self.get_residual_sum_of_squares())

    cdef inline double get_residual_sum_of_squares(self) noexcept nogil:
        """Pearson's statistic, or the deviance of a multinomial model, whose passes do not sum the former."""
        return self.iterate.deviance if self.likelihood.n_outputs > 1 else self.iterate.pearson

    cdef inline bint is_quadratic(self) noexcept nogil:
        return self.model.family.distribution == GAUSSIAN and self.model.family.link == IDENTITY

    cdef double compute_target_norm(self) noexcept nogil:
        """The norm of the score at which the error is within the tolerance.

        The inverse of the smallest curvature enters twice: from the score to the error in the linear predictor, and
        from that to the error in the coefficients.
        """
        if self.is_refining:
            return ((REFINEMENT_ERROR_FRACTION * self.allowed_error * self.l2) ** 2
                    / self.preconditioner.get_max_assumed_curvature())
        cdef double reference_deviance = self.reference_deviance, worst_inverse_curvature = self.max_inverse_curvature
        if self.l2 and not self.is_quadratic():
            reference_deviance = min(reference_deviance,
                                     max(self.iterate.objective, MIN_REFERENCE_FRACTION * reference_deviance))
        if self.l2 and self.model.tol < STRICT_TOLERANCE:
            worst_inverse_curvature = max(worst_inverse_curvature, 1 + self.preconditioner.max_variance / self.l2)
        cdef double error_amplification = worst_inverse_curvature * (
            self.max_inverse_curvature if self.preconditioner.blocks else worst_inverse_curvature
        )
        cdef double noise_floor = SCORE_NOISE_FLOOR if self.l2 else UNPENALIZED_NOISE_MARGIN * SCORE_NOISE_FLOOR
        return reference_deviance * max(self.model.tol ** 2 / error_amplification, noise_floor)

    cdef bint should_factor_blocks(self) noexcept nogil:
        """Factorising once the passes have cost as much keeps the total within twice the optimal cost (ski rental)."""
        return self.likelihood.n_passes - self.last_factorization_pass > self.preconditioner.block_cost

    cdef bint update_preconditioner(self) noexcept nogil:
        """Recompute the preconditioner if that is likely to save passes, and return whether it changed."""
        if self.should_factor_blocks() and not (self.is_quadratic() and self.preconditioner.blocks):
            self.last_factorization_pass = self.likelihood.n_passes
            self.max_inverse_curvature = 1
            return self.preconditioner.factor_blocks()
        if self.last_step_passes > MAX_FAST_STEP_PASSES and not (self.is_quadratic() or self.preconditioner.blocks):
            return (self.last_score_norm > STABLE_DIAGONAL_FRACTION * self.initial_score_norm
                    and self.preconditioner.measure_diagonal())
        return False

    cdef bint run_conjugate_gradients(self, double residual_tolerance, double* step) noexcept nogil:
        """Solve Hessian @ step = score. Return False if the solve stopped early, with a partial `step`.

        On entry `residual` must hold the score, and `preconditioned_residual` the preconditioned score.
        """
        cdef double* residual = self.residual
        cdef double* direction = self.direction
        cdef double* product = self.product
        cdef double* preconditioned_residual = self.preconditioned_residual
        cdef double rho = simd.dot(residual, preconditioned_residual, self.ld), l2 = self.l2
        cdef double curvature, alpha, beta, residual_norm, next_rho
        cdef Py_ssize_t n_coefficients = self.size, first_slope = self.likelihood.n_outputs, j
        memset(step, 0, n_coefficients * sizeof(double))
        memcpy(direction, preconditioned_residual, n_coefficients * sizeof(double))
        while self.likelihood.multiply_by_hessian(direction, product):
            for j in range(first_slope, n_coefficients):
                product[j] += l2 * direction[j]
            curvature = simd.dot(direction, product, self.ld)
            if not curvature > 0:
                if not self.likelihood.flip_negative_curvature():
                    return False
                memcpy(residual, self.iterate.score, n_coefficients * sizeof(double))
                self.preconditioner.apply(residual, preconditioned_residual)
                return self.run_conjugate_gradients(residual_tolerance, step)
            alpha = rho / curvature
            if not self.preconditioner.is_uniform:
                self.max_inverse_curvature = max(self.max_inverse_curvature, alpha)
            for j in range(n_coefficients):
                residual[j] -= alpha * product[j]
            residual_norm = next_rho = self.preconditioner.apply(residual, preconditioned_residual)
            if self.preconditioner.is_uniform:
                next_rho = simd.dot(residual, preconditioned_residual, self.ld)
            beta = next_rho / rho
            rho *= beta
            for j in range(n_coefficients):
                step[j] += alpha * direction[j]
                direction[j] = preconditioned_residual[j] + beta * direction[j]
            if not residual_norm > max(residual_tolerance, INNER_TARGET_FRACTION * self.compute_target_norm()):
                return True
            if self.likelihood.n_passes >= self.max_passes or (
                self.should_factor_blocks() and not self.preconditioner.blocks
            ):
                break
        return False

    cdef bint needs_refinement(self) noexcept nogil:
        """Whether the rounding error of the score may have changed a slope by more than the allowed error."""
        return self.l2 > 0 and SCORE_NOISE_MARGIN * self.estimate_score_noise() > self.l2 * self.compute_allowed_error()


def run_newton_cg(Likelihood likelihood not None, spec, start, bint least_norm, double max_passes,
                  double reference_deviance):
    """Return the finished Newton, its coefficients in the shape of `start`, and whether they need refinement.

    A `start` near the solution needs a `reference_deviance` > 0, the approximate deviance that the solution explains.
    """
    vector = likelihood.linear_operator.pack_coefficients(start)
    cdef ConjugateGradientStep solver = ConjugateGradientStep(likelihood, spec, least_norm, max_passes,
                                                              reference_deviance)
    cdef Newton newton = Newton.__new__(Newton)
    newton.configure(solver.model, solver, 0, solver.arena)
    memcpy(newton.trial, get_pointer(vector), solver.size * sizeof(double))
    memcpy(newton.params, newton.trial, solver.size * sizeof(double))
    with nogil:
        newton.reset_state(ESTIMATES, 1, 1)
        newton.run_iterations(likelihood)
    likelihood.context.check_status()
    coef = likelihood.linear_operator.unpack_coefficients(export_vector(newton.params, solver.size))
    return newton, coef, newton.status == CONVERGED and solver.needs_refinement()
