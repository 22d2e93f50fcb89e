"""`fastreg.kernels` on unweighted NumPy arrays of one tile, for which setting up a pass would dominate.

Each function returns None for input that it does not cover, and for an invalid value, which the full path then reports.
"""

from libc.math cimport isfinite
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.raw_sums cimport MAX_PLAIN_WIDTH
from fastreg._engine.table cimport describe_array
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport (
    FLOAT64, GRAM_PANEL, PAD, Columns, InPlaceMatrix, Matrix, RowSelection, StridedBlock, pad_length,
)

import numpy as np

cdef object ndarray = np.ndarray, empty = np.empty

cdef enum:
    MAX_TILE_ROWS = 256
    MAX_IN_PLACE_ENTRIES = 1 << 17  # a larger array leaves L2 between the two products, and gains from threads
    PANEL_WIDTH = 2 * PAD  # whole cache lines of the result
    PRODUCTS_PER_CYCLE = 6


cdef struct GramTask:
    Columns x
    double* buffers  # for each worker, PANEL_WIDTH sums for each column of x
    double* panels  # for each worker, the scratch of `add_gram`
    double* out


cdef bint describe_plain_array(StridedBlock* block, object values, int ndim) except -1:
    if type(values) is not ndarray or values.ndim != ndim:
        return False
    try:
        describe_array(block, values)
    except (TypeError, ValueError):
        return False
    return block.n_rows > 0 and 0 < block.n_columns <= MAX_PLAIN_WIDTH


cdef Columns pack_padded(const StridedBlock* block, double* memory) noexcept nogil:
    """`memory` has `get_packed_length(block)` doubles."""
    cdef Columns x = Columns(memory, block.n_columns, pad_length(block.n_rows), pad_length(block.n_rows) | PAD, 0)
    cdef Py_ssize_t n_padding_columns = pad_length(x.n_columns) - x.n_columns, j
    for j in range(x.n_columns):
        memset(memory + j * x.stride + x.n_rows - PAD, 0, PAD * sizeof(double))
    memset(memory + x.n_columns * x.stride, 0, n_padding_columns * x.stride * sizeof(double))
    simd.pack_block(block, RowSelection(0, block.n_rows, NULL), NULL, memory, x.stride, NULL)
    return x


cdef inline Py_ssize_t get_packed_length(const StridedBlock* block) noexcept nogil:
    return pad_length(block.n_columns) * (pad_length(block.n_rows) | PAD)


cdef double* pack_vector(const StridedBlock* block, double* out) noexcept nogil:
    memset(out + pad_length(block.n_rows) - PAD, 0, PAD * sizeof(double))
    simd.pack_block(block, RowSelection(0, block.n_rows, NULL), NULL, out, 0, NULL)
    return out


cdef object export_finite(const double* values, Py_ssize_t n_values):
    cdef Py_ssize_t j
    for j in range(n_values):
        if not isfinite(values[j]):
            return None
    result = empty(n_values)
    memcpy(get_pointer(result), values, n_values * sizeof(double))
    return result


cdef void write_gram_panel(void* task_data, Py_ssize_t index, int worker) noexcept nogil:
    """Multiply one panel of columns by itself and by the later ones, and write both triangles."""
    cdef const GramTask* task = <const GramTask*>task_data
    cdef Py_ssize_t width = task.x.n_columns, stride = task.x.stride, first = index * PANEL_WIDTH, i, j
    cdef Py_ssize_t n_panel = min(<Py_ssize_t>PANEL_WIDTH, width - first), n_later = width - first - n_panel
    cdef Columns panel = Columns(task.x.data + first * stride, n_panel, task.x.n_rows, stride, 0)
    cdef double* sums = task.buffers + worker * pad_length(width) * PANEL_WIDTH
    cdef double* out = task.out + first * width + first
    memset(sums, 0, pad_length(width - first) * PANEL_WIDTH * sizeof(double))
    simd.add_gram(panel, NULL, task.panels + worker * 2 * GRAM_PANEL * stride, Matrix(sums, PANEL_WIDTH, 0), NULL)
    if n_later:
        simd.add_cross_products(panel, Columns(panel.data + n_panel * stride, n_later, panel.n_rows, stride, 0), 1,
                                Matrix(sums + n_panel * PANEL_WIDTH, PANEL_WIDTH, 0))
    for j in range(n_panel):
        for i in range(j):
            out[j * width + i] = sums[j * PANEL_WIDTH + i]
        for i in range(j, width - first):
            out[j * width + i] = sums[i * PANEL_WIDTH + j]
    for i in range(n_panel, width - first):
        memcpy(out + i * width, sums + i * PANEL_WIDTH, PANEL_WIDTH * sizeof(double))


