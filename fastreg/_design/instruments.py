"""The columns of two-stage least squares: one design with the exogenous, endogenous and instrument terms."""

from collections.abc import Collection
from typing import Any

from fastreg._columns.arrays import as_array
from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.named_columns import split_named_columns
from fastreg._columns.sparse import is_sparse
from fastreg._design.auxiliary_columns import check_row_count, is_name_list
from fastreg._design.schema import Schema
from fastreg._design.term_layout import Design
from fastreg._formula.parser import (
    FormulaSpec,
    FormulaTerm,
    TermRole,
    list_operand_names,
    make_column_spec,
    parse_formula,
)

# Each argument, with the prefix of the names of its unnamed columns.
_ARGUMENTS = {"endogenous": "d", "instruments": "z"}


def parse_named_terms(arguments: DataArguments, columns: Collection[str]) -> dict[str, FormulaSpec]:
    """The terms of those of `endogenous` and `instruments` that name `columns` instead of holding values."""
    specs = {}
    for argument_name in _ARGUMENTS:
        value = getattr(arguments, argument_name)
        if not (isinstance(value, str) or (columns and is_name_list(value))):
            continue
        terms = [value] if isinstance(value, str) else value
        if all(term in columns for term in terms):
            specs[argument_name] = make_column_spec(tuple(terms))
            continue
        text = " + ".join(f"`{term}`" if term in columns else term for term in terms)
        spec = specs[argument_name] = parse_formula(text, ())
        if spec.auxiliary_variables or spec.intercept is False or not spec.terms:
            raise ValueError(
                f"{argument_name} must be a sum of terms without '~', offset() or 0, not {text!r}"
            )
    return specs


def list_term_columns(specs: dict[str, FormulaSpec]) -> list[str]:
    """The names that the terms read, which a formula's ``.`` excludes."""
    return [name for spec in specs.values() for v in spec.variables for name in list_operand_names(v)]


def gather_columns(arguments: DataArguments) -> tuple[DataArguments, dict[str, FormulaSpec]]:
    """Return arguments whose `data` has the columns of all three kinds, and the terms of the last two."""
    X, data = arguments.X, arguments.data
    frame = as_frame(data, "data")
    specs = parse_named_terms(arguments, () if frame is None else frame.names)
    if data is None and specs:
        raise TypeError(f"{next(iter(specs))} holds column names, which need the table as data=")
    if len(specs) == len(_ARGUMENTS) or (data is None and isinstance(X, str)):
        return arguments, specs
    columns = _split_columns(X, "X", "x") if data is None else _split_columns(data, "data", "x")
    if data is None:
        X = list(columns)
    for argument_name, prefix in _ARGUMENTS.items():
        if argument_name in specs:
            continue
        new_columns = _split_columns(getattr(arguments, argument_name), argument_name, prefix)
        if data is None and (shared := [name for name in new_columns if name in columns]):
            raise ValueError(f"{argument_name} has the column {shared[0]!r}, but so has an earlier argument")
        if data is not None:
            # The values may be a transform of the column of `data` whose name they carry.
            new_columns = {name + "_" * (name in columns): column for name, column in new_columns.items()}
        if data is None and columns and new_columns:
            check_row_count(
                argument_name, *(len(next(iter(group.values()))) for group in (new_columns, columns))
            )
        columns |= new_columns
        specs[argument_name] = make_column_spec(tuple(new_columns))
    return arguments._replace(X=X, data=columns), specs


def _split_columns(value: Any, argument_name: str, prefix: str) -> dict[str, Any]:
    if is_sparse(value):
        raise TypeError(f"two-stage least squares takes no sparse {argument_name}; use categorical columns")
    if (columns := split_named_columns(value, argument_name, f"{prefix}0")) is not None:
        return columns
    array = as_array(value, argument_name)
    return {f"{prefix}{j}": column for j, column in enumerate(array.T if array.ndim == 2 else [array])}


def join_terms(exogenous: FormulaSpec, specs: dict[str, FormulaSpec]) -> FormulaSpec:
    """Append the endogenous terms and the instruments, without the instruments that are exogenous terms."""
    positions = {variable: position for position, variable in enumerate(exogenous.variables)}
    terms = {frozenset(term.variables): term for term in exogenous.terms}
    for role, argument_name in zip((TermRole.ENDOGENOUS, TermRole.INSTRUMENT), _ARGUMENTS, strict=True):
        spec = specs[argument_name]
        for term in spec.terms:
            variables = [spec.variables[i] for i in term.variables]
            indices = tuple(positions.setdefault(variable, len(positions)) for variable in variables)
            earlier = terms.setdefault(frozenset(indices), FormulaTerm(indices, term.scale, role))
            is_outcome = len(variables) == 1 and variables[0] in exogenous.outcomes
            if is_outcome or (earlier.role != role and TermRole.ENDOGENOUS in (role, earlier.role)):
                other = "the outcome" if is_outcome else "endogenous" if earlier.role else "exogenous"
                name = ":".join(variable.name for variable in variables)
                raise ValueError(f"{name} is in {argument_name}, but it is also {other}; remove one")
        if not any(term.role == role for term in terms.values()):
            raise ValueError(f"the model is not identified: {argument_name} has no term of its own")
    return exogenous._replace(variables=tuple(positions), terms=tuple(terms.values()), columns=None)


def count_instrumented_columns(schema: Schema) -> tuple[int, int]:
    """The numbers of endogenous columns and of instruments, which are the last columns of `schema`."""
    n_exogenous, n_regressors = (
        sum(_select_terms(schema, role).widths) for role in (TermRole.EXOGENOUS, TermRole.ENDOGENOUS)
    )
    return n_regressors - n_exogenous, schema.width - n_regressors


def remove_instruments(schema: Schema) -> Schema:
    """The schema of the regressors, in which the endogenous terms are ordinary ones."""
    return Schema.from_design(
        _select_terms(schema, TermRole.ENDOGENOUS), schema.target_names, schema.auxiliary_factors
    )


def _select_terms(schema: Schema, last_role: TermRole) -> Design:
    design = schema.design
    assert design is not None
    terms = tuple(FormulaTerm(term.variables, term.scale) for term in design.terms if term.role <= last_role)
    n_factors = max((i + 1 for term in terms for i in term.variables), default=0)
    return Design(design.factors[:n_factors], terms, design.intercept, design.all_levels)
