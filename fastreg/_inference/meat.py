"""The meat of a sandwich covariance: which products of scores it sums, and its degrees of freedom."""

from typing import NamedTuple

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind
from fastreg._engine.row_source import PassSums
from fastreg._model.covariance_types import RobustCovariance
from fastreg._model.solution import Solution
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


class UndefinedCovarianceError(ValueError):
    """The data do not determine the requested covariance. The estimates in `solution` are valid."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution


class Meat(NamedTuple):
    """The high and low parts of a sum of products of scores, before the small-sample correction."""

    total: Floats
    # The sum of the same terms without their signs, or None if none is subtracted. Then `total` is semidefinite.
    magnitude: Floats | None = None
    max_leverage: float = 0.0


class CovarianceEstimator:
    """The meat of one fit. This base class sums the square of each row's score, for HC0 to HC3.

    The small-sample correction and the tests use `n_clusters` if it is not 0, and `df_resid`.
    """

    kind = ReductionKind.SANDWICH
    is_compiled = True  # whether `RobustStdErrors` can sum the meat from the problem's source by itself
    n_clusters = 0
    cluster_counts: tuple[tuple[str, int], ...] = ()
    max_lag: int | None = None

    def __init__(self, problem: Problem, solution: Solution) -> None:
        self.problem, self.df_resid = problem, solution.df_resid

    def sum_meat(self, pass_spec: PassSpec) -> Meat:
        """Sum the scores that `pass_spec` describes, whose `kind` must be this estimator's."""
        sums = self.problem.source.compute_sums(pass_spec)
        return Meat(get_meat_parts(sums, pass_spec), None, sums.maxima[MaxStatistic.LARGEST_LEVERAGE])

    def build_covariance(
        self, meats: Floats, std_errors: Floats | None, factor: Floats | None = None
    ) -> RobustCovariance:
        return RobustCovariance(meats, self.n_clusters, std_errors, factor, self.cluster_counts, self.max_lag)


def get_meat_parts(sums: PassSums, pass_spec: PassSpec) -> Floats:
    """The matrix of a SANDWICH pass. A float64 pass leaves its low parts undefined."""
    high_low = sums.get_double_double_matrix()
    if not pass_spec.use_double_double:
        high_low[1] = 0
    return high_low


def clip_signed_meat(meat: Floats, magnitude: Floats, rows: Floats) -> tuple[Floats, float]:
    """Return the whitened `meat` without its negative eigenvalues, and its error relative to that of `magnitude`.

    The variance of a parameter is r @ meat @ r for its unit vector r in `rows`, which is 0 if it is aliased.
    """
    is_kept = magnitude.diagonal() > 0
    block = np.ix_(is_kept, is_kept)
    eigenvalues, eigenvectors = np.linalg.eigh(meat[block])
    if eigenvalues.min(initial=1) > 0:
        whitening = eigenvectors / np.sqrt(eigenvalues)
        return meat, np.linalg.eigvalsh(whitening.T @ magnitude[block] @ whitening).max(initial=1)
    factor = np.zeros((len(meat), len(eigenvalues)))
    factor[is_kept] = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    # Clipping spreads the error of the largest eigenvalue over all directions.
    min_variance = ((rows[rows.any(axis=1)] @ factor) ** 2).sum(axis=1).min()
    return factor @ factor.T, np.linalg.eigvalsh(magnitude)[-1] / min_variance if min_variance else np.inf
