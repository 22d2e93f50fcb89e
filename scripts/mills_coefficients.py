"""Print the polynomial behind `mills_ratio` in fastreg/_simd/elementary.pxi."""

import mpmath

mpmath.mp.dps = 60


def scaled_mills_ratio(t):
    x = 4 * (1 + t) / (1 - t)
    return (x + 4) * mpmath.ncdf(-x) / mpmath.npdf(x)


coefficients, error = mpmath.chebyfit(scaled_mills_ratio, [-1, 1 - mpmath.mpf(10) ** -18], 24, error=True)
print("# largest error:", mpmath.nstr(error, 3))
print([float(c) for c in reversed(coefficients)])
