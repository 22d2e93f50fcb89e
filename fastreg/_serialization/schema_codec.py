"""Serialisation of a schema to JSON values. Deserialisation validates its input and never executes it."""

import ast
import math
from typing import Any

import numpy as np

from fastreg._columns.categorical import is_missing
from fastreg._design.factors import Contrast, Factor
from fastreg._design.schema import Schema
from fastreg._design.term_layout import Design
from fastreg._design.term_limits import MAX_CATEGORICALS_PER_TERM
from fastreg._formula.column_values import TYPE_NAMES
from fastreg._formula.dates import is_date_type
from fastreg._formula.expression_evaluator import Expression
from fastreg._formula.expression_syntax import find_disallowed_node, get_dotted_name, walk_operands
from fastreg._formula.parser import FormulaTerm
from fastreg._formula.transforms import STATEFUL_TRANSFORMS
from fastreg._serialization.json_reader import CorruptFileError, JsonReader
from fastreg._serialization.literal_codec import deserialize_literal, serialize_literal

# Column positions are stored as int32.
_MAX_WIDTH = 2**31 - 1
_VERSION_1_FACTOR_FIELDS = frozenset(
    {"name", "columns", "constants", "learnt", "levels", "reference", "order", "contrast", "fields", "spans"}
)


def serialize_schema(schema: Schema) -> dict[str, Any]:
    """Convert `schema` to JSON values. Raises ValueError if its formula uses syntax outside the allowlist."""
    state: dict[str, Any] = {"width": schema.width, "targets": list(schema.target_names)}
    if schema.auxiliary_factors:
        state["outcomes"] = [_serialize_factor(factor) for factor in schema.auxiliary_factors]
    if (design := schema.design) is not None:
        state["factors"] = [_serialize_factor(factor) for factor in design.factors]
        state["terms"] = [{"factors": list(term.variables), "scale": term.scale} for term in design.terms]
        state["intercept"], state["all_levels"] = design.intercept, design.all_levels
    elif schema.columns is not None:
        state["columns"] = list(schema.columns)
    factors = schema.auxiliary_factors + (() if design is None else design.factors)
    return state | {"min_version": 2} if any(map(_needs_version_2, factors)) else state


def _needs_version_2(factor: Factor) -> bool:
    """Whether a version 1 reader, which ignores unknown fields, would misread `factor`."""
    # Without "exact", the "types" of the columns do not change the meaning of an expression.
    return not _serialize_factor(factor).keys() - {"types"} <= _VERSION_1_FACTOR_FIELDS


def _serialize_factor(factor: Factor) -> dict[str, Any]:
    state: dict[str, Any] = {"name": factor.name}
    try:
        if (expression := factor.expression) is not None:
            if (disallowed_node := find_disallowed_node(expression.tree)) is not None:
                raise ValueError(
                    f"the formula cannot be saved, because {factor.name} "
                    f"uses {ast.unparse(disallowed_node)}. "
                    "A saved formula is limited to columns, operators and a fixed list of transforms, so "
                    "that loading it runs no code; compute this term as a column of the table instead"
                )
            if expression.row_dependence:
                raise ValueError(
                    f"the formula cannot be saved, because the value of {factor.name} in a row depends on "
                    "other rows; compute this term as a column of the table instead"
                )
            state["columns"] = list(expression.columns)
            if not expression.is_legacy:
                types = expression.column_types or {}
                state["types"] = {name: serialize_literal(value) for name, value in types.items()}
            if not expression.is_legacy_compatible():
                state["exact"] = True
            state["constants"] = {name: serialize_literal(value) for name, value in expression.scope.items()}
            state["learnt"] = {
                str(call_index): serialize_literal(fitted_state)
                for call_index, fitted_state in expression.state.items()
            }
        if factor.levels is not None:
            state["levels"] = serialize_literal(list(factor.levels))
            state["reference"] = serialize_literal(list(factor.reference))
            state["order"] = serialize_literal(list(factor.level_order))
    except TypeError as error:
        raise ValueError(f"{factor.name} cannot be saved: {error}; use text, numbers or dates") from error
    if factor.contrast is not None:
        state["contrast"] = {
            "matrix": list(map(list, factor.contrast.matrix)),
            "fields": [*factor.contrast.fields],
        }
    if factor.fields is not None:
        state["fields"] = list(factor.fields)
    return state | {"spans": factor.spans_intercept}


