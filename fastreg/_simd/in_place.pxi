# Products with float rows or columns that are read in place, without packing. In a pass that computes no Gram matrix,
# the copy into a tile would take most of the time.
#
# `itemsize` is a compile-time constant. A row's last vector overlaps the one before it, and `get_tail_mask` selects its
# lanes that do not overlap.

cdef enum:
    PREFETCH_DISTANCE = 8  # in columns

cdef double[8] LANE_INDICES = [0, 1, 2, 3, 4, 5, 6, 7]


cdef inline bits get_tail_mask(Py_ssize_t width) noexcept nogil:
    return less(splat(-width & (LANES - 1)) - splat(0.5), load(LANE_INDICES))


cdef inline vec load_as_float64(int itemsize, const char* start, Py_ssize_t i) noexcept nogil:
    return load(start + 8 * i) if itemsize == 8 else load_floats(start + 4 * i)


cdef inline void multiply_rows(int itemsize, const InPlaceMatrix* x, RowSelection rows, const double* shift,
                               const double* vector, double* out, PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t last = x.width - LANES, row_stride = x.row_stride, n_rows = rows.n_rows, i, j
    cdef const char* row = x.rows + rows.start * row_stride
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state,
                                                        (n_rows // 4) * ((last + LANES - 1) // LANES + 1), row)
    cdef vec last_factor = where(get_tail_mask(x.width), load(vector + last), splat(0))
    cdef vec last_shift = load(shift + last), center, factor
    cdef vec total[4]
    cdef int k
    for i in range(0, n_rows, 4):
        for k in range(4):
            total[k] = (load_as_float64(itemsize, row + k * row_stride, last) - last_shift) * last_factor
        for j from 0 <= j < last by LANES:
            prefetch_next_line(&cursor)
            center = load(shift + j)
            factor = load(vector + j)
            for k in range(4):
                total[k] = fma(load_as_float64(itemsize, row + k * row_stride, j) - center, factor, total[k])
        prefetch_next_line(&cursor)
        add_lane_sums(out + i, total[0], total[1], total[2], total[3], 1)
        row += 4 * row_stride


cdef inline vec add_weighted_rows(int itemsize, const char* address, Py_ssize_t row_stride, const vec* r, vec center,
                                  vec total) noexcept nogil:
    cdef vec even = (load_as_float64(itemsize, address, 0) - center) * r[0]
    cdef vec odd = (load_as_float64(itemsize, address + row_stride, 0) - center) * r[1]
    cdef int k
    for k in range(2, 8, 2):
        even = fma(load_as_float64(itemsize, address + k * row_stride, 0) - center, r[k], even)
        odd = fma(load_as_float64(itemsize, address + (k + 1) * row_stride, 0) - center, r[k + 1], odd)
    return total + (even + odd)


cdef inline void project_rows(int itemsize, const InPlaceMatrix* x, RowSelection rows, const double* shift,
                              const double* r, double* out, PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t last = x.width - LANES, row_stride = x.row_stride, n_rows = rows.n_rows, i, j
    cdef const char* row = x.rows + rows.start * row_stride
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state,
                                                        (n_rows // 8) * ((last + LANES - 1) // LANES + 1), row)
    cdef vec last_total = splat(0)
    cdef vec factor[8]
    cdef int k
    for i in range(0, n_rows, 8):
        for k in range(8):
            factor[k] = splat(r[i + k])
        for j from 0 <= j < last by LANES:
            prefetch_next_line(&cursor)
            store(out + j,
                  add_weighted_rows(itemsize, row + itemsize * j, row_stride, factor, load(shift + j), load(out + j)))
        prefetch_next_line(&cursor)
        last_total = add_weighted_rows(itemsize, row + itemsize * last, row_stride, factor, load(shift + last),
                                       last_total)
        row += 8 * row_stride
    store(out + last, load(out + last) + where(get_tail_mask(x.width), last_total, splat(0)))


cdef inline void multiply_columns(int itemsize, int n_columns, const InPlaceMatrix* x, Py_ssize_t first,
                                  RowSelection rows, const double* shift, const double* vector,
                                  double* out) noexcept nogil:
    """`n_columns` is a compile-time constant.

    Each column prefetches the one PREFETCH_DISTANCE further on, which after the last column is in the next tile.
    """
    cdef const char* column[4]
    cdef const char* prefetch_column[4]
    cdef vec center[4]
    cdef vec factor[4]
    cdef vec total
    cdef Py_ssize_t n_rows = rows.n_rows, i, index
    cdef int j
    for j in range(n_columns):
        column[j] = x.columns[first + j] + rows.start * itemsize
        index = first + j + min(x.width, PREFETCH_DISTANCE)
        prefetch_column[j] = (
            x.columns[index] if index < x.width else x.columns[index - x.width] + n_rows * itemsize
        ) + rows.start * itemsize
        center[j] = splat(shift[first + j])
        factor[j] = splat(vector[first + j])
    for i from 0 <= i < n_rows by PAD:
        for j in range(n_columns):
            prefetch(prefetch_column[j] + i * itemsize)
        for index from i <= index < i + PAD by LANES:
            total = load(out + index)
            for j in range(n_columns):
                total = fma(load_as_float64(itemsize, column[j], index) - center[j], factor[j], total)
            store(out + index, total)


cdef inline void project_columns(int itemsize, int n_columns, const char** columns, RowSelection rows,
                                 const double* shift, const double* r, double* out) noexcept nogil:
    """`n_columns` is a compile-time constant. Each column has `n_sums` accumulators, to hide the FMA latency."""
    cdef const char* column[4]
    cdef vec total[4][2]
    cdef vec center[4]
    cdef Py_ssize_t n_rows = rows.n_rows, i
    cdef int n_sums = min(PAD // LANES, 2), j, k
    for j in range(n_columns):
        column[j] = columns[j] + rows.start * itemsize
        center[j] = splat(shift[j])
        total[j][0] = total[j][1] = splat(0)
    for i from 0 <= i < n_rows by n_sums * LANES:
        for k in range(n_sums):
            for j in range(n_columns):
                total[j][k] = fma(load_as_float64(itemsize, column[j], i + k * LANES) - center[j],
                                  load(r + i + k * LANES), total[j][k])
    if n_columns == 4:
        add_lane_sums(out, total[0][0] + total[0][1], total[1][0] + total[1][1], total[2][0] + total[2][1],
                      total[3][0] + total[3][1], 1)
    else:
        out[0] += lane_sum(total[0][0] + total[0][1])


cdef inline void multiply_in_place_as(int itemsize, const InPlaceMatrix* x, RowSelection rows, const double* shift,
                                      const double* vector, double* out, PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t j, n_blocked_columns = x.width & -4
    if not x.columns:
        multiply_rows(itemsize, x, rows, shift, vector, out, prefetch_state)
        return
    for j in range(0, n_blocked_columns, 4):
        multiply_columns(itemsize, 4, x, j, rows, shift, vector, out)
    for j in range(n_blocked_columns, x.width):
        multiply_columns(itemsize, 1, x, j, rows, shift, vector, out)


cdef inline void project_in_place_as(int itemsize, const InPlaceMatrix* x, RowSelection rows, const double* shift,
                                     const double* r, double* out, PrefetchState* prefetch_state) noexcept nogil:
    cdef Py_ssize_t j, n_blocked_columns = x.width & -4
    if not x.columns:
        project_rows(itemsize, x, rows, shift, r, out, prefetch_state)
        return
    # Iterate in reverse, since the columns that were multiplied last are the most likely to be cached.
    for j in range(x.width - 1, n_blocked_columns - 1, -1):
        project_columns(itemsize, 1, x.columns + j, rows, shift + j, r, out + j)
    for j in range(n_blocked_columns - 4, -1, -4):
        project_columns(itemsize, 4, x.columns + j, rows, shift + j, r, out + j)


cdef void multiply_in_place(const InPlaceMatrix* x, RowSelection rows, const double* shift, const double* vector,
                            double* out, PrefetchState* prefetch_state) noexcept nogil:
    if x.itemsize == 8:
        multiply_in_place_as(8, x, rows, shift, vector, out, prefetch_state)
    else:
        multiply_in_place_as(4, x, rows, shift, vector, out, prefetch_state)


cdef void project_in_place(const InPlaceMatrix* x, RowSelection rows, const double* shift, const double* r, double* out,
                           PrefetchState* prefetch_state) noexcept nogil:
    if x.itemsize == 8:
        project_in_place_as(8, x, rows, shift, r, out, prefetch_state)
    else:
        project_in_place_as(4, x, rows, shift, r, out, prefetch_state)
