"""The steps shared by fitting and prediction: reading an unnamed X, and assembling the dataset."""

from typing import Any

from fastreg._columns.arrays import as_numeric_array, is_numeric_ndarray
from fastreg._columns.sparse import is_sparse, read_sparse
from fastreg._design.auxiliary_columns import AuxiliaryColumns
from fastreg._design.dataset import Dataset
from fastreg._design.key_columns import NO_KEYS, encode_keys
lazy from fastreg._design.class_outcome import encode_classes
lazy from fastreg._design.schema import Schema


def read_matrix(X: Any) -> tuple[Any, int, int]:
    """Read an X without column names as one table part; return it with its row and column counts."""
    if not is_numeric_ndarray(X):
        if is_sparse(X):
            part = read_sparse(X, "X")
            return part, X.shape[0], part.width
        X = as_numeric_array(X, "X")
    return X, len(X), 1 if X.ndim == 1 else X.shape[1]


def assemble_dataset(
    schema: Schema, parts: list[Any], auxiliary: AuxiliaryColumns, intercept: bool, first_row: int = 0
) -> Dataset:
    """Build the dataset of `parts` and `auxiliary`, numbering the labels of keys that occur in kept rows."""
    if auxiliary.labels is not None:
        schema = encode_classes(schema, parts, auxiliary, first_row)
    dataset = Dataset(
        auxiliary.build_table(parts), schema, intercept, auxiliary.is_single_target, auxiliary.pandas_indexes
    )
    dataset.first_row = first_row
    if auxiliary.keys is not NO_KEYS:
        kept_mask = (
            dataset.table.compute_active_mask()
            if auxiliary.drop_missing or auxiliary.weights is not None
            else None
        )
        advice = "fill it in, or leave such rows out with missing='drop'"
        dataset.keys = keys = encode_keys(auxiliary.keys, kept_mask, advice, first_row)
        if keys.clusters:
            dataset.clusters, dataset.n_clusters = keys.clusters[0].codes, keys.clusters[0].n_levels
    return dataset
