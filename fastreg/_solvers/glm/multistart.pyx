"""The search for the highest maximum of a likelihood that is not concave, by Newton's method from several starts.

The starts lie around the null model and around the best fit so far, in fixed pseudo-random directions of the columns
whitened by a triangular factor. The linear predictors at the starts therefore depend neither on the order of the rows
nor on the units, the shift or any triangular basis of the columns, so all callers search the same points.
"""

cimport cython
from libc.math cimport fabs, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_vector
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport apply_link, is_probability_link
from fastreg._engine.reductions cimport LARGEST_LEVERAGE, view_sums
from fastreg._simd.interface cimport (
    BINOMIAL, GAMMA, GAUSSIAN, IDENTITY, INVERSE, INVERSE_GAUSSIAN, INVERSE_SQUARED, LOG, NEGATIVE_BINOMIAL, POISSON,
    FamilyConfig, Matrix,
)
from fastreg._solvers.glm.newton cimport CONVERGED, INTERRUPTED, INVALID_START, STANDARD_ERRORS, create_newton

cdef enum:
    # The search ends after this many successive directions without improvement, each tried with both signs. Firth's
    # penalty is weak, so its few maxima have wide basins.
    DIRECTIONS_PER_PARAM = 8
    FIRTH_DIRECTIONS_PER_PARAM = 3
    MAX_DIRECTIONS = 48
    # Runs towards a boundary take hundreds of passes each, so a best point that is no maximum gets fewer directions.
    MAX_UNCONVERGED_DIRECTIONS = 4
    MAX_IMPROVEMENTS = 8  # ends a search whose objective decreases without a minimum
    N_RADII = 4  # successive directions cycle through MIN_RADIUS times the powers of 2
    MAX_START_ITERATIONS = 40  # enough to return from the largest radius at one unit of eta per step
    MAX_RADIUS_HALVINGS = 8  # for a start outside the family's range

cdef extern from *:
    const double MIN_RADIUS "1.5"  # nearer starts almost always return to the same maximum
    const double START_TOLERANCE "1e-3"  # gives the objective to about its square, which is enough to rank maxima
    const double FIRTH_START_TOLERANCE "0.3"  # Newton applies a far smaller fraction of model.tol to Firth's steps
    const double MIN_RELATIVE_IMPROVEMENT "1e-9"  # a smaller decrease of the objective is a tie, which the first wins
    # Firth's objective is concave wherever no row's eta has a larger variance. Among 8,500 random small samples, each
    # of the 500 with a higher maximum elsewhere had a variance above 5.
    const double MAX_CONCAVE_ETA_VARIANCE "2.0"
    # Knuth's linear congruential generator modulo 2^64.
    const uint64_t RANDOM_MULTIPLIER "6364136223846793005ULL"
    const uint64_t RANDOM_INCREMENT "1442695040888963407ULL"


cdef bint is_concave(FamilyConfig family) noexcept nogil:
    """Whether the log-likelihood of a row is concave in eta for every valid y."""
    cdef double power = family.parameter  # of the variance function
    if family.distribution == BINOMIAL:
        return family.link != INVERSE and family.link != INVERSE_SQUARED
    if family.distribution == NEGATIVE_BINOMIAL:
        return family.link == LOG
    if family.distribution == GAUSSIAN:
        power = 0
    elif family.distribution == POISSON:
        power = 1
    elif family.distribution == GAMMA:
        power = 2
    elif family.distribution == INVERSE_GAUSSIAN:
        power = 3
    # The log-likelihood is y mu^(1 - power) / (1 - power) - mu^(2 - power) / (2 - power). Both terms must be concave.
    return ((family.link == IDENTITY and power <= 1) or (family.link == LOG and 1 <= power <= 2)
            or (family.link == INVERSE and 2 <= power <= 3) or (family.link == INVERSE_SQUARED and 3 <= power <= 4))


def has_concave_likelihood(family_code):
    cdef FamilyConfig family
    family.distribution, family.link, family.parameter = family_code
    return is_concave(family)


cdef bint needs_multistart_search(const ModelConfig* model, Py_ssize_t n_params) noexcept nogil:
    """False if the objective has one maximum, or too many parameters for a search."""
    return (model.firth or not is_concave(model.family)) and n_params <= MAX_SEARCH_PARAMS


