"""Hypotheses, contrasts, tests by term and comparisons of fits."""

import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr

FORMULA = "y ~ x + I(x**2) + C(city, contr.treatment('Oslo')) * z + flag"
BERGEN = "C(city, contr.treatment('Oslo'))[T.Bergen]"


def compute_wald(fit, rows, values=0):
    """The chi-square statistic from the plain covariance, for `rows` given as dicts by name."""
    matrix = np.array([[row.get(name, 0) for name in fit.names] for row in rows], float)
    differences = matrix @ fit.params - values
    return differences @ np.linalg.solve(matrix @ fit.cov @ matrix.T, differences)


@pytest.mark.parametrize(
    ("hypothesis", "rows", "values"),
    [
        ("x", [{"x": 1}], 0),
        ("x = z, flag = 0.5", [{"x": 1, "z": -1}, {"flag": 1}], [0, 0.5]),
        ("x == z == 1", [{"x": 1}, {"z": 1}], 1),
        ("I(x**2) = -x / 4; 2 z = 1e-1", [{"I(x ** 2)": 1, "x": 0.25}, {"z": 2}], [0, 0.1]),
        ("-(x - 2 * (z + 1)) * 3 = (Intercept)", [{"x": -3, "z": 6, "Intercept": -1}], -6),
        (f"{BERGEN} - `flag` = 1", [{BERGEN: 1, "flag": -1}], 1),
        ('z:C(city,contr.treatment("Oslo"))[T.Bergen]', [{f"{BERGEN}:z": 1}], 0),
        (f"{BERGEN.replace('Bergen', 'San José')}+x", [{BERGEN.replace("Bergen", "San José"): 1, "x": 1}], 0),
        (["x", "I(x ** 2)", "x"], [{"x": 1}, {"I(x ** 2)": 1}], 0),
        (("x = 1", "z"), [{"x": 1}, {"z": 1}], [1, 0]),
        ([BERGEN[:-10], BERGEN], [{BERGEN: 1}, {BERGEN.replace("Bergen", "San José"): 1}], 0),
        (f"{BERGEN[:-10]} = 1", [{BERGEN: 1}, {BERGEN.replace("Bergen", "San José"): 1}], 1),
        ((pd.DataFrame({"z": [1, 0], "x": [2, 1]}), [1, 2]), [{"z": 1, "x": 2}, {"x": 1}], [1, 2]),
        (np.eye(9)[:2], [{"Intercept": 1}, {"x": 1}], 0),
        ((np.eye(9)[1], 3), [{"x": 1}], 3),
    ],
)
@pytest.mark.parametrize("options", [{}, {"clusters": "years"}])
def test_each_form_of_a_hypothesis(data, hypothesis, rows, values, options):
    fit = fr.ols(FORMULA, data=data, **options)
    result = fit.test_hypothesis(hypothesis)
    expected = compute_wald(fit, rows, values) / len(rows)
    assert (result.df, result.denominator_df) == (len(rows), fit.test_df)
    assert_allclose(
        [result.statistic, result.p_value], [expected, stats.f.sf(expected, len(rows), fit.test_df)]
    )


def test_names_with_operators_spaces_and_digits(data):
    table = data.rename(columns={"x": "a-b", "z": "a", "years": "b", "dummy": "2020", "w": "unit price"})
    fit = fr.ols(["a-b", "a", "b", "2020", "unit price"], "y", data=table, intercept=False)
    for text, row in {
        "a-b": {"a-b": 1},
        "a - b": {"a": 1, "b": -1},
        "`2020` + 2020 * unit price": {"2020": 1, "unit price": 2020},
    }.items():
        assert_allclose(fit.test_hypothesis(f"{text} = 0").statistic, compute_wald(fit, [row]))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("xx = 0", "names 'xx', which is not a coefficient or term"),
        ("x * z = 0", "not linear"),
        ("x / 0", "divides by zero"),
        ("x - x", "involves no coefficient"),
        ("x = ", "found its end"),
        ("x > 0", "unexpected character '>'"),
        ("x z", "expected an operator"),
        ("x = 1e999", "not finite"),
        ("city = x", "term with 2 coefficients"),
        ("x, z, x = z", "'x = z' in hypothesis repeats or contradicts"),
        ("x = 0, x = 1", "repeats or contradicts"),
        ("(" * 500 + "x" + ")" * 500, "nests parentheses"),
        ("print('x')", "not a coefficient"),
        ([], "empty"),
        (np.ones(3), "a column for each of the 5 names"),
        ((np.eye(5), [1, 2]), "has 2 values"),
        (np.zeros(5), "is zero"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_hypotheses_raise(data, hypothesis, message):
    with pytest.raises(ValueError, match=message):
        fr.ols("y ~ x + z + city", data=data).test_hypothesis(hypothesis)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"+-*/=(),;:` .[]'e2", "x0", "x1", "Intercept", "1.5"]), max_size=9))
