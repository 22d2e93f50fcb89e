"""Validate the options that the fitting functions share, and build their ModelSpec."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastreg._api.penalty_options import BoundsOption, ColumnValuesOption, build_penalty
from fastreg._model.covariance_types import CLASSICAL, COV_TYPE_OPTIONS, CovarianceSpec, CovTypeOption
from fastreg._model.families import MULTINOMIAL, Family
from fastreg._model.penalties import Penalty
from fastreg._model.specification import (
    DEFAULT_MAX_ITER,
    DEFAULT_TOL,
    NO_ARGUMENT_NAMES,
    ArgumentNames,
    Dispersion,
    Method,
    MissingPolicy,
    ModelSpec,
    WeightKind,
)
from fastreg._utils.array_types import Floats
from fastreg._utils.foreign_spellings import describe_spelling
from fastreg._utils.validation import check_choice, check_count, check_flag, check_number
lazy from fastreg._columns.data_arguments import DataArguments
lazy from fastreg._design.auxiliary_columns import is_name_list
lazy from fastreg._streaming.stream_types import Chunks


def build_spec(
    arguments: DataArguments,
    family: Family,
    method: Method,
    *,
    tol: float = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    dispersion: Dispersion = None,
    firth: bool = False,
    intercept: bool,
    weight_kind: WeightKind,
    l1: float = 0.0,
    l2: float,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
    cov_type: CovTypeOption = "classical",
    max_lag: int | None = None,
    missing: MissingPolicy,
) -> ModelSpec:
    """Validate the options before any row is read. `missing` is validated when the rows are read."""
    has_weights = arguments.weights is not None or type(arguments.X) is Chunks
    # Keyword arguments would triple the cost of building the cache key.
    key: tuple[Any, ...] = (
        family, method, has_weights, arguments.offset is not None, arguments.clusters is not None, tol, max_iter,
        dispersion, firth, intercept, weight_kind, l2, cov_type, missing, arguments.time is not None, max_lag,
        NO_ARGUMENT_NAMES if arguments.data is None else _get_argument_names(arguments), l1, penalty_factors,
        standardize, bounds,
    )  # fmt: skip
    try:
        return _build_cached_spec(*key)
    except TypeError:
        # An option may be unhashable, in which case its validation gives a more specific message.
        pass
    return _build_cached_spec.__wrapped__(*key)


def _get_argument_names(arguments: DataArguments) -> ArgumentNames:
    """The name of a Series does not count, because it survives a transform such as ``np.log``."""
    X, y, weights, offset = arguments.X, arguments.y, arguments.weights, arguments.offset
    return ArgumentNames(
        str(X) if isinstance(X, str) else None,
        y is None or isinstance(y, str) or is_name_list(y),
        str(weights) if isinstance(weights, str) else None,
        str(offset) if isinstance(offset, str) else None,
        ("weights",) * (not isinstance(weights, str | None))
        + ("offset",) * (not isinstance(offset, str | None)),
    )


@lru_cache(maxsize=64, typed=True)
def _build_cached_spec(
    family: Family, method: Method, has_weights: bool, has_offset: bool, has_clusters: bool, tol: float,
    max_iter: int, dispersion: Dispersion, firth: bool, intercept: bool, weight_kind: WeightKind, l2: float,
    cov_type: CovTypeOption, missing: MissingPolicy, has_time: bool, max_lag: int | None,
    argument_names: ArgumentNames, l1: float, penalty_factors: ColumnValuesOption | None, standardize: bool,
    bounds: BoundsOption | None,
) -> ModelSpec:  # fmt: skip
    """Cached, because small fits are typically repeated in a loop with the same options."""
    penalty = build_penalty(l2, l1, penalty_factors, standardize, bounds)
    tol, max_iter = check_number(tol, "tol", positive=True), check_count(max_iter, "max_iter")
    covariance = _build_covariance_spec(cov_type, has_clusters, has_time, max_lag, penalty)
    check_weight_kind(weight_kind, has_weights)
    if cov_type == "HAC" and weight_kind == "frequency" and not has_time:
        raise ValueError(
            "cov_type='HAC' with weight_kind='frequency' needs time, the period of a row's copies"
        )
    dispersion = _check_dispersion(dispersion, covariance)
    if dispersion is not None and (family.estimates_theta or family is MULTINOMIAL):
        subject = "an estimated theta" if family.estimates_theta else "family='multinomial'"
        raise ValueError(
            f"dispersion={dispersion!r} cannot be combined with {subject}, which sets the variance"
        )
    if family is MULTINOMIAL:
        _check_multinomial(penalty, covariance)
    if check_flag(firth, "firth"):
        _check_firth(family, penalty, covariance)
        method = "Firth"
    return ModelSpec(
        family=family,
        method=method,
        intercept=check_flag(intercept, "intercept"),
        penalty=penalty,
        covariance=covariance,
        weight_kind=weight_kind,
        dispersion=dispersion,
        has_offset=has_offset,
        missing=missing,
        tol=tol,
        max_iter=max_iter,
        argument_names=argument_names,
    )


def check_weight_kind(weight_kind: WeightKind, has_weights: bool) -> None:
    check_choice(weight_kind, "weight_kind", ("precision", "frequency"))
    if weight_kind == "frequency" and not has_weights:
        raise ValueError("weight_kind='frequency' needs weights, but weights is None")


def _build_covariance_spec(
    cov_type: CovTypeOption, has_clusters: bool, has_time: bool, max_lag: int | None, penalty: Penalty
) -> CovarianceSpec:
    if cov_type != "HAC" and (has_time or max_lag is not None):
        name = "time" if has_time else "max_lag"
        raise ValueError(f"{name} applies only to cov_type='HAC', but cov_type={cov_type!r}")
    if cov_type == "classical" and not has_clusters:
        return CLASSICAL
    if cov_type not in COV_TYPE_OPTIONS:
        raise ValueError(
            f"cov_type must be one of {', '.join(map(repr, COV_TYPE_OPTIONS))}, not {cov_type!r}"
            + describe_spelling("cov_type", cov_type)
        )
    if has_clusters and cov_type not in ("classical", "HC1"):
        raise ValueError(
            f"clusters use a small-sample correction like HC1's, and cannot be combined with "
            f"cov_type={cov_type!r}"
        )
    if penalty:
        raise ValueError(
            f"a penalised fit has no standard errors, so {penalty.describe()} cannot be combined with "
            "cov_type or clusters"
        )
    if max_lag is not None:
        return CovarianceSpec("HAC", check_count(max_lag, "max_lag", minimum=0))
    return CovarianceSpec("cluster" if has_clusters else cov_type)


def _check_dispersion(dispersion: Dispersion, covariance: CovarianceSpec) -> Dispersion:
    if isinstance(dispersion, str | None):
        if dispersion not in (None, "pearson"):
            raise ValueError(f"dispersion must be None, 'pearson' or a number, not {dispersion!r}")
        return dispersion
    if covariance.is_robust:
        raise ValueError(
            f"dispersion={dispersion!r} cannot be combined with cov_type or clusters: "
            "robust errors do not use it"
        )
    return check_number(dispersion, "dispersion", positive=True)


def _check_multinomial(penalty: Penalty, covariance: CovarianceSpec) -> None:
    if covariance.kind in ("HC2", "HC3"):
        raise ValueError(
            f"cov_type={covariance.kind!r} needs one leverage for each row, which family='multinomial' does not "
            "have; use cov_type='HC1'"
        )
    if penalty.bounds is not None:
        raise ValueError(
            "family='multinomial' takes no bounds, because they would depend on the reference class"
        )


def _check_firth(family: Family, penalty: Penalty, covariance: CovarianceSpec) -> None:
    if (family.name, family.link) != ("binomial", "logit"):
        raise ValueError(
            f"firth=True requires family='binomial' and link='logit', not {family.name!r} and {family.link!r}"
        )
    if penalty or covariance.is_robust:
        raise ValueError("firth=True cannot be combined with l2, l1, bounds, cov_type or clusters")


def read_start_params(start: Any, width: int, intercept: bool, class_shape: tuple[int, ...] = ()) -> Floats:
    """Validate `start` and return it as coefficients of [1, X], with a leading 0 if `intercept` is False."""
    values = np.asarray(start)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"start must contain real numbers, not {values.dtype}")
    if values.shape != (shape := (width + intercept, *class_shape)):
        size = f"have the shape {shape}" if class_shape else f"contain {width + intercept} values"
        order_hint = ", the intercept first" if intercept else ""
        raise ValueError(f"start must {size}{order_hint}, but its shape is {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"start must be finite, but entry {np.isfinite(values).argmin()} is not")
    return np.concatenate([np.zeros((int(not intercept), *class_shape)), values])
