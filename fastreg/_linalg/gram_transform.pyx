"""Transform double-double Gram matrices to other columns and shifts, and add them.

A Gram matrix is passed as `high_low`, of shape (2, n_columns, n_columns). Column 0 is the column of ones.
"""

from libc.string cimport memcpy

from fastreg._engine.arena cimport Arena, export_vector, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport Columns, Matrix, pad_length

import numpy as np


cdef struct TransformEntry:
    # Adds `old_column`, times the double-double number `factor`, to `new_column`.
    Py_ssize_t new_column, old_column
    double[2] factor


cdef struct ShiftedGram:
    Matrix gram
    Py_ssize_t n_columns
    const double* shift
    const Py_ssize_t* column_indices  # index of each column among the new columns


cdef Matrix allocate_high_low(Py_ssize_t n_rows, Py_ssize_t n_columns, Arena arena) except *:
    cdef Py_ssize_t ld = pad_length(n_columns)
    return Matrix(arena.allocate_zeros(2 * n_rows * ld), ld, n_rows * ld)


cdef Matrix read_high_low(object high_low, Py_ssize_t n_columns, Arena arena) except *:
    high_low = np.ascontiguousarray(high_low, np.float64)
    if high_low.shape != (2, n_columns, n_columns):
        raise ValueError(f"high_low must have shape {(2, n_columns, n_columns)}, not {high_low.shape}")
    cdef Matrix matrix = allocate_high_low(n_columns, n_columns, arena)
    cdef const double* rows = get_pointer(high_low)
    cdef Py_ssize_t i
    for i in range(2 * n_columns):
        memcpy(matrix.data + i * matrix.ld, rows + i * n_columns, n_columns * sizeof(double))
    return matrix


cdef object export_high_low(Matrix matrix, Py_ssize_t n_columns):
    """The two triangles round differently, so the lower one is mirrored."""
    high_low = np.empty((2, n_columns, n_columns))
    cdef double* out = get_pointer(high_low)
    cdef Py_ssize_t plane, i, j
    for plane in range(2):
        for i in range(n_columns):
            for j in range(i + 1):
                out[i * n_columns + j] = out[j * n_columns + i] = matrix.data[plane * matrix.low_offset + i * matrix.ld
                                                                              + j]
        out += n_columns * n_columns
    return high_low


cdef Py_ssize_t check_column_index(Py_ssize_t column, Py_ssize_t n_columns) except -1:
    if not 0 <= column < n_columns:
        raise ValueError(f"column={column} is outside 0 to {n_columns - 1}")
    return column


cdef ShiftedGram read_shifted_gram(object high_low, object shift, object column_indices, Py_ssize_t n_new_columns,
                                   Arena arena) except *:
    cdef Py_ssize_t n_columns = len(shift), j
    cdef Py_ssize_t* columns = <Py_ssize_t*>arena.allocate(n_columns * sizeof(Py_ssize_t))
    for j in range(n_columns):
        columns[j] = check_column_index(j if column_indices is None else column_indices[j], n_new_columns)
    return ShiftedGram(read_high_low(high_low, n_columns, arena), n_columns, arena.copy_vector(shift), columns)


cdef void add_rows(Matrix out, Matrix rows, const TransformEntry* entries, Py_ssize_t n_entries) noexcept nogil:
    cdef double* total
    cdef double* row
    cdef Py_ssize_t k
    for k in range(n_entries):
        if entries[k].factor[0] != 0:
            total = out.data + entries[k].new_column * out.ld
            row = rows.data + entries[k].old_column * rows.ld
            simd.add_linear_combination(total, total + out.low_offset, Columns(row, 1, out.ld, 0, rows.low_offset),
                                        Matrix(<double*>&entries[k].factor[0], 0, 1), 1)


cdef int add_transformed(Matrix total, Py_ssize_t n_columns, Matrix gram, Py_ssize_t n_old_columns,
                         const TransformEntry* entries, Py_ssize_t n_entries) except -1:
    """total += T G T', where T is the sparse matrix of `entries`."""
    cdef Arena arena = Arena()
    cdef Matrix left = allocate_high_low(n_columns, n_old_columns, arena)
    cdef Matrix transposed = allocate_high_low(n_old_columns, n_columns, arena)
    cdef Py_ssize_t i, j
    with nogil:
        add_rows(left, gram, entries, n_entries)
        for i in range(n_columns):
            for j in range(n_old_columns):
                transposed.data[j * transposed.ld + i] = left.data[i * left.ld + j]
                transposed.data[transposed.low_offset + j * transposed.ld + i] = left.data[left.low_offset + i * left.ld
                                                                                           + j]
        add_rows(total, transposed, entries, n_entries)
    return 0


