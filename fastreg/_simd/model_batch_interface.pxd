# The kernels that evaluate several GLMs on one tile.

from fastreg._simd.interface cimport Columns, FamilyConfig, Matrix, SparseEntries

cdef enum:
    PROJECTED_ROWS = 4  # with two vectors of each, these and their sums fit in 16 registers


cdef struct TrainingRows:
    # One value per row. A model is trained on the rows whose `fold` is not the one that it holds out.
    const double* y
    const double* weight
    const double* offset
    const double* fold


cdef struct ModelBatchKernels:
    # Row j of `coef` and of `out` holds the value of each model for column j, and `ld` is a multiple of the lane count.
    # `etas` and `scores` have a column for each model, and are writable up to `ld` columns.

    # etas += entries @ coef
    void (*multiply_sparse)(SparseEntries entries, Matrix coef, Columns etas) noexcept nogil
    # out += entries' scores
    void (*project_sparse)(SparseEntries entries, Columns scores, Matrix out) noexcept nogil
    # out[m, j] += sum_i multipliers[m, i] * (rows[i][j] - shift[j]), or its square, for i < PROJECTED_ROWS and
    # j < out.n_rows. `out` has a column for each m, and `rows` the addresses of PROJECTED_ROWS more to prefetch.
    void (*project_row_panel)(const double** rows, const double* shift, Matrix multipliers, bint squared,
                              Columns out) noexcept nogil
    # Replace `eta`, which excludes the offset, by the weighted scores of one model. A mean outside the family's range
    # gives NaN. `scratch` holds 2 n values.
    void (*compute_scores)(const FamilyConfig* family, const TrainingRows* rows, double held_out_fold, double* eta,
                           double* scratch, Py_ssize_t n) noexcept nogil
