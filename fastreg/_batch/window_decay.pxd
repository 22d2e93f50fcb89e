# Exponentially weighted windows: the runs and weights that all threads share, and the solver of one thread.

from fastreg._batch.window_bounds cimport WindowBounds, WindowRange
from fastreg._batch.window_solver cimport RollingWindowSolver
from fastreg._engine.arena cimport Arena
from fastreg._engine.table cimport Table
from fastreg._simd.interface cimport Matrix


cdef struct History:
    # The rows of a group before one run, with that run's shift and weights.
    double* sums  # in the layout of a pass, in double-double
    double* shift
    double* error_squares  # each column's squares about the shifts at which they were summed, which scale the rounding
    double* counts  # the sums of f g and of f g^2, for the growth factors g and the frequencies f


cdef class DecaySchedule:
    cdef WindowBounds bounds
    cdef Arena arena
    cdef Table unweighted_table, table  # the weights of `table` include the growth factors
    cdef const char* active_mask  # NULL if every row is active
    cdef WindowRange* runs  # followed by a sentinel that starts after the last
    cdef Py_ssize_t* references  # for each run, the last active position up to its start, or else its start
    cdef Py_ssize_t n_runs, max_run_windows
    cdef double* growth  # by row, like `weights`
    cdef double* weights
    cdef bint is_active(self, Py_ssize_t position) noexcept nogil
    cdef Py_ssize_t partition_into_runs(self) noexcept nogil
    cdef void compute_weights(self, Py_ssize_t run_index) noexcept nogil
    cdef double count_halflives(self, Py_ssize_t first_run, Py_ssize_t last_run) noexcept nogil


cdef class DecayedWindowSolver:
    cdef DecaySchedule schedule
    cdef RollingWindowSolver solver
    cdef Py_ssize_t ld, sums_length, history_length
    cdef double* history
    cdef double* scratch
    cdef History view_history(self, double* values) noexcept nogil
    cdef Matrix view_gram(self, History history) noexcept nogil
    cdef void find_shift(self, Py_ssize_t run_index) noexcept nogil
    cdef void change_shift(self, History history, const double* shift) noexcept nogil
    cdef void apply_decay(self, History history, double n_halflives) noexcept nogil
    cdef void count_rows(self, History history, WindowRange run, bint writes_factors) noexcept nogil
    cdef void absorb_run(self, History history, Py_ssize_t run_index) noexcept nogil
    cdef void sum_history(self, Py_ssize_t first_run, Py_ssize_t stop_run, double* output) noexcept nogil
    cdef void merge_history(self, const double* earlier, double n_halflives, double* later) noexcept nogil
    cdef void fit_run(self, History history, WindowRange run) noexcept nogil
    cdef void fit_runs(self, Py_ssize_t first_run, Py_ssize_t stop_run, const double* first_history) noexcept nogil
