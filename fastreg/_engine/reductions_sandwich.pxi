# The reductions of robust covariances, in float64 or in double-double. Included by reductions.pyx.
#
# In double-double, request.vectors holds the coefficients of the shifted columns, then the high and the low parts of
# a correction to them, in request.basis. Each row's score and curvature are float64 values at the coefficients, and
# are the same in every pass. The correction is the least squares step that INFORMATION gives, so it removes the
# component of the scores' rounding errors that the columns explain.

from fastreg._simd.fixed_effects_interface cimport FixedEffectKernels

# Above this leverage, a double-double pass does not round the leverage before it subtracts it from 1. The leverages
# sum to the rank, so there are few such rows.
cdef double MAX_FLOAT64_LEVERAGE = 0.9


cdef inline void add_product(double* high, double* low, double a_high, double a_low, double b_high,
                             double b_low) noexcept nogil:
    """(high, low) += a * b, for double-double scalars."""
    cdef double product = a_high * b_high, total = high[0] + product, rounded_product = total - high[0]
    cdef double error = (high[0] - (total - rounded_product)) + (product - rounded_product)
    error += low[0] + fma(a_high, b_high, -product) + (a_high * b_low + a_low * b_high)
    high[0] = total + error
    rounded_product = high[0] - total
    low[0] = (total - (high[0] - rounded_product)) + (error - rounded_product)


cdef void add_tile_product(const PassRequest* request, const Tile* tile, Columns x, Matrix vector, double sign,
                           double* high, double* low) noexcept nogil:
    """(high, low) += sign * [x, tile.entries] @ vector, in double-double."""
    cdef SparseEntries entries = tile.entries
    cdef Py_ssize_t i, k, j
    simd.add_linear_combination(high, low, x, vector, sign)
    for i in range(entries.n_rows if has_entries(request, tile) else 0):
        for k in range(entries.row_start[i], entries.row_start[i + 1]):
            j = entries.index[k]
            add_product(high + i, low + i, sign * entries.value[k], 0, vector.data[j],
                        vector.data[vector.low_offset + j] if vector.low_offset else 0)


cdef void whiten_in_place(Tile* tile, Columns x, Matrix basis) noexcept nogil:
    """x = basis @ x in double-double. The column of ones is kept, since it may also be tile.weight."""
    cdef double* high = tile.row_buffers[5]
    cdef double* low = tile.row_buffers[6]
    cdef size_t n_bytes = x.n_rows * sizeof(double)
    cdef Py_ssize_t c
    for c in range(x.n_columns - 1, 0, -1):
        memset(high, 0, n_bytes)
        memset(low, 0, n_bytes)
        x.n_columns = c + 1
        simd.add_linear_combination(high, low, x, Matrix(basis.data + c * basis.ld, 0, 0), 1)
        memcpy(x.data + c * x.stride, high, n_bytes)
        memcpy(x.data + c * x.stride + x.low_offset, low, n_bytes)


cdef void clear_target(const ColumnLayout* layout, Tile* tile) noexcept nogil:
    """Set the first target and the offset to 0, for a pass with NO_TARGET."""
    cdef double* y = get_target(layout, tile, 0)
    cdef size_t n_bytes = tile.x.n_rows * sizeof(double)
    memset(y, 0, n_bytes)
    memset(y + tile.x.low_offset, 0, n_bytes)
    if tile.offset:
        memset(tile.offset, 0, n_bytes)


cdef GlmRowBuffers compute_double_double_terms(const PassRequest* request, const ColumnLayout* layout,
                                               ThreadWorkspace* workspace, Columns* x, bint has_target) noexcept nogil:
    """Return the corrected scores, with their low parts in workspace.etas, and set `x` to the whitened features."""
    cdef Tile* tile = &workspace.tile
    cdef Matrix vectors = request.vectors
    cdef double* y = get_target(layout, tile, request.target)
    cdef double* eta = workspace.etas
    cdef double* high = tile.row_buffers[5]
    cdef double* low = tile.row_buffers[6]
    cdef size_t n_bytes = tile.x.n_rows * sizeof(double)
    cdef GlmRowBuffers terms
    cdef Py_ssize_t i
    x[0] = get_features(request, layout, tile)
    if request.n_directions:
        multiply_vectors(request, layout, workspace, x[0])
    x.low_offset = tile.x.low_offset
    memset(eta, 0, n_bytes)
    if request.family.distribution == GAUSSIAN and request.family.link == IDENTITY:
        start_residuals(tile, request.shift, y)
        if not has_target:
            clear_target(layout, tile)
        add_tile_product(request, tile, x[0], Matrix(vectors.data, 0, 0), -1, y, y + x.low_offset)
    else:
        complete_low_parts(tile, x[0], request.shift)
        if tile.offset:
            memcpy(eta, tile.offset, n_bytes)
        memset(low, 0, n_bytes)
        add_tile_product(request, tile, x[0], Matrix(vectors.data, 0, 0), 1, eta, low)
    terms = compute_row_terms(request, layout, workspace, True, False)
    if request.basis.data:
        whiten_in_place(tile, x[0], request.basis)
    memset(eta, 0, n_bytes)
    if request.kind == INFORMATION:
        return terms
    memset(high, 0, n_bytes)
    memset(low, 0, n_bytes)
    add_tile_product(request, tile, x[0], Matrix(vectors.data + vectors.ld, 0, vectors.ld), 1, high, low)
    for i in range(x.n_rows):
        add_product(terms.score + i, eta + i, -terms.curvature[i], 0, high[i], low[i])
    return terms


