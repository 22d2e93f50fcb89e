"""Run a pass over a table in memory.

Tiles are summed in float64 into blocks, blocks in double-double into tasks, and tasks in index order into the total.
The partition depends only on the shape, so the result is bitwise independent of the thread count.
"""

cimport cython
from libc.string cimport memset

from fastreg._engine.column_shift cimport N_SAMPLES, choose_center
from fastreg._engine.reductions cimport (
    CLUSTER_SCORES, COLUMN_MOMENTS, DEPENDENCIES, MOMENTS, NEWTON, PREDICT, SANDWICH, STANDARDIZE, THETA, SumsView,
    count_equations, count_eta_columns, reduce_tile, view_sums,
)
from fastreg._engine.arena cimport get_pointer, run_allocating
from fastreg._engine.layout_factor cimport get_layout_factor_length, load_layout_factor
from fastreg._engine.layout_permutation cimport permute_from_layout, permute_to_layout
from fastreg._engine.partition cimport BLOCK_ROWS, MAX_TASKS, partition_pass
from fastreg._engine.row_source cimport PassSums, merge_sums, read_pass_spec
from fastreg._engine.slot_merge cimport SlotMerge, merge_slots
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport DENSE, allocate_tile, load_tile, plan_layout, schedule_prefetch
from fastreg._simd.interface cimport GRAM_PANEL, PAD, Matrix, PrefetchStream, pad_length

import numpy as np

from fastreg._engine.cluster_scores import merge_cluster_scores
from fastreg._engine.pass_request import NO_TARGET

cdef enum:
    MAX_SCORE_BUFFER_DOUBLES = 1 << 20  # in all buffers together, if there are more than two
    MIN_BUFFER_ROWS_PER_CLUSTER = 4  # with fewer, zeroing and merging a buffer costs more than its rows
    MIN_FLOAT32_HESSIAN_WIDTH = 10  # for fewer columns, a float32 Hessian is no faster
    MAX_IN_PLACE_VECTORS = 2  # each vector reads X again, so packing is faster for more
    MAX_UNSPLIT_ROWS = 4 * PAD  # a longer ragged tile is split, so that its multiple of PAD rows is read in place


