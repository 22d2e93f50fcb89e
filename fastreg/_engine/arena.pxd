# Scratch memory for kernels, and copies between it and NumPy arrays.

from fastreg._simd.interface cimport Matrix


cdef class Arena:
    cdef void* newest_block
    cdef list large_blocks
    cdef bint avoids_gil  # large blocks do not come from NumPy, so only a failed allocation acquires the GIL
    cdef void* allocate(self, size_t n_bytes) except NULL nogil
    cdef double* allocate_doubles(self, Py_ssize_t n_values) except NULL nogil
    cdef double* allocate_zeros(self, Py_ssize_t n_values) except NULL nogil
    cdef void release(self) noexcept nogil
    cdef void* allocate_large_block(self, size_t n_bytes) except NULL with gil
    cdef void release_large_blocks(self) noexcept with gil
    cdef Matrix allocate_matrix(self, Py_ssize_t n_rows, Py_ssize_t n_columns) except *
    cdef double* copy_vector(self, object values) except NULL
    cdef Matrix copy_matrix(self, object values) except *


ctypedef int (*AllocatingFunction)(void* data) except -1 nogil

cdef int run_allocating(AllocatingFunction function, void* data) noexcept nogil
cdef double* get_pointer(object array) except? NULL
cdef object export_vector(const double* values, Py_ssize_t n_values)
cdef object export_matrix(Matrix values, Py_ssize_t n_rows, Py_ssize_t n_columns)
