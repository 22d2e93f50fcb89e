"""pandas, Polars, PyArrow and dicts give the same columns, without copying."""

import datetime as dt
import sys
import tracemalloc
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastreg as fr
from fastreg._columns.column_reader import read_column
from fastreg._columns.frame_adapters import as_frame
from fastreg._design.dataset_builder import build_dataset
from tests.support.datasets import (
    LIBRARIES,
    get_dense_rows,
    get_dense_X,
    get_dense_y,
    make_housing_data,
    make_table,
)

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
HOUSING_DATA = make_housing_data()
parametrize_library = pytest.mark.parametrize("library", LIBRARIES)


def make_single_column_table(column):
    if isinstance(column, pl.Series):
        return pl.DataFrame({"v": column})
    return (
        pa.table({"v": column})
        if isinstance(column, pa.Array | pa.ChunkedArray)
        else pd.DataFrame({"v": column})
    )


@parametrize_library
def test_mixed_dtypes_give_the_expected_columns(library):
    table = make_table(library, HOUSING_DATA)
    dataset = build_dataset(
        ["area", "city", "garden", "rooms"], "price", table, weights="age", offset="rooms"
    )
    assert dataset.schema.names == ("area", "city[T.Oslo]", "city[T.Århus]", "garden", "rooms")
    assert dataset.is_single_target and dataset.schema.target_names == ("price",)
    other_columns = [HOUSING_DATA[name] for name in ("garden", "rooms", "price", "age", "rooms")]
    expected = np.column_stack(
        [
            HOUSING_DATA["area"],
            HOUSING_DATA["city"] == "Oslo",
            HOUSING_DATA["city"] == "Århus",
            *other_columns,
        ]
    )
    assert_array_equal(get_dense_rows(dataset), expected)


@parametrize_library
@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "i2")])
def test_numeric_columns_are_not_copied_or_converted(library, dtypes):
    table = make_table(
        library, {"a": HOUSING_DATA["area"].astype(dtypes[0]), "b": HOUSING_DATA["age"].astype(dtypes[1])}
    )
    parts = build_dataset(table, None).table.parts
    for name, dtype in zip("ab", dtypes, strict=True):
        assert any(np.shares_memory(part, np.asarray(table[name])) and part.dtype == dtype for part in parts)


def test_reordered_pandas_block_keeps_names_and_columns_together():
    block = np.arange(12.0).reshape(3, 4)
    frame = pd.DataFrame(block, columns=list("abcd"))
    assert_array_equal(get_dense_X(build_dataset(frame[["d", "a", "c"]], None)), block[:, [3, 0, 2]])
    frame.columns = list("wxyz")
    assert build_dataset(frame, None).schema.names == tuple("wxyz")


@pytest.mark.parametrize(
    "column",
    [pd.array([1, None, 0, 1], dtype=dtype) for dtype in ("Int8", "Float32", "boolean", "int64[pyarrow]")]
    + [
        pl.Series([1, None, 0, 1]).cast(dtype)
        for dtype in (pl.UInt8, pl.Float32, pl.Boolean, pl.Int128, pl.Decimal(9, 2))
    ]
    + [
        pa.array([9, 1, None, 0, 1]).cast(arrow_type)[1:]
        for arrow_type in (pa.int16(), pa.float64(), pa.bool_(), pa.decimal128(25, 2))
    ]
    + [
        pd.Series([1, pd.NA, False, Decimal(1)], dtype=object),
        pd.arrays.SparseArray([1, np.nan, 0, 1], fill_value=0),
        pa.chunked_array([[1], [], [None, 0], [1]], pa.int32()),
        pl.concat([pl.Series([1.0, np.nan]), pl.Series([0.0, 1.0])], rechunk=False),
    ],
    ids=lambda column: str(getattr(column, "dtype", None) or column.type),
)
def test_nullable_and_chunked_numbers(column):
    expected = [[1], [np.nan], [0], [1]]
    assert_array_equal(get_dense_X(build_dataset(make_single_column_table(column), None)), expected)
    assert_array_equal(get_dense_X(build_dataset(column, None)), expected)
    assert_array_equal(get_dense_y(build_dataset(np.ones(4), column)), expected)


def test_long_nullable_polars_column():
    values = np.arange(70_000.0)
    values[[5, 12, 69_999]] = np.nan
    assert_array_equal(
        get_dense_X(build_dataset(pl.Series(values, nan_to_null=True)[11:], None))[:, 0], values[11:]
    )


STRINGS = ["m", None, "z", "a", "m"]


