# Evaluates several GLMs on one tile. Sparse entries are gathered and scattered with one model in each lane.

from libc.math cimport isfinite

from fastreg._simd.model_batch_interface cimport PROJECTED_ROWS, ModelBatchKernels, TrainingRows

cdef enum:
    MAX_MODEL_VECTORS = 3  # vectors of models that share the loads of an entry's index and value


cdef inline void multiply_model_vectors(int n_vectors, SparseEntries entries, const double* coef, Py_ssize_t ld,
                                        double* etas, Py_ssize_t stride) noexcept nogil:
    cdef vec total[MAX_MODEL_VECTORS][LANES]
    cdef vec row_total[MAX_MODEL_VECTORS]
    cdef const double* column_coef
    cdef double* eta
    cdef Py_ssize_t first, k
    cdef int i, v
    for first from 0 <= first < entries.n_rows by LANES:
        for i in range(LANES):
            for v in range(n_vectors):
                row_total[v] = splat(0)
            if first + i < entries.n_rows:
                for k in range(entries.row_start[first + i], entries.row_start[first + i + 1]):
                    column_coef = coef + entries.index[k] * ld
                    for v in range(n_vectors):
                        row_total[v] = fma(splat(entries.value[k]), load(column_coef + v * LANES), row_total[v])
            for v in range(n_vectors):
                total[v][i] = row_total[v]
        for v in range(n_vectors):
            transpose_vectors(total[v])
            for i in range(LANES):
                eta = etas + (v * LANES + i) * stride + first
                store(eta, load(eta) + total[v][i])


cdef inline void project_model_vectors(int n_vectors, SparseEntries entries, const double* scores, Py_ssize_t stride,
                                       double* out, Py_ssize_t ld) noexcept nogil:
    cdef vec row_scores[MAX_MODEL_VECTORS][LANES]
    cdef vec value
    cdef double* total
    cdef Py_ssize_t first, k
    cdef int i, v
    for first from 0 <= first < entries.n_rows by LANES:
        for v in range(n_vectors):
            for i in range(LANES):
                row_scores[v][i] = load(scores + (v * LANES + i) * stride + first)
            transpose_vectors(row_scores[v])
        for i in range(LANES):
            if first + i < entries.n_rows:
                for k in range(entries.row_start[first + i], entries.row_start[first + i + 1]):
                    total, value = out + entries.index[k] * ld, splat(entries.value[k])
                    for v in range(n_vectors):
                        store(total + v * LANES, fma(value, row_scores[v][i], load(total + v * LANES)))


cdef void multiply_sparse_by_models(SparseEntries entries, Matrix coef, Columns etas) noexcept nogil:
    cdef Py_ssize_t m
    for m from 0 <= m < coef.ld by MAX_MODEL_VECTORS * LANES:
        if coef.ld - m == LANES:
            multiply_model_vectors(1, entries, coef.data + m, coef.ld, etas.data + m * etas.stride, etas.stride)
        elif coef.ld - m == 2 * LANES:
            multiply_model_vectors(2, entries, coef.data + m, coef.ld, etas.data + m * etas.stride, etas.stride)
        else:
            multiply_model_vectors(3, entries, coef.data + m, coef.ld, etas.data + m * etas.stride, etas.stride)


cdef void project_sparse_by_models(SparseEntries entries, Columns scores, Matrix out) noexcept nogil:
    cdef Py_ssize_t m
    for m from 0 <= m < out.ld by MAX_MODEL_VECTORS * LANES:
        if out.ld - m == LANES:
            project_model_vectors(1, entries, scores.data + m * scores.stride, scores.stride, out.data + m, out.ld)
        elif out.ld - m == 2 * LANES:
            project_model_vectors(2, entries, scores.data + m * scores.stride, scores.stride, out.data + m, out.ld)
        else:
            project_model_vectors(3, entries, scores.data + m * scores.stride, scores.stride, out.data + m, out.ld)


