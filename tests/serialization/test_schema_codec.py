"""A schema round-trips through JSON exactly, and loading one detects corruption and executes no code."""

import copy
import datetime as dt
import json
import uuid
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastreg._columns.categorical import make_object_array
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.encoder import encode_dataset
from fastreg._design.row_encoder import make_row_encoder
from fastreg._serialization.schema_codec import deserialize_schema, serialize_schema
from tests.formula.test_formulas import FORMULAS, FRAME
from tests.support.datasets import get_dense_X, make_housing_data

pd = pytest.importorskip("pandas")


def round_trip_schema(schema):
    return deserialize_schema(json.loads(json.dumps(serialize_schema(schema), allow_nan=False)))


@pytest.mark.parametrize("formula", [formula for formula in FORMULAS if "rank" not in formula])
def test_formulas_round_trip(formula):
    dataset = build_dataset(f"log(rooms + 1) ~ {formula}", None, FRAME)
    loaded = round_trip_schema(dataset.schema)
    assert (loaded.names, loaded.target_names) == (dataset.schema.names, ("log(rooms + 1)",))
    assert_array_equal(
        get_dense_X(encode_dataset(loaded, FRAME[:5])), get_dense_X(encode_dataset(dataset.schema, FRAME[:5]))
    )


def test_arrays_and_callers_constants_round_trip():
    assert round_trip_schema(build_dataset(np.eye(2), np.eye(2)).schema).names == ("x0", "x1")
    knots = np.array([60.0, 120.0])
    dataset = build_dataset("price ~ bs(area, knots=knots)", None, FRAME)
    assert dataset.table.width == len(knots) + 3
    assert_array_equal(
        get_dense_X(encode_dataset(round_trip_schema(dataset.schema), FRAME)), get_dense_X(dataset)
    )


@pytest.mark.parametrize(
    "labels",
    [
        [True, False],
        [0.1, np.inf],
        [2**70, -1],
        ["1", 1],
        [b"\xff", b""],
        [(1, "a"), (1, "b")],
        [Decimal("0.1"), Decimal("0.2")],
        [uuid.UUID(int=1), uuid.UUID(int=2)],
        [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
        [dt.time(1), dt.time(2)],
        [dt.timedelta(1), dt.timedelta(0, 0, 1)],
        np.array([1, 2], "M8[ns]"),
        pd.Series(pd.date_range("2020", periods=2)),
        pd.Series(pd.date_range("2020", periods=2, tz="Europe/Oslo")),
        pd.Series(pd.period_range("2020", periods=2, freq="Q")),
        pd.cut([1, 5], [0, 2.5, 6]),
    ],
    ids=lambda labels: type(next(iter(labels))).__name__,
)
def test_levels_keep_their_type(labels):
    table = {"g": make_object_array(labels) if isinstance(labels, list) else labels}
    dataset = build_dataset("C(g)", None, table)
    loaded = round_trip_schema(dataset.schema)
    assert loaded.names == dataset.schema.names and loaded.width == 1
    assert_array_equal(get_dense_X(encode_dataset(loaded, table)), get_dense_X(dataset))


def double_values(x):
    return 2 * x


@pytest.mark.parametrize(
    "term", ["double_values(area)", "area.clip(50)", "I(area - np.mean(area))", "I(area[::-1])"]
)
def test_a_formula_with_user_code_is_not_saved(term):
    schema = build_dataset(f"price ~ {term}", None, FRAME).schema
    with pytest.raises(ValueError, match="cannot be saved"):
        serialize_schema(schema)


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}, 'w')",
        "I(area + len(open({path!r}, 'w').name))",
        "np.save({path!r}, area)",
        "area.tofile({path!r})",
        "I([open({path!r}, 'w') for _ in area])",
        "I((lambda: open({path!r}, 'w'))())",
        "log(area, out=area)",
        "center(area, _context=area)",
    ],
)
def test_code_in_a_saved_formula_is_rejected_and_not_run(code, tmp_path):
    state = serialize_schema(build_dataset("price ~ log(area)", None, FRAME).schema)
    state["factors"][0]["name"] = code.format(path=str(tmp_path / "ran"))
    with pytest.raises(ValueError, match="listed transforms"):
        deserialize_schema(state)
    assert not list(tmp_path.iterdir())


def test_the_options_of_a_saved_category_are_not_evaluated(tmp_path):
    state = serialize_schema(build_dataset("price ~ C(rooms)", None, FRAME).schema)
    state["factors"][0]["name"] = f"C(rooms, open({str(tmp_path / 'ran')!r}, 'w'))"
    assert_array_equal(get_dense_X(encode_dataset(deserialize_schema(state), {"rooms": [2]})), [[1, 0]])
    assert not list(tmp_path.iterdir())


def iterate_json_paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from iterate_json_paths(value[key], (*path, key))


def test_any_corruption_raises_value_error_or_gives_a_usable_schema():
    table = make_housing_data(12)
    valid_state = serialize_schema(
        build_dataset("price ~ scale(age):C(city, contr.sum) + kind + poly(area, 2)", None, table).schema
    )
    rejected_count = 0
    for *path, key in iterate_json_paths(valid_state):
        for replacement in ("remove", None, -1, "?", [], {"?": 1}):
            parent = state = copy.deepcopy(valid_state)
            for step in path:
                parent = parent[step]
            parent[key] = replacement
            if replacement == "remove":
                del parent[key]
            try:
                schema = deserialize_schema(state)
                make_row_encoder(schema)({name: column[0] for name, column in table.items()}, "zero")
                assert (
                    encode_dataset(schema, table, unseen="zero").table.width
                    == len(schema.names)
                    == valid_state["width"]
                )
            except ValueError:
                rejected_count += 1
    assert rejected_count > 4 * len(list(iterate_json_paths(valid_state)))


@pytest.mark.parametrize("term", ["center(area)", "poly(area, 2)", "bs(area, df=4)"])
def test_missing_state_is_not_refitted_on_new_rows(term):
    state = serialize_schema(build_dataset(f"price ~ {term}", None, FRAME).schema)
    state["factors"][0]["learnt"]["0"] = {"dict": []}
    with pytest.raises(ValueError, match="incomplete"):
        deserialize_schema(state)
