"""The structure of the absorbed factors, which no weight changes: singletons, groups and connected components."""

cimport cython
from libc.string cimport memcpy

from fastreg._engine.arena cimport Arena, get_pointer

import numpy as np

cdef enum:
    # The smallest factor's block of the Schur complement is a dense matrix if it has at most this many levels, and if
    # summing it takes at most MAX_DENSE_PRODUCTS_PER_ROW products per row, which is the cost of a few iterations.
    MAX_DENSE_LEVELS = 256
    MAX_DENSE_PRODUCTS_PER_ROW = 256
    MAX_GROUPS_PER_STAYER = 8  # with fewer stayers, skipping them does not repay a copy of the movers


def count_levels(const int[::1] codes, Py_ssize_t n_levels, const unsigned char[::1] multiplicities):
    counts = np.zeros(n_levels, np.intp)
    cdef Py_ssize_t[::1] totals = counts
    cdef Py_ssize_t i
    with nogil:
        if multiplicities is None:
            for i in range(codes.shape[0]):
                totals[codes[i]] += 1
        else:
            for i in range(codes.shape[0]):
                totals[codes[i]] += multiplicities[i]
    return counts


def remove_singletons(codes_by_factor, counts_by_factor, unsigned char[::1] multiplicities):
    # The exclusive or of the indices of a level's rows is the index of its last row, once the others are removed. So
    # a chain of removals takes linear time.
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_factors = len(codes_by_factor), n_rows = multiplicities.shape[0], n_pending = 0
    cdef Py_ssize_t factor, row, level
    row_digests = [np.zeros(len(level_counts), np.intc) for level_counts in counts_by_factor]
    cdef const int** codes = <const int**>arena.allocate(n_factors * sizeof(int*))
    cdef Py_ssize_t** counts = <Py_ssize_t**>arena.allocate(n_factors * sizeof(Py_ssize_t*))
    cdef int** digests = <int**>arena.allocate(n_factors * sizeof(int*))
    cdef int[::1] pending = np.empty(sum(map(len, counts_by_factor)), np.intc)
    for factor in range(n_factors):
        codes[factor] = <const int*>get_pointer(codes_by_factor[factor])
        counts[factor] = <Py_ssize_t*>get_pointer(counts_by_factor[factor])
        digests[factor] = <int*>get_pointer(row_digests[factor])
        with nogil:
            for row in range(n_rows):
                digests[factor][codes[factor][row]] ^= <int>row if multiplicities[row] else 0
        for level in range(len(counts_by_factor[factor])):
            if counts[factor][level] == 1:
                pending[n_pending] = digests[factor][level]
                n_pending += 1
    with nogil:
        while n_pending:
            n_pending -= 1
            row = pending[n_pending]
            for factor in range(n_factors if multiplicities[row] else 0):
                level = codes[factor][row]
                counts[factor][level] -= 1
                digests[factor][level] ^= <int>row
                if counts[factor][level] == 1:
                    pending[n_pending] = digests[factor][level]
                    n_pending += 1
            multiplicities[row] = 0


cdef inline int find_root(int* parents, int node) noexcept nogil:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


cdef bint is_sorted(const int[::1] codes) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(1, codes.shape[0]):
        if codes[i] < codes[i - 1]:
            return False
    return True


