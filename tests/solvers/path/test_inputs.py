"""Every kind of input gives the path of the equivalent float64 array."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from fastreg._streaming import local_stream
from tests.solvers.path.support import assert_cv_matches_loop, assert_path_is_optimal, assert_same_path
from tests.solvers.path.test_optimality import make_problem
from tests.streaming.support import make_array_chunks, make_shop_frame, make_table_chunks

# The ridge term makes the coefficients of all levels unique.
OPTIONS = {"l1_ratio": 0.7, "penalties": 12, "min_ratio": 0.01}
OUTCOMES = [("y", "gaussian"), ("count", "poisson")]


@pytest.fixture(autouse=True)
def disable_chunk_coalescing(monkeypatch):
    monkeypatch.setattr(local_stream, "coalesce_short_chunks", iter)


@pytest.mark.parametrize(("outcome", "family"), OUTCOMES)
@pytest.mark.parametrize("n_levels", [4, 40, 400])
def test_categories_equal_their_indicators(outcome, family, n_levels):
    frame = make_shop_frame(n_rows=300).assign(
        level=np.random.default_rng(0).integers(n_levels, size=300).astype(str)
    )
    path = fr.fit_path(
        f"{outcome} ~ x + shop + level",
        data=frame,
        family=family,
        weights="w",
        offset="o",
        cv="size",
        **OPTIONS,
    )
    frame = frame[frame.w > 0]
    indicators = pd.get_dummies(frame[["x", "shop", "level"]], dtype=float, prefix_sep="[")
    X = indicators[[name.rstrip("]") for name in path.names[1:]]].to_numpy()
    y, options = (
        frame[outcome].to_numpy(),
        {"weights": frame.w.to_numpy(), "offset": frame.o.to_numpy(), "l1_ratio": 0.7},
    )
    assert_path_is_optimal(path, X, y, family, **options)
    assert_cv_matches_loop(path, X, y, frame["size"].to_numpy(), family, **options)


def test_a_first_level_that_a_training_set_lacks_has_no_coefficient():
    frame = make_shop_frame()
    path = fr.fit_path("y ~ x + shop", data=frame, weights=frame.z, cv="shop", l1_ratio=0, penalties=[10, 1])
    X = np.column_stack([frame.x, pd.get_dummies(frame.shop)])
    assert_cv_matches_loop(
        path, X, frame.y.to_numpy(), frame.shop.to_numpy(), weights=frame.z.to_numpy(), l1_ratio=0
    )


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("n_columns", [5, 530])
@pytest.mark.parametrize(
    "convert",
    [
        np.float32,
        np.int16,
        np.asfortranarray,
        np.ma.array,
        sparse.csc_array,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    ],
)
def test_dtypes_and_layouts(family, n_columns, convert):
    X, y = make_problem(0, family, 61, n_columns)
    X, options = np.round(X * 10), {"family": family, "cv": 2, **OPTIONS, "min_ratio": 0.2}
    assert_same_path(fr.fit_path(convert(X), y, **options), fr.fit_path(X, y, **options))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("n_columns", [5, 250])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, pl.DataFrame, sparse.csr_array])
def test_missing_values(family, n_columns, convert):
    X, y = make_problem(1, family, 70, n_columns)
    folds, options = np.arange(70.0) % 3, {"family": family, **OPTIONS, "min_ratio": 0.2}
    X[0, -1] = y[1] = folds[2] = np.nan
    path = fr.fit_path(convert(X), y, cv=folds, missing="drop", **options)
    assert_same_path(path, fr.fit_path(convert(X[3:]), y[3:], cv=folds[3:], **options))
    assert path.get_fit(0).n_obs == 67
    with pytest.raises(ValueError, match="row 0"):
        fr.fit_path(convert(X), np.nan_to_num(y), cv=3, **options)


@pytest.mark.parametrize(("outcome", "family"), OUTCOMES)
@pytest.mark.parametrize("cv", [None, 4, "town", "shop"])
def test_chunks(outcome, family, cv):
    frame, formula = make_shop_frame(), f"{outcome} ~ x + z + shop"
    options = {
        "family": family,
        "weights": "w",
        "offset": "o",
        "cv": cv,
        **OPTIONS,
        "penalties": 5,
        "min_ratio": 0.2,
    }
    expected = fr.fit_path(formula, data=frame, **options)
    assert_same_path(fr.fit_path(formula, data=make_table_chunks(frame, (1, 101)), **options), expected)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_dask_arrays_and_lazy_frames(family):
    dask_array = pytest.importorskip("dask.array")
    X, y = make_problem(2, family, 200, 3)
    options = {"family": family, "penalties": 4, "min_ratio": 0.5}
    expected = fr.fit_path(X, y, cv=3, **options)
    assert_same_path(fr.fit_path(dask_array.from_array(X, (70, 3)), y, cv=3, **options), expected)
    frame = pl.DataFrame(X, schema=["x0", "x1", "x2"]).with_columns(y=y, fold=np.arange(200) % 3)
    expected = fr.fit_path(X, y, cv=np.arange(200) % 3, **options)
    assert_same_path(fr.fit_path("y ~ .", data=frame.lazy(), cv="fold", **options), expected)


def test_least_squares_reads_a_stream_once():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(400, 3))
    y = X @ [1, 2, 3] + 1e-7 * rng.normal(size=400)
    chunks, options = iter([(X[:150], y[:150]), (X[150:], y[150:])]), {"cv": 5, "penalties": [1, 1e-6]}
    assert_same_path(fr.fit_path(fr.Chunks(lambda: chunks), **options), fr.fit_path(X, y, **options))


def test_random_folds_of_a_stream_whose_order_changes_raise():
    X, y = make_problem(4, "poisson", 60, 2)
    rng = np.random.default_rng(0)
    chunks = fr.Chunks(lambda: [(X[order], y[order]) for order in [rng.permutation(60)]])
    with pytest.raises(ValueError, match="rows of the folds changed"):
        fr.fit_path(chunks, family="poisson", cv=3)


def test_accumulators():
    frame = make_shop_frame()
    accumulator = sum(
        fr.Accumulator().update("y ~ x + shop", data=part) for part in (frame[:100], frame[100:])
    )
    assert_same_path(fr.fit_path(accumulator, **OPTIONS), fr.fit_path("y ~ x + shop", data=frame, **OPTIONS))
    with pytest.raises(ValueError, match="cv must be None"):
        fr.fit_path(accumulator, cv=3)
    with pytest.raises(ValueError, match="family='poisson'"):
        fr.fit_path(accumulator, family="poisson")


def test_random_folds_are_balanced_and_follow_the_seed():
    X, y = make_problem(5, "gaussian", 103, 3)
    first, repeated, other = (fr.fit_path(X, y, cv=10, seed=seed) for seed in (0, 0, 1))
    assert (first.cv_mean == repeated.cv_mean).all() and (first.cv_mean != other.cv_mean).all()
    assert sorted(first._solution.fold_weights) == [10] * 7 + [11] * 3
    assert_allclose(
        fr.fit_path(make_array_chunks(X, y, chunk_rows=17), cv=10).cv_mean, first.cv_mean, rtol=1e-9
    )


def test_progress_counts_the_models(capsys):
    fr.fit_path(*make_problem(6, "poisson", 50, 3), family="poisson", penalties=10, cv=3, progress=True)
    assert "40.0/40.0" in capsys.readouterr().err
