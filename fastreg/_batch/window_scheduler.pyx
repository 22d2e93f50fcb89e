"""Partition the windows of every group into runs, and distribute the runs among threads.

Runs and chunks are defined in window_solver.pyx. The partition depends on the rows alone, so the result is bitwise
the same for any number of threads.
"""

from libc.string cimport memset

from fastreg._engine.group_index cimport GroupIndex
from fastreg._batch.result_buffer cimport PENDING, BatchResultBuffer
from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._batch.window_bounds cimport WindowBounds, WindowConfig, WindowRange, get_row_index, get_window_start
from fastreg._batch.window_chunks cimport MAX_CHUNK_WINDOWS
from fastreg._batch.window_decay cimport DecayedWindowSolver, DecaySchedule
from fastreg._batch.window_solver cimport RollingWindowSolver
from fastreg._model.fit_status cimport STATUS_TOO_FEW_ROWS
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport PAD

cdef enum:
    CHUNK_MATRIX_ENTRIES = 1 << 17  # the target total size of a chunk's matrices, per lane
    MIN_DIRECT_CHUNK_WINDOWS = 4  # amortises the setup of a chunk, even if its matrices exceed that size
    CHUNKS_PER_RUN = 16  # amortises the setup of a run
    MAX_TASK_WINDOWS = 8192  # with MIN_TASKS, keeps the tasks short enough to balance the load
    MIN_TASKS = 32
    # Each run first sums one whole window, so the number of runs per window length is limited. A direct solve
    # costs more than an update, and allows n_columns / 2 more runs than the number here.
    WOODBURY_RUNS_PER_WINDOW = 6
    DIRECT_RUNS_PER_WINDOW = 4
    # The windows of a run share 1 / SHARED_ROWS_DIVISOR of their rows or more, so that its shift ignores an outlier.
    SHARED_ROWS_DIVISOR = 4
    FORGOTTEN_HALFLIVES = 2200  # this many take the largest float64 below the smallest

# The chunk size for Woodbury updates.
cdef enum:
    # With fewer parameters, or fewer windows in a chunk, solving each window costs less than updating.
    MIN_WOODBURY_PARAMS = 12
    MIN_WOODBURY_CHUNK_WINDOWS = 4
    BASE_WOODBURY_CHUNK_WINDOWS = 16  # the first size tried, unless n_params / 2 is larger
    SURPLUS_ROWS_PER_CHUNK_WINDOW = 3  # leaves the shared rows two thirds of a window's residual degrees of freedom
    SURPLUS_ROWS_PER_HALFLIFE = 6  # with decay, the weights then grow at most fourfold within a chunk
    CHUNK_SHRINK_FACTOR = 4  # between successive attempts on the windows that are still PENDING

# Work estimates in cycles, which set the number of workers.
cdef enum:
    WORK_PER_WINDOW = 200
    SOLVE_PRODUCTS_PER_WORK_UNIT = 8


cdef Py_ssize_t limit_run(const WindowConfig* config, WindowRange run, Py_ssize_t position) noexcept nogil:
    """Return the end of those windows of `run` that start no later than `position`, as its first does."""
    if not config.starts:
        return min(run.stop, position + config.window_length)
    cdef Py_ssize_t low = run.start + 1, high = run.stop, middle
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if config.starts[middle] <= position else (low, middle)
    return low


