"""Multinomial logistic regression, against a plain NumPy Newton loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import softmax

from fastreg._design.dataset_builder import build_dataset
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family
from fastreg._model.penalties import Penalty
from fastreg._model.specification import ModelSpec
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.multinomial.driver import solve_multinomial


def fit_multinomial(X, y, n_classes, l2, weights=None, intercept=True, threads=None):
    problem = InMemoryProblem(
        build_dataset(X, y, weights=weights, intercept=intercept), ExecutionContext(threads)
    )
    spec = ModelSpec(Family("binomial", "logit"), "IRLS", intercept, Penalty(l2), tol=1e-11)
    result = solve_multinomial(problem, n_classes, spec, None, False)
    assert result.converged
    return result.coef


def run_reference_newton(X, y, n_classes, l2, weights, intercept):
    A = np.column_stack([np.full(len(y), float(intercept)), X])
    n_params = A.shape[1]
    penalty = l2 * (np.arange(n_params) > 0)
    coef = np.zeros((n_params, n_classes))
    for _ in range(14):
        probability = softmax(A @ coef, axis=1)
        score = A.T @ (weights[:, None] * (np.eye(n_classes)[y] - probability)) - penalty[:, None] * coef
        outer = (A[:, :, None] * probability[:, None, :]).reshape(len(y), -1)
        hessian = np.diag(np.repeat(penalty, n_classes)) - outer.T @ (weights[:, None] * outer)
        for c in range(n_classes):
            hessian[c::n_classes, c::n_classes] += A.T @ (A * (weights * probability[:, c])[:, None])
        # Constrain the sum of the intercepts to zero, or each of them if the model has no intercept.
        hessian[:n_classes, :n_classes] += 1 if intercept else np.eye(n_classes)
        coef += np.linalg.solve(hessian, score.ravel()).reshape(coef.shape)
    return coef


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_reach_the_optimum(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_columns = ((203, 5), (700, 19), (41, 110))[seed % 3]
    n_classes, intercept = 3 + seed % 5 * (n_columns < 100), seed % 4 != 3
    X = rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_rows, 1))
    y = (
        X @ rng.normal(size=(n_columns, n_classes)) / n_columns**0.5 + rng.gumbel(size=(n_rows, n_classes))
    ).argmax(axis=1)
    X = (X + 2) * 10 ** rng.uniform(-1, 1, n_columns)
    if seed % 2:
        X *= rng.random(X.shape) < 0.15
    weights, l2 = rng.integers(0, 4, n_rows).astype(float), 10 ** rng.uniform(-1, 1)
    coef = fit_multinomial(sparse.csr_array(X) if seed % 2 else X, y, n_classes, l2, weights, intercept)
    assert_allclose(coef, run_reference_newton(X, y, n_classes, l2, weights, intercept), rtol=1e-7, atol=1e-8)


def test_the_offset_of_a_column_changes_only_the_intercepts():
    rng = np.random.default_rng(0)
    X, y = rng.integers(-50, 50, (300, 3)).astype(float), rng.integers(4, size=300)
    assert_allclose(fit_multinomial(X + 1.7e9, y, 4, 1.0)[1:], fit_multinomial(X, y, 4, 1.0)[1:], rtol=1e-8)


def test_many_classes_and_columns_give_a_zero_gradient_for_any_thread_count():
    rng = np.random.default_rng(0)
    X, y = sparse.random(2_000, 5_000, 0.004, "csr", None, rng), rng.integers(11, size=2_000)
    coef = fit_multinomial(X, y, 11, 0.5, threads=1)
    residuals = np.eye(11)[y] - softmax(coef[0] + X @ coef[1:], axis=1)
    assert_allclose(X.T @ residuals, 0.5 * coef[1:], atol=1e-9)
    assert_allclose(residuals.sum(axis=0), 0, atol=1e-8)
    assert (coef == fit_multinomial(X, y, 11, 0.5, threads=3)).all()
