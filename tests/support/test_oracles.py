"""The reference implementations agree with R and with closed forms, so that other tests can rely on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.reference import CASES, DATA, X, format_case_id
from tests.support import oracles

PRECISION_CASES = [case for case in CASES if case["options"].get("weights") != "with_zeros"]


@pytest.mark.parametrize("case", PRECISION_CASES, ids=format_case_id)
def test_oracle_agrees_with_r(case):
    options = {key: DATA.get(value, value) for key, value in case["options"].items()}
    solve = getattr(oracles, "fit_" + options.pop("call"))
    if solve is oracles.fit_ols:
        del options["family"], options["link"]
    oracle_fit = solve(X, **options)
    for name in ["params", "std_errors", "deviance", "dispersion"]:
        assert_allclose(getattr(oracle_fit, name), case["values"][name], rtol=1e-7, err_msg=name)
    assert_allclose(solve(X, **options, cov_type="HC3").std_errors, case["robust"]["HC3"], rtol=1e-7)
    clustered = solve(X, **options, clusters=DATA["cluster"])
    assert_allclose(clustered.std_errors, case["robust"]["clusters"], rtol=1e-7)


def test_least_squares_oracle_recovers_a_polynomial_in_years():
    powers = np.arange(2000.0, 2020.0)[:, None] ** [1, 2, 3, 4]
    assert_array_equal(oracles.fit_ols(powers, 7 + powers @ [5, -3, 2, 1]).params, [7, 5, -3, 2, 1])


def test_firth_oracle_adds_a_half_to_each_outcome():
    y = np.repeat([0, 1, 0], [4, 2, 6])
    assert_allclose(oracles.fit_glm(np.arange(12) >= 6, y, firth=True).fitted[[0, -1]], [2.5 / 7, 0.5 / 7])


def test_linear_program_leaves_tied_rows_unseparated():
    rows = oracles.find_separated_rows([1, 2, 3, 3, 4], [0, 0, 0, 1, 1])
    assert_array_equal(rows, [True, True, False, False, True])
