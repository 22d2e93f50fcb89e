"""An Accumulator equals the in-memory fit for any chunking, order and merging."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.streaming.support import assert_same_fit, make_shop_frame, pd
from tests.support import oracles


def make_ill_conditioned_problem(rng):
    n_rows = int(rng.integers(30, 400))
    t = np.sort(rng.uniform(0, 1, n_rows))
    X = [
        (1990 + 40 * t[:, None]) ** [1, 2, 3],
        np.c_[1.7e18 + 1e9 * t, rng.normal(size=n_rows)],
        rng.normal(size=(n_rows, 1)) + 1e-7 * rng.normal(size=(n_rows, 3)),
        np.c_[np.r_[1e9, rng.normal(size=n_rows - 1)], np.floor(3 * t)],
        rng.normal(size=(n_rows, 4)) * [1e-8, 1, 1e3, 1e12] + [0, 1e6, 0, -1e13],
    ][rng.integers(5)]
    signal = ((X - X.mean(axis=0)) / X.std(axis=0)).sum(axis=1)
    return X, rng.choice([0, 1e4]) + signal + rng.choice([1, 1e-4]) * rng.normal(size=n_rows)


@pytest.mark.parametrize("seed", range(60))
def test_any_chunking_and_order_meets_the_accuracy_guarantee(seed):
    rng = np.random.default_rng(seed)
    X, y = make_ill_conditioned_problem(rng)
    weights = rng.lognormal(0, 2, len(y)) if seed % 2 else None
    chunks = np.split(np.arange(len(y)), np.sort(rng.integers(0, len(y), rng.choice([1, 4, 40]))))
    accumulators = [fr.Accumulator() for _ in range(3)]
    for k in rng.permutation(len(chunks)):
        rows = chunks[k]
        accumulators[rng.integers(3)].update(X[rows], y[rows], None if weights is None else weights[rows])
    intercept = seed % 3 > 0
    fit = sum(accumulators).fit(intercept=intercept)
    oracles.assert_least_squares(
        fit.params, fit.std_errors, oracles.fit_ols(X, y, weights, intercept=intercept)
    )


@pytest.mark.parametrize("intercept", [True, False])
def test_well_conditioned_chunks_with_an_ill_conditioned_union_meet_the_accuracy_guarantee(intercept):
    rng, accumulator, frames = np.random.default_rng(0), fr.Accumulator(), []
    for k, levels in enumerate(["bc", "cd", "bd"]):
        a, b = rng.normal(size=(2, 1500)) + 1e7 * k
        g, w = rng.choice(list(levels), 1500), rng.lognormal(size=1500)
        frames.append(pd.DataFrame({"a": a, "b": b, "g": g, "w": w, "y": a - 2 * b + rng.normal(size=1500)}))
    frames.append(frames[0][:1].assign(g="a"))
    for frame in frames:
        accumulator.update("y ~ a + b + g", weights="w", data=frame)
    fit, all_rows = accumulator.fit(intercept), pd.concat(frames)
    X = np.column_stack([all_rows.a, all_rows.b, *(all_rows.g == level for level in "abcd"[intercept:])])
    expected = oracles.fit_ols(X, all_rows.y.to_numpy(), all_rows.w.to_numpy(), intercept=intercept)
    oracles.assert_least_squares(fit.params, fit.std_errors, expected)


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"l2": 3.0}, {"weight_kind": "frequency"}])
@pytest.mark.parametrize(
    "formula", ["y ~ x + shop + size", "y + cost ~ log(z) * shop", "y ~ shop * size - 1"]
)
def test_levels_may_first_appear_in_any_chunk(formula, options):
    frame, accumulator = make_shop_frame(), fr.Accumulator()
    for start in range(0, len(frame), 50):
        accumulator.update(formula, data=frame.iloc[start : start + 50], weights="w", offset="o")
    assert_same_fit(
        accumulator.fit(**options), fr.ols(formula, data=frame, weights="w", offset="o", **options)
    )


def test_columns_and_targets_are_matched_by_name():
    frame = make_shop_frame()
    first, second = frame.iloc[:100], frame.iloc[100:]
    accumulator = fr.Accumulator().update(first[["x", "shop", "z"]], first[["y", "cost"]])
    accumulator.update(second[["z", "x", "shop"]], second[["cost", "y"]])
    assert_same_fit(accumulator.fit(), fr.ols(frame[["x", "shop", "z"]], frame[["y", "cost"]]))


def test_aliasing_is_decided_on_all_the_rows():
    frame = make_shop_frame(n_rows=4000).assign(
        w=lambda table: table.z, one=7.1, day=lambda table: table.index // 1000 * 0.1
    )
    frame["north"] = (frame.shop < "c") * 1.0
    columns, accumulator = ["x", "day", "shop", "north", "one"], fr.Accumulator()
    for _, chunk in frame.groupby(["day", "north"]):
        accumulator.update(columns, "y", "w", data=chunk)
    with pytest.warns(fr.CollinearityWarning, match="north, one"):
        assert_same_fit(accumulator.fit(), fr.ols(columns, "y", data=frame, weights="w"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(x=np.r_[table.x[:-1], np.nan]), "'x' has a missing value .* row 239"),
        (lambda table: table.assign(x=np.inf, shop="new"), "infinite"),
        (lambda table: table.assign(x=table.x * 1e200), "'x' of X are too large"),
        (lambda table: table.assign(shop=1.0), "numbers in one chunk and categories in another"),
        (lambda table: table.rename(columns={"x": "u"}), "'u' is in one chunk and not in another"),
    ],
)
def test_a_rejected_chunk_leaves_the_state_unchanged(change, message):
    frame = make_shop_frame()[["shop", "x", "y"]]
    accumulator = fr.Accumulator().update(frame[["shop", "x"]], frame.y)
    before = accumulator.fit()
    with pytest.raises(ValueError, match=message):
        accumulator.update(change(frame).drop(columns="y"), frame.y)
    assert accumulator.fit().names == before.names
    assert_array_equal(accumulator.fit().params, before.params)


def test_chunks_without_active_rows_are_ignored():
    accumulator = fr.Accumulator().update([], []).update(np.empty((0, 1)), [])
    accumulator.update([5, np.nan], [1, 2], [0, 0]).update([np.nan], [1], missing="drop")
    with pytest.raises(ValueError, match="no rows"):
        accumulator.fit()
    assert_allclose(accumulator.update([0, 1, 2], [1, 3, 5]).fit().params, [1, 2])
    assert accumulator.n_rows == 3


def test_a_level_with_only_zero_weight_rows_gets_no_column():
    frame = pd.DataFrame({"g": list("abbcc"), "y": [9, 1, 2, 4, 6.0], "w": [0, 1, 1, 1, 1]})
    fit = fr.Accumulator().update("y ~ g", weights="w", data=frame).fit()
    assert fit.names == ("Intercept", "g[T.c]")
    assert_allclose(fit.params, [1.5, 3.5])


def test_concurrent_updates_are_thread_safe():
    rng = np.random.default_rng(1)
    X, y, accumulator = rng.normal(size=(4000, 3)), rng.normal(size=4000), fr.Accumulator()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(accumulator.update, np.split(X, 400), np.split(y, 400)))
    assert_same_fit(accumulator.fit(), fr.ols(X, y))


def test_copies_and_sums_are_independent_of_their_operands():
    first = fr.Accumulator().update([0, 1, 2], [1, 3, 6])
    copies = [pickle.loads(pickle.dumps(first)), copy.copy(first), first + fr.Accumulator(), sum([first])]
    first += first
    assert first.n_rows == 6
    for other in copies:
        assert other.n_rows == 3
        assert_allclose(other.fit().params, [5 / 6, 2.5])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ C(shop, contr.sum)", "contrasts"),
        ("y ~ shop:size", "main effects"),
        ("y ~ center(x)", "depends on all the rows"),
    ],
)
def test_unsupported_formulas_raise_on_the_first_update(formula, message):
    with pytest.raises(ValueError, match=message):
        fr.Accumulator().update(formula, data=make_shop_frame())


def test_partially_matching_target_names_raise():
    x, first, second = [0, 1, 2], {"a": [1, 2, 4], "b": [0, 5, 1]}, {"b": [0, 5, 1], "c": [3, 3, 2]}
    accumulator = fr.Accumulator().update(x, first)
    with pytest.raises(ValueError, match="'b', 'c', but before it had 'a', 'b'"):
        accumulator.update(x, second)
    with pytest.raises(ValueError, match="give the same outcomes"):
        accumulator.fit().residuals(x, second)
