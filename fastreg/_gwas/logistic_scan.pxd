# The null model and the fitter of single variants, which the score test shares with the logistic scan.

from fastreg._engine.arena cimport Arena
from fastreg._engine.table_source cimport TableSource
from fastreg._gwas.genotype_block cimport AssociationResult, GenotypeBlock, VariantFilter
from fastreg._simd.interface cimport CallStatistics, Columns, Matrix
from fastreg._solvers.glm.multistart cimport MultistartSearch
from fastreg._solvers.glm.newton cimport Newton


cdef struct ApproximateStep:
    # At the step's starting point: the sum of the IRLS weights, the variant's weighted sum of squares, and the part
    # of that which the covariates explain.
    double total_curvature, variant_ss, explained_ss
    double eta_change  # a bound on the change of any row's eta by the step in the variant's coefficient


cdef class LogisticNullModel:
    cdef object columns
    cdef Arena arena
    cdef Columns basis
    cdef const double* y
    cdef const double* sample_roles
    cdef const double* fitted_mean
    cdef const double* eta
    cdef const double* params
    cdef Py_ssize_t n_samples
    cdef double total_curvature, mean_deviance, covariate_noise
    cdef bint has_separated_rows


cdef class VariantFitter:
    cdef LogisticNullModel null_model
    cdef VariantFilter variant_filter
    cdef Arena arena
    cdef TableSource source
    cdef Newton likelihood_solver, firth_solver
    cdef MultistartSearch firth_search  # None if there are too many covariates
    cdef double* calls
    cdef double* weight
    cdef double* tile
    cdef Matrix cross_products

    cdef void compute_tile_derivatives(self, Columns basis_tile, Py_ssize_t first_row,
                                       const double* params) noexcept nogil
    cdef ApproximateStep take_approximate_step(self, double* params, bint is_at_null_model,
                                               double call_range) noexcept nogil
    cdef bint compute_warm_start(self, double* params, double mean_call, double call_range, double unit_roundoff,
                                 int max_extra_steps) noexcept nogil
    cdef void fit_firth(self, bint has_warm_start) noexcept nogil
    cdef CallStatistics load_variant(self, GenotypeBlock genotypes, Py_ssize_t variant) noexcept nogil
    cdef AssociationResult test_variant(self, GenotypeBlock genotypes, Py_ssize_t variant,
                                        bint requires_firth) noexcept nogil
    cdef bint run_solver(self, Newton newton) noexcept nogil
