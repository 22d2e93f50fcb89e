# The running sums of sliding windows, one window in each lane.

cdef inline void add_window_row_as(SolveMode mode, const WindowRowUpdate* update) noexcept nogil:
    cdef Matrix row = update.row, before = update.before, after = update.after
    cdef Matrix remainder = update.remainder, total = update.total
    cdef Py_ssize_t size = row.ld - 1, i, j
    cdef DoubleDouble weight = from_float64(get_entry(mode, row, 0, size).high), scaled, updated
    # after = before + weight * x x'
    for i in range(size):
        scaled = mode_multiply(mode, weight, get_entry(mode, row, 0, i))
        for j in range(i + 1):
            updated = mode_multiply_add(mode, get_entry(mode, before, i, j), scaled, get_entry(mode, row, 0, j))
            set_entry(mode, after, i, j, updated)
            if total.data:
                if mode.use_double_double:
                    updated = dd_add(updated, get_entry(mode, remainder, i, j))
                else:
                    updated = from_float64(updated.high + get_entry(mode, remainder, i, j).high)
                set_entry(mode, total, i, j, updated)
    cdef vec n_rows = load_value(mode, before.data, size * size) + load_value(mode, row.data, 0)
    store_value(mode, after.data, size * size, n_rows)
    if total.data:
        store_value(mode, total.data, size * size, n_rows + load_value(mode, remainder.data, size * size))


cdef void add_window_row(const WindowRowUpdate* update) noexcept nogil:
    if update.row.low_offset:
        add_window_row_as(SolveMode(True, True), update)
    else:
        add_window_row_as(SolveMode(False, True), update)