cdef int add_shifted(Matrix total, Py_ssize_t n_columns, const double* shift, ShiftedGram part, Arena arena) except -1:
    """x - new_shift = (x - old_shift) + (old_shift - new_shift) * 1, with the difference exact by Knuth's TwoSum."""
    cdef TransformEntry* entries = <TransformEntry*>arena.allocate(2 * part.n_columns * sizeof(TransformEntry))
    cdef double old_shift, new_shift, difference, rounded, error
    cdef Py_ssize_t j
    for j in range(part.n_columns):
        old_shift, new_shift = part.shift[j], shift[part.column_indices[j]]
        difference = old_shift - new_shift
        rounded = old_shift - difference
        entries[2 * j] = TransformEntry(part.column_indices[j], j, [1, 0])
        error = (old_shift - (difference + rounded)) + (rounded - new_shift)
        entries[2 * j + 1] = TransformEntry(part.column_indices[j], 0, [difference, error])
    return add_transformed(total, n_columns, part.gram, part.n_columns, entries, 2 * part.n_columns)


def merge_gram_matrices(Py_ssize_t n_columns, first, second):
    """Return `high_low` and the shift for the rows of `first` and `second` together.

    Each argument is (high_low, shift, column_indices). Each column keeps whichever shift is nearer its mean. The mean
    itself would be sensitive to outliers, differ from a constant column by a rounding error, and make categorical
    columns dense.
    """
    cdef Arena arena = Arena()
    cdef ShiftedGram a = read_shifted_gram(first[0], first[1], first[2], n_columns, arena)
    cdef ShiftedGram b = read_shifted_gram(second[0], second[1], second[2], n_columns, arena)
    cdef double* shift = arena.allocate_zeros(3 * n_columns)
    cdef double* second_shift = shift + n_columns
    cdef double* totals = shift + 2 * n_columns
    cdef double difference, weighted_distance
    cdef Py_ssize_t j
    for j in range(a.n_columns):
        shift[a.column_indices[j]] = a.shift[j]
        totals[a.column_indices[j]] = a.gram.data[j]
    for j in range(b.n_columns):
        second_shift[b.column_indices[j]] = b.shift[j]
        totals[b.column_indices[j]] += b.gram.data[j]
    for j in range(1, n_columns):
        difference = second_shift[j] - shift[j]
        # The total weight times the distance of the mean from the midpoint of the two shifts.
        weighted_distance = totals[j] + difference * (b.gram.data[0] - a.gram.data[0]) / 2
        if (weighted_distance > 0) == (difference > 0):
            shift[j] = second_shift[j]
    cdef Matrix total = allocate_high_low(n_columns, n_columns, arena)
    add_shifted(total, n_columns, shift, a, arena)
    add_shifted(total, n_columns, shift, b, arena)
    return export_high_low(total, n_columns), export_vector(shift, n_columns)


def remove_gram_shift(high_low, shift):
    """Return `high_low` for the unshifted columns."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_columns = len(shift)
    cdef Matrix total = allocate_high_low(n_columns, n_columns, arena)
    add_shifted(total, n_columns, arena.allocate_zeros(n_columns),
                read_shifted_gram(high_low, shift, None, n_columns, arena), arena)
    return export_high_low(total, n_columns)


def combine_gram_columns(high_low, Py_ssize_t n_columns, terms):
    """Return `high_low` for new columns. Each (new_column, old_column, factor) in `terms` adds one term."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_old_columns = np.shape(high_low)[1], n_entries = len(terms), k
    cdef TransformEntry* entries = <TransformEntry*>arena.allocate(n_entries * sizeof(TransformEntry))
    for k in range(n_entries):
        new_column, old_column, factor = terms[k]
        entries[k] = TransformEntry(check_column_index(new_column, n_columns),
                                    check_column_index(old_column, n_old_columns), [factor, 0])
    cdef Matrix total = allocate_high_low(n_columns, n_columns, arena)
    add_transformed(total, n_columns, read_high_low(high_low, n_old_columns, arena), n_old_columns, entries, n_entries)
    return export_high_low(total, n_columns)
