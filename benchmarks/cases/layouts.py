"""Other layouts and options."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

import fastreg as fr

from .. import data, numpy_baselines, peers
from ..harness import Baseline, Case, Comparison

LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.column_stack([X, X[:, 0]])[:, :-1],
    "float32": lambda X: X.astype(np.float32),
    "int32": lambda X: (100 * X).astype(np.int32),
    "int64": lambda X: (100 * X).astype(np.int64),
}


def _make_contiguous_baseline(X: np.ndarray, y: np.ndarray) -> Baseline:
    return Baseline("a plain array", lambda: fr.ols(X, y), 1.5)


def compare_layout(name: str, row_count: int, column_count: int) -> Comparison:
    contiguous, y = data.make_problem(row_count, column_count)
    X = LAYOUTS[name](contiguous)
    case_peers = [
        peers.make_numpy_peer(lambda: numpy_baselines.fit_ols(np.asarray(X, float), y)),
        peers.make_intelex_ols(X, y),
    ]
    return Comparison(lambda: fr.ols(X, y).params, case_peers, _make_contiguous_baseline(contiguous, y))


def compare_weighted(row_count: int, column_count: int) -> Comparison:
    (X, y), weights = data.make_problem(row_count, column_count), data.draw_weights(row_count)
    peer = peers.make_numpy_peer(numpy_baselines.fit_weighted_ols, X, y, weights)
    return Comparison(lambda: fr.ols(X, y, weights=weights).params, [peer], _make_contiguous_baseline(X, y))


def insert_missing_values(X: np.ndarray) -> np.ndarray:
    """A copy with a missing value in 1% of the rows."""
    X = X.copy()
    indices = np.arange(50, len(X), 100)
    X[indices, indices % X.shape[1]] = np.nan
    return X


def compare_missing(row_count: int, column_count: int) -> Comparison:
    contiguous, y = data.make_problem(row_count, column_count)
    X = insert_missing_values(contiguous)
    peer = peers.make_numpy_peer(numpy_baselines.fit_complete_case_ols, X, y)
    return Comparison(
        lambda: fr.ols(X, y, missing="drop").params, [peer], _make_contiguous_baseline(contiguous, y)
    )


def compare_targets(row_count: int, column_count: int) -> Comparison:
    X = data.make_design(row_count, column_count)
    Y = np.column_stack([data.draw_outcome(X, seed=seed) for seed in range(5)])
    return Comparison(
        lambda: fr.ols(X, Y).params,
        [peers.make_numpy_peer(numpy_baselines.fit_ols, X, Y), peers.make_intelex_ols(X, Y)],
    )


def compare_aliased(row_count: int, column_count: int) -> Comparison:
    """The estimates are not unique, so the answer is the first fitted values."""
    X, y = data.make_problem(row_count, column_count)
    X = np.column_stack([X[:, :-1], X[:, 0] + X[:, 1]])
    head = numpy_baselines.add_intercept(X[:100])

    def compute_fitted_values() -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=fr.CollinearityWarning):
            return head @ np.nan_to_num(fr.ols(X, y).params)

    return Comparison(
        compute_fitted_values, [peers.make_numpy_peer(lambda: head @ numpy_baselines.fit_singular_ols(X, y))]
    )


def compare_perfect_fit(row_count: int, column_count: int) -> Comparison:
    X = data.make_design(row_count, column_count)
    y = 1 + X @ np.ones(column_count)
    return Comparison(
        lambda: fr.ols(X, y).params,
        [peers.make_numpy_peer(numpy_baselines.fit_ols, X, y), peers.make_intelex_ols(X, y)],
    )


SIZE = 1_000_000, 20

CASES = [
    Case("fortran", "`ols`, Fortran order", *SIZE, partial(compare_layout, "fortran")),
    Case("strided", "`ols`, a slice of the columns", *SIZE, partial(compare_layout, "strided")),
    Case("float32", "`ols`, float32", *SIZE, partial(compare_layout, "float32")),
    Case("int32", "`ols`, int32", *SIZE, partial(compare_layout, "int32")),
    Case("int64", "`ols`, int64", *SIZE, partial(compare_layout, "int64")),
    Case("weights", "`ols`, weights", *SIZE, compare_weighted),
    Case("dropped", "`ols`, 1% of rows dropped", *SIZE, compare_missing),
    Case("targets", "`ols`, 5 targets", *SIZE, compare_targets),
    Case("aliased", "`ols`, an aliased column", *SIZE, compare_aliased),
    Case("perfect", "`ols`, a perfect fit", *SIZE, compare_perfect_fit),
]
