"""Gradient descent steps: with a fixed learning rate or self-tuning (L-BFGS, SVRG), on all rows or mini-batches."""

cimport cython
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastreg._linalg.cholesky cimport allocate_system, apply_inverse, get_inverse_factor
from fastreg._engine.reductions cimport DEVIANCE, INVALID, NEWTON, PassRequest, SumsView, get_sums_length, view_sums
from fastreg._engine.arena cimport Arena, export_vector, get_pointer
from fastreg._engine.model_config cimport ModelConfig, read_model_spec
from fastreg._solvers.glm.newton cimport CONVERGED, INTERRUPTED, INVALID_START, NOT_CONVERGED, RUNNING, Status
from fastreg._engine.table_source cimport TableSource
from fastreg._linalg.lbfgs cimport (
    MAX_CORRECTION_PAIRS, LbfgsHistory, allocate_lbfgs_history, apply_backward_recursion, apply_forward_recursion,
    store_correction_pair,
)
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport CholeskySystem, Matrix, RowSelection, pad_length

import numpy as np

# After this many steps without improvement, only rounding error or mini-batch noise remains.
cdef int MAX_STALLED_STEPS = 10
# A stalled full-batch descent has converged if its optimality gap is at most this fraction of the objective.
cdef double STALLED_GAP_TOLERANCE = 1e-14
# Tolerances are relative to at least this fraction of the initial objective, since a perfect fit tends to 0.
cdef double MIN_OBJECTIVE_FRACTION = 1e-6
# At this objective the descent has diverged, and further steps would overflow.
cdef double DIVERGED_OBJECTIVE = 1e200
# Rounding error may increase the objective by these fractions of its current and of its initial value.
cdef double OBJECTIVE_ROUNDING = 1e-12, INITIAL_OBJECTIVE_ROUNDING = 1e-28
# The line search shrinks a rejected step by this factor, until it is about 1e-24 of its first length.
cdef double BACKTRACKING_FACTOR = 0.25
cdef int MAX_BACKTRACKING_STEPS = 40
# The SVRG step size is at most MAX_STEP_SIZE / (1 + BATCH_NOISE_FACTOR n_params / batch_size), which keeps it stable
# under the noise of a batch. The steps of one epoch sum to at most MAX_EPOCH_STEP_SUM, which suffices to converge.
cdef double MAX_STEP_SIZE = 0.7, BATCH_NOISE_FACTOR = 3, MAX_EPOCH_STEP_SUM = 10
# `damping` multiplies the step size. It grows slowly after an accepted epoch, and halves after a rejected one.
cdef double DAMPING_GROWTH = 1.2
# The fixed cost of a step, in the work units of `poll_cancellation`.
cdef Py_ssize_t STEP_OVERHEAD = 100


