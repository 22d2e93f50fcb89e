"""Load rows of a table into a tile: float64, shifted, with inactive rows zeroed."""

from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, NAN, isfinite, isinf
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint64_t
from libc.string cimport memcpy, memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport (
    FLOAT32, FLOAT64, INT16, INT32, INT64, INT8, MAX_STREAMS, MAX_UNROLLED, PAD, UINT32, PrefetchStream, pad_length,
)

cdef enum:
    MAX_TILE_DOUBLES = 1 << 19
    DEFAULT_TILE_ROWS = 256
    # Very narrow tiles have more rows, to amortise their set-up.
    MAX_NARROW_COLUMNS = 8
    NARROW_TILE_ROWS = 512
    # In this range of widths, a shorter tile and the rows that it is packed from stay in L2.
    MIN_MEDIUM_COLUMNS = 49
    MAX_MEDIUM_COLUMNS = 200
    MEDIUM_TILE_ROWS = 192
    MAX_PREFETCHED_ROW_STRIDE = 16  # bytes; a column with a larger stride uses too little of each cache line
    CACHE_LINE = 64


cdef inline Py_ssize_t get_promoted_column(const TablePart* part, Py_ssize_t j) noexcept nogil:
    """Return the index within `part` of its j-th promoted (leading or trailing) column."""
    return j if j < part.n_leading else j + part.width - part.n_leading - part.n_trailing


cdef InPlaceMatrix find_in_place(const TableView* view, const char** columns) noexcept nogil:
    """Describe X for reading in place, or return width 0. `columns` has space for one pointer per column."""
    cdef InPlaceMatrix x = InPlaceMatrix(NULL, columns, 0, 0, 0), unsupported = x
    cdef const StridedBlock* block
    cdef const TablePart* part = view.parts
    cdef Py_ssize_t j
    while x.width < view.width and not view.transform:
        block = part.values.blocks
        if part.kind != DENSE or part.values.n_blocks != 1 or block.dtype not in (FLOAT64, FLOAT32) or (
            block.is_byte_swapped or block.mask or x.itemsize not in (0, block.itemsize)
        ):
            return unsupported
        x.itemsize = block.itemsize
        if block.column_stride == x.itemsize and block.n_columns == view.width >= simd.lanes:
            return InPlaceMatrix(block.data, NULL, view.width, block.row_stride, x.itemsize)
        if block.row_stride != x.itemsize:
            return unsupported
        for j in range(part.width):
            columns[x.width + j] = block.data + j * block.column_stride
        x.width += part.width
        part += 1
    return x


cdef int raise_too_many_entries() except -1 with gil:
    raise ValueError("the sparse matrix has too many entries in a row: the limit is 4,000,000")


