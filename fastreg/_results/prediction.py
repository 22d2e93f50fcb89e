"""Evaluation of a fit on new rows, with the validation of those rows."""

from functools import cached_property
from typing import Any, Literal

import numpy as np

from fastreg._engine.reductions import OutputKind
from fastreg._model.families import LINEAR as IDENTITY
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS
lazy from fastreg._columns.column_reader import as_single_array, has_large_integers
lazy from fastreg._columns.exact_numbers import check_integer_rounding
lazy from fastreg._columns.sparse import is_sparse
lazy from fastreg._design.contrast_transforms import IndicatorExpansion
lazy from fastreg._design.encoder import encode_dataset, wrap_numeric_rows
lazy from fastreg._design.invalid_values import check_table_values
lazy from fastreg._design.row_encoder import RowEncoder, make_row_encoder
lazy from fastreg._design.schema import Schema
lazy from fastreg._engine.csr_prediction import predict_csr
lazy from fastreg._engine.linear_operator import apply_inverse_link
lazy from fastreg._engine.predictor import Predictor
lazy from fastreg._engine.table import Table
lazy from fastreg._model.solution import Solution
lazy from fastreg._model.specification import ModelSpec
lazy from fastreg._results.stored_arguments import resolve_offset
lazy from fastreg._solvers.contrast_solution import expand_solution

type UnseenPolicy = Literal["raise", "zero"]
type ResidualKind = Literal["response", "pearson", "deviance"]

# Plain ints, which the compiled predictor converts faster than enum members.
OUTPUT_LINEAR, OUTPUT_MEAN = int(OutputKind.LINEAR_PREDICTOR), int(OutputKind.MEAN)
RESIDUAL_OUTPUTS: dict[ResidualKind, int] = {
    "response": int(OutputKind.RESPONSE_RESIDUAL),
    "pearson": int(OutputKind.PEARSON_RESIDUAL),
    "deviance": int(OutputKind.DEVIANCE_RESIDUAL),
}

# A row may violate a dependency by this many times the relative roundoff of its entries.
_ROUNDOFF_SAFETY_FACTOR = 8
# The least relative roundoff assumed for a column, which covers the error of the fitted dependency itself.
_MIN_RELATIVE_ROUNDOFF = 1e-13
# Keeps the tolerance finite, so that a violation that overflows to infinity still exceeds it.
_MAX_DEPENDENCY_TOLERANCE = 1e300
# Bounds the dense temporaries of the search for the violating row.
_ENTRIES_PER_CHUNK = 100_000


def check_new_values(spec: ModelSpec, schema: Schema, table: Table) -> None:
    """Raise for an invalid value. With missing="drop", a missing value is valid and predicts NaN."""
    if spec.drops_missing:
        table = Table(table.n_rows, table.parts, table.targets, table.weights, table.offset, True)
    check_table_values(table, schema, 0, spec.family.is_valid_outcome, spec.family.outcome_rule)


def check_outcome_rounding(table: Table, residuals: Floats) -> None:
    """A residual is a difference of float64 values, so it cannot keep every digit of a 64-bit integer y."""
    for target in filter(has_large_integers, table.targets):
        check_integer_rounding(as_single_array(target), "y", "in the residuals", residuals)


def _is_empty_batch(X: Any) -> bool:
    """Whether `X` is an empty list of records, or a table built from one, which has no columns to match."""
    return (type(X) is list and not X) or getattr(X, "shape", None) == (0, 0)


