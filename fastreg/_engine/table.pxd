# The Python objects that own a table's arrays and their descriptors.

from fastreg._engine.arena cimport Arena
from fastreg._engine.tile cimport ChunkedArray, IndexArray, TablePart, TableView
from fastreg._simd.interface cimport StridedBlock


cdef int describe_array(StridedBlock* block, object array) except -1


cdef class CategoricalColumns:
    cdef readonly object codes, positions, values
    cdef readonly Py_ssize_t width


cdef class CsrColumns:
    cdef readonly object indptr, indices, data
    cdef readonly Py_ssize_t width
    cdef Py_ssize_t max_row_entries


cdef class Table:
    cdef TableView view
    cdef Arena arena
    cdef list owned_objects
    cdef readonly bint prefers_scatter
    cdef readonly object parts, targets, weights, offset
    cdef Py_ssize_t describe_values(self, ChunkedArray* array, object values, Py_ssize_t n_rows) except -1
    cdef int describe_column(self, ChunkedArray* array, object values, Py_ssize_t n_rows) except -1
    cdef int add_part(self, object part) except -1
    cdef void find_roundoff(self, double* roundoff) noexcept nogil
