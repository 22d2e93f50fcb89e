"""Conversion between the arguments and results of `grouped` and `rolling` and their solvers' buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg._batch.result_buffer import OUT_OF_RANGE, BatchResultBuffer
from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import as_frame
from fastreg._design.count_outcomes import resolve_cbind
from fastreg._design.dataset import Dataset
from fastreg._design.dataset_builder import build_argument_dataset, list_data_columns
from fastreg._design.group_labels import Groups, factorize_groups, list_group_columns
from fastreg._design.width_limits import check_design_width
from fastreg._engine.arrow_import import ArrowColumn
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.fit_status import STATUS_NOT_CONVERGED
from fastreg._model.specification import NO_ARGUMENT_NAMES, ArgumentNames, ModelSpec
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.validation import check_has_target

# The number of progress bar updates in one call.
N_PROGRESS_STAGES = 100


def build_batch_dataset(
    arguments: DataArguments, groups: Any, spec: ModelSpec, n_matrices: int, other_columns: Sequence[str] = ()
) -> Dataset:
    """The columns of `groups` and the `other_columns` are excluded from a table passed as X, and from a dot term."""
    X, data = arguments.X, arguments.data
    if is_stream(X, data, False):
        raise TypeError(
            "grouped and rolling need their rows in memory, but "
            f"{'X' if data is None else 'data'} is a stream; collect it into a table"
        )
    table = X if data is None else data
    reserved_columns = [*list_group_columns(groups, table), *other_columns]
    if reserved_columns and (frame := as_frame(table, "X")) is not None:
        reserved_columns = [name for name in reserved_columns if name in frame.names]
        if data is None:
            arguments = arguments._replace(
                X=[name for name in list_data_columns(frame) if name not in reserved_columns], data=X
            )
    dataset = build_argument_dataset(
        resolve_cbind(arguments, spec),
        spec.missing,
        spec.intercept,
        spec.penalty.shrinks,
        groups,
        reserved_columns=reserved_columns,
    )
    if dataset.schema.design is not None:
        dataset.schema.design.check_custom_contrasts()
    check_has_target(dataset.table.n_targets)
    check_design_width(dataset.schema, dataset.table.n_rows, n_matrices)
    return dataset


def read_groups(groups: Any, table: Any, dataset: Dataset) -> Groups:
    """`table` is the call's ``data``, or else its ``X``."""
    return factorize_groups(
        groups, dataset.table.n_rows, table, dataset.table.drop_missing, dataset.pandas_indexes
    )


def build_group_index(
    codes: NDArray[np.intp] | None, n_groups: int, dataset: Dataset, context: ExecutionContext
) -> GroupIndex:
    """The arguments are as in `GroupIndex`.

    If the groups are not contiguous, `dataset.table` is replaced by a table without chunked columns.
    """
    n_rows, drop_missing = dataset.table.n_rows, dataset.table.drop_missing
    if drop_missing and codes is not None and codes.max(initial=0) == n_groups:
        # No fit reads the rows that have no group, but an infinity in them still raises.
        dataset.check_values()
    group_index = GroupIndex(codes, n_groups, n_rows, context)
    if group_index.is_shuffled:
        table = dataset.table
        parts = list(map(_concatenate_chunks, table.parts))
        targets = list(map(_concatenate_chunks, table.targets))
        weights, offset = _concatenate_chunks(table.weights), _concatenate_chunks(table.offset)
        dataset.table = Table(n_rows, parts, targets, weights, offset, drop_missing)
    return group_index


def _concatenate_chunks(column: Any) -> Any:
    """Copying a column into one array costs far less than looking up the chunk of each scattered row."""
    return column.concatenate_chunks() if isinstance(column, ArrowColumn) and column.is_chunked else column


def build_result_fields(results: BatchResultBuffer, dataset: Dataset, spec: ModelSpec) -> dict[str, Any]:
    """Return the keyword arguments of GroupedFits or RollingFits.

    The caller must have checked for invalid values, so that OUT_OF_RANGE means overflow or underflow.
    """
    fields = results.fields
    if results.get_min_status_code() == OUT_OF_RANGE:
        fields["codes"][fields["codes"] == OUT_OF_RANGE] = STATUS_NOT_CONVERGED
        if np.isnan(fields["df_resid"]).all():
            raise ValueError(
                "the values of X, y or weights are too large or too small to square in float64; "
                "rescale them to within 1e-120 to 1e140"
            )
    if dataset.is_single_target or not spec.family.is_linear:
        for name in fields.keys() & {"estimates", "std_errors", "deviance", "r2"}:
            fields[name] = fields[name][..., 0]
    if dataset.table.weights is not None and spec.argument_names == NO_ARGUMENT_NAMES:
        spec = spec._replace(argument_names=ArgumentNames(unnamed=("weights",)))
    return fields | {
        "spec": spec,
        "schema": dataset.schema,
        "records": results.collect_records(),
        "names": dataset.schema.names,
        "target_names": dataset.schema.target_names,
    }
