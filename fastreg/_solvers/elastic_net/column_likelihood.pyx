"""The deviance and its derivatives on a working set of columns, which are copied from X and stored by column."""

cimport cython
from libc.math cimport sqrt
from libc.stdint cimport INT32_MAX
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_matrix, export_vector, get_pointer
from fastreg._engine.linear_operator cimport LinearOperator
from fastreg._engine.reductions cimport (
    LARGEST_ETA_CHANGE, PassRequest, SumsView, get_sums_length, view_sums,
)
from fastreg._engine.tile cimport ColumnLayout, LoadOptions, TablePart, Tile, load_tile
from fastreg._simd.interface cimport GAUSSIAN, IDENTITY, PAD, Matrix, RowSelection, SparseEntries
from fastreg._solvers.matrix_free.objective cimport compute_glm_scores, compute_multinomial_scores

import numpy as np

cdef enum:
    MAX_ROW_BLOCKS = 8  # the tasks that copy columns; each needs a count for every column of X
    N_COLUMN_TASKS = 64  # task t sums every such column from t, which balances long and short columns
    CYCLES_PER_ENTRY = 4

cdef extern from *:
    # A sum of squares about the mean is at least this fraction of that about zero, below which it is rounding error.
    const double MIN_CENTERED_FRACTION "1e-13"


def compute_scores(Likelihood likelihood not None, coef):
    """Return minus the gradient of deviance / 2 at `coef`, for all columns and in the shape of `coef`."""
    cdef LinearOperator linear_operator = likelihood.linear_operator
    cdef Py_ssize_t ld = pad_length(linear_operator.n_coefficients)
    cdef Arena arena = Arena()
    cdef double* sums = arena.allocate_doubles(get_sums_length(ld, False))
    cdef PassRequest request
    request.n_columns = linear_operator.n_coefficients
    request.vectors = Matrix(arena.copy_vector(linear_operator.pack_coefficients(coef)), ld, 0)
    with nogil:
        likelihood.run(&request, sums)
    likelihood.context.check_status()
    scores = export_vector(view_sums(sums, ld, False).gradient, request.n_columns)
    return linear_operator.unpack_coefficients(scores)


cdef void append_entries(SparseEntries entries, int first_row, const int* slots, StoredColumn* columns,
                         int* selected) noexcept nogil:
    """Append each entry to columns[slots[its index]], unless that slot is negative."""
    cdef StoredColumn* column
    cdef Py_ssize_t n_selected = 0, i, k
    # Two loops, because a branch on the slot would be mispredicted for many entries.
    for i in range(entries.n_rows):
        for k in range(entries.row_start[i], entries.row_start[i + 1]):
            selected[2 * n_selected], selected[2 * n_selected + 1] = k, i
            n_selected += slots[entries.index[k]] >= 0
    for i in range(n_selected):
        k = selected[2 * i]
        column = &columns[slots[entries.index[k]]]
        column.rows[column.n_entries] = first_row + selected[2 * i + 1]
        column.values[column.n_entries] = entries.value[k]
        column.n_entries += 1


cdef void scan_row_block(void* scan, Py_ssize_t block, int worker) noexcept nogil:
    (<ColumnLikelihood>(<RowScan*>scan).source).scan_block(<RowScan*>scan, block, worker)


cdef void sum_columns(void* source, Py_ssize_t task, int worker) noexcept nogil:
    cdef Py_ssize_t j, c
    for c in range((<ColumnLikelihood>source).n_outputs):
        for j from 1 + task <= j < (<ColumnLikelihood>source).n_columns by N_COLUMN_TASKS:
            (<ColumnLikelihood>source).sum_column(j, c, (<ColumnLikelihood>source).gradient)


