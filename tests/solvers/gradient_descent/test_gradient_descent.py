"""Gradient descent: with a fixed learning rate, self-tuning, and in mini-batches."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import (
    DEFAULT_LINKS,
    FAMILIES,
    MODELS,
    SEEDS,
    fit_reference_model,
    make_deterministic_settings,
    make_family_argument,
    simulate_problem,
)

pytestmark = pytest.mark.filterwarnings("error")


def run_reference_descent(
    X, y, family, learning_rate, n_steps, weights=1.0, offset=0.0, l2=0.0, intercept=True
):
    """Return the parameters after `n_steps` fixed steps, and the objective after each step."""
    A = oracles.build_design_matrix(X, intercept)
    params, history = np.zeros(A.shape[1]), []
    penalty = l2 * (np.arange(A.shape[1]) >= intercept)

    def compute_row_terms():
        return oracles.compute_row_terms(
            y, A @ params + offset, family, DEFAULT_LINKS[family], FAMILIES[family]
        )

    for _ in range(n_steps):
        params -= learning_rate * (penalty * params - A.T @ (weights * compute_row_terms()[1]))
        history.append(np.sum(weights * compute_row_terms()[0]) / 2 + penalty @ params**2 / 2)
    return params, history


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n_steps", [1, 25])
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": False, "l2": 3.0}, {"weights": np.arange(300) % 3, "offset": 0.2, "l2": 30.0}],
)
def test_a_learning_rate_gives_the_reference_steps(family, n_steps, options):
    X, y = simulate_problem(1, family, n_rows=300)
    fit = fr.gradient_descent(
        X, y, family=make_family_argument(family), learning_rate=2e-5, max_iter=n_steps, tol=0, **options
    )
    params, history = run_reference_descent(X, y, family, 2e-5, n_steps, **options)
    assert_allclose(fit.params, params, rtol=1e-10)
    assert_allclose(fit.history, history, rtol=1e-10)
    assert fit.n_iter == n_steps


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_fixed_learning_rate_stops_at_the_optimum(family):
    X, y = simulate_problem(2, family, n_columns=2)
    fit = fr.gradient_descent(X, y, family=family, learning_rate=2e-3, max_iter=100_000)
    assert fit.n_iter < 100_000
    assert_allclose(fit.params, oracles.fit_glm(X, y, family).params, rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("options", [{"tol": 0, "max_iter": 3}, {}, {"batch_size": 16}])
def test_divergence_raises_and_suggests_a_stable_learning_rate(family, options):
    X, y = simulate_problem(3, family)
    with pytest.raises(fr.ConvergenceError, match="learning_rate") as exc_info:
        fr.gradient_descent(X, y, family=family, learning_rate=5.0, **options)
    learning_rate = float(re.findall(r"learning_rate=([\d.e+-]*\d)", str(exc_info.value))[-1])
    fit = fr.gradient_descent(
        X, y, family=family, learning_rate=learning_rate, **options | {"tol": 0, "max_iter": 30}
    )
    assert fit.history[-1] < fit.history[0]


@pytest.mark.parametrize("options", [{"learning_rate": 1e-9}, {}])
def test_reaching_max_iter_before_convergence_raises(options):
    X, y = simulate_problem(4, "binomial")
    with pytest.raises(fr.ConvergenceError, match="max_iter") as exc_info:
        fr.gradient_descent(X, y, family="binomial", max_iter=2, **options)
    assert len(exc_info.value.fit.history) == 2


@make_deterministic_settings(60)
@given(SEEDS, st.sampled_from(MODELS), st.sampled_from([0, 1e3]), st.sampled_from([0, 6]), st.booleans())
def test_self_tuning_reaches_six_digits_on_raw_columns(seed, model, shift, decades, weighted):
    X, y = simulate_problem(seed, *model, n_rows=200, n_columns=4)
    X = (X + shift) * 10 ** np.random.default_rng(seed).uniform(-decades, decades, 4)
    options = {"weights": 1 + np.arange(200) % 5} if weighted else {}
    fit = fr.gradient_descent(X, y, family=make_family_argument(model[0]), link=model[1], **options)
    assert_allclose(fit.params, fit_reference_model(X, y, *model, **options).params, rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"l2": 2.0}, {"offset": np.linspace(0, 1, 120)}]
)
def test_self_tuning_converges_on_nearly_equal_columns(family, options):
    X, y = simulate_problem(5, family)
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    fit, expected = (
        fr.gradient_descent(X + 20, y, family=family, **options),
        oracles.fit_glm(X + 20, y, family, **options),
    )
    assert_allclose([*fit.params, fit.deviance], [*expected.params, expected.deviance], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_self_tuning_fits_a_quartic_in_years(family):
    X, y = np.linspace(1990, 2025, 120)[:, None] ** [1, 2, 3, 4], simulate_problem(11, family)[1]
    assert_allclose(
        fr.gradient_descent(X, y, family=family).params, oracles.fit_glm(X, y, family).params, rtol=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"learning_rate": 1e-3}, {"batch_size": 50, "max_iter": 20}])
def test_separation_is_named_as_the_cause(options):
    X, y = simulate_problem(6, "binomial")
    with pytest.raises(fr.SeparationError, match="l2"):
        fr.gradient_descent(X, X[:, 0] > 0, family="binomial", **options)
    is_separated = np.arange(len(y)) < 5
    with pytest.raises(fr.ConvergenceError, match=r"separated.*'x3'") as exc_info:
        fr.gradient_descent(np.c_[X, is_separated], np.maximum(y, is_separated), family="binomial", **options)
    assert exc_info.value.fit.params[-1] > 0


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("options", [{"learning_rate": 1e-4}, {}])
def test_mini_batches_are_reproducible_by_seed_and_approach_the_optimum(family, options):
    X, y = simulate_problem(7, family, n_rows=2000)
    options = options | {"family": family, "batch_size": 50, "max_iter": 60, "tol": 0}
    fit, same_seed_fit, other_seed_fit = (
        fr.gradient_descent(X, y, seed=seed, **options) for seed in (1, 1, 2)
    )
    assert_array_equal(fit.params, same_seed_fit.params)
    assert not np.array_equal(fit.history, other_seed_fit.history)
    assert len(fit.history) == fit.n_iter == 60
    assert_allclose(fit.deviance, oracles.fit_glm(X, y, family).deviance, rtol=0.02)


def test_mini_batches_shuffle_rows_that_are_sorted_by_outcome():
    X, y = simulate_problem(8, "binomial", n_rows=3000)
    order = np.argsort(y)
    fit = fr.gradient_descent(X[order], y[order], family="binomial", batch_size=32)
    assert_allclose(fit.deviance, oracles.fit_glm(X, y).deviance, rtol=0.005)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_one_batch_of_all_rows_equals_the_reference_descent(family):
    X, y = simulate_problem(9, family)
    fit = fr.gradient_descent(
        X, y, family=family, learning_rate=1e-3, batch_size=999, max_iter=9, tol=0, l2=2
    )
    assert_allclose(fit.params, run_reference_descent(X, y, family, 1e-3, 9, l2=2)[0], rtol=1e-10)


def test_the_fit_predicts_but_has_no_std_errors():
    X, y = simulate_problem(10, "gamma")
    fit, expected = fr.gradient_descent(X, y, family="gamma"), oracles.fit_glm(X, y, "gamma")
    assert_allclose([*fit.predict(X), fit.dispersion], [*expected.fitted, expected.dispersion], rtol=1e-6)
    with pytest.raises(ValueError, match="descent"):
        fit.conf_int()


def test_linear_descent_without_an_intercept_reads_a_stream_only_a_few_times():
    generator, passes = np.random.default_rng(0), []
    X, y = generator.normal(size=(200, 2)), 3 + generator.normal(size=200)

    def make_chunks():
        passes.append(None)
        yield X, y

    fit = fr.gradient_descent(fr.Chunks(make_chunks), intercept=False)
    assert_allclose(fit.coef, np.linalg.lstsq(X, y)[0], rtol=1e-8)
    assert_allclose(fit.null_deviance, y @ y, rtol=1e-12)
    assert len(passes) <= 10
