"""A primal active-set method for the lasso, the elastic net and bounded least squares on a Gram matrix.

The active coefficients move within an orthant, where the objective is quadratic. The others are fixed.

1. Take the Newton step of the active coefficients. If one reaches zero or a bound first, stop there, remove it from
   the Cholesky factor and repeat (`minimize_active`).
2. Append the coefficients that violate the KKT conditions most, and return to 1. Finish if there is none.
3. If all of these depend linearly on the active columns, move the first along its null vector, which changes only the
   penalty, until it or an active coefficient reaches zero or a bound (`exchange_dependent`).

Unlike coordinate descent, it needs no more iterations on correlated columns. Ties go to the lower index.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_vector
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.active_set_interface cimport ROW_BLOCK
from fastreg._simd.interface cimport PAD, pad_length

import numpy as np

from fastreg._engine.cpu_dispatch import get_kernel_table

cdef enum:
    N_VECTORS = 17  # the arrays of an ActiveSet, other than the factor
    # Each round costs a product with the Gram matrix, so it appends n_active / APPEND_DIVISOR columns, and at least
    # MIN_APPENDED. With more, most would be removed again.
    MIN_APPENDED = 4
    APPEND_DIVISOR = 8
    MAX_REFINEMENTS = 2  # repeated steps with an unchanged active set; further ones only follow rounding error
    # Every round decreases the objective, so only rounding error could reach this many for each coefficient.
    MAX_ROUNDS_PER_COEFFICIENT = 100

cdef extern from *:
    # A smaller violation relative to the L1 strength is a tie, as between duplicate columns.
    const double TIE_TOLERANCE "1e-10"
    const double ROUNDING_MULTIPLE "4.0"  # of the unit roundoff of a sum's terms, as the bound on its rounding error
    # Below this pivot relative to its diagonal entry, a column counts as dependent on the active ones.
    const double MIN_RELATIVE_PIVOT "1e-11"
    # A pivot is at least the column's ridge term, which rounding does not hide above this fraction of the diagonal.
    const double MIN_RELATIVE_RIDGE "1e-14"
    const double MAX_NEGATIVE_CURVATURE "1e-12"  # relative to its terms; beyond this it is not rounding error


cdef ActiveSet create_active_set(Py_ssize_t capacity):
    cdef ActiveSet solver = ActiveSet.__new__(ActiveSet)
    solver.reserve(capacity)
    return solver


cdef void symmetrize(Matrix matrix, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
    """Copy rows `first` to `size` - 1 of the lower triangle to the upper triangle."""
    cdef Py_ssize_t first_row, i, j
    # PAD rows at a time, so that the writes fill whole cache lines.
    for first_row from first <= first_row < size by PAD:
        for j in range(min(first_row + <Py_ssize_t>PAD, size)):
            for i in range(max(first_row, j + 1), min(first_row + <Py_ssize_t>PAD, size)):
                matrix.data[j * matrix.ld + i] = matrix.data[i * matrix.ld + j]


@cython.final
cdef class ActiveSet:
    def __init__(self, Py_ssize_t capacity):
        self.reserve(capacity)

    cdef int reserve(self, Py_ssize_t capacity) except -1:
        """Make room for `capacity` coefficients. The state is kept, but the pointers to it change."""
        if self.arena is not None and capacity <= self.capacity:
            return 0
        cdef Arena arena = Arena()
        # An odd number of cache lines, so that the entries of a column fall into different cache sets.
        cdef Py_ssize_t ld = (pad_length(capacity) + PAD) | PAD, old_ld = self.factor.ld, i
        cdef double* vectors = arena.allocate_zeros(N_VECTORS * ld)
        # The factor is not initialised, so that the rows beyond the active set are never mapped.
        cdef Matrix factor = Matrix(arena.allocate_doubles((capacity + ROW_BLOCK) * ld), ld, 0)
        for i in range(N_VECTORS if self.capacity else 0):
            memcpy(vectors + i * ld, self.l1_factors + i * old_ld, self.capacity * sizeof(double))
        for i in range(self.n_active):
            memcpy(factor.data + i * ld, self.factor.data + i * old_ld, (self.n_active + PAD) * sizeof(double))
        self.l1_factors, self.l2_factors = vectors, vectors + ld
        self.lower, self.upper = vectors + 2 * ld, vectors + 3 * ld
        self.coef, self.score = vectors + 4 * ld, vectors + 5 * ld
        self.origin, self.origin_score = vectors + 6 * ld, vectors + 7 * ld
        self.norms, self.priorities, self.is_stalled = vectors + 8 * ld, vectors + 9 * ld, vectors + 10 * ld
        self.signs, self.residuals, self.direction = vectors + 11 * ld, vectors + 12 * ld, vectors + 13 * ld
        self.active, self.scratch_indices = <Py_ssize_t*>(vectors + 14 * ld), <Py_ssize_t*>(vectors + 15 * ld)
        self.scratch_values = vectors + 16 * ld
        for i in range(self.capacity, capacity):
            self.l1_factors[i] = self.l2_factors[i] = 1
            self.lower[i], self.upper[i] = -INFINITY, INFINITY
        self.arena, self.factor, self.capacity = arena, factor, capacity
        self.kernels = <const ActiveSetKernels*>PyCapsule_GetPointer(get_kernel_table("active_set_kernels"),
                                                                     "fastreg.active_set_kernels")
        return 0

    cdef void set_matrix(self, Matrix gram, Py_ssize_t size) noexcept nogil:
        """Borrow both triangles of `gram`, whose padding must be finite, and discard the factor."""
        self.size = self.n_active = 0
        self.extend_matrix(gram, size)

    cdef void extend_matrix(self, Matrix gram, Py_ssize_t size) noexcept nogil:
        """Borrow a matrix whose leading block is the previous one, and keep the factor. Call `set_origin` next."""
        cdef Py_ssize_t j
        for j in range(self.size, size):
            self.norms[j] = sqrt(fabs(gram.data[j * gram.ld + j]))
        self.gram, self.size = gram, size

    cdef void set_origin(self, const double* coef, const double* score) noexcept nogil:
        """Set minus the gradient of q at the feasible `coef`, which is NULL for zeros, and start from there."""
        cdef Py_ssize_t j
        for j in range(self.size):
            self.coef[j] = self.origin[j] = coef[j] if coef else 0
            self.score[j] = self.origin_score[j] = score[j]

    cdef bint solve(self, double l1, double l2, ExecutionContext context) noexcept nogil:
        """Minimise from `coef`. Return False if q is not convex, the iteration does not end or it is cancelled."""
        cdef Py_ssize_t n_violators, n_refinements = 0, first_violator, _round
        cdef bint is_active_optimal
        if l2 != self.l2:
            self.n_active = 0
        self.l1, self.l2 = l1, l2
        memset(self.is_stalled, 0, self.size * sizeof(double))
        self.update_score()
        self.activate_free_coefficients()
        for _round in range(MAX_ROUNDS_PER_COEFFICIENT * (self.size + 1)):
            if not self.minimize_active(context):
                return False
            self.update_score()
            is_active_optimal = self.compute_priorities()
            if not is_active_optimal and n_refinements < MAX_REFINEMENTS:
                n_refinements += 1
                continue
            n_refinements = 0
            n_violators = self.select_violators()
            if not n_violators:
                return True
            first_violator = self.active[self.n_active]
            if not (self.append_columns(n_violators) or self.exchange_dependent(first_violator)):
                return False
        return False

    cdef double find_min_relative_pivot(self) noexcept nogil:
        """After `solve`, the least pivot of a nonzero free coefficient over its diagonal entry; 0 if it has none."""
        cdef double smallest = 1
        cdef Py_ssize_t position, j
        for j in range(self.size):
            if self.coef[j] and self.priorities[j] >= 0 and self.is_free(j):
                return 0
        for position in range(self.n_active):
            smallest = min(smallest, self.factor.data[position * (self.factor.ld + 1)] ** 2
                           / self.get_diagonal(self.active[position]))
        return smallest

    cdef inline UpperFactor get_factor(self) noexcept nogil:
        return UpperFactor(self.factor, self.n_active)

    cdef inline double get_diagonal(self, Py_ssize_t j) noexcept nogil:
        return self.gram.data[j * self.gram.ld + j] + self.l2 * self.l2_factors[j]

    cdef inline double get_penalized_score(self, Py_ssize_t j) noexcept nogil:
        return self.score[j] - self.l2 * self.l2_factors[j] * self.coef[j]

    cdef inline double choose_sign(self, Py_ssize_t j) noexcept nogil:
        return 1 if (self.coef[j] or self.score[j]) > 0 else -1

    cdef inline bint is_free(self, Py_ssize_t j) noexcept nogil:
        """Whether the objective is differentiable in coefficient j, and no bound holds it."""
        return self.lower[j] < self.coef[j] < self.upper[j] and (self.coef[j] != 0 or self.l1 * self.l1_factors[j] == 0)

    cdef inline double get_breakpoint(self, Py_ssize_t j, double sign, double direction) noexcept nogil:
        """The value at which coefficient j leaves its orthant or its bounds."""
        if sign * direction < 0 and self.l1 * self.l1_factors[j] > 0:
            return 0
        return self.upper[j] if direction > 0 else self.lower[j]

    cdef void update_score(self) noexcept nogil:
        """Compute `score` from the origin, so that rounding errors do not accumulate along a path."""
        cdef Py_ssize_t n_changed = 0, j
        self.term_magnitude = 0
        for j in range(self.size):
            if self.coef[j] != self.origin[j]:
                self.scratch_indices[n_changed] = j
                self.scratch_values[n_changed] = self.coef[j] - self.origin[j]
                self.term_magnitude += self.norms[j] * max(fabs(self.coef[j]), fabs(self.origin[j]))
                n_changed += 1
        memcpy(self.score, self.origin_score, self.size * sizeof(double))
        self.kernels.subtract_rows(self.gram, self.scratch_indices, self.scratch_values, n_changed, self.score,
                                   self.size)
        memset(self.score + self.size, 0, (pad_length(self.size) - self.size) * sizeof(double))
        self.work += n_changed * self.size

    cdef void activate_free_coefficients(self) noexcept nogil:
        """Make the active set the free coefficients of a warm start, less those that are linearly dependent."""
        cdef Py_ssize_t n_columns = 0, position, j
        memset(self.priorities, 0, self.size * sizeof(double))
        for position in range(self.n_active - 1, -1, -1):
            j = self.active[position]
            if self.is_free(j):
                self.signs[position], self.priorities[j] = self.choose_sign(j), -1
            else:
                self.delete_column(position)
        for j in range(self.size):
            if self.priorities[j] == 0 and self.is_free(j):
                self.active[self.n_active + n_columns] = j
                n_columns += 1
        if n_columns:
            self.append_columns(n_columns)

    cdef bint compute_priorities(self) noexcept nogil:
        """Fill `priorities`, and return whether the active coefficients satisfy the KKT conditions."""
        cdef bint is_active_optimal = True
        cdef double threshold, violation, tolerance
        cdef Py_ssize_t position, j
        for j in range(self.size):
            threshold = self.l1 * self.l1_factors[j]
            violation = compute_violation(self.get_penalized_score(j), self.coef[j], threshold, self.lower[j],
                                          self.upper[j])
            self.priorities[j] = 0
            if violation > 0 and not self.is_stalled[j]:
                tolerance = TIE_TOLERANCE * threshold + ROUNDING_MULTIPLE * DBL_EPSILON * (
                    fabs(self.origin_score[j]) + self.norms[j] * self.term_magnitude
                )
                if violation > tolerance:
                    self.priorities[j] = violation / sqrt(fabs(self.get_diagonal(j)))
        for position in range(self.n_active):
            is_active_optimal &= self.priorities[self.active[position]] == 0
            self.priorities[self.active[position]] = -1
        return is_active_optimal

    cdef Py_ssize_t select_violators(self) noexcept nogil:
        """Write the worst violators after the end of `active`, in decreasing order, and return their number."""
        cdef Py_ssize_t* selected = self.active + self.n_active
        cdef Py_ssize_t limit = max(<Py_ssize_t>MIN_APPENDED, self.n_active // APPEND_DIVISOR), n_selected = 0, i, j
        for j in range(self.size):
            if self.priorities[j] > (self.priorities[selected[limit - 1]] if n_selected == limit else 0):
                n_selected = min(n_selected + 1, limit)
                i = n_selected - 1
                while i and self.priorities[selected[i - 1]] < self.priorities[j]:
                    selected[i] = selected[i - 1]
                    i -= 1
                selected[i] = j
        return n_selected

    cdef Py_ssize_t append_columns(self, Py_ssize_t n_columns) noexcept nogil:
        """Activate the independent ones of the `n_columns` indices after the end of `active`. Return their number."""
        cdef Py_ssize_t first = self.n_active, end = first + n_columns, ld = self.factor.ld, position, i, j
        cdef const double* gram_row
        cdef double ridge
        for i in range(end + ROW_BLOCK):
            memset(self.factor.data + i * ld + first, 0, (n_columns + PAD) * sizeof(double))
        for position in range(first, end):
            j = self.active[position]
            gram_row = self.gram.data + j * self.gram.ld
            for i in range(position):
                self.factor.data[i * ld + position] = gram_row[self.active[i]]
            self.factor.data[position * ld + position] = self.get_diagonal(j)
            self.scratch_values[position] = MIN_RELATIVE_PIVOT * fabs(self.get_diagonal(j))
            ridge = self.l2 * self.l2_factors[j]
            if ridge > MIN_RELATIVE_RIDGE * fabs(self.get_diagonal(j)):
                self.scratch_values[position] = min(self.scratch_values[position], ridge / 2)
            self.signs[position] = self.choose_sign(j)
        self.n_active = end
        self.kernels.extend_factor(self.get_factor(), first, self.scratch_values)
        self.work += <double>n_columns * end * end / 8
        for position in range(end - 1, first - 1, -1):
            if not self.factor.data[position * ld + position] > 0:
                self.delete_column(position)
        return self.n_active - first

    cdef void delete_column(self, Py_ssize_t position) noexcept nogil:
        cdef Py_ssize_t i
        self.kernels.delete_column(self.get_factor(), position)
        self.n_active -= 1
        for i in range(position, self.n_active):
            self.active[i], self.signs[i] = self.active[i + 1], self.signs[i + 1]
            self.residuals[i] = self.residuals[i + 1]

    cdef double find_step_length(self, double max_length) noexcept nogil:
        """Write each active coefficient's distance to its breakpoint to `scratch_values`, and return the least."""
        cdef double direction, length
        cdef Py_ssize_t position, j
        for position in range(self.n_active):
            j, direction, length = self.active[position], self.direction[position], INFINITY
            if direction:
                length = max((self.get_breakpoint(j, self.signs[position], direction) - self.coef[j]) / direction, 0.0)
            self.scratch_values[position] = length
            max_length = min(max_length, length)
        return max_length

    cdef void move_active(self, double length) noexcept nogil:
        """Move along `direction` after `find_step_length`, and deactivate the coefficients that reach a breakpoint."""
        cdef double breakpoint
        cdef Py_ssize_t position, j
        for position in range(self.n_active - 1, -1, -1):
            j = self.active[position]
            breakpoint = self.get_breakpoint(j, self.signs[position], self.direction[position])
            self.coef[j] += length * self.direction[position]
            # Rounding can carry a coefficient past a breakpoint that `length` does not reach.
            if self.scratch_values[position] <= length or (self.coef[j] - breakpoint) * self.direction[position] > 0:
                self.coef[j] = breakpoint
                self.delete_column(position)

    cdef bint minimize_active(self, ExecutionContext context) noexcept nogil:
        """Minimise over the active coefficients, given a current `score`. Return False if cancelled."""
        cdef double length = 0
        cdef Py_ssize_t position, j
        for position in range(self.n_active):
            j = self.active[position]
            self.residuals[position] = self.get_penalized_score(j) - self.signs[position] * self.l1 * self.l1_factors[j]
        while length < 1:
            memcpy(self.direction, self.residuals, self.n_active * sizeof(double))
            memset(self.direction + self.n_active, 0, PAD * sizeof(double))
            self.kernels.substitute_forward(self.get_factor(), self.direction)
            self.kernels.substitute_backward(self.get_factor(), self.direction)
            length = self.find_step_length(1)
            for position in range(self.n_active):
                self.residuals[position] *= 1 - length
            self.move_active(length)
            if context is not None and not context.poll_cancellation(0, self.work + self.n_active * self.n_active):
                return False
            self.work = 0
        return True

    cdef bint exchange_dependent(self, Py_ssize_t j) noexcept nogil:
        """Minimise along the vector that changes coefficient j and not the active scores. False if q is concave."""
        cdef double sign = self.choose_sign(j), magnitude = self.norms[j], length = INFINITY
        cdef double slope = self.get_penalized_score(j) - sign * self.l1 * self.l1_factors[j]
        cdef double direction = 1 if slope > 0 else -1, breakpoint = self.get_breakpoint(j, sign, direction)
        cdef Py_ssize_t position
        for position in range(self.n_active):
            self.direction[position] = -direction * self.gram.data[j * self.gram.ld + self.active[position]]
        memset(self.direction + self.n_active, 0, PAD * sizeof(double))
        self.kernels.substitute_forward(self.get_factor(), self.direction)
        cdef double curvature = self.get_diagonal(j) - simd.dot(self.direction, self.direction,
                                                                pad_length(self.n_active))
        self.kernels.substitute_backward(self.get_factor(), self.direction)

        # Along a null vector the slope of q is zero, so a violation that the penalty does not explain is noise.
        cdef double penalty_slope = -direction * (sign * self.l1 * self.l1_factors[j]
                                                  + self.l2 * self.l2_factors[j] * self.coef[j])
        cdef Py_ssize_t k
        for position in range(self.n_active):
            k = self.active[position]
            magnitude += self.norms[k] * fabs(self.direction[position])
            penalty_slope -= self.direction[position] * (self.signs[position] * self.l1 * self.l1_factors[k]
                                                         + self.l2 * self.l2_factors[k] * self.coef[k])
        if curvature < -MAX_NEGATIVE_CURVATURE * magnitude * magnitude:
            return False
        if curvature > ROUNDING_MULTIPLE * DBL_EPSILON * magnitude * magnitude:
            length = fabs(slope) / curvature
        elif not penalty_slope > fabs(slope) / 2:
            self.is_stalled[j] = True
            return True
        cdef double own_length = (breakpoint - self.coef[j]) * direction
        length = self.find_step_length(min(length, own_length))
        if length == INFINITY:
            self.is_stalled[j] = True
            return True
        cdef Py_ssize_t n_active = self.n_active
        self.coef[j] = breakpoint if length == own_length else self.coef[j] + length * direction
        self.move_active(length)
        self.update_score()
        if self.n_active < n_active and length < own_length:
            self.active[self.n_active] = j
            self.append_columns(1)
        return True

    def minimize(self, gram, score, double l1, double l2, l1_factors, l2_factors, lower, upper, start=None):
        """Return the minimiser for the symmetric `gram` and minus the gradient at zero, `score`."""
        cdef Arena arena = Arena()
        cdef Py_ssize_t size = len(score), n_bytes = size * sizeof(double)
        if np.shape(gram) != (size, size):
            raise ValueError(f"gram must have shape {(size, size)}, not {np.shape(gram)}")
        self.reserve(size)
        memcpy(self.l1_factors, arena.copy_vector(np.broadcast_to(l1_factors, size)), n_bytes)
        memcpy(self.l2_factors, arena.copy_vector(np.broadcast_to(l2_factors, size)), n_bytes)
        memcpy(self.lower, arena.copy_vector(np.broadcast_to(lower, size)), n_bytes)
        memcpy(self.upper, arena.copy_vector(np.broadcast_to(upper, size)), n_bytes)
        self.set_matrix(arena.copy_matrix(gram), size)
        self.set_origin(NULL, arena.copy_vector(score))
        if start is not None:
            memcpy(self.coef, arena.copy_vector(np.broadcast_to(start, size)), n_bytes)
        if not self.solve(l1, l2, None):
            raise ArithmeticError("the active-set method did not terminate")
        return export_vector(self.coef, size)
