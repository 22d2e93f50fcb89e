# The normal equations of the secondary effects, once the primary ones are eliminated.

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.fixed_effects_interface cimport FixedEffectKernels, GroupedRows, LaplacianFactor
from fastreg._solvers.fixed_effects.level_groups cimport LevelGroups


cdef struct GroupBlocks:
    # Block b has the groups from bounds[b] to bounds[b + 1].
    const Py_ssize_t* bounds
    Py_ssize_t n_blocks, n_rows


cdef class SchurComplement:
    cdef const FixedEffectKernels* kernels
    cdef ExecutionContext context
    cdef Arena arena
    cdef LevelGroups groups
    cdef GroupedRows rows, mover_rows
    cdef const int* stayers
    cdef double* mover_weights  # those of the rows, then the inverses of those of the groups
    cdef GroupBlocks all_blocks, mover_blocks, stayer_blocks
    cdef double* grouped_weights
    cdef const double* table_weights
    cdef const int* order
    cdef double* inverse_weights  # of the groups, then of the secondary levels
    cdef double* dense_edge_weights
    cdef double* dense_block_sums
    cdef double* dense_tiles
    cdef int n_workers
    cdef list factorizations
    cdef const LaplacianFactor** factors  # for each secondary factor, or NULL if its preconditioner is diagonal
    cdef Py_ssize_t* secondary_starts
    cdef bint is_fully_factorized
    cdef GroupBlocks split_groups(self, object row_ends, Py_ssize_t min_block_rows) except *
    cdef void gather_weights(self, Py_ssize_t block) noexcept nogil
    cdef int copy_mover_weights(self) except -1
    cdef void sum_dense_block(self, Py_ssize_t block, int worker) noexcept nogil
    cdef int build_dense_block(self) except -1
    cdef int factorize_laplacian(self, Py_ssize_t factor) except -1
    cdef int factorize_remaining(self) except -1
    cdef void add_dense_product(self, const double* x, double* out) noexcept nogil
    cdef void precondition(self, const double* residual, double* out) noexcept nogil
