# Products with categorical and sparse columns, by gather and scatter-add.
#
# The parameter `entries_per_row` is a compile-time constant, which is 0 if the rows differ in length.

from libc.string cimport memset


cdef enum SparseOperation:
    MULTIPLY, PROJECT, SCATTER

cdef enum:
    MAX_RAGGED_ENTRIES = 3072  # the capacity of the stack buffers for ragged rows
    # Rows are ragged if more than RAGGED_LENGTH_CHANGES of the first RAGGED_SAMPLE_ROWS differ in length from the row
    # before. Each change is likely to be a mispredicted branch.
    RAGGED_SAMPLE_ROWS = 32
    RAGGED_LENGTH_CHANGES = 8

# A load from index PAD - n gives ones in the first n lanes, and zeros in the others.
cdef double[2 * PAD] PREFIX_MASK
PREFIX_MASK[:] = [1] * PAD + [0] * PAD


cdef inline void dd_accumulate_scalar(double* address, Py_ssize_t low_offset, DoubleDouble x) noexcept nogil:
    cdef DoubleDouble total = renormalize(dd_add(double_double(splat(address[0]), splat(address[low_offset])), x))
    address[0] = lane(total.high, 0)
    address[low_offset] = lane(total.low, 0)


cdef inline void transpose_to_rows(const double* columns, Columns x, Py_ssize_t width, double* rows) noexcept nogil:
    cdef const char* source[4]
    cdef Py_ssize_t i, j
    cdef int k
    for j in range(0, width, 4):
        for i in range(0, x.n_rows, 4):
            for k in range(4):
                source[k] = <const char*>(columns + (j + k) * x.stride + i)
            transpose_4x4(source, NO_SHIFT, rows + i * width + j, width)


cdef void scatter_double_double(SparseEntries entries, const double* weight, const double* rows, Py_ssize_t width,
                                Py_ssize_t low_offset, Matrix out) noexcept nogil:
    cdef const double* row
    cdef double* destination
    cdef DoubleDouble scale
    cdef Py_ssize_t i, j, a, b
    for i in range(entries.n_rows):
        row = rows + i * width
        for a in range(entries.row_start[i], entries.row_start[i + 1]):
            destination = out.data + entries.index[a] * out.ld
            scale = two_product(splat(weight[i]), splat(entries.value[a]))
            for j from 0 <= j < width by LANES:
                dd_accumulate(destination + j, destination + out.low_offset + j,
                              dd_multiply(scale, double_double(load(row + j), load(row + low_offset + j))))
            for b in range(entries.row_start[i], a + 1):
                dd_accumulate_scalar(destination + entries.index[b], out.low_offset,
                                     dd_multiply(scale, double_double(splat(entries.value[b]), splat(0))))


cdef inline void scatter_row(Py_ssize_t n_entries, const int* index, const double* value, double weight,
                             const double* row, Py_ssize_t width, double* out, Py_ssize_t ld) noexcept nogil:
    cdef double* destination
    cdef vec dense
    cdef Py_ssize_t j, a, b
    for j from 0 <= j < width by LANES:
        dense = splat(weight) * load(row + j)
        for a in range(n_entries):
            destination = out + index[a] * ld + j
            store(destination, fma(splat(value[a]), dense, load(destination)))
    for a in range(n_entries):
        for b in range(a + 1):
            out[index[a] * ld + index[b]] += (weight * value[a]) * value[b]


cdef inline void apply_sparse_operation(SparseOperation operation, int entries_per_row, SparseEntries entries,
                                        const double* factor, const double* rows, Py_ssize_t width, double* out,
                                        Py_ssize_t ld) noexcept nogil:
    cdef int[MAX_UNROLLED] local_index
    cdef double[MAX_UNROLLED] local_value
    cdef const int* index
    cdef const double* value
    cdef double total, odd_total
    cdef Py_ssize_t i, first, n_entries, a
    for i in range(entries.n_rows):
        first = i * entries_per_row if entries_per_row else entries.row_start[i]
        n_entries = entries_per_row if entries_per_row else entries.row_start[i + 1] - first
        index = entries.index + first
        value = entries.value + first
        if operation == MULTIPLY:
            # Two accumulators, because a single one would be bound by the latency of its additions.
            total = out[i]
            odd_total = factor[index[n_entries - 1]] * value[n_entries - 1] if n_entries & 1 else 0
            for a in range(0, n_entries - 1, 2):
                total += factor[index[a]] * value[a]
                odd_total += factor[index[a + 1]] * value[a + 1]
            out[i] = total + odd_total
        elif operation == PROJECT:
            total = factor[i]
            for a in range(n_entries):
                out[index[a]] += total * value[a]
        elif entries_per_row:
            # Local copies stay in registers. The originals may alias `out`, and would be reloaded after every store.
            for a in range(entries_per_row):
                local_index[a] = index[a]
                local_value[a] = value[a]
            scatter_row(entries_per_row, local_index, local_value, factor[i], rows + i * width, width, out, ld)
        else:
            scatter_row(n_entries, index, value, factor[i], rows + i * width, width, out, ld)