@cython.final
cdef class LevelGroups:
    """The active rows, grouped by their level of the primary factor."""

    def __cinit__(self, codes_by_factor, level_starts, group_sizes, is_active):
        cdef Py_ssize_t n_secondary = len(codes_by_factor) - 1, factor, i
        cdef const int* codes
        cdef const int* order = NULL
        cdef int* levels
        cdef int first_level
        self.n_groups = len(group_sizes)
        self.secondary_starts = [start - self.n_groups for start in level_starts[1:]]
        self.n_secondary_levels = self.secondary_starts[n_secondary]
        self.group_start = np.zeros(self.n_groups + 1, np.intc)
        np.cumsum(group_sizes, out=self.group_start[1:])
        self.n_rows = self.group_start[self.n_groups]
        if is_active is not None or not is_sorted(codes_by_factor[0]):
            self.sort_rows(codes_by_factor[0], is_active)
            order = <const int*>get_pointer(self.order)
        self.levels = np.empty(self.n_rows * n_secondary, np.intc)
        for factor in range(n_secondary):
            codes, first_level = <const int*>get_pointer(codes_by_factor[1 + factor]), self.secondary_starts[factor]
            levels = <int*>get_pointer(self.levels) + factor
            with nogil:
                for i in range(self.n_rows):
                    levels[i * n_secondary] = first_level + codes[order[i] if order else i]
        self.rows = GroupedRows(<const int*>get_pointer(self.group_start), <const int*>get_pointer(self.levels),
                                n_secondary, NULL, NULL)
        cdef Py_ssize_t n_levels = self.n_secondary_levels - self.secondary_starts[n_secondary - 1]
        if n_levels <= MAX_DENSE_LEVELS and self.n_groups * n_levels ** 2 <= MAX_DENSE_PRODUCTS_PER_ROW * self.n_rows:
            self.n_dense_levels = n_levels
        self.classify_groups()
        self.copy_movers()

    cdef int sort_rows(self, const int[::1] codes, const unsigned char[::1] is_active) except -1:
        self.order = np.empty(self.n_rows, np.intc)
        cdef int[::1] order = self.order, ends = self.group_start.copy()
        cdef Py_ssize_t i
        with nogil:
            for i in range(codes.shape[0]):
                if is_active is None or is_active[i]:
                    order[ends[codes[i]]] = <int>i
                    ends[codes[i]] += 1
        return 0

    cdef int classify_groups(self) except -1:
        cdef Py_ssize_t n_secondary = self.rows.n_secondary, n_sparse = n_secondary - (self.n_dense_levels > 0)
        cdef Py_ssize_t factor, group, n_changes, i
        cdef const int* levels
        cdef const int* group_start = self.rows.group_start
        is_mover = np.zeros(self.n_groups, np.uint8)
        self.change_counts = np.zeros(n_sparse, np.intp)
        cdef unsigned char[::1] flags = is_mover
        cdef Py_ssize_t[::1] change_counts = self.change_counts
        with nogil:
            for factor in range(n_sparse):
                levels = self.rows.levels + factor
                for group in range(self.n_groups):
                    n_changes = 0
                    for i in range(group_start[group] + 1, group_start[group + 1]):
                        n_changes += levels[i * n_secondary] != levels[(i - 1) * n_secondary]
                    change_counts[factor] += n_changes
                    flags[group] |= n_changes > 0
        self.stayers = np.flatnonzero(is_mover == 0).astype(np.intc)
        if MAX_GROUPS_PER_STAYER * len(self.stayers) < self.n_groups:
            self.stayers = self.stayers[:0]
        else:
            self.movers = np.flatnonzero(is_mover.view(bool)).astype(np.intc)
        return 0

    cdef int copy_movers(self) except -1:
        """Every iteration reads the movers' rows, which would miss the cache if they lay among the others."""
        self.mover_start, self.mover_rows = self.group_start, self.rows
        if self.movers is None:
            return 0
        self.mover_start = np.zeros(len(self.movers) + 1, np.intc)
        np.cumsum(np.diff(self.group_start)[self.movers], out=self.mover_start[1:])
        cdef const int[::1] movers = self.movers, start = self.mover_start
        cdef Py_ssize_t n_secondary = self.rows.n_secondary, i
        self.mover_levels = np.empty(start[movers.shape[0]] * n_secondary, np.intc)
        cdef int* levels = <int*>get_pointer(self.mover_levels)
        with nogil:
            for i in range(movers.shape[0]):
                memcpy(levels + start[i] * n_secondary,
                       self.rows.levels + self.rows.group_start[movers[i]] * n_secondary,
                       (start[i + 1] - start[i]) * n_secondary * sizeof(int))
        self.mover_rows.group_start, self.mover_rows.levels = &start[0], levels
        return 0

    def find_components(self):
        components = np.zeros(self.n_groups + self.n_secondary_levels, np.intc)
        cdef int[::1] roots = components, parents = np.arange(self.n_secondary_levels, dtype=np.intc)
        cdef const int* levels = self.rows.levels
        cdef const int* group_start = self.rows.group_start
        cdef Py_ssize_t n_components = self.n_secondary_levels, group, i
        cdef int first_root, root
        with nogil:
            for group in range(self.n_groups):
                for i in range(group_start[group] + 1, group_start[group + 1] if n_components > 1 else 0):
                    if levels[i] != levels[i - 1]:
                        first_root, root = find_root(&parents[0], levels[i - 1]), find_root(&parents[0], levels[i])
                        n_components -= first_root != root
                        parents[max(first_root, root)] = min(first_root, root)
            for i in range(self.n_secondary_levels if n_components > 1 else 0):
                roots[self.n_groups + i] = find_root(&parents[0], <int>i)
            for group in range(self.n_groups if n_components > 1 else 0):
                roots[group] = roots[self.n_groups + levels[group_start[group]]]
        return n_components, components