@cython.final
cdef class GradientDescent:
    """Coefficients are on the shifted columns, and the score is minus the objective's gradient.

    With U = `inverse_factor`, `inverse_hessian_scale` * U U' approximates the inverse Hessian. It estimates the
    optimality gap and preconditions the self-tuning steps. With `gram`, the Gram matrix of the shifted [1, X, y],
    least squares reads no rows.
    """

    cdef Arena arena
    cdef RowSource source
    cdef ModelConfig model
    cdef PassRequest request
    cdef CholeskySystem system
    cdef LbfgsHistory lbfgs_history
    cdef Matrix gram
    cdef Py_ssize_t n_params, ld, steps_since_best
    cdef const double* shift
    cdef double* sums
    cdef double* params
    cdef double* score
    cdef double* trial
    cdef double* trial_score
    cdef double* step
    cdef double* scratch
    cdef double learning_rate, inverse_hessian_scale, damping, best_criterion
    cdef bint has_inverse_factor
    cdef readonly double objective, initial_objective, deviance
    cdef readonly Status status

    def __cinit__(self, RowSource source not None, spec, shift, start, double learning_rate, inverse_factor,
                  double inverse_hessian_scale, gram, basis):
        """learning_rate=0 selects self-tuning, which without a penalty may transform the columns by `basis`."""
        cdef Py_ssize_t n_params = 1 + source.width, ld = pad_length(n_params), i
        if source.n_targets != 1 or len(shift) != n_params + 1 or len(start) != n_params:
            raise ValueError(f"expected source.n_targets=1, len(shift)={n_params + 1} and len(start)={n_params}; "
                             f"got {source.n_targets}, {len(shift)} and {len(start)}")
        if basis is not None and (learning_rate or spec.penalty or np.shape(basis) != (n_params, n_params)):
            raise ValueError(f"basis requires shape {(n_params, n_params)}, learning_rate=0 and l2=0; "
                             f"got {np.shape(basis)}, {learning_rate} and {spec.penalty.l2}")
        if (inverse_factor is not None or not learning_rate) and np.shape(inverse_factor) != (n_params, n_params):
            raise ValueError(f"expected inverse_factor.shape={(n_params, n_params)}; got {np.shape(inverse_factor)}")
        if gram is not None and np.shape(gram) != (n_params + 1, n_params + 1):
            raise ValueError(f"expected gram.shape={(n_params + 1, n_params + 1)}; got {np.shape(gram)}")
        self.arena = Arena()
        self.source = source
        self.model = read_model_spec(spec)
        self.n_params = n_params
        self.ld = ld
        self.learning_rate = learning_rate
        self.inverse_hessian_scale = inverse_hessian_scale
        self.damping = 1
        self.best_criterion = INFINITY
        self.shift = self.arena.copy_vector(shift)
        self.params = self.arena.copy_vector(start)
        self.sums = self.arena.allocate_doubles(2 * get_sums_length(ld, False))
        self.score = self.arena.allocate_zeros(7 * ld)
        self.trial = self.score + ld
        self.trial_score = self.score + 2 * ld
        self.step = self.score + 3 * ld
        self.scratch = self.score + 4 * ld
        allocate_lbfgs_history(&self.lbfgs_history, n_params, MAX_CORRECTION_PAIRS, self.arena)
        self.has_inverse_factor = inverse_factor is not None
        cdef Matrix aligned_factor
        if self.has_inverse_factor:
            self.system = allocate_system(n_params, 0, False, False, self.arena)
            aligned_factor = self.arena.copy_matrix(inverse_factor)
            for i in range(n_params):
                memcpy(get_inverse_factor(&self.system).data + i * self.system.matrix.ld, aligned_factor.data + i * ld,
                       ld * sizeof(double))
        if gram is not None:
            self.gram = self.arena.copy_matrix(gram)
        if basis is not None:
            self.request.basis = self.arena.copy_matrix(basis)
        self.request.kind = NEWTON
        self.request.n_columns = n_params
        self.request.shift = self.shift
        self.request.family = self.model.family
        self.request.n_vectors = self.request.n_leading = 1
        with nogil:
            self.objective = self.initial_objective = self.evaluate_objective(self.params, self.score, 1)
        source.context.check_status()
        self.status = RUNNING if isfinite(self.objective) else INVALID_START

    cdef double evaluate_objective(self, const double* params, double* score, double row_fraction) noexcept nogil:
        """Return the objective of the selected rows, with `row_fraction` of the penalty, and fill `score`."""
        cdef SumsView sums = view_sums(self.sums, self.ld, False)
        cdef const double* target_products = self.gram.data + self.n_params * self.gram.ld
        cdef double objective
        cdef Py_ssize_t j
        if self.gram.data:
            for j in range(self.n_params):
                score[j] = target_products[j] - simd.dot(self.gram.data + j * self.gram.ld, params, self.ld)
            self.deviance = (target_products[self.n_params] - simd.dot(target_products, params, self.ld)
                             - simd.dot(score, params, self.ld))
            self.deviance = 0 if self.deviance < 0 else self.deviance
            self.source.context.poll_cancellation(0, self.n_params * self.ld + STEP_OVERHEAD)
        else:
            self.request.vectors = Matrix(<double*>params, self.ld, 0)
            if not self.source.run(&self.request, self.sums) or sums.maxima[<int>INVALID]:
                return INFINITY
            memcpy(score, sums.gradient, self.n_params * sizeof(double))
            self.deviance = sums.totals[<int>DEVIANCE]
        objective = self.deviance / 2
        score[0] *= self.model.intercept
        # 0 * score[j] makes the objective NaN if the score is not finite.
        for j in range(1, self.n_params):
            score[j] -= row_fraction * self.model.penalty.l2 * params[j]
            objective += row_fraction * self.model.penalty.l2 / 2 * params[j] * params[j] + 0 * score[j]
        return objective

    cdef void take_fixed_step(self, double* params, const double* score) noexcept nogil:
        """Add `learning_rate` times the score of the raw columns, which is score[j] + shift[j] * score[0]."""
        cdef double change
        cdef Py_ssize_t j
        params[0] += self.learning_rate * score[0]
        for j in range(1, self.n_params):
            change = self.learning_rate * (score[j] + self.shift[j] * score[0])
            params[j] += change
            params[0] += self.shift[j] * change

    cdef bint try_accept_trial(self) noexcept nogil:
        """Accept `trial` unless it increases the objective, and store the L-BFGS correction pair."""
        cdef double objective = self.evaluate_objective(self.trial, self.trial_score, 1)
        cdef const double* gradient_change
        cdef Py_ssize_t j
        if not objective <= (self.objective + OBJECTIVE_ROUNDING * self.objective
                             + INITIAL_OBJECTIVE_ROUNDING * self.initial_objective):
            return False
        for j in range(self.n_params):
            self.step[j] = self.trial[j] - self.params[j]
        gradient_change = store_correction_pair(&self.lbfgs_history, self.step, self.score, self.trial_score)
        if gradient_change:
            self.inverse_hessian_scale = (self.lbfgs_history.curvature[self.lbfgs_history.newest]
                                          / self.compute_squared_norm(gradient_change))
        self.objective = objective
        memcpy(self.params, self.trial, self.n_params * sizeof(double))
        memcpy(self.score, self.trial_score, self.n_params * sizeof(double))
        return True

    cdef double compute_squared_norm(self, const double* score) noexcept nogil:
        """Return score' U U' score."""
        apply_inverse(&self.system, score, self.scratch, self.scratch + self.ld)
        return simd.dot(self.scratch, self.scratch, self.ld)

    cdef void take_lbfgs_step(self) noexcept nogil:
        cdef double* direction = self.scratch + 2 * self.ld
        cdef Py_ssize_t j
        cdef int _attempt
        memcpy(self.trial_score, self.score, self.n_params * sizeof(double))
        apply_backward_recursion(&self.lbfgs_history, self.trial_score)
        apply_inverse(&self.system, self.trial_score, self.scratch, direction)
        for j in range(self.n_params):
            direction[j] *= self.inverse_hessian_scale
        apply_forward_recursion(&self.lbfgs_history, direction)
        for _attempt in range(MAX_BACKTRACKING_STEPS):
            for j in range(self.n_params):
                self.trial[j] = self.params[j] + direction[j]
                direction[j] *= BACKTRACKING_FACTOR
            if self.try_accept_trial() or self.source.context.cancel_flag[0]:
                return

    cdef void run_batches(self, const int64_t* order, Py_ssize_t batch_size) noexcept nogil:
        """Run one epoch. Self-tuning steps converge because SVRG corrects them with the epoch's initial score."""
        cdef void* source = <void*>self.source
        cdef Py_ssize_t n_rows = self.source.n_rows, start, n_batch_rows, j
        cdef double* anchor_score = self.scratch + 2 * self.ld
        cdef double row_fraction
        cdef double step_size = self.damping * self.inverse_hessian_scale * min(
            MAX_STEP_SIZE / (1 + BATCH_NOISE_FACTOR * self.n_params / batch_size),
            MAX_EPOCH_STEP_SUM * batch_size / n_rows,
        )
        memcpy(self.trial, self.params, self.n_params * sizeof(double))
        for start from 0 <= start < n_rows by batch_size:
            n_batch_rows = min(batch_size, n_rows - start)
            row_fraction = <double>n_batch_rows / n_rows
            (<TableSource>source).select_rows(RowSelection(start, n_batch_rows, order))
            self.evaluate_objective(self.trial, self.trial_score, row_fraction)
            if self.source.context.cancel_flag[0]:
                break
            if self.learning_rate:
                self.take_fixed_step(self.trial, self.trial_score)
                continue
            self.evaluate_objective(self.params, anchor_score, row_fraction)
            for j in range(self.n_params):
                self.trial_score[j] += row_fraction * self.score[j] - anchor_score[j]
            apply_inverse(&self.system, self.trial_score, self.scratch, self.step)
            for j in range(self.n_params):
                self.trial[j] += step_size * n_rows / batch_size * self.step[j]
        (<TableSource>source).select_rows(RowSelection(0, n_rows, NULL))
        if self.learning_rate:
            memcpy(self.params, self.trial, self.n_params * sizeof(double))
            self.objective = self.evaluate_objective(self.params, self.score, 1)
        else:
            self.damping = min(DAMPING_GROWTH * self.damping, 1) if self.try_accept_trial() else self.damping / 2

    cdef void update_status(self, bint is_stochastic) noexcept nogil:
        cdef double tol = self.model.tol, gap
        cdef double objective_scale = max(self.objective, MIN_OBJECTIVE_FRACTION * self.initial_objective)
        if self.source.context.cancel_flag[0]:
            self.status = INTERRUPTED
        elif not self.objective < DIVERGED_OBJECTIVE:
            self.status = NOT_CONVERGED
        elif tol and self.has_inverse_factor:
            # The optimality gap, an estimate of 2 (objective - minimum).
            gap = self.inverse_hessian_scale * self.compute_squared_norm(self.score)
            self.steps_since_best += 1
            if (self.objective if is_stochastic else gap) < self.best_criterion:
                self.best_criterion = self.objective if is_stochastic else gap
                self.steps_since_best = 0
            if gap <= tol * tol * objective_scale or (
                self.steps_since_best >= MAX_STALLED_STEPS
                and (is_stochastic or gap <= STALLED_GAP_TOLERANCE * objective_scale)
            ):
                self.status = CONVERGED

    def run_steps(self, Py_ssize_t n_steps):
        """Take up to `n_steps` steps, and return the objective after each."""
        history = np.empty(n_steps)
        cdef double* objectives = get_pointer(history)
        cdef Py_ssize_t n_completed = 0
        with nogil:
            while n_completed < n_steps and self.status == RUNNING:
                if self.learning_rate:
                    self.take_fixed_step(self.params, self.score)
                    self.objective = self.evaluate_objective(self.params, self.score, 1)
                else:
                    self.take_lbfgs_step()
                self.update_status(False)
                objectives[n_completed] = self.objective
                n_completed += 1
        self.source.context.check_status()
        return history[:n_completed]

    def run_epoch(self, generator, Py_ssize_t batch_size):
        """Take a step for each batch of the rows, shuffled by `generator`. Return the final objective in an array."""
        if not isinstance(self.source, TableSource) or self.gram.data or batch_size < 1:
            raise ValueError(f"mini-batches require a TableSource, gram=None and batch_size >= 1; "
                             f"got {type(self.source).__name__} and batch_size={batch_size}")
        order = generator.permutation(self.source.n_rows).astype(np.int64, copy=False)
        cdef const int64_t* row_indices = <const int64_t*>get_pointer(order)
        with nogil:
            self.run_batches(row_indices, min(batch_size, self.source.n_rows))
            self.update_status(self.learning_rate != 0)
        self.source.context.check_status()
        return np.array([self.objective])

    def get_coefficients(self):
        return export_vector(self.params, self.n_params)
