# Dot products between the columns of tiles: the Gram kernel, in float32, float64 and double-double.

cdef enum:
    MAX_NARROW_COLUMNS = 48  # up to this many columns, a whole tile nearly fits in L1, and panels are 4 wide
    # From this width, transposing a tile costs less than the dot products' sums across 8 lanes. With fewer lanes
    # those sums are cheap, and outer products are no faster at any width.
    MIN_OUTER_PRODUCT_COLUMNS = 96


cdef enum BlockShape:
    FULL
    TRIANGLE  # only i <= j
    SYMMETRIC  # a TRIANGLE in which a is b


cdef struct DotConfig:
    # The parameters shared by all blocks of one product. If `is_float32`, each double of a column holds two floats.
    Py_ssize_t n_rows, stride, ld
    double sign
    bint is_float32
    PrefetchState* prefetch_state


cdef inline Columns slice_columns(Columns x, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    return Columns(x.data + first * x.stride, last - first, x.n_rows, x.stride, x.low_offset)


cdef inline Matrix get_submatrix(Matrix out, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return Matrix(out.data + row * out.ld + column, out.ld, out.low_offset)


cdef inline void add_register_block(bint is_float32, int n_b, BlockShape shape, const DotConfig* config,
                                    const double* a, const double* b, double* out,
                                    PrefetchCursor cursor) noexcept nogil:
    """`is_float32`, `n_b` and `shape` are compile-time constants, so the loops unroll into at most 12 accumulators.

    A block of four or fewer would be bound by latency, so it uses two sets of accumulators for alternate vectors.
    """
    cdef int n_sets = 2 if LANES < PAD and not is_float32 and n_b <= (1 if shape == FULL else 2) else 1
    cdef vec total[2][4][4]
    cdef float_vec float_total[4][4]
    cdef vec right[4]
    cdef vec left
    cdef Py_ssize_t n = config.n_rows, stride = config.stride, ld = config.ld, row
    cdef int i, j, k
    for k in range(n_sets):
        for j in range(n_b):
            for i in range(4):
                total[k][j][i] = splat(0)
                float_total[j][i] = as_float_vec(splat(0))
    for row from 0 <= row < n by n_sets * LANES:
        for k in range(n_sets):
            prefetch_next_line(&cursor)
            for j in range(n_b):
                right[j] = load_once(b + j * stride + row + k * LANES)
            for i in range(4):
                left = right[i] if shape == SYMMETRIC else load_once(a + i * stride + row + k * LANES)
                for j in range(n_b):
                    if i > j and shape != FULL:
                        continue
                    if is_float32:
                        float_total[j][i] = fma_floats(as_float_vec(left), as_float_vec(right[j]), float_total[j][i])
                    else:
                        total[k][j][i] = fma(left, right[j], total[k][j][i])
    for j in range(n_b):
        for i in range(4 if n_sets == 2 else 0):
            total[0][j][i] = total[0][j][i] + total[1][j][i]
        if is_float32:
            add_float_lane_sums(out + j * ld, float_total[j][0], float_total[j][1], float_total[j][2],
                                float_total[j][3])
        else:
            add_lane_sums(out + j * ld, total[0][j][0], total[0][j][1], total[0][j][2], total[0][j][3], config.sign)


cdef inline void add_full_blocks(bint is_float32, int n_b, const DotConfig* config, const double* a, Py_ssize_t n_a,
                                 const double* b, double* out, PrefetchCursor cursor) noexcept nogil:
    """A wide tile does not fit in L2, so all blocks but the first prefetch the columns that follow b."""
    cdef Py_ssize_t stride = config.stride, i
    for i in range(0, n_a, 4):
        add_register_block(is_float32, n_b, FULL, config, a + i * stride, b, out + i, cursor)
        cursor = PrefetchCursor(<const char*>(b + 3 * stride + i % 8 * 3 * stride // 8), 12 * LANES)


cdef inline void add_blocks_as(bint is_float32, BlockShape shape, const DotConfig* config, const double* a,
                               Py_ssize_t n_a, const double* b, int n_b, double* out) noexcept nogil:
    cdef PrefetchCursor cursor = reserve_prefetch_range(config.prefetch_state, config.n_rows // LANES, b)
    if shape == FULL and n_b == 3:
        add_full_blocks(is_float32, 3, config, a, n_a, b, out, cursor)
    elif shape == FULL and n_b == 2:
        add_full_blocks(is_float32, 2, config, a, n_a, b, out, cursor)
    elif shape == FULL:
        add_full_blocks(is_float32, 1, config, a, n_a, b, out, cursor)
    elif n_b <= 2:
        add_register_block(is_float32, 2, TRIANGLE, config, a, b, out, cursor)
    elif is_float32 or a == b:
        add_register_block(is_float32, 4, SYMMETRIC, config, a, b, out, cursor)
    else:
        add_register_block(is_float32, 4, TRIANGLE, config, a, b, out, cursor)


cdef void add_blocks(BlockShape shape, const DotConfig* config, const double* a, Py_ssize_t n_a, const double* b,
                     int n_b, double* out) noexcept nogil:
    """out[j, i] += sign * a_i . b_j for i < n_a and j < n_b. A FULL n_b is at most 3, and a TRIANGLE is 4 x 4.

    A block needs all 16 registers of AVX2. It is not inlined, since its callers' loops would occupy some of them.
    """
    if config.is_float32:
        add_blocks_as(True, shape, config, a, n_a, b, n_b, out)
    else:
        add_blocks_as(False, shape, config, a, n_a, b, n_b, out)


cdef inline void add_dot_products(const DotConfig* config, const double* a, Py_ssize_t n_a, const double* b,
                                  Py_ssize_t n_b, double* out) noexcept nogil:
    cdef Py_ssize_t stride = config.stride, ld = config.ld, i
    cdef int n_block_columns
    while n_b > 0:
        # A block of one column is bound by its loads, so the last four columns are split into two blocks of two.
        n_block_columns = 2 if n_b == 4 else <int>min(n_b, 3)
        for i in range(3 if n_a > 4 else 0):
            prefetch(out + (3 + i) * ld)
            prefetch(out + (3 + i) * ld + n_a - 1)
        add_blocks(FULL, config, a, n_a, b, n_block_columns, out)
        b += n_block_columns * stride
        out += n_block_columns * ld
        n_b -= n_block_columns


cdef inline void add_double_double_dots(Columns a, const double* b, Py_ssize_t b_low_offset, double sign, double* out,
                                        Py_ssize_t out_low_offset) noexcept nogil:
    """out[i] += sign * a_i . b for i < LANES, in double-double."""
    cdef DoubleDouble total[LANES]
    cdef double high[LANES][LANES]
    cdef double low[LANES][LANES]
    cdef const double* address
    cdef DoubleDouble right, sums = double_double(splat(0), splat(0))
    cdef Py_ssize_t row
    cdef int i, k
    for i in range(LANES):
        total[i] = sums
    for row from 0 <= row < a.n_rows by LANES:
        right = double_double(load(b + row), load(b + b_low_offset + row))
        for i in range(LANES):
            address = a.data + i * a.stride + row
            total[i] = dd_add(total[i], dd_multiply(double_double(load(address), load(address + a.low_offset)), right))
    for i in range(LANES):
        for k in range(LANES):
            high[k][i] = lane(total[i].high, k)
            low[k][i] = lane(total[i].low, k)
    for k in range(LANES):
        sums = dd_add(sums, double_double(load(high[k]), load(low[k])))
    dd_accumulate(out, out + out_low_offset, double_double(sums.high * splat(sign), sums.low * splat(sign)))


cdef void add_cross_products(Columns a, Columns b, double sign, Matrix out) noexcept nogil:
    cdef DotConfig config = DotConfig(a.n_rows, a.stride, out.ld, sign, False, NULL)
    cdef Py_ssize_t i, j
    if not out.low_offset:
        add_dot_products(&config, a.data, a.n_columns, b.data, b.n_columns, out.data)
        return
    for j in range(b.n_columns):
        for i from 0 <= i < a.n_columns by LANES:
            add_double_double_dots(slice_columns(a, i, i + LANES), b.data + j * b.stride, b.low_offset, sign,
                                   out.data + j * out.ld + i, out.low_offset)


cdef void add_double_double_gram(Columns x, const double* weight, double* panel, Matrix out) noexcept nogil:
    cdef Columns left
    cdef DoubleDouble product
    cdef Py_ssize_t first, i, j, index
    for first from 0 <= first < x.n_columns by LANES:
        left = slice_columns(x, first, first + LANES)
        if weight:
            for j in range(LANES):
                for i from 0 <= i < x.n_rows by LANES:
                    index = j * x.stride + i
                    product = dd_multiply(
                        double_double(load(left.data + index), load(left.data + x.low_offset + index)),
                        double_double(load(weight + i), splat(0)),
                    )
                    store(panel + index, product.high)
                    store(panel + LANES * x.stride + index, product.low)
            left.data = panel
            left.low_offset = LANES * x.stride
        add_cross_products(left, slice_columns(x, first, x.n_columns), 1, get_submatrix(out, first, first))


cdef inline void weight_four_columns(const double* x, Py_ssize_t n, Py_ssize_t stride, const double* weight,
                                     double* panel, const double* r, double* projection, Py_ssize_t column,
                                     PrefetchState* prefetch_state) noexcept nogil:
    """panel = weight * x for four columns. The loop is bound by its stores, so it adds x' r at no extra cost."""
    cdef const double* projected = r if r else weight
    cdef vec total[4]
    cdef vec w, factor, value
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state, n // LANES, x)
    cdef Py_ssize_t row
    cdef int j
    for j in range(4):
        total[j] = splat(0)
    for row from 0 <= row < n by LANES:
        prefetch_next_line(&cursor)
        w = load(weight + row)
        factor = load(projected + row)
        for j in range(4):
            value = load(x + j * stride + row)
            store(panel + j * stride + row, w * value)
            total[j] = fma(factor, value, total[j])
    if r:
        add_lane_sums(projection + column, total[0], total[1], total[2], total[3], 1)


cdef inline void narrow_four_columns(const double* x, Py_ssize_t n, Py_ssize_t stride, const double* sqrt_weights,
                                     const double* r, double* out, Py_ssize_t out_stride, double* projection,
                                     PrefetchState* prefetch_state) noexcept nogil:
    """out = sqrt_weights * x for four columns, both in float32. x' r is still summed in float64."""
    cdef vec total[2][4]
    cdef vec first, second, first_r, second_r
    cdef float_vec sqrt_weight, zero = as_float_vec(splat(0))
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state, n // LANES, x)
    cdef Py_ssize_t row
    cdef int j
    for j in range(4):
        total[0][j] = total[1][j] = splat(0)
    for row from 0 <= row < n // 2 by LANES:
        sqrt_weight = as_float_vec(load(sqrt_weights + row))
        first_r = load(r + 2 * row)
        second_r = load(r + 2 * row + LANES)
        for j in range(4):
            if j % 2:
                prefetch_next_line(&cursor)
            first = load_once(x + j * stride + 2 * row)
            second = load_once(x + j * stride + 2 * row + LANES)
            total[0][j] = fma(first_r, first, total[0][j])
            total[1][j] = fma(second_r, second, total[1][j])
            store(out + j * out_stride + row,
                  from_float_vec(fma_floats(narrow_to_floats(first, second), sqrt_weight, zero)))
    add_lane_sums(projection, total[0][0] + total[1][0], total[0][1] + total[1][1], total[0][2] + total[1][2],
                  total[0][3] + total[1][3], 1)


cdef void add_gram_by_panels(const DotConfig* config, const double* x, Py_ssize_t n_columns, const double* weight,
                             const double* r, double* panel, double* out, double* projection) noexcept nogil:
    """Multiply each panel of a few columns by itself and by all later columns.

    `weight` scales only the panel, which needs no square root and allows negative weights.
    """
    cdef Py_ssize_t width = 4 if n_columns <= MAX_NARROW_COLUMNS else GRAM_PANEL
    cdef Py_ssize_t stride = config.stride, ld = config.ld, first, last, i
    cdef const double* left
    for first from 0 <= first < n_columns by width:
        last = min(first + width, n_columns)
        left = <const double*>panel if weight else x + first * stride
        for i in range(first, last, 4):
            if weight:
                weight_four_columns(x + i * stride, config.n_rows, stride, weight, panel + (i - first) * stride, r,
                                    projection, i, config.prefetch_state)
            add_blocks(TRIANGLE, config, left + (i - first) * stride, 4, x + i * stride, <int>min(n_columns - i, 4),
                       out + i * ld + i)
            add_dot_products(config, left + (i - first) * stride, 4, x + (i + 4) * stride, last - i - 4,
                             out + (i + 4) * ld + i)
        add_dot_products(config, left, width, x + last * stride, n_columns - last, out + last * ld + first)


include "gram_outer_product.pxi"


cdef void add_gram(Columns x, const double* weight, double* panel, Matrix out,
                   PrefetchState* prefetch_state) noexcept nogil:
    if x.low_offset:
        add_double_double_gram(x, weight, panel, out)
    else:
        add_gram_and_project(x, weight, NULL, panel, out, NULL, prefetch_state)


cdef void add_gram_and_project(Columns x, const double* weight, const double* r, double* panel, Matrix out,
                               double* projection, PrefetchState* prefetch_state) noexcept nogil:
    cdef DotConfig config = DotConfig(x.n_rows, x.stride, out.ld, 1, False, prefetch_state)
    if LANES < PAD or x.n_columns < MIN_OUTER_PRODUCT_COLUMNS:
        add_gram_by_panels(&config, x.data, x.n_columns, weight, r, panel, out.data, projection)
        return
    if r:
        project(x, r, projection, prefetch_state)
    add_gram_by_outer_products(&config, x.data, x.n_columns, weight, panel, out.data)


cdef void add_float32_gram_and_project(Columns x, double* weight, const double* r, double* scratch, Matrix out,
                                       double* projection, PrefetchState* prefetch_state) noexcept nogil:
    cdef DotConfig config = DotConfig(x.n_rows // 2, pad_length(x.stride // 2), out.ld, 1, True, prefetch_state)
    cdef Py_ssize_t i, j
    for i from 0 <= i < config.n_rows by LANES:
        store(weight + i,
              from_float_vec(narrow_to_floats(vsqrt(load(weight + 2 * i)), vsqrt(load(weight + 2 * i + LANES)))))
    for j in range(0, x.n_columns, 4):
        narrow_four_columns(x.data + j * x.stride, x.n_rows, x.stride, weight, r, scratch + j * config.stride,
                            config.stride, projection + j, prefetch_state)
    add_gram_by_panels(&config, scratch, x.n_columns, NULL, NULL, NULL, out.data, NULL)


cdef void project(Columns x, const double* r, double* out, PrefetchState* prefetch_state) noexcept nogil:
    cdef DotConfig config = DotConfig(x.n_rows, x.stride, 0, 1, False, prefetch_state)
    cdef Py_ssize_t j
    for j in range(0, x.n_columns, 4):
        add_blocks(FULL, &config, x.data + j * x.stride, 4, r, 1, out + j)


cdef double dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    cdef vec total[PAD]
    cdef Py_ssize_t i
    cdef int k
    for k in range(PAD // LANES):
        total[k] = splat(0)
    for i from 0 <= i < n by PAD:
        for k in range(PAD // LANES):
            total[k] = fma(load(a + i + k * LANES), load(b + i + k * LANES), total[k])
    for k in range(1, PAD // LANES):
        total[0] = total[0] + total[k]
    return lane_sum(total[0])
