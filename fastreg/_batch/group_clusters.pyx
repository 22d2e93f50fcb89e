"""Number the clusters from 0 within each group, so that a group's score buffer has rows for its own clusters only."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.group_index cimport GroupIndex
from fastreg._engine.table cimport Table
from fastreg._engine.thread_pool cimport ExecutionContext

import numpy as np

cdef enum:
    TASKS_PER_WORKER = 16  # balances groups of unequal sizes
    WORK_PER_ROW = 12  # in cycles
    SLOTS_PER_KEY = 2  # a hash table that is at most half full needs few probes

cdef extern from *:
    const uint64_t HASH_MULTIPLIER "0x9E3779B97F4A7C15ULL"  # 2^64 / golden ratio, for Fibonacci hashing


cdef struct HashSlot:
    int32_t cluster  # -1 if the slot is empty
    int32_t code


cdef struct RenumberingTaskData:
    const int64_t* starts
    const int64_t* order
    const int32_t* clusters
    const char* active_mask  # NULL if every row is active
    Py_ssize_t n_groups, n_clusters, n_tasks, worker_slots
    HashSlot* slots  # `worker_slots` for each worker
    int32_t* codes
    Py_ssize_t* counts


cdef inline int count_hash_bits(Py_ssize_t n_keys) noexcept nogil:
    cdef int n_bits = 1
    while (<Py_ssize_t>1 << n_bits) < SLOTS_PER_KEY * n_keys:
        n_bits += 1
    return n_bits


cdef void renumber_group(const RenumberingTaskData* tasks, Py_ssize_t group, HashSlot* slots) noexcept nogil:
    cdef Py_ssize_t start = tasks.starts[group], stop = tasks.starts[group + 1], position, row
    cdef int n_bits = count_hash_bits(min(stop - start, tasks.n_clusters))
    cdef uint64_t index_mask = (<uint64_t>1 << n_bits) - 1, index
    cdef int32_t n_codes = 0, cluster
    memset(slots, -1, (index_mask + 1) * sizeof(HashSlot))
    for position in range(start, stop):
        row = tasks.order[position] if tasks.order else position
        if tasks.active_mask and not tasks.active_mask[row]:
            continue
        cluster = tasks.clusters[row]
        index = (<uint64_t>cluster * HASH_MULTIPLIER) >> (64 - n_bits)
        while slots[index].cluster != cluster and slots[index].cluster >= 0:
            index = (index + 1) & index_mask
        if slots[index].cluster < 0:
            slots[index] = HashSlot(cluster, n_codes)
            n_codes += 1
        tasks.codes[row] = slots[index].code
    tasks.counts[group] = n_codes


cdef void run_renumbering_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const RenumberingTaskData* tasks = <const RenumberingTaskData*>task_data
    cdef Py_ssize_t group
    for group in range(task * tasks.n_groups // tasks.n_tasks, (task + 1) * tasks.n_groups // tasks.n_tasks):
        renumber_group(tasks, group, tasks.slots + worker * tasks.worker_slots)


cdef class GroupClusters:
    """`codes` has each row's cluster within its group, and `counts` each group's number of clusters.

    `clusters` must hold codes from 0 to `n_clusters` - 1. A cluster counts in a group if it has an active row there.
    """

    cdef readonly object codes, counts

    def __cinit__(self, Table table not None, GroupIndex group_index not None, clusters, Py_ssize_t n_clusters,
                  ExecutionContext context not None):
        cdef Py_ssize_t n_rows = table.view.n_rows, n_groups = group_index.n_groups, max_group_rows = 0, group
        if np.shape(clusters) != (n_rows,) or group_index.n_rows != n_rows or n_clusters > np.iinfo(np.int32).max:
            raise ValueError(f"expected clusters and group_index of {n_rows} rows, and n_clusters below 2**31; got "
                             f"shape {np.shape(clusters)}, {group_index.n_rows} rows and n_clusters={n_clusters}")
        clusters = np.ascontiguousarray(clusters, np.int32)
        self.codes, self.counts = np.zeros(n_rows, np.int32), np.zeros(n_groups, np.intp)
        cdef void* input_codes = get_pointer(clusters)
        cdef void* codes = get_pointer(self.codes)
        cdef void* counts = get_pointer(self.counts)
        mask = table.compute_active_mask() if table.view.drop_missing or table.view.weights.n_blocks else None
        cdef const char* active_mask = NULL
        if mask is not None:
            active_mask = <const char*>get_pointer(mask)
        for group in range(n_groups):
            max_group_rows = max(max_group_rows, group_index.starts[group + 1] - group_index.starts[group])
        cdef int n_workers = min(context.choose_worker_count(<double>WORK_PER_ROW * n_rows), max(n_groups, 1))
        cdef Py_ssize_t worker_slots = <Py_ssize_t>1 << count_hash_bits(min(max_group_rows, n_clusters))
        cdef Arena arena = Arena()
        cdef HashSlot* slots = <HashSlot*>arena.allocate(n_workers * worker_slots * sizeof(HashSlot))
        cdef RenumberingTaskData tasks = RenumberingTaskData(
            group_index.starts, group_index.order, <const int32_t*>input_codes, active_mask, n_groups, n_clusters,
            min(n_groups, TASKS_PER_WORKER * n_workers), worker_slots, slots, <int32_t*>codes, <Py_ssize_t*>counts,
        )
        with nogil:
            context.run_tasks(run_renumbering_task, &tasks, tasks.n_tasks, n_workers)
        context.check_status()
