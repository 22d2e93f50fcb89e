"""The test of one fit against a larger fit of the same rows."""

import math

import numpy as np

from fastreg._results.axis_names import list_class_names
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.name_lookup import build_name_lookup
from fastreg._results.post_estimation import wald_tests
from fastreg._results.post_estimation.fit_estimates import find_target_index, is_exact_fit
from fastreg._results.post_estimation.stacked_classes import stack_classes
from fastreg._results.single_fit import Fit
from fastreg._results.wald_result import HypothesisTest
from fastreg._utils.public_module import set_public_module

# Two fits of the same rows sum them in different orders and precisions, and agree to this relative error.
_SUM_TOLERANCE = 1e-9


@set_public_module
def compare_fits(small: Fit, large: Fit, *, target: str | None = None) -> HypothesisTest:
    """Test whether `large` fits better than `small`, a model that is nested in it, as R's ``anova`` does.

    It is the F test if the dispersion is estimated, and otherwise the likelihood-ratio test. Neither is valid
    with robust or clustered errors, so if `large` has those it is the Wald test of its additional coefficients.

    Parameters
    ----------
    small, large
        Fits of the same rows, outcome, weights and family, in either order. Otherwise ValueError is raised.
    target
        The outcome to test, if the fits have several.

    Examples
    --------
    >>> import fastreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.1, 3.9, 9.2, 15.8, 25.1, 36.0]}
    >>> fr.compare_fits(fr.ols("y ~ x", data=data), fr.ols("y ~ x + I(x ** 2)", data=data)).df
    1
    """
    for name, fit in (("small", small), ("large", large)):
        if not isinstance(fit, FitStatistics):
            raise TypeError(f"{name} must be a Fit, not {type(fit).__name__}")
        fit._check_has_errors()
    if small.df_resid < large.df_resid:
        small, large = large, small
    indices = find_target_index(small, target), find_target_index(large, target)
    _check_same_model(small, large)
    shares_null_model = _check_same_rows(small, large, indices)
    df = round(small.df_resid - large.df_resid)
    if not df:
        raise ValueError(
            f"small and large both have df_resid={large.df_resid}, so neither is nested in the other"
        )
    if (small._solution.instrument_tests is None) != (large._solution.instrument_tests is None):
        raise ValueError("only one of the fits has instruments, so they are not nested")
    if large._spec.covariance.is_robust or large.method == "Firth" or large._solution.instrument_tests:
        return _test_additional_coefficients(stack_classes(small), stack_classes(large), df, target)
    if small._spec.covariance.is_robust:
        raise ValueError(
            f"small has cov_type={small.cov_type!r}, but large has classical errors, which the test would use; "
            "fit both with the same covariance"
        )
    reduction = _compute_deviance_reduction(small, large, indices, shares_null_model)
    has_variance = not (large._has_undefined_errors or is_exact_fit(large)[indices[1]])
    chi_square = reduction / np.ravel(large.dispersion)[indices[1]] if has_variance else math.nan
    method = "Likelihood-ratio" if math.isinf(large.test_df) else "Nested-model"
    return HypothesisTest.from_chi_square(method, chi_square, df, large.test_df)


def _check_same_model(small: Fit, large: Fit) -> None:
    descriptions = [
        {
            "family": fit.family,
            "link": fit.link,
            "theta or power": "estimated" if fit._solution.theta else fit._spec.family.parameter,
            "classes": sorted(list_class_names(fit._schema)),
            "firth": fit.method == "Firth",
            "dispersion": "pearson" if fit._spec.estimates_dispersion else float(np.ravel(fit.dispersion)[0]),
        }
        for fit in (small, large)
    ]
    for name, value in descriptions[0].items():
        if value != descriptions[1][name]:
            raise ValueError(
                f"the fits must have the same family and its options, but {name} is {value!r} in one and "
                f"{descriptions[1][name]!r} in the other"
            )


def _get_offset(fit: FitStatistics) -> str | bool:
    """The name of the offset, or else whether there is one."""
    return fit._spec.argument_names.offset or fit._spec.has_offset


def _list_absorbed(fit: FitStatistics) -> list[tuple[str, int]]:
    """The name and the level count of each absorbed factor."""
    return sorted((factor.name, len(factor.effects)) for factor in fit._absorbed_factors)


