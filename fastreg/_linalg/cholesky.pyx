"""Recursive blocked Cholesky factorisation, with the panels and the trailing updates run in parallel."""

from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport export_matrix, export_vector, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport CHOLESKY_PANEL, PAD, Columns, pad_length

import numpy as np

cdef enum:
    PANEL_COLUMNS = 16  # per call of the product kernel, and in the base case of the double-double recursion
    LEAF_COLUMNS = 8  # in the base case of the float64 recursion
    TASK_ROWS = 48
    PANEL_TASK_ROWS = 64  # a multiple of the rows that `substitute_rows` processes together, on every target
    PANEL_CYCLES_PER_ROW = 200
    BLOCK_DEPTH = 192  # terms of a dot product per kernel call, so that the panel's rows stay in L1
    FLOAT64_PRODUCTS_PER_CYCLE = 8  # against about one in double-double


cdef Py_ssize_t get_low_offset(const CholeskySystem* system) noexcept nogil:
    return (count_system_rows(system) + PAD) * system.matrix.ld


cdef inline bint is_unblocked(const CholeskySystem* system) noexcept nogil:
    return system.is_batch or system.size <= PANEL_COLUMNS + PAD


cdef CholeskySystem allocate_system(Py_ssize_t size, Py_ssize_t n_right, bint use_double_double, bint batch,
                                    Arena arena, bint has_inverse=True) except *:
    cdef CholeskySystem system = describe_system(size, n_right, batch, has_inverse)
    allocate_system_memory(&system, use_double_double, arena)
    return system


cdef int allocate_system_memory(CholeskySystem* system, bint use_double_double, Arena arena) except -1 nogil:
    """A system allocated with `use_double_double` also serves float64, with matrix.low_offset set to 0."""
    cdef Py_ssize_t lanes = simd.lanes if system.is_batch else 1, ld = system.matrix.ld, plane = get_low_offset(system)
    system.noise = arena.allocate_doubles(lanes * (2 * ld + (2 if use_double_double else 1) * plane))
    system.pivot = system.noise + lanes * ld
    system.matrix.data = system.pivot + lanes * ld
    system.matrix.low_offset = plane if use_double_double else 0
    if not is_unblocked(system):
        system.panel_backup = arena.allocate_doubles(count_system_rows(system) * CHOLESKY_PANEL)
    return 0


cdef void load_system(const CholeskySystem* system, Matrix lower) noexcept nogil:
    """Initialise a float64 factorisation of the lower triangle `lower`, with zero right-hand sides."""
    cdef Matrix a = system.matrix, identity = get_inverse_factor(system)
    cdef Py_ssize_t i
    memset(a.data, 0, (2 * system.size + system.n_rhs) * a.ld * sizeof(double))
    for i in range(system.size):
        memcpy(a.data + i * a.ld, lower.data + i * lower.ld, (i + 1) * sizeof(double))
        identity.data[i * a.ld + i] = 1


cdef struct MatrixProduct:
    # out[i, j] += sign * b_i . a_j. In a trailing update, row i of b is zero before column i - first_identity, and
    # entries above the diagonal of `out` are not needed.
    Columns a, b
    double sign
    Matrix out
    bint is_trailing_update
    Py_ssize_t first_identity
    void* context


cdef (Py_ssize_t, Py_ssize_t) find_nonzero_range(Columns rows) noexcept nogil:
    """Return the PAD-aligned range outside which all `rows` are zero. This skips half of a triangular matrix."""
    cdef Py_ssize_t start = rows.n_rows, stop = 0, i, j
    cdef const double* row
    for i in range(rows.n_columns):
        row = rows.data + i * rows.stride
        j = 0
        while j < start and row[j] == 0:
            j += 1
        start = j
        j = rows.n_rows
        while j > stop and row[j - 1] == 0:
            j -= 1
        stop = j
    return start & -PAD, pad_length(stop)


