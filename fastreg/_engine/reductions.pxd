# The request for a pass, the layout of its sums, and the per-tile reduction.

from fastreg._engine.tile cimport ChunkedArray, ColumnLayout, Tile
from fastreg._simd.interface cimport PAD, FamilyConfig, Matrix


cpdef enum ReductionKind:
    MOMENTS, RESPONSE_STATISTICS, NEWTON, SANDWICH, CLUSTER_SCORES, HIGH_DEVIANCE_GRAM, NONSEPARATED_GRAM,
    COLUMN_MOMENTS, STANDARDIZE, PREDICT, DEPENDENCIES, RESIDUALS, INFORMATION, THETA


cpdef enum OutputKind:
    LINEAR_PREDICTOR, MEAN, UNSCALED_VARIANCE, RESPONSE_RESIDUAL, PEARSON_RESIDUAL, DEVIANCE_RESIDUAL


cdef struct PassRequest:
    # The parameters of one pass over the rows. Columns are in the order [1, X, y].
    ReductionKind kind
    Py_ssize_t n_columns  # leading columns that the sums cover: 1, those of [1, X], or all
    bint needs_matrix, use_double_double, needs_max_abs, use_observed_hessian, has_frequency_weights
    bint use_float32_hessian  # NEWTON may accumulate its matrix in float32, and omit the Pearson statistic
    Py_ssize_t tile_step  # if above 1, the pass reads only every tile_step-th tile
    const double* shift  # for all columns, or NULL
    FamilyConfig family
    Py_ssize_t target
    # Coefficients of the shifted columns: `n_leading` vectors (the parameters, then the step that produced them),
    # `n_directions` separating directions, then, for PREDICT, linear dependencies between the columns.
    Matrix vectors
    Py_ssize_t n_vectors, n_leading, n_directions
    Matrix basis  # lower triangular, or NULL: each row x is replaced by basis @ x
    Matrix inverse_cholesky_factor  # square, or NULL: |factor @ x|^2 is the leverage of a row x of unit weight
    # A TableSource derives these two from that factor if its layout scatters; both are in layout order. With
    # C = factor' factor, `quadratic_form` is NULL or the lower triangle of C, doubled off the diagonal, and the rows
    # of the dense columns also hold their doubled entries for the sparse columns.
    Matrix transposed_factor, quadratic_form
    bint whitens_scores  # SANDWICH and CLUSTER_SCORES sum the scores of factor @ x, which makes sparse columns dense
    int leverage_power  # for SANDWICH: squared scores are divided by (1 - leverage)^leverage_power
    double threshold  # for HIGH_DEVIANCE_GRAM: boundary rows with at most this deviance are excluded
    OutputKind output_kind
    double* output
    # For CLUSTER_SCORES, `output` is `n_score_buffers` matrices, one per block, each with one row per cluster.
    # In double-double a row holds the high parts, then the low parts.
    ChunkedArray clusters
    Py_ssize_t n_clusters, n_score_buffers
    # 0, or the classes of a multinomial model. Each class after the first then has an equation: a row for each vector,
    # which the three counts of vectors include, and the entries j * n_equations + equation of the sums and the scores.
    Py_ssize_t n_classes
    const void* kernels  # the function table of this kind, if it has its own


cdef inline Py_ssize_t count_equations(const PassRequest* request) noexcept nogil:
    return request.n_classes - 1 if request.n_classes else 1


cdef inline Py_ssize_t count_eta_columns(const PassRequest* request) noexcept nogil:
    """The columns of ThreadWorkspace.etas: one for each vector, and three of scratch for each class."""
    return request.n_vectors + 3 * request.n_classes


# The sums of a pass are one array. First come the fields that merge by maximum: PAD maxima, max_abs and max_fraction.
# Then come those that merge by addition: PAD totals, three vectors and, if requested, a lower triangular matrix. The
# low parts of all these follow. `ld` is the padded number of columns.

cpdef enum MaxStatistic:
    INVALID, LARGEST_ETA_CHANGE, LARGEST_SENSITIVITY, LARGEST_OFFSET, LARGEST_NEGATED_OFFSET, LARGEST_LEVERAGE,
    NEEDS_NULL_FIT
    LARGEST_DEPENDENCY_RESIDUAL = LARGEST_ETA_CHANGE  # for DEPENDENCIES and PREDICT


cpdef enum SumStatistic:
    N_ACTIVE, WEIGHT, LOG_WEIGHT, OUTCOME, OFFSET, LOGLIK_CONSTANT, DEVIANCE, PEARSON
    Y_LOG_Y = DEVIANCE  # for RESPONSE_STATISTICS of the Poisson family
    # For THETA: the derivatives by theta of the saturated log-likelihood and of half the deviance, then of those two.
    SATURATED_SCORE = OFFSET, DEVIANCE_SCORE = LOGLIK_CONSTANT, SATURATED_SLOPE = DEVIANCE, DEVIANCE_SLOPE = PEARSON


cdef struct SumsView:
    double* maxima  # indexed by MaxStatistic
    double* max_abs  # per column
    double* max_fraction  # per column: positive if any value is not an integer
    double* totals  # indexed by SumStatistic
    double* gradient  # for COLUMN_MOMENTS, the sum of each column
    double* squares
    double* products  # with the target
    Matrix matrix


cdef inline Py_ssize_t count_maxima(Py_ssize_t ld) noexcept nogil:
    return PAD + 2 * ld


cdef inline Py_ssize_t get_sums_length(Py_ssize_t ld, bint has_matrix) noexcept nogil:
    return 2 * PAD + 5 * ld + (ld * ld if has_matrix else 0)


cdef inline SumsView view_sums(double* start, Py_ssize_t ld, bint use_double_double) noexcept nogil:
    cdef double* totals = start + count_maxima(ld)
    return SumsView(start, start + PAD, start + PAD + ld, totals, totals + PAD, totals + PAD + ld,
                    totals + PAD + 2 * ld,
                    Matrix(totals + PAD + 3 * ld, ld, get_sums_length(ld, True) if use_double_double else 0))


cdef struct ThreadWorkspace:
    # Scratch memory of one thread. The last three buffers are as large as the tile.
    Tile tile
    Py_ssize_t block  # index of the block that contains the tile
    double* panel
    double* etas
    double* row_major  # the dense columns in row-major order, for scattering
    double* whitened  # request.basis @ x
    double* rotated  # request.inverse_cholesky_factor @ x
    char padding[128]  # prevents false sharing, also through adjacent-line prefetch


cdef void reduce_tile(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                      const SumsView* sums) noexcept nogil
