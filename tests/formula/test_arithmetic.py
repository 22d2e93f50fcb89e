"""Integer arithmetic is exact, comparisons follow the column's type, and saved fits keep their meaning."""

import json
import operator
import pickle
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.encoder import encode_dataset
from fastreg._serialization.json_file import compute_checksum
from tests.support.datasets import get_dense_X

pytest.importorskip("formulaic")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

EPOCH = 1_700_000_000_000_000_001
SENT, RECEIVED = [EPOCH, EPOCH + 7, EPOCH + 20], [EPOCH + 3, EPOCH + 8, EPOCH + 20]
ORDER = ["low", "medium", "high"]


def evaluate_term(term, table):
    return get_dense_X(build_dataset(f"~ {term}", None, table))[:, 0]


def make_nullable_table(library, columns):
    if library == "pandas":
        return pd.DataFrame({name: pd.array(values, "Int64") for name, values in columns.items()})
    return pl.DataFrame(columns) if library == "polars" else pa.table(columns)


def make_training_frame():
    rng = np.random.default_rng(0)
    k, sent = rng.integers(0, 8, 60), EPOCH + rng.integers(0, 10**10, 60)
    return pd.DataFrame(
        {
            "k": k,
            "j": rng.integers(0, 8, 60),
            "byte": k.astype(np.uint8),
            "flag": k > 3,
            "dose": rng.choice([0.1, 0.2, 0.3], 60).astype(np.float32),
            "grade": pd.Categorical(rng.choice(ORDER, 60), ORDER, ordered=True),
            "sent": sent,
            "received": sent + rng.integers(480, 520, 60),
            "y": rng.normal(size=60),
        }
    )


def subtract_columns(a, b):
    return a - b


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(b - a)", [3, 1, 0]),
        ("I((b - a) / 2)", [1.5, 0.5, 0]),
        ("I(b > a)", [1, 1, 0]),
        (f"I(a == {EPOCH + 7})", [0, 1, 0]),
        (f"np.isin(a, [{EPOCH + 7}])", [0, 1, 0]),
        ("I(a - 1.7e18)", [1, 8, 21]),
        ("I(a - 17 * 10**17)", [1, 8, 21]),
        ("I(a % 10)", [1, 8, 1]),
        ("I(a & 1)", [1, 0, 1]),
        ("I(b * b - a * a)", [float(b * b - a * a) for a, b in zip(SENT, RECEIVED, strict=True)]),
        ("I(np.maximum(a, b) - abs(-a))", [3, 1, 0]),
        ("I(np.where(b > a, b, a) - a)", [3, 1, 0]),
        ("I(a * 10 // 10**18)", [17, 17, 17]),
        ("log(a * a)", np.log([float(a * a) for a in SENT])),
        ("I(a % 10 * log10(10**20))", [20, 160, 20]),
        ("np.fabs(a)", [float(a) for a in SENT]),
        ("I((b - a).abs())", [3, 1, 0]),
        ("I(a - a.min())", [0, 7, 20]),
        ("a.diff()", [np.nan, 7, 13]),
        ("I(a - lag(a))", [np.nan, 7, 13]),
        ("subtract_columns(b, a)", [3, 1, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_keep_their_digits(term, expected, dtype):
    table = {"a": np.array(SENT, dtype), "b": np.array(RECEIVED, dtype)}
    assert_array_equal(evaluate_term(term, table), expected)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(b - a)", [3, 1, 0, np.nan]),
        ("I((b - a).abs())", [3, 1, 0, np.nan]),
        ("I(b > a)", [1, 1, 0, np.nan]),
        ("I(k & 6)", [4, 2, 0, np.nan]),
        ("I(k | 1)", [5, 3, 1, np.nan]),
        ("I(~k)", [-6, -3, -1, np.nan]),
        ("np.bitwise_and(k, 6)", [4, 2, 0, np.nan]),
        ("I(k**30 % 7)", [5**30 % 7, 2**30 % 7, 0, np.nan]),
    ],
)
def test_integers_with_nulls_stay_exact(library, term, expected):
    table = make_nullable_table(library, {"a": [*SENT, None], "b": [*RECEIVED, 1], "k": [5, 2, 0, None]})
    assert_array_equal(evaluate_term(term, table), expected)


