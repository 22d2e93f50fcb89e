"""Least squares on rolling windows, without downdating: a row that leaves a window is never subtracted.

A run is a range of consecutive windows that have some rows in common. The centre of those rows is the run's shift.
A run is split into chunks, and each chunk occupies one SIMD lane. Within a chunk, a window's Gram matrix is the sum

    leaving rows (suffix sum) + rows shared by all windows of the chunk + entering rows (prefix sum).

The suffix sums are accumulated backwards and stored for each step, and the prefix sum is accumulated forwards. The
shared term comes from the Gram kernel, and is split into a suffix and a prefix in the same way across the chunks of
the run. Windows that exceed the float64 error bound are recomputed in double-double, and left PENDING
if even that cannot resolve their residuals.

With many columns only the shared term is factorised, and the other rows are applied as Woodbury updates.
"""

cimport cython
from libc.string cimport memcpy, memset

from fastreg._batch.result_buffer cimport PENDING, BatchResultBuffer
from fastreg._batch.window_bounds cimport get_row_index, get_window_start, select_positions
from fastreg._batch.window_chunks cimport split_run
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.group_index cimport prefetch_rows
from fastreg._engine.reductions cimport MOMENTS, get_sums_length
from fastreg._engine.row_source cimport merge_sums
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport LoadOptions, load_tile
from fastreg._simd.interface cimport pad_length
from fastreg._simd.tolerances cimport MIN_SAFE_SQUARE

# Indices into `sums`. PASS_SUMS is the output of one pass, and SUFFIX_SUMS + i belongs to chunk i of a run.
cdef enum:
    PASS_SUMS, PREFIX_SUMS, SUFFIX_SUMS


