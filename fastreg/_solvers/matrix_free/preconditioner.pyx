"""An approximate inverse Hessian: diagonal in the centred columns, or block diagonal with a block for each output."""

cimport cython
from libc.math cimport INFINITY, NAN
from libc.string cimport memset

from fastreg._linalg.cholesky cimport allocate_system, apply_inverse, factor_system, load_system
from fastreg._engine.reductions cimport MOMENTS, PassRequest, get_sums_length, view_sums
from fastreg._engine.arena cimport get_pointer
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.tile cimport ColumnLayout
from fastreg._simd.interface cimport Matrix, pad_length
from fastreg._simd.tolerances cimport MAX_SAFE_SQUARE, MIN_SAFE_SQUARE

import numpy as np

cdef extern from *:
    const double MAX_BLOCK_ENTRIES "3e7"  # over all outputs, to limit their memory
    # Applying the blocks must not cost much more than a pass: their entries are also limited to this multiple of the
    # work of a pass, plus a number that is cheap for any problem.
    const double MAX_BLOCK_ENTRIES_PER_WORK "4.0"
    const double CHEAP_BLOCK_ENTRIES "1e6"
    # This fraction of the diagonal is added to it, so that the matrix of collinear columns is invertible.
    const double DIAGONAL_DAMPING "1e-11"
    # With more columns than rows, and more than MIN_ROWS_FOR_CAP rows, one column per ROWS_PER_UNCAPPED_SCALE rows is
    # scaled individually (see `cap_scales`).
    const double MIN_ROWS_FOR_CAP "8.0"
    const double ROWS_PER_UNCAPPED_SCALE "4.0"


