# The active rows, grouped by their level of the primary factor.

from fastreg._simd.fixed_effects_interface cimport GroupedRows


cdef class LevelGroups:
    cdef GroupedRows rows, mover_rows  # without weights
    cdef readonly Py_ssize_t n_groups, n_rows, n_secondary_levels, n_dense_levels
    cdef readonly object secondary_starts, group_start, mover_start, order, movers, stayers, change_counts
    cdef object levels, mover_levels
    cdef int sort_rows(self, const int[::1] codes, const unsigned char[::1] is_active) except -1
    cdef int classify_groups(self) except -1
    cdef int copy_movers(self) except -1
