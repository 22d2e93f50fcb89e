"""The interface for running a pass over rows, and the mergeable sums that a pass returns."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy, memset

from fastreg._engine.reductions cimport (
    CLUSTER_SCORES, HIGH_DEVIANCE_GRAM, INFORMATION, NEWTON, NONSEPARATED_GRAM, PREDICT, RESPONSE_STATISTICS, SANDWICH,
    STANDARDIZE, THETA, count_maxima, get_sums_length,
)
from fastreg._engine.arena cimport export_matrix, export_vector, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport PAD, pad_length

import numpy as np

from fastreg._engine.cpu_dispatch import get_kernel_table
from fastreg._engine.pass_request import PassSpec


@cython.final
cdef class PassSums:
    """The result of a pass. Sums over disjoint rows merge into the sums over all of them."""

    def __cinit__(self, Py_ssize_t n_columns, bint has_matrix):
        self.n_columns = n_columns
        self.ld = pad_length(n_columns)
        self.sums_size = get_sums_length(self.ld, has_matrix)
        self.values = np.zeros((2, self.sums_size))
        self.start = get_pointer(self.values)

    def __reduce__(self):
        return PassSums, (self.n_columns, self.sums_size > get_sums_length(self.ld, False)), (self.values, self.output)

    def __setstate__(self, state):
        self.values[...], self.output = state

    def merge(self, PassSums other not None):
        """Add `other` to these sums. The caller must merge `output`, such as cluster scores."""
        if other.n_columns != self.n_columns or other.sums_size != self.sums_size:
            raise ValueError("cannot merge sums of different passes: (n_columns, sums_size) is "
                             f"{(self.n_columns, self.sums_size)} and {(other.n_columns, other.sums_size)}")
        merge_sums(self.start, other.start, other.start + self.sums_size, self.ld, self.sums_size)

    @property
    def maxima(self):
        return self.values[0, :PAD]

    @property
    def max_abs(self):
        return self.values[0, PAD:][:self.n_columns]

    @property
    def totals(self):
        return self.values[0, count_maxima(self.ld):][:PAD]

    @property
    def gradient(self):
        return self.values[0, count_maxima(self.ld) + PAD:][:self.n_columns]

    @property
    def squares(self):
        return self.values[0, count_maxima(self.ld) + PAD + self.ld:][:self.n_columns]

    @property
    def products(self):
        return self.values[0, count_maxima(self.ld) + PAD + 2 * self.ld:][:self.n_columns]

    @property
    def matrix(self):
        return self.get_matrix_part(False)

    def set_double_double_matrix(self, high_low):
        rows = self.values[:, get_sums_length(self.ld, False):].reshape(2, self.ld, self.ld)
        rows[:, :self.n_columns, :self.n_columns] = high_low

    def get_double_double_gradient(self):
        return self.values[:, count_maxima(self.ld) + PAD:][:, :self.n_columns]

    def get_double_double_matrix(self):
        return np.array([self.get_matrix_part(False), self.get_matrix_part(True)])

    def get_matrix_part(self, bint low):
        """Return the high part of the double-double matrix, or its low part if `low`."""
        if self.sums_size == get_sums_length(self.ld, False):
            raise ValueError("these sums have no matrix, because the pass had needs_matrix=False")
        cdef const double* lower = self.start + low * self.sums_size + get_sums_length(self.ld, False)
        cdef Py_ssize_t n_columns = self.n_columns, i, j
        matrix = np.empty((n_columns, n_columns))
        cdef double* out = get_pointer(matrix)
        for i in range(n_columns):
            for j in range(i + 1):
                out[i * n_columns + j] = out[j * n_columns + i] = lower[i * self.ld + j]
        return matrix


cdef void merge_sums(double* total, const double* high, const double* low, Py_ssize_t ld,
                     Py_ssize_t sums_size) noexcept nogil:
    cdef Py_ssize_t first = count_maxima(ld), i
    for i in range(first):
        total[i] = max(total[i], high[i])
    simd.add_double_double(total + first, total + sums_size + first, high + first, low + first if low else NULL,
                           sums_size - first)


cdef const double* read_vector(object values, Py_ssize_t n_columns, Arena arena) except NULL:
    """Return a padded copy of `values`: an array of length `n_columns`, or a float if that is 1."""
    cdef double* scalar
    if isinstance(values, float) and n_columns == 1:
        scalar = arena.allocate_zeros(PAD)
        scalar[0] = values
        return scalar
    if len(values) != n_columns:
        raise ValueError(f"expected a vector of length {n_columns}, got {len(values)}")
    return arena.copy_vector(values)


cdef Matrix read_matrix(object values, Py_ssize_t n_rows, Py_ssize_t n_columns, Arena arena) except *:
    """Copy `values`, of shape (n_rows, n_columns) or, in double-double, (2, n_rows, n_columns). None gives NULL."""
    if values is None:
        return Matrix(NULL, 0, 0)
    cdef Matrix high_low
    shape = values.shape
    if shape == (n_rows, n_columns):
        return arena.copy_matrix(values)
    if shape != (2, n_rows, n_columns):
        raise ValueError(f"expected a matrix of shape {(n_rows, n_columns)}, got {shape}")
    high_low = arena.copy_matrix(np.concatenate(values))
    return Matrix(high_low.data, high_low.ld, n_rows * high_low.ld)


cdef object export_optional_matrix(Matrix values, Py_ssize_t n_rows, Py_ssize_t n_columns):
    """Invert `read_matrix`."""
    if not values.data:
        return None
    high = export_matrix(values, n_rows, n_columns)
    if not values.low_offset:
        return high
    return np.array([high, export_matrix(Matrix(values.data + values.low_offset, values.ld, 0), n_rows, n_columns)])


cdef int check_multinomial_request(const PassRequest* request) except -1:
    cdef Py_ssize_t n_equations = request.n_classes - 1
    cdef Py_ssize_t min_vectors = 2 if request.kind == NONSEPARATED_GRAM else request.kind != RESPONSE_STATISTICS
    cdef bint selects_pairs = request.kind in (HIGH_DEVIANCE_GRAM, NONSEPARATED_GRAM)
    if (
        not (selects_pairs or request.kind in (RESPONSE_STATISTICS, NEWTON, SANDWICH, CLUSTER_SCORES))
        or (request.use_double_double and not selects_pairs) or n_equations < 1
        or request.n_leading < min_vectors * n_equations
        or request.n_leading % n_equations or request.n_directions % n_equations
    ):
        raise ValueError(f"a pass with kind={<int>request.kind}, n_leading={request.n_leading} and "
                         f"n_directions={request.n_directions} is not valid for n_classes={request.n_classes}")
    return 0


cdef PassRequest read_pass_spec(object pass_spec, RowSource source, Arena arena) except *:
    cdef PassRequest request
    cdef Py_ssize_t n_total_columns = 1 + source.width + source.n_targets
    memset(&request, 0, sizeof(PassRequest))
    request.kind = pass_spec.kind
    request.n_columns = pass_spec.n_columns
    request.needs_matrix = pass_spec.needs_matrix
    request.use_double_double = pass_spec.use_double_double
    request.needs_max_abs = pass_spec.needs_max_abs
    request.use_observed_hessian = pass_spec.use_observed_hessian
    request.has_frequency_weights = pass_spec.has_frequency_weights
    request.family.distribution, request.family.link, request.family.parameter = pass_spec.family
    request.target = pass_spec.target
    request.n_vectors = 0 if pass_spec.vectors is None else pass_spec.vectors.shape[pass_spec.vectors.ndim - 2]
    request.n_leading = request.n_vectors - pass_spec.n_directions
    request.n_directions = pass_spec.n_directions
    request.leverage_power = pass_spec.leverage_power
    request.whitens_scores = pass_spec.whitens_scores
    request.threshold = pass_spec.threshold
    request.use_float32_hessian = pass_spec.use_float32_hessian
    request.tile_step = pass_spec.tile_step
    request.n_classes = pass_spec.n_classes
    if request.n_classes:
        check_multinomial_request(&request)
    if request.kind == THETA:
        if not request.n_leading:
            raise ValueError("a THETA pass requires the coefficients as vectors")
        request.kernels = PyCapsule_GetPointer(get_kernel_table("theta_kernels"), "fastreg.theta_kernels")
    elif request.kind == CLUSTER_SCORES:
        request.kernels = PyCapsule_GetPointer(get_kernel_table("fixed_effect_kernels"), "fastreg.fixed_effect_kernels")
    if request.kind in (PREDICT, STANDARDIZE) or request.n_columns not in (1, 1 + source.width, n_total_columns):
        raise ValueError(f"a pass with kind={pass_spec.kind} and n_columns={request.n_columns} is not valid for a "
                         f"source of {n_total_columns} columns")
    if pass_spec.shift is not None:
        request.shift = read_vector(pass_spec.shift, n_total_columns, arena)
    request.vectors = read_matrix(pass_spec.vectors, request.n_vectors, request.n_columns, arena)
    request.basis = read_matrix(pass_spec.basis, request.n_columns, request.n_columns, arena)
    request.inverse_cholesky_factor = read_matrix(pass_spec.inverse_cholesky_factor, request.n_columns,
                                                  request.n_columns, arena)
    if request.whitens_scores and not request.inverse_cholesky_factor.data:
        raise ValueError("whitens_scores=True requires an inverse_cholesky_factor")
    if request.kind == INFORMATION or (request.use_double_double and request.kind in (SANDWICH, CLUSTER_SCORES)):
        if not (request.use_double_double and request.shift and request.n_leading == 3):
            raise ValueError(f"a double-double pass with kind={pass_spec.kind} requires shift and 3 leading vectors")
    elif request.use_double_double and request.basis.data:
        if not (request.shift and request.basis.low_offset and request.vectors.low_offset):
            raise ValueError("use_double_double with a basis requires shift, and the low parts of basis and vectors")
    return request


cdef object create_pass_spec(const PassRequest* request, Py_ssize_t n_total_columns):
    cdef Py_ssize_t n_columns = request.n_columns
    return PassSpec(
        kind=<int>request.kind,
        n_columns=n_columns,
        needs_matrix=request.needs_matrix,
        use_double_double=request.use_double_double,
        needs_max_abs=request.needs_max_abs,
        use_observed_hessian=request.use_observed_hessian,
        has_frequency_weights=request.has_frequency_weights,
        shift=export_vector(request.shift, n_total_columns) if request.shift else None,
        family=(<int>request.family.distribution, <int>request.family.link, request.family.parameter),
        target=request.target,
        vectors=export_optional_matrix(request.vectors, request.n_vectors, n_columns) if request.n_vectors else None,
        n_directions=request.n_directions,
        basis=export_optional_matrix(request.basis, n_columns, n_columns),
        inverse_cholesky_factor=export_optional_matrix(request.inverse_cholesky_factor, n_columns, n_columns),
        leverage_power=request.leverage_power,
        whitens_scores=request.whitens_scores,
        threshold=request.threshold,
        use_float32_hessian=request.use_float32_hessian,
        tile_step=max(request.tile_step, 1),
    )


cdef class RowSource:
    """The solvers' only access to the data. `run` returns False if the context was cancelled."""

    cdef bint run(self, const PassRequest* request, double* sums) noexcept nogil:
        """Fill `sums`, which must have space for the low parts too. They are defined only with use_double_double."""
        return False

    cdef bint find_center(self, bint subtract_offset, double* center) noexcept nogil:
        return False

    cdef void find_roundoff(self, double* roundoff) noexcept nogil:
        pass

    @property
    def n_resident_rows(self):
        """The number of rows if they are in memory, where a pass can read a subsample of them, and otherwise 0."""
        return self.n_rows

    def compute_center(self, bint subtract_offset=False):
        center = np.empty(1 + self.width + self.n_targets)
        self.find_center(subtract_offset, get_pointer(center))
        self.context.check_status()
        return center


