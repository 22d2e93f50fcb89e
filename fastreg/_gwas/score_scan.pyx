"""The score scan of a binary trait: one null fit, saddlepoint p-values in the tails, and Firth's fit for the hits.

Let g be a variant's residuals on the covariates X, under the null model's IRLS weights W and in the rows that have a
call. The score is g'(y - mu), and its variance is g'W g. Both follow from the variant's weighted inner products.
"""

cimport cython
from libc.math cimport INFINITY, NAN, fabs, isfinite, sqrt
from libc.string cimport memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._gwas.genotype_block cimport (
    NEEDS_FALLBACK, AssociationResult, GenotypeBlock, ScanResultBuffer, VariantFilter, is_above_aliasing_threshold,
)
from fastreg._gwas.logistic_scan cimport LogisticNullModel, VariantFitter
from fastreg._gwas.saddlepoint cimport SaddlepointTest, ScoreDistribution, run_saddlepoint_test
from fastreg._gwas.variant_sums cimport ScanWorkspace, VariantSummary, VariantSums
from fastreg._linalg.cholesky cimport get_inverse_factor
from fastreg._model.fit_status cimport STATUS_ALIASED, STATUS_FILTERED, STATUS_FIRTH, STATUS_OK, STATUS_TOO_FEW_ROWS
from fastreg._simd.interface cimport CholeskySystem, Columns, Matrix
from fastreg._simd.tolerances cimport ALIASING_TOLERANCE

cdef enum:
    VARIANTS_PER_TASK = 8  # few, since a variant in the tails costs a thousand times as much as the others

# Within this many standard deviations of its mean, a score takes the normal approximation, as in SAIGE and regenie.
cdef double MIN_SADDLEPOINT_STATISTIC = 2
# If the covariates cancel more of a variant's sum of squares than this, its variance has under 9 digits, and is
# computed again from its residuals.
cdef double MAX_CANCELLATION = 1e6
# An estimate that changes a row's eta by more than this is close to separation, where only Firth's is meaningful.
cdef double MAX_ETA_CHANGE = 4


cdef struct ScoreStatistics:
    double score, variance
    double explained_ss  # the part of the variant's centred sum of squares that the covariates explain


cdef void test_variant(void* scan, Py_ssize_t variant, int worker) noexcept nogil:
    (<ScoreScan>scan).store_test(variant, worker)


