"""`glm` with family="multinomial": estimates and errors, against R and an independent Newton's method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import fastreg as fr
from tests.streaming.support import assert_same_fit, make_array_chunks, make_table_chunks
from tests.support import oracles
from tests.support.family_oracles import R_REFERENCE, find_possible_classes, fit_reference_multinomial

pd = pytest.importorskip("pandas")

DATA = pd.DataFrame(R_REFERENCE["data"])


def fit_multinomial(*arguments, **options):
    return fr.glm(*arguments, family="multinomial", **options)


def make_classes(n_rows, n_columns, n_classes, seed=0, signal=0.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    utility = signal * X @ rng.normal(size=(n_columns, n_classes)) + rng.gumbel(size=(n_rows, n_classes))
    return X, np.unique(utility.argmax(axis=1), return_inverse=True)[1]


def assert_matches_reference(fit, expected):
    oracles.assert_glm(fit.params.T.ravel(), fit.std_errors.T.ravel(), expected)
    scales = np.outer(expected.std_errors, expected.std_errors)
    assert_allclose(fit.cov / scales, expected.cov / scales, atol=2e-6)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)


@pytest.mark.parametrize("case", R_REFERENCE["multinomial"], ids=lambda case: case["formula"])
def test_fit_matches_nnet(case):
    fit = fit_multinomial(case["formula"], data=DATA, weights=case["weights"])
    for name, value in case["expected"].items():
        assert_allclose(getattr(fit, name), value, rtol=1e-6, atol=1e-6, err_msg=name)
    assert_allclose(fit.predict(DATA[:4]), case["probabilities"], atol=1e-6)


@pytest.mark.parametrize("seed", range(16))
def test_random_options_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    X, labels = make_classes(400, int(rng.choice([1, 3, 9])), int(rng.integers(2, 7)), seed)
    X = (X + rng.normal(0, 3, X.shape[1])) * 10 ** rng.uniform(-9, 9, X.shape[1])
    weights = rng.uniform(0.1, 3, 400) * 10 ** rng.uniform(-6, 6) if seed % 3 else None
    covariance = [{}, {"cov_type": "HC0"}, {"cov_type": "HC1"}, {"clusters": np.arange(400) % 70}][seed % 4]
    options = {"intercept": seed % 5 > 0, **covariance}
    fit = fit_multinomial(X, labels, weights=weights, **options)
    expected = fit_reference_multinomial(X, labels, weights, **options)
    assert_matches_reference(fit, expected)
    assert_allclose(fit.predict(X), expected.fitted, rtol=1e-7)
    null_fit = fit_multinomial(X[:, :0], labels, weights=weights, intercept=options["intercept"])
    assert_allclose(fit.null_deviance, null_fit.deviance, rtol=1e-12)


@pytest.mark.parametrize("design", ["timestamps", "cubic", "close", "outlier"])
@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_ill_conditioned_designs(design, cov_type):
    X, labels = make_classes(500, 2, 4)
    years = np.round(2000 + 10 * X[:, 0])
    X = {
        "timestamps": np.c_[1.7e12 + 1e3 * X[:, 0], X[:, 1]],
        "cubic": np.c_[years, years**2, years**3],
        "close": np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1]],
        "outlier": np.where(np.arange(500)[:, None] == 0, 300, X),
    }[design]
    expected = fit_reference_multinomial(X, labels, cov_type=cov_type)
    fit = fit_multinomial(X, labels, cov_type=cov_type)
    assert_matches_reference(fit, expected)
    assert_allclose(fit.predict(X), expected.fitted, atol=1e-7)


def test_two_classes_are_logistic_regression():
    X, labels = make_classes(200, 3, 2)
    for options in ({}, {"l2": 3.0}, {"clusters": np.arange(200) % 9}):
        fit, expected = fit_multinomial(X, labels, **options), fr.logistic(X, labels, **options)
        assert_allclose(fit.params[:, 0], expected.params, rtol=1e-7)
        assert_allclose([fit.aic, fit.pearson_chi2], [expected.aic, expected.pearson_chi2], rtol=1e-6)
        if fit.has_errors:
            assert_allclose(fit.p_values[:, 0], expected.p_values, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"clusters": "cluster"}])
def test_frequency_weights_repeat_rows(options):
    fit = fit_multinomial("choice ~ x + g", data=DATA, weights="w", weight_kind="frequency", **options)
    assert_same_fit(
        fit, fit_multinomial("choice ~ x + g", data=DATA.loc[DATA.index.repeat(DATA.w)], **options)
    )


def test_dropped_and_unweighted_rows_define_no_class():
    extra = pd.DataFrame({"x": [np.nan, 1, 1], "g": "a", "w": [1, 0, 1], "choice": ["air", "sea", None]})
    fit = fit_multinomial("choice ~ x + g", data=pd.concat([extra, DATA]), weights="w", missing="drop")
    assert fit.classes.tolist() == ["bike", "bus", "car", "walk"]
    assert_same_fit(fit, fit_multinomial("choice ~ x + g", data=DATA, weights="w"))
    assert np.isnan(fit.predict(extra)).all(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"clusters": np.arange(3000) % 200}])
def test_sparse_and_categorical_columns(options):
    X, labels = make_classes(3000, 2, 3)
    columns = sparse.hstack([X, sparse.random_array((3000, 25), density=0.05, rng=0)], format="csr")
    expected = fit_multinomial(columns.toarray(), labels, **options)
    assert_same_fit(fit_multinomial(columns, labels, **options), expected)
    codes = np.arange(3000) % 31
    fit = fit_multinomial("y ~ C(g) + x", data={"y": labels, "g": codes, "x": X[:, 0]}, **options)
    expected = fit_multinomial(np.c_[np.eye(31)[codes, 1:], X[:, 0]], labels, **options)
    assert_allclose(fit.params, expected.params, atol=1e-9)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"weights": "w", "clusters": "cluster"}, {"l2": 2.0}])
@pytest.mark.parametrize("outcome", ["choice", "C(choice, contr.treatment('car'))"])
def test_chunks_with_different_classes(options, outcome):
    data, formula = DATA.sort_values("choice", ascending=False, ignore_index=True), f"{outcome} ~ x + g"
    expected = fit_multinomial(formula, data=data, **options)
    streams = [make_table_chunks(data, (2, 40))]
    if outcome == "choice":
        streams.append(pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=2))
    for stream in streams:
        fit = fit_multinomial(formula, data=stream, **options)
        assert_array_equal(fit.classes, expected.classes)
        assert_same_fit(fit, expected)


def test_tall_data_match_a_stream_with_any_thread_count():
    X, labels = make_classes(60_000, 3, 3)
    fit = fit_multinomial(X, labels, threads=1)
    assert_array_equal(fit_multinomial(X, labels, threads=3).cov, fit.cov)
    assert_same_fit(fit_multinomial(make_array_chunks(X, labels * 10, chunk_rows=25_000)), fit)
    assert fit_multinomial(X, labels, start=fit.params).n_iter == 1


def test_aliased_column_is_nan_for_every_class():
    X, labels = make_classes(200, 2, 3)
    with pytest.warns(fr.CollinearityWarning, match="x2"):
        fit = fit_multinomial(np.c_[X, X.sum(axis=1)], labels)
    expected = fit_multinomial(X, labels)
    assert (fit.aliased, fit.rank) == (("x2",), 6)
    assert_allclose(fit.params, np.vstack([expected.params, [np.nan] * 2]), rtol=1e-8)
    assert_allclose(fit.std_errors, np.vstack([expected.std_errors, [np.nan] * 2]), rtol=1e-6)
    assert_allclose(fit.predict([1, 1, 2]), expected.predict([1, 1]))
    with pytest.raises(ValueError, match="'x2' was aliased"):
        fit.predict([1, 1, 5])


def test_empty_cell_gives_one_infinite_estimate():
    counts = np.array([[30, 12, 7], [11, 25, 0]])
    x, y = np.repeat([0, 1], 3), list("abcabc")
    with pytest.warns(fr.SeparationWarning, match="c:x0"):
        fit = fit_multinomial(x, y, weights=counts.ravel(), weight_kind="frequency")
    assert fit.separated == ("c:x0",)
    assert_allclose(fit.params, [np.log([12 / 30, 7 / 30]), [np.log(25 / 11 * 30 / 12), -np.inf]])
    assert_allclose(fit.std_errors[1], [np.sqrt(np.sum(1 / counts[:, :2])), np.nan], rtol=1e-6)
    assert_allclose(fit.predict([0, 1]), counts / counts.sum(axis=1, keepdims=True))
    assert_allclose(fit.predict_linear([1]), [[np.log(25 / 11), -np.inf]])


@pytest.mark.filterwarnings("ignore::fastreg.SeparationWarning")
@pytest.mark.parametrize("seed", range(40))
def test_separation_matches_a_linear_program(seed):
    X, labels = make_classes(40, 2, 3 + seed % 3, seed, signal=[1, 3, 10][seed // 2 % 3])
    X = np.round(X) if seed % 2 else X
    is_possible = find_possible_classes(X, labels)
    if is_possible.sum() == len(X):
        with pytest.raises(fr.SeparationError, match="every class"):
            fit_multinomial(X, labels)
        return
    fit, expected = fit_multinomial(X, labels), fit_reference_multinomial(X, labels, is_possible=is_possible)
    assert bool(fit.separated) != is_possible.all()
    assert_allclose(fit.predict(X), expected.fitted, atol=1e-8)
    is_finite = np.isfinite(fit.params.T.ravel())
    assert_allclose(fit.std_errors.T.ravel()[is_finite], expected.std_errors[is_finite], rtol=1e-6)


@pytest.mark.parametrize("l2", [1e-3, 5.0])
def test_l2_treats_the_classes_alike(l2):
    X, labels = make_classes(150, 3, 4)
    symmetric = oracles.fit_multinomial(X, labels, l2)
    for source in ((X, labels), (make_array_chunks(X, labels, chunk_rows=60),)):
        fit = fit_multinomial(*source, l2=l2)
        assert_allclose(fit.params, symmetric[:, 1:] - symmetric[:, :1], atol=1e-8)
        assert_allclose(fit.predict(X), special.softmax(symmetric[0] + X @ symmetric[1:], axis=1), rtol=1e-7)
        assert_allclose(fit.pearson_chi2, (fit.residuals(X, labels, kind="pearson") ** 2).sum(), rtol=1e-6)
        assert not fit.has_errors


def test_scikit_learn_class_has_the_same_optimum():
    estimators = pytest.importorskip("fastreg.sklearn")
    X, labels = make_classes(300, 1, 3)
    years = np.round(2000 + 10 * X)
    X = np.c_[years, years**2, years**3]
    for alpha in (0.0, 2.0):
        model = estimators.LogisticRegression(alpha=alpha).fit(X, labels)
        assert_allclose(model.predict_proba(X), fit_multinomial(X, labels, l2=alpha).predict(X), atol=1e-6)


def test_variance_that_the_clusters_remove_gives_no_test():
    fit = fit_multinomial("choice ~ g", data=DATA, clusters="g")
    assert_array_equal(fit.std_errors, 0)
    assert np.isnan(fit.p_values).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": "z"}, "no offset"),
        ({"link": "probit"}, "only the logit link"),
        ({"cov_type": "HC3"}, "cov_type='HC3'"),
        ({"dispersion": "pearson"}, "dispersion='pearson'"),
        ({"firth": True}, "firth=True"),
        ({"absorb": "g"}, "absorb"),
        ({"start": np.zeros(2)}, r"shape \(2, 3\)"),
        ({"weights": "x"}, "weights"),
        ({"data": DATA.assign(choice="bus")}, "at least 2 classes"),
        ({"data": DATA.assign(choice=np.arange(90) / 7)}, "looks like a measurement"),
        ({"data": DATA.assign(choice=DATA.choice.where(DATA.index != 5))}, "row 5"),
        ({"data": DATA.assign(x=DATA.x.where(DATA.index != 7))}, "row 7"),
        ({"data": DATA.assign(choice=DATA.w.replace(3, np.inf))}, "infinity"),
        ({"data": DATA[:0]}, "no rows"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_multinomial("choice ~ x", **{"data": DATA} | options)


def test_other_calls_reject_the_family():
    with pytest.raises(ValueError, match=r"only in fastreg\.glm"):
        fr.grouped("choice ~ x", data=DATA, groups="g", family="multinomial")
    with pytest.raises(ValueError, match="one column of labels"):
        fit_multinomial("cbind(w, count) ~ x", data=DATA)
    with pytest.raises(fr.ConvergenceError, match="max_iter=1") as error:
        fit_multinomial("choice ~ x", data=DATA, max_iter=1)
    assert error.value.fit.predict(DATA).shape == (90, 4)


def test_class_of_negligible_weight_cannot_be_the_reference():
    X, labels = make_classes(300, 2, 3)
    weights = np.where(labels == 0, 1e-14, 1)
    with pytest.raises(fr.ConvergenceError, match="reference class"):
        fit_multinomial(X, labels, weights=weights)
    fit = fit_multinomial(X, -labels, weights=weights)
    expected = fr.logistic(X[labels > 0], labels[labels > 0] == 1)
    assert_allclose(fit.params[:, 0], expected.params, rtol=1e-8)


def test_l1_matches_the_optimality_conditions():
    X, labels = make_classes(300, 6, 3)
    fit = fit_multinomial(X, labels, l1=12.0)
    scores = X.T @ fit.residuals(X, labels)
    # Of three coefficients, the penalty makes the middle one 0.
    coef = np.pad(fit.coef, ((0, 0), (1, 0)))
    coef -= np.median(coef, axis=1, keepdims=True)
    assert_allclose(scores[coef != 0], 12 * np.sign(coef[coef != 0]), rtol=1e-6)
    assert np.abs(scores).max() < 12 * (1 + 1e-6)
    assert 2 < fit.rank == 2 + np.count_nonzero(coef) < 14
    with pytest.raises(ValueError, match="rows in memory"):
        fit_multinomial(make_array_chunks(X, labels, chunk_rows=100), l1=12.0)
    with pytest.raises(ValueError, match="too small"):
        fit_multinomial(make_array_chunks(np.c_[X, X], labels, chunk_rows=100), l2=1e-9)


def test_multiway_clusters_and_hac():
    X, labels = make_classes(2000, 1, 3)
    first, second = np.arange(2000) % 61, np.arange(2000) // 29
    rows = fit_multinomial(X, labels, cov_type="HC0")
    assert_allclose(
        fit_multinomial(X, labels, cov_type="HAC", max_lag=0).cov * 1996 / 2000, rows.cov, rtol=1e-6
    )
    bread, A = fit_multinomial(X, labels).cov, oracles.build_design_matrix(X)
    scores = np.einsum("ic,ij->icj", rows.residuals(X, labels)[:, 1:], A).reshape(2000, -1) @ bread
    first_sums, second_sums = (np.eye(key.max() + 1)[key].T @ scores for key in (first, second))
    meat = first_sums.T @ first_sums + second_sums.T @ second_sums - scores.T @ scores
    fit = fit_multinomial(X, labels, clusters={"first": first, "second": second})
    assert_allclose(fit.cov, meat * 61 / 60 * 1999 / 1996, rtol=1e-5, atol=1e-9)
