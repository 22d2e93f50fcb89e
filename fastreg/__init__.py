"""Fast, accurate regression: least squares, generalised linear models and gradient descent."""

from fastreg._api.runtime_info import runtime_info
from fastreg._legacy_pickles import install_import_hook as _install_import_hook

# A program pays for importing only the calls that it uses.
lazy import fastreg.kernels
lazy import fastreg.plot
lazy import fastreg.sklearn  # noqa: F401
lazy from fastreg._api.accumulator import Accumulator
lazy from fastreg._api.convergence_error import ConvergenceError
lazy from fastreg._api.descriptive_statistics import correlation, covariance, standardize
lazy from fastreg._api.gradient_descent import gradient_descent
lazy from fastreg._api.grouped import grouped
lazy from fastreg._api.loading import load
lazy from fastreg._api.regression import glm, logistic, ols
lazy from fastreg._api.regularization_path import fit_path
lazy from fastreg._api.rolling import rolling
lazy from fastreg._api.scan import scan
lazy from fastreg._exceptions import CollinearityWarning, SeparationError, SeparationWarning
lazy from fastreg._model.families import NegativeBinomial, Tweedie
lazy from fastreg._results.grouped_fits import GroupedFits
lazy from fastreg._results.multinomial_fit import MultinomialFit
lazy from fastreg._results.path_fit import PathFit
lazy from fastreg._results.post_estimation.model_comparison import compare_fits
lazy from fastreg._results.regression_table import format_table
lazy from fastreg._results.rolling_fits import RollingFits
lazy from fastreg._results.scan_result import ScanResult
lazy from fastreg._results.single_fit import Fit
lazy from fastreg._results.wald_result import HypothesisTest
lazy from fastreg._streaming.stream_types import Chunks

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "Chunks",
    "CollinearityWarning",
    "ConvergenceError",
    "Fit",
    "GroupedFits",
    "HypothesisTest",
    "MultinomialFit",
    "NegativeBinomial",
    "PathFit",
    "RollingFits",
    "ScanResult",
    "SeparationError",
    "SeparationWarning",
    "Tweedie",
    "compare_fits",
    "correlation",
    "covariance",
    "fit_path",
    "format_table",
    "glm",
    "gradient_descent",
    "grouped",
    "kernels",
    "load",
    "logistic",
    "ols",
    "rolling",
    "runtime_info",
    "scan",
    "standardize",
]

_install_import_hook()
