"""Validation of scalar options and of the number of targets."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

# Larger counts all mean "no limit", and would overflow the arithmetic of the compiled solvers.
_MAX_COUNT = 2**62


def check_real(value: object, argument_name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{argument_name} must be a number, not {value!r}")
    return float(value)


def check_number(value: object, argument_name: str, *, positive: bool = False) -> float:
    """A finite number that is at least 0, or above 0 if `positive`."""
    if isinstance(value, bool):
        raise TypeError(f"{argument_name} must be a number, not {value!r}")
    number = value if type(value) is float else check_real(value, argument_name)
    if not 0 <= number < math.inf or (positive and not number):
        raise ValueError(
            f"{argument_name} must be finite and {'above' if positive else 'at least'} 0, not {value}"
        )
    return number


def check_count(value: object, argument_name: str, minimum: int = 1) -> int:
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise TypeError(f"{argument_name} must be an integer, not {value!r}")
    if (count := int(value)) < minimum:
        raise ValueError(f"{argument_name} must be at least {minimum}, not {value}")
    return min(count, _MAX_COUNT)


def check_flag(value: object, argument_name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{argument_name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(value: object, argument_name: str, choices: Collection[str]) -> None:
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{argument_name} must be {', '.join(others)} or {last}, not {value!r}")


def check_has_target(n_targets: int) -> None:
    if not n_targets:
        raise TypeError("y is missing: pass the outcome, or a formula such as 'y ~ x' with data=")


def check_single_target(n_targets: int) -> None:
    if n_targets != 1:
        raise ValueError(
            f"y has {n_targets} columns, but only least squares (ols) fits several targets. For successes and "
            "failures, pass the proportions as y and the trials as weights"
        )
