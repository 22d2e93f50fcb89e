"""The estimates and statistics of one fit, each computed on first access."""

import math

import numpy as np
lazy from numpy.typing import NDArray
lazy from scipy.special import fdtrc

from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings
from fastreg._results.coefficient_table import CoefficientTable
from fastreg._utils.array_types import Floats
from fastreg._utils.unique_names import list_parameter_names
lazy from fastreg._design.schema import Schema
lazy from fastreg._inference.log_likelihood import compute_log_likelihood
lazy from fastreg._inference.robust_std_errors import RobustStdErrors
lazy from fastreg._inference.wald import compute_slopes_statistic
lazy from fastreg._linalg.blocked_products import multiply_in_blocks, multiply_symmetric
lazy from fastreg._model.covariance_types import CovarianceKind, compute_factor_std_errors
lazy from fastreg._model.fixed_effects import FactorEffects
lazy from fastreg._model.solution import UNRESOLVED_RESIDUALS_REASON, Solution
lazy from fastreg._model.specification import Method, ModelSpec

# Replaces infinite denominator degrees of freedom in `fdtrc`. At this value, F equals its chi-square limit.
_MAX_DENOMINATOR_DF = 1e15


def _convert_if_integer(count: float) -> int | float:
    return int(count) if count == int(count) else count


