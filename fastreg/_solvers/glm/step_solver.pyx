"""The base class of the solvers for one Newton step. H is the penalised Hessian of the latest quadratic model."""

from libc.math cimport INFINITY


cdef class StepSolver:
    """A subclass implements `solve_step`, and the last four methods only if it factorises H."""

    cdef bint set_quadratic_model(self, const QuadraticModel* model, ExecutionContext context) noexcept nogil:
        """Set a new Hessian. Return False if it is not numerically positive definite."""
        return True

    cdef StepStatus solve_step(self, const Iterate* iterate, double* step) noexcept nogil:
        """Write the step from `iterate`. The model may come from an earlier iterate."""
        return STEP_FAILED

    cdef double compute_squared_norm(self, const double* score) noexcept nogil:
        """score' H^-1 score."""
        return 0

    cdef double compute_log_determinant(self) noexcept nogil:
        """log det H, without the excluded coefficients."""
        return 0

    cdef double compute_condition(self) noexcept nogil:
        """For a penalised model, the trace of the inverse of H after scaling H to a unit diagonal."""
        return INFINITY

    cdef Matrix get_inverse_factor(self) noexcept nogil:
        """The upper triangular U with H^-1 = U U'."""
        return Matrix(NULL, 0, 0)
