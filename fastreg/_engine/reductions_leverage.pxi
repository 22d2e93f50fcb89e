# The squared norm of request.inverse_cholesky_factor @ x, for leverages and intervals. Included by reductions.pyx.

cdef enum:
    FACTOR_CHUNK = 256  # entries of factor @ x that `compute_sparse_row_norm` keeps on the stack

# x' C x has an error of a few roundings of sum_j x_j^2 C_jj. Above this fraction of that sum it keeps 11 digits.
cdef double MIN_QUADRATIC_FORM_FRACTION = 1e-4


cdef double* compute_squared_norms(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                   Columns x, bint triangular) noexcept nogil:
    """Return |factor @ x|^2 for each row. Unless the layout scatters, workspace.rotated is set to factor @ x."""
    cdef double* squared_norm = workspace.tile.row_buffers[5]
    cdef double* magnitude = workspace.tile.row_buffers[6]
    cdef double min_fraction = MIN_QUADRATIC_FORM_FRACTION
    cdef Columns rotated = view_columns(&workspace.tile, workspace.rotated, x.n_columns)
    cdef Py_ssize_t i
    memset(squared_norm, 0, x.n_rows * sizeof(double))
    if not layout.scatters:
        triangular = triangular or is_lower_triangular(request.inverse_cholesky_factor, x.n_columns)
        simd.multiply(x, request.inverse_cholesky_factor, rotated, triangular, &workspace.tile.prefetch_state)
        add_row_products(rotated, rotated, squared_norm)
        return squared_norm
    if request.quadratic_form.data:
        evaluate_quadratic_form(request.quadratic_form, x, workspace.tile.entries, rotated, squared_norm, magnitude)
    for i in range(workspace.tile.rows.n_rows):
        if not (request.quadratic_form.data and min_fraction * magnitude[i] <= squared_norm[i] < INFINITY):
            squared_norm[i] = compute_sparse_row_norm(request.transposed_factor, x, workspace.tile.entries, i)
    return squared_norm


cdef inline bint is_lower_triangular(Matrix matrix, Py_ssize_t size) noexcept nogil:
    """This costs about as much as one row of a tile, and may save half of the product with all of them."""
    cdef Py_ssize_t i, j
    for i in range(size):
        for j in range(i + 1, size):
            if matrix.data[i * matrix.ld + j] != 0:
                return False
    return True


cdef inline void add_row_products(Columns a, Columns b, double* out) noexcept nogil:
    """Four columns at a time, which loads and stores `out` a quarter as often."""
    cdef const double* left
    cdef const double* right
    cdef Py_ssize_t n_unrolled = a.n_columns & -4, p = a.stride, q = b.stride, i, j
    for j in range(0, n_unrolled, 4):
        left, right = a.data + j * p, b.data + j * q
        for i in range(a.n_rows):
            out[i] = (out[i] + left[i] * right[i] + left[p + i] * right[q + i] + left[2 * p + i] * right[2 * q + i]
                      + left[3 * p + i] * right[3 * q + i])
    for j in range(n_unrolled, a.n_columns):
        left, right = a.data + j * p, b.data + j * q
        for i in range(a.n_rows):
            out[i] += left[i] * right[i]


cdef void evaluate_quadratic_form(Matrix form, Columns x, SparseEntries entries, Columns scratch, double* value,
                                  double* magnitude) noexcept nogil:
    """Add x' C x to `value`, and set `magnitude` to its diagonal terms. `form` is PassRequest.quadratic_form."""
    cdef const double* row
    cdef double total, diagonal_total, cross_terms, term
    cdef Py_ssize_t i, j, a, b, first
    simd.multiply(x, form, scratch, True, NULL)
    memset(magnitude, 0, x.n_rows * sizeof(double))
    for j in range(x.n_columns):
        simd.multiply_sparse(entries, form.data + j * form.ld, scratch.data + j * scratch.stride)
        row, term = x.data + j * x.stride, form.data[j * form.ld + j]
        for i in range(x.n_rows):
            magnitude[i] += row[i] * term * row[i]
    add_row_products(x, scratch, value)
    for i in range(entries.n_rows):
        first, total, diagonal_total = entries.row_start[i], 0, 0
        for a in range(first, entries.row_start[i + 1]):
            row = form.data + entries.index[a] * form.ld
            cross_terms = 0
            for b in range(first, a):
                cross_terms += row[entries.index[b]] * entries.value[b]
            total += cross_terms * entries.value[a]
            diagonal_total += entries.value[a] * row[entries.index[a]] * entries.value[a]
        value[i] += total + diagonal_total
        magnitude[i] += diagonal_total


cdef inline void add_scaled(double* out, double scale, const double* values, Py_ssize_t n_values) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n_values):
        out[k] += scale * values[k]


cdef double compute_sparse_row_norm(Matrix transposed_factor, Columns x, SparseEntries entries,
                                    Py_ssize_t row) noexcept nogil:
    """Return |factor @ x|^2 for one row, as a sum of squares, which does not cancel."""
    cdef double[FACTOR_CHUNK] product
    cdef const double* chunk
    cdef double total = 0
    cdef Py_ssize_t ld = transposed_factor.ld, first, n_values, j
    for first from 0 <= first < ld by FACTOR_CHUNK:
        chunk, n_values = transposed_factor.data + first, min(<Py_ssize_t>FACTOR_CHUNK, ld - first)
        memset(product, 0, n_values * sizeof(double))
        for j in range(x.n_columns):
            add_scaled(product, x.data[j * x.stride + row], chunk + j * ld, n_values)
        for j in range(entries.row_start[row], entries.row_start[row + 1]):
            add_scaled(product, entries.value[j], chunk + entries.index[j] * ld, n_values)
        total += simd.dot(product, product, n_values)
    return total
