"""The defaults of `y`, `weights` and `offset` in the methods of a fit, from the names that it was fitted with."""

from fastreg._results.fit_statistics import FitStatistics
lazy from fastreg._columns.frame_adapters import as_frame
lazy from fastreg._design.computed_outcomes import resolve_computed_outcomes
lazy from fastreg._design.schema import Schema
lazy from fastreg._model.specification import ModelSpec


def resolve_outcome(fit: FitStatistics, X: object, y: object) -> object:
    return resolve_named_outcome(fit._spec, fit._schema, X, y)


def resolve_named_outcome(spec: ModelSpec, schema: Schema, X: object, y: object) -> object:
    """The `y` with which to encode `X`. Raises TypeError if it is None and the fit's outcome had no name."""
    if y is not None:
        return resolve_computed_outcomes(schema, X, y) if schema.auxiliary_factors else y
    if not spec.argument_names.has_named_outcome:
        raise TypeError(
            "y is None, but the outcome of each row is required, and this fit stores no column name for it"
        )
    return schema.target_names[0] if len(schema.target_names) == 1 else list(schema.target_names)


def has_precision_weights(fit: FitStatistics) -> bool:
    """Whether any training row had a precision weight other than 0 or 1."""
    solution = fit._solution
    is_weighted = solution.total_weight != solution.n_obs or abs(solution.log_weight) > 0
    return is_weighted and not fit._spec.has_frequency_weights


def resolve_weights(fit: FitStatistics, weights: object, consumer: str) -> object:
    """`weights`, or else their stored name. Raises ValueError if the fit had weights without a name."""
    if weights is None:
        weights = fit._spec.argument_names.weights
    has_only_trials = fit._schema.has_count_outcome and "weights" not in fit._spec.argument_names.unnamed
    is_weighted = has_precision_weights(fit) or fit._spec.has_frequency_weights
    if weights is None and is_weighted and not has_only_trials:
        raise ValueError(
            f"weights is None, but this fit was made with weights, on which {consumer} depends; "
            "pass the weight of each row, or the name of its column"
        )
    return weights


def resolve_offset(spec: ModelSpec, schema: Schema, X: object, offset: object) -> tuple[Schema, object]:
    """The schema and the `offset` with which to encode `X`. Raises ValueError if `X` cannot supply the fit's."""
    names = spec.argument_names
    if schema.offsets and names.offset is None and "offset" not in names.unnamed:
        # The formula had the whole offset, which a given one replaces.
        return schema if offset is None else schema.remove_offsets(), offset
    if offset is not None or not spec.has_offset:
        return schema, offset
    frame = as_frame(X, "X")
    # An expression, unlike a plain name, reports its own absent columns.
    if (
        names.offset is None
        or frame is None
        or (names.offset.isidentifier() and names.offset not in frame.names)
    ):
        source = "" if names.offset is None else f" from {names.offset!r}, which X lacks"
        raise ValueError(
            f"offset is None, but this fit was made with an offset{source}; pass one, or offset=0 for none"
        )
    return schema, names.offset


def list_input_columns(fit: FitStatistics, offset: object) -> list[str]:
    """The columns and expressions that a prediction with `offset` reads, or none if the columns have no names."""
    schema, offset_text = fit._schema, fit._spec.argument_names.offset if offset is None else offset
    if not schema.columns:
        return []
    return [
        *schema.columns,
        *(name for factor in fit._absorbed_factors for name in factor.columns),
        *(name for factor in schema.offsets if offset is None for name in factor.columns),
        *([offset_text] if isinstance(offset_text, str) else []),
    ]


def find_row_dependent_factor(schema: Schema) -> str | None:
    """The name of a factor whose value in a row depends on other rows, which rules out chunks; or None."""
    factors = [*schema.offsets, *(() if schema.design is None else schema.design.factors)]
    return next((f.name for f in factors if f.expression is not None and f.expression.row_dependence), None)


def check_is_row_wise(schema: Schema) -> None:
    if (name := find_row_dependent_factor(schema)) is not None:
        raise ValueError(
            f"the value of {name} in a row depends on other rows, so X cannot be a stream; collect it"
        )
