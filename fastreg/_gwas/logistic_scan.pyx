"""The logistic scan: Newton's method for each variant, from a warm start that needs no Gram matrix."""

cimport cython
from libc.math cimport INFINITY, NAN, fabs, isfinite, log
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._solvers.glm.multistart cimport create_multistart_search
from fastreg._solvers.glm.newton cimport CONVERGED, STANDARD_ERRORS, Newton
from fastreg._engine.table_source cimport TableSource
from fastreg._gwas.genotype_block cimport (
    NEEDS_FALLBACK, AssociationResult, GenotypeBlock, ScanResultBuffer, VariantFilter, is_above_aliasing_threshold,
)
from fastreg._model.fit_status cimport STATUS_ALIASED, STATUS_FILTERED, STATUS_FIRTH, STATUS_OK, STATUS_TOO_FEW_ROWS
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport LOGIT, PAD, CallStatistics, Columns, Matrix, pad_length

import numpy as np

cdef enum:
    TILE_ROWS = 256
    CALLS_PER_TASK = 100_000  # a task's variants hold about this many genotype calls
    VARIANT_OVERHEAD_CALLS = 1000  # the fixed cost of one fit, as a number of calls
    WORK_PER_CALL = 100  # the estimated operations for one call, from which the number of workers is chosen
    TASKS_PER_WORKER = 32  # in one block, so that fits of unequal length balance across the workers
    MAX_WARM_START_STEPS = 3  # after the first step from the null model

# Limits a step's change of eta. The first step of a rare variant overshoots, to where the curvature is too small
# for the next step to recover.
cdef double MAX_ETA_CHANGE = 2
# After a change of eta this small, one Newton pass usually confirms the estimate and gives its standard error.
cdef double WARM_START_TOLERANCE = 3e-3
# Approximate steps are unreliable if the covariates explain this fraction of a variant's sum of squares, or more.
cdef double MAX_EXPLAINED_FRACTION = 0.5
# Calls are centred after their conversion to float64, which may have rounded wide integers.
cdef double MIN_UNIT_ROUNDOFF = 1e-9
# Newton's method tests for separation when its decrement is below this fraction of the null deviance per row.
cdef double RELATIVE_SEPARATION_THRESHOLD = 0.01


