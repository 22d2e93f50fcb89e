# The residuals of a tile's rows from their linear predictors, for single fits and batches.

from libc.math cimport copysign, isfinite, sqrt

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.tile cimport Tile
from fastreg._simd.interface cimport FamilyConfig, GlmRowBuffers


cdef inline void convert_to_residuals(const FamilyConfig* family, bint is_response, bint is_pearson, Tile* tile,
                                      const double* y, double* eta) noexcept nogil:
    """Replace `eta` by the response or the Pearson residuals, or else by the deviance residuals."""
    cdef GlmRowBuffers terms = GlmRowBuffers(eta, y, tile.weight, tile.row_buffers[1], NULL, tile.row_buffers[3],
                                             tile.row_buffers[4], False, 0, 0, False, NULL)
    cdef const double* square = terms.pearson if is_pearson else terms.deviance
    cdef Py_ssize_t i
    tile.has_invalid_value |= not isfinite(simd.dot(y, tile.x.data, tile.x.n_rows))
    tile.has_invalid_value |= not simd.has_valid_outcomes(family, y, tile.weight, tile.x.n_rows)
    if not is_response:
        simd.compute_row_derivatives(family, &terms, tile.x.n_rows)
    simd.apply_inverse_link(family.link, eta, tile.x.n_rows)
    for i in range(tile.x.n_rows):
        eta[i] = y[i] - eta[i]
        if not is_response and eta[i] != 0 and eta[i] == eta[i]:
            eta[i] = copysign(sqrt(max(square[i], 0)), eta[i])