@cython.final
cdef class CallbackRowSource(RowSource):
    """Rows in files or on Dask, or a view of another source. `callback` maps a PassSpec to PassSums.

    A view passes that source as `viewed_source`, and the factor by which its own `matrix_cost` is higher.
    """

    cdef object callback
    cdef Arena arena
    cdef const double* shift
    cdef const double* roundoff

    def __cinit__(self, callback, Py_ssize_t width, shift, roundoff, ExecutionContext context not None,
                  RowSource viewed_source=None, double relative_matrix_cost=1):
        self.callback = callback
        self.context = context
        self.width = width
        self.n_targets = len(shift) - 1 - width
        if self.n_targets < 0 or len(roundoff) != len(shift):
            raise ValueError(f"shift and roundoff need one entry per column of [1, X, y]; got width={width}, "
                             f"len(shift)={len(shift)} and len(roundoff)={len(roundoff)}")
        self.arena = Arena()
        self.shift = self.arena.copy_vector(shift)
        self.roundoff = self.arena.copy_vector(roundoff)
        # Reading the rows costs more than any arithmetic on them.
        self.matrix_cost = 1
        if viewed_source is not None:
            self.n_rows, self.matrix_cost = viewed_source.n_rows, relative_matrix_cost * viewed_source.matrix_cost

    def compute_sums(self, pass_spec):
        return self.callback(pass_spec)

    cdef bint run(self, const PassRequest* request, double* sums) noexcept nogil:
        with gil:
            try:
                copy_sums(self.callback(create_pass_spec(request, 1 + self.width + self.n_targets)), request, sums)
            except BaseException as error:
                self.context.record_error(error)
        return not self.context.cancel_flag[0]

    cdef bint find_center(self, bint subtract_offset, double* center) noexcept nogil:
        memcpy(center, self.shift, (1 + self.width + self.n_targets) * sizeof(double))
        return True

    cdef void find_roundoff(self, double* roundoff) noexcept nogil:
        memcpy(roundoff, self.roundoff, (1 + self.width + self.n_targets) * sizeof(double))


cdef int copy_sums(PassSums result, const PassRequest* request, double* sums) except -1:
    if result is None or result.sums_size != get_sums_length(pad_length(request.n_columns), request.needs_matrix):
        raise ValueError(f"the callback did not return the sums of a pass with n_columns={request.n_columns} and "
                         f"needs_matrix={request.needs_matrix}")
    memcpy(sums, result.start, 2 * result.sums_size * sizeof(double))
    return 0
