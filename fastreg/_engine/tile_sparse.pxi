# Load the rows of a CSR matrix. Included by tile.pyx.
#
# Numeric columns stacked before or after one-hot columns are stored in most rows. A row with k entries costs k^2 / 2
# scattered additions, so those columns are promoted to the dense part of the tile.

cdef enum:
    N_SAMPLED_ROWS = 64  # rows from which the promoted columns are chosen
    MAX_PROMOTED_COLUMNS = 256  # at either end


cdef Py_ssize_t count_promoted_columns(const int* n_stored, Py_ssize_t n_columns, Py_ssize_t n_sampled) noexcept nogil:
    """Return the length of the prefix of columns whose promotion saves most work."""
    cdef double dense_cost = 0.6  # of a value in a dense column, relative to a stored entry
    cdef double gain = 0, best_gain = 0
    cdef Py_ssize_t best_length = 0, j
    for j in range(n_columns):
        gain += n_stored[j] - dense_cost * n_sampled
        if gain > best_gain:
            best_gain = gain
            best_length = j + 1
    return best_length


cdef void find_promoted_columns(TablePart* part, Py_ssize_t n_rows) noexcept nogil:
    cdef int[2][MAX_PROMOTED_COLUMNS] n_stored  # indexed by distance from the first column, and from the last
    cdef Py_ssize_t n_sampled = min(n_rows, N_SAMPLED_ROWS), sample, row, column, k
    memset(n_stored, 0, sizeof(n_stored))
    for sample in range(n_sampled):
        row = sample * n_rows // n_sampled
        for k in range(get_index(part.row_start, row), get_index(part.row_start, row + 1)):
            column = get_index(part.indices, k)
            if column < MAX_PROMOTED_COLUMNS:
                n_stored[0][column] += 1
            if part.width - 1 - column < MAX_PROMOTED_COLUMNS:
                n_stored[1][part.width - 1 - column] += 1
    part.n_leading = count_promoted_columns(n_stored[0], min(part.width, MAX_PROMOTED_COLUMNS), n_sampled)
    part.n_trailing = count_promoted_columns(n_stored[1], min(part.width - part.n_leading, MAX_PROMOTED_COLUMNS),
                                             n_sampled)


cdef inline void add_to_indices(IndexArray indices, Py_ssize_t first, Py_ssize_t n_indices, Py_ssize_t addend,
                                int* out) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n_indices):
        out[k] = <int>(get_index(indices, first + k) + addend)


cdef void read_csr_rows(RowSelection rows, const TablePart* part, int first_column, SparseEntries out) noexcept nogil:
    """Copy the stored entries of `rows`, as one contiguous run unless rows.order is set."""
    cdef Py_ssize_t run_rows = 1 if rows.order else rows.n_rows, n_copied = 0, i = 0, row, first, n
    while i < rows.n_rows:
        row = get_row_index(rows, i)
        first = get_index(part.row_start, row)
        n = get_index(part.row_start, row + run_rows) - first
        add_to_indices(part.row_start, row, run_rows, n_copied - first, out.row_start + i)
        add_to_indices(part.indices, first, n, first_column, out.index + n_copied)
        pack_array(part.values, RowSelection(first, n, NULL), NULL, out.value + n_copied, 0)
        n_copied += n
        i += run_rows
    out.row_start[rows.n_rows] = <int>n_copied


cdef inline void extract_column(SparseEntries stored, int column, bint trailing, Py_ssize_t n_rows, int* first,
                                int* end, double* out) noexcept nogil:
    """Move `column` from entries first[i] to end[i] of each row, where it can only be the first or last, to `out`."""
    cdef Py_ssize_t i
    cdef int entry
    for i in range(n_rows):
        entry = end[i] - 1 if trailing else first[i]
        if first[i] < end[i] and stored.index[entry] == column:
            out[i] = stored.value[entry]
            if trailing:
                end[i] = entry
            else:
                first[i] = entry + 1
        else:
            out[i] = 0


cdef void extract_promoted_columns(Tile* tile, const ColumnLayout* layout, const TablePart* part, int first_column,
                                   int* first, int* end) noexcept nogil:
    cdef Py_ssize_t n_promoted = part.n_leading + part.n_trailing, stride = tile.x.stride, j
    cdef double* out = tile.x.data + layout.first_promoted_column * stride
    for j in range(part.n_leading):
        extract_column(tile.stored, first_column + <int>j, False, tile.rows.n_rows, first, end, out + j * stride)
    for j in range(n_promoted - 1, part.n_leading - 1, -1):
        extract_column(tile.stored, first_column + <int>get_promoted_column(part, j), True, tile.rows.n_rows, first,
                       end, out + j * stride)
    for j in range(n_promoted if tile.x.low_offset else 0):
        memcpy(out + tile.x.low_offset + j * stride, out + j * stride, tile.rows.n_rows * sizeof(double))


