"""Packing converts every dtype and layout to the same float64 values as NumPy."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastreg._engine.arrow_import import borrow_columns
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.table import Table
from tests.simd.support import run_pass

DTYPES = [
    "f8",
    "f4",
    "f2",
    "g",
    "?",
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    ">f8",
    ">f4",
    ">i2",
    ">u8",
]
SHAPES = [(1, 1), (7, 2), (8, 3), (9, 5), (33, 17), (300, 4), (17, 129), (9, 257)]


def copy_misaligned(X):
    copy = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), offset=1)
    copy[...] = X
    return copy


LAYOUTS = {
    "C": lambda X: X,
    "Fortran": np.asfortranarray,
    "every other row": lambda X: np.repeat(X, 2, axis=0)[::2],
    "every other column": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1, ::-1],
    "one row repeated": lambda X: np.broadcast_to(X[0], X.shape),
    "misaligned": copy_misaligned,
}


def draw_values(dtype, shape):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), endpoint=True).astype(
            dtype
        )
    normal = rng.standard_normal(shape)
    return normal > 0 if dtype.kind == "b" else normal.astype(dtype)


def pack_rows(part, n_rows):
    return Table(n_rows, [part]).read_dense_rows(0, n_rows)[:, :-2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_converts_exactly(dtype):
    for shape in SHAPES:
        for name, layout in LAYOUTS.items():
            X = layout(draw_values(dtype, shape))
            assert np.array_equal(pack_rows(X, len(X)), X.astype(float)), (name, shape)


def test_every_float16_value_converts_exactly():
    X = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 4)
    with np.errstate(invalid="ignore"):
        assert_array_equal(pack_rows(X, len(X)), X.astype(float))


@pytest.mark.parametrize("order", "CF")
def test_masked_entries_become_nan(order):
    X = np.ma.masked_less(np.asarray(draw_values("i2", (41, 5)), order=order), 0)
    assert_array_equal(pack_rows(X, 41), X.astype(float).filled(np.nan))


@pytest.mark.parametrize("dtype", [code for code in DTYPES if code[0] in "fiu"])
@pytest.mark.parametrize("missing_fraction", [0, 0.02, 0.5, 1])
def test_arrow_chunks_may_start_at_any_bit_and_end_anywhere_in_a_tile(dtype, missing_fraction):
    arrow = pytest.importorskip("pyarrow")
    x, missing = draw_values(dtype, 600), np.random.default_rng(1).random(600) < missing_fraction
    full_array, boundaries = arrow.array(x, mask=missing), [0, 1, 1, 10, 255, 257, 600]
    expected = np.where(missing, np.nan, x.astype(float))
    for chunks, rows in [
        ([full_array[start:stop] for start, stop in pairwise(boundaries)], slice(None)),
        ([full_array[3:]], slice(3, None)),
        ([], slice(0)),
    ]:
        (make_column,) = borrow_columns(arrow.chunked_array(chunks, full_array.type))
        assert_array_equal(pack_rows(make_column, len(make_column))[:, 0], expected[rows])
        assert_array_equal(
            np.ma.filled(make_column.concatenate_chunks().astype(float), np.nan), expected[rows]
        )


def test_only_numeric_columns_are_borrowed_from_a_table_with_unaligned_chunks():
    arrow = pytest.importorskip("pyarrow")
    x = arrow.chunked_array([[1, None], [3, 4, 5]])
    others = [arrow.array(list("abcab")).dictionary_encode(), x.cast("timestamp[s]"), x.cast("bool")]
    others.append(arrow.ExtensionArray.from_storage(arrow.bool8(), arrow.array([0, 1, 1, 0, 1], "int8")))
    table = arrow.table([x, arrow.chunked_array([[0.5], [1.5, 2.5, None], [4.5]]), *others], list("uvwxyz"))
    table = table.cast(table.schema.set(0, table.field(0).with_metadata({"unit": "m", "source": ""})))
    first, second, *non_numeric = borrow_columns(table[1:])
    assert non_numeric == [None] * 4
    assert_array_equal(pack_rows(first, 4)[:, 0], [np.nan, 3, 4, 5])
    assert_array_equal(pack_rows(second, 4)[:, 0], [1.5, 2.5, np.nan, 4.5])


def test_an_arrow_column_holds_its_buffers_and_then_frees_them():
    arrow = pytest.importorskip("pyarrow")
    initial_bytes = arrow.total_allocated_bytes()
    view = borrow_columns(arrow.table({"x": list(range(1000)), "text": ["a"] * 1000}))[0].concatenate_chunks()
    assert arrow.total_allocated_bytes() >= initial_bytes + 8000
    assert_array_equal(view, np.arange(1000))
    del view
    assert arrow.total_allocated_bytes() <= initial_bytes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_wide_integers_are_shifted_before_they_are_rounded(dtype, order):
    small = np.random.default_rng(0).integers(0, 100, (37, 3))
    X = np.asarray(small + 2**62, dtype, order=order)
    actual = run_pass(Table(37, [X]), ReductionKind.MOMENTS, 4, shift=np.r_[0, [2.0**62] * 3])
    assert_array_equal(actual.matrix[1:, 1:], small.T @ small)
