"""Errors name the argument, column and row of the first invalid value, and the cause of excessive width."""

import numpy as np
import pytest
from scipy import sparse

from fastreg._design import width_limits
from fastreg._design.dataset_builder import build_dataset
from fastreg._design.width_limits import check_design_width


def make_arguments(**changes):
    """Valid arguments with 100,000 rows, modified by each ``name=(index, value)`` in `changes`."""
    arguments = {"X": np.ones((100_000, 3))} | {name: np.ones(100_000) for name in ("y", "weights", "offset")}
    for name, (index, value) in changes.items():
        arguments[name][index] = value
    return arguments


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("changes", "missing", "message"),
    [
        ({"X": ((90_000, 1), np.nan)}, "raise", "X column 'x1' has a missing value .* row 90000;"),
        ({"X": ((7, 2), -np.inf), "y": (3, np.nan)}, "drop", r"X column 'x2' is infinite \(-inf\) in row 7"),
        ({"X": (7, [np.nan, np.inf, np.nan])}, "drop", "X column 'x1' is infinite"),
        ({"X": ((7, 2), np.nan), "y": (3, np.nan)}, "raise", "y has a missing value .* row 3;"),
        ({"weights": (5, -2)}, "raise", "weights must be zero or positive, but row 5 holds -2.0"),
        ({"offset": (5, np.inf)}, "raise", "offset is infinite"),
        ({"y": (9, 1.5)}, "raise", "y must be at most 1, but row 9 holds 1.5"),
    ],
)
def test_the_first_invalid_value_is_named(convert, changes, missing, message):
    arguments = make_arguments(**changes)
    dataset = build_dataset(convert(arguments.pop("X")), **arguments, missing=missing)
    with pytest.raises(ValueError, match=message):
        dataset.check_values(lambda y: y <= 1, "at most 1")


def test_excluded_rows_may_hold_invalid_values():
    arguments = make_arguments(X=((slice(2), 0), [np.inf, np.nan]), y=(slice(3), 9), weights=(0, 0))
    with pytest.raises(ValueError, match="row 2 holds 9"):
        build_dataset(**arguments, missing="drop").check_values(lambda y: y <= 1, "at most 1")


@pytest.mark.parametrize("labels", [["a", "b", None], ["a", "a", None]])
def test_a_missing_level_is_named_by_its_column_and_its_row_in_the_stream(labels):
    dataset = build_dataset({"x": [1, 2, 3], "city": labels, "z": [1, 2, 3]}, None)
    dataset.first_row = 1000
    with pytest.raises(ValueError, match=r"X column 'city' has a missing value .* row 1002;"):
        dataset.check_values()


@pytest.mark.parametrize(
    ("n_levels", "repeat_count", "limit"),
    [(50_000, 1, "limit is 20,000"), (30_000, 3, "limit is 20,000"), (3_000, 1, "degrees of freedom")],
)
def test_an_id_column_is_rejected_with_the_cause(n_levels, repeat_count, limit):
    table = {"x": 1.0, "customer": np.arange(n_levels).astype(str).repeat(repeat_count)}
    with pytest.raises(ValueError, match=f"GB of memory.*{limit}.*'customer'.*{n_levels:,} levels"):
        check_design_width((dataset := build_dataset(table, None)).schema, dataset.table.n_rows, 2)


def test_width_is_checked_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr(width_limits, "get_memory_limit", lambda: 1e9)
    dataset = build_dataset(sparse.csr_array((3, 5_000)), None)
    check_design_width(dataset.schema, dataset.table.n_rows, 4)
    with pytest.raises(
        ValueError, match=r"5,000 columns need 1\.2 GB of memory, and this process may use 1\.0"
    ):
        check_design_width(dataset.schema, dataset.table.n_rows, 6)


def test_a_wide_interaction_is_rejected_before_its_columns_are_built():
    pytest.importorskip("formulaic")
    with pytest.raises(ValueError, match=r"'C\(a\):C\(b\)'"):
        build_dataset("0 + C(a):C(b)", None, {"a": np.arange(15_000), "b": np.arange(15_000)})
