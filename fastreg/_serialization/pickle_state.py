"""The versioned state in which results and accumulators are pickled.

A pickle names only `restore_object`, by this module's path, and a public class. The state holds built-in
containers, arrays and the user's own values, so every private class may change. Its keys may not: a new key
needs a default in the reader, and any other change a new `STATE_VERSION` with a migration in `load_state`.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import starmap
from types import ModuleType
from typing import Any, Protocol

from fastreg._design.factors import Contrast, Factor
from fastreg._design.schema import Schema
from fastreg._design.term_layout import Design
from fastreg._formula.parser import FormulaTerm
from fastreg._model.covariance_types import CovarianceSpec, RobustCovariance
from fastreg._model.families import Family
from fastreg._model.fixed_effects import FactorEffects, FixedEffects
from fastreg._model.penalties import Penalty
from fastreg._model.solution import Degeneracy, InstrumentTests, Solution, ThetaEstimate
from fastreg._model.specification import ArgumentNames, ModelSpec
lazy from fastreg._formula.expression_evaluator import Expression
lazy from fastreg._formula.row_dependence import RowDependence
lazy from fastreg._solvers.gram_statistics import GramStatistics

type State = dict[str, Any]

STATE_VERSION = 1
_SOLUTION_KEYS = (
    "params", "centered_intercept", "shift", "deviance", "null_deviance", "explained_deviance", "rank",
    "n_obs", "total_weight", "log_weight", "inverse_cholesky_factor", "intercept_factor_row",
    "unscaled_std_errors", "condition", "pearson_chi2", "loglik_constant", "n_iter", "history",
)  # fmt: skip


class Restorable(Protocol):
    def _dump_state(self) -> State: ...

    def _load_state(self, state: State) -> None: ...


def reduce_object(instance: Restorable) -> tuple[Callable[..., Restorable], tuple[type, int, State]]:
    """The value of `__reduce__`."""
    return restore_object, (type(instance), STATE_VERSION, instance._dump_state())


def restore_object[T: Restorable](cls: type[T], version: int, state: State) -> T:
    instance = cls.__new__(cls)
    load_state(instance, version, state)
    return instance


def load_state(instance: Restorable, version: int, state: State) -> None:
    if version > STATE_VERSION:
        raise ValueError(
            f"this pickle has state version {version}, but this fastreg reads versions up to "
            f"{STATE_VERSION}; upgrade fastreg"
        )
    instance._load_state(state)


def dump_spec(spec: ModelSpec) -> State:
    return {
        "family": tuple(spec.family),
        "method": spec.method,
        "intercept": spec.intercept,
        "l2": spec.penalty.l2,
        "penalty": spec.penalty[1:],
        "cov_type": spec.covariance.kind,
        "weight_kind": spec.weight_kind,
        "dispersion": spec.dispersion,
        "has_offset": spec.has_offset,
        "missing": spec.missing,
        "argument_names": tuple(spec.argument_names),
    }


def load_spec(state: State) -> ModelSpec:
    return ModelSpec(
        family=Family(*state["family"]),
        method=state["method"],
        intercept=state["intercept"],
        penalty=Penalty(state["l2"], *state.get("penalty", ())),
        covariance=CovarianceSpec(state["cov_type"]),
        weight_kind=state["weight_kind"],
        dispersion=state["dispersion"],
        has_offset=state["has_offset"],
        missing=state["missing"],
        argument_names=ArgumentNames(*state.get("argument_names", ())),
    )


def dump_solution(solution: Solution) -> State:
    return {key: getattr(solution, key) for key in _SOLUTION_KEYS} | {
        "theta": _convert_optional(tuple, solution.theta),
        "degeneracy": _convert_optional(tuple, solution.degeneracy),
        "absorbed_rank": solution.absorbed_rank,
        "fixed_effects": _convert_optional(_dump_fixed_effects, solution.fixed_effects),
        "robust_covariance": _convert_optional(tuple, solution.robust_covariance),
        "instrument_tests": _convert_optional(tuple, solution.instrument_tests),
    }


def load_solution(state: State) -> Solution:
    return Solution(
        **{key: state[key] for key in _SOLUTION_KEYS},
        theta=_convert_optional(ThetaEstimate._make, state.get("theta")),
        degeneracy=_convert_optional(Degeneracy._make, state["degeneracy"]),
        instrument_tests=_convert_optional(InstrumentTests._make, state.get("instrument_tests")),
        absorbed_rank=state.get("absorbed_rank", 0),
        fixed_effects=_convert_optional(_load_fixed_effects, state.get("fixed_effects")),
        robust_covariance=_convert_optional(_load_robust_covariance, state["robust_covariance"]),
    )


def _dump_fixed_effects(fixed_effects: FixedEffects) -> State:
    return {
        "factors": [tuple(factor) for factor in fixed_effects.factors],
        "removed_row_count": fixed_effects.removed_row_count,
    }


def _load_fixed_effects(state: State) -> FixedEffects:
    return FixedEffects(tuple(map(FactorEffects._make, state["factors"])), state["removed_row_count"])


def _load_robust_covariance(fields: tuple[Any, ...]) -> RobustCovariance:
    """Unlike `_make`, the constructor supplies the defaults of fields that a pickle lacks."""
    return RobustCovariance(*fields)


def dump_gram_statistics(statistics: GramStatistics) -> State:
    return {
        "schema": dump_schema(statistics.schema),
        "high_low": statistics.high_low,
        "shift": statistics.shift,
        "roundoff": statistics.roundoff,
        "n_rows": statistics.n_rows,
        "log_weight": statistics.log_weight,
        "intercept": statistics.intercept,
        "is_single_target": statistics.is_single_target,
        "has_offset": statistics.has_offset,
        "drops_missing": statistics.drops_missing,
    }


def load_gram_statistics(state: State) -> GramStatistics:
    return GramStatistics(
        load_schema(state["schema"]), state["high_low"], state["shift"], state["roundoff"], state["n_rows"],
        state["log_weight"], state["intercept"], state["is_single_target"], state["has_offset"],
        state["drops_missing"],
    )  # fmt: skip


def dump_schema(schema: Schema) -> State:
    """Unlike a JSON file, a pickle takes any formula, and levels and variables of any picklable type."""
    return {
        "width": schema.width,
        "columns": schema.columns,
        "target_names": schema.target_names,
        "design": _convert_optional(_dump_design, schema.design),
        "outcomes": [_dump_factor(factor) for factor in schema.auxiliary_factors],
    }


def load_schema(state: State) -> Schema:
    design = _convert_optional(_load_design, state["design"])
    auxiliary_factors = tuple(map(_load_factor, state["outcomes"]))
    return Schema(state["width"], state["columns"], state["target_names"], design, auxiliary_factors)


def _dump_design(design: Design) -> State:
    return {
        "factors": [_dump_factor(factor) for factor in design.factors],
        "terms": [(term.variables, term.scale) for term in design.terms],
        "intercept": design.intercept,
        "all_levels": design.all_levels,
    }


def _load_design(state: State) -> Design:
    factors, terms = tuple(map(_load_factor, state["factors"])), tuple(starmap(FormulaTerm, state["terms"]))
    return Design(factors, terms, state["intercept"], state["all_levels"])


def _dump_factor(factor: Factor) -> State:
    return {
        "name": factor.name,
        "expression": _convert_optional(_dump_expression, factor.expression),
        "levels": factor.levels,
        "reference": factor.reference,
        "contrast": factor.contrast and (factor.contrast.matrix, factor.contrast.fields),
        "level_order": factor.level_order,
        "fields": factor.fields,
        "spans_intercept": factor.spans_intercept,
    }


def _load_factor(state: State) -> Factor:
    return Factor(
        name=state["name"],
        expression=_convert_optional(_load_expression, state["expression"]),
        levels=state["levels"],
        reference=state["reference"],
        contrast=state["contrast"] and Contrast(*state["contrast"]),
        level_order=state["level_order"],
        fields=state["fields"],
        spans_intercept=state["spans_intercept"],
    )


def _dump_expression(expression: Expression) -> State:
    # A module cannot be pickled, so it is stored by name.
    modules = {
        name: value.__name__ for name, value in expression.scope.items() if isinstance(value, ModuleType)
    }
    return {
        "code": expression.code,
        "columns": expression.columns,
        "variables": {name: value for name, value in expression.scope.items() if name not in modules},
        "modules": modules,
        "state": expression.state,
        "training_data_hash": expression.training_data_hash,
        "row_dependence": expression.row_dependence.value,
        "n_ordered_rows": expression.n_ordered_rows,
        "column_types": expression.column_types,
        "is_legacy": expression.is_legacy,
        "differs_from_legacy": expression.differs_from_legacy,
    }


def _load_expression(state: State) -> Expression:
    scope = state["variables"] | {name: import_module(module) for name, module in state["modules"].items()}
    return Expression(
        state["code"],
        state["columns"],
        scope,
        state["state"],
        row_dependence=RowDependence(state.get("row_dependence", 0)),
        training_data_hash=state["training_data_hash"],
        n_ordered_rows=state.get("n_ordered_rows"),
        column_types=state.get("column_types", {}),
        is_legacy=state.get("is_legacy", True),
        differs_from_legacy=state.get("differs_from_legacy", False),
    )


def _convert_optional[T, R](convert: Callable[[T], R], value: T | None) -> R | None:
    return None if value is None else convert(value)
