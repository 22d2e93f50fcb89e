# Reductions that evaluate a model: Newton terms and separation tests. Included by reductions.pyx.

cdef Columns compute_etas(const PassRequest* request, const ColumnLayout* layout,
                          ThreadWorkspace* workspace) noexcept nogil:
    """Set workspace.etas to the tile times each of request.vectors. Return the features, in request.basis if set."""
    cdef Tile* tile = &workspace.tile
    cdef Columns x = get_features(request, layout, tile), unwhitened = x
    if request.basis.data:
        x.data = workspace.whitened
        if request.use_double_double:
            whiten_and_subtract(tile, request.shift, get_target(layout, tile, request.target), request.basis,
                                request.vectors, x)
            memset(workspace.etas, 0, x.n_rows * sizeof(double))
            return x
        simd.multiply(unwhitened, request.basis, x, True, &tile.prefetch_state)
    multiply_vectors(request, layout, workspace, x)
    return x


cdef void multiply_vectors(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                           Columns x) noexcept nogil:
    """Set workspace.etas to the features `x`, with the tile's sparse entries, times each of request.vectors."""
    cdef Tile* tile = &workspace.tile
    cdef const double* vector
    cdef double* eta
    cdef double intercept
    cdef Py_ssize_t c, i
    for c in range(request.n_vectors if tile.in_place else 0):
        vector = request.vectors.data + c * request.vectors.ld
        eta = workspace.etas + c * x.stride
        intercept = vector[0]
        for i in range(x.n_rows):
            eta[i] = intercept
        simd.multiply_in_place(&layout.in_place, tile.rows, request.shift + 1, vector + 1, eta, &tile.prefetch_state)
    if not tile.in_place:
        simd.multiply(x, request.vectors, view_columns(tile, workspace.etas, request.n_vectors), False,
                      &tile.prefetch_state)
    for c in range(request.n_vectors if has_entries(request, tile) else 0):
        simd.multiply_sparse(tile.entries, request.vectors.data + c * request.vectors.ld, workspace.etas + c * x.stride)
    if tile.offset:
        for c in range(request.n_leading if request.kind == PREDICT else request.kind != DEPENDENCIES):
            eta = workspace.etas + c * x.stride
            for i in range(x.n_rows):
                eta[i] += tile.offset[i]


cdef const double* mask_separated_weights(const PassRequest* request, ThreadWorkspace* workspace) noexcept nogil:
    """Return the prior weights, with 0 for the rows whose eta is infinite along a separating direction."""
    cdef Tile* tile = &workspace.tile
    cdef double* weight = tile.row_buffers[0]
    cdef const double* eta_change
    cdef Py_ssize_t c, i
    if not request.n_directions:
        return tile.weight
    memcpy(weight, tile.weight, tile.x.n_rows * sizeof(double))
    for c in range(request.n_leading, request.n_leading + request.n_directions):
        eta_change = workspace.etas + c * tile.x.stride
        for i in range(tile.x.n_rows):
            weight[i] = 0 if fabs(eta_change[i]) > C_SEPARATION_TOLERANCE else weight[i]
    return weight


cdef GlmRowBuffers compute_row_terms(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                     bint needs_curvature, bint needs_pearson) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef GlmRowBuffers response = GlmRowBuffers(
        workspace.etas, get_target(layout, tile, request.target), mask_separated_weights(request, workspace),
        tile.row_buffers[1], tile.row_buffers[2], tile.row_buffers[3], tile.row_buffers[4],
        request.use_observed_hessian, 0, 0, not tile.weighted, &tile.prefetch_state,
    )
    if request.kind != HIGH_DEVIANCE_GRAM:
        response.deviance = NULL
    if not needs_curvature:
        response.curvature = NULL
    if not needs_pearson:
        response.pearson = NULL
    simd.compute_row_derivatives(&request.family, &response, tile.x.n_rows)
    return response


cdef double add_firth_terms(GlmRowBuffers terms, const double* squared_norm, Py_ssize_t n) noexcept nogil:
    """Firth's penalty is equivalent to h / 2 additional successes and failures in a row of leverage h.

    Return the largest `squared_norm` of an active row, which is its leverage per unit of curvature.
    """
    cdef double leverage, max_squared_norm = 0
    cdef Py_ssize_t i
    for i in range(n):
        if terms.weight[i] > 0:
            leverage = terms.curvature[i] * squared_norm[i]
            terms.score[i] += leverage * (0.5 - (terms.y[i] - terms.score[i] / terms.weight[i]))
            terms.curvature[i] *= 1 + leverage / terms.weight[i]
            max_squared_norm = max(max_squared_norm, squared_norm[i])
    return max_squared_norm


cdef void add_gradient(const PassRequest* request, const ColumnLayout* layout, Tile* tile, Columns x,
                       const double* score, const SumsView* sums) noexcept nogil:
    if tile.in_place:
        sums.gradient[0] += simd.dot(score, x.data, x.n_rows)
        simd.project_in_place(&layout.in_place, tile.rows, request.shift + 1, score, sums.gradient + 1,
                              &tile.prefetch_state)
    else:
        simd.project(x, score, sums.gradient, &tile.prefetch_state)
    if has_entries(request, tile):
        simd.project_sparse(tile.entries, score, sums.gradient)


cdef void project_double_double(const PassRequest* request, Tile* tile, Columns x, double* score,
                                const SumsView* sums) noexcept nogil:
    """Add x' score to the gradient without rounding the products. `x` must have its low parts."""
    cdef Py_ssize_t low_offset = get_sums_length(sums.matrix.ld, request.needs_matrix)
    cdef double* zeros = tile.row_buffers[5]
    memset(zeros, 0, x.n_rows * sizeof(double))
    simd.add_cross_products(x, Columns(score, 1, x.n_rows, x.stride, zeros - score), 1,
                            Matrix(sums.gradient, sums.matrix.ld, low_offset))
    if has_entries(request, tile):
        simd.project_sparse_double_double(tile.entries, score, sums.gradient, low_offset)


