"""Key columns, the arguments that give them, and the bars of a formula."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._design.dataset_builder import build_dataset
from fastreg._formula.formula_parts import FormulaParts, split_formula

TABLE = {
    "y": [1.0, 2, 4, 3, 7, 5],
    "x": [1.0, 0, 2, 5, 3, 3],
    "a": ["q", "p", "q", "p", "r", "q"],
    "b": [7, 7, -3, 7, 7, 7],
}


def list_row_labels(key):
    labels = key.list_labels()
    return [labels[code] for code in key.codes]


@pytest.mark.parametrize("make_table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_a_key_with_several_roles_is_encoded_once(make_table):
    dataset = build_dataset("y ~ .", None, make_table(TABLE), clusters=["a", "a^b"], absorb=["a:b", "b"])
    keys = dataset.keys
    assert dataset.schema.names == ("x",)
    assert keys.absorbed[0] is keys.clusters[1]
    assert list_row_labels(keys.absorbed[0]) == list(zip(TABLE["a"], TABLE["b"], strict=True))
    assert keys.absorbed[0].sort_levels().list_labels() == [("p", 7), ("q", -3), ("q", 7), ("r", 7)]
    assert keys.absorbed[0].is_nested_in(keys.clusters[0], None)
    assert not keys.clusters[0].is_nested_in(keys.absorbed[1], None)


@pytest.mark.parametrize("seed", range(12))
def test_codes_match_the_labels_of_active_rows(seed):
    rng = np.random.default_rng(seed)
    n_rows, spread = 200, [5, 150, 2**40][seed % 3]
    first = rng.integers(-spread * (seed % 2), spread, n_rows) + 10**6 * (seed % 4 // 2)
    second = np.where(rng.random(n_rows) < 0.1, np.nan, rng.integers(0, 3 + 20 * seed, n_rows))
    weights = rng.integers(0, 3, n_rows)
    table = {"y": np.ones(n_rows), "x": np.ones(n_rows), "a": first, "b": second}
    keys = build_dataset("y ~ x", None, table, weights, missing="drop", absorb=["a", "a:b"]).keys
    kept_mask = (weights > 0) & ~np.isnan(second)
    for restricted_mask in (kept_mask, kept_mask & (first % 2 == 0)):
        rows = np.flatnonzero(restricted_mask)
        expected_labels = [list(first[rows]), list(zip(first[rows], second[rows], strict=True))]
        for key, expected in zip(keys.restrict(restricted_mask).absorbed, expected_labels, strict=True):
            assert [list_row_labels(key)[row] for row in rows] == expected
            assert key.sort_levels().list_labels() == sorted(set(expected))
            assert key.codes.min() >= 0 and key.codes.max() < key.n_levels


def test_keys_as_arrays():
    first, second = np.array(TABLE["b"]), np.arange(6) % 2
    for value in (
        {"f": first, "g": second},
        [first, second],
        np.c_[first, second],
        pd.DataFrame({0: first, 1: second}),
    ):
        keys = build_dataset(np.ones(6), np.ones(6), clusters=value).keys.clusters
        assert list(map(list_row_labels, keys)) == [list(first), list(second)]


def test_index_levels_are_keys():
    table = pd.DataFrame(TABLE).assign(b=[1, 2, 1, 2, 1, 2])
    indexed = table.set_index(["a", "b"])
    for formula, options in [
        ("y ~ x | b", {"clusters": ["a", "b"]}),
        ("y ~ x", {"cov_type": "HAC", "time": "b"}),
    ]:
        fit, expected = (fr.ols(formula, data=data, **options) for data in (indexed, table))
        assert_allclose(fit.std_errors, expected.std_errors)
        assert_allclose(fit.predict(indexed), expected.predict(table))


def test_invalid_keys_raise():
    with pytest.raises(ValueError, match="absorb has a missing label in row 1 of 'a'"):
        build_dataset("y ~ x", None, TABLE | {"a": ["p", None, *"pqpq"]}, absorb="a:b")
    with pytest.raises(ValueError, match="no column 'c'"):
        build_dataset("y ~ x", None, TABLE, clusters=["a", "c"])
    with pytest.raises(ValueError, match="'f' has 2 rows"):
        build_dataset("y ~ x", None, TABLE, clusters={"f": [1, 2]})
    with pytest.raises(ValueError, match="time applies only to cov_type='HAC'"):
        fr.ols("y ~ x", data=TABLE, time="b")
    with pytest.raises(ValueError, match="give it once"):
        fr.ols("y ~ x | a", data=TABLE, absorb="b")


@pytest.mark.parametrize("clusters", ["a:b", ["a^b"], {"pair": np.array([0, 1, 2, 1, 3, 0])}, list("abcbda")])
def test_combined_cluster_key_in_chunks(clusters):
    table = pd.DataFrame(TABLE)
    expected = fr.ols("y ~ x", data=table, clusters=[0, 1, 2, 1, 3, 0]).std_errors
    for data in (table, fr.Chunks(lambda: [table[:2], table[2:]]), pl.LazyFrame(TABLE)):
        assert_allclose(fr.ols("y ~ x", data=data, clusters=clusters).std_errors, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x | f + a:b + a^c", FormulaParts("y ~ x", (("f",), ("a", "b"), ("a", "c")))),
        ("y ~ I(a | b) | C(`f | g`) | d ~ z", FormulaParts("y ~ I(a | b)", (("f | g",),), "d", "z")),
        ("y ~ 1 | d + log(e) ~ z", FormulaParts("y ~ 1", (), "d + log(e)", "z")),
        ("y ~ x | 0 | d ~ z", FormulaParts("y ~ x", (), "d", "z")),
    ],
)
def test_formula_is_split_at_its_bars(formula, expected):
    assert split_formula(formula) == expected


@pytest.mark.parametrize("rest", ["", "f | g", "d ~ z | f", "f[x]", "a * b", "f +", "~ z", "| f"])
def test_invalid_bars_raise(rest):
    with pytest.raises(ValueError, match=r"cannot be parsed|varying slopes"):
        split_formula(f"y ~ x | {rest}")