cdef MultistartSearch create_multistart_search(ModelConfig model, Py_ssize_t n_params, Arena arena):
    """Return None if no search is needed."""
    if not needs_multistart_search(&model, n_params):
        return None
    cdef MultistartSearch search = MultistartSearch.__new__(MultistartSearch)
    search.newton = create_newton(arena)
    search.configure(model, n_params, arena)
    return search


cdef inline double get_intercept_column(Newton newton) noexcept nogil:
    """The value of the constant column in the basis of `newton`."""
    return newton.request.basis.data[0] if newton.request.basis.data else 1


cdef inline bint is_well_determined_firth_fit(Newton fit) noexcept nogil:
    """The last pass of a Firth fit that converged is the one for its score, which measures the variance of each eta."""
    return (fit.model.firth and fit.status == CONVERGED
            and view_sums(fit.sums, fit.ld, False).maxima[<int>LARGEST_LEVERAGE] <= MAX_CONCAVE_ETA_VARIANCE)


@cython.final
cdef class MultistartSearch:
    """Reusable for any number of problems. `fit` is a Newton that has finished, and `n_rows` counts the active rows."""

    cdef int configure(self, ModelConfig model, Py_ssize_t n_params, Arena arena) except -1 nogil:
        model.tol = FIRTH_START_TOLERANCE if model.firth else START_TOLERANCE
        model.max_iter = MAX_START_ITERATIONS
        self.newton.configure_cholesky(model, n_params, arena)
        cdef Py_ssize_t ld = self.newton.ld
        self.direction = arena.allocate_zeros(2 * ld)
        self.null_region = SamplingRegion(arena.allocate_zeros(ld), arena.allocate_zeros(n_params * ld), False)
        self.best_region = SamplingRegion(arena.allocate_zeros(ld), arena.allocate_zeros(n_params * ld), False)
        return 0

    cdef Status improve_fit(self, Newton fit, RowSource source, double n_rows, double null_intercept,
                            double mean_outcome) noexcept nogil:
        """Run `fit` again from a better start if there is one, and return its status."""
        if self.find_better_start(fit, source, n_rows, null_intercept, mean_outcome):
            memcpy(fit.trial, self.best_region.center, fit.n_params * sizeof(double))
            fit.reset_state(STANDARD_ERRORS, 1, 1)
            fit.run_iterations(source)
        return INTERRUPTED if source.context.cancel_flag[0] else fit.status

    cdef bint find_better_start(self, Newton fit, RowSource source, double n_rows, double null_intercept,
                                double mean_outcome) noexcept nogil:
        """Whether some run reaches a lower objective than `fit`. If so, `best_region.center` is where it ended."""
        cdef Py_ssize_t n_free_params = 0, n_drawn = 0, n_failures = 0, n_improvements = 0, n_unconverged = 0, j
        cdef const SamplingRegion* region
        cdef double radius
        if n_rows > MAX_SEARCH_ROWS or fit.request.n_directions or is_well_determined_firth_fit(fit):
            return False
        self.newton.request.shift = fit.request.shift
        self.newton.request.basis = fit.request.basis
        self.newton.roundoff = fit.roundoff
        self.newton.model.penalty = fit.model.penalty
        for j in range(fit.n_params):
            self.newton.excluded[j] = fit.excluded[j]
            n_free_params += not fit.excluded[j]
        # Under a power link, eta has the units of a power of y.
        self.eta_scale = 1
        if fit.model.family.link != LOG and not is_probability_link(fit.model.family.link):
            self.eta_scale = fabs(apply_link(fit.model.family.link, mean_outcome))
        self.random_state = 0
        self.record_best(fit)
        self.measure_null_region(source, null_intercept)

        cdef Py_ssize_t max_failures = min(
            n_free_params * (FIRTH_DIRECTIONS_PER_PARAM if fit.model.firth else DIRECTIONS_PER_PARAM),
            <Py_ssize_t>MAX_DIRECTIONS,
        )
        while n_failures < max_failures and n_improvements < MAX_IMPROVEMENTS and not source.context.cancel_flag[0]:
            if not self.best_region.is_defined and n_unconverged == MAX_UNCONVERGED_DIRECTIONS:
                break
            n_unconverged += not self.best_region.is_defined
            # An odd period, so that each region meets every radius.
            region = &self.null_region if n_drawn % 3 == 2 else &self.best_region
            if not region.is_defined:
                region = &self.null_region if self.null_region.is_defined else &self.best_region
            if not region.is_defined:
                break
            radius = MIN_RADIUS * (1 << n_drawn % N_RADII)
            self.draw_direction(region)
            n_drawn += 1
            n_failures += 1
            if (self.run_from_start(source, region.center, radius)
                    or self.run_from_start(source, region.center, -radius)):
                n_failures = 0
                n_improvements += 1
        return n_improvements > 0

    cdef void measure_null_region(self, RowSource source, double null_intercept) noexcept nogil:
        memset(self.newton.trial, 0, self.newton.ld * sizeof(double))
        self.newton.trial[0] = self.null_region.center[0] = null_intercept / get_intercept_column(self.newton)
        self.newton.reset_state(STANDARD_ERRORS, 1, 1)
        self.newton.request.use_observed_hessian = self.newton.request.use_float32_hessian = False
        self.null_region.is_defined = source.run(&self.newton.request, self.newton.sums) and self.newton.factor_hessian(
            view_sums(self.newton.sums, self.newton.ld, False), source.context
        )
        self.set_region_factor(&self.null_region, self.newton)

    cdef void set_region_factor(self, SamplingRegion* region, Newton newton) noexcept nogil:
        cdef Matrix inverse_factor = newton.get_inverse_factor()
        cdef double scale = self.eta_scale * sqrt(newton.total_curvature) / get_intercept_column(newton)
        cdef Py_ssize_t i, j
        for i in range(newton.n_params if region.is_defined else 0):
            for j in range(i, newton.n_params):
                region.factor[i * newton.ld + j] = scale * inverse_factor.data[i * inverse_factor.ld + j]

    cdef void record_best(self, Newton newton) noexcept nogil:
        self.best_objective = newton.objective - MIN_RELATIVE_IMPROVEMENT * (fabs(newton.objective) + newton.deviance)
        memcpy(self.best_region.center, newton.params, newton.n_params * sizeof(double))
        self.best_region.is_defined = newton.status == CONVERGED
        self.set_region_factor(&self.best_region, newton)

    cdef void draw_direction(self, const SamplingRegion* region) noexcept nogil:
        """Set `direction` to region.factor @ z, for the next pseudo-random unit vector z."""
        cdef Py_ssize_t ld = self.newton.ld, j
        cdef double* z = self.direction + ld
        for j in range(self.newton.n_params):
            z[j] = 0
            if not self.newton.excluded[j]:
                self.random_state = RANDOM_MULTIPLIER * self.random_state + RANDOM_INCREMENT
                z[j] = self.random_state / 2.0 ** 64 - 0.5
        cdef double norm = sqrt(simd.dot(z, z, ld))
        for j in range(self.newton.n_params):
            self.direction[j] = simd.dot(region.factor + j * ld, z, ld) / norm

    cdef bint run_from_start(self, RowSource source, const double* center, double radius) noexcept nogil:
        """Iterate from center + radius * direction. Record the result and return True if it is the best so far.

        A run that does not converge counts too: its objective proves that the best maximum is not the global one.
        """
        cdef Py_ssize_t j
        for _ in range(MAX_RADIUS_HALVINGS):
            for j in range(self.newton.n_params):
                self.newton.trial[j] = center[j] + radius * self.direction[j]
            self.newton.reset_state(STANDARD_ERRORS, 1, 1)
            self.newton.run_iterations(source)
            # Where Firth's information is singular its objective is infinite, so the start is invalid too.
            if self.newton.status != INVALID_START and (self.newton.has_taken_step or not self.newton.model.firth):
                break
            radius /= 2
        else:
            return False
        if not self.newton.objective < self.best_objective:
            return False
        self.record_best(self.newton)
        return True


def find_better_start(Newton fit not None, RowSource source not None, null_model):
    """Return coefficients, in the basis of `fit`, at which the objective is lower than at its result, or None."""
    cdef MultistartSearch search = create_multistart_search(fit.model, fit.n_params, Arena())
    cdef double n_rows = null_model.n_rows, intercept = null_model.intercept, mean_outcome = null_model.mean_outcome
    cdef bint is_found
    if search is None:
        return None
    with nogil:
        is_found = search.find_better_start(fit, source, n_rows, intercept, mean_outcome)
    source.context.check_status()
    return export_vector(search.best_region.center, fit.n_params) if is_found else None
