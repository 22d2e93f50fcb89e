"""Active-set solvers for the models of a path that are in progress, which run in parallel."""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memcpy

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport Matrix, pad_length
from fastreg._solvers.elastic_net.active_set cimport ActiveSet, create_active_set
from fastreg._solvers.path.kkt_test cimport KktTest

import numpy as np

cdef enum:
    SOLVE_WORK_PER_ENTRY = 2  # cycles for each entry of the matrix


cdef struct Slot:
    void* solver
    Matrix matrix
    # Unless `first` is NULL, the next solve sets `matrix` to first + fraction * (second - first).
    const double* first
    const double* second
    double fraction


cdef void solve_task(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    (<QuadraticBatch>task_data).solve_slot(index, worker)


@cython.final
cdef class QuadraticBatch:
    cdef ExecutionContext context
    cdef Arena arena
    cdef list solvers, kkt_tests, pending_matrices
    cdef Slot* slots
    cdef Py_ssize_t size
    # The arguments of the current call.
    cdef const Py_ssize_t[::1] indices
    cdef const double[::1] l1, l2
    cdef double[:, ::1] coef, scores
    cdef bint sets_origin

    def __cinit__(self, Py_ssize_t n_slots, Py_ssize_t size, ExecutionContext context not None):
        self.context, self.arena, self.size = context, Arena(), size
        self.slots = <Slot*>self.arena.allocate(n_slots * sizeof(Slot))
        self.solvers, self.kkt_tests = [None] * n_slots, [None] * n_slots
        self.pending_matrices = []

    def set_penalty(self, Py_ssize_t index, KktTest kkt_test not None):
        cdef ActiveSet solver = create_active_set(self.size)
        cdef Py_ssize_t n_bytes = self.size * sizeof(double)
        self.check_index(index, False)
        if kkt_test.size != self.size:
            raise ValueError(f"expected a penalty of {self.size} coefficients, not {kkt_test.size}")
        memcpy(solver.l1_factors, kkt_test.l1_factors, n_bytes)
        memcpy(solver.l2_factors, kkt_test.l2_factors, n_bytes)
        memcpy(solver.lower, kkt_test.lower, n_bytes)
        memcpy(solver.upper, kkt_test.upper, n_bytes)
        self.solvers[index], self.kkt_tests[index] = solver, kkt_test
        self.slots[index] = Slot(<void*>solver, Matrix(NULL, pad_length(self.size), 0), NULL, NULL, 0)

    def set_matrix(self, Py_ssize_t index, first, second, double fraction):
        self.check_index(index, True)
        cdef Slot* slot = &self.slots[index]
        if not first.shape == second.shape == (self.size, self.size) or not first.dtype == second.dtype == np.float64:
            raise ValueError(f"expected float64 matrices of size {self.size}, not {first.shape} and {second.shape}")
        if not slot.matrix.data:
            slot.matrix.data = self.arena.allocate_zeros(self.size * slot.matrix.ld)
        slot.first, slot.second, slot.fraction = get_pointer(first), get_pointer(second), fraction
        self.pending_matrices.append((first, second))

    cdef int check_index(self, Py_ssize_t index, bint needs_penalty) except -1:
        if not 0 <= index < len(self.solvers) or (needs_penalty and self.solvers[index] is None):
            raise IndexError(f"slot {index} of {len(self.solvers)} does not exist, or has no penalty")
        return 0

    cdef int read_arguments(self, indices, l1, l2, coef, scores) except -1:
        self.indices, self.l1, self.l2, self.coef, self.scores = indices, l1, l2, coef, scores
        if not (len(indices) == len(l1) == len(l2) and coef.shape == scores.shape == (len(indices), self.size)):
            raise ValueError(f"expected l1, l2, coef and scores for {len(indices)} slots of size {self.size}")
        cdef Py_ssize_t i
        for i in range(len(indices)):
            self.check_index(self.indices[i], True)
            if not self.slots[self.indices[i]].matrix.data:
                raise ValueError(f"slot {self.indices[i]} has no matrix")
        return 0

    def solve(self, indices, l1, l2, origins=None, origin_scores=None):
        self.sets_origin = origins is not None
        coef = np.array(origins, order="C") if self.sets_origin else np.empty((len(indices), self.size))
        scores = np.array(origin_scores, order="C") if self.sets_origin else np.empty_like(coef)
        self.read_arguments(indices, l1, l2, coef, scores)
        cdef Py_ssize_t n_tasks = len(indices), i
        cdef int n_workers = self.context.choose_worker_count(SOLVE_WORK_PER_ENTRY * n_tasks * self.size * self.size)
        with nogil:
            self.context.run_tasks(solve_task, <void*>self, n_tasks, n_workers)
        self.context.check_status()
        if not any([self.slots[i].first != NULL for i in range(len(self.solvers)) if self.solvers[i] is not None]):
            self.pending_matrices.clear()
        return coef, scores

    cdef void solve_slot(self, Py_ssize_t i, int worker) noexcept nogil:
        cdef Slot* slot = &self.slots[self.indices[i]]
        cdef Py_ssize_t size = self.size, j, k
        cdef const double* first
        cdef const double* second
        cdef double* row
        cdef double fraction = slot.fraction
        cdef bint is_solved
        if slot.first:
            for j in range(size):
                first, second = slot.first + j * size, slot.second + j * size
                row = slot.matrix.data + j * slot.matrix.ld
                for k in range(size):
                    row[k] = first[k] + fraction * (second[k] - first[k])
            slot.first = NULL
            (<ActiveSet>slot.solver).set_matrix(slot.matrix, size)
        if self.sets_origin:
            (<ActiveSet>slot.solver).set_origin(&self.coef[i, 0], &self.scores[i, 0])
        if worker == 0:
            is_solved = (<ActiveSet>slot.solver).solve(self.l1[i], self.l2[i], self.context)
        else:
            is_solved = (<ActiveSet>slot.solver).solve(self.l1[i], self.l2[i], None)
        memcpy(&self.coef[i, 0], (<ActiveSet>slot.solver).coef, size * sizeof(double))
        memcpy(&self.scores[i, 0], (<ActiveSet>slot.solver).score, size * sizeof(double))
        if not is_solved:
            self.scores[i, 0] = INFINITY

    def measure_violations(self, indices, l1, l2, coef, scores):
        self.read_arguments(indices, l1, l2, np.ascontiguousarray(coef), np.ascontiguousarray(scores))
        result = np.empty((3, len(indices)))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t i
        for i in range(len(indices)):
            out[0, i], out[1, i], out[2, i] = (<KktTest>self.kkt_tests[self.indices[i]]).measure_model(
                (<ActiveSet>self.slots[self.indices[i]].solver).norms, self.l1[i], self.l2[i], &self.coef[i, 0],
                &self.scores[i, 0],
            )
        return result