cdef void add_newton_terms(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                           const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Columns x = compute_etas(request, layout, workspace)
    cdef bint needs_pearson = ((request.needs_matrix or request.n_leading > 1)
                               and not (request.use_observed_hessian or request.use_float32_hessian))
    cdef GlmRowBuffers terms = compute_row_terms(request, layout, workspace, request.needs_matrix, needs_pearson)
    sums.totals[<int>DEVIANCE] += terms.total_deviance
    sums.totals[<int>PEARSON] += terms.total_pearson
    if request.n_leading > 1:
        simd.measure_eta_change(request.family.link, workspace.etas, workspace.etas + x.stride, terms.weight, x.n_rows,
                                sums.maxima + <int>LARGEST_ETA_CHANGE)
    if request.needs_max_abs:
        simd.measure_columns(x, sums.max_abs, NULL)
        if has_entries(request, tile):
            measure_entries(tile.entries, sums, request.use_double_double)
    if request.inverse_cholesky_factor.data:
        sums.maxima[<int>LARGEST_LEVERAGE] = max(
            add_firth_terms(terms, compute_squared_norms(request, layout, workspace, x, True), x.n_rows),
            sums.maxima[<int>LARGEST_LEVERAGE],
        )
    if not request.needs_matrix:
        if request.use_double_double:
            x.low_offset = tile.x.low_offset
            complete_low_parts(tile, x, request.shift)
            project_double_double(request, tile, x, terms.score, sums)
        else:
            add_gradient(request, layout, tile, x, terms.score, sums)
        return
    if request.use_float32_hessian and x.n_rows % (2 * PAD) == 0 and not layout.scatters:
        # A float64 pass does not use the tile's low parts, so they serve as scratch.
        simd.add_float32_gram_and_project(x, terms.curvature, terms.score, tile.x.data + tile.low_offset, sums.matrix,
                                          sums.gradient, &tile.prefetch_state)
    else:
        simd.add_gram_and_project(x, terms.curvature, terms.score, workspace.panel, sums.matrix, sums.gradient,
                                  &tile.prefetch_state)
    if has_entries(request, tile):
        simd.project_sparse(tile.entries, terms.score, sums.gradient)
        simd.add_sparse_gram(x, tile.entries, terms.curvature, workspace.row_major, sums.matrix)


cdef void add_selected_rows_gram(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                 const SumsView* sums) noexcept nogil:
    """Add the unweighted Gram matrix of the rows that are not candidates for separation."""
    cdef Columns x = compute_etas(request, layout, workspace)
    cdef GlmRowBuffers terms = compute_row_terms(request, layout, workspace, False, False)
    cdef const double* eta_change = workspace.etas + x.stride
    cdef double* is_selected = terms.score
    cdef bint at_upper_bound, at_lower_bound, is_separated
    cdef Py_ssize_t i
    for i in range(x.n_rows):
        at_lower_bound = terms.y[i] == 0
        at_upper_bound = terms.y[i] == 1 and request.family.distribution == BINOMIAL
        if request.kind == HIGH_DEVIANCE_GRAM:
            is_separated = (at_upper_bound or at_lower_bound) and terms.deviance[i] <= request.threshold
        else:
            is_separated = ((at_upper_bound and eta_change[i] > C_SEPARATION_TOLERANCE)
                            or (at_lower_bound and eta_change[i] < -C_SEPARATION_TOLERANCE))
        is_selected[i] = terms.weight[i] > 0 and not is_separated
        sums.totals[<int>N_ACTIVE] += is_selected[i]
    if request.use_double_double and not request.basis.data:
        x.low_offset = workspace.tile.x.low_offset
        complete_low_parts(&workspace.tile, x, request.shift)
    add_gram(request, workspace, x, is_selected, sums)


cdef void measure_dependencies(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                               const SumsView* sums) noexcept nogil:
    """Record the largest |x @ v| over all rows and vectors, and add X' W X v for the first vector."""
    cdef Tile* tile = &workspace.tile
    cdef Columns x = compute_etas(request, layout, workspace)
    cdef Py_ssize_t c, i
    for c in range(request.n_vectors):
        simd.measure_columns(view_columns(tile, workspace.etas + c * x.stride, 1),
                             sums.maxima + <int>LARGEST_DEPENDENCY_RESIDUAL, NULL)
    for i in range(x.n_rows if tile.weighted else 0):
        workspace.etas[i] *= tile.weight[i]
    add_gradient(request, layout, tile, x, workspace.etas, sums)


cdef void add_residuals(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                        const SumsView* sums) noexcept nogil:
    """Add the least squares deviance and gradient, from residuals rounded once. Requires use_double_double."""
    cdef Tile* tile = &workspace.tile
    cdef Columns x = get_features(request, layout, tile)
    cdef double* y = get_target(layout, tile, request.target)
    cdef double* score = tile.row_buffers[1]
    cdef Py_ssize_t i
    start_residuals(tile, request.shift, y)
    x.low_offset = tile.x.low_offset
    simd.add_linear_combination(y, y + x.low_offset, x, request.vectors, -1)
    for i in range(x.n_rows):
        score[i] = tile.weight[i] * y[i]
    sums.totals[<int>DEVIANCE] += simd.dot(score, y, x.n_rows)
    simd.project(x, score, sums.gradient, &tile.prefetch_state)
