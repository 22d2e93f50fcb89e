"""Evaluate a GLM with absorbed effects on the stored rows: its deviance, and the rows of its next Newton step."""

cimport cython
from libc.math cimport log

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport can_separate, is_canonical
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport (
    ColumnLayout, LoadOptions, Tile, allocate_tile, load_tile, plan_layout, schedule_prefetch,
)
from fastreg._simd.interface cimport Columns, FamilyConfig, GlmRowBuffers, Matrix, RowSelection

import numpy as np

cdef enum:
    MAX_BLOCKS = 256  # the size limit of the thread pool
    MIN_BLOCK_ROWS = 4096
    CYCLES_PER_ROW = 30
    # The entries of a block's totals, padded to a cache line.
    DEVIANCE = 0
    PEARSON = 1
    ETA_CHANGE = 2
    N_TOTALS = 8


cdef void run_task(void* data, Py_ssize_t block, int worker) noexcept nogil:
    (<RowEvaluator>data).evaluate_block(block, worker)


@cython.final
cdef class RowEvaluator:
    """The linear predictor is offset + (X - shift) @ coefficients + the effects of a row's levels."""

    cdef Table table
    cdef ExecutionContext context
    cdef Arena arena
    cdef ColumnLayout layout
    cdef Tile** tiles
    cdef object codes_by_factor
    cdef const int** codes
    cdef Py_ssize_t* level_start
    cdef Py_ssize_t n_factors, n_blocks
    cdef int n_workers
    cdef const double* shift

    # The current pass.
    cdef FamilyConfig family
    cdef Matrix coefficients  # the trial point, then the step that led to it
    cdef const double* effects  # the same two for each level
    cdef double min_curvature_fraction, start_increment
    cdef bint adds_offset
    cdef double* weights  # NULL if the pass writes only eta, to `responses`
    cdef double* responses
    cdef double* totals

    def __cinit__(self, Table table not None, codes, level_starts, shift, ExecutionContext context not None):
        cdef Py_ssize_t factor, worker
        self.table, self.context, self.codes_by_factor = table, context, codes
        self.arena = Arena()
        self.n_factors = len(codes)
        self.codes = <const int**>self.arena.allocate(self.n_factors * sizeof(int*))
        self.level_start = <Py_ssize_t*>self.arena.allocate(self.n_factors * sizeof(Py_ssize_t))
        for factor in range(self.n_factors):
            self.codes[factor], self.level_start[factor] = <const int*>get_pointer(codes[factor]), level_starts[factor]
        self.shift = self.arena.copy_vector(shift)
        plan_layout(&self.layout, &table.view, False, self.arena)
        self.n_blocks = min(table.view.n_rows // MIN_BLOCK_ROWS + 1, <Py_ssize_t>MAX_BLOCKS)
        self.n_workers = min(context.choose_worker_count(<double>CYCLES_PER_ROW * table.view.n_rows),
                             <int>self.n_blocks)
        self.tiles = <Tile**>self.arena.allocate(self.n_workers * sizeof(Tile*))
        for worker in range(self.n_workers):
            self.tiles[worker] = <Tile*>self.arena.allocate(sizeof(Tile))
            allocate_tile(self.tiles[worker], &self.layout, False, self.arena)

    cdef void compute_etas(self, Tile* tile) noexcept nogil:
        """Set the first two row buffers to eta and its change in the last step."""
        cdef Columns x = Columns(tile.x.data, 1 + self.table.view.width, tile.x.n_rows, tile.x.stride, 0)
        cdef double* eta = tile.row_buffers[0]
        cdef double* eta_change = tile.row_buffers[1]
        cdef const double* effects
        cdef const int* codes
        cdef Py_ssize_t factor, level, i
        simd.multiply(x, self.coefficients, Columns(eta, 2, x.n_rows, eta_change - eta, 0), False, &tile.prefetch_state)
        for factor in range(self.n_factors):
            codes, effects = self.codes[factor] + tile.rows.start, self.effects + 2 * self.level_start[factor]
            for i in range(tile.rows.n_rows):
                level = codes[i]
                eta[i] += effects[2 * level]
                eta_change[i] += effects[2 * level + 1]
        for i in range(x.n_rows if tile.offset and self.adds_offset else 0):
            eta[i] += tile.offset[i]

    cdef void evaluate_tile(self, Tile* tile, double* totals) noexcept nogil:
        cdef Py_ssize_t n_rows = tile.rows.n_rows, i
        cdef double* eta = tile.row_buffers[0]
        cdef double* eta_change = tile.row_buffers[1]
        cdef double* observed = tile.row_buffers[5]
        cdef double* responses = self.responses + tile.rows.start
        cdef double* weights
        cdef GlmRowBuffers terms = GlmRowBuffers(
            eta, tile.x.data + (1 + self.table.view.width) * tile.x.stride, tile.weight, tile.row_buffers[2],
            tile.row_buffers[3], NULL, tile.row_buffers[4], False, 0, 0, not tile.weighted, &tile.prefetch_state,
        )
        self.compute_etas(tile)
        if not self.weights:
            for i in range(n_rows):
                responses[i] = eta[i]
            return
        for i in range(n_rows if self.start_increment else 0):
            eta_change[i] = log(max(terms.y[i], 0) + self.start_increment) - eta[i]
            eta[i] += eta_change[i]
        simd.compute_row_derivatives(&self.family, &terms, tile.x.n_rows)
        totals[DEVIANCE] += terms.total_deviance
        totals[PEARSON] += terms.total_pearson
        simd.measure_eta_change(self.family.link, eta, eta_change, tile.weight, tile.x.n_rows, totals + ETA_CHANGE)
        cdef double* curvature = terms.curvature
        if self.min_curvature_fraction < 1 and not is_canonical(self.family):
            terms.curvature, terms.pearson, terms.observed = observed, NULL, True
            simd.compute_row_derivatives(&self.family, &terms, tile.x.n_rows)
            for i in range(n_rows):
                curvature[i] = max(observed[i], self.min_curvature_fraction * curvature[i])
        weights = self.weights + tile.rows.start
        for i in range(n_rows):
            weights[i] = curvature[i]
            responses[i] = terms.score[i] / (curvature[i] + (curvature[i] == 0))
        for i in range(n_rows if self.start_increment else 0):
            responses[i] += eta_change[i]

    cdef void evaluate_block(self, Py_ssize_t block, int worker) noexcept nogil:
        cdef Tile* tile = self.tiles[worker]
        cdef Py_ssize_t tile_rows = self.layout.tile_rows, n_table_rows = self.table.view.n_rows, start, n_rows
        cdef Py_ssize_t n_tiles = (n_table_rows + tile_rows - 1) // tile_rows, index
        for index in range(block * n_tiles // self.n_blocks, (block + 1) * n_tiles // self.n_blocks):
            start = index * tile_rows
            n_rows = min(tile_rows, n_table_rows - start)
            schedule_prefetch(tile, &self.layout,
                              RowSelection(start + n_rows, min(tile_rows, n_table_rows - start - n_rows), NULL), True)
            load_tile(tile, &self.layout, RowSelection(start, n_rows, NULL),
                      LoadOptions(self.shift, True, False, False))
            self.evaluate_tile(tile, self.totals + block * N_TOTALS)
            if not self.context.poll_cancellation(worker, (CYCLES_PER_ROW + tile.x.n_columns) * n_rows):
                return

    cdef object run_pass(self, point, step):
        cdef Arena arena = Arena()
        cdef Py_ssize_t n_params = 1 + self.table.view.width
        effects, totals = np.column_stack([point[n_params:], step[n_params:]]), np.zeros((self.n_blocks, N_TOTALS))
        self.coefficients = arena.copy_matrix([point[:n_params], step[:n_params]])
        self.effects, self.totals = get_pointer(effects), get_pointer(totals)
        with nogil:
            self.context.run_tasks(run_task, <void*>self, self.n_blocks, self.n_workers)
        self.context.check_status()
        return totals

    def write_predictor(self, point, bint adds_offset, out):
        self.weights, self.responses, self.adds_offset = NULL, get_pointer(out), adds_offset
        self.run_pass(point, point)

    def write_newton_rows(self, family, point, step, double min_curvature_fraction, double start_increment, weights,
                          responses):
        self.family.distribution, self.family.link, self.family.parameter = family
        self.min_curvature_fraction, self.start_increment = min_curvature_fraction, start_increment
        self.weights, self.responses, self.adds_offset = get_pointer(weights), get_pointer(responses), True
        totals = self.run_pass(point, step)
        return float(totals[:, <int>DEVIANCE].sum()), float(totals[:, <int>PEARSON].sum()), float(
            totals[:, <int>ETA_CHANGE].max()
        )


def get_family_properties(family):
    cdef FamilyConfig config
    config.distribution, config.link, config.parameter = family
    return is_canonical(config), can_separate(config)
