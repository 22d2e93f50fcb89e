# Zero a Cholesky system in parallel tasks, since the page faults of a wide one would otherwise delay Ctrl-C.

from libc.string cimport memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._linalg.cholesky cimport count_system_rows
from fastreg._simd.interface cimport CholeskySystem

cdef enum:
    FILL_TASK_DOUBLES = 1 << 18  # one huge page


cdef struct ZeroFill:
    double* data
    Py_ssize_t n_values
    void* context


cdef inline void fill_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const ZeroFill* fill = <const ZeroFill*>task_data
    cdef Py_ssize_t start = task * FILL_TASK_DOUBLES
    memset(fill.data + start, 0, min(<Py_ssize_t>FILL_TASK_DOUBLES, fill.n_values - start) * sizeof(double))
    (<ExecutionContext>fill.context).poll_cancellation(worker, FILL_TASK_DOUBLES)


cdef inline bint clear_system(const CholeskySystem* system, ExecutionContext context) noexcept nogil:
    """Return False if `context` was cancelled."""
    cdef Py_ssize_t n_values = system.matrix.low_offset + count_system_rows(system) * system.matrix.ld
    cdef ZeroFill fill = ZeroFill(system.matrix.data, n_values * (simd.lanes if system.is_batch else 1), <void*>context)
    if fill.n_values <= FILL_TASK_DOUBLES or system.is_batch:
        memset(fill.data, 0, fill.n_values * sizeof(double))
        return True
    return context.run_tasks(fill_task, &fill, (fill.n_values + FILL_TASK_DOUBLES - 1) // FILL_TASK_DOUBLES,
                             context.choose_worker_count(fill.n_values))
