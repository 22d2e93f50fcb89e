"""Encode one chunk as a Dataset, with either its own categorical levels or the schema of the whole stream."""

import numpy as np

from fastreg._columns.categorical import CategoricalColumn, make_object_array
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset import Dataset
from fastreg._design.dataset_builder import build_argument_dataset
from fastreg._design.encoder import encode_dataset
from fastreg._design.factors import Factor, fit_factor
from fastreg._design.schema import Schema
from fastreg._design.term_layout import Design
lazy from fastreg._design.instruments import gather_columns


def encode_chunk_independently(chunk: DataArguments, missing: str, intercept: bool) -> Dataset:
    """Encode `chunk` with a column for each of its levels, since a later chunk may have the reference."""
    dataset = build_argument_dataset(chunk, missing, intercept, True)
    schema = dataset.schema
    for factor in schema.auxiliary_factors + (() if schema.design is None else schema.design.factors):
        _check_row_wise(factor)
    if schema.design is not None and any(factor.contrast for factor in schema.design.factors):
        # Contrasts depend on all the levels, so `apply_contrasts` computes them once those are known.
        factors = [factor._replace(contrast=None) for factor in schema.design.factors]
        dataset.schema = _replace_factors(schema, factors)
    return dataset


def encode_chunk_with_schema(schema: Schema, chunk: DataArguments, missing: str, first_row: int) -> Dataset:
    if chunk.endogenous is not None:
        chunk = gather_columns(chunk)[0]
    table, y = chunk.X, chunk.y
    if chunk.data is not None:
        table, y = chunk.data, (schema.target_names or None) if y is None else y
    return encode_dataset(
        schema, table, y, chunk.weights, chunk.offset, "zero", missing, chunk.clusters, first_row,
        chunk.time, chunk.absorb,
    )  # fmt: skip


def apply_contrasts(schema: Schema) -> Schema:
    """Return `schema` with the contrasts of its formula. This evaluates the arguments of ``C()``."""
    if schema.design is None:
        return schema
    factors = list(schema.design.factors)
    for i, factor in enumerate(factors):
        if factor.expression is not None and factor.levels is not None:
            labels = CategoricalColumn(np.arange(len(factor.levels)), make_object_array(factor.levels), True)
            contrast = fit_factor(factor.name, factor.expression, labels, None, False).contrast
            factors[i] = factor._replace(contrast=contrast)
    return _replace_factors(schema, factors)


def _replace_factors(schema: Schema, factors: list[Factor]) -> Schema:
    assert schema.design is not None
    design = Design(tuple(factors), schema.design.terms, schema.design.intercept, schema.design.all_levels)
    return Schema.from_design(design, schema.target_names, schema.auxiliary_factors)


def _check_row_wise(factor: Factor) -> None:
    """Raise unless `factor` has the same values in any division of the rows into chunks."""
    if factor.expression is None:
        return
    if factor.expression.has_fitted_state():
        raise ValueError(
            f"{factor.name} depends on all the rows, so it cannot be fitted chunk by chunk. Give its "
            "constants explicitly, as in I((x - 40) / 12), poly(x, 3, raw=True) or "
            "bs(x, knots=[5], lower_bound=0, upper_bound=9); raw columns lose no accuracy"
        )
    if factor.expression.row_dependence:
        raise ValueError(
            f"the value of {factor.name} in a row depends on other rows, so it cannot be evaluated chunk by "
            "chunk; compute it as a column of the data instead"
        )
