"""Least squares with weights that halve every half-life, at a cost per row that does not depend on the half-life.

Only the ratios of the weights matter, so within a run they grow from 1 at its reference row instead of decaying. A run
is then a set of expanding windows for window_solver.pyx, whose first term is the Gram matrix of all earlier rows. That
history is carried from run to run in double-double: moved to the new shift, and scaled down by the elapsed time.

n_obs is Kish's effective sample size (sum f g)^2 / sum f g^2, and the deviance has weights that add up to it.
"""

cimport cython
from libc.math cimport M_LN2, exp2, fabs
from libc.string cimport memcpy, memset

from fastreg._batch.window_bounds cimport find_first_recent, get_elapsed_time, get_row_index, select_positions
from fastreg._batch.window_lanes cimport WindowFactors
from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.reductions cimport get_sums_length, view_sums
from fastreg._engine.row_source cimport merge_sums
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport pack_array
from fastreg._simd.interface cimport LOG, PAD, Columns, pad_length
from fastreg._simd.tolerances cimport MIN_SAFE_SQUARE

import numpy as np

cdef enum:
    # The rows that set a run's shift keep a weight of 2^-MAX_RUN_HALFLIVES in its last window, and a trending column
    # moves this many half-lives from its shift. More would cost digits, and fewer would not amortise the run's setup.
    MAX_RUN_HALFLIVES = 16
    RUN_WINDOWS = 1024
    MAX_RUN_WINDOWS = 1088  # a run extends over inactive rows, so that the next can start at an active one
    # The shift is the centre of the latest rows, within both of these limits.
    SHIFT_HALFLIVES = 2
    MAX_SHIFT_ROWS = 27
    WEIGHT_TASK_WINDOWS = 1 << 14
    WEIGHT_CYCLES_PER_ROW = 10

cdef extern from *:
    # An effective sample size this near an integer is that integer, so that rounding gives no degree of freedom.
    const double COUNT_TOLERANCE "1e-12"
    const double INTEGER_ROUNDING_OFFSET "4503599627370496.0"  # 2^52, from which doubles have no fractional bits


cdef struct WeightTaskData:
    void* schedule
    Py_ssize_t n_tasks


