"""Covariances that allow for autocorrelation: Newey-West for one series, and Driscoll-Kraay for a panel."""

import math

from fastreg._design.periods import number_rows, sort_periods
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._inference.keyed_scores import open_keyed_scores
from fastreg._inference.meat import CovarianceEstimator, Meat, UndefinedCovarianceError
from fastreg._model.solution import Solution
from fastreg._solvers.problem_interface import Problem


class HacEstimator(CovarianceEstimator):
    """The scores are summed by period, and the products of those k periods apart have the weight 1 - k / (L + 1)."""

    kind = ReductionKind.CLUSTER_SCORES
    is_compiled = False
    max_lag: int

    def __init__(self, problem: Problem, solution: Solution, max_lag: int | None) -> None:
        super().__init__(problem, solution)
        self.scores = scores = open_keyed_scores(problem)
        if scores.keys.time is None:
            self.periods = number_rows(problem.table.n_rows, scores.kept_mask)
        else:
            self.periods = sort_periods(scores.keys.time)
        self.n_clusters = n_periods = self.periods.n_levels
        if n_periods < 2:
            raise UndefinedCovarianceError(
                f"cov_type='HAC' needs at least 2 periods, but there is {n_periods}", solution
            )
        self.max_lag = compute_default_max_lag(n_periods) if max_lag is None else max_lag

    def sum_meat(self, pass_spec: PassSpec) -> Meat:
        return Meat(self.scores.sum_products(pass_spec, self.periods, self.max_lag + 1))


def compute_default_max_lag(n_periods: int) -> int:
    """Newey and West's (1994) floor(4 (T / 100)^(2 / 9)). Integers decide where that power is a whole number."""
    max_lag = round(4 * math.pow(n_periods / 100, 2 / 9))
    return max_lag - (max_lag**9 * 100**2 > 4**9 * n_periods**2)
