"""The expansion and coding of terms, against formulaic and R."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._formula.parser import parse_formula
from tests.support.datasets import LIBRARIES, make_table

formulaic = pytest.importorskip("formulaic")
pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

INDEX = np.arange(60)
COLUMNS = {
    "x": np.sin(INDEX),
    "z": np.cos(2.0 * INDEX),
    "a": INDEX % 4 == 0,
    "b": INDEX % 5 < 2,
    "k": INDEX % 7,
    "g": np.array(["p", "q", "r"])[INDEX % 3],
    "w": 1.0 + INDEX % 2,
    "y": np.exp(np.sin(INDEX**2.0)),
}
FRAME = pd.DataFrame(COLUMNS)
CUSTOM_FACTOR = "C(g, {'trend': [1, 0, -1]})"


def generate_expression(rng, depth):
    if depth == 0:
        return str(rng.choice(list("abcde")))
    left, right = (generate_expression(rng, rng.integers(depth)) for _ in range(2))
    if rng.random() < 0.2:
        return f"(a + b + {left} + {right})**{rng.integers(1, 4)}"
    return f"(e + {left} {rng.choice(list('+*:/'))} ({right}) - {rng.choice(['a:b', 'c', 'b:d'])})"


def test_random_formulas_have_the_terms_of_formulaic_in_its_order():
    rng = np.random.default_rng(0)
    for _ in range(100):
        formula = f"0 + {generate_expression(rng, 3)}"
        spec = parse_formula(formula, ())
        terms = [":".join(spec.variables[i].name for i in term.variables) for term in spec.terms]
        assert terms == list(map(str, formulaic.Formula(formula))), formula


def test_exponent_above_the_term_count_changes_nothing():
    assert parse_formula("(a + b + c)**1000000", ()) == parse_formula("(a + b + c)**3", ())


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (".**9", "too many terms"),
        ("*".join(f"v{j}" for j in range(15)), "limit is 20,000"),
        (":".join(f"C(v{j})" for j in range(30)), "30 categorical variables"),
        ("v1 + " * 300_000, "characters"),
        ("I(" + "-" * 10_000 + "v1)", "cannot be parsed"),
    ],
    ids=["power", "product", "categories", "length", "depth"],
)
def test_enormous_formula_is_rejected(terms, message):
    with pytest.raises(ValueError, match=message):
        fr.ols(f"y ~ {terms}", data={"y": [1, 2]} | {f"v{j}": [j, 0.5] for j in range(100)})


# The values are those of R's lm(), whose names have the form aTRUE.
R_BOOLEAN_FITS = {
    "a / x": {
        "Intercept": 1.250440071,
        "a[T.True]": -0.116736410213,
        "a[False]:x": -0.00392935119522,
        "a[True]:x": 0.133163725069,
    },
    "a + x %in% a": {
        "Intercept": 1.250440071,
        "a[T.True]": -0.116736410213,
        "a[False]:x": -0.00392935119522,
        "a[True]:x": 0.133163725069,
    },
    "a:x": {"Intercept": 1.2211651626, "a[False]:x": -0.00102721429694, "a[True]:x": 0.136676934865},
    "a + a:b": {
        "Intercept": 1.25643318294,
        "a[T.True]": -0.13141856885,
        "a[False]:b": -0.0154703909855,
        "a[True]:b": 0.0151895386147,
    },
    "I(z > 0):x": {
        "Intercept": 1.22056324893,
        "I(z > 0)[False]:x": 0.0577861694979,
        "I(z > 0)[True]:x": -0.0697717692946,
    },
}


@pytest.mark.parametrize("terms", R_BOOLEAN_FITS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_boolean_without_its_margin_is_coded_as_in_r(terms, library):
    fit = fr.ols(f"y ~ {terms}", data=make_table(library, COLUMNS))
    assert fit.names == tuple(R_BOOLEAN_FITS[terms])
    assert_allclose(fit.params, list(R_BOOLEAN_FITS[terms].values()), rtol=1e-9)


@pytest.mark.parametrize("terms", ["a / x", "a:b", "I(z > 0):x", "I(~a):x", "g.str.contains('p'):x"])
def test_boolean_levels_survive_streams_missing_values_and_pickles(terms):
    frame = FRAME.astype({"a": "boolean"}).sort_values("a")
    frame.loc[1, "a"] = None
    fit = fr.ols(f"y ~ {terms}", data=frame, missing="drop")
    assert any("[False]" in name for name in fit.names)
    streamed = fr.ols(f"y ~ {terms}", data=fr.Chunks(lambda: [frame[:20], frame[20:]]), missing="drop")
    assert streamed.names == fit.names
    assert_allclose(streamed.params, fit.params)
    row = {name: column[4].item() for name, column in COLUMNS.items()}
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(row), fit.predict(FRAME)[4])


def test_saved_boolean_levels_predict_the_same(tmp_path):
    fit = fr.ols("y ~ a / x + I(z > 0):k", data=FRAME)
    fit.save(tmp_path / "fit.json")
    assert_allclose(fr.load(tmp_path / "fit.json").predict(FRAME), fit.predict(FRAME))


def test_boolean_with_its_margin_and_zero_one_numbers_keep_one_column():
    assert fr.ols("y ~ a * x", data=FRAME).names == ("Intercept", "a", "x", "a:x")
    assert fr.ols("y ~ a:x", data=FRAME.astype({"a": int})).names == ("Intercept", "a:x")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x %in% g", "ambiguous"),
        ("g + x * z %in% g", "less tightly"),
        (f"{CUSTOM_FACTOR}:x", "would be ignored"),
        (f"0 + {CUSTOM_FACTOR}", "would be ignored"),
        (". - rowid", "no column 'rowid'"),
        (". - log(rowid)", "no column 'rowid'"),
        ("x * z - x:zz", "no column 'zz'"),
        ("I((x + z)^(1 + 1))", r"write I\(\(x \+ z\)\*\*\(1 \+ 1\)\)"),
        ("I(a & x > 0)", "parentheses"),
        ("(x + z)**1.5", "positive integer"),
        ("x + 2:x", "another scale"),
        ("x + 2", "not a term"),
    ],
)
@pytest.mark.parametrize("is_stream", [False, True])
def test_misleading_formula_is_rejected(terms, message, is_stream):
    with pytest.raises(ValueError, match=message):
        fr.ols(f"y ~ {terms}", data=fr.Chunks(lambda: [FRAME]) if is_stream else FRAME)


def test_custom_contrast_is_rejected_with_a_penalty_and_in_groups():
    with pytest.raises(ValueError, match="penalised"):
        fr.ols(f"y ~ {CUSTOM_FACTOR}", data=FRAME, l2=1)
    with pytest.raises(ValueError, match="would be ignored"):
        fr.grouped(f"y ~ {CUSTOM_FACTOR}:x", data=FRAME, groups="b")


def test_function_of_the_caller_may_have_an_r_name():
    def ifelse(condition, a, b):
        return np.where(condition, a, b)

    expected = fr.ols("y ~ np.maximum(x, 0)", data=FRAME).params
    assert_allclose(fr.ols("y ~ ifelse(x > 0, x, 0)", data=FRAME).params, expected)


def test_any_quoted_name_works_in_a_call():
    frame = FRAME.rename(columns={"g": "class", "x": "a b", "z": "a b c", "y": "lambda", "k": "."})
    fit = fr.ols("log(`lambda`) ~ C(`class`) + I(`a b c` - `a b`) + `.`", data=frame)
    assert fit.names[2:] == ("C(`class`)[T.r]", "I(`a b c` - `a b`)", ".")
    assert_allclose(fit.params, fr.ols("log(y) ~ g + I(z - x) + k", data=FRAME).params)


@pytest.mark.parametrize("name", ["\N{MICRO SIGN}g", "आयु", "größe", "it's", "2020", "None"])
def test_quoted_name_is_read_exactly(name):
    fit = fr.ols(f"y ~ `{name}` + exp(`{name}`)", data=FRAME.rename(columns={"x": name}))
    assert_allclose(fit.params, fr.ols("y ~ x + exp(x)", data=FRAME).params)


def test_repeated_names_get_a_suffix():
    frame = FRAME.assign(**{"Intercept": FRAME.k, "x:z": FRAME.w})
    formula, expected = "y ~ Intercept + `x:z` + x:z", ("Intercept", "Intercept.1", "x:z", "x:z.1")
    assert fr.ols(formula, data=frame).names == fr.grouped(formula, data=frame, groups="b").names == expected


@pytest.mark.parametrize("index_name", [None, "row"])
@pytest.mark.parametrize("kind", ["table", "dataset", "chunks"])
def test_dot_excludes_other_arguments_and_a_stored_index(kind, index_name):
    frame = FRAME[["x", "z", "k", "g", "w", "y"]][FRAME.x > -0.5].rename_axis(index_name)
    table = pa.Table.from_pandas(frame, preserve_index=True)
    dataset = pytest.importorskip("pyarrow.dataset").dataset(table)
    data = {"table": table, "dataset": dataset, "chunks": fr.Chunks(lambda: [table])}[kind]
    assert fr.ols("y ~ . - k", data=data, weights="w", offset="z", clusters="g").names == ("Intercept", "x")
    assert fr.ols(table.drop_columns(["z", "k", "g", "w", "y"]), frame.y).names == ("Intercept", "x")


def test_dot_excludes_groups_from_interactions():
    fits = fr.grouped("y ~ .**2", data=FRAME[["x", "z", "g", "y"]], groups="g")
    assert fits.names == ("Intercept", "x", "z", "x:z")


def test_residuals_use_the_outcome_of_the_formula():
    fit = fr.ols("log(y) ~ x", data=FRAME)
    frame = FRAME.assign(log_y=np.log(FRAME.y))
    for y in ("y", "log(y)", "log_y", fit.target_names, np.log(FRAME.y)):
        assert_allclose(fit.residuals(frame, y), frame.log_y - fit.predict(FRAME))
    for y in (FRAME.y, COLUMNS["y"].tolist(), FRAME[["y"]]):
        with pytest.raises(ValueError, match="untransformed"):
            fit.residuals(FRAME, y)
    with pytest.raises(ValueError, match="target_names"):
        fr.ols("log(y) + sqrt(y) ~ x", data=FRAME).residuals(FRAME, ["y", "y"])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("scale", [1, 2 / 3])
def test_residuals_require_the_weights_of_the_fit(family, scale):
    frame = FRAME.assign(w=scale * FRAME.w)
    fit = fr.glm("k ~ x", data=frame, family=family, weights=frame.w)
    with pytest.raises(ValueError, match="weights is None"):
        fit.residuals(frame, "k", kind="deviance")
    assert_allclose((fit.residuals(frame, "k", kind="deviance", weights="w") ** 2).sum(), fit.deviance)
    assert_allclose(fit.residuals(frame, "k"), frame.k - fit.predict(frame))
