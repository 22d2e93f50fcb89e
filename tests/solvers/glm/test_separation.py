"""Estimates that diverge to infinity are reported as limits, in agreement with a linear program."""

import warnings

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import null_space

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    FAMILIES,
    SEEDS,
    fit_model,
    fit_reference_model,
    make_conditioned_matrix,
    make_deterministic_settings,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")
SEPARABLE_MODELS = [
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("poisson", "log"),
    ("negative_binomial", "log"),
    ("tweedie", "log"),
]


def generate_small_problem(seed, family):
    """A few rows of small integers. About half of the seeds give a separated problem."""
    rng = np.random.default_rng(seed)
    n_rows, n_columns = rng.integers(6, 40), rng.integers(1, 6)
    X = rng.integers(-2, 3, (n_rows, n_columns)) * (
        rng.random((n_rows, n_columns)) < rng.uniform(0.1, 1, n_columns)
    )
    eta = X @ rng.normal(size=n_columns) * rng.choice([0.5, 2])
    y = (
        eta + rng.logistic(size=n_rows) > 0
        if family == "binomial"
        else rng.poisson(np.exp(np.minimum(eta - 1, 3)))
    )
    return X * 1.0, y * 1.0


def assert_matches_linear_program(X, y, family, link, convert_matrix=np.asarray):
    A, is_separated = oracles.build_design_matrix(X), oracles.find_separated_rows(X, y, family)
    if is_separated.all():
        with pytest.raises(fr.SeparationError):
            fit_model(convert_matrix(X), y, family, link)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = fit_model(convert_matrix(X), y, family, link)
    assert [warning.category for warning in caught] == [fr.SeparationWarning] * bool(is_separated.any())
    is_infinite = np.abs(null_space(A[~is_separated])).max(axis=1, initial=0) > 1e-9
    assert_array_equal(np.isinf(fit.params), is_infinite)
    assert list(fit.separated) == list(np.array(fit.names)[is_infinite])
    assert np.isnan(fit.std_errors[is_infinite]).all() and (fit.n_obs, fit.rank) == A.shape

    is_independent = oracles.find_independent_columns(A[~is_separated])
    limit = fit_reference_model(X[~is_separated][:, is_independent[1:]], y[~is_separated], family, link)
    assert_allclose(
        fit.params[~is_infinite], limit.params[~is_infinite[is_independent]], rtol=1e-6, atol=1e-6
    )
    assert_allclose(fit.predict(X)[~is_separated], limit.fitted, rtol=1e-5, atol=1e-9)
    assert_array_equal(fit.predict(X)[is_separated], y[is_separated])
    assert_allclose(fit.deviance, limit.deviance, rtol=1e-8, atol=1e-10)
    if family != "tweedie":
        assert_allclose(
            fit.std_errors[~is_infinite], limit.std_errors[~is_infinite[is_independent]], rtol=1e-6
        )


@make_deterministic_settings(250)
@given(SEEDS, st.sampled_from(SEPARABLE_MODELS))
@example(9349, ("poisson", "log"))  # the rows that are not separated are fitted exactly
@example(16707122, ("poisson", "log"))
def test_small_problems_agree_with_a_linear_program(seed, model):
    X, y = generate_small_problem(seed, model[0])
    assume(oracles.find_independent_columns(oracles.build_design_matrix(X)).all())
    assert_matches_linear_program(X, y, *model)


@make_deterministic_settings(40)
@given(SEEDS, st.sampled_from(SEPARABLE_MODELS))
def test_rare_sparse_columns_agree_with_a_linear_program(seed, model):
    rng = np.random.default_rng(seed)
    levels = rng.choice(11, 70, p=rng.dirichlet(np.full(11, 4.0)))
    values = rng.choice([1, 1, 1, 1, 2, -1], 70) if seed % 2 else 1
    X = np.c_[np.eye(11)[levels, 1:] * np.c_[values], rng.random((70, 2)) < 0.06, rng.normal(size=70)]
    y = rng.random(70) < 0.4 if model[0] == "binomial" else rng.poisson(0.5, 70)
    assume(oracles.find_independent_columns(oracles.build_design_matrix(X)).all())
    assert_matches_linear_program(X, y * 1.0, *model, convert_matrix=sparse.csr_array)


def test_duplicate_levels_with_one_outcome_are_aliased_before_they_are_separated():
    X, y = simulate_problem(6, "binomial", n_columns=1)
    levels = np.eye(12)[np.arange(120) % 12, 1:]
    y[levels[:, 0] == 1] = 1
    with pytest.warns(fr.SeparationWarning), pytest.warns(fr.CollinearityWarning):
        fit = fr.logistic(sparse.csr_array(np.c_[X, levels, levels[:, 0]]), y)
    assert (fit.separated, fit.aliased, fit.rank) == (("x1",), ("x12",), 13)


@make_deterministic_settings(150)
@given(SEEDS, st.sampled_from(SEPARABLE_MODELS))
@example(30371523, ("binomial", "probit"))  # one slope depends only on rows with |eta| > 10
def test_only_separated_rows_reach_a_limit_under_extreme_weights_and_offsets(seed, model):
    X, y = generate_small_problem(seed, model[0])
    is_separated, rng = oracles.find_separated_rows(X, y, model[0]), np.random.default_rng(seed)
    assume(not is_separated.all())
    offset = rng.normal(size=len(y)) * (3 if model[1] in ("log", "logit") else 0.5)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fit = fit_model(X, y, *model, weights=10 ** rng.uniform(0, 4, len(y)), offset=offset)
    assert_array_equal(np.isinf(fit.predict_linear(X, offset=offset)), is_separated)


