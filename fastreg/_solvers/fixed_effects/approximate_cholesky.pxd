# The randomised approximate Cholesky factorisation of a graph Laplacian.

from libc.stdint cimport uint64_t

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.fixed_effects_interface cimport LaplacianFactor


cdef struct HalfEdge:
    # Entries 2 e and 2 e + 1 are the two directions of edge e. Both have weight 0 once either end is eliminated.
    double weight
    Py_ssize_t next
    int target


cdef struct Node:
    Py_ssize_t first_edge, degree
    int previous, next, bucket  # the list of the nodes of the same degree; `bucket` is -1 outside the queue
    int star_index  # the node's index in `star`, or -1


cdef struct Neighbor:
    double weight, remaining_weight  # the latter is the sum over the later neighbours
    int node


cdef class ApproximateCholesky:
    cdef LaplacianFactor factor
    cdef Arena arena
    cdef Node* nodes
    cdef HalfEdge* edges
    cdef Neighbor* star
    cdef int* bucket_heads
    cdef Py_ssize_t n_nodes, n_half_edges, edge_capacity, entry_capacity, star_size, min_bucket
    cdef uint64_t random_state
    cdef bint is_out_of_memory
    cdef void add_to_star(self, int node, double weight) noexcept nogil
    cdef double eliminate_star(self) noexcept nogil
    cdef void add_edge(self, int first, int second, double weight) noexcept nogil
    cdef void update_queue(self, int node, int bucket) noexcept nogil
    cdef void eliminate_node(self, int node, Py_ssize_t step) noexcept nogil
    cdef int factorize(self, ExecutionContext context) except -1