class FitStatistics(CoefficientTable):
    """The attributes of a fit. With several targets, those that depend on y have a last axis for them."""

    __slots__ = ("_schema", "_solution", "_spec")

    def __init__(self, solution: Solution, spec: ModelSpec, schema: Schema) -> None:
        self._solution = solution
        self._spec = spec
        self._schema = schema
        self._cache = {}

    @property
    def method(self) -> Method:
        """One of "least squares", "IRLS", "Firth" or "gradient descent"."""
        return self._spec.method

    @property
    def family(self) -> str:
        return self._spec.family.name

    @property
    def link(self) -> str:
        return self._spec.family.link

    @property
    def formula(self) -> str | None:
        """The text of the formula, or None if the fit was made without one."""
        return self._spec.argument_names.formula

    @property
    def l1(self) -> float:
        return self._spec.penalty.l1

    @property
    def l2(self) -> float:
        return self._spec.penalty.l2

    @property
    def cov_type(self) -> CovarianceKind:
        """One of "classical", "HC0" to "HC3", "cluster" or "HAC"."""
        return self._spec.covariance.kind

    @cached_readonly
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return list_parameter_names(self._schema.names, self._spec.intercept)

    @property
    def target_names(self) -> tuple[str, ...]:
        return self._schema.target_names

    @property
    def theta(self) -> float:
        """The negative binomial's theta, given or estimated. An estimate is infinite without overdispersion."""
        if self.family != "negative_binomial":
            raise AttributeError(
                f"only a NegativeBinomial fit has theta, but this fit has family={self.family!r}"
            )
        return self._spec.family.parameter

    @property
    def theta_std_error(self) -> float:
        """From the observed information at the fitted means, whatever `cov_type` is. NaN if `theta` is infinite."""
        if self._solution.theta is None:
            raise AttributeError(
                "only a fit with family=NegativeBinomial(), which estimates theta, has its error"
            )
        self._check_has_errors()
        return self._solution.theta.std_error

    @property
    def params(self) -> Floats:
        """The estimates, intercept first: NaN where aliased, and infinite where separated."""
        solution = self._solution
        if solution.degeneracy is None and not solution.params.flags.writeable:
            return solution.params if self._spec.intercept else solution.params[1:]
        return self._reported_params

    @property
    def _estimates(self) -> Floats:
        return self.params

    @cached_readonly
    def _reported_params(self) -> Floats:
        """A copy of the solution's finite `params`, with NaN where aliased and infinity where separated."""
        params, degeneracy = self._solution.params.copy(), self._solution.degeneracy
        if degeneracy is not None:
            params.T[..., degeneracy.limits != 0] = degeneracy.limits[degeneracy.limits != 0]
            params[degeneracy.aliased] = np.nan
        return params[self._params_slice]

    @property
    def intercept(self) -> float | Floats:
        """The intercept, or 0 if the model has none."""
        params = self.params
        value = params[0] if self._spec.intercept else np.zeros(params.shape[1:])
        return value if params.ndim == 2 else float(value)

    @property
    def coef(self) -> Floats:
        """The estimates without the intercept."""
        return self.params[1:] if self._spec.intercept else self.params

    @property
    def _params_slice(self) -> slice:
        """The entries of a vector over [1, X] that are parameters of the model."""
        return slice(0 if self._spec.intercept else 1, None)

    @cached_readonly
    def aliased(self) -> tuple[str, ...]:
        """The columns that the fit omits because they are linear combinations of earlier columns."""
        degeneracy = self._solution.degeneracy
        return () if degeneracy is None else self._select_names(degeneracy.aliased)

    @cached_readonly
    def separated(self) -> tuple[str, ...]:
        """The parameters whose estimates are infinite."""
        degeneracy = self._solution.degeneracy
        return () if degeneracy is None else self._select_names(degeneracy.limits != 0)

    def _select_names(self, mask: NDArray[np.bool_]) -> tuple[str, ...]:
        return tuple(
            name
            for name, is_selected in zip(self.names, mask[self._params_slice], strict=True)
            if is_selected
        )

    @property
    def n_obs(self) -> int | float:
        """The number of rows used, or the sum of their frequency weights."""
        return _convert_if_integer(self._solution.n_obs)

    @property
    def removed_row_count(self) -> int | float:
        """The rows that absorbed effects fit perfectly, which `n_obs` leaves out."""
        fixed_effects = self._solution.fixed_effects
        return 0 if fixed_effects is None else _convert_if_integer(fixed_effects.removed_row_count)

    @property
    def _absorbed_factors(self) -> tuple[FactorEffects, ...]:
        fixed_effects = self._solution.fixed_effects
        return () if fixed_effects is None else fixed_effects.factors

    @property
    def _n_estimated(self) -> int:
        """The parameters that the information criteria count."""
        has_scale = self._spec.estimates_dispersion or self._solution.theta is not None
        return self.rank + self._solution.absorbed_rank + has_scale

    @property
    def rank(self) -> int:
        """The number of parameters. With `l1` or `bounds`, a slope counts unless it is 0 or at a bound."""
        return self._solution.rank

    @property
    def df_resid(self) -> int | float:
        return _convert_if_integer(self._solution.df_resid)

    @property
    def n_iter(self) -> int:
        """Newton steps on all rows, or gradient descent steps or epochs; 1 for least squares."""
        return self._solution.n_iter

    @cached_readonly
    def history(self) -> Floats:
        """The objective after each step or epoch of gradient descent."""
        if self._solution.history is None:
            raise AttributeError(
                f"only a fit by gradient_descent has a history; this fit has method={self.method!r}"
            )
        return self._solution.history

    @cached_readonly
    def deviance(self) -> float | Floats:
        """For least squares, the weighted sum of squared residuals."""
        self._check_residuals_are_resolved()
        return self._solution.deviance

    def _check_residuals_are_resolved(self) -> None:
        if (
            self._solution.inverse_cholesky_factor is None
            and self.method == "least squares"
            and not self._spec.penalty
        ):
            raise ValueError(
                "this fit has accurate estimates, but no deviance or standard errors: "
                + UNRESOLVED_RESIDUALS_REASON
            )

    @cached_readonly
    def null_deviance(self) -> float | Floats:
        """The deviance of the model with only the intercept and the offset."""
        return self._solution.null_deviance

    @cached_readonly
    def pearson_chi2(self) -> float | Floats:
        if self._spec.family.is_linear:
            return self.deviance
        return math.nan if self._solution.pearson_chi2 is None else self._solution.pearson_chi2

    @cached_readonly
    def dispersion(self) -> float | Floats:
        """Pearson's chi-square divided by `df_resid`, unless it was given or the family fixes it at 1."""
        if self._spec.estimates_dispersion:
            return self.pearson_chi2 / self._df_resid_or_nan
        assert self._spec.dispersion != "pearson"
        return 1.0 if self._spec.dispersion is None else self._spec.dispersion

    @property
    def _df_resid_or_nan(self) -> float:
        return math.nan if self._is_saturated else self._solution.df_resid

    @cached_readonly_no_warnings
    def loglik(self) -> float | Floats:
        self._check_residuals_are_resolved()
        if self._solution.instrument_tests is not None:
            # Two-stage least squares maximises no likelihood.
            return self.deviance * math.nan
        return compute_log_likelihood(self._solution, self._spec)

    @cached_readonly_no_warnings
    def aic(self) -> float | Floats:
        return 2 * self._n_estimated - 2 * self.loglik

    @cached_readonly_no_warnings
    def bic(self) -> float | Floats:
        return math.log(self.n_obs) * self._n_estimated - 2 * self.loglik

    @property
    def has_errors(self) -> bool:
        """Whether the fit has standard errors: if not, `std_errors` raises ValueError with the reason."""
        return self._solution.inverse_cholesky_factor is not None and not self._spec.penalty

    def _check_has_errors(self) -> None:
        if self._spec.penalty:
            raise ValueError(f"a penalised fit has no standard errors: {self._spec.penalty.describe_bias()}")
        if not self.has_errors:
            self._check_residuals_are_resolved()
            subject = (
                "gradient descent gives" if self.method == "gradient descent" else "an unconverged fit has"
            )
            raise ValueError(f"{subject} no standard errors; use fastreg.ols or fastreg.glm for inference")

    @property
    def _n_clusters(self) -> int:
        robust = self._solution.robust_covariance
        return 0 if robust is None else robust.n_clusters

    @property
    def cluster_counts(self) -> dict[str, int]:
        """The number of clusters of each cluster key."""
        robust = self._solution.robust_covariance
        return {} if robust is None else dict(robust.cluster_counts)

    @property
    def max_lag(self) -> int | None:
        """The last lag that has a weight in a HAC covariance, or None for any other."""
        robust = self._solution.robust_covariance
        return None if robust is None else robust.max_lag

    @property
    def test_df(self) -> float:
        """The degrees of freedom of the t tests, or infinity for z tests."""
        if self._n_clusters:
            return self._n_clusters - 1
        return self.df_resid if self._spec.estimates_dispersion else math.inf

    @cached_readonly
    def _unshifted_inverse_factor(self) -> Floats:
        """U, where U U' is the inverse information of `params`. A non-finite parameter has a NaN row."""
        self._check_has_errors()
        inverse_factor = np.array(self._solution.inverse_cholesky_factor)
        inverse_factor[0] = self._solution.intercept_factor_row
        inverse_factor = inverse_factor[self._params_slice]
        inverse_factor[self._non_finite_mask] = np.nan
        return inverse_factor

    @property
    def _non_finite_mask(self) -> NDArray[np.bool_]:
        return ~np.isfinite(self.params if self.params.ndim == 1 else self.params[:, 0])

    @property
    def _is_saturated(self) -> bool:
        return self._solution.df_resid <= 0

    @property
    def _has_undefined_errors(self) -> bool:
        """Whether the covariance needs residuals, which a saturated fit lacks. A known dispersion does not."""
        return self._is_saturated and self._spec.errors_depend_on_residuals

    @property
    def _has_zero_variance(self) -> NDArray[np.bool_]:
        """The standard errors of an exact fit are only rounding error, unless they ignore the residuals."""
        return (self.std_errors == 0) | (self._spec.errors_depend_on_residuals & self._solution.is_exact_fit)

    @cached_readonly_no_warnings
    def cov(self) -> Floats:
        """The covariance matrix of `params`."""
        factor, robust = self._unshifted_inverse_factor, self._solution.robust_covariance
        if robust is None:
            return np.multiply.outer(
                multiply_symmetric(factor, factor),
                self.dispersion * (math.nan if self._has_undefined_errors else 1),
            )
        if robust.factor is None:
            cov = multiply_symmetric(multiply_in_blocks(factor, robust.meat), factor)
        else:
            factor = np.delete(robust.factor, 1, axis=1)[:, self._params_slice]
            factor[:, self._non_finite_mask] = np.nan
            cov = multiply_symmetric(factor, factor)
        cov = np.moveaxis(cov, 0, -1)
        return cov if self.params.ndim == 2 else cov[..., 0]

    @cached_readonly
    def std_errors(self) -> Floats:
        self._check_has_errors()
        solution, robust = self._solution, self._solution.robust_covariance
        if robust is None:
            unscaled_errors = solution.unscaled_std_errors
            assert unscaled_errors is not None
            if solution.params.ndim == 2:
                unscaled_errors = unscaled_errors[:, None]
            errors = unscaled_errors * np.sqrt(self.dispersion)
        elif robust.std_errors is not None:
            errors = robust.std_errors
        elif robust.factor is not None:
            errors = compute_factor_std_errors(robust.factor).reshape(solution.params.shape)
        else:
            stored_errors = RobustStdErrors(solution, self._spec)
            stored_errors.load_stored_meats()
            errors = stored_errors.std_errors
        errors = errors[self._params_slice]
        if self._has_undefined_errors or solution.degeneracy is not None:
            errors = errors.copy()
            errors[self._non_finite_mask | self._has_undefined_errors] = np.nan
        return errors

    def conf_int(self, level: float = 0.95) -> Floats:
        """Wald intervals for `params`: a row with the lower and upper bound of each."""
        return self._compute_intervals(level, bounds_axis=1)

    def _check_least_squares(self, attribute_name: str) -> None:
        if not self._spec.family.is_linear:
            raise AttributeError(
                f"{attribute_name} is defined only for least squares, not for family={self.family!r} with "
                f"link={self.link!r}; compare deviance with null_deviance instead"
            )

    @cached_readonly_no_warnings
    def r2(self) -> float | Floats:
        """R-squared: about the mean if the model has an intercept, and about zero otherwise."""
        self._check_least_squares("r2")
        solution = self._solution
        if solution.fixed_effects is not None:
            return 1 - np.divide(solution.deviance, solution.null_deviance)
        return np.divide(solution.explained_deviance, solution.explained_deviance + solution.deviance)

    @cached_readonly_no_warnings
    def within_r2(self) -> float | Floats:
        """The share that the columns explain of the variation that the absorbed effects leave."""
        self._check_least_squares("within_r2")
        solution = self._solution
        if solution.fixed_effects is None:
            raise AttributeError("only a fit with absorbed effects has within_r2; use r2")
        return np.divide(solution.explained_deviance, solution.explained_deviance + solution.deviance)

    @cached_readonly_no_warnings
    def adj_r2(self) -> float | Floats:
        self._check_least_squares("adj_r2")
        has_constant = self._spec.intercept or self._solution.absorbed_rank > 0
        return 1 - (1 - self.r2) * (self.n_obs - has_constant) / self._df_resid_or_nan

    @cached_readonly_no_warnings
    def sigma(self) -> float | Floats:
        """The residual standard error."""
        self._check_least_squares("sigma")
        return np.sqrt(self.deviance / self._df_resid_or_nan)

    @cached_readonly_no_warnings
    def f_statistic(self) -> float | Floats:
        """The F statistic for all slopes being zero; with robust errors, its Wald form."""
        self._check_least_squares("f_statistic")
        self._check_has_errors()
        solution, df_model = self._solution, self.rank - self._spec.intercept
        if not df_model or self._is_saturated or 0 < self._n_clusters <= df_model:
            return self.deviance * math.nan
        if solution.robust_covariance is None and solution.instrument_tests is None:
            statistics = np.divide(solution.explained_deviance / df_model, self.dispersion)
        else:
            statistics = compute_slopes_statistic(solution, df_model).reshape(np.shape(self.deviance))
        return np.where(self._spec.errors_depend_on_residuals & solution.is_exact_fit, np.nan, statistics)[()]

    @property
    def first_stage_f(self) -> dict[str, float]:
        """For each endogenous column, the Wald F of the excluded instruments, under the fit's `cov_type`."""
        if (tests := self._solution.instrument_tests) is None:
            raise AttributeError("first_stage_f is defined only for a fit with instruments")
        return dict(zip(self.names[-len(tests.first_stage_f) :], tests.first_stage_f.tolist(), strict=True))

    @cached_readonly_no_warnings
    def f_p_value(self) -> float | Floats:
        statistic = self.f_statistic
        return fdtrc(
            max(self.rank - self._spec.intercept, 1), min(self.test_df, _MAX_DENOMINATOR_DF) or 1, statistic
        )