@cython.final
cdef class Preconditioner:
    """If `is_uniform`, all columns have the same scale, so the iteration converges to the least-norm solution."""

    def __cinit__(self, Likelihood likelihood not None, double l2, bint intercept, bint is_uniform):
        cdef const ColumnLayout* layout = &likelihood.linear_operator.layout
        cdef double n_rows = layout.view.n_rows, n_columns = layout.n_columns
        cdef double pass_work = likelihood.linear_operator.work
        cdef double entries_per_row = layout.entries_per_row
        self.likelihood = likelihood
        self.arena = Arena()
        self.l2 = l2
        self.intercept = intercept
        self.is_uniform = is_uniform
        self.n_outputs = likelihood.n_outputs
        self.n_columns = layout.n_columns
        self.n_coefficients = likelihood.linear_operator.n_coefficients
        self.mean = self.arena.allocate_zeros(pad_length(self.n_coefficients))
        self.scale = self.arena.allocate_zeros(pad_length(self.n_coefficients))
        self.intercept_correction = self.arena.allocate_zeros(self.n_outputs)
        self.n_uncapped_scales = <Py_ssize_t>(
            n_rows / ROWS_PER_UNCAPPED_SCALE if n_columns > n_rows > MIN_ROWS_FOR_CAP else 0
        )
        cdef double max_entries = min(MAX_BLOCK_ENTRIES, MAX_BLOCK_ENTRIES_PER_WORK * pass_work + CHEAP_BLOCK_ENTRIES)
        self.block_cost = INFINITY
        if not is_uniform and self.n_outputs * n_columns * n_columns < max_entries:
            # An empirical cost model for each output: a Gram pass, a factorisation and a fixed overhead.
            self.block_cost = self.n_outputs * (
                n_rows * (8 + layout.n_dense + 3 * entries_per_row + layout.n_dense ** 2 / 12.0
                          + entries_per_row * entries_per_row)
                + n_columns * n_columns * (30 + n_columns / 10 + n_rows / 1000) + 10_000
            ) / pass_work

    cdef bint measure_diagonal(self) noexcept nogil:
        cdef Py_ssize_t n_outputs = self.n_outputs, j, c, index
        cdef double total_curvature, sum_of_squares, variance, max_variance = 0
        if not (self.likelihood.sum_columns(True, self.scale)
                and (not self.intercept or self.likelihood.sum_columns(False, self.mean))):
            return False
        for c in range(n_outputs):
            total_curvature = max(self.scale[c], MIN_SAFE_SQUARE)
            self.scale[c] = self.intercept / total_curvature
            self.mean[c] = 0
            for j in range(1, self.n_columns):
                index = j * n_outputs + c
                self.mean[index] /= total_curvature
                sum_of_squares = self.scale[index]
                variance = max(sum_of_squares - total_curvature * self.mean[index] * self.mean[index],
                               DIAGONAL_DAMPING * sum_of_squares)
                if self.likelihood.linear_operator.layout.position[j] < 0:
                    self.mean[index] = self.scale[index] = 0
                elif not sum_of_squares < MAX_SAFE_SQUARE:
                    self.scale[index] = NAN
                else:
                    self.scale[index] = 1 / (variance + self.l2) if variance + self.l2 > MIN_SAFE_SQUARE else 0
                    max_variance = max(max_variance, variance)
                    self.max_sum_of_squares = max(self.max_sum_of_squares, sum_of_squares)
        self.max_variance = max(max_variance, MIN_SAFE_SQUARE)
        if self.n_uncapped_scales and not self.is_uniform:
            self.cap_scales()
        return True

    cdef void cap_scales(self) noexcept with gil:
        """With more columns than rows, give all but the columns of largest variance the same scale.

        Uniformly scaled steps stay in the row space of X, which contains the solution. Outside it the only curvature
        is the penalty's, so an error there converges slowly.
        """
        scales = np.asarray(<double[:self.n_coefficients]>self.scale)[self.n_outputs:]
        try:
            rank = self.n_uncapped_scales * self.n_outputs + np.count_nonzero(scales == 0)
            rank = min(rank, len(scales) - 1)
            np.minimum(scales, np.partition(scales, rank)[rank] / 2, out=scales)
        except BaseException as error:
            self.likelihood.context.record_error(error)

    cdef bint allocate_blocks(self) noexcept with gil:
        cdef Table table = self.likelihood.linear_operator.table
        cdef const ColumnLayout* layout = &self.likelihood.linear_operator.layout
        cdef Py_ssize_t n_params = 1 + table.view.width, ld = pad_length(n_params), j
        try:
            weight = np.empty(table.view.n_rows)
            self.weight = get_pointer(weight)
            self.weighted_source = TableSource(Table(len(weight), table.parts, (), weight), self.likelihood.context)
            self.sums = self.arena.allocate_doubles(2 * get_sums_length(ld, True))
            self.shift = self.arena.allocate_zeros(4 * ld)
            self.scratch = self.shift + ld
            for j in range(layout.n_dense):
                self.shift[layout.position[j]] = self.likelihood.linear_operator.shift[j]
            self.blocks = <CholeskySystem*>self.arena.allocate(self.n_outputs * sizeof(CholeskySystem))
            for j in range(self.n_outputs):
                self.blocks[j] = allocate_system(n_params, 0, False, False, self.arena)
        except BaseException as error:
            self.likelihood.context.record_error(error)
        return not self.likelihood.context.cancel_flag[0]

    cdef bint factor_blocks(self) noexcept nogil:
        if not (self.blocks or self.allocate_blocks()):
            return False
        cdef PassRequest request
        memset(&request, 0, sizeof(PassRequest))
        request.kind = MOMENTS
        request.n_columns = self.blocks.size
        request.needs_matrix = True
        request.shift = self.shift
        cdef Matrix gram = view_sums(self.sums, pad_length(request.n_columns), False).matrix
        cdef double* diagonal
        cdef Py_ssize_t c, j
        for c in range(self.n_outputs):
            self.likelihood.compute_curvature(c, 0, self.weighted_source.n_rows, self.weight)
            if not self.weighted_source.run(&request, self.sums):
                return False
            for j in range(request.n_columns):
                diagonal = gram.data + j * gram.ld + j
                # A negative pivot excludes the column of ones from a model without an intercept.
                diagonal[0] = diagonal[0] * (1 + DIAGONAL_DAMPING) + self.l2 * (j > 0) if j or self.intercept else -1
                self.blocks[c].noise[j] = MIN_SAFE_SQUARE
            load_system(&self.blocks[c], gram)
            if not factor_system(&self.blocks[c], self.likelihood.context):
                return False
        return True

    cdef double get_max_assumed_curvature(self) noexcept nogil:
        """An upper bound on the curvature that the preconditioner assumes along a null vector of X."""
        if self.blocks:
            return self.l2 + DIAGONAL_DAMPING * self.n_columns * self.max_sum_of_squares
        return self.l2 + 2 * self.max_variance

    cdef double apply(self, const double* residual, double* out) noexcept nogil:
        """Write the preconditioned `residual` to `out`. Return its squared norm, independent of X's units."""
        cdef double squared_norm = 0
        if self.blocks:
            self.apply_blocks(residual, out)
        else:
            squared_norm = self.apply_diagonal(residual, out)
        self.center_over_outputs(out)
        return squared_norm if self.is_uniform else simd.dot(residual, out, pad_length(self.n_coefficients))

    cdef void center_over_outputs(self, double* vector) noexcept nogil:
        """Adding a constant to all classes changes no probability, and the penalty is minimal where they sum to 0."""
        cdef Py_ssize_t n_outputs = self.n_outputs, j, c
        cdef double mean
        for j in range(self.n_columns if n_outputs > 1 else 0):
            mean = 0
            for c in range(n_outputs):
                mean += vector[j * n_outputs + c]
            mean /= n_outputs
            for c in range(n_outputs):
                vector[j * n_outputs + c] -= mean

    cdef double apply_diagonal(self, const double* residual, double* out) noexcept nogil:
        """Write out = T D T' residual, where T centres the columns and D scales them.

        If `is_uniform`, return the squared norm under the individual scales, and otherwise 0.
        """
        cdef Py_ssize_t n_outputs = self.n_outputs, j, c
        cdef const double* mean = self.mean
        cdef const double* scale = self.scale
        cdef double* intercept_correction = self.intercept_correction
        cdef double squared_norm = 0, centered, intercept_residual = residual[0], uniform_scale = 1 / self.max_variance
        if self.is_uniform:
            for j from 0 <= j < self.n_coefficients by n_outputs:
                for c in range(n_outputs):
                    centered = residual[j + c] - mean[j + c] * residual[c]
                    squared_norm += scale[j + c] * centered * centered
                    out[j + c] = centered * (uniform_scale if j and scale[j + c] else scale[j + c])
        elif n_outputs == 1:
            for j in range(self.n_coefficients):
                out[j] = scale[j] * (residual[j] - mean[j] * intercept_residual)
        else:
            for j from 0 <= j < self.n_coefficients by n_outputs:
                for c in range(n_outputs):
                    out[j + c] = scale[j + c] * (residual[j + c] - mean[j + c] * residual[c])
        if n_outputs == 1:
            out[0] -= simd.dot(mean, out, pad_length(self.n_coefficients))
            return squared_norm
        memset(intercept_correction, 0, n_outputs * sizeof(double))
        for j from 0 <= j < self.n_coefficients by n_outputs:
            for c in range(n_outputs):
                intercept_correction[c] += mean[j + c] * out[j + c]
        for c in range(n_outputs):
            out[c] -= intercept_correction[c]
        return squared_norm

    cdef void apply_blocks(self, const double* residual, double* out) noexcept nogil:
        cdef const Py_ssize_t* position = self.likelihood.linear_operator.layout.position
        cdef Py_ssize_t n_outputs = self.n_outputs, ld = pad_length(self.blocks.size), j, c
        cdef double* solved = self.scratch + 2 * ld
        for c in range(n_outputs):
            for j in range(self.n_columns):
                if position[j] >= 0:
                    self.scratch[position[j]] = residual[j * n_outputs + c]
            apply_inverse(&self.blocks[c], self.scratch, self.scratch + ld, solved)
            for j in range(self.n_columns):
                out[j * n_outputs + c] = solved[position[j]] if position[j] >= 0 else 0