def test_random_integer_expressions_equal_python_integers():
    rng = np.random.default_rng(1)
    operators = {
        "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
        "&": operator.and_, "|": operator.or_,
    }  # fmt: skip
    for _ in range(150):
        table = {
            name: (rng.integers(1, np.iinfo(dtype).max, 6, dtype) * rng.choice([-1, 1], 6).astype(dtype))
            for name, dtype in zip("abc", rng.choice(["i1", "i4", "i8"], 3), strict=True)
        }
        first, second = rng.choice(list(operators), 2)
        rows = zip(*(column.tolist() for column in table.values()), strict=True)
        expected = [float(operators[second](operators[first](a, b), c) % 1009) for a, b, c in rows]
        assert_array_equal(evaluate_term(f"I(((a {first} b) {second} c) % 1009)", table), expected)


def test_integer_division_by_zero_is_infinite_or_missing():
    for scale in (1, EPOCH):
        table = {"a": np.array([4, 1, 0]) * scale, "b": np.array([2, 0, 0]) * scale}
        assert_array_equal(evaluate_term("I(a // b)", table), [2, np.inf, np.nan])


@pytest.mark.parametrize("term", ["I(x & 1)", "I(~x)"])
def test_bitwise_operators_reject_fractions(term):
    with pytest.raises(ValueError, match="compare first"):
        evaluate_term(term, {"x": [0.5, 1.0]})


def test_a_function_of_a_boolean_is_computed_in_float64():
    assert_array_equal(evaluate_term("log1p(x > 0)", {"x": [1.0, -1.0]}), np.log1p([1.0, 0.0]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x > 0.2)", [0, 0, 1]),
        ("I(0.2 == x)", [0, 1, 0]),
        ("I(0.1 < abs(x) <= 0.3)", [0, 1, 1]),
        ("np.isin(x, [0.1, 0.3])", [1, 0, 1]),
        ("x.between(0.1, 0.2)", [1, 1, 0]),
        ("I(x.abs() >= 0.2)", [0, 1, 1]),
        ("I(x * 1e7 > 1.5e6)", [0, 1, 1]),
    ],
)
def test_narrow_floats_are_compared_in_their_own_precision(dtype, term, expected):
    assert_array_equal(evaluate_term(term, {"x": np.array([0.1, 0.2, 0.3], dtype)}), expected)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize("term", ["I(g > 'low')", "I('medium' <= g)", "g.ge('medium')"])
def test_ordered_categories_are_compared_by_their_order(library, term):
    labels = ["high", "low", None, "medium"]
    table: Any = pd.DataFrame({"g": pd.Categorical(labels, ORDER, ordered=True)})
    if library != "pandas":
        table = pa.table(table) if library == "arrow" else pl.DataFrame({"g": labels}, {"g": pl.Enum(ORDER)})
    dataset = build_dataset(f"~ {term}", None, table)
    assert_array_equal(get_dense_X(dataset)[:, 0], [1, 0, np.nan, 1])
    assert_array_equal(get_dense_X(encode_dataset(dataset.schema, {"g": labels}))[:, 0], [1, 0, np.nan, 1])
    with pytest.raises(ValueError, match="'huge' is not among the ordered levels"):
        encode_dataset(dataset.schema, {"g": "huge"})


def test_numeric_categories_follow_their_declared_order():
    table = pd.DataFrame({"g": pd.Categorical([1, 2, 3], [3, 2, 1], ordered=True)})
    assert_array_equal(evaluate_term("I(g > 2)", table), [1, 0, 0])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(a / b > 0.5)", [np.nan, 1, 0]),
        ("np.where(log(a - 1) > 0, 1, 2)", [np.nan, 1, 2]),
        ("I((b > 0) & (a / b > 0.5))", [0, 1, 0]),
        ("np.isnan(a / b)", [1, 0, 0]),
        ("lag(a / b > 0.5)", [np.nan, np.nan, 1]),
        ("I((a.diff() > 0).shift())", [np.nan, np.nan, 1]),
    ],
)
def test_a_computed_nan_is_missing(term, expected):
    assert_array_equal(evaluate_term(term, {"a": [0, 3, 1], "b": [0, 4, 4]}), expected)


