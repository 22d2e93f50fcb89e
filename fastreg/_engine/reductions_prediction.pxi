# Reductions that write predictions and residuals. Included by reductions.pyx.

from fastreg._engine.row_residuals cimport convert_to_residuals


cdef void apply_separating_directions(const PassRequest* request, ThreadWorkspace* workspace) noexcept nogil:
    """Set eta to +-infinity in separated rows. Earlier directions take precedence, so they are applied last."""
    cdef double sentinel = 1e300  # stands for infinity but is finite, so that an earlier direction can overwrite it
    cdef const double* eta_change
    cdef Py_ssize_t c, i
    for c in range(request.n_leading + request.n_directions - 1, request.n_leading - 1, -1):
        eta_change = workspace.etas + c * workspace.tile.x.stride
        for i in range(workspace.tile.x.n_rows):
            if fabs(eta_change[i]) > C_SEPARATION_TOLERANCE and isfinite(workspace.etas[i]):
                workspace.etas[i] = copysign(sentinel, eta_change[i])
    for i in range(workspace.tile.x.n_rows):
        if fabs(workspace.etas[i]) == sentinel:
            workspace.etas[i] *= INFINITY


cdef void write_predictions(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                            const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Columns x = compute_etas(request, layout, workspace)
    cdef Py_ssize_t n_outputs = request.n_leading, first_dependency = n_outputs + request.n_directions, c, i
    cdef double* output = request.output + tile.rows.start * n_outputs
    cdef double* values = workspace.etas
    tile.has_invalid_value |= simd.find_non_finite(view_columns(tile, values, 1), tile.row_buffers[0])
    for c in range(first_dependency, request.n_vectors):
        simd.measure_columns(view_columns(tile, values + c * x.stride, 1),
                             sums.maxima + <int>LARGEST_DEPENDENCY_RESIDUAL, NULL)
    if request.n_directions:
        apply_separating_directions(request, workspace)
    if request.output_kind == UNSCALED_VARIANCE:
        # The variance replaces the last output, so that one pass can give linear predictors too.
        memcpy(values + (n_outputs - 1) * x.stride, compute_squared_norms(request, layout, workspace, x, False),
               x.n_rows * sizeof(double))
    for c in range(n_outputs):
        if request.output_kind == MEAN:
            simd.apply_inverse_link(request.family.link, values + c * x.stride, x.n_rows)
        elif request.output_kind >= RESPONSE_RESIDUAL:
            convert_to_residuals(&request.family, request.output_kind == RESPONSE_RESIDUAL,
                                 request.output_kind == PEARSON_RESIDUAL, tile, get_target(layout, tile, c),
                                 values + c * x.stride)
    if n_outputs == 1:
        memcpy(output, values, tile.rows.n_rows * sizeof(double))
        return
    for i in range(tile.rows.n_rows):
        for c in range(n_outputs):
            output[i * n_outputs + c] = values[c * x.stride + i]
