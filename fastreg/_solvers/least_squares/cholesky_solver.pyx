"""Solve least squares in float64 where the error bound allows, and otherwise in double-double."""

cimport cython
from libc.math cimport INFINITY, fabs, isfinite
from libc.string cimport memcpy, memset

from fastreg._linalg.cholesky cimport (
    allocate_system_memory, describe_system, extract_dependencies, factor_system, get_inverse_factor, get_low_offset,
)
from fastreg._linalg.zero_fill cimport clear_system
from fastreg._engine.reductions cimport (
    INVALID, LOG_WEIGHT, MOMENTS, N_ACTIVE, PassRequest, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.arena cimport export_matrix, export_vector, get_pointer
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport CholeskySystem, Matrix, pad_length
from fastreg._simd.tolerances cimport (
    DEPENDENCY_ROW_TOLERANCE, ESTIMATE_STD_ERROR_TOLERANCE, FLOAT64_PIVOT_EPSILON_MULTIPLE, GRAM_EPSILON,
    MAX_SAFE_SQUARE, MIN_REFINEMENT_SQUARE, MIN_SAFE_SQUARE, VARIANCE_TOLERANCE,
)
from fastreg._solvers.least_squares.gram_accuracy cimport (
    has_accurate_deviance, has_accurate_estimates, has_severe_cancellation, sum_term_squares,
)

import numpy as np

from fastreg._model.solution import Solution

# Up to this many products, a double-double pass is too cheap for a float64 attempt to save time.
cdef double MAX_DIRECT_DOUBLE_DOUBLE_PRODUCTS = 1000
# `solve_small_ols` accepts problems of up to this many products.
cdef double MAX_SMALL_PRODUCTS = 1e7
# Up to this many products, it also repeats the pass in double-double when the error bound fails.
cdef double MAX_SMALL_DOUBLE_DOUBLE_PRODUCTS = 1e5
# Without targets the factor only detects aliasing and whitens, which needs 7 digits. Dividing epsilon by this
# relaxes VARIANCE_TOLERANCE accordingly.
cdef double TARGETLESS_EPSILON_DIVISOR = 50


def get_refinement_tolerances():
    """Return, by name, the constants of tolerances.pxd that iterative_refinement.py uses."""
    return {
        "VARIANCE_TOLERANCE": VARIANCE_TOLERANCE,
        "ESTIMATE_STD_ERROR_TOLERANCE": ESTIMATE_STD_ERROR_TOLERANCE,
        "DEPENDENCY_ROW_TOLERANCE": DEPENDENCY_ROW_TOLERANCE,
        "MIN_REFINEMENT_SQUARE": MIN_REFINEMENT_SQUARE,
    }


cdef LeastSquares allocate_least_squares(Py_ssize_t n_params, Py_ssize_t n_targets, bint is_batch,
                                         Arena arena) except *:
    cdef LeastSquares problem
    initialize_least_squares(&problem, n_params, n_targets, is_batch, arena)
    return problem


cdef int initialize_least_squares(LeastSquares* problem, Py_ssize_t n_params, Py_ssize_t n_targets, bint is_batch,
                                  Arena arena) except -1 nogil:
    """Allocate the system and the results. The caller sets `gram`, `shift`, `roundoff`, `n_obs` and the options."""
    cdef Py_ssize_t lanes = simd.lanes if is_batch else 1
    memset(problem, 0, sizeof(LeastSquares))
    problem.system = describe_system(n_params, n_targets, is_batch, True)
    allocate_system_memory(&problem.system, True, arena)
    problem.epsilon = GRAM_EPSILON
    problem.params = arena.allocate_doubles(lanes * ((n_params + 4) * n_targets + 2 * n_params + 4))
    problem.centered_intercept = problem.params + lanes * n_params * n_targets
    problem.residual_ss = problem.centered_intercept + lanes * n_targets
    problem.explained_ss = problem.residual_ss + lanes * n_targets
    problem.total_ss = problem.explained_ss + lanes * n_targets
    problem.intercept_factor_row = problem.total_ss + lanes * n_targets
    problem.unscaled_std_errors = problem.intercept_factor_row + lanes * n_params
    problem.rank = problem.unscaled_std_errors + lanes * n_params
    problem.condition = problem.rank + lanes
    problem.kept_within_tolerance = problem.condition + lanes
    problem.within_tolerance = problem.kept_within_tolerance + lanes
    return 0


cdef bint solve_least_squares(LeastSquares* problem, bint use_double_double, ExecutionContext context) noexcept nogil:
    """Factor `problem.gram` and fill the results. Return False if `context` was cancelled."""
    problem.system.matrix.low_offset = get_low_offset(&problem.system) if use_double_double else 0
    cdef double* noise = problem.system.noise
    cdef Py_ssize_t n_inflated = 0 if use_double_double or problem.system.is_batch else problem.system.size, j
    if not clear_system(&problem.system, context):
        return False
    simd.prepare_least_squares(problem)
    # Inflate the noise to drop a pivot that is only float64 rounding error, so that the other columns stay accurate.
    # `unscaled_std_errors` holds the original noise during the factorisation.
    for j in range(n_inflated):
        problem.unscaled_std_errors[j] = noise[j]
        noise[j] += FLOAT64_PIVOT_EPSILON_MULTIPLE * GRAM_EPSILON * problem.gram.data[j * problem.gram.ld + j]
    if not factor_system(&problem.system, context):
        return False
    memcpy(noise, problem.unscaled_std_errors, n_inflated * sizeof(double))
    simd.finish_least_squares(problem)
    return True


cdef inline object export_targets(const double* values, Py_ssize_t n_targets, bint is_scalar):
    if is_scalar:
        return values[0]
    return export_vector(values, n_targets)


@cython.final
cdef class LeastSquaresSolver:
    """A reusable solver for problems of one shape. With n_targets=0 it only factors [1, X] and detects aliasing."""

    def __cinit__(self, Py_ssize_t width, Py_ssize_t n_targets, bint intercept, double l2=0,
                  bint has_frequency_weights=False):
        self.arena = Arena.__new__(Arena)
        self.configure(width, n_targets, intercept, l2, has_frequency_weights)

    cdef int configure(self, Py_ssize_t width, Py_ssize_t n_targets, bint intercept, double l2,
                       bint has_frequency_weights) except -1 nogil:
        cdef Py_ssize_t ld = pad_length(1 + width + n_targets)
        initialize_least_squares(&self.problem, 1 + width, n_targets, False, self.arena)
        self.sums = self.arena.allocate_doubles(2 * get_sums_length(ld, True))
        self.has_frequency_weights = has_frequency_weights
        self.max_direct_double_double_products = MAX_DIRECT_DOUBLE_DOUBLE_PRODUCTS
        self.min_refinement_products = INFINITY
        self.problem.gram = view_sums(self.sums, ld, True).matrix
        self.problem.n_obs = &self.n_obs
        self.problem.intercept = intercept
        self.problem.l2 = l2
        # A source also writes the shift and the roundoff of a target that a solver with n_targets=0 ignores.
        self.max_source_columns = 1 + width + max(n_targets, 1)
        self.shift = self.arena.allocate_zeros(2 * self.max_source_columns)
        self.roundoff = self.shift + self.max_source_columns
        self.problem.shift = self.shift
        self.problem.roundoff = self.roundoff
        return 0

    cdef LeastSquaresStatus read_sums(self) noexcept nogil:
        """Read the row counts from `sums`, and validate the diagonal of the Gram matrix."""
        cdef SumsView sums = view_sums(self.sums, self.problem.gram.ld, True)
        cdef Py_ssize_t n_columns = self.problem.system.size + self.problem.system.n_rhs, j
        cdef double square
        self.n_rows = sums.totals[<int>N_ACTIVE]
        self.n_obs = sums.matrix.data[0] if self.has_frequency_weights else self.n_rows
        self.log_weight = sums.totals[<int>LOG_WEIGHT]
        self.invalid_column = 0
        if sums.maxima[<int>INVALID]:
            return INVALID_VALUES
        for j in range(n_columns):
            self.invalid_column = j
            square = sums.matrix.data[j * sums.matrix.ld + j]
            if not square < MAX_SAFE_SQUARE:
                return OUT_OF_RANGE if isfinite(square) else INVALID_VALUES
            if self.use_double_double and square < MIN_SAFE_SQUARE and sums.max_abs[j] > 0:
                return OUT_OF_RANGE
            # Integers that the dtype represents exactly have no rounding error.
            if self.use_double_double and not sums.max_fraction[j] and (
                (fabs(self.shift[j]) + sums.max_abs[j]) * self.roundoff[j] <= 1
            ):
                self.roundoff[j] = 0
        return SOLVED if self.n_rows else NO_ROWS

    cdef LeastSquaresStatus fit(self, RowSource source) noexcept nogil:
        cdef PassRequest request
        cdef LeastSquaresStatus status
        cdef double n_products
        memset(&request, 0, sizeof(PassRequest))
        request.kind = MOMENTS
        request.n_columns = self.problem.system.size + self.problem.system.n_rhs
        request.needs_matrix = True
        request.shift = self.shift
        if self.problem.intercept:
            source.find_center(True, self.shift)
        source.find_roundoff(self.roundoff)
        n_products = source.n_rows * <double>request.n_columns * (request.n_columns + 1) / 2
        self.use_double_double = 0 < n_products <= self.max_direct_double_double_products
        self.use_double_double |= self.needs_only_gram and 0 < source.n_rows < request.n_columns
        while True:
            request.use_double_double = self.use_double_double
            if not source.run(&request, self.sums):
                return CANCELED
            self.problem.epsilon = GRAM_EPSILON * max(source.rounding_growth, 1)
            if not self.problem.system.n_rhs:
                self.problem.epsilon /= TARGETLESS_EPSILON_DIVISOR
            status = self.read_sums()
            if status != SOLVED or (self.use_double_double and self.needs_only_gram):
                return status
            if not solve_least_squares(&self.problem, self.use_double_double, source.context):
                return CANCELED
            if self.use_double_double or self.problem.within_tolerance[0]:
                return SOLVED
            if source.n_rows * <double>request.n_columns * request.n_columns > self.min_refinement_products:
                return ERROR_BOUND_EXCEEDED
            self.use_double_double = True

    def run(self, RowSource source not None):
        """Sum the Gram matrix of `source`, solve, and return a LeastSquaresStatus."""
        cdef Py_ssize_t n_params = self.problem.system.size
        cdef LeastSquaresStatus status
        if 1 + source.width != n_params or n_params + source.n_targets > self.max_source_columns or (
            source.n_targets < self.problem.system.n_rhs
        ):
            raise ValueError(f"expected source.width={n_params - 1} and source.n_targets from "
                             f"{self.problem.system.n_rhs} to {self.max_source_columns - n_params}; "
                             f"got {source.width} and {source.n_targets}")
        with nogil:
            status = self.fit(source)
        source.context.check_status()
        return <int>status

    def export_gram(self):
        """Return (high_low, shift, roundoff) of the last run, where `high_low` has the full symmetric Gram matrix."""
        cdef Matrix gram = self.problem.gram
        cdef Py_ssize_t n_columns = self.problem.system.size + self.problem.system.n_rhs
        cdef Py_ssize_t part, i, j
        cdef double value
        high_low = np.zeros((2, n_columns, n_columns))
        cdef double* out = get_pointer(high_low)
        for part in range(2 if self.use_double_double else 1):
            for i in range(n_columns):
                for j in range(i + 1):
                    value = gram.data[part * gram.low_offset + i * gram.ld + j]
                    out[i * n_columns + j] = out[j * n_columns + i] = value
            out += n_columns * n_columns
        return high_low, export_vector(self.shift, n_columns), export_vector(self.roundoff, n_columns)

    def solve_from_gram(self, high_low, shift, roundoff, double n_rows, double log_weight,
                        ExecutionContext context not None):
        """Solve in double-double from the results of `export_gram`. With intercept=False, `shift` must be 0."""
        cdef Matrix gram = self.problem.gram
        cdef Py_ssize_t n_columns = self.problem.system.size + self.problem.system.n_rhs, i
        if np.shape(high_low) != (2, n_columns, n_columns) or len(shift) != n_columns or len(roundoff) != n_columns:
            raise ValueError(f"expected high_low.shape={(2, n_columns, n_columns)} and "
                             f"len(shift)=len(roundoff)={n_columns}; "
                             f"got {np.shape(high_low)}, {len(shift)} and {len(roundoff)}")
        high_low = np.ascontiguousarray(high_low, np.float64)
        cdef const double* rows = get_pointer(high_low)
        for i in range(n_columns):
            memcpy(gram.data + i * gram.ld, rows + i * n_columns, n_columns * sizeof(double))
            memcpy(gram.data + gram.low_offset + i * gram.ld, rows + (n_columns + i) * n_columns,
                   n_columns * sizeof(double))
            self.shift[i] = shift[i]
            self.roundoff[i] = roundoff[i]
        self.use_double_double = True
        self.n_rows = n_rows
        self.n_obs = gram.data[0] if self.has_frequency_weights else n_rows
        self.log_weight = log_weight
        if self.needs_only_gram:
            return
        with nogil:
            solve_least_squares(&self.problem, True, context)
        context.check_status()

    cpdef object get_solution(self, bint is_single_target):
        """Return the Solution without `degeneracy`. With n_targets=0, only the fields that depend on X are set."""
        cdef const LeastSquares* problem = &self.problem
        cdef Py_ssize_t n_params = problem.system.size, n_targets = problem.system.n_rhs
        cdef bint is_scalar = is_single_target and n_targets == 1
        if is_scalar:
            params = export_vector(problem.params, n_params)
        else:
            params = export_matrix(Matrix(problem.params, n_targets, 0), n_params, n_targets)
        solution = Solution.__new__(Solution)  # calling the class would first collect the keywords in a dict
        solution.__init__(
            params=params,
            centered_intercept=export_targets(problem.centered_intercept, n_targets, is_scalar),
            shift=export_vector(self.shift, n_params + n_targets),
            deviance=export_targets(problem.residual_ss, n_targets, is_scalar),
            null_deviance=export_targets(problem.total_ss, n_targets, is_scalar),
            explained_deviance=export_targets(problem.explained_ss, n_targets, is_scalar),
            rank=<Py_ssize_t>problem.rank[0],
            n_obs=self.n_obs,
            total_weight=problem.gram.data[0],
            log_weight=self.log_weight,
            inverse_cholesky_factor=export_matrix(get_inverse_factor(&problem.system), n_params, n_params),
            intercept_factor_row=export_vector(problem.intercept_factor_row, n_params),
            unscaled_std_errors=export_vector(problem.unscaled_std_errors, n_params),
            condition=problem.condition[0],
        )
        return solution

    cpdef double compute_term_squares(self, Py_ssize_t target):
        """Return the sum of squares of the terms that cancel in the residuals of `target`."""
        if not 0 <= target < self.problem.system.n_rhs:
            raise IndexError(f"target={target} is out of range for n_targets={self.problem.system.n_rhs}")
        return sum_term_squares(&self.problem, target, 0)

    cpdef bint needs_residual_pass(self):
        """Whether a residual sum of squares is too small for even a double-double Gram matrix to resolve."""
        cdef Py_ssize_t target
        for target in range(self.problem.system.n_rhs if self.use_double_double else 0):
            if has_severe_cancellation(&self.problem, target, 0):
                return True
        return False

    def has_accurate_deviance(self):
        """After a double-double solve, whether the deviance needs no residual pass. See gram_accuracy.pxd."""
        return has_accurate_deviance(&self.problem, 0)

    def has_accurate_estimates(self):
        """After a double-double solve, whether the estimates need no residual pass. See gram_accuracy.pxd."""
        return has_accurate_estimates(&self.problem, 0)

    def set_target_solution(self, Py_ssize_t target, params, double centered_intercept, double residual_ss):
        """Replace the results of `target` with refined ones."""
        cdef const LeastSquares* problem = &self.problem
        cdef Py_ssize_t n_params = problem.system.size, n_targets = problem.system.n_rhs, j
        if not 0 <= target < n_targets:
            raise IndexError(f"target={target} is out of range for n_targets={n_targets}")
        for j in range(n_params):
            problem.params[j * n_targets + target] = params[j]
        problem.centered_intercept[target] = centered_intercept
        problem.residual_ss[target] = residual_ss

    def set_dependency(self, Py_ssize_t column, dependency):
        """Replace the null vector of the dropped `column` with a refined one."""
        cdef const CholeskySystem* system = &self.problem.system
        cdef Py_ssize_t j
        if not 0 <= column < system.size or system.pivot[column]:
            raise IndexError(f"column={column} is not the index of a dropped column")
        for j in range(column):
            system.matrix.data[column * system.matrix.ld + j] = dependency[j]

    def export_double_double_factors(self):
        """Return U' and each target's coefficients on the columns x @ U, after a double-double solve.

        The first axis of both arrays selects the high or the low part.
        """
        cdef Matrix a = self.problem.system.matrix
        cdef Py_ssize_t n_params = self.problem.system.size, n_targets = self.problem.system.n_rhs
        cdef Matrix high = Matrix(a.data + n_params * a.ld, a.ld, 0), low = Matrix(high.data + a.low_offset, a.ld, 0)
        high_low = np.array([export_matrix(high, n_targets + n_params, n_params),
                             export_matrix(low, n_targets + n_params, n_params)])
        return high_low[:, n_targets:].transpose(0, 2, 1), high_low[:, :n_targets]

    def export_aliasing(self):
        """Return a mask of the dropped columns, the null vector of each, and the noise of every column."""
        cdef Py_ssize_t n_params = self.problem.system.size
        is_dropped = export_vector(self.problem.system.pivot, n_params) == 0
        noise = export_vector(self.problem.system.noise, n_params)
        return is_dropped, extract_dependencies(&self.problem.system), noise

    @property
    def kept_within_tolerance(self):
        """Whether the error bound holds for the columns that were not dropped."""
        return self.problem.kept_within_tolerance[0] != 0

    @property
    def epsilon(self):
        """The relative error of a float64 Gram matrix of the last run."""
        return self.problem.epsilon

    @property
    def gram_diagonal(self):
        cdef Py_ssize_t n_columns = self.problem.system.size + self.problem.system.n_rhs
        return export_matrix(Matrix(self.problem.gram.data, self.problem.gram.ld + 1, 0), n_columns, 1)[:, 0]

    @property
    def total_weight(self):
        return self.problem.gram.data[0]


def solve_small_ols(X, y, threads):
    """Fit a small problem with default options in one call, since Python calls would cost more than the fit.

    Return (solution, width, n_targets), or None if the problem needs the general path.
    """
    cdef Table table
    cdef LeastSquaresStatus status
    try:
        table = Table.__new__(Table, len(y), (X,), (y,))
    except (TypeError, ValueError):
        return None
    cdef Py_ssize_t width = table.view.width, n_targets = table.view.n_targets
    cdef double n_columns = width + n_targets
    if not n_targets or max(table.view.n_rows, n_columns) * n_columns * n_columns > MAX_SMALL_PRODUCTS:
        return None
    cdef TableSource source = TableSource.__new__(TableSource, table,
                                                  ExecutionContext.__new__(ExecutionContext, threads))
    cdef LeastSquaresSolver solver = LeastSquaresSolver.__new__(LeastSquaresSolver, width, n_targets, True)
    solver.min_refinement_products = MAX_SMALL_DOUBLE_DOUBLE_PRODUCTS
    with nogil:
        status = solver.fit(source)
    source.context.check_status()
    if status != SOLVED or solver.problem.rank[0] <= width or solver.needs_residual_pass():
        return None
    return solver.get_solution(y.ndim == 1), width, n_targets
