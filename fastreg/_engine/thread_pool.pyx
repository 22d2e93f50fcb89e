"""The process-wide thread pool, and the per-call context for scheduling tasks, polling signals and cancellation."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset

import os
from operator import index

from fastreg._utils.resource_limits import get_default_thread_count

cdef extern from "pythread.h" nogil:
    ctypedef void* PyThread_type_lock
    enum:
        WAIT_LOCK
        NOWAIT_LOCK
    PyThread_type_lock PyThread_allocate_lock()
    int PyThread_acquire_lock(PyThread_type_lock, int wait)
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)
    void PyThread_release_lock(PyThread_type_lock)
    unsigned long PyThread_start_new_thread(void (*)(void*) noexcept nogil, void*)

cdef extern from "<time.h>" nogil:
    cdef struct timespec:
        long tv_sec, tv_nsec
    int timespec_get(timespec*, int)
    int TIME_UTC

cdef enum:
    MAX_THREADS = 256
    WAIT_TIMEOUT_MICROSECONDS = 20_000  # between polls for signals, while the caller waits for a worker

# Work is measured in approximate CPU cycles.
cdef double WORK_PER_THREAD = 40_000
cdef double WORK_PER_CLOCK_READING = 1_000_000
cdef double POLL_INTERVAL_SECONDS = 0.05
# Waking a blocked thread takes about this long, so spinning for as long costs little and often avoids blocking.
cdef double SPIN_SECONDS = 0.0002


cdef struct TaskQueue:
    TaskFunction task
    void* task_data
    Py_ssize_t n_tasks, next_task
    PyThread_type_lock lock
    const bint* cancel_flag


cdef struct Worker:
    # A caller holds `reservation_lock` until its queue is finished. It releases `wake_lock`, and later either
    # reacquires it (the worker never woke) or waits for `done_lock`. Workers never call Python, so they also run during
    # interpreter shutdown.
    PyThread_type_lock reservation_lock, wake_lock, done_lock, queue_lock
    TaskQueue* queue
    int index


cdef Worker[MAX_THREADS] workers
cdef int n_started = 0
cdef PyThread_type_lock pool_lock


def _reset_pool():
    """Threads do not survive a fork, and their locks may be held."""
    global n_started, pool_lock
    n_started = 0
    memset(workers, 0, sizeof(workers))
    pool_lock = PyThread_allocate_lock()
    if not pool_lock:
        raise MemoryError("could not allocate a lock")


_reset_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


cdef double get_time_seconds() noexcept nogil:
    cdef timespec now
    timespec_get(&now, TIME_UTC)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef bint try_spin_acquire(PyThread_type_lock lock) noexcept nogil:
    if PyThread_acquire_lock(lock, NOWAIT_LOCK):
        return True
    cdef double start = get_time_seconds()
    while 0 <= get_time_seconds() - start < SPIN_SECONDS:
        if PyThread_acquire_lock(lock, NOWAIT_LOCK):
            return True
    return False


cdef void acquire_lock(PyThread_type_lock lock) noexcept nogil:
    if not try_spin_acquire(lock):
        PyThread_acquire_lock(lock, WAIT_LOCK)


cdef void drain_queue(TaskQueue* queue, int worker) noexcept nogil:
    cdef Py_ssize_t task
    while not queue.cancel_flag[0]:
        if queue.lock:
            acquire_lock(queue.lock)
        task = queue.next_task
        queue.next_task += 1
        if queue.lock:
            PyThread_release_lock(queue.lock)
        if task >= queue.n_tasks:
            return
        queue.task(queue.task_data, task, worker)


cdef void run_worker(void* argument) noexcept nogil:
    cdef Worker* worker = <Worker*>argument
    while True:
        acquire_lock(worker.wake_lock)
        drain_queue(worker.queue, worker.index)
        PyThread_release_lock(worker.done_lock)


cdef bint start_worker(Worker* worker) noexcept nogil:
    """A failed attempt keeps its locks, because every later call of `grow_pool` retries."""
    worker.reservation_lock = worker.reservation_lock or PyThread_allocate_lock()
    worker.wake_lock = worker.wake_lock or PyThread_allocate_lock()
    worker.done_lock = worker.done_lock or PyThread_allocate_lock()
    worker.queue_lock = worker.queue_lock or PyThread_allocate_lock()
    if not (worker.reservation_lock and worker.wake_lock and worker.done_lock and worker.queue_lock):
        return False
    PyThread_acquire_lock(worker.wake_lock, NOWAIT_LOCK)
    PyThread_acquire_lock(worker.done_lock, NOWAIT_LOCK)
    return <long>PyThread_start_new_thread(run_worker, worker) != -1


cdef int grow_pool(int n_required) noexcept nogil:
    """Return the pool size. If no more threads can be started, the calling threads run the tasks."""
    global n_started
    acquire_lock(pool_lock)
    while n_started < n_required and start_worker(&workers[n_started]):
        n_started += 1
    cdef int pool_size = n_started
    PyThread_release_lock(pool_lock)
    return pool_size


@cython.final
cdef class ExecutionContext:
    """The thread limit, cancellation flag and first error of one call.

    Code without the GIL does not raise. It returns after calling `record_error`, or when `run_tasks` or
    `poll_cancellation` returns False. The next caller that holds the GIL calls `check_status`.
    """

    def __cinit__(self, threads=None):
        self.cancel_flag = &self.is_canceled
        self.polls_signals = True
        if threads is not None:
            if isinstance(threads, bool) or not hasattr(threads, "__index__"):
                raise TypeError(f"threads must be an integer or None, not {threads!r}")
            if threads < 1:
                raise ValueError(f"threads must be at least 1, not {threads}")
            self.max_threads = min(index(threads), MAX_THREADS)

    cpdef ExecutionContext create_serial_context(self, int worker):
        """Return a single-threaded child context, for complete fits that run inside the tasks of `worker`."""
        cdef ExecutionContext child = ExecutionContext(1)
        child.parent = self
        child.cancel_flag = self.cancel_flag
        child.polls_signals = self.polls_signals and worker == 0
        return child

    cpdef check_status(self):
        if self.parent is not None:
            return self.parent.check_status()
        if self.is_canceled:
            try:
                raise self.error
            finally:
                # The traceback refers to this context, and that cycle would keep the call's memory alive.
                self.error = RuntimeError("this call has already failed")

    cdef void record_error(self, object error) noexcept:
        if self.parent is not None:
            self.parent.record_error(error)
            return
        # In a free-threaded build, two workers can fail at the same time.
        with cython.critical_section(self):
            if not self.is_canceled:
                self.error = error
                self.is_canceled = True

    # A function with a `with gil` block acquires the GIL on every call, whether or not it reaches the block. Code that
    # needs the GIL is therefore in separate functions.

    cdef void resolve_max_threads(self) noexcept with gil:
        try:
            self.max_threads = min(get_default_thread_count(), MAX_THREADS)
        except BaseException as error:
            self.max_threads = 1
            self.record_error(error)

    cdef void poll_signals(self) noexcept with gil:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            self.record_error(error)

    cdef int choose_worker_count(self, double work) noexcept nogil:
        if work < 2 * WORK_PER_THREAD:
            return 1
        if not self.max_threads:
            self.resolve_max_threads()
        return <int>min(<double>self.max_threads, work / WORK_PER_THREAD)

    cdef bint poll_cancellation(self, int worker, double work) noexcept nogil:
        """Report `work` cycles, and return False if cancelled. Only worker 0, the calling thread, polls signals."""
        cdef double now
        if worker == 0 and self.polls_signals:
            self.work_since_poll += work
            if self.work_since_poll > WORK_PER_CLOCK_READING:
                self.work_since_poll = 0
                now = get_time_seconds()
                if not self.last_poll_time:
                    self.last_poll_time = now
                elif not 0 <= now - self.last_poll_time < POLL_INTERVAL_SECONDS:
                    self.last_poll_time = now
                    self.poll_signals()
        return not self.cancel_flag[0]

    cdef bint run_tasks(self, TaskFunction task, void* task_data, Py_ssize_t n_tasks, int n_workers) noexcept nogil:
        """Call task(task_data, index, worker) for each index, with worker < n_workers. Return False if cancelled."""
        cdef TaskQueue queue = TaskQueue(task, task_data, n_tasks, 0, NULL, self.cancel_flag)
        cdef Worker* reserved[MAX_THREADS]
        cdef int n_required = <int>min(<Py_ssize_t>n_workers, n_tasks) - 1, n_reserved = 0, i
        for i in range(grow_pool(n_required) if n_required > 0 else 0):
            if n_reserved < n_required and PyThread_acquire_lock(workers[i].reservation_lock, NOWAIT_LOCK):
                reserved[n_reserved] = &workers[i]
                if not n_reserved:
                    queue.lock = workers[i].queue_lock
                n_reserved += 1
                workers[i].queue = &queue
                workers[i].index = n_reserved
                PyThread_release_lock(workers[i].wake_lock)
        drain_queue(&queue, 0)
        for i in range(n_reserved):
            if not PyThread_acquire_lock(reserved[i].wake_lock, NOWAIT_LOCK):
                self.wait_for_worker(reserved[i].done_lock)
        for i in range(n_reserved):
            PyThread_release_lock(reserved[i].reservation_lock)
        return not self.cancel_flag[0]

    cdef void wait_for_worker(self, void* done_lock) noexcept nogil:
        if not try_spin_acquire(done_lock):
            while not PyThread_acquire_lock_timed(done_lock, WAIT_TIMEOUT_MICROSECONDS, 0):
                self.poll_cancellation(0, 2 * WORK_PER_CLOCK_READING)
