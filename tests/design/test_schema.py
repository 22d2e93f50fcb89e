"""New rows are matched to a schema by column name and level value, and the schemas of chunks merge."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastreg._design.dataset_builder import build_dataset
from fastreg._design.encoder import encode_dataset
from fastreg._design.row_encoder import make_row_encoder
from tests.support.datasets import (
    LIBRARIES,
    get_dense_rows,
    get_dense_X,
    get_dense_y,
    make_housing_data,
    make_table,
)

pd = pytest.importorskip("pandas")
HOUSING_DATA = make_housing_data()


def build_schema(X):
    if isinstance(X, str):
        pytest.importorskip("formulaic")
    return build_dataset(X, "price", HOUSING_DATA).schema


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_matched_by_name_and_levels_by_value(library):
    new_rows = make_table(
        library, {"extra": ["?", "!"], "city": ["Århus", "Lima"], "area": [1, 2], "w": [3, 4]}
    )
    dataset = encode_dataset(build_schema(["area", "city"]), new_rows, "area", "w", 5)
    assert_array_equal(get_dense_rows(dataset), [[1, 0, 1, 1, 3, 5], [2, 0, 0, 2, 4, 5]])


def test_unseen_levels_raise_or_have_no_effect():
    schema = build_schema("city * kind")
    new_rows = {"city": ["Oslo", "Quito"], "kind": ["hut", "hut"]}
    with pytest.raises(ValueError, match="'city' holds 'Quito' in row 101"):
        encode_dataset(schema, new_rows, first_row=100)
    assert [
        schema.names[j]
        for j in np.flatnonzero(get_dense_X(encode_dataset(schema, new_rows, unseen="zero"))[1])
    ] == ["kind[T.hut]"]
    assert encode_dataset(schema, new_rows, weights=[1, 0]).table.n_rows == 2
    with pytest.raises(ValueError, match="'raise' or 'zero'"):
        encode_dataset(schema, new_rows, unseen="ignore")


def test_unused_categories_of_new_rows_are_not_unseen():
    new_rows = pd.DataFrame({"city": pd.Categorical(["Oslo"], ["Quito", "Oslo"])})
    assert_array_equal(get_dense_X(encode_dataset(build_schema(["city"]), new_rows)), [[1, 0]])


def test_numeric_levels_match_across_dtypes():
    assert_array_equal(
        get_dense_X(encode_dataset(build_schema("C(rooms)"), {"rooms": [3.0, 1.0]})), [[0, 1], [0, 0]]
    )


def test_every_single_row_input_type_is_encoded():
    schema = build_schema(["area", "age"])
    inputs = [
        [1, 2],
        np.array([1.0, 2]),
        [[1, 2]],
        {"age": 2, "area": 1, "tags": [7, 8, 9]},
        pd.Series([1, 2]),
    ]
    swapped = pd.DataFrame({"age": [2], "area": [1]})
    inputs += [next(swapped.itertuples()), list(swapped.itertuples()), swapped.to_records()[0]]
    for new_rows in [*inputs, pd.Series({"age": 2, "city": "Oslo", "area": 1}), [{"age": 2, "area": 1}]]:
        assert_array_equal(get_dense_X(encode_dataset(schema, new_rows)), [[1, 2]])


def test_every_single_column_input_type_is_encoded():
    for new_rows in ([1, 2], pd.Series([1, 2]), pd.Series([1, 2], ["a", "b"], name="area")):
        assert_array_equal(get_dense_X(encode_dataset(build_schema(["area"]), new_rows)), [[1], [2]])
    assert_array_equal(
        get_dense_X(encode_dataset(build_schema(["city"]), ["Oslo", "Lima"])), [[1, 0], [0, 0]]
    )
    assert_array_equal(
        get_dense_X(encode_dataset(build_schema(["area", "city"]), {"area": [1, 2], "city": "Oslo"})),
        [[1, 1, 0], [2, 1, 0]],
    )


def test_a_fit_of_an_array_takes_a_table_by_position_or_by_its_own_names():
    schema = build_dataset(np.eye(2), None).schema
    for new_rows in (
        pd.DataFrame({"b": [1], "a": [2]}),
        pd.DataFrame({"x1": [2], "x0": [1]}),
        {"x1": 2, "x0": 1},
    ):
        assert_array_equal(get_dense_X(encode_dataset(schema, new_rows)), [[1, 2]])


def test_outcomes_are_matched_by_name():
    schema = build_dataset(["area"], ["price", "age"], HOUSING_DATA).schema
    assert_array_equal(
        get_dense_y(encode_dataset(schema, [0], pd.DataFrame({"age": [2], "price": [1]}))), [[1, 2]]
    )
    with pytest.raises(ValueError, match="y has 1 columns, but the fit has 2"):
        encode_dataset(schema, [0], [1])


@pytest.mark.parametrize(
    ("X", "new_rows", "error", "message"),
    [
        (["area", "age"], {"area": 1}, ValueError, "no column 'age'"),
        (["area", "age"], pd.Series({"area": 1, "rooms": 2}), ValueError, "no column 'age'"),
        (["area"], pd.Series([1], name="age"), ValueError, "no column 'area'"),
        (["area", "age"], np.ones((2, 3)), ValueError, "3 columns, but the fit has 2"),
        (["area", "age"], [1, 2, 3], ValueError, "3 columns, but the fit has 2"),
        (["area", "age"], {"area": "1", "age": 2}, TypeError, "'area' holds text"),
        (["area", "city"], np.ones((1, 3)), TypeError, "table or a dict"),
        ("log(area)", np.ones((1, 1)), TypeError, "table or a dict"),
        ("bs(area, df=4)", {"area": 1e6}, ValueError, "bs"),
    ],
)
def test_rows_that_do_not_match_are_rejected(X, new_rows, error, message):
    with pytest.raises(error, match=message):
        encode_dataset(build_schema(X), new_rows)


@pytest.mark.parametrize(
    "X",
    [
        ["area", "rooms", "garden"],
        ["city", "area", "kind"],
        "0 + C(rooms) + C(city, contr.treatment('Oslo'))",
        "area * city * kind + 2:age:rooms",
        "log(area) + I(-age**2 / 3 + 1) + scale(rooms):city + center(np.sqrt(age))",
    ],
)
def test_the_fast_path_for_one_row_agrees_with_the_general_one(X):
    schema = build_schema(X)
    for i in range(12):
        row = {name: column[i] if i % 2 else column[i].item() for name, column in HOUSING_DATA.items()}
        assert_allclose(
            [make_row_encoder(schema)(row, "raise")], get_dense_X(encode_dataset(schema, row)), rtol=1e-14
        )
    row |= {"city": "Quito", "kind": "hut"}
    assert_allclose(
        [make_row_encoder(schema)(row, "zero")],
        get_dense_X(encode_dataset(schema, row, unseen="zero")),
        rtol=1e-14,
    )


@pytest.mark.parametrize("X", [["area", "city"], "log(area):city"])
@pytest.mark.parametrize(
    "change",
    [{"area": v} for v in (np.nan, np.inf, None, "1", [1.0], 10**400, 1j)]
    + [{"city": v} for v in (None, np.nan, ["Oslo"])],
)
def test_the_fast_path_returns_none_for_unsupported_input(X, change):
    schema, row = build_schema(X), {"area": 1.0, "city": "Oslo"}
    assert make_row_encoder(schema)(row | change, "zero") is None
    assert make_row_encoder(schema)(row | {"city": "Quito"}, "raise") is None
    assert (
        make_row_encoder(schema)({"area": 1.0}, "zero") is None
        and make_row_encoder(schema)(row, "ignore") is None
    )


def test_a_schema_holds_no_rows():
    pytest.importorskip("formulaic")
    schema = build_dataset(
        "price ~ city * bs(area, df=4) + I(age - age.mean())", None, make_housing_data(6000)
    ).schema
    assert len(pickle.dumps(schema)) < 2000


@pytest.mark.parametrize("order", [None, ["Århus", "Oslo", "Lima"]])
def test_chunk_schemas_merge_to_the_full_schema_in_any_order(order):
    frame = pd.DataFrame(HOUSING_DATA)[["kind", "area", "city"]]
    if order:
        frame["city"] = pd.Categorical(frame["city"], order)
    full_dataset = build_dataset(frame, None)
    chunks = [build_dataset(rows, None, all_levels=True) for _, rows in frame.groupby("city", observed=True)]
    for first, second, third in itertools.permutations(chunk.schema for chunk in chunks):
        merged = first.merge(second).merge(third)
        assert merged.recode(True, False).names == full_dataset.schema.names
    all_level_columns = get_dense_X(encode_dataset(merged, frame))
    assert_array_equal(
        all_level_columns[:, full_dataset.schema.find_positions_in(merged)], get_dense_X(full_dataset)
    )
    assert [merged.names[j] for j in first.find_positions_in(merged)] == list(first.names)


def test_incompatible_chunk_schemas_do_not_merge():
    pytest.importorskip("formulaic")
    schema = build_dataset({"a": [1]}, None).schema
    with pytest.raises(ValueError, match="numbers in one chunk and categories"):
        schema.merge(build_dataset({"a": ["x"]}, None).schema)
    with pytest.raises(ValueError, match="'b' is in one chunk"):
        schema.merge(build_dataset({"a": [1], "b": [1]}, None).schema)
    first, second = (build_dataset("center(a)", None, {"a": a}).schema for a in ([1, 2], [3, 4]))
    with pytest.raises(ValueError, match="chunk by chunk"):
        first.merge(second)
