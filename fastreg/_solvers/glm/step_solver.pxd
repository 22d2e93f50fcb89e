# The subproblem of one Newton step: minimise the quadratic model of the deviance plus the penalty.

from fastreg._engine.model_config cimport Penalty
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport Matrix


cdef struct QuadraticModel:
    Matrix hessian  # the lower triangle, of deviance / 2 without the penalty
    bint is_float32  # `hessian` was accumulated in float32
    const Penalty* penalty
    const double* excluded  # not 0 for the coefficients that are held fixed
    const double* shift
    const double* roundoff  # of each column's dtype, or NULL


cdef struct Iterate:
    const double* params
    const double* score  # minus the gradient of the penalised objective / 2
    double objective, deviance, pearson, n_rows
    Py_ssize_t n_iter
    bint started  # a step led to `params`
    double eta_change  # as Newton.last_eta_change


cdef enum StepStatus:
    STEP_EXACT  # the step minimises the quadratic model, so Newton tests convergence by its norm
    STEP_TRUNCATED  # take the step; the solver applies its own test of convergence at the next iterate
    STEP_FINAL  # params + step is the optimum
    STEP_NOT_NEEDED  # params is the optimum
    STEP_FAILED
    STEP_OVERFLOWED


cdef enum HessianKind:
    NO_HESSIAN, OBSERVED_HESSIAN, EXPECTED_HESSIAN


cdef class StepSolver:
    cdef Py_ssize_t size, ld
    cdef bint needs_hessian  # passes must sum the p x p matrix
    cdef bint is_proximal  # the step is not linear in the score, so L-BFGS cannot correct it
    cdef HessianKind next_hessian  # that of the next pass, which a proximal solver chooses with each step
    cdef bint set_quadratic_model(self, const QuadraticModel* model, ExecutionContext context) noexcept nogil
    cdef StepStatus solve_step(self, const Iterate* iterate, double* step) noexcept nogil
    cdef double compute_squared_norm(self, const double* score) noexcept nogil
    cdef double compute_log_determinant(self) noexcept nogil
    cdef double compute_condition(self) noexcept nogil
    cdef Matrix get_inverse_factor(self) noexcept nogil
