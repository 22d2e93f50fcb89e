"""Calls every function from a new native thread while the calling thread keeps the GIL."""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_type_lock,
)

from fastreg.cython_api cimport (
    FAMILY_GAUSSIAN, FAMILY_POISSON, LINK_LOG, compute_gram, fit_glm, fit_least_squares, solve_cholesky,
)

cdef extern from "pythread.h":
    unsigned long PyThread_start_new_thread(void (*function)(void*) noexcept nogil, void* data)
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int is_interruptible)

cdef enum:
    TIMEOUT_MICROSECONDS = 20_000_000

cdef const double* X
cdef const double* y
cdef double* out
cdef Py_ssize_t n, p
cdef int[5] statuses
cdef PyThread_type_lock done = PyThread_allocate_lock()


cdef void run_calls(void* data) noexcept nogil:
    statuses[0] = compute_gram(X, n, p, p, 1, y, NULL, out + 2 * p, out + p)
    statuses[1] = solve_cholesky(out + 2 * p, p, out + p, out)
    statuses[2] = fit_glm(X, n, p, p, 1, y, NULL, NULL, FAMILY_POISSON, LINK_LOG, 0, out, NULL)
    statuses[3] = fit_glm(X, n, p, p, 1, y, NULL, NULL, FAMILY_GAUSSIAN, LINK_LOG, 0, out, NULL)
    statuses[4] = fit_least_squares(X, n, p, p, 1, y, NULL, out, NULL)
    PyThread_release_lock(done)


def call_while_holding_gil(features, outcomes, results):
    """Return the statuses, or None if the thread waited for the GIL. The arrays must outlive the thread."""
    global X, y, out, n, p
    X, y = <const double*><size_t>features.ctypes.data, <const double*><size_t>outcomes.ctypes.data
    out = <double*><size_t>results.ctypes.data
    n, p = features.shape
    PyThread_acquire_lock(done, WAIT_LOCK)
    PyThread_start_new_thread(run_calls, NULL)
    if not PyThread_acquire_lock_timed(done, TIMEOUT_MICROSECONDS, 0):
        return None
    PyThread_release_lock(done)
    return statuses
