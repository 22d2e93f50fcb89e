"""Robust covariances U M U', where U U' is the inverse information and M the Gram matrix of the scores times U."""

cimport cython
from libc.math cimport isfinite, sqrt
from libc.string cimport memset

from fastreg._linalg.cholesky cimport multiply_transposed
from fastreg._engine.model_config cimport ModelConfig, read_model_spec
from fastreg._engine.reductions cimport (
    CLUSTER_SCORES, LARGEST_LEVERAGE, MOMENTS, SANDWICH, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.row_source cimport create_pass_spec
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport pad_length
from fastreg._simd.tolerances cimport GRAM_EPSILON, UNIT_ROUNDOFF, VARIANCE_TOLERANCE

cdef dict LEVERAGE_POWERS = {"HC2": 1, "HC3": 2}
# HC2 and HC3 divide by 1 - leverage, whose sign is uncertain above this leverage.
cdef double MAX_LEVERAGE = 1 - 1e-10
# The accuracy guarantee of a standard error, as a relative error.
cdef double LEAST_SQUARES_TOLERANCE = VARIANCE_TOLERANCE / 2
cdef double GLM_TOLERANCE = 1e-6
# The relative error of the bread per unit of its condition number. That is a trace, which overstates the error of
# any one direction, so this is smaller than GRAM_EPSILON.
cdef double BREAD_EPSILON = 4 * UNIT_ROUNDOFF
# The quadratic form of a sparse row's leverage cancels by up to this factor; see reductions_leverage.pxi.
cdef double MAX_LEVERAGE_CANCELLATION = 1e4
# The error of a float64 residual, relative to the terms that cancel in it.
cdef double RESIDUAL_EPSILON = 8 * UNIT_ROUNDOFF
# Up to this many products, the error of the estimates is assumed to fall on the few residuals that determine a
# standard error. In larger problems it averages out over the rows.
cdef double MAX_WORST_CASE_PRODUCTS = 1e8
# The distance of a converged GLM from its optimum, in standard errors, per unit of the final change of eta.
cdef double DISTANCE_PER_ETA_CHANGE = 0.25


def get_leverage_power(spec):
    return LEVERAGE_POWERS.get(spec.covariance.kind, 0)


def get_tolerance(spec):
    return LEAST_SQUARES_TOLERANCE if spec.family.is_linear else GLM_TOLERANCE


def is_leverage_one(double leverage):
    return leverage > MAX_LEVERAGE


cdef inline double get_df_correction(bint is_hc1, double n_obs, double df_resid, Py_ssize_t n_clusters) noexcept nogil:
    if n_clusters:
        return n_clusters / (n_clusters - 1.0) * (n_obs - 1) / df_resid
    return n_obs / df_resid if is_hc1 else 1


def compute_meat_scale(spec, double n_obs, double df_resid, Py_ssize_t n_clusters):
    """Return the small-sample correction, by which the meat is multiplied."""
    return get_df_correction(spec.covariance.kind == "HC1", n_obs, df_resid, n_clusters)


cdef double estimate_condition(Bread bread, Py_ssize_t n_params) noexcept nogil:
    """The trace of the inverse information after scaling each column to a unit pivot."""
    cdef const double* row
    cdef double total = 0, value
    cdef Py_ssize_t i, j
    for i in range(n_params):
        row = bread.inverse_cholesky_factor.data + i * bread.inverse_cholesky_factor.ld
        for j in range(i, n_params if row[i] else 0):
            value = row[j] / row[i]
            total += value * value
    return total


@cython.final
cdef class Sandwich:
    """A reusable workspace that computes the meat M for fits of one shape."""

    def __cinit__(self, Py_ssize_t n_params, spec):
        cdef Py_ssize_t ld = pad_length(n_params)
        cdef ModelConfig config = read_model_spec(spec)
        cov_type = spec.covariance.kind
        self.arena = Arena.__new__(Arena)
        self.n_params = n_params
        # The pass over the clusters' scores has a column of ones before them.
        self.sums = self.arena.allocate_doubles(2 * get_sums_length(pad_length(1 + n_params), True))
        self.coef = self.arena.allocate_zeros(4 * ld)
        self.variance_ratios = self.coef + ld
        self.std_errors = self.coef + 2 * ld
        self.rounding_scales = self.coef + 3 * ld
        self.applies_df_correction = cov_type == "HC1"
        self.left_factor = self.arena.allocate_matrix(n_params, n_params)
        self.meat = self.arena.allocate_matrix(n_params, n_params)
        self.product = self.arena.allocate_matrix(n_params, n_params)
        self.request.kind = CLUSTER_SCORES if cov_type in ("cluster", "HAC") else SANDWICH
        if self.request.kind == CLUSTER_SCORES:
            self.zero_shift = self.arena.allocate_zeros(1 + n_params)
        self.request.n_columns = n_params
        self.request.needs_matrix = self.request.kind == SANDWICH
        self.request.has_frequency_weights = config.has_frequency_weights
        self.request.family = config.family
        self.request.vectors = Matrix(self.coef, ld, 0)
        self.request.n_vectors = self.request.n_leading = 1
        self.request.leverage_power = LEVERAGE_POWERS.get(cov_type, 0)

    cdef void prepare_pass(self, bint whiten_rows) noexcept nogil:
        """Set `request` from `bread`. If `whiten_rows` is False, `load_meat` whitens the sums after the pass."""
        cdef Matrix inverse_factor = self.bread.inverse_cholesky_factor
        cdef Py_ssize_t i, j
        for i in range(self.n_params):
            for j in range(self.n_params):
                self.left_factor.data[i * self.left_factor.ld + j] = inverse_factor.data[j * inverse_factor.ld + i]
        self.request.shift = self.bread.shift
        self.request.whitens_scores = whiten_rows
        self.request.inverse_cholesky_factor = Matrix(NULL, 0, 0)
        if whiten_rows or self.request.leverage_power:
            self.request.inverse_cholesky_factor = self.left_factor

    cdef bint sum_row_scores(self, RowSource source) noexcept nogil:
        """Fill `meat` from the score of each row. Return whether it is finite."""
        cdef SumsView sums = view_sums(self.sums, pad_length(self.n_params), False)
        if not source.run(&self.request, self.sums):
            return False
        self.max_leverage = sums.maxima[<int>LARGEST_LEVERAGE]
        return self.load_meat(sums.matrix, source.context)

    cdef int sum_cluster_scores(self, RowSource source) except -1:
        """Like `sum_row_scores`, from the score of each cluster: a second pass sums the Gram matrix of those."""
        scores = source.compute_sums(create_pass_spec(&self.request, 1 + source.width + source.n_targets)).output
        cdef TableSource clusters = TableSource.__new__(TableSource, Table(len(scores), (scores[:, 0],)),
                                                        source.context)
        cdef bint is_finite
        with nogil:
            is_finite = self.sum_score_products(clusters)
        return is_finite

    cdef bint sum_score_products(self, RowSource clusters) noexcept nogil:
        """Fill `meat` from `clusters`, whose rows are the clusters' scores. Return whether it is finite."""
        cdef Matrix gram = view_sums(self.sums, pad_length(1 + self.n_params), False).matrix
        cdef PassRequest request
        memset(&request, 0, sizeof(PassRequest))
        request.kind = MOMENTS
        request.n_columns = 1 + self.n_params
        request.needs_matrix = True
        request.shift = self.zero_shift
        return clusters.run(&request, self.sums) and self.load_meat(Matrix(gram.data + gram.ld + 1, gram.ld, 0),
                                                                    clusters.context)

    cdef bint load_meat(self, Matrix lower_triangle, ExecutionContext context) noexcept nogil:
        """Set `meat` from `lower_triangle`, and whiten it unless the pass did. Return whether it is finite."""
        cdef Matrix meat = self.meat
        cdef bint is_finite = True
        cdef double value
        cdef Py_ssize_t n_params = self.n_params, i, j
        for i in range(n_params):
            for j in range(i + 1):
                value = lower_triangle.data[i * lower_triangle.ld + j]
                meat.data[i * meat.ld + j] = meat.data[j * meat.ld + i] = value
                is_finite &= isfinite(value) != 0
        memset(self.rounding_scales, 0, n_params * sizeof(double))
        if is_finite and not self.request.whitens_scores:
            for i in range(n_params):
                for j in range(i + 1):
                    value = self.left_factor.data[i * self.left_factor.ld + j]
                    self.rounding_scales[i] += value * meat.data[j * meat.ld + j] * value
            multiply_transposed(self.left_factor, n_params, meat, n_params, self.product, context)
            # The result is symmetric, so the triangular factor can come first again, where its zeros are skipped.
            multiply_transposed(self.left_factor, n_params, self.product, n_params, meat, context)
        return is_finite

    cdef SandwichStatus finalize(self, bint is_finite, double n_obs, double df_resid, Py_ssize_t n_clusters,
                                 ExecutionContext context) noexcept nogil:
        """Apply the small-sample correction to `meat`, and fill `std_errors` unless they are undefined."""
        cdef double scale = get_df_correction(self.applies_df_correction, n_obs, df_resid, n_clusters)
        cdef Py_ssize_t i, j
        if not df_resid > 0:
            return NO_RESIDUAL_DF
        if self.max_leverage > MAX_LEVERAGE:
            return LEVERAGE_ONE
        if not is_finite:
            return SCORES_NOT_FINITE
        for i in range(self.n_params):
            for j in range(self.n_params):
                self.meat.data[i * self.meat.ld + j] *= scale
            self.rounding_scales[i] = scale * self.rounding_scales[i] + self.meat.data[i * self.meat.ld + i]
        self.n_obs = n_obs
        self.compute_std_errors(context)
        return SANDWICH_DEFINED

    cdef void compute_std_errors(self, ExecutionContext context) noexcept nogil:
        """Compute sqrt(r M r') for each parameter's row r of U.

        r is normalised first, since a variance can overflow or underflow when its square root does not.
        """
        cdef Bread bread = self.bread
        cdef Matrix inverse_factor = bread.inverse_cholesky_factor
        cdef const double* row
        cdef double factor
        cdef Py_ssize_t ld = self.left_factor.ld, i, j
        for i in range(self.n_params):
            row = inverse_factor.data + i * inverse_factor.ld if i else <double*>bread.intercept_factor_row
            factor = 1 / bread.unscaled_std_errors[i] if bread.unscaled_std_errors[i] > 0 else 0
            for j in range(self.n_params):
                self.left_factor.data[i * ld + j] = row[j] * factor
        multiply_transposed(self.left_factor, self.n_params, self.meat, self.n_params, self.product, context)
        for i in range(self.n_params):
            self.variance_ratios[i] = max(simd.dot(self.product.data + i * ld, self.left_factor.data + i * ld, ld), 0)
            self.std_errors[i] = bread.unscaled_std_errors[i] * sqrt(self.variance_ratios[i])

    cdef bint is_least_squares_accurate(self, double condition, bint is_double_double,
                                        double term_squares) noexcept nogil:
        """Whether `std_errors` meet the accuracy guarantee, after `finalize` returned SANDWICH_DEFINED.

        The arguments describe the solve that gave `bread` and `coef`. `term_squares` is the sum of squares of the
        terms that cancel in the residuals.
        """
        cdef bint is_small = self.n_obs * self.n_params * self.n_params <= MAX_WORST_CASE_PRODUCTS
        self.tolerance = LEAST_SQUARES_TOLERANCE
        self.bread_error = BREAD_EPSILON * condition
        if is_double_double:
            self.bread_error = BREAD_EPSILON * max(sqrt(condition), min(condition, MAX_LEVERAGE_CANCELLATION))
        self.residual_error = RESIDUAL_EPSILON * sqrt(term_squares)
        if is_small and not is_double_double:
            self.residual_error *= sqrt(condition)
        return self.is_within_tolerance()

    cdef bint is_glm_accurate(self, double eta_change, double pearson) noexcept nogil:
        """Like `is_least_squares_accurate`, for a GLM whose Pearson statistic is `pearson`.

        `bread` precedes the final Newton step, which changed no row's eta by more than `eta_change`.
        """
        self.tolerance = GLM_TOLERANCE
        self.bread_error = eta_change + BREAD_EPSILON * estimate_condition(self.bread, self.n_params)
        self.residual_error = DISTANCE_PER_ETA_CHANGE * self.bread_error * sqrt(pearson / self.n_obs)
        return self.is_within_tolerance()

    cdef bint is_within_tolerance(self) noexcept nogil:
        """Estimate the relative error of each sqrt(r M r'), from the errors of M, of U and of the residuals."""
        cdef Py_ssize_t ld = self.left_factor.ld, i, j
        cdef double one_minus_leverage = 1 - self.max_leverage, trace = 0
        cdef double variance, rounding, coupling, value, error
        for j in range(self.n_params):
            trace += self.meat.data[j * self.meat.ld + j]
        for i in range(self.n_params):
            variance = self.variance_ratios[i]
            if not self.bread.unscaled_std_errors[i] > 0:
                continue
            if not (variance > 0 and one_minus_leverage > 0):
                return False
            rounding = coupling = 0
            for j in range(self.n_params):
                value = self.left_factor.data[i * ld + j]
                rounding += value * value * self.rounding_scales[j]
                value = self.product.data[i * ld + j] / variance
                coupling += value * value
            # An error E of the whitened information changes the variance by 2 r E M r' + r E M E r'.
            error = (
                (GRAM_EPSILON * rounding + self.bread_error * self.bread_error * trace) / (2 * variance)
                + self.bread_error * (sqrt(coupling) + self.max_leverage / one_minus_leverage)
                + self.residual_error / (one_minus_leverage * sqrt(variance))
            )
            if not error <= self.tolerance:
                return False
        return True
