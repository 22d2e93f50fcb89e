"""Influence, profile intervals, variance inflation and the design matrix, against refits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr


def test_influence_equals_deleting_each_row(data):
    table = data[:40].set_index(data.index[:40] * 3 + 1)
    formula = "y ~ x * C(city, contr.sum)"
    fit = fr.ols(formula, data=table, weights="years", offset="z")
    influence = fit.compute_influence(table)
    assert influence.index.equals(table.index)
    assert_allclose(influence.leverage.sum(), fit.rank)
    for row in table.index[:5]:
        without = fr.ols(formula, data=table.drop(row), weights="years", offset="z")
        distance = (
            (table.years * (fit.predict(table) - without.predict(table)) ** 2).sum()
            / fit.rank
            / fit.dispersion
        )
        marked = fr.ols(
            formula + " + marked", data=table.assign(marked=table.index == row), weights="years", offset="z"
        )
        assert_allclose(
            influence.loc[row].iloc[1:], [marked.t_values[marked.names.index("marked")], distance]
        )
    assert_allclose(fit.compute_influence(table[:7]), influence[:7])


def test_influence_does_not_depend_on_the_offset_of_y(data):
    y = data.y + 1e13
    near, far = (fr.ols(data.x, outcome).compute_influence(data.x, outcome) for outcome in (y - 1e13, y))
    assert_allclose(far, near, rtol=1e-9)


@pytest.mark.parametrize(("seed", "link"), [(170, "cloglog"), (1417, "probit")])
def test_profiles_of_outlying_rows_under_a_non_canonical_link(seed, link):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, size=(rng.integers(8, 50), rng.integers(1, 4)))
    X[:, 0] = X[:, 0] > 1 if link == "cloglog" else X[:, 0]
    y = 2 * np.clip(X @ rng.normal(size=X.shape[1]), -5, 5) > rng.logistic(size=len(X))
    fit = fr.logistic(X, y, link=link)
    assert_bounds_reach_the_limit(
        fit, X, y, fit.compute_profile_intervals(X, y), family="binomial", link=link
    )


def test_a_row_with_its_own_level_has_leverage_one(data):
    table = data.assign(city=data.city.where(data.index > 0, "Turku"))
    influence = fr.ols("y ~ x + city", data=table).compute_influence(table)
    assert_allclose(influence.iloc[0], [1, np.nan, np.nan])


def test_other_rows_are_rejected(data):
    fit = fr.glm("k ~ x", data=data, family="poisson")
    for call in (fit.compute_influence, fit.compute_profile_intervals):
        for table in (data.assign(k=data.k[::-1].to_numpy()), pd.concat([data, data])):
            with pytest.raises(ValueError, match="needs the rows"):
                call(table)
        with pytest.raises(ValueError, match="missing value"):
            call(data.assign(k=data.k.where(data.index != 3)))
    with pytest.raises(ValueError, match="needs the rows"):
        fit.compute_profile_intervals(data[1:])
    with pytest.raises(TypeError, match="must be in memory"):
        fit.compute_influence(fr.Chunks(lambda: [data]))
    chunks = iter([data])
    with pytest.raises(ValueError, match="changed between passes"):
        fit.compute_profile_intervals(fr.Chunks(lambda: chunks))
    with pytest.raises(ValueError, match="weights is None"):
        fr.ols(data[["x"]], data.y, weights=data.years).compute_influence(data, data.y)


def assert_bounds_reach_the_limit(fit, X, y, bounds, level=0.95, **options):
    design = np.column_stack([np.ones(len(y)), X])
    for j, pair in enumerate(bounds):
        for bound in pair:
            others = np.delete(design, j, axis=1)
            deviance = fr.glm(others, y, offset=bound * design[:, j], intercept=False, **options).deviance
            assert_allclose((deviance - fit.deviance) / fit.dispersion, stats.chi2.ppf(level, 1), rtol=1e-6)
    assert (bounds[:, 0] < fit.params).all() and (fit.params < bounds[:, 1]).all()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.integers(0, 10_000),
    st.sampled_from(["logit", "probit", "cloglog", "poisson", "gamma"]),
    st.integers(14, 60),
)
def test_profile_bounds_raise_the_deviance_by_the_quantile(seed, model, row_count):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2)) @ [[1, 0.8], [0, 0.6]]
    if model in ("poisson", "gamma"):
        y = rng.poisson(np.exp(X[:, 0] - 1)) if model == "poisson" else rng.exponential(np.exp(X[:, 0]))
        options = {"family": model}
    else:
        y, options = 2 * X[:, 0] > rng.logistic(size=row_count), {"family": "binomial", "link": model}
    # These rows rule out separation.
    X, y = np.vstack([X, np.eye(3, 2), np.eye(3, 2)]), np.append(y, [1] * 3 + [model == "gamma"] * 3)
    fit = fr.glm(X, y, **options)
    assert_bounds_reach_the_limit(fit, X, y, fit.compute_profile_intervals(X, y, level=0.99), 0.99, **options)


def test_profile_keeps_its_digits_on_an_ill_conditioned_design(data):
    t = np.round(8 * data.x.to_numpy())
    near, far = (
        fr.logistic(X, data.event).compute_profile_intervals(X, data.event)[-1]
        for X in ((t[:, None] + start) ** [1, 2, 3] for start in (0, 2000))
    )
    assert_allclose(near, far, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning", "ignore::fastreg.SeparationWarning")
def test_degenerate_columns_are_nan_and_the_others_have_their_limits(data):
    data = data.assign(s=data.event & (data.z > 1), copy=data.z)
    fit, rest = fr.logistic("event ~ x + z + s + copy", data=data), data[~data.s]
    expected = fr.logistic("event ~ x + z", data=rest)
    assert_allclose(
        fit.compute_profile_intervals(data), [*expected.compute_profile_intervals(rest), *[[np.nan] * 2] * 2]
    )
    assert_allclose(fit.compute_vif(), [*expected.compute_vif(), np.nan, np.nan], rtol=1e-6)
    leverage = fit.compute_influence(data).leverage
    assert_allclose(leverage[rest.index], expected.compute_influence(rest).leverage, rtol=1e-6)
    assert leverage[data.s].isna().all()


def test_firth_leverages_sum_to_the_rank(data):
    assert_allclose(
        fr.logistic("event ~ x + city", data=data, firth=True).compute_influence(data).leverage.sum(), 4
    )


@pytest.mark.parametrize("intercept", [True, False])
def test_vif_equals_the_auxiliary_regressions(intercept):
    X, y = np.arange(1980.0, 2020)[:, None] ** np.arange(1, 4), np.sin(np.arange(40))
    auxiliary_fits = [fr.ols(np.delete(X, j, axis=1), X[:, j], intercept=intercept) for j in range(3)]
    expected = [fit.null_deviance / fit.deviance for fit in auxiliary_fits]
    assert_allclose(fr.ols(X, y, intercept=intercept).compute_vif(), expected, rtol=1e-8)


@pytest.mark.parametrize("terms", ["x + z", "0 + city * bs(x, df=4) + C(years, contr.sum) + offset(z)"])
def test_the_design_matrix_reproduces_the_fit(data, terms):
    incomplete = data.assign(x=data.x.where(data.index != 2))
    fit = fr.ols(f"y ~ {terms}", data=incomplete, missing="drop")
    matrix = fit.build_design_matrix(incomplete)
    assert_array_equal(np.isnan(matrix).any(axis=1), data.index == 2)
    assert_allclose(matrix @ fit.params, fit.predict(incomplete, offset=0))
    with pytest.raises(ValueError, match="missing value"):
        fr.ols(f"y ~ {terms}", data=data).build_design_matrix(incomplete)
