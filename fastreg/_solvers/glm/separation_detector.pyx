"""Detect separation, where some direction predicts a set of rows perfectly, from mergeable sums."""

cimport cython
from libc.math cimport INFINITY, copysign, fabs
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_matrix, export_vector
from fastreg._engine.model_config cimport ModelConfig, read_model_spec
from fastreg._engine.reductions cimport (
    COLUMN_MOMENTS, HIGH_DEVIANCE_GRAM, N_ACTIVE, NONSEPARATED_GRAM, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.row_source cimport read_matrix, read_vector
from fastreg._linalg.cholesky cimport allocate_system, factor_system, load_system
from fastreg._simd.interface cimport BINOMIAL, LOG, pad_length
from fastreg._solvers.least_squares.cholesky_solver cimport allocate_least_squares, solve_least_squares

cdef enum:
    N_LEADING_VECTORS = 2  # `coef` and `tested_direction`, which precede the directions in a pass

cdef extern from *:
    # In a float64 Gram matrix a null vector has a relative pivot near 1e-16. The basis keeps others above 1e-8.
    const double MAX_RELATIVE_NULL_PIVOT "1e-13"
    # In units of standard errors, an entry of a vector below this fraction of its largest entry is rounding error.
    const double MIN_RELATIVE_ENTRY "1e-7"


cdef inline bint are_equal(const double* a, const double* b, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(length):
        if a[j] != b[j]:
            return False
    return True


@cython.final
cdef class SeparationDetector:
    """A reusable workspace for problems with `n_params` columns of [1, X] and up to `max_directions` directions."""

    def __cinit__(self, spec, Py_ssize_t n_params, Py_ssize_t max_directions):
        cdef ModelConfig model = read_model_spec(spec)
        cdef Py_ssize_t ld = pad_length(n_params), n_vectors = N_LEADING_VECTORS + max_directions
        self.arena = Arena()
        self.n_params, self.ld, self.max_directions = n_params, ld, max_directions
        self.coef = self.arena.allocate_matrix(n_vectors, n_params).data
        self.tested_direction = self.coef + ld
        self.directions = Matrix(self.coef + N_LEADING_VECTORS * ld, ld, 0)
        self.unwhitened_vectors = self.arena.allocate_matrix(n_vectors, n_params)
        self.excluded = self.arena.allocate_zeros(ld)
        self.projected_step = self.arena.allocate_zeros(ld)
        self.null_vectors = Matrix(self.arena.allocate_doubles(n_params * ld), ld, 0)
        self.null_columns = <Py_ssize_t*>self.arena.allocate(n_params * sizeof(Py_ssize_t))
        self.sums = self.arena.allocate_doubles(2 * get_sums_length(ld, True))
        self.system = allocate_system(n_params, 0, False, False, self.arena)
        self.rank_problem = allocate_least_squares(n_params, 0, False, self.arena)
        self.rank_problem.gram = view_sums(self.sums, ld, True).matrix
        self.rank_problem.roundoff = self.arena.allocate_zeros(ld)
        self.rank_problem.intercept = model.intercept
        self.request.n_columns = n_params
        self.request.needs_matrix = True
        self.request.family = model.family
        self.request.vectors = Matrix(self.coef, ld, 0)
        self.request.n_leading = N_LEADING_VECTORS

    cdef bint add_direction(self, RowSource source, const double* step, double deviance_threshold) noexcept nogil:
        """Add any separating direction that `step` reveals to the state, and return whether there was one.

        The first candidate is `step` projected on the null space of the rows with a deviance above
        `deviance_threshold`, or `step` itself if that is negative. The next candidate is `step` projected on the null
        space of the rows that the last one does not move towards their outcome, until the null space is stable.
        """
        cdef Py_ssize_t n_bytes = self.n_params * sizeof(double), nullity, j
        cdef bint is_tested = deviance_threshold < 0
        if self.n_directions == self.max_directions:
            return False
        memcpy(self.tested_direction, step, n_bytes)
        self.request.threshold = deviance_threshold
        cdef NullSpace null_space = self.compute_null_space(source,
                                                            NONSEPARATED_GRAM if is_tested else HIGH_DEVIANCE_GRAM)
        while True:
            nullity = null_space.nullity
            if not nullity:
                return False
            self.project_on_null_space(step, nullity, self.projected_step)
            if not (is_tested and are_equal(self.projected_step, self.tested_direction, self.n_params)):
                memcpy(self.tested_direction, self.projected_step, n_bytes)
                null_space = self.compute_null_space(source, NONSEPARATED_GRAM)
                is_tested = True
            if null_space.n_rows == self.n_active_rows or null_space.nullity > nullity:
                return False
            if null_space.nullity == nullity:
                break
        memcpy(self.directions.data + self.n_directions * self.ld, self.projected_step, n_bytes)
        if not self.is_orthogonal_to_active_rows(source, null_space):
            return False
        self.project_on_null_space(self.coef, nullity, self.projected_step)
        for j in range(self.n_params):
            self.coef[j] -= self.projected_step[j]
        for j in range(nullity):
            self.excluded[self.null_columns[j]] = 1
        self.n_directions += 1
        self.n_null_vectors += nullity
        self.n_active_rows = null_space.n_rows
        return True

    cdef bint run_pass(self, RowSource source, ReductionKind kind, Py_ssize_t n_directions) noexcept nogil:
        self.request.kind = kind
        self.request.n_directions = n_directions
        self.request.n_vectors = N_LEADING_VECTORS + n_directions
        return source.run(&self.request, self.sums)

    cdef NullSpace compute_null_space(self, RowSource source, ReductionKind kind) noexcept nogil:
        """The null space of the rows that a pass of `kind` selects, or an empty one if the pass was cancelled."""
        cdef Matrix gram = view_sums(self.sums, self.ld, False).matrix, factor = self.system.matrix
        cdef NullSpace null_space = NullSpace(0, self.n_active_rows, True)
        cdef double* squares = self.system.noise
        cdef double* vector
        cdef double largest_square = 0
        cdef Py_ssize_t j
        if not self.run_pass(source, kind, self.n_directions):
            return null_space
        load_system(&self.system, gram)
        for j in range(self.n_params):
            if self.excluded[j]:
                factor.data[j * factor.ld + j] = -1  # the factorisation drops a column with a negative pivot
            else:
                largest_square = max(largest_square, gram.data[j * gram.ld + j])
        # A whitened column can cancel to rounding error on these rows, so the largest one sets the scale.
        for j in range(self.n_params):
            squares[j] = largest_square if self.request.basis.data else gram.data[j * gram.ld + j]
            squares[j] *= MAX_RELATIVE_NULL_PIVOT
        if not factor_system(&self.system, source.context):
            return null_space
        null_space.n_rows = view_sums(self.sums, self.ld, False).totals[<int>N_ACTIVE]
        for j in range(self.n_params):
            if self.system.pivot[j] or self.excluded[j]:
                continue
            vector = self.null_vectors.data + (self.n_null_vectors + null_space.nullity) * self.ld
            memset(vector, 0, self.ld * sizeof(double))
            memcpy(vector, factor.data + j * factor.ld, j * sizeof(double))
            vector[j] = 1
            self.null_columns[null_space.nullity] = j
            null_space.nullity += 1
            null_space.has_only_zero_columns &= not squares[j]
        return null_space

    cdef void project_on_null_space(self, const double* vector, Py_ssize_t nullity, double* out) noexcept nogil:
        """Write the vector of the latest null space that equals `vector` in each dependent column."""
        cdef const double* null_vector
        cdef Py_ssize_t i, j
        memset(out, 0, self.n_params * sizeof(double))
        for i in range(nullity):
            null_vector = self.null_vectors.data + (self.n_null_vectors + i) * self.ld
            for j in range(self.null_columns[i] + 1):
                out[j] += vector[self.null_columns[i]] * null_vector[j]

    cdef bint is_orthogonal_to_active_rows(self, RowSource source, NullSpace null_space) noexcept nogil:
        """Whether the candidate after `directions` changes the eta of no active row, within the aliasing tolerance.

        A float64 Gram matrix cannot distinguish a null direction from one along an outlier, which changes eta by
        1e-7 of its terms. So unless all dependent columns are zero on the active rows, use double-double.
        """
        cdef const double* candidate = self.directions.data + self.n_directions * self.ld
        cdef Py_ssize_t n_kept = -null_space.nullity, n_other_entries = 0, j
        for j in range(self.n_params):
            n_kept += not self.excluded[j]
            n_other_entries += candidate[j] != 0
        for j in range(null_space.nullity):
            n_other_entries -= candidate[self.null_columns[j]] != 0
        if null_space.has_only_zero_columns and not n_other_entries:
            return True
        memset(self.tested_direction, 0, self.n_params * sizeof(double))
        if not self.run_pass(source, NONSEPARATED_GRAM, self.n_directions + 1):
            return False
        if view_sums(self.sums, self.ld, False).totals[<int>N_ACTIVE] != null_space.n_rows:
            return False
        return null_space.has_only_zero_columns or self.compute_active_rank(source, null_space.n_rows) <= n_kept

    cdef double compute_active_rank(self, RowSource source, double n_rows) noexcept nogil:
        """The rank of the unwhitened rows that the last pass selected, in double-double. INFINITY if cancelled."""
        cdef PassRequest request = self.request
        cdef Matrix basis = request.basis
        cdef const double* direction
        cdef double* unwhitened
        cdef Py_ssize_t k, i, j
        for k in range(request.n_directions):
            direction = self.directions.data + k * self.ld
            unwhitened = self.unwhitened_vectors.data + (N_LEADING_VECTORS + k) * self.ld
            for j in range(self.n_params):
                unwhitened[j] = 0 if basis.data else direction[j]
            for i in range(self.n_params if basis.data else 0):
                for j in range(i + 1):
                    unwhitened[j] += direction[i] * basis.data[i * basis.ld + j]
        request.vectors = self.unwhitened_vectors
        request.basis = Matrix(NULL, 0, 0)
        request.use_double_double = True
        self.rank_problem.shift = request.shift
        self.rank_problem.n_obs = &n_rows
        if source.run(&request, self.sums) and solve_least_squares(&self.rank_problem, True, source.context):
            return self.rank_problem.rank[0]
        return INFINITY

    def run(self, RowSource source not None, coordinates, step, double n_active_rows, deviance_threshold):
        """Run `add_direction` from the Reparameterization `coordinates`. `deviance_threshold` may be None.

        Return None, or the new direction, coefficients, excluded columns and null vectors.
        """
        cdef Py_ssize_t n_params = self.n_params, n_directions = len(coordinates.directions)
        if 1 + source.width != n_params or source.n_targets != 1 or n_directions >= self.max_directions:
            raise ValueError(f"expected source.width={n_params - 1}, source.n_targets=1 and fewer than "
                             f"{self.max_directions} directions; got {source.width}, {source.n_targets} and "
                             f"{n_directions}")
        cdef const double* step_values = read_vector(step, n_params, self.arena)
        cdef double threshold = NO_DEVIANCE_THRESHOLD if deviance_threshold is None else deviance_threshold
        cdef bint is_found
        self.request.shift = read_vector(coordinates.shift, n_params + 1, self.arena)
        self.request.basis = read_matrix(coordinates.basis, n_params, n_params, self.arena)
        memcpy(self.coef, read_vector(coordinates.coef, n_params, self.arena), self.ld * sizeof(double))
        memcpy(self.excluded, read_vector(coordinates.excluded, n_params, self.arena), self.ld * sizeof(double))
        memcpy(self.directions.data, read_matrix(coordinates.directions, n_directions, n_params, self.arena).data,
               n_directions * self.ld * sizeof(double))
        self.n_directions, self.n_null_vectors, self.n_active_rows = n_directions, 0, n_active_rows
        with nogil:
            is_found = self.add_direction(source, step_values, threshold)
        source.context.check_status()
        if not is_found:
            return None
        return (export_vector(self.directions.data + n_directions * self.ld, n_params),
                export_vector(self.coef, n_params), export_vector(self.excluded, n_params) != 0,
                export_matrix(self.null_vectors, self.n_null_vectors, n_params))


cdef double* allocate_column_sums(Py_ssize_t width, Arena arena) except NULL:
    """Allocate the `column_sums` of `guess_direction`."""
    return arena.allocate_doubles(2 * get_sums_length(pad_length(width + 2), False))


cdef bint guess_direction(RowSource source, FamilyConfig family, double* column_sums, double* direction) noexcept nogil:
    """Write a direction on the raw columns that moves the rows of each single-outcome column towards that outcome.

    Return whether there is such a column. Rare levels are the usual cause of separation, and Newton's method needs
    many passes to detect them. The caller must verify the direction, since terms of both signs can cancel in the sums.
    """
    cdef SumsView sums = view_sums(column_sums, pad_length(source.width + 2), False)
    cdef bint has_upper_bound = family.distribution == BINOMIAL and family.link != LOG, is_found = False
    cdef PassRequest request
    cdef Py_ssize_t j
    cdef int sign
    memset(&request, 0, sizeof(PassRequest))
    request.kind = COLUMN_MOMENTS
    request.n_columns = source.width + 2
    memset(direction, 0, (1 + source.width) * sizeof(double))
    if not source.run(&request, column_sums):
        return False
    for j in range(1, 1 + source.width):
        sign = -1 if sums.products[j] == 0 else has_upper_bound and sums.products[j] == sums.gradient[j]
        if sign and sums.gradient[j] and 0 < sums.squares[j] < INFINITY:
            direction[j] = sign * sums.gradient[j] / sums.squares[j]
            is_found = True
    return is_found


def guess_separating_direction(RowSource source not None, spec):
    """Return the direction of `guess_direction`, or None."""
    if source.n_targets != 1:
        raise ValueError(f"expected source.n_targets=1, got {source.n_targets}")
    cdef Arena arena = Arena()
    cdef FamilyConfig family = read_model_spec(spec).family
    cdef double* column_sums = allocate_column_sums(source.width, arena)
    cdef double* direction = arena.allocate_doubles(1 + source.width)
    cdef bint is_found
    with nogil:
        is_found = guess_direction(source, family, column_sums, direction)
    source.context.check_status()
    return export_vector(direction, 1 + source.width) if is_found else None


cdef void mark_significant_entries(const double* vector, const double* shift, const double* unscaled_std_errors,
                                   Py_ssize_t n_params, bint adds_limits, double* limits) noexcept nogil:
    """Update `limits` where the raw form of `vector` is not rounding error.

    If `adds_limits`, set the limit to +inf. Otherwise give an existing limit the sign of the entry.
    """
    cdef double raw_intercept = vector[0], largest = 0, value
    cdef Py_ssize_t j
    for j in range(1, n_params):
        raw_intercept -= shift[j] * vector[j]
    for j in range(n_params):
        if unscaled_std_errors[j] > 0:
            largest = max(largest, fabs(vector[j] if j else raw_intercept) / unscaled_std_errors[j])
    for j in range(n_params):
        value = vector[j] if j else raw_intercept
        if unscaled_std_errors[j] > 0 and fabs(value) / unscaled_std_errors[j] > MIN_RELATIVE_ENTRY * largest:
            if adds_limits:
                limits[j] = INFINITY
            elif limits[j]:
                limits[j] = copysign(INFINITY, value)


cdef void find_infinite_limits(Matrix directions, Py_ssize_t n_directions, Matrix null_vectors,
                               Py_ssize_t n_null_vectors, const double* shift, const double* unscaled_std_errors,
                               Py_ssize_t n_params, double* limits) noexcept nogil:
    """Write +inf or -inf for each raw parameter that the active rows do not determine, and 0 for the others.

    The vectors refer to the shifted columns. The first direction that changes a parameter sets its sign, which is
    arbitrary if none does.
    """
    cdef Py_ssize_t i
    memset(limits, 0, n_params * sizeof(double))
    for i in range(n_null_vectors):
        mark_significant_entries(null_vectors.data + i * null_vectors.ld, shift, unscaled_std_errors, n_params, True,
                                 limits)
    for i in range(n_directions - 1, -1, -1):
        mark_significant_entries(directions.data + i * directions.ld, shift, unscaled_std_errors, n_params, False,
                                 limits)


def compute_infinite_limits(directions, null_vectors, shift, unscaled_std_errors):
    """Return the limits of `find_infinite_limits`. `shift` covers [1, X, y]."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_params = len(unscaled_std_errors), n_directions = len(directions)
    cdef Py_ssize_t n_null_vectors = len(null_vectors)
    cdef double* limits = arena.allocate_doubles(n_params)
    find_infinite_limits(read_matrix(directions, n_directions, n_params, arena), n_directions,
                         read_matrix(null_vectors, n_null_vectors, n_params, arena), n_null_vectors,
                         read_vector(shift, n_params + 1, arena), arena.copy_vector(unscaled_std_errors), n_params,
                         limits)
    return export_vector(limits, n_params)
