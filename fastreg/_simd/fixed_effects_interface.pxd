# The structs and the function table of the kernels for absorbed fixed effects.
#
# A level array has a row for each level and an entry for each column of [1, X, y], padded to a multiple of the lane
# count. A panel is one vector's width of those columns, stored contiguously: level l is panel[l * lanes:][:lanes].

from fastreg._simd.interface cimport Columns

cdef enum:
    LEVEL_PREFETCH_DISTANCE = 32  # rows between prefetching a level of the primary factor and using it


cdef struct TileLevels:
    # offsets[f * stride + i] locates, in a level array, the level of factor f in row i of a tile. The primary factor
    # comes first, and has LEVEL_PREFETCH_DISTANCE more entries than the padded tile has rows.
    const Py_ssize_t* offsets
    Py_ssize_t n_factors, stride
    Py_ssize_t width  # the padded number of columns


cdef struct GroupedRows:
    # The active rows, grouped by their level of the primary factor, which is the one with the most levels.
    const int* group_start
    const int* levels  # for each row, its level of each secondary factor. Those levels are numbered consecutively.
    Py_ssize_t n_secondary
    const double* weights  # NULL if all are 1
    const double* inverse_group_weights  # 0 for an empty group


cdef struct GroupSweep:
    # For each group g, with t the sum of the secondary `effects` of a row, compute a = (sums[g] - sum(w t)) / sum(w),
    # the primary effect that is optimal for them.
    Py_ssize_t first_group, end_group
    const double* effects  # a panel
    double* sums  # with rows of `sums_stride`, or NULL for zeros
    Py_ssize_t sums_stride
    # A panel that receives the sum of w (t + a) by secondary level. If it is NULL, a overwrites sums[g] instead.
    double* fitted_sums
    double* explained  # NULL, or one vector that receives the sum of a sums[g]


cdef struct LaplacianFactor:
    # L D L' for a graph Laplacian. Step t eliminates nodes[t], whose column of L is minus the `fractions` at the
    # `neighbors` from column_start[t] to column_start[t + 1].
    Py_ssize_t n_steps
    int* nodes
    Py_ssize_t* column_start
    int* neighbors
    double* fractions
    double* inverse_pivots  # 0 for the last node of a connected component


cdef struct FixedEffectKernels:
    # x -= the sum of each row's effects.
    void (*subtract_effects)(Columns x, TileLevels levels, const double* effects) noexcept nogil
    # The same in double-double. A row of `effects` holds the high parts, then the low parts.
    void (*subtract_double_double_effects)(Columns x, TileLevels levels, const double* effects) noexcept nogil
    # Add weight * x to the `sums` of each row's levels, and weight * x^2 to `squares`. If `x` has low parts, a row of
    # `sums` holds the high parts, then the low parts.
    void (*add_level_sums)(Columns x, const double* weight, TileLevels levels, double* sums,
                           double* squares) noexcept nogil
    # sums[offsets[i] + j] += scores[i] * x[i, j], for the `width` first j, a multiple of the lane count. Columns past
    # x.n_columns count as 0.
    void (*add_scores)(Columns x, const double* scores, const Py_ssize_t* offsets, Py_ssize_t width,
                       double* sums) noexcept nogil
    void (*sweep_groups)(const GroupedRows* rows, const GroupSweep* sweep) noexcept nogil

    # The operations on panels of `n` levels. `a`, `b` and `dots` have one entry per lane.
    # y = a y + b x.
    void (*combine_panels)(double* y, const double* a, const double* x, const double* b, Py_ssize_t n) noexcept nogil
    void (*dot_panels)(const double* x, const double* y, Py_ssize_t n, double* dots) noexcept nogil
    # out[l] = scales[l] x[l].
    void (*scale_levels)(const double* x, const double* scales, Py_ssize_t n, double* out) noexcept nogil
    # out += L x, for the Laplacian of the n x n matrix `edge_weights`.
    void (*multiply_laplacian)(const double* edge_weights, const double* x, Py_ssize_t n, double* out) noexcept nogil
    # x = (L D L')^+ x.
    void (*solve_laplacian)(const LaplacianFactor* factor, double* x) noexcept nogil
