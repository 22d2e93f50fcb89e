"""The complete fit of a well-conditioned GLM, without the GIL: null model, subsample warm start, Newton's method."""

cimport cython
from libc.math cimport NAN, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.reductions cimport (
    INVALID, LARGEST_NEGATED_OFFSET, LARGEST_OFFSET, LOGLIK_CONSTANT, LOG_WEIGHT, NEEDS_NULL_FIT, N_ACTIVE, OFFSET,
    OUTCOME, RESPONSE_STATISTICS, WEIGHT, Y_LOG_Y, PassRequest, view_sums,
)
from fastreg._engine.arena cimport export_matrix, export_vector
from fastreg._engine.model_config cimport apply_link, can_separate, is_probability_link, read_model_spec
from fastreg._solvers.glm.multistart cimport MAX_SEARCH_ROWS, create_multistart_search
from fastreg._solvers.glm.newton cimport (
    CONSTANT_OUTCOME, CONVERGED, EMPTY, ESTIMATES, INTERRUPTED, INVALID_ROWS, INVALID_START, NEEDS_REFINEMENT, RUNNING,
    STANDARD_ERRORS, SUBSAMPLE_WARM_START, create_newton,
)
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport (
    BINOMIAL, GAUSSIAN, IDENTITY, INVERSE, LOG, PAD, POISSON, Distribution, FamilyConfig, GlmRowBuffers, pad_length,
)
from fastreg._simd.tolerances cimport UNIT_ROUNDOFF

import numpy as np

from fastreg._model.solution import NullModel, Solution

cdef enum:
    # A smaller subsample gives a start that is too noisy to save a pass.
    MIN_SUBSAMPLE_ROWS = 1000
    MIN_SUBSAMPLE_ROWS_PER_PARAM = 40

cdef extern from *:
    const double NULL_MODEL_TOLERANCE "1e-6"  # independent of model.tol, so that the null deviance is always accurate
    # Newton tests for separation once its decrement is below this fraction of the null deviance per row.
    const double RELATIVE_SEPARATION_THRESHOLD "0.01"
    # A null deviance below this fraction of its terms, as from an almost constant y, loses too many digits.
    const double MIN_RELATIVE_NULL_DEVIANCE "1e-4"
    # The tolerance of a penalised fit, relative to its largest slope: this fraction of model.tol, which is a tenth of
    # the accuracy guarantee, but no less than rounding error allows.
    const double SLOPE_TOLERANCE_FRACTION "1e-3"
    const double MIN_SLOPE_TOLERANCE "1e-11"
    # The rounding error of a sum over one block of rows, in unit roundoffs of the Euclidean norm of its terms.
    const double BLOCK_ROUNDOFF_MULTIPLE "32.0"


cpdef double get_slope_tolerance(double tol) noexcept nogil:
    return max(SLOPE_TOLERANCE_FRACTION * tol, MIN_SLOPE_TOLERANCE)


cdef Py_ssize_t choose_first_tile_step(Py_ssize_t n_rows, Py_ssize_t n_params) noexcept nogil:
    """The inverse of the fraction of the rows in the smallest subsample of a warm start, or 1 for none."""
    cdef Py_ssize_t min_rows = max(MIN_SUBSAMPLE_ROWS_PER_PARAM * n_params, <Py_ssize_t>MIN_SUBSAMPLE_ROWS)
    cdef Py_ssize_t tile_step = 1
    while n_rows // (tile_step * SUBSAMPLE_GROWTH) >= min_rows:
        tile_step *= SUBSAMPLE_GROWTH
    return tile_step


