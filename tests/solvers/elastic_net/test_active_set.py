"""The quadratic solver, against KKT conditions recomputed in NumPy."""

import numpy as np
import pytest

from fastreg._solvers.elastic_net.active_set import ActiveSet
from tests.support.kkt import compute_violations


@pytest.mark.parametrize("seed", range(8))
def test_solutions_satisfy_kkt_conditions(seed):
    rng = np.random.default_rng(seed)
    solver = ActiveSet(1)
    for _ in range(60):
        n_rows, width = rng.integers(2, 80, 2)
        X = rng.normal(size=(n_rows, width)) + rng.choice([0, 1, 10]) * rng.normal(size=(n_rows, 1))
        X[:, rng.integers(width, size=3)] = X[:, rng.integers(width, size=3)] * rng.choice([1, -1, 2, 0], 3)
        y = X[:, :2].sum(axis=1) + rng.normal(size=n_rows)
        X *= 10.0 ** (rng.choice([0, 3]) * rng.uniform(-1, 1, width))
        norms = np.linalg.norm(X, axis=0)
        factors = rng.choice([0, 0.5, 1, 1, 1, 1, 2], width) * norms
        l1, l2 = rng.choice([0, 1e-3, 0.1, 1, 3]), rng.choice([0, 0, 1e-6, 1])
        lower = rng.choice([-np.inf, 0, -1], width, p=rng.dirichlet([2, 1, 1])) / (norms + (norms == 0))
        upper = rng.choice([np.inf, 0, 1], width, p=rng.dirichlet([4, 1, 1])) / (norms + (norms == 0))
        start = None if rng.random() < 0.5 else np.clip(rng.normal(size=width) / (1 + norms), lower, upper)
        coef = solver.minimize(X.T @ X, X.T @ y, l1, l2, factors, factors**2, lower, upper, start)
        scores = X.T @ (y - X @ coef) - l2 * factors**2 * coef
        rounding_error = 1e-13 * norms * (np.linalg.norm(y) + norms @ abs(coef))
        assert ((lower <= coef) & (coef <= upper)).all()
        violations = compute_violations(scores, coef, l1 * factors, lower, upper)
        assert (violations <= 1e-9 * l1 * factors + rounding_error).all()


def test_first_of_two_duplicate_columns_gets_the_coefficient():
    gram, score = np.full((2, 2), 4.0), np.full(2, 9.0)
    assert ActiveSet(2).minimize(gram, score, 1, 0, 1, 1, -np.inf, np.inf).tolist() == [2, 0]
