# Multiplies a tile by a few vectors, for linear predictors and changes of basis.

cdef inline void multiply_register_block(Columns x, Py_ssize_t n_terms, Matrix vectors, int n_vectors, int n_registers,
                                         Py_ssize_t row, double* out, Py_ssize_t stride,
                                         PrefetchCursor* cursor) noexcept nogil:
    """Compute n_registers * LANES rows of `n_vectors` outputs. Both counts are compile-time constants."""
    cdef vec total[3][4]
    cdef vec factor[3]
    cdef vec value
    cdef Py_ssize_t j
    cdef int c, k
    for c in range(n_vectors):
        for k in range(n_registers):
            total[c][k] = splat(0)
    for j in range(n_terms):
        prefetch_next_line(cursor)
        for c in range(n_vectors):
            factor[c] = splat(vectors.data[c * vectors.ld + j])
        for k in range(n_registers):
            value = load(x.data + j * x.stride + row + k * LANES)
            for c in range(n_vectors):
                total[c][k] = fma(value, factor[c], total[c][k])
    for c in range(n_vectors):
        for k in range(n_registers):
            store(out + c * stride + row + k * LANES, total[c][k])


cdef inline void multiply_all_rows(Columns x, Py_ssize_t n_terms, Matrix vectors, int n_vectors, double* out,
                                   Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t row, n_blocked_rows = x.n_rows & -(4 * LANES)
    # An iteration of `multiply_register_block` takes n_vectors / 3 prefetch steps, so scale the rate by that.
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state,
                                                        n_blocked_rows // (4 * LANES) * n_terms * n_vectors // 3, out)
    cursor.bytes_per_step = (cursor.bytes_per_step * n_vectors + 2) // 3
    for row from 0 <= row < n_blocked_rows by 4 * LANES:
        multiply_register_block(x, n_terms, vectors, n_vectors, 4, row, out, stride, &cursor)
    for row from n_blocked_rows <= row < x.n_rows by LANES:
        multiply_register_block(x, n_terms, vectors, n_vectors, 1, row, out, stride, &cursor)


cdef void multiply(Columns x, Matrix vectors, Columns out, bint triangular,
                   PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t c, n_vectors, n_terms
    for c in range(0, out.n_columns, 3):
        n_vectors = min(out.n_columns - c, 3)
        n_terms = c + n_vectors if triangular else x.n_columns
        if n_vectors == 3:
            multiply_all_rows(x, n_terms, get_submatrix(vectors, c, 0), 3, out.data + c * out.stride, out.stride,
                              prefetch_state)
        elif n_vectors == 2:
            multiply_all_rows(x, n_terms, get_submatrix(vectors, c, 0), 2, out.data + c * out.stride, out.stride,
                              prefetch_state)
        else:
            multiply_all_rows(x, n_terms, get_submatrix(vectors, c, 0), 1, out.data + c * out.stride, out.stride,
                              prefetch_state)
