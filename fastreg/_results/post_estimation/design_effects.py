"""The effects of the variables of a formula, through its transforms and interactions."""

import ast
from collections.abc import Iterator
from copy import copy
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fastreg._columns.categorical import CategoricalColumn, make_object_array
from fastreg._columns.column_reader import Column, as_float64
from fastreg._columns.frame_adapters import Frame, replace_column
from fastreg._design.column_blocks import build_parts
from fastreg._design.factors import Factor
from fastreg._design.level_matching import match_levels
from fastreg._design.term_layout import Design
from fastreg._engine.table import Table
from fastreg._formula.transforms import Basis
from fastreg._results.post_estimation.effect_sums import EffectSummer
from fastreg._utils.array_types import Floats
lazy from fastreg._formula.derivatives import ExpressionDerivatives


class Variable(NamedTuple):
    """An input column, or if `is_factor` a factor that has no derivative by its columns, such as ``I(x > 5)``.

    `positions` lists the factors that change with it. `level_factor` has its levels, if it is categorical.
    """

    name: str
    positions: list[int]
    is_factor: bool
    level_factor: Factor | None


def get_source_column(factor: Factor) -> str | None:
    """The column whose values `factor` has, as ``x`` and ``C(x)`` do."""
    is_column = factor.expression is None or isinstance(factor.expression.tree, ast.Name)
    return factor.columns[0] if is_column else None


def _as_floats(value: Column | Basis) -> Floats:
    assert not isinstance(value, CategoricalColumn | Basis)
    return as_float64(value)