def deserialize_schema(state: dict[str, Any]) -> Schema:
    """The inverse of `serialize_schema`. Raises ValueError if `state` is corrupt, and executes none of it."""
    try:
        return _read_schema(JsonReader(state, "schema"))
    except CorruptFileError:
        raise
    # Literals, formula code and fitted state have no fixed fields; decoding them raises built-in errors.
    except KeyError as error:
        raise CorruptFileError(f"the key {error} of its schema is missing or unknown") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise CorruptFileError(f"its schema is invalid: {error}") from error


def _read_schema(reader: JsonReader) -> Schema:
    width = reader.read_count("width", _MAX_WIDTH)
    auxiliary_factors = (
        tuple(map(_read_factor, reader.read_objects("outcomes"))) if "outcomes" in reader else ()
    )
    target_names = reader.read_items("targets", str)
    if "factors" in reader:
        design = _read_design(reader)
        n_columns = sum(design.widths)
        reader.check_field(n_columns == width, "width", f"{n_columns}, the column count of the terms")
        return Schema.from_design(design, target_names, auxiliary_factors)
    columns = None
    if "columns" in reader:
        columns = reader.read_items("columns", str)
        reader.check_field(len(set(columns)) == len(columns) == width, "columns", f"{width} distinct names")
    return Schema(width, columns, target_names, None, auxiliary_factors)


def _read_design(reader: JsonReader) -> Design:
    factors = tuple(map(_read_factor, reader.read_objects("factors")))
    reader.check_field(len({factor.name for factor in factors}) == len(factors), "factors", "distinct names")
    terms = tuple(_read_term(term_reader, factors) for term_reader in reader.read_objects("terms"))
    used_positions = {position for term in terms for position in term.variables}
    reader.check_field(len(used_positions) == len(factors), "terms", "a term for every factor")
    design = Design(
        factors, terms, reader.read_typed("intercept", bool), reader.read_typed("all_levels", bool)
    )
    for block in design.blocks:
        for position, reduced in block.codings:
            factors[position].list_column_keys(reduced)
    return design


def _read_term(reader: JsonReader, factors: tuple[Factor, ...]) -> FormulaTerm:
    positions = reader.read_items("factors", int)
    are_in_range = all(0 <= position < len(factors) for position in positions)
    reader.check_field(
        are_in_range and 0 < len(set(positions)) == len(positions),
        "factors",
        f"one or more distinct positions from 0 to {len(factors) - 1}",
    )
    reader.check_field(
        sum(factors[position].spans_intercept for position in positions) <= MAX_CATEGORICALS_PER_TERM,
        "factors",
        f"at most {MAX_CATEGORICALS_PER_TERM} categorical factors",
    )
    return FormulaTerm(positions, reader.read_number("scale", finite=True))


def _read_factor(reader: JsonReader) -> Factor:
    name = reader.read_typed("name", str)
    factor = Factor(
        name,
        _read_expression(name, reader) if "columns" in reader else None,
        spans_intercept=reader.read_typed("spans", bool),
    )
    if "levels" in reader:
        levels, reference, level_order = (
            tuple(deserialize_literal(reader.read_typed(key, list)))
            for key in ("levels", "reference", "order")
        )
        are_valid_levels = len(set(levels)) == len(levels) and not any(map(is_missing, levels))
        reader.check_field(are_valid_levels, "levels", "distinct, non-missing levels")
        reader.check_field(len(set(level_order)) == len(level_order), "order", "distinct levels")
        reader.check_field(len(set(reference)) <= 1, "reference", "at most one level")
        contrast = (
            _read_contrast(reader.read_object("contrast"), len(levels)) if "contrast" in reader else None
        )
        return factor._replace(levels=levels, reference=reference, level_order=level_order, contrast=contrast)
    if "fields" in reader:
        reader.check_field(
            factor.expression is not None, "fields", "no fields in a factor without a transform"
        )
        return factor._replace(fields=reader.read_items("fields", str))
    reader.check_field(not factor.spans_intercept, "spans", "false in a factor without levels")
    return factor


