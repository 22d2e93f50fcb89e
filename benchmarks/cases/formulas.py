"""Contrasts and spline bases."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import fastreg as fr

from ..harness import Baseline, Case, Comparison

LEVEL_COUNT = 200


def _make_table(row_count: int) -> Any:
    rng = np.random.default_rng(0)
    labels = np.array([f"level {k}" for k in range(LEVEL_COUNT)])
    codes, (a, b, noise) = rng.integers(LEVEL_COUNT, size=row_count), rng.normal(size=(3, row_count))
    y = a + 0.3 * np.sin(codes) + noise
    return import_module("pandas").DataFrame({"s": labels[codes], "a": a, "b": b, "y": y, "event": y > 0})


def compare_contrast_fit(
    outcome: str, options: dict[str, Any], row_count: int, column_count: int
) -> Comparison:
    fit_model = partial(fr.ols if outcome == "y" else fr.logistic, data=_make_table(row_count), **options)
    baseline = Baseline("treatment coding", lambda: fit_model(f"{outcome} ~ a + C(s)"), 2)
    return Comparison(lambda: fit_model(f"{outcome} ~ a + C(s, contr.sum)"), baseline=baseline)


def compare_contrast_prediction(row_count: int, column_count: int) -> Comparison:
    table = _make_table(row_count)
    fit, treatment_fit = (fr.ols(f"y ~ a + {term}", data=table) for term in ("C(s, contr.sum)", "C(s)"))
    baseline = Baseline("treatment coding", lambda: treatment_fit.predict(table), 2)
    return Comparison(lambda: fit.predict(table), baseline=baseline)


def compare_splines(row_count: int, column_count: int) -> Comparison:
    table, terms = _make_table(row_count), "bs(a, df=8) + bs(b, df=8)"
    build_matrix = import_module("formulaic").model_matrix
    baseline = Baseline("formulaic's model matrix alone", lambda: build_matrix(terms, table), 1 / 3)
    return Comparison(lambda: fr.ols(f"y ~ {terms}", data=table), baseline=baseline)


CONTRAST_SHAPE = 500_000, LEVEL_COUNT

CASES = [
    Case("sum-ols", "`ols`, sum contrasts", *CONTRAST_SHAPE, partial(compare_contrast_fit, "y", {})),
    Case(
        "sum-hc1",
        "`ols`, sum contrasts, HC1",
        *CONTRAST_SHAPE,
        partial(compare_contrast_fit, "y", {"cov_type": "HC1"}),
    ),
    Case(
        "sum-logistic",
        "`logistic`, sum contrasts",
        *CONTRAST_SHAPE,
        partial(compare_contrast_fit, "event", {}),
    ),
    Case("sum-predict", "`predict`, sum contrasts", *CONTRAST_SHAPE, compare_contrast_prediction),
    Case("splines", "`ols`, two B-spline bases", 500_000, 16, compare_splines),
]
