# Least squares for a chunk of windows from one solve, one chunk in each lane.
#
# The rows that all the windows share have the inverse Gram matrix C and the estimates b. Let X be the unshared rows,
# times the square roots of their weights, and r = y - X b. By Woodbury's identity, eliminating some of those rows from
# the symmetric matrix
#
#     I + X C X'    r       X C
#                   -rss    -b'
#                           C      (only its diagonal is kept)
#
# gives the same matrix for the fit that includes them. Rows are only added, never removed. The windows are bisected
# recursively, and each half eliminates the rows that its windows share, so one window costs O(p^2) amortised.

from libc.string cimport memcpy


cdef struct Operand:
    # Term k of row or column i is the vector number i * step + k * term_step of `data`.
    const double* data
    Py_ssize_t step, term_step


cdef inline Operand offset_operand(Operand a, Py_ssize_t i, Py_ssize_t k) noexcept nogil:
    return Operand(a.data + (i * a.step + k * a.term_step) * LANES, a.step, a.term_step)


cdef inline Matrix offset_batch(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return Matrix(a.data + (i * a.ld + j) * LANES, a.ld, 0)


cdef inline vec load_batch_entry(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return load(offset_batch(a, i, j).data)


cdef inline void subtract_block(int n_rows, int n_columns, Operand a, Operand b, Py_ssize_t n_terms,
                                Matrix out) noexcept nogil:
    """`n_rows` and `n_columns` are compile-time constants, so that the sums stay in registers."""
    cdef vec[3][4] total
    cdef vec[3] left
    cdef vec right
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(n_rows):
        for j in range(n_columns):
            total[i][j] = load_batch_entry(out, i, j)
    for k in range(n_terms):
        for i in range(n_rows):
            left[i] = load(offset_operand(a, i, k).data)
        for j in range(n_columns):
            right = load(offset_operand(b, j, k).data)
            for i in range(n_rows):
                total[i][j] = fma(-left[i], right, total[i][j])
    for i in range(n_rows):
        for j in range(n_columns):
            store(offset_batch(out, i, j).data, total[i][j])


cdef inline void subtract_rows(int n_rows, Operand a, Operand b, Py_ssize_t n_columns, Py_ssize_t n_terms,
                               Matrix out) noexcept nogil:
    cdef Py_ssize_t n_blocked_columns = n_columns & -4, j
    for j in range(0, n_blocked_columns, 4):
        subtract_block(n_rows, 4, a, offset_operand(b, j, 0), n_terms, offset_batch(out, 0, j))
    for j in range(n_blocked_columns, n_columns):
        subtract_block(n_rows, 1, a, offset_operand(b, j, 0), n_terms, offset_batch(out, 0, j))


cdef void subtract_products(Operand a, Py_ssize_t n_rows, Operand b, Py_ssize_t n_columns, Py_ssize_t n_terms,
                            bint upper_only, Matrix out) noexcept nogil:
    """out[i, j] -= a_i . b_j. If `upper_only`, most entries below the diagonal are skipped."""
    cdef Py_ssize_t i = 0, j
    while i < n_rows:
        j = i if upper_only else 0
        if i + 3 <= n_rows:
            subtract_rows(3, offset_operand(a, i, 0), offset_operand(b, j, 0), n_columns - j, n_terms,
                          offset_batch(out, i, j))
            i += 3
        else:
            subtract_rows(1, offset_operand(a, i, 0), offset_operand(b, j, 0), n_columns - j, n_terms,
                          offset_batch(out, i, j))
            i += 1


cdef inline Matrix get_unshared_row(const WoodburyState* state, Py_ssize_t i) noexcept nogil:
    """Row i of `leaving` followed by `entering`. Window t contains rows t to t + n_windows - 1 of these."""
    cdef Py_ssize_t n_leaving = state.n_windows - 1
    return offset_batch(state.leaving, i, 0) if i < n_leaving else offset_batch(state.entering, i - n_leaving, 0)


cdef inline void bound_window_condition(WoodburyState* state, Matrix root_matrix) noexcept nogil:
    """Bound `problem.condition` over all windows, or set it to infinity if any of them may have an aliased column.

    No window has larger variances than the shared rows, or larger squares than all rows together. The rounding errors
    of `root_matrix` grow with its diagonal.
    The aliasing noise is doubled because |x|^2 <= 2 (|x - shift|^2 + n shift^2).
    """
    cdef const LeastSquares* problem = state.problem
    cdef Matrix inverse_factor = offset_batch(problem.system.matrix, problem.system.size + problem.system.n_rhs, 0)
    cdef vec condition = splat(0), noise = splat(0), max_diagonal = splat(1), variance, square, shift
    cdef Py_ssize_t size = problem.system.size, i, j
    for j in range(size):
        variance = splat(0)
        for i in range(j, size):
            variance = fma(load_batch_entry(inverse_factor, j, i), load_batch_entry(inverse_factor, j, i), variance)
        square = load(state.squares + j * LANES)
        shift = load(problem.shift + j * LANES)
        condition = fma(variance, square + splat(problem.l2 if j else 0), condition)
        square = fma(shift * shift, load(state.squares), square)
        noise = fma(variance * square, splat(2 * compute_rounding_noise(problem.roundoff[j])), noise)
    for i in range(2 * state.n_windows - 1):
        max_diagonal = vmax(load_batch_entry(root_matrix, i, i), max_diagonal)
        condition = condition + load_batch_entry(root_matrix, i, i)
    cdef bits within_tolerance = is_positive(load(problem.within_tolerance)) & less(noise, splat(1))
    store(problem.condition, where(within_tolerance, max_diagonal * condition, splat(INFINITY)))


cdef inline void add_covariance_blocks(const WoodburyState* state, Matrix x, Matrix z, Py_ssize_t n,
                                       Matrix out) noexcept nogil:
    """Add X C X' and X C, which are Z Z' and -Z U' for C = U U' and Z = -X U. This overwrites x."""
    cdef const LeastSquares* problem = state.problem
    cdef Py_ssize_t size = problem.system.size, n_targets = problem.system.n_rhs, j
    cdef Matrix inverse_factor = offset_batch(problem.system.matrix, size + n_targets, 0)
    cdef Operand rows = Operand(x.data, x.ld, 1), whitened = Operand(z.data, z.ld, 1)
    for j in range(0, size, 4):
        subtract_products(rows, n, offset_operand(Operand(inverse_factor.data, 1, inverse_factor.ld), j, 0),
                          min(size - j, 4), min(j + 4, size), False, offset_batch(z, 0, j))
    for j in range(n * x.ld):
        store(x.data + j * LANES, -load(z.data + j * LANES))
    subtract_products(rows, n, whitened, n, size, True, out)
    for j in range(1, size, 4):
        subtract_products(offset_operand(whitened, 0, j), n,
                          offset_operand(Operand(inverse_factor.data, inverse_factor.ld, 1), j, j), min(size - j, 4),
                          size - j, False, offset_batch(out, 0, n + n_targets + j))
    # The intercept's column refers to the unshifted X.
    subtract_products(whitened, n, Operand(problem.intercept_factor_row, 0, 1), 1, size, False,
                      offset_batch(out, 0, n + n_targets))


cdef void start_woodbury_updates(WoodburyState* state) noexcept nogil:
    cdef const LeastSquares* problem = state.problem
    cdef Py_ssize_t size = problem.system.size, n_targets = problem.system.n_rhs, width = size + n_targets
    cdef Py_ssize_t n = 2 * state.n_windows - 1, i, j, t
    cdef Matrix x = Matrix(state.scratch, width, 0), z = offset_batch(x, n, 0), row
    cdef Matrix root_matrix = Matrix(offset_batch(z, n, 0).data, n + width, 0)
    cdef vec scale, value
    memset(z.data, 0, (n * z.ld + (n + n_targets + 1) * root_matrix.ld) * LANES * sizeof(double))
    for j in range(width):
        store(state.squares + j * LANES, load_batch_entry(problem.gram, j, j))
    for i in range(n):
        row = get_unshared_row(state, i)
        scale = vsqrt(load_batch_entry(row, 0, width))
        for j in range(width):
            value = scale * load_batch_entry(row, 0, j)
            store(offset_batch(x, i, j).data, value)
            store(state.squares + j * LANES, fma(value, value, load(state.squares + j * LANES)))
        store(offset_batch(root_matrix, i, i).data, splat(1))
        for t in range(n_targets):
            value = fma(load_batch_entry(x, i, 0), load(problem.centered_intercept + t * LANES),
                        -load_batch_entry(x, i, size + t))
            for j in range(1, size):
                value = fma(load_batch_entry(x, i, j), load(problem.params + (j * n_targets + t) * LANES), value)
            store(offset_batch(root_matrix, i, n + t).data, -value)

    # Expanding windows have no rows that leave.
    cdef Py_ssize_t first = 0
    while first < n and not any_set(is_positive(load_batch_entry(get_unshared_row(state, first), 0, 0))):
        first += 1
    add_covariance_blocks(state, offset_batch(x, first, 0), offset_batch(z, first, 0), n - first,
                          offset_batch(root_matrix, first, first))
    bound_window_condition(state, root_matrix)

    for t in range(n_targets):
        value = load(problem.residual_ss + t * LANES)
        for j in range(size):
            scale = load(problem.params + (j * n_targets + t) * LANES)
            store(offset_batch(root_matrix, n + t, n + n_targets + j).data, -scale)
            value = fma(splat(problem.l2 if j else 0) * scale, scale, value)
        store(offset_batch(root_matrix, n + t, n + t).data, -value)
    for j in range(size):
        value = load(problem.unscaled_std_errors + j * LANES)
        store(offset_batch(root_matrix, n + n_targets, n + n_targets + j).data, value * value)
    state.nodes[0] = WoodburyNode(root_matrix, 0, state.n_windows, state.n_windows,
                                  offset_batch(root_matrix, n + n_targets + 1, 0).data)


cdef inline Py_ssize_t get_parent_index(WoodburyNode parent, WoodburyNode child, Py_ssize_t i) noexcept nogil:
    """The row of `parent` for row i of `child`.

    The child's rows are ordered: those that it eliminates, those before them, those after them, and the results.
    """
    cdef Py_ssize_t first = child.first_window - parent.first_window, n_shared = parent.n_pending - child.n_pending
    if i < n_shared:
        return first + child.n_pending + i
    if i < parent.n_pending:
        return first + i - n_shared
    if i < parent.n_pending + child.n_pending:
        return first + i
    return parent.n_windows - 1 + i - child.n_pending


cdef WoodburyNode build_child_node(WoodburyNode parent, Py_ssize_t first, Py_ssize_t n_windows, Py_ssize_t size,
                                   Py_ssize_t n_targets) noexcept nogil:
    """The node for `n_windows` of the parent's windows, starting at `first`."""
    cdef WoodburyNode child = WoodburyNode(parent.matrix, first, n_windows, n_windows - 1, NULL)
    cdef Py_ssize_t n_shared = parent.n_pending - child.n_pending, n = parent.n_pending + child.n_pending
    cdef Py_ssize_t i, j, row, column
    cdef Matrix a = Matrix(parent.scratch_end, n + n_targets + size, 0)
    cdef Operand eliminated = Operand(a.data, 1, a.ld)
    cdef vec scale, total
    for i in range(n + n_targets + 1):
        row = get_parent_index(parent, child, i)
        for j in range(max(i - 2, 0), n):
            column = get_parent_index(parent, child, j)
            store(offset_batch(a, i, j).data, load_batch_entry(parent.matrix, min(row, column), max(row, column)))
        memcpy(offset_batch(a, i, n).data, offset_batch(parent.matrix, row, get_parent_index(parent, child, n)).data,
               (n_targets + size) * LANES * sizeof(double))
    for i in range(n_shared):
        row = i - i % 3
        if row == i:
            subtract_products(offset_operand(eliminated, i, 0), min(n_shared - i, 3), offset_operand(eliminated, i, 0),
                              a.ld - i, i, False, offset_batch(a, i, i))
        else:
            subtract_products(offset_operand(eliminated, i, row), 1, offset_operand(eliminated, i, row), a.ld - i,
                              i - row, False, offset_batch(a, i, i))
        scale = splat(1) / vsqrt(load_batch_entry(a, i, i))
        for j in range(i, a.ld):
            store(offset_batch(a, i, j).data, scale * load_batch_entry(a, i, j))
    child.matrix = offset_batch(a, n_shared, n_shared)
    child.scratch_end = offset_batch(a, n + n_targets + 1, 0).data
    subtract_products(offset_operand(eliminated, n_shared, 0), n + n_targets - n_shared,
                      offset_operand(eliminated, n_shared, 0), a.ld - n_shared, n_shared, True, child.matrix)
    for j in range(n + n_targets, a.ld):
        total = load_batch_entry(a, n + n_targets, j)
        for i in range(n_shared):
            total = fma(-load_batch_entry(a, i, j), load_batch_entry(a, i, j), total)
        store(offset_batch(a, n + n_targets, j).data, total)
    return child


cdef inline bits extract_target_results(const WoodburyState* state, Matrix leaf, Py_ssize_t window,
                                        Py_ssize_t t) noexcept nogil:
    """Compute the results of target `t`. Return the lanes in which its error bound is within tolerance."""
    cdef const LeastSquares* problem = state.problem
    cdef Py_ssize_t size = problem.system.size, n_targets = problem.system.n_rhs, y = size + t, i, j
    cdef Matrix root_matrix = state.nodes[0].matrix, row
    cdef vec rss = -load_batch_entry(leaf, t, t), term_squares = load(state.squares + y * LANES), estimate, max_estimate
    cdef vec unshift_magnitude = vabs(load(problem.shift + y * LANES))
    cdef vec centered_intercept = load(problem.centered_intercept + t * LANES)
    term_squares = fma(centered_intercept * load(state.squares), centered_intercept, term_squares)
    for j in range(size):
        estimate = -load_batch_entry(leaf, t, n_targets + j)
        store(problem.params + (j * n_targets + t) * LANES, estimate)
        max_estimate = vmax(vabs(estimate),
                            vabs(load_batch_entry(root_matrix, 2 * state.n_windows - 1 + t, root_matrix.ld - size + j)))
        # The intercept is rounded once more at each bisection.
        unshift_magnitude = fma(vabs(load(problem.shift + j * LANES)) if j else splat(2), max_estimate,
                                unshift_magnitude)
        if j:
            term_squares = fma(max_estimate * load(state.squares + j * LANES), max_estimate, term_squares)
            rss = fma(splat(-problem.l2) * estimate, estimate, rss)

    cdef vec total = load_batch_entry(problem.gram, y, 0), square = load_batch_entry(problem.gram, y, y), weighted
    for i in range(window, window + state.n_windows):
        row = get_unshared_row(state, i)
        weighted = load_batch_entry(row, 0, size + n_targets) * load_batch_entry(row, 0, y)
        total = total + weighted
        square = fma(weighted, load_batch_entry(row, 0, y), square)
    if problem.intercept:
        square = square - total * (total / load(state.total_weight))
    store(problem.residual_ss + t * LANES, rss)
    store(problem.explained_ss + t * LANES, vmax(square - rss, splat(0)))
    return check_error_bound(SolveMode(False, True), problem, t, term_squares, unshift_magnitude)


cdef void solve_woodbury_window(WoodburyState* state, Py_ssize_t window) noexcept nogil:
    cdef const LeastSquares* problem = state.problem
    cdef Py_ssize_t size = problem.system.size, n_targets = problem.system.n_rhs, first, n, i
    cdef WoodburyNode* node = state.nodes
    while node.n_pending:
        first, n = node.first_window, (node.n_windows + 1) // 2
        if window >= first + n:
            first, n = first + n, node.n_windows - n
        if window == first:
            node[1] = build_child_node(node[0], first, n, size, n_targets)
        node += 1

    cdef vec n_rows = load_batch_entry(problem.gram, size + n_targets, 0)
    cdef vec total_weight = load_batch_entry(problem.gram, 0, 0)
    for i in range(window, window + state.n_windows):
        n_rows = n_rows + load_batch_entry(get_unshared_row(state, i), 0, 0)
        total_weight = fma(load_batch_entry(get_unshared_row(state, i), 0, 0),
                           load_batch_entry(get_unshared_row(state, i), 0, size + n_targets), total_weight)
    store(state.n_rows, n_rows)
    store(state.total_weight, total_weight)
    for i in range(size):
        store(problem.unscaled_std_errors + i * LANES, vsqrt(load_batch_entry(node.matrix, n_targets, n_targets + i)))
    cdef bits within_tolerance = equal(n_rows, n_rows)
    for i in range(n_targets):
        within_tolerance &= extract_target_results(state, node.matrix, window, i)
    store(problem.within_tolerance, where(within_tolerance, splat(1), splat(0)))
