# The structs and the function table shared by the kernels of every CPU target and their callers.
#
# Kernels never allocate, raise or access a Python object. Unless a comment says otherwise, a length `n` or `n_rows`
# is a multiple of PAD, and the padding holds zeros. A pointer to a PrefetchState may be NULL.

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    PAD = 8  # lanes of the widest target
    GRAM_PANEL = 12  # tile columns that stay in L1 while they are multiplied by all the others
    CHOLESKY_PANEL = 32  # columns of a float64 Cholesky factor that `substitute_rows` computes together
    MAX_STREAMS = 64  # memory ranges that one PrefetchState tracks
    MAX_UNROLLED = 8  # the largest `entries_per_row` that has a branch-free loop


cdef inline Py_ssize_t pad_length(Py_ssize_t length) noexcept nogil:
    return (length + PAD - 1) & -PAD


cdef enum Dtype:
    FLOAT64, FLOAT32, FLOAT16, LONG_DOUBLE, BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64


cdef struct StridedBlock:
    # A strided 2-D array in the user's memory. Strides are in bytes.
    const char* data
    Py_ssize_t first_row, n_rows, n_columns, row_stride, column_stride
    Dtype dtype
    int itemsize
    bint is_byte_swapped
    const char* mask  # NULL, or one byte per entry, nonzero where it is missing
    Py_ssize_t mask_row_stride, mask_column_stride
    bint is_bitmap  # `mask` is an Arrow validity bitmap of one column: bit first_bit + i is set if row i is valid
    Py_ssize_t first_bit


