"""The choice of covariance estimator, and its result."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fastreg._utils.array_types import Floats

type CovTypeOption = Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC"]
type CovarianceKind = CovTypeOption | Literal["cluster"]

COV_TYPE_OPTIONS: tuple[CovTypeOption, ...] = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")


class CovarianceSpec(NamedTuple):
    """The options of a covariance estimator."""

    kind: CovarianceKind = "classical"
    max_lag: int | None = None  # for HAC; None selects it from the number of periods

    @property
    def is_robust(self) -> bool:
        return self.kind != "classical"


CLASSICAL = CovarianceSpec()


class SolverPrecision(NamedTuple):
    """The facts about a solve that determine the rounding error of a float64 sandwich."""

    # For each least squares target, the sum of squares of the terms that cancel in its residuals.
    term_squares: Sequence[float] = ()
    is_double_double: bool = False
    eta_change: float = 0.0  # for a GLM, a bound on the change of eta in its final step


class RobustCovariance(NamedTuple):
    """The covariance ``U @ meat[target] @ U.T``, where U is the solution's `inverse_cholesky_factor`."""

    meat: Floats
    n_clusters: int = 0  # the smallest of `cluster_counts`, or for HAC the number of periods
    std_errors: Floats | None = None  # shaped like `params`; a JSON file does not store them
    # None if `meat` gives every variance accurately. Otherwise it takes precedence: F @ F.T, for
    # F = factor[target], is the covariance of the raw intercept and the coefficients of the shifted columns.
    factor: Floats | None = None
    cluster_counts: tuple[tuple[str, int], ...] = ()  # the name and the level count of each cluster key
    max_lag: int | None = None


def compute_factor_std_errors(factor: Floats) -> Floats:
    """Return the standard errors of the raw parameters from `RobustCovariance.factor`, a column per target."""
    return np.delete(np.hypot.reduce(factor, axis=2, initial=0.0), 1, axis=1).T.copy()
