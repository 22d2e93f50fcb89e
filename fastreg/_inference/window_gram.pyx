"""The Gram matrix of the moving sums of scores, which is the meat of clustered and of HAC covariances.

Let s_t be the score of level t, and m_e = s_e + ... + s_(e - window + 1), with zeros outside the levels. Two levels
that are k apart share window - k of these sums, so sum_e m_e m_e' / window weights lag k by 1 - k / window. That is
Bartlett's kernel, at a cost that does not depend on the number of lags. A window of 1 gives the meat of clusters.
"""

cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.reductions cimport PassRequest, get_sums_length, view_sums
from fastreg._engine.row_source cimport PassSums, merge_sums, read_pass_spec
from fastreg._engine.table cimport Table
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport GRAM_PANEL, PAD, Columns, RowSelection, pad_length

import numpy as np

cdef enum:
    TILE_WINDOWS = 256
    TILE_STRIDE = TILE_WINDOWS + PAD  # an odd number of cache lines distributes the columns over the cache sets
    BLOCK_DOUBLES = 1 << 15  # the scores of a block of levels stay in the L2 cache
    MIN_WINDOWS_PER_OVERLAP = 8  # each block sums the scores of the window before it again
    MAX_TASKS = 64
    MAX_SLOT_DOUBLES = 1 << 19  # memory for the sums of all tasks
    WORK_PER_SCORE = 4  # in cycles


cdef struct WindowPlan:
    Py_ssize_t n_levels, window, n_windows, block_windows, n_blocks, n_tasks
    Py_ssize_t width, n_parts  # a score holds `width` high parts and, in double-double, as many low parts
    Py_ssize_t sums_size
    double weight, full_window_weight
    const double* scores  # NULL if they are summed from the rows
    const int32_t* codes  # the non-decreasing level of each row
    double* slots
    void** workers


cdef inline void add_score(double* total, const double* addend, Py_ssize_t width, Py_ssize_t n_parts) noexcept nogil:
    cdef double high, rounded, low
    cdef Py_ssize_t j
    if n_parts == 1:
        for j in range(width):
            total[j] += addend[j]
        return
    for j in range(width):
        high = total[j] + addend[j]
        rounded = high - total[j]
        low = (total[j] - (high - rounded)) + (addend[j] - rounded) + total[width + j] + addend[width + j]
        total[j] = high + low
        rounded = total[j] - high
        total[width + j] = (high - (total[j] - rounded)) + (low - rounded)


cdef Py_ssize_t find_first_row(const int32_t* codes, Py_ssize_t n_rows, Py_ssize_t level) noexcept nogil:
    cdef Py_ssize_t low = 0, high = n_rows, middle
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if codes[middle] < level else (low, middle)
    return low


