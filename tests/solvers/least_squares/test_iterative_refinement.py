"""Large fits with aliased columns or tiny residuals meet the accuracy guarantee without double-double sums.

Rows are repeated, so that their rounding errors add up and do not average out.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.driver import run_least_squares
from tests.support import oracles
from tests.support.problems import SEEDS, make_conditioned_matrix, make_deterministic_settings

N_ROWS, WIDTH, N_REPEATS = 61, 16, 200
REPEATED_ROWS = np.tile(np.arange(N_ROWS), N_REPEATS)


def generate_problem(seed, condition=3.0, offset=0.0, noise=1.0):
    rng = np.random.default_rng(seed)
    X = (make_conditioned_matrix(rng, N_ROWS, WIDTH, condition)[0] + offset) * 10 ** rng.uniform(-3, 3, WIDTH)
    coef = rng.normal(size=WIDTH) * (rng.random(WIDTH) < 0.7) / X.std(axis=0)
    return X, X @ coef + noise * rng.normal(size=N_ROWS), rng


def uses_double_double(X, y):
    return run_least_squares(
        InMemoryProblem(build_dataset(X[REPEATED_ROWS], y[REPEATED_ROWS]), ExecutionContext()), 1
    ).use_double_double


@make_deterministic_settings(60)
@given(SEEDS, st.sampled_from([1, 30, 1000]), st.sampled_from([0, 5, 1e6]), st.integers(2, 17), st.booleans())
def test_nearly_perfect_fits(seed, condition, offset, decades, weighted):
    X, y, rng = generate_problem(seed, condition, offset, 10.0**-decades)
    intercept = seed % 4 > 0
    row_options = (
        {"weights": rng.integers(1, 5, N_ROWS) / 3, "offset": rng.normal(size=N_ROWS)} if weighted else {}
    )
    y = y + row_options.get("offset", 0)
    fit = fr.ols(
        X[REPEATED_ROWS],
        y[REPEATED_ROWS],
        intercept=intercept,
        **{name: row[REPEATED_ROWS] for name, row in row_options.items()},
    )
    expected = oracles.rescale_for_repeated_rows(
        oracles.fit_ols(X, y, intercept=intercept, **row_options), N_ROWS, N_REPEATS
    )
    if expected.deviance > 1e-20 * N_REPEATS * (y @ y):
        oracles.assert_least_squares(fit.params, fit.std_errors, expected)
    else:
        assert_allclose(
            fit.predict(X, offset=row_options.get("offset")),
            expected.fitted[:N_ROWS],
            atol=1e-13 * abs(y).max(),
        )
        assert np.all(
            np.abs(fit.params - expected.params) <= 1e-10 * np.abs(expected.params) + expected.std_errors
        )


@pytest.mark.parametrize("noise", [1e-5, 1e-9, 0])
def test_a_perfect_fit_needs_no_double_double_and_is_accurate(noise):
    X, y, _ = generate_problem(0, noise=noise)
    assert not uses_double_double(X, y)
    fit = fr.ols(X[REPEATED_ROWS], np.c_[y, 3 * y][REPEATED_ROWS])
    for k, target in enumerate([y, 3 * y]):
        expected = oracles.rescale_for_repeated_rows(oracles.fit_ols(X, target), N_ROWS, N_REPEATS)
        oracles.assert_least_squares(fit.params[:, k], fit.std_errors[:, k], expected)


def test_integers_that_fit_exactly():
    X, coef = np.random.default_rng(0).integers(-9, 9, (N_ROWS, WIDTH)), np.arange(WIDTH)
    fit = fr.ols(X[REPEATED_ROWS], (X @ coef + 7)[REPEATED_ROWS])
    assert_allclose(fit.params, np.r_[7, coef], rtol=1e-15, atol=1e-25)
    assert fit.deviance < 1e-30


@pytest.mark.parametrize("noise", [1, 1e-7])
@pytest.mark.parametrize(
    "derive_column",
    [lambda X: X[:, 3], lambda X: 0 * X[:, 0], lambda X: 0 * X[:, 0] + 0.1, lambda X: X[:, :9].sum(axis=1)],
    ids=["copy", "zeros", "constant", "rounded total"],
)
def test_aliased_columns_need_no_double_double(derive_column, noise):
    X, y, _ = generate_problem(1, offset=2, noise=noise)
    X_aliased = np.insert(X, 9, derive_column(X), axis=1)
    assert not uses_double_double(X_aliased, y)
    with pytest.warns(fr.CollinearityWarning, match="x9"):
        fit = fr.ols(X_aliased[REPEATED_ROWS], y[REPEATED_ROWS])
    expected = oracles.rescale_for_repeated_rows(oracles.fit_ols(X, y), N_ROWS, N_REPEATS)
    oracles.assert_least_squares(np.delete(fit.params, 10), np.delete(fit.std_errors, 10), expected)
    X_distant = 100 * X[:5]
    assert_allclose(
        fit.predict(np.insert(X_distant, 9, derive_column(X_distant), axis=1)),
        oracles.build_design_matrix(X_distant) @ expected.params,
    )
    with pytest.raises(ValueError, match="x9"):
        fit.predict(X_aliased[:1] + 1e-3 * np.eye(WIDTH + 1)[9])


@pytest.mark.parametrize("seed", range(8))
def test_a_dependency_among_correlated_columns_holds_far_from_the_data(seed):
    rng = np.random.default_rng(seed)
    X = make_conditioned_matrix(rng, 20_000, WIDTH, 300)[0]
    X_train, X_distant = np.c_[X, X[:, 0] - 2 * X[:, 7]], 1e6 * rng.normal(size=(50, WIDTH))
    y = rng.normal(size=len(X))
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols(X_train, y, weights=rng.uniform(1, 2, len(X)) if seed % 2 else None)
    assert_allclose(
        fit.predict(np.c_[X_distant, X_distant[:, 0] - 2 * X_distant[:, 7]]),
        fit.intercept + X_distant @ fit.coef[:-1],
    )


@pytest.mark.parametrize("gap", [1e-6, 1e-8, 1e-9])
def test_a_column_that_float64_cannot_distinguish_from_a_copy_is_kept(gap):
    X, y, rng = generate_problem(2)
    X[:, 5] = X[:, 4] + gap * X[:, 4].std() * rng.normal(size=N_ROWS)
    fit = fr.ols(X[REPEATED_ROWS], y[REPEATED_ROWS])
    oracles.assert_least_squares(
        fit.params,
        fit.std_errors,
        oracles.rescale_for_repeated_rows(oracles.fit_ols(X, y), N_ROWS, N_REPEATS),
    )


@pytest.mark.parametrize("scale", [1e-170, 1e-305])
def test_a_column_whose_squares_underflow_is_not_treated_as_constant(scale):
    X, y, _ = generate_problem(3)
    X[:, 5] *= scale
    with pytest.raises(ValueError, match="x5"):
        fr.ols(X[REPEATED_ROWS], y[REPEATED_ROWS])
