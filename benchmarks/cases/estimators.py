"""The scikit-learn classes, each against its counterpart with default settings, and l2 with very many columns."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import fastreg as fr

from .. import data, peers
from ..harness import Case, Comparison, Peer

ESTIMATORS = {
    "LinearRegression": ("gaussian", {}),
    "Ridge": ("gaussian", {}),
    "LogisticRegression": ("binomial", {}),
    "PoissonRegressor": ("poisson", {}),
    "GammaRegressor": ("gamma", {}),
    "TweedieRegressor": ("poisson", {"power": 1.5}),
}
SHAPES = {"small": (200, 5), "tall": (200_000, 20), "wide": (5_000, 500), "sparse": (100_000, 500)}
VERY_WIDE_SHAPES = {"dense": (200, 50_000), "sparse": (20_000, 100_000)}
CLASS_COUNT = 5

# A scikit-learn class counts at the accuracy of its default settings, provided that it fits the same model.
SAME_MODEL_TOLERANCE = 0.1


def make_design(shape: str, row_count: int, column_count: int) -> Any:
    # Standardised columns are the best case for scikit-learn's L-BFGS.
    return (
        data.make_sparse_design(row_count, column_count)
        if shape == "sparse"
        else data.make_standard_design(row_count, column_count)
    )


def get_fastreg_class(name: str) -> Any:
    return getattr(import_module("fastreg.sklearn"), name)


def compare_fit(name: str, X: Any, y: np.ndarray, **settings: Any) -> Comparison:
    model = get_fastreg_class(name)
    counterpart = peers.make_estimator("scikit-learn", f"sklearn.linear_model.{name}", X, y, **settings)
    return Comparison(
        lambda: peers.get_estimator_params(model(**settings).fit(X, y)),
        [counterpart],
        tolerance=SAME_MODEL_TOLERANCE,
    )


def compare_estimator(name: str, shape: str, row_count: int, column_count: int) -> Comparison:
    family, settings = ESTIMATORS[name]
    X = make_design(shape, row_count, column_count)
    return compare_fit(name, X, data.draw_outcome(X, family), **settings)


def compare_multinomial(shape: str, row_count: int, column_count: int) -> Comparison:
    X = make_design(shape, row_count, column_count)
    y = np.argmax([data.draw_outcome(X, seed=seed) for seed in range(CLASS_COUNT)], axis=0)
    # On the sparse design, the default tolerance stops scikit-learn 10% away from the optimum.
    return compare_fit("LogisticRegression", X, y, tol=1e-5 if shape == "sparse" else 1e-4)


def compare_prediction(name: str, method: str, shape: str, row_count: int, column_count: int) -> Comparison:
    X = make_design(shape, row_count, column_count)
    model = get_fastreg_class(name)().fit(X, data.draw_outcome(X, ESTIMATORS[name][0]))

    def prepare_call() -> Any:
        counterpart = getattr(import_module("sklearn.linear_model"), name)()
        vars(counterpart).update(vars(model))
        return partial(getattr(counterpart, method), X)

    return Comparison(partial(getattr(model, method), X), [Peer("scikit-learn", prepare_call)])


def compare_penalised(family: str, shape: str, row_count: int, column_count: int) -> Comparison:
    """The peers must converge to the optimum, within the default comparison tolerance."""
    X = (
        data.make_sparse_design(row_count, column_count, 30)
        if shape == "sparse"
        else data.make_standard_design(row_count, column_count)
    )
    rng = np.random.default_rng(0)
    eta = X @ rng.standard_normal(column_count)
    y = eta / eta.std() + rng.standard_normal(row_count)
    if family == "gaussian":
        case_peers = [peers.make_estimator("scikit-learn", "sklearn.linear_model.Ridge", X, y, tol=1e-8)]
    else:
        y, path = (y > np.median(y)).astype(float), "sklearn.linear_model.LogisticRegression"
        case_peers = [
            peers.make_estimator(
                f"scikit-learn {solver}", path, X, y, solver=solver, tol=1e-12, max_iter=1_000
            )
            for solver in ("lbfgs", "newton-cg")
        ]
    return Comparison(lambda: fr.glm(X, y, family=family, l2=1.0).params, case_peers)


CASES = [
    Case(f"{name}-{shape}", f"`{name}`, {shape}", *size, partial(compare_estimator, name, shape))
    for shape, size in SHAPES.items()
    for name in ESTIMATORS
]
CASES += [
    Case(
        f"multinomial-{shape}",
        f"`LogisticRegression`, {CLASS_COUNT} classes, {shape}",
        *size,
        partial(compare_multinomial, shape),
    )
    for shape, size in SHAPES.items()
]
CASES += [
    Case(
        f"{name}-{method}-{shape}",
        f"`{name}.{method}`, {shape}",
        *size,
        partial(compare_prediction, name, method, shape),
    )
    for shape, size in SHAPES.items()
    for name, method in (("Ridge", "predict"), ("LogisticRegression", "predict_proba"))
]
CASES += [
    Case(f"{call}-l2-{shape}", f"`{call}`, `l2`, {shape}", *size, partial(compare_penalised, family, shape))
    for shape, size in VERY_WIDE_SHAPES.items()
    for call, family in (("ols", "gaussian"), ("logistic", "binomial"))
]
