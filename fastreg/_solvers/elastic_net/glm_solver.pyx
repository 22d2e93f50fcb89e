"""The elastic net for a GLM, by proximal Newton's method with a p x p Hessian, without the GIL."""

cimport cython
from libc.string cimport memcpy, memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.reductions cimport PEARSON, view_sums
from fastreg._engine.row_source cimport RowSource
from fastreg._solvers.elastic_net.gram_solver cimport ElasticNetSolver
from fastreg._solvers.elastic_net.optimality cimport clip_coefficient
from fastreg._solvers.elastic_net.proximal_step cimport ActiveSetStep, create_active_set_step
from fastreg._solvers.glm.newton cimport (
    CONVERGED, ESTIMATES, INVALID_START, NOT_CONVERGED, RUNNING, SEPARATING, Newton, Status,
)
from fastreg._solvers.glm.newton_driver cimport SUBSAMPLE_GROWTH, GlmSolver, choose_first_tile_step
from fastreg._solvers.least_squares.cholesky_solver cimport LeastSquaresSolver

import numpy as np

from fastreg._model.solution import Solution

cdef enum:
    MAX_SUBSAMPLE_ITERATIONS = 10  # a subsample that needs more is separated, or too small to give a good start


@cython.final
cdef class GlmElasticNet(ElasticNetSolver):
    """`start` holds raw coefficients of [1, X]. If `is_suggested_start`, it is used only if it beats the null model."""

    cdef readonly GlmSolver null_solver
    cdef readonly Newton newton
    cdef readonly ActiveSetStep step_solver
    cdef double* start
    cdef bint is_suggested_start

    def __cinit__(self, spec, columns, start=None, bint is_suggested_start=False):
        self.configure(spec, columns, 1)
        self.null_solver = GlmSolver(spec, 0)
        self.step_solver = create_active_set_step(self.model, self.active_set, self.arena)
        self.newton = Newton.__new__(Newton)
        self.newton.configure(self.model, self.step_solver, 0, self.arena)
        self.newton.request.shift = self.shift
        if self.factors:
            self.moments = LeastSquaresSolver(self.n_params - 1, 0, True, 0, spec.has_frequency_weights)
        if start is not None:
            self.start = self.arena.copy_vector(np.clip(start, columns.lower, columns.upper))
            self.is_suggested_start = is_suggested_start

    cdef Status fit(self, RowSource source) noexcept nogil:
        cdef Status status = self.null_solver.fit_null_model(source)
        cdef Py_ssize_t j
        self.n_rows, self.n_obs = self.null_solver.n_rows, self.null_solver.n_obs
        self.invalid_column = self.n_params
        if status == RUNNING and self.factors:
            status = self.sum_moments(source, True, False)
            if status == RUNNING and not self.standardize_penalty():
                status = self.sum_moments(source, True, True)
                self.standardize_penalty()
        if status != RUNNING:
            return status
        if self.model.intercept:
            source.find_center(False, self.shift)
            self.shift[self.n_params] = 0
        self.null_deviance[0] = self.step_solver.reference_deviance = self.null_solver.null_deviance
        status = self.minimize(source)
        for j in range(self.n_params):
            self.coef[j] = clip_coefficient(&self.model.penalty, j, self.newton.params[j])
        self.deviance[0] = self.newton.deviance
        return SEPARATING if status == NOT_CONVERGED and self.step_solver.diverging_column else status

    cdef void start_from_null_model(self) noexcept nogil:
        memset(self.newton.trial, 0, self.newton.ld * sizeof(double))
        self.newton.trial[0] = self.null_solver.null_intercept

    cdef Status minimize(self, RowSource source) noexcept nogil:
        cdef Py_ssize_t tile_step = 1 if self.start else choose_first_tile_step(source.n_rows, self.n_params)
        cdef bint has_tentative_start = self.is_suggested_start
        cdef Status status
        self.start_from_null_model()
        if self.start:
            memcpy(self.newton.trial, self.start, self.n_params * sizeof(double))
            self.newton.trial[0] = self.start[0] + simd.dot(self.start, self.shift, self.newton.ld)
        self.step_solver.matrix_cost = source.matrix_cost
        self.step_solver.is_warm_start = True
        self.step_solver.model.max_iter = MAX_SUBSAMPLE_ITERATIONS
        while tile_step > 1:
            self.newton.reset_state(ESTIMATES, tile_step, 1)
            has_tentative_start = self.newton.run_iterations(source) == CONVERGED
            if not has_tentative_start:
                self.start_from_null_model()
            tile_step //= SUBSAMPLE_GROWTH
        self.step_solver.is_warm_start = False
        self.step_solver.model.max_iter = self.model.max_iter
        self.newton.reset_state(ESTIMATES, 1, 1)
        if has_tentative_start:
            self.newton.objective = self.null_solver.null_deviance
        status = self.newton.run_iterations(source)
        if status == INVALID_START and has_tentative_start:
            self.start_from_null_model()
            self.newton.reset_state(ESTIMATES, 1, 1)
            status = self.newton.run_iterations(source)
        return status

    def get_solution(self, RowSource source not None):
        """The last iterate of the last run, which read `source`."""
        cdef Newton newton = self.newton
        # A pass with the observed information omits Pearson's statistic.
        if newton.status == CONVERGED and newton.request.use_observed_hessian:
            newton.request.needs_matrix = newton.request.use_observed_hessian = False
            with nogil:
                source.run(&newton.request, newton.sums)
            source.context.check_status()
            newton.pearson = view_sums(newton.sums, newton.ld, False).totals[<int>PEARSON]
        return Solution(**self.export_results(True), total_weight=self.null_solver.total_weight,
                        log_weight=self.null_solver.log_weight, loglik_constant=self.null_solver.loglik_constant,
                        pearson_chi2=newton.pearson, n_iter=newton.n_iter)