cdef void run_weight_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const WeightTaskData* tasks = <const WeightTaskData*>task_data
    cdef Py_ssize_t n_runs = (<DecaySchedule>tasks.schedule).n_runs, run_index
    for run_index in range(task * n_runs // tasks.n_tasks, (task + 1) * n_runs // tasks.n_tasks):
        (<DecaySchedule>tasks.schedule).compute_weights(run_index)


@cython.final
cdef class DecaySchedule:
    """`mask_array` is None or the active mask of `table`, and must outlive this object."""

    def __cinit__(self, Table table, WindowBounds bounds, mask_array, ExecutionContext context):
        cdef Py_ssize_t n_rows = table.view.n_rows
        self.bounds = bounds
        self.arena = Arena()
        self.active_mask = NULL if mask_array is None else <char*>get_pointer(mask_array)
        self.n_runs = self.partition_into_runs()
        self.runs = <WindowRange*>self.arena.allocate((self.n_runs + 1) * sizeof(WindowRange))
        self.references = <Py_ssize_t*>self.arena.allocate((self.n_runs + 1) * sizeof(Py_ssize_t))
        self.partition_into_runs()
        self.runs[self.n_runs].start = bounds.group_index.starts[bounds.group_index.n_groups]
        self.runs[self.n_runs].group_start = self.runs[self.n_runs].start
        weights = np.zeros(n_rows)
        self.unweighted_table = table
        self.table = Table(n_rows, table.parts, table.targets, weights, table.offset, table.view.drop_missing)
        self.weights = get_pointer(weights)
        self.growth = self.arena.allocate_doubles(n_rows) if table.view.weights.n_blocks else self.weights
        cdef WeightTaskData tasks = WeightTaskData(<void*>self, n_rows // WEIGHT_TASK_WINDOWS + 1)
        cdef int n_workers = min(context.choose_worker_count(WEIGHT_CYCLES_PER_ROW * n_rows), tasks.n_tasks)
        with nogil:
            context.run_tasks(run_weight_task, &tasks, tasks.n_tasks, n_workers)
        context.check_status()

    cdef inline bint is_active(self, Py_ssize_t position) noexcept nogil:
        return not self.active_mask or self.active_mask[get_row_index(&self.bounds.config, position)]

    cdef Py_ssize_t partition_into_runs(self) noexcept nogil:
        """Return the number of runs, and write them unless `runs` is NULL. Each starts at an active row or has none."""
        cdef double max_span = MAX_RUN_HALFLIVES * self.bounds.halflife
        cdef Py_ssize_t n_runs = 0, group, group_stop, reference, high, middle, position
        cdef WindowRange run
        for group in range(self.bounds.group_index.n_groups):
            run.group_start = run.start = run.stop = reference = self.bounds.group_index.starts[group]
            group_stop = self.bounds.group_index.starts[group + 1]
            while run.stop < group_stop:
                position = run.stop
                while position > run.start and not self.is_active(position):
                    position -= 1
                if self.is_active(position):
                    reference = position
                run.start = run.stop
                high = min(run.start + RUN_WINDOWS, group_stop) if self.is_active(run.start) else run.start
                while run.stop < high:
                    middle = (run.stop + high) // 2
                    if get_elapsed_time(self.bounds.timeline, run.start, middle) <= max_span:
                        run.stop = middle + 1
                    else:
                        high = middle
                while run.stop < min(run.start + MAX_RUN_WINDOWS, group_stop) and not self.is_active(run.stop):
                    run.stop += 1
                if self.runs:
                    self.runs[n_runs], self.references[n_runs] = run, reference
                self.max_run_windows = max(self.max_run_windows, run.stop - run.start)
                n_runs += 1
        return n_runs

    cdef void compute_weights(self, Py_ssize_t run_index) noexcept nogil:
        cdef WindowRange run = self.runs[run_index]
        cdef Py_ssize_t n_windows = run.stop - run.start, i, row
        cdef double halflife = self.bounds.halflife
        cdef double[MAX_RUN_WINDOWS] growth, row_weights
        for i in range(n_windows):
            # Only an inactive row can be past the limit, and its weight must stay finite.
            growth[i] = M_LN2 * min(get_elapsed_time(self.bounds.timeline, run.start, run.start + i) / halflife,
                                    <double>MAX_RUN_HALFLIVES)
        for i in range(n_windows, pad_length(n_windows)):
            growth[i] = 0
        simd.apply_inverse_link(LOG, growth, pad_length(n_windows))
        if self.growth != self.weights:
            pack_array(self.unweighted_table.view.weights,
                       select_positions(&self.bounds.config, run.start, run.stop), NULL, row_weights, 0)
        for i in range(n_windows):
            row = get_row_index(&self.bounds.config, run.start + i)
            self.growth[row] = growth[i]
            if self.growth != self.weights:
                self.weights[row] = growth[i] * row_weights[i]

    cdef double count_halflives(self, Py_ssize_t first_run, Py_ssize_t last_run) noexcept nogil:
        """Return the time between the reference rows of two runs of one group."""
        return get_elapsed_time(self.bounds.timeline, self.references[first_run],
                                self.references[last_run]) / self.bounds.halflife


@cython.final
cdef class DecayedWindowSolver:
    """Carries the history through runs, and has `solver`, whose table is that of `schedule`, fit them."""

    def __cinit__(self, DecaySchedule schedule, RollingWindowSolver solver):
        self.schedule = schedule
        self.solver = solver
        self.ld = pad_length(solver.n_columns)
        self.sums_length = get_sums_length(self.ld, True)
        self.history_length = 2 * self.sums_length + 2 * self.ld + PAD
        self.history = solver.arena.allocate_zeros(self.history_length)
        self.scratch = solver.arena.allocate_zeros(2 * self.history_length)
        solver.chunks.run_factors = <WindowFactors*>solver.arena.allocate(MAX_RUN_WINDOWS * sizeof(WindowFactors))

    cdef inline History view_history(self, double* values) noexcept nogil:
        cdef double* shift = values + 2 * self.sums_length
        return History(values, shift, shift + self.ld, shift + 2 * self.ld)

    cdef inline Matrix view_gram(self, History history) noexcept nogil:
        return view_sums(history.sums, self.ld, True).matrix

    cdef void find_shift(self, Py_ssize_t run_index) noexcept nogil:
        """Set the shift of `solver` to that of a run."""
        cdef Py_ssize_t reference = self.schedule.references[run_index]
        cdef Py_ssize_t first = max(self.schedule.runs[run_index].group_start, reference + 1 - MAX_SHIFT_ROWS)
        self.solver.find_shift(find_first_recent(self.schedule.bounds.timeline, first, reference,
                                                 SHIFT_HALFLIVES * self.schedule.bounds.halflife), reference + 1)

    cdef void change_shift(self, History history, const double* shift) noexcept nogil:
        """G[i, j] += d[i] g[j] + (g[i] + d[i] g[0]) d[j], where g is column 0 of G and d = old shift - new shift."""
        cdef Matrix gram = self.view_gram(history)
        cdef Py_ssize_t ld = self.ld, low = 3 * ld, i
        cdef double* totals = self.scratch
        cdef double* changes = totals + ld
        cdef double* new_totals = changes + ld
        cdef double[4] factors
        cdef double old_part
        memset(totals, 0, 2 * low * sizeof(double))
        for i in range(self.solver.n_columns):
            totals[i] = new_totals[i] = gram.data[i * ld]
            totals[low + i] = new_totals[low + i] = gram.data[gram.low_offset + i * ld]
            # Knuth's two-sum gives the rounding error of the difference.
            changes[i] = history.shift[i] - shift[i]
            old_part = changes[i] + shift[i]
            changes[low + i] = (history.shift[i] - old_part) - (shift[i] + (changes[i] - old_part))
            history.shift[i] = shift[i]
        if not totals[0]:
            return
        simd.add_linear_combination(new_totals, new_totals + low, Columns(changes, 1, ld, ld, low),
                                    Matrix(totals, 0, low), 1)
        for i in range(1, self.solver.n_columns):
            factors[0], factors[1], factors[2], factors[3] = (changes[i], new_totals[i], changes[low + i],
                                                              new_totals[low + i])
            simd.add_linear_combination(gram.data + i * ld, gram.data + gram.low_offset + i * ld,
                                        Columns(totals, 2, pad_length(i + 1), ld, low), Matrix(&factors[0], 0, 2), 1)

    cdef void apply_decay(self, History history, double n_halflives) noexcept nogil:
        """Scale the weights, and forget each column whose squares would lose digits to underflow."""
        cdef Matrix gram = self.view_gram(history)
        cdef Py_ssize_t ld = self.ld, n_columns = self.solver.n_columns, size = n_columns * ld, part, i, j
        cdef double scale = exp2(-n_halflives)
        cdef double* entries
        if scale * gram.data[0] < MIN_SAFE_SQUARE:
            scale = 0
        for part in range(2):
            memcpy(self.scratch + part * size, gram.data + part * gram.low_offset, size * sizeof(double))
            memset(gram.data + part * gram.low_offset, 0, size * sizeof(double))
        if scale:
            simd.add_linear_combination(gram.data, gram.data + gram.low_offset, Columns(self.scratch, 1, size, 0, size),
                                        Matrix(&scale, 0, 0), 1)
        history.counts[0] *= scale
        history.counts[1] = history.counts[1] * scale * scale
        for i in range(n_columns):
            history.error_squares[i] = history.error_squares[i] * scale if scale else 0
            if not fabs(gram.data[i * ld + i]) < MIN_SAFE_SQUARE:
                continue
            history.error_squares[i] = 0
            for part in range(2):
                entries = gram.data + part * gram.low_offset
                for j in range(n_columns):
                    entries[i * ld + j] = entries[j * ld + i] = 0

    cdef void count_rows(self, History history, WindowRange run, bint writes_factors) noexcept nogil:
        """Add `run` to the counts of `history`, or instead write the factors of its windows."""
        cdef const double* growth = self.schedule.growth
        cdef const double* counts = growth
        cdef const char* active_mask = self.schedule.active_mask
        cdef double total = history.counts[0], square = history.counts[1], last_growth = 1, ratio, n_obs, integer
        cdef Py_ssize_t position, row
        if self.solver.chunks.has_frequency_weights:
            counts = self.schedule.weights
        for position in range(run.start, run.stop):
            row = get_row_index(&self.solver.config, position)
            if not active_mask or active_mask[row]:
                last_growth = growth[row]
                total += counts[row]
                square += counts[row] * last_growth
            if writes_factors:
                ratio = total / square if square else 0
                n_obs = total * ratio
                integer = (n_obs + INTEGER_ROUNDING_OFFSET) - INTEGER_ROUNDING_OFFSET
                self.solver.chunks.run_factors[position - run.start] = WindowFactors(
                    integer if fabs(n_obs - integer) <= COUNT_TOLERANCE * n_obs else n_obs, ratio, last_growth
                )
        if not writes_factors:
            history.counts[0], history.counts[1] = total, square

    cdef void absorb_run(self, History history, Py_ssize_t run_index) noexcept nogil:
        """Turn the history of a run into that of the next one.

        The rows are summed about the next shift, which is near those that have the most weight.
        """
        cdef WindowRange run = self.schedule.runs[run_index]
        cdef Py_ssize_t j
        cdef Matrix added = view_sums(self.solver.sums, self.ld, False).matrix
        self.find_shift(run_index + 1)
        self.change_shift(history, self.solver.chunks.shift)
        self.solver.accumulate_rows(history.sums, run.start, run.stop)
        for j in range(self.solver.n_columns):
            history.error_squares[j] += added.data[j * self.ld + j]
        self.count_rows(history, run, False)
        self.apply_decay(history, self.schedule.count_halflives(run_index, run_index + 1))

    cdef void sum_history(self, Py_ssize_t first_run, Py_ssize_t stop_run, double* output) noexcept nogil:
        """Write to the zeroed `output` the part of the history of `stop_run` that starts at `first_run`."""
        cdef Py_ssize_t run_index
        for run_index in range(first_run, stop_run):
            if self.schedule.runs[run_index].group_start == self.schedule.runs[stop_run].group_start:
                self.absorb_run(self.view_history(output), run_index)

    cdef void merge_history(self, const double* earlier, double n_halflives, double* later) noexcept nogil:
        """Add `earlier`, whose reference row is `n_halflives` older, to `later`."""
        cdef History addend = self.view_history(self.history), total = self.view_history(later)
        cdef Py_ssize_t j
        memcpy(self.history, earlier, self.history_length * sizeof(double))
        self.change_shift(addend, total.shift)
        self.apply_decay(addend, n_halflives)
        merge_sums(total.sums, addend.sums, addend.sums + self.sums_length, self.ld, self.sums_length)
        for j in range(self.solver.n_columns):
            total.error_squares[j] += addend.error_squares[j]
        for j in range(2):
            total.counts[j] += addend.counts[j]

    cdef void fit_run(self, History history, WindowRange run) noexcept nogil:
        cdef Matrix gram = self.view_gram(history)
        cdef Py_ssize_t j
        self.count_rows(history, run, True)
        self.solver.chunks.rounding_growth = 1
        for j in range(self.solver.n_columns):
            if history.error_squares[j] > self.solver.chunks.rounding_growth * gram.data[j * self.ld + j]:
                self.solver.chunks.rounding_growth = history.error_squares[j] / fabs(gram.data[j * self.ld + j])
        self.solver.fit_chunks(WindowRange(run.start, run.start, run.stop), history.sums)

    cdef void fit_runs(self, Py_ssize_t first_run, Py_ssize_t stop_run, const double* first_history) noexcept nogil:
        """Fit the PENDING windows. `first_history` is read if the first run continues a group that has some."""
        cdef const WindowRange* runs = self.schedule.runs
        cdef History history = self.view_history(self.history)
        cdef Py_ssize_t history_run = -1, run_index
        cdef bint is_started = False
        for run_index in range(first_run, stop_run):
            if self.solver.source.context.cancel_flag[0]:
                return
            if not self.solver.has_pending_window(runs[run_index]):
                continue
            if not is_started:
                self.solver.start_task(runs[first_run].start, runs[stop_run].start)
                is_started = True
            if history_run < 0 or runs[history_run].group_start != runs[run_index].group_start:
                history_run = run_index
                while history_run > first_run and runs[history_run].start > runs[history_run].group_start:
                    history_run -= 1
                if runs[history_run].start > runs[history_run].group_start:
                    memcpy(self.history, first_history, self.history_length * sizeof(double))
                else:
                    memset(self.history, 0, self.history_length * sizeof(double))
                self.find_shift(history_run)
            while history_run < run_index:
                self.absorb_run(history, history_run)
                history_run += 1
            self.fit_run(history, runs[run_index])
        if is_started:
            self.solver.chunks.fit_queued_chunks()