def _read_contrast(reader: JsonReader, n_levels: int) -> Contrast:
    fields = reader.read_items("fields", str)
    matrix = reader.read_array("matrix", n_levels, len(fields), finite=True)
    return Contrast(tuple(map(tuple, matrix.tolist())), fields)


def _read_expression(code: str, reader: JsonReader) -> Expression:
    scope = {name: deserialize_literal(value) for name, value in reader.read_typed("constants", dict).items()}
    fitted_state = {
        int(call_index): deserialize_literal(value)
        for call_index, value in reader.read_typed("learnt", dict).items()
    }
    is_legacy = "types" not in reader
    types = {} if is_legacy else reader.read_typed("types", dict)
    types = {name: deserialize_literal(value) for name, value in types.items()}
    reader.check_field(
        all(
            value in TYPE_NAMES or is_date_type(value) or (type(value) is tuple and set(value))
            for value in types.values()
        ),
        "types",
        f"ordered levels, a date type or one of {', '.join(TYPE_NAMES)} for each column",
    )
    expression = Expression(
        code, reader.read_items("columns", str), scope, fitted_state, column_types=types, is_legacy=is_legacy,
        differs_from_legacy="exact" in reader and reader.read_typed("exact", bool),
    )  # fmt: skip
    reader.check_field(
        find_disallowed_node(expression.tree) is None, "name", "code that is limited to the listed transforms"
    )
    names = {node.id for node in walk_operands(expression.tree) if isinstance(node, ast.Name)}
    declared_names = sorted([*expression.columns, *scope])
    reader.check_field(
        expression.columns and declared_names == sorted(names), "columns", f"the columns that {code} reads"
    )
    calls = {
        call_index: call
        for call_index, call in enumerate(expression.list_calls())
        if get_dotted_name(call.func) in STATEFUL_TRANSFORMS
    }
    reader.check_field(
        calls.keys() == fitted_state.keys(), "learnt", f"a state for each stateful call in {code}"
    )
    for call_index, call in calls.items():
        if not _is_complete_state(fitted_state[call_index], call, scope):
            raise CorruptFileError(f"the fitted state of {code} is incomplete or invalid")
    return expression


def _is_complete_state(state: dict[str, Any], call: ast.Call, scope: dict[str, Any]) -> bool:
    """If a state key is absent, formulaic silently refits it on the rows being predicted."""
    name = str(get_dotted_name(call.func))
    is_raw = name == "poly" and not state and _is_raw_polynomial(call, scope)
    if not (is_raw or state.keys() == STATEFUL_TRANSFORMS[name]) or not _is_numeric(state):
        return False
    if name in ("center", "scale", "standardize") and len(call.args) == 1 and not call.keywords:
        has_scale = name == "center" or state["scale"] is not None
        return has_scale and _is_finite_number(state["center"]) and _is_finite_number(state["scale"] or 1)
    return name != "poly" or None not in state.values()


def _is_raw_polynomial(call: ast.Call, scope: dict[str, Any]) -> bool:
    flags = call.args[2:] + [keyword.value for keyword in call.keywords if keyword.arg == "raw"]
    return any(
        flag.value if isinstance(flag, ast.Constant) else scope.get(str(get_dotted_name(flag)))
        for flag in flags
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | np.ndarray)


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
