# Least squares estimates from a Gram matrix, with the aliasing rule and the error bound of tolerances.pxd.

cdef inline void prepare_least_squares_as(SolveMode mode, const LeastSquares* problem) noexcept nogil:
    """The matrix of `problem.system` must be zero."""
    cdef const CholeskySystem* system = &problem.system
    cdef Matrix a = system.matrix, gram = problem.gram
    cdef Py_ssize_t size = system.size, identity_row = size + system.n_rhs, i, j
    cdef vec shifted_square, shift, raw_square, noise
    for i in range(identity_row):
        for j in range(min(i + 1, size)):
            set_entry(mode, a, i, j, get_entry(mode, gram, i, j))
    for j in range(size):
        store_value(mode, a.data, (identity_row + j) * a.ld + j, splat(1))
        shifted_square = get_entry(mode, gram, j, j).high
        if problem.l2 > 0:
            noise = shifted_square * splat(PENALIZED_ALIASING_TOLERANCE * PENALIZED_ALIASING_TOLERANCE)
            if j:
                set_entry(mode, a, j, j, mode_multiply_add(
                    mode, get_entry(mode, a, j, j), from_float64(splat(problem.l2)), from_float64(splat(1))
                ))
        else:
            # |x|^2 = |x - shift|^2 + shift * (2 sum(x - shift) + shift * n)
            shift = load_value(mode, problem.shift, j)
            raw_square = fma(shift, get_entry(mode, gram, 0, 0).high, splat(2) * get_entry(mode, gram, j, 0).high)
            raw_square = vabs(fma(shift, raw_square, shifted_square))
            noise = fma(raw_square, splat(compute_rounding_noise(problem.roundoff[j])),
                        shifted_square * splat(ALIASING_TOLERANCE * ALIASING_TOLERANCE))
        store_value(mode, system.noise, j, noise)
    if not problem.intercept:
        set_entry(mode, a, 0, 0, from_float64(splat(0)))


cdef inline bits compute_inverse_statistics(SolveMode mode, const LeastSquares* problem) noexcept nogil:
    """Compute the results that do not depend on y. Return the lanes where all kept squares exceed MIN_SAFE_SQUARE."""
    cdef const CholeskySystem* system = &problem.system
    cdef Matrix a = system.matrix
    cdef Py_ssize_t size = system.size, identity_row = size + system.n_rhs, j, k
    cdef vec rank = splat(0), condition = splat(0), intercept_variance = splat(0), variance, square, u
    cdef bits in_range = equal(rank, rank), kept
    cdef DoubleDouble total
    for j in range(size):
        variance = splat(0)
        for k in range(j, size):
            u = get_entry(mode, a, identity_row + j, k).high
            variance = fma(u, u, variance)
        store_value(mode, problem.unscaled_std_errors, j, vsqrt(variance))
        square = get_entry(mode, problem.gram, j, j).high + splat(problem.l2 if j else 0)
        condition = fma(variance, square, condition)
        kept = is_positive(load_value(mode, system.pivot, j))
        rank = rank + where(kept, splat(1), splat(0))
        in_range &= ~kept | less(splat(MIN_SAFE_SQUARE), square)
        total = get_entry(mode, a, identity_row, j)
        for k in range(1, j + 1):
            total = mode_multiply_add(mode, total, from_float64(-load_value(mode, problem.shift, k)),
                                      get_entry(mode, a, identity_row + k, j))
        u = mode_renormalize(mode, total).high
        store_value(mode, problem.intercept_factor_row, j, u)
        intercept_variance = fma(u, u, intercept_variance)
    store_value(mode, problem.unscaled_std_errors, 0, vsqrt(intercept_variance))
    store_value(mode, problem.rank, 0, rank)
    store_value(mode, problem.condition, 0, condition)
    return in_range


cdef inline bits check_error_bound(SolveMode mode, const LeastSquares* problem, Py_ssize_t target, vec term_squares,
                                   vec unshift_magnitude) noexcept nogil:
    """Return the lanes in which the error bound of `target` is within tolerance.

    `term_squares` and `unshift_magnitude` measure the terms that cancel in the residual sum of squares and in the
    intercept. `is_within_tolerance` in tolerances.pxd is the scalar form, and the formulas are given there.
    """
    cdef Py_ssize_t size = problem.system.size, n_targets = problem.system.n_rhs, j
    cdef vec rss = load_value(mode, problem.residual_ss, target)
    cdef vec epsilon = splat(problem.epsilon), condition = load_value(mode, problem.condition, 0)
    cdef vec df = vmax(load_value(mode, problem.n_obs, 0) - load_value(mode, problem.rank, 0), splat(1))
    cdef vec amplification = term_squares / rss, sigma = vsqrt(rss / df), estimate, std_error, error, tolerance
    cdef vec error_in_std_errors = epsilon * vsqrt(condition * amplification * df)
    cdef bits within_tolerance = less(epsilon * (condition + amplification), splat(VARIANCE_TOLERANCE))
    within_tolerance &= less(splat(MIN_SAFE_SQUARE), rss)
    for j in range(0 if problem.intercept else 1, size):
        std_error = sigma * load_value(mode, problem.unscaled_std_errors, j)
        estimate = load_value(mode, problem.params, j * n_targets + target)
        tolerance = vmax(splat(ESTIMATE_RELATIVE_TOLERANCE) * vabs(estimate),
                         splat(ESTIMATE_STD_ERROR_TOLERANCE) * std_error)
        error = fma(error_in_std_errors, std_error, splat(0) if j else splat(UNSHIFT_EPSILON) * unshift_magnitude)
        within_tolerance &= ~is_positive(load_value(mode, problem.system.pivot, j)) | less(error, tolerance)
    return within_tolerance


