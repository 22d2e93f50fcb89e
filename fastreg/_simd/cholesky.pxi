# The Cholesky elimination, written once for float64, double-double and batches across lanes.
#
# A single problem is broadcast to every lane, which costs no more than scalar arithmetic. The two flags of a SolveMode
# are compile-time constants wherever it is used, so each combination compiles to its own loop.

cdef enum:
    ROW_BLOCK = 4  # rows updated together, as independent sums
    SUBSTITUTION_VECTORS = 8  # independent sums in `substitute_rows`, enough to hide the latency of an FMA


cdef struct SolveMode:
    bint use_double_double
    bint is_batch


cdef inline vec load_value(SolveMode mode, const double* array, Py_ssize_t index) noexcept nogil:
    return load(array + index * LANES) if mode.is_batch else splat(array[index])


cdef inline void store_value(SolveMode mode, double* array, Py_ssize_t index, vec value) noexcept nogil:
    if mode.is_batch:
        store(array + index * LANES, value)
    else:
        array[index] = lane(value, 0)


cdef inline DoubleDouble from_float64(vec x) noexcept nogil:
    return double_double(x, splat(0))


cdef inline DoubleDouble get_entry(SolveMode mode, Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef vec high = load_value(mode, a.data, i * a.ld + j)
    if mode.use_double_double:
        return double_double(high, load_value(mode, a.data, a.low_offset + i * a.ld + j))
    return from_float64(high)


cdef inline void set_entry(SolveMode mode, Matrix a, Py_ssize_t i, Py_ssize_t j, DoubleDouble x) noexcept nogil:
    x = mode_renormalize(mode, x)
    store_value(mode, a.data, i * a.ld + j, x.high)
    if mode.use_double_double:
        store_value(mode, a.data, a.low_offset + i * a.ld + j, x.low)


cdef inline DoubleDouble mode_renormalize(SolveMode mode, DoubleDouble x) noexcept nogil:
    return renormalize(x) if mode.use_double_double else x


cdef inline DoubleDouble mode_multiply(SolveMode mode, DoubleDouble a, DoubleDouble b) noexcept nogil:
    return dd_multiply(a, b) if mode.use_double_double else from_float64(a.high * b.high)


cdef inline DoubleDouble mode_multiply_add(SolveMode mode, DoubleDouble total, DoubleDouble a,
                                           DoubleDouble b) noexcept nogil:
    if mode.use_double_double:
        return dd_add(total, dd_multiply(a, b))
    return from_float64(fma(a.high, b.high, total.high))


cdef inline DoubleDouble dd_where(bits mask, DoubleDouble a, DoubleDouble b) noexcept nogil:
    return double_double(where(mask, a.high, b.high), where(mask, a.low, b.low))


cdef inline void subtract_row_products(SolveMode mode, Matrix a, Py_ssize_t i, int n_rows, Py_ssize_t first,
                                       Py_ssize_t j) noexcept nogil:
    """`n_rows` is a compile-time constant. The sums share each load of a[j, k], and their latencies overlap."""
    cdef DoubleDouble total[ROW_BLOCK]
    cdef DoubleDouble right
    cdef Py_ssize_t k
    cdef int r
    for r in range(n_rows):
        total[r] = get_entry(mode, a, i + r, j)
    for k in range(first, j):
        right = dd_negate(get_entry(mode, a, j, k))
        for r in range(n_rows):
            total[r] = mode_multiply_add(mode, total[r], get_entry(mode, a, i + r, k), right)
    for r in range(n_rows):
        set_entry(mode, a, i + r, j, total[r])


cdef inline void eliminate_columns_as(SolveMode mode, const CholeskySystem* system, Py_ssize_t first,
                                      Py_ssize_t last) noexcept nogil:
    cdef Matrix a = system.matrix
    cdef Py_ssize_t identity_row = system.size + system.n_rhs, end_row, i, j, k
    cdef DoubleDouble pivot, scale
    cdef vec threshold, v
    cdef bits kept
    for j in range(first, last):
        # a[i, j] -= sum_k a[i, k] a[j, k]. Rows of the identity below its j-th are not modified yet.
        i = j
        end_row = identity_row + j if system.has_inverse else identity_row
        while not mode.use_double_double and i + ROW_BLOCK <= end_row:
            subtract_row_products(mode, a, i, ROW_BLOCK, max(first, i - identity_row), j)
            i += ROW_BLOCK
        while i < end_row:
            subtract_row_products(mode, a, i, 1, max(first, i - identity_row), j)
            i += 1
        threshold = splat(0) if system.has_inverse else load_value(mode, system.noise, j)
        for k in range(j + 1 if system.has_inverse else 0):
            v = get_entry(mode, a, identity_row + k, j).high
            threshold = fma(v * load_value(mode, system.noise, k), v, threshold)
        pivot = get_entry(mode, a, j, j)
        kept = less(threshold, pivot.high)
        store_value(mode, system.pivot, j, where(kept, pivot.high, splat(0)))
        if any_set(~kept) and system.has_inverse:
            for k in range(j):
                set_entry(mode, a, j, k,
                          dd_where(kept, get_entry(mode, a, j, k), get_entry(mode, a, identity_row + k, j)))
        scale = dd_inverse_sqrt(pivot) if mode.use_double_double else from_float64(splat(1) / vsqrt(pivot.high))
        scale = dd_where(kept, scale, from_float64(splat(0)))
        for i in range(j, end_row + system.has_inverse):
            set_entry(mode, a, i, j, mode_multiply(mode, get_entry(mode, a, i, j), scale))


cdef void eliminate_columns(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    if system.is_batch and system.matrix.low_offset:
        eliminate_columns_as(SolveMode(True, True), system, first, last)
    elif system.is_batch:
        eliminate_columns_as(SolveMode(False, True), system, first, last)
    elif system.matrix.low_offset:
        eliminate_columns_as(SolveMode(True, False), system, first, last)
    else:
        eliminate_columns_as(SolveMode(False, False), system, first, last)


cdef inline void transpose_blocks(const double* source, Py_ssize_t source_ld, Py_ssize_t n_rows, Py_ssize_t n_columns,
                                  double* out, Py_ssize_t out_ld) noexcept nogil:
    """out[j, i] = source[i, j], with both counts rounded up to a multiple of 4."""
    cdef const char* rows[4]
    cdef double[4] zero_shift = [0, 0, 0, 0]
    cdef Py_ssize_t i, j
    cdef int k
    for i in range(0, n_rows, 4):
        for j in range(0, n_columns, 4):
            for k in range(4):
                rows[k] = <const char*>(source + (i + k) * source_ld + j)
            transpose_4x4(rows, zero_shift, out + j * out_ld + i, out_ld)


cdef void substitute_rows(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last, Py_ssize_t first_row,
                          Py_ssize_t n_rows) noexcept nogil:
    """The rows are independent, so a transposed copy gives each its own lane."""
    cdef vec columns[CHOLESKY_PANEL][SUBSTITUTION_VECTORS]
    cdef vec total[SUBSTITUTION_VECTORS]
    cdef vec factor
    cdef Matrix panel = get_submatrix(system.matrix, first_row, first)
    cdef Matrix triangle = get_submatrix(system.matrix, first, first)
    cdef Py_ssize_t group_rows = SUBSTITUTION_VECTORS * LANES, n_columns = last - first, n_group_rows, row, j, k
    cdef int v
    for row from 0 <= row < n_rows by group_rows:
        n_group_rows = min(group_rows, n_rows - row)
        for j in range(n_columns if n_group_rows < group_rows else 0):
            for v in range(SUBSTITUTION_VECTORS):
                columns[j][v] = splat(0)
        transpose_blocks(panel.data + row * panel.ld, panel.ld, n_group_rows, n_columns, <double*>columns, group_rows)
        for j in range(n_columns):
            for v in range(SUBSTITUTION_VECTORS):
                total[v] = columns[j][v]
            for k in range(j):
                factor = splat(triangle.data[j * triangle.ld + k])
                for v in range(SUBSTITUTION_VECTORS):
                    total[v] = fma(-factor, columns[k][v], total[v])
            factor = splat(1) / vsqrt(splat(system.pivot[first + j]))
            for v in range(SUBSTITUTION_VECTORS):
                columns[j][v] = total[v] * factor
        transpose_blocks(<double*>columns, group_rows, n_columns, n_group_rows, panel.data + row * panel.ld, panel.ld)
