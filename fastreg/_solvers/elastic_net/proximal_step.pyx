"""The steps of proximal Newton's method, which minimise the deviance's quadratic model plus the exact penalty.

See Lee, Sun and Saunders (2014), Proximal Newton-type methods for minimizing composite functions. A fit converges
only at a point whose KKT conditions a pass has verified.
"""

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, isfinite
from libc.string cimport memcpy, memset

from fastreg._engine.model_config cimport can_separate, is_canonical, is_probability_link
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport LOG, pad_length
from fastreg._simd.tolerances cimport MAX_SAFE_SQUARE
from fastreg._solvers.elastic_net.active_set cimport symmetrize
from fastreg._solvers.elastic_net.optimality cimport (
    MAX_ROUNDING_MULTIPLE, SCORE_TOLERANCE_FRACTION, TYPICAL_ROUNDING_MULTIPLE, KktTest, clip_coefficient,
    compute_violation_ratio,
)
from fastreg._solvers.glm.step_solver cimport (
    EXPECTED_HESSIAN, NO_HESSIAN, OBSERVED_HESSIAN, STEP_FAILED, STEP_FINAL, STEP_NOT_NEEDED, STEP_TRUNCATED,
    QuadraticModel, StepStatus,
)

cdef enum:
    MIN_DIVERGING_STEPS = 3  # one such step can also be the last of a row with an extreme value

cdef extern from *:
    const double STALLED_DECREMENT_RATIO "0.1"  # near an optimum each step reduces the decrement by a larger factor
    # Under separation each step changes some row's eta by more than this, although its decrement is below this
    # fraction of the null deviance.
    const double MIN_SEPARATING_ETA_CHANGE "1e-3"
    const double SEPARATED_DECREMENT_FRACTION "1e-10"
    # A Hessian is reused after a step whose decrement is below these fractions of the objective, which are about the
    # squares of the later steps' contraction rates. The larger applies from a cost of EXPENSIVE_MATRIX_COST passes.
    const double REUSE_DECREMENT_FRACTION "1e-9"
    const double EXPENSIVE_REUSE_DECREMENT_FRACTION "2e-3"
    const double EXPENSIVE_MATRIX_COST "2.5"
    const double MAX_REUSE_DECREMENT_RATIO "0.01"  # a reused Hessian must gain a digit in each step
    # After a step with this fraction of the objective, a subsample's fit is within its sampling error of its optimum.
    const double WARM_START_DECREMENT_FRACTION "0.01"


cdef class ProximalStep(StepSolver):
    """A subclass implements `set_quadratic_model`, which sets `penalty` and `norms`, and `minimize_model`."""

    cdef int configure(self, ModelConfig model, Py_ssize_t size, Arena arena) except -1:
        self.model = model
        self.size, self.ld = size, pad_length(size)
        self.is_proximal = True
        self.tolerances = arena.allocate_zeros(2 * self.ld)
        self.target = self.tolerances + self.ld
        return 0

    cdef bint minimize_model(self, const Iterate* iterate) noexcept nogil:
        """Set `target` and `decrement`. Return False if the model has no minimum."""
        return False

    cdef double measure_violations(self, const Iterate* iterate, double rounding_multiple) noexcept nogil:
        cdef bint has_unitless_eta = self.model.family.link == LOG or is_probability_link(self.model.family.link)
        cdef KktTest test = KktTest(self.penalty, self.size, iterate.params, iterate.score, self.norms, self.shift,
                                    self.model.tol, iterate.objective, self.norms[0] * has_unitless_eta,
                                    self.tolerances)
        return compute_violation_ratio(&test, rounding_multiple)

    cdef StepStatus solve_step(self, const Iterate* iterate, double* step) noexcept nogil:
        cdef bint has_current_hessian = self.has_current_hessian
        cdef bint has_moved = iterate.eta_change > MIN_SEPARATING_ETA_CHANGE
        cdef double last_decrement = self.decrement if iterate.started else INFINITY
        cdef Py_ssize_t j
        if not iterate.started:
            self.n_diverging_steps = self.diverging_column = 0
            self.next_hessian = OBSERVED_HESSIAN
        self.has_current_hessian = False
        self.violation_ratio = self.measure_violations(iterate, TYPICAL_ROUNDING_MULTIPLE)
        if self.violation_ratio <= 1 and not (self.has_cheap_steps or has_moved):
            return STEP_NOT_NEEDED
        if not self.minimize_model(iterate):
            # Away from the optimum the observed information can be indefinite. The expected information cannot.
            if is_canonical(self.model.family) or self.next_hessian == EXPECTED_HESSIAN:
                return STEP_FAILED
            memset(step, 0, self.size * sizeof(double))
            self.next_hessian, self.decrement = EXPECTED_HESSIAN, INFINITY
            return STEP_TRUNCATED
        for j in range(self.size):
            step[j] = self.target[j] - iterate.params[j]
        if self.is_warm_start and self.decrement < WARM_START_DECREMENT_FRACTION * iterate.objective:
            return STEP_FINAL

        cdef bint is_stalled = has_current_hessian and self.decrement >= STALLED_DECREMENT_RATIO * last_decrement
        cdef double negligible_decrement = (SCORE_TOLERANCE_FRACTION * self.model.tol) ** 2 * fabs(iterate.objective)
        if self.violation_ratio <= 1 and self.decrement <= negligible_decrement:
            return STEP_NOT_NEEDED
        if is_stalled and not has_moved and self.measure_violations(iterate, MAX_ROUNDING_MULTIPLE) <= 1:
            return STEP_NOT_NEEDED
        if is_stalled and has_moved and self.decrement < SEPARATED_DECREMENT_FRACTION * self.reference_deviance:
            self.n_diverging_steps += 1
            if self.n_diverging_steps >= MIN_DIVERGING_STEPS and can_separate(self.model.family):
                self.diverging_column = self.find_diverging_column(step)
        if self.diverging_column or iterate.n_iter >= self.model.max_iter:
            return STEP_FAILED

        cdef double reuse_limit = MAX_REUSE_DECREMENT_RATIO * last_decrement
        if has_current_hessian:
            reuse_limit = 0 if is_stalled else iterate.objective * (
                EXPENSIVE_REUSE_DECREMENT_FRACTION if self.matrix_cost > EXPENSIVE_MATRIX_COST
                else REUSE_DECREMENT_FRACTION
            )
        self.next_hessian = NO_HESSIAN if self.needs_hessian and self.decrement < reuse_limit else OBSERVED_HESSIAN
        return STEP_TRUNCATED

    cdef Py_ssize_t find_diverging_column(self, const double* step) noexcept nogil:
        """The slope that `step` changes most, or 0 if a penalty or a bound limits it."""
        cdef const Penalty* penalty = self.penalty
        cdef double largest_free = 0, largest_limited = 0, change
        cdef Py_ssize_t column = 0, j
        for j in range(penalty.n_unpenalized, self.size):
            change = self.norms[j] * fabs(step[j])
            if (penalty.l1 * penalty.columns.l1_factors[j] or penalty.l2 * penalty.columns.l2_factors[j]
                    or isfinite(penalty.columns.upper[j] if step[j] > 0 else penalty.columns.lower[j])):
                largest_limited = max(largest_limited, change)
            elif change > largest_free:
                largest_free, column = change, j
        return column if largest_free > largest_limited else 0


