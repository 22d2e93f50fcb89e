# The vectors that predictions from a few fits of a batch need besides their estimates.

# A record is a row of doubles: the index of its fit, its kind, and a vector over the unshifted columns of [1, X]. The
# records of a fit are adjacent, and FINITE_PARAMS comes first.
cpdef enum:
    RECORD_HEADER = 2
    # A kind t >= 0 is a centre for target t, whose terms cancel: the linear predictor at a point, then that point.
    DEPENDENCY = -1  # at most 1 in magnitude for a row that satisfies the dependencies of all the aliased columns
    FINITE_PARAMS = -2  # the finite part of separated estimates
    DIRECTION = -3  # a separating direction; earlier ones take precedence

cdef extern from *:
    # The least relative roundoff assumed for the terms of a dependency, which covers its own error.
    const double DEPENDENCY_ROUNDOFF "1e-13"
