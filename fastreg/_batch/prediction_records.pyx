"""Record what predictions need from the fits that are aliased, separated or far from the origin."""

cimport cython
from libc.math cimport ldexp, sqrt
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.batch_predictor cimport DEPENDENCY, DEPENDENCY_ROUNDOFF, DIRECTION, FINITE_PARAMS, RECORD_HEADER
from fastreg._engine.cpu_dispatch cimport simd

import numpy as np

from fastreg._solvers.least_squares.driver import MIN_DEPENDENCY_TOLERANCE

cdef double C_MIN_DEPENDENCY_TOLERANCE = MIN_DEPENDENCY_TOLERANCE


cdef inline double hash_to_fraction(uint64_t index) noexcept nogil:
    """Return a number in [0.5, 1) from the first rounds of SplitMix64."""
    index = (index + 1) * 0x9E3779B97F4A7C15ULL
    index = (index ^ (index >> 30)) * 0xBF58476D1CE4E5B9ULL
    return 0.5 + ldexp(<double>(index >> 12), -53)


@cython.final
cdef class RecordList:
    def __cinit__(self, Py_ssize_t width):
        self.n_columns = 1 + width
        self.scratch = <double*>malloc((RECORD_HEADER + 2 * self.n_columns) * sizeof(double))
        if not self.scratch:
            raise MemoryError()

    def __dealloc__(self):
        free(self.data)
        free(self.scratch)

    cdef double* append(self, Py_ssize_t fit_index, int kind) noexcept nogil:
        """Return the zeroed vector of a new record."""
        cdef Py_ssize_t length = RECORD_HEADER + self.n_columns
        cdef double* record = self.scratch + self.n_columns
        cdef double* grown
        if self.n_records == self.capacity:
            grown = <double*>realloc(self.data, (2 * self.capacity + 1) * length * sizeof(double))
            self.is_out_of_memory |= grown == NULL
            if grown:
                self.data, self.capacity = grown, 2 * self.capacity + 1
        if self.n_records < self.capacity:
            record = self.data + self.n_records * length
            self.n_records += 1
        memset(record, 0, length * sizeof(double))
        record[0], record[1] = fit_index, kind
        return record + RECORD_HEADER

    cdef void add_center(self, Py_ssize_t fit_index, Py_ssize_t target, StridedVector shift,
                         double center) noexcept nogil:
        cdef double* vector = self.append(fit_index, target)
        cdef Py_ssize_t j
        vector[0] = center
        for j in range(1, self.n_columns):
            vector[j] = shift.data[j * shift.stride]

    cdef void add_center_if_needed(self, Py_ssize_t fit_index, Py_ssize_t target, StridedVector params,
                                   StridedVector shift, double center) noexcept nogil:
        if needs_center(params, shift, self.n_columns, center):
            self.add_center(fit_index, target, shift, center)

    cdef void add_unshifted(self, Py_ssize_t fit_index, int kind, const double* vector,
                            const double* shift) noexcept nogil:
        """Append a `vector` of the shifted columns."""
        cdef double* unshifted = self.append(fit_index, kind)
        cdef Py_ssize_t j
        memcpy(unshifted, vector, self.n_columns * sizeof(double))
        for j in range(1, self.n_columns):
            unshifted[0] -= shift[j] * vector[j]

    cdef void combine_dependency(self, double* total, const double* vector, StridedVector shift, double tolerance,
                                 Py_ssize_t index, Py_ssize_t n_dependencies) noexcept nogil:
        """Add a dependency of the shifted columns, which rows satisfy to within `tolerance`.

        One combination with pseudorandom factors takes the memory of one vector, however many columns are aliased.
        Violations are many orders of magnitude above the tolerance, so they practically never cancel to within it.
        """
        cdef double constant = vector[0], term
        cdef Py_ssize_t j
        for j in range(1, self.n_columns):
            term = vector[j] * shift.data[j * shift.stride]
            constant -= term
            tolerance += DEPENDENCY_ROUNDOFF * fabs(term)
        cdef double scale = hash_to_fraction(index) / n_dependencies / max(tolerance, C_MIN_DEPENDENCY_TOLERANCE)
        total[0] += scale * constant
        for j in range(1, self.n_columns):
            total[j] += scale * vector[j]

    cdef void add_dependencies(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                               double n_rows) noexcept nogil:
        """The tolerances are those of `read_aliasing` in _solvers/least_squares/driver.py."""
        cdef Py_ssize_t lanes = simd.lanes if problem.system.is_batch else 1, j, k
        cdef Py_ssize_t n_dependencies = self.n_columns - (not problem.intercept) - <Py_ssize_t>problem.rank[lane]
        if n_dependencies <= 0:
            return
        cdef double* total = self.append(fit_index, DEPENDENCY)
        cdef double* vector = self.scratch
        cdef const double* row
        cdef double square
        memset(vector, 0, self.n_columns * sizeof(double))
        for j in range(1, self.n_columns):
            if problem.system.pivot[j * lanes + lane]:
                continue
            row, square = problem.system.matrix.data + j * problem.system.matrix.ld * lanes + lane, 0
            for k in range(j + 1):
                vector[k] = row[k * lanes] if k < j else 1
                square += vector[k] * problem.system.noise[k * lanes + lane] * vector[k]
            self.combine_dependency(total, vector, StridedVector(problem.shift + lane, lanes),
                                    2 * sqrt(square * n_rows / problem.gram.data[lane]), j, n_dependencies)

    cdef void add_least_squares(self, Py_ssize_t fit_index, const LeastSquares* problem, Py_ssize_t lane,
                                double n_rows) noexcept nogil:
        cdef Py_ssize_t lanes = simd.lanes if problem.system.is_batch else 1, n_targets = problem.system.n_rhs, target
        cdef StridedVector shift = StridedVector(problem.shift + lane, lanes)
        cdef double center
        for target in range(n_targets):
            center = problem.centered_intercept[target * lanes + lane] + shift.data[(self.n_columns + target) * lanes]
            self.add_center_if_needed(fit_index, target,
                                      StridedVector(problem.params + target * lanes + lane, n_targets * lanes), shift,
                                      center)
        if problem.rank[lane] < self.n_columns - (not problem.intercept):
            self.add_dependencies(fit_index, problem, lane, n_rows)

    def add_solution(self, Py_ssize_t fit_index, solution):
        """Append the records of a fit by the single-fit solvers."""
        cdef const double[::1] shift = np.ascontiguousarray(solution.shift), vector
        cdef StridedVector strided_shift = StridedVector(&shift[0], 1)
        cdef double* total
        coefficients, directions = solution.get_shifted_coefficients(True), solution.get_separating_directions()
        if coefficients.shape[1] != self.n_columns:
            raise ValueError(f"expected a solution with {self.n_columns} columns, got {coefficients.shape[1]}")
        for target, vector in enumerate(coefficients):
            if len(directions):
                self.add_unshifted(fit_index, FINITE_PARAMS, &vector[0], &shift[0])
            self.add_center_if_needed(fit_index, target, StridedVector(&vector[0], 1), strided_shift, vector[0])
        for vector in np.ascontiguousarray(directions):
            self.add_unshifted(fit_index, DIRECTION, &vector[0], &shift[0])
        if solution.degeneracy is not None and len(solution.degeneracy.dependencies):
            total = self.append(fit_index, DEPENDENCY)
            dependencies = np.ascontiguousarray(solution.degeneracy.dependencies)
            for index, vector in enumerate(dependencies):
                self.combine_dependency(total, &vector[0], strided_shift, 1, index, len(dependencies))

    def add_block(self, const double[:, ::1] records, Py_ssize_t first_target):
        """Append the `records` of a block of targets. Only the first block gives the dependencies, which all share."""
        cdef Py_ssize_t i
        cdef int kind
        if records.shape[1] != RECORD_HEADER + self.n_columns:
            raise ValueError(f"expected records of length {RECORD_HEADER + self.n_columns}, got {records.shape[1]}")
        for i in range(records.shape[0]):
            kind = <int>records[i, 1]
            if kind >= 0 or not first_target:
                memcpy(self.append(<Py_ssize_t>records[i, 0], kind + first_target), &records[i, RECORD_HEADER],
                       self.n_columns * sizeof(double))

    def export_records(self):
        """Move the records into an array."""
        if self.is_out_of_memory:
            raise MemoryError("there is not enough memory for the dependencies of the aliased fits")
        records = np.empty((self.n_records, RECORD_HEADER + self.n_columns))
        if self.n_records:
            memcpy(get_pointer(records), self.data, records.nbytes)
        free(self.data)
        self.data, self.n_records, self.capacity = NULL, 0, 0
        return records
