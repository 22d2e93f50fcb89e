"""Sum the columns of a table by level, and subtract effects from its rows as they are loaded into tiles."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport (
    ColumnLayout, LoadOptions, RowTransform, Tile, allocate_tile, load_tile, plan_layout, schedule_prefetch,
)
from fastreg._simd.fixed_effects_interface cimport LEVEL_PREFETCH_DISTANCE, FixedEffectKernels, TileLevels
from fastreg._simd.interface cimport PAD, Columns, Matrix, RowSelection, pad_length
from fastreg._simd.tolerances cimport (
    ALIASING_ROUNDOFF_MULTIPLE, ALIASING_TOLERANCE, GRAM_EPSILON, MAX_SAFE_SQUARE, MIN_SAFE_SQUARE,
)
from fastreg._solvers.fixed_effects.kernel_table cimport load_kernels

import numpy as np

cdef enum:
    MAX_BLOCKS = 256  # the size limit of the thread pool
    MIN_BLOCK_ROWS = 8192  # enough work to be worth a task
    # The blocks' buffers may together be as large as this, or as the level sums themselves if that is more.
    MAX_BUFFER_DOUBLES = 1 << 19
    MIN_ROWS_PER_BUFFERED_LEVEL = 2  # with fewer, zeroing and merging a buffer costs more than its rows
    MERGE_TASK_DOUBLES = 1 << 15
    CYCLES_PER_ENTRY = 3


def get_tolerances():
    return {
        "ALIASING_ROUNDOFF_MULTIPLE": ALIASING_ROUNDOFF_MULTIPLE,
        "ALIASING_TOLERANCE": ALIASING_TOLERANCE,
        "GRAM_EPSILON": GRAM_EPSILON,
        "MAX_SAFE_SQUARE": MAX_SAFE_SQUARE,
        "MIN_SAFE_SQUARE": MIN_SAFE_SQUARE,
    }


cdef void transform_tile(void* data, void* tile, LoadOptions load_options) noexcept nogil:
    (<Demeaner>data).subtract_from_tile(<Tile*>tile, load_options)


cdef void prepare_double_double(void* data) noexcept with gil:
    cdef Demeaner demeaner = <Demeaner>data
    try:
        demeaner.refine_effects()
    except BaseException as error:
        demeaner.context.record_error(error)


cdef void run_sum_task(void* data, Py_ssize_t block, int worker) noexcept nogil:
    (<Demeaner>data).sum_block(block, worker)


cdef void run_merge_task(void* data, Py_ssize_t task, int worker) noexcept nogil:
    (<Demeaner>data).merge_levels(task)


cdef inline void subtract_multiple(Columns x, Py_ssize_t j, double* column, const double* zeros,
                                   double factor) noexcept nogil:
    """Subtract factor * column from column j of `x`, in double-double."""
    cdef double* high = x.data + j * x.stride
    if factor:
        simd.add_linear_combination(high, high + x.low_offset, Columns(column, 1, x.n_rows, 0, zeros - column),
                                    Matrix(&factor, 0, 0), -1)


cdef class Demeaner:
    """The effects of every column of a table. A subclass computes them from the level sums."""

    cdef const FixedEffectKernels* kernels
    cdef readonly ExecutionContext context
    cdef readonly Py_ssize_t width
    cdef readonly object effects, roundoff, is_explained
    cdef Arena arena
    cdef Table table
    cdef RowTransform transform
    cdef object codes_by_factor
    cdef const int** codes
    cdef Py_ssize_t* level_start  # of each factor in a level array, and then the number of all levels
    cdef Py_ssize_t n_factors, n_columns
    cdef const double* shift
    cdef const double* effect_values  # NULL until there are effects
    cdef const char* explained_flags
    cdef bint has_low_parts, absorbs_offset

    # The pass for level sums. Block 0 adds to `sums` itself. Each other block has a buffer for the range of levels
    # that its rows have, so rows that are sorted by level allow many blocks.
    cdef ColumnLayout layout
    cdef Tile** tiles
    cdef int n_workers
    cdef Py_ssize_t n_blocks, block_rows, n_merge_tasks, row_length, n_buffered_levels
    cdef Py_ssize_t* code_ranges  # for each block and factor, the first code and the end
    cdef Py_ssize_t* buffer_origins  # for each block and factor, the row of its buffer that code 0 would have
    cdef double* buffers
    cdef double* sums
    cdef double* block_squares

    def __init__(self, Table table not None, codes, level_starts, shift, bint absorbs_offset,
                 ExecutionContext context not None):
        cdef Py_ssize_t factor
        self.kernels = load_kernels()
        self.context = context
        self.arena = Arena()
        self.n_columns = 1 + table.view.width + table.view.n_targets
        self.width = get_level_array_width(self.n_columns)
        self.n_factors = len(codes)
        self.codes_by_factor = codes
        self.codes = <const int**>self.arena.allocate(self.n_factors * sizeof(int*))
        self.level_start = <Py_ssize_t*>self.arena.allocate((self.n_factors + 1) * sizeof(Py_ssize_t))
        for factor in range(self.n_factors):
            self.codes[factor] = <const int*>get_pointer(codes[factor])
        for factor in range(self.n_factors + 1):
            self.level_start[factor] = level_starts[factor]
        self.shift = self.arena.copy_vector(shift)
        self.absorbs_offset = absorbs_offset and table.offset is not None
        self.roundoff = np.zeros(self.n_columns)
        self.is_explained = np.zeros(self.n_columns, bool)
        self.explained_flags = <const char*>get_pointer(self.is_explained)
        self.transform.apply = transform_tile
        self.transform.prepare_double_double = prepare_double_double
        self.transform.data = <void*>self
        self.transform.roundoff = get_pointer(self.roundoff)
        self.transform.n_scratch_columns = self.n_factors
        self.transform.n_extra_scratch_rows = LEVEL_PREFETCH_DISTANCE
        self.set_effects(None)
        self.table = self.attach_to_copy(table)
        plan_layout(&self.layout, &self.table.view, False, self.arena)
        self.partition_rows()

    cdef Table attach_to_copy(self, Table table):
        cdef Table copy = Table(table.n_rows, table.parts, table.targets, table.weights, table.offset,
                                table.drop_missing)
        copy.view.transform = &self.transform
        copy.prefers_scatter = False
        return copy

    def create_table(self, Table rows=None):
        cdef Table table = self.attach_to_copy(self.table if rows is None else rows)
        table.owned_objects.append(self)
        return table

    def set_effects(self, effects):
        self.effects = effects
        self.effect_values = NULL if effects is None else get_pointer(effects)
        self.has_low_parts = effects is not None and effects.ndim == 3
        self.transform.pack_options = LoadOptions(self.shift, True, False, self.absorbs_offset)
        if self.has_low_parts:
            self.transform.pack_options.shift = NULL

    cdef int partition_rows(self) except -1:
        """Choose as many blocks as the memory limit allows, by the data alone."""
        cdef Py_ssize_t n_rows = self.table.view.n_rows, n_levels = self.level_start[self.n_factors], block, factor
        cdef Py_ssize_t max_levels = min(max(n_levels, MAX_BUFFER_DOUBLES // self.width),
                                         n_rows // MIN_ROWS_PER_BUFFERED_LEVEL) + MAX_BLOCKS * self.n_factors
        cdef Py_ssize_t index, worker
        self.n_blocks = 1
        while self.n_blocks < MAX_BLOCKS and n_rows >= 2 * self.n_blocks * MIN_BLOCK_ROWS:
            self.n_blocks *= 2
        self.block_rows = pad_length(n_rows // self.n_blocks + 1)
        starts = np.arange(self.n_blocks) * self.block_rows
        first_codes = np.array([np.minimum.reduceat(codes, starts) for codes in self.codes_by_factor]).T
        end_codes = np.array([np.maximum.reduceat(codes, starts) for codes in self.codes_by_factor]).T + 1
        while (end_codes - first_codes)[1:].sum() > max_levels:
            first_codes = np.minimum(first_codes[::2], first_codes[1::2])
            end_codes = np.maximum(end_codes[::2], end_codes[1::2])
            self.n_blocks //= 2
            self.block_rows *= 2
        self.code_ranges = <Py_ssize_t*>self.arena.allocate(3 * self.n_blocks * self.n_factors * sizeof(Py_ssize_t))
        self.buffer_origins = self.code_ranges + 2 * self.n_blocks * self.n_factors
        cdef const int[:, :] first = first_codes, end = end_codes
        for block in range(self.n_blocks):
            for factor in range(self.n_factors):
                index = block * self.n_factors + factor
                self.code_ranges[2 * index], self.code_ranges[2 * index + 1] = first[block, factor], end[block, factor]
                self.buffer_origins[index] = self.level_start[factor]
                if block:
                    self.buffer_origins[index] = self.n_buffered_levels - first[block, factor]
                    self.n_buffered_levels += end[block, factor] - first[block, factor]
        self.n_workers = min(self.context.choose_worker_count(<double>CYCLES_PER_ENTRY * n_rows * self.width),
                             <int>self.n_blocks)
        self.tiles = <Tile**>self.arena.allocate(self.n_workers * sizeof(Tile*))
        for worker in range(self.n_workers):
            self.tiles[worker] = <Tile*>self.arena.allocate(sizeof(Tile))
            allocate_tile(self.tiles[worker], &self.layout, True, self.arena)
        return 0

    cdef TileLevels locate_levels(self, Tile* tile, const Py_ssize_t* origins, Py_ssize_t row_length) noexcept nogil:
        """Locate each row's levels in an array in which code 0 of factor f has the row origins[f]."""
        cdef Py_ssize_t stride = tile.x.stride + LEVEL_PREFETCH_DISTANCE, n_rows = tile.rows.n_rows
        cdef Py_ssize_t start = tile.rows.start, factor, origin, n_known, i
        cdef uint32_t length = <uint32_t>row_length
        cdef Py_ssize_t* offsets
        cdef const int* codes
        for factor in range(self.n_factors):
            offsets, codes, origin = tile.transform_scratch + factor * stride, self.codes[factor], origins[factor]
            n_known = n_rows
            if tile.rows.order:
                for i in range(n_rows):
                    offsets[i] = (origin + codes[tile.rows.order[start + i]]) * row_length
            else:
                if n_rows == tile.x.n_rows:
                    n_known = min(n_rows + LEVEL_PREFETCH_DISTANCE, self.table.view.n_rows - start)
                # Baseline x86-64 vectorises a product of 32-bit factors, and not one of 64-bit factors.
                for i in range(n_known):
                    offsets[i] = origin * row_length + <Py_ssize_t>(<uint64_t><uint32_t>codes[start + i] * length)
            for i in range(n_known, tile.x.n_rows + LEVEL_PREFETCH_DISTANCE):
                offsets[i] = offsets[0]
        return TileLevels(tile.transform_scratch, self.n_factors, stride, self.width)

    cdef void subtract_from_tile(self, Tile* tile, LoadOptions load_options) noexcept nogil:
        cdef Columns x = tile.x
        cdef Py_ssize_t first_target = 1 + self.table.view.width, i, j
        cdef double* column
        cdef double shift
        x.low_offset = tile.low_offset
        cdef const double* zeros = x.data + x.low_offset
        if self.has_low_parts or load_options.use_double_double:
            memset(x.data + x.low_offset, 0, self.width * x.stride * sizeof(double))
        if self.has_low_parts:
            for j in range(1, self.n_columns):
                if j >= first_target and self.absorbs_offset:
                    subtract_multiple(x, j, tile.offset, zeros, 1)
                subtract_multiple(x, j, x.data, zeros, self.shift[j])
            self.kernels.subtract_double_double_effects(x, self.locate_levels(tile, self.level_start, 2 * self.width),
                                                        self.effect_values)
        else:
            if self.absorbs_offset:
                simd.subtract_offset(Columns(x.data + first_target * x.stride, self.n_columns - first_target, x.n_rows,
                                             x.stride, 0), tile.offset, x.data, self.shift + first_target)
            if self.effect_values:
                self.kernels.subtract_effects(x, self.locate_levels(tile, self.level_start, self.width),
                                              self.effect_values)
        if self.absorbs_offset:
            tile.offset = NULL
        for j in range(1, self.n_columns):
            column, shift = x.data + j * x.stride, load_options.shift[j] if load_options.shift else 0
            if j >= first_target and load_options.subtract_offset and tile.offset:
                shift = 0  # the reduction subtracts it with the offset
            if self.explained_flags[j]:
                memset(column, 0, x.n_rows * sizeof(double))
                memset(column + x.low_offset, 0, x.n_rows * sizeof(double))
            if load_options.use_double_double:
                subtract_multiple(x, j, x.data, zeros, shift)
            elif shift:
                for i in range(x.n_rows):
                    column[i] -= shift

    cdef void sum_block(self, Py_ssize_t block, int worker) noexcept nogil:
        cdef Tile* tile = self.tiles[worker]
        cdef const Py_ssize_t* origins = self.buffer_origins + block * self.n_factors
        cdef const Py_ssize_t* ranges = self.code_ranges + 2 * block * self.n_factors
        cdef double* sums = self.buffers if block else self.sums
        cdef Py_ssize_t stop = min((block + 1) * self.block_rows, self.table.view.n_rows), start, n_rows, factor
        cdef Py_ssize_t tile_rows = self.layout.tile_rows, row_bytes = self.row_length * sizeof(double)
        if not block:
            memset(sums, 0, self.level_start[self.n_factors] * row_bytes)
        for factor in range(self.n_factors if block else 0):
            memset(sums + (origins[factor] + ranges[2 * factor]) * self.row_length, 0,
                   (ranges[2 * factor + 1] - ranges[2 * factor]) * row_bytes)
        for start from block * self.block_rows <= start < stop by tile_rows:
            n_rows = min(tile_rows, stop - start)
            schedule_prefetch(tile, &self.layout,
                              RowSelection(start + n_rows, min(tile_rows, stop - start - n_rows), NULL), True)
            load_tile(tile, &self.layout, RowSelection(start, n_rows, NULL),
                      LoadOptions(NULL, True, self.has_low_parts, False))
            self.kernels.add_level_sums(tile.x, tile.weight, self.locate_levels(tile, origins, self.row_length), sums,
                                        self.block_squares + block * (pad_length(self.width) + 2 * PAD))
            if not self.context.poll_cancellation(worker, CYCLES_PER_ENTRY * n_rows * self.width):
                return

    cdef void merge_levels(self, Py_ssize_t task) noexcept nogil:
        """Add the buffers, in block order, to this task's share of the levels."""
        cdef Py_ssize_t n_levels = self.level_start[self.n_factors], width = self.width
        cdef Py_ssize_t block, factor, index, first, end, i
        cdef const double* addend
        cdef double* total
        for block in range(1, self.n_blocks):
            for factor in range(self.n_factors):
                index = block * self.n_factors + factor
                first = max(self.code_ranges[2 * index],
                            task * n_levels // self.n_merge_tasks - self.level_start[factor])
                end = min(self.code_ranges[2 * index + 1],
                          (task + 1) * n_levels // self.n_merge_tasks - self.level_start[factor])
                if first >= end:
                    continue
                total = self.sums + (self.level_start[factor] + first) * self.row_length
                addend = self.buffers + (self.buffer_origins[index] + first) * self.row_length
                if self.has_low_parts:
                    for i from 0 <= i < (end - first) * 2 * width by 2 * width:
                        simd.add_double_double(total + i, total + i + width, addend + i, addend + i + width, width)
                else:
                    for i in range((end - first) * width):
                        total[i] += addend[i]

    def compute_level_sums(self):
        cdef Arena arena = Arena()
        cdef Py_ssize_t n_levels = self.level_start[self.n_factors]
        self.row_length = self.width * (2 if self.has_low_parts else 1)
        sums = allocate_level_array(n_levels, self.row_length)
        # The padding keeps the blocks' rows in different cache lines.
        squares = np.zeros((self.n_blocks, pad_length(self.width) + 2 * PAD))
        self.sums, self.block_squares = get_pointer(sums), get_pointer(squares)
        self.buffers = arena.allocate_doubles(self.n_buffered_levels * self.row_length)
        self.n_merge_tasks = min(n_levels * self.row_length // MERGE_TASK_DOUBLES + 1, <Py_ssize_t>MAX_BLOCKS)
        with nogil:
            if self.context.run_tasks(run_sum_task, <void*>self, self.n_blocks, self.n_workers):
                self.context.run_tasks(run_merge_task, <void*>self, self.n_merge_tasks, self.n_workers)
        self.context.check_status()
        return sums.reshape(n_levels, -1, self.width), squares.sum(axis=0)[:self.width]


def get_level_array_width(Py_ssize_t n_columns):
    return (n_columns + simd.lanes - 1) // simd.lanes * simd.lanes


def allocate_level_array(Py_ssize_t n_levels, Py_ssize_t row_length):
    memory = np.empty(n_levels * row_length + PAD)
    cdef Py_ssize_t start = -(<size_t>get_pointer(memory) // sizeof(double)) % PAD
    return memory[start:start + n_levels * row_length].reshape(n_levels, row_length)
