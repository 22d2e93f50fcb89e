"""Import numeric columns from Polars or PyArrow without copying their chunks or validity bitmaps.

The struct layouts are fixed by Arrow's C data and C stream interfaces.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t
from libc.string cimport memcmp, memcpy, strchr, strcmp, strlen

from fastreg._engine.arena cimport get_pointer
from fastreg._simd.interface cimport FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, Dtype, is_masked

import numpy as np


cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags, n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept nogil
    void* private_data


cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept nogil
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept nogil
    const char* (*get_last_error)(ArrowArrayStream*) noexcept nogil
    void (*release)(ArrowArrayStream*) noexcept nogil
    void* private_data


# Arrow's format code for each supported type, and the corresponding NumPy and kernel dtypes.
cdef const char* FORMATS = "gfecsilCSIL"
cdef tuple DTYPES = tuple(map(np.dtype, ["f8", "f4", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
cdef int[11] KERNEL_DTYPES = [
    FLOAT64, FLOAT32, FLOAT16, INT8, INT8 + 1, INT8 + 2, INT8 + 3, UINT8, UINT8 + 1, UINT8 + 2, UINT8 + 3
]


def borrow_columns(source):
    capsule = source.__arrow_c_stream__()
    cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(capsule, "arrow_array_stream")
    cdef ArrowSchema schema
    cdef ArrowArray chunk
    cdef Py_ssize_t j
    if stream.get_schema(stream, &schema):
        raise ValueError(f"could not read the schema of the Arrow stream of a {type(source).__name__}")
    cdef bint is_table = strcmp(schema.format, "+s") == 0
    cdef list columns = []
    try:
        for j in range(schema.n_children if is_table else 1):
            columns.append(create_column(schema.children[j] if is_table else &schema))
    finally:
        schema.release(&schema)
    while True:
        if stream.get_next(stream, &chunk):
            raise ValueError(f"could not read a chunk of the Arrow stream of a {type(source).__name__}")
        if not chunk.release:
            return columns
        try:
            for j in range(len(columns) if chunk.length else 0):
                if columns[j] is not None:
                    (<ArrowColumn>columns[j]).append_chunk(chunk.children[j] if is_table else &chunk)
        finally:
            if chunk.release:
                chunk.release(&chunk)


cdef bint is_extension(const char* metadata) noexcept:
    """Whether `metadata` marks an extension type, for which the numbers are only the storage.

    The encoding is an int32 pair count, then keys and values that are each prefixed by an int32 length.
    """
    cdef int32_t n_pairs = 0, string_length
    cdef Py_ssize_t offset = 4
    if metadata:
        memcpy(&n_pairs, metadata, 4)
    for _ in range(2 * n_pairs):
        memcpy(&string_length, metadata + offset, 4)
        if string_length == 20 and not memcmp(metadata + offset + 4, b"ARROW:extension:name", 20):
            return True
        offset += 4 + string_length
    return False


cdef ArrowColumn create_column(const ArrowSchema* schema):
    """Return an empty column, or None if the type of `schema` is neither integer nor floating point."""
    cdef const char* format_code = strchr(FORMATS, schema.format[0])
    if not format_code or strlen(schema.format) != 1 or schema.dictionary or is_extension(schema.metadata):
        return None
    cdef ArrowColumn column = ArrowColumn.__new__(ArrowColumn)
    column.dtype = DTYPES[format_code - FORMATS]
    column.block_template.dtype = <Dtype>KERNEL_DTYPES[format_code - FORMATS]
    column.block_template.itemsize = column.dtype.itemsize
    column.block_template.row_stride = column.block_template.column_stride = column.dtype.itemsize
    column.blocks[0] = column.block_template
    return column


@cython.final
cdef class ArrowColumn:
    """Owns the Arrow buffers of one column, so that they outlive the object that exported them."""

    def __cinit__(self):
        self.block_template.n_columns = 1
        self.reserve_chunk()
        self.blocks[0] = self.block_template

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.n_chunks):
            self.chunks[i].release(&self.chunks[i])
        PyMem_Free(self.chunks)
        PyMem_Free(self.blocks)

    cdef int reserve_chunk(self) except -1:
        if self.n_chunks < self.capacity:
            return 0
        self.capacity = 2 * self.capacity + 1
        cdef void* chunks = PyMem_Realloc(self.chunks, self.capacity * sizeof(ArrowArray))
        self.chunks = <ArrowArray*>chunks if chunks else self.chunks
        cdef void* blocks = PyMem_Realloc(self.blocks, self.capacity * sizeof(StridedBlock))
        self.blocks = <StridedBlock*>blocks if blocks else self.blocks
        if not (chunks and blocks):
            raise MemoryError(f"could not allocate descriptors for {self.capacity} chunks of an Arrow column")
        return 0

    cdef int append_chunk(self, ArrowArray* chunk) except -1:
        """Take ownership of `chunk`, and mark the caller's struct as released."""
        self.reserve_chunk()
        cdef StridedBlock* block = &self.blocks[self.n_chunks]
        block[0] = self.block_template
        block.data = <const char*>chunk.buffers[1] + chunk.offset * block.itemsize
        block.first_row = self.n_rows
        block.n_rows = chunk.length
        if chunk.null_count:
            block.mask = <const char*>chunk.buffers[0]
            block.is_bitmap = True
            block.first_bit = chunk.offset
        self.n_rows += chunk.length
        self.chunks[self.n_chunks] = chunk[0]
        self.n_chunks += 1
        chunk.release = NULL
        return 0

    def __len__(self):
        return self.n_rows

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        """Expose the bytes of the first chunk."""
        PyBuffer_FillInfo(buffer, self, <void*>self.blocks.data, self.blocks.n_rows * self.blocks.itemsize, 1, flags)

    @property
    def ndim(self):
        return 1

    @property
    def is_chunked(self):
        return self.n_chunks > 1

    def concatenate_chunks(self):
        values = np.frombuffer(self, self.dtype) if self.n_chunks == 1 else np.empty(self.n_rows, self.dtype)
        cdef char* start = <char*>get_pointer(values)
        cdef char* missing = NULL
        cdef const StridedBlock* block
        cdef Py_ssize_t i, row
        for i in range(self.n_chunks):
            block = &self.blocks[i]
            if self.n_chunks > 1:
                memcpy(start + block.first_row * block.itemsize, block.data, block.n_rows * block.itemsize)
            if block.mask and not missing:
                mask = np.zeros(self.n_rows, bool)
                missing = <char*>get_pointer(mask)
            for row in range(block.n_rows if block.mask else 0):
                missing[block.first_row + row] = is_masked(block, row, 0)
        return np.ma.MaskedArray(values, mask) if missing else values
