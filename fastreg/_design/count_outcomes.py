"""R's ``cbind`` left of ``~``: successes and failures for the binomial family, and otherwise several outcomes."""

import ast
from typing import Any

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats
from fastreg._utils.call_stack import read_caller_functions
lazy from fastreg._formula.expression_syntax import parse_expression
lazy from fastreg._formula.formula_parts import split_outside_brackets


def resolve_cbind(arguments: DataArguments, spec: ModelSpec) -> DataArguments:
    """Unless `spec` is binomial, replace ``cbind(a, b) ~ x`` by ``a + b ~ x``."""
    formula = arguments.X
    if not (isinstance(formula, str) and formula.lstrip().startswith("cbind")):
        return arguments
    left, *right = split_outside_brackets(formula, "~")
    is_one_call = (
        len(split_outside_brackets(left, "+")) == 1 and left.removeprefix("cbind").lstrip()[:1] == "("
    )
    if not (right and is_one_call) or read_caller_functions(["cbind"]):
        return arguments
    if spec.family.name == "binomial":
        if spec.has_frequency_weights:
            raise ValueError(
                "cbind() gives the trials as precision weights, so weight_kind cannot be 'frequency'"
            )
        return arguments
    outcomes = split_outside_brackets(left[left.index("(") + 1 : left.rindex(")")], ",")
    terms = [
        code if isinstance(parse_expression(code), ast.Name | ast.Call) else f"I({code})" for code in outcomes
    ]
    return arguments._replace(X=" ~ ".join([" + ".join(terms), *right]))


def convert_counts(name: str, counts: Floats) -> tuple[Floats, Floats]:
    """The proportion of successes and the trials of each row. A count that is not finite becomes the proportion."""
    if counts.shape[1] != 2:
        raise ValueError(f"the outcome {name} must have two columns, the successes and the failures")
    if (is_negative := counts < 0).any():
        row, column = np.argwhere(is_negative)[0]
        kind = "failures" if column else "successes"
        raise ValueError(f"the outcome {name} has {counts[row, column]:g} {kind} in row {row}")
    trials = counts[:, 0] + counts[:, 1]
    is_divisible: Any = (trials > 0) & (trials < np.inf)
    proportions = np.divide(counts[:, 0], trials, out=trials.copy(), where=is_divisible)
    return proportions, np.where(np.isfinite(trials), trials, 1)
