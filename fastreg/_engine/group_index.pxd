# The rows of a table, ordered by group.

from libc.stdint cimport int64_t

from fastreg._engine.tile cimport TableView
from fastreg._simd.interface cimport RowSelection


cdef void prefetch_rows(const TableView* view, RowSelection rows) noexcept nogil


cdef class GroupIndex:
    cdef object owned_arrays
    cdef readonly Py_ssize_t n_groups, n_rows
    # Group g occupies positions starts[g] to starts[g + 1] - 1. Rows without a group come last.
    cdef const int64_t* starts
    cdef const int64_t* order  # the row index at each position, or NULL if the rows are already sorted
