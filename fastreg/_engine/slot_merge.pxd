# Merge the partial sums of a round of tasks into the total. Threads share ranges of the sums, and each range adds its
# slots in index order, so the result is bitwise independent of the thread count.

from libc.string cimport memset

from fastreg._engine.partition cimport PassPartition
from fastreg._engine.reductions cimport count_maxima
from fastreg._engine.row_source cimport merge_sums
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.cpu_dispatch cimport simd

cdef enum:
    MERGE_RANGE_LENGTH = 1 << 12  # both parts of a range of the total stay in L2 while the slots are added
    MERGE_WORK_PER_SUM = 2  # cycles


cdef struct SlotMerge:
    const PassPartition* partition
    const double* slots
    Py_ssize_t n_slots
    double* total
    bint is_first_round  # `total` is uninitialised


cdef inline void merge_slot_range(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    cdef const SlotMerge* merge = <const SlotMerge*>task_data
    cdef Py_ssize_t sums_size = merge.partition.sums_size, slot_length = merge.partition.slot_length, i
    cdef Py_ssize_t start = count_maxima(merge.partition.ld) + index * MERGE_RANGE_LENGTH
    cdef Py_ssize_t length = min(<Py_ssize_t>MERGE_RANGE_LENGTH, sums_size - start)
    cdef double* total = merge.total + start
    cdef const double* slot
    if merge.is_first_round:
        memset(total, 0, length * sizeof(double))
        memset(total + sums_size, 0, length * sizeof(double))
    for i in range(merge.n_slots):
        slot = merge.slots + i * slot_length + start
        simd.add_double_double(total, total + sums_size, slot, slot + sums_size if slot_length > sums_size else NULL,
                               length)


cdef inline bint merge_slots(SlotMerge merge, ExecutionContext context) noexcept nogil:
    """Return False if cancelled."""
    cdef const PassPartition* partition = merge.partition
    cdef Py_ssize_t n_maxima = count_maxima(partition.ld), n_sums = partition.sums_size - n_maxima, i
    if merge.is_first_round:
        memset(merge.total, 0, n_maxima * sizeof(double))
        memset(merge.total + partition.sums_size, 0, n_maxima * sizeof(double))
    for i in range(merge.n_slots):
        merge_sums(merge.total, merge.slots + i * partition.slot_length, NULL, partition.ld, n_maxima)
    cdef int n_workers = context.choose_worker_count(<double>MERGE_WORK_PER_SUM * merge.n_slots * n_sums)
    return context.run_tasks(merge_slot_range, &merge, (n_sums + MERGE_RANGE_LENGTH - 1) // MERGE_RANGE_LENGTH,
                             min(n_workers, partition.n_workers))