@cython.final
cdef class ScoreScan:
    """Tests variants against the trait with index `trait`.

    `sums` has the IRLS weights of `null_model`, and as its basis that model's columns and (y - mu) / weight. `model`
    configures Firth's fit of each variant whose statistic exceeds `min_firth_statistic` in magnitude.
    """

    cdef Arena arena
    cdef VariantSums sums
    cdef LogisticNullModel null_model
    cdef VariantFilter variant_filter
    cdef ScanResultBuffer results
    cdef list fitters  # owns the references that `fitter_pointers` borrows for use without the GIL
    cdef void** fitter_pointers
    cdef ScanWorkspace null_workspace  # its problem is solved for all active rows
    cdef double* statistics
    cdef Py_ssize_t trait
    cdef double min_firth_statistic, log_normalizer
    cdef readonly Py_ssize_t variants_per_block

    def __cinit__(self, VariantSums sums not None, LogisticNullModel null_model not None, model,
                  double min_firth_statistic, Py_ssize_t trait, VariantFilter variant_filter not None,
                  ScanResultBuffer results not None):
        shape = sums.n_samples, sums.n_variants, sums.n_null_params
        expected_shape = null_model.n_samples, results.n_variants, null_model.basis.n_columns
        if shape != expected_shape or not sums.basis_offset or not 0 <= trait < results.n_traits:
            raise ValueError(f"expected weighted sums of {expected_shape} samples, variants and parameters, and trait "
                             f"in range({results.n_traits}); got {shape} and trait={trait}")
        self.arena = Arena()
        self.sums, self.null_model, self.variant_filter, self.results = sums, null_model, variant_filter, results
        self.trait, self.min_firth_statistic = trait, min_firth_statistic
        self.variants_per_block = sums.variants_per_block
        self.log_normalizer = sums.kernels.sum_tilted_cumulants(null_model.y, null_model.eta, null_model.basis.n_rows,
                                                                0).value
        self.statistics = get_pointer(results.score_statistics)
        self.fitters = [VariantFitter(null_model, model, variant_filter, context) for context in sums.serial_contexts]
        self.fitter_pointers = <void**>self.arena.allocate(sums.n_workers * sizeof(void*))
        for i in range(sums.n_workers):
            self.fitter_pointers[i] = <void*>self.fitters[i]
        cdef VariantSummary empty_variant
        memset(&empty_variant, 0, sizeof(VariantSummary))
        empty_variant.inner_products = self.arena.allocate_zeros(sums.basis_width)
        sums.allocate_workspace(&self.null_workspace, sums.serial_contexts[0])
        sums.solve_complete_cases(&self.null_workspace, -1, &empty_variant)

    def test_block(self, GenotypeBlock genotypes not None, Py_ssize_t first_variant):
        """Test up to `variants_per_block` variants, and store them in `results` from the index `first_variant` on."""
        self.sums.run_block(genotypes, first_variant, test_variant, <void*>self, VARIANTS_PER_TASK)

    cdef ScoreStatistics project_variant(self, const CholeskySystem* system, const VariantSummary* summary,
                                         double* coefficients) noexcept nogil:
        """Set `coefficients` to those of the variant on the covariates, whose Gram matrix `system` has factored."""
        cdef Matrix inverse_factor = get_inverse_factor(system)
        cdef const double* projected_residuals = system.matrix.data + system.size * system.matrix.ld
        cdef Py_ssize_t n_null_params = self.sums.n_null_params, i, j
        cdef ScoreStatistics statistics = ScoreStatistics(summary.inner_products[n_null_params], summary.weighted_ss, 0)
        cdef double projection
        memset(coefficients, 0, n_null_params * sizeof(double))
        for j in range(n_null_params):
            projection = 0
            for i in range(j + 1):
                projection += inverse_factor.data[i * inverse_factor.ld + j] * summary.inner_products[i]
            for i in range(j + 1):
                coefficients[i] += inverse_factor.data[i * inverse_factor.ld + j] * projection
            statistics.score -= projection * projected_residuals[j]
            statistics.variance -= projection * projection
            statistics.explained_ss += projection * projection if j else 0
        return statistics

    cdef ScoreDistribution build_distribution(self, Py_ssize_t variant, double shift, double* coefficients,
                                              int worker) noexcept nogil:
        """Compute the variant's residuals on the covariates, in the buffer of the worker's fitter."""
        cdef Columns basis = self.null_model.basis
        cdef double* calls = (<VariantFitter>self.fitter_pointers[worker]).calls
        cdef double* weight = (<VariantFitter>self.fitter_pointers[worker]).weight
        cdef double* fitted_calls = (<VariantFitter>self.fitter_pointers[worker]).tile
        cdef ScoreDistribution distribution
        (<VariantFitter>self.fitter_pointers[worker]).load_variant(self.sums.genotypes, variant)
        simd.multiply(basis, Matrix(coefficients, 0, 0), Columns(fitted_calls, 1, basis.n_rows, 0, 0), False, NULL)
        distribution.kernels, distribution.calls = self.sums.kernels, calls
        distribution.eta, distribution.n_rows = self.null_model.eta, basis.n_rows
        distribution.support = self.sums.kernels.adjust_calls(calls, shift, fitted_calls, weight, self.null_model.y,
                                                              basis.n_rows)
        distribution.log_normalizer = self.log_normalizer
        self.sums.kernels.sum_null_cumulants(calls, self.null_model.fitted_mean, basis.n_rows, distribution.cumulants)
        return distribution

    cdef bint is_estimable(self, ScoreStatistics statistics, const VariantSummary* summary) noexcept nogil:
        cdef double raw_ss = summary.weighted_ss + summary.shift * (
            2 * summary.inner_products[0] + summary.shift * self.null_model.total_curvature
        )
        return is_above_aliasing_threshold(
            statistics.variance - ALIASING_TOLERANCE * ALIASING_TOLERANCE * summary.weighted_ss,
            statistics.explained_ss, fabs(raw_ss), self.sums.genotypes.unit_roundoff, self.null_model.covariate_noise,
        )

    cdef void store_test(self, Py_ssize_t variant, int worker) noexcept nogil:
        cdef ScanWorkspace* workspace = &self.sums.workspaces[worker]
        cdef VariantSummary summary = self.sums.summarize_variant(workspace, variant)
        cdef AssociationResult result = AssociationResult(
            NEEDS_FALLBACK, NAN, NAN, summary.n_obs, INFINITY, summary.shift + summary.call_sum / summary.n_obs,
        )
        if not isfinite(summary.shifted_ss):
            result.status = NEEDS_FALLBACK
        elif self.variant_filter.excludes(summary.n_obs, summary.shift * summary.n_obs + summary.call_sum):
            result.status = STATUS_FILTERED
        elif summary.n_obs <= self.sums.n_null_params + 1:
            result.status = STATUS_TOO_FEW_ROWS
        elif summary.is_constant:
            result.status = STATUS_ALIASED
        else:
            self.compute_test(variant, &summary, worker, &result)
        self.results.store_result(self.sums.first_variant + variant, self.trait, result)

    cdef void compute_test(self, Py_ssize_t variant, const VariantSummary* summary, int worker,
                           AssociationResult* result) noexcept nogil:
        cdef ScanWorkspace* workspace = &self.sums.workspaces[worker]
        cdef ScoreDistribution distribution
        if not summary.is_complete:
            self.sums.solve_complete_cases(workspace, variant, summary)
        cdef ScoreStatistics statistics = self.project_variant(
            &(&self.null_workspace if summary.is_complete else workspace).problem.system, summary, workspace.scratch,
        )
        cdef double eta_change = 0
        if (statistics.variance * MAX_CANCELLATION < summary.weighted_ss
                or fabs(statistics.score) >= MIN_SADDLEPOINT_STATISTIC * sqrt(statistics.variance)):
            distribution = self.build_distribution(variant, summary.shift, workspace.scratch, worker)
            statistics.score = distribution.support.observed - distribution.cumulants[0]
            statistics.variance = distribution.cumulants[1]
        if not self.is_estimable(statistics, summary):
            result.status = STATUS_ALIASED
            return

        cdef SaddlepointTest test = SaddlepointTest(statistics.score / sqrt(statistics.variance),
                                                    statistics.score / statistics.variance)
        result.status, result.std_error = STATUS_OK, 1 / sqrt(statistics.variance)
        if fabs(statistics.score) >= MIN_SADDLEPOINT_STATISTIC * sqrt(statistics.variance):
            test = run_saddlepoint_test(&distribution)
            result.std_error = test.estimate / test.statistic
            eta_change = fabs(test.estimate) * distribution.support.max_call
        result.coef = test.estimate
        self.statistics[(self.sums.first_variant + variant) * self.results.n_traits + self.trait] = test.statistic
        if fabs(test.statistic) > self.min_firth_statistic or eta_change > MAX_ETA_CHANGE:
            result[0] = (<VariantFitter>self.fitter_pointers[worker]).test_variant(self.sums.genotypes, variant, True)
            result.status = STATUS_OK if result.status == STATUS_FIRTH else NEEDS_FALLBACK
