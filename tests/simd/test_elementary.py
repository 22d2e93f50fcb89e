"""exp, expm1, log, the normal CDF and log-factorials, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.table import Table
from fastreg._model.families import Family
from tests.simd.support import EPSILON, apply_inverse_link, make_column, run_pass


def evaluate_exactly(function, points):
    with mp.workdps(40):
        return np.array([float(function(mp.mpf(float(point)))) for point in points])


def sample_points(low, high):
    """Points over the whole range, and close to zero on both sides."""
    rng = np.random.default_rng(0)
    small = rng.choice([-1, 1], 100) * 10.0 ** rng.uniform(-20, 0, 100)
    return np.r_[low, high, 0, rng.uniform(low, high, 300), rng.uniform(-3, 3, 100), small]


@pytest.mark.parametrize(
    ("link", "function", "low", "high", "ulps"),
    [
        ("log", mp.exp, -708, 709, 2),
        ("logit", lambda x: 1 / (1 + mp.exp(-x)), -700, 800, 3),
        ("cloglog", lambda x: -mp.expm1(-mp.exp(x)), -700, 8, 3),
        ("probit", mp.ncdf, -37, 40, 6),
    ],
    ids=["exp", "logistic", "expm1", "normal"],
)
def test_inverse_links_are_accurate_to_a_few_ulps(link, function, low, high, ulps):
    points = sample_points(low, high)
    assert_allclose(apply_inverse_link(link, points), evaluate_exactly(function, points), rtol=ulps * EPSILON)


@pytest.mark.parametrize(
    ("link", "upper_limit"), [("log", np.inf), ("logit", 1), ("probit", 1), ("cloglog", 1)]
)
def test_inverse_links_reach_their_limits(link, upper_limit):
    assert_array_equal(
        apply_inverse_link(link, np.array([-1e300, -800, 800, 1e300])), [0, 0, upper_limit, upper_limit]
    )


def test_log_is_accurate_over_all_normal_numbers_and_close_to_one():
    points = np.r_[np.exp(sample_points(-708, 709)), np.sqrt([0.5, 2]), np.nextafter(1, [0, 2])]
    logs = [
        run_pass(
            Table(1, [], [make_column(0)], make_column(point)), ReductionKind.RESPONSE_STATISTICS, 1
        ).totals[SumStatistic.LOG_WEIGHT]
        for point in points
    ]
    assert_allclose(logs, evaluate_exactly(mp.log, points), rtol=2 * EPSILON)


def compute_saturated_loglik(family, y, weight=1):
    table = Table(1, [], [make_column(y)], make_column(weight))
    return run_pass(table, ReductionKind.RESPONSE_STATISTICS, 1, family=family.code).totals[
        SumStatistic.LOGLIK_CONSTANT
    ]


COUNTS = [*range(1, 20), 100, 171, 12_345, 10**9, 10**15]


def test_poisson_log_likelihood_has_no_cancellation():
    actual = [compute_saturated_loglik(Family("poisson", "log"), count) for count in COUNTS]
    assert_allclose(
        actual, evaluate_exactly(lambda k: k * mp.log(k) - k - mp.loggamma(k + 1), COUNTS), rtol=1e-14
    )
    assert compute_saturated_loglik(Family("poisson", "log"), 0) == 0


@pytest.mark.parametrize("trials", [2, 8, 16, 1024, 2**40])
def test_binomial_coefficients_match_mpmath(trials):
    def compute_loglik(k):
        return mp.log(mp.binomial(trials, k) * (k / trials) ** k * (1 - k / trials) ** (trials - k))

    successes = [1, trials // 2, trials - 1]
    actual = [compute_saturated_loglik(Family("binomial", "logit"), k / trials, trials) for k in successes]
    assert_allclose(actual, evaluate_exactly(compute_loglik, successes), rtol=3e-14)


@pytest.mark.parametrize("theta", [0.01, 1.5, 40.0, 1e9])
def test_negative_binomial_coefficients_match_mpmath(theta):
    def compute_loglik(k):
        log_coefficient = mp.loggamma(k + theta) - mp.loggamma(theta) - mp.loggamma(k + 1)
        return log_coefficient + k * mp.log(k / (k + theta)) + theta * mp.log(theta / (k + theta))

    actual = [compute_saturated_loglik(Family("negative_binomial", "log", theta), count) for count in COUNTS]
    assert_allclose(actual, evaluate_exactly(compute_loglik, COUNTS), rtol=3e-14)


def test_a_fractional_count_has_no_likelihood():
    assert np.isnan(compute_saturated_loglik(Family("poisson", "log"), 2.5))
