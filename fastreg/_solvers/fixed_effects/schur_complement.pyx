"""The normal equations of the secondary effects, once the primary ones are eliminated, and their preconditioner.

With D the indicators of the secondary levels and P the projection on the primary ones, the matrix is
S = D' W (I - P) D, a sum over the groups. The movers' share is applied by sweeping their rows. The stayers add only to
the block of the dense factor, which is summed once.

Each factor's diagonal block of S is a graph Laplacian. The preconditioner has an approximate Cholesky factor for that
block if the graph is sparse, and otherwise the weights of the levels, which suffice for a well-mixed factor.
"""

cimport cython
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport GRAM_PANEL, PAD, Columns, Matrix, pad_length
from fastreg._solvers.fixed_effects.approximate_cholesky cimport ApproximateCholesky
from fastreg._solvers.fixed_effects.kernel_table cimport load_kernels

import numpy as np

cdef enum:
    MAX_BLOCKS = 64
    MIN_BLOCK_ROWS = 16384  # enough work to be worth a task
    # Each block of a sweep zeroes and merges a panel, which is negligible with this many rows for each of its levels.
    MIN_BLOCK_ROWS_PER_LEVEL = 24
    DENSE_TILE_GROUPS = 128
    DENSE_TILE_STRIDE = DENSE_TILE_GROUPS + PAD
    # A factorisation costs about as much for one edge as a sweep for 100 rows, and a sparse graph would need hundreds
    # of sweeps without it. So a graph is factorised at once if it has this many rows per edge, or is small.
    MIN_ROWS_PER_EDGE = 5
    MAX_SMALL_GRAPH_EDGES = 1000
    CYCLES_PER_ROW = 10


cdef void run_gather_task(void* data, Py_ssize_t block, int worker) noexcept nogil:
    (<SchurComplement>data).gather_weights(block)


cdef void run_dense_task(void* data, Py_ssize_t block, int worker) noexcept nogil:
    (<SchurComplement>data).sum_dense_block(block, worker)


