"""The output of a solver."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg._model.covariance_types import RobustCovariance
from fastreg._utils.array_types import Floats
lazy from fastreg._model.fixed_effects import FixedEffects

# Why an unpenalised least squares Solution can lack `inverse_cholesky_factor`, or cannot be computed at all.
UNRESOLVED_RESIDUALS_REASON = (
    "the columns of X are nearly collinear and the residuals are below 3e-11 of the terms that cancel in them, "
    "so the sums of one pass do not determine the residuals, and an Accumulator or a one-shot source cannot "
    "read its rows again. Centre the variables before taking their powers or products, or call fastreg.ols "
    "with the rows in memory or with Chunks that yield the same rows on each call"
)

# Below this fraction of the null deviance, a residual sum of squares is the rounding error of a double-double Gram
# matrix, or of a GLM's float64 means and final Newton step.
EXACT_LEAST_SQUARES_FRACTION = 1e-29
EXACT_GLM_FRACTION = 1e-24


class Degeneracy(NamedTuple):
    """The aliased and the separated parameters. Vectors are on the shifted columns of [1, X]."""

    aliased: Any  # a boolean mask of the columns
    # A null vector v for each aliased column, scaled so that |x v| <= 1 for a row x that satisfies it.
    dependencies: Floats
    directions: Floats  # along which the estimates diverge, the fastest first
    limits: Floats  # for each raw parameter, +inf or -inf if it is separated, and otherwise 0


class ThetaEstimate(NamedTuple):
    """The negative binomial's estimated theta. In the Poisson limit it is infinite, with a NaN error."""

    value: float
    std_error: float
    total_outcome: float = math.nan  # the weighted sum of y, which identifies the rows whatever theta is


class InstrumentTests(NamedTuple):
    """The statistics of two-stage least squares, whose endogenous columns are the last parameters."""

    instrument_names: tuple[str, ...]
    first_stage_f: Floats  # for each endogenous column
    overidentification: Floats  # the chi-square statistic of each target
    n_restrictions: int  # its degrees of freedom


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Solution:
    """The result of a solver. Vectors cover [1, X] whether or not there is an intercept.

    With several targets, `params` has a column for each, and `centered_intercept` and the deviances an entry.
    A multinomial `params` has a column for each class after the first; its factor, meat and directions cover
    ``params.ravel()``, and `intercept_factor_row` has a row for each of those classes.
    It is not modified once `estimate` has returned it. Freezing the class would triple its construction time.
    """

    params: Floats  # finite: 0 where aliased, and the finite part where separated
    centered_intercept: Any  # the linear predictor at X = shift, minus the target's shift
    shift: Floats  # of [1, X, y]
    deviance: Any
    null_deviance: Any
    explained_deviance: Any  # null_deviance - deviance, without the cancellation
    rank: int
    n_obs: float
    total_weight: float
    log_weight: float
    # U, where U U' is the inverse information on the shifted columns. None means no standard errors.
    inverse_cholesky_factor: Floats | None = None
    intercept_factor_row: Floats | None = None  # U's first row once the shift is undone
    unscaled_std_errors: Floats | None = None  # for a dispersion of 1
    condition: float = math.inf  # estimated, for the information scaled to a unit diagonal
    degeneracy: Degeneracy | None = None
    robust_covariance: RobustCovariance | None = None
    pearson_chi2: Any = None
    loglik_constant: float = 0.0
    n_iter: int = 1
    history: Floats | None = None
    instrument_tests: InstrumentTests | None = None
    absorbed_rank: int = 0  # the number of absorbed effects, which `rank` omits
    # With these, `explained_deviance` is the part that the columns explain beyond the effects.
    fixed_effects: FixedEffects | None = None
    theta: ThetaEstimate | None = None

    @property
    def df_resid(self) -> float:
        return self.n_obs - self.rank - self.absorbed_rank

    @property
    def residual_ss(self) -> Any:
        """The sum of the squared Pearson residuals of each target."""
        return self.deviance if self.pearson_chi2 is None else self.pearson_chi2

    @property
    def is_exact_fit(self) -> Any:
        """For each target, whether the residuals are only rounding error."""
        fraction = EXACT_LEAST_SQUARES_FRACTION if self.pearson_chi2 is None else EXACT_GLM_FRACTION
        return self.residual_ss <= fraction * self.null_deviance

    def get_inverse_factor(self) -> Floats:
        """Return `inverse_cholesky_factor`, which must not be None."""
        assert self.inverse_cholesky_factor is not None
        return self.inverse_cholesky_factor

    def compute_robust_factor(self, covariance: RobustCovariance) -> Floats:
        """Return `covariance.factor`, or if that is None, one from its meat and this solution's inverse factor."""
        if covariance.factor is not None:
            return covariance.factor
        assert self.intercept_factor_row is not None
        # The errors of the eigenvalues are relative to the largest, so each meat is scaled to a unit diagonal.
        diagonals = covariance.meat.diagonal(axis1=1, axis2=2)
        scales = np.sqrt(np.where(diagonals > 0, diagonals, diagonals.max(axis=1, keepdims=True)))[..., None]
        scales[~(scales > 0)] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(covariance.meat / scales / scales.mT)
        meat_factors = scales * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        return np.vstack([self.intercept_factor_row, self.get_inverse_factor()]) @ meat_factors

    def get_shifted_coefficients(self, with_target_shift: bool) -> Floats:
        """Return the coefficients of the shifted columns, with a row for each target."""
        n_params = len(self.params)
        rows = self.params.reshape(n_params, self.params.size // n_params).T.copy()
        rows[:, 0] = self.centered_intercept + (self.shift[n_params:] if with_target_shift else 0)
        return rows

    def get_separating_directions(self) -> Floats:
        return np.empty((0, len(self.params))) if self.degeneracy is None else self.degeneracy.directions


class NullModel(NamedTuple):
    """The fit of the intercept and the offset alone, with the totals that are the same for any model."""

    deviance: Any  # for each target
    intercept: float  # 0 if the model has none
    start: float  # link(mean_outcome), minus an offset that keeps every row's mean in the family's range
    curvature: float  # the Hessian's entry for the intercept, per unit of weight
    mean_outcome: float
    n_rows: float
    n_obs: float
    total_weight: float
    log_weight: float
    loglik_constant: float

    def build_solution(
        self, params: Floats, centered_intercept: Any, shift: Floats, deviance: Any, rank: int
    ) -> Solution:
        """Return a Solution without standard errors, for a model of the same rows."""
        return Solution(
            params=params,
            centered_intercept=centered_intercept,
            shift=shift,
            deviance=deviance,
            null_deviance=self.deviance,
            explained_deviance=self.deviance - deviance,
            rank=rank,
            n_obs=self.n_obs,
            total_weight=self.total_weight,
            log_weight=self.log_weight,
            loglik_constant=self.loglik_constant,
        )


class NotConvergedError(Exception):
    """`solution` is the last iterate. The public function attaches it to a ConvergenceError as a Fit."""

    def __init__(self, message: str, solution: Solution) -> None:
        super().__init__(message)
        self.solution = solution
