"""The sums of the passes for theta and for multinomial models, against mpmath and NumPy."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.table import CategoricalColumns, Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family


@pytest.mark.parametrize("theta", [1e-12, 1e-3, 0.7, 7.9, 8.0, 300.0, 1e9, 1e25])
@pytest.mark.parametrize(
    ("count", "mean"),
    [(0, 0.3), (1, 4.0), (7, 6.999), (250, 3.0), (3, 1e9), (1e15, 1.0000001e15), (1e38, 1e37)],
)
def test_theta_terms_keep_their_relative_accuracy(theta, count, mean):
    source = TableSource(Table(1, [], [np.array([float(count)])]), ExecutionContext())
    family = Family("negative_binomial", "identity", theta)
    pass_spec = PassSpec(ReductionKind.THETA, 1, False, family=family.code, vectors=np.array([[mean]]))
    totals = source.compute_sums(pass_spec).totals
    with mpmath.workdps(120):
        t, y, mu = map(mpmath.mpf, (theta, count, mean))
        u = (y - mu) / (mu + t)
        expected = {
            SumStatistic.SATURATED_SCORE: mpmath.psi(0, y + t) - mpmath.psi(0, t) - mpmath.log1p(y / t),
            SumStatistic.DEVIANCE_SCORE: u - mpmath.log1p(u),
            SumStatistic.SATURATED_SLOPE: mpmath.psi(1, y + t) - mpmath.psi(1, t) + y / (t * (y + t)),
            SumStatistic.DEVIANCE_SLOPE: -u * u / (y + t),
        }
    for statistic, value in expected.items():
        tolerance = 1e-11 if statistic == SumStatistic.SATURATED_SLOPE else 3e-13
        assert_allclose(totals[statistic], float(value), rtol=tolerance, err_msg=str(statistic))


@pytest.mark.parametrize(("n_rows", "n_classes", "n_levels"), [(37, 2, 3), (300, 4, 3), (9000, 3, 60)])
def test_multinomial_sums_match_numpy(n_rows, n_classes, n_levels):
    rng = np.random.default_rng(n_rows)
    dense, codes = rng.normal(size=(n_rows, 3)), rng.integers(n_levels, size=n_rows)
    labels, clusters = rng.integers(n_classes, size=n_rows), rng.integers(5, size=n_rows)
    weights = rng.integers(3, size=n_rows) * 0.7
    levels = CategoricalColumns(codes, np.arange(-1, n_levels - 1, dtype=np.int32), n_levels - 1)
    source = TableSource(Table(n_rows, [levels, dense], [labels], weights), ExecutionContext(), clusters, 5)
    X = np.column_stack([np.ones(n_rows), np.eye(n_levels)[codes, 1:], dense])
    vectors = rng.normal(size=(n_classes - 1, X.shape[1]))
    pass_spec = PassSpec(ReductionKind.NEWTON, X.shape[1], vectors=vectors, n_classes=n_classes)

    probabilities = softmax(np.column_stack([np.zeros(n_rows), X @ vectors.T]), axis=1)
    p = probabilities[:, 1:]
    scores = (X[:, :, None] * (weights[:, None] * (np.eye(n_classes)[labels, 1:] - p))[:, None]).reshape(
        n_rows, -1
    )
    curvatures = weights[:, None, None] * p[:, :, None] * (np.eye(n_classes - 1) - p[:, None])
    blocks = [[(X.T * curvatures[:, c, d]) @ X for d in range(n_classes - 1)] for c in range(n_classes - 1)]
    sums = source.compute_sums(pass_spec)
    assert_allclose(sums.gradient, scores.sum(axis=0), atol=1e-10)
    assert_allclose(sums.matrix, np.transpose(blocks, (2, 0, 3, 1)).reshape(sums.matrix.shape), atol=1e-10)
    deviance = -2 * weights @ np.log(probabilities[np.arange(n_rows), labels])
    assert_allclose(sums.totals[SumStatistic.DEVIANCE], deviance, rtol=1e-13)
    meat = source.compute_sums(pass_spec._replace(kind=ReductionKind.SANDWICH)).matrix
    assert_allclose(meat, scores.T @ scores, atol=1e-9)
    cluster_pass = pass_spec._replace(kind=ReductionKind.CLUSTER_SCORES, needs_matrix=False)
    assert_allclose(
        source.compute_sums(cluster_pass).output[:, 0], np.eye(5)[clusters].T @ scores, atol=1e-10
    )