@pytest.mark.parametrize("family, link", SEPARABLE_MODELS)
@pytest.mark.parametrize("n_repeats", [1, 2000])
def test_a_single_row_of_zero_outcome_in_its_own_level(family, link, n_repeats):
    X, y = simulate_problem(1, family, link)
    expected = oracles.rescale_for_repeated_rows(
        fit_reference_model(X, y, family, link), len(y), n_repeats, True
    )
    X, y = np.c_[np.tile(X, (n_repeats, 1)), np.zeros(len(y) * n_repeats)], np.tile(y, n_repeats)
    with pytest.warns(fr.SeparationWarning, match="x3"):
        fit = fit_model(np.insert(X, 77, 1, axis=0), np.insert(y, 77, 0), family, link)
    assert fit.params[4] == -np.inf
    assert_allclose(fit.params[:4], expected.params, rtol=1e-7)


def test_a_separated_reference_level_makes_its_whole_factor_infinite():
    X, y = simulate_problem(2, "binomial", n_columns=1)
    level = np.arange(120) % 3
    y[level == 0] = 1
    with pytest.warns(fr.SeparationWarning, match="Intercept"):
        fit = fr.logistic(np.c_[X, level == 1, level == 2], y)
    limit = oracles.fit_glm(np.c_[X, level == 2][level > 0], y[level > 0])
    assert_allclose(fit.params, [np.inf, limit.params[1], -np.inf, -np.inf], rtol=1e-7)
    assert_allclose(fit.predict(np.c_[X, level == 1, level == 2])[level > 0], limit.fitted, rtol=1e-7)


@pytest.mark.parametrize("scale, shift", [(1, 0), (1e-9, 0), (1e9, 0), (1, 1.7e12), (0.1, 0.3)])
def test_ties_at_the_threshold_in_any_units(scale, shift):
    x, y = np.r_[np.arange(9), 4, 4] * scale + shift, np.r_[np.arange(9) > 4, 1, 1]
    with pytest.warns(fr.SeparationWarning):
        fit = fr.logistic(x, y)
    assert_array_equal(fit.params, [-np.inf, np.inf])
    assert_allclose(fit.predict(x[:9]), [0, 0, 0, 0, 2 / 3, 1, 1, 1, 1], rtol=1e-8)


@pytest.mark.parametrize("options", [{"cov_type": "HC0"}, {"cov_type": "HC3"}])
def test_robust_errors_and_residuals_are_the_limits(options):
    X, y = simulate_problem(3, "binomial")
    indicator = np.arange(120) < 9
    y[indicator] = 1
    with pytest.warns(fr.SeparationWarning):
        fit = fr.logistic(np.c_[X, indicator], y, **options)
    oracles.assert_glm(fit.params[:4], fit.std_errors[:4], oracles.fit_glm(X[9:], y[9:], **options))
    for kind in ["response", "pearson", "deviance"]:
        assert_array_equal(fit.residuals(np.c_[X, indicator], y, kind=kind)[:9], 0)


@pytest.mark.parametrize("gap", [1e-3, 1e-6])
def test_a_narrow_overlap_is_not_separation(gap):
    x, y = np.r_[np.linspace(-1, 1, 40), -gap, gap], np.r_[np.arange(40) >= 20, 1, 0]
    fit = fr.logistic(x, y)
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(x, y))


@pytest.mark.parametrize("gap", [1, 1e-4, 1e-8])
def test_complete_separation_suggests_a_remedy(gap):
    x = np.r_[np.linspace(-1, 0, 30), np.linspace(0, 1, 30) + gap]
    with pytest.raises(fr.SeparationError, match=r"(?=.*l2)(?=.*firth)"):
        fr.logistic(x, np.arange(60) >= 30)


@pytest.mark.parametrize("family", [name for name in FAMILIES if any(name == m[0] for m in SEPARABLE_MODELS)])
def test_outcomes_that_are_all_zero_raise(family):
    with pytest.raises(fr.SeparationError):
        fit_model(simulate_problem(4)[0], np.zeros(120), family)


def test_a_zero_weight_row_does_not_prevent_separation():
    X, y = simulate_problem(5, "binomial")
    indicator = np.arange(120) < 5
    y[:5] = [0, 1, 1, 1, 1]
    with pytest.warns(fr.SeparationWarning):
        assert fr.logistic(np.c_[X, indicator], y, weights=np.arange(120) > 0).params[4] == np.inf


@make_deterministic_settings(120)
@given(SEEDS, st.sampled_from(["binomial", "poisson"]), st.integers(0, 7), st.integers(3, 9), st.booleans())
def test_an_outlier_among_nearly_collinear_columns_is_not_separation(
    seed, family, decades, outlier_decades, intercept
):
    rng = np.random.default_rng(seed)
    X, y = make_conditioned_matrix(rng, 60, 3, 10.0**decades)[0], rng.integers(0, 2, 60)
    X[0, 0], y[0] = 10.0**outlier_decades, 0
    fit = fit_model(X, y, family, intercept=intercept)
    fit_without_outlier = fit_reference_model(X[1:], y[1:], family, intercept=intercept)
    assert np.isfinite(fit.params).all() and fit.deviance >= fit_without_outlier.deviance * (1 - 1e-7)


@make_deterministic_settings(150)
@given(SEEDS, st.sampled_from(["logit", "probit", "cloglog"]))
def test_complete_separation_raises_under_extreme_weights_and_offsets(seed, link):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(9, 6)) * np.exp(rng.normal(size=(9, 6)))
    weights, offset = 10 ** rng.uniform(0, 5, 9), rng.normal(size=9) * (3 if link == "logit" else 1)
    with pytest.raises(fr.SeparationError):
        fit_model(X, X @ rng.normal(size=6) > 0, "binomial", link, weights=weights, offset=offset)