cdef Py_ssize_t partition_into_runs(WindowConfig* config, GroupIndex group_index, const char* active_mask,
                                    Py_ssize_t runs_per_window, WindowRange* runs) noexcept nogil:
    """Return the number of runs, write them to `runs` unless it is NULL, and raise `max_run_windows` to the longest.

    The windows of a run have an active row in common, or else have no active rows. `active_mask` is NULL if every
    row is active.
    """
    cdef Py_ssize_t n_runs = 0, group, group_stop, last_active, position, length
    cdef WindowRange run
    for group in range(group_index.n_groups):
        run.group_start = run.stop = group_index.starts[group]
        group_stop = group_index.starts[group + 1]
        last_active = -1
        while run.stop < group_stop:
            run.start = run.stop
            length = run.start + 1 - config.starts[run.start] if config.starts else config.window_length
            run.stop = min(run.start + max(CHUNKS_PER_RUN * config.max_chunk_windows, length // runs_per_window + 1),
                           group_stop)
            run.stop = limit_run(config, run, run.start - length // SHARED_ROWS_DIVISOR)
            if active_mask:
                if active_mask[get_row_index(config, run.start)]:
                    last_active = run.start
                if last_active >= get_window_start(config, run, run.start):
                    run.stop = limit_run(config, run, last_active)
                    for position in range(run.start, run.stop):
                        last_active = position if active_mask[get_row_index(config, position)] else last_active
                else:
                    position = run.start
                    while position < run.stop and not active_mask[get_row_index(config, position)]:
                        position += 1
                    run.stop = position
            if runs:
                runs[n_runs] = run
            config.max_run_windows = max(config.max_run_windows, run.stop - run.start)
            n_runs += 1
    return n_runs


cdef struct WindowTaskData:
    const WindowRange* runs
    const Py_ssize_t* first_runs  # task t has the runs from first_runs[t] to first_runs[t + 1] - 1
    Py_ssize_t first_task  # of the current stage
    void** solvers
    double** histories  # with decay, that of each task's first run, or NULL if no PENDING window needs it


cdef void run_window_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const WindowTaskData* tasks = <const WindowTaskData*>task_data
    task += tasks.first_task
    cdef Py_ssize_t first = tasks.first_runs[task], stop = tasks.first_runs[task + 1]
    if tasks.histories:
        (<DecayedWindowSolver>tasks.solvers[worker]).fit_runs(first, stop, tasks.histories[task])
    else:
        (<RollingWindowSolver>tasks.solvers[worker]).fit_runs(tasks.runs + first, stop - first)


cdef void run_history_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const WindowTaskData* tasks = <const WindowTaskData*>task_data
    if tasks.histories[task]:
        (<DecayedWindowSolver>tasks.solvers[worker]).sum_history(tasks.first_runs[task - 1], tasks.first_runs[task],
                                                                 tasks.histories[task])


cdef int sum_histories(WindowTaskData* tasks, Py_ssize_t n_tasks, int n_workers, ExecutionContext context,
                       Arena arena) except -1:
    """A parallel prefix sum: each history is summed over the task before it, and they are then merged in order."""
    cdef DecayedWindowSolver solver = <DecayedWindowSolver>tasks.solvers[0]
    cdef const Py_ssize_t* first_runs = tasks.first_runs
    cdef Py_ssize_t pending_run = -1, task
    cdef WindowRange run
    tasks.histories = <double**>arena.allocate(n_tasks * sizeof(double*))
    for task in range(n_tasks - 1, -1, -1):
        run, tasks.histories[task] = tasks.runs[first_runs[task]], NULL
        if run.start == run.group_start:
            continue
        run.stop = tasks.runs[first_runs[task + 1]].start
        if solver.solver.has_pending_window(run):
            pending_run = first_runs[task]
        if (pending_run >= 0 and tasks.runs[pending_run].group_start == run.group_start
                and solver.schedule.count_halflives(first_runs[task], pending_run) < FORGOTTEN_HALFLIVES):
            tasks.histories[task] = arena.allocate_zeros(solver.history_length)
    with nogil:
        context.run_tasks(run_history_task, tasks, n_tasks, n_workers)
    context.check_status()
    for task in range(1, n_tasks):
        if (tasks.histories[task] and tasks.histories[task - 1]
                and tasks.runs[first_runs[task - 1]].group_start == tasks.runs[first_runs[task]].group_start):
            solver.merge_history(tasks.histories[task - 1],
                                 solver.schedule.count_halflives(first_runs[task - 1], first_runs[task]),
                                 tasks.histories[task])
    return 0


cdef Py_ssize_t count_pending_windows(BatchResultBuffer results) noexcept:
    cdef Py_ssize_t n_pending = 0, i
    for i in range(results.n_fits):
        n_pending += results.status_codes[i] == PENDING
    return n_pending


cdef class WindowScheduler:
    """Fits the windows of `bounds` into `results`, and calls advance(n_windows) after each of the `n_stages` stages."""

    cdef Table table
    cdef WindowBounds bounds
    cdef BatchResultBuffer results
    cdef ExecutionContext context
    cdef DecaySchedule decay
    cdef WindowConfig config
    cdef object spec, advance, mask_array
    cdef Py_ssize_t n_stages, n_pending
    cdef bint may_have_invalid_value

    def __cinit__(self, Table table not None, WindowBounds bounds not None, BatchResultBuffer results not None, spec,
                  Py_ssize_t min_rows, ExecutionContext context not None, Py_ssize_t n_stages, advance):
        cdef Py_ssize_t n_rows = table.view.n_rows
        if min_rows < 1:
            raise ValueError(f"min_rows must be at least 1, got {min_rows}")
        if not results.r2:
            raise ValueError("results must be allocated for least squares, not for a GLM")
        cdef tuple expected_shape = (n_rows, n_rows, table.view.width + spec.intercept, table.view.n_targets)
        cdef tuple actual_shape = (bounds.group_index.n_rows, results.n_fits, results.n_params, results.n_targets)
        if actual_shape != expected_shape:
            raise ValueError(f"bounds and results must have (n_rows, n_fits, n_params, n_targets) = {expected_shape}, "
                             f"as table does; got {actual_shape}")
        self.table, self.bounds, self.results, self.context = table, bounds, results, context
        self.spec, self.n_stages, self.advance = spec, n_stages, advance
        self.config = bounds.config
        self.config.min_rows = min(min_rows, n_rows + 1)
        if table.view.drop_missing or table.view.weights.n_blocks:
            self.mask_array = table.compute_active_mask()
        if bounds.halflife:
            self.decay = DecaySchedule(table, bounds, self.mask_array, context)
            self.table = self.decay.table

    def fit_windows(self):
        """Return whether the table may have an invalid value, for which the caller must then check.

        A window that needs a pass over its residuals is left PENDING.
        """
        cdef BatchResultBuffer results = self.results
        cdef Py_ssize_t n_columns = 1 + self.table.view.width + self.table.view.n_targets, chunk_windows = 0, i
        self.n_pending = self.bounds.group_index.starts[self.bounds.group_index.n_groups]
        memset(results.status_codes, PENDING, results.n_fits)
        for i in range(self.n_pending, results.n_fits):
            results.record_failure(get_row_index(&self.config, i), STATUS_TOO_FEW_ROWS, 0)
        self.advance(results.n_fits - self.n_pending)

        cdef Py_ssize_t n_surplus_rows
        # With decay a penalty changes from one window to the next, relative to the weights, which no update can follow.
        if results.n_params >= MIN_WOODBURY_PARAMS and not (self.decay is not None and self.spec.penalty):
            n_surplus_rows = self.bounds.estimate_typical_length()
            if self.decay is not None:
                n_surplus_rows *= SURPLUS_ROWS_PER_HALFLIFE
            elif not self.spec.penalty:
                # The shared rows of a chunk must determine every parameter on their own.
                n_surplus_rows -= results.n_params
            chunk_windows = min(max(results.n_params // 2, BASE_WOODBURY_CHUNK_WINDOWS),
                                n_surplus_rows // SURPLUS_ROWS_PER_CHUNK_WINDOW, MAX_CHUNK_WINDOWS)
        # Shorter chunks share more rows, and so succeed for windows nearer to the start of a group or to an outlier.
        while chunk_windows >= MIN_WOODBURY_CHUNK_WINDOWS:
            self.fit_pending_windows(chunk_windows, True, False)
            chunk_windows //= CHUNK_SHRINK_FACTOR
        chunk_windows = min(max(CHUNK_MATRIX_ENTRIES // (n_columns * n_columns), MIN_DIRECT_CHUNK_WINDOWS),
                            MAX_CHUNK_WINDOWS)
        self.fit_pending_windows(chunk_windows, False, False)
        # Without decay, each task has already repeated its own windows in double-double.
        if self.decay is not None:
            self.fit_pending_windows(chunk_windows, False, True)
        return self.may_have_invalid_value

    cdef const WindowRange* build_runs(self, WindowConfig* config, Py_ssize_t* n_runs, Arena arena) except NULL:
        """Return the runs, followed by a sentinel that starts after the last, and set `max_run_windows`."""
        if self.decay is not None:
            config.max_run_windows, n_runs[0] = self.decay.max_run_windows, self.decay.n_runs
            return self.decay.runs
        cdef GroupIndex group_index = self.bounds.group_index
        cdef const char* active_mask = NULL if self.mask_array is None else <char*>get_pointer(self.mask_array)
        cdef Py_ssize_t runs_per_window = <int>WOODBURY_RUNS_PER_WINDOW
        if not config.use_woodbury:
            runs_per_window = DIRECT_RUNS_PER_WINDOW + (1 + self.table.view.width + self.table.view.n_targets) // 2
        n_runs[0] = partition_into_runs(config, group_index, active_mask, runs_per_window, NULL)
        cdef WindowRange* runs = <WindowRange*>arena.allocate((n_runs[0] + 1) * sizeof(WindowRange))
        partition_into_runs(config, group_index, active_mask, runs_per_window, runs)
        runs[n_runs[0]].start = group_index.starts[group_index.n_groups]
        return runs

    cdef int fit_pending_windows(self, Py_ssize_t chunk_windows, bint use_woodbury, bint use_double_double) except -1:
        if not self.n_pending:
            return 0
        cdef Py_ssize_t n_rows = self.table.view.n_rows, n_runs, n_tasks = 0, task_start, i
        cdef Arena arena = Arena()
        cdef WindowConfig config = self.config
        config.max_chunk_windows, config.use_woodbury = chunk_windows, use_woodbury
        cdef const WindowRange* runs = self.build_runs(&config, &n_runs, arena)
        if not (config.starts and use_woodbury):
            config.max_chunk_windows = min(chunk_windows, config.max_run_windows)

        cdef Py_ssize_t windows_per_task = max(min(n_rows // MIN_TASKS, MAX_TASK_WINDOWS), PAD * chunk_windows)
        cdef Py_ssize_t* first_runs = <Py_ssize_t*>arena.allocate((n_runs + 1) * sizeof(Py_ssize_t))
        first_runs[0] = 0
        for i in range(1, n_runs + 1):
            task_start = runs[first_runs[n_tasks]].start
            # A task that starts inside a group needs a history, so only long groups are split.
            if self.decay is not None and runs[i].start > runs[i].group_start:
                task_start = max(task_start, runs[i].group_start)
            if i == n_runs or runs[i].start - task_start >= windows_per_task:
                n_tasks += 1
                first_runs[n_tasks] = i

        cdef double n_columns = 1 + self.table.view.width + self.table.view.n_targets
        cdef double work = n_rows * (WORK_PER_WINDOW + n_columns * n_columns * n_columns / SOLVE_PRODUCTS_PER_WORK_UNIT)
        cdef int n_workers = min(self.context.choose_worker_count(work), n_tasks)
        cdef WindowTaskData tasks = WindowTaskData(runs, first_runs, 0,
                                                   <void**>arena.allocate(n_workers * sizeof(void*)), NULL)
        cdef RollingWindowSolver solver
        solvers, task_solvers = [], []
        for i in range(n_workers):
            solver = RollingWindowSolver(self.table, self.context.create_serial_context(i), self.results, self.spec)
            solver.allocate_buffers(config)
            solver.set_precision(use_double_double)
            solvers.append(solver)
            task_solvers.append(solver if self.decay is None else DecayedWindowSolver(self.decay, solver))
            tasks.solvers[i] = <void*>task_solvers[i]
        if self.decay is not None:
            sum_histories(&tasks, n_tasks, n_workers, self.context, arena)
        self.run_stages(&tasks, n_tasks, n_workers)
        if self.decay is not None:
            # Every window that is still PENDING has enough rows, even if its history omits the forgotten ones.
            self.config.min_rows = 1
        for solver in solvers:
            self.may_have_invalid_value |= solver.chunks.may_have_invalid_value
        return 0

    cdef int run_stages(self, WindowTaskData* tasks, Py_ssize_t n_tasks, int n_workers) except -1:
        cdef Py_ssize_t n_stage_tasks, n_remaining
        while tasks.first_task < n_tasks:
            n_stage_tasks = min(max(n_tasks // self.n_stages, n_workers), n_tasks - tasks.first_task)
            with nogil:
                self.context.run_tasks(run_window_task, tasks, n_stage_tasks, n_workers)
            self.context.check_status()
            n_remaining = count_pending_windows(self.results)
            self.advance(self.n_pending - n_remaining)
            tasks.first_task += n_stage_tasks
            self.n_pending = n_remaining
        return 0
