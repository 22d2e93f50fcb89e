"""The validated options of a fit, which solvers, results and stored files all read."""

from typing import Literal, NamedTuple

from fastreg._model.covariance_types import CLASSICAL, CovarianceSpec
from fastreg._model.families import LINEAR, Family
from fastreg._model.penalties import NO_PENALTY, Penalty

type Method = Literal["least squares", "IRLS", "Firth", "gradient descent"]
type WeightKind = Literal["precision", "frequency"]
type MissingPolicy = Literal["raise", "drop"]
# A known value, Pearson's estimate, or None for the family's default.
type Dispersion = float | Literal["pearson"] | None

DEFAULT_TOL = 1e-6
DEFAULT_MAX_ITER = 100


class ArgumentNames(NamedTuple):
    """The arguments that were text, with which a fit reads the same columns from another table."""

    formula: str | None = None
    has_named_outcome: bool = False  # whether the schema's target names are columns or formula expressions
    weights: str | None = None
    offset: str | None = None
    unnamed: tuple[str, ...] = ()  # those of "weights" and "offset" that were given as values


NO_ARGUMENT_NAMES = ArgumentNames()


class ModelSpec(NamedTuple):
    """A named tuple, because building a frozen dataclass would take a third of the time of a small fit."""

    family: Family
    method: Method
    intercept: bool = True
    penalty: Penalty = NO_PENALTY
    covariance: CovarianceSpec = CLASSICAL
    weight_kind: WeightKind = "precision"
    dispersion: Dispersion = None
    has_offset: bool = False
    missing: MissingPolicy = "raise"
    tol: float = DEFAULT_TOL
    max_iter: int = DEFAULT_MAX_ITER
    argument_names: ArgumentNames = NO_ARGUMENT_NAMES

    @property
    def has_frequency_weights(self) -> bool:
        return self.weight_kind == "frequency"

    @property
    def drops_missing(self) -> bool:
        return self.missing == "drop"

    @property
    def estimates_dispersion(self) -> bool:
        return self.dispersion == "pearson" or (self.dispersion is None and self.family.has_dispersion)

    @property
    def errors_depend_on_residuals(self) -> bool:
        return self.estimates_dispersion or self.covariance.is_robust

    def bind_theta(self, theta: float) -> ModelSpec:
        """The same negative binomial model at a fixed `theta`."""
        return self._replace(family=self.family._replace(parameter=theta))

    def bind_data(self, intercept: bool, has_offset: bool) -> ModelSpec:
        """Set the data-dependent fields: a formula may remove the intercept; chunks may have an offset."""
        if intercept == self.intercept and has_offset == self.has_offset:
            return self
        return self._replace(intercept=intercept, has_offset=has_offset)


LEAST_SQUARES = ModelSpec(LINEAR, "least squares")
