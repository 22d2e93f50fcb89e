"""Compare an estimator's parameters with the signature of its scikit-learn base class."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._model.penalties import Penalty


@cache
def get_base_defaults(estimator_class: type) -> Mapping[str, Any]:
    """The parameters of the scikit-learn base class, which exclude those that a user's subclass adds."""
    # A subclass may list scikit-learn's mixins before the estimator; they have no `fit`.
    base = next(
        cls
        for cls in estimator_class.__mro__
        if cls.__module__.startswith("sklearn.linear_model.") and hasattr(cls, "fit")
    )
    return {name: parameter.default for name, parameter in inspect.signature(base).parameters.items()}


@cache
def _get_unknown_defaults(estimator_class: Any) -> tuple[tuple[str, Any], ...]:
    known = (*estimator_class._honored_parameters, *estimator_class._ignored_parameters)
    return tuple(item for item in get_base_defaults(estimator_class).items() if item[0] not in known)


def check_unknown_parameters(estimator: Any) -> None:
    """Raise if a parameter that the estimator neither honours nor ignores differs from its default.

    The estimators inherit `__init__`, so they accept every parameter that a scikit-learn release adds.
    """
    for name, default in _get_unknown_defaults(estimator.__class__):
        value = getattr(estimator, name, default)
        # `==` is elementwise on arrays and false for NaN, and identity does not survive `clone`.
        if repr(value) == repr(default) or (np.isscalar(value) and np.isscalar(default) and value == default):
            continue
        raise ValueError(
            f"fastreg does not implement the parameter {name} of {type(estimator).__name__}, got "
            f"{name}={value!r}. Keep the default {name}={default!r}, or use scikit-learn's class."
        )


def sum_weights(weights: NDArray[Any] | None, n_rows: int) -> float:
    """The factor from the `alpha` of a mean loss to the strength of a summed loss."""
    return n_rows if weights is None else float(weights.sum(dtype=np.float64))


def split_penalty(strength: float, l1_ratio: float = 0.0, positive: bool = False) -> Penalty:
    """The Penalty whose l1 and l2 add up to `strength`."""
    strength, l1_ratio = float(strength), float(l1_ratio)
    return Penalty(strength * (1 - l1_ratio), strength * l1_ratio, bounds=(0.0, np.inf) if positive else None)


def resolve_solver(solver: Any, l1_ratio: float = 0.0, is_wide: bool = False) -> Any:
    """scikit-learn's value of `solver_`. `is_wide` is whether X has more columns than rows."""
    if solver != "auto":
        return solver
    if l1_ratio == 0:
        return "lbfgs"
    return "newton-cd" if is_wide else "newton-cd-gram"
