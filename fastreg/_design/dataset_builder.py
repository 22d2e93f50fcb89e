"""Construction of a validated dataset from the data arguments of a public call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from fastreg._columns.arrays import is_numeric_ndarray
from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.column_reader import Column
from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import ArrowFrame, Frame, MappingFrame, as_frame
from fastreg._columns.series_adapters import is_series
from fastreg._columns.stored_index import remove_index_columns
from fastreg._design.auxiliary_columns import AuxiliaryColumns, collect_column_names, wrap_label_list
from fastreg._design.column_blocks import (
    build_parts,
    check_expansion_size,
    check_interaction_rounding,
    find_level_positions,
)
from fastreg._design.dataset import Dataset, DeferredContrasts
from fastreg._design.dataset_assembly import assemble_dataset, read_matrix
from fastreg._design.factors import Factor, fit_factor
from fastreg._design.schema import Schema, get_array_schema, get_numeric_schema
from fastreg._design.term_layout import Design
from fastreg._engine.table import Table
from fastreg._formula.parser import FormulaSpec, Variable, make_column_spec, parse_formula
from fastreg._formula.transforms import Basis
from fastreg._utils.optional_imports import is_library_instance
lazy from fastreg._design.boolean_factors import find_fully_coded_variables, read_boolean_levels
lazy from fastreg._design.contrast_transforms import remove_contrasts
lazy from fastreg._design.group_labels import factorize_groups
lazy from fastreg._design.instruments import gather_columns, join_terms, list_term_columns
lazy from fastreg._design.key_arguments import list_key_columns
lazy from fastreg._formula.expression_evaluator import Expression, GroupReader, bind_expression


def build_dataset(
    X: Any,
    y: Any,
    data: Any = None,
    weights: Any = None,
    offset: Any = None,
    clusters: Any = None,
    missing: str = "raise",
    intercept: bool = True,
    all_levels: bool = False,
    groups: Any = None,
    may_defer_contrasts: bool = False,
    time: Any = None,
    absorb: Any = None,
    has_class_outcome: bool = False,
    reserved_columns: Sequence[str] = (),
) -> Dataset:
    """Validate the types and shapes of the arguments, and build the dataset that the kernels read.

    Values are not scanned here: the passes detect invalid ones, and `Dataset.check_values` then reports them.
    A formula's lags stay within the `groups`, and its ``.`` excludes the `reserved_columns`. With
    `may_defer_contrasts`, the caller must handle `Dataset.deferred_contrasts`.
    """
    is_ndarray_input = data is None and is_numeric_ndarray(X)
    if has_class_outcome:
        y, may_defer_contrasts = wrap_label_list(y), False
    elif (
        is_ndarray_input
        and weights is None
        and offset is None
        and clusters is None
        and time is None
        and absorb is None
        and missing == "raise"
        and is_numeric_ndarray(y)
        and y.shape == X.shape[:1]
    ):
        table = Table(len(y), (X,), (y,))
        return Dataset(table, get_array_schema(table.width), intercept, True)

    key_arguments = clusters, time, absorb
    frame, formula_spec = (
        (None, None)
        if is_ndarray_input
        else resolve_named_input(X, y, data, (weights, offset, *reserved_columns), key_arguments)
    )
    if frame is None or formula_spec is None:
        part, n_rows, width = read_matrix(X)
        auxiliary = AuxiliaryColumns(n_rows, None, [], missing, has_class_outcome)
        auxiliary.read_arguments(y, weights, offset, *key_arguments)
        return assemble_dataset(
            get_numeric_schema(width, None, auxiliary.target_names), [part], auxiliary, intercept
        )

    if formula_spec.intercept is not None and absorb is None:
        if formula_spec.intercept and not intercept:
            raise ValueError("the formula asks for an intercept with '1 +', but intercept=False; remove one")
        intercept = formula_spec.intercept
    if formula_spec.outcomes and y is not None:
        raise ValueError("the formula has an outcome left of '~', so y must not be given too")
    key_columns = () if clusters is time is absorb is None else list_key_columns(frame.names, *key_arguments)
    expressions = _bind_expressions(
        formula_spec, frame, (None,) if data is None else (y, weights, offset, *key_columns)
    )
    auxiliary = AuxiliaryColumns(
        frame.n_rows, None if data is None else frame, frame.get_pandas_indexes(), missing, has_class_outcome
    )
    auxiliary.read_arguments(y, weights, offset, *key_arguments)
    if formula_spec.columns is not None and not expressions:
        for outcome in formula_spec.outcomes:
            auxiliary.add_target(outcome.name, auxiliary.read_outcome(frame, outcome.name))
        values = frame.read_columns(formula_spec.columns)
        if CategoricalColumn not in map(type, values):
            is_unnamed = formula_spec.columns == ("x0",) and is_series(X) and not _get_series_name(X)
            schema = get_numeric_schema(
                len(formula_spec.columns),
                None if is_unnamed else formula_spec.columns,
                auxiliary.target_names,
            )
            return assemble_dataset(schema, values, auxiliary, intercept)
        auxiliary_factors: tuple[Factor, ...] = ()
    else:
        read_groups = None if groups is None else _make_group_reader(groups, data, auxiliary)
        values, auxiliary_factors = _evaluate_variables(
            formula_spec, expressions, frame, auxiliary, read_groups
        )
    return _build_design_dataset(
        formula_spec,
        expressions,
        values,
        auxiliary_factors,
        frame,
        auxiliary,
        intercept,
        all_levels,
        may_defer_contrasts,
    )


def build_argument_dataset(
    arguments: DataArguments,
    missing: str,
    intercept: bool,
    all_levels: bool,
    groups: Any = None,
    may_defer_contrasts: bool = False,
    reserved_columns: Sequence[str] = (),
) -> Dataset:
    """Call `build_dataset` with the fields of `arguments`. Absorbed effects span the intercept."""
    if arguments.endogenous is not None:
        arguments = _join_instruments(arguments)
    X, y, data, weights, offset, clusters, time, absorb, _, _, has_class_outcome = arguments
    return build_dataset(
        X, y, data, weights, offset, clusters, missing, intercept or absorb is not None, all_levels, groups,
        may_defer_contrasts, time, absorb, has_class_outcome, reserved_columns=reserved_columns,
    )  # fmt: skip


def _join_instruments(arguments: DataArguments) -> DataArguments:
    """Return arguments whose X also has the endogenous terms and the instruments."""
    arguments, specs = gather_columns(arguments)
    X, y, data, weights, offset, clusters, time, absorb, *_ = arguments
    other_arguments = (weights, offset, *list_term_columns(specs))
    exogenous = resolve_named_input(X, y, data, other_arguments, (clusters, time, absorb))[1]
    assert exogenous is not None
    return arguments._replace(X=join_terms(exogenous, specs))


def _build_design_dataset(
    formula_spec: FormulaSpec,
    expressions: dict[Variable, Expression],
    values: list[Column | Basis],
    auxiliary_factors: tuple[Factor, ...],
    frame: Frame,
    auxiliary: AuxiliaryColumns,
    intercept: bool,
    all_levels: bool,
    may_defer_contrasts: bool,
) -> Dataset:
    """Fit a factor to the `values` of each variable, and encode the terms."""
    if formula_spec.columns is None and (positions := find_fully_coded_variables(formula_spec.terms)):
        kept_mask = auxiliary.find_kept_mask(values)
        for i in positions:
            variable = formula_spec.variables[i]
            values[i] = read_boolean_levels(
                Factor(variable.name, expressions.get(variable)), values[i], frame, kept_mask
            )
    kept_mask = auxiliary.find_kept_mask(values) if CategoricalColumn in map(type, values) else None
    factors = tuple(
        fit_factor(variable.name, expressions.get(variable), value, kept_mask, all_levels)
        for variable, value in zip(formula_spec.variables, values, strict=True)
    )
    design = Design(factors, formula_spec.terms, intercept, all_levels)
    check_expansion_size(design, frame.n_rows)
    check_interaction_rounding(design, values)
    level_positions = {
        i: find_level_positions(factors[i], v)
        for i, v in enumerate(values)
        if isinstance(v, CategoricalColumn)
    }

    def assemble_design(design: Design) -> Dataset:
        schema = Schema.from_design(design, auxiliary.target_names, auxiliary_factors)
        return assemble_dataset(schema, build_parts(design, values, level_positions), auxiliary, intercept)

    if not (may_defer_contrasts and design.prefers_treatment_coding(frame.n_rows)):
        return assemble_design(design)
    dataset = assemble_design(remove_contrasts(design))
    dataset.deferred_contrasts = DeferredContrasts(
        Schema.from_design(design, auxiliary.target_names, auxiliary_factors), lambda: assemble_design(design)
    )
    return dataset


def resolve_named_input(
    X: Any, y: Any, data: Any, other_arguments: tuple[Any, ...] = (), key_arguments: tuple[Any, ...] = ()
) -> tuple[Frame | None, FormulaSpec | None]:
    """The frame with the columns of `X`, and the terms that `X` specifies; None for an unnamed matrix.

    A formula's ``.`` excludes the columns that `y`, the `other_arguments` and the `key_arguments` name.
    """
    if data is None:
        if isinstance(X, str):
            hint = ", not as the second argument" if as_frame(y, "y") is not None else ""
            raise TypeError(f"X is a formula or a column name, so pass the table as data={hint}")
        frame = as_frame(X, "X")
        if frame is None and type(X) is not ndarray and is_series(X):
            frame = MappingFrame({_get_series_name(X) or "x0": X}, "X")
        return frame, None if frame is None else make_column_spec(list_data_columns(frame))
    frame = as_frame(data, "data")
    if frame is None:
        raise TypeError(f"data must be a table or a dict of columns, not {type(data).__name__}")
    if isinstance(X, str):
        if "~" not in X and X in frame.names:
            return frame, make_column_spec((X,))
        dot_columns = list_data_columns(frame) if "." in X else ()
        if dot_columns:
            excluded_names = collect_column_names(
                frame.names, y, *other_arguments, *list_key_columns(frame.names, *key_arguments)
            )
            dot_columns = tuple(name for name in dot_columns if name not in excluded_names)
        formula_spec = parse_formula(X, dot_columns)
        for variable in formula_spec.removed_variables:
            names = (
                bind_expression(variable.name, frame).columns if variable.is_computed else (variable.name,)
            )
            if absent_names := [name for name in names if name not in frame.names]:
                raise frame.make_missing_column_error(absent_names[0])
        return frame, formula_spec
    if isinstance(X, FormulaSpec):
        return frame, X
    is_sequence = (
        isinstance(X, list | tuple)
        or is_library_instance(X, "pandas", "Index")
        or (type(X) is ndarray and X.ndim == 1)
    )
    if not is_sequence or not all(isinstance(name, str | int | np.integer) for name in X):
        raise TypeError(f"with data=, X must be a formula or a list of column names, not {type(X).__name__}")
    return frame, make_column_spec(tuple(map(str, X)))


def list_data_columns(frame: Frame) -> tuple[str, ...]:
    """The columns of `frame`, without those that store a pandas index."""
    return remove_index_columns(frame.names, frame.table.schema if type(frame) is ArrowFrame else None)


def _get_series_name(series: Any) -> str:
    name = getattr(series, "name", None)
    return "" if name is None else str(name)


def _bind_expressions(
    formula_spec: FormulaSpec, frame: Frame, auxiliary_arguments: tuple[Any, ...]
) -> dict[Variable, Expression]:
    """Bind the expression of each computed variable, and select the columns in use in `frame`."""
    if formula_spec.has_only_raw_columns and not isinstance(frame, MappingFrame):
        return {}
    variables = formula_spec.variables + formula_spec.auxiliary_variables
    expressions = {v: bind_expression(v.name, frame) for v in variables if v.is_computed}
    used_columns = [
        name for v in variables for name in (expressions[v].columns if v.is_computed else (v.name,))
    ]
    frame.select_columns(used_columns + collect_column_names(frame.names, *auxiliary_arguments))
    return expressions


def _make_group_reader(groups: Any, data: Any, auxiliary: AuxiliaryColumns) -> GroupReader:
    return cache(
        lambda: (
            factorize_groups(
                groups, auxiliary.n_rows, data, auxiliary.drop_missing, auxiliary.pandas_indexes
            ).codes
        )
    )


def _evaluate_variables(
    formula_spec: FormulaSpec,
    expressions: dict[Variable, Expression],
    frame: Frame,
    auxiliary: AuxiliaryColumns,
    read_groups: GroupReader | None,
) -> tuple[list[Column | Basis], tuple[Factor, ...]]:
    """The values of the variables, and the factors of the computed outcomes and of the offsets.

    Each entry of `expressions` is replaced by its fitted copy, and outcomes and offsets are added to `auxiliary`.
    """
    values: dict[Variable, Column | Basis] = {}
    stateful_variables = [
        variable for variable, expression in expressions.items() if expression.has_stateful_transform()
    ]
    for variable in formula_spec.auxiliary_variables + formula_spec.variables:
        if not variable.is_computed:
            is_outcome = variable in formula_spec.outcomes
            values[variable] = (
                auxiliary.read_outcome(frame, variable.name)
                if is_outcome
                else frame.read_column(variable.name)
            )
        elif variable not in stateful_variables:
            expressions[variable], values[variable] = expressions[variable].fit_transform(
                frame, None, read_groups
            )
    if stateful_variables:
        probes = (
            [expressions[variable].probe_missing_rows(frame, read_groups) for variable in stateful_variables]
            if auxiliary.drop_missing
            else []
        )
        kept_mask = auxiliary.find_kept_mask([*values.values(), *probes])
        for variable in stateful_variables:
            expressions[variable], values[variable] = expressions[variable].fit_transform(
                frame, kept_mask, read_groups
            )
    computed_factors = []
    for variable in formula_spec.auxiliary_variables:
        value = values[variable]
        factor = Factor(variable.name, expressions.get(variable), fields=getattr(value, "fields", None))
        auxiliary.add_factor(factor, value)
        computed_factors += [factor] * variable.is_computed
    return [values[variable] for variable in formula_spec.variables], tuple(computed_factors)