cdef object allocate_aligned_zeros(Py_ssize_t n_rows, Py_ssize_t row_length):
    """Return an array that starts on a cache line, so that no vector load spans two lines."""
    memory = np.zeros(n_rows * row_length + PAD)
    cdef Py_ssize_t offset = -(<size_t>get_pointer(memory) // sizeof(double)) % PAD
    return memory[offset:offset + n_rows * row_length].reshape(n_rows, row_length)


@cython.final
cdef class LogisticNullModel:
    """The logistic fit without a variant.

    The rows of `columns` are 1, the covariates (orthonormal under the IRLS weights), y, and each sample's role, fitted
    mean and eta. The role is 1 for a fitted sample, -1 for one that the covariates separate, and 0 for a dropped one.
    """

    def __cinit__(self, columns, params, double total_curvature, double mean_deviance,
                  double covariate_noise):
        cdef Py_ssize_t n_params = len(params), n_samples = np.shape(columns)[1], stride = pad_length(n_samples) | PAD
        if len(columns) != n_params + 4:
            raise ValueError(f"expected len(columns) = len(params) + 4 = {n_params + 4}; got {len(columns)}")
        self.arena = Arena()
        self.columns = allocate_aligned_zeros(pad_length(n_params + 4), stride)
        self.columns[:n_params + 4, :n_samples] = columns
        self.basis = Columns(get_pointer(self.columns), n_params, pad_length(n_samples), stride, 0)
        self.y = self.basis.data + n_params * stride
        self.sample_roles = self.y + stride
        self.fitted_mean = self.y + 2 * stride
        self.eta = self.y + 3 * stride
        self.params = self.arena.copy_vector(params)
        self.n_samples, self.mean_deviance, self.covariate_noise = n_samples, mean_deviance, covariate_noise
        self.total_curvature = total_curvature
        self.has_separated_rows = (self.columns[n_params + 1] < 0).any()


@cython.final
cdef class VariantFitter:
    """One thread's solvers, on a table whose last column and weights are overwritten for each variant."""

    def __cinit__(self, LogisticNullModel null_model not None, model, VariantFilter variant_filter not None,
                  ExecutionContext context not None):
        cdef Py_ssize_t n_null_params = null_model.basis.n_columns, n_samples = null_model.n_samples
        self.null_model, self.variant_filter = null_model, variant_filter
        self.arena = Arena()
        calls_and_weights = allocate_aligned_zeros(2, null_model.basis.stride)
        self.calls = get_pointer(calls_and_weights)
        self.weight = self.calls + null_model.basis.stride
        table = Table(n_samples, [null_model.columns[1:n_null_params, :n_samples].T, calls_and_weights[0, :n_samples]],
                      [null_model.columns[n_null_params, :n_samples]], calls_and_weights[1, :n_samples])
        self.source = TableSource(table, context)
        self.likelihood_solver = Newton(model, n_null_params + 1)
        self.likelihood_solver.separation_threshold = RELATIVE_SEPARATION_THRESHOLD * null_model.mean_deviance
        self.firth_solver = Newton(model._replace(method="Firth"), n_null_params + 1)
        self.firth_search = create_multistart_search(self.firth_solver.model, n_null_params + 1, self.arena)
        self.tile = self.arena.allocate_doubles(null_model.basis.stride + TILE_ROWS)
        self.cross_products = Matrix(self.arena.allocate_doubles(2 * pad_length(n_null_params)),
                                     pad_length(n_null_params), 0)

    cdef void compute_tile_derivatives(self, Columns basis_tile, Py_ssize_t first_row,
                                       const double* params) noexcept nogil:
        """Write each row's curvature and score to `self.tile`: at `params`, or at the null model if that is NULL."""
        cdef double* curvature = self.tile
        cdef double* score = self.tile + basis_tile.stride
        cdef const double* calls = self.calls + first_row
        cdef const double* weight = self.weight + first_row
        cdef const double* y = self.null_model.y + first_row
        cdef const double* fitted_mean = self.null_model.fitted_mean + first_row
        cdef double coef, mu
        cdef Py_ssize_t i
        if params:
            coef = params[basis_tile.n_columns]
            simd.multiply(basis_tile, Matrix(<double*>params, 0, 0), Columns(score, 1, basis_tile.n_rows, 0, 0), False,
                          NULL)
            for i in range(basis_tile.n_rows):
                score[i] += coef * calls[i]
            simd.apply_inverse_link(LOGIT, score, basis_tile.n_rows)
            fitted_mean = score
        for i in range(basis_tile.n_rows):
            mu = fitted_mean[i]
            curvature[i] = weight[i] * mu * (1 - mu)
            score[i] = weight[i] * (y[i] - mu)

    cdef ApproximateStep take_approximate_step(self, double* params, bint is_at_null_model,
                                               double call_range) noexcept nogil:
        """Update `params` by a Newton step that treats the covariates as still orthogonal, so needs no Gram matrix."""
        cdef Columns basis = self.null_model.basis, basis_tile = basis
        cdef Py_ssize_t n_null_params = basis.n_columns, first_row, i, j
        cdef double* variant_products = self.cross_products.data
        cdef double* score = variant_products + self.cross_products.ld
        cdef double* tile = self.tile
        cdef const double* calls
        cdef ApproximateStep step = ApproximateStep(0, 0, 0, 0)
        cdef double variant_score = 0, scale, coef_step
        memset(variant_products, 0, 2 * self.cross_products.ld * sizeof(double))
        for first_row from 0 <= first_row < basis.n_rows by TILE_ROWS:
            basis_tile.data = basis.data + first_row
            basis_tile.n_rows = min(<Py_ssize_t>TILE_ROWS, basis.n_rows - first_row)
            calls = self.calls + first_row
            self.compute_tile_derivatives(basis_tile, first_row, NULL if is_at_null_model else params)
            step.total_curvature += simd.dot(tile, basis_tile.data, basis_tile.n_rows)
            for i in range(basis_tile.n_rows):
                tile[i] *= calls[i]
            step.variant_ss += simd.dot(tile, calls, basis_tile.n_rows)
            variant_score += simd.dot(tile + basis.stride, calls, basis_tile.n_rows)
            simd.add_cross_products(basis_tile, Columns(tile, 2, basis_tile.n_rows, basis.stride, 0), 1,
                                    self.cross_products)
        # Eliminate the covariates. Their Hessian is taken to be diagonal, with inverse entries `scale`.
        for j in range(n_null_params):
            scale = (self.null_model.total_curvature if j else 1) / step.total_curvature
            step.explained_ss += variant_products[j] * variant_products[j] * scale
            variant_score -= variant_products[j] * score[j] * scale
        coef_step = variant_score / (step.variant_ss - step.explained_ss)
        step.eta_change = fabs(coef_step) * call_range
        coef_step /= max(step.eta_change / MAX_ETA_CHANGE, 1)
        for j in range(n_null_params):
            scale = (self.null_model.total_curvature if j else 1) / step.total_curvature
            params[j] += (score[j] - variant_products[j] * coef_step) * scale
        params[n_null_params] += coef_step
        return step

    cdef bint compute_warm_start(self, double* params, double mean_call, double call_range, double unit_roundoff,
                                 int max_extra_steps) noexcept nogil:
        """Centre the calls, and step `params` from the null model. Return False if the variant may be aliased."""
        cdef Py_ssize_t n_null_params = self.null_model.basis.n_columns, i
        cdef double* calls = self.calls
        cdef const double* weight = self.weight
        for i in range(self.null_model.n_samples):
            calls[i] = (calls[i] - mean_call) * weight[i]
        memcpy(params, self.null_model.params, n_null_params * sizeof(double))
        params[n_null_params] = 0
        cdef ApproximateStep step = self.take_approximate_step(params, True, call_range)
        cdef double raw_ss = step.variant_ss + mean_call * mean_call * step.total_curvature
        if not is_above_aliasing_threshold(step.variant_ss - step.explained_ss, step.explained_ss, raw_ss,
                                           max(unit_roundoff, MIN_UNIT_ROUNDOFF), self.null_model.covariate_noise):
            return False
        for _ in range(max_extra_steps if step.explained_ss < MAX_EXPLAINED_FRACTION * step.variant_ss else 0):
            if not self.take_approximate_step(params, False, call_range).eta_change > WARM_START_TOLERANCE:
                break
        return True

    cdef void fit_firth(self, bint has_warm_start) noexcept nogil:
        """Firth's objective can have several maxima, so this tries the same starts as a single fit."""
        cdef Columns basis = self.null_model.basis
        cdef double n_rows = simd.dot(self.weight, self.weight, basis.n_rows)
        cdef double n_cases = simd.dot(self.weight, self.null_model.y, basis.n_rows)
        cdef double intercept = log(n_cases / (n_rows - n_cases))
        if not has_warm_start:
            memset(self.firth_solver.trial, 0, (basis.n_columns + 1) * sizeof(double))
            self.firth_solver.trial[0] = intercept
        if self.run_solver(self.firth_solver) and self.firth_search is not None:
            self.firth_search.improve_fit(self.firth_solver, self.source, n_rows, intercept, n_cases / n_rows)

    cdef CallStatistics load_variant(self, GenotypeBlock genotypes, Py_ssize_t variant) noexcept nogil:
        """Set `calls`, and set `weight` to 1 in the fitted rows that have a call and to 0 in the others."""
        cdef CallStatistics statistics
        genotypes.read_variant(variant, self.calls)
        simd.summarize_calls(self.calls, genotypes.missing_value, self.null_model.sample_roles, self.null_model.y,
                             self.null_model.basis.n_rows, self.weight, &statistics)
        return statistics

    cdef AssociationResult test_variant(self, GenotypeBlock genotypes, Py_ssize_t variant,
                                        bint requires_firth) noexcept nogil:
        """Fit Firth's model if `requires_firth` or the variant separates, and otherwise maximise the likelihood."""
        cdef Py_ssize_t n_null_params = self.null_model.basis.n_columns
        cdef CallStatistics statistics = self.load_variant(genotypes, variant)
        cdef AssociationResult result = AssociationResult(
            NEEDS_FALLBACK, NAN, NAN, statistics.n_called, INFINITY, statistics.call_sum / statistics.n_called,
        )
        # max(call) and max(-call) among the cases, and then among the controls.
        cdef const double* maxima = statistics.maxima
        cdef double call_range = max(maxima[0], maxima[2]) + max(maxima[1], maxima[3])
        cdef bint has_too_few_rows = statistics.n_called <= n_null_params + 1
        if max(maxima[1], maxima[3]) > 0:
            genotypes.may_have_negative_calls = True
        if not isfinite(statistics.call_sum):
            return result
        if self.variant_filter.excludes(statistics.n_called, statistics.call_sum):
            result.status = STATUS_FILTERED
            return result
        if not call_range > 0:
            # If the covariates separate some rows, the variant may vary in those rows alone.
            if not self.null_model.has_separated_rows:
                result.status = STATUS_TOO_FEW_ROWS if has_too_few_rows else STATUS_ALIASED
            return result
        # No case has a higher call than any control, or the reverse.
        cdef bint is_separating = maxima[0] + maxima[3] <= 0 or maxima[2] + maxima[1] <= 0
        requires_firth |= is_separating
        if has_too_few_rows or (
            requires_firth and (self.null_model.has_separated_rows or not isfinite(maxima[0] + maxima[2]))
        ):
            return result
        if requires_firth:
            if self.compute_warm_start(self.firth_solver.trial, result.mean_call, call_range,
                                       genotypes.unit_roundoff, 0 if is_separating else MAX_WARM_START_STEPS):
                self.fit_firth(not is_separating)
                record_estimate(self.firth_solver, STATUS_FIRTH, &result)
        elif self.compute_warm_start(self.likelihood_solver.trial, result.mean_call, call_range,
                                     genotypes.unit_roundoff, MAX_WARM_START_STEPS):
            self.run_solver(self.likelihood_solver)
            record_estimate(self.likelihood_solver, STATUS_OK, &result)
        return result

    cdef bint run_solver(self, Newton newton) noexcept nogil:
        """Iterate from `newton.trial`, and return whether that converged."""
        newton.reset_state(STANDARD_ERRORS, 1, 1)
        return newton.run_iterations(self.source) == CONVERGED


cdef void record_estimate(Newton newton, int converged_status, AssociationResult* result) noexcept nogil:
    cdef Py_ssize_t variant_index = newton.n_params - 1
    cdef Matrix inverse_factor = newton.get_inverse_factor()
    if newton.status == CONVERGED:
        result.status = converged_status
        result.coef = newton.params[variant_index]
        result.std_error = inverse_factor.data[variant_index * inverse_factor.ld + variant_index]


cdef void run_batch_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<LogisticScan>task_data).test_batch(task, worker)


