"""Products with X and X', for problems with too many coefficients to form a Gram matrix.

A vector has one entry per column and output. Columns are in layout order and the outputs of a column are adjacent, so
that a sparse entry accesses one contiguous range of memory.
"""

cimport cython
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.partition cimport MAX_SLOT_DOUBLES, MAX_TASKS
from fastreg._engine.tile cimport (
    SPARSE, LoadOptions, TablePart, allocate_tile, is_contiguous, load_tile, plan_layout, schedule_prefetch,
)
from fastreg._simd.interface cimport FLOAT64, IDENTITY, PAD, InPlaceMatrix, Link, Matrix, SparseEntries, pad_length

import numpy as np

include "linear_operator_sparse.pxi"

cdef enum:
    MIN_IN_PLACE_WIDTH = 12  # narrower row-major input is faster to pack than to read in place
    TILE_DOUBLES = 1 << 13  # keeps a tile close to L1 between the two products
    MIN_TILE_ROWS = 64
    MAX_IN_PLACE_TILE_ROWS = 256
    MIN_TASK_LIMIT = 16  # more tasks are used only if their sums fit in MAX_SLOT_DOUBLES
    # Each task zeroes and merges its own sums, so it needs this much work, in cycles, plus this much per coefficient.
    TASK_WORK = 40_000
    TASK_WORK_PER_COEFFICIENT = 40
    # A split into two tasks is worthwhile at a lower cost per coefficient.
    TWO_TASK_WORK_PER_COEFFICIENT = 4
    EXTRA_COLUMNS = 4  # per worker: two of scratch for the row callback, and two that prevent false sharing
    LINK_TILE_ROWS = 256
    LINK_TASK_ROWS = 16 * LINK_TILE_ROWS
    LINK_CYCLES_PER_VALUE = 16


cdef void run_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<LinearOperator>task_data).run_task(task, worker)


cdef bint is_plain_csr(const TablePart* part) noexcept:
    """Whether `part` is CSR with aligned, contiguous float64 values and int32 indices."""
    return (part.kind == SPARSE and part.values.blocks.dtype == FLOAT64 and is_contiguous(part.values.blocks)
            and not (part.indices.is_int64 or part.row_start.is_int64))


cdef struct PredictionOutput:
    double* output
    bint use_softmax
    Link link


cdef void write_predictions(void* callback_data, RowSelection rows, Columns values, double* totals) noexcept nogil:
    cdef const PredictionOutput* prediction = <const PredictionOutput*>callback_data
    cdef Py_ssize_t n_outputs, i, c
    cdef double* scratch = values.data + values.n_columns * values.stride
    totals[0] += simd.find_non_finite(values, scratch)
    if not prediction.use_softmax:
        for c in range(values.n_columns if prediction.link != IDENTITY else 0):
            simd.apply_inverse_link(prediction.link, values.data + c * values.stride, values.n_rows)
    else:
        if values.n_columns == 1:
            memcpy(scratch, values.data, values.n_rows * sizeof(double))
            memset(values.data, 0, values.n_rows * sizeof(double))
            values.n_columns = 2
        simd.softmax(values, NULL, NULL)
    n_outputs = values.n_columns
    if n_outputs == 1:
        memcpy(prediction.output + rows.start, values.data, rows.n_rows * sizeof(double))
        return
    for c in range(n_outputs):
        for i in range(rows.n_rows):
            prediction.output[(rows.start + i) * n_outputs + c] = values.data[c * values.stride + i]


cdef void read_row_major(void* array, RowSelection rows, Columns values, double* totals) noexcept nogil:
    """A RowCallback that copies `rows` of a C-contiguous float64 `array` to `values`."""
    cdef const double* source = <const double*>array + rows.start * values.n_columns
    cdef Py_ssize_t i, c
    if values.n_columns == 1 and rows.n_rows == values.n_rows:
        memcpy(values.data, source, rows.n_rows * sizeof(double))
        return
    for c in range(values.n_columns):
        for i in range(values.n_rows):
            values.data[c * values.stride + i] = source[i * values.n_columns + c] if i < rows.n_rows else 0


cdef struct InverseLinkPass:
    double* eta
    Py_ssize_t n_rows, n_columns
    PredictionOutput prediction
    double* scratch  # n_columns + EXTRA_COLUMNS columns per worker
    bint has_non_finite
    void* context


