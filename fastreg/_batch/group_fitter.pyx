"""Fit one group and compute its standard errors without the GIL, or leave it PENDING for the single-fit solvers."""

cimport cython
from libc.math cimport NAN, isfinite, sqrt
from libc.string cimport memcpy, memset

from fastreg._batch.prediction_records cimport StridedVector
from fastreg._batch.result_buffer cimport OUT_OF_RANGE, PENDING
from fastreg._engine.arena cimport get_pointer
from fastreg._engine.batch_predictor cimport DIRECTION, FINITE_PARAMS
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._inference.sandwich cimport NO_RESIDUAL_DF, SANDWICH_DEFINED, Bread
from fastreg._linalg.cholesky cimport get_inverse_factor
from fastreg._model.fit_status cimport STATUS_SEPARATED, STATUS_TOO_FEW_ROWS
from fastreg._simd.interface cimport LeastSquares, Matrix
from fastreg._solvers.elastic_net.gram_solver cimport LeastSquaresElasticNet
from fastreg._solvers.glm.newton cimport CONVERGED, EMPTY, INVALID_ROWS, SEPARATING, Status
from fastreg._solvers.least_squares.cholesky_solver cimport NO_ROWS, SOLVED, LeastSquaresStatus
from fastreg._solvers.least_squares.gram_accuracy cimport is_gram_sufficient, sum_term_squares

import numpy as np

from fastreg._solvers.elastic_net.glm_solver import GlmElasticNet

cdef extern from *:
    # Below this ratio of Pearson's statistic to the total curvature, the residuals are under 1e-8 of the means, whose
    # rounding error then shows in a robust standard error.
    const double MIN_RELATIVE_PEARSON "1e-16"


cdef enum:
    MAX_WINDOW = 64  # a longer window is faster in window_gram.pyx, whose time does not depend on it


cdef void sum_windows_in_place(double* scores, Py_ssize_t n_sums, Py_ssize_t row_length,
                               Py_ssize_t window) noexcept nogil:
    """Replace each row of `scores` by the sum of the `window` rows up to it, divided by sqrt(window)."""
    cdef double scale = 1 / sqrt(window)
    cdef double* total
    cdef Py_ssize_t row, lag, j
    for row in range(n_sums - 1, -1, -1):
        total = scores + row * row_length
        for lag in range(1, min(window, row + 1)):
            for j in range(row_length):
                total[j] += total[j - lag * row_length]
        for j in range(row_length):
            total[j] *= scale


