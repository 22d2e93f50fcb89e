"""Leverages and intervals with categorical columns."""

import numpy as np
import pandas as pd

import fastreg as fr

from ..harness import Baseline, Case, Comparison

_FORMULA = "y ~ region * x + store"
_REGION_COUNT, _STORE_COUNT = 50, 200
_COLUMN_COUNT = 2 * _REGION_COUNT + _STORE_COUNT - 2


def make_table(row_count: int, is_binary: bool = False) -> pd.DataFrame:
    """Two factors, and a slope for each level of the first."""
    rng = np.random.default_rng(0)
    region, store = rng.integers(0, _REGION_COUNT, row_count), rng.integers(0, _STORE_COUNT, row_count)
    x = rng.normal(size=row_count)
    intercepts, slopes = rng.normal(0, 0.5, (2, _REGION_COUNT))
    y = intercepts[region] + slopes[region] * x + rng.normal(0, 0.5, _STORE_COUNT)[store]
    y += rng.logistic(size=row_count)
    columns = {"region": pd.Categorical(region), "store": pd.Categorical(store), "x": x}
    return pd.DataFrame(columns | {"y": y > 0 if is_binary else y})


def compare_hc3(row_count: int, column_count: int) -> Comparison:
    table = make_table(row_count)
    return Comparison(
        lambda: fr.ols(_FORMULA, data=table, cov_type="HC3").std_errors,
        baseline=Baseline("classical errors", lambda: fr.ols(_FORMULA, data=table).std_errors, 5),
    )


def compare_intervals(row_count: int, column_count: int) -> Comparison:
    table = make_table(row_count)
    fit = fr.ols(_FORMULA, data=table)
    return Comparison(
        lambda: fit.predict_interval(table), baseline=Baseline("`predict`", lambda: fit.predict(table), 5)
    )


def compare_firth(row_count: int, column_count: int) -> Comparison:
    table = make_table(row_count, is_binary=True)
    return Comparison(
        lambda: fr.logistic(_FORMULA, data=table, firth=True).params,
        baseline=Baseline("maximum likelihood", lambda: fr.logistic(_FORMULA, data=table).params, 10),
    )


CASES = [
    Case("hc3", "`ols`, HC3 errors", 500_000, _COLUMN_COUNT, compare_hc3),
    Case("intervals", "`predict_interval`", 500_000, _COLUMN_COUNT, compare_intervals),
    Case("firth", "`logistic`, `firth=True`", 500_000, _COLUMN_COUNT, compare_firth),
]
