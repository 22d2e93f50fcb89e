# The reduction for the negative binomial's theta. Included by reductions.pyx.

from fastreg._simd.theta_interface cimport ThetaKernels


cdef void add_theta_terms(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                          const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Py_ssize_t n = compute_etas(request, layout, workspace).n_rows
    cdef const double* y = get_target(layout, tile, request.target)
    cdef const double* weight = mask_separated_weights(request, workspace)
    simd.apply_inverse_link(request.family.link, workspace.etas, n)
    (<const ThetaKernels*>request.kernels).add_theta_terms(request.family.parameter, y, workspace.etas, weight, n,
                                                           sums.totals + <int>SATURATED_SCORE)
    sums.totals[<int>N_ACTIVE] += tile.n_active
    sums.totals[<int>WEIGHT] += simd.dot(weight, tile.x.data, n)
    sums.totals[<int>OUTCOME] += simd.dot(weight, y, n)
