# Run a pass over a table in memory.

from fastreg._engine.reductions cimport PassRequest, SumsView, ThreadWorkspace
from fastreg._engine.arena cimport Arena
from fastreg._engine.partition cimport PassPartition
from fastreg._engine.row_source cimport RowSource
from fastreg._engine.table cimport Table
from fastreg._engine.tile cimport ChunkedArray, ColumnLayout, LoadOptions
from fastreg._simd.interface cimport RowSelection


cdef struct GrowableBuffer:
    double* data
    Py_ssize_t capacity, required  # in doubles


cdef class TableSource(RowSource):
    cdef readonly Table table
    cdef RowSelection rows  # the rows that a pass reads; batch solvers select one group or window at a time
    cdef Arena arena
    cdef ColumnLayout layout
    cdef ThreadWorkspace* workspaces
    cdef int n_workspaces
    cdef Py_ssize_t vector_capacity
    cdef bint has_transform_buffers
    cdef GrowableBuffer slots, block_sums, permuted, layout_factor
    cdef ChunkedArray clusters
    cdef Py_ssize_t n_clusters
    cdef PassRequest request
    cdef LoadOptions load_options
    cdef bint in_place
    cdef PassPartition partition
    cdef Py_ssize_t first_task
    cdef int configure(self) except -1 nogil
    cdef void select_rows(self, RowSelection rows) noexcept nogil
    cdef bint can_scatter(self, const PassRequest* request) noexcept nogil
    cdef bint can_read_in_place(self, const PassRequest* request) noexcept nogil
    cdef int set_layout(self, bint scatters) except -1 nogil
    cdef int allocate_workspaces(self, int n_workspaces, Py_ssize_t n_vectors,
                                 bint with_transform_buffers) except -1 nogil
    cdef bint prepare_pass(self, const PassRequest* request) noexcept nogil
    cdef bint has_workspaces(self, const PassRequest* request) noexcept nogil
    cdef bint switch_layout(self) noexcept with gil
    cdef int grow_buffers(self) except -1 nogil
    cdef void record_memory_error(self) noexcept with gil
    cdef object compute_cluster_scores(self, PassRequest* request, double* sums)
    cdef void run_tile(self, ThreadWorkspace* workspace, RowSelection rows, const SumsView* sums) noexcept nogil
    cdef void run_block(self, Py_ssize_t block, int worker, double* sums) noexcept nogil
    cdef void run_task(self, Py_ssize_t task, int worker) noexcept nogil
