# Convert vectors and sums between the order [1, X, y] and the order of a ColumnLayout.

from libc.string cimport memcpy, memset

from fastreg._engine.reductions cimport PassRequest, SumsView, count_equations, get_sums_length, view_sums
from fastreg._engine.tile cimport ColumnLayout
from fastreg._simd.interface cimport PAD, Matrix, pad_length


cdef inline void permute_to_layout(const ColumnLayout* layout, const double* values, Py_ssize_t n_values,
                                   double* out) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(layout.n_columns):
        out[j] = values[layout.position[j]] if 0 <= layout.position[j] < n_values else 0


cdef inline void copy_lower_entry(Matrix source, Py_ssize_t index, Matrix out, Py_ssize_t row,
                                  Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t destination = max(row, column) * out.ld + min(row, column)
    out.data[out.low_offset + destination] = source.data[source.low_offset + index]
    out.data[destination] = source.data[index]


cdef inline void permute_from_layout(const ColumnLayout* layout, const PassRequest* request, Py_ssize_t ld,
                                     double* start, double* out) noexcept nogil:
    """Copy the sums at `start`, which have a block in layout order for each equation, to `out`.

    There, column j of [1, X, y] has the index j * n_equations + equation.
    """
    cdef Py_ssize_t n_equations = count_equations(request), block_ld = ld // n_equations
    cdef Py_ssize_t n_block_columns = min(layout.n_columns, block_ld)
    cdef SumsView layout_sums = view_sums(start, ld, request.use_double_double)
    cdef SumsView table_sums = view_sums(out, pad_length(n_equations * request.n_columns), request.use_double_double)
    cdef Py_ssize_t sums_size = get_sums_length(table_sums.matrix.ld, request.needs_matrix)
    cdef Py_ssize_t layout_sums_size = get_sums_length(ld, request.needs_matrix)
    cdef Py_ssize_t c, d, i, j, row, column, source, destination
    memset(out, 0, (2 if request.use_double_double else 1) * sums_size * sizeof(double))
    memcpy(table_sums.maxima, layout_sums.maxima, PAD * sizeof(double))
    memcpy(table_sums.totals, layout_sums.totals, PAD * sizeof(double))
    for c in range(n_equations):
        for i in range(n_block_columns):
            row = layout.position[i]
            if not 0 <= row < request.n_columns:
                continue
            source, destination = c * block_ld + i, row * n_equations + c
            table_sums.max_abs[destination] = layout_sums.max_abs[source]
            table_sums.max_fraction[destination] = layout_sums.max_fraction[source]
            table_sums.gradient[destination] = layout_sums.gradient[source]
            if request.use_double_double:
                table_sums.gradient[sums_size + destination] = layout_sums.gradient[layout_sums_size + source]
            table_sums.squares[destination] = layout_sums.squares[source]
            table_sums.products[destination] = layout_sums.products[source]
            for d in range(c + 1 if request.needs_matrix else 0):
                for j in range(i + 1):
                    column = layout.position[j]
                    if not 0 <= column < request.n_columns:
                        continue
                    copy_lower_entry(layout_sums.matrix, source * ld + d * block_ld + j, table_sums.matrix, destination,
                                     column * n_equations + d)
                    if d < c:  # the block is symmetric, and only its lower triangle was summed
                        copy_lower_entry(layout_sums.matrix, source * ld + d * block_ld + j, table_sums.matrix,
                                         row * n_equations + d, column * n_equations + c)
