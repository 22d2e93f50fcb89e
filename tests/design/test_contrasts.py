"""Fits with contrasts, which are solved on coded indicators, equal fits of formulaic's dense model matrix."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg._design import column_blocks

formulaic = pytest.importorskip("formulaic")
pd = pytest.importorskip("pandas")
N_ROWS = 6000


def make_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "g": rng.integers(12, size=N_ROWS),
            "h": rng.choice(list("abc"), N_ROWS),
            "x": 50 + rng.normal(size=N_ROWS),
            "w": rng.uniform(0.5, 2, N_ROWS),
            "cluster": rng.integers(300, size=N_ROWS),
        }
    )
    eta = np.sin(frame.g) + 0.3 * (frame.x - 50)
    return frame.assign(y=eta + rng.normal(size=N_ROWS), event=1.0 * (rng.logistic(size=N_ROWS) < eta))


FRAME = make_frame()
CODED_TERMS = [
    *(f"x + C(g, contr.{name}) + h" for name in ("sum", "helmert", "poly", "diff", "SAS")),
    "C(g, contr.sum) * x",
    "C(g, contr.sum) + I(g == 3) + x + I(2 * x)",
    "C(g, contr.poly) + C(g // 4)",
    "C(h, contr.helmert) * C(g, contr.sum)",
    "h + x + x:h + C(g, contr.sum) + x:C(g, contr.sum) + C(g, contr.sum):h + 2:h:C(g, contr.sum):x",
]
DENSE_TERMS = [
    "0 + h + C(g, contr.sum)",
    "C(g, np.eye(12)[:, :10])",
    "I(g // 2) + C(g, contr.helmert)",
]


def assert_matches_dense_fit(terms, outcome, frame=FRAME, **options):
    family = "binomial" if outcome == "event" else "gaussian"
    matrix = formulaic.model_matrix(terms, frame).astype(float)
    X = pd.DataFrame(matrix.drop(columns="Intercept", errors="ignore"))
    dense_options = {
        key: frame[value] if key in ("weights", "clusters") else value for key, value in options.items()
    }
    with warnings.catch_warnings(action="ignore"):
        fit = fr.glm(f"{outcome} ~ {terms}", data=frame, family=family, **options)
        expected = fr.glm(X, frame[outcome], family=family, intercept="Intercept" in matrix, **dense_options)
    assert (fit.names, fit.aliased, fit.separated) == (expected.names, expected.aliased, expected.separated)
    tolerance = 1e-9 if family == "gaussian" else 1e-6
    for name in ("params", "std_errors", "deviance", "loglik", *["f_statistic"] * (family == "gaussian")):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=tolerance, atol=1e-3 * tolerance)
    scale = np.outer(expected.std_errors, expected.std_errors)
    assert_allclose(fit.cov / scale, expected.cov / scale, atol=tolerance)
    assert_allclose(fit.predict(frame), expected.predict(X), atol=tolerance)
    assert_allclose(fit.predict_interval(frame), expected.predict_interval(X), atol=tolerance)
    assert_allclose(fit.predict(frame.iloc[0].to_dict()), expected.predict(X[:1]), atol=tolerance)
    return fit


@pytest.fixture
def forbid_dense_columns(monkeypatch):
    monkeypatch.delattr(column_blocks, "_expand_to_dense")


@pytest.mark.usefixtures("forbid_dense_columns")
@pytest.mark.parametrize("terms", CODED_TERMS)
@pytest.mark.parametrize("outcome", ["y", "event"])
def test_contrasts_need_no_dense_columns(terms, outcome):
    assert_matches_dense_fit(terms, outcome)


@pytest.mark.usefixtures("forbid_dense_columns")
@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("y", {"cov_type": "HC3", "weights": "w"}),
        ("y", {"clusters": "cluster"}),
        ("event", {"cov_type": "HC1"}),
        ("event", {"firth": True}),
        ("event", {"start": np.full(15, 0.01)}),
    ],
)
def test_options_apply_in_the_basis_of_the_contrasts(outcome, options, tmp_path):
    fit = assert_matches_dense_fit("x + C(g, contr.helmert) + h", outcome, **options)
    fit.save(tmp_path / "fit.json")
    assert_allclose(fr.load(tmp_path / "fit.json").std_errors, fit.std_errors, rtol=1e-12)


@pytest.mark.parametrize("terms", DENSE_TERMS)
def test_contrasts_that_are_not_a_change_of_basis(terms):
    assert_matches_dense_fit(terms, "y")


def test_separated_level_is_named_in_the_basis_of_the_contrasts():
    frame = FRAME.assign(event=FRAME.event * (FRAME.g != 4))
    assert assert_matches_dense_fit("x + C(g, contr.diff)", "event", frame).separated


def test_small_contrast_of_large_effects_keeps_its_digits():
    frame = FRAME.assign(y=FRAME.y + 1e11 * (FRAME.g == 0))
    expected = np.diff(FRAME.groupby("g").y.mean())[1:]
    assert_allclose(fr.ols("y ~ C(g, contr.diff)", data=frame).coef[1:], expected, rtol=1e-10)


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
@pytest.mark.parametrize("terms", ["C(g, contr.sum) * x", "I(g // 2) + C(g, contr.helmert)"])
@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("event", "binomial")])
def test_stream_matches_the_fit_in_memory(terms, outcome, family):
    frame = FRAME.sort_values("g")
    streamed, expected = (
        fr.glm(f"{outcome} ~ {terms}", data=data, family=family, cov_type="HC1")
        for data in (fr.Chunks(lambda: [frame[:2500], frame[2500:]]), frame)
    )
    assert streamed.names == expected.names
    assert_allclose(streamed.params, expected.params, rtol=1e-6)
    assert_allclose(streamed.std_errors, expected.std_errors, rtol=1e-6)


@pytest.mark.usefixtures("forbid_dense_columns")
def test_least_squares_reads_a_stream_once():
    chunks = iter([FRAME[:2500], FRAME[2500:]])
    means = FRAME.groupby("g").y.mean()
    fit = fr.ols("y ~ C(g, contr.sum)", data=fr.Chunks(lambda: chunks))
    assert_allclose(fit.params, [means.mean(), *(means - means.mean())[:-1]], rtol=1e-10)


def test_row_that_violates_a_dependency_on_the_contrasts_is_rejected():
    with pytest.warns(fr.CollinearityWarning):
        fit = fr.ols("y ~ C(g, contr.helmert) + region", data=FRAME.assign(region=FRAME.g // 4))
    assert_allclose(fit.predict({"g": 11, "region": 2}), FRAME.y[FRAME.g == 11].mean())
    with pytest.raises(ValueError, match="'region' was aliased"):
        fit.predict({"g": 11, "region": 1})


def test_several_targets_and_unseen_levels():
    fit = fr.ols("y + event ~ C(g, contr.sum)", data=FRAME, cov_type="HC0")
    single_fit = fr.ols("event ~ C(g, contr.sum)", data=FRAME, cov_type="HC0")
    assert_allclose(fit.std_errors[:, 1], single_fit.std_errors)
    assert_allclose(fit.predict({"g": [99, 0]}, unseen="zero"), np.cumsum(fit.params[:2], axis=0))
