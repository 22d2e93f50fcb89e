"""Conversion between a fit and the content of its JSON file.

Every field is listed explicitly, because docs/saved-format.md fixes its name and meaning independently of the
classes.
"""

import math
import os
from typing import Any

import numpy as np

from fastreg._design.schema import Schema
from fastreg._model.covariance_types import COV_TYPE_OPTIONS, CovarianceKind, CovarianceSpec, RobustCovariance
from fastreg._model.families import MULTINOMIAL, Family, NegativeBinomial, Tweedie, resolve_glm_family
from fastreg._model.solution import Degeneracy, InstrumentTests, Solution, ThetaEstimate
from fastreg._model.specification import ArgumentNames, Method, MissingPolicy, ModelSpec, WeightKind
from fastreg._serialization.json_file import serialize_numbers, write_document
from fastreg._serialization.json_reader import CorruptFileError, JsonReader
from fastreg._serialization.penalty_codec import read_penalty, serialize_penalty
from fastreg._serialization.schema_codec import deserialize_schema, serialize_schema
from fastreg._utils.array_types import Floats
lazy from fastreg._serialization.fixed_effects_codec import read_fixed_effects, serialize_fixed_effects

_METHODS: tuple[Method, ...] = ("least squares", "IRLS", "Firth", "gradient descent")
_COV_TYPES: tuple[CovarianceKind, ...] = (*COV_TYPE_OPTIONS, "cluster")
_WEIGHT_KINDS: tuple[WeightKind, ...] = ("precision", "frequency")
_MISSING_POLICIES: tuple[MissingPolicy, ...] = ("raise", "drop")
_PARAMETERIZED_FAMILIES: dict[str, Any] = {"negative_binomial": NegativeBinomial, "tweedie": Tweedie}


def save_fit(solution: Solution, spec: ModelSpec, schema: Schema, path: str | os.PathLike[str]) -> None:
    robust = solution.robust_covariance
    # A version 1 reader would ignore the factor, and lose the small variances in the meat.
    version = 1 if robust is None or robust.factor is None else 2
    if spec.covariance.kind == "HAC" or solution.instrument_tests is not None:
        version = 2
    # It would also read any other penalty as a uniform ridge.
    if not spec.penalty.is_uniform_ridge:
        version = 2
    # It would not count an estimated theta in the AIC, and has no multinomial fits.
    if solution.theta is not None or spec.family == MULTINOMIAL:
        version = 2
    write_document(path, "fit", serialize_fit(solution, spec, schema), version)


def serialize_spec(spec: ModelSpec) -> dict[str, Any]:
    family = spec.family
    return {
        "method": spec.method,
        "family": family.name,
        "family_parameter": serialize_numbers(family.parameter)
        if family.name in _PARAMETERIZED_FAMILIES
        else None,
        "link": family.link,
        "intercept": spec.intercept,
        **serialize_penalty(spec.penalty),
        "dispersion": spec.dispersion,
        "cov_type": spec.covariance.kind,
        "weight_kind": spec.weight_kind,
        "offset": spec.has_offset,
        "missing": spec.missing,
        "arguments": _serialize_argument_names(spec.argument_names),
    }


def serialize_fit(solution: Solution, spec: ModelSpec, schema: Schema) -> dict[str, Any]:
    degeneracy, robust = solution.degeneracy, solution.robust_covariance
    return {
        "model": serialize_spec(spec),
        "schema": serialize_schema(schema),
        **({} if solution.fixed_effects is None else {"fixed_effects": serialize_fixed_effects(solution)}),
        "estimates": {
            "target_axis": solution.params.ndim == 2,
            "params": serialize_numbers(solution.params),
            "shift": serialize_numbers(solution.shift),
            "origin": serialize_numbers(solution.centered_intercept),
        },
        "statistics": {
            "n_obs": serialize_numbers(solution.n_obs),
            "total_weight": serialize_numbers(solution.total_weight),
            "log_weight": serialize_numbers(solution.log_weight),
            "rank": int(solution.rank),
            "deviance": serialize_numbers(solution.deviance),
            "null_deviance": serialize_numbers(solution.null_deviance),
            "explained": serialize_numbers(solution.explained_deviance),
            "pearson": serialize_numbers(solution.pearson_chi2),
            "loglik_constant": serialize_numbers(solution.loglik_constant),
            "n_iter": int(solution.n_iter),
            **({} if solution.theta is None else {"theta": serialize_numbers(solution.theta)}),
            "history": serialize_numbers(solution.history),
        },
        "covariance": None if solution.inverse_cholesky_factor is None else {
            "root": serialize_numbers(solution.inverse_cholesky_factor),
            "intercept_root": serialize_numbers(solution.intercept_factor_row),
            "unit_errors": serialize_numbers(solution.unscaled_std_errors),
            "meat": None if robust is None else serialize_numbers(robust.meat),
            "factor": None if robust is None else serialize_numbers(robust.factor),
            "n_clusters": 0 if robust is None else int(robust.n_clusters),
            "cluster_counts": None if robust is None else dict(robust.cluster_counts) or None,
            "max_lag": None if robust is None else robust.max_lag,
        },
        "instruments": None if (tests := solution.instrument_tests) is None else {
            "names": list(tests.instrument_names),
            "first_stage_f": serialize_numbers(tests.first_stage_f),
            "overidentification": serialize_numbers(tests.overidentification),
            "n_restrictions": int(tests.n_restrictions),
        },
        "degeneracy": None if degeneracy is None else {
            "aliased": np.flatnonzero(degeneracy.aliased).tolist(),
            "dependencies": serialize_numbers(degeneracy.dependencies),
            "directions": serialize_numbers(degeneracy.directions),
            "limits": serialize_numbers(degeneracy.limits),
        },
    }  # fmt: skip


