"""The passes of `fastreg.kernels`, over unshifted columns. Each is one call, since Python would dominate small ones."""

from libc.math cimport isfinite
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.reductions cimport (
    DEVIANCE, INVALID, MOMENTS, NEWTON, OFFSET, RESPONSE_STATISTICS, PassRequest, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport GAUSSIAN, IDENTITY, Matrix, pad_length

import numpy as np

cdef object ndarray = np.ndarray, empty = np.empty

cdef enum:
    MIRROR_ROWS = 32  # mirrored together, so that each cache line of the upper triangle is written once


cdef inline bint is_plain_vector(object values) except -1:
    return values is None or (type(values) is ndarray and values.ndim == 1)


def view_plain_arrays(X, y, weights, offset):
    """Return the Table of NumPy arrays of ordinary shapes and dtypes, or None if they need the full validation."""
    cdef Table table
    if not (type(X) is ndarray and is_plain_vector(y) and is_plain_vector(weights) and is_plain_vector(offset)):
        return None
    try:
        table = Table.__new__(Table, len(X), (X,), () if y is None else (y,), weights, offset)
    except (TypeError, ValueError):
        return None
    return table if table.view.n_rows and 0 < table.view.width <= MAX_PLAIN_WIDTH else None


cdef TableSource create_source(Table table, object threads):
    return TableSource.__new__(TableSource, table, ExecutionContext.__new__(ExecutionContext, threads))


cdef SumsView run_pass(TableSource source, const PassRequest* request, Arena arena) except *:
    cdef Py_ssize_t ld = pad_length(request.n_columns)
    cdef double* sums = arena.allocate_doubles(2 * get_sums_length(ld, request.needs_matrix))
    with nogil:
        source.run(request, sums)
    source.context.check_status()
    return view_sums(sums, ld, False)


cdef void write_symmetric(Matrix lower, Py_ssize_t width, double* out) noexcept nogil:
    """Write the symmetric block of X, from the lower triangle for [1, X]."""
    cdef const double* rows = lower.data + lower.ld + 1
    cdef Py_ssize_t first, last, i, j
    for first from 0 <= first < width by MIRROR_ROWS:
        last = min(first + MIRROR_ROWS, width)
        for i in range(first, last):
            memcpy(out + i * width, rows + i * lower.ld, (i + 1) * sizeof(double))
        for j in range(last):
            for i in range(max(first, j + 1), last):
                out[j * width + i] = rows[i * lower.ld + j]


cdef Py_ssize_t sum_raw_gram(TableSource source, Arena arena, double* matrix, double* cross_products) except -2 nogil:
    """Write X'WX and X'Wy and return -1, or return the index in [1, X, y] of the first column with invalid sums."""
    cdef Py_ssize_t width = source.width, n_targets = source.n_targets, ld = pad_length(1 + width + n_targets), j, k
    cdef double* start = arena.allocate_doubles(2 * get_sums_length(ld, True))
    cdef SumsView sums = view_sums(start, ld, False)
    cdef PassRequest request
    memset(&request, 0, sizeof(PassRequest))
    request.kind = MOMENTS
    request.n_columns = 1 + width + n_targets
    request.needs_matrix = True
    request.shift = arena.allocate_zeros(request.n_columns)
    if not source.run(&request, start):
        return 0
    for j in range(request.n_columns):
        if sums.maxima[<int>INVALID] or not isfinite(sums.matrix.data[j * ld + j]):
            return j
    for j in range(width):
        for k in range(n_targets):
            cross_products[j * n_targets + k] = sums.matrix.data[(1 + width + k) * ld + 1 + j]
    write_symmetric(sums.matrix, width, matrix)
    return -1


def compute_raw_gram(Table table not None, bint is_single_target, threads):
    """Return (X'WX, X'Wy), or the index in [1, X, y] of the first column whose sums are invalid."""
    cdef Arena arena = Arena.__new__(Arena)
    cdef TableSource source = create_source(table, threads)
    cdef Py_ssize_t width = source.width, n_targets = source.n_targets, invalid_column
    matrix = empty((width, width))
    cross_products = empty(width) if is_single_target and n_targets == 1 else empty((width, n_targets))
    cdef double* matrix_start = get_pointer(matrix)
    cdef double* cross_products_start = get_pointer(cross_products)
    with nogil:
        invalid_column = sum_raw_gram(source, arena, matrix_start, cross_products_start)
    source.context.check_status()
    return (matrix, cross_products) if invalid_column < 0 else invalid_column


def compute_raw_derivatives(Table table not None, tuple family, params, bint needs_matrix, threads):
    """Return the gradient of deviance / 2 and its expected Hessian, or None if a value or a sum is invalid."""
    cdef Arena arena = Arena.__new__(Arena)
    cdef Py_ssize_t width = table.view.width, ld = pad_length(1 + width), j
    cdef TableSource source = create_source(table, threads)
    cdef PassRequest request
    cdef SumsView sums
    if len(params) != width or table.view.n_targets != 1:
        raise ValueError(f"expected len(params)={width} and one target; got {len(params)} and {table.view.n_targets}")
    memset(&request, 0, sizeof(PassRequest))
    request.family.distribution, request.family.link, request.family.parameter = family
    # In least squares every finite outcome is valid, and a non-finite outcome or offset reaches the deviance.
    if request.family.distribution != GAUSSIAN or request.family.link != IDENTITY:
        request.kind = RESPONSE_STATISTICS
        request.n_columns = 1
        sums = run_pass(source, &request, arena)
        if sums.maxima[<int>INVALID] or not isfinite(sums.totals[<int>OFFSET]):
            return None
    request.kind = NEWTON
    request.n_columns = 1 + width
    request.needs_matrix = needs_matrix
    request.shift = arena.allocate_zeros(ld + 1)
    request.vectors = Matrix(arena.allocate_zeros(ld), ld, 0)
    request.n_vectors = request.n_leading = 1
    memcpy(request.vectors.data + 1, arena.copy_vector(params), width * sizeof(double))
    sums = run_pass(source, &request, arena)
    gradient = empty(width)
    cdef double* out = get_pointer(gradient)
    cdef bint is_valid = isfinite(sums.totals[<int>DEVIANCE]) and not sums.maxima[<int>INVALID]
    for j in range(1, 1 + width):
        out[j - 1] = -sums.gradient[j]
        if not (isfinite(out[j - 1]) and isfinite(request.vectors.data[j])):
            is_valid = False
        if needs_matrix and not isfinite(sums.matrix.data[j * ld + j]):
            is_valid = False
    if not is_valid:
        return None
    if not needs_matrix:
        return gradient, None
    matrix = empty((width, width))
    write_symmetric(sums.matrix, width, get_pointer(matrix))
    return gradient, matrix
