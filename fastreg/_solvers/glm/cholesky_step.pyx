"""The Newton step from a Cholesky factorisation of the Hessian, for a smooth penalty or none."""

cimport cython
from libc.math cimport fabs, log

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport Penalty
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._linalg.cholesky cimport allocate_system_memory, apply_inverse, describe_system, factor_system, load_system
from fastreg._linalg.cholesky cimport get_inverse_factor as get_system_inverse_factor
from fastreg._simd.interface cimport Matrix, pad_length
from fastreg._simd.tolerances cimport GLM_ALIASING_ROUNDOFF_MULTIPLE, MAX_SAFE_SQUARE, MIN_SAFE_SQUARE
from fastreg._solvers.glm.step_solver cimport STEP_EXACT, Iterate, QuadraticModel, StepStatus

# Lower limits on a pivot, relative to the diagonal entries of the columns that it combines.
cdef extern from *:
    const double MIN_RELATIVE_PIVOT "1e-8"  # below this the standard errors have fewer than six correct digits
    const double MIN_PENALIZED_RELATIVE_PIVOT "1e-12"  # a penalised fit has no standard errors to protect
    const double MIN_FLOAT32_RELATIVE_PIVOT "1e-4"  # above this a float32 Hessian gives a step to at least three digits


cdef CholeskyStep create_cholesky_step(Py_ssize_t size, Arena arena):
    cdef CholeskyStep solver = CholeskyStep.__new__(CholeskyStep)
    solver.arena = arena
    solver.configure(size, arena)
    return solver


@cython.final
cdef class CholeskyStep(StepSolver):
    cdef int configure(self, Py_ssize_t size, Arena arena) except -1 nogil:
        self.size = size
        self.ld = pad_length(size)
        self.needs_hessian = True
        self.system = describe_system(size, 0, False, True)
        self.scratch = arena.allocate_zeros(2 * self.ld)
        return allocate_system_memory(&self.system, False, arena)

    cdef bint set_quadratic_model(self, const QuadraticModel* model, ExecutionContext context) noexcept nogil:
        cdef const Penalty* penalty = model.penalty
        cdef Matrix matrix = self.system.matrix, hessian = model.hessian
        cdef double min_relative_pivot = MIN_PENALIZED_RELATIVE_PIVOT if penalty.l2 else MIN_RELATIVE_PIVOT
        cdef double diagonal, shift, unshifted_diagonal
        cdef Py_ssize_t i, j
        if model.is_float32:
            min_relative_pivot = MIN_FLOAT32_RELATIVE_PIVOT
        load_system(&self.system, hessian)
        for i in range(self.size):
            if penalty.metric.data:
                for j in range(i + 1):
                    matrix.data[i * matrix.ld + j] += penalty.l2 * penalty.metric.data[i * penalty.metric.ld + j]
            elif i >= penalty.n_unpenalized:
                matrix.data[i * matrix.ld + i] += penalty.l2
            diagonal = fabs(matrix.data[i * matrix.ld + i])
            self.system.noise[i] = min_relative_pivot * diagonal + MIN_SAFE_SQUARE
            if model.roundoff and not penalty.l2:
                shift = model.shift[i]
                unshifted_diagonal = fabs(
                    diagonal + shift * (2 * hessian.data[i * hessian.ld] + shift * hessian.data[0])
                )
                self.system.noise[i] += (GLM_ALIASING_ROUNDOFF_MULTIPLE * model.roundoff[i]) ** 2 * unshifted_diagonal
            if model.excluded[i]:
                matrix.data[i * matrix.ld + i] = -1  # the factorisation drops a column with a negative pivot
        if not factor_system(&self.system, context):
            return False
        for i in range(self.size):
            if not (model.excluded[i] or 0 < self.system.pivot[i] < MAX_SAFE_SQUARE):
                return False
        return True

    cdef StepStatus solve_step(self, const Iterate* iterate, double* step) noexcept nogil:
        apply_inverse(&self.system, iterate.score, self.scratch, step)
        return STEP_EXACT

    cdef double compute_squared_norm(self, const double* score) noexcept nogil:
        apply_inverse(&self.system, score, self.scratch, self.scratch + self.ld)
        return simd.dot(self.scratch, self.scratch, self.ld)

    cdef double compute_log_determinant(self) noexcept nogil:
        cdef double total = 0
        cdef Py_ssize_t j
        for j in range(self.size):
            if self.system.pivot[j] > 0:
                total += log(self.system.pivot[j])
        return total

    cdef double compute_condition(self) noexcept nogil:
        cdef Matrix inverse_factor = get_system_inverse_factor(&self.system)
        cdef const double* row
        cdef double total = 0
        cdef Py_ssize_t i
        # With a penalty, noise[i] is MIN_PENALIZED_RELATIVE_PIVOT times the diagonal entry.
        for i in range(self.size):
            row = inverse_factor.data + i * inverse_factor.ld
            total += self.system.noise[i] * simd.dot(row, row, self.ld)
        return total / MIN_PENALIZED_RELATIVE_PIVOT

    cdef Matrix get_inverse_factor(self) noexcept nogil:
        return get_system_inverse_factor(&self.system)
