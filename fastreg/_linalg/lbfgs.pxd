# The correction pairs and two-loop recursion of limited-memory BFGS.

from fastreg._engine.arena cimport Arena

cdef enum:
    MAX_CORRECTION_PAIRS = 8


cdef struct LbfgsHistory:
    Py_ssize_t vector_length  # padded
    int capacity, n_pairs, newest
    double* steps  # s, in a ring buffer
    double* gradient_changes  # y
    double curvature[MAX_CORRECTION_PAIRS]  # s'y of each pair
    double alpha[MAX_CORRECTION_PAIRS]  # set by the backward recursion for the forward one


cdef int allocate_lbfgs_history(LbfgsHistory* history, Py_ssize_t n_coefficients, int capacity,
                                Arena arena) except -1 nogil
cdef const double* store_correction_pair(LbfgsHistory* history, const double* step, const double* old_score,
                                         const double* new_score) noexcept nogil
cdef void apply_backward_recursion(LbfgsHistory* history, double* gradient) noexcept nogil
cdef void apply_forward_recursion(const LbfgsHistory* history, double* step) noexcept nogil
