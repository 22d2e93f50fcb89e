"""A fit from Dask collections equals the in-memory fit, with a local scheduler or a cluster."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastreg as fr
from tests.streaming.support import assert_same_fit, make_shop_frame

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

FRAME = make_shop_frame()
X, Y, W = FRAME[["x", "z", "o"]].to_numpy(), FRAME.hit.to_numpy(), FRAME.w.to_numpy()


def make_unknown_length_array(array, chunks):
    """The same rows, in blocks whose lengths Dask does not know."""
    return da.from_array(array, chunks=chunks)[da.ones(len(array), dtype=bool, chunks=chunks)]


def partition_frame(value, n_partitions):
    return dd.from_pandas(value, npartitions=n_partitions)


@pytest.mark.parametrize(
    "make_inputs",
    [
        lambda: (da.from_array(X, (7, 2)), da.from_array(Y, 100), W),
        lambda: (da.from_array(X, ((0, 100, 0, 140), 3)), da.from_array(Y, ((50, 0, 190),)), W),
        lambda: (
            make_unknown_length_array(X, 80),
            make_unknown_length_array(Y, 80),
            make_unknown_length_array(W, 80),
        ),
        lambda: (make_unknown_length_array(X, 80), make_unknown_length_array(Y, 100), da.from_array(W, 90)),
        lambda: (make_unknown_length_array(X, 80), make_unknown_length_array(Y, 30), W),
        lambda: (partition_frame(FRAME, 3)[["x", "z", "o"]].values, partition_frame(FRAME.hit, 5), FRAME.w),
    ],
    ids=[
        "mismatched",
        "empty",
        "unknown",
        "unknown, equal block counts",
        "unknown, unequal block counts",
        "series",
    ],
)
def test_blocks_are_matched_by_row(make_inputs):
    dask_X, dask_y, weights = make_inputs()
    fit = fr.logistic(dask_X, dask_y, weights=weights)
    assert_same_fit(fit, fr.logistic(X, dask_y.compute(), weights=W))


def test_a_frame_takes_series_with_other_partitions():
    columns = FRAME[["x", "shop"]]
    fit = fr.ols(
        partition_frame(columns, 4), partition_frame(FRAME.y, 3), clusters=partition_frame(FRAME.town, 7)
    )
    assert_same_fit(fit, fr.ols(columns, FRAME.y, clusters=FRAME.town))


@pytest.mark.parametrize("make_array", [da.from_array, make_unknown_length_array])
def test_different_lengths_raise(make_array):
    with pytest.raises(ValueError, match="y has 239 rows, but X has 240"):
        fr.ols(make_array(X, 80), make_array(Y[1:], 80))


def test_the_first_invalid_row_is_indexed_across_partitions():
    frame = FRAME.assign(x=FRAME.x.where(~FRAME.index.isin([130, 230])))
    with pytest.raises(ValueError, match=r"'x' has a missing value .* row 130"):
        fr.ols("y ~ x", data=partition_frame(frame, 5))


def test_least_squares_computes_each_partition_once():
    partition_lengths = []
    frame = partition_frame(FRAME, 20).map_partitions(
        lambda part: partition_lengths.append(len(part)) or part, meta=FRAME
    )
    assert_same_fit(fr.ols("y ~ x + shop", data=frame), fr.ols("y ~ x + shop", data=FRAME))
    assert partition_lengths == [12] * 20


def test_progress_counts_partitions(capsys):
    pytest.importorskip("tqdm")
    fr.ols("y ~ x", data=partition_frame(FRAME, 4), progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def test_workers_receive_the_variables_of_a_formula(client, capsys):
    pytest.importorskip("tqdm")
    unit, base, saturate = 10, "b", lambda z: z / (1 + z)  # noqa: F841
    formula = "y ~ I(x / unit) + saturate(z) + C(shop, contr.treatment(base))"
    fit = fr.ols(formula, data=partition_frame(FRAME, 4), clusters="town", progress=True)
    assert_same_fit(fit, fr.ols(formula, data=FRAME, clusters="town"))
    assert "100%" in capsys.readouterr().err


def test_results_are_bitwise_equal_after_a_worker_crash(client, tmp_path):
    def read_block(block, log_path, crash_at_read):
        with log_path.open("a") as file:
            file.write(".")
        if log_path.stat().st_size >= crash_at_read:
            try:
                log_path.with_suffix(".crashed").touch(exist_ok=False)
            except FileExistsError:
                return block
            os._exit(1)
        return block

    def fit_with_crash(name, crash_at_read):
        blocks = da.from_array(X, (40, 3)).map_blocks(read_block, tmp_path / name, crash_at_read, meta=X[:0])
        return fr.logistic(blocks, da.from_array(Y, 40))

    baseline, recovered = fit_with_crash("baseline", np.inf), fit_with_crash("recovered", 10)
    assert (tmp_path / "recovered.crashed").exists()
    assert_array_equal(recovered.params, baseline.params)
    assert_array_equal(recovered.std_errors, baseline.std_errors)
    assert_same_fit(recovered, fr.logistic(X, Y))