@cython.final
cdef class GroupFitter:
    """The solvers and scratch memory with which one execution context fits groups in sequence.

    `clusters` is a GroupKeys or None. If `max_serial_rows` is positive, no group has more rows, and cluster scores
    go to one reused buffer. If it is 0, each group allocates the buffers with which threads can share its rows.
    """

    def __cinit__(self, Table table, clusters, ExecutionContext context, BatchResultBuffer results, spec, columns,
                  start, Py_ssize_t max_serial_rows):
        cdef Py_ssize_t n_columns = 1 + table.view.width
        self.source = TableSource(table, context, None if clusters is None else clusters.codes)
        self.results = results
        self.records = results.create_record_list()
        if columns is not None:
            self.elastic_net = (LeastSquaresElasticNet(spec, columns, results.n_targets) if results.r2
                                else GlmElasticNet(spec, columns, start))
        elif results.r2:
            self.linear = LeastSquaresSolver(n_columns - 1, results.n_targets, spec.intercept, spec.penalty.l2,
                                             spec.has_frequency_weights)
            # Always try float64 first: the cost of double-double is negligible only relative to a Python call.
            self.linear.max_direct_double_double_products = 0
        else:
            self.solver = GroupGlmSolver(spec, n_columns - 1, start, table.prefers_scatter)
        if spec.covariance.is_robust:
            self.sandwich = Sandwich(n_columns, spec)
        if clusters is None:
            return
        self.clusters = clusters
        self.cluster_counts = <const Py_ssize_t*>get_pointer(clusters.counts)
        if clusters.windows is not None:
            self.windows = <const Py_ssize_t*>get_pointer(clusters.windows)
        if max_serial_rows:
            n_sums = min(clusters.counts.max(initial=1), max_serial_rows) * (2 if self.windows else 1)
            scores = np.empty((n_sums, n_columns + results.n_targets))
            self.cluster_scores = TableSource(Table(len(scores), (scores[:, :n_columns],)), context)
            self.sandwich.request.output = get_pointer(scores)
            self.sandwich.request.clusters = self.source.clusters
            self.sandwich.request.n_score_buffers = 1

    cdef void fit_group(self, Py_ssize_t group, RowSelection rows) noexcept nogil:
        self.source.select_rows(rows)
        if self.elastic_net is not None:
            if not self.fit_elastic_net(group):
                self.results.record_failure(group, PENDING, self.elastic_net.n_obs)
        elif self.results.r2:
            if not self.fit_least_squares(group):
                self.results.record_failure(group, PENDING, self.linear.n_obs)
        elif not self.fit_glm(group):
            self.results.record_failure(group, PENDING, self.solver.glm.n_obs)

    cdef bint fit_elastic_net(self, Py_ssize_t group) noexcept nogil:
        """Like `fit_least_squares`."""
        cdef Status status = self.elastic_net.fit(self.source)
        cdef Py_ssize_t n_targets = self.results.n_targets, target, index, j
        if status == EMPTY or status == INVALID_ROWS:
            self.results.record_failure(group, <int>STATUS_TOO_FEW_ROWS if status == EMPTY else <int>OUT_OF_RANGE,
                                        self.elastic_net.n_obs)
        if status != CONVERGED:
            return status == EMPTY or status == INVALID_ROWS
        self.results.record_rank(group, self.elastic_net.n_rows, self.elastic_net.n_obs,
                                 self.elastic_net.count_free_parameters())
        for target in range(n_targets):
            index = group * n_targets + target
            self.results.deviance[index] = self.elastic_net.deviance[target]
            if self.results.r2:
                self.results.r2[index] = 1 - self.elastic_net.deviance[target] / self.elastic_net.null_deviance[target]
            index = group * self.results.n_params * n_targets + target
            for j in range(not self.results.intercept, self.elastic_net.n_params):
                self.results.estimates[index] = (self.elastic_net.coef[target * self.elastic_net.ld + j] if j
                                                 else self.elastic_net.get_intercept(target))
                index += n_targets
            coef, shift = self.elastic_net.coef + target * self.elastic_net.ld, self.elastic_net.shift
            self.records.add_center_if_needed(group, target, StridedVector(coef, 1), StridedVector(shift, 1),
                                              coef[0] + shift[self.elastic_net.n_params + target])
        return True

    cdef bint fit_least_squares(self, Py_ssize_t group) noexcept nogil:
        """Record the fit or its failure, or return False if it needs the single-fit solvers."""
        cdef LeastSquaresStatus outcome = self.linear.fit(self.source)
        cdef const LeastSquares* problem = &self.linear.problem
        cdef Py_ssize_t n_targets = problem.system.n_rhs, target, j
        cdef int status_code = <int>STATUS_TOO_FEW_ROWS if outcome == NO_ROWS else <int>OUT_OF_RANGE
        cdef SandwichStatus status
        cdef bint is_exact
        if outcome != SOLVED:
            self.results.record_failure(group, status_code, self.linear.n_obs)
            return True
        if self.linear.use_double_double and not is_gram_sufficient(problem, 0):
            return False
        self.results.record_least_squares(group, problem, 0, self.linear.n_rows)
        for target in range(n_targets if self.sandwich is not None else 0):
            self.sandwich.coef[0] = problem.centered_intercept[target]
            for j in range(1, problem.system.size):
                self.sandwich.coef[j] = problem.params[j * n_targets + target]
            self.sandwich.bread = Bread(problem.shift, get_inverse_factor(&problem.system),
                                        problem.intercept_factor_row, problem.unscaled_std_errors)
            is_exact = self.results.is_exact_fit(problem.residual_ss[target], problem.total_ss[target])
            status = self.compute_robust_errors(group, target, is_exact)
            if status == NO_RESIDUAL_DF or (status == SANDWICH_DEFINED and is_exact):
                continue
            if status != SANDWICH_DEFINED or not self.sandwich.is_least_squares_accurate(
                problem.condition[0], self.linear.use_double_double, sum_term_squares(problem, target, 0)
            ):
                return False
        self.records.add_least_squares(group, problem, 0, self.linear.n_rows)
        return True

    cdef bint fit_glm(self, Py_ssize_t group) noexcept nogil:
        """Like `fit_least_squares`."""
        cdef Status status = self.solver.fit(self.source)
        if status == CONVERGED:
            self.record_glm(group)
            if self.sandwich is not None and not self.compute_glm_robust_errors(group):
                # The bread precedes the final Newton step. After one more iteration that step is negligible.
                if not self.solver.restart_newton(self.source, self.solver.glm.model.max_iter):
                    return False
                self.record_glm(group)
                if not self.compute_glm_robust_errors(group):
                    return False
            self.add_glm_records(group)
            return True
        if status == EMPTY:
            self.results.record_failure(group, STATUS_TOO_FEW_ROWS, self.solver.glm.n_obs)
        elif status == SEPARATING:
            self.results.record_failure(group, STATUS_SEPARATED, self.solver.glm.n_obs)
        elif status == INVALID_ROWS:
            self.results.record_failure(group, OUT_OF_RANGE, self.solver.glm.n_obs)
        else:
            return False
        return True

    cdef inline bint is_exact_glm_fit(self) noexcept nogil:
        return self.results.is_exact_fit(self.solver.glm.newton.pearson, self.solver.glm.null_deviance)

    cdef void add_glm_records(self, Py_ssize_t group) noexcept nogil:
        cdef const double* params = self.solver.glm.newton.params
        cdef const double* shift = self.solver.glm.shift
        cdef Py_ssize_t n_directions = self.solver.glm.newton.request.n_directions, ld = self.solver.glm.newton.ld, i
        if n_directions:
            self.records.add_unshifted(group, FINITE_PARAMS, params, shift)
        self.records.add_center_if_needed(group, 0, StridedVector(params, 1), StridedVector(shift, 1), params[0])
        for i in range(n_directions):
            self.records.add_unshifted(group, DIRECTION, self.solver.glm.newton.step + (1 + i) * ld, shift)
        if self.solver.rank < self.results.n_params:
            self.records.add_dependencies(group, &self.solver.gram_solver.problem, 0, self.solver.gram_solver.n_rows)

    cdef void record_glm(self, Py_ssize_t group) noexcept nogil:
        cdef Py_ssize_t index = group * self.results.n_params, j
        cdef double df = self.results.record_rank(group, self.solver.glm.n_rows, self.solver.glm.n_obs,
                                                  self.solver.rank)
        cdef double pearson = 0 if self.is_exact_glm_fit() else self.solver.glm.newton.pearson
        cdef double scale = sqrt(self.results.dispersion or pearson / df)
        cdef const double* limits = self.solver.limits
        if self.solver.is_separated:
            self.results.status_codes[group] = STATUS_SEPARATED
        self.results.deviance[group] = self.solver.glm.newton.deviance
        for j in range(not self.results.intercept, self.solver.glm.newton.n_params):
            self.results.estimates[index] = self.solver.glm.params[j] if limits[j] == 0 else limits[j]
            if self.results.std_errors:
                self.results.std_errors[index] = (scale * self.solver.glm.unscaled_std_errors[j] if limits[j] == 0
                                                  else NAN)
            index += 1

    cdef bint compute_glm_robust_errors(self, Py_ssize_t group) noexcept nogil:
        """Return whether the robust errors are accurate, or certain to be undefined."""
        cdef Py_ssize_t ld = self.solver.glm.newton.ld
        # The pass needs the coefficients before the separating directions, which follow Newton's last step.
        self.sandwich.coef = self.solver.glm.newton.step
        memcpy(self.sandwich.coef, self.solver.glm.newton.params, ld * sizeof(double))
        self.sandwich.request.vectors = Matrix(self.sandwich.coef, ld, 0)
        self.sandwich.request.n_directions = self.solver.glm.newton.request.n_directions
        self.sandwich.request.n_vectors = 1 + self.sandwich.request.n_directions
        self.sandwich.bread = Bread(self.solver.glm.shift, self.solver.glm.newton.get_inverse_factor(),
                                    self.solver.glm.intercept_factor_row, self.solver.glm.unscaled_std_errors)
        cdef SandwichStatus status = self.compute_robust_errors(group, 0, False)
        cdef double pearson = self.solver.glm.newton.pearson
        if status != SANDWICH_DEFINED:
            return status == NO_RESIDUAL_DF
        return (pearson > MIN_RELATIVE_PEARSON * self.solver.glm.newton.total_curvature
                and self.sandwich.is_glm_accurate(self.solver.glm.newton.eta_change_bound, pearson))

    cdef SandwichStatus compute_robust_errors(self, Py_ssize_t group, Py_ssize_t target,
                                              bint is_exact) noexcept nogil:
        """Overwrite the classical errors of `target`, with 0 if `is_exact`. One cluster counts as NO_RESIDUAL_DF."""
        cdef Py_ssize_t n_targets = self.results.n_targets, j
        cdef Py_ssize_t index = group * self.results.n_params * n_targets + target
        cdef Py_ssize_t n_clusters = self.cluster_counts[group] if self.cluster_counts else 0
        cdef SandwichStatus status = NO_RESIDUAL_DF
        cdef bint is_finite
        if n_clusters != 1:
            self.sandwich.request.target = target
            self.sandwich.prepare_pass(True)
            if n_clusters:
                is_finite = self.sum_cluster_scores(n_clusters, self.windows[group] if self.windows else 1)
            else:
                is_finite = self.sandwich.sum_row_scores(self.source)
            status = self.sandwich.finalize(is_finite, self.results.n_obs[group], self.results.df_resid[group],
                                            n_clusters, self.source.context)
        if status == NO_RESIDUAL_DF and self.results.status_codes[group] != STATUS_SEPARATED:
            self.results.status_codes[group] = STATUS_TOO_FEW_ROWS
        for j in range(not self.results.intercept, self.sandwich.n_params):
            self.results.std_errors[index] = NAN
            if status == SANDWICH_DEFINED and isfinite(self.results.estimates[index]):
                self.results.std_errors[index] = 0 if is_exact else self.sandwich.std_errors[j]
            index += n_targets
        return status

    cdef bint sum_cluster_scores(self, Py_ssize_t n_clusters, Py_ssize_t window) noexcept nogil:
        """Fill the meat of `sandwich`, and return whether it is finite. False also defers to the single fit."""
        cdef Py_ssize_t row_length = self.sandwich.n_params + self.results.n_targets
        self.source.n_clusters = self.sandwich.request.n_clusters = n_clusters
        if window > 1 and (self.cluster_scores is None or window > min(n_clusters, <Py_ssize_t>MAX_WINDOW)):
            return False
        if self.cluster_scores is None:
            return self.sum_cluster_scores_in_parallel()
        cdef Py_ssize_t n_sums = n_clusters + window - 1
        memset(self.sandwich.request.output, 0, n_sums * row_length * sizeof(double))
        self.cluster_scores.select_rows(RowSelection(0, n_sums, NULL))
        if not self.source.run(&self.sandwich.request, self.sandwich.sums):
            return False
        if window > 1:
            sum_windows_in_place(self.sandwich.request.output, n_sums, row_length, window)
        return self.sandwich.sum_score_products(self.cluster_scores)

    cdef bint sum_cluster_scores_in_parallel(self) noexcept with gil:
        try:
            return self.sandwich.sum_cluster_scores(self.source)
        except BaseException as error:
            self.source.context.record_error(error)
            return False
