"""Average marginal effects on the mean, with delta-method errors, from one pass over the chunks of the data."""

from collections.abc import Iterable
from enum import IntFlag
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import as_float64
from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import Frame, as_frame
from fastreg._design.factors import Factor
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._formula.transforms import Basis
from fastreg._inference.distributions import compute_critical_value
from fastreg._inference.linear_hypothesis import LinearCombinations
from fastreg._model.families import LINEAR
from fastreg._results.axis_names import list_class_names
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.name_lookup import make_unknown_name_error, read_name_list
from fastreg._results.post_estimation.design_effects import DesignEffects
from fastreg._results.post_estimation.effect_sums import EffectSummer
from fastreg._results.post_estimation.fit_estimates import build_derived_frame, compute_std_errors
from fastreg._results.post_estimation.row_reading import RowEncoder, read_row_weights, split_into_blocks
from fastreg._results.stored_arguments import resolve_offset
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS
from fastreg._utils.resource_limits import get_memory_limit
lazy from fastreg._design.option_expressions import parse_option
lazy from fastreg._design.schema import Schema
lazy from fastreg._results.post_estimation.class_effect_sums import (
    ClassEffectSummer,
    compute_class_std_errors,
)


class _Values(IntFlag):
    """The kinds of values that a numeric variable has had."""

    ZERO = 1
    ONE = 2
    OTHER = 4
    BINARY = ZERO | ONE


class _Effect(NamedTuple):
    """The sums of one row of the result, as a derivative and as a change from 0 to 1, or why each is undefined.

    A variable is known to be binary only once every chunk is read.
    """

    variable: str
    values: _Values
    slopes: Floats | str
    steps: Floats | str = "it is not binary"

    def merge(self, other: _Effect) -> _Effect:
        slopes, steps = (
            first if isinstance(first, str) else second if isinstance(second, str) else first + second
            for first, second in ((self.slopes, other.slopes), (self.steps, other.steps))
        )
        return _Effect(self.variable, self.values | other.values, slopes, steps)

    def get_sums(self) -> Floats:
        sums = self.steps if self.values == _Values.BINARY else self.slopes
        if isinstance(sums, str):
            raise ValueError(
                f"{self.variable!r} has no marginal effect, because {sums}; select others with variables="
            )
        return sums


class _EffectTotals:
    """A degenerate fit also has `eta_effects`, on the linear predictor, whose gradients show which columns change."""

    def __init__(self) -> None:
        self.total_weight = 0.0
        self.effects: dict[str, _Effect] = {}
        self.eta_effects: dict[str, _Effect] = {}

    def merge_from(self, other: _EffectTotals) -> None:
        self.total_weight += other.total_weight
        for effects, other_effects in ((self.effects, other.effects), (self.eta_effects, other.eta_effects)):
            for name, effect in other_effects.items():
                effects[name] = effects[name].merge(effect) if name in effects else effect