cdef ActiveSetStep create_active_set_step(ModelConfig model, ActiveSet active_set, Arena arena):
    """`model.penalty.columns` must point to the arrays of `active_set`."""
    cdef ActiveSetStep solver = ActiveSetStep.__new__(ActiveSetStep)
    solver.configure(model, active_set.capacity, arena)
    solver.needs_hessian = solver.has_cheap_steps = True
    solver.active_set = active_set
    solver.norms = active_set.norms
    solver.hessian = arena.allocate_matrix(solver.size, solver.size)
    solver.scratch = arena.allocate_zeros(solver.ld)
    return solver


@cython.final
cdef class ActiveSetStep(ProximalStep):
    """Exact steps from a p x p Hessian."""

    cdef bint set_quadratic_model(self, const QuadraticModel* model, ExecutionContext context) noexcept nogil:
        cdef Py_ssize_t j
        # A later pass without a Hessian overwrites the sums.
        for j in range(self.size):
            memcpy(self.hessian.data + j * self.ld, model.hessian.data + j * model.hessian.ld, (j + 1) * sizeof(double))
            if not fabs(self.hessian.data[j * self.ld + j]) < MAX_SAFE_SQUARE:
                return False
        symmetrize(self.hessian, 0, self.size)
        self.active_set.set_matrix(self.hessian, self.size)
        self.penalty, self.shift, self.context = model.penalty, model.shift, <void*>context
        self.has_current_hessian = True
        return True

    cdef bint minimize_model(self, const Iterate* iterate) noexcept nogil:
        cdef const Penalty* penalty = self.penalty
        cdef double change, squared_norm = 0
        cdef Py_ssize_t j
        for j in range(self.size):
            self.target[j] = clip_coefficient(penalty, j, iterate.params[j])
            self.scratch[j] = iterate.score[j] + penalty.l2 * penalty.columns.l2_factors[j] * iterate.params[j]
        self.active_set.set_origin(self.target, self.scratch)
        if not self.active_set.solve(penalty.l1, penalty.l2, <ExecutionContext>self.context):
            return False
        self.decrement = 0
        for j in range(self.size):
            change = self.active_set.coef[j] - self.target[j]
            self.target[j] = self.active_set.coef[j]
            self.decrement += change * (self.scratch[j] - self.active_set.score[j]
                                        + penalty.l2 * penalty.columns.l2_factors[j] * change)
            squared_norm += (self.norms[j] * change) ** 2
        # A model that is concave along the step can predict a decrease where the objective's slope is positive.
        if self.decrement < -MAX_ROUNDING_MULTIPLE * DBL_EPSILON * (squared_norm + fabs(iterate.objective)):
            return False
        self.decrement = fabs(self.decrement)
        return True
