"""Least squares and correlation."""

from functools import partial

import numpy as np

import fastreg as fr

from .. import data, numpy_baselines, peers
from ..harness import Case, Comparison


def compare_ols(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    case_peers = [
        peers.make_numpy_peer(numpy_baselines.fit_ols, X, y),
        peers.make_intelex_ols(X, y),
        peers.make_polars_ds_ols(X, y),
        peers.make_sklearn_ols(X, y),
    ]
    if column_count <= 20:  # on wider data its SVD would take a large fraction of the total run time
        case_peers.append(peers.make_statsmodels(X, y))
    return Comparison(lambda: fr.ols(X, y).params, case_peers)


def compare_ill_conditioned(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_ill_conditioned_problem(row_count, column_count)
    case_peers = [
        peers.make_numpy_peer(numpy_baselines.fit_lstsq, X, y, name="NumPy lstsq"),
        peers.make_intelex_ols(X, y),
    ]
    return Comparison(lambda: fr.ols(X, y).params, case_peers)


def compare_robust_errors(kind: str, row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    case_peers = [
        peers.make_numpy_peer(numpy_baselines.compute_robust_errors, X, y, kind),
        peers.make_polars_ds_errors(X, y, kind),
        peers.make_statsmodels(X, y, attribute="bse", cov_type=kind),
        peers.make_pyfixest_errors(X, y, kind),
    ]
    return Comparison(lambda: fr.ols(X, y, cov_type=kind).std_errors, case_peers)


def compare_clustered_errors(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    clusters = data.draw_group_labels(row_count, row_count // 100)
    case_peers = [
        peers.make_numpy_peer(numpy_baselines.compute_robust_errors, X, y, "cluster", clusters),
        peers.make_statsmodels(X, y, attribute="bse", cov_type="cluster", cov_kwds={"groups": clusters}),
        peers.make_pyfixest_errors(X, y, {"CRV1": "cluster"}, cluster=clusters),
    ]
    return Comparison(lambda: fr.ols(X, y, clusters=clusters).std_errors, case_peers)


def compare_correlation(row_count: int, column_count: int) -> Comparison:
    X = data.make_design(row_count, column_count)
    return Comparison(
        lambda: fr.correlation(X), [peers.make_numpy_peer(np.corrcoef, X.T, name="NumPy corrcoef")]
    )


CASES = [
    Case("ols", "`ols`", 100, 5, compare_ols, target=2),
    Case("ols", "`ols`", 10_000, 20, compare_ols, target=2),
    Case("ols", "`ols`", 4_000_000, 4, compare_ols, target=6, single_gram_pass=True),
    Case("ols", "`ols`", 200_000, 100, compare_ols, target=3, single_gram_pass=True, floor_target=0.85),
    Case("ols", "`ols`", 50_000, 500, compare_ols, target=1.4, single_gram_pass=True, floor_target=0.9),
    Case("ols", "`ols`", 1_000_000, 20, compare_ols, target=7, single_gram_pass=True, floor_target=0.6),
    Case("ill-conditioned", "`ols`, ill-conditioned", 1_000_000, 20, compare_ill_conditioned, target=5),
    Case("hc1", "`ols`, HC1 errors", 1_000_000, 20, partial(compare_robust_errors, "HC1"), target=6),
    Case("hc3", "`ols`, HC3 errors", 1_000_000, 20, partial(compare_robust_errors, "HC3")),
    Case("clusters", "`ols`, shuffled clusters of 100", 1_000_000, 20, compare_clustered_errors),
    Case("correlation", "`correlation`", 1_000_000, 20, compare_correlation, target=8, single_gram_pass=True),
]
