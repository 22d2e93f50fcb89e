# The reductions of a multinomial model, whose target holds class indices. Included by reductions.pyx.
#
# Class 0 is the reference, with an eta of 0. Each other class has an equation, which is a block of the gradient and a
# block row of the matrix. Block (c, d) is the Gram matrix of the rows with a weight that depends on c and d.
#
# Separation is a property of a pair: a row and a class other than its own. The pair's margin is the eta of the row's
# own class minus that of the other, and a pair whose margin is infinite gives that class a probability of 0.

from fastreg._simd.interface cimport LOGIT

cdef double MAX_SUBTRACTED_PROBABILITY = 0.5  # above this, 1 - p would cancel and is summed from the other classes


cdef struct ClassColumns:
    # One column for each class, in the scratch after workspace.etas.
    double* probability  # the etas, with -INFINITY for separated pairs, until the softmax replaces them
    double* complement  # 1 - probability
    double* score  # or the margins of a vector, or whether each pair is selected
    const double* label
    const double* weight
    Py_ssize_t n_classes, n_rows, stride


cdef void compute_margins(const ClassColumns* classes, const double* etas, double* own_eta) noexcept nogil:
    """Set classes.score to the margins for `etas`, which has a column for each equation."""
    cdef const double* label = classes.label
    cdef const double* eta
    cdef double* margin
    cdef double index, value, previous
    cdef Py_ssize_t n = classes.n_rows, c, i
    memset(own_eta, 0, n * sizeof(double))
    for c in range(1, classes.n_classes):
        eta, index = etas + (c - 1) * classes.stride, c
        for i in range(n):
            value, previous = eta[i], own_eta[i]
            own_eta[i] = value if label[i] == index else previous
    memcpy(classes.score, own_eta, n * sizeof(double))
    for c in range(1, classes.n_classes):
        eta, margin = etas + (c - 1) * classes.stride, classes.score + c * classes.stride
        for i in range(n):
            margin[i] = own_eta[i] - eta[i]


cdef void load_class_etas(const PassRequest* request, ThreadWorkspace* workspace,
                          const ClassColumns* classes) noexcept nogil:
    cdef Py_ssize_t n_equations = classes.n_classes - 1, stride = classes.stride, first, c, i
    memset(classes.probability, 0, classes.n_rows * sizeof(double))
    memcpy(classes.probability + stride, workspace.etas, n_equations * stride * sizeof(double))
    for first from request.n_leading <= first < request.n_vectors by n_equations:
        compute_margins(classes, workspace.etas + first * stride, workspace.tile.row_buffers[0])
        for c in range(classes.n_classes):
            for i in range(c * stride, c * stride + classes.n_rows):
                if fabs(classes.score[i]) > C_SEPARATION_TOLERANCE:
                    classes.probability[i] = -INFINITY


cdef void compute_class_scores(const ClassColumns* classes, double* minor_total) noexcept nogil:
    """Set `complement` and `score` from the probabilities."""
    cdef const double* label = classes.label
    cdef const double* weight = classes.weight
    cdef const double* probability
    cdef double* complement
    cdef double* score
    cdef double limit = MAX_SUBTRACTED_PROBABILITY, index, p, summed, subtracted
    cdef Py_ssize_t n = classes.n_rows, c, i
    memset(minor_total, 0, n * sizeof(double))
    for c in range(classes.n_classes):
        probability = classes.probability + c * classes.stride
        for i in range(n):
            p = probability[i]
            minor_total[i] += 0 if p > limit else p
    for c in range(classes.n_classes):
        probability, index = classes.probability + c * classes.stride, c
        complement, score = classes.complement + c * classes.stride, classes.score + c * classes.stride
        for i in range(n):
            p, summed = probability[i], minor_total[i]
            subtracted = 1 - (0 if p > limit else p)
            complement[i] = summed if p > limit else subtracted
        for i in range(n):
            p, summed = -probability[i], complement[i]
            score[i] = weight[i] * (summed if label[i] == index else p)