def compute_marginal_effects(
    fit: FitStatistics,
    arguments: DataArguments,
    variables: Iterable[str] | None,
    level: float,
    threads: int | None,
) -> pandas.DataFrame:
    """See `Fit.compute_marginal_effects`."""
    compute_critical_value(level, np.inf)
    selected_names = None if variables is None else read_name_list(variables, "variables")
    _check_variables(fit, selected_names)
    encoder = RowEncoder(fit, "compute_marginal_effects", False, threads)
    task = partial(_sum_chunk_effects, encoder, None if selected_names is None else frozenset(selected_names))
    stream = encoder.open_stream(arguments) or split_into_blocks(arguments, fit._schema)
    totals = task(arguments, 0) if stream is None else stream.map_reduce(task, _EffectTotals)
    if not totals.total_weight:
        raise ValueError("data has no complete row with a positive weight to average over")
    effects = totals.effects
    if selected_names is not None:
        if absent_names := set(selected_names) - {effect.variable for effect in effects.values()}:
            raise ValueError(
                f"variables names {min(absent_names)!r}, which has no effect of its own; name the column that a "
                "transform reads, or a step function such as 'I(x > 5)' itself"
            )
        effects = dict(sorted(effects.items(), key=lambda item: selected_names.index(item[1].variable)))
    n_columns = len(fit._solution.params)
    class_shape = (fit.params.shape[1], fit.params.shape[1] + 1) if fit.family == "multinomial" else ()
    sums = np.reshape(
        [effect.get_sums() for effect in effects.values()], (len(effects), 1 + n_columns, *class_shape)
    )
    estimates, gradients = sums[:, 0] / totals.total_weight, sums[:, 1:] / totals.total_weight
    if class_shape:
        estimates = estimates[:, 0]
    elif fit.link == "identity":
        coefficients = fit._solution.get_shifted_coefficients(with_target_shift=False)
        estimates = estimates[:, None] + np.einsum("ej,tj->et", gradients, coefficients)
        estimates = estimates if fit.params.ndim == 2 else estimates[:, 0]
    is_undefined = ~np.isfinite(sums).all(axis=tuple(range(1, sums.ndim)))
    if totals.eta_effects:
        changes = [totals.eta_effects[name].get_sums()[-len(fit.names) :] for name in effects]
        is_non_finite = fit._non_finite_mask.reshape(-1, len(fit.names)).any(axis=0)
        is_undefined |= np.array(changes)[:, is_non_finite].any(axis=1)
    estimates[is_undefined] = np.nan
    errors = None
    if fit.has_errors:
        gradients[is_undefined] = 0
        combine = partial(LinearCombinations.from_shifted, matrix=gradients)
        errors = compute_class_std_errors(fit, gradients) if class_shape else compute_std_errors(fit, combine)
        errors[is_undefined] = np.nan
    return build_derived_frame(
        fit, list(effects), estimates, errors, level, axis_names=list_class_names(fit._schema)
    )


def _check_variables(fit: FitStatistics, selected_names: list[str] | None) -> None:
    schema = fit._schema
    known_names = dict.fromkeys(
        _list_slope_names(fit)
        if schema.design is None
        else [*(schema.columns or ()), *(factor.name for factor in schema.design.factors)]
    )
    if unknown_names := [name for name in selected_names or () if name not in known_names]:
        raise make_unknown_name_error(unknown_names[0], "variables", known_names, "variable")
    n_effects = schema.width if selected_names is None else len(selected_names)
    # Each effect has a gradient, of which merging and the delta method make several copies.
    if (required_bytes := 64 * n_effects * schema.width) > get_memory_limit():
        raise ValueError(
            f"the effects of {n_effects:,} columns need {required_bytes / 1e9:,.1f} GB; select some with variables="
        )


def _list_slope_names(fit: FitStatistics) -> tuple[str, ...]:
    return fit.names[len(fit.names) - fit._schema.width :]


def _sum_chunk_effects(
    encoder: RowEncoder, selected_names: frozenset[str] | None, chunk: DataArguments, first_row: int
) -> _EffectTotals:
    fit, dataset, totals = encoder.fit, encoder.encode_chunk(chunk, first_row), _EffectTotals()
    weights = read_row_weights(dataset.table)
    summer = (
        ClassEffectSummer(fit, dataset.table, weights, encoder.threads)
        if fit.family == "multinomial"
        else EffectSummer(fit, fit._spec.family, dataset.table, weights, encoder.threads)
    )
    if summer.has_invalid_value:
        dataset.check_values()
    totals.total_weight = summer.weights.sum()
    if not totals.total_weight:
        return totals
    X, frame = chunk.X, as_frame(chunk.X, "data")
    schema, offset = resolve_offset(fit._spec, fit._schema, X, chunk.offset)
    offsets = _list_changing_offsets(schema, offset, frame)

    def sum_effects(summer: EffectSummer) -> dict[str, _Effect]:
        if schema.design is None and not offsets:
            return _sum_column_effects(_list_slope_names(fit), selected_names, summer)
        if frame is None:
            raise TypeError(
                f"the fit has categories, interactions or transforms, so data must be a table, not {type(X).__name__}"
            )
        with FORMULA_THREADS.set(encoder.threads):
            design = DesignEffects(schema._get_explicit_design(), frame, offsets, summer)
            return _sum_design_effects(design, selected_names)

    totals.effects = sum_effects(summer)
    if fit._solution.degeneracy is not None:
        totals.eta_effects = sum_effects(EffectSummer(fit, LINEAR, dataset.table, weights, encoder.threads))
    return totals


