"""Instruments, two-way clusters and HAC errors, from a formula on a pandas table."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import fastreg as fr

from .. import data, external, peers
from ..harness import Case, Comparison, Peer

_YEAR_COUNT, _WORKERS_PER_FIRM, _MAX_LAG = 10, 10, 30


def make_panel(row_count: int, column_count: int) -> tuple[pd.DataFrame, str]:
    """Workers in order, each at a random firm in each year, and the sum of the regressors' names."""
    rng = np.random.default_rng(3)
    X, y = data.make_problem(row_count, column_count)
    worker, year = np.divmod(np.arange(row_count), _YEAR_COUNT)
    firm = rng.integers(row_count // (_YEAR_COUNT * _WORKERS_PER_FIRM), size=row_count)
    y = y + sum(rng.normal(size=key.max() + 1)[key] for key in (worker, firm))
    regressors = data.split_named_columns(X)
    keys = {"worker": worker, "year": year, "firm": firm}
    return pd.DataFrame(regressors | keys | {"y": y}), " + ".join(regressors)


def make_fixest(formula: str, table: pd.DataFrame, vcov: str) -> Peer:
    return peers.make_external_peer(
        "R fixest", external.R, "prepare_fixest_errors", formula=formula, table=table, vcov=vcov
    )


def compare_errors(kind: str, row_count: int, column_count: int) -> Comparison:
    table, terms = make_panel(row_count, column_count)
    formula, X, y = f"y ~ {terms}", table[terms.split(" + ")].to_numpy(), table.y.to_numpy()
    options: dict[str, Any]
    if kind == "newey-west":
        options = {"cov_type": "HAC", "max_lag": _MAX_LAG}
        # fixest takes more than 30 s for a million periods.
        settings = {"maxlags": _MAX_LAG, "use_correction": True}
        case_peers = [peers.make_statsmodels(X, y, attribute="bse", cov_type="HAC", cov_kwds=settings)]
    elif kind == "driscoll-kraay":
        options = {"cov_type": "HAC", "max_lag": 2, "time": "year"}
        case_peers = [make_fixest(formula, table, "DK(2) ~ year")]
    else:
        options = {"clusters": ["worker", "firm"]}
        keys = {name: table[name].to_numpy() for name in options["clusters"]}
        case_peers = [
            make_fixest(formula, table, "~ worker + firm"),
            peers.make_pyfixest_errors(X, y, {"CRV1": "worker+firm"}, **keys),
        ]
    return Comparison(lambda: fr.ols(formula, data=table, **options).std_errors, case_peers)


def compare_two_stage(row_count: int, column_count: int) -> Comparison:
    table, terms = make_panel(row_count, column_count - 1)
    z1, z2, noise = np.random.default_rng(4).normal(size=(3, row_count))
    table = table.assign(z1=z1, z2=z2, d=z1 + z2 + noise, y=table.y + z1 + z2 + 2 * noise)
    formula = f"y ~ {terms} | worker + year | d ~ z1 + z2"
    return Comparison(
        # fixest lists the endogenous column first.
        lambda: np.roll(fr.ols(formula, data=table, clusters="worker").std_errors, 1),
        [make_fixest(formula, table, "~ worker")],
    )


CASES = [
    Case(
        "two-stage", "`ols`, instruments, worker and year effects", 1_000_000, 5, compare_two_stage, target=15
    ),
    *(
        Case(kind, f"`ols`, {description}", 1_000_000, 20, partial(compare_errors, kind), target=10)
        for kind, description in [
            ("newey-west", "Newey-West errors"),
            ("driscoll-kraay", "Driscoll-Kraay errors"),
            ("two-way", "clusters by worker and firm"),
        ]
    ),
]
