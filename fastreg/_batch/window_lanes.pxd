# The solver of one thread for chunks of windows, one in each SIMD lane.

from fastreg._batch.prediction_records cimport RecordList
from fastreg._batch.result_buffer cimport BatchResultBuffer
from fastreg._batch.window_bounds cimport WindowConfig, WindowRange
from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout, Tile
from fastreg._simd.interface cimport PAD, LeastSquares, Matrix, WoodburyState


cdef struct WindowFactors:
    # For a window with decay: its effective sample size, the factor that makes its weights add up to that size, and
    # the weight of its newest row.
    double n_obs, weight_scale, newest_weight


cdef class ChunkSolver:
    cdef WindowConfig config
    cdef BatchResultBuffer results
    cdef RecordList records
    cdef ExecutionContext context
    cdef Arena arena
    cdef ColumnLayout layout
    cdef Tile tile
    cdef LeastSquares problem
    cdef WoodburyState woodbury
    cdef Py_ssize_t n_columns, lanes, n_lanes_used
    cdef Py_ssize_t max_leaving_rows
    # For the queued chunks: the steps of each lane, and the most slots of `leaving` that any lane fills.
    cdef Py_ssize_t lane_steps[PAD]
    cdef Py_ssize_t n_leaving_slots
    # For each step and lane: the row of its window or -1, its first slot of `leaving`, and with decay its factors.
    cdef Py_ssize_t* window_rows
    cdef Py_ssize_t* first_slots
    cdef WindowFactors* lane_factors
    cdef double lane_n_obs[PAD]
    cdef WindowFactors* run_factors  # for each window of the current run, or NULL without decay
    cdef double base_epsilon, rounding_growth  # their product is the relative error of the current run's sums
    cdef bint use_double_double, has_frequency_weights, has_pending, has_underflow, may_have_invalid_value
    cdef double* shift
    cdef double* roundoff
    cdef double* lane_shifts
    cdef double* entering
    cdef double* leaving
    cdef double* matrices
    cdef int allocate_buffers(self, WindowConfig config) except -1
    cdef Matrix get_matrix(self, Py_ssize_t index) noexcept nogil
    cdef Matrix get_row(self, double* rows, Py_ssize_t step) noexcept nogil
    cdef void clear_lanes(self) noexcept nogil
    cdef void load_rows(self, double* rows, Py_ssize_t start, Py_ssize_t stop, const Py_ssize_t* slots) noexcept nogil
    cdef void assign_steps(self, WindowRange chunk, Py_ssize_t run_start) noexcept nogil
    cdef void enqueue_chunk(self, WindowRange chunk, Py_ssize_t run_start, double* shared_sums) noexcept nogil
    cdef void fit_queued_chunks(self) noexcept nogil
    cdef void solve_chunks_by_woodbury(self, Py_ssize_t n_steps) noexcept nogil
    cdef void solve_chunks_directly(self, Py_ssize_t n_steps) noexcept nogil
    cdef Matrix select_suffixes(self, Py_ssize_t step) noexcept nogil
    cdef void normalize_weights(self, Py_ssize_t step) noexcept nogil
    cdef bint is_in_safe_range(self, Matrix gram, Py_ssize_t lane) noexcept nogil
    cdef void record_woodbury_centers(self, Py_ssize_t row, Py_ssize_t step, Py_ssize_t lane) noexcept nogil
    cdef void record_windows(self, Py_ssize_t step, const double* n_rows) noexcept nogil