def _list_changing_offsets(schema: Schema, offset: object, frame: Frame | None) -> list[Factor]:
    """The offsets that read one of the model's columns, and so change with it."""
    factors = schema.offsets
    if isinstance(offset, str) and frame is not None:
        factors.append(Factor(offset, None if offset in frame.names else parse_option(offset, frame.names)))
    return [factor for factor in factors if not set(factor.columns).isdisjoint(schema.columns or ())]


def _classify_values(values: Any, weights: Floats) -> _Values:
    """A boolean counts as binary even if the rows have only one of its values."""
    if isinstance(values, Basis | CategoricalColumn):
        return _Values.OTHER
    if values.dtype.kind == "b":
        return _Values.BINARY
    numbers = as_float64(values)[weights > 0]
    is_zero, is_one = numbers == 0, numbers == 1
    masks = {_Values.ZERO: is_zero, _Values.ONE: is_one, _Values.OTHER: ~(is_zero | is_one)}
    return _Values(sum(kind for kind, mask in masks.items() if mask.any()))


def _sum_column_effects(
    names: tuple[str, ...], selected_names: frozenset[str] | None, summer: EffectSummer
) -> dict[str, _Effect]:
    """The effects of untransformed columns, whose slopes differ only by their coefficients."""
    table, effects = summer.table, {}
    may_be_binary, is_boolean = _find_binary_candidates(summer), _find_boolean_columns(table)
    for column, name in enumerate(names, 1):
        if selected_names is not None and name not in selected_names:
            continue
        slopes = summer.sum_column_slopes(column)
        effects[name] = _Effect(name, _Values.OTHER, slopes)
        if may_be_binary[column]:
            values = summer.multiply(table.parts, np.eye(1, len(names), column - 1)[0])
            kinds = _Values.BINARY if is_boolean[column - 1] else _classify_values(values, summer.weights)
            effects[name] = _Effect(name, kinds, slopes, summer.sum_plain_step(column, values))
    return effects


def _find_binary_candidates(summer: EffectSummer) -> np.ndarray:
    """A mask of [1, X] that includes the columns of zeros and ones: their sums equal their sums of squares."""
    n_columns = len(summer.shift)
    if summer.is_linear:
        return np.zeros(n_columns, bool)
    table = Table(len(summer.weights), summer.table.parts, (), summer.weights > 0)
    sums = TableSource(table, ExecutionContext(summer.threads)).compute_sums(
        PassSpec(ReductionKind.COLUMN_MOMENTS, n_columns, False)
    )
    return np.equal(sums.gradient, sums.squares)


def _find_boolean_columns(table: Table) -> np.ndarray:
    is_boolean = [getattr(part, "dtype", None) == np.dtype(bool) for part in table.parts]
    return np.repeat(is_boolean, [Table(table.n_rows, [part]).width for part in table.parts])


def _sum_design_effects(design: DesignEffects, selected_names: frozenset[str] | None) -> dict[str, _Effect]:
    effects = {}
    for variable in design.iterate_variables(selected_names):
        name, factor = variable.name, variable.level_factor
        if factor is None:
            values = _classify_values(design.read_values(variable), design.summer.weights)
            effects[name] = _Effect(name, values, design.sum_slopes(variable))
            if _Values.OTHER not in values:
                effects[name] = effects[name]._replace(steps=design.sum_binary_step(variable))
            continue
        levels = list(factor.levels or ())
        reference_sums = design.sum_means(variable, levels.pop(factor.get_reference_position()))
        for level in levels:
            steps = design.sum_means(variable, level) - reference_sums
            effects[f"{name}[T.{level}]"] = _Effect(name, _Values.BINARY, steps, steps)
    return effects
