# The steps of proximal Newton's method, and their test of convergence.

from fastreg._engine.arena cimport Arena
from fastreg._engine.model_config cimport ModelConfig, Penalty
from fastreg._simd.interface cimport Matrix
from fastreg._solvers.elastic_net.active_set cimport ActiveSet
from fastreg._solvers.glm.step_solver cimport Iterate, StepSolver


cdef class ProximalStep(StepSolver):
    cdef ModelConfig model
    cdef const Penalty* penalty
    cdef const double* shift
    cdef const double* norms  # the square roots of the Hessian's diagonal, which a subclass provides
    cdef double* tolerances  # of each coefficient's KKT violation
    cdef double* target  # the minimiser of the quadratic model plus the penalty
    cdef double violation_ratio  # the largest violation over its tolerance, at the latest iterate
    cdef double decrement  # step' H step
    cdef double reference_deviance  # that of the null model
    cdef double matrix_cost  # as in RowSource
    cdef bint has_current_hessian
    cdef bint has_cheap_steps  # convergence is tested by the next step too
    cdef bint is_warm_start  # an approximate optimum is enough
    cdef Py_ssize_t n_diverging_steps
    cdef readonly Py_ssize_t diverging_column  # a coefficient whose estimate is infinite, or 0
    cdef int configure(self, ModelConfig model, Py_ssize_t size, Arena arena) except -1
    cdef double measure_violations(self, const Iterate* iterate, double rounding_multiple) noexcept nogil
    cdef bint minimize_model(self, const Iterate* iterate) noexcept nogil
    cdef Py_ssize_t find_diverging_column(self, const double* step) noexcept nogil


cdef class ActiveSetStep(ProximalStep):
    cdef ActiveSet active_set
    cdef void* context  # the ExecutionContext of the latest model
    cdef Matrix hessian
    cdef double* scratch


cdef ActiveSetStep create_active_set_step(ModelConfig model, ActiveSet active_set, Arena arena)