cdef inline bits solve_target(SolveMode mode, const LeastSquares* problem, Py_ssize_t target) noexcept nogil:
    """Compute the results of `target`. Return the lanes in which its error bound is within tolerance."""
    cdef const CholeskySystem* system = &problem.system
    cdef Matrix a = system.matrix
    cdef Py_ssize_t size = system.size, n_targets = system.n_rhs, row = size + target, i, j
    cdef vec y_shift = load_value(mode, problem.shift, row)
    cdef vec y_square = get_entry(mode, problem.gram, row, row).high
    cdef vec explained = splat(0), term_squares = y_square, unshift_magnitude = vabs(y_shift), shift
    cdef DoubleDouble z, estimate, intercept = from_float64(y_shift)
    cdef DoubleDouble residual = get_entry(mode, problem.gram, row, row)
    for j in range(size):
        z = get_entry(mode, a, row, j)
        residual = mode_multiply_add(mode, residual, dd_negate(z), z)
        if j:
            explained = fma(z.high, z.high, explained)
        else:
            store_value(mode, problem.total_ss, target, vmax(mode_renormalize(mode, residual).high, splat(0)))
        estimate = from_float64(splat(0))
        for i in range(j, size):
            estimate = mode_multiply_add(mode, estimate, get_entry(mode, a, size + n_targets + j, i),
                                         get_entry(mode, a, row, i))
        estimate = mode_renormalize(mode, estimate)
        store_value(mode, problem.params if j else problem.centered_intercept, j * n_targets + target, estimate.high)
        shift = load_value(mode, problem.shift, j) if j else splat(-1)
        intercept = mode_multiply_add(mode, intercept, from_float64(-shift), estimate)
        unshift_magnitude = unshift_magnitude + vabs(shift * estimate.high)
        term_squares = fma(estimate.high * get_entry(mode, problem.gram, j, j).high, estimate.high, term_squares)
        if j and problem.l2 > 0:
            z = mode_multiply(mode, from_float64(splat(-problem.l2)), estimate)
            residual = mode_multiply_add(mode, residual, z, estimate)
            explained = fma(-z.high, estimate.high, explained)
    store_value(mode, problem.params, target, mode_renormalize(mode, intercept).high)
    store_value(mode, problem.residual_ss, target, vmax(splat(0), mode_renormalize(mode, residual).high))
    store_value(mode, problem.explained_ss, target, explained)
    return check_error_bound(mode, problem, target, term_squares, unshift_magnitude)


cdef inline void finish_least_squares_as(SolveMode mode, const LeastSquares* problem) noexcept nogil:
    cdef bits within_tolerance = compute_inverse_statistics(mode, problem)
    cdef Py_ssize_t target
    within_tolerance &= less(splat(problem.epsilon) * load_value(mode, problem.condition, 0), splat(VARIANCE_TOLERANCE))
    for target in range(problem.system.n_rhs):
        within_tolerance &= solve_target(mode, problem, target)
    store_value(mode, problem.kept_within_tolerance, 0, where(within_tolerance, splat(1), splat(0)))
    within_tolerance &= equal(load_value(mode, problem.rank, 0), splat(problem.system.size - (not problem.intercept)))
    store_value(mode, problem.within_tolerance, 0, where(within_tolerance, splat(1), splat(0)))


cdef inline void run_stage(bint is_finish, SolveMode mode, const LeastSquares* problem) noexcept nogil:
    if is_finish:
        finish_least_squares_as(mode, problem)
    else:
        prepare_least_squares_as(mode, problem)


cdef inline void dispatch_stage(bint is_finish, const LeastSquares* problem) noexcept nogil:
    if problem.system.is_batch and problem.system.matrix.low_offset:
        run_stage(is_finish, SolveMode(True, True), problem)
    elif problem.system.is_batch:
        run_stage(is_finish, SolveMode(False, True), problem)
    elif problem.system.matrix.low_offset:
        run_stage(is_finish, SolveMode(True, False), problem)
    else:
        run_stage(is_finish, SolveMode(False, False), problem)


cdef void prepare_least_squares(const LeastSquares* problem) noexcept nogil:
    dispatch_stage(False, problem)


cdef void finish_least_squares(const LeastSquares* problem) noexcept nogil:
    dispatch_stage(True, problem)