def test_any_text_gives_a_test_or_a_value_error(tokens):
    fit = fr.ols([[1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [2.9, 8.1, 7.1, 11.9, 11.0])
    try:
        p_value = fit.test_hypothesis("".join(tokens)).p_value
    except ValueError:
        return
    assert 0 <= p_value <= 1


def compute_exact_statistic(X, y, matrix, is_robust):
    with mpmath.workdps(80):
        A, y = mpmath.matrix(np.column_stack([np.ones(len(y)), X]).tolist()), mpmath.matrix(y.tolist())
        bread, R = (A.T * A) ** -1, mpmath.matrix(matrix.tolist())
        params = bread * (A.T * y)
        residuals = y - A * params
        cov = bread * mpmath.norm(residuals) ** 2 / (A.rows - A.cols)
        if is_robust:
            scores = mpmath.diag(residuals) * A
            cov = bread * (scores.T * scores) * bread
        return float(((R * params).T * (R * cov * R.T) ** -1 * (R * params))[0] / R.rows)


@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_tests_keep_their_digits_on_a_quartic_in_calendar_years(cov_type, tmp_path):
    rng = np.random.default_rng(0)
    years = np.arange(1980.0, 2020)
    X, y = years[:, None] ** np.arange(1, 5), np.sin(years / 9) + rng.normal(0, 0.3, 40)
    fit = fr.ols(X, y, cov_type=cov_type)
    fit.save(tmp_path / "fit.json")
    for matrix in (np.eye(5)[1:], np.eye(5)[2:], np.eye(5)[:1], np.eye(5), 2001.0 ** np.arange(5)[None]):
        expected = compute_exact_statistic(X, y, matrix, cov_type == "HC0")
        for stored in (fit, fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
            assert_allclose(stored.test_hypothesis(matrix).statistic, expected, rtol=1e-6)


def test_a_contrast_at_a_timestamp_keeps_its_digits():
    rng = np.random.default_rng(0)
    x, y = np.arange(50.0), rng.normal(size=50)
    actual = fr.ols(x + 1.7e15, y).estimate_contrast("Intercept + 1700000000000020 * x0")
    assert_allclose(actual, fr.ols(x - 20, y).to_frame().iloc[:1], rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_units_do_not_matter(data, scale):
    fits = [
        fr.ols("y ~ x + z", data=table, cov_type="HC1") for table in (data, data.assign(x=data.x * scale))
    ]
    assert_allclose(*(fit.test_hypothesis("x, z").statistic for fit in fits))


def test_contrasts_have_the_columns_of_to_frame(data):
    fit = fr.logistic("event ~ x + city", data=data, cov_type="HC0")
    options = {"level": 0.9, "exponentiate": True}
    pd.testing.assert_frame_equal(fit.estimate_contrast(fit.names, **options), fit.to_frame(**options))
    assert_allclose(fit.to_frame(**options)[["conf_low", "conf_high"]], np.exp(fit.conf_int(0.9)))
    assert_allclose(fit.to_frame(**options).std_error, fit.std_errors)
    assert fit.estimate_contrast("x + 1, city[T.Oslo] = x").index.tolist() == ["x + 1", "city[T.Oslo] = x"]


def test_several_targets_equal_their_own_fits(data):
    fit, single = (fr.ols(f"{y} ~ x * city", data=data, cov_type="HC2") for y in ("y + k", "k"))
    assert_allclose(fit.test_terms().loc["k"], single.test_terms())
    assert_allclose(
        fit.estimate_contrast("Intercept + x").loc["k"], single.estimate_contrast("Intercept + x")
    )
    assert_allclose(fit.compute_marginal_effects(data).loc["k"], single.compute_marginal_effects(data))
    assert_allclose(fit.compute_influence(data, target="k"), single.compute_influence(data))
    assert_allclose(fit.test_hypothesis("city", target="k").p_value, single.test_hypothesis("city").p_value)
    with pytest.raises(ValueError, match="target must be one of"):
        fit.test_hypothesis("x")


def test_aliased_and_separated_estimates_have_no_test(data):
    with pytest.warns(fr.CollinearityWarning):
        aliased = fr.ols("y ~ x + z + I(x + z) + flag", data=data)
    with pytest.warns(fr.SeparationWarning):
        separated = fr.logistic("event ~ flag + s", data=data.assign(s=data.event & (data.x > 3)))
    for fit, name, reason in ((aliased, "I(x + z)", "aliased"), (separated, "s", "separated")):
        for call in (fit.test_hypothesis, fit.estimate_contrast):
            with pytest.raises(ValueError, match=reason):
                call(f"flag + {name}")
        with pytest.raises(ValueError, match=reason):
            fit.test_terms()
        expected = fit.p_values[fit.names.index("flag")]
        assert_allclose(
            [fit.test_hypothesis("flag").p_value, fit.test_terms("flag").p_value.item()], expected
        )
    with pytest.raises(ValueError, match="aliased"):
        aliased.test_terms("x")


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
@pytest.mark.parametrize(("city", "years"), [("Oslo", 3), ("Bergen", 1), ("Bergen", 4)])
def test_terms_with_an_empty_cell_equal_comparisons_of_models(data, city, years):
    table = data[(data.city != city) | (data.years != years)]
    full, additive, without_city = (
        fr.ols(f"y ~ x + {terms}", data=table) for terms in ("city * C(years)", "city + C(years)", "C(years)")
    )
    tests = full.test_terms()
    assert tests.df.tolist() == [1, 2, 4, 7]
    assert_allclose(tests.statistic["city:C(years)"], fr.compare_fits(additive, full).statistic)
    assert_allclose(
        tests.statistic["city"], (without_city.deviance - additive.deviance) / 2 / full.dispersion
    )


def test_a_term_without_its_margins_has_all_its_blocks(data):
    fit = fr.ols("y ~ x + city:C(years)", data=data)
    assert fit.test_terms().df.to_dict() == {"x": 1, "city:C(years)": 14}


def test_singular_and_exact_covariances(data):
    clustered = fr.ols("y ~ x + z + C(years)", data=data, clusters="city")
    with pytest.raises(ValueError, match="from 3 clusters is singular"):
        clustered.test_hypothesis("C(years)")
    assert clustered.test_terms().p_value.isna().tolist() == [False, False, True]
    exact = fr.ols("I(2 * x) ~ x + z", data=data)
    assert np.isnan([exact.test_hypothesis("z").p_value, exact.estimate_contrast("z").p_value.item()]).all()
    with pytest.raises(ValueError, match="penalised"):
        fr.ols("y ~ x", data=data, l2=1).test_terms()


def test_comparison_keeps_the_digits_of_a_tiny_improvement():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    fit = fr.ols(X, y)
    y -= X @ fit.coef * (1 - 1e-6)
    large = fr.ols(X, y)
    assert_allclose(fr.compare_fits(large, fr.ols(X[:, 0], y)).statistic, large.t_values[2] ** 2, rtol=1e-6)


def test_comparison_of_different_models_raises(data):
    large = fr.glm("k ~ x + z + flag", data=data, family="poisson")
    for formula, options, message in [
        ("k ~ x", {"data": data[1:]}, "different rows"),
        ("years ~ x", {}, "outcomes"),
        ("k ~ x", {"family": "gaussian"}, "family is"),
        ("k ~ x", {"dispersion": "pearson"}, "dispersion is"),
        ("k ~ x", {"weights": "years"}, "weights"),
        ("k ~ x + z + dummy", {}, "neither is nested"),
        ("k ~ dummy + C(years)", {}, "not nested"),
        ("k ~ x", {"cov_type": "HC0"}, "same covariance"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.compare_fits(fr.glm(formula, **{"data": data, "family": "poisson"} | options), large)


def test_comparison_of_an_offset_with_a_free_coefficient(data):
    small, large = (fr.ols(formula, data=data) for formula in ("y ~ z + offset(x)", "y ~ z + x"))
    assert_allclose(fr.compare_fits(small, large).statistic, large.test_hypothesis("x = 1").statistic)
