"""Describe the input arrays to the kernels as pointers, strides and dtypes, without copying them."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.limits cimport INT_MAX
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset, strchr

from fastreg._engine.arrow_import cimport ArrowColumn
from fastreg._engine.arena cimport export_vector, get_pointer
from fastreg._engine.csr_validation cimport has_invalid_indices, has_invalid_indptr
from fastreg._engine.tile cimport (
    CATEGORICAL, DENSE, SPARSE, ColumnLayout, LoadOptions, Tile, allocate_tile, estimate_scattered_entries,
    find_promoted_columns, get_index, load_tile, pack_tile, plan_layout,
)
from fastreg._simd.interface cimport (
    BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, LONG_DOUBLE, UINT8, Dtype, RowSelection, StridedBlock,
)

import sys

import numpy as np

cdef object ndarray = np.ndarray
cdef bint LITTLE_ENDIAN = sys.byteorder == "little"

cdef enum:
    DENSE_COLUMNS_PER_ENTRY = 4  # a scattered entry costs about as much as this many columns expanded in a tile


cdef int describe_dtype(StridedBlock* block, const char* code) except -1:
    cdef int log2_itemsize = (block.itemsize > 1) + (block.itemsize > 2) + (block.itemsize > 4)
    block.is_byte_swapped = code[0] == (c">" if LITTLE_ENDIAN else c"<")
    if strchr("@=<>^", code[0]):
        code += 1
    if code[0] == c"d":
        block.dtype = FLOAT64
    elif code[0] == c"f":
        block.dtype = FLOAT32
    elif code[0] == c"e":
        block.dtype = FLOAT16
    elif code[0] == c"g":
        block.dtype = LONG_DOUBLE
    elif code[0] == c"?":
        block.dtype = BOOL
    elif strchr("bhilq", code[0]):
        block.dtype = <Dtype>(INT8 + log2_itemsize)
    elif strchr("BHILQ", code[0]):
        block.dtype = <Dtype>(UINT8 + log2_itemsize)
    else:
        raise TypeError(f"an array must have a real or boolean dtype, not buffer format {code.decode()!r}")
    return 0


cdef int describe_array(StridedBlock* block, object array) except -1:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)
    try:
        if not 1 <= buffer.ndim <= 2:
            raise ValueError(f"an array must have one or two dimensions, not {buffer.ndim}")
        block.data = <const char*>buffer.buf
        block.itemsize = <int>buffer.itemsize
        block.n_rows = buffer.shape[0]
        block.row_stride = buffer.strides[0]
        block.n_columns = buffer.shape[1] if buffer.ndim == 2 else 1
        block.column_stride = buffer.strides[1] if buffer.ndim == 2 else buffer.itemsize
        block.mask = NULL
        block.first_row = block.first_bit = block.is_bitmap = 0
        return describe_dtype(block, buffer.format)
    finally:
        PyBuffer_Release(&buffer)


cdef IndexArray view_indices(object array) except *:
    return IndexArray(get_pointer(array), array.itemsize == 8)


cdef bint has_invalid_row_starts(IndexArray starts, Py_ssize_t first_row, Py_ssize_t n_rows,
                                 Py_ssize_t n_entries) noexcept nogil:
    if starts.is_int64:
        return has_invalid_indptr(<const int64_t*>starts.data + first_row, n_rows, n_entries)
    return has_invalid_indptr(<const int32_t*>starts.data + first_row, n_rows, n_entries)


cdef bint has_invalid_columns(IndexArray starts, IndexArray columns, Py_ssize_t first_row, Py_ssize_t last_row,
                              Py_ssize_t width) noexcept nogil:
    """Whether any column index in the rows is out of range, unsorted or repeated.

    An index may be at most its predecessor only at the start of a row. Counting all such indices and subtracting those
    at row starts avoids a short inner loop per row.
    """
    cdef Py_ssize_t first = get_index(starts, first_row), last = get_index(starts, last_row), n_descents = 0, row, entry
    if columns.is_int64:
        if has_invalid_indices(<const int64_t*>columns.data, first, last, <int64_t>width, &n_descents):
            return True
    elif has_invalid_indices(<const int32_t*>columns.data, first, last, <int32_t>min(width, <Py_ssize_t>INT_MAX),
                             &n_descents):
        return True
    for row in range(first_row + 1, last_row):
        entry = get_index(starts, row)
        if get_index(starts, row - 1) < entry < last:
            n_descents -= get_index(columns, entry) <= get_index(columns, entry - 1)
    return n_descents > 0


cdef object to_native_indices(object array):
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError("the indices of a sparse matrix must be a 1-D array of integers, "
                         f"not ndim={array.ndim} and dtype={array.dtype}")
    return np.require(array, np.int32 if array.dtype == np.int32 else np.int64, ["C", "A"])


@cython.final
cdef class CategoricalColumns:
    """Indicator columns stored as one code per row."""

    def __cinit__(self, codes, positions, Py_ssize_t width, values=None):
        self.codes = codes
        self.positions = np.array(positions, np.int32)
        self.width = width
        self.values = values
        cdef const int* position = <const int*>get_pointer(self.positions)
        cdef Py_ssize_t code
        for code in range(self.positions.size):
            if not -1 <= position[code] < width:
                raise ValueError(f"positions[{code}]={position[code]} is outside -1 to {width - 1}")


@cython.final
cdef class CsrColumns:
    """Columns in CSR form."""

    def __cinit__(self, indptr, indices, data, Py_ssize_t width):
        self.indptr = to_native_indices(indptr)
        self.indices = to_native_indices(indices)
        self.data = data
        self.width = width
        cdef IndexArray starts = view_indices(self.indptr), columns = view_indices(self.indices)
        cdef Py_ssize_t n_rows = len(indptr) - 1, n_entries = min(len(indices), len(data))
        cdef Py_ssize_t row = 0, max_row_entries = 0
        if n_rows <= 0:
            return
        if has_invalid_row_starts(starts, 0, n_rows, n_entries):
            while not has_invalid_row_starts(starts, row, 1, n_entries):
                row += 1
            raise ValueError(f"the sparse matrix is corrupt: indptr is out of order or range at row {row}")
        for row in range(n_rows):
            max_row_entries = max(max_row_entries, get_index(starts, row + 1) - get_index(starts, row))
        self.max_row_entries = max_row_entries
        if not has_invalid_columns(starts, columns, 0, n_rows, width):
            return
        row = 0
        while not has_invalid_columns(starts, columns, row, row + 1, width):
            row += 1
        raise ValueError(f"the column indices in row {row} of the sparse matrix are unsorted, "
                         f"repeated or outside 0 to {width - 1}")


@cython.final
cdef class Table:
    """A view of the columns of one problem."""

    def __cinit__(self, Py_ssize_t n_rows, parts, targets=(), weights=None, offset=None, bint drop_missing=False):
        self.parts = parts
        self.targets = targets
        self.weights = weights
        self.offset = offset
        self.arena = Arena.__new__(Arena)
        self.owned_objects = []
        self.view.n_rows = n_rows
        self.view.drop_missing = drop_missing
        self.view.parts = <TablePart*>self.arena.allocate((len(parts) + len(targets)) * sizeof(TablePart))
        for part in parts:
            self.add_part(part)
        cdef Py_ssize_t width = self.view.width, sparse_width = 0, n_sparse = 0, i
        cdef double entries_per_row = 0
        for part in targets:
            self.add_part(part)
        self.view.n_targets = self.view.width - width
        self.view.width = width
        if weights is not None:
            self.describe_column(&self.view.weights, weights, n_rows)
        if offset is not None:
            self.describe_column(&self.view.offset, offset, n_rows)
        cdef TablePart* descriptor
        for i in range(self.view.n_parts):
            descriptor = &self.view.parts[i]
            # Only a Gram matrix benefits from this, and a table without targets is used for matrix-vector products.
            if descriptor.kind == SPARSE and targets:
                find_promoted_columns(descriptor, n_rows)
            if descriptor.kind != DENSE:
                n_sparse += descriptor.kind == SPARSE
                sparse_width += descriptor.width - descriptor.n_leading - descriptor.n_trailing
                entries_per_row += estimate_scattered_entries(descriptor, n_rows) if descriptor.kind == SPARSE else 1
        if n_sparse > 1 or width + self.view.n_targets + self.view.n_parts >= INT_MAX // 2:
            raise ValueError("a table supports at most one sparse part and fewer than 1,000,000,000 columns; "
                             f"got {n_sparse} and {width}")
        self.prefers_scatter = sparse_width > DENSE_COLUMNS_PER_ENTRY * entries_per_row

    cdef Py_ssize_t describe_values(self, ChunkedArray* array, object values, Py_ssize_t n_rows) except -1:
        """Fill `array` with the description of `values`, and return its number of columns."""
        cdef StridedBlock mask
        self.owned_objects.append(values)
        if len(values) != n_rows:
            raise ValueError(f"an array has {len(values)} rows, not {n_rows}")
        if type(values) is ArrowColumn:
            array[0] = ChunkedArray((<ArrowColumn>values).blocks, max((<ArrowColumn>values).n_chunks, 1))
            return 1
        array[0] = ChunkedArray(<StridedBlock*>self.arena.allocate(sizeof(StridedBlock)), 1)
        describe_array(array.blocks, values)
        if type(values) is not ndarray and np.ndim(getattr(values, "mask", None)):
            self.owned_objects.append(values.mask)
            describe_array(&mask, values.mask)
            array.blocks.mask = mask.data
            array.blocks.mask_row_stride = mask.row_stride
            array.blocks.mask_column_stride = mask.column_stride
        return array.blocks.n_columns

    cdef int describe_column(self, ChunkedArray* array, object values, Py_ssize_t n_rows) except -1:
        cdef Py_ssize_t n_columns = self.describe_values(array, values, n_rows)
        if n_columns != 1:
            raise ValueError(f"weights, offsets and codes must have one column, not {n_columns}")
        return 0

    cdef int add_part(self, object part) except -1:
        cdef TablePart* descriptor = <TablePart*>memset(&self.view.parts[self.view.n_parts], 0, sizeof(TablePart))
        cdef Py_ssize_t n_rows = self.view.n_rows
        descriptor.position = 1 + self.view.width
        self.owned_objects.append(part)
        if type(part) is CategoricalColumns:
            descriptor.kind = CATEGORICAL
            descriptor.width = part.width
            descriptor.positions = <const int*>get_pointer(part.positions)
            descriptor.n_codes = part.positions.size
            self.describe_column(&descriptor.codes, part.codes, n_rows)
            if part.values is not None:
                self.describe_column(&descriptor.values, part.values, n_rows)
        elif type(part) is CsrColumns:
            if len(part.indptr) != n_rows + 1:
                raise ValueError(f"a sparse matrix has {len(part.indptr) - 1} rows, not {n_rows}")
            descriptor.kind = SPARSE
            descriptor.width = part.width
            descriptor.row_start = view_indices(part.indptr)
            descriptor.indices = view_indices(part.indices)
            descriptor.max_row_entries = (<CsrColumns>part).max_row_entries
            self.describe_column(&descriptor.values, part.data, len(part.data))
        else:
            descriptor.kind = DENSE
            descriptor.width = self.describe_values(&descriptor.values, part, n_rows)
        self.view.width += descriptor.width
        self.view.n_parts += 1
        return 0

    cdef void find_roundoff(self, double* roundoff) noexcept nogil:
        cdef const TablePart* part
        cdef Dtype dtype
        cdef double unit_roundoff
        cdef Py_ssize_t i, j
        if self.view.transform:
            memcpy(roundoff, self.view.transform.roundoff, (1 + self.view.width + self.view.n_targets) * sizeof(double))
            return
        roundoff[0] = 0
        for i in range(self.view.n_parts):
            part = &self.view.parts[i]
            unit_roundoff = 0
            if part.values.n_blocks and part.values.blocks.dtype <= LONG_DOUBLE:
                dtype = part.values.blocks.dtype
                unit_roundoff = 2.0 ** -11 if dtype == FLOAT16 else 2.0 ** -24 if dtype == FLOAT32 else 2.0 ** -53
            for j in range(part.width):
                roundoff[part.position + j] = unit_roundoff

    @property
    def n_rows(self):
        return self.view.n_rows

    @property
    def width(self):
        return self.view.width

    @property
    def n_targets(self):
        return self.view.n_targets

    @property
    def drop_missing(self):
        return self.view.drop_missing

    def get_roundoff(self):
        cdef Arena arena = Arena()
        cdef Py_ssize_t n_columns = 1 + self.view.width + self.view.n_targets
        cdef double* roundoff = arena.allocate_doubles(n_columns)
        self.find_roundoff(roundoff)
        return export_vector(roundoff, n_columns)

    def compute_active_mask(self):
        cdef Arena arena = Arena()
        cdef ColumnLayout layout
        cdef Tile tile
        cdef TableView view = self.view
        view.transform = NULL  # it would load every column, and changes no weight
        plan_layout(&layout, &view, self.prefers_scatter, arena)
        allocate_tile(&tile, &layout, False, arena)
        is_active = np.empty(self.view.n_rows, bool)
        cdef char* flags = <char*>get_pointer(is_active)
        cdef Py_ssize_t start, i
        with nogil:
            for start from 0 <= start < self.view.n_rows by layout.tile_rows:
                load_tile(&tile, &layout, RowSelection(start, min(layout.tile_rows, self.view.n_rows - start), NULL),
                          LoadOptions(NULL, False, False, False))
                for i in range(tile.rows.n_rows):
                    flags[start + i] = tile.x.data[i] != 0
        return is_active

    def read_dense_rows(self, Py_ssize_t start, Py_ssize_t stop):
        stop = min(stop, self.view.n_rows)
        if not 0 <= start <= stop:
            raise IndexError(f"expected 0 <= start <= stop <= {self.view.n_rows}, got start={start} and stop={stop}")
        cdef Arena arena = Arena()
        cdef ColumnLayout layout
        cdef Tile tile
        plan_layout(&layout, &self.view, False, arena)
        allocate_tile(&tile, &layout, False, arena)
        cdef Py_ssize_t width = layout.n_dense + 1, first, i, j
        rows = np.empty((stop - start, width))
        cdef double* row = get_pointer(rows)
        for first from start <= first < stop by layout.tile_rows:
            pack_tile(&tile, &layout, RowSelection(first, min(layout.tile_rows, stop - first), NULL),
                      LoadOptions(NULL, True, False, False))
            for i in range(tile.rows.n_rows):
                for j in range(1, layout.n_dense):
                    row[j - 1] = tile.x.data[j * tile.x.stride + i]
                row[width - 2] = tile.weight[i] if tile.weighted else 1
                row[width - 1] = tile.offset[i] if tile.offset else 0
                row += width
        return rows
