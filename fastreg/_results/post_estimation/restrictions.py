"""The forms in which a user states linear combinations of coefficients, as one matrix."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastreg._results.name_lookup import NameLookup
from fastreg._results.post_estimation.hypothesis_parser import Equation, parse_equations
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import is_library_instance


class Restrictions(NamedTuple):
    """The equations ``matrix @ params = values``, each with a label."""

    labels: list[str]
    matrix: Floats
    values: Floats


def read_restrictions(specification: Any, lookup: NameLookup, argument_name: str) -> Restrictions:
    """Read text, a list of names or equations, a matrix R, or a tuple (R, q)."""
    if isinstance(specification, str):
        return _read_texts([specification], lookup, argument_name)
    if not isinstance(specification, Iterable) or isinstance(specification, dict | set | bytes):
        raise TypeError(
            f"{argument_name} must be text such as 'a = b', a list of names, a matrix R or a tuple (R, q), "
            f"not {type(specification).__name__}"
        )
    if is_library_instance(specification, "pandas", "DataFrame"):
        return _read_matrix(specification, 0, lookup.names, argument_name)
    items = list(specification)
    if not items:
        raise ValueError(f"{argument_name} is empty")
    if all(isinstance(item, str) for item in items):
        return _read_texts(list(map(str, items)), lookup, argument_name)
    if isinstance(specification, tuple) and len(items) == 2 and np.ndim(items[0]):
        return _read_matrix(items[0], items[1], lookup.names, argument_name)
    return _read_matrix(specification, 0, lookup.names, argument_name)


def _read_texts(texts: list[str], lookup: NameLookup, argument_name: str) -> Restrictions:
    equations: dict[frozenset[Any], Equation] = {}
    for text in texts:
        positions = lookup.find_positions(text)
        for equation in (
            parse_equations(text, lookup, argument_name)
            if not positions
            else [Equation(lookup.names[j], {j: 1.0}) for j in positions]
        ):
            # A term and one of its coefficients may both be listed.
            equations.setdefault(frozenset(item for item in equation.form.items() if item[1]), equation)
    matrix, values = np.zeros((len(equations), len(lookup.names))), np.zeros(len(equations))
    for row, equation in enumerate(equations.values()):
        for position, coefficient in equation.form.items():
            if position is None:
                values[row] = -coefficient
            else:
                matrix[row, position] = coefficient
    return Restrictions([equation.text for equation in equations.values()], matrix, values)


def _read_matrix(rows: Any, values: Any, names: tuple[str, ...], argument_name: str) -> Restrictions:
    """A pandas object with text labels is matched with `names` by label, and any other by position."""
    if is_library_instance(rows, "pandas", "Series", "DataFrame"):
        rows = rows.to_frame().T if rows.ndim == 1 else rows
        if any(isinstance(label, str) for label in rows.columns):
            if unknown_labels := [label for label in rows.columns if label not in names]:
                raise ValueError(
                    f"R in {argument_name} has the label {unknown_labels[0]!r}, which is not in names"
                )
            rows = rows.reindex(columns=list(names), fill_value=0)
    try:
        matrix, constants = np.array(rows, np.float64, ndmin=2), np.array(values, np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument_name} must hold only names or only real numbers: {error}") from error
    if matrix.shape[1:] != (len(names),) or not len(matrix):
        raise ValueError(
            f"R in {argument_name} must have a column for each of the {len(names)} names and at least one row, "
            f"but its shape is {matrix.shape}"
        )
    if len(constants) not in (1, len(matrix)):
        raise ValueError(f"q in {argument_name} has {len(constants)} values, but R has {len(matrix)} rows")
    if not (np.isfinite(matrix).all() and np.isfinite(constants).all()):
        raise ValueError(f"R and q in {argument_name} must be finite")
    if not (is_used := matrix.any(axis=1)).all():
        raise ValueError(f"row {is_used.argmin()} of R in {argument_name} is zero")
    return Restrictions(
        [f"row {i}" for i in range(len(matrix))], matrix, np.broadcast_to(constants, len(matrix))
    )
