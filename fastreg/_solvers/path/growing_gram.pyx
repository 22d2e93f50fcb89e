"""Least squares on a set of columns that only grows, which keeps its Gram matrix and its Cholesky factor."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy

from fastreg._engine.arena cimport Arena, export_matrix, export_vector, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport PAD, Columns, Matrix, pad_length
from fastreg._simd.model_batch_interface cimport PROJECTED_ROWS, ModelBatchKernels
from fastreg._solvers.elastic_net.active_set cimport ActiveSet, create_active_set, symmetrize

import numpy as np

from fastreg._engine.cpu_dispatch import get_kernel_table

cdef enum:
    MAX_FIRST_CAPACITY = 2048  # a lasso keeps at most a column for each row, and tries about as many more
    PANEL = 24  # columns that one task multiplies by the new ones
    PANEL_ROWS = 1024  # so that the columns of a task stay in L2


cdef void multiply_panel(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<GrowingGram>task_data).multiply_panel(task, worker)


@cython.final
cdef class GrowingGram:
    cdef ExecutionContext context
    cdef Arena arena
    cdef object storage
    cdef ActiveSet solver
    cdef const ModelBatchKernels* kernels
    cdef Columns x
    cdef Matrix gram
    cdef const double* y
    cdef double* products  # of each column with y
    cdef Py_ssize_t n_rows, capacity, max_columns, first_new

    def __cinit__(self, y, Py_ssize_t max_columns, ExecutionContext context not None):
        self.max_columns = max_columns
        self.context, self.arena, self.n_rows = context, Arena(), len(y)
        self.y = self.arena.copy_vector(y)
        self.x = Columns(NULL, 0, pad_length(len(y)), pad_length(len(y)) | PAD, 0)
        self.solver = create_active_set(0)
        self.kernels = <const ModelBatchKernels*>PyCapsule_GetPointer(get_kernel_table("model_batch_kernels"),
                                                                      "fastreg.model_batch_kernels")

    cdef int reserve(self, Py_ssize_t capacity) except -1:
        cdef Py_ssize_t ld = pad_length(capacity) | PAD, size = self.x.n_columns, j
        # Unlike an arena, NumPy does not touch the pages of its zeros, most of which a short path never uses.
        storage = np.zeros((capacity + 1) * ld + (ld + 2 * PROJECTED_ROWS) * self.x.stride + PAD)
        cdef Matrix gram = Matrix(get_pointer(storage), ld, 0)
        gram.data += -(<size_t>gram.data // sizeof(double)) % PAD
        cdef double* columns = gram.data + (capacity + 1) * ld
        for j in range(size):
            memcpy(columns + j * self.x.stride, self.x.data + j * self.x.stride, self.n_rows * sizeof(double))
            memcpy(gram.data + j * ld, self.gram.data + j * self.gram.ld, size * sizeof(double))
            gram.data[capacity * ld + j] = self.products[j]
        self.storage, self.x.data, self.gram, self.products = storage, columns, gram, gram.data + capacity * ld
        self.capacity = capacity
        return self.solver.reserve(capacity)

    def add_columns(self, const double[:, ::1] values, columns):
        cdef Py_ssize_t first = self.x.n_columns, n_new = len(values), size = first + n_new, j
        cdef const double[:, ::1] penalty = np.array(columns).reshape(4, n_new)
        if values.shape[1] != self.n_rows:
            raise ValueError(f"each row of values must have {self.n_rows} entries, not {values.shape[1]}")
        if size > self.capacity:
            j = max(size + size // 2, min(2 * self.n_rows, MAX_FIRST_CAPACITY))
            self.reserve(max(min(j, self.max_columns), size))
        cdef ActiveSet solver = self.solver
        for j in range(n_new):
            memcpy(self.x.data + (first + j) * self.x.stride, &values[j, 0], self.n_rows * sizeof(double))
            self.products[first + j] = simd.dot(self.x.data + (first + j) * self.x.stride, self.y, self.x.n_rows)
            solver.l1_factors[first + j], solver.l2_factors[first + j] = penalty[0, j], penalty[1, j]
            solver.lower[first + j], solver.upper[first + j] = penalty[2, j], penalty[3, j]
        self.first_new, self.x.n_columns = first, size
        cdef int n_workers = self.context.choose_worker_count(<double>size * n_new * self.n_rows / 8)
        with nogil:
            self.context.run_tasks(multiply_panel, <void*>self, (size + PANEL - 1) // PANEL, n_workers)
            symmetrize(self.gram, first, size)
        self.context.check_status()
        solver.extend_matrix(self.gram, size)

    cdef void multiply_panel(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Py_ssize_t first = task * PANEL, first_new = max(self.first_new, first), stride = self.x.stride, row
        cdef Columns panel = Columns(NULL, min(<Py_ssize_t>PANEL, self.x.n_columns - first), 0, stride, 0)
        cdef Columns new = Columns(NULL, self.x.n_columns - first_new, 0, stride, 0)
        for row from 0 <= row < self.x.n_rows by PANEL_ROWS:
            panel.data, new.data = self.x.data + first * stride + row, self.x.data + first_new * stride + row
            panel.n_rows = new.n_rows = min(<Py_ssize_t>PANEL_ROWS, self.x.n_rows - row)
            simd.add_cross_products(panel, new, 1,
                                    Matrix(self.gram.data + first_new * self.gram.ld + first, self.gram.ld, 0))
            if not self.context.poll_cancellation(worker, panel.n_rows * PANEL * new.n_columns / 8.0):
                return

    def solve(self, double l1, double l2, const double[::1] start):
        cdef Py_ssize_t size = self.x.n_columns
        cdef bint is_solved
        if len(start) != size:
            raise ValueError(f"start must have {size} values, not {len(start)}")
        if not size:
            return np.empty(0)
        with nogil:
            self.solver.set_origin(NULL, self.products)
            memcpy(self.solver.coef, &start[0], size * sizeof(double))
            is_solved = self.solver.solve(l1, l2, self.context)
        self.context.check_status()
        return export_vector(self.solver.coef, size) if is_solved else np.array(start)

    def compute_residuals(self, coef):
        cdef Arena arena = Arena()
        if coef.shape[1:] != (self.x.n_columns,):
            raise ValueError(f"coef must have {self.x.n_columns} columns, not the shape {coef.shape}")
        cdef Matrix multipliers = arena.copy_matrix(-coef)
        cdef Matrix residuals = arena.allocate_matrix(len(coef), self.x.stride)
        cdef Columns out = Columns(residuals.data, len(coef), self.x.n_rows, residuals.ld, 0)
        cdef const double* zeros = arena.allocate_zeros(self.x.n_rows)
        cdef const double* columns[2 * PROJECTED_ROWS]
        cdef Py_ssize_t first, i
        for i in range(out.n_columns):
            memcpy(out.data + i * out.stride, self.y, self.n_rows * sizeof(double))
        for first from 0 <= first < self.x.n_columns by PROJECTED_ROWS:
            for i in range(2 * PROJECTED_ROWS):
                columns[i] = self.x.data + (first + i) * self.x.stride
            self.kernels.project_row_panel(columns, zeros, Matrix(multipliers.data + first, multipliers.ld, 0), False,
                                           out)
        return export_matrix(residuals, out.n_columns, self.n_rows)