cdef double select_pairs(const PassRequest* request, ThreadWorkspace* workspace,
                         const ClassColumns* classes) noexcept nogil:
    """Set `score` to 1 for the pairs that are not candidates for separation, else 0, and return their number.

    Each column of `complement` gets the number of such pairs of a row in that class, or else its `score`.
    """
    cdef Py_ssize_t n_equations = classes.n_classes - 1, stride = classes.stride, c, i, k, own
    cdef double n_selected = 0, n_row_pairs, margin
    cdef bint is_separated
    compute_margins(classes, workspace.etas + (n_equations * stride if request.kind == NONSEPARATED_GRAM else 0),
                    workspace.tile.row_buffers[0])
    for i in range(classes.n_rows):
        n_row_pairs = own = 0
        for c in range(classes.n_classes):
            k = c * stride + i
            margin = classes.score[k]
            if request.kind == NONSEPARATED_GRAM:
                is_separated = margin > C_SEPARATION_TOLERANCE
            else:
                is_separated = 2 * classes.weight[i] * log1p(exp(-margin)) <= request.threshold
            if classes.label[i] == c:
                own, is_separated = c, True
            classes.score[k] = classes.weight[i] > 0 and classes.probability[k] != -INFINITY and not is_separated
            classes.complement[k] = classes.score[k]
            n_row_pairs += classes.score[k]
        classes.complement[own * stride + i] = n_row_pairs
        n_selected += n_row_pairs
    return n_selected


cdef void compute_block_weights(const PassRequest* request, const ClassColumns* classes, Py_ssize_t c, Py_ssize_t d,
                                double* out) noexcept nogil:
    """The weights of block (c, d): of the information, the meat, or the Gram matrix of the selected pairs."""
    cdef const double* left = classes.score + c * classes.stride
    cdef const double* right = classes.score + d * classes.stride
    cdef const double* weight = classes.weight
    cdef double sign = 1 if c == d else -1
    cdef Py_ssize_t n = classes.n_rows, i
    if request.kind == NEWTON:
        left = classes.probability + c * classes.stride
        right = (classes.complement if c == d else classes.probability) + d * classes.stride
        for i in range(n):
            out[i] = sign * weight[i] * left[i] * right[i]
    elif request.kind == SANDWICH:
        for i in range(n):
            out[i] = left[i] * right[i]
        for i in range(n if request.has_frequency_weights else 0):
            out[i] = out[i] / weight[i] if weight[i] > 0 else 0
    elif c == d:
        memcpy(out, classes.complement + c * classes.stride, n * sizeof(double))
    else:
        for i in range(n):
            out[i] = -(classes.label[i] == c) * right[i] - (classes.label[i] == d) * left[i]


cdef void add_class_blocks(const PassRequest* request, ThreadWorkspace* workspace, Columns x,
                           const ClassColumns* classes, const SumsView* sums) noexcept nogil:
    cdef Py_ssize_t block_ld = sums.matrix.ld // (classes.n_classes - 1), c, d
    cdef double* weight = workspace.tile.row_buffers[1]
    cdef SumsView block = sums[0]
    for c in range(1, classes.n_classes):
        for d in range(1, c + 1):
            compute_block_weights(request, classes, c, d, weight)
            block.matrix.data = sums.matrix.data + ((c - 1) * sums.matrix.ld + d - 1) * block_ld
            add_gram(request, workspace, x, weight, &block)