def read_fit(content: JsonReader) -> tuple[Solution, ModelSpec, Schema]:
    schema, spec = read_schema(content), read_spec(content.read_object("model"))
    estimates, statistics = content.read_object("estimates"), content.read_object("statistics")
    n_columns, n_targets = 1 + schema.width, len(schema.target_names)
    target_shape = (n_targets,) if estimates.read_typed("target_axis", bool) else ()
    n_equations = _count_equations(content, spec, schema)
    estimates.check_field(
        n_targets == 1 and target_shape
        if n_equations
        else spec.family.is_linear
        if target_shape
        else n_targets == 1,
        "target_axis",
        f"true only for least squares and multinomial fits, and false only for one target (n_targets={n_targets})",
    )
    # A multinomial fit has one target, with a factor that covers the parameters of all its classes.
    class_shape, n_params = ((n_equations,), n_equations * n_columns) if n_equations else ((), n_columns)
    target_shape = () if n_equations else target_shape

    def read_per_target(reader: JsonReader, name: str) -> float | Floats:
        return reader.read_array(name, *target_shape) if target_shape else reader.read_number(name)

    solution = Solution(
        params=estimates.read_array("params", n_columns, *target_shape, *class_shape),
        shift=estimates.read_array("shift", n_columns + (n_equations or n_targets), finite=True),
        centered_intercept=estimates.read_array("origin", n_equations)
        if n_equations
        else read_per_target(estimates, "origin"),
        n_obs=statistics.read_non_negative("n_obs"),
        total_weight=statistics.read_non_negative("total_weight"),
        log_weight=statistics.read_number("log_weight"),
        rank=statistics.read_count("rank", n_params),
        deviance=read_per_target(statistics, "deviance"),
        null_deviance=read_per_target(statistics, "null_deviance"),
        explained_deviance=read_per_target(statistics, "explained"),
        pearson_chi2=read_per_target(statistics, "pearson") if statistics.has_value("pearson") else None,
        loglik_constant=statistics.read_number("loglik_constant"),
        n_iter=statistics.read_count("n_iter"),
        history=statistics.read_array("history", -1) if statistics.has_value("history") else None,
    )
    if "theta" in statistics:
        solution.theta = ThetaEstimate._make(statistics.read_array("theta", 3).tolist())
        is_consistent = (
            spec.family.name == "negative_binomial" and solution.theta.value == spec.family.parameter
        )
        statistics.check_field(is_consistent, "theta", "the family_parameter of a negative binomial first")
    content.check_field(not spec.family.estimates_theta, "model", "a positive family_parameter")
    if content.has_value("degeneracy"):
        solution.degeneracy = _read_degeneracy(content.read_object("degeneracy"), n_columns, class_shape)
    if "instruments" in content and content.has_value("instruments"):
        solution.instrument_tests = _read_instrument_tests(content.read_object("instruments"), schema)
    if "fixed_effects" in content:
        read_fixed_effects(content.read_object("fixed_effects"), solution)
    if content.has_value("covariance"):
        covariance = content.read_object("covariance")
        solution.inverse_cholesky_factor = covariance.read_array("root", n_params, n_params)
        solution.intercept_factor_row = covariance.read_array("intercept_root", *class_shape, n_params)
        solution.unscaled_std_errors = covariance.read_array("unit_errors", n_columns, *class_shape)
        n_clusters = covariance.read_count("n_clusters")
        cluster_counts, max_lag = _read_dependence(covariance)
        if covariance.has_value("meat"):
            meat, factor = covariance.read_array("meat", n_targets, n_params, n_params), None
            if "factor" in covariance and covariance.has_value("factor"):
                factor = covariance.read_array("factor", n_targets, 1 + n_columns, n_columns)
            solution.robust_covariance = RobustCovariance(
                meat, n_clusters, None, factor, cluster_counts, max_lag
            )
    return solution, spec, schema


