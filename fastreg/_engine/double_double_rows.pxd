# Least squares residuals and whitened columns in double-double, for rows with too much cancellation for float64.

from libc.string cimport memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.tile cimport Tile
from fastreg._simd.interface cimport Columns, Matrix


cdef inline void complete_low_parts(const Tile* tile, Columns x, const double* shift) noexcept nogil:
    """Make `x`, columns of a tile that was loaded with use_double_double, the shifted values in double-double."""
    if not tile.has_low_parts:
        simd.recover_low_parts(x, shift)


cdef inline void start_residuals(Tile* tile, const double* shift, double* y) noexcept nogil:
    """Recover the low parts of the tile, and subtract the offset from `y`."""
    cdef Columns x = tile.x
    cdef double one = 1
    complete_low_parts(tile, x, shift)
    if tile.offset:
        memset(tile.row_buffers[0], 0, x.n_rows * sizeof(double))
        simd.add_linear_combination(y, y + x.low_offset,
                                    Columns(tile.offset, 1, x.n_rows, 0, tile.row_buffers[0] - tile.offset),
                                    Matrix(&one, 0, 0), -1)


cdef inline void whiten_and_subtract(Tile* tile, const double* shift, double* y, Matrix basis,
                                     Matrix coefficients, Columns out) noexcept nogil:
    """out = basis @ x and y -= offset + coefficients @ out, each rounded once. Both matrices are double-double."""
    cdef Columns x = tile.x
    cdef double* low = tile.row_buffers[0]
    cdef double* high
    cdef Py_ssize_t c
    start_residuals(tile, shift, y)
    for c in range(out.n_columns):
        high = out.data + c * out.stride
        memset(high, 0, x.n_rows * sizeof(double))
        memset(low, 0, x.n_rows * sizeof(double))
        x.n_columns = c + 1
        simd.add_linear_combination(high, low, x, Matrix(basis.data + c * basis.ld, 0, basis.low_offset), 1)
        simd.add_linear_combination(y, y + x.low_offset, Columns(high, 1, x.n_rows, 0, low - high),
                                    Matrix(coefficients.data + c, 0, coefficients.low_offset), -1)
