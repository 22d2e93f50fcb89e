"""Many targets, wide designs and the public kernels."""

import warnings

import numpy as np
from scipy.linalg import cho_factor, cho_solve

import fastreg as fr
from fastreg import kernels

from .. import data, numpy_baselines, peers
from ..harness import Baseline, Case, Comparison

TARGET_COUNT = 2_000


def compare_many_targets(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    Y = np.random.default_rng(0).random((row_count, TARGET_COUNT))
    Y += y[:, None]
    return Comparison(lambda: fr.ols(X, Y).params, [peers.make_numpy_peer(numpy_baselines.fit_ols, X, Y)])


def compare_wide_ols(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    return Comparison(lambda: fr.ols(X, y).params, [peers.make_numpy_peer(numpy_baselines.fit_ols, X, y)])


def compare_underdetermined(row_count: int, column_count: int) -> Comparison:
    """`lstsq` returns the minimum-norm solution, so it is a baseline and not a peer."""
    X, y = data.make_problem(row_count, column_count)

    def fit_without_warnings() -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=fr.CollinearityWarning):
            return fr.ols(X, y).params

    return Comparison(
        fit_without_warnings, baseline=Baseline("NumPy lstsq", lambda: np.linalg.lstsq(X, y), 10)
    )


def compare_cholesky_solve(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(2 * row_count, column_count)
    A, b = kernels.gram(X, y)
    peer = peers.make_numpy_peer(lambda: cho_solve(cho_factor(A), b), name="SciPy cho_solve")
    return Comparison(lambda: kernels.cholesky_solve(A, b), [peer])


def compare_normal_equations(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    peer = peers.make_numpy_peer(lambda: np.linalg.solve(X.T @ X, X.T @ y))
    return Comparison(lambda: kernels.cholesky_solve(*kernels.gram(X, y)), [peer])


CASES = [
    Case("many-targets", "`ols`, 2,000 targets", 20_000, 20, compare_many_targets, target=1.5),
    Case("wide-ols", "`ols`", 12_000, 1_500, compare_wide_ols, target=1.2),
    Case("underdetermined", "`ols`, more columns than rows", 100, 3_000, compare_underdetermined),
    Case("cholesky-solve", "`kernels.cholesky_solve`", 50, 50, compare_cholesky_solve, target=1.5),
    Case("cholesky-solve", "`kernels.cholesky_solve`", 500, 500, compare_cholesky_solve),
    Case("cholesky-solve", "`kernels.cholesky_solve`", 2_000, 2_000, compare_cholesky_solve),
    Case("normal-equations", "`kernels.gram` and `cholesky_solve`", 60, 3, compare_normal_equations),
]