class FitPredictor:
    """The compiled predictor of one fit, with the encoding and validation of its input."""

    def __init__(self, solution: Solution, spec: ModelSpec, schema: Schema) -> None:
        self.expansion: IndicatorExpansion | None = None
        if schema.design is not None and schema.design.count_contrast_columns():
            expansion = IndicatorExpansion(schema.design, solution.shift)
            aliased = None if solution.degeneracy is None else solution.degeneracy.aliased
            # An error about an aliased contrast names that column, which the indicators do not have.
            if aliased is None or expansion.expand_mask(aliased).sum() == aliased.sum():
                self.expansion, solution = expansion, expand_solution(solution, expansion)
                schema = Schema.from_design(expansion.design, schema.target_names, schema.auxiliary_factors)
        self.solution, self.spec, self.schema = solution, spec, schema
        self.is_single_target = solution.params.ndim == 1
        self.shift = solution.shift[: len(solution.params)]
        self.coefficients = solution.get_shifted_coefficients(with_target_shift=True)
        directions = solution.get_separating_directions()
        dependencies = [] if solution.degeneracy is None else [solution.degeneracy.dependencies]
        vectors = np.vstack([self.coefficients, directions, *dependencies])
        self.predictor = Predictor(
            spec.family.code, self.shift, vectors, len(self.coefficients), len(directions)
        )

    def predict(
        self, output_kind: int, X: Any, offset: Any, unseen: UnseenPolicy, threads: int | None
    ) -> Floats:
        table = None
        if offset is None and not self.spec.has_offset:
            if type(X) is dict and self.is_single_target:
                row = self.encode_row(X, unseen)
                if row is not None and (value := self.predictor.predict_row(row, output_kind)) is not None:
                    return value
            elif unseen == "raise":
                table = wrap_numeric_rows(self.schema, X)
                if (
                    table is None
                    and is_sparse(X)
                    and (values := self._predict_csr(output_kind, X, threads)) is not None
                ):
                    return values
        if table is None:
            with FORMULA_THREADS.set(threads):
                table = self.encode_table(X, None, None, offset, unseen)
        return self.compute_output(output_kind, table, unseen, threads)

    def _predict_csr(self, output_kind: int, X: Any, threads: int | None) -> Floats | None:
        if not self.is_plain_product:
            return None
        link = (self.spec.family if output_kind == OUTPUT_MEAN else IDENTITY).code[1]
        return predict_csr(X, self.coefficients[0, 1:], self.coefficients[0, 0], link, threads)

    @cached_property
    def encode_row(self) -> RowEncoder:
        return make_row_encoder(self.schema)

    @cached_property
    def is_plain_product(self) -> bool:
        """Whether a prediction is one matrix-vector product with unencoded, unshifted columns."""
        return (
            self.is_single_target
            and self.schema.design is None
            and self.solution.degeneracy is None
            and not self.shift.any()
        )

    def encode_table(self, X: Any, y: Any, weights: Any, offset: Any, unseen: UnseenPolicy) -> Table:
        if y is None and _is_empty_batch(X):
            return Table(0, [np.empty((0, len(self.shift) - 1))])
        schema = self.schema
        if self.spec.has_offset:
            schema, offset = resolve_offset(self.spec, schema, X, offset)
        return self._encode_rows(schema, X, y, weights, offset, unseen)

    def _encode_rows(
        self, schema: Schema, X: Any, y: Any, weights: Any, offset: Any, unseen: UnseenPolicy
    ) -> Table:
        return encode_dataset(schema, X, y, weights, offset, unseen).table

    def compute_output(
        self, output_kind: int, table: Table, unseen: UnseenPolicy, threads: int | None = None
    ) -> Floats:
        values, has_invalid_value, may_violate_dependency = self.predictor.predict_table(
            table, output_kind, self.is_single_target, threads
        )
        if has_invalid_value:
            check_new_values(self.spec, self.schema, table)
        if table.targets:
            check_outcome_rounding(table, values)
        if may_violate_dependency and unseen == "raise":
            self._check_dependencies(table)
        return values

    def expand_factor(self, factor: Floats) -> Floats:
        """Convert a factor of the fit's covariance to a square one for the columns of `schema`."""
        if self.expansion is None:
            return factor
        factor = self.expansion.expand_coefficients(factor)
        return np.pad(factor, ((0, 0), (0, len(factor) - factor.shape[1])))

    def compute_unscaled_variances(self, table: Table, factor: Floats) -> Floats:
        """The squared norm of ``(x - shift) @ factor`` for each row x."""
        factor = self.expand_factor(factor)
        predictor = Predictor(self.spec.family.code, self.shift, self.coefficients[:1], 1, 0, factor.T)
        return predictor.predict_table(table, OutputKind.UNSCALED_VARIANCE, True)[0]

    def compute_mean(self, eta: Floats) -> Floats:
        return apply_inverse_link(eta, self.spec.family.code[1])[0]

    def _check_dependencies(self, table: Table) -> None:
        """Raise for a row in which an aliased column is not its fitted combination of the other columns."""
        assert self.solution.degeneracy is not None
        aliased, dependencies = self.solution.degeneracy[:2]
        width = table.width
        # `dependencies` allows for the roundoff of the training rows. Larger or float32 rows need more.
        roundoff = np.maximum(table.get_roundoff()[1 : 1 + width], _MIN_RELATIVE_ROUNDOFF)
        roundoff_weights = _ROUNDOFF_SAFETY_FACTOR * roundoff * np.abs(dependencies[:, 1:])
        rows_per_chunk = max(1, _ENTRIES_PER_CHUNK // (width + len(dependencies)))
        for start in range(0, table.n_rows, rows_per_chunk):
            rows = table.read_dense_rows(start, start + rows_per_chunk)[:, :width]
            with np.errstate(over="ignore", invalid="ignore"):
                violations = np.abs(dependencies[:, 0] + (rows - self.shift[1:]) @ dependencies[:, 1:].T)
                tolerances = 1 + np.minimum(np.abs(rows) @ roundoff_weights.T, _MAX_DEPENDENCY_TOLERANCE)
                is_violated = violations > tolerances
            if is_violated.any():
                row, dependency_index = np.argwhere(is_violated)[0]
                name = self.schema.names[np.flatnonzero(aliased)[dependency_index] - 1]
                raise ValueError(
                    f"row {start + row} cannot be predicted: column {name!r} was aliased in the fit, and "
                    "this row violates its linear dependency on the other columns. "
                    "Pass unseen='zero' to give it no effect"
                )
