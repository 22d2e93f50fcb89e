"""Search for disproportionately slow inputs: each public call, through each interface, on seeded random shapes."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import fastreg as fr

from . import data, machine, numpy_baselines, peers
from .cases import estimators
from .cases.layouts import LAYOUTS, insert_missing_values
from .harness import (
    Baseline,
    Call,
    Comparison,
    Peer,
    find_fastest_peer,
    format_duration,
    print_skipped_peers,
    run_comparison,
)

MAX_ROWS, MAX_COLUMNS = 10_000_000, 2000
MAX_ENTRIES, MAX_PRODUCTS = 4e7, 2e10  # limit a trial to a few seconds
WINDOW = 250


def _make_table(library: str, constructor: str, X: np.ndarray) -> Any:
    return getattr(import_module(library), constructor)(data.split_named_columns(X))


INPUT_FORMATS: dict[str, Callable[[np.ndarray], Any]] = {
    "array": np.asarray,
    **LAYOUTS,
    "pandas": partial(_make_table, "pandas", "DataFrame"),
    "polars": partial(_make_table, "polars", "DataFrame"),
    "pyarrow": partial(_make_table, "pyarrow", "table"),
}


@dataclass(frozen=True)
class Workload:
    """A call with its other arguments fixed. `fastreg_call` and `numpy_call` are functions of X."""

    fastreg_call: Callable[..., Any]
    numpy_call: Callable[[np.ndarray], Any] | None = None
    make_peers: Callable[[Any], list[Peer]] = lambda X: []


def make_ols_workload(X: np.ndarray, target_count: int = 1) -> Workload:
    y = np.column_stack([data.draw_outcome(X, seed=seed) for seed in range(target_count)]).squeeze()
    return Workload(
        lambda X, threads: fr.ols(X, y, threads=threads).params,
        lambda X: numpy_baselines.fit_ols(X, y),
        lambda X: [peers.make_intelex_ols(X, y)],
    )


def make_weighted_workload(X: np.ndarray) -> Workload:
    y, weights = data.draw_outcome(X), data.draw_weights(len(X))
    return Workload(
        lambda X, threads: fr.ols(X, y, weights=weights, threads=threads).params,
        lambda X: numpy_baselines.fit_weighted_ols(X, y, weights),
    )


def make_missing_workload(X: np.ndarray) -> Workload:
    y = insert_missing_values(data.draw_outcome(X)[:, None]).ravel()
    return Workload(
        lambda X, threads: fr.ols(X, y, missing="drop", threads=threads).params,
        lambda X: numpy_baselines.fit_complete_case_ols(X, y),
    )


def make_robust_workload(X: np.ndarray, kind: str) -> Workload:
    y, clusters = data.draw_outcome(X), data.draw_group_labels(len(X), max(len(X) // 100, 5))
    options = {"clusters": clusters} if kind == "cluster" else {"cov_type": kind}
    return Workload(
        lambda X, threads: fr.ols(X, y, threads=threads, **options).std_errors,
        lambda X: numpy_baselines.compute_robust_errors(X, y, kind, clusters),
    )


def make_glm_workload(X: np.ndarray, model: str) -> Workload:
    family = "binomial" if model == "logistic" else model
    y = data.draw_outcome(X, family)
    return Workload(
        lambda X, threads: fr.glm(X, y, family=family, threads=threads).params,
        lambda X: numpy_baselines.fit_irls(X, y, model),
    )


def make_descent_workload(X: np.ndarray, family: str) -> Workload:
    y, rate = data.draw_outcome(X, family), 1 / (len(X) + np.einsum("ij,ij->", X, X))
    options = {"family": family, "learning_rate": rate, "tol": 0, "max_iter": 20}
    return Workload(
        lambda X, threads: fr.gradient_descent(X, y, threads=threads, **options).params,
        lambda X: numpy_baselines.run_gradient_descent(X, y, family, rate, 20),
    )


def make_predict_workload(X: np.ndarray) -> Workload:
    fit = fr.ols(X, data.draw_outcome(X))
    return Workload(
        lambda X, threads: fit.predict(X, threads=threads),
        lambda X: numpy_baselines.predict_mean(X, fit.intercept, fit.coef, "gaussian"),
    )


def make_moments_workload(X: np.ndarray, call: str, numpy_call: Callable[[np.ndarray], Any]) -> Workload:
    return Workload(lambda X, threads: getattr(fr, call)(X, threads=threads), numpy_call)


def make_grouped_workload(X: np.ndarray) -> Workload:
    y, groups = data.draw_outcome(X), data.draw_group_labels(len(X), max(len(X) // (20 * X.shape[1]), 1))
    return Workload(
        lambda X, threads: fr.grouped(X, y, groups, threads=threads).params,
        lambda X: numpy_baselines.fit_groups(X, y, groups),
    )


def make_rolling_workload(X: np.ndarray) -> Workload:
    y, window = data.draw_outcome(X), min(WINDOW, len(X))
    return Workload(
        lambda X, threads: fr.rolling(X, y, window, threads=threads).params[window - 1 :],
        make_peers=lambda X: [peers.make_polars_ds_rolling(np.asarray(X, float), y, window)],
    )


def make_scan_workload(X: np.ndarray) -> Workload:
    y, covariates = data.draw_outcome(X), np.random.default_rng(0).standard_normal((len(X), 3))
    return Workload(
        lambda X, threads: fr.scan(X, y, covariates=covariates, threads=threads).t_values,
        lambda X: numpy_baselines.scan_variants(X, y, covariates),
    )


WORKLOADS: dict[str, Callable[[np.ndarray], Workload]] = {
    "ols": make_ols_workload,
    "ols-targets": partial(make_ols_workload, target_count=3),
    "ols-weights": make_weighted_workload,
    "ols-dropped": make_missing_workload,
    **{f"ols-{kind}": partial(make_robust_workload, kind=kind) for kind in ("HC1", "HC3", "cluster")},
    **{model: partial(make_glm_workload, model=model) for model in ("logistic", "poisson", "gamma")},
    **{
        f"descent-{family}": partial(make_descent_workload, family=family)
        for family in ("gaussian", "binomial")
    },
    "predict": make_predict_workload,
    "covariance": partial(make_moments_workload, call="covariance", numpy_call=lambda X: np.cov(X.T)),
    "correlation": partial(make_moments_workload, call="correlation", numpy_call=lambda X: np.corrcoef(X.T)),
    "standardize": partial(
        make_moments_workload, call="standardize", numpy_call=numpy_baselines.standardize_columns
    ),
    "grouped": make_grouped_workload,
    "rolling": make_rolling_workload,
    "scan": make_scan_workload,
}
GRAM_WORKLOADS = {"ols", "ols-weights", "ols-dropped", "covariance", "correlation"}
GLM_WORKLOADS = {"logistic", "poisson", "gamma"}  # few rows per column would cause separation


def compare_dense(
    call: str, input_format: str, threads: int, row_count: int, column_count: int
) -> Comparison:
    X = INPUT_FORMATS[input_format](data.make_design(row_count, column_count))
    contiguous = np.ascontiguousarray(X, float)
    workload = WORKLOADS[call](contiguous)
    case_peers = workload.make_peers(X)
    if numpy_call := workload.numpy_call:
        case_peers.append(Peer("NumPy", lambda: lambda: numpy_call(np.asarray(X, float))))
    baseline = (
        None
        if input_format == "array"
        else Baseline("a plain array", partial(workload.fastreg_call, contiguous, threads), 1.5)
    )
    return Comparison(partial(workload.fastreg_call, X, threads), case_peers, baseline)


def compare_sparse(
    call: str, input_format: str, threads: int, row_count: int, column_count: int
) -> Comparison:
    X = data.make_sparse_design(row_count, column_count).asformat(input_format)
    if call == "ols":
        y = data.draw_outcome(X)
        peer = Peer("SciPy", lambda: partial(_solve_sparse_normal_equations, X, y))
        return Comparison(lambda: fr.ols(X, y, threads=threads).params, [peer])
    y = data.draw_outcome(X, "binomial")
    return Comparison(
        lambda: fr.logistic(X, y, threads=threads).params, [peers.make_sklearn_glm(X, y, "logistic")]
    )


def _solve_sparse_normal_equations(X: sparse.spmatrix, y: np.ndarray) -> np.ndarray:
    sums = np.ones(len(y)) @ X
    G = np.block([[len(y), sums], [sums[:, None], (X.T @ X).toarray()]])
    return np.linalg.solve(G, np.r_[y.sum(), y @ X])


def compare_estimator(
    call: str, input_format: str, threads: int, row_count: int, column_count: int
) -> Comparison:
    return estimators.compare_estimator(call, input_format, row_count, column_count)


def draw_shape(rng: np.random.Generator, call: str) -> tuple[int, int]:
    """Log-uniform rows and columns, redrawn until the fit is well posed and within the size limits."""
    rows_per_column, min_rows = (20, 50) if call in GLM_WORKLOADS else (3, 10)
    while True:
        row_count = round(10 ** rng.uniform(np.log10(min_rows), np.log10(MAX_ROWS)))
        column_count = round(10 ** rng.uniform(0, np.log10(MAX_COLUMNS)))
        products = row_count * column_count**2
        if call == "rolling":  # a fit for every row
            products *= 200 if column_count < WINDOW // 2 else np.inf
        if (
            rows_per_column * column_count <= row_count <= MAX_ENTRIES / column_count
            and products <= MAX_PRODUCTS
        ):
            return row_count, column_count


def generate_trials(seed: int, filters: list[str]) -> Iterator[tuple[str, int, Call, float | None]]:
    """Yield (name, threads, build, floor) indefinitely, in repeated permutations of the combinations."""
    rng = np.random.default_rng(seed)
    combinations = [
        *itertools.product([compare_dense], WORKLOADS, INPUT_FORMATS, [1, 2]),
        *itertools.product([compare_sparse], ["ols", "logistic"], ["csr", "csc"], [1, 2]),
        *itertools.product([compare_estimator], estimators.ESTIMATORS, ["array", "sparse"], [2]),
    ]
    selected = [c for c in combinations if all(text in f"{c[1]}/{c[2]}/{c[3]}t" for text in filters)]
    while selected:
        for index in rng.permutation(len(selected)):
            build, call, input_format, threads = selected[index]
            row_count, column_count = draw_shape(rng, call)
            floor = None
            if build is compare_dense and call in GRAM_WORKLOADS:
                floor = machine.estimate_gram_floor(
                    row_count, column_count, 4 if input_format.endswith("32") else 8
                )
            name = f"{call}/{input_format}/{threads}t/{row_count}x{column_count}"
            yield name, threads, partial(build, call, input_format, threads, row_count, column_count), floor


def compute_ratios(result: dict[str, Any], floor: float | None) -> dict[str, float]:
    """fastreg's time as a multiple of each reference time that applies: higher is worse."""
    references = {}
    if peer := find_fastest_peer(result):
        references["fastest peer"] = peer[1]
    if "baseline" in result:
        references["plain array"] = result["baseline"]["seconds"]
    if floor and floor > 1e-4:  # below this, the time is the call's overhead
        references["hardware floor"] = floor
    return {name: result["seconds"] / seconds for name, seconds in references.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("filters", nargs="*", help="keep the call/format/threads that contain all of these")
    parser.add_argument("--seconds", type=float, default=300, help="start no trial after this many seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=10, help="how many trials each ranking shows")
    options = parser.parse_args()

    ratios_by_trial, failure_count, skipped_peers = {}, 0, {}
    deadline = time.perf_counter() + options.seconds
    for name, threads, build, floor in generate_trials(options.seed, options.filters):
        if time.perf_counter() > deadline:
            break
        print(name.ljust(46), end="", flush=True)
        try:
            comparison = build()
            # Only BLAS can be limited to one thread after loading, so one-thread trials omit other peers.
            case_peers = [
                p for p in comparison.peers if threads > 1 or p.name in ("NumPy", "SciPy", "scikit-learn")
            ]
            with threadpool_limits(threads):
                result = run_comparison(comparison, case_peers, round_count=1)
        except Exception as error:
            failure_count += 1
            print(f"FAILED {error!r}")
            continue
        skipped_peers |= result["skipped"]
        ratios_by_trial[name] = compute_ratios(result, floor)
        notes = [f"{ratio:.2f} of {reference}" for reference, ratio in ratios_by_trial[name].items()]
        notes += [f"[{peer} {reason}]" for peer, reason in result["rejected"].items()]
        print(format_duration(result["seconds"]).rjust(9), *notes, sep="  ")

    for reference in ("fastest peer", "plain array", "hardware floor"):
        print(f"\nfastreg's time over that of the {reference}, worst first:")
        ranked = sorted(
            ((r[reference], name) for name, r in ratios_by_trial.items() if reference in r), reverse=True
        )
        for ratio, name in ranked[: options.worst]:
            print(f"{ratio:8.2f}  {name}")
    print_skipped_peers(skipped_peers)
    print(f"\n{len(ratios_by_trial)} trials timed, {failure_count} failed")
    return 1 if failure_count or not ratios_by_trial else 0


if __name__ == "__main__":
    raise SystemExit(main())
