"""Products and Cholesky factors of double-double matrices: arrays whose first axis selects the high or the low part."""

from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, export_matrix, get_pointer
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._linalg.cholesky cimport (
    allocate_system, factor_system, get_inverse_factor, load_system, multiply_transposed,
)
from fastreg._simd.interface cimport CholeskySystem, Matrix, pad_length

import numpy as np


cdef Matrix allocate_parts(Py_ssize_t n_rows, Py_ssize_t n_columns, Arena arena) except *:
    cdef Matrix matrix = arena.allocate_matrix(2 * pad_length(n_rows), n_columns)
    matrix.low_offset = pad_length(n_rows) * matrix.ld
    return matrix


cdef Matrix copy_parts(object high_low, Arena arena) except *:
    cdef Py_ssize_t n_parts, n_rows, n_columns, part, i
    high_low = np.ascontiguousarray(high_low if high_low.ndim == 3 else high_low[None], np.float64)
    n_parts, n_rows, n_columns = high_low.shape
    cdef Matrix matrix = allocate_parts(n_rows, n_columns, arena)
    cdef const double* values = get_pointer(high_low)
    for part in range(min(n_parts, 2)):
        for i in range(n_rows):
            memcpy(matrix.data + part * matrix.low_offset + i * matrix.ld, values + (part * n_rows + i) * n_columns,
                   n_columns * sizeof(double))
    return matrix


cdef object export_parts(Matrix high, Py_ssize_t low_offset, Py_ssize_t n_rows, Py_ssize_t n_columns):
    return np.array([export_matrix(high, n_rows, n_columns),
                     export_matrix(Matrix(high.data + low_offset, high.ld, 0), n_rows, n_columns)])


def matmul_double_double(b, a, ExecutionContext context not None):
    """Return b @ a in double-double. A 2-D argument has low parts of 0."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_rows = b.shape[b.ndim - 2], n_columns = a.shape[a.ndim - 1]
    if b.shape[b.ndim - 1] != a.shape[a.ndim - 2]:
        raise ValueError(f"b must have one column for each row of a; got shapes {b.shape} and {a.shape}")
    cdef Matrix left = copy_parts(b, arena), right = copy_parts(a.mT, arena)
    cdef Matrix out = allocate_parts(n_rows, n_columns, arena)
    with nogil:
        multiply_transposed(left, n_rows, right, n_columns, out, context)
    context.check_status()
    return export_parts(out, out.low_offset, n_rows, n_columns)


def factor_double_double(high_low, noise, ExecutionContext context not None):
    """Return L and U = L^-T of the symmetric matrix `high_low`, dropping columns as `factor_matrix` does.

    The row and the column of a dropped column are 0 in both.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t size = len(noise), i
    if np.shape(high_low) != (2, size, size):
        raise ValueError(f"expected high_low.shape={(2, size, size)} for len(noise)={size}; got {np.shape(high_low)}")
    cdef CholeskySystem system = allocate_system(size, 0, True, False, arena)
    cdef Matrix matrix = system.matrix
    high_low = np.ascontiguousarray(high_low, np.float64)
    cdef double* values = get_pointer(high_low)
    load_system(&system, Matrix(values, size, 0))
    memset(matrix.data + matrix.low_offset, 0, matrix.low_offset * sizeof(double))
    for i in range(size):
        memcpy(matrix.data + matrix.low_offset + i * matrix.ld, values + (size + i) * size, (i + 1) * sizeof(double))
    system.noise = arena.copy_vector(noise)
    with nogil:
        factor_system(&system, context)
    context.check_status()
    is_kept = np.array([system.pivot[i] > 0 for i in range(size)])
    mask = np.tril(np.outer(is_kept, is_kept))
    return (np.where(mask, export_parts(matrix, matrix.low_offset, size, size), 0),
            np.where(mask.T, export_parts(get_inverse_factor(&system), matrix.low_offset, size, size), 0))
