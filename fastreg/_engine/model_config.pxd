# A ModelSpec as a struct for code without the GIL, and the properties of a family and its link.

from libc.math cimport M_SQRT1_2, erfc, log, log1p

from fastreg._simd.interface cimport (
    BINOMIAL, CLOGLOG, GAMMA, GAUSSIAN, IDENTITY, INVERSE, INVERSE_GAUSSIAN, INVERSE_SQUARED, LOG, LOGIT, POISSON,
    PROBIT, TWEEDIE, FamilyConfig, Link, Matrix,
)


cdef struct ColumnPenalty:
    # For each coefficient, the multipliers of l1 and l2, and the bounds. All are NULL for a uniform ridge penalty.
    double* l1_factors
    double* l2_factors
    double* lower
    double* upper


cdef struct Penalty:
    double l2
    Py_ssize_t n_unpenalized  # the leading coefficients, which are intercepts
    Matrix metric  # NULL, or the M for which b' M b is the sum of the squared slopes in another basis
    double l1
    ColumnPenalty columns  # set by the solver, since it depends on the schema and, if standardised, on the rows


cdef struct ModelConfig:
    FamilyConfig family
    Penalty penalty
    double tol
    Py_ssize_t max_iter
    bint intercept, firth, has_frequency_weights


cdef inline ModelConfig read_model_spec(object spec) except *:
    cdef ModelConfig config
    config.family.distribution, config.family.link, config.family.parameter = spec.family.code
    config.penalty = Penalty(spec.penalty.l2, 1, Matrix(NULL, 0, 0), spec.penalty.l1,
                             ColumnPenalty(NULL, NULL, NULL, NULL))
    config.tol = spec.tol
    config.max_iter = spec.max_iter
    config.intercept = spec.intercept
    config.firth = spec.method == "Firth"
    config.has_frequency_weights = spec.weight_kind == "frequency"
    return config


cdef inline bint is_canonical(FamilyConfig family) noexcept nogil:
    """Whether the link is canonical, so that the observed information equals the expected information."""
    return ((family.distribution == BINOMIAL and family.link == LOGIT)
            or (family.distribution == POISSON and family.link == LOG)
            or (family.distribution == GAUSSIAN and family.link == IDENTITY)
            or (family.distribution == GAMMA and family.link == INVERSE)
            or (family.distribution == INVERSE_GAUSSIAN and family.link == INVERSE_SQUARED))


cdef inline double apply_link(Link link, double mu) noexcept nogil:
    """Return eta = link(mu). The probit is found by bisection."""
    cdef double max_probit = 40  # beyond this the normal distribution function is 0 or 1 in float64
    cdef double bisection_tolerance = 1e-13  # about ten times the spacing of float64 at max_probit
    cdef double low = -max_probit, high = max_probit, middle = 0
    if link == PROBIT:
        while high - low > bisection_tolerance:
            middle = (low + high) / 2
            low, high = (middle, high) if erfc(-middle * M_SQRT1_2) < 2 * mu else (low, middle)
        return middle
    elif link == LOGIT:
        return log(mu) - log1p(-mu)
    elif link == CLOGLOG:
        return log(-log1p(-mu))
    elif link == LOG:
        return log(mu)
    return mu if link == IDENTITY else 1 / mu if link == INVERSE else 1 / (mu * mu)


cdef inline bint is_probability_link(Link link) noexcept nogil:
    """Whether the inverse link maps every eta into (0, 1)."""
    return link == LOGIT or link == PROBIT or link == CLOGLOG


cdef inline bint can_separate(FamilyConfig family) noexcept nogil:
    """Whether y can equal a boundary of the mean's range, which the mean reaches only at an infinite eta."""
    if family.distribution == GAUSSIAN or family.distribution == GAMMA or family.distribution == INVERSE_GAUSSIAN:
        return False
    return (family.link == LOG or is_probability_link(family.link)) and not (
        family.distribution == TWEEDIE and family.parameter >= 2
    )
