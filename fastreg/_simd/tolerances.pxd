# The tolerances of the least squares error bound and the thresholds of the aliasing rule.
#
# Each constant is a C literal, which the compiler folds. A module-level `cdef double` would be a memory load.

cdef extern from *:
    const double UNIT_ROUNDOFF "1.1102230246251565e-16"  # u = 2^-53

    # The error bound. Scale the Gram matrix to a unit diagonal, and let K (`condition`) be the trace of its inverse
    # and M (`amplification`) the squares of the terms that cancel in the residual sum of squares, divided by that sum.
    # A relative error epsilon in the Gram matrix changes a variance by a relative epsilon K, the residual sum of
    # squares by a relative epsilon M, and an estimate by epsilon sqrt(K M df) standard errors.

    # epsilon in float64: 16 u, since the sums are flushed into double-double after each block of rows.
    const double GRAM_EPSILON "(16 * 1.1102230246251565e-16)"
    # The limit on epsilon (K + M). The square root halves it, which leaves a standard error within a relative 1e-9.
    const double VARIANCE_TOLERANCE "2e-9"
    # The error of an estimate may be this fraction of its magnitude or, since an estimate near 0 has no relative
    # accuracy, this fraction of its standard error, whichever is larger.
    const double ESTIMATE_RELATIVE_TOLERANCE "1e-10"
    const double ESTIMATE_STD_ERROR_TOLERANCE "1e-8"
    # Undoing the shift adds this fraction of |shift_y| + sum_k |shift_k coef_k| to the error of the intercept: 4 u.
    const double UNSHIFT_EPSILON "(4 * 1.1102230246251565e-16)"

    # The aliasing rule. Column j is aliased if pivot_j <= sum_k v_k^2 noise_k (see CholeskySystem), where
    #     noise_k = (ALIASING_ROUNDOFF_MULTIPLE roundoff_k |x_k|)^2 + (ALIASING_TOLERANCE |x_k - shift_k|)^2.

    # A column that was computed from others, such as a total, carries a few roundings of its dtype.
    const double ALIASING_ROUNDOFF_MULTIPLE "4.0"
    # Small enough to keep every column of NIST's Filip problem, with a margin of 40.
    const double ALIASING_TOLERANCE "2e-11"
    # With l2 > 0, noise_k = (this |x_k - shift_k|)^2: a penalty makes every column estimable, until it is below the
    # rounding error of the double-double sums.
    const double PENALIZED_ALIASING_TOLERANCE "1e-14"
    # A float64 solve adds this multiple of GRAM_EPSILON |x_k - shift_k|^2 to noise_k. It drops a pivot that is only
    # rounding error, so that the other columns keep their accuracy.
    const double FLOAT64_PIVOT_EPSILON_MULTIPLE "64.0"
    # No row may violate a dependency by more than this fraction of its columns' root mean square:
    # ALIASING_TOLERANCE / 20.
    const double DEPENDENCY_ROW_TOLERANCE "1e-12"
    # Ten times ALIASING_ROUNDOFF_MULTIPLE, since the IRLS weights differ from those under which aliasing is decided.
    const double GLM_ALIASING_ROUNDOFF_MULTIPLE "40.0"
    # A scan only approximates the noise, so it leaves a variant to the single fit unless its pivot is this much larger.
    const double SCAN_ALIASING_MARGIN "100.0"

    # The range of sums of squares in which the low parts of double-double numbers neither underflow nor overflow.
    const double MIN_SAFE_SQUARE "1e-250"
    const double MAX_SAFE_SQUARE "1e290"
    # A scan leaves a smaller pivot to the single fit, which reports underflow. It has a margin over MIN_SAFE_SQUARE.
    const double MIN_SCAN_PIVOT "1e-240"
    # Iterative refinement resolves residual sums down to 1e-34 of a sum of squares, which must not underflow either.
    const double MIN_REFINEMENT_SQUARE "1e-200"


cdef inline double compute_rounding_noise(double roundoff) noexcept nogil:
    """The factor of |x_k|^2 in noise_k, for a column whose dtype has the unit roundoff `roundoff`."""
    return ALIASING_ROUNDOFF_MULTIPLE * ALIASING_ROUNDOFF_MULTIPLE * roundoff * roundoff


cdef inline bint is_within_tolerance(double epsilon, double condition, double amplification, double df,
                                     double estimate, double std_error) noexcept nogil:
    """Whether the error bound of one slope meets the accuracy guarantee. False if the bound is NaN.

    With estimate=0 and std_error=1 the answer holds for every slope. The second test compares squares, to avoid a
    square root. `check_error_bound` in least_squares.pxi is the vector form, which also covers the intercept.
    """
    return epsilon * (condition + amplification) < VARIANCE_TOLERANCE and (
        epsilon * epsilon * condition * amplification * df * std_error * std_error
        <= max(ESTIMATE_RELATIVE_TOLERANCE * ESTIMATE_RELATIVE_TOLERANCE * estimate * estimate,
               ESTIMATE_STD_ERROR_TOLERANCE * ESTIMATE_STD_ERROR_TOLERANCE * std_error * std_error)
    )
