"""A fit from Chunks equals the in-memory fit, and reports invalid or changing sources."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.streaming.support import (
    PassCounter,
    assert_same_fit,
    make_array_chunks,
    make_shop_frame,
    make_table_chunks,
)
from tests.support import oracles

COMMON_OPTIONS = [
    {},
    {"intercept": False},
    {"l2": 2.0},
    {"weights": "w", "offset": "o"},
    {"weights": "w", "weight_kind": "frequency", "cov_type": "HC1"},
    {"cov_type": "HC3", "offset": 0.5},
    {"clusters": "town", "weights": "w"},
]


def make_tall_problem(seed=0, n_rows=60_000):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)) * [1, 10, 0.1, 1] + [0, 100, 5, 0]
    eta = X[:, 0] - 0.05 * (X[:, 1] - 100)
    return X, 1.0 * (rng.random(n_rows) < 1 / (1 + np.exp(-eta)))


@pytest.mark.parametrize("options", COMMON_OPTIONS)
@pytest.mark.parametrize(
    ("outcome", "family"), [("y", "gaussian"), ("hit", "binomial"), ("count", "poisson"), ("cost", "gamma")]
)
def test_common_options_equal_the_in_memory_fit(outcome, family, options):
    frame, formula = make_shop_frame(), f"{outcome} ~ x + log(z) + shop + size"
    fit = fr.glm(formula, data=make_table_chunks(frame), family=family, **options)
    expected = fr.glm(formula, data=frame, family=family, **options)
    assert_same_fit(fit, expected)
    offset = {"offset": "o"} if "offset" in options else {}
    assert_allclose(fit.predict(frame, **offset), expected.predict(frame, **offset), rtol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "binomial", "firth": True},
        {"family": "binomial", "link": "cloglog"},
        {"family": "binomial", "start": [0, 0, 0, 0, 0]},
        {"family": "poisson", "dispersion": "pearson"},
        {"family": "poisson", "link": "identity"},
        {"family": "gaussian", "link": "log"},
        {"family": fr.NegativeBinomial(2)},
        {"family": fr.Tweedie(1.5)},
    ],
)
def test_glm_options_equal_the_in_memory_fit(options):
    frame = make_shop_frame()
    fit = fr.glm("hit ~ z + shop", data=make_table_chunks(frame), **options)
    assert_same_fit(fit, fr.glm("hit ~ z + shop", data=frame, **options))


@pytest.mark.parametrize(
    "formula",
    [
        "y + cost ~ x * shop",
        "y ~ shop:size",
        "y ~ C(town.str[-1]) + I(x.clip(45, 55)) + C(cut(z, [0, 1, 3, 99]))",
        "y ~ C(shop, contr.sum) + C(w, contr.poly)",
        "log(cost) ~ C(shop, contr.treatment('b')) + I(x / unit) - 1",
        "y ~ bs(x, knots=[50], lower_bound=20, upper_bound=80) + poly(z, 2, raw=True)",
    ],
)
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"l2": 1.0}])
def test_formulas_equal_the_in_memory_fit(formula, options):
    frame, unit, cut = make_shop_frame(), 10, pytest.importorskip("pandas").cut  # noqa: F841
    assert_same_fit(
        fr.ols(formula, data=make_table_chunks(frame), **options), fr.ols(formula, data=frame, **options)
    )


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, df=5)", "I(x - x.mean())"])
def test_stateful_transforms_raise(term):
    with pytest.raises(ValueError, match="depends on all the rows"):
        fr.ols(f"y ~ {term}", data=make_table_chunks(make_shop_frame(), [100]))


@pytest.mark.parametrize("term", ["normalize(x)", "I(x.cumsum())", "C(x.rank() > 10)", "I(z.shift())"])
def test_user_code_that_depends_on_other_rows_raises(term):
    def normalize(x):
        return x / x.max()

    with pytest.raises(ValueError, match="depends on other rows"):
        fr.ols(f"y ~ {term}", data=make_table_chunks(make_shop_frame(), [100]), missing="drop")


@pytest.mark.parametrize("fit", [fr.ols, fr.logistic])
def test_missing_values_are_dropped_even_where_they_fill_a_chunk(fit):
    frame = make_shop_frame().astype({"shop": object, "town": object})
    frame.loc[:29, "shop"], frame.loc[::7, "x"], frame.loc[::11, "town"] = None, np.nan, None
    options = {"missing": "drop", "clusters": "town"}
    expected = fit("hit ~ x + shop", data=frame, **options)
    assert_same_fit(fit("hit ~ x + shop", data=make_table_chunks(frame), **options), expected)


def test_separation_and_aliasing_are_decided_on_all_rows():
    frame = make_shop_frame().assign(
        twice=lambda table: 2 * table.x, hit=lambda table: table.hit | (table.shop == "c")
    )
    with pytest.warns(fr.SeparationWarning), pytest.warns(fr.CollinearityWarning):
        fit = fr.logistic("hit ~ x + twice + shop", data=make_table_chunks(frame))
        assert_same_fit(fit, fr.logistic("hit ~ x + twice + shop", data=frame))
    assert (fit.separated, fit.aliased) == (("shop[T.c]",), ("twice",))
    with pytest.raises(fr.SeparationError):
        fr.logistic("I(x > 50) ~ x", data=make_table_chunks(frame))


@pytest.mark.parametrize("seed", range(12))
def test_glms_meet_the_accuracy_guarantee_on_sorted_calendar_years(seed):
    rng = np.random.default_rng(seed)
    years = rng.uniform(1990, 2030, 150)
    X, family = years[:, None] ** np.arange(1, 2 + seed % 3), ["binomial", "poisson"][seed % 2]
    y = 1.0 * (rng.random(150) < (years - 1980) / 60)
    order = np.argsort(y if seed < 6 else years)
    fit = fr.glm(make_array_chunks(X[order], y[order], chunk_rows=int(rng.integers(5, 80))), family=family)
    oracles.assert_glm(fit.params, fit.std_errors, oracles.fit_glm(X, y, family))


def test_auxiliary_columns_may_be_chunked_or_in_memory():
    frame = make_shop_frame()
    X, y, w, o = (
        frame[["x", "z"]].to_numpy(),
        frame["count"].to_numpy(),
        frame.w.to_numpy(),
        frame.o.to_numpy(),
    )
    options = {"family": "poisson", "weight_kind": "frequency", "clusters": list(frame.town)}
    expected = fr.glm(X, y, weights=w, offset=o, **options)
    assert_same_fit(fr.glm(make_array_chunks(X, y, w, o, chunk_rows=50), **options), expected)
    assert_same_fit(
        fr.glm(make_array_chunks(X, chunk_rows=50), y, weights=w, offset=frame.o, **options), expected
    )


def test_a_chunk_may_be_a_list_of_x_and_y():
    X, y = make_tall_problem(n_rows=100)
    assert_same_fit(fr.ols(fr.Chunks(lambda: [[X[:2], y[:2]], [X[2:], y[2:]]])), fr.ols(X, y))


def test_sparse_chunks_give_the_dense_fit():
    sparse = pytest.importorskip("scipy.sparse")
    X, y = sparse.random(600, 12, 0.1, "csr", random_state=1), make_tall_problem(n_rows=600)[1]
    chunks = fr.Chunks(lambda: ((X[i : i + 100], y[i : i + 100]) for i in range(0, 600, 100)))
    assert_same_fit(fr.logistic(chunks, cov_type="HC0"), fr.logistic(X.toarray(), y, cov_type="HC0"))


@pytest.mark.parametrize(
    ("fit", "options", "max_passes"),
    [(fr.ols, {}, 1), (fr.ols, {"cov_type": "HC1"}, 2), (fr.logistic, {}, 4)],
)
def test_the_number_of_passes_is_bounded(fit, options, max_passes):
    X, y = make_tall_problem()
    counter = PassCounter(make_array_chunks(X, y, chunk_rows=20_000))
    assert_same_fit(fit(counter.chunks, **options), fit(X, y, **options))
    assert counter.n_passes <= max_passes


def test_a_poor_warm_start_is_discarded():
    rng = np.random.default_rng(3)
    x = np.r_[rng.normal(size=20_000), np.full(50, 100.0)]
    y = np.r_[rng.poisson(np.exp(2 * x[:20_000])), np.zeros(50)]
    counter = PassCounter(make_array_chunks(x, y, chunk_rows=10_000))
    assert_same_fit(fr.glm(counter.chunks, family="poisson"), fr.glm(x, y, family="poisson"))
    assert counter.n_passes < 30


def test_chunks_are_released_and_may_share_a_buffer():
    X, y = make_tall_problem(n_rows=1000)
    weak_references, buffer = [], np.empty((100, 4))

    def make_chunks():
        for start in range(0, 1000, 100):
            assert sum(reference() is not None for reference in weak_references) <= 1
            buffer[:], outcomes = X[start : start + 100], y[start : start + 100].copy()
            weak_references.append(weakref.ref(outcomes))
            yield buffer, outcomes

    assert_same_fit(fr.logistic(fr.Chunks(make_chunks)), fr.logistic(X, y))


def test_later_passes_may_split_and_order_the_rows_differently():
    frame, rng = make_shop_frame(), np.random.default_rng(0)
    chunks = fr.Chunks(
        lambda: make_table_chunks(frame.sample(frac=1, random_state=rng), [rng.integers(200)]).make_chunks()
    )
    expected = fr.logistic("hit ~ x + shop", data=frame, clusters="town")
    assert_same_fit(fr.logistic("hit ~ x + shop", data=chunks, clusters="town"), expected)


@pytest.mark.parametrize("fit", [fr.ols, fr.logistic])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.iloc[:0], "yielded no rows"),
        (lambda table: table.iloc[:-1], "239 rows instead of 240"),
        (lambda table: table.assign(x=table.x + 1e-3 * (table.index == 7)), "different values"),
        (lambda table: table.assign(x=table.x.where(table.index != 7)), "different values"),
        (lambda table: table.assign(hit=table.hit.to_numpy()[::-1]), "different values"),
        (lambda table: table.assign(z=table.z * 2), "different values"),
        (lambda table: table.assign(o=table.o + 1), "different values"),
        (lambda table: table.assign(shop=table.shop.replace("d", "e")), "different values"),
        (lambda table: table.assign(town=table.town.replace("t1", "t99")), "different values"),
    ],
)
def test_a_source_that_changes_between_passes_raises(fit, change, message):
    frame = make_shop_frame()
    first_pass = iter([frame])
    chunks = fr.Chunks(lambda: [next(first_pass, change(frame))])
    with pytest.raises(ValueError, match=message):
        fit("hit ~ x + shop", data=chunks, weights="z", offset="o", clusters="town")


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("x", np.nan, "'x' has a missing value .* row 123"),
        ("hit", 2, "between 0 and 1 .* row 123"),
        ("w", -1, "weights .* row 123"),
        ("town", None, "starts at row 100: clusters has a missing label in row 23"),
    ],
)
def test_errors_count_rows_from_the_start_of_the_stream(column, value, message):
    frame = make_shop_frame().assign(w=1.0)
    frame.loc[123, column] = value
    with pytest.raises(ValueError, match=message):
        fr.logistic("hit ~ shop + x", data=make_table_chunks(frame), weights="w", clusters="town")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fr.Chunks(iter([])), TypeError, "without calling it"),
        (lambda: fr.ols(fr.Chunks(list)), ValueError, "no rows"),
        (lambda: fr.ols(fr.Chunks(lambda: None)), TypeError, "must yield chunks"),
        (lambda: fr.ols(fr.Chunks(lambda: [np.eye(2)])), TypeError, "y is missing"),
        (lambda: fr.ols(fr.Chunks(lambda: [([], [1])])), ValueError, "y has 1 rows, but X has 0"),
        (lambda: fr.ols(fr.Chunks(lambda: [([1], [1])]), [1]), ValueError, "give it once"),
        (lambda: fr.ols(fr.Chunks(lambda: [([1], [1])]), weights=[1, 1]), ValueError, "weights has 2 rows"),
        (lambda: fr.ols(fr.Chunks(lambda: [([1, 2],)]), [1]), ValueError, "y has 1 rows"),
        (lambda: fr.ols(fr.Chunks(lambda: [([1], [1], None, 1), ([2], [2])])), ValueError, "offset"),
        (lambda: fr.ols("y ~ x", data=fr.Chunks(lambda: [([1], [1])])), TypeError, "must yield tables"),
        (lambda: fr.ols(fr.Chunks(list), fr.Chunks(list)), TypeError, "y cannot be a stream"),
        (lambda: fr.Accumulator().update(fr.Chunks(list)), TypeError, "one chunk"),
    ],
)
def test_invalid_usage_raises_a_specific_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_id_column_exceeds_the_width_limit():
    ids = np.arange(50_000).astype(str)
    with pytest.raises(ValueError, match=r"too wide.*'id'"):
        fr.ols("y ~ id", data=fr.Chunks(lambda: [{"id": ids, "y": np.ones(len(ids))}]))


def test_gradient_descent_covariance_and_correlation_accept_chunks():
    X, y = make_tall_problem(n_rows=500)
    descent = fr.gradient_descent(make_array_chunks(X, y, chunk_rows=200), family="binomial")
    assert_allclose(descent.params, fr.logistic(X, y).params, rtol=1e-6)
    with pytest.raises(ValueError, match="rows in memory"):
        fr.gradient_descent(make_array_chunks(X, y, chunk_rows=200), batch_size=10)
    assert_allclose(fr.covariance(make_array_chunks(X, chunk_rows=70)), np.cov(X.T), rtol=1e-11)
    assert_allclose(
        fr.correlation(make_array_chunks(X, chunk_rows=70), y), np.corrcoef(X.T, y)[-1, :-1], rtol=1e-11
    )


def test_results_are_bitwise_independent_of_threads():
    chunks = make_array_chunks(*make_tall_problem(), chunk_rows=25_000)
    assert_array_equal(fr.logistic(chunks, threads=1).params, fr.logistic(chunks, threads=3).params)


def test_progress_shows_a_bar_for_chunks_and_memmaps(tmp_path, capsys):
    pytest.importorskip("tqdm")
    X, y = make_tall_problem(n_rows=500)
    np.save(tmp_path / "X.npy", X)
    for arguments in [
        (make_array_chunks(X, y, chunk_rows=200),),
        (np.load(tmp_path / "X.npy", mmap_mode="r"), y),
    ]:
        assert_same_fit(fr.logistic(*arguments, progress=True), fr.logistic(X, y))
        assert "500/500" in capsys.readouterr().err
