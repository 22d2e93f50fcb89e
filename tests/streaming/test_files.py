"""A fit from Parquet or Arrow files equals the in-memory fit, and reads only what it needs."""

import struct

import pytest

import fastreg as fr
from tests.streaming.support import assert_same_fit, make_shop_frame

pa = pytest.importorskip("pyarrow")
ds = pytest.importorskip("pyarrow.dataset")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def parquet_directory(tmp_path):
    table = pa.Table.from_pandas(make_shop_frame())
    for k, (start, length) in enumerate([(0, 70), (70, 0), (70, 170)]):
        pq.write_table(table.slice(start, length), tmp_path / f"{k}.parquet", row_group_size=60)
    return tmp_path


@pytest.fixture(params=["pyarrow", "polars", "dask"])
def open_dataset(request):
    if request.param == "pyarrow":
        return ds.dataset
    if request.param == "dask":
        return pytest.importorskip("dask.dataframe").read_parquet
    return lambda parquet_directory: pytest.importorskip("polars").scan_parquet(
        parquet_directory / "*.parquet"
    )


@pytest.mark.parametrize(
    ("fit", "arguments", "options"),
    [
        (fr.ols, (["shop", "x"], ["y", "cost"]), {"cov_type": "HC2"}),
        (fr.ols, ("log(cost) ~ .",), {"l2": 1.0}),
        (fr.logistic, ("hit ~ log(z) + shop",), {"weights": "w", "offset": "o", "clusters": "town"}),
    ],
)
def test_files_equal_the_in_memory_fit(parquet_directory, open_dataset, fit, arguments, options):
    assert_same_fit(
        fit(*arguments, data=open_dataset(parquet_directory), **options),
        fit(*arguments, data=make_shop_frame(), **options),
    )


def test_only_the_needed_columns_are_read(parquet_directory, open_dataset):
    path = parquet_directory / "0.parquet"
    column = pq.read_metadata(path).row_group(0).column(list(make_shop_frame()).index("cost"))
    with path.open("r+b") as file:
        file.seek(column.dictionary_page_offset)
        file.write(b"\xff" * column.total_compressed_size)
    with pytest.raises(OSError):
        pq.read_table(path)
    assert_same_fit(
        fr.ols("y ~ log(z)", data=open_dataset(parquet_directory)),
        fr.ols("y ~ log(z)", data=make_shop_frame()),
    )


@pytest.mark.parametrize("formula", ["y ~ shoop", "y ~ log(shoop)"])
def test_an_unknown_column_raises_with_a_suggestion(parquet_directory, open_dataset, formula):
    with pytest.raises(ValueError, match="no column 'shoop'; did you mean 'shop'"):
        fr.ols(formula, data=open_dataset(parquet_directory))


def test_a_filtered_dataset_may_be_partitioned_by_a_category(tmp_path):
    frame = make_shop_frame()
    pq.write_to_dataset(pa.Table.from_pandas(frame), tmp_path, partition_cols=["shop"])
    dataset = ds.dataset(tmp_path, partitioning="hive").filter(ds.field("x") > 45)
    expected = fr.logistic("hit ~ x + shop", data=frame[frame.x > 45])
    assert_same_fit(fr.logistic("hit ~ x + shop", data=dataset), expected)


def test_a_lazy_frame_may_be_x_itself():
    frame = make_shop_frame()
    lazy = pytest.importorskip("polars").from_pandas(frame[["x", "shop"]]).lazy()
    assert_same_fit(fr.logistic(lazy, frame.hit), fr.logistic(frame[["x", "shop"]], frame.hit))


def test_the_scan_options_of_a_dataset_are_preserved(tmp_path):
    path, x = tmp_path / "rows.parquet", [0.25, 1.0, 2.0, 4.0]
    table = pa.table({"x": x, "y": [1.0, 3.0, 2.0, 5.0]})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(struct.pack("<4d", *x), struct.pack("<4d", *x[::-1])))
    verifying_format = ds.ParquetFileFormat(page_checksum_verification=True)
    with pytest.raises(OSError, match="checksum"):
        fr.ols("y ~ x", data=ds.dataset(path, format=verifying_format))


FILTERS = {
    "method": lambda dataset, first, second: dataset.filter(first).filter(second),
    "class": lambda dataset, first, second: ds.FilteredDataset(ds.FilteredDataset(dataset, first), second),
    "both": lambda dataset, first, second: ds.FilteredDataset(dataset, first).filter(second),
}


@pytest.mark.parametrize("file_format", ["parquet", "ipc"])
@pytest.mark.parametrize("kind", FILTERS)
def test_every_filter_applies_to_columns_outside_the_model(tmp_path, kind, file_format):
    frame = make_shop_frame()
    ds.write_dataset(pa.Table.from_pandas(frame), tmp_path, format=file_format, max_rows_per_group=50)
    conditions = ds.field("x") > 45, ds.field("z") < frame.z.median()
    dataset = FILTERS[kind](ds.dataset(tmp_path, format=file_format), *conditions)
    expected = fr.ols("y ~ cost", data=frame[(frame.x > 45) & (frame.z < frame.z.median())])
    assert_same_fit(fr.ols("y ~ cost", data=dataset), expected)


def test_a_filter_skips_the_files_of_other_partitions(tmp_path):
    frame = make_shop_frame().assign(half=lambda frame: frame.index % 2)
    pq.write_to_dataset(pa.Table.from_pandas(frame), tmp_path, partition_cols=["half"])
    dataset = ds.dataset(tmp_path, partitioning="hive").filter(ds.field("half") == 0)
    next(tmp_path.glob("half=1/*")).unlink()
    assert_same_fit(fr.ols("y ~ x", data=dataset), fr.ols("y ~ x", data=frame[frame.half == 0]))


@pytest.mark.parametrize("kind", FILTERS)
def test_read_ahead_of_a_filtered_dataset_is_bounded(tmp_path, kind):
    from fastreg._streaming.parquet_reader import read_tables

    group_rows, path = 10_000, tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": pa.arange(0, 100 * group_rows)}), path, row_group_size=group_rows)
    dataset = FILTERS[kind](ds.dataset(path), ds.field("x") >= 5, ds.field("x") != 7)
    baseline_bytes, row_count = pa.total_allocated_bytes(), 0
    for table in read_tables(dataset, ["x"], group_rows):
        row_count += table.num_rows
        assert pa.total_allocated_bytes() - baseline_bytes < 25 * 8 * group_rows
    assert row_count == 100 * group_rows - 6
