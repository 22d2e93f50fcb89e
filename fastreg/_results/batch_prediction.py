"""Evaluation of a batch of fits on rows, each of which takes its own fit."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.categorical import CategoricalColumn
from fastreg._columns.category_codes import is_function_of
from fastreg._design.auxiliary_columns import check_indexes_equal
from fastreg._design.dataset import Dataset
from fastreg._design.encoder import encode_dataset
from fastreg._design.factors import Factor
from fastreg._design.group_labels import GroupKeyNames, Groups, factorize_groups
from fastreg._design.level_matching import match_levels
from fastreg._design.schema import Schema
from fastreg._engine.batch_predictor import find_lagged_rows, predict_batch
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec
from fastreg._results.prediction import (
    RESIDUAL_OUTPUTS,
    ResidualKind,
    UnseenPolicy,
    check_new_values,
    check_outcome_rounding,
)
from fastreg._results.stored_arguments import resolve_named_outcome, resolve_offset
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.formula_threads import FORMULA_THREADS
from fastreg._utils.validation import check_choice

# Returns the groups of that many new rows, or None if they are not available.
type GroupsReader = Callable[[int], Groups | None]
# Returns the index of each row's fit, or -1, from the rows and a function that reads their groups.
type FitFinder = Callable[[Dataset, GroupsReader, ExecutionContext], NDArray[Any]]


class NewRows(NamedTuple):
    """The arguments of `predict` or `residuals`."""

    X: Any
    groups: Any
    offset: Any
    unseen: UnseenPolicy
    threads: int | None
    y: Any = None
    weights: Any = None


class BatchPredictor(NamedTuple):
    """`records` are as in _engine/batch_predictor.pxd. `group_keys` is None if the fits had no groups."""

    spec: ModelSpec
    schema: Schema
    params: Floats
    deviance: Floats
    records: Floats
    group_keys: GroupKeyNames | None

    def compute_residuals(self, kind: ResidualKind, rows: NewRows, find_fits: FitFinder) -> Floats:
        check_choice(kind, "kind", RESIDUAL_OUTPUTS)
        if kind != "response" and self.spec.family.estimates_theta:
            raise ValueError(
                f"kind={kind!r} depends on theta, which differs between these groups; use kind='response', or the "
                "residuals of fastreg.glm for one group"
            )
        names, weights = self.spec.argument_names, rows.weights
        if kind == "response" and weights is not None:
            raise ValueError("kind='response' does not depend on weights; omit them, or pass kind='pearson'")
        if kind != "response" and weights is None and not self.spec.has_frequency_weights:
            if "weights" in names.unnamed:
                raise ValueError(
                    f"weights is None, but these fits were made with weights, on which kind={kind!r} depends; "
                    "pass the weight of each row, or the name of its column"
                )
            weights = names.weights
        y = resolve_named_outcome(self.spec, self.schema, rows.X, rows.y)
        return self.compute_output(RESIDUAL_OUTPUTS[kind], rows._replace(y=y, weights=weights), find_fits)

    def compute_output(self, output_kind: int, rows: NewRows, find_fits: FitFinder) -> Floats:
        if is_stream(rows.X, None, False):
            raise TypeError(
                "X is a stream, but batches of fits need their rows in memory; collect it into a table"
            )
        if rows.groups is not None and self.group_keys is None:
            raise TypeError("groups is given, but these fits were made without groups")
        context, read_row_groups = ExecutionContext(rows.threads), cache(lambda n: self._read_groups(rows, n))

        def read_codes(n_rows: int) -> NDArray[np.intp]:
            return _require_groups(read_row_groups(n_rows)).codes

        schema, offset = resolve_offset(self.spec, self.schema, rows.X, rows.offset)
        with FORMULA_THREADS.set(rows.threads):
            dataset = encode_dataset(
                schema, rows.X, rows.y, rows.weights, offset, rows.unseen,
                read_group_codes=None if self.group_keys is None else read_codes,
            )  # fmt: skip
        if hasattr(rows.groups, "iloc"):
            check_indexes_equal([*dataset.pandas_indexes, ("groups", rows.groups.index)])
        table, is_single_target = dataset.table, self.params.ndim == 2
        params, deviance = self.params, self.deviance
        if is_single_target:
            params, deviance = params[..., None], deviance[..., None]
        values, has_invalid_value = predict_batch(
            table, find_fits(dataset, read_row_groups, context), params, deviance, self.records, self.spec,
            output_kind, rows.unseen == "raise", context,
        )  # fmt: skip
        values = values[:, 0] if is_single_target else values
        if has_invalid_value:
            check_new_values(self.spec, self.schema, table)
        if table.targets:
            check_outcome_rounding(table, values)
        return values

    def _read_groups(self, rows: NewRows, n_rows: int) -> Groups | None:
        """None if the rows have no `groups`, and the fits have no names of columns for them."""
        groups, keys = rows.groups, self.group_keys
        if keys is None or (groups is None and not keys.are_columns):
            return None
        if groups is None and type(rows.X) is np.ndarray and rows.X.dtype.names is None:
            return None
        return factorize_groups(
            list(keys.names) if groups is None else groups,
            n_rows,
            rows.X,
            self.spec.drops_missing,
            (),
            keys.names,
        )


def _require_groups(groups: Groups | None) -> Groups:
    if groups is None:
        raise TypeError("groups is missing: pass the label of each row of X, or the name of its column")
    return groups


def list_labels(labels: NDArray[Any]) -> list[Any]:
    return CategoricalColumn(np.empty(0, np.int8), labels).list_levels()


def find_group_fits(
    fitted_labels: NDArray[Any], unseen_groups: str, dataset: Dataset, read_row_groups: GroupsReader,
    context: ExecutionContext,
) -> NDArray[np.intp]:  # fmt: skip
    """The index in `fitted_labels` of each row's label, or -1."""
    check_choice(unseen_groups, "unseen_groups", ("raise", "nan"))
    groups = _require_groups(read_row_groups(dataset.table.n_rows))
    labels, codes = groups.labels, groups.codes
    positions: NDArray[Any] = np.arange(len(labels))
    if labels.dtype != fitted_labels.dtype or labels.tolist() != fitted_labels.tolist():
        column = CategoricalColumn(np.arange(len(labels)), labels)
        factor = Factor(":".join(groups.keys.names), levels=tuple(list_labels(fitted_labels)))
        positions = match_levels(factor, column, lambda: None, "zero", 0)
    if unseen_groups == "raise" and (positions < 0).any():
        row = np.append(positions < 0, False)[codes].argmax()
        raise ValueError(
            f"row {row} is in the group {list_labels(labels)[codes[row]]!r}, which has no fit because the "
            "training data lacked it; pass unseen_groups='nan' to predict NaN for such rows"
        )
    return np.append(positions, np.intp(-1))[codes]


