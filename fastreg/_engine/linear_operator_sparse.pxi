# Products with sparse entries for any number of outputs. Included by linear_operator.pyx.

cdef inline void multiply_output_block(SparseEntries entries, const double* vectors, Columns out, Py_ssize_t first,
                                       int n_block_outputs) noexcept nogil:
    """Process `n_block_outputs` outputs from `first`. The count is a constant, so the sums stay in registers."""
    cdef double total[4]
    cdef const double* row
    cdef Py_ssize_t n_outputs = out.n_columns, i, k
    cdef int c
    for i in range(entries.n_rows):
        for c in range(n_block_outputs):
            total[c] = out.data[(first + c) * out.stride + i]
        for k in range(entries.row_start[i], entries.row_start[i + 1]):
            row = vectors + entries.index[k] * n_outputs + first
            for c in range(n_block_outputs):
                total[c] += entries.value[k] * row[c]
        for c in range(n_block_outputs):
            out.data[(first + c) * out.stride + i] = total[c]


cdef void multiply_entries(SparseEntries entries, const double* vectors, Columns out) noexcept nogil:
    cdef Py_ssize_t n_unrolled = out.n_columns & -4, c
    for c in range(0, n_unrolled, 4):
        multiply_output_block(entries, vectors, out, c, 4)
    if out.n_columns & 2:
        multiply_output_block(entries, vectors, out, n_unrolled, 2)
    if out.n_columns == 1:
        simd.multiply_sparse(entries, vectors, out.data)
    elif out.n_columns & 1:
        multiply_output_block(entries, vectors, out, out.n_columns - 1, 1)


cdef inline void project_output_block(SparseEntries entries, Columns multipliers, bint squared, double* out,
                                      Py_ssize_t first, int n_block_outputs) noexcept nogil:
    cdef double factor[4]
    cdef double* row
    cdef double value
    cdef Py_ssize_t n_outputs = multipliers.n_columns, i, k
    cdef int c
    for i in range(entries.n_rows):
        for c in range(n_block_outputs):
            factor[c] = multipliers.data[(first + c) * multipliers.stride + i]
        for k in range(entries.row_start[i], entries.row_start[i + 1]):
            row = out + entries.index[k] * n_outputs + first
            value = entries.value[k] * entries.value[k] if squared else entries.value[k]
            for c in range(n_block_outputs):
                row[c] += value * factor[c]


cdef void project_entries(SparseEntries entries, Columns multipliers, bint squared, double* out) noexcept nogil:
    cdef Py_ssize_t n_outputs = multipliers.n_columns, n_unrolled = n_outputs & -4, c
    for c in range(0, n_unrolled, 4):
        project_output_block(entries, multipliers, squared, out, c, 4)
    if n_outputs & 2:
        project_output_block(entries, multipliers, squared, out, n_unrolled, 2)
    if n_outputs == 1 and not squared:
        simd.project_sparse(entries, multipliers.data, out)
    elif n_outputs & 1:
        project_output_block(entries, multipliers, squared, out, n_outputs - 1, 1)
