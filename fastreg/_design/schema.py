"""The schema: the mapping from input columns to model columns."""

from functools import lru_cache
from typing import Any

import numpy as np
lazy from numpy.typing import NDArray

lazy from fastreg._design.auxiliary_columns import check_target_names, make_default_target_names
lazy from fastreg._design.factors import Factor
lazy from fastreg._design.term_layout import Design
lazy from fastreg._formula.parser import make_column_spec


class Schema:
    """The columns of a model. It is immutable and holds no row data.

    If `design` is None, the model columns are the untransformed numeric `columns`, or `width` unnamed columns
    if `columns` is also None. `auxiliary_factors` holds the outcomes that a formula computes, then its
    `offsets`. The outcome of a multinomial model is always there, as `class_factor`.
    """

    __slots__ = ("_names", "auxiliary_factors", "columns", "design", "is_positional", "target_names", "width")

    def __init__(
        self,
        width: int,
        columns: tuple[str, ...] | None,
        target_names: tuple[str, ...],
        design: Design | None = None,
        auxiliary_factors: tuple[Factor, ...] = (),
    ) -> None:
        self.width = width
        self.columns = columns
        self.target_names = target_names
        self.design = design
        self.auxiliary_factors = auxiliary_factors
        self.is_positional = design is None
        self._names = columns if design is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.width, self.columns, self.target_names, self.design, self.auxiliary_factors)

    @classmethod
    def from_design(
        cls, design: Design, target_names: tuple[str, ...], auxiliary_factors: tuple[Factor, ...]
    ) -> Schema:
        """The schema of `design`, which is not stored if all its terms are untransformed numeric columns."""
        columns = tuple(dict.fromkeys([name for factor in design.factors for name in factor.columns]))
        is_untransformed = all(
            factor.expression is None and factor.levels is None for factor in design.factors
        )
        if is_untransformed and design.terms == make_column_spec(columns).terms:
            return cls(len(columns), columns, target_names, None, auxiliary_factors)
        return cls(sum(design.widths), columns, target_names, design, auxiliary_factors)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each model column, without the intercept."""
        if self._names is None:
            default_names = (f"x{j}" for j in range(self.width))
            self._names = tuple(default_names if self.design is None else self.design.iterate_column_names())
        return self._names

    @property
    def class_factor(self) -> Factor | None:
        factors = self.auxiliary_factors
        return factors[0] if factors and factors[0].levels is not None else None

    @property
    def offsets(self) -> list[Factor]:
        return self._select_auxiliary_factors("offset")

    @property
    def has_count_outcome(self) -> bool:
        """Whether the outcome is ``cbind(successes, failures)``, which also gives weights."""
        return bool(self._select_auxiliary_factors("cbind"))

    def _select_auxiliary_factors(self, function_name: str) -> list[Factor]:
        return [
            f for f in self.auxiliary_factors if f.expression and f.expression.function_name == function_name
        ]

    def remove_offsets(self) -> Schema:
        n_outcomes = len(self.auxiliary_factors) - len(self.offsets)
        return self.replace_auxiliary_factors(self.auxiliary_factors[:n_outcomes])

    def replace_auxiliary_factors(self, auxiliary_factors: tuple[Factor, ...]) -> Schema:
        return Schema(self.width, self.columns, self.target_names, self.design, auxiliary_factors)

    @property
    def levels(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each categorical variable, in order."""
        factors = () if self.design is None else self.design.factors
        return {factor.name: factor.levels for factor in factors if factor.levels is not None}

    def get_term_name(self, column: int, is_empty: bool = False) -> str:
        """The term that contains model `column`, or if `is_empty` the zero-width term before it."""
        if self.design is None:
            return f"x{column}" if self.columns is None else self.columns[column]
        start = 0
        for block, width in zip(self.design.blocks, self.design.widths, strict=True):
            if (start == column and not width) if is_empty else column < start + width:
                return self.design.get_term_name(block)
            start += width
        raise IndexError(column)

    def merge(self, other: Schema) -> Schema:
        """The schema with the union of the levels of `self` and `other`, which must have the same terms."""
        if self is other:
            return self
        if len(self.target_names) != len(other.target_names):
            raise ValueError(
                f"one chunk has {len(self.target_names)} outcomes, and another {len(other.target_names)}"
            )
        check_target_names(other.target_names, self.target_names)
        design, other_design = self._get_explicit_design(), other._get_explicit_design()
        other_factors = {factor.name: factor for factor in other_design.factors}
        if unmatched_names := other_factors.keys() ^ {factor.name for factor in design.factors}:
            raise ValueError(f"column {min(unmatched_names)!r} is in one chunk and not in another")
        if design.get_term_set() != other_design.get_term_set():
            raise ValueError("the chunks have different terms")
        if [f.name for f in self.offsets] != [f.name for f in other.offsets]:
            raise ValueError("the chunks have different offset() terms")
        for outcome, other_outcome in zip(self.auxiliary_factors, other.auxiliary_factors, strict=False):
            merged_outcome = outcome.merge_levels(other_outcome)
            if outcome.levels != merged_outcome.levels:
                return self.replace_auxiliary_factors((merged_outcome, *self.auxiliary_factors[1:])).merge(
                    other
                )
        factors = tuple(factor.merge_levels(other_factors[factor.name]) for factor in design.factors)
        if all(new is old for new, old in zip(factors, design.factors, strict=True)):
            return self
        merged_design = Design(factors, design.terms, design.intercept, design.all_levels)
        return Schema.from_design(merged_design, self.target_names, self.auxiliary_factors)

    def recode(self, intercept: bool, all_levels: bool) -> Schema:
        """The schema that `build_dataset` gives the same factors with these `intercept` and `all_levels`."""
        if self.design is None:
            return self
        design = Design(self.design.factors, self.design.terms, intercept, all_levels)
        return Schema.from_design(design, self.target_names, self.auxiliary_factors)

    def find_positions_in(self, other: Schema) -> NDArray[np.intp]:
        """For each of this schema's columns, the position of the same column in `other`, or -1."""
        position_by_key = {
            key: position for position, key in enumerate(other._get_explicit_design().iterate_column_keys())
        }
        return np.array(
            [position_by_key.get(key, -1) for key in self._get_explicit_design().iterate_column_keys()],
            np.intp,
        )

    def _get_explicit_design(self) -> Design:
        if self.design is not None:
            return self.design
        return Design(tuple(map(Factor, self.names)), make_column_spec(self.names).terms, True, False)


@lru_cache(maxsize=256)
def get_numeric_schema(width: int, columns: tuple[str, ...] | None, target_names: tuple[str, ...]) -> Schema:
    """The cached schema of untransformed numeric columns."""
    return Schema(width, columns, target_names)


@lru_cache(maxsize=256)
def get_array_schema(width: int, n_targets: int = 1) -> Schema:
    """The cached schema of unnamed numeric columns and outcomes."""
    return get_numeric_schema(width, None, make_default_target_names(n_targets))
