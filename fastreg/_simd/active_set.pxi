# Updates of an upper triangular Cholesky factor, and solves with it. active_set_interface.pxd has the contracts.

from libc.math cimport hypot, sqrt
from libc.string cimport memmove

from fastreg._simd.active_set_interface cimport ROW_BLOCK, ActiveSetKernels, UpperFactor


cdef inline void subtract_earlier_rows_as(int n_vectors, Matrix factor, Py_ssize_t first_row,
                                          Py_ssize_t column) noexcept nogil:
    """R[i, j] -= sum over t < first_row of R[t, i] R[t, j], for ROW_BLOCK rows i and `n_vectors` vectors of j."""
    cdef vec totals[ROW_BLOCK][3]
    cdef vec values[3]
    cdef vec multiplier
    cdef double* row
    cdef Py_ssize_t t
    cdef int i, v
    for i in range(ROW_BLOCK):
        for v in range(n_vectors):
            totals[i][v] = splat(0)
    for t in range(first_row):
        row = factor.data + t * factor.ld
        for v in range(n_vectors):
            values[v] = load(row + column + v * LANES)
        for i in range(ROW_BLOCK):
            multiplier = splat(row[first_row + i])
            for v in range(n_vectors):
                totals[i][v] = fma(multiplier, values[v], totals[i][v])
    for i in range(ROW_BLOCK):
        row = factor.data + (first_row + i) * factor.ld + column
        for v in range(n_vectors):
            store(row + v * LANES, load(row + v * LANES) - totals[i][v])


cdef void extend_upper_factor(UpperFactor factor, Py_ssize_t first, const double* min_pivots) noexcept nogil:
    cdef double* data = factor.matrix.data
    cdef double* row
    cdef Py_ssize_t ld = factor.matrix.ld, size = factor.size, first_row, start, i, j, t
    cdef double inverse
    cdef vec value
    for first_row from 0 <= first_row < size by ROW_BLOCK:
        j = max(first, first_row)
        while size - j > 2 * LANES:
            subtract_earlier_rows_as(3, factor.matrix, first_row, j)
            j += 3 * LANES
        if size - j > LANES:
            subtract_earlier_rows_as(2, factor.matrix, first_row, j)
        elif size > j:
            subtract_earlier_rows_as(1, factor.matrix, first_row, j)
        for i in range(first_row, min(first_row + <Py_ssize_t>ROW_BLOCK, size)):
            row = data + i * ld
            start = max(first, i + 1)
            if i >= first:
                for t in range(first_row, i):
                    row[i] -= data[t * ld + i] * data[t * ld + i]
                row[i] = sqrt(row[i]) if row[i] > min_pivots[i] else 0
            inverse = 1 / row[i] if row[i] else 0
            for j from start <= j < size by LANES:
                value = load(row + j)
                for t in range(first_row, i):
                    value = fma(splat(-data[t * ld + i]), load(data + t * ld + j), value)
                store(row + j, value * splat(inverse))


cdef void delete_factor_column(UpperFactor factor, Py_ssize_t position) noexcept nogil:
    cdef double* row
    cdef double* next_row
    cdef Py_ssize_t ld = factor.matrix.ld, size = factor.size, i, j
    cdef double norm
    cdef vec cosine, sine, upper, lower
    for i in range(position + 1):
        row = factor.matrix.data + i * ld + position
        memmove(row, row + 1, (size - position) * sizeof(double))
    # Each Givens rotation zeroes one subdiagonal entry, and shifts the lower of its two rows left by a column.
    for i in range(position, size - 1):
        row = factor.matrix.data + i * ld
        next_row = row + ld
        norm = hypot(row[i], next_row[i + 1])
        cosine, sine = splat(row[i] / norm), splat(next_row[i + 1] / norm)
        for j from i <= j < size by LANES:
            upper, lower = load(row + j), load(next_row + j + 1)
            store(row + j, fma(cosine, upper, sine * lower))
            store(next_row + j, fma(cosine, lower, -sine * upper))


cdef void substitute_factor_forward(UpperFactor factor, double* x) noexcept nogil:
    cdef const double* block
    cdef Py_ssize_t ld = factor.matrix.ld, size = factor.size, first_row, i, j
    cdef vec multipliers[ROW_BLOCK]
    cdef vec value
    for first_row from 0 <= first_row < size by ROW_BLOCK:
        block = factor.matrix.data + first_row * ld
        for i in range(min(<Py_ssize_t>ROW_BLOCK, size - first_row)):
            for j in range(i):
                x[first_row + i] -= block[j * ld + first_row + i] * x[first_row + j]
            x[first_row + i] /= block[i * ld + first_row + i]
        for i in range(ROW_BLOCK):
            multipliers[i] = splat(-x[first_row + i])
        for j from first_row + ROW_BLOCK <= j < size by LANES:
            value = load(x + j)
            for i in range(ROW_BLOCK):
                value = fma(multipliers[i], load(block + i * ld + j), value)
            store(x + j, value)


cdef void substitute_factor_backward(UpperFactor factor, double* x) noexcept nogil:
    cdef const double* block
    cdef Py_ssize_t ld = factor.matrix.ld, size = factor.size, first_row, n_rows, i, j
    cdef vec totals[ROW_BLOCK]
    cdef vec value
    cdef double remainder
    for first_row from (size - 1) & -ROW_BLOCK >= first_row >= 0 by ROW_BLOCK:
        block = factor.matrix.data + first_row * ld
        n_rows = min(<Py_ssize_t>ROW_BLOCK, size - first_row)
        for i in range(ROW_BLOCK):
            totals[i] = splat(0)
        for j from first_row + ROW_BLOCK <= j < size by LANES:
            value = load(x + j)
            for i in range(ROW_BLOCK):
                totals[i] = fma(value, load(block + i * ld + j), totals[i])
        for i in range(n_rows - 1, -1, -1):
            remainder = x[first_row + i] - lane_sum(totals[i])
            for j in range(i + 1, n_rows):
                remainder -= block[i * ld + first_row + j] * x[first_row + j]
            x[first_row + i] = remainder / block[i * ld + first_row + i]


cdef inline void subtract_matrix_rows_as(int n_rows, Matrix matrix, const Py_ssize_t* rows, const double* weights,
                                         double* out, Py_ssize_t n) noexcept nogil:
    cdef const double* sources[ROW_BLOCK]
    cdef vec multipliers[ROW_BLOCK]
    cdef vec value
    cdef Py_ssize_t j
    cdef int i
    for i in range(n_rows):
        sources[i] = matrix.data + rows[i] * matrix.ld
        multipliers[i] = splat(-weights[i])
    for j from 0 <= j < n by LANES:
        value = load(out + j)
        for i in range(n_rows):
            value = fma(multipliers[i], load(sources[i] + j), value)
        store(out + j, value)


cdef void subtract_matrix_rows(Matrix matrix, const Py_ssize_t* rows, const double* weights, Py_ssize_t n_rows,
                               double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t n_blocked = n_rows & -ROW_BLOCK, k
    for k from 0 <= k < n_blocked by ROW_BLOCK:
        subtract_matrix_rows_as(ROW_BLOCK, matrix, rows + k, weights + k, out, n)
    for k in range(n_blocked, n_rows):
        subtract_matrix_rows_as(1, matrix, rows + k, weights + k, out, n)


cdef ActiveSetKernels active_set_table = ActiveSetKernels(
    extend_upper_factor, delete_factor_column, substitute_factor_forward, substitute_factor_backward,
    subtract_matrix_rows,
)
active_set_kernels = PyCapsule_New(&active_set_table, "fastreg.active_set_kernels", NULL)
