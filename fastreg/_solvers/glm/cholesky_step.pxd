# The Newton step from a Cholesky factorisation of the Hessian.

from fastreg._engine.arena cimport Arena
from fastreg._simd.interface cimport CholeskySystem
from fastreg._solvers.glm.step_solver cimport StepSolver


cdef class CholeskyStep(StepSolver):
    cdef Arena arena
    cdef CholeskySystem system
    cdef double* scratch
    cdef int configure(self, Py_ssize_t size, Arena arena) except -1 nogil


cdef CholeskyStep create_cholesky_step(Py_ssize_t size, Arena arena)
