"""The robust F statistic of a wide fit."""

from dataclasses import replace

import numpy as np
import pytest

import fastreg as fr
from fastreg._inference.wald import compute_slopes_statistic


def test_statistic_of_equicorrelated_slopes():
    n_params = 300
    solution = fr.ols([1, 2, 3, 5], [1, 3, 2, 7], cov_type="HC0")._solution
    covariance = solution.robust_covariance._replace(meat=(np.eye(n_params) + 0.1)[None])
    solution = replace(
        solution,
        params=np.ones(n_params),
        inverse_cholesky_factor=np.eye(n_params),
        robust_covariance=covariance,
    )
    n_slopes = n_params - 1
    # By the Sherman-Morrison formula, 1' (I + 0.1 11')^-1 1 = n / (1 + 0.1 n).
    assert compute_slopes_statistic(solution, n_slopes) == pytest.approx(1 / (1 + 0.1 * n_slopes), rel=1e-10)