cdef void add_class_gradients(const PassRequest* request, ThreadWorkspace* workspace, Columns x,
                              const ClassColumns* classes, const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Py_ssize_t n_equations = classes.n_classes - 1, block_ld = sums.matrix.ld // n_equations, c
    cdef double* scores = classes.score + classes.stride
    simd.add_cross_products(x, view_columns(tile, scores, n_equations), 1, Matrix(sums.gradient, block_ld, 0))
    for c in range(n_equations if has_entries(request, tile) else 0):
        simd.project_sparse(tile.entries, scores + c * classes.stride, sums.gradient + c * block_ld)
    if request.needs_max_abs:
        simd.measure_columns(x, sums.max_abs, NULL)
        if has_entries(request, tile):
            measure_entries(tile.entries, sums, False)
        for c in range(1, n_equations):
            memcpy(sums.max_abs + c * block_ld, sums.max_abs, block_ld * sizeof(double))


cdef void measure_class_step(ThreadWorkspace* workspace, const ClassColumns* classes,
                             const SumsView* sums) noexcept nogil:
    """Record the largest change of a margin among the pairs of positive probability, and the Pearson statistic."""
    cdef double* pair_weight = workspace.tile.row_buffers[1]
    cdef const double* probability
    cdef Py_ssize_t c, i
    compute_margins(classes, workspace.etas + (classes.n_classes - 1) * classes.stride, workspace.tile.row_buffers[0])
    for c in range(classes.n_classes):
        probability = classes.probability + c * classes.stride
        for i in range(classes.n_rows):
            pair_weight[i] = classes.weight[i] * probability[i]
        simd.measure_eta_change(LOGIT, probability, classes.score + c * classes.stride, pair_weight, classes.n_rows,
                                sums.maxima + <int>LARGEST_ETA_CHANGE)


cdef double sum_class_pearson(const ClassColumns* classes) noexcept nogil:
    """The weighted sum of (1 - p) / p, for the probability p of each row's own class."""
    cdef double total = 0
    cdef Py_ssize_t i, k
    for i in range(classes.n_rows):
        if classes.weight[i] > 0 and 0 <= classes.label[i] < classes.n_classes:
            k = <Py_ssize_t>classes.label[i] * classes.stride + i
            total += classes.score[k] / classes.probability[k]
    return total


cdef void add_class_totals(Tile* tile, const ClassColumns* classes, const SumsView* sums) noexcept nogil:
    """Add the weight of class 0 to OUTCOME, and that of each other class to the first entry of its gradient."""
    cdef Py_ssize_t block_ld = sums.matrix.ld // (classes.n_classes - 1), i, c
    add_weights(tile, sums)
    for i in range(tile.rows.n_rows):
        if not 0 <= classes.label[i] < classes.n_classes:
            tile.has_invalid_value = True
            continue
        c = <Py_ssize_t>classes.label[i]
        (sums.gradient + (c - 1) * block_ld if c else sums.totals + <int>OUTCOME)[0] += classes.weight[i]


cdef void reduce_multinomial_tile(const PassRequest* request, const ColumnLayout* layout, ThreadWorkspace* workspace,
                                  const SumsView* sums) noexcept nogil:
    cdef Tile* tile = &workspace.tile
    cdef Py_ssize_t n_classes = request.n_classes, stride = tile.x.stride, c
    cdef double* scratch = workspace.etas + request.n_vectors * stride
    cdef ClassColumns classes = ClassColumns(
        scratch, scratch + n_classes * stride, scratch + 2 * n_classes * stride,
        get_target(layout, tile, request.target), tile.weight, n_classes, tile.x.n_rows, stride,
    )
    if request.kind == RESPONSE_STATISTICS:
        add_class_totals(tile, &classes, sums)
        return
    cdef Columns x = compute_etas(request, layout, workspace)
    load_class_etas(request, workspace, &classes)
    if request.kind == HIGH_DEVIANCE_GRAM or request.kind == NONSEPARATED_GRAM:
        sums.totals[<int>N_ACTIVE] += select_pairs(request, workspace, &classes)
        if request.use_double_double:
            x.low_offset = tile.x.low_offset
            simd.recover_low_parts(x, request.shift)
        add_class_blocks(request, workspace, x, &classes, sums)
        return
    sums.totals[<int>DEVIANCE] += simd.softmax(view_columns(tile, scratch, n_classes), classes.label, tile.weight)
    if request.n_leading >= n_classes:
        measure_class_step(workspace, &classes, sums)
    compute_class_scores(&classes, tile.row_buffers[0])
    if request.kind == CLUSTER_SCORES:
        for c in range(1, n_classes):
            scatter_cluster_scores(request, layout, workspace, x, classes.score + c * stride, tile.weight, c - 1)
        return
    if request.kind == NEWTON:
        add_class_gradients(request, workspace, x, &classes, sums)
        sums.totals[<int>PEARSON] += sum_class_pearson(&classes)
    if request.needs_matrix:
        add_class_blocks(request, workspace, x, &classes, sums)
