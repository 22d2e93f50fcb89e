# Elastic net fits from a p x p matrix, without the GIL.

from fastreg._engine.arena cimport Arena
from fastreg._engine.model_config cimport ColumnPenalty, ModelConfig
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._solvers.elastic_net.active_set cimport ActiveSet
from fastreg._solvers.glm.newton cimport Status
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver


cdef class ElasticNetSolver:
    cdef Arena arena
    cdef ModelConfig model  # its penalty points to the arrays of `active_set`
    cdef ActiveSet active_set
    cdef readonly LeastSquaresSolver moments  # holds and validates the Gram matrix; None if the fit needs none
    cdef const double* factors  # before standardising, or NULL if the penalty is not standardised
    cdef Py_ssize_t n_params, n_targets, ld
    cdef readonly Py_ssize_t invalid_column

    # The results.
    cdef double* shift
    cdef double* coef  # of the shifted columns, in a row of length `ld` for each target
    cdef double* deviance
    cdef double* null_deviance
    cdef double n_rows, n_obs

    cdef int configure(self, spec, columns, Py_ssize_t n_targets) except -1
    cdef Status fit(self, RowSource source) noexcept nogil
    cdef Status sum_moments(self, RowSource source, bint is_shifted, bint use_double_double) noexcept nogil
    cdef bint standardize_penalty(self) noexcept nogil
    cdef double get_intercept(self, Py_ssize_t target) noexcept nogil
    cdef Py_ssize_t count_free_parameters(self) noexcept nogil


cdef class LeastSquaresElasticNet(ElasticNetSolver):
    cdef double* score  # in double-double, with `ld` low parts
    cdef double* tolerances
    cdef double* start  # NULL, or the initial slopes
    cdef Status solve_targets(self, ExecutionContext context) noexcept nogil
    cdef bint solve_target(self, Py_ssize_t target, ExecutionContext context) noexcept nogil
    cdef double compute_score(self, Py_ssize_t target, const double* coef) noexcept nogil


cdef ColumnPenalty copy_column_penalty(object columns, Arena arena) except *
