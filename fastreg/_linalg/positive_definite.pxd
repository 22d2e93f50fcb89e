# The solution of a symmetric positive definite system.

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport StridedBlock

# Any other result of `solve_system` is the index of a pivot that is negative or at rounding level.
cdef enum:
    SOLUTION_FOUND = -2
    NOT_SYMMETRIC = -3  # or a value is not finite, or the context was cancelled


cdef Py_ssize_t solve_system(const StridedBlock* A, const StridedBlock* b, double* x, Arena arena,
                             ExecutionContext context) except -1 nogil