@cython.final
cdef class WindowWorker:
    """The scratch memory of one thread, and its source of scores if they are summed from rows."""

    cdef Arena arena
    cdef ExecutionContext context
    cdef TableSource source
    cdef PassRequest request
    cdef double* scores
    cdef double* prefix
    cdef double* weights
    cdef double* panel
    cdef double* sums
    cdef Columns tile

    def __cinit__(self, ExecutionContext context):
        self.context = context
        self.arena = Arena()

    cdef int open_source(self, Table table, codes, Py_ssize_t n_levels, pass_spec) except -1:
        self.source = TableSource(table, self.context, codes, n_levels)
        self.request = read_pass_spec(pass_spec, self.source, self.arena)
        self.request.clusters, self.request.n_clusters, self.request.n_score_buffers = self.source.clusters, n_levels, 1
        if self.source.can_scatter(&self.request) != self.source.layout.scatters:
            self.source.set_layout(not self.source.layout.scatters)
        return 0

    cdef int allocate_buffers(self, const WindowPlan* plan) except -1:
        cdef Py_ssize_t row_length = plan.n_parts * plan.width, plane = pad_length(plan.width) * TILE_STRIDE
        self.scores = self.arena.allocate_doubles((plan.block_windows + plan.window) * row_length)
        self.prefix = self.arena.allocate_doubles(row_length)
        self.weights = self.arena.allocate_zeros(TILE_STRIDE)
        self.panel = self.arena.allocate_doubles(2 * GRAM_PANEL * TILE_STRIDE)
        self.sums = self.arena.allocate_doubles(2 * plan.sums_size)
        self.tile = Columns(self.arena.allocate_zeros(plan.n_parts * plane), plan.width, 0, TILE_STRIDE,
                            plane if plan.n_parts == 2 else 0)
        return 0

    cdef bint load_scores(self, const WindowPlan* plan, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
        """Fill `scores` with those of the levels from `first` to `stop`, which may be out of range."""
        cdef Py_ssize_t row_length = plan.n_parts * plan.width, n_rows, first_row, i
        cdef double* origin = self.scores - first * row_length
        memset(self.scores, 0, (stop - first) * row_length * sizeof(double))
        first, stop = max(first, 0), min(stop, plan.n_levels)
        if plan.scores:
            for i in range(first * row_length, stop * row_length):
                origin[i] = plan.scores[i]
            return True
        n_rows = self.source.table.view.n_rows
        first_row = find_first_row(plan.codes, n_rows, first)
        self.source.select_rows(RowSelection(first_row, find_first_row(plan.codes, n_rows, stop) - first_row, NULL))
        self.request.output = origin
        return self.source.run(&self.request, self.sums)

    cdef void add_block(self, const WindowPlan* plan, Py_ssize_t first, Py_ssize_t stop, double* slot) noexcept nogil:
        """Add the windows that end at the levels from `first` to `stop`.

        The scores are cut into runs of one window's length. A window is a suffix of one run plus a prefix of the next,
        so nothing is subtracted, and an outlier leaves no rounding error in the windows after it.
        """
        cdef Py_ssize_t width = plan.width, row_length = plan.n_parts * width, n_windows = stop - first
        cdef Py_ssize_t window = plan.window, position = 0, i, j
        cdef double* total
        cdef double* column
        if not self.load_scores(plan, first - window + 1, stop):
            return
        for i in range(n_windows):
            total = self.scores + i * row_length
            if position == 0:
                for j in range(window - 1, 0, -1):
                    add_score(total + (j - 1) * row_length, total + j * row_length, width, plan.n_parts)
            else:
                if position == 1:
                    memset(self.prefix, 0, row_length * sizeof(double))
                add_score(self.prefix, total + (window - 1) * row_length, width, plan.n_parts)
                add_score(total, self.prefix, width, plan.n_parts)
            position = 0 if position + 1 == window else position + 1
            column = self.tile.data + self.tile.n_rows
            for j in range(width):
                column[j * TILE_STRIDE] = total[j]
            for j in range(row_length - width):
                column[self.tile.low_offset + j * TILE_STRIDE] = total[width + j]
            self.weights[self.tile.n_rows] = plan.full_window_weight if first + i == window - 1 else plan.weight
            self.tile.n_rows += 1
            if (self.tile.n_rows == TILE_WINDOWS or i + 1 == n_windows) and not self.add_tile(plan, slot):
                return

    cdef bint add_tile(self, const WindowPlan* plan, double* slot) noexcept nogil:
        cdef Py_ssize_t ld = pad_length(plan.width), i
        for i in range(self.tile.n_rows, pad_length(self.tile.n_rows)):
            self.weights[i] = 0
        self.tile.n_rows = pad_length(self.tile.n_rows)
        memset(self.sums, 0, plan.n_parts * plan.sums_size * sizeof(double))
        simd.add_gram(self.tile, self.weights, self.panel, view_sums(self.sums, ld, plan.n_parts == 2).matrix, NULL)
        merge_sums(slot, self.sums, self.sums + plan.sums_size if plan.n_parts == 2 else NULL, ld, plan.sums_size)
        self.tile.n_rows = 0
        return self.context.poll_cancellation(0, <double>TILE_WINDOWS * plan.width * (WORK_PER_SCORE + plan.width))


cdef void run_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const WindowPlan* plan = <const WindowPlan*>task_data
    cdef Py_ssize_t block
    for block in range(task * plan.n_blocks // plan.n_tasks, (task + 1) * plan.n_blocks // plan.n_tasks):
        if (<WindowWorker>plan.workers[worker]).context.cancel_flag[0]:
            return
        (<WindowWorker>plan.workers[worker]).add_block(
            plan, block * plan.n_windows // plan.n_blocks, (block + 1) * plan.n_windows // plan.n_blocks,
            plan.slots + task * 2 * plan.sums_size,
        )


cdef WindowPlan plan_windows(Py_ssize_t n_levels, Py_ssize_t n_parts, Py_ssize_t width, object window) except *:
    """Partition the windows by their shape alone, so that the sums do not depend on the thread count."""
    cdef WindowPlan plan
    if n_levels < 1 or window < 1:
        raise ValueError(f"expected n_levels >= 1 and window >= 1, got {n_levels} and {window}")
    memset(&plan, 0, sizeof(WindowPlan))
    plan.n_levels, plan.n_parts, plan.width, plan.window = n_levels, n_parts, width, min(window, n_levels)
    plan.n_windows = n_levels + plan.window - 1
    # A window that is longer than the series covers all of it several times.
    plan.weight, plan.full_window_weight = 1 / window, (1 + window - plan.window) / window
    plan.block_windows = max(BLOCK_DOUBLES // (n_parts * width), TILE_WINDOWS, MIN_WINDOWS_PER_OVERLAP * plan.window)
    plan.block_windows = min(plan.block_windows, plan.n_windows)
    plan.n_blocks = (plan.n_windows + plan.block_windows - 1) // plan.block_windows
    plan.sums_size = get_sums_length(pad_length(width), True)
    plan.n_tasks = min(plan.n_blocks, MAX_TASKS, max(MAX_SLOT_DOUBLES // (2 * plan.sums_size), 2))
    return plan


cdef int count_workers(const WindowPlan* plan, Py_ssize_t n_rows, ExecutionContext context) noexcept:
    cdef double work = <double>plan.n_parts * plan.width * (WORK_PER_SCORE * n_rows + plan.n_windows * plan.width / 16)
    return min(context.choose_worker_count(work), <int>plan.n_tasks)


cdef object run_plan(WindowPlan* plan, list workers, ExecutionContext context):
    cdef Arena arena = Arena()
    cdef PassSums total = PassSums(plan.width, True)
    cdef int n_workers = len(workers), i
    cdef double* slot
    plan.slots = arena.allocate_zeros(plan.n_tasks * 2 * plan.sums_size)
    plan.workers = <void**>arena.allocate(n_workers * sizeof(void*))
    for i in range(n_workers):
        (<WindowWorker>workers[i]).allocate_buffers(plan)
        plan.workers[i] = <void*>workers[i]
    with nogil:
        context.run_tasks(run_task, plan, plan.n_tasks, n_workers)
        for i in range(plan.n_tasks):
            slot = plan.slots + i * 2 * plan.sums_size
            merge_sums(total.start, slot, slot + plan.sums_size, total.ld, plan.sums_size)
    context.check_status()
    return total.get_double_double_matrix()


def sum_window_products(scores, window, ExecutionContext context not None):
    """Return the high and low parts of sum_e m_e m_e' / window, for `scores` of shape (levels, parts, columns)."""
    scores = np.ascontiguousarray(scores, np.float64)
    cdef WindowPlan plan = plan_windows(scores.shape[0], scores.shape[1], scores.shape[2], window)
    plan.scores = get_pointer(scores)
    cdef int n_workers = count_workers(&plan, len(scores), context)
    workers = [WindowWorker(context.create_serial_context(i)) for i in range(n_workers)]
    return run_plan(&plan, workers, context)


def sum_sorted_window_products(Table table not None, const int32_t[::1] codes not None, Py_ssize_t n_levels, pass_spec,
                               window, ExecutionContext context not None):
    """Like `sum_window_products`, for the scores of a CLUSTER_SCORES pass, which are never all stored.

    `codes` must not decrease, and must be from 0 to `n_levels` - 1.
    """
    cdef WindowWorker worker = WindowWorker(context.create_serial_context(0))
    worker.open_source(table, codes.base, n_levels, pass_spec)
    # A table may prepare its transform for the first double-double pass, which must not happen in several threads.
    worker.source.prepare_pass(&worker.request)
    context.check_status()
    cdef Py_ssize_t width = worker.source.layout.n_columns, i
    cdef WindowPlan plan = plan_windows(n_levels, 1 + pass_spec.use_double_double, width, window)
    plan.codes = &codes[0]
    workers = [worker]
    for i in range(1, count_workers(&plan, codes.shape[0], context)):
        workers.append(WindowWorker(context.create_serial_context(i)))
        (<WindowWorker>workers[i]).open_source(table, codes.base, n_levels, pass_spec)
    products = run_plan(&plan, workers, context)
    layout_columns = {worker.source.layout.position[i]: i for i in range(width)}
    columns = np.array([layout_columns[i] for i in range(pass_spec.n_columns)])
    return products[:, columns[:, None], columns]


def sum_scores_by_code(scores, const int32_t[::1] codes not None, Py_ssize_t n_levels):
    """Add the rows of `scores`, of shape (rows, parts, columns), that have the same code."""
    scores = np.ascontiguousarray(scores, np.float64)
    if codes.shape[0] != len(scores) or not 0 <= np.min(codes) <= np.max(codes) < n_levels:
        raise ValueError(f"codes must hold {len(scores)} values from 0 to {n_levels - 1}")
    cdef Py_ssize_t n_parts = scores.shape[1], width = scores.shape[2], i
    totals = np.zeros((n_levels, n_parts, width))
    cdef const double* rows = get_pointer(scores)
    cdef double* out = get_pointer(totals)
    with nogil:
        for i in range(codes.shape[0]):
            add_score(out + codes[i] * n_parts * width, rows + i * n_parts * width, width, n_parts)
    return totals
