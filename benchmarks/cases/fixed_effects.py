"""Absorbed fixed effects with clustered errors, from a formula on a pandas table."""

from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

import fastreg as fr

from .. import external, peers
from ..harness import Case, Comparison

type Mobility = Literal["mixed", "any firm", "nearby firms"]

_YEAR_COUNT, _WORKERS_PER_FIRM, _MOVE_PROBABILITY, _MAX_NEARBY_DISTANCE = 10, 10, 0.03, 5
_GRAVITY_YEAR_COUNT = 25
# The peers' default tolerances leave errors of this size on a barely connected graph.
_TOLERANCE = 1e-4


def draw_firms(rng: np.random.Generator, worker_count: int, mobility: Mobility) -> np.ndarray:
    firm_count, shape = worker_count // _WORKERS_PER_FIRM, (worker_count, _YEAR_COUNT)
    if mobility == "mixed":
        return rng.integers(firm_count, size=shape).ravel()
    max_distance = firm_count if mobility == "any firm" else _MAX_NEARBY_DISTANCE
    moves = (rng.random(shape) < _MOVE_PROBABILITY) * rng.integers(-max_distance, max_distance + 1, shape)
    return ((rng.integers(firm_count, size=(worker_count, 1)) + moves.cumsum(axis=1)) % firm_count).ravel()


def make_table(
    rng: np.random.Generator, keys: dict[str, np.ndarray], effects: np.ndarray, column_count: int, family: str
) -> pd.DataFrame:
    """Regressors that are correlated with each other and with the `effects`, on mixed scales and offsets."""
    common = 0.3 * effects + rng.normal(size=len(effects))
    columns = [common + rng.normal(size=len(effects)) for _ in range(column_count)]
    eta = effects + 0.1 * (columns[0] - columns[-1])
    if family == "poisson":
        y = rng.poisson(np.exp(eta) * rng.gamma(4, 1 / 4, len(eta))).astype(float)
    else:
        y = eta + rng.normal(size=len(eta))
    regressors = {f"x{j}": 3.0 ** (j % 4) * (column + j) for j, column in enumerate(columns)}
    return pd.DataFrame(regressors | keys | {"y": y})


def compare_fits(
    table: pd.DataFrame, factors: str, cluster: str, family: str, preconditioner: str | None = None
) -> Comparison:
    formula = f"y ~ {' + '.join(name for name in table if name[0] == 'x')} | {factors}"
    fit = fr.ols if family == "gaussian" else partial(fr.glm, family=family)
    arguments = {"formula": formula, "table": table, "cluster": cluster, "family": family}
    is_sparse = preconditioner is not None
    return Comparison(
        lambda: fit(formula, data=table, clusters=cluster).std_errors,
        [
            peers.make_external_peer("R fixest", external.R, "prepare_fixest_effects", is_sparse, **arguments),
            peers.make_external_peer(
                "pyfixest", external.PYTHON, "prepare_pyfixest_effects", not is_sparse, **arguments,
                preconditioner=preconditioner,
            ),
        ],
        tolerance=_TOLERANCE,
    )  # fmt: skip


def compare_panel(
    factors: str,
    row_count: int,
    column_count: int,
    *,
    mobility: Mobility = "mixed",
    is_shuffled: bool = False,
    has_text_labels: bool = False,
    family: str = "gaussian",
) -> Comparison:
    rng, worker_count = np.random.default_rng(5), row_count // _YEAR_COUNT
    worker, year = np.divmod(np.arange(worker_count * _YEAR_COUNT), _YEAR_COUNT)
    keys = {"worker": worker, "firm": draw_firms(rng, worker_count, mobility), "year": 2000 + year}
    effects = sum(0.5 * rng.normal(size=key.max() + 1)[key] for name, key in keys.items() if name in factors)
    table = make_table(rng, keys, effects, column_count, family)
    if is_shuffled:
        table = table.take(rng.permutation(len(table))).reset_index(drop=True)
    if has_text_labels:
        table["worker"] = "worker-" + table.worker.astype("str")
    return compare_fits(table, factors, "worker", family, None if mobility == "mixed" else "additive")


def compare_gravity(row_count: int, column_count: int) -> Comparison:
    rng, country_count = np.random.default_rng(6), round((row_count / _GRAVITY_YEAR_COUNT) ** 0.5)
    exporter, importer, year = np.indices((country_count, country_count, _GRAVITY_YEAR_COUNT)).reshape(3, -1)
    pairs = [(exporter, year), (importer, year), (exporter, importer)]
    effects = 1 + sum(rng.normal(size=(a.max() + 1, b.max() + 1))[a, b] for a, b in pairs)
    keys = {
        "exporter": exporter,
        "importer": importer,
        "year": year,
        "pair": exporter * country_count + importer,
    }
    table = make_table(rng, keys, effects, column_count, "poisson")
    return compare_fits(table, "exporter^year + importer^year + pair", "pair", "poisson")


def make_case(
    key: str,
    description: str,
    factors: str,
    target: float,
    shape: tuple[int, int] = (1_000_000, 10),
    **options,
) -> Case:
    return Case(key, description, *shape, partial(compare_panel, factors, **options), target=target)


_TWO_WAY, _THREE_WAY = "worker + year", "worker + firm + year"
CASES = [
    make_case("worker", "`ols`, worker, rows shuffled", "worker", 10, is_shuffled=True),
    make_case("year", "`ols`, worker and year", _TWO_WAY, 15),
    make_case("firm", "`ols`, worker, year and well-mixed firms", _THREE_WAY, 10),
    make_case("shuffled", "The same, rows shuffled", _THREE_WAY, 7, is_shuffled=True),
    make_case("movers", "The same, 3% move each year to any firm", _THREE_WAY, 20, mobility="any firm"),
    make_case("nearby", "The same, to nearby firms", _THREE_WAY, 20, mobility="nearby firms"),
    make_case("text", "`ols`, worker as text and year", _TWO_WAY, 7, has_text_labels=True),
    make_case("wide", "`ols`, worker and year", _TWO_WAY, 7, (1_000_000, 50)),
    make_case("tall", "`ols`, worker and year", _TWO_WAY, 7, (10_000_000, 5)),
    make_case("counts", "Poisson, worker and year", _TWO_WAY, 6, (1_000_000, 5), family="poisson"),
    Case(
        "gravity", "Poisson gravity, 200 x 200 x 25, three factors", 1_000_000, 5, compare_gravity, target=7
    ),
]