cdef GlmRowBuffers compute_scores(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                  Columns* x) noexcept nogil:
    cdef PassRequest zero_target_request
    cdef bint has_target = request.target >= 0
    if not has_target:
        zero_target_request = request[0]
        zero_target_request.target = 0
        request = &zero_target_request
    if request.use_double_double:
        return compute_double_double_terms(request, layout, workspace, x, has_target)
    if not has_target:
        clear_target(layout, &workspace.tile)
    x[0] = compute_etas(request, layout, workspace)
    return compute_row_terms(request, layout, workspace, request.leverage_power > 0, False)


cdef void add_information(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                          const SumsView* sums) noexcept nogil:
    """Add the information and the gradient. Requires use_double_double."""
    cdef Columns x
    cdef GlmRowBuffers terms = compute_double_double_terms(request, layout, workspace, &x, True)
    project_double_double(request, &workspace.tile, x, terms.score, sums)
    add_gram(request, workspace, x, terms.curvature, sums)


cdef double subtract_leverage(const PassRequest* request, const ColumnLayout* layout, const Tile* tile, Columns x,
                              Py_ssize_t row, double curvature, double n_copies) noexcept nogil:
    """Return 1 - leverage of `row`, rounded once, from the double-double request.inverse_cholesky_factor."""
    cdef Matrix factor = request.inverse_cholesky_factor
    cdef SparseEntries entries = tile.entries
    cdef const double* factor_row
    cdef double norm_high = 0, norm_low = 0, high, low
    cdef Py_ssize_t c, j, k
    for c in range(request.n_columns):
        factor_row, high, low = factor.data + c * factor.ld, 0, 0
        for k in range(x.n_columns):
            j = layout.position[k]
            if j <= c:
                add_product(&high, &low, x.data[k * x.stride + row], x.data[x.low_offset + k * x.stride + row],
                            factor_row[j], factor_row[factor.low_offset + j])
        if has_entries(request, tile):
            for k in range(entries.row_start[row], entries.row_start[row + 1]):
                j = layout.position[entries.index[k]]
                if 0 <= j <= c:
                    add_product(&high, &low, entries.value[k], 0, factor_row[j], factor_row[factor.low_offset + j])
        add_product(&norm_high, &norm_low, high, low, high, low)
    high, low = n_copies, 0
    add_product(&high, &low, -curvature, 0, norm_high, norm_low)
    return high / n_copies


cdef void add_sandwich_meat(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                            const SumsView* sums) noexcept nogil:
    """Add the Gram matrix of the scores, each divided by (1 - leverage)^(leverage_power / 2)."""
    cdef Columns x
    cdef GlmRowBuffers terms = compute_scores(request, layout, workspace, &x)
    cdef double* weight = workspace.tile.row_buffers[3]
    cdef const double* squared_norm = NULL
    cdef double max_rounded_leverage = MAX_FLOAT64_LEVERAGE if request.use_double_double else INFINITY
    cdef double largest = sums.maxima[<int>LARGEST_LEVERAGE], leverage, one_minus_leverage, n_copies
    cdef Py_ssize_t i
    if request.inverse_cholesky_factor.data:
        squared_norm = compute_squared_norms(request, layout, workspace, x, True)
    if request.whitens_scores:
        x.data = workspace.rotated
    for i in range(x.n_rows):
        weight[i] = terms.score[i] * terms.score[i]
    if request.has_frequency_weights:
        for i in range(x.n_rows):
            weight[i] = weight[i] / terms.weight[i] if terms.weight[i] > 0 else 0
    for i in range(x.n_rows if request.leverage_power else 0):
        if not terms.weight[i] > 0:
            continue
        leverage, n_copies = terms.curvature[i] * squared_norm[i], 1
        if request.has_frequency_weights:
            n_copies = terms.weight[i]
            leverage /= n_copies
        one_minus_leverage = 1 - leverage
        if leverage > max_rounded_leverage:
            one_minus_leverage = subtract_leverage(request, layout, &workspace.tile, x, i, terms.curvature[i], n_copies)
            leverage = 1 - one_minus_leverage
        largest = max(largest, leverage)
        weight[i] /= one_minus_leverage * (one_minus_leverage if request.leverage_power == 2 else 1)
    sums.maxima[<int>LARGEST_LEVERAGE] = largest
    add_gram(request, workspace, x, weight, sums)


