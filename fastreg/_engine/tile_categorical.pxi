# Load categorical parts as sparse entries, and categorical or CSR parts as dense columns. Included by tile.pyx.

ctypedef fused CategoryCode:
    int8_t
    int16_t
    int32_t
    int64_t


cdef void decode_categories(Tile* tile, const TablePart* part, int* columns, double* values) noexcept nogil:
    """Set each row's column within `part` (or -1) and its value, which is non-finite for a missing or invalid code."""
    cdef double* codes = tile.row_buffers[0]
    cdef double n_codes = part.n_codes
    cdef Py_ssize_t i, n = tile.rows.n_rows
    pack_array(part.codes, tile.rows, NULL, codes, 0)
    if part.values.n_blocks:
        pack_array(part.values, tile.rows, NULL, values, 0)
    else:
        fill_values(values, n, 1)
    for i in range(n):
        if 0 <= codes[i] < n_codes and isfinite(values[i]):
            columns[i] = part.positions[<int>codes[i]]
            continue
        values[i] = INFINITY if codes[i] >= n_codes or isinf(values[i]) else NAN
        columns[i] = 0 if part.width else -1
        if not part.width:
            tile.x.data[i] = values[i]
            tile.n_ones = 0


cdef inline bint look_up_columns(const CategoryCode* codes, const TablePart* part, Py_ssize_t n_rows, int first_column,
                                 int* out, int step) noexcept nogil:
    cdef const int* positions = part.positions
    cdef size_t n_codes = part.n_codes
    cdef Py_ssize_t i
    for i in range(n_rows):
        if <size_t>codes[i] >= n_codes:
            return False
        out[i * step] = first_column + positions[codes[i]]
    return True


cdef bint try_decode_contiguous(const Tile* tile, const TablePart* part, int first_column, int* out) noexcept nogil:
    """Fast path of `decode_categories` that writes the indices of entries of value 1. Return False if inapplicable."""
    cdef const StridedBlock* block = part.codes.blocks
    cdef Py_ssize_t start = tile.rows.start, n = tile.rows.n_rows
    cdef int step = tile.entries.entries_per_row
    if part.values.n_blocks or tile.rows.order or part.codes.n_blocks != 1 or not is_contiguous(block):
        return False
    if block.dtype == INT8:
        return look_up_columns(<const int8_t*>block.data + start, part, n, first_column, out, step)
    elif block.dtype == INT16:
        return look_up_columns(<const int16_t*>block.data + start, part, n, first_column, out, step)
    elif block.dtype == INT32 or block.dtype == UINT32:
        return look_up_columns(<const int32_t*>block.data + start, part, n, first_column, out, step)
    return block.dtype == INT64 and look_up_columns(<const int64_t*>block.data + start, part, n, first_column, out,
                                                    step)


cdef void pack_entries(Tile* tile, const ColumnLayout* layout) noexcept nogil:
    """Fill tile.entries. Each row has one entry per categorical part, followed by its entries of the CSR part."""
    cdef const TableView* view = layout.view
    cdef const TablePart* sparse = NULL
    cdef int* columns = <int*>tile.row_buffers[1]
    cdef double* values = tile.row_buffers[2]
    cdef Py_ssize_t n = tile.rows.n_rows, slot = 0, i, j
    cdef int first_column
    for j in range(view.n_parts):
        if view.parts[j].kind == SPARSE:
            sparse = &view.parts[j]
            pack_sparse(tile, layout, sparse, <int>layout.part_column[j])
    if not sparse:
        set_uniform_row_starts(&tile.entries, n, <int>layout.n_categorical)
        fill_values(tile.entries.value, n * layout.n_categorical, 1)
    cdef SparseEntries entries = tile.entries
    for j in range(view.n_parts):
        if view.parts[j].kind != CATEGORICAL:
            continue
        first_column = <int>layout.part_column[j]
        if sparse or not try_decode_contiguous(tile, &view.parts[j], first_column, entries.index + slot):
            decode_categories(tile, &view.parts[j], columns, values)
            for i in range(n):
                entries.index[entries.row_start[i] + slot] = first_column + columns[i]
                entries.value[entries.row_start[i] + slot] = values[i]
        slot += 1
    tile.entries.n_rows = n


cdef void expand_to_dense(Tile* tile, const TablePart* part, const double* shift, double* out) noexcept nogil:
    """Write a categorical or CSR part as dense columns."""
    cdef SparseEntries entries = tile.stored
    cdef int* columns = <int*>tile.row_buffers[1]
    cdef double* values = tile.row_buffers[2]
    cdef Py_ssize_t n = tile.rows.n_rows, stride = tile.x.stride, i, j, k
    for j in range(part.width):
        fill_values(out + j * stride, n, -shift[j] if shift else 0)
    if part.kind == CATEGORICAL:
        decode_categories(tile, part, columns, values)
        for i in range(n):
            if columns[i] >= 0:
                out[columns[i] * stride + i] += values[i]
    else:
        read_csr_rows(tile.rows, part, 0, entries)
        for i in range(n):
            for k in range(entries.row_start[i], entries.row_start[i + 1]):
                out[entries.index[k] * stride + i] += entries.value[k]
