# The per-call context for running tasks on the thread pool.

ctypedef void (*TaskFunction)(void* task_data, Py_ssize_t index, int worker) noexcept nogil


cdef class ExecutionContext:
    cdef ExecutionContext parent
    cdef object error
    cdef int max_threads
    cdef bint polls_signals, is_canceled
    cdef bint* cancel_flag
    cdef char[64] padding  # prevents false sharing between the fields above, which workers read, and those below
    cdef double work_since_poll, last_poll_time
    cdef void resolve_max_threads(self) noexcept with gil
    cdef void poll_signals(self) noexcept with gil
    cdef int choose_worker_count(self, double work) noexcept nogil
    cdef bint run_tasks(self, TaskFunction task, void* task_data, Py_ssize_t n_tasks, int n_workers) noexcept nogil
    cdef bint poll_cancellation(self, int worker, double work) noexcept nogil
    cdef void wait_for_worker(self, void* done_lock) noexcept nogil
    cdef void record_error(self, object error) noexcept
    cpdef ExecutionContext create_serial_context(self, int worker)
    cpdef check_status(self)