cdef inline bint is_masked(const StridedBlock* block, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    """`row` is relative to `block.first_row`, and `block.mask` must not be NULL."""
    if block.is_bitmap:
        return not (block.mask[(block.first_bit + row) >> 3] >> ((block.first_bit + row) & 7)) & 1
    return block.mask[row * block.mask_row_stride + column * block.mask_column_stride] != 0


cdef struct InPlaceMatrix:
    # All of X as float64 or float32: contiguous `rows` at least one vector wide, or else contiguous `columns`.
    const char* rows
    const char** columns
    Py_ssize_t width, row_stride
    int itemsize


cdef struct RowSelection:
    # Rows start + i for i < n_rows, or order[start + i] if `order` is not NULL. n_rows need not be padded.
    Py_ssize_t start, n_rows
    const int64_t* order


cdef struct PrefetchStream:
    # Contiguous memory in which row i starts at base + i * row_bytes. It has been prefetched up to `cursor`.
    const char* base
    const char* cursor
    Py_ssize_t row_bytes


cdef struct PrefetchState:
    # The rows that the next tile will be packed from, which are prefetched while the current tile is processed.
    Py_ssize_t first_row, end_row
    Py_ssize_t bytes_per_step, n_steps  # see prefetch.pxi
    int n_streams, n_unfinished, current_stream
    const char* cursor  # the range of the current stream that is still to be prefetched
    const char* end
    PrefetchStream streams[MAX_STREAMS]


cdef struct Columns:
    # Column j is data[j * stride : j * stride + n_rows]. The memory is readable up to the next multiple of PAD
    # columns. `low_offset` is the distance from the high to the low part of a double-double entry, or 0 in float64.
    double* data
    Py_ssize_t n_columns, n_rows, stride, low_offset


cdef struct SparseEntries:
    # The sparse part of a tile in CSR form, with non-decreasing column indices within a row.
    int* row_start
    int* index
    double* value
    Py_ssize_t n_rows
    int entries_per_row  # 0 unless all rows have the same number


cdef struct Matrix:
    # Row i starts at data[i * ld], and ld is a multiple of PAD. `low_offset` is as in Columns.
    double* data
    Py_ssize_t ld, low_offset


# _model/families.py lists the distributions and the links in the same order.
cdef enum Distribution:
    GAUSSIAN, BINOMIAL, POISSON, GAMMA, INVERSE_GAUSSIAN, NEGATIVE_BINOMIAL, TWEEDIE


cdef enum Link:
    IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG, INVERSE, INVERSE_SQUARED


cdef struct FamilyConfig:
    Distribution distribution
    Link link
    double parameter  # theta, or the Tweedie power


cdef struct GlmRowBuffers:
    # The inputs and outputs of `compute_row_derivatives`, one value per row. Each output is multiplied by the row's
    # weight. `curvature`, `deviance` and `pearson` may be NULL.
    const double* eta
    const double* y
    const double* weight
    double* score  # d loglik / d eta
    double* curvature  # -d2 loglik / d eta2 if `observed`, or else its expectation
    double* deviance
    double* pearson
    bint observed
    double total_deviance, total_pearson
    bint unit_weights  # every weight is 0 or 1
    PrefetchState* prefetch_state


cdef struct CholeskySystem:
    # A Cholesky elimination. The rows of `matrix` start as
    #     `size` rows of A's lower triangle, `n_rhs` right-hand sides b', `size` rows of the identity
    # and end as L, (L^-1 b)' and U = L^-T, so that A^-1 = U U'.
    # Let v be minus the coefficients of column j on the kept columns before it, followed by v_j = 1. Column j is
    # dropped if its pivot is at most sum_k v_k^2 noise_k. Then column j is zero and row j of L holds v.
    # If `is_batch`, every entry is `lanes` adjacent numbers, one from each of `lanes` independent problems.
    # Unless `has_inverse`, there are no identity rows, and a column is dropped if its pivot is at most its own noise.
    Matrix matrix
    Py_ssize_t size, n_rhs
    bint is_batch, has_inverse
    double* noise
    double* pivot  # 0 for a dropped column
    double* panel_backup  # CHOLESKY_PANEL entries for each row


cdef struct LeastSquares:
    # The solution from `gram`, the lower triangle of the Gram matrix of [1, X, y] - shift.
    CholeskySystem system
    Matrix gram
    const double* shift  # zero unless there is an intercept
    const double* roundoff  # the unit roundoff of each column, shared by all lanes of a batch
    const double* n_obs
    double l2
    bint intercept
    double epsilon  # the relative error of `gram`
    double* params  # row-major, size x n_rhs
    double* centered_intercept  # per target, the fitted value at X = shift, minus the target's shift
    double* intercept_factor_row  # the intercept's row of U for the unshifted columns
    double* unscaled_std_errors  # standard errors for sigma = 1
    double* residual_ss  # per target, like `explained_ss` and `total_ss`
    double* explained_ss
    double* total_ss
    double* rank
    double* condition  # the trace of the inverse of the Gram matrix scaled to a unit diagonal
    double* kept_within_tolerance  # 1 if the error bound of tolerances.pxd holds for the kept columns
    double* within_tolerance  # 1 if it holds and no column was dropped


cdef struct WindowRowUpdate:
    # Adds one row to each lane's Gram matrix: after = before + w x x', and total = after + remainder unless
    # `total.data` is NULL. All are batches. `row` is x followed by w, and each matrix is followed by its row count.
    Matrix row, before, after, remainder, total


cdef struct WoodburyNode:
    # Consecutive windows of a chunk, and their matrix as in woodbury_updates.pxi. Each window has `n_pending` rows
    # that are still to be eliminated.
    Matrix matrix
    Py_ssize_t first_window, n_windows, n_pending
    double* scratch_end


cdef struct WoodburyState:
    # A chunk of windows in each lane. `problem` is solved for the rows that they share, and then receives each
    # window's results in turn. `leaving` and `entering` hold the unshared rows, each like WindowRowUpdate.row.
    const LeastSquares* problem
    Matrix leaving, entering
    Py_ssize_t n_windows  # at most 128
    double* squares  # each column's sum of squares over all rows of the chunk
    double* n_rows  # of the current window, like `total_weight`
    double* total_weight
    double* scratch
    WoodburyNode[8] nodes  # the path from the whole chunk to the current window


cdef enum:
    WORD_ROWS = 32  # two-bit calls in a 64-bit word
    MISSING_CALL = 3
    MISSING_INT8 = -127
    CALL_COUNT_BASE = 1 << 16  # the radix in which `multiply_calls` returns three counts in one double


cdef struct PackedCalls:
    # Genotype calls in two bits each: an allele count from 0 to 2, or MISSING_CALL. data[g * stride + j] holds
    # variant j for the g-th group of WORD_ROWS rows, four rows to a byte from its low bits up.
    uint64_t* data
    Py_ssize_t n_variants, n_groups, stride


cdef struct CallStatistics:
    double n_called, call_sum
    double maxima[4]  # max(call) and max(-call) among the cases, and then among the controls


cdef struct Kernels:
    int lanes

    # out[j * stride + i] = block[row i, j] - shift[j], or NaN if masked. `shift` may be NULL.
    void (*pack_block)(const StridedBlock* block, RowSelection rows, const double* shift, double* out,
                       Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil
    # On entry `x` holds shifted values, and its low parts the raw values. These become the rounding errors.
    void (*recover_low_parts)(Columns x, const double* shift) noexcept nogil
    # y = y - offset - ones * shift, rounded once.
    void (*subtract_offset)(Columns y, const double* offset, const double* ones, const double* shift) noexcept nogil
    # row_flags[i] = 0 if row i is finite, or else NaN. True if any is NaN.
    bint (*find_non_finite)(Columns x, double* row_flags) noexcept nogil
    # A row is active if its weight is positive.
    void (*zero_inactive_rows)(Columns x, const double* weight) noexcept nogil
    # -1 if any weight is negative or not finite.
    Py_ssize_t (*count_active_rows)(const double* weight, Py_ssize_t n) noexcept nogil
    # Increase extent[j] to max |x_j|, and fraction[j] to max |x_j - round(x_j)|. Either may be NULL.
    void (*measure_columns)(Columns x, double* extent, double* fraction) noexcept nogil

    # out's lower triangle += x' W x. `weight` may be NULL; `panel` is scratch for 2 * GRAM_PANEL columns.
    void (*add_gram)(Columns x, const double* weight, double* panel, Matrix out,
                     PrefetchState* prefetch_state) noexcept nogil
    # `add_gram` in float64 and with weights, and projection += x' r.
    void (*add_gram_and_project)(Columns x, const double* weight, const double* r, double* panel, Matrix out,
                                 double* projection, PrefetchState* prefetch_state) noexcept nogil
    # The same with the matrix in float32, for x.n_rows a multiple of 2 * PAD. It overwrites `weight`, and gives NaN if
    # any weight is negative. `scratch` is as large as x.
    void (*add_float32_gram_and_project)(Columns x, double* weight, const double* r, double* scratch, Matrix out,
                                         double* projection, PrefetchState* prefetch_state) noexcept nogil
    # out[j, i] += sign * a_i . b_j, also for the padding columns of a.
    void (*add_cross_products)(Columns a, Columns b, double sign, Matrix out) noexcept nogil
    # Add to the rows of the Gram matrix that belong to sparse columns. `rows` is scratch as large as x.
    void (*add_sparse_gram)(Columns x, SparseEntries entries, const double* weight, double* rows,
                            Matrix out) noexcept nogil
    # out += entries @ vector.
    void (*multiply_sparse)(SparseEntries entries, const double* vector, double* out) noexcept nogil
    # out += entries' r, in float64 and in double-double.
    void (*project_sparse)(SparseEntries entries, const double* r, double* out) noexcept nogil
    void (*project_sparse_double_double)(SparseEntries entries, const double* r, double* out,
                                         Py_ssize_t low_offset) noexcept nogil
    # out_c = x @ vectors[c]. If `triangular`, vectors[c] ends at entry c.
    void (*multiply)(Columns x, Matrix vectors, Columns out, bint triangular,
                     PrefetchState* prefetch_state) noexcept nogil
    # out += x' r, also for the padding columns.
    void (*project)(Columns x, const double* r, double* out, PrefetchState* prefetch_state) noexcept nogil
    # out += (x - shift) @ vector and out += (x - shift)' r, for rows.n_rows a multiple of PAD.
    void (*multiply_in_place)(const InPlaceMatrix* x, RowSelection rows, const double* shift, const double* vector,
                              double* out, PrefetchState* prefetch_state) noexcept nogil
    void (*project_in_place)(const InPlaceMatrix* x, RowSelection rows, const double* shift, const double* r,
                             double* out, PrefetchState* prefetch_state) noexcept nogil
    double (*dot)(const double* a, const double* b, Py_ssize_t n) noexcept nogil

    # Replace each row of `eta` by its probabilities. Return the deviance of the classes in `label`, which may be NULL.
    double (*softmax)(Columns eta, const double* label, const double* weight) noexcept nogil
    # direction = weight * (diag(p) - p p') direction, row by row.
    void (*apply_softmax_hessian)(Columns direction, Columns probability, const double* weight) noexcept nogil
    void (*compute_row_derivatives)(const FamilyConfig* family, GlmRowBuffers* buffers, Py_ssize_t n) noexcept nogil
    void (*apply_inverse_link)(Link link, double* eta, Py_ssize_t n) noexcept nogil  # in place
    # Increase maxima[0] to max s |eta_change| and maxima[1] to max s, where s is the relative sensitivity of a row's
    # curvature to its eta.
    void (*measure_eta_change)(Link link, const double* eta, const double* eta_change, const double* weight,
                               Py_ssize_t n, double* maxima) noexcept nogil
    bint (*has_valid_outcomes)(const FamilyConfig* family, const double* y, const double* weight,
                               Py_ssize_t n) noexcept nogil
    # The part of the log-likelihood that depends on no parameter, or NaN if the likelihood is undefined.
    double (*compute_loglik_constant)(const FamilyConfig* family, const double* y, const double* weight, Py_ssize_t n,
                                      bint has_frequency_weights) noexcept nogil
    double (*log_of_product)(const double* x, Py_ssize_t n) noexcept nogil  # over x > 0, for n up to 2,000
    # The sum of factor * log(x) over x > 0.
    double (*sum_of_logs)(const double* x, const double* factor, Py_ssize_t n) noexcept nogil

    # (high, low) += (addend_high, addend_low), in double-double. `addend_low` may be NULL.
    void (*add_double_double)(double* high, double* low, const double* addend_high, const double* addend_low,
                              Py_ssize_t n) noexcept nogil
    # (high, low) += sign * x @ factors[0], in double-double. `x` must have low parts, and `factors` may.
    void (*add_linear_combination)(double* high, double* low, Columns x, Matrix factors, double sign) noexcept nogil

    # Factor columns first to last - 1, from which all earlier columns have been subtracted.
    void (*eliminate_columns)(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last) noexcept nogil
    # The same for `n_rows` float64 rows from `first_row`, once rows first to last - 1 are factored and all kept.
    # last - first is at most CHOLESKY_PANEL, and `n_rows` is rounded up to a multiple of 4.
    void (*substitute_rows)(const CholeskySystem* system, Py_ssize_t first, Py_ssize_t last, Py_ssize_t first_row,
                            Py_ssize_t n_rows) noexcept nogil
    # Fill `problem.system` before its elimination, and compute the results after it.
    void (*prepare_least_squares)(const LeastSquares* problem) noexcept nogil
    void (*finish_least_squares)(const LeastSquares* problem) noexcept nogil
    void (*add_window_row)(const WindowRowUpdate* update) noexcept nogil
    # After `start_woodbury_updates`, windows must be solved in the order 0, 1, ...
    void (*start_woodbury_updates)(WoodburyState* state) noexcept nogil
    void (*solve_woodbury_window)(WoodburyState* state, Py_ssize_t window) noexcept nogil

    # False unless the block holds .bed bytes, or single bytes that are all allele counts or missing. `rows.start` is
    # a multiple of WORD_ROWS, and the calls past the last row are arbitrary.
    bint (*encode_calls)(const StridedBlock* block, bint is_bed, RowSelection rows, PackedCalls out) noexcept nogil
    # out[j] = sum_i call_ij * rows[i] without missing calls, but in column 0 the calls 1, 2 and missing count
    # as 1, CALL_COUNT_BASE and its square. `scratch` has (2048 + n_variants) * 4 * lanes doubles.
    void (*multiply_calls)(PackedCalls calls, Matrix rows, Py_ssize_t width, double* scratch, Matrix out) noexcept nogil
    # Zero the entries of column j that are NaN or missing[j], and mark only those in `out`. Then multiply by
    # `active`, and add the sum of squares to squares[j]. x.n_rows is a multiple of WORD_ROWS.
    void (*mask_missing_calls)(Columns x, const double* active, const double* missing, double* squares,
                               PackedCalls out) noexcept nogil
    # Zero the missing calls, and set `weight` to 1 for each fitted row and else to 0. A row's `role` is 1 if it is
    # fitted when its call is present, -1 if it only counts towards `n_called` and `call_sum`, and else 0.
    void (*summarize_calls)(double* calls, double missing, const double* role, const double* y, Py_ssize_t n,
                            double* weight, CallStatistics* statistics) noexcept nogil