cdef void run_task(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    (<TableSource>task_data).run_task(index, worker)


cdef int grow_buffers(void* source) except -1 nogil:
    return (<TableSource>source).grow_buffers()


cdef inline bint transforms_rows(const PassRequest* request) noexcept nogil:
    return request.basis.data != NULL or request.inverse_cholesky_factor.data != NULL


cdef inline int reserve_buffer(GrowableBuffer* buffer, Arena arena) except -1 nogil:
    if buffer.capacity < buffer.required:
        buffer.data = arena.allocate_doubles(buffer.required)
        buffer.capacity = buffer.required
    return 0


@cython.final
cdef class TableSource(RowSource):
    """A table and the scratch memory for passes over it. Not thread-safe."""

    def __cinit__(self, Table table not None, ExecutionContext context not None, clusters=None,
                  Py_ssize_t n_clusters=0):
        self.table = table
        self.context = context
        self.arena = Arena.__new__(Arena)
        self.configure()
        if clusters is not None:
            table.describe_column(&self.clusters, clusters, self.n_rows)
            self.n_clusters = n_clusters

    cdef int configure(self) except -1 nogil:
        """Prepare for passes over all the rows that the table now describes."""
        self.width = self.table.view.width
        self.n_targets = self.table.view.n_targets
        self.select_rows(RowSelection(0, self.table.view.n_rows, NULL))
        self.set_layout(self.table.prefers_scatter)
        self.float32_matrix_cost = 0
        # The relative costs are empirical fits to timings.
        self.matrix_cost = 0.9 + self.layout.n_dense / 22.0
        if self.layout.scatters:
            # Sparse rows can be so cheap that the cost of the factorisation is significant.
            self.matrix_cost += 0.3 + self.layout.entries_per_row / 12 + self.width ** 3.0 / (600.0 * (self.n_rows + 1))
        elif self.width >= MIN_FLOAT32_HESSIAN_WIDTH:
            self.float32_matrix_cost = 1.2 + self.layout.n_dense / 34.0
        return 0

    cdef void select_rows(self, RowSelection rows) noexcept nogil:
        self.rows = rows
        self.n_rows = rows.n_rows

    cdef bint can_scatter(self, const PassRequest* request) noexcept nogil:
        """Whether sparse columns can stay sparse: `request` neither shifts them nor combines them with others."""
        cdef Py_ssize_t i, j
        cdef bint combines_columns = request.basis.data != NULL or request.whitens_scores
        if not self.table.prefers_scatter or combines_columns or request.kind == STANDARDIZE:
            return False
        for i in range(self.table.view.n_parts if request.shift else 0):
            if self.table.view.parts[i].kind != DENSE:
                for j in range(self.table.view.parts[i].width):
                    if request.shift[self.table.view.parts[i].position + j] != 0:
                        return False
        return True

    cdef bint can_read_in_place(self, const PassRequest* request) noexcept nogil:
        """Whether X is stored suitably, and `request` only multiplies it by at most MAX_IN_PLACE_VECTORS vectors."""
        return self.layout.in_place.width and request.kind in (NEWTON, PREDICT, DEPENDENCIES, THETA) and not (
            request.needs_matrix or request.needs_max_abs or transforms_rows(request) or not request.shift
            or request.n_vectors > MAX_IN_PLACE_VECTORS or request.n_columns == 1 or self.table.view.drop_missing
            or self.rows.order or request.use_double_double or request.n_classes > 0
        )

    cdef int set_layout(self, bint scatters) except -1 nogil:
        self.arena.release()
        self.slots = self.block_sums = self.permuted = self.layout_factor = GrowableBuffer(NULL, 0, 0)
        self.n_workspaces = 0
        plan_layout(&self.layout, &self.table.view, scatters, self.arena)
        return self.allocate_workspaces(1, 2, False)

    cdef int allocate_workspaces(self, int n_workspaces, Py_ssize_t n_vectors,
                                 bint with_transform_buffers) except -1 nogil:
        cdef ThreadWorkspace* workspaces = <ThreadWorkspace*>self.arena.allocate(n_workspaces * sizeof(ThreadWorkspace))
        cdef ThreadWorkspace* workspace
        cdef Py_ssize_t stride, tile_size, i
        for i in range(n_workspaces):
            workspace = &workspaces[i]
            if i < self.n_workspaces:
                workspace[0] = self.workspaces[i]
            else:
                allocate_tile(&workspace.tile, &self.layout, True, self.arena)
                workspace.whitened = workspace.rotated = workspace.row_major = NULL
            stride = workspace.tile.x.stride
            tile_size = pad_length(self.layout.n_dense) * stride
            workspace.panel = self.arena.allocate_doubles(max((2 * GRAM_PANEL + n_vectors) * stride,
                                                              N_SAMPLES * self.layout.n_dense))
            workspace.etas = workspace.panel + 2 * GRAM_PANEL * stride
            if self.layout.scatters and not workspace.row_major:
                workspace.row_major = self.arena.allocate_doubles(2 * tile_size)
            if with_transform_buffers and not workspace.rotated:
                workspace.whitened = self.arena.allocate_zeros(2 * tile_size)
                workspace.rotated = workspace.whitened + tile_size
        self.workspaces = workspaces
        self.n_workspaces = n_workspaces
        self.vector_capacity = n_vectors
        self.has_transform_buffers = with_transform_buffers
        return 0

    cdef bint prepare_pass(self, const PassRequest* request) noexcept nogil:
        """Partition the pass. This acquires the GIL only for a large block or another layout."""
        cdef PassPartition* partition = &self.partition
        if request.use_double_double and self.table.view.transform:
            self.table.view.transform.prepare_double_double(self.table.view.transform.data)
        self.load_options = LoadOptions(request.shift, request.n_columns > 1 or self.table.view.drop_missing,
                                        request.use_double_double,
                                        request.kind == MOMENTS and self.table.view.offset.n_blocks > 0)
        if self.can_scatter(request) != self.layout.scatters and not self.switch_layout():
            return False
        self.in_place = self.can_read_in_place(request)
        partition_pass(partition, request, &self.layout, self.rows.n_rows, self.load_options.loads_features,
                       self.in_place, self.context)
        self.rounding_growth = partition.rounding_growth
        self.slots.required = partition.n_slots * partition.slot_length if partition.n_blocks > 1 else 0
        self.block_sums.required = 0
        if partition.n_blocks > partition.n_tasks:
            self.block_sums.required = partition.n_workers * 2 * partition.sums_size
        if self.layout.scatters or request.n_classes:
            self.permuted.required = 2 * partition.sums_size + (1
                                                                + request.n_vectors) * pad_length(self.layout.n_columns)
        if self.layout.scatters and request.inverse_cholesky_factor.data:
            self.layout_factor.required = get_layout_factor_length(&self.layout)
        if not (self.has_workspaces(request) and self.slots.required <= self.slots.capacity
                and self.block_sums.required <= self.block_sums.capacity
                and self.permuted.required <= self.permuted.capacity
                and self.layout_factor.required <= self.layout_factor.capacity):
            self.request = request[0]
            if run_allocating(grow_buffers, <void*>self) < 0:
                self.record_memory_error()
        return not self.context.cancel_flag[0]

    cdef bint has_workspaces(self, const PassRequest* request) noexcept nogil:
        return (self.partition.n_workers <= self.n_workspaces and count_eta_columns(request) <= self.vector_capacity
                and (self.has_transform_buffers or not transforms_rows(request)))

    cdef bint switch_layout(self) noexcept with gil:
        try:
            self.set_layout(not self.layout.scatters)
            return True
        except BaseException as error:
            self.context.record_error(error)
            return False

    cdef int grow_buffers(self) except -1 nogil:
        if not self.has_workspaces(&self.request):
            self.allocate_workspaces(max(self.partition.n_workers, self.n_workspaces),
                                     max(count_eta_columns(&self.request), self.vector_capacity),
                                     self.has_transform_buffers or transforms_rows(&self.request))
        reserve_buffer(&self.slots, self.arena)
        reserve_buffer(&self.block_sums, self.arena)
        reserve_buffer(&self.permuted, self.arena)
        return reserve_buffer(&self.layout_factor, self.arena)

    cdef void record_memory_error(self) noexcept with gil:
        self.context.record_error(MemoryError(f"could not allocate the buffers of a pass over {self.width} columns"))

    cdef void run_tile(self, ThreadWorkspace* workspace, RowSelection rows, const SumsView* sums) noexcept nogil:
        # Padding and inactive rows must be zeroed, which requires a packed copy.
        cdef bint in_place = self.in_place and rows.n_rows % PAD == 0
        if in_place:
            load_tile(&workspace.tile, &self.layout, rows, LoadOptions(self.load_options.shift, False, False, False))
        if in_place and workspace.tile.n_active == rows.n_rows:
            workspace.tile.in_place = True
        else:
            load_tile(&workspace.tile, &self.layout, rows, self.load_options)
        reduce_tile(&self.request, &self.layout, workspace, sums)

    cdef void run_block(self, Py_ssize_t block, int worker, double* start) noexcept nogil:
        cdef const PassPartition* partition = &self.partition
        cdef ThreadWorkspace* workspace = &self.workspaces[worker]
        cdef SumsView sums = view_sums(start, partition.ld, self.request.use_double_double)
        cdef Py_ssize_t step = partition.tile_rows * max(self.request.tile_step, 1)
        cdef Py_ssize_t stop = self.rows.start + self.rows.n_rows, tile, first, n_rows, n_aligned_rows
        cdef bint kernel_prefetches = self.in_place and self.layout.in_place.columns != NULL
        workspace.block = block
        if self.request.kind == PREDICT:
            workspace.tile.output = PrefetchStream(<const char*>self.request.output, NULL,
                                                   self.request.n_leading * sizeof(double))
        memset(start, 0, (2 if self.request.use_double_double else 1) * partition.sums_size * sizeof(double))
        for tile in range(block * partition.n_tiles // partition.n_blocks,
                          (block + 1) * partition.n_tiles // partition.n_blocks):
            first = self.rows.start + tile * step
            n_rows = min(partition.tile_rows, stop - first)
            n_aligned_rows = n_rows & -PAD if self.in_place and n_rows > MAX_UNSPLIT_ROWS else n_rows
            schedule_prefetch(&workspace.tile, &self.layout,
                              RowSelection(first + step, min(partition.tile_rows, stop - first - step),
                                           self.rows.order), self.load_options.loads_features and not kernel_prefetches)
            self.run_tile(workspace, RowSelection(first, n_aligned_rows, self.rows.order), &sums)
            if n_aligned_rows < n_rows:
                self.run_tile(workspace, RowSelection(first + n_aligned_rows, n_rows - n_aligned_rows, self.rows.order),
                              &sums)
            if not self.context.poll_cancellation(worker, partition.tile_rows * partition.work_per_row):
                return

    cdef void run_task(self, Py_ssize_t index, int worker) noexcept nogil:
        cdef const PassPartition* partition = &self.partition
        cdef Py_ssize_t task = self.first_task + index, block
        cdef double* slot = self.slots.data + index * partition.slot_length
        if partition.n_blocks == partition.n_tasks:
            self.run_block(task, worker, slot)
            return
        cdef double* sums = self.block_sums.data + worker * 2 * partition.sums_size
        memset(slot, 0, partition.slot_length * sizeof(double))
        for block in range(task * partition.n_blocks // partition.n_tasks,
                           (task + 1) * partition.n_blocks // partition.n_tasks):
            self.run_block(block, worker, sums)
            merge_sums(slot, sums, sums + partition.sums_size if self.request.use_double_double else NULL, partition.ld,
                       partition.sums_size)
            if self.context.cancel_flag[0]:
                return

    cdef bint run(self, const PassRequest* request, double* sums) noexcept nogil:
        if not self.prepare_pass(request):
            return False
        cdef const PassPartition* partition = &self.partition
        cdef const ColumnLayout* layout = &self.layout
        cdef bint is_permuted = (layout.scatters and request.n_columns > 1) or request.n_classes > 0
        cdef bint needs_permutation = is_permuted and not request.output
        cdef double* total = self.permuted.data if needs_permutation else sums
        cdef double* buffer
        cdef Py_ssize_t ld = pad_length(layout.n_columns), n_round_tasks, i
        self.request = request[0]
        if layout.scatters:
            buffer = self.permuted.data + 2 * partition.sums_size
            if request.shift:
                permute_to_layout(layout, request.shift, 1 + self.width + self.n_targets, buffer)
                self.request.shift = self.load_options.shift = buffer
            self.request.vectors = Matrix(buffer + ld, ld, 0)
            for i in range(request.n_vectors):
                permute_to_layout(layout, request.vectors.data + i * request.vectors.ld, request.n_columns,
                                  buffer + (1 + i) * ld)
            if request.inverse_cholesky_factor.data:
                load_layout_factor(&self.request, layout, self.n_rows, self.layout_factor.data, self.context)
        if partition.n_blocks == 1:
            self.run_block(0, 0, total)
        else:
            self.first_task = 0
            while self.first_task < partition.n_tasks:
                n_round_tasks = min(partition.n_slots, partition.n_tasks - self.first_task)
                if not self.context.run_tasks(run_task, <void*>self, n_round_tasks, partition.n_workers):
                    return False
                if not merge_slots(SlotMerge(partition, self.slots.data, n_round_tasks, total, self.first_task == 0),
                                   self.context):
                    return False
                self.first_task += n_round_tasks
        if needs_permutation:
            permute_from_layout(layout, request, partition.ld, total, sums)
        return not self.context.cancel_flag[0]

    cdef bint find_center(self, bint subtract_offset, double* center) noexcept nogil:
        choose_center(&self.workspaces.tile, &self.layout, self.rows, subtract_offset, self.workspaces.panel, center)
        return True

    cdef void find_roundoff(self, double* roundoff) noexcept nogil:
        self.table.find_roundoff(roundoff)

    def compute_sums(self, pass_spec):
        """Run the pass that `pass_spec` describes, and return its PassSums."""
        cdef Arena arena = Arena()
        cdef PassRequest request = read_pass_spec(pass_spec, self, arena)
        cdef PassSums result = PassSums(count_equations(&request) * request.n_columns, request.needs_matrix)
        cdef Py_ssize_t min_target = NO_TARGET if request.kind in (SANDWICH, CLUSTER_SCORES) else 0
        if request.kind not in (MOMENTS, COLUMN_MOMENTS, DEPENDENCIES) and not (
            min_target <= request.target < self.n_targets
        ):
            raise ValueError(f"expected 0 <= target < n_targets={self.n_targets}, got target={request.target}")
        if request.kind == MOMENTS and not request.shift:
            request.shift = arena.allocate_zeros(1 + self.width + self.n_targets)
        if request.kind == CLUSTER_SCORES:
            result.output = self.compute_cluster_scores(&request, result.start)
            return result
        with nogil:
            self.run(&request, result.start)
        self.context.check_status()
        return result

    cdef object compute_cluster_scores(self, PassRequest* request, double* sums):
        """Any row may update any cluster, so each block has its own score buffer, within a memory limit.

        Return an array of shape (n_clusters, n_parts, n_columns), which `merge_cluster_scores` describes.
        """
        if not self.clusters.n_blocks:
            raise ValueError("a CLUSTER_SCORES pass requires a source with clusters, but clusters=None")
        if self.can_scatter(request) != self.layout.scatters:
            self.set_layout(not self.layout.scatters)
        cdef Py_ssize_t n_equations = count_equations(request), width = n_equations * self.layout.n_columns
        cdef Py_ssize_t n_buffers = 1, j, c
        while 2 * n_buffers <= min(MAX_TASKS, max(MAX_SCORE_BUFFER_DOUBLES // (self.n_clusters * width + 1), 2),
                                   self.n_rows // (MIN_BUFFER_ROWS_PER_CLUSTER * self.n_clusters + BLOCK_ROWS)):
            n_buffers *= 2
        block_score_buffers = np.zeros((n_buffers, self.n_clusters, 1 + request.use_double_double, width))
        request.output = get_pointer(block_score_buffers)
        request.clusters, request.n_clusters, request.n_score_buffers = self.clusters, self.n_clusters, n_buffers
        with nogil:
            self.run(request, sums)
        self.context.check_status()
        scores = block_score_buffers[0]
        for j in range(1, n_buffers):
            merge_cluster_scores(scores, block_score_buffers[j])
        if not self.layout.scatters and n_equations == 1:
            return scores[..., :request.n_columns]
        columns = {self.layout.position[j]: j for j in range(self.layout.n_columns)}
        return scores[..., [c * self.layout.n_columns + columns[j]
                            for j in range(request.n_columns) for c in range(n_equations)]]