cdef void add_double_double_score(const PassRequest* request, const Tile* tile, Columns x, Py_ssize_t row,
                                  double score_high, double score_low, double* high, double* low) noexcept nogil:
    cdef Py_ssize_t j, k
    for j in range(x.n_columns):
        add_product(high + j, low + j, score_high, score_low, x.data[j * x.stride + row],
                    x.data[x.low_offset + j * x.stride + row])
    if has_entries(request, tile):
        for k in range(tile.entries.row_start[row], tile.entries.row_start[row + 1]):
            j = tile.entries.index[k]
            add_product(high + j, low + j, score_high, score_low, tile.entries.value[k], 0)


cdef void add_cluster_scores(const PassRequest* request, const ColumnLayout* layout,
                             ThreadWorkspace* workspace) noexcept nogil:
    cdef Columns x
    cdef GlmRowBuffers terms = compute_scores(request, layout, workspace, &x)
    if request.whitens_scores:
        compute_squared_norms(request, layout, workspace, x, True)
        x.data = workspace.rotated
    scatter_cluster_scores(request, layout, workspace, x, terms.score, terms.weight, 0)


cdef Py_ssize_t scatter_score_vectors(const PassRequest* request, Tile* tile, Columns x, const double* scores,
                                      const double* weight, const double* cluster, Py_ssize_t ld,
                                      double* block_scores) noexcept nogil:
    """Scatter the leading columns with the kernels of `request`, in whole vectors. Return how many that covers."""
    cdef Py_ssize_t* offsets = <Py_ssize_t*>tile.row_buffers[5]
    cdef Py_ssize_t width = min(ld, x.n_columns + simd.lanes - 1) // simd.lanes * simd.lanes, offset = -1, i
    # An inactive row has the score 0, which it adds to the cluster of an active one.
    for i in range(tile.rows.n_rows):
        if weight[i] > 0:
            if not 0 <= cluster[i] < request.n_clusters:
                return 0
            offset = <Py_ssize_t>cluster[i] * ld
        offsets[i] = offset
    if offset < 0 or not width:
        return 0
    for i in range(x.n_rows):
        offsets[i] = offsets[i] if i < tile.rows.n_rows and offsets[i] >= 0 else offset
    (<const FixedEffectKernels*>request.kernels).add_scores(x, scores, offsets, width, block_scores)
    return width


cdef void scatter_cluster_scores(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                 Columns x, const double* scores, const double* weight,
                                 Py_ssize_t equation) noexcept nogil:
    """Add each row's score vector to its cluster's row in the score buffer of this block."""
    cdef Tile* tile = &workspace.tile
    cdef Py_ssize_t ld = layout.n_columns * (2 if request.use_double_double else count_equations(request))
    cdef double* cluster = tile.row_buffers[4]
    cdef double* block_scores = request.output + workspace.block * request.n_clusters * ld + equation * layout.n_columns
    cdef double* total
    cdef double score
    cdef Py_ssize_t n_prefetched = min(x.n_columns, <Py_ssize_t>MAX_PREFETCHED_SCORES) + DOUBLES_PER_CACHE_LINE - 1
    cdef Py_ssize_t n_scattered = 0, i, j, k
    pack_array(request.clusters, tile.rows, NULL, cluster, 0)
    if request.kernels and not (request.use_double_double or request.n_classes):
        n_scattered = scatter_score_vectors(request, tile, x, scores, weight, cluster, ld, block_scores)
        if n_scattered >= x.n_columns and not has_entries(request, tile):
            return
    for i in range(tile.rows.n_rows):
        k = i + CLUSTER_PREFETCH_DISTANCE
        if k < tile.rows.n_rows and 0 <= cluster[k] < request.n_clusters:
            total = block_scores + <Py_ssize_t>cluster[k] * ld
            for j from 0 <= j < n_prefetched by DOUBLES_PER_CACHE_LINE:
                prefetch(total + j)
        if not weight[i] > 0:
            continue
        if not 0 <= cluster[i] < request.n_clusters:
            tile.has_invalid_value = True
            continue
        total = block_scores + <Py_ssize_t>cluster[i] * ld
        score = scores[i]
        if request.use_double_double:
            add_double_double_score(request, tile, x, i, score, workspace.etas[i], total, total + layout.n_columns)
            continue
        for j in range(n_scattered, x.n_columns):
            total[j] += score * x.data[j * x.stride + i]
        if has_entries(request, tile):
            for k in range(tile.entries.row_start[i], tile.entries.row_start[i + 1]):
                total[tile.entries.index[k]] += score * tile.entries.value[k]