cdef void run_inverse_link_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef InverseLinkPass* link_pass = <InverseLinkPass*>task_data
    cdef Py_ssize_t stride = LINK_TILE_ROWS | PAD, n_columns = link_pass.n_columns, first
    cdef Py_ssize_t stop = min((task + 1) * LINK_TASK_ROWS, link_pass.n_rows)
    cdef double* scratch = link_pass.scratch + worker * (n_columns + EXTRA_COLUMNS) * stride
    cdef double n_non_finite_tiles = 0
    cdef Columns values
    cdef RowSelection rows
    for first from task * LINK_TASK_ROWS <= first < stop by LINK_TILE_ROWS:
        rows = RowSelection(first, min(<Py_ssize_t>LINK_TILE_ROWS, stop - first), NULL)
        values = Columns(scratch, n_columns, pad_length(rows.n_rows), stride, 0)
        read_row_major(link_pass.eta, rows, values, NULL)
        write_predictions(&link_pass.prediction, rows, values, &n_non_finite_tiles)
    if n_non_finite_tiles:
        link_pass.has_non_finite = True
    (<ExecutionContext>link_pass.context).poll_cancellation(worker, n_columns * LINK_TASK_ROWS * LINK_CYCLES_PER_VALUE)


def apply_inverse_link(eta, int link, bint use_softmax=False, threads=None):
    """Return the mean for each linear predictor in `eta`, of any shape, and whether any of `eta` is non-finite.

    With `use_softmax`, `link` is ignored, `eta` has shape (n_rows, n_outputs), and each row becomes class
    probabilities. A single output is the log-odds of the second of two classes.
    """
    eta = np.asarray(eta, np.float64, order="C")
    if use_softmax and (eta.ndim != 2 or not eta.shape[1]):
        raise ValueError(f"use_softmax requires eta of shape (n_rows, n_outputs >= 1), not {eta.shape}")
    cdef Py_ssize_t n_rows, n_columns
    n_rows, n_columns = eta.shape if use_softmax else (eta.size, 1)
    output = np.empty((n_rows, max(n_columns, 2)) if use_softmax else eta.shape)
    cdef ExecutionContext context = ExecutionContext(threads)
    cdef Py_ssize_t n_tasks = (n_rows + LINK_TASK_ROWS - 1) // LINK_TASK_ROWS
    cdef int n_workers = context.choose_worker_count(<double>LINK_CYCLES_PER_VALUE * n_rows * n_columns)
    cdef Arena arena = Arena()
    cdef double* scratch = arena.allocate_zeros(n_workers * (n_columns + EXTRA_COLUMNS) * (LINK_TILE_ROWS | PAD))
    cdef InverseLinkPass link_pass = InverseLinkPass(
        get_pointer(eta), n_rows, n_columns, PredictionOutput(get_pointer(output), use_softmax, <Link>link), scratch,
        False, <void*>context,
    )
    with nogil:
        context.run_tasks(run_inverse_link_task, &link_pass, n_tasks, n_workers)
    context.check_status()
    return output, link_pass.has_non_finite


cdef void project_double_double(LinearOperator operator, Tile* tile, Columns values, double* sums) noexcept nogil:
    """Add X' values to `sums`. Like those of the dense columns, the sums of the sparse ones are grouped by output."""
    cdef Py_ssize_t n_dense = operator.layout.n_dense, n_sparse = operator.layout.n_columns - n_dense, c
    cdef Py_ssize_t low_offset = operator.get_low_offset()
    cdef double* sparse_sums = sums + values.n_columns * operator.dense_ld
    cdef double* zeros = values.data + values.n_columns * values.stride
    cdef double* column
    memset(zeros, 0, values.n_rows * sizeof(double))
    simd.recover_low_parts(tile.x, operator.shift)
    for c in range(values.n_columns):
        column = values.data + c * values.stride
        simd.add_cross_products(tile.x, Columns(column, 1, values.n_rows, values.stride, zeros - column), 1,
                                Matrix(sums + c * operator.dense_ld, operator.dense_ld, low_offset))
        simd.project_sparse_double_double(tile.entries, column, sparse_sums + c * n_sparse - n_dense, low_offset)


