"""One pass over a table that evaluates many coefficient vectors: their scores, or their deviances.

Each task sums a fixed range of tiles, and the tasks are added in order, so the bits do not depend on the thread count.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.group_index cimport prefetch_rows
from fastreg._engine.table cimport describe_array
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport (
    ColumnLayout, LoadOptions, Tile, allocate_tile, load_tile, plan_layout, schedule_prefetch,
)
from fastreg._simd.interface cimport (
    PAD, Columns, FamilyConfig, GlmRowBuffers, Matrix, RowSelection, StridedBlock, pad_length,
)
from fastreg._simd.model_batch_interface cimport ModelBatchKernels, TrainingRows

import numpy as np

from fastreg._engine.cpu_dispatch import get_kernel_table

cdef enum:
    MAX_TASKS = 256
    MIN_TASK_LIMIT = 8  # more tasks are used only if their sums fit in MAX_SUM_DOUBLES
    MAX_SUM_DOUBLES = 1 << 19
    # Each task zeroes and merges its own sums, so it needs this much work, in cycles, plus this much for each sum.
    TASK_WORK = 60_000
    TASK_WORK_PER_SUM = 25
    ROW_TERM_WORK = 8  # cycles for the family's terms in one row
    N_SCRATCH_COLUMNS = 4  # the folds, zeros for an absent offset, and two for the kernels


cdef void run_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<ModelBatch>task_data).run_task(task, worker)


@cython.final
cdef class ModelBatch:
    """Evaluates the rows of `coef`, which are coefficients of [1, X - shift], on the selected rows of `source`."""

    cdef TableSource source
    cdef ExecutionContext context
    cdef Arena arena
    cdef const ModelBatchKernels* kernels
    cdef FamilyConfig family
    cdef ColumnLayout layout
    cdef object positions  # in [1, X] of each layout column; the target and the discard columns get one index more
    cdef double* shift
    cdef Matrix dense_coef, sparse_coef  # a row for each model, and a row for each layout column
    cdef StridedBlock folds  # `data` is NULL if all rows are in fold 0
    cdef const double* held_out_folds  # NULL in a pass for deviances
    cdef double[:, ::1] row_scores  # None unless the pass writes these instead of summing them
    cdef Py_ssize_t n_models, n_tiles, n_tasks, sums_length
    cdef double tile_work
    cdef Tile* tiles
    cdef double* row_values
    cdef double* sums

    def __cinit__(self, TableSource source not None, family, shift, coef):
        cdef ColumnLayout* layout = &self.layout
        if source.n_targets != 1 or np.shape(shift) != (1 + source.width,) or coef.shape[1:] != np.shape(shift):
            raise ValueError(f"expected one target, and {1 + source.width} values in shift and in each row of coef; "
                             f"got n_targets={source.n_targets} and the shapes {np.shape(shift)} and {coef.shape}")
        self.source, self.context, self.arena = source, source.context, Arena()
        self.kernels = <const ModelBatchKernels*>PyCapsule_GetPointer(get_kernel_table("model_batch_kernels"),
                                                                      "fastreg.model_batch_kernels")
        self.row_scores = None
        self.family.distribution, self.family.link, self.family.parameter = family
        shift = np.append(shift, 0)
        plan_layout(layout, &source.table.view, source.table.prefers_scatter, self.arena)
        self.positions = np.array(<const Py_ssize_t[:layout.n_columns]>layout.position) % len(shift)
        if shift[self.positions[layout.n_dense:]].any():
            # A shifted column is dense.
            plan_layout(layout, &source.table.view, False, self.arena)
            self.positions = np.arange(len(shift))
        self.shift = self.arena.copy_vector(shift[self.positions])
        self.n_models = len(coef)
        padded = np.zeros(((self.n_models + simd.lanes - 1) & -simd.lanes, len(shift)))
        padded[:self.n_models, :-1] = coef
        self.dense_coef = self.arena.copy_matrix(padded[:, self.positions[:layout.n_dense]])
        self.sparse_coef = Matrix(NULL, len(padded), 0)
        if layout.scatters:
            self.sparse_coef.data = self.arena.copy_vector(padded.T[self.positions])

    def compute_scores(self, folds, held_out_folds):
        """Return minus the gradient of deviance / 2 for each model, without the rows of the fold that it holds out."""
        if np.shape(held_out_folds) != (self.n_models,):
            raise ValueError(f"held_out_folds must have shape {(self.n_models,)}, not {np.shape(held_out_folds)}")
        self.folds.data = NULL
        if folds is not None:
            if folds.shape != (self.source.table.view.n_rows,):
                raise ValueError(f"folds must have shape {(self.source.table.view.n_rows,)}, not {folds.shape}")
            describe_array(&self.folds, folds)
        self.held_out_folds = self.arena.copy_vector(held_out_folds)
        cdef Py_ssize_t n_dense = self.layout.n_dense, dense_length = self.n_models * self.dense_coef.ld
        sums = self.run_pass(dense_length + self.layout.scatters * self.layout.n_columns * self.sparse_coef.ld)
        scores = np.empty((self.n_models, 2 + self.source.width))
        if self.layout.scatters:
            sparse_sums = sums[dense_length:].reshape(-1, self.sparse_coef.ld)
            scores[:, self.positions[n_dense:]] = sparse_sums[n_dense:, :self.n_models].T
        scores[:, self.positions[:n_dense]] = sums[:dense_length].reshape(self.n_models, -1)[:, :n_dense]
        return scores[:, :-1]

    def compute_row_scores(self):
        """Return minus the derivative of deviance / 2 by the linear predictor of each row, for each model."""
        if self.source.rows.n_rows != self.source.table.view.n_rows or self.source.rows.order:
            raise ValueError("compute_row_scores needs a source of all rows")
        self.row_scores = row_scores = np.empty((self.n_models, self.source.rows.n_rows))
        self.folds.data, self.held_out_folds = NULL, self.arena.copy_vector(np.full(self.n_models, -1))
        self.run_pass(0)
        self.row_scores = None
        return row_scores

    def compute_deviances(self):
        """Return the deviance of each model in the first row, and its Pearson statistic in the second."""
        self.held_out_folds = NULL
        return self.run_pass(2 * self.n_models).reshape(2, -1)

    cdef object run_pass(self, Py_ssize_t n_sums):
        cdef const ColumnLayout* layout = &self.layout
        cdef double width = layout.n_dense / 4.0 + layout.entries_per_row
        self.tile_work = layout.tile_rows * (4 * width + self.n_models * (ROW_TERM_WORK + width))
        self.n_tiles = (self.source.rows.n_rows + layout.tile_rows - 1) // layout.tile_rows
        self.sums_length = pad_length(n_sums) + PAD
        cdef double work = self.n_tiles * self.tile_work
        cdef Py_ssize_t task_limit = min(max(MAX_SUM_DOUBLES // self.sums_length, MIN_TASK_LIMIT), MAX_TASKS), i
        self.n_tasks = <Py_ssize_t>min(work / (TASK_WORK + TASK_WORK_PER_SUM * n_sums), <double>task_limit) & -2
        self.n_tasks = max(min(self.n_tasks, self.n_tiles), 1)
        cdef int n_workers = min(self.context.choose_worker_count(work), <int>self.n_tasks)
        self.tiles = <Tile*>self.arena.allocate(n_workers * sizeof(Tile))
        for i in range(n_workers):
            allocate_tile(&self.tiles[i], layout, False, self.arena)
        self.row_values = self.arena.allocate_zeros(
            n_workers * (self.sparse_coef.ld + N_SCRATCH_COLUMNS) * self.tiles.x.stride
        )
        self.sums = self.arena.allocate_doubles(self.n_tasks * self.sums_length)
        with nogil:
            self.context.run_tasks(run_task, <void*>self, self.n_tasks, n_workers)
        self.context.check_status()
        high_low = np.zeros((2, self.sums_length))
        cdef double* total = get_pointer(high_low)
        for i in range(self.n_tasks):
            simd.add_double_double(total, total + self.sums_length, self.sums + i * self.sums_length, NULL,
                                   self.sums_length)
        return high_low[0, :n_sums]

    cdef void run_task(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef const ColumnLayout* layout = &self.layout
        cdef RowSelection all_rows = self.source.rows, rows, next_rows
        cdef Py_ssize_t tile_rows = layout.tile_rows, stop = all_rows.start + all_rows.n_rows, first, i
        cdef Tile* tile = &self.tiles[worker]
        cdef double* sums = self.sums + task * self.sums_length
        cdef double* scratch = self.row_values + worker * (self.sparse_coef.ld + N_SCRATCH_COLUMNS) * tile.x.stride
        cdef Columns x, etas
        memset(sums, 0, self.sums_length * sizeof(double))
        for i in range(task * self.n_tiles // self.n_tasks, (task + 1) * self.n_tiles // self.n_tasks):
            first = all_rows.start + i * tile_rows
            rows = RowSelection(first, min(tile_rows, stop - first), all_rows.order)
            next_rows = RowSelection(first + tile_rows, min(tile_rows, stop - first - tile_rows), all_rows.order)
            schedule_prefetch(tile, layout, next_rows, True)
            prefetch_rows(layout.view, rows)
            load_tile(tile, layout, rows, LoadOptions(self.shift, True, False, False))
            x = Columns(tile.x.data, layout.n_dense - 1, tile.x.n_rows, tile.x.stride, 0)
            etas = Columns(scratch + N_SCRATCH_COLUMNS * x.stride, self.n_models, x.n_rows, x.stride, 0)
            simd.multiply(x, self.dense_coef, etas, False, &tile.prefetch_state)
            if tile.entries.n_rows:
                self.kernels.multiply_sparse(tile.entries, self.sparse_coef, etas)
            if self.held_out_folds:
                self.add_scores(tile, x, etas, scratch, sums)
            else:
                self.add_deviances(tile, x, etas, scratch, sums)
            if not self.context.poll_cancellation(worker, self.tile_work):
                return

    cdef void add_scores(self, Tile* tile, Columns x, Columns etas, double* scratch, double* sums) noexcept nogil:
        cdef const double* offset = tile.offset if tile.offset else scratch + x.stride
        cdef TrainingRows rows = TrainingRows(x.data + x.n_columns * x.stride, tile.weight, offset, scratch)
        cdef Py_ssize_t m
        if self.folds.data:
            simd.pack_block(&self.folds, tile.rows, NULL, scratch, 0, NULL)
        for m in range(self.n_models):
            self.kernels.compute_scores(&self.family, &rows, self.held_out_folds[m], etas.data + m * x.stride,
                                        scratch + 2 * x.stride, x.n_rows)
        if self.row_scores is not None:
            for m in range(self.n_models):
                memcpy(&self.row_scores[m, tile.rows.start], etas.data + m * x.stride,
                       tile.rows.n_rows * sizeof(double))
            return
        simd.add_cross_products(x, etas, 1, Matrix(sums, self.dense_coef.ld, 0))
        if tile.entries.n_rows:
            self.kernels.project_sparse(tile.entries, etas,
                                        Matrix(sums + self.n_models * self.dense_coef.ld, self.sparse_coef.ld, 0))

    cdef void add_deviances(self, Tile* tile, Columns x, Columns etas, double* scratch, double* sums) noexcept nogil:
        cdef GlmRowBuffers buffers = GlmRowBuffers(
            NULL, x.data + x.n_columns * x.stride, tile.weight, scratch + 2 * x.stride, NULL, NULL,
            scratch + 3 * x.stride, False, 0, 0, not tile.weighted, &tile.prefetch_state,
        )
        cdef double* eta
        cdef Py_ssize_t m, i
        for m in range(self.n_models):
            buffers.eta = eta = etas.data + m * x.stride
            for i in range(x.n_rows if tile.offset else 0):
                eta[i] += tile.offset[i]
            simd.compute_row_derivatives(&self.family, &buffers, x.n_rows)
            sums[m] += buffers.total_deviance
            sums[self.n_models + m] += buffers.total_pearson
