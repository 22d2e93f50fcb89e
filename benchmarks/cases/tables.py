"""Tables, categories, sparse matrices and formulas."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

import fastreg as fr

from .. import data, external, peers
from ..harness import Baseline, Case, Comparison

# One destination has a single flight, so its estimate is infinite. glum diverges slowly there, and
# needs this tolerance to bring the other estimates within 1e-6.
FLIGHTS_TOLERANCE = 4e-6


def _sample_flights(row_count: int) -> tuple[Any, np.ndarray]:
    table, is_late = data.load_flights()
    step = max(len(table) // row_count, 1)
    table = table[::step].reset_index(drop=True)
    for name in data.FLIGHT_CATEGORICAL_COLUMNS:
        table[name] = table[name].cat.remove_unused_categories()
    return table, is_late[::step]


def compare_categories(row_count: int, column_count: int) -> Comparison:
    table, is_late = _sample_flights(row_count)
    peer = peers.make_glum(table, is_late, "logistic", FLIGHTS_TOLERANCE)
    return Comparison(lambda: fr.logistic(table, is_late).params, [peer])


def compare_strings(row_count: int, column_count: int) -> Comparison:
    table, is_late = _sample_flights(row_count)
    text = table.astype(dict.fromkeys(data.FLIGHT_CATEGORICAL_COLUMNS, str))
    settings = {"family": "binomial", "drop_first": True, "gradient_tol": FLIGHTS_TOLERANCE}
    peer = peers.make_external_peer(
        "glum", external.PYTHON, "prepare_glum_on_strings", table=text, y=is_late, settings=settings
    )
    return Comparison(lambda: fr.logistic(text, is_late).params, [peer])


def compare_csr(row_count: int, column_count: int) -> Comparison:
    table, is_late = _sample_flights(row_count)
    row_pointers = np.arange(len(table) + 1)
    dummies = [
        sparse.csr_matrix((np.ones(len(table)), table[name].cat.codes, row_pointers))[:, 1:]
        for name in data.FLIGHT_CATEGORICAL_COLUMNS
    ]
    X = sparse.hstack(
        [*dummies, sparse.csr_matrix(table[data.FLIGHT_NUMERIC_COLUMNS].to_numpy())], format="csr"
    )
    peer = peers.make_sklearn_glm(X, is_late, "logistic")
    return Comparison(lambda: fr.logistic(X, is_late).params, [peer])


def compare_formula(row_count: int, column_count: int) -> Comparison:
    table, is_late = _sample_flights(row_count)
    text, table_with_outcome = "late ~ " + " + ".join(table.columns), table.assign(late=is_late)
    baseline = Baseline("the table call", lambda: fr.logistic(table, is_late), 1.5)
    return Comparison(lambda: fr.logistic(text, data=table_with_outcome), baseline=baseline)


def compare_numeric_table(library: str, constructor: str, row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count, column_count)
    table = getattr(import_module(library), constructor)(data.split_named_columns(X))
    return Comparison(lambda: fr.ols(table, y), baseline=Baseline("an array", lambda: fr.ols(X, y), 1.5))


FLIGHTS_SHAPE = 327_346, 7

CASES = [
    Case(
        "flights-categories",
        "`logistic`, nycflights13, 5 categories",
        *FLIGHTS_SHAPE,
        compare_categories,
        target=8,
    ),
    Case("flights-csr", "`logistic`, nycflights13 as CSR", FLIGHTS_SHAPE[0], 139, compare_csr, target=6),
    Case("flights-strings", "`logistic`, nycflights13 as strings", *FLIGHTS_SHAPE, compare_strings),
    Case("flights-formula", "`logistic`, nycflights13 by formula", *FLIGHTS_SHAPE, compare_formula),
    Case("pandas", "`ols`, pandas", 1_000_000, 20, partial(compare_numeric_table, "pandas", "DataFrame")),
    Case("polars", "`ols`, Polars", 1_000_000, 20, partial(compare_numeric_table, "polars", "DataFrame")),
    Case("pyarrow", "`ols`, PyArrow", 1_000_000, 20, partial(compare_numeric_table, "pyarrow", "table")),
]
