"""The linear scan: each variant's t test, from its inner products with an orthonormal basis."""

cimport cython
from libc.math cimport NAN, sqrt

from fastreg._engine.arena cimport Arena
from fastreg._gwas.genotype_block cimport (
    NEEDS_FALLBACK, AssociationResult, GenotypeBlock, ScanResultBuffer, VariantFilter, is_above_aliasing_threshold,
)
from fastreg._gwas.variant_sums cimport ScanWorkspace, VariantSummary, VariantSums
from fastreg._model.fit_status cimport (
    STATUS_ALIASED, STATUS_FILTERED, STATUS_OK, STATUS_PERFECT_FIT, STATUS_TOO_FEW_ROWS,
)
from fastreg._simd.interface cimport LeastSquares, Matrix
from fastreg._simd.tolerances cimport GRAM_EPSILON, is_within_tolerance

cdef enum:
    VARIANTS_PER_TASK = 64


cdef double measure_orthonormality_error(Matrix gram, Py_ssize_t basis_width, Py_ssize_t n_null_params) noexcept:
    """The tests assume an orthonormal basis, so its deviation from orthonormality adds to their error bound."""
    cdef double squared_deviation = 0, diagonal, off_diagonal
    cdef Py_ssize_t i, j
    for i in range(1, basis_width):
        diagonal = gram.data[i * (gram.ld + 1)]
        squared_deviation += (diagonal - 1) * (diagonal - 1) if i < n_null_params else 0
        for j in range(min(i, n_null_params) if diagonal else 0):
            off_diagonal = gram.data[i * gram.ld + j]
            squared_deviation += off_diagonal / diagonal * off_diagonal / gram.data[j * (gram.ld + 1)]
    return sqrt(squared_deviation)


cdef void test_variant(void* scan, Py_ssize_t variant, int worker) noexcept nogil:
    (<LinearScan>scan).solve_variant(&(<LinearScan>scan).sums.workspaces[worker], variant)


@cython.final
cdef class LinearScan:
    """Tests variants against the traits with the indices `traits`, which have the same complete rows.

    The covariates in the basis of `sums` must be orthonormal.
    """

    cdef Arena arena
    cdef VariantSums sums
    cdef VariantFilter variant_filter
    cdef ScanResultBuffer results
    cdef Py_ssize_t* traits
    cdef double covariate_noise, epsilon
    cdef readonly Py_ssize_t variants_per_block

    def __cinit__(self, VariantSums sums not None, double covariate_noise, traits,
                  VariantFilter variant_filter not None, ScanResultBuffer results not None):
        cdef Py_ssize_t i
        if (sums.row_width != sums.n_null_params + len(traits) or sums.n_variants != results.n_variants
                or not 0 <= min(traits) <= max(traits) < results.n_traits):
            raise ValueError(
                f"expected sums of {results.n_variants} variants with {sums.n_null_params + len(traits)} columns, and "
                f"traits in range({results.n_traits}); got {sums.n_variants}, {sums.row_width} and traits={traits}"
            )
        self.arena = Arena()
        self.sums, self.variant_filter, self.results = sums, variant_filter, results
        self.covariate_noise, self.variants_per_block = covariate_noise, sums.variants_per_block
        self.epsilon = GRAM_EPSILON + measure_orthonormality_error(sums.gram, sums.basis_width, sums.n_null_params)
        self.traits = <Py_ssize_t*>self.arena.allocate(len(traits) * sizeof(Py_ssize_t))
        for i in range(len(traits)):
            self.traits[i] = traits[i]

    def test_block(self, GenotypeBlock genotypes not None, Py_ssize_t first_variant):
        """Test up to `variants_per_block` variants, and store them in `results` from the index `first_variant` on."""
        self.sums.run_block(genotypes, first_variant, test_variant, <void*>self, VARIANTS_PER_TASK)

    cdef void solve_variant(self, ScanWorkspace* workspace, Py_ssize_t variant) noexcept nogil:
        cdef VariantSummary summary = self.sums.summarize_variant(workspace, variant)
        cdef const LeastSquares* problem = &workspace.problem
        cdef const double* inner_products = summary.inner_products
        cdef Py_ssize_t n_null_params = self.sums.n_null_params, n_traits = self.sums.basis_width - n_null_params, j, k
        cdef double n_obs = summary.n_obs, call_sum = summary.call_sum
        cdef double shifted_ss = summary.shifted_ss, shift = summary.shift
        cdef double epsilon = self.epsilon, pivot, condition, null_ss, rss, amplification
        cdef AssociationResult result = AssociationResult(
            NEEDS_FALLBACK, NAN, NAN, n_obs, n_obs - n_null_params - 1, shift + call_sum / n_obs,
        )
        cdef double centered_ss = (n_obs * shifted_ss - call_sum * call_sum) / n_obs
        if self.variant_filter.excludes(n_obs, shift * n_obs + call_sum):
            result.status = STATUS_FILTERED
        elif summary.is_constant:
            result.status = STATUS_ALIASED if result.df > 0 else STATUS_TOO_FEW_ROWS
        if result.status != NEEDS_FALLBACK or result.df < 1:
            for k in range(n_traits):
                self.results.store_result(self.sums.first_variant + variant, self.traits[k], result)
            return

        if summary.is_complete:
            pivot = centered_ss
            for j in range(1, n_null_params):
                pivot -= inner_products[j] * inner_products[j]
            condition = shifted_ss / pivot
        else:
            epsilon *= self.sums.solve_complete_cases(workspace, variant, &summary)
            pivot = problem.system.pivot[n_null_params]
            condition = problem.condition[0]
        cdef bint is_estimable = is_above_aliasing_threshold(
            pivot, centered_ss - pivot, shifted_ss + shift * (2 * call_sum + shift * n_obs),
            self.sums.genotypes.unit_roundoff, self.covariate_noise,
        )
        for k in range(n_traits):
            null_ss = self.sums.gram.data[(n_null_params + k) * (self.sums.gram.ld + 1)]
            if summary.is_complete:
                result.coef = inner_products[n_null_params + k] / pivot
                rss = null_ss - result.coef * inner_products[n_null_params + k]
            else:
                result.coef = problem.params[n_null_params * n_traits + k]
                rss = problem.residual_ss[k]
            result.std_error = sqrt(max(rss, 0) / (result.df * pivot))
            amplification = (null_ss + result.coef * result.coef * shifted_ss) / rss if null_ss else 1
            result.status = NEEDS_FALLBACK
            if is_estimable and 0 < amplification and is_within_tolerance(
                epsilon, condition, amplification, result.df, result.coef, result.std_error
            ):
                result.status = STATUS_OK if null_ss else STATUS_PERFECT_FIT
            if not null_ss:
                result.std_error = NAN
            self.results.store_result(self.sums.first_variant + variant, self.traits[k], result)