@cython.final
cdef class ColumnLikelihood(RowSource):
    """`likelihood` supplies the rows, and its cached curvatures are overwritten by each pass."""

    def __cinit__(self, Likelihood likelihood not None, bint has_intercept):
        cdef LinearOperator linear_operator = likelihood.linear_operator
        cdef Py_ssize_t n_outputs = likelihood.n_outputs, stride = likelihood.stride, i
        if likelihood.n_rows > INT32_MAX:
            raise ValueError(f"X has {likelihood.n_rows:,} rows, but a penalised fit of so many columns takes at most "
                             f"{INT32_MAX:,}")
        self.likelihood, self.context, self.has_intercept = likelihood, likelihood.context, has_intercept
        self.n_rows, self.n_outputs, self.n_targets = likelihood.n_rows, n_outputs, 1
        self.arena = Arena()
        cdef double* vectors = self.arena.allocate_zeros((3 * n_outputs + 3) * stride)
        self.residuals = self.curvatures = self.etas = Columns(vectors, n_outputs, pad_length(self.n_rows), stride, 0)
        self.curvatures.data += (n_outputs + 2) * stride
        self.etas.data += (2 * n_outputs + 2) * stride
        self.columns = <StoredColumn*>self.arena.allocate(linear_operator.layout.n_columns * sizeof(StoredColumn))
        self.columns[0] = StoredColumn(NULL, vectors + (3 * n_outputs + 2) * stride, self.n_rows)
        for i in range(self.n_rows):
            self.columns[0].values[i] = 1
        self.n_columns, self.n_entries = 1, self.n_rows
        self.means = self.arena.allocate_doubles(3 * linear_operator.n_coefficients)
        self.squares = self.means + linear_operator.n_coefficients
        self.norms = self.squares + linear_operator.n_coefficients

        positions = linear_operator.get_column_positions()
        # The discard columns have position -1, and so write to an extra last entry.
        self.layout_indices = np.empty(2 + linear_operator.table.width, np.intp)
        self.layout_indices[positions] = np.arange(len(positions))
        self.n_row_blocks = min(linear_operator.n_tasks, <Py_ssize_t>MAX_ROW_BLOCKS)
        self.entry_counts = np.zeros((self.n_row_blocks, len(positions)), np.intc)
        if linear_operator.layout.scatters:
            self.scan_rows(RowScan(<void*>self, <int*>get_pointer(self.entry_counts), NULL, NULL, 0, NULL))

    def add_columns(self, indices):
        """Copy the columns at `indices` of [1, X], none of which is stored yet, and append them in that order."""
        cdef LinearOperator linear_operator = self.likelihood.linear_operator
        cdef const Py_ssize_t[::1] layout_indices = self.layout_indices[indices]
        cdef const int[:, :] counts = self.entry_counts[:, layout_indices]
        cdef Py_ssize_t n_new = len(layout_indices), n_entries = np.sum(counts, dtype=np.intp), block, j
        slots = np.full(linear_operator.layout.n_columns, -1, np.intc)
        slots[layout_indices] = np.arange(n_new)
        cdef StoredColumn unused = StoredColumn(<int*>self.arena.allocate(n_entries * sizeof(int)),
                                                self.arena.allocate_doubles(n_entries), 0)
        cdef StoredColumn* column
        cdef Arena scratch = Arena()
        cdef StoredColumn* parts = <StoredColumn*>scratch.allocate(self.n_row_blocks * n_new * sizeof(StoredColumn))
        for j in range(n_new):
            column = &self.columns[self.n_columns + j]
            column[0] = unused
            if layout_indices[j] < linear_operator.layout.n_dense:
                column[0] = StoredColumn(NULL, self.arena.allocate_zeros(self.residuals.n_rows), self.n_rows)
            for block in range(self.n_row_blocks):
                parts[block * n_new + j] = unused if column.rows else column[0]
                unused.rows += counts[block, j]
                unused.values += counts[block, j]
                column.n_entries += counts[block, j]
            self.n_entries += column.n_entries
        cdef Py_ssize_t n_selected = 2 * (linear_operator.layout.max_entries + 1) * linear_operator.n_workers
        self.scan_rows(RowScan(<void*>self, NULL, <const int*>get_pointer(slots), parts, n_new,
                               <int*>scratch.allocate(n_selected * sizeof(int))))
        self.n_columns += n_new

    cdef int scan_rows(self, RowScan scan) except -1:
        cdef int n_workers = min(self.likelihood.linear_operator.n_workers, <int>self.n_row_blocks)
        with nogil:
            self.context.run_tasks(scan_row_block, &scan, self.n_row_blocks, n_workers)
        self.context.check_status()
        return 0

    cdef void scan_block(self, const RowScan* scan, Py_ssize_t block, int worker) noexcept nogil:
        cdef const ColumnLayout* layout = &self.likelihood.linear_operator.layout
        cdef Tile* tile = self.likelihood.linear_operator.tiles + worker
        cdef const TablePart* part = layout.view.parts
        cdef bint in_place = self.likelihood.linear_operator.in_place and layout.scatters
        cdef Py_ssize_t n_tiles = (self.n_rows + layout.tile_rows - 1) // layout.tile_rows, i, j, k
        cdef StoredColumn* parts = scan.parts + block * scan.n_columns
        cdef RowSelection rows
        cdef SparseEntries entries
        for i in range(block * n_tiles // self.n_row_blocks, (block + 1) * n_tiles // self.n_row_blocks):
            rows = RowSelection(i * layout.tile_rows, min(layout.tile_rows, self.n_rows - i * layout.tile_rows), NULL)
            if in_place:
                entries = SparseEntries(<int*>part.row_start.data + rows.start, <int*>part.indices.data,
                                        <double*>part.values.blocks.data, rows.n_rows, 0)
            else:
                load_tile(tile, layout, rows, LoadOptions(self.likelihood.linear_operator.shift, True, False, False))
                entries = tile.entries
                entries.n_rows = min(entries.n_rows, rows.n_rows)
            # The indices of a CSR matrix that is read in place do not count the column of ones.
            if scan.counts:
                for k in range(entries.row_start[0], entries.row_start[entries.n_rows]):
                    scan.counts[block * layout.n_columns + entries.index[k] + in_place] += 1
            else:
                append_entries(entries, <int>rows.start, scan.slots + in_place, parts,
                               scan.selected + 2 * (layout.max_entries + 1) * worker)
            for j in range(1, 0 if scan.counts or in_place else tile.x.n_columns):
                if scan.slots[j] >= 0:
                    memcpy(parts[scan.slots[j]].values + rows.start, tile.x.data + j * tile.x.stride,
                           rows.n_rows * sizeof(double))
            if not self.context.poll_cancellation(worker, self.likelihood.linear_operator.work / n_tiles):
                return

    def compute_scores(self, coef):
        """Like the function of this name, for the coefficients of the stored columns. It skips the product X @ coef."""
        if np.shape(coef) != (self.n_columns, self.n_outputs):
            raise ValueError(f"coef must have shape {(self.n_columns, self.n_outputs)}, not {np.shape(coef)}")
        cdef Arena arena = Arena()
        cdef const double* vector = arena.copy_vector(coef)
        cdef double* totals = arena.allocate_zeros(PAD)
        with nogil:
            self.multiply(vector, self.residuals)
            self.compute_residuals(totals)
        residuals = export_matrix(Matrix(self.residuals.data, self.residuals.stride, 0), self.n_outputs, self.n_rows)
        return self.likelihood.linear_operator.multiply_adjoint(residuals.T)

    cdef void compute_residuals(self, double* totals) noexcept nogil:
        """Replace the linear predictors in `residuals`, which exclude the offset."""
        cdef RowSelection rows = RowSelection(0, self.n_rows, NULL)
        if self.n_outputs > 1:
            compute_multinomial_scores(<void*>self.likelihood, rows, self.residuals, totals)
        else:
            compute_glm_scores(<void*>self.likelihood, rows, self.residuals, totals)

    cdef void multiply(self, const double* vector, Columns out) noexcept nogil:
        """out = X @ vector, for each output."""
        cdef Py_ssize_t j, c
        for c in range(self.n_outputs):
            memset(get_output(out, c), 0, out.n_rows * sizeof(double))
            for j in range(self.n_columns):
                if vector[j * self.n_outputs + c]:
                    add_column(self.columns[j], vector[j * self.n_outputs + c], NULL, get_output(out, c))

    cdef void sum_column(self, Py_ssize_t j, Py_ssize_t output, double* gradient) noexcept nogil:
        """Set the gradient, the mean, the squares and the norm of one coefficient. Column 0 must come first."""
        cdef StoredColumn column = self.columns[j]
        cdef const double* residuals = get_output(self.residuals, output)
        cdef const double* curvatures = get_output(self.curvatures, output)
        cdef double score = 0, total = 0, squares = 0, weighted
        cdef Py_ssize_t index = j * self.n_outputs + output, k, row
        for k in range(column.n_entries):
            row = column.rows[k] if column.rows else k
            weighted = column.values[k] * curvatures[row]
            score += column.values[k] * residuals[row]
            total += weighted
            squares += column.values[k] * weighted
        gradient[index], self.norms[index] = score, sqrt(squares)
        self.means[index] = total / self.squares[output] if j and self.has_intercept and total else 0
        self.squares[index] = max(squares - self.means[index] * total, MIN_CENTERED_FRACTION * squares)

    cdef bint run(self, const PassRequest* request, double* sums_data) noexcept nogil:
        cdef SumsView sums = view_sums(sums_data, pad_length(request.n_columns), False)
        cdef Columns residuals = self.residuals
        cdef bint is_linear = (self.likelihood.family.distribution == GAUSSIAN
                               and self.likelihood.family.link == IDENTITY)
        cdef double* eta
        cdef double* eta_change
        cdef Py_ssize_t i, c
        memset(sums.maxima, 0, PAD * sizeof(double))
        memset(sums.totals, 0, PAD * sizeof(double))
        self.multiply(request.vectors.data, residuals)
        for c in range(self.n_outputs):
            eta, eta_change = get_output(self.etas, c), get_output(self.curvatures, c)
            for i in range(self.n_rows):
                eta_change[i] = -eta[i]
                eta[i] = get_output(residuals, c)[i] + (self.likelihood.offset[i] if self.likelihood.offset else 0)
                eta_change[i] += eta[i]
            if not is_linear:
                simd.measure_eta_change(self.likelihood.family.link, eta, eta_change, self.likelihood.weight,
                                        residuals.n_rows, sums.maxima + <int>LARGEST_ETA_CHANGE)
        self.compute_residuals(sums.totals)
        for c in range(self.n_outputs):
            self.likelihood.compute_curvature(c, 0, residuals.n_rows, get_output(self.curvatures, c))
            self.sum_column(0, c, sums.gradient)
        self.gradient = sums.gradient
        cdef double work = <double>CYCLES_PER_ENTRY * self.n_entries * self.n_outputs
        return (self.context.run_tasks(sum_columns, <void*>self, N_COLUMN_TASKS, self.context.choose_worker_count(work))
                and self.context.poll_cancellation(0, work))
