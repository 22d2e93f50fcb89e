"""The penalty factors and bounds of each column of a schema."""

from typing import NamedTuple

import numpy as np

from fastreg._model.penalties import ColumnValues, Penalty
from fastreg._utils.array_types import Floats
lazy from fastreg._columns.name_suggestions import describe_alternatives
lazy from fastreg._design.schema import Schema


class ColumnPenalty(NamedTuple):
    """The multipliers of l1 and l2, and the bounds, for [1, X]. The intercept is free."""

    l1_factors: Floats
    l2_factors: Floats
    lower: Floats
    upper: Floats

    def standardize(self, std_devs: Floats) -> ColumnPenalty:
        """Penalise each coefficient times its column's entry of `std_devs`, which covers X alone."""
        scales = np.concatenate([[0.0], std_devs])
        return self._replace(l1_factors=self.l1_factors * scales, l2_factors=self.l2_factors * scales**2)


def resolve_penalty(penalty: Penalty, schema: Schema, std_devs: Floats | None = None) -> ColumnPenalty:
    """Expand the options of `penalty` to the columns of `schema`, and standardise them if there are `std_devs`."""
    lower, upper = penalty.bounds or (None, None)
    factors = _expand_values(penalty.factors, schema, "penalty_factors", 1.0, 0.0)
    columns = ColumnPenalty(
        factors,
        factors,
        _expand_values(lower, schema, "bounds[0]", -np.inf, -np.inf),
        _expand_values(upper, schema, "bounds[1]", np.inf, np.inf),
    )
    return columns if std_devs is None else columns.standardize(std_devs)


def _expand_values(
    values: ColumnValues | None, schema: Schema, argument_name: str, default: float, intercept_value: float
) -> Floats:
    expanded = np.empty(1 + schema.width)
    expanded[0] = intercept_value
    if isinstance(values, frozendict):
        expanded[1:] = _look_up_columns(values, schema, argument_name, default)
    elif isinstance(values, tuple) and len(values) != schema.width:
        raise ValueError(
            f"{argument_name} must have a value for each of the {schema.width} coefficients other than the "
            f"intercept, but it has {len(values)}"
            + (". Pass a dict to give values by column or term" if schema.levels else "")
        )
    else:
        expanded[1:] = default if values is None else values
    return expanded


def _look_up_columns(
    values: frozendict[str, float], schema: Schema, argument_name: str, default: float
) -> list[float]:
    """The value of each column's name, or else that of its term, or else `default`."""
    terms = schema.names
    if (design := schema.design) is not None:
        widths = zip(map(design.get_term_name, design.blocks), design.widths, strict=True)
        terms = tuple(term for term, width in widths for _ in range(width))
    known_names = dict.fromkeys(terms + schema.names)
    for name in values:
        if name not in known_names:
            raise ValueError(
                f"{argument_name} has the key {name!r}, which is neither a column nor a term of the model: "
                + describe_alternatives(name, tuple(known_names))
            )
    return [
        values.get(name, values.get(term, default)) for name, term in zip(schema.names, terms, strict=True)
    ]
