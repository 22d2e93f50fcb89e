"""Parsing of a formula into its outcomes, variables and terms."""

import ast
import keyword
import re
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple
lazy from unicodedata import is_normalized

from fastreg._formula.expression_syntax import get_called_name, parse_expression
from fastreg._utils.optional_imports import import_optional_dependency
lazy from fastreg._formula import r_syntax
lazy from fastreg._formula.term_algebra import Operand, Term, TermExpander, get_operator_symbol, walk_nodes

# Enough for 20,000 terms with long names. Tokenising this many characters takes a few seconds.
_MAX_FORMULA_LENGTH = 1_000_000
# The number of characters of a formula that an error message repeats.
_MAX_QUOTED_LENGTH = 500
_STRING_OR_QUOTED_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`""")
_PLACEHOLDER = re.compile(r"_fastreg_name_(\d+)_")
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class Variable(NamedTuple):
    """One factor of a formula. `name` is a column name, or Python code if `is_computed`."""

    name: str
    is_computed: bool = False


class TermRole(IntEnum):
    """The terms of two-stage least squares are in this order."""

    EXOGENOUS = 0
    ENDOGENOUS = 1
    INSTRUMENT = 2


class FormulaTerm(NamedTuple):
    """The product of `scale` and the `variables`, which are positions in `FormulaSpec.variables`."""

    variables: tuple[int, ...]
    scale: float = 1.0
    role: TermRole = TermRole.EXOGENOUS


class FormulaSpec(NamedTuple):
    """A parsed formula or list of column names. `intercept` is None if the formula does not specify it."""

    variables: tuple[Variable, ...]
    terms: tuple[FormulaTerm, ...]
    outcomes: tuple[Variable, ...] = ()
    intercept: bool | None = None
    # The variable names if each variable is a raw column that forms its own term, otherwise None.
    columns: tuple[str, ...] | None = None
    # The variables that the formula subtracts. Their columns must exist, but are not read.
    removed_variables: tuple[Variable, ...] = ()
    offsets: tuple[Variable, ...] = ()

    @property
    def auxiliary_variables(self) -> tuple[Variable, ...]:
        return self.outcomes + self.offsets

    @property
    def has_only_raw_columns(self) -> bool:
        """Whether every term and every outcome is an untransformed column, and there is no offset."""
        has_computed_outcome = self.outcomes and any(v.is_computed for v in self.outcomes)
        return self.columns is not None and not (has_computed_outcome or self.offsets)


@lru_cache(maxsize=64)
def make_column_spec(names: tuple[str, ...]) -> FormulaSpec:
    """The specification with one untransformed term for each of the columns `names`."""
    if len(set(names)) < len(names):
        duplicate = next(name for position, name in enumerate(names) if name in names[:position])
        raise ValueError(f"X has more than one column named {duplicate!r}; rename or remove one of them")
    return FormulaSpec(
        tuple(map(Variable, names)), tuple(FormulaTerm((i,)) for i in range(len(names))), columns=names
    )


def parse_formula(formula: str, available_columns: tuple[str, ...]) -> FormulaSpec:
    """Parse `formula`, in which ``.`` expands to the `available_columns` that the outcome does not use."""
    if len(formula) > _MAX_FORMULA_LENGTH:
        raise ValueError(
            f"the formula has {len(formula):,} characters, and the limit is {_MAX_FORMULA_LENGTH:,}; "
            "use '.', or pass a list of column names"
        )
    shadowed_names = r_syntax.find_shadowed_functions(formula)
    return _parse_formula_cached(formula, available_columns if "." in formula else (), shadowed_names)


class _QuotedNames:
    """Placeholders for backtick-quoted names. formulaic fails on a quoted keyword inside a call."""

    def __init__(self, shadowed_names: frozenset[str]) -> None:
        self.shadowed_names = shadowed_names
        self.indices: dict[str, int] = {}
        self.names: list[str] = []

    def insert_placeholders(self, formula: str) -> str:
        return _STRING_OR_QUOTED_NAME.sub(
            lambda match: match[1] or f" {self.get_identifier(match[2])} ", formula
        )

    def get_identifier(self, name: str) -> str:
        # Python normalises identifiers, and formulaic's tokenizer splits them at combining marks.
        is_plain = name.isascii() or (name.replace("_", "").isalnum() and is_normalized("NFKC", name))
        if is_plain and name.isidentifier() and not keyword.iskeyword(name):
            return name
        if name not in self.indices:
            self.indices[name] = len(self.names)
            self.names.append(name)
        return f"_fastreg_name_{self.indices[name]}_"

    def restore_names(self, text: str, quote: str = "`") -> str:
        return _PLACEHOLDER.sub(lambda match: quote + self.names[int(match[1])] + quote, text)

    def make_variable(self, operand: Operand) -> Variable:
        if operand.kind == "name":
            return Variable(self.restore_names(operand.text, ""))
        code = self.restore_names(operand.text)
        tree = parse_expression(code, self.shadowed_names)
        for node in ast.walk(tree):
            if (name := get_called_name(node)) in ("C", "factor", "offset") and node is not tree:
                raise ValueError(f"{name}() must be the outermost call of {code}")
        return Variable(code, is_computed=True)

    def is_offset(self, operand: Operand) -> bool:
        return operand.kind == "python" and (
            get_called_name(parse_expression(self.restore_names(operand.text), self.shadowed_names))
            == "offset"
        )