cdef inline void dispatch_row_length(SparseOperation operation, SparseEntries entries, const double* factor,
                                     const double* rows, Py_ssize_t width, double* out, Py_ssize_t ld) noexcept nogil:
    if entries.entries_per_row == 1:
        apply_sparse_operation(operation, 1, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 2:
        apply_sparse_operation(operation, 2, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 3:
        apply_sparse_operation(operation, 3, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 4:
        apply_sparse_operation(operation, 4, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 5:
        apply_sparse_operation(operation, 5, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 6:
        apply_sparse_operation(operation, 6, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 7:
        apply_sparse_operation(operation, 7, entries, factor, rows, width, out, ld)
    elif entries.entries_per_row == 8:
        apply_sparse_operation(operation, 8, entries, factor, rows, width, out, ld)
    else:
        apply_sparse_operation(operation, 0, entries, factor, rows, width, out, ld)


cdef inline bint is_ragged(SparseEntries entries) noexcept nogil:
    """Whether the time of a per-row loop would be dominated by mispredictions of its exit branch."""
    cdef const int* start = entries.row_start
    cdef int n_changes = 0
    cdef Py_ssize_t i
    if entries.entries_per_row or not entries.n_rows or start[entries.n_rows] - start[0] > MAX_RAGGED_ENTRIES:
        return False
    for i in range(1, min(entries.n_rows, RAGGED_SAMPLE_ROWS)):
        n_changes += start[i + 1] - start[i] != start[i] - start[i - 1]
    return n_changes > RAGGED_LENGTH_CHANGES


cdef void multiply_sparse(SparseEntries entries, const double* vector, double* out) noexcept nogil:
    if not is_ragged(entries):
        dispatch_row_length(MULTIPLY, entries, vector, NULL, 0, out, 0)
        return
    # One loop computes all the terms, and each row then sums them PAD at a time.
    cdef double[MAX_RAGGED_ENTRIES + PAD] terms
    cdef Py_ssize_t first = entries.row_start[0], n_entries = entries.row_start[entries.n_rows] - first
    cdef Py_ssize_t i, position, end, k
    cdef vec total
    cdef bits in_row
    for k in range(n_entries):
        terms[k] = vector[entries.index[first + k]] * entries.value[first + k]
    memset(&terms[n_entries], 0, PAD * sizeof(double))
    for i in range(entries.n_rows):
        position, end, total = entries.row_start[i] - first, entries.row_start[i + 1] - first, splat(0)
        while end - position > PAD:
            for k from 0 <= k < PAD by LANES:
                total = total + load(&terms[position + k])
            position += PAD
        for k from 0 <= k < PAD by LANES:
            in_row = is_positive(load(&PREFIX_MASK[PAD - (end - position) + k]))
            total = total + where(in_row, load(&terms[position + k]), splat(0))
        out[i] += lane_sum(total)


cdef void project_sparse(SparseEntries entries, const double* r, double* out) noexcept nogil:
    if not is_ragged(entries):
        dispatch_row_length(PROJECT, entries, r, NULL, 0, out, 0)
        return
    # Each row writes its factor PAD entries at a time, and the next row overwrites the excess.
    cdef double[MAX_RAGGED_ENTRIES + PAD] factors
    cdef Py_ssize_t first = entries.row_start[0], i, position, k
    for i in range(entries.n_rows):
        position = entries.row_start[i] - first
        while True:
            for k from 0 <= k < PAD by LANES:
                store(&factors[position + k], splat(r[i]))
            position += PAD
            if position >= entries.row_start[i + 1] - first:
                break
    for k in range(entries.row_start[entries.n_rows] - first):
        out[entries.index[first + k]] += factors[k] * entries.value[first + k]


cdef void project_sparse_double_double(SparseEntries entries, const double* r, double* out,
                                       Py_ssize_t low_offset) noexcept nogil:
    cdef Py_ssize_t i, k
    for i in range(entries.n_rows):
        for k in range(entries.row_start[i], entries.row_start[i + 1]):
            dd_accumulate_scalar(out + entries.index[k], low_offset, two_product(splat(r[i]), splat(entries.value[k])))


cdef void add_sparse_gram(Columns x, SparseEntries entries, const double* weight, double* rows,
                          Matrix out) noexcept nogil:
    # The columns beyond x.n_columns are targets or zeros, so the entries that they add to are unread or unchanged.
    cdef Py_ssize_t width = (x.n_columns + max(LANES, 4) - 1) & -max(LANES, 4), low_offset = x.n_rows * width
    transpose_to_rows(x.data, x, width, rows)
    if x.low_offset:
        transpose_to_rows(x.data + x.low_offset, x, width, rows + low_offset)
        scatter_double_double(entries, weight, rows, width, low_offset, out)
    else:
        dispatch_row_length(SCATTER, entries, weight, rows, width, out.data, out.ld)
