"""R's functions in formulas, expressions as options, dates, and the advice for other libraries' options."""

import datetime as dt
import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.encoder import encode_dataset

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "formula_reference.json").read_text())
TRIALS = pd.DataFrame(REFERENCE["trials"])
FORMULAS = {
    "binomial": "cbind(s, f) ~ factor(dose) + offset(e / 10)",
    "poisson": "s ~ dose + offset(log(e)) + offset(dose / 4)",
}
SOURCES = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "dict": lambda table: table.to_dict("list"),
    "chunks": lambda table: fr.Chunks(lambda: [table[:3], table[3:]]),
    "dataset": lambda table: ds.dataset(pa.Table.from_pandas(table)),
    "dask": lambda table: dd.from_pandas(table, 2),
}
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "y": RNG.normal(size=60),
        "x": RNG.uniform(1, 9, 60),
        "z": RNG.uniform(1, 2, 60),
        "id": np.arange(60),
        "t": pd.date_range("2024-03-01", periods=60, freq="13h"),
    }
)


def reload_fit(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["version"] == 2
    return fr.load(tmp_path / "fit.json")


@pytest.mark.parametrize("term", REFERENCE["bases"])
@pytest.mark.parametrize("origin", [0, 2.0**30])
def test_natural_spline_has_the_columns_of_r(term, origin):
    if origin and "bound" in term:
        origin = 0
    schema = build_dataset(f"0 + {term}", None, {"x": np.add(REFERENCE["x"], origin)}).schema
    table = encode_dataset(schema, {"x": np.add(REFERENCE["new"], origin)}).table
    columns = table.read_dense_rows(0, table.n_rows)[:, : schema.width]
    assert_allclose(columns, REFERENCE["bases"][term], atol=1e-6 if origin else 1e-12)


def test_natural_spline_is_saved_and_streams_with_explicit_knots(tmp_path):
    fit = fr.ols("y ~ ns(x, df=4)", data=ROWS)
    assert fit.names[1:] == tuple(f"ns(x, df=4)[{j}]" for j in (1, 2, 3, 4))
    assert_array_equal(reload_fit(fit, tmp_path).predict({"x": [-5, 3, 40]}), fit.predict({"x": [-5, 3, 40]}))
    formula = "y ~ ns(x, knots=[4, 6], lower_bound=2, upper_bound=8)"
    assert_allclose(fr.ols(formula, data=SOURCES["chunks"](ROWS)).params, fr.ols(formula, data=ROWS).params)
    with pytest.raises(ValueError, match="chunk by chunk"):
        fr.ols("y ~ ns(x, df=2)", data=SOURCES["chunks"](ROWS))


@pytest.mark.parametrize("family", FORMULAS)
@pytest.mark.parametrize("source", SOURCES)
def test_cbind_factor_and_offset_agree_with_r(family, source, tmp_path):
    fit, expected = fr.glm(FORMULAS[family], data=SOURCES[source](TRIALS), family=family), REFERENCE[family]
    for copy in (fit, reload_fit(fit, tmp_path), pickle.loads(pickle.dumps(fit))):
        for name in ("params", "std_errors", "aic"):
            assert_allclose(getattr(copy, name), expected[name], rtol=1e-6)
        assert_allclose(copy.predict(TRIALS[["dose", "e"]]), expected["mean"], rtol=1e-7)
        assert_allclose(copy.predict({"dose": 0, "e": 1}), expected["mean"][0], rtol=1e-7)
        has_trials = (TRIALS.s + TRIALS.f > 0) | (family == "poisson")
        residuals = copy.residuals(TRIALS[has_trials], kind="pearson")
        assert_allclose(residuals, np.array(expected["pearson"])[has_trials], rtol=1e-6, atol=1e-12)


def test_given_offset_replaces_that_of_the_formula_unless_the_fit_had_both():
    fit = fr.ols("y ~ x + offset(z)", data=ROWS)
    assert_allclose(fit.predict(ROWS[["x"]], offset=0), fit.params[0] + fit.params[1] * ROWS.x)
    with pytest.raises(TypeError, match="table"):
        fit.predict(np.ones((3, 1)))
    both = fr.ols("y ~ x + offset(z)", data=ROWS, offset=ROWS.id)
    assert_allclose(both.params, np.polyfit(ROWS.x, ROWS.y - ROWS.z - ROWS.id, 1)[::-1])
    assert_allclose(both.predict(ROWS, offset=1), both.params[0] + both.params[1] * ROWS.x + ROWS.z + 1)
    with pytest.raises(ValueError, match="offset is None"):
        both.predict(ROWS)


def test_missing_counts_and_offsets_are_dropped():
    table = pd.concat([TRIALS, TRIALS[:2].assign(s=[np.nan, 1], e=[1, np.nan])], ignore_index=True)
    fit = fr.logistic(FORMULAS["binomial"], data=table, missing="drop")
    assert_allclose(fit.params, REFERENCE["binomial"]["params"], rtol=1e-7)
    with pytest.raises(ValueError, match="row 7"):
        fr.logistic(FORMULAS["binomial"], data=table)


def test_cbind_gives_several_outcomes_in_least_squares():
    expected = np.polyfit(ROWS.x, np.c_[ROWS.y, ROWS.y - ROWS.z], 1)[::-1]
    formula = "cbind(y, y - z) ~ x"
    assert_allclose(fr.ols(formula, data=ROWS).params, expected)
    assert_allclose(fr.Accumulator().update(formula, data=ROWS).fit().params, expected)
    assert_allclose(fr.grouped(formula, data=ROWS, groups=np.zeros(60)).params[0], expected)


def test_groups_and_accumulators_take_counts_and_offsets():
    fits = fr.grouped(FORMULAS["binomial"], data=TRIALS, groups=np.zeros(7), family="binomial")
    assert_allclose(fits.params[0], REFERENCE["binomial"]["params"], rtol=1e-7)
    fit = fr.Accumulator().update("y ~ x + offset(z)", data=ROWS).fit()
    assert_allclose(fit.predict(ROWS), np.polyval(np.polyfit(ROWS.x, ROWS.y - ROWS.z, 1), ROWS.x) + ROWS.z)


def test_function_of_the_caller_precedes_that_of_r():
    def ns(x):
        return x**2

    def offset(x):
        return -x

    fit = fr.ols("y ~ ns(x) + offset(z)", data=ROWS)
    assert_allclose(fit.params, np.linalg.lstsq(np.c_[np.ones(60), ROWS.x**2, -ROWS.z], ROWS.y)[0])


@pytest.mark.parametrize("source", SOURCES)
def test_options_may_be_expressions(source):
    table = ROWS.drop(columns="t")
    expected = fr.ols(
        "y ~ x", data=table, weights=1 / table.z, offset=np.log(table.z), clusters=table.id // 7
    )
    fit = fr.ols("y ~ .", data=SOURCES[source](table), weights="1 / z", offset="log(z)", clusters="id // 7")
    assert fit.names == expected.names
    assert_allclose([fit.params, fit.std_errors], [expected.params, expected.std_errors], rtol=1e-9)
    assert_allclose(fit.predict(table), expected.predict(table, offset=np.log(table.z)))


def test_option_expression_runs_no_code(tmp_path):
    fit = fr.ols("y ~ x", data=ROWS, offset="log(z)")
    with pytest.raises(ValueError, match="compute it as a column"):
        fit.predict(ROWS, offset=f"z.to_csv('{tmp_path.as_posix()}/written')")
    assert not (tmp_path / "written").exists()


def test_cut_at_fixed_edges_is_saved(tmp_path):
    edges = [0, 3, 6.5, 10]  # noqa: F841
    bins = np.digitize(ROWS.x, [3, 6.5], right=True)
    expected = ROWS.y.groupby(bins).transform("mean")
    for term in ("pd.cut(x, edges)", "C(pd.cut(x, bins=[0, 3, 6.5, 10], labels=['c', 'a', 'b']))"):
        fit = reload_fit(fr.ols(f"y ~ {term}", data=ROWS), tmp_path)
        assert_allclose(fit.predict(ROWS), expected)
        assert_allclose(fit.predict({"x": 1}), expected[bins == 0].iloc[0])
    with pytest.raises(ValueError, match="cannot be saved"):
        fr.ols("y ~ pd.cut(x, 3)", data=ROWS).save(tmp_path / "fit.json")


@pytest.mark.parametrize("kind", ["naive", "zoned", "date"])
@pytest.mark.parametrize("source", ["pandas", "polars", "chunks"])
@pytest.mark.parametrize("term", ['I(t >= "2024-03-15")', 'I(("2024-03-15" <= t) & x.notna())'])
def test_date_compares_with_text(kind, source, term, tmp_path):
    dates = {"naive": ROWS.t, "zoned": ROWS.t.dt.tz_localize("Asia/Tokyo"), "date": ROWS.t.dt.date}[kind]
    table = ROWS.assign(t=dates)
    is_late = np.array([time >= dt.datetime(2024, 3, 15) for time in ROWS.t])
    early, late = ROWS.y[~is_late].mean(), ROWS.y[is_late].mean()
    fit = fr.ols(f"y ~ {term}", data=SOURCES[source](table))
    assert_allclose(fit.params, [early, late - early])
    fit = fit if "notna" in term else reload_fit(fit, tmp_path)
    assert_allclose(fit.predict({"t": ["2024-03-14 23:00", "2024-03-15 00:00"], "x": 1}), [early, late])
    if kind == "zoned":
        assert_allclose(
            fit.predict(table.assign(t=dates.dt.tz_convert("UTC"))), np.where(is_late, late, early)
        )


def test_missing_date_gives_a_missing_comparison():
    table = ROWS.assign(t=ROWS.t.mask(ROWS.id < 5))
    assert fr.ols('y ~ I(t < "2024-03-15")', data=table, missing="drop").n_obs == 55


def test_spline_outside_its_range_names_the_row():
    fit = fr.ols("y ~ bs(x, df=4, lower_bound=0, upper_bound=10)", data=ROWS)
    with pytest.raises(ValueError, match=r"row 2 holds 11\.0.*0\.0 to 10\.0.*extrapolation='extend'"):
        fit.predict({"x": [1, np.nan, 11]})
    with pytest.raises(ValueError, match=r"row \d+ holds .* range of 2\.0 to"):
        fr.ols("y ~ bs(x, df=4, lower_bound=2)", data=ROWS)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x > 3", {}, r"I\(x > 0\)"),
        ("y == 1 ~ x", {}, r"I\(x == 0\)"),
        ("y ~ x + (z != 1)", {}, r"I\(x != 0\)"),
        ("y ~ x:offset(z)", {}, "interaction"),
        ("y ~ x - offset(z)", {}, "subtracted"),
        ("y ~ log(offset(z))", {}, "outermost"),
        ("offset(y) ~ x", {}, "right of"),
        ("y ~ factor(id, labels=[1])", {}, "only levels"),
        ("y ~ ns(x, df=3, degree=2)", {}, "degree is not among"),
        ("y ~ ns(x, knots=[30])", {}, "strictly between"),
        ('y ~ I(t > "soon")', {}, "must hold dates"),
        ("y ~ I(t > 5)", {}, "must hold dates"),
        ("cbind(x, y) ~ z", {"family": "binomial"}, r"failures in row \d"),
        ("cbind(x, z, id) ~ z", {"family": "binomial"}, "two columns"),
        ("y ~ x", {"weights": "z / z.mean()"}, "as a column"),
        ("y ~ x", {"weights": "scale(z)"}, "as a column"),
        ("y ~ x", {"weights": "z^2"}, "not a power"),
        ("y ~ x", {"offset": "log(zz)"}, "no column 'zz'"),
        ("y ~ x", {"offset": "unit-price"}, "no column 'unit-price'"),
        ("y ~ x", {"cov_type": "cluster"}, "clusters="),
        ("y ~ x", {"family": "quasipoisson"}, "family='poisson', dispersion='pearson'"),
        ("y ~ x", {"exposure": "z"}, r"offset=\"log\(exposure\)\""),
    ],
)
def test_error_gives_the_right_spelling(formula, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.glm(formula, data=ROWS, **{"family": "gaussian"} | options)
