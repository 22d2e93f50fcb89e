"""X'R for a dense table with many columns. Each task takes a panel of columns, so no sums are merged.

A tile of every column would hold only a few rows and exceed the cache, so row-major panels are read in place.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport DENSE, ChunkedArray, TablePart, pack_array
from fastreg._simd.interface cimport FLOAT64, PAD, Columns, Matrix, RowSelection, StridedBlock, pad_length
from fastreg._simd.model_batch_interface cimport PROJECTED_ROWS, ModelBatchKernels

import numpy as np

from fastreg._engine.cpu_dispatch import get_kernel_table

cdef enum:
    ROW_PANEL = 512  # columns of a row-major panel: a page of each row, whose sums for 8 vectors stay in L1
    COLUMN_PANEL = 16  # columns of any other panel
    GATHER_WORK = 10  # cycles for each value
    TILE_ROWS = 1024
    TILE_STRIDE = TILE_ROWS + PAD


cdef struct Panel:
    const TablePart* part
    Py_ssize_t first, width  # within the part
    bint is_row_major


cdef void run_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<DenseProjection>task_data).run_task(task, worker)


cdef void gather_column(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<DenseProjection>task_data).gather_column(task, worker)


cdef ChunkedArray slice_part(const TablePart* part, Py_ssize_t first, Py_ssize_t width,
                             StridedBlock* block) noexcept nogil:
    """Describe some columns of `part`, with `block` as storage. Only a single column has several chunks."""
    if part.width == 1:
        return part.values
    block[0] = part.values.blocks[0]
    block.data += first * block.column_stride
    block.mask += first * block.mask_column_stride if block.mask else 0
    block.n_columns = width
    return ChunkedArray(block, 1)


@cython.final
cdef class DenseProjection:
    cdef Table table
    cdef ExecutionContext context
    cdef Arena arena
    cdef const ModelBatchKernels* kernels
    cdef const int64_t[::1] row_indices
    cdef RowSelection rows
    cdef const double* shift
    cdef Panel* panels
    cdef Py_ssize_t n_panels
    # The arguments of the current call.
    cdef Matrix multipliers
    cdef double[:, ::1] out
    cdef bint squared
    cdef const Py_ssize_t* gathered
    cdef double* scratch
    cdef Py_ssize_t scratch_length

    def __cinit__(self, Table table not None, row_indices, shift, ExecutionContext context not None):
        if len(shift) != 1 + table.view.width or not 0 <= row_indices[0] <= row_indices.max() < table.view.n_rows:
            raise ValueError(f"expected {1 + table.view.width} values in shift, and row indices within the table")
        self.table, self.context, self.arena, self.row_indices = table, context, Arena(), row_indices
        self.kernels = <const ModelBatchKernels*>PyCapsule_GetPointer(get_kernel_table("model_batch_kernels"),
                                                                      "fastreg.model_batch_kernels")
        self.rows = RowSelection(0, len(row_indices), &self.row_indices[0])
        if len(row_indices) == table.view.n_rows:
            self.rows.order = NULL
        self.shift = self.arena.copy_vector(np.pad(shift, (0, PAD)))
        cdef Py_ssize_t max_panels = table.view.width // COLUMN_PANEL + table.view.n_parts
        self.panels = <Panel*>self.arena.allocate(max_panels * sizeof(Panel))
        cdef const TablePart* part
        cdef const StridedBlock* block
        cdef Py_ssize_t step, first, i
        cdef bint is_row_major
        for i in range(table.view.n_parts):
            part, block = &table.view.parts[i], table.view.parts[i].values.blocks
            if part.kind != DENSE:
                raise ValueError("the table has a categorical or sparse part")
            is_row_major = part.width > COLUMN_PANEL and block.column_stride == block.itemsize and not block.mask
            step = ROW_PANEL if is_row_major else COLUMN_PANEL
            for first from 0 <= first < (part.width if part.position <= table.view.width else 0) by step:
                self.panels[self.n_panels] = Panel(part, first, min(step, part.width - first), is_row_major)
                self.n_panels += 1

    def project(self, multipliers, bint squared=False):
        cdef Arena arena = Arena()
        cdef Py_ssize_t n_vectors = len(multipliers)
        if multipliers.shape != (n_vectors, self.rows.n_rows):
            raise ValueError(f"multipliers must have {self.rows.n_rows} columns, not the shape {multipliers.shape}")
        self.multipliers, self.squared = arena.copy_matrix(multipliers), squared
        self.out = out = np.empty((n_vectors, 1 + self.table.view.width))
        out[:, 0] = multipliers.sum(axis=1)
        cdef int n_workers = self.context.choose_worker_count(<double>self.rows.n_rows * self.table.view.width)
        self.scratch_length = n_vectors * (ROW_PANEL + PAD) + (COLUMN_PANEL + n_vectors) * TILE_STRIDE
        self.scratch = arena.allocate_zeros(n_workers * self.scratch_length)
        with nogil:
            self.context.run_tasks(run_task, <void*>self, self.n_panels, n_workers)
        self.context.check_status()
        return out

    def gather_columns(self, const Py_ssize_t[::1] indices):
        if not 0 < np.min(indices) <= np.max(indices) <= self.table.view.width:
            raise IndexError(f"indices must be from 1 to {self.table.view.width}")
        self.out = out = np.empty((len(indices), self.rows.n_rows))
        self.gathered = &indices[0]
        cdef int n_workers = self.context.choose_worker_count(<double>GATHER_WORK * self.rows.n_rows * len(indices))
        with nogil:
            self.context.run_tasks(gather_column, <void*>self, self.out.shape[0], n_workers)
        self.context.check_status()
        return out

    cdef void gather_column(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Py_ssize_t column = self.gathered[task], low = 0, high = self.table.view.n_parts, middle
        cdef const TablePart* parts = self.table.view.parts
        cdef StridedBlock block
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if parts[middle].position <= column else (low, middle)
        pack_array(slice_part(&parts[low], column - parts[low].position, 1, &block), self.rows, self.shift + column,
                   &self.out[task, 0], 0)
        self.context.poll_cancellation(worker, GATHER_WORK * self.rows.n_rows)

    cdef void run_task(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Panel panel = self.panels[task]
        cdef Py_ssize_t column = panel.part.position + panel.first, m
        cdef Columns sums = Columns(self.scratch + worker * self.scratch_length, self.out.shape[0],
                                    pad_length(panel.width), ROW_PANEL + PAD, 0)
        cdef double* tile = sums.data + sums.n_columns * sums.stride
        for m in range(sums.n_columns):
            memset(sums.data + m * sums.stride, 0, sums.n_rows * sizeof(double))
        if panel.is_row_major:
            self.project_row_panel(panel, self.shift + column, sums, tile)
        else:
            self.project_columns(panel, self.shift + column, sums, tile)
        for m in range(sums.n_columns):
            memcpy(&self.out[m, column], sums.data + m * sums.stride, panel.width * sizeof(double))
        self.context.poll_cancellation(worker, self.rows.n_rows * panel.width)

    cdef void project_row_panel(self, Panel panel, const double* shift, Columns sums, double* tile) noexcept nogil:
        cdef const StridedBlock* block = panel.part.values.blocks
        cdef StridedBlock row_as_column = block[0]
        cdef bint in_place = block.dtype == FLOAT64 and not block.is_byte_swapped and panel.width % PAD == 0
        cdef const double* rows[2 * PROJECTED_ROWS]
        cdef Py_ssize_t first, i
        row_as_column.n_columns, row_as_column.row_stride = 1, block.column_stride
        for first from 0 <= first < self.rows.n_rows by PROJECTED_ROWS:
            for i in range(2 * PROJECTED_ROWS):
                # The multipliers of the rows past the end are 0.
                rows[i] = <const double*>(block.data + panel.first * block.column_stride
                                          + self.row_indices[min(first + i, self.rows.n_rows - 1)] * block.row_stride)
            for i in range(0 if in_place else PROJECTED_ROWS):
                row_as_column.data, rows[i] = <const char*>rows[i], tile + i * TILE_STRIDE
                simd.pack_block(&row_as_column, RowSelection(0, panel.width, NULL), NULL, <double*>rows[i], 0, NULL)
            self.kernels.project_row_panel(rows, shift, Matrix(self.multipliers.data + first, self.multipliers.ld, 0),
                                           self.squared, sums)

    cdef void project_columns(self, Panel panel, const double* shift, Columns sums, double* tile) noexcept nogil:
        cdef StridedBlock block
        cdef ChunkedArray values = slice_part(panel.part, panel.first, panel.width, &block)
        cdef Columns x = Columns(tile, panel.width, 0, TILE_STRIDE, 0)
        cdef Columns multipliers = Columns(tile + COLUMN_PANEL * TILE_STRIDE, sums.n_columns, 0, TILE_STRIDE, 0)
        cdef Py_ssize_t first, n_rows, i, j
        for first from 0 <= first < self.rows.n_rows by TILE_ROWS:
            n_rows = min(<Py_ssize_t>TILE_ROWS, self.rows.n_rows - first)
            x.n_rows = multipliers.n_rows = pad_length(n_rows)
            pack_array(values, RowSelection(first, n_rows, self.rows.order), shift, tile, TILE_STRIDE)
            for j in range(panel.width):
                memset(tile + j * TILE_STRIDE + n_rows, 0, (x.n_rows - n_rows) * sizeof(double))
                for i in range(n_rows if self.squared else 0):
                    tile[j * TILE_STRIDE + i] *= tile[j * TILE_STRIDE + i]
            for j in range(multipliers.n_columns):
                memcpy(multipliers.data + j * TILE_STRIDE, self.multipliers.data + j * self.multipliers.ld + first,
                       x.n_rows * sizeof(double))
            simd.add_cross_products(x, multipliers, 1, Matrix(sums.data, sums.stride, 0))