cdef inline void project_row_vectors(int n_vectors, const double** rows, const double* shift, Matrix multipliers,
                                     bint squared, Columns out, Py_ssize_t j) noexcept nogil:
    cdef vec values[PROJECTED_ROWS][2]
    cdef vec total[2]
    cdef Py_ssize_t m
    cdef int i, v
    for i in range(PROJECTED_ROWS):
        for v in range(n_vectors):
            values[i][v] = load(rows[i] + j + v * LANES) - load(shift + j + v * LANES)
            if squared:
                values[i][v] = values[i][v] * values[i][v]
    for m in range(out.n_columns):
        for v in range(n_vectors):
            total[v] = load(out.data + m * out.stride + j + v * LANES)
        for i in range(PROJECTED_ROWS):
            for v in range(n_vectors):
                total[v] = fma(splat(multipliers.data[m * multipliers.ld + i]), values[i][v], total[v])
        for v in range(n_vectors):
            store(out.data + m * out.stride + j + v * LANES, total[v])


cdef void project_row_panel(const double** rows, const double* shift, Matrix multipliers, bint squared,
                            Columns out) noexcept nogil:
    cdef Py_ssize_t n_paired = out.n_rows & -(2 * LANES), j
    cdef int i
    for j from 0 <= j < n_paired by 2 * LANES:
        for i in range(PROJECTED_ROWS):
            prefetch(rows[PROJECTED_ROWS + i] + j)
        project_row_vectors(2, rows, shift, multipliers, squared, out, j)
    if n_paired < out.n_rows:
        project_row_vectors(1, rows, shift, multipliers, squared, out, n_paired)


cdef inline vec load_training_weight(const TrainingRows* rows, double held_out_fold, Py_ssize_t i) noexcept nogil:
    return where(equal(load(rows.fold + i), splat(held_out_fold)), splat(0), load(rows.weight + i))


cdef inline void compute_training_scores_as(Distribution distribution, Link link, TrainingRows rows,
                                            double held_out_fold, double* eta, double* exponentials,
                                            Py_ssize_t n) noexcept nogil:
    """For links that allow any eta. Inlining eliminates the logarithms, which only the deviance needs."""
    cdef vec weight, value
    cdef RowTerms terms
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        store(exponentials + i, compute_link_exponential(link, load(eta + i) + load(rows.offset + i)))
    for i from 0 <= i < n by LANES:
        weight, value = load_training_weight(&rows, held_out_fold, i), load(eta + i) + load(rows.offset + i)
        terms = compute_row_terms(distribution, 0, load(rows.y + i), evaluate_link(link, value, load(exponentials + i)))
        store(eta + i, where(is_positive(weight), weight * terms.score, splat(0)))


cdef void compute_training_scores(const FamilyConfig* family, const TrainingRows* rows, double held_out_fold,
                                  double* eta, double* scratch, Py_ssize_t n) noexcept nogil:
    cdef GlmRowBuffers buffers = GlmRowBuffers(scratch, rows.y, scratch + n, eta, NULL, NULL, NULL, False, 0, 0, False,
                                               NULL)
    cdef Py_ssize_t i
    if family.distribution == BINOMIAL and family.link == LOGIT:
        compute_training_scores_as(BINOMIAL, LOGIT, rows[0], held_out_fold, eta, scratch, n)
    elif family.distribution == POISSON and family.link == LOG:
        compute_training_scores_as(POISSON, LOG, rows[0], held_out_fold, eta, scratch, n)
    elif family.distribution == GAMMA and family.link == LOG:
        compute_training_scores_as(GAMMA, LOG, rows[0], held_out_fold, eta, scratch, n)
    else:
        for i from 0 <= i < n by LANES:
            store(scratch + i, load(eta + i) + load(rows.offset + i))
            store(scratch + n + i, load_training_weight(rows, held_out_fold, i))
        compute_row_derivatives(family, &buffers, n)
        if not isfinite(buffers.total_deviance):
            eta[0] = NAN


cdef ModelBatchKernels model_batch_table = ModelBatchKernels(multiply_sparse_by_models, project_sparse_by_models,
                                                             project_row_panel, compute_training_scores)
model_batch_kernels = PyCapsule_New(&model_batch_table, "fastreg.model_batch_kernels", NULL)
