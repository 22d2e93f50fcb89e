"""Conversion and validation of arrays, nested lists and auxiliary columns."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastreg._design.dataset_builder import build_dataset
from tests.support.datasets import get_dense_rows, get_dense_X, get_dense_y

X = np.arange(12.0).reshape(4, 3) ** 2
y = np.array([1.0, 0, 2, 5])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.asfortranarray, np.matrix, np.ma.array, list, lambda a: np.ma.array(np.matrix(a))]
    + [lambda a, dtype=dtype: a.astype(dtype) for dtype in (object, ">f4", "u1", "f2", "g")],
)
def test_every_matrix_type_gives_the_same_columns(convert):
    dataset = build_dataset(convert(X), y.tolist())
    assert_array_equal(get_dense_X(dataset), X)
    assert dataset.schema.names == ("x0", "x1", "x2")


def test_arrays_are_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", X)
    for array in (X, X[::-1, ::2], np.load(tmp_path / "X.npy", mmap_mode="r")):
        assert np.shares_memory(build_dataset(array, y, weights=y).table.parts[0], array)


def test_objects_are_numbers_or_missing():
    dataset = build_dataset([[Decimal("1.5"), None], [Fraction(1, 4), True], [2**70, np.float32(2)]], y[:3])
    assert_array_equal(get_dense_X(dataset), [[1.5, np.nan], [0.25, 1], [2.0**70, 2]])


def test_masks_are_preserved_in_object_arrays_and_in_lists_of_rows():
    masked = np.ma.masked_equal(X, 16)
    for convert in (masked.astype(object), list(masked)):
        assert_array_equal(get_dense_X(build_dataset(convert, y)), masked.filled(np.nan))


def test_outcome_shape_determines_the_targets():
    assert build_dataset(X, y).is_single_target and not build_dataset(X, y[:, None]).is_single_target
    multi_target = build_dataset(y, X)
    assert multi_target.schema.target_names == ("y0", "y1", "y2") and multi_target.table.width == 1
    assert_array_equal(get_dense_y(multi_target), X)
    assert build_dataset(X, None).table.n_targets == 0


def test_empty_input_builds_an_empty_dataset():
    assert build_dataset(X[:0], y[:0]).table.n_rows == 0
    assert build_dataset(X[:, :0], y).schema.names == ()


@pytest.mark.parametrize("offset", [2, 2.0, np.float32(2), np.array(2), [2] * 4, np.full((4, 1), 2)])
def test_offset_is_a_scalar_or_a_column(offset):
    assert_array_equal(
        get_dense_rows(build_dataset(X, y, weights=y, offset=offset))[:, -2:], np.c_[y, [2] * 4]
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": None}, TypeError, "X must be an array or a table, not NoneType"),
        ({"X": iter(X)}, TypeError, "X must be an array"),
        ({"X": X + 1j}, TypeError, "X must hold real numbers, not complex"),
        ({"X": X.astype(str)}, TypeError, "stored as text"),
        ({"X": X.astype("M8[D]")}, TypeError, "datetime64"),
        ({"X": [[1, 2], [3, "4"], [5, 6], [7, 8]]}, TypeError, "row 1, column 1 holds '4'"),
        ({"X": [[1, 2], [3], [5, 6], [7, 8]]}, ValueError, "same number of values"),
        ({"X": [10**400] * 4}, ValueError, "too large"),
        ({"X": X[:, :, None]}, ValueError, r"shape is \(4, 3, 1\)"),
        ({"X": "y ~ x"}, TypeError, "data="),
        ({"y": y[:3]}, ValueError, "y has 3 rows, but X has 4"),
        ({"y": X[:, :0]}, ValueError, "y has no columns"),
        ({"y": ["a", "b", "a", "b"]}, TypeError, "y must hold real numbers"),
        ({"y": "price"}, TypeError, "data="),
        ({"weights": y[:3]}, ValueError, "weights has 3 rows"),
        ({"weights": X}, ValueError, "weights must be one column"),
        ({"weights": 2.0}, TypeError, "weights must be an array"),
        ({"offset": list("abcd")}, TypeError, "offset must hold real numbers"),
        ({"clusters": [1, 2]}, ValueError, "clusters has 2 rows"),
        ({"clusters": {}}, ValueError, "clusters has no columns"),
        ({"missing": "omit"}, ValueError, "'raise' or 'drop'"),
        ({"data": X}, TypeError, "data must be a table"),
        ({"data": {"a": y}}, TypeError, "formula or a list of column names"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(arguments, error, message):
    with pytest.raises(error, match=message):
        build_dataset(**{"X": X, "y": y} | arguments)
