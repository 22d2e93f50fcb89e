"""Groups and clusters of any type become sorted labels and codes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastreg._design.dataset_builder import build_dataset
from fastreg._design.group_labels import factorize_groups
from tests.support.datasets import make_table


def factorize_labels(groups):
    return factorize_groups(groups, len(groups))[:2]


@pytest.mark.parametrize("value_range", [3, 300, 70_000, 10**15])
@pytest.mark.parametrize("dtype", ["i8", ">i8", "u8", "i1", "f8", "f4", "g", "?", "U", "S", "O", "M8[ns]"])
def test_codes_agree_with_numpy(value_range, dtype):
    rng = np.random.default_rng(value_range)
    for low in (0, -value_range):
        groups = rng.choice(rng.integers(low, value_range, 3000), 10_000).astype(dtype)[:: -2 if low else 1]
        labels, codes = factorize_labels(groups)
        expected = np.unique(groups, return_inverse=True)
        assert_array_equal(labels, expected[0])
        assert_array_equal(codes, expected[1])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_strings_of_any_length_agree_with_numpy(library):
    rng = np.random.default_rng(0)
    strings = ["".join(rng.choice(["a", "\0", "å"], rng.integers(0, 20))) for _ in range(2000)]
    groups = [None, *rng.choice(np.array(strings, object), 9000)]
    labels, codes = factorize_labels(make_table(library, {"g": groups})["g"][1:])
    assert labels.tolist() == sorted(set(groups[1:]))
    assert labels[codes].tolist() == groups[1:]


def test_equal_labels_are_one_group():
    assert_array_equal(factorize_labels(np.array([0.0, -0.0, 1]))[1], [0, 0, 1])
    assert_array_equal(factorize_labels(["".join(["a", "b"]) for _ in range(3)])[1], [0, 0, 0])


def test_labels_that_numpy_would_coerce_stay_distinct():
    labels, codes = factorize_labels([(2, "b"), (1, "a"), (2, "b")])
    assert labels.tolist() == [(1, "a"), (2, "b")] and codes.tolist() == [1, 0, 1]
    assert factorize_labels(["1", 1, "1"])[0].tolist() == [1, "1"]
    assert factorize_labels([2**63 + 1, 2**63, -1])[1].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "groups",
    [
        [1, 2, None],
        [1, 2, np.nan],
        ["a", "b", np.nan],
        np.ma.masked_equal([1, 2, 3], 3),
        np.array([1, 2, "NaT"], "M8[D]"),
    ],
)
def test_a_missing_label_raises_or_drops_its_row(groups):
    with pytest.raises(ValueError, match="groups has a missing label in row 2"):
        factorize_labels(groups)
    with pytest.raises(ValueError, match="clusters has a missing label in row 2"):
        build_dataset(np.ones(3), np.ones(3), clusters=groups)
    dataset = build_dataset(np.ones(3), np.ones(3), clusters=groups, missing="drop")
    assert dataset.n_clusters == 2 and dataset.table.compute_active_mask().tolist() == [True, True, False]


def test_only_clusters_of_kept_rows_count():
    clusters = ["z", "gone", "a", None, "dropped", "z"]
    dataset = build_dataset(
        np.ones(6), [1, 1, 1, 1, np.nan, 1], None, [1, 0, 1, 0, 1, 1], None, clusters, "drop"
    )
    key = dataset.keys.clusters[0].sort_levels()
    assert key.list_labels() == ["a", "z"] and dataset.n_clusters == 2
    assert_array_equal(key.codes[[0, 2, 5]], [1, 0, 1])


def test_groups_may_name_a_pandas_column():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"g": pd.Categorical(["b", "a", "b"], ["z", "b", "a"])})
    labels, codes = factorize_groups("g", 3, frame)[:2]
    assert labels.tolist() == ["a", "b"] and codes.tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="index of groups differs"):
        factorize_groups(frame["g"][::-1], 3, pandas_indexes=[("X", frame.index)])
