# Reductions without coefficients: moments, response statistics and standardisation. Included by reductions.pyx.

from libc.math cimport fma

from fastreg._engine.double_double_rows cimport complete_low_parts
from fastreg._simd.interface cimport GRAM_PANEL, pad_length


cdef void add_weights(const Tile* tile, const SumsView* sums) noexcept nogil:
    sums.totals[<int>N_ACTIVE] += tile.n_active
    if tile.weighted:
        sums.totals[<int>LOG_WEIGHT] += simd.log_of_product(tile.weight, tile.x.n_rows)


cdef Columns weight_columns(Columns x, const double* weight, double* out) noexcept nogil:
    """Return weight * x in the precision of `x`, stored in `out`."""
    cdef Columns weighted = Columns(out, x.n_columns, x.n_rows, x.stride, PAD * x.stride if x.low_offset else 0)
    cdef const double* column
    cdef Py_ssize_t i, j
    for j in range(x.n_columns):
        column, out = x.data + j * x.stride, weighted.data + j * x.stride
        for i in range(x.n_rows):
            out[i] = weight[i] * column[i]
        for i in range(x.n_rows if x.low_offset else 0):
            out[weighted.low_offset + i] = fma(weight[i], column[i], -out[i]) + weight[i] * column[x.low_offset + i]
    return weighted


cdef void add_target_products(Columns x, Py_ssize_t n_leading, const double* weight, double* panel,
                              Matrix out) noexcept nogil:
    """For each column after the first `n_leading`, a multiple of PAD, add its square and its products with those.

    Least squares needs no product of two targets. Omitting them makes the cost linear in the number of targets.
    """
    cdef Columns leading = Columns(x.data, n_leading, x.n_rows, x.stride, x.low_offset), targets, weighted
    cdef Py_ssize_t step = <Py_ssize_t>PAD if x.low_offset else GRAM_PANEL, first, j
    cdef double* diagonal
    for first from n_leading <= first < x.n_columns by step:
        targets = Columns(x.data + first * x.stride, min(step, x.n_columns - first), x.n_rows, x.stride, x.low_offset)
        weighted = weight_columns(targets, weight, panel) if weight else targets
        simd.add_cross_products(leading, weighted, 1, Matrix(out.data + first * out.ld, out.ld, out.low_offset))
        diagonal = out.data + first * out.ld + first
        if x.low_offset:
            simd.add_cross_products(targets, weighted, 1, Matrix(diagonal, out.ld, out.low_offset))
            continue
        for j in range(targets.n_columns):
            diagonal[j * out.ld + j] += simd.dot(targets.data + j * x.stride, weighted.data + j * x.stride, x.n_rows)