def _check_same_rows(small: Fit, large: Fit, indices: tuple[int, int]) -> bool:
    """Compare every stored sum that does not depend on X. Return whether the null models are the same."""
    if small.n_obs != large.n_obs and not math.isclose(small.n_obs, large.n_obs, rel_tol=_SUM_TOLERANCE):
        raise ValueError(
            f"the fits have different rows: n_obs is {small.n_obs} in one and {large.n_obs} in the other. If "
            "missing='drop' or absorbed effects excluded different rows, remove those before both fits"
        )
    null_models = [
        (fit._spec.intercept or bool(fit._absorbed_factors), _get_offset(fit)) for fit in (small, large)
    ]
    # The null deviance and the constant depend on theta.
    shares_theta = small._spec.family.parameter == large._spec.family.parameter
    shares_null_model = shares_theta and null_models[0] == null_models[1]
    sums = [
        {
            "the sum of the weights": fit._solution.total_weight,
            "the log-likelihood's constant": fit._solution.loglik_constant if shares_theta else 0,
            "the sum of y": fit._solution.theta.total_outcome if fit._solution.theta else 0,
            "null_deviance": np.ravel(fit.null_deviance)[index] if shares_null_model else 0,
        }
        for fit, index in zip((small, large), indices, strict=True)
    ]
    for name, value in sums[0].items():
        if abs(value - sums[1][name]) > _SUM_TOLERANCE * max(
            abs(value), small.n_obs * (name != "null_deviance")
        ):
            raise ValueError(
                f"the fits have different rows, outcomes, weights or offsets: {name} is {value:.10g} in one "
                f"and {sums[1][name]:.10g} in the other"
            )
    outcomes = small.target_names[indices[0]], large.target_names[indices[1]]
    are_named = all(fit._spec.argument_names.has_named_outcome for fit in (small, large))
    if are_named and not shares_null_model and outcomes[0] != outcomes[1]:
        raise ValueError(f"the fits have different outcomes: {outcomes[0]!r} and {outcomes[1]!r}")
    return shares_null_model


def _compute_deviance_reduction(
    small: Fit, large: Fit, indices: tuple[int, int], shares_null_model: bool
) -> float:
    """Subtract the deviances or the explained deviances, whichever are smaller and so cancel less."""
    (small_deviance, small_explained), (large_deviance, large_explained) = (
        (np.ravel(fit.deviance)[index], np.ravel(fit._solution.explained_deviance)[index])
        for fit, index in zip((small, large), indices, strict=True)
    )
    if large._solution.theta:
        small_deviance, large_deviance = -2 * small.loglik, -2 * large.loglik
    # With absorbed effects, the explained deviance omits the part that those explain.
    shares_baseline = shares_null_model and _list_absorbed(small) == _list_absorbed(large)
    uses_explained = shares_baseline and large_explained < large_deviance
    reduction = large_explained - small_explained if uses_explained else small_deviance - large_deviance
    if reduction < -_SUM_TOLERANCE * small_deviance and not is_exact_fit(large)[indices[1]]:
        raise ValueError(
            f"the fits are not nested: the one with more parameters has the larger deviance, {large_deviance:.10g} "
            f"against {small_deviance:.10g}; compare their aic instead"
        )
    return max(float(reduction), 0.0)


def _test_additional_coefficients(
    small: FitStatistics, large: FitStatistics, df: int, target: str | None
) -> HypothesisTest:
    lookup = build_name_lookup(large)
    small_positions = [lookup.find_positions(name) for name in small.names if name not in small.aliased]
    shared = {large.names[j] for positions in small_positions for j in positions or ()}
    additional_names = [name for name in large.names if name not in shared and name not in large.aliased]
    shares_rest = _get_offset(small) == _get_offset(large) and _list_absorbed(small) == _list_absorbed(large)
    if None in small_positions or len(additional_names) != df or not shares_rest:
        cause = "firth=True" if large.method == "Firth" else f"cov_type={large.cov_type!r}"
        cause = "instruments" if large._solution.instrument_tests else cause
        raise ValueError(
            f"with {cause} the comparison is a Wald test, for which large must be small with additional "
            "coefficients; state the restrictions with large.test_hypothesis instead"
        )
    return wald_tests.test_hypothesis(large, additional_names, target)