@cython.final
cdef class LogisticScan:
    """Tests variants against the trait with index `trait`. `model` configures the fit of each variant."""

    cdef Arena arena
    cdef ExecutionContext context
    cdef ScanResultBuffer results
    cdef GenotypeBlock genotypes
    cdef list fitters  # owns the references that `fitter_pointers` borrows for use without the GIL
    cdef void** fitter_pointers
    cdef Py_ssize_t n_samples, trait, variants_per_batch, first_variant
    cdef int n_workers
    cdef readonly Py_ssize_t variants_per_block

    def __cinit__(self, LogisticNullModel null_model not None, model, Py_ssize_t trait,
                  VariantFilter variant_filter not None, ScanResultBuffer results not None,
                  ExecutionContext context not None):
        cdef int i
        if not 0 <= trait < results.n_traits:
            raise ValueError(f"trait={trait} is out of range for results.n_traits={results.n_traits}")
        self.arena = Arena()
        self.context, self.results, self.trait, self.n_samples = context, results, trait, null_model.n_samples
        self.n_workers = context.choose_worker_count(<double>WORK_PER_CALL * self.n_samples * results.n_variants)
        self.variants_per_batch = 1 + CALLS_PER_TASK // (self.n_samples + VARIANT_OVERHEAD_CALLS)
        self.variants_per_block = self.variants_per_batch * TASKS_PER_WORKER * self.n_workers
        self.fitters = [VariantFitter(null_model, model, variant_filter, context.create_serial_context(i))
                        for i in range(self.n_workers)]
        self.fitter_pointers = <void**>self.arena.allocate(self.n_workers * sizeof(void*))
        for i in range(self.n_workers):
            self.fitter_pointers[i] = <void*>self.fitters[i]

    def test_block(self, GenotypeBlock genotypes not None, Py_ssize_t first_variant):
        """Test the variants of `genotypes`, and store them in `results` from the index `first_variant` on."""
        cdef Py_ssize_t max_first_variant = self.results.n_variants - genotypes.n_variants
        cdef Py_ssize_t n_batches = (genotypes.n_variants - 1) // self.variants_per_batch + 1
        if genotypes.n_samples != self.n_samples or not 0 <= first_variant <= max_first_variant:
            raise ValueError(f"expected genotypes.n_samples={self.n_samples} and 0 <= first_variant <= "
                             f"{max_first_variant}; got {genotypes.n_samples} and {first_variant}")
        self.genotypes, self.first_variant = genotypes, first_variant
        with nogil:
            self.context.run_tasks(run_batch_task, <void*>self, n_batches, self.n_workers)
        self.context.check_status()

    cdef void test_batch(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Py_ssize_t start = task * self.variants_per_batch, variant
        for variant in range(start, min(start + self.variants_per_batch, self.genotypes.n_variants)):
            self.results.store_result(
                self.first_variant + variant, self.trait,
                (<VariantFitter>self.fitter_pointers[worker]).test_variant(self.genotypes, variant, False),
            )