@pytest.mark.parametrize(
    "column",
    [pd.Series(STRINGS, dtype=dtype) for dtype in (object, "string[python]", "string[pyarrow]", "category")]
    + [pl.Series(STRINGS, dtype=dtype) for dtype in (pl.String, pl.Categorical)]
    + [pa.array(STRINGS, arrow_type) for arrow_type in (pa.string(), pa.large_string(), pa.string_view())]
    + [
        pd.Series(["m", np.nan, "z", "a", "m"], dtype=object),
        pa.chunked_array([STRINGS[:2], STRINGS[2:]]),
        pa.chunked_array(
            [pa.array(STRINGS[:3]).dictionary_encode(), pa.array(STRINGS[3:]).dictionary_encode()]
        ),
        pa.array(STRINGS).dictionary_encode(null_encoding="encode"),
    ],
    ids=lambda column: str(getattr(column, "dtype", None) or column.type),
)
def test_text_is_sorted_as_python_sorts_it(column):
    dataset = build_dataset(make_single_column_table(column), None)
    assert dataset.schema.names == ("v[T.m]", "v[T.z]")
    assert_array_equal(get_dense_X(dataset), [[1, 0], [np.nan, 0], [0, 1], [0, 0], [1, 0]])


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(STRINGS, ["unused", "z", "m", "a"]),
        pl.Series(STRINGS, dtype=pl.Enum(["unused", "z", "m", "a"])),
        pa.DictionaryArray.from_arrays([2, None, 1, 3, 2], ["unused", "z", "m", "a"], ordered=True),
    ],
    ids=["pandas", "polars", "pyarrow"],
)
def test_reference_is_the_first_level_of_the_dtype_that_occurs(column):
    dataset = build_dataset(make_single_column_table(column), None)
    assert dataset.schema.names == ("v[T.m]", "v[T.a]")
    assert_array_equal(get_dense_X(dataset), [[1, 0], [np.nan, 0], [0, 0], [0, 1], [1, 0]])


@parametrize_library
def test_an_empty_string_is_a_level_and_a_null_is_not(library):
    dataset = build_dataset(make_table(library, {"g": [None, "", "a"]}), None)
    assert dataset.schema.levels == {"g": ("", "a")}
    assert_array_equal(get_dense_X(dataset), [[np.nan], [0], [1]])


@parametrize_library
def test_levels_come_from_kept_rows_only(library):
    table = make_table(library, {"g": list("abcdec"), "x": [1, None, 3, 4, 5, 6], "w": [0, 1, 1, 1, 1, 1]})
    dataset = build_dataset(["g", "x"], [1, 2, 3, 4, np.nan, 6], table, weights="w", missing="drop")
    assert dataset.schema.names == ("g[T.d]", "x")
    assert_array_equal(dataset.table.compute_active_mask(), [False, False, True, True, False, True])


def test_a_rare_level_in_the_last_rows_is_found():
    strings = np.full(200_000, "common", object)
    strings[[-2, -1]] = "rare", "deleted"
    weights = np.arange(len(strings))[::-1]
    assert build_dataset({"g": strings}, None, weights=weights).schema.levels == {"g": ("common", "rare")}


def test_no_intercept_or_all_levels_keeps_the_reference_column():
    table = {"a": list("xyxy"), "b": list("ppqq")}
    assert build_dataset(table, None, intercept=False).schema.names == ("a[x]", "a[y]", "b[T.q]")
    assert build_dataset(table, None, all_levels=True).schema.names == ("a[x]", "a[y]", "b[p]", "b[q]")


def test_records_and_wrapped_tables_give_the_same_columns():
    columns = {"a": [1.0, 2.0], "g": ["u", "v"]}
    containers = [
        np.array([(1, "u"), (2, "v")], [("a", "f4"), ("g", "U1")]),
        [{"a": 1, "g": "u"}, {"g": "v", "a": 2}],
        pa.record_batch(columns),
        pytest.importorskip("narwhals").from_native(pl.DataFrame(columns)),
    ]
    for container in containers:
        dataset = build_dataset(container, None)
        assert dataset.schema.names == ("a", "g[T.v]")
        assert_array_equal(get_dense_X(dataset), [[1, 0], [2, 1]])


def test_names_of_series_and_of_numbered_columns():
    assert build_dataset(pd.Series([1, 2], name="area"), pl.Series("price", [3, 4])).schema.target_names == (
        "price",
    )
    assert build_dataset(pd.Series([1, 2], name="area"), None).schema.names == ("area",)
    assert build_dataset(pd.Series([1, 2]), None).schema.names == ("x0",)
    assert build_dataset([2, 0], None, pd.DataFrame(np.eye(3))).schema.names == ("2", "0")


def test_an_outcome_may_be_a_category_of_numbers():
    outcome = pd.Series([5, None, 3], dtype=pd.CategoricalDtype([5, 3]))
    assert_array_equal(get_dense_y(build_dataset(np.ones(3), outcome)), [[5], [np.nan], [3]])


