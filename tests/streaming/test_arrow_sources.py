"""Parquet paths, DuckDB relations and Arrow streams, as the data of a fit and as the rows to predict."""

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "x": RNG.normal(size=300),
        'unit "price"': RNG.uniform(1, 2, 300),
        "g": np.repeat(list("abc"), 100),
        "y": RNG.poisson(3, 300),
        "unused": [[1, 2]] * 300,
    }
)
TABLE = pa.Table.from_pandas(ROWS)
FORMULA = 'y ~ x + `unit "price"` + g'
DESIGN = np.c_[np.ones(300), ROWS.x, ROWS['unit "price"'], ROWS.g == "b", ROWS.g == "c"]


class ExportedStream:
    """Exports short batches, at most `n_exports` times."""

    def __init__(self, table=TABLE, n_exports=99):
        self.table, self.n_exports = table, n_exports

    def __arrow_c_stream__(self, requested_schema=None):
        if not self.n_exports:
            raise OSError("the stream is closed")
        self.n_exports -= 1
        return self.table.to_reader(7).__arrow_c_stream__(requested_schema)


@pytest.fixture
def sources(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(TABLE, path, row_group_size=64)
    pq.write_to_dataset(TABLE, tmp_path / "partitions", ["g"], preserve_order=True)
    return {
        "path": path,
        "text": str(path),
        "directory": tmp_path / "partitions",
        "duckdb": duckdb.connect().read_parquet(str(path)),
        "exported": ExportedStream(),
        "reader": TABLE.to_reader(7),
        "polars": pl.scan_parquet(path),
        "dask": dd.from_pandas(ROWS.drop(columns="unused"), 20),
        "chunks": fr.Chunks(lambda: [ROWS[:0], ROWS[:120], ROWS[120:]]),
    }


@pytest.mark.parametrize("kind", ["path", "text", "directory", "duckdb", "exported", "reader"])
def test_least_squares_equals_numpy(sources, kind):
    assert_allclose(fr.ols(FORMULA, data=sources[kind]).params, np.linalg.lstsq(DESIGN, ROWS.y)[0])


@pytest.mark.parametrize("kind", ["path", "duckdb", "exported"])
def test_repeated_passes_equal_the_table(sources, kind):
    options = {"family": "poisson", "cov_type": "HC1", "weights": np.arange(300) % 3}
    fit, expected = (fr.glm(FORMULA, data=data, **options) for data in (sources[kind], ROWS))
    assert_allclose([fit.params, fit.std_errors], [expected.params, expected.std_errors], rtol=1e-7)


def test_reader_is_rejected_before_it_is_consumed():
    reader = TABLE.to_reader()
    with pytest.raises(ValueError, match="only once"):
        fr.glm(FORMULA, data=reader, family="poisson")
    assert reader.read_all().num_rows == 300
    with pytest.raises(ValueError, match="no rows on a later pass"):
        fr.glm(FORMULA, data=ExportedStream(n_exports=1), family="poisson")


def test_absent_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fr.ols(FORMULA, data=tmp_path / "absent.parquet")


def test_unordered_relation_takes_only_named_columns():
    relation = duckdb.connect().from_arrow(TABLE).aggregate("g, avg(x) AS x, avg(y) AS y")
    means = ROWS.groupby("g")[["x", "y"]].mean()
    fit = fr.ols("y ~ x", data=relation)
    assert_allclose(fit.params, np.polyfit(means.x, means.y, 1)[::-1])
    with pytest.raises(ValueError, match="row order of data is undefined"):
        fr.ols("y ~ x", data=relation, weights=[1, 2, 3])
    for query in (relation, pl.from_arrow(TABLE).lazy().group_by("g").agg(pl.col("x").mean())):
        with pytest.raises(ValueError, match="row order of X is undefined"):
            fit.predict(query)


@pytest.mark.parametrize(
    "kind", ["path", "text", "directory", "duckdb", "exported", "reader", "polars", "dask", "chunks"]
)
def test_prediction_keeps_the_order_of_the_rows(sources, kind):
    fit = fr.glm("y ~ scale(x) + g", data=ROWS, family="poisson", offset='log(`unit "price"`)')
    design = np.c_[np.ones(300), (ROWS.x - ROWS.x.mean()) / ROWS.x.std(), DESIGN[:, 3:]]
    assert_allclose(fit.predict(sources[kind]), np.exp(design @ fit.params) * ROWS['unit "price"'])
    if kind != "reader":
        assert_allclose(
            fit.predict_linear(sources[kind], offset=np.arange(300)), design @ fit.params + range(300)
        )
        assert_allclose(fit.predict_interval(sources[kind]), fit.predict_interval(ROWS))


def test_prediction_of_a_dask_array():
    fit = fr.ols(DESIGN[:, 1:], ROWS.y.to_numpy())
    assert_allclose(fit.predict(da.from_array(DESIGN[:, 1:], (17, 2))), DESIGN @ fit.params)


def test_prediction_error_gives_the_first_row_of_its_chunk(sources):
    fit = fr.ols("y ~ g", data=ROWS[:200])
    with pytest.raises(ValueError, match=r"row 120 of X.*'c'"):
        fit.predict(sources["chunks"])
    with pytest.raises(ValueError, match="depends on other rows"):
        fr.ols("y ~ lag(x)", data=ROWS, missing="drop").predict(sources["chunks"])


@pytest.mark.parametrize(
    "batch", [[], pd.DataFrame(), pl.DataFrame(), ROWS[:0], ExportedStream(TABLE[:0]), fr.Chunks(list)]
)
def test_empty_batch_gives_no_predictions(batch):
    fit = fr.ols('y + x ~ g + offset(`unit "price"`)', data=ROWS)
    assert_array_equal(fit.predict(batch), np.empty((0, 2)), strict=True)
    assert fit.predict_interval(batch).shape == (0, 2, 2)