cdef void add_moments(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                      const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Columns x = tile.x, y = tile.x
    cdef Py_ssize_t n_features = layout.n_dense - layout.view.n_targets, j
    cdef bint with_targets = request.n_columns > 1 + layout.view.width
    x.n_columns = layout.n_dense if with_targets else n_features
    if request.use_double_double:
        simd.measure_columns(view_columns(tile, x.data + x.low_offset, x.n_columns), NULL, sums.max_fraction)
        complete_low_parts(tile, x, request.shift)
        # Transformed values can be integers and yet carry the rounding errors of the stored ones.
        for j in range(x.n_columns if tile.has_low_parts else 0):
            sums.max_fraction[j] = 1
    if tile.offset and with_targets:
        y.data = get_target(layout, tile, 0)
        y.n_columns = layout.view.n_targets
        simd.subtract_offset(y, tile.offset, x.data, request.shift + n_features)
    if request.use_double_double or request.needs_max_abs:
        simd.measure_columns(x, sums.max_abs, NULL)
        if has_entries(request, tile):
            measure_entries(tile.entries, sums, request.use_double_double)
    add_weights(tile, sums)
    cdef const double* weight = tile.weight if tile.weighted else NULL
    cdef Columns leading = x
    cdef Matrix out = Matrix(sums.matrix.data, sums.matrix.ld, sums.matrix.low_offset if x.low_offset else 0)
    if x.n_columns <= pad_length(n_features) + PAD:
        add_gram(request, workspace, x, weight, sums)
        return
    leading.n_columns = pad_length(n_features)
    simd.add_gram(leading, weight, workspace.panel, out, &tile.prefetch_state)
    add_target_products(x, leading.n_columns, weight, workspace.panel, out)
    if has_entries(request, tile):
        simd.add_sparse_gram(x, tile.entries, tile.weight, workspace.row_major, out)


cdef void add_column_moments(const PassRequest* request, const ColumnLayout* layout, Tile* tile,
                             const SumsView* sums) noexcept nogil:
    cdef Columns x = tile.x
    cdef SparseEntries entries = tile.entries
    cdef const double* y = get_target(layout, tile, 0) if layout.view.n_targets else x.data
    cdef Py_ssize_t j, k
    simd.project(x, x.data, sums.gradient, &tile.prefetch_state)
    simd.project(x, y, sums.products, &tile.prefetch_state)
    for j in range(x.n_columns):
        sums.squares[j] += simd.dot(x.data + j * x.stride, x.data + j * x.stride, x.n_rows)
    if request.needs_max_abs:
        simd.measure_columns(x, sums.max_abs, NULL)
    if has_entries(request, tile):
        if request.needs_max_abs:
            measure_entries(entries, sums, False)
        simd.project_sparse(entries, x.data, sums.gradient)
        simd.project_sparse(entries, y, sums.products)
        for k in range(entries.row_start[entries.n_rows]):
            sums.squares[entries.index[k]] += entries.value[k] * entries.value[k]


cdef void write_standardized(const PassRequest* request, const Tile* tile) noexcept nogil:
    """request.vectors holds the mean of each shifted column, then its scale factor."""
    cdef const double* mean = request.vectors.data
    cdef const double* factor = mean + request.vectors.ld
    cdef Py_ssize_t width = request.n_columns - 1, i, j
    cdef double* row = request.output + tile.rows.start * width
    for i in range(tile.rows.n_rows):
        for j in range(1, request.n_columns):
            row[i * width + j - 1] = (tile.x.data[j * tile.x.stride + i] - mean[j]) * factor[j]


cdef inline bint has_fractions(const Tile* tile, const double* y) noexcept nogil:
    cdef double fraction = 0
    simd.measure_columns(view_columns(tile, <double*>y, 1), NULL, &fraction)
    return fraction > 0


cdef void add_response_statistics(const PassRequest* request, const ColumnLayout* layout, Tile* tile,
                                  const SumsView* sums) noexcept nogil:
    cdef const double* y = get_target(layout, tile, request.target)
    cdef double* weighted_counts = tile.row_buffers[0]
    cdef Distribution distribution = request.family.distribution
    cdef Py_ssize_t n = tile.x.n_rows, i
    add_weights(tile, sums)
    tile.has_invalid_value |= not simd.has_valid_outcomes(&request.family, y, tile.weight, n)
    sums.totals[<int>WEIGHT] += simd.dot(tile.weight, tile.x.data, n)
    sums.totals[<int>OUTCOME] += simd.dot(tile.weight, y, n)
    if tile.offset or distribution not in (BINOMIAL, POISSON, GAMMA) or (
        distribution == BINOMIAL and has_fractions(tile, y)
    ):
        sums.maxima[<int>NEEDS_NULL_FIT] = 1
    elif distribution == POISSON:
        for i in range(n):
            weighted_counts[i] = tile.weight[i] * y[i]
        sums.totals[<int>Y_LOG_Y] += simd.sum_of_logs(y, weighted_counts, n)
    sums.totals[<int>LOGLIK_CONSTANT] += simd.compute_loglik_constant(&request.family, y, tile.weight, n,
                                                                      request.has_frequency_weights)
    if tile.offset:
        sums.totals[<int>OFFSET] += simd.dot(tile.weight, tile.offset, n)
        for i in range(n):
            sums.maxima[<int>LARGEST_OFFSET] = max(sums.maxima[<int>LARGEST_OFFSET], tile.offset[i])
            sums.maxima[<int>LARGEST_NEGATED_OFFSET] = max(sums.maxima[<int>LARGEST_NEGATED_OFFSET], -tile.offset[i])
