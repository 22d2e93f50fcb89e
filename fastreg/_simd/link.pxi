# The inverse links: from the linear predictor eta to the mean mu and its derivatives.
#
# Each link returns every term that any family needs, in a form that keeps its relative accuracy in the tails. Inlining
# eliminates the terms that a caller does not read.

cdef extern from *:
    const double MAX_PROBIT_ETA "1e150"  # |eta| is clamped to this, so that eta^2 is finite


cdef struct LinkTerms:
    vec mu
    vec one_minus_mu
    vec log_mu
    vec log_one_minus_mu
    vec dmu  # mu'
    vec dlog_mu  # mu' / mu
    vec neg_dlog_one_minus_mu  # mu' / (1 - mu)
    vec second_derivative_ratio  # mu'' / mu'


cdef inline LinkTerms make_power_terms(vec mu, vec dlog_mu, vec dmu, vec second_derivative_ratio) noexcept nogil:
    cdef vec one_minus_mu = splat(1) - mu
    return LinkTerms(mu, one_minus_mu, vlog(mu), log_with_hint(one_minus_mu, -mu), dmu, dlog_mu, dmu / one_minus_mu,
                     second_derivative_ratio)


cdef inline LinkTerms evaluate_log(vec eta, vec mu) noexcept nogil:
    cdef vec one_minus_mu = -vexpm1(eta)
    return LinkTerms(mu, one_minus_mu, eta, log_with_hint(one_minus_mu, -mu), mu, splat(1), mu / one_minus_mu, splat(1))


cdef inline LinkTerms reflect_terms(bits is_negative, LinkTerms mean) noexcept nogil:
    """For a symmetric link, convert the terms at |eta| to those at -|eta| in the lanes where `is_negative`."""
    return LinkTerms(
        where(is_negative, mean.one_minus_mu, mean.mu),
        where(is_negative, mean.mu, mean.one_minus_mu),
        where(is_negative, mean.log_one_minus_mu, mean.log_mu),
        where(is_negative, mean.log_mu, mean.log_one_minus_mu),
        mean.dmu,
        where(is_negative, mean.neg_dlog_one_minus_mu, mean.dlog_mu),
        where(is_negative, mean.dlog_mu, mean.neg_dlog_one_minus_mu),
        where(is_negative, -mean.second_derivative_ratio, mean.second_derivative_ratio),
    )


cdef inline LinkTerms evaluate_logit(vec eta, vec odds, vec log_mu) noexcept nogil:
    cdef vec abs_eta = vabs(eta), mu = splat(1) / (splat(1) + odds), one_minus_mu = odds * mu
    return reflect_terms(less(eta, splat(0)),
                         LinkTerms(mu, one_minus_mu, log_mu, log_mu - abs_eta, mu * one_minus_mu, one_minus_mu, mu,
                                   one_minus_mu - mu))


cdef inline LinkTerms evaluate_probit(vec eta, vec density) noexcept nogil:
    cdef vec abs_eta = vmin(splat(MAX_PROBIT_ETA), vabs(eta)), ratio = mills_ratio(abs_eta)
    cdef vec one_minus_mu = density * ratio, mu = splat(1) - one_minus_mu
    cdef vec log_one_minus_mu = fma(splat(-0.5) * abs_eta, abs_eta, vlog(ratio) - splat(HALF_LOG_TWO_PI))
    return reflect_terms(less(eta, splat(0)),
                         LinkTerms(mu, one_minus_mu, log_with_hint(mu, -one_minus_mu), log_one_minus_mu, density,
                                   density / mu, splat(1) / ratio, -abs_eta))


cdef inline LinkTerms evaluate_cloglog(vec eta, vec hazard) noexcept nogil:
    cdef vec one_minus_mu = vexp(-hazard), mu = -vexpm1(-hazard), dmu = hazard * one_minus_mu
    return LinkTerms(mu, one_minus_mu, vmin(log_with_hint(mu, -one_minus_mu), eta), -hazard, dmu, dmu / mu, hazard,
                     splat(1) - hazard)


cdef inline vec compute_link_exponential(Link link, vec eta) noexcept nogil:
    """The exponential that `evaluate_link` needs. In a separate loop, its long dependency chains overlap."""
    if link == LOGIT:
        return bounded_exp(-vabs(eta))
    elif link == PROBIT:
        return normal_density(vmin(splat(MAX_PROBIT_ETA), vabs(eta)))
    return bounded_exp(eta) if link == LOG or link == CLOGLOG else eta


cdef inline LinkTerms evaluate_link(Link link, vec eta, vec exponential) noexcept nogil:
    cdef vec inverse = splat(1) / eta, inverse_sqrt
    if link == LOGIT:
        return evaluate_logit(eta, exponential, -vlog1p(exponential))
    elif link == LOG:
        return evaluate_log(eta, exponential)
    elif link == PROBIT:
        return evaluate_probit(eta, exponential)
    elif link == CLOGLOG:
        return evaluate_cloglog(eta, exponential)
    elif link == INVERSE:
        return make_power_terms(inverse, -inverse, -inverse * inverse, splat(-2) * inverse)
    elif link == INVERSE_SQUARED:
        inverse_sqrt = vsqrt(inverse)
        return make_power_terms(inverse_sqrt, splat(-0.5) * inverse, splat(-0.5) * inverse * inverse_sqrt,
                                splat(-1.5) * inverse)
    return make_power_terms(eta, inverse, splat(1), splat(0))


cdef inline void apply_inverse_link_as(Link link, double* eta, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec x, mu
    for i from 0 <= i < n by LANES:
        x = load(eta + i)
        mu = vexp(x) if link == LOG else evaluate_link(link, x, compute_link_exponential(link, x)).mu
        if link == LOGIT or link == CLOGLOG:
            # `bounded_exp` never returns 0, but a predicted mean must reach that limit.
            mu = where(less(x, splat(-BOUNDED_EXP_LIMIT)), splat(0), mu)
        store(eta + i, mu)


cdef void apply_inverse_link(Link link, double* eta, Py_ssize_t n) noexcept nogil:
    if link == LOGIT:
        apply_inverse_link_as(LOGIT, eta, n)
    elif link != IDENTITY:
        apply_inverse_link_as(link, eta, n)


cdef void measure_eta_change(Link link, const double* eta, const double* eta_change, const double* weight, Py_ssize_t n,
                             double* maxima) noexcept nogil:
    cdef bint is_power_link = link == IDENTITY or link == INVERSE or link == INVERSE_SQUARED
    cdef vec max_change = splat(0), max_sensitivity = splat(0), abs_eta, sensitivity
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        abs_eta = vabs(load(eta + i))
        sensitivity = splat(1)
        if is_power_link:
            sensitivity = splat(1) / abs_eta
        elif any_set(less(splat(BOUNDED_EXP_LIMIT), abs_eta)):
            # Beyond this limit a row's curvature is negligible, and its eta may change by its own rounding error.
            sensitivity = vmin(sensitivity, splat(BOUNDED_EXP_LIMIT) / abs_eta)
        sensitivity = where(is_positive(load(weight + i)), sensitivity, splat(0))
        max_change = vmax(vabs(load(eta_change + i)) * sensitivity, max_change)
        max_sensitivity = vmax(sensitivity, max_sensitivity)
    update_maximum(maxima, max_change)
    update_maximum(maxima + 1, max_sensitivity)
