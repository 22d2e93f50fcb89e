"""The fitted effects of absorbed factors."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastreg._utils.array_types import Floats


class FactorEffects(NamedTuple):
    """The levels of one absorbed factor that remain in the fit, and their effects."""

    name: str
    columns: tuple[str, ...]  # the factor is their combination
    labels: tuple[NDArray[Any], ...]  # for each of the `columns`, the label of each level
    is_ordered: bool  # whether the levels are sorted, or in the order that their dtype declares
    # A row for each level. The columns complete the Solution's vectors on the shifted columns: the coefficients
    # of each target, then the separating directions, then the dependencies.
    effects: Floats
    # These sum to 0 over a row's levels if, and only if, the fit determines the sum of their effects. With two
    # factors they number the connected components, with opposite signs.
    null_effects: Floats


class FixedEffects(NamedTuple):
    factors: tuple[FactorEffects, ...]
    removed_row_count: float  # like n_obs, a sum of any frequency weights

    @property
    def level_counts(self) -> tuple[int, ...]:
        return tuple(len(factor.effects) for factor in self.factors)
