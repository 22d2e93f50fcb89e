# A numeric column imported through Arrow's C data interface.

from libc.stdint cimport int64_t

from fastreg._simd.interface cimport StridedBlock


cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data


cdef class ArrowColumn:
    cdef ArrowArray* chunks
    cdef StridedBlock* blocks  # one per chunk, or one with no rows if n_chunks is 0
    cdef Py_ssize_t n_chunks, capacity, n_rows
    cdef StridedBlock block_template  # the dtype and strides, with no rows
    cdef readonly object dtype
    cdef int reserve_chunk(self) except -1
    cdef int append_chunk(self, ArrowArray* chunk) except -1
