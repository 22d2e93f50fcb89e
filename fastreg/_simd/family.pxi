# The GLM families: from y and the mean to the deviance and its derivatives with respect to eta.

cdef extern from *:
    const double MIN_BINOMIAL_VARIANCE "1e-300"  # avoids 0 / 0 in the Pearson residual of a saturated row

cdef enum:
    MAX_PRODUCT_FACTORS = 1000  # per lane. Each factor is at most 2, so their product does not overflow.


cdef struct RowTerms:
    # For one row of unit weight.
    vec half_deviance
    vec score
    vec expected_curvature
    vec observed_curvature
    vec pearson


cdef inline RowTerms compute_binomial_terms(vec y, LinkTerms mean) noexcept nogil:
    cdef vec failures = splat(1) - y, residual = y * mean.one_minus_mu - failures * mean.mu
    cdef vec half_deviance = -(y * mean.log_mu + failures * mean.log_one_minus_mu)
    if any_set(is_positive(y * failures)):
        half_deviance = half_deviance + (y * vlog(y) + failures * log_with_hint(failures, -y))
    return RowTerms(
        half_deviance,
        y * mean.dlog_mu - failures * mean.neg_dlog_one_minus_mu,
        mean.dlog_mu * mean.neg_dlog_one_minus_mu,
        y * mean.dlog_mu * (mean.dlog_mu - mean.second_derivative_ratio)
        + failures * mean.neg_dlog_one_minus_mu * (mean.neg_dlog_one_minus_mu + mean.second_derivative_ratio),
        residual * (residual / vmax(mean.mu * mean.one_minus_mu, splat(MIN_BINOMIAL_VARIANCE))),
    )


cdef inline RowTerms compute_variance_terms(vec y, LinkTerms mean, vec mu_over_variance, vec elasticity,
                                            vec half_deviance) noexcept nogil:
    """The terms of a family with mu > 0 and variance V, where `elasticity` is mu V' / V."""
    cdef vec residual = y - mean.mu, dmu_over_variance = mean.dlog_mu * mu_over_variance
    cdef vec score = residual * dmu_over_variance, expected_curvature = mean.dmu * dmu_over_variance
    return RowTerms(half_deviance, score, expected_curvature,
                    expected_curvature - score * (mean.second_derivative_ratio - mean.dlog_mu * elasticity),
                    (residual / mean.mu) * (residual * mu_over_variance))


cdef inline vec box_cox(vec log_ratio, double power) noexcept nogil:
    """(ratio^power - 1) / power, which is log(ratio) at power 0."""
    return vexpm1(splat(power) * log_ratio) * splat(1 / power) if power else log_ratio


cdef inline vec negative_binomial_half_deviance(vec y, vec mu, vec theta, vec relative_residual,
                                                vec scale) noexcept nogil:
    """y log(y / mu) - (y + theta) log(r), with r = (y + theta) / (mu + theta).

    The two terms in y cancel for large counts, so they are combined into one logarithm, of y / (mu r).
    """
    cdef vec inverse = splat(1) / (y + theta)
    return (y * log_with_hint((y * inverse) / (mu * scale), relative_residual * (theta * inverse))
            - theta * log_with_hint((y + theta) * scale, (y - mu) * scale))


cdef inline RowTerms compute_row_terms(Distribution distribution, double parameter, vec y,
                                       LinkTerms mean) noexcept nogil:
    if distribution == BINOMIAL:
        return compute_binomial_terms(y, mean)
    cdef vec one = splat(1), residual = y - mean.mu
    cdef vec score = residual * mean.dmu, expected_curvature = mean.dmu * mean.dmu
    if distribution == GAUSSIAN:
        return RowTerms(splat(0.5) * residual * residual, score, expected_curvature,
                        expected_curvature - score * mean.second_derivative_ratio, residual * residual)
    cdef vec inverse = one / mean.mu, relative_residual = residual * inverse, scale, half_deviance
    if distribution == INVERSE_GAUSSIAN:
        return compute_variance_terms(y, mean, inverse * inverse, splat(3),
                                      splat(0.5) * relative_residual * relative_residual / y)
    cdef vec log_ratio = log_with_hint(y * inverse, relative_residual)
    # The gamma and negative binomial deviances keep growing with log(mu) where `bounded_exp` clamps mu.
    cdef vec log_mu_overflow = vmax(mean.log_mu - splat(BOUNDED_EXP_LIMIT), splat(0))
    if distribution == POISSON:
        return compute_variance_terms(y, mean, one, one, y * log_ratio - residual)
    elif distribution == GAMMA:
        return compute_variance_terms(y, mean, inverse, splat(2), relative_residual - log_ratio + log_mu_overflow)
    elif distribution == NEGATIVE_BINOMIAL:
        scale = one / (mean.mu + splat(parameter))
        half_deviance = negative_binomial_half_deviance(y, mean.mu, splat(parameter), relative_residual, scale)
        half_deviance = fma(splat(parameter), log_mu_overflow, half_deviance)
        return compute_variance_terms(y, mean, splat(parameter) * scale, fma(mean.mu, scale, one), half_deviance)
    # Tweedie: V = mu^power. With r = y / mu, the deviance is 2 mu^(2 - power) times
    # r box_cox(r, 1 - power) - box_cox(r, 2 - power).
    scale = bounded_exp(splat(2 - parameter) * mean.log_mu) * inverse
    half_deviance = y * inverse * box_cox(log_ratio, 1 - parameter) - box_cox(log_ratio, 2 - parameter)
    half_deviance = where(is_positive(y), half_deviance, one / splat(2 - parameter))
    return compute_variance_terms(y, mean, scale, splat(parameter), half_deviance * scale * mean.mu)


