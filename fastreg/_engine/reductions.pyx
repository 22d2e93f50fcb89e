"""The reduction that each kind of pass applies to one tile."""

from libc.math cimport INFINITY, copysign, exp, fabs, fma, isfinite, log1p
from libc.string cimport memcpy, memset

from fastreg._engine.double_double_rows cimport start_residuals, whiten_and_subtract
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.tile cimport pack_array
from fastreg._simd.interface cimport (
    BINOMIAL, GAMMA, GAUSSIAN, IDENTITY, POISSON, Columns, Distribution, GlmRowBuffers, SparseEntries,
)

cdef extern from "simd.h" nogil:
    void prefetch(const void*)

cdef enum:
    CLUSTER_PREFETCH_DISTANCE = 8  # rows between prefetching a cluster's scores and adding to them
    MAX_PREFETCHED_SCORES = 32  # per cluster; the hardware prefetcher follows longer rows
    DOUBLES_PER_CACHE_LINE = 8

# A separating direction is a Newton step. It changes eta by about 1 in separated rows, and by rounding error in the
# others.
cdef double C_SEPARATION_TOLERANCE = 1e-5
SEPARATION_TOLERANCE = C_SEPARATION_TOLERANCE


cdef inline Columns view_columns(const Tile* tile, double* data, Py_ssize_t n_columns) noexcept nogil:
    return Columns(data, n_columns, tile.x.n_rows, tile.x.stride, 0)


cdef inline double* get_target(const ColumnLayout* layout, const Tile* tile, Py_ssize_t target) noexcept nogil:
    return tile.x.data + (layout.n_dense - layout.view.n_targets + target) * tile.x.stride


cdef inline Columns get_features(const PassRequest* request, const ColumnLayout* layout,
                                 const Tile* tile) noexcept nogil:
    return view_columns(tile, tile.x.data, 1 if request.n_columns == 1 else layout.n_dense - layout.view.n_targets)


cdef inline bint has_entries(const PassRequest* request, const Tile* tile) noexcept nogil:
    return tile.entries.n_rows and request.n_columns > 1


cdef inline void add_gram(const PassRequest* request, ThreadWorkspace* workspace, Columns x, const double* weight,
                          const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Matrix out = sums.matrix
    if not x.low_offset:
        out.low_offset = 0
    simd.add_gram(x, weight, workspace.panel, out, &tile.prefetch_state)
    if has_entries(request, tile):
        simd.add_sparse_gram(x, tile.entries, weight if weight else tile.weight, workspace.row_major, out)


cdef void measure_entries(SparseEntries entries, const SumsView* sums, bint needs_fractions) noexcept nogil:
    cdef double max_exact_integer = 2.0 ** 53  # every float64 from here on is an integer
    cdef double magnitude
    cdef int k, j
    for k in range(entries.row_start[entries.n_rows]):
        j = entries.index[k]
        magnitude = fabs(entries.value[k])
        if magnitude > sums.max_abs[j]:
            sums.max_abs[j] = magnitude
        if needs_fractions and magnitude < max_exact_integer and magnitude != <double><long long>magnitude:
            sums.max_fraction[j] = 1


include "reductions_moments.pxi"
include "reductions_leverage.pxi"
include "reductions_model.pxi"
include "reductions_sandwich.pxi"
include "reductions_prediction.pxi"
include "reductions_theta.pxi"
include "reductions_multinomial.pxi"


cdef void reduce_tile(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                      const SumsView* sums) noexcept nogil:
    if request.n_classes:
        reduce_multinomial_tile(request, layout, workspace, sums)
    elif request.kind == MOMENTS:
        add_moments(request, layout, workspace, sums)
    elif request.kind == RESPONSE_STATISTICS:
        add_response_statistics(request, layout, &workspace.tile, sums)
    elif request.kind == NEWTON:
        add_newton_terms(request, layout, workspace, sums)
    elif request.kind == SANDWICH:
        add_sandwich_meat(request, layout, workspace, sums)
    elif request.kind == CLUSTER_SCORES:
        add_cluster_scores(request, layout, workspace)
    elif request.kind == INFORMATION:
        add_information(request, layout, workspace, sums)
    elif request.kind == COLUMN_MOMENTS:
        add_column_moments(request, layout, &workspace.tile, sums)
    elif request.kind == STANDARDIZE:
        write_standardized(request, &workspace.tile)
    elif request.kind == PREDICT:
        write_predictions(request, layout, workspace, sums)
    elif request.kind == DEPENDENCIES:
        measure_dependencies(request, layout, workspace, sums)
    elif request.kind == RESIDUALS:
        add_residuals(request, layout, workspace, sums)
    elif request.kind == THETA:
        add_theta_terms(request, layout, workspace, sums)
    else:
        add_selected_rows_gram(request, layout, workspace, sums)
    if workspace.tile.has_invalid_value:
        sums.maxima[<int>INVALID] = 1
