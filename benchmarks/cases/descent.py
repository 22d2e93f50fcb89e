"""Gradient descent and prediction."""

from functools import partial

import fastreg as fr

from .. import data, numpy_baselines, peers
from ..harness import Case, Comparison

STEP_COUNT = 50


def compare_descent(family: str, row_count: int, column_count: int) -> Comparison:
    # One learning rate cannot suit columns of mixed scales.
    X = data.make_standard_design(row_count, column_count)
    y = data.draw_outcome(X, family)
    learning_rate = 1 / (row_count * column_count)
    options = {"family": family, "learning_rate": learning_rate, "tol": 0, "max_iter": STEP_COUNT}
    peer = peers.make_numpy_peer(
        numpy_baselines.run_gradient_descent, X, y, family, learning_rate, STEP_COUNT, name="NumPy loop"
    )
    return Comparison(lambda: fr.gradient_descent(X, y, **options).params, [peer])


def compare_predict(family: str, row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count, family)
    fit = fr.ols(X, y) if family == "gaussian" else fr.logistic(X, y)
    peer = peers.make_numpy_peer(numpy_baselines.predict_mean, X, fit.intercept, fit.coef, family)
    return Comparison(lambda: fit.predict(X), [peer])


compare_linear, compare_logistic = partial(compare_descent, "gaussian"), partial(compare_descent, "binomial")

CASES = [
    Case(
        "descent-logistic", "`gradient_descent`, 50 steps, logistic", 10_000, 20, compare_logistic, target=2
    ),
    Case(
        "descent-logistic",
        "`gradient_descent`, 50 steps, logistic",
        1_000_000,
        20,
        compare_logistic,
        target=4,
    ),
    Case("descent-linear", "`gradient_descent`, 50 steps, linear", 1_000_000, 20, compare_linear, target=50),
    Case("predict-linear", "`predict`, linear", 1_000_000, 20, partial(compare_predict, "gaussian")),
    Case(
        "predict-logistic",
        "`predict`, logistic",
        1_000_000,
        20,
        partial(compare_predict, "binomial"),
        target=2,
    ),
]
