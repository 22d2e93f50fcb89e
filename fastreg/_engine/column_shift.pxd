# Choose the shift of each column: an approximate median of a few rows.

from fastreg._engine.tile cimport ColumnLayout, Tile
from fastreg._simd.interface cimport RowSelection

cdef void choose_center(Tile* tile, const ColumnLayout* layout, RowSelection rows, bint subtract_offset,
                        double* samples, double* center) noexcept nogil

cdef enum:
    N_SAMPLES = 9  # three groups of three, for Tukey's ninther


cdef inline double median_of_three(double a, double b, double c) noexcept nogil:
    return max(min(a, b), min(max(a, b), c))