@cython.final
cdef class LinearOperator:
    """The matrix [1, X - shift] of a table without targets. Weights only determine which rows are active.

    With `use_double_double` a fused product may request X' r in double-double.
    """

    def __cinit__(self, Table table not None, Py_ssize_t n_outputs, shift, ExecutionContext context not None,
                  bint use_double_double=False):
        cdef ColumnLayout* layout = &self.layout
        cdef Py_ssize_t n_rows = table.view.n_rows, j
        if table.view.n_targets or table.view.drop_missing or n_outputs < 1:
            raise ValueError("expected n_targets=0, drop_missing=False and n_outputs >= 1; "
                             f"got {table.n_targets}, {table.drop_missing} and {n_outputs}")
        self.use_double_double = use_double_double
        self.table = table
        self.context = context
        self.n_outputs = n_outputs
        self.arena = Arena.__new__(Arena)
        plan_layout(layout, &table.view, table.prefers_scatter, self.arena)
        self.n_coefficients = layout.n_columns * n_outputs
        self.dense_ld = pad_length(layout.n_dense)
        self.shift = self.arena.allocate_zeros(pad_length(layout.n_columns))
        if shift is not None:
            shift = np.ascontiguousarray(shift, np.float64)
            if shift.shape != (1 + table.view.width,):
                raise ValueError(f"shift must have shape {(1 + table.view.width,)} to match [1, X], not {shift.shape}")
            for j in range(1, layout.n_dense):
                self.shift[j] = get_pointer(shift)[layout.position[j]]
        cdef double width = layout.n_dense + 2 * layout.entries_per_row
        if table.view.n_parts == 1 and not table.view.weights.n_blocks:
            if layout.in_place.rows:
                self.in_place = n_outputs == 1 and layout.in_place.width >= MIN_IN_PLACE_WIDTH
            else:
                self.in_place = layout.scatters and is_plain_csr(table.view.parts)
        # An empirical estimate, in cycles.
        self.work = n_rows * (8 + width) * (0.7 + 0.3 * n_outputs)
        if self.in_place and layout.in_place.rows:
            layout.tile_rows = min(pad_length(TILE_DOUBLES // (2 * layout.n_dense) + 1),
                                   <Py_ssize_t>MAX_IN_PLACE_TILE_ROWS)
        else:
            layout.tile_rows = min(layout.tile_rows,
                                   max((TILE_DOUBLES // layout.n_dense) & -32, <Py_ssize_t>MIN_TILE_ROWS))
        self.stride = layout.tile_rows | PAD

        cdef Py_ssize_t task_work = TASK_WORK + TASK_WORK_PER_COEFFICIENT * self.n_coefficients
        cdef Py_ssize_t two_task_work = 2 * TASK_WORK + TWO_TASK_WORK_PER_COEFFICIENT * self.n_coefficients
        cdef Py_ssize_t task_limit = min(max(MAX_SLOT_DOUBLES // (self.n_coefficients + PAD), MIN_TASK_LIMIT),
                                         MAX_TASKS)
        self.n_tasks = <Py_ssize_t>min(self.work / task_work, <double>task_limit) & -2
        self.n_tasks = max(self.n_tasks, 2 if self.work > two_task_work else 1)
        self.n_workers = min(context.choose_worker_count(self.work), <int>self.n_tasks)
        context.check_status()
        self.slot_length = (PAD + n_outputs * self.dense_ld
                            + pad_length(self.n_coefficients - layout.n_dense * n_outputs))
        self.slots = self.arena.allocate_doubles((1 + use_double_double) * self.n_tasks * self.slot_length)
        self.totals = self.slots
        self.dense_vectors = self.arena.allocate_zeros(n_outputs * self.dense_ld)
        self.row_values = self.arena.allocate_zeros(self.n_workers * (n_outputs + EXTRA_COLUMNS) * self.stride)
        self.ones = self.arena.allocate_doubles(self.stride)
        for j in range(self.stride):
            self.ones[j] = 1
        self.tiles = <Tile*>self.arena.allocate(self.n_workers * sizeof(Tile))
        for j in range(self.n_workers):
            allocate_tile(&self.tiles[j], layout, use_double_double, self.arena)

    cdef inline Py_ssize_t get_low_offset(self) noexcept nogil:
        return self.n_tasks * self.slot_length

    cdef void apply_to_row_major(self, Tile* tile, RowSelection rows, Columns values, double* slot) noexcept nogil:
        cdef const FusedProduct* product = &self.product
        cdef const InPlaceMatrix* x = &self.layout.in_place
        cdef Py_ssize_t i
        if product.vectors:
            for i in range(values.n_rows):
                values.data[i] = product.vectors[0]
            simd.multiply_in_place(x, rows, self.shift + 1, product.vectors + 1, values.data, &tile.prefetch_state)
        product.row_callback(product.callback_data, rows, values, slot)
        if product.out:
            slot[PAD] += simd.dot(values.data, self.ones, values.n_rows)
            simd.project_in_place(x, rows, self.shift + 1, values.data, slot + PAD + 1, &tile.prefetch_state)

    cdef void apply_to_csr(self, RowSelection rows, Columns values, double* slot) noexcept nogil:
        """Read the CSR arrays in place, since they already have the format of a tile's sparse entries."""
        cdef const FusedProduct* product = &self.product
        cdef const TablePart* part = self.table.view.parts
        cdef SparseEntries entries = SparseEntries(<int*>part.row_start.data + rows.start, <int*>part.indices.data,
                                                   <double*>part.values.blocks.data, rows.n_rows, 0)
        cdef Py_ssize_t n_outputs = self.n_outputs, i, c
        if product.vectors:
            for c in range(n_outputs):
                for i in range(values.n_rows):
                    values.data[c * values.stride + i] = product.vectors[c]
            multiply_entries(entries, product.vectors + n_outputs, values)
        product.row_callback(product.callback_data, rows, values, slot)
        if product.out:
            for c in range(n_outputs):
                slot[PAD + c * PAD] += simd.dot(values.data + c * values.stride, self.ones, values.n_rows)
            project_entries(entries, values, product.squared, slot + PAD + n_outputs * PAD)

    cdef void apply_to_tile(self, Tile* tile, RowSelection rows, Columns values, double* slot) noexcept nogil:
        cdef const FusedProduct* product = &self.product
        cdef Py_ssize_t i, j
        cdef double* column
        load_tile(tile, &self.layout, rows, LoadOptions(self.shift, True, product.use_double_double, False))
        if product.vectors:
            simd.multiply(tile.x, Matrix(self.dense_vectors, self.dense_ld, 0), values, False, &tile.prefetch_state)
            multiply_entries(tile.entries, product.vectors, values)
        product.row_callback(product.callback_data, rows, values, slot)
        if not product.out:
            return
        if product.use_double_double:
            project_double_double(self, tile, values, slot + PAD)
            return
        for j in range(1, tile.x.n_columns if product.squared else 0):
            column = tile.x.data + j * tile.x.stride
            for i in range(tile.x.n_rows):
                column[i] *= column[i]
        simd.add_cross_products(tile.x, values, 1, Matrix(slot + PAD, self.dense_ld, 0))
        project_entries(tile.entries, values, product.squared,
                        slot + PAD + self.n_outputs * (self.dense_ld - self.layout.n_dense))

    cdef void run_task(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Py_ssize_t n_rows = self.table.view.n_rows, tile_rows = self.layout.tile_rows, stop, i
        cdef Py_ssize_t n_tiles = (n_rows + tile_rows - 1) // tile_rows
        cdef double* slot = self.slots + task * self.slot_length
        cdef double* scratch = self.row_values + worker * (self.n_outputs + EXTRA_COLUMNS) * self.stride
        cdef Columns values = Columns(scratch, self.n_outputs, 0, self.stride, 0)
        cdef Tile* tile = &self.tiles[worker]
        cdef RowSelection rows
        memset(slot, 0, (self.slot_length if self.product.out else PAD) * sizeof(double))
        if self.product.use_double_double:
            memset(slot + self.get_low_offset(), 0, self.slot_length * sizeof(double))
        cdef bint in_place = self.in_place and not self.product.use_double_double
        for i in range(task * n_tiles // self.n_tasks, (task + 1) * n_tiles // self.n_tasks):
            rows = RowSelection(i * tile_rows, min(tile_rows, n_rows - i * tile_rows), NULL)
            values.n_rows = pad_length(rows.n_rows)
            stop = rows.start + rows.n_rows
            schedule_prefetch(tile, &self.layout, RowSelection(stop, min(tile_rows, n_rows - stop), NULL), True)
            if in_place and self.layout.scatters:
                self.apply_to_csr(rows, values, slot)
            elif in_place and rows.n_rows == values.n_rows and not self.product.squared:
                self.apply_to_row_major(tile, rows, values, slot)
            else:
                self.apply_to_tile(tile, rows, values, slot)
            if not self.context.poll_cancellation(worker, self.work / n_tiles):
                return

    cdef bint apply_fused_product(self, FusedProduct product) noexcept nogil:
        """Compute `product` and set `totals`. Return False if the context was cancelled."""
        cdef Py_ssize_t n_outputs = self.n_outputs, n_dense = self.layout.n_dense, task, j, c
        cdef double* total = self.slots
        cdef const double* slot = total
        self.product = product
        for j in range(n_dense if product.vectors else 0):
            for c in range(n_outputs):
                self.dense_vectors[c * self.dense_ld + j] = product.vectors[j * n_outputs + c]
        if not self.context.run_tasks(run_task, <void*>self, self.n_tasks, self.n_workers):
            return False
        # The sums of the sparse columns are long, so those of the last task are added while copying to `product.out`.
        cdef Py_ssize_t first_sparse = PAD + n_outputs * self.dense_ld
        cdef Py_ssize_t n_sparse = self.n_coefficients - n_dense * n_outputs
        cdef Py_ssize_t n_merged_tasks = self.n_tasks if product.use_double_double else self.n_tasks - 1
        for task in range(1, self.n_tasks):
            slot = self.slots + task * self.slot_length
            if product.use_double_double:
                simd.add_double_double(total, total + self.get_low_offset(), slot, slot + self.get_low_offset(),
                                       self.slot_length)
                continue
            for j in range(PAD if not product.out else self.slot_length if task < n_merged_tasks else first_sparse):
                total[j] += slot[j]
        if not product.out:
            return True
        for j in range(n_dense):
            for c in range(n_outputs):
                product.out[j * n_outputs + c] = total[PAD + c * self.dense_ld + j]
        cdef double* out = product.out + n_dense * n_outputs
        cdef Py_ssize_t n_sparse_columns = n_sparse // n_outputs
        if product.use_double_double:
            for j in range(n_sparse_columns):
                for c in range(n_outputs):
                    out[j * n_outputs + c] = total[first_sparse + c * n_sparse_columns + j]
        elif 0 < n_merged_tasks < self.n_tasks:
            for j in range(n_sparse):
                out[j] = total[first_sparse + j] + slot[first_sparse + j]
        else:
            memcpy(out, total + first_sparse, n_sparse * sizeof(double))
        return True

    def pack_coefficients(self, coefficients):
        """Convert `coefficients`, of shape (1 + width, n_outputs), to a vector in layout order."""
        coefficients = np.ascontiguousarray(coefficients, np.float64)
        if coefficients.shape != (1 + self.table.view.width, self.n_outputs):
            raise ValueError(f"coefficients must have shape {(1 + self.table.view.width, self.n_outputs)}, "
                             f"not {coefficients.shape}")
        if self.layout.n_categorical == 0 and self.table.view.n_parts == 1:
            return coefficients
        positions = self.get_column_positions()
        return np.where(positions[:, None] < 0, 0, coefficients[positions])

    def get_column_positions(self):
        """Return the index in [1, X] of each layout column, or -1 for a discard column."""
        return np.array(<const Py_ssize_t[:self.layout.n_columns]>self.layout.position)

    def unpack_coefficients(self, vector):
        """Invert `pack_coefficients`."""
        if self.layout.n_categorical == 0 and self.table.view.n_parts == 1:
            return np.array(vector).reshape(-1, self.n_outputs)
        # Discard columns have position -1, so they are written to an extra last row, which is sliced off.
        coefficients = np.empty((2 + self.table.view.width, self.n_outputs))
        coefficients[self.get_column_positions()] = vector.reshape(-1, self.n_outputs)
        return coefficients[:1 + self.table.view.width]

    def multiply_adjoint(self, multipliers, bint squared=False):
        """Return [1, X - shift]' @ multipliers. If `squared`, the matrix entries are squared first."""
        multipliers = np.ascontiguousarray(multipliers, np.float64)
        if multipliers.shape != (self.table.view.n_rows, self.n_outputs):
            raise ValueError(f"multipliers must have shape {(self.table.view.n_rows, self.n_outputs)}, "
                             f"not {multipliers.shape}")
        vector = np.empty(self.n_coefficients)
        cdef FusedProduct product = FusedProduct(NULL, read_row_major, get_pointer(multipliers), get_pointer(vector),
                                                 squared, False)
        with nogil:
            self.apply_fused_product(product)
        self.context.check_status()
        return self.unpack_coefficients(vector)

    def predict(self, coefficients, int link, bint use_softmax):
        """Return the means or the class probabilities, and whether any linear predictor is non-finite.

        With `use_softmax`, a single output is the log-odds of the second of two classes.
        """
        vector = self.pack_coefficients(coefficients)
        output = np.empty((self.table.view.n_rows, max(self.n_outputs, 1 + use_softmax)))
        cdef PredictionOutput prediction = PredictionOutput(get_pointer(output), use_softmax, <Link>link)
        cdef FusedProduct product = FusedProduct(get_pointer(vector), write_predictions, &prediction, NULL, False,
                                                 False)
        with nogil:
            self.apply_fused_product(product)
        self.context.check_status()
        return output, self.totals[0] > 0