@pytest.mark.parametrize(
    ("term", "version"),
    [
        ("I(k & j)", 2),
        ("I(~k)", 2),
        ("I(~byte)", 2),
        ("I(dose > 0.2)", 2),
        ("I(grade > 'low')", 2),
        ("I(received - sent)", 2),
        ("I(k / (j + 1) > 0.5)", 2),
        ("I(~flag)", 1),
        ("I((k > 1) & (k < 5))", 1),
        ("I(k * j - 1)", 1),
    ],
)
def test_every_path_to_a_prediction_agrees_with_pandas(term, version, tmp_path):
    frame = make_training_frame()
    column = eval(term, {"I": lambda x: x}, dict(frame.items())).to_numpy(float)
    expected = np.polyval(np.polyfit(column, frame.y, 1), column)
    fit = fr.ols(f"y ~ {term}", data=frame)
    fit.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["version"] == version
    stream_fit = fr.ols(f"y ~ {term}", data=fr.Chunks(lambda: [frame[:25], frame[25:]]))
    for copy in (fit, stream_fit, fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(copy.predict(frame), expected, atol=1e-12)
        row_predictions = [copy.predict(row) for row in frame[:8].to_dict("records")]
        assert_allclose(np.ravel(row_predictions), expected[:8], atol=1e-12)


def test_new_rows_keep_the_training_type_of_an_inverted_column():
    frame = make_training_frame()
    fit = fr.ols("y ~ I(~flag) + I(~j)", data=frame)
    assert_array_equal(fit.predict(frame.astype({"flag": int, "j": float})), fit.predict(frame))


def test_chunks_that_give_a_term_two_meanings_are_rejected():
    frame = make_training_frame()
    with pytest.raises(ValueError, match="type of column 'flag'"):
        fr.ols("y ~ I(~flag)", data=fr.Chunks(lambda: [frame, frame.astype({"flag": int})]))


def save_as_version_1(saved, path):
    """Write `saved` without the fields that 0.1.0 lacks."""
    saved.save(path)
    document = json.loads(path.read_text())
    schema = document["content"]["schema"]
    schema.pop("min_version", None)
    schema["factors"] = [
        {k: v for k, v in f.items() if k not in ("types", "exact")} for f in schema["factors"]
    ]
    path.write_text(json.dumps(document | {"version": 1, "sha256": compute_checksum(document["content"])}))


@pytest.mark.parametrize(
    ("term", "rows", "expected"),
    [
        ("I(k & j)", {"k": [1, 6, 0], "j": [2, 6, 1]}, [1, 1, 0]),
        ("I(~k)", {"k": [0, 5]}, [1, 0]),
        ("I(dose > 0.2)", {"dose": np.array([0.1, 0.2], np.float32)}, [0, 1]),
        ("I(received - sent)", {"received": RECEIVED, "sent": SENT}, [0, 0, 0]),
        ("I(k / (j + 1) > 0.5)", {"k": [0, 1], "j": [-1, 0]}, [0, 1]),
    ],
)
def test_a_version_1_file_keeps_its_operators(term, rows, expected, tmp_path):
    path = tmp_path / "fit.json"
    save_as_version_1(fr.ols(f"y ~ {term}", data=make_training_frame()), path)
    fit = fr.load(path)
    fit.save(path)
    assert json.loads(path.read_text())["version"] == 1
    for copy in (fit, fr.load(path), pickle.loads(pickle.dumps(fit))):
        assert_allclose(copy.predict(rows), fit.params[0] + fit.params[1] * np.array(expected))


def test_a_version_1_accumulator_rejects_rows_with_another_meaning(tmp_path):
    frame, path = make_training_frame(), tmp_path / "accumulator.json"
    save_as_version_1(fr.Accumulator().update("y ~ I(k & j)", data=frame), path)
    with pytest.raises(ValueError, match="had another meaning"):
        fr.load(path).update("y ~ I(k & j)", data=frame)
