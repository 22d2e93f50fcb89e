# The sandwich estimator of the covariance, callable without the GIL.

from fastreg._engine.reductions cimport PassRequest
from fastreg._engine.arena cimport Arena
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport Matrix


cdef struct Bread:
    # The factored inverse information of a fit. The fields are those of Solution.
    const double* shift
    Matrix inverse_cholesky_factor
    const double* intercept_factor_row
    const double* unscaled_std_errors


cpdef enum SandwichStatus:
    SANDWICH_DEFINED, SCORES_NOT_FINITE, LEVERAGE_ONE, NO_RESIDUAL_DF, INACCURATE, LEVERAGE_UNRESOLVED


cdef double estimate_condition(Bread bread, Py_ssize_t n_params) noexcept nogil


cdef class Sandwich:
    cdef Arena arena
    cdef PassRequest request
    cdef Bread bread
    cdef Py_ssize_t n_params
    cdef double* sums
    cdef const double* zero_shift  # for the pass over the clusters' scores
    cdef double* coef  # set by the caller: one target's coefficients on the shifted columns
    cdef double* variance_ratios  # each robust variance divided by the square of its unscaled standard error
    cdef double* std_errors
    cdef double* rounding_scales  # for each diagonal entry of `meat`, the size of the terms that were rounded in it
    cdef double n_obs
    # Set by the accuracy predicates: the relative errors that a standard error may have and that the whitened
    # information has, and the norm of the error of the Pearson residuals.
    cdef double tolerance, bread_error, residual_error
    cdef bint applies_df_correction  # HC1 multiplies the meat by n_obs / df_resid
    cdef Matrix meat, left_factor, product
    cdef readonly double max_leverage  # 0 unless the estimator divides by 1 - leverage
    cdef void prepare_pass(self, bint whiten_rows) noexcept nogil
    cdef bint sum_row_scores(self, RowSource source) noexcept nogil
    cdef int sum_cluster_scores(self, RowSource source) except -1
    cdef bint sum_score_products(self, RowSource clusters) noexcept nogil
    cdef bint load_meat(self, Matrix lower_triangle, ExecutionContext context) noexcept nogil
    cdef SandwichStatus finalize(self, bint is_finite, double n_obs, double df_resid, Py_ssize_t n_clusters,
                                 ExecutionContext context) noexcept nogil
    cdef void compute_std_errors(self, ExecutionContext context) noexcept nogil
    cdef bint is_least_squares_accurate(self, double condition, bint is_double_double,
                                        double term_squares) noexcept nogil
    cdef bint is_glm_accurate(self, double eta_change, double pearson) noexcept nogil
    cdef bint is_within_tolerance(self) noexcept nogil
