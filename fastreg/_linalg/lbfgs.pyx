"""The two-loop recursion of limited-memory BFGS (Nocedal, 1980).

Between `apply_backward_recursion` and `apply_forward_recursion`, the caller applies its initial approximation of the
inverse Hessian.
"""

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport pad_length


cdef int allocate_lbfgs_history(LbfgsHistory* history, Py_ssize_t n_coefficients, int capacity,
                                Arena arena) except -1 nogil:
    history.vector_length = pad_length(n_coefficients)
    history.capacity = capacity
    history.n_pairs = history.newest = 0
    history.steps = arena.allocate_doubles(2 * capacity * history.vector_length)
    history.gradient_changes = history.steps + capacity * history.vector_length
    return 0


cdef const double* store_correction_pair(LbfgsHistory* history, const double* step, const double* old_score,
                                         const double* new_score) noexcept nogil:
    """Store s = step and y = old_score - new_score, and return y. If s'y is not positive, return NULL instead."""
    cdef Py_ssize_t n = history.vector_length, j
    cdef int slot = (history.newest + 1) % history.capacity
    cdef double curvature = 0
    for j in range(n):
        curvature += step[j] * (old_score[j] - new_score[j])
    if not curvature > 0:
        return NULL
    for j in range(n):
        history.steps[slot * n + j] = step[j]
        history.gradient_changes[slot * n + j] = old_score[j] - new_score[j]
    history.curvature[slot] = curvature
    history.newest = slot
    history.n_pairs = min(history.n_pairs + 1, history.capacity)
    return history.gradient_changes + slot * n


cdef void apply_backward_recursion(LbfgsHistory* history, double* gradient) noexcept nogil:
    cdef Py_ssize_t n = history.vector_length, j
    cdef int age, slot
    cdef double alpha
    for age in range(history.n_pairs):
        slot = (history.newest - age + history.capacity) % history.capacity
        alpha = simd.dot(history.steps + slot * n, gradient, n) / history.curvature[slot]
        history.alpha[slot] = alpha
        for j in range(n):
            gradient[j] -= alpha * history.gradient_changes[slot * n + j]


cdef void apply_forward_recursion(const LbfgsHistory* history, double* step) noexcept nogil:
    cdef Py_ssize_t n = history.vector_length, j
    cdef int age, slot
    cdef double beta, coefficient
    for age in range(history.n_pairs - 1, -1, -1):
        slot = (history.newest - age + history.capacity) % history.capacity
        beta = simd.dot(history.gradient_changes + slot * n, step, n) / history.curvature[slot]
        coefficient = history.alpha[slot] - beta
        for j in range(n):
            step[j] += coefficient * history.steps[slot * n + j]
