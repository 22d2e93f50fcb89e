"""The double-double sandwich agrees with the float64 one, for every option, on data that float64 resolves."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from fastreg._inference import covariance

pytestmark = [
    pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning"),
    pytest.mark.filterwarnings("ignore::fastreg.SeparationWarning"),
]


class InaccurateStdErrors:
    """Replaces RobustStdErrors, to force the double-double passes with or without whitening."""

    condition = 1.0

    def __init__(self, solution, spec):
        pass

    def find_out_of_range_column(self, intercept):
        return -1

    def sum_scores(self, *arguments):
        return False


def draw_problem(rng):
    n_rows, n_levels = rng.choice([500, 9000]), rng.choice([3, 30])
    level, x = rng.permutation(n_rows) % n_levels, rng.normal(size=(n_rows, 2)) + rng.choice([0, 20])
    family = rng.choice(["gaussian", "poisson", "binomial", "gamma"]).item()
    y = rng.poisson(3, n_rows) + 0.5 if family != "binomial" else (rng.random(n_rows) < 0.5) * 1.0
    options = {"family": family, "link": {"binomial": "probit", "gamma": "log"}.get(family)}
    options |= {"intercept": bool(rng.random() < 0.7), "missing": "drop"}
    if family in ("poisson", "binomial") and rng.random() < 0.4:
        y[level == 2] = 0
    if rng.random() < 0.3:
        x[:, 1] = 2 * x[:, 0]
    if rng.random() < 0.3:
        y[::37] = np.nan
    if rng.random() < 0.5:
        options["offset"] = rng.normal(0, 0.1, n_rows)
    if rng.random() < 0.6:
        weight_kind = rng.choice(["precision", "frequency"]).item()
        options |= {"weights": rng.integers(0, 20, n_rows), "weight_kind": weight_kind}
    if rng.random() < 0.4:
        options["clusters"] = rng.integers(0, 70, n_rows)
    else:
        options["cov_type"] = rng.choice(["HC0", "HC1", "HC2", "HC3"]).item()
    dense = np.c_[x, np.eye(n_levels)[level][:, 1:]]
    frame = pd.DataFrame({"a": x[:, 0], "level": pd.Categorical(level), "b": x[:, 1]})
    return [dense, sparse.csr_array(dense), frame][rng.integers(3)], y, options


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_float64(seed, monkeypatch):
    X, y, options = draw_problem(np.random.default_rng(seed))
    expected = fr.glm(X, y, **options)
    monkeypatch.setattr(covariance, "RobustStdErrors", InaccurateStdErrors)
    monkeypatch.setattr(InaccurateStdErrors, "condition", 1e12 if seed % 2 else 1.0)
    actual = fr.glm(X, y, threads=2, **options)
    rtol = 1e-9 if options["family"] == "gaussian" else 1e-6
    assert_allclose(actual.params, expected.params, rtol=rtol, atol=rtol / 100)
    assert_allclose(actual.std_errors, expected.std_errors, rtol=rtol)
    assert_allclose(actual.cov, expected.cov, atol=rtol * np.nanmax(expected.cov))
    offset = 0 if "offset" in options else None
    assert_allclose(
        actual.predict_interval(X[:99], offset=offset),
        expected.predict_interval(X[:99], offset=offset),
        rtol=rtol,
    )
    assert fr.glm(X, y, threads=1, **options).std_errors.tobytes() == actual.std_errors.tobytes()