@parametrize_library
def test_several_named_outcomes(library):
    outcomes = make_table(library, {"price": HOUSING_DATA["price"], "age": HOUSING_DATA["age"]})
    for dataset in (
        build_dataset(HOUSING_DATA["area"], outcomes),
        build_dataset(["area"], ["price", "age"], make_table(library, HOUSING_DATA)),
    ):
        assert not dataset.is_single_target and dataset.schema.target_names == ("price", "age")
        assert_array_equal(get_dense_y(dataset), np.c_[HOUSING_DATA["price"], HOUSING_DATA["age"]])


@parametrize_library
@pytest.mark.parametrize(
    "value", [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC), dt.timedelta(1), {"k": 1}]
)
def test_unsupported_columns_are_rejected_by_name_only_when_used(library, value):
    table = make_table(library, {"x": [1.0, 2.0], "odd": [value, value]})
    with pytest.raises(TypeError, match="X column 'odd'"):
        build_dataset(table, None)
    assert build_dataset(["x"], None, table).table.width == 1


@pytest.mark.parametrize("values", [[1.5, 2.5, "n/a"], ["a", "b", 3]])
def test_text_among_numbers_is_rejected_with_its_row(values):
    with pytest.raises(TypeError, match=r"'v'.*row 2"):
        build_dataset(pd.DataFrame({"v": values}), None)


@pytest.mark.parametrize("code", [2, -2])
def test_codes_out_of_range_are_rejected(code):
    arrow = pa.DictionaryArray.from_arrays([code], ["a", "b"], safe=False)
    for column in (
        pd.Categorical.from_codes([0, 1, code], ["a", "b"], validate=False),
        pa.chunked_array([pa.DictionaryArray.from_arrays([0, 1], ["a", "b"]), arrow]),
    ):
        with pytest.raises(ValueError, match=f"'v' is corrupt: row 2 has the code {code}"):
            build_dataset(make_single_column_table(column), None)


def test_repeated_names_are_rejected_only_when_used():
    frame = pd.DataFrame(np.eye(3), columns=["a", "b", "a"])
    for arguments in [(frame, None), (["a"], "b", frame), (["b", "b"], None, frame)]:
        with pytest.raises(ValueError, match="more than one column named"):
            build_dataset(*arguments)
    assert build_dataset(["b"], None, frame).schema.names == ("b",)


@pytest.mark.parametrize("argument", ["y", "weights", "offset", "clusters"])
def test_pandas_indexes_must_agree(argument):
    frame = pd.DataFrame({"a": [1.0, 2, 3]})
    shuffled = frame["a"][::-1]
    for X in (frame, frame["a"], {"a": frame["a"]}):
        with pytest.raises(ValueError, match=f"index of {argument} differs"):
            build_dataset(X, **{"y": None, argument: shuffled})
    assert build_dataset(frame, **{"y": None, argument: shuffled.sort_index()}).table.n_rows == 3


