"""Marginal effects against differences of predictions, and their equality on every kind of input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import fastreg as fr
from fastreg._formula.transforms import ELEMENTWISE_FUNCTIONS
from fastreg._results.post_estimation import row_reading

MEANS = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "inverse_squared": lambda eta: eta**-0.5,
}


def compute_expected_effect(fit, upper, lower, width=1.0):
    """The average of (mean at `upper` - mean at `lower`) / `width`, and its error from a numerical gradient."""
    designs = [fit.build_design_matrix(table) for table in (upper, lower)]
    offsets = [
        fit.predict_linear(table) - X @ fit.params for table, X in zip((upper, lower), designs, strict=True)
    ]

    def compute_effect(params):
        high, low = (MEANS[fit.link](X @ params + offset) for X, offset in zip(designs, offsets, strict=True))
        return np.mean((high - low) / width)

    steps = 1e-3 * np.linalg.cholesky(fit.cov).T
    gradient = [
        (compute_effect(fit.params + step) - compute_effect(fit.params - step)) / 2e-3 for step in steps
    ]
    return compute_effect(fit.params), np.linalg.norm(gradient)


def compute_expected_slope(fit, data, name, step=1e-6):
    return compute_expected_effect(
        fit, *(data.assign(**{name: data[name] + h}) for h in (step, -step)), 2 * step
    )


def get_effect(effects, name):
    return effects.loc[name, ["estimate", "std_error"]].tolist()


def soften(x):
    return np.log1p(np.exp(x))


@pytest.mark.parametrize(
    "terms",
    [
        "x",
        "x * z * city",
        "log(x):C(city, contr.sum) + z",
        "I(x * z) + I(x / (2 + dummy)) + I(2 ** x) + I(x % 1.7)",
        "poly(x, 4) * flag",
        "poly(x, 3, raw=True) + scale(sqrt(x)):z + center(x):dummy",
        "bs(x, df=6):city + z",
        "bs(log(x), df=4, degree=1)",
        "bs(x, knots=[2], lower_bound=1, upper_bound=3, extrapolation='clip')",
        "ns(x, knots=[2], lower_bound=1, upper_bound=3) * z",
        "cr(x, df=4, constraints='center')",
        "cc(x, df=4, constraints='center', lower_bound=1, upper_bound=3)",
        "np.where(z > 0, log(x), 0) + np.maximum(x - 2, 0) + np.clip(x, 1, 3) + np.minimum(x, z)",
        "soften(x - x.mean()) + x.clip(upper=2)",
        "x + offset(log(x))",
    ],
)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_slopes_follow_every_transform(data, terms, family):
    fit = fr.glm(f"k ~ {terms}", data=data, family=family)
    inside = data[(data.x > data.x.min()) & (data.x < data.x.max())]
    actual = get_effect(fit.compute_marginal_effects(inside), "x")
    assert_allclose(actual, compute_expected_slope(fit, inside, "x"), rtol=2e-5)
    assert np.isfinite(fit.compute_marginal_effects(data)).all(axis=None)


def test_every_allowlisted_function_has_its_derivative(data):
    data = data.assign(x=data.x / 5)
    binary_arguments = dict.fromkeys(("arctan2", "hypot", "maximum", "minimum", "power"), "x, 1 - x * x")
    arguments = binary_arguments | {"arccosh": "1 + x", "clip": "x, 0.3, 1 - x", "where": "z > 0, x, -x * x"}
    for name in ELEMENTWISE_FUNCTIONS:
        short_name = name.removeprefix("np.")
        if short_name not in [
            "ceil",
            "floor",
            "round",
            "sign",
            "isin",
            "isnan",
            "offset",
            "cbind",
            "pd.cut",
            "pandas.cut",
        ]:
            fit = fr.ols(f"y ~ {name}({arguments.get(short_name, 'x')})", data=data)
            actual = get_effect(fit.compute_marginal_effects(data), "x")
            assert_allclose(actual, compute_expected_slope(fit, data, "x"), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("link", ["identity", "log", "inverse_squared"])
def test_categories_and_binary_variables_give_discrete_changes(data, link):
    formula = "I(k + 4) ~ C(city, contr.treatment('Oslo')) + I(x * (city == 'Bergen'))"
    formula += " + flag * z + dummy + C(years) + years:z"
    fit = fr.glm(formula, data=data, family="gamma", link=link)
    effects = fit.compute_marginal_effects(data)
    changes = {
        "city[T.Bergen]": ("city", "Bergen", "Oslo"),
        "city[T.San José]": ("city", "San José", "Oslo"),
        "flag": ("flag", True, False),
        "dummy": ("dummy", 1, 0),
    } | {f"years[T.{level}]": ("years", level, 1) for level in range(2, 6)}
    assert set(effects.index) == {"x", "z", *changes}
    for row, (name, *levels) in changes.items():
        expected = compute_expected_effect(fit, *(data.assign(**{name: level}) for level in levels))
        assert_allclose(get_effect(effects, row), expected, rtol=1e-6, err_msg=row)


def test_steps_and_lags_are_variables_of_their_own(data):
    fit = fr.ols(
        "y ~ years + I(years >= 3) + pd.cut(x, [0, 2, 5]) + floor(z) + I(x.round()) + lag(z)",
        data=data,
        missing="drop",
    )
    effects = fit.compute_marginal_effects(data)
    pd.testing.assert_frame_equal(effects, fit.to_frame().iloc[1:])


def test_variables_selects_rows_and_avoids_an_undefined_derivative(data):
    fit = fr.ols("y ~ sqrt(w) + city + z", data=data)
    with pytest.raises(ValueError, match=r"sqrt\(w\) has no finite derivative at w = 0"):
        fit.compute_marginal_effects(data)
    assert fit.compute_marginal_effects(data, variables=["z", "city"]).index[:2].tolist() == [
        "z",
        "city[T.Oslo]",
    ]
    with pytest.raises(ValueError, match="names 'q', which is not a variable"):
        fit.compute_marginal_effects(data, variables="q")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array, pd.DataFrame])
def test_matrices_equal_the_formula(data, convert):
    X = data[["x", "z", "dummy"]].to_numpy()
    expected = fr.logistic("event ~ I(x) + z + dummy", data=data).compute_marginal_effects(data)
    assert_allclose(
        fr.logistic(convert(X), data.event).compute_marginal_effects(convert(X), data.event), expected
    )


def test_a_boolean_is_discrete_in_a_single_row(data):
    for formula in ("event ~ x + flag", "event ~ x * flag"):
        fit, row = fr.logistic(formula, data=data), {"x": 2.0, "flag": True}
        expected = fit.predict(row) - fit.predict(row | {"flag": False})
        assert_allclose(fit.compute_marginal_effects(row).estimate["flag"], expected)


@pytest.mark.parametrize(
    "terms", ["x + dummy", "bs(x, knots=[2], lower_bound=0, upper_bound=5) * dummy + city"]
)
def test_weights_repeat_rows_and_dropped_rows_do_not_count(data, terms):
    options = {"family": "poisson", "offset": "log(years)"}
    incomplete = data.assign(x=data.x.where(data.index % 7 > 0), k=data.k.where(data.index % 9 > 0))
    fit = fr.glm(
        f"k ~ {terms}", data=incomplete, weights="w", weight_kind="frequency", missing="drop", **options
    )
    repeated = incomplete.loc[data.index.repeat(data.w)].dropna()
    expected = fr.glm(f"k ~ {terms}", data=repeated, **options)
    assert_allclose(
        fit.compute_marginal_effects(incomplete), expected.compute_marginal_effects(repeated), rtol=1e-6
    )
    assert_allclose(
        fit.compute_profile_intervals(incomplete), expected.compute_profile_intervals(repeated), rtol=1e-6
    )
    influence = fit.compute_influence(incomplete)
    assert_allclose(influence.loc[repeated.index], expected.compute_influence(repeated), rtol=1e-6)
    assert influence.drop(repeated.index).isna().all(axis=None)


@pytest.mark.parametrize("terms", ["x + dummy + u", "log(x) * city + dummy + u"])
def test_streams_blocks_and_frame_libraries_agree(data, terms, tmp_path, monkeypatch):
    # `u` is binary in the first chunks only, and `dummy` is constant within most.
    data = data.sort_values("dummy", ignore_index=True).assign(
        u=lambda table: table.flag * (1 + (table.index > 200))
    )
    fit = fr.glm(f"k ~ {terms}", data=data, family="poisson", weights="years", offset="z / 5")
    expected, expected_intervals = fit.compute_marginal_effects(data), fit.compute_profile_intervals(data)
    data.to_parquet(tmp_path / "rows.parquet")
    fit.save(tmp_path / "fit.json")
    fit = fr.load(tmp_path / "fit.json")
    monkeypatch.setattr(row_reading, "_BLOCK_ROWS", 50)
    monkeypatch.setattr("fastreg._streaming.local_stream.coalesce_short_chunks", iter)
    for source in (
        data,
        data.to_dict("list"),
        pl.from_pandas(data),
        pa.Table.from_pandas(data),
        pl.from_pandas(data).lazy(),
        tmp_path / "rows.parquet",
        dd.from_pandas(data, 2),
        fr.Chunks(lambda: (data[start : start + 80] for start in range(0, len(data), 80))),
    ):
        pd.testing.assert_frame_equal(fit.compute_marginal_effects(source), expected, rtol=1e-9)
        assert_allclose(fit.compute_profile_intervals(source), expected_intervals, rtol=1e-7)


def test_bits_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 4))
    y = X[:, 0] > rng.logistic(size=len(X))
    fit = fr.logistic(X, y)
    for call in (fit.compute_marginal_effects, fit.compute_influence, fit.compute_profile_intervals):
        assert_array_equal(call(X, y, threads=1), call(X, y, threads=3))


def test_effects_keep_their_digits_in_calendar_years(data):
    fits = [
        (fr.logistic("event ~ t + I(t ** 2) + I(t ** 3)", data=table), table)
        for table in (data.assign(t=np.round(8 * data.x) + start) for start in (0, 2000))
    ]
    assert_allclose(*(fit.compute_marginal_effects(table) for fit, table in fits), rtol=1e-7)


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning", "ignore::fastreg.SeparationWarning")
@pytest.mark.parametrize("first_term", ["x", "I(x)"])
def test_degenerate_and_penalized_fits(data, first_term):
    data = data.assign(s=data.event & (data.z > 1), copy=data.z)
    effects = fr.logistic(f"event ~ {first_term} + z + s + copy", data=data).compute_marginal_effects(data)
    assert effects.loc[["s", "copy"]].isna().all(axis=None)
    rest = data[~data.s]
    expected = fr.logistic("event ~ x + z", data=rest).compute_marginal_effects(rest) * len(rest) / len(data)
    assert_allclose(effects.iloc[:2, :2], expected.iloc[:, :2], rtol=1e-6)
    penalized = fr.logistic(f"event ~ {first_term} + city", data=data, l2=1)
    effects = penalized.compute_marginal_effects(data)
    expected = np.mean(
        penalized.predict(data.assign(city="Oslo")) - penalized.predict(data.assign(city="Bergen"))
    )
    assert list(effects) == ["estimate"]
    assert_allclose(effects.estimate["city[T.Oslo]"], expected)
