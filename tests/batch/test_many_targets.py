"""Groups and windows whose targets are fitted in blocks agree with single fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr


def make_problem():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(120, 3)), rng.normal(size=(120, 100))
    X[80:, 2] = 2 * X[80:, 0]
    Y[5, 0] = Y[50, -1] = np.nan
    return X, Y, rng.random(120)


@pytest.mark.parametrize("kind", ["classical", "HC3", "cluster"])
@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
def test_groups_share_the_complete_rows_of_all_targets(kind):
    X, Y, weights = make_problem()
    clusters, groups = np.arange(120) % 10, np.minimum(np.arange(120) // 40 + (np.arange(120) > 117), 3)

    def get_options(rows):
        covariance = {"clusters": clusters[rows]} if kind == "cluster" else {"cov_type": kind}
        return covariance | {"weights": weights[rows], "missing": "drop"}

    fits = fr.grouped(X, Y, groups, **get_options(slice(None)))
    assert fits.status.tolist() == ["ok", "ok", "aliased", "too_few_rows"]
    assert fits.n_obs.tolist() == [39, 39, 38, 2]
    for group in range(3):
        rows = groups == group
        expected = fr.ols(X[rows], Y[rows], **get_options(rows))
        assert_allclose(fits.params[group], expected.params, atol=1e-12)
        assert_allclose(fits.p_values[group], expected.p_values, rtol=1e-8)


def test_an_invalid_target_is_named_as_in_a_single_fit():
    X, Y, _ = make_problem()
    Y[5, 0] = 0
    with pytest.raises(ValueError, match="missing") as expected:
        fr.ols(X, Y)
    with pytest.raises(ValueError, match="missing") as raised:
        fr.grouped(X, Y, np.arange(120) // 40)
    assert str(raised.value) == str(expected.value)


def test_windows_share_the_complete_rows_of_all_targets():
    X, Y, weights = make_problem()
    fits = fr.rolling(X, Y, 30, weights=weights, missing="drop", min_obs=10)
    for end in (30, 60, 79):
        rows = slice(end - 30, end)
        expected = fr.ols(X[rows], Y[rows], weights=weights[rows], missing="drop")
        assert fits.n_obs[end - 1] == 29
        assert_allclose(fits.params[end - 1], expected.params, atol=1e-12)
        assert_allclose(fits.std_errors[end - 1], expected.std_errors, rtol=1e-9)