def _read_instrument_tests(reader: JsonReader, schema: Schema) -> InstrumentTests:
    names, first_stage_f = reader.read_typed("names", list), reader.read_array("first_stage_f", -1)
    reader.check_field(all(isinstance(name, str) for name in names), "names", "a list of strings")
    reader.check_field(
        0 < len(first_stage_f) <= schema.width, "first_stage_f", f"1 to {schema.width} numbers"
    )
    overidentification = reader.read_array("overidentification", len(schema.target_names))
    return InstrumentTests(
        tuple(names), first_stage_f, overidentification, reader.read_count("n_restrictions")
    )


def _count_equations(content: JsonReader, spec: ModelSpec, schema: Schema) -> int:
    """The classes after the first of a multinomial fit, and 0 for any other."""
    n_classes = 0 if schema.class_factor is None else len(schema.class_factor.levels or ())
    is_valid = n_classes > 1 if spec.family == MULTINOMIAL else schema.class_factor is None
    content.check_field(
        is_valid, "schema", "an outcome with at least 2 levels exactly if the family is multinomial"
    )
    return max(n_classes - 1, 0)


def _read_dependence(covariance: JsonReader) -> tuple[tuple[tuple[str, int], ...], int | None]:
    """The `cluster_counts` and the `max_lag` of a RobustCovariance."""
    if "cluster_counts" not in covariance:
        return (), None
    max_lag = covariance.read_count("max_lag") if covariance.has_value("max_lag") else None
    if not covariance.has_value("cluster_counts"):
        return (), max_lag
    counts = covariance.read_object("cluster_counts")
    covariance.check_field(counts.values, "cluster_counts", "at least one key, or null")
    return tuple((name, counts.read_count(name)) for name in counts.values), max_lag


def read_schema(content: JsonReader) -> Schema:
    schema = deserialize_schema(content.read_typed("schema", dict))
    content.read_object("schema").check_field(schema.target_names, "targets", "at least one name")
    return schema


def _read_family(model: JsonReader) -> Family:
    # Any string may be in the file; `resolve_glm_family` and the family's constructor validate the values.
    name: Any = model.read_typed("family", str)
    link: Any = model.read_typed("link", str)
    family_class = _PARAMETERIZED_FAMILIES.get(name)
    parameter = model.read_number("family_parameter") if family_class else None
    try:
        if family_class is NegativeBinomial and parameter in (0, math.inf):
            # The Poisson limit, or the model of groups that each have their own theta.
            return resolve_glm_family(NegativeBinomial(), link)._replace(parameter=parameter or 0.0)
        return resolve_glm_family(family_class(parameter) if family_class else name, link)
    except ValueError as error:
        raise CorruptFileError(str(error)) from error


def read_spec(model: JsonReader) -> ModelSpec:
    is_dispersion_rule = not model.has_value("dispersion") or model.values["dispersion"] == "pearson"
    dispersion = model.values["dispersion"] if is_dispersion_rule else model.read_non_negative("dispersion")
    return ModelSpec(
        method=model.read_choice("method", _METHODS),
        family=_read_family(model),
        intercept=model.read_typed("intercept", bool),
        penalty=read_penalty(model),
        covariance=CovarianceSpec(model.read_choice("cov_type", _COV_TYPES)),
        weight_kind=model.read_choice("weight_kind", _WEIGHT_KINDS),
        has_offset=model.read_typed("offset", bool),
        missing=model.read_choice("missing", _MISSING_POLICIES),
        dispersion=dispersion,
        argument_names=_read_argument_names(model),
    )


def _serialize_argument_names(names: ArgumentNames) -> dict[str, Any]:
    return {
        "formula": names.formula,
        "named_outcome": names.has_named_outcome,
        "weights": names.weights,
        "offset": names.offset,
        "unnamed": list(names.unnamed),
    }


def _read_argument_names(model: JsonReader) -> ArgumentNames:
    if "arguments" not in model:
        return ArgumentNames()
    reader = model.read_object("arguments")
    formula, weights, offset = (
        reader.read_typed(name, str) if reader.has_value(name) else None
        for name in ("formula", "weights", "offset")
    )
    return ArgumentNames(
        formula, reader.read_typed("named_outcome", bool), weights, offset, reader.read_items("unnamed", str)
    )


def _read_degeneracy(reader: JsonReader, n_columns: int, class_shape: tuple[int, ...]) -> Degeneracy:
    aliased_indices = reader.read_array("aliased", -1)
    aliased = np.isin(np.arange(n_columns), aliased_indices)
    are_valid = aliased.sum() == len(aliased_indices) and not aliased[0]
    reader.check_field(are_valid, "aliased", f"distinct column indices from 1 to {n_columns - 1}")
    return Degeneracy(
        aliased=aliased,
        dependencies=reader.read_array("dependencies", len(aliased_indices), n_columns),
        directions=reader.read_array("directions", -1, n_columns * math.prod(class_shape)),
        limits=reader.read_array("limits", n_columns, *class_shape),
    )
