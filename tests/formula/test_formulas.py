"""Formulas give the same columns as formulaic, and syntax that would be silently misread is rejected."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.encoder import encode_dataset
from fastreg._engine.table import CategoricalColumns
from tests.support.datasets import LIBRARIES, get_dense_X, get_dense_y, make_housing_data, make_table

formulaic = pytest.importorskip("formulaic")
pd = pytest.importorskip("pandas")
HOUSING_DATA = make_housing_data() | {"lot size": make_housing_data(seed=1)["area"]}
FRAME = pd.DataFrame(HOUSING_DATA)

FORMULAS = [
    "1",
    "area + city",
    "0 + city + kind",
    "city * kind",
    "city:kind",
    "area * city + area:age",
    "city / area",
    "(area + age + city)**2",
    "2.5:area + 3:city",
    "C(rooms) + C(garden) + C(rooms // 2)",
    "C(city, contr.treatment('Oslo')) * area",
    "C(city, Treatment(reference='Oslo')) + C(kind, levels=['hut', 'flat', 'barn', 'house'])",
    "C(city, contr.sum) * kind + C(rooms, contr.poly)",
    "C(city, contr.helmert) + C(kind, contr.diff) + C(rooms, contr.SAS)",
    "C(city, {'a': [1, 0, -1], 'b': [1, -2, 1]})",
    "log(area) + I(age**2) + np.sqrt(area / age) + {age + 1}",
    "`lot size` + log(`lot size`) + Q('lot size'):age",
    "I((city == 'Oslo') & (area > 90)) + np.where(age > 40, area, 0)",
    "center(area) + scale(log(age)) + standardize(rooms)",
    "poly(area, 3) + poly(age, 2, raw=True)",
    "bs(area, df=4):city + kind:cr(age, df=3)",
    "bs(area, df=5, include_intercept=True) + cc(age, df=3, constraints='center')",
    "area.clip(50, 150) + city.str.len() + I(age.rank())",
    ".",
]


def assert_agrees_with_formulaic(formula, table):
    expected = formulaic.model_matrix(f"price ~ {formula}", FRAME).rhs
    dataset = build_dataset(f"price ~ {formula}", None, table)
    assert ["Intercept"] * dataset.intercept + list(dataset.schema.names) == list(expected.columns)
    expected = expected.to_numpy(float)[:, dataset.intercept :]
    assert_allclose(get_dense_X(dataset), expected, rtol=1e-13, atol=1e-13)
    assert_array_equal(get_dense_y(dataset)[:, 0], HOUSING_DATA["price"])
    return dataset.schema, expected


@pytest.mark.parametrize("formula", FORMULAS)
def test_columns_match_formulaic_before_and_after_pickling(formula):
    schema, expected = assert_agrees_with_formulaic(formula, FRAME)
    if "rank" not in formula:
        reencoded = encode_dataset(pickle.loads(pickle.dumps(schema)), FRAME[:2])
        assert_allclose(get_dense_X(reencoded), expected[:2], rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_the_same_columns(library):
    assert_agrees_with_formulaic(
        "C(rooms) * log(area) + I(city == 'Oslo') + kind.str.len()", make_table(library, HOUSING_DATA)
    )


def test_random_interactions_drop_the_same_levels_as_formulaic():
    rng = np.random.default_rng(0)
    variables = ["city", "kind", "C(rooms)", "area", "poly(age, 2)"]
    for _ in range(30):
        terms = [":".join(rng.choice(variables, rng.integers(1, 4), replace=False)) for _ in range(3)]
        assert_agrees_with_formulaic(" + ".join([rng.choice(["0", "1"]), *terms]), FRAME)


def test_raw_columns_are_not_copied_and_interactions_stay_coded():
    area, *coded = build_dataset("price ~ area + city * kind + area:city", None, HOUSING_DATA).table.parts
    assert area is HOUSING_DATA["area"] and [type(part) for part in coded] == [CategoricalColumns] * 4


def test_outcomes_may_be_computed_or_named():
    dataset = build_dataset("log(area) + I(city == 'Oslo') ~ age", None, FRAME)
    expected = np.c_[np.log(HOUSING_DATA["area"]), HOUSING_DATA["city"] == "Oslo"]
    assert not dataset.is_single_target
    assert_array_equal(get_dense_y(dataset), expected)
    assert_array_equal(
        get_dense_y(encode_dataset(dataset.schema, FRAME, dataset.schema.target_names)), expected
    )
    assert build_dataset("~ area + age", "price", FRAME).schema.target_names == ("price",)
    assert "price" not in build_dataset("~ .", "price", FRAME).schema.names
    assert "lot size" not in build_dataset("log(`lot size`) ~ .", None, FRAME).schema.names


def test_intercept_argument_and_formula():
    assert not build_dataset("price ~ area - 1", None, FRAME).intercept
    assert build_dataset("price ~ city", None, FRAME, intercept=False).schema.names[0] == "city[Lima]"
    with pytest.raises(ValueError, match="intercept=False"):
        build_dataset("price ~ 1 + area", None, FRAME, intercept=False)


def test_arithmetic_does_not_depend_on_the_dtype():
    table = {
        "y": [1, 2],
        "k": np.array([100, 120], "i1"),
        "big": [10**7, 2],
        "a": [True, True],
        "b": [True, False],
    }
    dataset = build_dataset(
        "y ~ I(k * k) + log(k) + I(big**3) + I(a + b) + I((k > 0) + (k > 110)) + I(~b)", None, table
    )
    assert_allclose(
        get_dense_X(dataset),
        [[1e4, math.log(100), 1e21, 2, 1, 0], [14400, math.log(120), 8, 1, 2, 1]],
        rtol=1e-15,
    )


@pytest.mark.parametrize(
    "term", ["I(x > 1)", "C(x > 1)", "I(g == 'a')", "x.gt(1)", "center(x)", "bs(x, df=3)", "g:x"]
)
def test_missing_values_stay_missing_through_transforms(term):
    table = {"y": np.arange(5), "x": [0, 1, None, 3, 4], "g": ["a", "b", None, "a", "b"]}
    assert_array_equal(
        build_dataset(f"y ~ {term}", None, table, missing="drop").table.compute_active_mask(), [1, 1, 0, 1, 1]
    )


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("np.where(has, x, 0)", [np.nan, 0, 3, np.nan]),
        ("np.where(x > 0, 1, 2)", [np.nan, np.nan, 1, 1]),
        ("I(has & (x > 0))", [np.nan, 0, 1, np.nan]),
        ("I(has | (x > 0))", [1, np.nan, 1, 1]),
        ("I(~has)", [0, 1, 0, np.nan]),
        ("I(np.nan_to_num(x) + (has > 0))", [1, 0, 4, np.nan]),
        ("I((x > 0).astype(float))", [np.nan, np.nan, 1, 1]),
        ("np.isin(g, ['a'])", [1, np.nan, 0, 0]),
        ("g.str.startswith('a')", [1, np.nan, 0, 0]),
        ("x.bfill()", [3, 3, 3, 4]),
    ],
)
def test_logic_with_missing_values_is_three_valued(term, expected):
    table = {"x": [None, None, 3, 4], "has": [True, False, True, None], "g": ["a", None, "b", "b"]}
    assert_array_equal(get_dense_X(build_dataset(term, None, table))[:, 0], expected)


@pytest.mark.parametrize("term", ["np.nan_to_num(x)", "np.where(np.isnan(x), 0, x)", "x.fillna(0)"])
def test_a_formula_may_fill_missing_values(term):
    assert_array_equal(
        get_dense_X(build_dataset(f"y ~ {term}", None, {"y": [1, 2], "x": [np.nan, 3]})), [[0], [3]]
    )


@pytest.mark.parametrize("term", ["x:z", "I(x * z)", "center(x)", "poly(x, 2)"])
def test_infinity_is_never_dropped_as_missing(term):
    table = {"y": [1, 2, 3, 4], "x": [1, np.inf, 3, 4], "z": [1, 0, 1, 2]}
    with pytest.raises(ValueError, match=r"infinite.*row 1"):
        build_dataset(f"y ~ {term}", None, table, missing="drop").check_values()


def test_transforms_are_fitted_on_kept_rows_only():
    frame = FRAME.assign(weight=1.0)
    frame.loc[0, ["area", "weight"]] = 1e9, 0
    frame.loc[1, ["area", "price"]] = -1e9, np.nan
    frame.loc[2, "area"] = np.nan
    formula = "price ~ bs(area, df=5) + scale(age) + city"
    dataset = build_dataset(formula, None, frame, weights="weight", missing="drop")
    expected = formulaic.model_matrix(formula, frame[3:]).rhs.to_numpy(float)[:, 1:]
    for result in (dataset, encode_dataset(dataset.schema, frame, "price", "weight", missing="drop")):
        assert_allclose(
            get_dense_X(result)[result.table.compute_active_mask()], expected, rtol=1e-13, atol=1e-13
        )


def test_column_aggregates_are_stored():
    schema = build_dataset("price ~ I(area - area.mean()) + I(age / np.max(age))", None, FRAME).schema
    expected = [[10 - HOUSING_DATA["area"].mean(), 8 / HOUSING_DATA["age"].max()]]
    assert_allclose(get_dense_X(encode_dataset(schema, {"area": 10, "age": 8})), expected)


@formulaic.transforms.stateful_transform
def subtract_first_value(x, _state=None):
    return x - _state.setdefault("first", x.iloc[0])


@pytest.mark.parametrize(
    "term", ["I(poly(area, 2)[:, 1])", "subtract_first_value(area)", "hashed(city, levels=50)"]
)
def test_state_is_stored_inside_user_code(term):
    dataset = build_dataset(f"price ~ {term}", None, FRAME, missing="drop")
    assert dataset.table.width == 1 + ("hashed" in term)
    assert_array_equal(get_dense_X(encode_dataset(dataset.schema, FRAME[5:9])), get_dense_X(dataset)[5:9])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_table_without_rows_is_encoded(library):
    table = make_table(library, HOUSING_DATA)
    schema = build_dataset(
        "price ~ city * bs(area, df=4) + C(rooms) + poly(age, 2) + I(kind == 'hut')", None, table
    ).schema
    empty = {name: column[:0] for name, column in table.items()} if library == "dict" else table[:0]
    assert get_dense_X(encode_dataset(schema, empty, "price", missing="drop")).shape == (0, schema.width)


def test_callers_variables_are_captured_at_the_fit():
    cutoff = 100
    schema = build_dataset("price ~ I(area > cutoff) + I(age * math.tau)", None, FRAME).schema
    cutoff += 100
    row = encode_dataset(pickle.loads(pickle.dumps(schema)), {"area": 150, "age": 2})
    assert_array_equal(get_dense_X(row), [[1, 2 * math.tau]])


def test_a_column_may_share_its_name_with_a_transform():
    dataset = build_dataset(
        "y ~ C(C) + scale(scale)", None, {"y": [1, 2, 3], "C": [1, 2, 2], "scale": [1, 2, 3]}
    )
    assert_array_equal(get_dense_X(dataset), [[0, -1], [1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("price ~ I(area^2)", r"write I\(area\*\*2\)"),
        ("price ~ area + area^2", r"write I\(area\*\*2\)"),
        ("price ~ area**3", r"write I\(area\*\*3\)"),
        ("price ~ log(area)^2", r"write I\(log\(area\)\*\*2\)"),
        ("price ~ as.factor(rooms)", r"C\(x\)"),
        ("price / area ~ age", r"I\(price / area\)"),
        ("price - 1 ~ age", r"I\(price - 1\)"),
        ("price ~ area + (1 | city)", "random"),
        ("price ~ area | city", "random"),
        ("price ~ poly(area, 2, raw=TRUE)", "write True"),
        ("price ~ log(area, 2)", "takes 1 argument"),
        ("price ~ log(aera)", "did you mean 'area'"),
        ("price ~ spline(area)", "not defined"),
        ("price ~ area +", "cannot be parsed"),
        ("price ~ area ~ age", "cannot be parsed"),
        ("price ~ price + area", "both sides"),
        ("price ~ C(city, contr.treatment('Quito'))", "'Quito'"),
        ("price ~ C(city, 'Oslo')", "contr.treatment"),
        ("price ~ C(city, levels=['Oslo', 'Lima'])", "'Århus'"),
        ("price ~ C(city, [[1], [2]])", "contrasts"),
        ("price ~ poly(rooms, 3)", "distinct values"),
        ("price ~ I(center(area) if 1 else age)", "cannot store its fitted state"),
        ("price ~ np.mean(area)", "one value for each row"),
        ("price ~ I(area * FRAME)", "make it a column"),
    ],
)
def test_invalid_formulas_are_rejected_with_a_correction(formula, message):
    with pytest.raises(ValueError, match=message):
        build_dataset(formula, None, FRAME)


def test_unordered_categories_are_not_compared_as_text():
    frame = pd.DataFrame({"y": [1, 2], "g": pd.Categorical(["low", "high"], ["low", "high"])})
    with pytest.raises(ValueError, match="compared as text"):
        build_dataset("y ~ I(g > 'low')", None, frame)


def test_outcome_given_twice_is_rejected():
    with pytest.raises(ValueError, match="y must not be given"):
        build_dataset("price ~ area", "age", FRAME)


@pytest.mark.parametrize(
    "term", ["I(age > 18 & age < 65)", "I(rooms == 1 | rooms == 2)", "np.where((age > 9) & area < 90, 1, 0)"]
)
def test_comparisons_joined_as_in_r_are_rejected(term):
    with pytest.raises(ValueError, match="each comparison in parentheses"):
        fr.ols(f"area ~ {term}", data=FRAME)


@pytest.mark.parametrize(
    "term",
    ["I(age.rank())", "C(pd.qcut(age, 3, labels=False))", "I(age - age.groupby(city).transform('mean'))"],
)
def test_a_row_dependent_term_predicts_only_the_training_rows(term):
    fit = pickle.loads(pickle.dumps(fr.ols(f"area ~ {term}", data=FRAME)))
    assert_allclose((fit.residuals(FRAME[::-1], "area") ** 2).sum(), fit.deviance)
    for rows in (FRAME[:9], FRAME.iloc[0].to_dict()):
        with pytest.raises(ValueError, match="depends on other rows"):
            fit.predict(rows)


@pytest.mark.parametrize("term", ["I(age.shift(-1))", "I(age / age.max())", "city.str.len()"])
def test_lags_and_stored_aggregates_predict_other_rows(term):
    fit = fr.ols(f"area ~ {term}", data=FRAME, missing="drop")
    assert_allclose(fit.predict(FRAME[:9])[:8], fit.predict(FRAME)[:8])


@pytest.mark.parametrize(
    "term",
    [
        "I((day - day.min()).dt.days)",
        "I(age - age.iloc[0])",
        "I(age / age.size)",
        "I(city == city.max())",
        "I(city == city.mode()[0])",
        "bs(age.abs(), df=4)",
        "poly(age.abs(), 2)",
        "scale(age.abs())",
    ],
)
def test_aggregates_of_any_type_are_stored(term):
    frame = FRAME.assign(day=pd.to_datetime(FRAME["age"], unit="D"))
    fit = fr.ols(f"area ~ {term}", data=frame, weights=np.arange(len(frame)) != 2)
    row_predictions = [fit.predict(frame[i : i + 1])[0] for i in range(3, 9)]
    assert_allclose(row_predictions, fit.predict(frame.drop(index=2))[2:8])


def test_a_constant_call_is_not_stored_as_fitted_state():
    frame = FRAME.assign(day=pd.to_datetime(FRAME["age"], unit="D"))
    formula = "area ~ I((day - pd.Timestamp('1970-02-01')).dt.days)"
    chunks = fr.Chunks(lambda: [frame[:9], frame[9:]])
    assert_allclose(fr.ols(formula, data=chunks).params, fr.ols(formula, data=frame).params)


def test_a_reciprocal_outside_i_is_rejected():
    with pytest.raises(ValueError, match=r"write I\(1 / x\)"):
        fr.ols("area ~ 1 / age", data=FRAME)


def test_a_slope_for_each_level_is_aliased_to_the_rounding_of_its_dtype():
    age = FRAME["age"].astype(np.float32) / 7
    frame = FRAME.assign(age=age, months=age * 12)
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols("area ~ age:city + months:city", data=frame)
    assert fit.aliased == tuple(name for name in fit.names if "months" in name)
    reference_fit = fr.ols("area ~ age:city", data=frame.astype({"age": float}))
    assert_allclose(fit.predict(frame), reference_fit.predict(frame))
