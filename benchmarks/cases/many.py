"""Groups, windows and scans."""

from functools import partial
from typing import Any

import numpy as np

import fastreg as fr

from .. import data, numpy_baselines, peers
from ..harness import Baseline, Case, Comparison
from ..plink_studies import COVARIATE_COUNT, compare_with_plink

WINDOW = 250
GROUP_SIZE = 100
CLUSTER_COUNT = 20


def compare_grouped(group_size: int, row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    groups = data.draw_group_labels(row_count, max(row_count // group_size, 1))

    def run_query(pds: Any, frame: Any, names: list[str]) -> Any:
        return frame.group_by("group").agg(peers.build_polars_ds_expression(pds, names))

    def read_answer(result: Any) -> np.ndarray:
        return np.array(result.sort("group")["fit"].to_list())

    case_peers = [
        peers.make_polars_ds_peer(X, y, run_query, read_answer, group=groups),
        peers.make_numpy_peer(numpy_baselines.fit_groups, X, y, groups, name="NumPy loop"),
    ]
    return Comparison(lambda: fr.grouped(X, y, groups).params, case_peers)


def compare_grouped_logistic(
    event_rate: float, limit: float, row_count: int, column_count: int
) -> Comparison:
    """At an `event_rate` of 2%, more than half of the groups of GROUP_SIZE rows are separated."""
    X, latent = data.make_problem(row_count, column_count)
    latent = latent / latent.std() + np.random.default_rng(0).logistic(size=row_count)
    y, groups = 1.0 * (latent > np.quantile(latent, 1 - event_rate)), np.arange(row_count) // GROUP_SIZE
    return Comparison(
        lambda: fr.grouped(X, y, groups, family="binomial").params,
        baseline=Baseline("one logistic fit", lambda: fr.logistic(X, y), limit),
    )


def compare_grouped_clusters(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    groups, clusters = np.arange(row_count) // GROUP_SIZE, data.draw_group_labels(row_count, CLUSTER_COUNT)
    return Comparison(
        lambda: fr.grouped(X, y, groups, clusters=clusters).std_errors,
        baseline=Baseline("without clusters", lambda: fr.grouped(X, y, groups).std_errors, 3),
    )


def compare_rolling(row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    peer = peers.make_polars_ds_rolling(X, y, WINDOW)
    return Comparison(lambda: fr.rolling(X, y, WINDOW).params[WINDOW - 1 :], [peer])


def compare_array_scan(order: str, trait_count: int, sample_count: int, variant_count: int) -> Comparison:
    G = np.asarray(data.draw_genotypes(sample_count, variant_count), order=order)
    covariates = data.make_design(sample_count, COVARIATE_COUNT)
    y = np.column_stack([data.draw_outcome(covariates, seed=seed) for seed in range(trait_count)]).squeeze()
    peer = peers.make_numpy_peer(numpy_baselines.scan_variants, G, y, covariates)
    return Comparison(lambda: fr.scan(G, y, covariates=covariates).t_values, [peer])


SCAN_SHAPE = 20_000, 20_000

CASES = [
    Case(
        "grouped", "`grouped`, shuffled groups of 50", 1_000_000, 5, partial(compare_grouped, 50), target=10
    ),
    Case("grouped-huge", "`grouped`, 4 groups", 1_000_000, 5, partial(compare_grouped, 250_000)),
    Case(
        "grouped-separated",
        "`grouped`, logistic, groups of 100, 2% events",
        500_000,
        8,
        partial(compare_grouped_logistic, 0.02, 12),
    ),
    Case(
        "grouped-logistic",
        "`grouped`, logistic, groups of 100, balanced",
        500_000,
        8,
        partial(compare_grouped_logistic, 0.5, 5),
    ),
    Case("grouped-clusters", "`grouped`, groups of 100, 20 clusters", 500_000, 8, compare_grouped_clusters),
    Case("rolling", "`rolling`, window 250", 1_000_000, 5, compare_rolling, target=10),
    Case("grouped-wide", "`grouped`, shuffled groups of 500", 200_000, 50, partial(compare_grouped, 500)),
    Case("rolling-wide", "`rolling`, window 250", 20_000, 50, compare_rolling),
    Case("rolling-wider", "`rolling`, window 250", 10_000, 100, compare_rolling),
    Case(
        "scan-array", "`scan`, linear, int8 array", *SCAN_SHAPE, partial(compare_array_scan, "F", 1), target=4
    ),
    Case("scan-traits", "`scan`, linear, 50 traits", *SCAN_SHAPE, partial(compare_array_scan, "F", 50)),
    Case(
        "scan-bed",
        "`scan`, linear, `.bed`",
        *SCAN_SHAPE,
        partial(compare_with_plink, "bed", "gaussian", 0),
        target=4,
    ),
    Case(
        "scan-logistic",
        "`scan`, logistic, `.bed`",
        *SCAN_SHAPE,
        partial(compare_with_plink, "bed", "binomial", 0),
        target=4,
    ),
    Case(
        "scan-missing",
        "`scan`, `.bed`, 1% missing",
        *SCAN_SHAPE,
        partial(compare_with_plink, "bed", "gaussian", 0.01),
        target=30,
    ),
    Case(
        "scan-by-sample", "`scan`, int8 array in C order", 20_000, 5_000, partial(compare_array_scan, "C", 1)
    ),
]
