"""The absorbed effects of a fit as pandas objects, on the raw columns and with a reference level."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from fastreg._columns.categorical import factorize_array
from fastreg._model.fixed_effects import FactorEffects
from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency

# A separating direction changes each separated row by at least 1, so a smaller effect is its rounding error.
_MIN_SEPARATED_EFFECT = 1e-5


def build_effect_series(solution: Solution, target_names: tuple[str, ...]) -> dict[str, pandas.Series]:
    """See `Fit.get_fixed_effects`."""
    assert solution.fixed_effects is not None
    library = import_optional_dependency("pandas", "get_fixed_effects")
    factors, directions = solution.fixed_effects.factors, solution.get_separating_directions()
    coefficients = solution.get_shifted_coefficients(with_target_shift=True)
    vectors, n_targets = np.vstack([coefficients, directions]), len(coefficients)
    orders = [_order_levels(factor) for factor in factors]
    effects = [factor.effects[order, : len(vectors)] for factor, order in zip(factors, orders, strict=True)]
    effects[0] += np.einsum("ij,j->i", vectors, np.r_[1, -solution.shift[1 : vectors.shape[1]]])
    if len(factors) == 2:
        first, second = (np.abs(f.null_effects[order]) for f, order in zip(factors, orders, strict=True))
        components, references, second_components = np.unique(second, return_index=True, return_inverse=True)
        effects[0] += effects[1][references[np.searchsorted(components, first)]]
        effects[1] -= effects[1][references[second_components]]
    for values in effects[1:]:
        effects[0] += values[0]
        values -= values[0].copy()
    series = {}
    for factor, order, values in zip(factors, orders, effects, strict=True):
        labels, values = [part[order] for part in factor.labels], _apply_directions(values, n_targets)
        index = (
            library.Index(labels[0], name=factor.name, tupleize_cols=False).infer_objects()
            if len(labels) == 1
            else library.MultiIndex.from_arrays(labels, names=factor.columns)
        )
        series[factor.name] = (
            library.DataFrame(values, index, list(target_names))
            if solution.params.ndim == 2
            else library.Series(values[:, 0], index, name=factor.name)
        )
    return series


def _order_levels(factor: FactorEffects) -> NDArray[np.intp]:
    if factor.is_ordered:
        return np.arange(len(factor.effects))
    ranks: list[Any] = []
    for part in map(factorize_array, factor.labels):
        ranks.append(np.argsort(part.sort_codes(np.arange(len(part.levels))))[part.codes])
    return np.lexsort(ranks[::-1])


def _apply_directions(values: Floats, n_targets: int) -> Floats:
    """The first `n_targets` columns, infinite where a later one, a separating direction, is not 0."""
    effects = values[:, :n_targets]
    for direction in values.T[: n_targets - 1 : -1]:
        is_infinite = np.abs(direction) > _MIN_SEPARATED_EFFECT
        effects[is_infinite] = np.copysign(np.inf, direction[is_infinite, None])
    return effects
