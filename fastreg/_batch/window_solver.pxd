# The rolling least squares solver of one thread.

from fastreg._batch.window_bounds cimport WindowConfig, WindowRange
from fastreg._batch.window_lanes cimport ChunkSolver
from fastreg._engine.arena cimport Arena
from fastreg._engine.reductions cimport PassRequest
from fastreg._engine.table_source cimport TableSource


cdef class RollingWindowSolver:
    cdef WindowConfig config
    cdef ChunkSolver chunks
    cdef TableSource source
    cdef Arena arena
    cdef PassRequest request
    cdef Py_ssize_t n_columns, max_run_chunks
    cdef Py_ssize_t* chunk_starts
    cdef double* sums
    cdef int allocate_buffers(self, WindowConfig config) except -1
    cdef void set_precision(self, bint use_double_double) noexcept nogil
    cdef void start_task(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef void fit_runs(self, const WindowRange* runs, Py_ssize_t n_runs) noexcept nogil
    cdef void measure_columns(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef bint has_pending_window(self, WindowRange window_range) noexcept nogil
    cdef void accumulate_rows(self, double* total, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef void find_shift(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef void fit_run(self, WindowRange run) noexcept nogil
    cdef Py_ssize_t fit_chunks(self, WindowRange run, const double* earlier_sums) noexcept nogil