cdef void undo_shift(const double* coef, Matrix inverse_factor, const double* shift, Py_ssize_t n_params,
                     double* params, double* intercept_factor_row, double* unscaled_std_errors) noexcept nogil:
    """Convert `coef` and `inverse_factor`, whose rows are padded, from the shifted columns to the raw columns."""
    cdef Py_ssize_t padded_length = pad_length(n_params), j, k
    cdef const double* row
    memcpy(params, coef, n_params * sizeof(double))
    for j in range(1, n_params):
        params[0] -= shift[j] * coef[j]
    if not inverse_factor.data:
        return
    memcpy(intercept_factor_row, inverse_factor.data, padded_length * sizeof(double))
    for j in range(1, n_params):
        row = inverse_factor.data + j * inverse_factor.ld
        unscaled_std_errors[j] = sqrt(simd.dot(row, row, padded_length))
        for k in range(n_params):
            intercept_factor_row[k] -= shift[j] * row[k]
    unscaled_std_errors[0] = sqrt(simd.dot(intercept_factor_row, intercept_factor_row, padded_length))


def unshift_estimates(coef, inverse_factor, shift):
    """Return the raw parameters, the intercept's row of `inverse_factor`, and standard errors at a dispersion of 1.

    If `inverse_factor` is None, the last two are zeros.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_params = len(coef), ld = pad_length(n_params)
    if (inverse_factor is not None and np.shape(inverse_factor) != (n_params, n_params)) or len(shift) < n_params:
        raise ValueError(f"expected inverse_factor of shape {(n_params, n_params)} and len(shift) >= {n_params}; "
                         f"got {np.shape(inverse_factor)} and {len(shift)}")
    cdef double* out = arena.allocate_zeros(3 * ld)
    cdef Matrix padded_factor = Matrix(NULL, 0, 0) if inverse_factor is None else arena.copy_matrix(inverse_factor)
    undo_shift(arena.copy_vector(coef), padded_factor, arena.copy_vector(shift), n_params, out, out + ld, out + 2 * ld)
    return export_vector(out, n_params), export_vector(out + ld, n_params), export_vector(out + 2 * ld, n_params)


@cython.final
cdef class GlmSolver:
    """Reusable for any number of problems with `width` columns."""

    def __cinit__(self, spec, Py_ssize_t width, start=None, bint is_suggested_start=False):
        self.arena = Arena.__new__(Arena)
        self.newton, self.null_newton = create_newton(self.arena), create_newton(self.arena)
        self.configure(read_model_spec(spec), width, self.arena)
        self.is_suggested_start = is_suggested_start and start is not None
        if start is None or is_suggested_start:
            self.search = create_multistart_search(self.model, 1 + width, self.arena)
        if start is not None:
            if len(start) != 1 + width:
                raise ValueError(f"start must have {1 + width} values, one for each column of [1, X]; got {len(start)}")
            self.start = self.arena.copy_vector(start)

    cdef int configure(self, ModelConfig model, Py_ssize_t width, Arena arena) except -1 nogil:
        cdef Py_ssize_t ld = pad_length(width + 2)
        self.model = model
        self.newton.configure_cholesky(model, 1 + width, arena)
        self.null_newton.configure_cholesky(model, 1, arena)
        self.can_separate = can_separate(self.model.family) and not (self.model.penalty.l2 or self.model.firth)
        self.null_newton.model.firth = False
        self.null_newton.model.tol = NULL_MODEL_TOLERANCE
        self.shift = arena.allocate_zeros(5 * ld)
        self.roundoff = self.shift + ld
        self.params = self.shift + 2 * ld
        self.intercept_factor_row = self.shift + 3 * ld
        self.unscaled_std_errors = self.shift + 4 * ld
        self.newton.request.shift = self.shift
        self.newton.roundoff = self.roundoff
        return 0 if self.search is None else self.search.configure(model, 1 + width, arena)

    cdef Status fit_null_model(self, RowSource source) noexcept nogil:
        """Validate and sum the outcomes, and fit the null model. Return RUNNING if the full model can be fitted."""
        cdef FamilyConfig family = self.model.family
        cdef PassRequest request
        memset(&request, 0, sizeof(PassRequest))
        request.kind = RESPONSE_STATISTICS
        request.n_columns = 1
        request.family = family
        request.has_frequency_weights = self.model.has_frequency_weights
        if not source.run(&request, self.null_newton.sums):
            return INTERRUPTED
        cdef SumsView sums = view_sums(self.null_newton.sums, PAD, False)
        self.n_rows = sums.totals[<int>N_ACTIVE]
        self.total_weight = sums.totals[<int>WEIGHT]
        self.n_obs = self.total_weight if self.model.has_frequency_weights else self.n_rows
        self.log_weight = sums.totals[<int>LOG_WEIGHT]
        self.loglik_constant = sums.totals[<int>LOGLIK_CONSTANT]
        if sums.maxima[<int>INVALID] or not isfinite(sums.totals[<int>OUTCOME] + sums.totals[<int>OFFSET]):
            return INVALID_ROWS
        if not self.n_rows:
            return EMPTY

        cdef double mu = sums.totals[<int>OUTCOME] / self.total_weight
        cdef bint at_upper_bound = mu >= 1 and (family.distribution == BINOMIAL or is_probability_link(family.link))
        cdef bint at_lower_bound = mu <= 0 and not (family.distribution == GAUSSIAN and family.link == IDENTITY)
        cdef bint needs_infinite_intercept = can_separate(family) and (
            at_lower_bound or (at_upper_bound and family.link != LOG)
        )
        self.mean_outcome = mu
        if at_upper_bound or (at_lower_bound and not (family.link == INVERSE and mu < 0)):
            mu = 0.5 if is_probability_link(family.link) or at_upper_bound or mu == 0 else fabs(mu)
        # If the valid range of eta has a boundary, use the extreme offset, so that every row starts inside the range.
        cdef double offset = sums.totals[<int>OFFSET] / self.total_weight
        if family.link == LOG and family.distribution == BINOMIAL:
            offset = sums.maxima[<int>LARGEST_OFFSET]
        elif family.link != LOG and not is_probability_link(family.link):
            offset = -sums.maxima[<int>LARGEST_NEGATED_OFFSET]
        self.null_start = apply_link(family.link, mu) - offset
        self.null_intercept = self.null_start if self.model.intercept else 0
        if needs_infinite_intercept and self.model.intercept:
            self.null_deviance = 0
            return RUNNING if self.model.firth else CONSTANT_OUTCOME

        cdef bint needs_iteration = sums.maxima[<int>NEEDS_NULL_FIT] != 0 or at_upper_bound or at_lower_bound
        if needs_iteration or not self.solve_null_model_from_totals(sums):
            if not self.solve_null_model_iteratively(source):
                return INTERRUPTED
        self.newton.separation_threshold = 0
        if self.can_separate:
            self.newton.separation_threshold = RELATIVE_SEPARATION_THRESHOLD * self.null_deviance / self.n_rows
        return RUNNING

    cdef bint solve_null_model_iteratively(self, RowSource source) noexcept nogil:
        """Return False if interrupted."""
        self.null_newton.trial[0] = self.null_intercept
        self.null_newton.reset_state(ESTIMATES, 1, 1)
        if self.null_newton.run_iterations(source) == INTERRUPTED:
            return False
        self.null_deviance = NAN if self.null_newton.status == INVALID_START else self.null_newton.deviance
        self.null_curvature = self.null_newton.total_curvature / self.total_weight
        if self.null_newton.status == CONVERGED:
            self.null_intercept = self.null_newton.params[0]
        return True

    cdef bint solve_null_model_from_totals(self, SumsView sums) noexcept nogil:
        """Compute the null model of data without an offset in closed form. Return whether the result is accurate."""
        cdef Distribution distribution = self.model.family.distribution
        cdef double total_outcome = sums.totals[<int>OUTCOME]
        cdef double[5][PAD] rows  # eta, y, weight, score and curvature
        memset(rows, 0, sizeof(rows))
        # Binary outcomes reduce to two weighted rows. For other families, one row at the mean gives the curvature.
        rows[0][0] = rows[0][1] = self.null_intercept
        rows[1][0] = 1 if distribution == BINOMIAL else self.mean_outcome
        rows[2][0] = total_outcome if distribution == BINOMIAL else self.total_weight
        rows[2][1] = self.total_weight - rows[2][0]
        cdef GlmRowBuffers buffers = GlmRowBuffers(&rows[0][0], &rows[1][0], &rows[2][0], &rows[3][0], &rows[4][0],
                                                   NULL, NULL, False, 0, 0, False, NULL)
        simd.compute_row_derivatives(&self.model.family, &buffers, PAD)
        self.null_deviance = buffers.total_deviance if isfinite(buffers.total_deviance) else NAN
        self.null_curvature = (rows[4][0] + rows[4][1]) / self.total_weight
        if distribution == BINOMIAL:
            return True
        cdef double log_mean_multiplier = total_outcome if distribution == POISSON else self.total_weight
        cdef double log_terms = sums.totals[<int>(Y_LOG_Y if distribution == POISSON else LOGLIK_CONSTANT)]
        self.null_deviance = 2 * fabs(log_terms - log_mean_multiplier * log(self.mean_outcome))
        return self.model.intercept and self.null_deviance > MIN_RELATIVE_NULL_DEVIANCE * (
            fabs(log_terms) + log_mean_multiplier
        )

    cdef void start_from_null_model(self) noexcept nogil:
        memset(self.newton.trial, 0, self.newton.ld * sizeof(double))
        self.newton.trial[0] = self.null_intercept

    cdef double fit_subsamples(self, RowSource source) noexcept nogil:
        """Fit growing subsamples as a warm start. Return the contraction rate of the last one's Hessian, or 1."""
        cdef Py_ssize_t n_params = self.newton.n_params, i, j
        cdef Py_ssize_t tile_step = 1 if self.model.firth else choose_first_tile_step(source.n_rows, n_params)
        cdef Matrix inverse_factor = self.newton.get_inverse_factor()
        cdef bint is_converged = False
        while tile_step > 1:
            self.newton.reset_state(SUBSAMPLE_WARM_START, tile_step, 1)
            is_converged = self.newton.run_iterations(source) == CONVERGED
            if not is_converged:
                self.start_from_null_model()
            tile_step //= SUBSAMPLE_GROWTH
        if not is_converged:
            return 1
        # Scale the last subsample's Hessian to all rows. Its relative sampling error is the contraction rate.
        for i in range(n_params):
            for j in range(i, n_params):
                inverse_factor.data[i * inverse_factor.ld + j] *= sqrt(1.0 / SUBSAMPLE_GROWTH)
        return sqrt(<double>n_params * SUBSAMPLE_GROWTH / source.n_rows)

    cdef Status fit(self, RowSource source) noexcept nogil:
        cdef Py_ssize_t n_params = self.newton.n_params
        cdef double contraction_rate = 1
        cdef Status status
        if self.model.intercept:
            source.find_center(False, self.shift)
            self.shift[n_params] = 0
        source.find_roundoff(self.roundoff)
        status = self.fit_null_model(source)
        if status != RUNNING:
            return status
        self.start_from_null_model()
        # A given start may be the optimum, which one float64 pass would confirm.
        self.newton.allows_float32_hessian = not self.start
        # A search depends on the first maximum, so it does not use a start that depends on the chunks.
        cdef bint uses_start = self.start != NULL and (self.search is None or self.n_rows > MAX_SEARCH_ROWS)
        if uses_start:
            memcpy(self.newton.trial, self.start, n_params * sizeof(double))
            self.newton.trial[0] = self.start[0] + simd.dot(self.start, self.shift, self.newton.ld)
        else:
            contraction_rate = self.fit_subsamples(source)
        cdef bint has_tentative_start = contraction_rate < 1 or (uses_start and self.is_suggested_start)
        if has_tentative_start:
            # A tentative start whose deviance exceeds the null deviance gives INVALID_START, and is discarded.
            self.newton.reset_state(STANDARD_ERRORS, 1, contraction_rate)
            self.newton.objective = self.null_deviance
            status = self.newton.run_iterations(source)
            if status == INVALID_START:
                self.start_from_null_model()
        if not has_tentative_start or status == INVALID_START:
            self.newton.reset_state(STANDARD_ERRORS, 1, 1)
            status = self.newton.run_iterations(source)
        if status == CONVERGED and self.search is not None:
            status = self.search.improve_fit(self.newton, source, self.n_rows, self.null_intercept, self.mean_outcome)
        if status != CONVERGED:
            return status
        undo_shift(self.newton.params, self.newton.get_inverse_factor(), self.shift, n_params, self.params,
                   self.intercept_factor_row, self.unscaled_std_errors)
        return NEEDS_REFINEMENT if self.model.penalty.l2 and self.needs_refinement() else CONVERGED

    cdef bint needs_refinement(self) noexcept nogil:
        """Whether the rounding error of X'r may exceed the tolerance in the slopes of a penalised fit."""
        cdef double max_slope = 0, max_std_error = 0
        cdef Py_ssize_t j
        for j in range(1, self.newton.n_params):
            max_slope = max(max_slope, fabs(self.params[j]))
            max_std_error = max(max_std_error, self.unscaled_std_errors[j])
        cdef double condition = self.newton.step_solver.compute_condition()
        cdef double slope_error = (BLOCK_ROUNDOFF_MULTIPLE * UNIT_ROUNDOFF * max_std_error
                                   * sqrt(condition * self.newton.pearson / self.n_obs))
        return self.newton.n_params > 2 and slope_error > get_slope_tolerance(self.model.tol) * max_slope

    def run(self, RowSource source not None, bint null_model_only=False):
        """Fit the model to `source`, and return the Status."""
        cdef Status status
        if source.n_targets != 1 or not (null_model_only or 1 + source.width == self.newton.n_params):
            raise ValueError(f"expected source.width={self.newton.n_params - 1} and source.n_targets=1; "
                             f"got {source.width} and {source.n_targets}")
        with nogil:
            status = self.fit_null_model(source) if null_model_only else self.fit(source)
        source.context.check_status()
        return <int>status

    def run_with_exclusions(self, RowSource source not None, excluded):
        """Like `run`, but hold coefficient j at zero if excluded[j]."""
        cdef Py_ssize_t j
        for j in range(1, self.newton.n_params):
            self.newton.excluded[j] = excluded[j]
        return self.run(source)

    @property
    def has_start(self):
        return self.start != NULL

    def get_null_model(self):
        """The null model of the last run."""
        return NullModel(
            deviance=self.null_deviance,
            intercept=self.null_intercept,
            start=self.null_start,
            curvature=self.null_curvature,
            mean_outcome=self.mean_outcome,
            n_rows=self.n_rows,
            n_obs=self.n_obs,
            total_weight=self.total_weight,
            log_weight=self.log_weight,
            loglik_constant=self.loglik_constant,
        )

    def get_solution(self):
        """The results of a run that converged."""
        cdef Newton newton = self.newton
        cdef Py_ssize_t n_params = newton.n_params
        return Solution(
            params=export_vector(self.params, n_params),
            centered_intercept=newton.params[0],
            shift=export_vector(self.shift, n_params + 1),
            deviance=newton.deviance,
            null_deviance=self.null_deviance,
            explained_deviance=self.null_deviance - newton.deviance,
            rank=n_params - (not self.model.intercept),
            n_obs=self.n_obs,
            total_weight=self.total_weight,
            log_weight=self.log_weight,
            inverse_cholesky_factor=export_matrix(newton.get_inverse_factor(), n_params, n_params),
            intercept_factor_row=export_vector(self.intercept_factor_row, n_params),
            unscaled_std_errors=export_vector(self.unscaled_std_errors, n_params),
            condition=0.0,
            pearson_chi2=newton.pearson,
            loglik_constant=self.loglik_constant,
            n_iter=newton.n_iter,
        )