cdef inline void compute_row_derivatives_as(Distribution distribution, Link link, bint use_log_product,
                                            double parameter, GlmRowBuffers* buffers, Py_ssize_t n) noexcept nogil:
    """If `use_log_product`, sum the logit's terms log(1 + odds) as one logarithm of their product."""
    cdef GlmRowBuffers rows = buffers[0]
    cdef vec total_deviance = splat(0), total_pearson = splat(0), zero = splat(0)
    cdef vec product_minus_one = splat(0)
    cdef vec weight, deviance, curvature, pearson, exponential
    cdef bint is_bounded_link = link == LOGIT or link == PROBIT or link == CLOGLOG
    cdef bits active
    cdef LinkTerms mean
    cdef RowTerms terms
    cdef Py_ssize_t i
    cdef PrefetchCursor cursor = reserve_prefetch_range(rows.prefetch_state, 2 * n // LANES, rows.eta)
    for i from 0 <= i < n by LANES:
        prefetch_next_line(&cursor)
        store(rows.score + i, compute_link_exponential(link, load(rows.eta + i)))
        prefetch_next_line(&cursor)
    cursor = reserve_prefetch_range(rows.prefetch_state, 3 * n // LANES, rows.eta)
    for i from 0 <= i < n by LANES:
        prefetch_next_line(&cursor)
        weight = load(rows.weight + i)
        active = is_positive(weight)
        exponential = load(rows.score + i)
        if use_log_product:
            mean = evaluate_logit(load(rows.eta + i), exponential, zero)
            exponential = where(active, exponential, zero)
            product_minus_one = fma(product_minus_one, splat(1) + exponential, exponential)
        else:
            mean = evaluate_link(link, load(rows.eta + i), exponential)
        prefetch_next_line(&cursor)
        terms = compute_row_terms(distribution, parameter, load(rows.y + i), mean)
        deviance = (weight + weight) * terms.half_deviance
        if distribution == BINOMIAL and not is_bounded_link:
            deviance = where(is_positive(mean.mu) & is_positive(mean.one_minus_mu), deviance, splat(INFINITY))
        elif distribution != BINOMIAL and distribution != GAUSSIAN and link != LOG:
            deviance = where(is_positive(mean.mu), deviance, splat(INFINITY))
        deviance = where(active, deviance, zero)
        total_deviance = total_deviance + deviance
        store(rows.score + i, where(active, weight * terms.score, zero))
        prefetch_next_line(&cursor)
        if rows.deviance and not use_log_product:
            store(rows.deviance + i, deviance)
        if rows.curvature:
            curvature = terms.observed_curvature if rows.observed else terms.expected_curvature
            store(rows.curvature + i, where(active, weight * curvature, zero))
        if rows.pearson:
            pearson = where(active, weight * terms.pearson, zero)
            total_pearson = total_pearson + pearson
            store(rows.pearson + i, pearson)
    if use_log_product:
        total_deviance = fma(splat(2), vlog1p(product_minus_one), total_deviance)
    buffers.total_deviance = lane_sum(total_deviance)
    buffers.total_pearson = lane_sum(total_pearson)


cdef void compute_row_derivatives(const FamilyConfig* family, GlmRowBuffers* buffers, Py_ssize_t n) noexcept nogil:
    """Dispatch the common models on constants, so that each compiles to a loop without the terms it does not use."""
    cdef Distribution distribution = family.distribution
    cdef Link link = family.link
    cdef bint use_log_product = buffers.unit_weights and not buffers.deviance and n < MAX_PRODUCT_FACTORS * LANES
    if distribution == BINOMIAL and link == LOGIT and use_log_product:
        compute_row_derivatives_as(BINOMIAL, LOGIT, True, 0, buffers, n)
    elif distribution == BINOMIAL and link == LOGIT:
        compute_row_derivatives_as(BINOMIAL, LOGIT, False, 0, buffers, n)
    elif distribution == BINOMIAL and link == PROBIT:
        compute_row_derivatives_as(BINOMIAL, PROBIT, False, 0, buffers, n)
    elif distribution == GAUSSIAN and link == IDENTITY:
        compute_row_derivatives_as(GAUSSIAN, IDENTITY, False, 0, buffers, n)
    elif distribution == POISSON and link == LOG:
        compute_row_derivatives_as(POISSON, LOG, False, 0, buffers, n)
    elif distribution == GAMMA and link == LOG:
        compute_row_derivatives_as(GAMMA, LOG, False, 0, buffers, n)
    elif distribution != BINOMIAL and link == LOG:
        compute_row_derivatives_as(distribution, LOG, False, family.parameter, buffers, n)
    else:
        compute_row_derivatives_as(distribution, link, False, family.parameter, buffers, n)