cdef int plan_layout(ColumnLayout* layout, const TableView* view, bint scatters, Arena arena) except -1 nogil:
    cdef Py_ssize_t max_columns = 1 + view.width + view.n_targets + view.n_parts, column = 1, n_promoted, i, j
    cdef const TablePart* part
    cdef int kind
    memset(layout, 0, sizeof(ColumnLayout))
    layout.view = view
    layout.scatters = scatters
    layout.position = <Py_ssize_t*>arena.allocate((max_columns + view.n_parts + view.width) * sizeof(Py_ssize_t))
    layout.part_column = layout.position + max_columns
    layout.in_place = find_in_place(view, <const char**>(layout.part_column + view.n_parts))
    layout.position[0] = 0
    for kind in range(DENSE, SPARSE + 1):
        for i in range(view.n_parts):
            part = &view.parts[i]
            n_promoted = part.n_leading + part.n_trailing if scatters else 0
            if kind == DENSE and n_promoted:
                layout.first_promoted_column = column
                for j in range(n_promoted):
                    layout.position[column + j] = part.position + get_promoted_column(part, j)
                column += n_promoted
            if kind != <int>(part.kind if scatters else DENSE):
                continue
            if kind == CATEGORICAL:
                # Rows of the reference level add to a discard column, which avoids a branch.
                layout.position[column] = -1
                column += 1
                layout.n_categorical += 1
            layout.part_column[i] = column
            for j in range(part.width - n_promoted):
                layout.position[column + j] = part.position + (part.n_leading if n_promoted else 0) + j
            column += part.width - n_promoted
        if kind == DENSE:
            layout.n_dense = column
    layout.n_columns = column
    if layout.n_columns <= MAX_NARROW_COLUMNS:
        layout.tile_rows = NARROW_TILE_ROWS
    elif MIN_MEDIUM_COLUMNS <= layout.n_dense <= MAX_MEDIUM_COLUMNS:
        layout.tile_rows = MEDIUM_TILE_ROWS
    else:
        layout.tile_rows = DEFAULT_TILE_ROWS
    layout.tile_rows = min(layout.tile_rows, pad_length(MAX_TILE_DOUBLES // layout.n_dense + 1),
                           pad_length(view.n_rows + 1))
    layout.max_entries = layout.n_categorical * layout.tile_rows
    layout.entries_per_row = layout.n_categorical
    for i in range(view.n_parts):
        part = &view.parts[i]
        if part.kind == SPARSE:
            layout.max_entries += max(min(part.max_row_entries * layout.tile_rows, part.values.blocks.n_rows),
                                      MAX_UNROLLED * layout.tile_rows)
            layout.entries_per_row += estimate_scattered_entries(part, view.n_rows) if scatters else 0
    if layout.max_entries > INT_MAX // 2:
        raise_too_many_entries()
    return 0


cdef int allocate_entries(SparseEntries* entries, const ColumnLayout* layout, Arena arena) except -1 nogil:
    # Rows are copied in runs of MAX_UNROLLED, which may end past the last entry.
    cdef Py_ssize_t n_entries = layout.max_entries + 2 * MAX_UNROLLED
    cdef int* index = <int*>arena.allocate((n_entries + layout.tile_rows + 1) * sizeof(int))
    entries[0] = SparseEntries(index + n_entries, index, arena.allocate_doubles(n_entries), 0, 0)
    return 0


cdef int allocate_tile(Tile* tile, const ColumnLayout* layout, bint use_double_double, Arena arena) except -1 nogil:
    # A stride of an odd number of cache lines distributes the columns over the cache sets.
    cdef Py_ssize_t stride = layout.tile_rows | PAD, width = pad_length(layout.n_dense), i
    cdef const RowTransform* transform = layout.view.transform
    cdef Py_ssize_t n_planes = 2 if use_double_double or transform else 1
    cdef double* memory = arena.allocate_doubles((n_planes * width + 2 + N_ROW_BUFFERS) * stride)
    tile.x = Columns(memory, layout.n_dense, 0, stride, 0)
    tile.low_offset = width * stride
    for i in range(n_planes):
        memset(memory + (i * width + layout.n_dense) * stride, 0, (width - layout.n_dense) * stride * sizeof(double))
    memory += n_planes * width * stride
    tile.weight_buffer = memory
    tile.offset = memory + stride if layout.view.offset.n_blocks else NULL
    for i in range(N_ROW_BUFFERS):
        tile.row_buffers[i] = memory + (2 + i) * stride
    tile.has_low_parts = transform != NULL
    if transform:
        tile.transform_scratch = <Py_ssize_t*>arena.allocate(
            transform.n_scratch_columns * (stride + transform.n_extra_scratch_rows) * sizeof(Py_ssize_t)
        )
    tile.n_ones = tile.streams_end = tile.output.row_bytes = 0
    memset(&tile.prefetch_state, 0, sizeof(PrefetchState) - sizeof(tile.prefetch_state.streams))
    tile.entries = tile.stored = SparseEntries(NULL, NULL, NULL, 0, 0)
    if layout.scatters:
        allocate_entries(&tile.entries, layout, arena)
    if layout.max_entries > layout.n_categorical * layout.tile_rows:
        allocate_entries(&tile.stored, layout, arena)
    return 0


cdef inline const StridedBlock* find_block(ChunkedArray array, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t low = 0, high = array.n_blocks, middle
    while high - low > 1:
        middle = (low + high) // 2
        if array.blocks[middle].first_row <= row:
            low = middle
        else:
            high = middle
    return &array.blocks[low]


cdef inline Py_ssize_t get_row_index(RowSelection rows, Py_ssize_t i) noexcept nogil:
    return rows.order[rows.start + i] if rows.order else rows.start + i


cdef inline void pack_blocks(ChunkedArray array, RowSelection rows, const double* shift, double* out, Py_ssize_t stride,
                             PrefetchState* prefetch_state) noexcept nogil:
    cdef const StridedBlock* block
    cdef Py_ssize_t n_packed = 0, n, row
    if array.n_blocks == 1:
        simd.pack_block(array.blocks, rows, shift, out, stride, prefetch_state)
        return
    while n_packed < rows.n_rows:
        row = get_row_index(rows, n_packed)
        block = find_block(array, row)
        n = 1 if rows.order else min(rows.n_rows - n_packed, block.first_row + block.n_rows - row)
        simd.pack_block(block, RowSelection(rows.start + n_packed, n, rows.order), shift, out + n_packed, stride,
                        prefetch_state)
        n_packed += n


cdef void pack_array(ChunkedArray array, RowSelection rows, const double* shift, double* out,
                     Py_ssize_t stride) noexcept nogil:
    pack_blocks(array, rows, shift, out, stride, NULL)


cdef inline void fill_values(double* values, Py_ssize_t n_values, double value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n_values):
        values[i] = value


include "tile_sparse.pxi"
include "tile_categorical.pxi"


cdef void pack_parts(Tile* tile, const ColumnLayout* layout, LoadOptions load_options,
                     Py_ssize_t plane_offset) noexcept nogil:
    cdef const TableView* view = layout.view
    cdef const TablePart* part
    cdef const double* shift
    cdef double* out
    cdef bint is_target
    cdef Py_ssize_t i
    for i in range(view.n_parts):
        part = &view.parts[i]
        is_target = part.position > view.width
        if not (is_target or load_options.loads_features) or (layout.scatters and part.kind != DENSE):
            continue
        out = tile.x.data + plane_offset + layout.part_column[i] * tile.x.stride
        shift = NULL
        if load_options.shift and not plane_offset and not (is_target and load_options.subtract_offset):
            shift = load_options.shift + layout.part_column[i]
        if part.kind != DENSE:
            expand_to_dense(tile, part, shift, out)
        else:
            pack_blocks(part.values, tile.rows, shift, out, tile.x.stride, &tile.prefetch_state)


cdef void pack_tile(Tile* tile, const ColumnLayout* layout, RowSelection rows, LoadOptions load_options) noexcept nogil:
    """Copy `rows` without zeroing inactive rows. The padding is undefined."""
    cdef const TableView* view = layout.view
    tile.rows = rows
    tile.x.n_rows = pad_length(rows.n_rows)
    tile.x.low_offset = tile.low_offset if load_options.use_double_double else 0
    tile.entries.n_rows = 0
    tile.weighted = view.weights.n_blocks > 0
    tile.weight = tile.weight_buffer if tile.weighted else tile.x.data
    tile.in_place = False
    if tile.n_ones < tile.x.n_rows:
        fill_values(tile.x.data, tile.x.n_rows, 1)
        tile.n_ones = tile.x.n_rows
    pack_parts(tile, layout, view.transform.pack_options if view.transform else load_options, 0)
    if load_options.use_double_double and not view.transform:
        fill_values(tile.x.data + tile.x.low_offset, tile.x.n_rows, 1)
        pack_parts(tile, layout, load_options, tile.x.low_offset)
    if layout.scatters and load_options.loads_features:
        pack_entries(tile, layout)
    if tile.weighted:
        pack_array(view.weights, rows, NULL, tile.weight_buffer, 0)
    if view.offset.n_blocks:
        tile.offset = tile.weight_buffer + tile.x.stride  # a transform may have set it to NULL
        pack_array(view.offset, rows, NULL, tile.offset, 0)
        fill_values(tile.offset + rows.n_rows, tile.x.n_rows - rows.n_rows, 0)
    if view.transform:
        view.transform.apply(view.transform.data, tile, load_options)


cdef bint has_infinity(const Tile* tile, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(tile.x.n_columns):
        if isinf(tile.x.data[j * tile.x.stride + i]):
            return True
    if tile.entries.n_rows:
        for j in range(tile.entries.row_start[i], tile.entries.row_start[i + 1]):
            if isinf(tile.entries.value[j]):
                return True
    return tile.offset != NULL and isinf(tile.offset[i])


cdef inline bint has_nan(const double* non_finite_flags) noexcept nogil:
    """Whether any of PAD flags is NaN. Each is NaN or a zero of either sign."""
    cdef uint64_t[PAD] words
    cdef int k
    memcpy(words, non_finite_flags, sizeof(words))
    for k in range(1, PAD):
        words[0] |= words[k]
    return words[0] << 1 != 0


cdef void drop_missing_rows(Tile* tile) noexcept nogil:
    """Set the weight of each row with a missing value to 0."""
    cdef double* non_finite_flags = tile.row_buffers[0]
    cdef double* weight = tile.weight_buffer
    cdef const double* offset = tile.offset
    cdef Py_ssize_t n = tile.rows.n_rows, first, i, k
    if not tile.weighted:
        fill_values(weight, n, 1)
    if not (simd.find_non_finite(tile.x, non_finite_flags) or offset != NULL or tile.entries.n_rows or tile.weighted):
        return
    for i in range(n if offset else 0):
        non_finite_flags[i] += 0 * offset[i]
    for i in range(n if tile.weighted else 0):
        non_finite_flags[i] += 0 * weight[i]
    for i in range(tile.entries.n_rows):
        for k in range(tile.entries.row_start[i], tile.entries.row_start[i + 1]):
            non_finite_flags[i] += 0 * tile.entries.value[k]
    for first from 0 <= first < n by PAD:
        for i in range(first, min(first + PAD, n) if has_nan(non_finite_flags + first) else 0):
            if non_finite_flags[i] != 0 and weight[i] != 0:
                if has_infinity(tile, i) or weight[i] < 0 or isinf(weight[i]):
                    tile.has_invalid_value = True
                weight[i] = 0


cdef void zero_inactive_rows(Tile* tile) noexcept nogil:
    """Zero the rows whose weight is not positive."""
    cdef double* weight = tile.weight_buffer
    cdef Py_ssize_t i, k
    tile.n_ones = 0
    simd.zero_inactive_rows(tile.x, weight)
    if tile.x.low_offset:
        simd.zero_inactive_rows(Columns(tile.x.data + tile.x.low_offset, tile.x.n_columns, tile.x.n_rows, tile.x.stride,
                                        0), weight)
    if tile.offset:
        simd.zero_inactive_rows(Columns(tile.offset, 1, tile.x.n_rows, 0, 0), weight)
    for i in range(tile.entries.n_rows):
        if not weight[i] > 0:
            for k in range(tile.entries.row_start[i], tile.entries.row_start[i + 1]):
                tile.entries.value[k] = 0


cdef void load_tile(Tile* tile, const ColumnLayout* layout, RowSelection rows, LoadOptions load_options) noexcept nogil:
    """Pack `rows`, and zero the inactive rows and the padding.

    With options.use_double_double, the low parts hold the unshifted values, from which a reduction recovers the
    rounding error of the shift, unless `tile.has_low_parts`.
    """
    cdef const TableView* view = layout.view
    cdef Py_ssize_t n = rows.n_rows, j
    load_options.loads_features |= view.drop_missing
    pack_tile(tile, layout, rows, load_options)
    tile.has_invalid_value = False
    tile.n_active = n
    if tile.x.n_rows > n:
        tile.n_ones = n
        fill_values(tile.weight_buffer + n, tile.x.n_rows - n, 0)
        for j in range(layout.n_dense):
            fill_values(tile.x.data + j * tile.x.stride + n, tile.x.n_rows - n, 0)
            if load_options.use_double_double:
                fill_values(tile.x.data + tile.x.low_offset + j * tile.x.stride + n, tile.x.n_rows - n, 0)
    if view.drop_missing:
        drop_missing_rows(tile)
    if view.drop_missing or tile.weighted:
        tile.n_active = simd.count_active_rows(tile.weight_buffer, tile.x.n_rows)
        tile.has_invalid_value |= tile.n_active < 0
        tile.n_active = max(tile.n_active, 0)
    if tile.n_active < n:
        zero_inactive_rows(tile)


cdef inline void add_stream(Tile* tile, const char* origin, Py_ssize_t row_bytes) noexcept nogil:
    cdef PrefetchState* prefetch_state = &tile.prefetch_state
    prefetch_state.streams[prefetch_state.n_streams] = PrefetchStream(origin, NULL, row_bytes)
    prefetch_state.n_streams += 1
    tile.bytes_per_row += row_bytes


cdef void add_streams(Tile* tile, ChunkedArray array, Py_ssize_t row) noexcept nogil:
    if not array.n_blocks:
        return
    cdef const StridedBlock* block = find_block(array, row)
    cdef bint is_row_major = 0 < block.column_stride <= block.row_stride <= 2 * block.n_columns * block.column_stride
    cdef Py_ssize_t j
    tile.streams_end = min(tile.streams_end, block.first_row + block.n_rows)
    if not (is_row_major or 0 < block.row_stride <= MAX_PREFETCHED_ROW_STRIDE):
        return
    for j in range(min(1 if is_row_major else block.n_columns, MAX_STREAMS - tile.prefetch_state.n_streams)):
        add_stream(tile, block.data - block.first_row * block.row_stride + j * block.column_stride, block.row_stride)


cdef void find_streams(Tile* tile, const TableView* view, Py_ssize_t row, bint loads_features) noexcept nogil:
    cdef Py_ssize_t i
    tile.prefetch_state.n_streams = tile.prefetch_state.current_stream = tile.bytes_per_row = 0
    tile.prefetch_state.cursor = NULL
    tile.streams_end = view.n_rows
    tile.streams_features = loads_features
    for i in range(view.n_parts):
        if view.parts[i].kind == DENSE and (loads_features or view.parts[i].position > view.width):
            add_streams(tile, view.parts[i].values, row)
    add_streams(tile, view.weights, row)
    add_streams(tile, view.offset, row)
    if tile.output.row_bytes and tile.prefetch_state.n_streams < MAX_STREAMS:
        add_stream(tile, tile.output.base, tile.output.row_bytes)


cdef void schedule_prefetch(Tile* tile, const ColumnLayout* layout, RowSelection rows,
                            bint loads_features) noexcept nogil:
    """Make the kernels prefetch `rows`, the next tile, while they load and process the current one."""
    cdef PrefetchState* prefetch_state = &tile.prefetch_state
    cdef double rate_margin = 1.03  # so that prefetching ends slightly before the current tile does
    cdef double n_bytes
    prefetch_state.n_unfinished = 0
    prefetch_state.end = NULL
    if rows.n_rows > 0 and not rows.order:
        if not prefetch_state.first_row < rows.start < tile.streams_end or loads_features != tile.streams_features:
            find_streams(tile, layout.view, rows.start, loads_features)
        prefetch_state.first_row = rows.start
        prefetch_state.end_row = rows.start + rows.n_rows
        prefetch_state.n_unfinished = prefetch_state.n_streams
        n_bytes = rate_margin * rows.n_rows * tile.bytes_per_row
        prefetch_state.bytes_per_step = <Py_ssize_t>min(1 + n_bytes / (prefetch_state.n_steps + 1), CACHE_LINE)
    prefetch_state.n_steps = 0
