# The state of Newton's method for a GLM.

from fastreg._engine.reductions cimport PassRequest, SumsView
from fastreg._engine.arena cimport Arena
from fastreg._engine.model_config cimport ModelConfig, Penalty
from fastreg._linalg.lbfgs cimport LbfgsHistory
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport Matrix
from fastreg._solvers.glm.step_solver cimport Iterate, StepSolver, StepStatus


cpdef enum Status:
    RUNNING, CONVERGED, NOT_CONVERGED, INVALID_START, SINGULAR, SEPARATING,
    INTERRUPTED, INVALID_ROWS, EMPTY, CONSTANT_OUTCOME,
    NEEDS_REFINEMENT  # converged, but the rounding error of the score may exceed the tolerance of a penalised fit


cdef enum Goal:
    STANDARD_ERRORS  # the estimates, and the expected information at them
    ESTIMATES  # the estimates alone
    SUBSAMPLE_WARM_START  # approximate estimates, as the start for a fit of more rows


cdef class Newton:
    cdef Arena arena
    cdef ModelConfig model
    cdef Goal goal
    cdef PassRequest request  # the next pass, or the one whose sums are being processed
    cdef StepSolver step_solver
    cdef Penalty penalty  # model.penalty, scaled to the fraction of the rows that a pass reads
    cdef LbfgsHistory lbfgs_history
    cdef Matrix firth_inverse_factor  # U', from which a pass computes the leverages of Firth's score
    cdef Py_ssize_t n_params, ld
    cdef double n_rows
    cdef bint has_canonical_link
    cdef double* sums
    cdef const double* roundoff  # the unit roundoff of each column's dtype, or NULL

    # Vectors of length `ld`.
    cdef double* params  # the last accepted coefficients
    cdef double* trial  # params + step, where the next pass evaluates the objective
    cdef double* step  # follows `trial` in memory, and precedes the separating directions
    cdef double* score  # penalised
    cdef double* last_score  # the score from which `step` was computed
    cdef double* unpenalized_score
    cdef double* column_max_abs
    cdef double* excluded  # not 0 for the coefficients that are held fixed
    cdef double* score_change

    # Progress.
    cdef readonly Status status
    cdef readonly Py_ssize_t n_iter
    cdef Py_ssize_t n_backtracks  # of the current step
    cdef bint has_taken_step
    cdef bint retry_at_same_point  # the factorisation failed, so the next pass computes another kind of Hessian
    cdef double objective  # the penalised deviance at `params`
    cdef readonly double deviance, pearson
    cdef readonly double decrement  # step' score, the squared Newton decrement

    # The convergence test. A change of eta is scaled by the sensitivity of the row's curvature to its eta.
    cdef bint has_column_max_abs
    cdef double max_sensitivity  # over the rows
    cdef double last_eta_change  # the largest over the rows in the last step, or INFINITY if it was not measured
    cdef double eta_change_bound  # an estimated bound on the same for the proposed step
    cdef double predicted_decrement  # the decrement under the Hessian of an earlier pass
    cdef public double separation_threshold  # a stalled decrement below this indicates separation; 0 disables the test

    # The choice of the Hessian.
    cdef bint has_observed_factor  # step_solver holds the factor of an observed information matrix
    cdef bint step_uses_observed_hessian  # `step` came from that factor, before the expected information replaced it
    cdef bint next_pass_may_be_final
    cdef bint allows_float32_hessian  # set by a caller whose start is far from the optimum
    cdef double total_curvature  # the Hessian's entry for the intercept
    cdef double contraction_rate  # the factor by which a step that reuses the Hessian reduces the error
    cdef double matrix_cost, float32_matrix_cost  # as in RowSource; 0 disables Hessian reuse and float32 respectively

    cdef int configure(self, ModelConfig model, StepSolver step_solver, Py_ssize_t n_directions,
                       Arena arena) except -1
    cdef int configure_cholesky(self, ModelConfig model, Py_ssize_t n_params, Arena arena) except -1 nogil
    cdef int allocate_state(self, ModelConfig model, Py_ssize_t n_directions, Arena arena) except -1 nogil
    cdef Matrix get_inverse_factor(self) noexcept nogil
    cdef Iterate get_iterate(self) noexcept nogil
    cdef void reset_state(self, Goal goal, Py_ssize_t tile_step, double contraction_rate) noexcept nogil
    cdef Status run_iterations(self, RowSource source) noexcept nogil
    cdef void process_sums(self, SumsView sums, ExecutionContext context) noexcept nogil
    cdef double add_penalty(self) noexcept nogil
    cdef bint factor_hessian(self, SumsView sums, ExecutionContext context) noexcept nogil
    cdef bint should_reject_trial(self, SumsView sums, double objective) noexcept nogil
    cdef void shorten_step(self, double fraction) noexcept nogil
    cdef void accept_trial(self, SumsView sums, double objective) noexcept nogil
    cdef void request_firth_score(self) noexcept nogil
    cdef void propose_step(self, bint has_current_hessian) noexcept nogil
    cdef StepStatus solve_for_step(self, bint has_current_hessian) noexcept nogil
    cdef double estimate_information_error(self) noexcept nogil
    cdef double get_eta_tolerance(self) noexcept nogil
    cdef bint is_within_std_error_tolerance(self, double squared_distance) noexcept nogil
    cdef Py_ssize_t get_iteration_limit(self) noexcept nogil
    cdef void test_convergence(self, bint has_current_hessian, double last_decrement,
                               double information_error) noexcept nogil
    cdef void choose_next_pass(self, bint is_step_small, double last_eta_change_bound) noexcept nogil
    cdef bint can_use_float32_hessian(self) noexcept nogil
    cdef void apply_final_step(self) noexcept nogil


cdef Newton create_newton(Arena arena)
