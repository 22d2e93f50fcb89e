"""Convert coefficients between the shifted columns ``[1, X - shift]`` and the raw columns ``[1, X]``."""

import numpy as np

from fastreg._utils.array_types import Floats


def unshift_coefficients(coef: Floats, shift: Floats) -> Floats:
    """Return raw coefficients; `coef` has a row for each column of [1, X]. Pass `-shift` for the inverse."""
    params = np.array(coef)
    params[0] -= np.einsum("j,j...->...", shift[1 : len(coef)], coef[1:])
    return params
