"""The labels, predictions, tests, effects, tables and files of a MultinomialFit."""

import datetime
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr
from fastreg._serialization.json_file import compute_checksum
from tests.streaming.support import make_table_chunks
from tests.support.datasets import LIBRARIES, make_table
from tests.support.family_oracles import R_REFERENCE

pd = pytest.importorskip("pandas")

DATA = pd.DataFrame(R_REFERENCE["data"])
CLASSES = ["bike", "bus", "car", "walk"]
CODES = DATA.choice.map(CLASSES.index).to_numpy()


def fit_choice(terms="x + g", data=DATA, **options):
    return fr.glm(f"choice ~ {terms}", data=data, family="multinomial", **options)


@pytest.mark.parametrize(
    "classes",
    [
        [-5, 0, 7, 2**60 + 1],
        [0.5, 1.0, 2.5, 1e300],
        [b"a", b"b", b"c", b"d"],
        [datetime.date(2020, month, 1) for month in range(1, 5)],
        [(1, "a"), (1, "b"), (2, "a"), (2, "b")],
        ["a", "g", "x", "z"],
    ],
    ids=lambda classes: type(classes[0]).__name__,
)
def test_labels_of_any_type(classes):
    y = [classes[code] for code in CODES]
    fit, expected = fr.glm(DATA[["x"]], y, family="multinomial"), fit_choice("x")
    assert fit.classes.tolist() == classes
    assert_array_equal(fit.params, expected.params)
    assert fit.predict_class(DATA).tolist() == [classes[k] for k in expected.predict(DATA).argmax(axis=1)]
    assert_array_equal(fit.residuals(DATA, y), expected.residuals(DATA))


@pytest.mark.parametrize("library", LIBRARIES)
def test_tables_of_any_library(library):
    table = make_table(library, {name: DATA[name].tolist() for name in ("x", "g", "choice")})
    for fit in (fit_choice(data=table), fr.glm(["x", "g"], "choice", data=table, family="multinomial")):
        assert (fit.classes.tolist(), fit.target_names) == (CLASSES, ("choice",))
        assert_allclose(fit.predict(table), fit_choice().predict(DATA))


def test_reference_follows_categories_or_the_formula():
    expected = fit_choice()
    ordered = DATA.assign(choice=pd.Categorical(DATA.choice, ["car", "air", "bike", "bus", "walk"]))
    treatment = fr.glm("C(choice, contr.treatment('car')) ~ x + g", data=DATA, family="multinomial")
    for fit in (fit_choice(data=ordered), treatment):
        assert fit.classes.tolist() == ["car", "bike", "bus", "walk"]
        assert_allclose(fit.params[:, 0], -expected.params[:, 1], rtol=1e-8)
        assert_allclose(fit.residuals(DATA), expected.residuals(DATA)[:, [2, 0, 1, 3]], atol=1e-9)
    with pytest.raises(ValueError, match="'air'"):
        fr.glm("C(choice, contr.treatment('air')) ~ x", data=DATA, family="multinomial")


def test_predictions_of_rows_streams_and_contrasts():
    fit = fit_choice()
    probabilities = fit.predict(DATA)
    assert_allclose(fit.predict_linear(DATA), fit.build_design_matrix(DATA) @ fit.params)
    assert_allclose(fit.predict_linear(DATA), np.log(probabilities[:, 1:] / probabilities[:, :1]), atol=1e-12)
    assert_allclose(fit.predict({"x": DATA.x[0], "g": DATA.g[0]}), probabilities[:1])
    assert_allclose(fit.predict(make_table_chunks(DATA, (3, 50))), probabilities)
    assert_allclose(fit_choice("x + C(g, contr.sum)").predict(DATA), probabilities, rtol=1e-8)
    assert fit.predict(DATA[:0]).shape == (0, 4)
    assert_array_equal(fit.predict({"x": 1e6, "g": "a"}), [[0, 1, 0, 0]])
    with pytest.raises(ValueError, match="absent from the training data"):
        fit.predict({"x": 0, "g": "d"})


def test_residuals_add_up_to_the_statistics():
    fit = fit_choice(weights="w")
    assert_allclose(fit.residuals(DATA), np.eye(4)[CODES] - fit.predict(DATA), atol=1e-14)
    assert_allclose((fit.residuals(DATA, kind="deviance") ** 2).sum(), fit.deviance)
    assert_allclose((fit.residuals(DATA, kind="pearson") ** 2).sum(), fit.pearson_chi2, rtol=1e-6)
    with pytest.raises(ValueError, match="'air' in row 0"):
        fit.residuals(DATA.assign(choice="air"))