class DesignEffects:
    """The variables of `design` on the rows of `frame`. The `offsets` follow its factors, and are in no term."""

    def __init__(self, design: Design, frame: Frame, offsets: list[Factor], summer: EffectSummer) -> None:
        self.design, self.frame, self.summer = design, frame, summer
        self.factors = [*design.factors, *offsets]
        self.kept_mask = None if summer.weights.all() else summer.weights > 0
        frame.select_columns([name for factor in self.factors for name in factor.columns])
        self.values = [factor.read_values(frame, self.kept_mask) for factor in self.factors]
        self.level_positions = {
            i: self._match_levels(i, value)
            for i, value in enumerate(self.values)
            if isinstance(value, CategoricalColumn)
        }
        self.starts = list(accumulate(design.widths, initial=1))
        self._derivatives: dict[tuple[int, str], Floats | None] = {}

    def _match_levels(self, position: int, column: CategoricalColumn) -> Any:
        return match_levels(self.factors[position], column, lambda: self.kept_mask, "raise", 0)

    def iterate_variables(self, selected_names: frozenset[str] | None) -> Iterator[Variable]:
        """The variables in the order of the formula. A lag is a variable of its own."""
        positions_by_column: dict[str, list[int]] = {}
        for i, factor in enumerate(self.factors):
            for name in () if factor.expression and factor.expression.row_dependence else factor.columns:
                positions_by_column.setdefault(name, []).append(i)
        level_factors = {get_source_column(f): f for f in self.design.factors[::-1] if f.levels is not None}
        listed_names = set()
        for i, factor in enumerate(self.design.factors):
            columns = [name for name in factor.columns if i in positions_by_column.get(name, ())]
            if selected_names is not None and selected_names.isdisjoint([factor.name, *columns]):
                continue
            names = [
                name
                for name in columns
                if name in level_factors or self._differentiate_factor(i, name) is not None
            ]
            variables = [
                Variable(name, positions_by_column[name], False, level_factors.get(name)) for name in names
            ]
            if not columns or (not any(name not in level_factors for name in names) and names != columns):
                variables.append(Variable(factor.name, [i], True, None if factor.levels is None else factor))
            for variable in variables:
                if variable.name not in listed_names and (
                    selected_names is None or variable.name in selected_names
                ):
                    listed_names.add(variable.name)
                    yield variable
            self._derivatives.clear()

    def _differentiate_factor(self, position: int, name: str) -> Floats | None:
        """The derivative of a factor by the column `name`, or None if it is a step function of it."""
        factor = self.factors[position]
        if factor.levels is not None:
            return None
        if factor.expression is None:
            return np.ones(self.frame.n_rows)
        if (position, name) not in self._derivatives:
            derivatives = ExpressionDerivatives(factor.expression, self.frame, self.kept_mask)
            self._derivatives[position, name] = derivatives.compute_derivative(name)
        return self._derivatives[position, name]

    def read_values(self, variable: Variable) -> Column | Basis:
        return (
            self.values[variable.positions[0]]
            if variable.is_factor
            else self.frame.read_column(variable.name)
        )

    def _select_terms(self, position: int) -> tuple[Design, np.ndarray]:
        """The design of the terms that have the factor `position`, and the indices of its columns in [1, X]."""
        blocks, design = self.design.blocks, copy(self.design)
        indices = [k for k, block in enumerate(blocks) if any(i == position for i, _ in block.codings)]
        design.set_blocks(tuple(blocks[k] for k in indices))
        return design, np.array([j for k in indices for j in range(*self.starts[k : k + 2])], np.intp)

    def sum_slopes(self, variable: Variable) -> Floats | str:
        """The sums of the derivative of the mean by `variable`, or the reason why it has none."""
        sums = self.summer.create_sums()
        for i in variable.positions:
            value = self.values[i]
            if variable.is_factor and isinstance(value, Basis):
                return f"{variable.name} has several columns, and no derivative by a column of data"
            derivative = (
                np.ones(self.frame.n_rows)
                if variable.is_factor
                else self._differentiate_factor(i, variable.name)
            )
            if derivative is None:
                continue
            is_invalid = ~np.isfinite(derivative.reshape(len(derivative), -1)).all(axis=1) & (
                self.summer.weights > 0
            )
            if is_invalid.any():
                x = _as_floats(self.frame.read_column(variable.name))[is_invalid.argmax()]
                return f"{self.factors[i].name} has no finite derivative at {variable.name} = {x:.15g}"
            if i >= len(self.design.factors):
                sums += self.summer.sum_slopes([], np.empty(0, np.intp), derivative)
                continue
            # Each term is linear in each of its factors.
            values, (design, columns) = list(self.values), self._select_terms(i)
            values[i] = (
                Basis(derivative, value.fields, value.spans_intercept)
                if isinstance(value, Basis)
                else derivative
            )
            sums += self.summer.sum_slopes(build_parts(design, values, self.level_positions), columns, None)
        return sums

    def sum_binary_step(self, variable: Variable) -> Floats | str:
        """The sums of the change in the mean from 0 to 1, or the reason why a transform rejects one of them."""
        try:
            with np.errstate(invalid="ignore"):
                return self.sum_means(variable, True) - self.sum_means(variable, False)
        except ValueError as error:
            return str(error)

    def sum_means(self, variable: Variable, level: Any) -> Floats:
        """The sums of the mean if every row had `level` as the value of `variable`."""
        if self.summer.is_linear and self._is_main_effect_only(variable):
            return self._sum_level_columns(variable.positions[0], level)
        values, level_positions, offset_change = (
            list(self.values),
            dict(self.level_positions),
            np.zeros(self.frame.n_rows),
        )
        cell = make_object_array([level]) if isinstance(level, str | bytes | tuple) else np.array([level])
        column, codes = np.broadcast_to(cell, self.frame.n_rows), np.zeros(self.frame.n_rows, np.int8)
        for i in variable.positions:
            factor = self.factors[i]
            value: Column | Basis = column
            if not (variable.is_factor or get_source_column(factor)):
                frame = replace_column(self.frame, factor.columns, variable.name, column)
                value = factor.read_values(frame, self.kept_mask)
            elif factor.levels is not None:
                value = CategoricalColumn(codes, make_object_array([level]))
            if i >= len(self.design.factors):
                offset_change += _as_floats(value) - _as_floats(values[i])
            values[i] = value
            if isinstance(value, CategoricalColumn):
                level_positions[i] = self._match_levels(i, value)
        return self.summer.sum_means(
            build_parts(self.design, values, level_positions),
            np.where(self.summer.weights > 0, offset_change, 0),
        )

    def _is_main_effect_only(self, variable: Variable) -> bool:
        """Whether `variable` is one categorical factor, which is in no interaction."""
        if variable.level_factor is None or len(variable.positions) > 1:
            return False
        return all(
            len(term.variables) == 1 for term in self.design.terms if variable.positions[0] in term.variables
        )

    def _sum_level_columns(self, position: int, level: Any) -> Floats:
        """The columns of a main effect are the same in every row, so each of many levels needs no pass."""
        (design, columns), values, sums = (
            self._select_terms(position),
            list(self.values),
            self.summer.create_sums(),
        )
        values[position] = column = CategoricalColumn(np.zeros(1, np.int8), make_object_array([level]))
        table = Table(1, build_parts(design, values, {position: self._match_levels(position, column)}))
        sums[1 + columns] = table.read_dense_rows(0, 1)[0, : table.width] * self.summer.weights.sum()
        return sums
