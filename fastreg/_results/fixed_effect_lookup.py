"""The absorbed effects of new rows, found by their labels."""

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import remap_codes
from fastreg._design.key_columns import KeyColumn
from fastreg._design.level_index import LevelIndex
from fastreg._engine.table import Table
from fastreg._model.fixed_effects import FactorEffects, FixedEffects
from fastreg._utils.array_types import Floats

# The null effects of a determined row sum to about 1e-10, and those of any other row to about 1.
_NULL_EFFECT_TOLERANCE = 1e-5


class FixedEffectLookup:
    def __init__(self, fixed_effects: FixedEffects) -> None:
        self.factors, self.has_removed_rows = fixed_effects.factors, fixed_effects.removed_row_count > 0
        self.indexes = [LevelIndex(factor.columns, factor.labels) for factor in self.factors]

    def _match_keys(self, keys: tuple[KeyColumn, ...]) -> tuple[KeyColumn, ...]:
        """Order `keys` like the factors: by name if the names are the same, and otherwise by position."""
        names, expected = [key.name for key in keys], [factor.name for factor in self.factors]
        if sorted(names) == sorted(expected):
            keys = tuple(keys[names.index(name)] for name in expected) if names != expected else keys
        elif any(name in expected and expected.index(name) != i for i, name in enumerate(names)):
            keys = ()
        if [len(key.columns) for key in keys] != [len(factor.columns) for factor in self.factors]:
            raise ValueError(f"absorb has the factors {names}, but the fit has {expected}")
        return keys

    def append_effects(self, table: Table, keys: tuple[KeyColumn, ...], unseen: str) -> Table:
        """Return `table` with a further column for each column of `FactorEffects.effects`, summed over factors."""
        is_active = table.compute_active_mask() if table.drop_missing or table.weights is not None else None
        effects: Floats = np.zeros((table.n_rows, self.factors[0].effects.shape[1]))
        null_sums = np.zeros(table.n_rows)
        for factor, index, key in zip(self.factors, self.indexes, self._match_keys(keys), strict=True):
            if not key.n_levels:
                continue
            levels = index.find_levels(key)
            is_unseen = levels < 0
            if unseen == "raise" and is_unseen.any():
                self._raise_unseen(factor, key, _find_first_row(remap_codes(key.codes, is_unseen), is_active))
            effects += np.where(is_unseen[:, None], 0, factor.effects[levels]).take(key.codes, axis=0)
            if unseen == "raise" and factor.null_effects.any():
                null_sums += remap_codes(key.codes, factor.null_effects[levels])
        if (row := _find_first_row(np.abs(null_sums) > _NULL_EFFECT_TOLERANCE, is_active)) >= 0:
            labels = " and ".join(f"{key.name}={key.list_labels()[key.codes[row]]!r}" for key in keys)
            raise ValueError(
                f"row {row} cannot be predicted: {labels} are not connected by the training rows (they lie in "
                "different components), so the fit does not determine the sum of their effects"
            )
        if table.drop_missing:
            assert is_active is not None
            # A label can be the only missing value of a row. A row of weight 0 stays inactive.
            effects[~is_active] = np.nan
        return Table(table.n_rows, [*table.parts, effects], table.targets, table.weights, table.offset)

    def _raise_unseen(self, factor: FactorEffects, key: KeyColumn, row: int) -> None:
        removed = ", or removed from the fit with its perfectly fitted rows" if self.has_removed_rows else ""
        raise ValueError(
            f"the absorbed factor {factor.name!r} holds {key.list_labels()[key.codes[row]]!r} in row {row}, a "
            f"level absent from the training data{removed}; unseen='zero' gives it the effect 0"
        )


def _find_first_row(mask: NDArray[np.bool_], is_active: NDArray[np.bool_] | None) -> int:
    """The first active row in `mask`, or -1."""
    if is_active is not None:
        mask = mask & is_active
    return int(mask.argmax()) if mask.any() else -1