def test_tables_have_a_part_for_each_class():
    fit = fit_choice()
    frame = fit.to_frame(exponentiate=True)
    assert frame.index[4] == ("car", "Intercept")
    assert_allclose(frame.std_error, np.sqrt(np.diag(fit.cov)))
    assert_allclose(frame.loc["car", ["conf_low", "conf_high"]], np.exp(fit.conf_int()[:, :, 1]))
    summary = repr(fit.summary())
    assert "choice: walk vs bike" in summary
    assert summary.count("AIC") == 1
    assert "choice: car vs bike" in fr.format_table(fit, terms=["x"])


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"intercept": False}])
def test_wald_tests_use_the_covariance_between_classes(options):
    fit = fit_choice(**options)
    params, cov, size = fit.params.T.ravel(), fit.cov, len(fit.names)
    x, identity = fit.names.index("x"), np.eye(fit.params.size)
    g = [j for j, name in enumerate(fit.names * 3) if name.startswith("g")]

    def compute_chi_square(matrix):
        return matrix @ params @ np.linalg.solve(matrix @ cov @ matrix.T, matrix @ params)

    difference = identity[[x]] - identity[[size + x]]
    for hypothesis, matrix in [
        ("bus:x = car:x", difference),
        (["x"], identity[x::size]),
        ("walk:g", identity[g[-len(g) // 3 :]]),
        ((difference, [0]), difference),
    ]:
        assert_allclose(fit.test_hypothesis(hypothesis).statistic, compute_chi_square(matrix))
    assert_allclose(fit.test_terms().loc["g", ["statistic", "df"]], [compute_chi_square(identity[g]), len(g)])
    contrast = fit.estimate_contrast("bus:x - car:x").iloc[0]
    assert_allclose(contrast.estimate, (difference @ params).item())
    assert_allclose(contrast.std_error**2, (difference @ cov @ difference.T).item())


def test_nested_fits():
    small, large = fit_choice("x"), fit_choice()
    test = fr.compare_fits(small, large)
    assert_allclose([test.df, test.p_value], [6, stats.chi2.sf(small.deviance - large.deviance, 6)])
    small, large = (fit_choice(terms, cov_type="HC0") for terms in ("x", "x + g"))
    assert_allclose(fr.compare_fits(small, large).statistic, large.test_hypothesis("g").statistic)


@pytest.mark.parametrize("case", R_REFERENCE["multinomial"], ids=lambda case: case["formula"])
def test_marginal_effects_match_r(case):
    fit = fr.glm(case["formula"], data=DATA, family="multinomial", weights=case["weights"])
    for data in (DATA, make_table_chunks(DATA, (30,))):
        effects = fit.compute_marginal_effects(data)
        assert len(effects) == len(case["effects"])
        for row in case["effects"]:
            name = f"g[T.{row['contrast'][0]}]" if row["term"] == "g" else row["term"]
            actual = effects.loc[(row["group"], name), ["estimate", "std_error"]]
            assert_allclose(actual, [row["estimate"], row["std.error"]], rtol=1e-4, atol=1e-6)


def test_marginal_effect_of_a_binary_column_is_a_difference():
    data = DATA.assign(b=(DATA.g == "b") * 1.0)
    effects = fit_choice("x + b", data, clusters="cluster").compute_marginal_effects(data)
    expected = fit_choice("x + C(b)", data, clusters="cluster").compute_marginal_effects(data)
    assert_allclose(effects, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::fastreg.SeparationWarning", "ignore::fastreg.CollinearityWarning")
def test_degenerate_estimates_have_no_test_or_effect():
    data = DATA[(DATA.g != "c") | (DATA.choice != "bus")].assign(double=2 * DATA.z)
    fit = fit_choice("x + g + z + double", data)
    assert (fit.separated, fit.aliased) == (("bus:g[T.c]",), ("double",))
    assert_allclose(fit.test_hypothesis("car:x").p_value, fit.p_values[1, 1])
    assert fit.test_terms(["x"]).df.item() == 3
    for hypothesis, cause in (("g", "separated"), ("walk:double", "aliased")):
        with pytest.raises(ValueError, match=cause):
            fit.test_hypothesis(hypothesis)
    effects = fit.compute_marginal_effects(data).loc["car"]
    assert effects.index[effects.estimate.isna()].tolist() == ["g[T.c]", "double"]
    assert fr.format_table(fit).count("separated") == 1


@pytest.mark.filterwarnings("ignore::fastreg.SeparationWarning", "ignore::fastreg.CollinearityWarning")
@pytest.mark.parametrize("options", [{}, {"clusters": "cluster"}, {"l2": 1.0}, {"intercept": False}])
def test_saved_and_pickled_fits(options, tmp_path):
    data = DATA[(DATA.g != "c") | (DATA.choice != "bus")]
    fit = fit_choice("x + g + I(2 * x)", data, **options)
    fit.save(tmp_path / "fit.json")
    for restored in (fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert type(restored) is fr.MultinomialFit
        assert_array_equal(restored.classes, fit.classes)
        assert_array_equal(restored.residuals(data), fit.residuals(data))
        assert repr(restored.summary()) == repr(fit.summary())
    document = json.loads((tmp_path / "fit.json").read_text())
    assert document["version"] == 2
    document["content"]["model"]["family"] = "binomial"
    document["sha256"] = compute_checksum(document["content"])
    (tmp_path / "fit.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="multinomial"):
        fr.load(tmp_path / "fit.json")


@pytest.mark.parametrize("name", ["predict_interval", "compute_influence", "compute_profile_intervals"])
def test_methods_for_one_linear_predictor_raise(name):
    with pytest.raises(ValueError, match="family='multinomial'"):
        getattr(fit_choice(), name)(DATA)