cdef void multiply_rows(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const MatrixProduct* product = <const MatrixProduct*>task_data
    cdef Columns a = product.a, b = product.b
    cdef Matrix out = product.out
    cdef Py_ssize_t first = task * TASK_ROWS, start = max(first - product.first_identity, 0) & -PAD, stop = a.n_rows
    cdef Py_ssize_t n_columns, depth, j
    b.data += first * b.stride
    b.n_columns = min(<Py_ssize_t>TASK_ROWS, b.n_columns - first)
    if product.is_trailing_update:
        a.n_columns = min(a.n_columns, first + TASK_ROWS)
    else:
        start, stop = find_nonzero_range(b)
    while start < stop:
        depth = min(<Py_ssize_t>BLOCK_DEPTH, stop - start)
        for j from 0 <= j < a.n_columns by PANEL_COLUMNS:
            n_columns = min(<Py_ssize_t>PANEL_COLUMNS, a.n_columns - j)
            simd.add_cross_products(Columns(a.data + j * a.stride + start, n_columns, depth, a.stride, a.low_offset),
                                    Columns(b.data + start, b.n_columns, depth, b.stride, b.low_offset), product.sign,
                                    Matrix(out.data + first * out.ld + j, out.ld, out.low_offset))
        if not (<ExecutionContext>product.context).poll_cancellation(worker, TASK_ROWS * a.n_columns * depth):
            return
        start += depth


cdef bint run_product(MatrixProduct* product) noexcept nogil:
    cdef double work = <double>product.a.n_columns * product.b.n_columns * product.a.n_rows
    if not product.out.low_offset:
        work /= FLOAT64_PRODUCTS_PER_CYCLE
    cdef int n_workers = (<ExecutionContext>product.context).choose_worker_count(work)
    cdef Py_ssize_t n_tasks = (product.b.n_columns + TASK_ROWS - 1) // TASK_ROWS
    return (<ExecutionContext>product.context).run_tasks(multiply_rows, product, n_tasks, n_workers)


cdef bint multiply_transposed(Matrix b, Py_ssize_t n_rows, Matrix a, Py_ssize_t n_columns, Matrix out,
                              ExecutionContext context) noexcept nogil:
    """out = b @ a.T, for matrices from Arena.allocate_matrix with equal column counts. All or none have low parts."""
    cdef MatrixProduct product = MatrixProduct(Columns(a.data, n_columns, a.ld, a.ld, a.low_offset),
                                               Columns(b.data, n_rows, b.ld, b.ld, b.low_offset), 1, out, False, 0,
                                               <void*>context)
    memset(out.data, 0, (out.low_offset + n_rows * out.ld) * sizeof(double))
    return run_product(&product)


cdef struct PanelSolve:
    # Columns `first` to `last` - 1 of the `n_rows` rows from row `last`.
    const CholeskySystem* system
    Py_ssize_t first, last, n_rows, n_tasks
    bint may_drop_column
    void* context


cdef inline void copy_panel_rows(const PanelSolve* panel, Py_ssize_t first_row, Py_ssize_t end_row,
                                 bint restores) noexcept nogil:
    """Copy the rows to `panel_backup`, or from it if `restores`."""
    cdef Matrix a = panel.system.matrix
    cdef size_t row_bytes = (panel.last - panel.first) * sizeof(double)
    cdef double* entries
    cdef double* backup
    cdef Py_ssize_t i
    for i in range(first_row, end_row):
        entries = a.data + i * a.ld + panel.first
        backup = panel.system.panel_backup + i * CHOLESKY_PANEL
        memcpy(entries if restores else backup, backup if restores else entries, row_bytes)


cdef void solve_panel_rows(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    """Column j of U is v / sqrt(pivot_j), so the column is kept if sum_k U[k, j]^2 noise_k < 1.

    That holds if each task's part of the sum is below 1 / n_tasks. A factor of 2 covers the rounding errors.
    """
    cdef PanelSolve* panel = <PanelSolve*>task_data
    cdef const CholeskySystem* system = panel.system
    cdef Py_ssize_t first_row = panel.last + task * PANEL_TASK_ROWS, identity_row = system.size + system.n_rhs, i, j
    cdef Py_ssize_t end_row = min(first_row + PANEL_TASK_ROWS, panel.last + panel.n_rows)
    cdef Py_ssize_t n_columns = panel.last - panel.first
    cdef double[CHOLESKY_PANEL] noise_ratios
    cdef const double* row
    cdef double noise
    copy_panel_rows(panel, first_row, end_row, False)
    simd.substitute_rows(system, panel.first, panel.last, first_row, end_row - first_row)
    memset(noise_ratios, 0, sizeof(noise_ratios))
    for i in range(max(first_row, identity_row), end_row):
        row, noise = system.matrix.data + i * system.matrix.ld + panel.first, system.noise[i - identity_row]
        for j in range(n_columns):
            noise_ratios[j] += row[j] * noise * row[j]
    for j in range(n_columns):
        if not 2 * panel.n_tasks * noise_ratios[j] < 1:
            panel.may_drop_column = True
    (<ExecutionContext>panel.context).poll_cancellation(worker, PANEL_TASK_ROWS * PANEL_CYCLES_PER_ROW)


cdef bint try_factor_panel(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last,
                           ExecutionContext context) noexcept nogil:
    """Factor the diagonal block, and then the other rows in parallel, assuming that no column is dropped.

    If one may be, restore the columns and return False.
    """
    cdef Matrix a = system.matrix
    cdef Py_ssize_t n_rows = system.size + system.n_rhs - (0 if system.has_inverse else last), j
    cdef PanelSolve panel = PanelSolve(system, first, last, n_rows, (n_rows + PANEL_TASK_ROWS - 1) // PANEL_TASK_ROWS,
                                       False, <void*>context)
    cdef CholeskySystem diagonal_block = CholeskySystem(Matrix(a.data + first * a.ld + first, a.ld, 0), last - first, 0,
                                                        False, False, system.noise + first, system.pivot + first, NULL)
    copy_panel_rows(&panel, first, last, False)
    simd.eliminate_columns(&diagonal_block, 0, last - first)
    for j in range(first, last):
        if not system.pivot[j]:
            copy_panel_rows(&panel, first, last, True)
            return False
    if context.run_tasks(solve_panel_rows, &panel, panel.n_tasks,
                         context.choose_worker_count(n_rows * PANEL_CYCLES_PER_ROW)) and panel.may_drop_column:
        copy_panel_rows(&panel, first, last + n_rows, True)
        return False
    return True


cdef bint factor_columns(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last, bint tries_panels,
                         ExecutionContext context) noexcept nogil:
    """Factor columns `first` to `last` - 1, from which all earlier columns have been eliminated."""
    cdef Matrix a = system.matrix
    cdef Py_ssize_t n_columns = last - first, identity_row = system.size + system.n_rhs
    if tries_panels and n_columns <= CHOLESKY_PANEL:
        if try_factor_panel(system, first, last, context):
            return not context.cancel_flag[0]
        tries_panels = False
    if n_columns <= (PANEL_COLUMNS if a.low_offset else LEAF_COLUMNS):
        simd.eliminate_columns(system, first, last)
        return context.poll_cancellation(0, identity_row * n_columns * n_columns)
    cdef Py_ssize_t alignment = <Py_ssize_t>CHOLESKY_PANEL if tries_panels else PAD
    cdef Py_ssize_t middle = first + (n_columns // 2 + alignment - 1) // alignment * alignment
    # The rows from `middle` up to the last one that is nonzero in these columns.
    cdef double* rows = a.data + middle * a.ld
    cdef Py_ssize_t n_rows = identity_row - (0 if system.has_inverse else middle)
    cdef MatrixProduct product = MatrixProduct(
        Columns(rows + first, last - middle, middle - first, a.ld, a.low_offset),
        Columns(rows + first, n_rows, middle - first, a.ld, a.low_offset),
        -1, Matrix(rows + middle, a.ld, a.low_offset), True, identity_row - middle + first, <void*>context,
    )
    return (factor_columns(system, first, middle, tries_panels, context) and run_product(&product)
            and factor_columns(system, middle, last, tries_panels, context))


cdef bint factor_system(const CholeskySystem* system, ExecutionContext context) noexcept nogil:
    cdef Matrix a = system.matrix
    cdef Py_ssize_t row
    if is_unblocked(system):
        simd.eliminate_columns(system, 0, system.size)
        return True
    if not factor_columns(system, 0, system.size, not a.low_offset, context):
        return False
    # The kernels write whole vectors, which leaves undefined values after the last column.
    for row in range(count_system_rows(system)):
        memset(a.data + row * a.ld + system.size, 0, (a.ld - system.size) * sizeof(double))
    return True


cdef void apply_inverse(const CholeskySystem* system, const double* b, double* scratch, double* x) noexcept nogil:
    """x = U U' b. On return `scratch` holds U' b, padded with zeros."""
    cdef Matrix inverse_factor = get_inverse_factor(system)
    cdef Py_ssize_t size = system.size, padded_size = pad_length(size), i, j
    cdef const double* row
    cdef double factor
    memset(scratch, 0, padded_size * sizeof(double))
    for i in range(size):
        row = inverse_factor.data + i * inverse_factor.ld
        factor = b[i]
        for j in range(i, size):
            scratch[j] += factor * row[j]
    for i in range(size):
        j = i & -PAD
        x[i] = simd.dot(inverse_factor.data + i * inverse_factor.ld + j, scratch + j, padded_size - j)


def factor_matrix(matrix, noise, ExecutionContext context not None):
    """Factor a symmetric matrix in float64, dropping the columns whose pivots are within `noise`.

    Return the pivots, U = L^-T, and for each dropped column the linear combination of columns that is zero. The rule
    for dropping a column is in _simd/interface.pxd.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t size = len(matrix), row
    if np.shape(matrix) != (size, size) or np.shape(noise) != (size,):
        raise ValueError("matrix must be square, and noise must have one entry per column; "
                         f"got shapes {np.shape(matrix)} and {np.shape(noise)}")
    cdef CholeskySystem system = allocate_system(size, 0, False, False, arena)
    matrix = np.ascontiguousarray(matrix, np.float64)
    # The page faults of a wide system would delay Ctrl-C if `load_system` took them all at once.
    for row in range(count_system_rows(&system)):
        memset(system.matrix.data + row * system.matrix.ld, 0, system.matrix.ld * sizeof(double))
        PyErr_CheckSignals()
    load_system(&system, Matrix(get_pointer(matrix), size, 0))
    system.noise = arena.copy_vector(noise)
    with nogil:
        factor_system(&system, context)
    context.check_status()
    inverse_factor = export_matrix(get_inverse_factor(&system), size, size)
    return export_vector(system.pivot, size), inverse_factor, extract_dependencies(&system)


cdef object extract_dependencies(const CholeskySystem* system):
    cdef Py_ssize_t j, size = system.size
    dropped = [j for j in range(size) if system.pivot[j] == 0]
    rows = np.zeros((len(dropped), size))
    cdef double* row = get_pointer(rows)
    for j in dropped:
        memcpy(row, system.matrix.data + j * system.matrix.ld, j * sizeof(double))
        row[j] = 1
        row += size
    return rows


def matmul_transposed(b, a, ExecutionContext context not None):
    """Return b @ a.T, bitwise independent of the thread count, which BLAS does not guarantee."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n_rows = len(b), n_columns = len(a)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
        raise ValueError(f"b and a must be 2-D with equal column counts; got shapes {b.shape} and {a.shape}")
    cdef Matrix left = arena.copy_matrix(b), right = arena.copy_matrix(a)
    cdef Matrix out = arena.allocate_matrix(n_rows, n_columns)
    with nogil:
        multiply_transposed(left, n_rows, right, n_columns, out, context)
    context.check_status()
    return export_matrix(out, n_rows, n_columns)
