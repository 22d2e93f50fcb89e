"""The families and links by name, and the valid outcomes of each family."""

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from fastreg._utils.array_types import Floats
from fastreg._utils.foreign_spellings import describe_spelling
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_real

# The Distribution and Link of _simd/interface.pxd, and theta or the Tweedie power.
type FamilyCode = tuple[int, int, float]

# In the order of the enums in _simd/interface.pxd.
_DISTRIBUTIONS = (
    "gaussian",
    "binomial",
    "poisson",
    "gamma",
    "inverse_gaussian",
    "negative_binomial",
    "tweedie",
)
_LINKS = ("identity", "log", "logit", "probit", "cloglog", "inverse", "inverse_squared")
# An estimate of theta starts here, where the weights of the rows suit most counts.
INITIAL_THETA = 1.0
_DISTRIBUTIONS_BY_TWEEDIE_POWER = {0.0: "gaussian", 1.0: "poisson", 2.0: "gamma", 3.0: "inverse_gaussian"}


class _ParametricFamily:
    """An immutable family with one parameter. A frozen dataclass would be slow to import and to define."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name!r}: {type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(*vars(self).values())

    def __repr__(self) -> str:
        ((name, value),) = vars(self).items()
        return f"{type(self).__name__}({name}={value!r})"


@set_public_module
class NegativeBinomial(_ParametricFamily):
    """Counts with variance ``mu + mu**2 / theta``, for a known `theta` > 0, or by default an estimated one.

    >>> import fastreg as fr
    >>> fr.glm([0, 0, 1, 1], [1, 3, 2, 10], family=fr.NegativeBinomial(2)).predict([0, 1]).round(6)
    array([2., 6.])
    >>> round(fr.glm([0, 0, 1, 1], [1, 3, 2, 10], family=fr.NegativeBinomial()).theta, 3)
    4.7
    """

    theta: float | None

    def __init__(self, theta: float | None = None) -> None:
        if theta is not None and not 0 < check_real(theta, "theta") < math.inf:
            raise ValueError(f"theta must be finite and above 0, not {theta}")
        vars(self)["theta"] = theta


@set_public_module
class Tweedie(_ParametricFamily):
    """Variance proportional to ``mu**power``, for a `power` of 0, or 1 and above.

    >>> import fastreg as fr
    >>> fr.glm([0, 0, 1, 1], [0, 4.0, 2, 10], family=fr.Tweedie(1.5)).predict([0, 1]).round(6)
    array([2., 6.])
    """

    power: float

    def __init__(self, power: float) -> None:
        if not (check_real(power, "power") == 0 or 1 <= power < math.inf):
            raise ValueError(f"the Tweedie power must be 0, or finite and at least 1, not {power}")
        vars(self)["power"] = power


type FamilyName = Literal["gaussian", "binomial", "poisson", "gamma", "inverse_gaussian"]
type FamilyArgument = FamilyName | NegativeBinomial | Tweedie
type LinkName = Literal["identity", "log", "logit", "probit", "cloglog", "inverse", "inverse_squared"]


class Family(NamedTuple):
    """A validated family with its link. `parameter` is theta, the Tweedie power, or 0.

    A theta of 0 is still to be estimated, and an infinite one is the Poisson limit.
    """

    name: str
    link: LinkName
    parameter: float = 0.0

    @property
    def distribution(self) -> str:
        """`name`, except that the Tweedie powers 0, 1, 2 and 3 and an infinite theta give their equivalent."""
        if self.parameter == math.inf:
            return "poisson"
        return (
            _DISTRIBUTIONS_BY_TWEEDIE_POWER.get(self.parameter, self.name)
            if self.name == "tweedie"
            else self.name
        )

    @property
    def code(self) -> FamilyCode:
        return _get_family_code(self)

    @property
    def estimates_theta(self) -> bool:
        return self.name == "negative_binomial" and not self.parameter

    @property
    def is_linear(self) -> bool:
        return self.link == "identity" and self.distribution == "gaussian"

    @property
    def has_unbounded_link(self) -> bool:
        """Whether the link maps every linear predictor to a positive mean."""
        return self.link in ("logit", "probit", "cloglog", "log")

    @property
    def has_dispersion(self) -> bool:
        return self.name not in ("binomial", "poisson", "negative_binomial", "multinomial")

    @property
    def outcome_rule(self) -> str:
        """The valid range of y, to follow "must be" in an error message."""
        valid_range = (
            "between 0 and 1"
            if self.name == "binomial"
            else "above 0"
            if self._requires_positive_outcome
            else "at least 0"
        )
        return f"{valid_range} for the {self.name} family"

    @property
    def _requires_positive_outcome(self) -> bool:
        return self.name in ("gamma", "inverse_gaussian") or (self.name == "tweedie" and self.parameter >= 2)

    def is_valid_outcome(self, y: Floats) -> Any:
        if self.distribution == "gaussian":
            return np.ones(y.shape, bool)
        return (y > 0 if self._requires_positive_outcome else y >= 0) & (
            y <= (1 if self.name == "binomial" else math.inf)
        )


@lru_cache(maxsize=64)
def _get_family_code(family: Family) -> FamilyCode:
    return _DISTRIBUTIONS.index(family.distribution), _LINKS.index(family.link), family.parameter


LINEAR = Family("gaussian", "identity")
LOGIT = Family("binomial", "logit")
MULTINOMIAL = Family("multinomial", "logit")
# The families that have no parameter, with their default links.
_FAMILIES_BY_NAME = {
    "gaussian": LINEAR,
    "binomial": LOGIT,
    "poisson": Family("poisson", "log"),
    "gamma": Family("gamma", "log"),
    "inverse_gaussian": Family("inverse_gaussian", "log"),
    "multinomial": MULTINOMIAL,
}


def resolve_family(
    family: FamilyArgument, link: LinkName | None, allows_estimated_theta: bool = False
) -> Family:
    """`resolve_glm_family` for the calls that have one linear predictor."""
    resolved = resolve_glm_family(family, link)
    if resolved is MULTINOMIAL:
        raise ValueError("family='multinomial' is available only in fastreg.glm")
    if resolved.estimates_theta and not allows_estimated_theta:
        raise ValueError(
            "only fastreg.glm and fastreg.grouped estimate theta; pass a known one, as in NegativeBinomial(fit.theta)"
        )
    return resolved


def resolve_glm_family(family: FamilyArgument | Literal["multinomial"], link: LinkName | None) -> Family:
    """Validate the arguments `family` and `link`. link=None selects the family's default."""
    if isinstance(family, str) and family in _FAMILIES_BY_NAME:
        resolved = _FAMILIES_BY_NAME[family]
    elif isinstance(family, NegativeBinomial):
        resolved = Family("negative_binomial", "log", float(family.theta or 0))
    elif isinstance(family, Tweedie):
        resolved = Family("tweedie", "log", float(family.power))
    else:
        raise (ValueError if isinstance(family, str) else TypeError)(
            f"family must be one of {', '.join(map(repr, _FAMILIES_BY_NAME))}, "
            f"fastreg.NegativeBinomial(theta) or fastreg.Tweedie(power), not {family!r}"
            + describe_spelling("family", family)
        )
    if link is None or link == resolved.link:
        return resolved
    if resolved is MULTINOMIAL:
        raise ValueError(f"family='multinomial' has only the logit link, not link={link!r}")
    if link not in _LINKS:
        raise ValueError(f"link must be one of {', '.join(map(repr, _LINKS))}, not {link!r}")
    return Family(resolved.name, link, resolved.parameter)