cdef inline void set_uniform_row_starts(SparseEntries* entries, Py_ssize_t n_rows, int per_row) noexcept nogil:
    cdef Py_ssize_t i
    entries.entries_per_row = per_row
    for i in range(n_rows + 1):
        entries.row_start[i] = <int>i * per_row


cdef inline void copy_run(SparseEntries source, Py_ssize_t first, SparseEntries out,
                          Py_ssize_t destination) noexcept nogil:
    """Copy MAX_UNROLLED entries, which needs no branch. The next row overwrites any excess."""
    memcpy(out.index + destination, source.index + first, MAX_UNROLLED * sizeof(int))
    memcpy(out.value + destination, source.value + first, MAX_UNROLLED * sizeof(double))


cdef void copy_rows(SparseEntries stored, const int* first, const int* end, Py_ssize_t n_rows, int n_reserved,
                    SparseEntries out) noexcept nogil:
    """Copy entries first[i] to end[i] of each row, leaving `n_reserved` free entries at its start."""
    cdef int destination = 0, k
    cdef Py_ssize_t i
    for i in range(n_rows):
        out.row_start[i] = destination
        destination += n_reserved
        for k from 0 <= k < end[i] - first[i] by MAX_UNROLLED:
            copy_run(stored, first[i] + k, out, destination + k)
        destination += end[i] - first[i]
    out.row_start[n_rows] = destination


cdef void pad_rows(SparseEntries stored, const int* first, const int* end, Py_ssize_t n_rows, int n_reserved,
                   int last_column, SparseEntries out) noexcept nogil:
    """Like `copy_rows`, but pad each row to out.per_row entries with zeros in `last_column`."""
    cdef Py_ssize_t destination, i, k
    for i in range(n_rows):
        destination = i * out.entries_per_row + n_reserved
        copy_run(stored, first[i], out, destination)
        destination += end[i] - first[i]
        for k in range(MAX_UNROLLED):
            out.index[destination + k] = last_column
        memset(out.value + destination, 0, MAX_UNROLLED * sizeof(double))


cdef void pack_sparse(Tile* tile, const ColumnLayout* layout, const TablePart* part, int part_column) noexcept nogil:
    """Fill the promoted columns and the entries, reserving one entry per row for each categorical part."""
    cdef int* first = <int*>tile.row_buffers[0]
    cdef int* end = <int*>tile.row_buffers[1]
    cdef int first_column = part_column - <int>part.n_leading, n_reserved = <int>layout.n_categorical
    cdef int max_row_entries = 0, n_entries = 0
    cdef Py_ssize_t n = tile.rows.n_rows, i
    read_csr_rows(tile.rows, part, first_column, tile.stored)
    memcpy(first, tile.stored.row_start, n * sizeof(int))
    memcpy(end, tile.stored.row_start + 1, n * sizeof(int))
    extract_promoted_columns(tile, layout, part, first_column, first, end)
    for i in range(n):
        max_row_entries = max(max_row_entries, end[i] - first[i])
        n_entries += end[i] - first[i]

    # For short rows of similar length, branch mispredictions cost more than padding with zeros.
    cdef double min_fill_ratio = 0.6
    cdef bint is_uniform = (n_reserved + max_row_entries <= MAX_UNROLLED
                            and n_entries >= min_fill_ratio * max_row_entries * n)
    cdef bint needs_padding = is_uniform and n_entries != max_row_entries * n
    if not n_reserved and n_entries == tile.stored.row_start[n] and not needs_padding:
        tile.entries, tile.stored = tile.stored, tile.entries
        tile.entries.entries_per_row = max_row_entries if is_uniform else 0
    elif is_uniform:
        set_uniform_row_starts(&tile.entries, n, n_reserved + max_row_entries)
        pad_rows(tile.stored, first, end, n, n_reserved, <int>layout.n_columns - 1, tile.entries)
    else:
        tile.entries.entries_per_row = 0
        copy_rows(tile.stored, first, end, n, n_reserved, tile.entries)
