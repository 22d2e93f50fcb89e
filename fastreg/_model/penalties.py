"""The penalty on the slopes, and their bounds."""

from typing import NamedTuple

# One value for all columns, a value for each, or values by the name of a column or a term.
type ColumnValues = float | tuple[float, ...] | frozendict[str, float]


class Penalty(NamedTuple):
    """Adds ``sum(factors * (l1 * abs(coef) + l2 / 2 * coef ** 2))`` to ``deviance / 2``.

    With `standardize`, each coefficient in that sum is multiplied by its column's standard deviation. The
    intercept is never penalised or bounded.
    """

    l2: float = 0.0
    l1: float = 0.0
    factors: ColumnValues | None = None
    standardize: bool = False
    bounds: tuple[ColumnValues, ColumnValues] | None = None

    def __bool__(self) -> bool:
        """Whether any coefficient is penalised or bounded, so that the fit has no standard errors."""
        return self.l2 > 0 or self.l1 > 0 or self.bounds is not None

    @property
    def shrinks(self) -> bool:
        """Whether l1 or l2 is positive, so that every level of a category can have a coefficient."""
        return self.l2 > 0 or self.l1 > 0

    @property
    def is_uniform_ridge(self) -> bool:
        """Whether `l2` alone describes the penalty, which may be none."""
        has_factors = self.l2 > 0 and (self.standardize or self.factors is not None)
        return not (self.l1 > 0 or has_factors or self.bounds is not None)

    def describe(self) -> str:
        """The options that rule out standard errors, for messages."""
        strengths = [f"{name}={value:g}" for name, value in (("l1", self.l1), ("l2", self.l2)) if value]
        return " and ".join(strengths + ["bounds"] * (self.bounds is not None))

    def describe_bias(self) -> str:
        """Why a fit with this penalty has no standard errors."""
        defaults = (
            ["l1=0"] * (self.l1 > 0) + ["l2=0"] * (self.l2 > 0) + ["bounds=None"] * (self.bounds is not None)
        )
        return (
            f"{self.describe()} {'biases' if len(defaults) == 1 and self.shrinks else 'bias'} the estimates, so "
            f"the usual tests and intervals would be invalid. Fit with {' and '.join(defaults)} for inference"
        )


NO_PENALTY = Penalty()