@lru_cache(maxsize=256)
def _parse_formula_cached(
    formula: str, available_columns: tuple[str, ...], shadowed_names: frozenset[str]
) -> FormulaSpec:
    formulaic = import_optional_dependency("formulaic", "A formula")
    quoted_names = _QuotedNames(shadowed_names)
    source = quoted_names.insert_placeholders(formula)
    try:
        for token in formulaic.parser.algos.tokenize(source):
            r_syntax.check_token(token.token, token.kind.value)
        root = formulaic.parser.DefaultFormulaParser().get_ast(source)
        return _build_spec(formula, root, available_columns, quoted_names)
    except (formulaic.errors.FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        reason = quoted_names.restore_names(_ANSI_COLOR_CODE.sub("", str(error)))
        raise ValueError(
            f"the formula {formula[:_MAX_QUOTED_LENGTH]!r} cannot be parsed: {reason[:_MAX_QUOTED_LENGTH]}"
        ) from error
    except ValueError as error:
        error.args = (quoted_names.restore_names(str(error)),)
        raise


def _build_spec(
    formula: str, root: Any, available_columns: tuple[str, ...], quoted_names: _QuotedNames
) -> FormulaSpec:
    outcomes: tuple[Variable, ...] = ()
    if get_operator_symbol(root) == "~" and len(root.args) == 2:
        left, root = root.args
        outcome_operands = _list_outcomes(formula, left)
        if any(map(quoted_names.is_offset, outcome_operands)):
            raise ValueError("offset() belongs to the right of '~'")
        outcomes = tuple(map(quoted_names.make_variable, outcome_operands))
    r_syntax.check_operators(root)
    outcome_columns = {name for outcome in outcomes for name in list_operand_names(outcome)}
    expander = TermExpander(
        tuple(quoted_names.get_identifier(name) for name in available_columns if name not in outcome_columns)
    )
    expanded_terms = expander.expand_tree(root)
    _check_nesting(root, expanded_terms, expander.dot_columns)
    if "offset" in formula and any(map(quoted_names.is_offset, expander.removed_operands)):
        raise ValueError("offset() cannot be subtracted; negate inside it, as in offset(-x)")
    scales = _collect_scales(expanded_terms)
    has_intercept = scales.pop((), None) is not None
    offsets = _remove_offsets(scales, quoted_names) if "offset" in formula else ()
    operands = dict.fromkeys(operand for term in scales for operand in term)
    positions = {operand: position for position, operand in enumerate(operands)}
    variables = tuple(map(quoted_names.make_variable, operands))
    terms = tuple(FormulaTerm(tuple(positions[o] for o in term), scale) for term, scale in scales.items())
    _check_variables(variables, terms, outcomes)
    # The 1 that formulaic inserts has no source text.
    has_explicit_intercept = any(getattr(n, "token", None) == "1" and n.source for n in walk_nodes(root))
    is_untransformed = not any(variable.is_computed for variable in variables) and terms == tuple(
        FormulaTerm((i,)) for i in range(len(variables))
    )
    return FormulaSpec(
        variables,
        terms,
        outcomes,
        (has_explicit_intercept or None) if has_intercept else False,
        tuple(variable.name for variable in variables) if is_untransformed else None,
        tuple(quoted_names.make_variable(o) for o in expander.removed_operands if o.kind != "value"),
        offsets,
    )


def _remove_offsets(scales: dict[Term, float], quoted_names: _QuotedNames) -> tuple[Variable, ...]:
    """Remove the ``offset()`` terms from `scales`, and return them."""
    terms = [term for term in scales if any(map(quoted_names.is_offset, term))]
    for term in terms:
        if scales.pop(term) != 1 or len(term) > 1:
            raise ValueError(
                "offset() cannot be part of an interaction; multiply inside it, as in offset(a * b)"
            )
    return tuple(quoted_names.make_variable(term[0]) for term in terms)


def _list_outcomes(formula: str, root: Any) -> list[Operand]:
    if {*map(get_operator_symbol, walk_nodes(root))} <= {"+", None}:
        outcomes = [term[0] for term in TermExpander(()).expand_tree(root)]
        if all(outcome.kind != "value" for outcome in outcomes):
            return outcomes
    outcome = formula.partition("~")[0].strip().replace("^", "**")
    raise ValueError(f"operators left of '~' are not arithmetic; write I({outcome}) ~ ...")


def list_operand_names(variable: Variable) -> list[str]:
    """The names that `variable` reads, without those of the functions that it calls."""
    if not variable.is_computed:
        return [variable.name]
    nodes = list(ast.walk(parse_expression(variable.name)))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    return [node.id for node in nodes if isinstance(node, ast.Name) and node not in functions]


def _check_nesting(root: Any, terms: list[Term], dot_columns: tuple[str, ...]) -> None:
    """Raise ValueError if ``%in%`` gives other terms in R than in formulaic."""
    if "in" not in map(get_operator_symbol, walk_nodes(root)):
        return
    r_terms = TermExpander(dot_columns, uses_r_nesting=True).expand_tree(root)
    if set(map(frozenset, r_terms)) != set(map(frozenset, terms)):
        raise ValueError(
            "a %in% b without the main effect of b is ambiguous: R reads it as a:b, and formulaic as "
            "b + a:b. Write the one that you mean"
        )


def _collect_scales(terms: list[Term]) -> dict[Term, float]:
    """Map the variables of each term to the product of its numbers. The intercept has no variables."""
    scales: dict[Term, float] = {}
    variable_sets = set()
    for term in terms:
        variables = tuple(operand for operand in term if operand.kind != "value")
        literals = [operand.text for operand in term if operand.kind == "value"]
        text = ":".join(operand.text for operand in term)
        are_numbers = all(literal.replace(".", "", 1).isdecimal() for literal in literals)
        if not are_numbers or not (variables or literals == ["1"]):
            raise SyntaxError(
                f"{text} is not a term. A literal is 0, 1, or a number that scales a term, as in 2:x"
            )
        if frozenset(variables) in variable_sets:
            raise SyntaxError(f"{text} repeats a term with another scale. To scale a term, write 2:x")
        variable_sets.add(frozenset(variables))
        scales[variables] = prod(map(float, literals))
    return scales


def _check_variables(
    variables: tuple[Variable, ...], terms: tuple[FormulaTerm, ...], outcomes: tuple[Variable, ...]
) -> None:
    main_effects = {variables[term.variables[0]] for term in terms if len(term.variables) == 1}
    for outcome in main_effects.intersection(outcomes):
        raise ValueError(f"the formula has {outcome.name} on both sides; remove it from the right")
    for name in {v.name for v in variables if v.is_computed} & {
        v.name for v in variables if not v.is_computed
    }:
        raise ValueError(f"the formula uses {name} both as a column name and as code; rename the column")
