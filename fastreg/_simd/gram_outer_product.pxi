# The float64 Gram matrix of a wide tile as a sum of outer products, which needs no sums across lanes.
#
# A panel of OUTER_VECTORS * LANES columns is transposed to row-major order, and stays in L1. Each register block
# multiplies its rows by broadcast entries of OUTER_ROWS columns, which are read from the tile as they lie.

cdef enum:
    OUTER_VECTORS = 3
    # With OUTER_VECTORS, this fills three quarters of the registers with accumulators.
    OUTER_ROWS = N_REGISTERS // 4
    OUTER_PANEL = OUTER_VECTORS * LANES  # at most the 2 * GRAM_PANEL columns of the scratch panel


cdef inline void transpose_weighted_columns(bint is_weighted, const double* x, Py_ssize_t n_rows, Py_ssize_t stride,
                                            const double* weight, double* panel) noexcept nogil:
    """panel[row, j] = weight[row] * x[row, j] for LANES columns."""
    cdef vec block[PAD]
    cdef Py_ssize_t row
    cdef int j
    for row from 0 <= row < n_rows by LANES:
        for j in range(LANES):
            block[j] = load(x + j * stride + row)
            if is_weighted:
                block[j] = block[j] * load(weight + row)
        transpose_vectors(block)
        for j in range(LANES):
            store(panel + (row + j) * OUTER_PANEL, block[j])


cdef inline void add_outer_block_as(int n_vectors, const DotConfig* config, const double* x, Py_ssize_t n_columns,
                                    const double* panel, double* out) noexcept nogil:
    """`n_vectors` is a compile-time constant. The columns of x beyond `n_columns` are read, but not stored."""
    cdef vec total[OUTER_ROWS][OUTER_VECTORS]
    cdef vec right[OUTER_VECTORS]
    cdef vec left
    cdef PrefetchCursor cursor = reserve_prefetch_range(config.prefetch_state, config.n_rows, panel)
    cdef Py_ssize_t n_rows = config.n_rows, stride = config.stride, ld = config.ld, row
    cdef int i, j
    for i in range(OUTER_ROWS):
        prefetch(out + i * ld)
        prefetch(out + i * ld + n_vectors * LANES - 1)
        for j in range(n_vectors):
            total[i][j] = splat(0)
    for row in range(n_rows):
        prefetch_next_line(&cursor)
        for j in range(n_vectors):
            right[j] = load_once(panel + row * OUTER_PANEL + j * LANES)
        for i in range(OUTER_ROWS):
            left = splat(x[i * stride + row])
            for j in range(n_vectors):
                total[i][j] = fma(left, right[j], total[i][j])
    for i in range(OUTER_ROWS):
        if i < n_columns:
            for j in range(n_vectors):
                store(out + i * ld + j * LANES, load(out + i * ld + j * LANES) + total[i][j])


cdef void add_outer_block(Py_ssize_t n_vectors, const DotConfig* config, const double* x, Py_ssize_t n_columns,
                          const double* panel, double* out) noexcept nogil:
    """out[i, j] += x_i . panel_j for i < min(n_columns, OUTER_ROWS) and j < n_vectors * LANES."""
    if n_vectors == 1:
        add_outer_block_as(1, config, x, n_columns, panel, out)
    elif n_vectors == 2:
        add_outer_block_as(2, config, x, n_columns, panel, out)
    else:
        add_outer_block_as(3, config, x, n_columns, panel, out)


cdef void add_gram_by_outer_products(const DotConfig* config, const double* x, Py_ssize_t n_columns,
                                     const double* weight, double* panel, double* out) noexcept nogil:
    """Blocks on the diagonal also add to a few entries above it, which no caller reads."""
    cdef Py_ssize_t stride = config.stride, ld = config.ld, first, last, i
    for first from 0 <= first < n_columns by OUTER_PANEL:
        last = min(first + OUTER_PANEL, n_columns)
        for i from first <= i < last by LANES:
            if weight:
                transpose_weighted_columns(True, x + i * stride, config.n_rows, stride, weight, panel + i - first)
            else:
                transpose_weighted_columns(False, x + i * stride, config.n_rows, stride, NULL, panel + i - first)
        # Blocks start at multiples of OUTER_ROWS, so that they read no further than the tile's padding.
        for i from first - first % OUTER_ROWS <= i < n_columns by OUTER_ROWS:
            add_outer_block((min(i + OUTER_ROWS, last) - first + LANES - 1) // LANES, config, x + i * stride,
                            n_columns - i, panel, out + i * ld + first)