@cython.final
cdef class RollingWindowSolver:
    """Sums the shared rows of runs on one thread, and has `chunks` fit their windows."""

    def __cinit__(self, Table table, ExecutionContext context, BatchResultBuffer results, spec):
        self.chunks = ChunkSolver(table, context, results, spec)
        self.source = TableSource(table, context)
        self.arena = Arena()
        self.n_columns = self.request.n_columns = self.chunks.n_columns
        self.request.kind = MOMENTS
        self.request.needs_matrix = True
        self.request.shift = self.chunks.shift

    cdef int allocate_buffers(self, WindowConfig config) except -1:
        self.chunks.allocate_buffers(config)
        self.config = config
        self.max_run_chunks = (config.max_run_windows + config.max_chunk_windows - 1) // config.max_chunk_windows
        if config.starts:
            # Rows that leave together shorten the chunks.
            self.max_run_chunks = 2 * self.max_run_chunks + 1
        self.chunk_starts = <Py_ssize_t*>self.arena.allocate((self.max_run_chunks + 1) * sizeof(Py_ssize_t))
        self.sums = self.arena.allocate_doubles(
            2 * (SUFFIX_SUMS + self.max_run_chunks) * get_sums_length(pad_length(self.n_columns), True)
        )
        return 0

    cdef void set_precision(self, bint use_double_double) noexcept nogil:
        self.chunks.use_double_double = self.request.use_double_double = use_double_double

    cdef void start_task(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Prepare to fit windows of the rows at positions [start, stop)."""
        self.source.find_roundoff(self.chunks.roundoff)
        if self.chunks.use_double_double:
            self.measure_columns(start, stop)
        self.chunks.n_leaving_slots = self.chunks.max_leaving_rows
        self.chunks.clear_lanes()

    cdef void fit_runs(self, const WindowRange* runs, Py_ssize_t n_runs) noexcept nogil:
        cdef Py_ssize_t i
        cdef int precision
        self.chunks.has_pending = False
        for precision in range(2):
            if precision and (self.config.use_woodbury or not self.chunks.has_pending):
                return
            self.set_precision(precision)
            self.start_task(get_window_start(&self.config, runs[0], runs[0].start), runs[n_runs - 1].stop)
            for i in range(n_runs):
                if self.source.context.cancel_flag[0]:
                    return
                if i + 1 < n_runs and not precision:
                    prefetch_rows(self.chunks.layout.view,
                                  select_positions(&self.config, runs[i + 1].start, runs[i + 1].stop))
                if self.has_pending_window(runs[i]):
                    self.fit_run(runs[i])
            self.chunks.fit_queued_chunks()

    cdef void measure_columns(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Set `roundoff` to 0 for columns of exactly representable integers, and detect squares that underflow."""
        cdef double* max_abs = self.chunks.roundoff + self.n_columns
        cdef double* max_fraction = max_abs + self.n_columns
        cdef Py_ssize_t tile_rows = self.chunks.layout.tile_rows, tile_start, j
        memset(max_abs, 0, 2 * self.n_columns * sizeof(double))
        for tile_start from start <= tile_start < stop by tile_rows:
            load_tile(&self.chunks.tile, &self.chunks.layout,
                      select_positions(&self.config, tile_start, min(tile_start + tile_rows, stop)),
                      LoadOptions(NULL, True, False, False))
            simd.measure_columns(self.chunks.tile.x, max_abs, max_fraction)
        self.chunks.has_underflow = False
        for j in range(self.n_columns):
            self.chunks.has_underflow |= max_abs[j] > 0 and max_abs[j] * max_abs[j] < MIN_SAFE_SQUARE
            if not max_fraction[j] and max_abs[j] * self.chunks.roundoff[j] <= 1:
                self.chunks.roundoff[j] = 0

    cdef bint has_pending_window(self, WindowRange window_range) noexcept nogil:
        cdef Py_ssize_t position
        for position in range(window_range.start, window_range.stop):
            if self.chunks.results.status_codes[get_row_index(&self.config, position)] == PENDING:
                return True
        return False

    cdef void accumulate_rows(self, double* total, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t ld = pad_length(self.n_columns), sums_length = get_sums_length(ld, True)
        if start < stop:
            self.source.select_rows(select_positions(&self.config, start, stop))
            self.source.run(&self.request, self.sums)
            merge_sums(total, self.sums, self.sums + sums_length if self.request.use_double_double else NULL,
                       ld, sums_length)

    cdef void find_shift(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        if self.chunks.problem.intercept:
            self.source.select_rows(select_positions(&self.config, start, stop))
            self.source.find_center(True, self.chunks.shift)

    cdef void fit_run(self, WindowRange run) noexcept nogil:
        cdef Py_ssize_t start = get_window_start(&self.config, run, run.stop - 1)
        # Windows shorter than `min_rows` are not solved, so they need not contain the rows that set the shift.
        cdef Py_ssize_t stop = get_window_start(&self.config, run, run.start) + self.config.min_rows
        self.find_shift(start, min(max(run.start + 1, stop), run.stop))
        while run.start < run.stop:
            run.start = self.fit_chunks(run, NULL)

    cdef Py_ssize_t fit_chunks(self, WindowRange run, const double* earlier_sums) noexcept nogil:
        """Queue the first windows of `run`, and return the position after them. Each includes any `earlier_sums`."""
        cdef Py_ssize_t ld = pad_length(self.n_columns), sums_length = get_sums_length(ld, True), i
        cdef Py_ssize_t n_chunks = split_run(&self.config, run, self.max_run_chunks, self.chunk_starts)
        cdef Py_ssize_t summed_boundary = run.start, start
        cdef double* prefix = self.sums + 2 * PREFIX_SUMS * sums_length
        cdef const double* later_suffix = earlier_sums
        cdef double* suffix
        cdef WindowRange chunk
        for i in range(n_chunks - 1, -1, -1):
            suffix = self.sums + 2 * (SUFFIX_SUMS + i) * sums_length
            if later_suffix:
                memcpy(suffix, later_suffix, 2 * sums_length * sizeof(double))
            else:
                memset(suffix, 0, 2 * sums_length * sizeof(double))
            start = get_window_start(&self.config, run, self.chunk_starts[i + 1] - 1)
            self.accumulate_rows(suffix, start, summed_boundary)
            summed_boundary, later_suffix = start, suffix
        memset(prefix, 0, 2 * sums_length * sizeof(double))
        summed_boundary = run.start
        for i in range(n_chunks):
            chunk = WindowRange(run.group_start, self.chunk_starts[i], self.chunk_starts[i + 1])
            if self.has_pending_window(chunk) and not self.source.context.cancel_flag[0]:
                suffix = self.sums + 2 * (SUFFIX_SUMS + i) * sums_length
                if i:
                    self.accumulate_rows(prefix, summed_boundary, chunk.start)
                    merge_sums(suffix, prefix, prefix + sums_length, ld, sums_length)
                    summed_boundary = chunk.start
                self.chunks.enqueue_chunk(chunk, run.start, suffix)
        return self.chunk_starts[n_chunks]
