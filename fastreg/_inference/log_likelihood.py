"""The log-likelihood, from the deviance and the constant terms that a pass summed."""

import math
from typing import Any

import numpy as np

from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec

# Above this argument, three terms of Stirling's series are more accurate than a subtraction from lgamma.
_MIN_SERIES_ARGUMENT = 100


def compute_log_likelihood(solution: Solution, spec: ModelSpec) -> Any:
    """As in R, an estimated dispersion is deviance / `sample_size` here, and a quasi-likelihood gives NaN."""
    distribution, deviance, constant = spec.family.distribution, solution.deviance, solution.loglik_constant
    if distribution in ("binomial", "poisson", "negative_binomial", "multinomial"):
        is_quasi = spec.estimates_dispersion or spec.dispersion not in (None, 1)
        return math.nan if is_quasi else constant - deviance / 2
    if distribution == "tweedie":
        return math.nan
    # R counts a precision weight as that many rows in the gamma and inverse Gaussian likelihoods only.
    sample_size = solution.n_obs if distribution == "gaussian" else solution.total_weight
    with np.errstate(divide="ignore", invalid="ignore"):
        dispersion = (
            np.divide(deviance, sample_size) if spec.estimates_dispersion else np.float64(spec.dispersion)
        )
        deviance_term = sample_size / 2 if spec.estimates_dispersion else deviance / (2 * dispersion)
        gaussian_loglik = -sample_size / 2 * np.log(2 * math.pi * dispersion) - deviance_term
    if distribution == "gaussian":
        return gaussian_loglik + (0 if spec.has_frequency_weights else solution.log_weight / 2)
    if distribution == "inverse_gaussian":
        return gaussian_loglik - 1.5 * constant
    return (
        gaussian_loglik - constant - sample_size * _compute_stirling_error(1 / float(dispersion))
        if dispersion > 0
        else math.inf
    )


def _compute_stirling_error(x: float) -> float:
    """Return log Gamma(x) minus Stirling's approximation."""
    if x > _MIN_SERIES_ARGUMENT:
        return (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x
    return math.lgamma(x) - (x - 0.5) * math.log(x) + x - math.log(2 * math.pi) / 2