def test_mismatches_in_a_table_are_named():
    with pytest.raises(ValueError, match="data has no column 'aera'; did you mean 'area'"):
        build_dataset(["aera"], "price", HOUSING_DATA)
    with pytest.raises(ValueError, match="column 'b' has 1 rows, but 'a' has 2"):
        build_dataset({"a": [1, 2], "b": [1]}, None)
    with pytest.raises(TypeError, match="outcome 'city' holds text"):
        build_dataset(["area"], "city", HOUSING_DATA)
    with pytest.raises(TypeError, match="needs the table as data="):
        build_dataset(HOUSING_DATA, "price")
    with pytest.raises(TypeError, match="collect it"):
        build_dataset(pl.LazyFrame({"a": [1]}), None)


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_nulls_and_chunks_are_not_copied(library):
    arrow, rng, row_count = pytest.importorskip("pyarrow"), np.random.default_rng(0), 300_000
    columns = {
        f"x{j}": arrow.array(rng.standard_normal(row_count), mask=rng.random(row_count) < 0.01)
        for j in range(10)
    }
    table, y = (
        arrow.Table.from_batches(arrow.table(columns).to_batches(70_001)),
        rng.standard_normal(row_count),
    )
    expected = fr.ols(np.column_stack(list(columns.values())), y, missing="drop").params
    if library == "polars":
        table = pytest.importorskip("polars").from_arrow(table, rechunk=False)
    tracemalloc.start()
    try:
        actual = fr.ols(table, y, missing="drop", threads=1).params
        assert tracemalloc.get_traced_memory()[1] < 5 * row_count
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("n_rows", [30, 3000])
@pytest.mark.parametrize("dtype", ["String", "Categorical"])
def test_short_and_long_polars_text_gives_the_mean_of_each_label(n_rows, dtype):
    polars, y = pytest.importorskip("polars"), np.arange(n_rows) ** 0.5
    labels = polars.Series(["b", None, "a"] * (n_rows // 3), dtype=getattr(polars, dtype))
    fit = fr.ols(polars.DataFrame({"s": labels}), y, intercept=False, missing="drop")
    np.testing.assert_allclose(fit.params, [y[2::3].mean(), y[::3].mean()])


def test_the_codes_of_a_dictionary_may_be_unaligned():
    arrow, y = pytest.importorskip("pyarrow"), np.arange(30) ** 0.5
    stored = arrow.py_buffer(b" " + (np.arange(30, dtype=np.int32) % 2).tobytes())[1:]
    codes = arrow.Array.from_buffers(arrow.int32(), 30, [None, stored])
    fit = fr.ols(arrow.table({"s": arrow.DictionaryArray.from_arrays(codes, ["a", "b"])}), y, intercept=False)
    np.testing.assert_allclose(fit.params, [y[::2].mean(), y[1::2].mean()])


def measure_peak_bytes(function):
    """The result of `function`, and the peak of the memory that NumPy and Python allocated for it."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["matrix", "separate", "Float64", "Int64", "Float64 NA", "Int64 NA"])
def test_a_large_pandas_frame_is_not_copied(layout):
    rng, row_count = np.random.default_rng(0), 300_000
    X, y = rng.integers(100, size=(row_count, 8)).astype(float), rng.standard_normal(row_count)
    if layout.endswith("NA"):
        X[rng.random(X.shape) < 0.01] = np.nan
    frame = matrix_frame = pd.DataFrame(X)
    if layout == "separate":
        frame = pd.DataFrame({j: X[:, j].copy() for j in range(8)}, copy=False)
    elif layout != "matrix":
        frame = frame.astype(layout.split()[0])
    complete = ~np.isnan(X).any(axis=1)
    expected = np.linalg.lstsq(np.c_[np.ones(row_count), X][complete], y[complete])[0]
    # The first iteration follows a matrix with the same column names, which is a separate code path.
    fr.ols(matrix_frame, y, missing="drop", threads=1)
    for _ in range(2):
        fit, peak_bytes = measure_peak_bytes(lambda: fr.ols(frame, y, missing="drop", threads=1))
        assert peak_bytes < 5 * row_count
        np.testing.assert_allclose(fit.params, expected, rtol=1e-8)
    arrow_bytes = pa.total_allocated_bytes()
    dataset = build_dataset(frame, None)
    assert pa.total_allocated_bytes() - arrow_bytes < 2 * row_count and dataset.table.width == 8


@pytest.mark.parametrize("dtype", ["Int8", "UInt64", "Float32", "boolean"])
@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_a_strided_nullable_column_keeps_its_dtype(dtype, has_pyarrow, monkeypatch):
    column = pd.array([1, 1, None, 1, 0, None], dtype=dtype)[::2]
    if not has_pyarrow:
        monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert read_column(column, "X").dtype == dtype.lower().removesuffix("ean")
    assert_array_equal(get_dense_X(build_dataset(column, None)), [[1], [np.nan], [0]])


@pytest.mark.parametrize("row_count", [1, 3])
@pytest.mark.parametrize("extra_columns", [{}, {"text": "a"}])
def test_a_small_mixed_frame_keeps_each_dtype_and_value(row_count, extra_columns):
    values = {"f8": 0.1, "f4": 0.1, "f2": 0.1, "?": True, "i1": -7, "u4": 2**32 - 1, "i8": -(2**53) - 1}
    values |= {"u8": 2**64 - 1, "q": 12}
    expected = {
        f"{code} {j}": np.full(row_count, value, code) for j in range(2) for code, value in values.items()
    }
    frame = pd.DataFrame(extra_columns | expected)
    build_dataset(pd.DataFrame(np.ones(frame.shape), columns=frame.columns), None)
    for _ in range(2):
        columns = as_frame(frame, "X").read_columns(tuple(reversed(expected)))
        for column, expected_column in zip(columns, reversed(expected.values()), strict=True):
            assert_array_equal(column, expected_column, strict=True)


def test_a_frame_that_is_modified_between_fits_is_read_again():
    frame = pd.DataFrame(np.eye(2), columns=["a", "b"])
    assert_array_equal(get_dense_X(build_dataset(frame, None)), np.eye(2))
    frame["b"] = pd.Categorical([7, 5])
    assert build_dataset(frame, None).schema.names == ("a", "b[T.7]")
    assert build_dataset(frame[["b"]], None).schema.names == ("b[T.7]",)


@pytest.mark.parametrize("keys", [[1, 0], [1, True], [len, None], [("a", "b"), ("a", "")], [0.5, np.nan]])
def test_pandas_column_keys_may_have_any_type(keys):
    frame = pd.DataFrame({"a": [1.5, 2.5], "b": [3, 4]}).set_axis(pd.Index(keys), axis=1)
    assert_array_equal(get_dense_X(build_dataset(frame, None)), [[1.5, 3], [2.5, 4]])
