"""Scratch memory for kernels, and copies between it and NumPy arrays."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_Clear
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.string cimport memcpy, memset

from fastreg._simd.interface cimport pad_length

import numpy as np

cdef extern from "simd.h" nogil:
    void poison_memory(void* start, size_t n_bytes)

cdef enum:
    CACHE_LINE = 64
    LARGE_BLOCK_BYTES = 1 << 17  # from this size, the allocator may map new pages for a block and unmap them on release
    HUGE_PAGE_BYTES = 1 << 22  # from this size, NumPy requests huge pages
    MAX_CACHED_BYTES = 1 << 25

cdef object ndarray = np.ndarray, frombuffer = np.frombuffer, ascontiguousarray = np.ascontiguousarray
cdef object FLOAT64 = np.dtype(np.float64)
# Large blocks released by earlier calls, newest first. Page faults on new memory cost a fit of 500 columns as much as
# its arithmetic.
cdef list block_cache = []


cdef object acquire_block(Py_ssize_t n_bytes):
    cdef Py_ssize_t i
    with cython.critical_section(block_cache):
        for i in range(len(block_cache)):
            if len(block_cache[i]) == n_bytes:
                return block_cache.pop(i)
    return np.empty(n_bytes, np.uint8)


cdef int release_blocks(list blocks) except -1:
    cdef Py_ssize_t cached_bytes = 0
    cdef list cached = []
    with cython.critical_section(block_cache):
        # Extend in place: allocating a list can trigger garbage collection of another arena, which resizes
        # `block_cache`.
        blocks.extend(block_cache)
        for block in blocks:
            if cached_bytes + len(block) <= MAX_CACHED_BYTES:
                cached_bytes += len(block)
                cached.append(block)
        block_cache[:] = cached
    return 0


ctypedef int (*UncheckedFunction)(void* data) noexcept nogil


cdef int raise_memory_error(size_t n_bytes) except -1 with gil:
    raise MemoryError(f"could not allocate {n_bytes} bytes")


cdef void clear_exception() noexcept with gil:
    PyErr_Clear()


cdef int run_allocating(AllocatingFunction function, void* data) noexcept nogil:
    """Return function(data), or -1 if it raised MemoryError. A `try` statement would need the GIL on every call."""
    cdef int result = (<UncheckedFunction>function)(data)
    if result == -1:
        clear_exception()
    return result


@cython.final
cdef class Arena:
    """Allocates cache-line-aligned memory, all of which is freed with the arena."""

    def __dealloc__(self):
        self.release()

    cdef void release(self) noexcept nogil:
        """Free everything that was allocated."""
        cdef void* previous_block
        while self.newest_block:
            previous_block = (<void**>self.newest_block)[0]
            PyMem_RawFree(self.newest_block)
            self.newest_block = previous_block
        if self.large_blocks is not None:
            self.release_large_blocks()

    cdef void release_large_blocks(self) noexcept with gil:
        blocks, self.large_blocks = self.large_blocks, None
        release_blocks(blocks)

    cdef void* allocate_large_block(self, size_t n_bytes) except NULL with gil:
        array = acquire_block(n_bytes)
        self.large_blocks = [array] + (self.large_blocks or [])
        return get_pointer(array)

    cdef void* allocate(self, size_t n_bytes) except NULL nogil:
        cdef void* start
        if n_bytes >= LARGE_BLOCK_BYTES and not self.avoids_gil:
            start = self.allocate_large_block(n_bytes + 2 * CACHE_LINE)
        else:
            start = PyMem_RawMalloc(n_bytes + 2 * CACHE_LINE)
            if not start:
                raise_memory_error(n_bytes)
            (<void**>start)[0] = self.newest_block
            self.newest_block = start
        cdef char* aligned = <char*>((<size_t>start + CACHE_LINE) & ~<size_t>(CACHE_LINE - 1))
        poison_memory(aligned + n_bytes, <char*>start + 2 * CACHE_LINE - aligned)
        return aligned

    cdef double* allocate_doubles(self, Py_ssize_t n_values) except NULL nogil:
        return <double*>self.allocate(n_values * sizeof(double))

    cdef double* allocate_zeros(self, Py_ssize_t n_values) except NULL nogil:
        return <double*>memset(self.allocate_doubles(n_values), 0, n_values * sizeof(double))

    cdef Matrix allocate_matrix(self, Py_ssize_t n_rows, Py_ssize_t n_columns) except *:
        """Allocate a zero matrix whose row and column counts are both padded to a multiple of PAD."""
        return Matrix(self.allocate_zeros(pad_length(n_rows) * pad_length(n_columns)), pad_length(n_columns), 0)

    cdef double* copy_vector(self, object values) except NULL:
        """Copy `values`, flattened and zero-padded to a multiple of PAD."""
        array = ascontiguousarray(values, FLOAT64)
        cdef Py_ssize_t n_values = array.size
        return <double*>memcpy(self.allocate_zeros(pad_length(n_values)), get_pointer(array), n_values * sizeof(double))

    cdef Matrix copy_matrix(self, object values) except *:
        """Copy the 2-D array `values`, with the padding of `allocate_matrix`."""
        array = ascontiguousarray(values, FLOAT64)
        cdef Py_ssize_t n_rows, n_columns, i
        n_rows, n_columns = array.shape
        cdef Matrix copy = self.allocate_matrix(n_rows, n_columns)
        cdef const double* source = get_pointer(array)
        for i in range(n_rows):
            memcpy(copy.data + i * copy.ld, source + i * n_columns, n_columns * sizeof(double))
        return copy


cdef double* get_pointer(object array) except? NULL:
    """Return the data pointer of the C-contiguous `array`, which the caller keeps alive."""
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_C_CONTIGUOUS)
    cdef double* start = <double*>buffer.buf
    PyBuffer_Release(&buffer)
    return start


# The exported copies are read-only arrays backed by `bytes`, which are the fastest kind to create.

cdef object export_vector(const double* values, Py_ssize_t n_values):
    return frombuffer(PyBytes_FromStringAndSize(<const char*>values, n_values * sizeof(double)))


cdef object export_matrix(Matrix values, Py_ssize_t n_rows, Py_ssize_t n_columns):
    cdef size_t row_bytes = n_columns * sizeof(double)
    cdef bint use_huge_pages = n_rows * row_bytes >= HUGE_PAGE_BYTES
    copy = np.empty(n_rows * n_columns) if use_huge_pages else PyBytes_FromStringAndSize(NULL, n_rows * row_bytes)
    cdef char* start = <char*>get_pointer(copy) if use_huge_pages else PyBytes_AsString(copy)
    cdef Py_ssize_t i
    for i in range(n_rows):
        memcpy(start + i * row_bytes, values.data + i * values.ld, row_bytes)
    if use_huge_pages:
        copy.flags.writeable = False
    return ndarray((n_rows, n_columns), FLOAT64, copy)
