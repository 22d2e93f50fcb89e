"""Terms that read other rows give the right values or raise, in predictions, streams, groups and windows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

pytest.importorskip("formulaic")
pd = pytest.importorskip("pandas")


def make_frame(n_rows):
    rng = np.random.default_rng(n_rows)
    return pd.DataFrame(
        {
            "x": rng.normal(size=n_rows),
            "rating": rng.integers(1, 8, n_rows),
            "firm": rng.choice(list("abc"), n_rows),
            "y": rng.normal(size=n_rows),
        }
    )


def split_frame(frame, chunk_rows):
    return fr.Chunks(
        lambda: [frame[start : start + chunk_rows] for start in range(0, len(frame), chunk_rows)]
    )


def scale_min_max(values):
    return (values - values.min()) / (values.max() - values.min())


def winsorize(values):
    return values.clip(upper=values.quantile(0.999))


def subtract_mean(values):
    return values - values.mean()


def impute_mean(values):
    return values.fillna(values.mean())


def compute_running_sum(values):
    return np.cumsum(values.to_numpy())


def shift_rows(values, n_rows=1):
    return values.shift(n_rows)


def compute_softplus(values):
    return np.logaddexp(0, values)


def double_in_place(values):
    values *= 2
    return values


def label_sign(values):
    return np.where(values > 0, "up", "down")


POOLED_TERMS = [
    "scale_min_max(rating)",
    "winsorize(x)",
    "I(x.rank() > 5)",
    "C(pd.cut(rating, 3, labels=False))",
    "rating.apply(lambda value: value / rating.max())",
    "firm.map(x.groupby(firm).mean())",
    "np.isin(rating, rating + 1)",
]
CUMULATIVE_TERMS = [
    "x.cumsum()",
    "np.nan_to_num(lag(x))",
    "x.apply('cumsum')",
    "compute_running_sum(x)",
    "I(x.ewm(span=3).mean())",
    "I(x.shift().fillna(0))",
    "I(x.rolling(5, min_periods=1).mean())",
]
LAG_TERMS = ["lag(x)", "x.shift(2)", "I(x.diff() > 0)", "I(x.rolling(3).mean())", "shift_rows(x)"]
ROW_WISE_TERMS = [
    "compute_softplus(x)",
    "label_sign(x)",
    "double_in_place(x)",
    "x.apply(lambda value: max(value, 0))",
    "firm.map({'a': 1, 'b': 2, 'c': 4})",
    "I(firm.str.upper().isin(['A']))",
    "C(pd.cut(x, [-9, 0, 9]))",
    "np.select([x < 0, x > 1], [1, 2], 0)",
]


@pytest.mark.parametrize(
    ("term", "n_rows"),
    [(term, 40) for term in POOLED_TERMS + CUMULATIVE_TERMS] + [(term, 5000) for term in POOLED_TERMS[:2]],
)
def test_a_term_that_would_change_on_new_rows_predicts_only_the_training_rows(term, n_rows):
    frame = make_frame(n_rows)
    fit = pickle.loads(pickle.dumps(fr.ols(f"y ~ {term}", data=frame)))
    assert_allclose(((frame.y - fit.predict(frame)) ** 2).sum(), fit.deviance)
    with pytest.raises(ValueError, match="depends on other rows"):
        fit.predict(frame[-9:])


def test_a_cumulative_term_predicts_rows_that_follow_the_training_rows():
    frame = make_frame(50)
    fit = fr.ols("y ~ x.cumsum()", data=frame[:40])
    assert_allclose(fit.predict(frame), fit.params[0] + fit.params[1] * np.cumsum(frame.x))
    with pytest.raises(ValueError, match="in their order"):
        fit.predict(frame[:40][::-1])


@pytest.mark.parametrize("term", LAG_TERMS)
def test_a_lag_predicts_new_consecutive_rows(term):
    frame = make_frame(60)
    fit = fr.ols(f"y ~ {term}", data=frame[:40], missing="drop")
    predictions = fit.predict(frame[40:])
    assert np.isnan(predictions[0])
    assert_allclose(predictions[2:], fit.predict(frame)[42:])


@pytest.mark.parametrize("term", ROW_WISE_TERMS)
def test_row_wise_code_works_on_new_rows_and_streams(term):
    frame = make_frame(60)
    fit = fr.ols(f"y ~ {term}", data=frame)
    assert_allclose(fit.predict(frame[7:8]), fit.predict(frame)[7:8])
    assert_allclose(fr.ols(f"y ~ {term}", data=split_frame(frame, 59)).params, fit.params)


def test_imputation_from_new_rows_is_rejected():
    fit = fr.ols("y ~ impute_mean(x)", data=make_frame(40))
    with pytest.raises(ValueError, match="depends on other rows"):
        fit.predict({"x": [1.0, np.nan, 2.0]})


@pytest.mark.parametrize("chunk_rows", [1, 300])
@pytest.mark.parametrize(
    "term",
    [
        "scale_min_max(rating)",
        "subtract_mean(x)",
        "x.cumsum()",
        "x.shift(365)",
        "I(shift_rows(x, 365).fillna(0))",
    ],
)
def test_a_stream_rejects_dependence_on_other_rows_for_any_chunk_length(term, chunk_rows):
    with pytest.raises(ValueError, match="depends on other rows"):
        fr.ols(f"y ~ {term}", data=split_frame(make_frame(900), chunk_rows), missing="drop")


@pytest.mark.parametrize(
    "term",
    [
        *POOLED_TERMS,
        "x.shift(-1)",
        "shift_rows(x, -300)",
        "I(x.rolling(3, center=True).mean())",
        "I(x.where(x < 2).bfill())",
        "cr(x, knots=[0], lower_bound=-9, upper_bound=9, constraints='center')",
    ],
)
def test_windows_reject_dependence_on_later_rows(term):
    with pytest.raises(ValueError, match="would depend on later"):
        fr.rolling(f"y ~ {term}", data=make_frame(600), window=30, missing="drop")


@pytest.mark.parametrize("term", [*LAG_TERMS, *CUMULATIVE_TERMS, "lag(x.diff() > 0)", "I(lag(x) > 0):rating"])
def test_earlier_rows_are_those_of_the_same_group(term):
    frame, formula = make_frame(90), f"y ~ {term}"
    fits = fr.grouped(formula, data=frame, groups="firm", missing="drop")
    windows = fr.rolling(formula, data=frame, window=None, groups=frame.firm.to_numpy(), missing="drop")
    for params, (_, rows) in zip(fits.params, frame.groupby("firm"), strict=True):
        expected = fr.ols(formula, data=rows, missing="drop").params
        assert_allclose(params, expected)
        assert_allclose(windows.params[rows.index[-1]], expected)


@pytest.mark.parametrize(
    ("term", "equivalent"),
    [
        ("center(lag(x))", "center(previous)"),
        ("I(x / lag(x).std())", "I(x / previous.std())"),
        ("I((lag(x) - lag(x).mean()).fillna(0).cumsum())", "running"),
        ("I(x - x.iloc[0])", "I(x - first)"),
        ("x.rank()", "ranks"),
    ],
)
def test_groups_share_the_state_that_is_fitted_on_their_lags(term, equivalent):
    frame = make_frame(90)
    groups = frame.groupby("firm").x
    frame = frame.assign(previous=groups.shift(), first=groups.transform("first"), ranks=frame.x.rank())
    frame["running"] = (frame.previous - frame.previous.mean()).fillna(0).groupby(frame.firm).cumsum()
    actual, expected = (
        fr.grouped(f"y ~ {code}", data=frame, groups="firm", missing="drop") for code in (term, equivalent)
    )
    assert_allclose(actual.params, expected.params)