@cython.final
cdef class SchurComplement:
    """Call `set_weights` before any solve."""

    def __cinit__(self, LevelGroups groups not None, ExecutionContext context not None):
        cdef Py_ssize_t n_secondary = groups.rows.n_secondary, ld = pad_length(groups.n_dense_levels), factor
        cdef Py_ssize_t min_block_rows = max(MIN_BLOCK_ROWS_PER_LEVEL * groups.n_secondary_levels,
                                             <Py_ssize_t>MIN_BLOCK_ROWS)
        self.kernels = load_kernels()
        self.context = context
        self.arena = Arena()
        self.groups = groups
        self.rows = groups.rows
        if groups.order is not None:
            self.order = <const int*>get_pointer(groups.order)
        self.all_blocks = self.split_groups(groups.group_start[1:], min_block_rows)
        self.mover_blocks = self.split_groups(groups.mover_start[1:], min_block_rows)
        self.stayers = <const int*>get_pointer(groups.stayers)
        self.stayer_blocks = self.split_groups(np.cumsum(np.diff(groups.group_start)[groups.stayers]),
                                               max(ld * ld, <Py_ssize_t>MIN_BLOCK_ROWS))
        self.n_workers = min(context.choose_worker_count(<double>CYCLES_PER_ROW * groups.n_rows), <int>MAX_BLOCKS)
        self.inverse_weights = self.arena.allocate_doubles(groups.n_groups + groups.n_secondary_levels)
        self.rows.inverse_group_weights = self.inverse_weights
        self.factors = <const LaplacianFactor**>self.arena.allocate(n_secondary * sizeof(LaplacianFactor*))
        self.secondary_starts = <Py_ssize_t*>self.arena.allocate(n_secondary * sizeof(Py_ssize_t))
        for factor in range(n_secondary):
            self.secondary_starts[factor] = groups.secondary_starts[factor]
        self.dense_edge_weights = self.arena.allocate_doubles(groups.n_dense_levels ** 2)
        self.dense_block_sums = self.arena.allocate_doubles(self.stayer_blocks.n_blocks * ld * ld)
        self.dense_tiles = self.arena.allocate_doubles(self.n_workers * (ld + 1 + 2 * GRAM_PANEL) * DENSE_TILE_STRIDE)

    cdef GroupBlocks split_groups(self, object row_ends, Py_ssize_t min_block_rows) except *:
        """Split groups with the cumulative sizes `row_ends` into blocks of about the same number of rows."""
        cdef Py_ssize_t n_rows = row_ends[len(row_ends) - 1] if len(row_ends) else 0, n_blocks = n_rows > 0, block
        while 0 < n_blocks < MAX_BLOCKS and n_rows >= 2 * n_blocks * min_block_rows:
            n_blocks *= 2
        cdef Py_ssize_t* bounds = <Py_ssize_t*>self.arena.allocate((n_blocks + 1) * sizeof(Py_ssize_t))
        bounds[0], bounds[n_blocks] = 0, len(row_ends)
        if n_blocks > 1:
            row_bounds = (np.arange(n_blocks) * n_rows // n_blocks).astype(row_ends.dtype)
            for block, bound in enumerate(np.searchsorted(row_ends, row_bounds)):
                bounds[block] = bound
        return GroupBlocks(bounds, n_blocks, n_rows)

    def set_weights(self, const double[::1] weights, const double[:] level_weights):
        cdef Py_ssize_t level, factor
        for level in range(self.groups.n_groups + self.groups.n_secondary_levels):
            self.inverse_weights[level] = 1 / level_weights[level] if level_weights[level] > 0 else 0
        self.table_weights = NULL
        if weights is not None:
            self.table_weights = &weights[0]
        self.rows.weights = self.table_weights
        self.factorizations = [weights]
        if weights is not None and self.order:
            if not self.grouped_weights:
                self.grouped_weights = self.arena.allocate_doubles(self.groups.n_rows)
            self.rows.weights = self.grouped_weights
            with nogil:
                self.context.run_tasks(run_gather_task, <void*>self, MAX_BLOCKS, self.n_workers)
            self.context.check_status()
        self.mover_rows = self.rows
        if self.groups.movers is not None:
            self.copy_mover_weights()
        if self.groups.n_dense_levels:
            self.build_dense_block()
        memset(self.factors, 0, self.rows.n_secondary * sizeof(LaplacianFactor*))
        for factor, n_edges in enumerate(self.groups.change_counts):
            if self.is_fully_factorized or n_edges <= MAX_SMALL_GRAPH_EDGES + self.groups.n_rows // MIN_ROWS_PER_EDGE:
                self.factorize_laplacian(factor)
        if self.groups.n_dense_levels and (self.is_fully_factorized or not self.mover_blocks.n_blocks):
            self.factorize_laplacian(self.rows.n_secondary - 1)

    cdef void gather_weights(self, Py_ssize_t block) noexcept nogil:
        cdef Py_ssize_t n_rows = self.groups.n_rows, i
        for i in range(block * n_rows // MAX_BLOCKS, (block + 1) * n_rows // MAX_BLOCKS):
            self.grouped_weights[i] = self.table_weights[self.order[i]]

    cdef int copy_mover_weights(self) except -1:
        cdef const int[::1] movers = self.groups.movers
        cdef const int* start = self.groups.mover_rows.group_start
        cdef Py_ssize_t n_movers = movers.shape[0], i
        if not self.mover_weights:
            self.mover_weights = self.arena.allocate_doubles(start[n_movers] + n_movers)
        self.mover_rows = self.groups.mover_rows
        self.mover_rows.inverse_group_weights = self.mover_weights + start[n_movers]
        for i in range(n_movers):
            self.mover_weights[start[n_movers] + i] = self.inverse_weights[movers[i]]
        for i in range(n_movers if self.rows.weights else 0):
            memcpy(self.mover_weights + start[i], self.rows.weights + self.rows.group_start[movers[i]],
                   (start[i + 1] - start[i]) * sizeof(double))
            self.mover_rows.weights = self.mover_weights
        return 0

    cdef void sum_dense_block(self, Py_ssize_t block, int worker) noexcept nogil:
        """Sum c c' / sum(c) over the stayers of `block`, where c is a group's weight in each dense level."""
        cdef GroupedRows rows = self.rows
        cdef Py_ssize_t n_levels = self.groups.n_dense_levels, ld = pad_length(n_levels)
        cdef Py_ssize_t end = self.stayer_blocks.bounds[block + 1], first, n_groups, group, k, i
        cdef Py_ssize_t first_level = self.secondary_starts[rows.n_secondary - 1]
        cdef const int* levels = rows.levels + rows.n_secondary - 1
        cdef double* tile = self.dense_tiles + worker * (ld + 1 + 2 * GRAM_PANEL) * DENSE_TILE_STRIDE
        cdef double* inverse_weights = tile + ld * DENSE_TILE_STRIDE
        cdef Matrix sums = Matrix(self.dense_block_sums + block * ld * ld, ld, 0)
        memset(sums.data, 0, ld * ld * sizeof(double))
        for first from self.stayer_blocks.bounds[block] <= first < end by DENSE_TILE_GROUPS:
            n_groups = min(end - first, <Py_ssize_t>DENSE_TILE_GROUPS)
            memset(tile, 0, (ld + 1) * DENSE_TILE_STRIDE * sizeof(double))
            for k in range(n_groups):
                group = self.stayers[first + k]
                inverse_weights[k] = rows.inverse_group_weights[group]
                for i in range(rows.group_start[group], rows.group_start[group + 1]):
                    tile[(levels[i * rows.n_secondary] - first_level) * DENSE_TILE_STRIDE + k] += (
                        rows.weights[i] if rows.weights else 1
                    )
            simd.add_gram(Columns(tile, n_levels, pad_length(n_groups), DENSE_TILE_STRIDE, 0), inverse_weights,
                          inverse_weights + DENSE_TILE_STRIDE, sums, NULL)

    cdef int build_dense_block(self) except -1:
        """Only the edge weights are kept. They are sums of positive terms, whereas the diagonal of S would cancel."""
        cdef Py_ssize_t n_levels = self.groups.n_dense_levels, ld = pad_length(n_levels), block, i, j
        cdef double total
        with nogil:
            self.context.run_tasks(run_dense_task, <void*>self, self.stayer_blocks.n_blocks, self.n_workers)
        self.context.check_status()
        for i in range(n_levels):
            for j in range(i + 1):
                total = 0
                for block in range(self.stayer_blocks.n_blocks if j < i else 0):
                    total += self.dense_block_sums[(block * ld + i) * ld + j]
                self.dense_edge_weights[i * n_levels + j] = self.dense_edge_weights[j * n_levels + i] = total
        return 0

    cdef int factorize_laplacian(self, Py_ssize_t factor) except -1:
        cdef GroupedRows rows = self.mover_rows
        cdef Py_ssize_t first_level = self.secondary_starts[factor], group, i, j
        cdef Py_ssize_t n_levels = self.groups.secondary_starts[factor + 1] - first_level
        cdef bint is_dense = self.groups.n_dense_levels and factor == rows.n_secondary - 1
        cdef ApproximateCholesky cholesky = ApproximateCholesky(n_levels)
        with nogil:
            for group in range(self.mover_blocks.bounds[self.mover_blocks.n_blocks]):
                for i in range(rows.group_start[group], rows.group_start[group + 1]):
                    cholesky.add_to_star(<int>(rows.levels[i * rows.n_secondary + factor] - first_level),
                                         rows.weights[i] if rows.weights else 1)
                cholesky.eliminate_star()
            for i in range(n_levels if is_dense else 0):
                for j in range(i):
                    cholesky.add_edge(<int>i, <int>j, self.dense_edge_weights[i * n_levels + j])
        cholesky.factorize(self.context)
        self.factorizations.append(cholesky)
        self.factors[factor] = &cholesky.factor
        for i in range(n_levels):
            self.inverse_weights[self.groups.n_groups + first_level + i] = 1
        return 0

    cdef int factorize_remaining(self) except -1:
        """Give every factor an approximate Cholesky factor, from now on. Return how many had none."""
        cdef Py_ssize_t factor
        cdef int n_factorized = 0
        self.is_fully_factorized = True
        for factor in range(self.rows.n_secondary):
            if not self.factors[factor]:
                self.factorize_laplacian(factor)
                n_factorized += 1
        return n_factorized

    cdef void add_dense_product(self, const double* x, double* out) noexcept nogil:
        """Add the stayers' share of S x to the panel `out`."""
        cdef Py_ssize_t start = (self.groups.n_secondary_levels - self.groups.n_dense_levels) * simd.lanes
        self.kernels.multiply_laplacian(self.dense_edge_weights, x + start, self.groups.n_dense_levels, out + start)

    cdef void precondition(self, const double* residual, double* out) noexcept nogil:
        cdef Py_ssize_t factor
        self.kernels.scale_levels(residual, self.inverse_weights + self.groups.n_groups, self.groups.n_secondary_levels,
                                  out)
        for factor in range(self.rows.n_secondary):
            if self.factors[factor]:
                self.kernels.solve_laplacian(self.factors[factor], out + self.secondary_starts[factor] * simd.lanes)