def find_window_fits(
    lag: int, n_fits: int, index: Any, group_codes: NDArray[Any] | None, dataset: Dataset,
    read_row_groups: GroupsReader, context: ExecutionContext,
) -> NDArray[np.intp]:  # fmt: skip
    """The window that ended `lag` rows before each row. Raises ValueError if the rows are not those of the fits.

    `group_codes` is None for one group, and is -1 in a row that is in no window.
    """
    if dataset.table.n_rows != n_fits:
        raise ValueError(
            f"X has {dataset.table.n_rows} rows, but there are {n_fits} windows; row i is predicted from the window "
            "at its own position, so pass the rows that were fitted, in their order"
        )
    if index is not None:
        check_indexes_equal([("the fitted rows", index), *dataset.pandas_indexes[:1]])
    if group_codes is None:
        return find_lagged_rows(GroupIndex(None, 1, n_fits, context), lag)
    n_groups, has_group = int(group_codes.max(initial=-1)) + 1, group_codes >= 0
    codes = np.where(has_group, group_codes, np.int32(n_groups)).astype(np.int32, copy=False)
    groups = read_row_groups(n_fits)
    if groups is not None and not is_function_of(
        groups.codes.astype(np.int32), codes, n_groups + 1, has_group
    ):
        raise ValueError(
            "the groups of the rows of X differ from those that were fitted; pass the fitted rows, in their order"
        )
    return find_lagged_rows(GroupIndex(codes, n_groups, n_fits, context), lag)