def compute_short_gram(X, y, threads):
    """Return X'X, or (X'X, X'y) unless `y` is None."""
    cdef StridedBlock features, target
    if not describe_plain_array(&features, X, 2) or features.n_rows > MAX_TILE_ROWS:
        return None
    if y is not None and not (describe_plain_array(&target, y, 1) and target.n_rows == features.n_rows):
        return None
    cdef ExecutionContext context = ExecutionContext.__new__(ExecutionContext, threads)
    cdef Py_ssize_t width = features.n_columns, ld = pad_length(width), stride = pad_length(features.n_rows) | PAD, j
    cdef Py_ssize_t n_panels = (width + PANEL_WIDTH - 1) // PANEL_WIDTH
    cdef int n_workers = context.choose_worker_count(width * width * (1.0 + stride / (2 * PRODUCTS_PER_CYCLE)))
    cdef Arena arena = Arena.__new__(Arena)
    cdef GramTask task
    task.buffers = arena.allocate_doubles(n_workers * (ld * PANEL_WIDTH + 2 * GRAM_PANEL * stride) + ld * stride)
    task.panels = task.buffers + n_workers * ld * PANEL_WIDTH
    matrix = empty((width, width))
    task.out = get_pointer(matrix)
    with nogil:
        task.x = pack_padded(&features, task.panels + n_workers * 2 * GRAM_PANEL * stride)
        context.run_tasks(write_gram_panel, &task, n_panels, n_workers)
    context.check_status()
    for j in range(width):
        if not isfinite(task.out[j * width + j]):
            return None
    if y is None:
        return matrix
    memset(task.buffers, 0, ld * sizeof(double))
    simd.project(task.x, pack_vector(&target, task.panels), task.buffers, NULL)
    cross_products = export_finite(task.buffers, width)
    return None if cross_products is None else (matrix, cross_products)


cdef void add_in_place_gradient(const StridedBlock* features, const double* y, const double* params,
                                const double* zeros, double* residuals, double* gradient) noexcept nogil:
    """The last PAD rows overlap those before them, and get a zero residual where they do."""
    cdef InPlaceMatrix x = InPlaceMatrix(features.data, NULL, features.n_columns, features.row_stride, sizeof(double))
    cdef RowSelection[2] ranges = [RowSelection(0, features.n_rows & -PAD, NULL),
                                   RowSelection(features.n_rows - PAD, PAD, NULL)]
    cdef Py_ssize_t i, k
    for k in range(2 if features.n_rows % PAD else 1):
        for i in range(ranges[k].n_rows):
            residuals[i] = -y[ranges[k].start + i]
        simd.multiply_in_place(&x, ranges[k], zeros, params, residuals, NULL)
        memset(residuals, 0, k * (PAD - features.n_rows % PAD) * sizeof(double))
        simd.project_in_place(&x, ranges[k], zeros, residuals, gradient, NULL)


def compute_short_gradient(X, y, params, threads):
    """Return X'(X params - y). It uses one thread, but validates `threads`."""
    if threads is not None:
        ExecutionContext(threads)
    cdef StridedBlock features, target, coefficients
    if not (describe_plain_array(&features, X, 2) and describe_plain_array(&target, y, 1)
            and describe_plain_array(&coefficients, params, 1)
            and target.n_rows == features.n_rows and coefficients.n_rows == features.n_columns):
        return None
    cdef Py_ssize_t width = features.n_columns, ld = pad_length(width), n_rows = pad_length(features.n_rows), i
    cdef bint in_place = (
        features.dtype == FLOAT64 and not features.is_byte_swapped and features.column_stride == sizeof(double)
        and width >= simd.lanes and features.n_rows >= PAD
    )
    if n_rows * width > MAX_IN_PLACE_ENTRIES if in_place else n_rows > MAX_TILE_ROWS:
        return None
    cdef Arena arena = Arena.__new__(Arena)
    cdef double* gradient = arena.allocate_doubles(3 * ld + 2 * n_rows
                                                   + (0 if in_place else get_packed_length(&features)))
    cdef double* vector = gradient + 2 * ld
    cdef double* outcomes = vector + ld
    cdef double* residuals = outcomes + n_rows
    cdef Columns x
    with nogil:
        memset(gradient, 0, 2 * ld * sizeof(double))
        pack_vector(&coefficients, vector)
        pack_vector(&target, outcomes)
        if in_place:
            add_in_place_gradient(&features, outcomes, vector, gradient + ld, residuals, gradient)
        else:
            x = pack_padded(&features, residuals + n_rows)
            simd.multiply(x, Matrix(vector, ld, 0), Columns(residuals, 1, n_rows, n_rows, 0), False, NULL)
            for i in range(n_rows):
                residuals[i] -= outcomes[i]
            simd.project(x, residuals, gradient, NULL)
    return export_finite(gradient, width)
