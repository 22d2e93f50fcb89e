# Descriptors of a table's storage, the column layout of a pass, and the tile that rows are loaded into.

from fastreg._engine.arena cimport Arena
from fastreg._simd.interface cimport (
    Columns, InPlaceMatrix, PrefetchState, PrefetchStream, RowSelection, SparseEntries, StridedBlock,
)


cdef struct ChunkedArray:
    # Blocks of consecutive rows. n_blocks is 0 for an absent input.
    StridedBlock* blocks
    Py_ssize_t n_blocks


cdef enum PartKind:
    DENSE, CATEGORICAL, SPARSE


cdef struct IndexArray:
    const void* data
    bint is_int64  # int64, not int32


cdef struct TablePart:
    # Adjacent columns of [1, X, y] that are stored together.
    PartKind kind
    Py_ssize_t position, width
    ChunkedArray values
    ChunkedArray codes  # this field and the next two are for CATEGORICAL parts
    const int* positions
    Py_ssize_t n_codes
    IndexArray row_start, indices  # this field and the rest are for SPARSE parts
    Py_ssize_t max_row_entries
    Py_ssize_t n_leading, n_trailing  # columns at each end that most rows store, promoted to dense in a tile


cdef struct LoadOptions:
    const double* shift  # in layout order, or NULL
    bint loads_features  # False reads only the targets, weights and offset
    bint use_double_double, subtract_offset


cdef struct RowTransform:
    # Changes each tile once it is packed, as by subtracting fixed effects. The layout must not scatter. The tile is
    # packed with `pack_options`, and `apply` then meets the pass's own options, with the true low parts.
    LoadOptions pack_options
    void (*apply)(void* data, void* tile, LoadOptions load_options) noexcept nogil
    # Called before each double-double pass, from the thread that starts it. It records any error in the context.
    void (*prepare_double_double)(void* data) noexcept nogil
    void* data
    const double* roundoff  # of each column of [1, X, y], in place of that of its dtype
    Py_ssize_t n_scratch_columns, n_extra_scratch_rows  # of Tile.transform_scratch


cdef struct TableView:
    Py_ssize_t n_rows, width, n_targets
    TablePart* parts  # those of X, then those of y
    Py_ssize_t n_parts
    ChunkedArray weights, offset
    bint drop_missing
    const RowTransform* transform  # or NULL


cdef struct ColumnLayout:
    # The column order of a pass: the ones, dense columns and targets, which are in the tile, then the sparse columns,
    # which are not. Without sparse columns this is the order [1, X, y].
    const TableView* view
    bint scatters
    Py_ssize_t n_dense, n_columns
    Py_ssize_t* part_column
    Py_ssize_t first_promoted_column  # tile column of the first promoted column of the CSR part
    Py_ssize_t* position  # index of each column in [1, X, y], or -1 for the discard column of a reference level
    Py_ssize_t n_categorical, tile_rows, max_entries
    double entries_per_row  # mean number of scattered entries
    InPlaceMatrix in_place  # width is 0 unless X can be read without packing


cdef enum:
    N_ROW_BUFFERS = 8


cdef struct Tile:
    RowSelection rows
    Columns x  # all dense columns; inactive rows and padding are zero, also in the column of ones
    SparseEntries entries
    SparseEntries stored  # scratch for the unmodified rows of the CSR part
    const double* weight  # the column of ones, unless `weighted`
    double* offset  # NULL if there is none
    bint weighted
    bint has_invalid_value  # a weight is invalid or, with drop_missing, any value is infinite
    Py_ssize_t n_active  # 0 if a weight is invalid
    bint in_place  # X was not packed, and must be read from the input array
    Py_ssize_t n_ones  # leading entries of the column of ones that need no refill
    Py_ssize_t low_offset
    bint has_low_parts  # the low parts are final, and are not the unshifted values
    Py_ssize_t* transform_scratch
    double* weight_buffer
    double* row_buffers[N_ROW_BUFFERS]  # scratch of one value per row; loading a tile overwrites it
    # The prefetch streams are valid up to row `streams_end`, where a chunk ends, and may exclude the features.
    Py_ssize_t streams_end, bytes_per_row
    bint streams_features
    PrefetchStream output  # where the pass writes its rows, if row_bytes is not 0
    PrefetchState prefetch_state


cdef inline bint is_contiguous(const StridedBlock* block) noexcept nogil:
    """Whether a single-column `block` can be read as a C array."""
    return (block.row_stride == block.itemsize and not (block.is_byte_swapped or block.mask)
            and <size_t>block.data % block.itemsize == 0)


cdef inline Py_ssize_t get_index(IndexArray indices, Py_ssize_t i) noexcept nogil:
    return (<const long long*>indices.data)[i] if indices.is_int64 else (<const int*>indices.data)[i]


cdef inline double estimate_scattered_entries(const TablePart* part, Py_ssize_t n_rows) noexcept nogil:
    """Estimate the entries per row of a CSR part, excluding its promoted columns."""
    return max(part.values.blocks.n_rows / (n_rows + 1.0) - part.n_leading - part.n_trailing, 0)


cdef void find_promoted_columns(TablePart* part, Py_ssize_t n_rows) noexcept nogil
cdef int plan_layout(ColumnLayout* layout, const TableView* view, bint scatters, Arena arena) except -1 nogil
cdef int allocate_tile(Tile* tile, const ColumnLayout* layout, bint use_double_double, Arena arena) except -1 nogil
cdef void pack_array(ChunkedArray array, RowSelection rows, const double* shift, double* out,
                     Py_ssize_t stride) noexcept nogil
cdef void pack_tile(Tile* tile, const ColumnLayout* layout, RowSelection rows, LoadOptions load_options) noexcept nogil
cdef void load_tile(Tile* tile, const ColumnLayout* layout, RowSelection rows, LoadOptions load_options) noexcept nogil
cdef void schedule_prefetch(Tile* tile, const ColumnLayout* layout, RowSelection rows,
                            bint loads_features) noexcept nogil
