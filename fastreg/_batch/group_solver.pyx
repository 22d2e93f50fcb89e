"""Fit each group of rows: small groups in parallel on one thread each, large groups in sequence on all threads."""

from libc.stdint cimport int64_t

from fastreg._batch.group_fitter cimport GroupFitter
from fastreg._batch.result_buffer cimport BatchResultBuffer
from fastreg._engine.arena cimport Arena
from fastreg._engine.group_index cimport GroupIndex, prefetch_rows
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport TableView
from fastreg._simd.interface cimport RowSelection

cdef enum:
    TASKS_PER_WORKER = 64  # many short tasks balance the load
    # A group is large if it is big enough to parallelise and would unbalance the load as one task. It needs
    # MIN_LARGE_GROUP_VALUES values, and 1 / LARGE_GROUPS_PER_WORKER of one worker's share of the rows.
    MIN_LARGE_GROUP_VALUES = 160_000
    LARGE_GROUPS_PER_WORKER = 8

# Work estimates in cycles, which set the number of workers and the interval between polls for cancellation.
cdef enum:
    WORK_PER_GROUP = 5000
    WORK_PER_VALUE = 2
    GRAM_PRODUCTS_PER_WORK_UNIT = 16
    SOLVE_PRODUCTS_PER_WORK_UNIT = 8
    TYPICAL_NEWTON_PASSES = 10


cdef struct GroupTaskData:
    const TableView* view
    const int64_t* starts
    const int64_t* order
    Py_ssize_t start_group, stop_group  # the groups of the current stage
    Py_ssize_t n_tasks, min_large_group_rows
    void** fitters  # one GroupFitter for each worker


cdef inline RowSelection get_group_rows(const GroupTaskData* tasks, Py_ssize_t group) noexcept nogil:
    return RowSelection(tasks.starts[group], tasks.starts[group + 1] - tasks.starts[group], tasks.order)


cdef Py_ssize_t find_first_group(const GroupTaskData* tasks, Py_ssize_t task) noexcept nogil:
    """Binary search for the first group of `task`, so that tasks have about equal numbers of rows."""
    cdef Py_ssize_t low = tasks.start_group, high = tasks.stop_group, middle
    cdef int64_t position = tasks.starts[low] + task * (tasks.starts[high] - tasks.starts[low]) // tasks.n_tasks
    while low < high and task < tasks.n_tasks:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if tasks.starts[middle] < position else (low, middle)
    return high


cdef void fit_small_groups(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const GroupTaskData* tasks = <const GroupTaskData*>task_data
    cdef Py_ssize_t stop_group = find_first_group(tasks, task + 1), group
    cdef RowSelection rows
    for group in range(find_first_group(tasks, task), stop_group):
        rows = get_group_rows(tasks, group)
        # The CPU discards part of a long burst of prefetches, so each group is prefetched twice.
        prefetch_rows(tasks.view, rows)
        if group + 1 < stop_group:
            prefetch_rows(tasks.view, get_group_rows(tasks, group + 1))
        if rows.n_rows < tasks.min_large_group_rows:
            (<GroupFitter>tasks.fitters[worker]).fit_group(group, rows)
        if not (<GroupFitter>tasks.fitters[worker]).source.context.poll_cancellation(0, WORK_PER_GROUP):
            return


def fit_groups(Table table not None, GroupIndex group_index not None, clusters, BatchResultBuffer results not None,
               spec, columns, start, ExecutionContext context not None, Py_ssize_t n_stages, advance):
    """Fill `results`, calling advance(n_groups) after each of the `n_stages` stages.

    `clusters` is the GroupKeys of one-way clusters or of HAC, and otherwise None. `columns` is the ColumnPenalty of a
    penalty that is not a uniform ridge, and otherwise None.
    A group that needs the single-fit solvers is left PENDING.
    """
    cdef const TableView* view = &table.view
    cdef tuple expected_shape = (view.n_rows, results.n_fits, results.n_params, results.n_targets)
    cdef tuple actual_shape = (group_index.n_rows, group_index.n_groups, view.width + spec.intercept, view.n_targets)
    if actual_shape != expected_shape:
        raise ValueError("table, group_index and results must agree on (n_rows, n_groups, n_params, n_targets); "
                         f"got {actual_shape} and {expected_shape}")
    if (clusters is None) == (spec.covariance.kind in ("cluster", "HAC")) or (
        clusters is not None and len(clusters.counts) != group_index.n_groups
    ):
        raise ValueError(f"clusters must cover {group_index.n_groups} groups if cov_type is 'cluster' or 'HAC', and "
                         f"otherwise be None; got cov_type={spec.covariance.kind!r} and clusters={clusters!r}")
    cdef double n_columns = 2 + view.width
    cdef double work = (view.n_rows * n_columns * (WORK_PER_VALUE + n_columns / GRAM_PRODUCTS_PER_WORK_UNIT)
                        + group_index.n_groups * (WORK_PER_GROUP + n_columns ** 3 / SOLVE_PRODUCTS_PER_WORK_UNIT))
    work *= 1 if results.r2 else TYPICAL_NEWTON_PASSES
    cdef int n_workers = min(context.choose_worker_count(work), max(group_index.n_groups, 1))
    cdef Arena arena = Arena()
    cdef GroupTaskData tasks = GroupTaskData(view, group_index.starts, group_index.order, 0, 0, 0, 0,
                                             <void**>arena.allocate(n_workers * sizeof(void*)))
    cdef GroupFitter parallel_fitter = None
    cdef Py_ssize_t stage, group, i
    # A solver's result is bitwise the same for any number of threads, so this threshold may depend on `n_workers`.
    # Only with clusters it may not, since small and large groups sum their scores in different orders.
    tasks.min_large_group_rows = <Py_ssize_t>(MIN_LARGE_GROUP_VALUES / n_columns)
    if clusters is None:
        tasks.min_large_group_rows = max(tasks.min_large_group_rows,
                                         view.n_rows // (LARGE_GROUPS_PER_WORKER * n_workers))
    fitters = [GroupFitter(table, clusters, context.create_serial_context(i), results, spec, columns, start,
                           tasks.min_large_group_rows) for i in range(n_workers)]
    for i in range(n_workers):
        tasks.fitters[i] = <void*>fitters[i]
    for stage in range(n_stages):
        tasks.start_group, tasks.stop_group = tasks.stop_group, (stage + 1) * group_index.n_groups // n_stages
        tasks.n_tasks = min(tasks.stop_group - tasks.start_group, TASKS_PER_WORKER * n_workers)
        with nogil:
            context.run_tasks(fit_small_groups, &tasks, tasks.n_tasks, n_workers)
        context.check_status()
        for group in range(tasks.start_group, tasks.stop_group):
            if get_group_rows(&tasks, group).n_rows >= tasks.min_large_group_rows:
                if parallel_fitter is None:
                    parallel_fitter = GroupFitter(table, clusters, context, results, spec, columns, start, 0)
                with nogil:
                    parallel_fitter.fit_group(group, get_group_rows(&tasks, group))
                context.check_status()
        advance(tasks.stop_group - tasks.start_group)
