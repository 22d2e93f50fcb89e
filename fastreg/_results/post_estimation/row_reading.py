"""The reading of a fit's rows again, from memory or from a stream, with the names that the fit stores."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import as_frame
from fastreg._columns.sparse import is_sparse, to_csr
from fastreg._design.auxiliary_columns import collect_column_names
from fastreg._design.dataset import Dataset
from fastreg._design.encoder import encode_dataset
from fastreg._design.schema import Schema
from fastreg._engine.table import Table
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.stored_arguments import (
    check_is_row_wise,
    find_row_dependent_factor,
    list_input_columns,
    resolve_offset,
    resolve_outcome,
    resolve_weights,
)
from fastreg._streaming.local_stream import ChunkStream, LocalStream, slice_rows
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS
lazy from fastreg._streaming.stream_factory import open_stream

# The rows of one block of a table in memory. Each per-row temporary then takes 256 kB.
_BLOCK_ROWS = 1 << 15
# A deviance from float64 linear predictors matches the fit's within these fractions of it and of the null deviance.
_DEVIANCE_TOLERANCE, _NULL_DEVIANCE_TOLERANCE = 1e-6, 1e-10
# Sums of frequency weights in different orders agree to this relative error.
_COUNT_TOLERANCE = 1e-9


class RowEncoder(NamedTuple):
    """Encodes chunks with the schema of `fit`. Errors name the public call `call_name`."""

    fit: FitStatistics
    call_name: str
    requires_outcome: bool
    threads: int | None

    def encode_chunk(self, chunk: DataArguments, first_row: int, schema: Schema | None = None) -> Dataset:
        fit, X, y = self.fit, chunk.X, chunk.y
        # Only the marginal effects of an identity link are the same for any absorbed effects.
        if fit._absorbed_factors and (self.requires_outcome or fit.link != "identity"):
            raise ValueError(
                f"with link={fit.link!r}, {self.call_name} needs the covariance of the absorbed effects, which the "
                f"fit does not have; write C({fit._absorbed_factors[0].columns[0]}) in the formula in place of "
                "each absorbed factor"
            )
        if y is not None or (self.uses_outcome and (self.requires_outcome or self._has_outcome_columns(X))):
            y = resolve_outcome(fit, X, y)
        weights = resolve_weights(fit, chunk.weights, self.call_name)
        schema, offset = resolve_offset(fit._spec, schema or fit._schema, X, chunk.offset)
        with FORMULA_THREADS.set(self.threads):
            return encode_dataset(
                schema, X, y, weights, offset, missing=fit._spec.missing, first_row=first_row
            )

    @property
    def uses_outcome(self) -> bool:
        """Even if its values are not needed, an outcome excludes the rows that lack it, and cbind gives weights."""
        return self.requires_outcome or self.fit._spec.drops_missing or self.fit._schema.has_count_outcome

    def list_outcome_columns(self, y: Any) -> list[str]:
        """The input columns of the outcomes that `y` names, or by default that the fit named."""
        if y is None and self.uses_outcome and self.fit._spec.argument_names.has_named_outcome:
            y = self.fit.target_names
        columns_by_name = {outcome.name: outcome.columns for outcome in self.fit._schema.auxiliary_factors}
        return [
            column for name in collect_column_names((), y) for column in columns_by_name.get(name, (name,))
        ]

    def _has_outcome_columns(self, X: Any) -> bool:
        frame, columns = as_frame(X, "data"), self.list_outcome_columns(None)
        return frame is not None and bool(columns) and set(columns) <= set(frame.names)

    def open_stream(self, arguments: DataArguments) -> ChunkStream | None:
        """The stream in `arguments.X`, which reads only the columns in use, or None if that is in memory."""
        if not is_stream(None, arguments.X, False):
            return None
        check_is_row_wise(self.fit._schema)
        weights = self.fit._spec.argument_names.weights if arguments.weights is None else arguments.weights
        if columns := list_input_columns(self.fit, arguments.offset):
            columns += self.list_outcome_columns(arguments.y) + (
                [weights] if isinstance(weights, str) else []
            )
        return open_stream(arguments, False, columns, is_reduction=True)[0]


def split_into_blocks(arguments: DataArguments, schema: Schema) -> ChunkStream | None:
    """The long table or matrix `arguments.X` as a stream of views, or None if it is to be read whole."""
    X = arguments.X
    if isinstance(X, Mapping) and not is_sparse(X):
        frame = as_frame(X, "data")
        assert frame is not None
        frame.select_columns([name for name in schema.columns or schema.names if name in frame.names])
        n_rows = frame.n_rows
    elif hasattr(X, "shape") and (isinstance(X, np.ndarray) or is_sparse(X) or _is_native_frame(X)):
        X = to_csr(X, "data") if is_sparse(X) else X
        n_rows = X.shape[0] if X.shape else 1
    else:
        return None
    if n_rows <= _BLOCK_ROWS or find_row_dependent_factor(schema) is not None:
        return None
    return LocalStream(partial(_iterate_blocks, X, n_rows), "X", arguments._replace(X=None), False)


def _is_native_frame(X: Any) -> bool:
    frame = as_frame(X, "data")
    return frame is not None and frame.table is X


def _iterate_blocks(X: Any, n_rows: int) -> Iterator[Any]:
    """A dict may also hold scalars, and columns of other lengths that the fit does not read."""
    is_mapping = isinstance(X, Mapping)
    scalars = {name: value for name, value in X.items() if np.isscalar(value)} if is_mapping else {}
    columns = {name: value for name, value in X.items() if length_hint(value) == n_rows} if is_mapping else {}
    for start in range(0, n_rows, _BLOCK_ROWS):
        take_block = partial(slice_rows, start=start, stop=start + _BLOCK_ROWS)
        yield (
            {name: take_block(value) for name, value in columns.items()} | scalars
            if is_mapping
            else take_block(X)
        )


def check_in_memory(data: object, call_name: str) -> None:
    if is_stream(None, data, False):
        raise TypeError(
            f"{call_name} has a result for each row, so data must be in memory, not a {type(data).__name__}; "
            "call it on each chunk"
        )


def read_row_weights(table: Table) -> Floats:
    """The weight of each row, and 0 in a dropped row."""
    weights = Table(table.n_rows, [], weights=table.weights).read_dense_rows(0, table.n_rows)[:, 0]
    return np.where(table.compute_active_mask(), weights, 0) if table.drop_missing else weights.copy()


def check_training_rows(
    fit: FitStatistics, target_index: int, n_obs: float, deviance: float, call_name: str, allows_subset: bool
) -> None:
    """Raise ValueError unless the `n_obs` and the `deviance` of the rows that were read are the fit's."""
    expected, null_deviance = (np.ravel(values)[target_index] for values in (fit.deviance, fit.null_deviance))
    tolerance = _DEVIANCE_TOLERANCE * expected + _NULL_DEVIANCE_TOLERANCE * max(null_deviance, 0)
    tolerance += _NULL_DEVIANCE_TOLERANCE * fit._solution.total_weight * (not fit._spec.family.has_dispersion)
    if math.isclose(n_obs, fit.n_obs, rel_tol=_COUNT_TOLERANCE):
        is_valid = abs(deviance - expected) <= tolerance
    else:
        is_valid = allows_subset and n_obs < fit.n_obs and deviance <= expected + tolerance
    if not is_valid:
        raise ValueError(
            f"{call_name} needs the rows, weights and offset that the fit was made with, which have "
            f"n_obs={fit.n_obs:.15g} and deviance={expected:.8g}; data has n_obs={n_obs:.15g} and "
            f"deviance={deviance:.8g}"
        )
