"""Fits that are both ill-conditioned and nearly perfect, on every path that starts from a Gram matrix."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles


def simulate_quartic(n_rows=60, noise=1e-10, seed=0):
    rng = np.random.default_rng(seed)
    year = rng.integers(1990, 2025, n_rows).astype(float)
    decade = (year - 2007) / 10
    return year[:, None] ** np.arange(1, 5), decade - decade**2 + 0.01 * decade**3 + 10 * noise * rng.normal(
        size=n_rows
    )


def count_passes(X, y, *auxiliary):
    """Return the fit of three chunks, and the number of passes over them."""
    calls = []

    def make_chunks():
        calls.append(None)
        return zip(*(np.array_split(values, 3) for values in (X, y, *auxiliary)), strict=True)

    return fr.ols(fr.Chunks(make_chunks)), len(calls)


@pytest.mark.parametrize("seed", range(4))
def test_streams_groups_and_windows_meet_the_guarantee(seed):
    X, y = simulate_quartic(noise=10.0 ** (-10 + seed), seed=seed)
    weights, offset = np.random.default_rng(seed).uniform(0.5, 2, (2, len(y)))
    y = y + offset
    options, labels = {"weights": weights, "offset": offset}, np.arange(len(y)) % 2
    fit, _ = count_passes(X, y, weights, offset)
    oracles.assert_least_squares(fit.params, fit.std_errors, oracles.fit_ols(X, y, **options))
    groups, windows = fr.grouped(X, y, labels, **options), fr.rolling(X, y, 25, groups=labels, **options)
    for fits, index, rows in [(groups, 1, slice(1, None, 2)), (windows, 56, slice(8, 57, 2))]:
        expected = oracles.fit_ols(X[rows], y[rows], weights[rows], offset=offset[rows])
        oracles.assert_least_squares(fits.params[index], fits.std_errors[index], expected)
        assert fits.status[index] == "ok"
        assert fits.r2[index] == pytest.approx(1)


def test_expanding_windows_with_dropped_rows_and_several_targets():
    X, y = simulate_quartic()
    Y = np.column_stack([np.random.default_rng(1).normal(size=len(y)), y])
    X[7, 1] = np.nan
    fits, rows = fr.rolling(X, Y, None, missing="drop"), np.delete(np.arange(40), 7)
    assert fits.n_obs[39] == len(rows)
    for target in range(2):
        expected = oracles.fit_ols(X[rows], Y[rows, target])
        oracles.assert_least_squares(fits.params[39, :, target], fits.std_errors[39, :, target], expected)


def test_ordinary_and_exact_fits_read_a_stream_once():
    x, noise = np.random.default_rng(0).normal(size=(2, 90))
    X = np.column_stack([x, x + 0.01 * noise])
    assert count_passes(X, x + np.sin(np.arange(90)))[1] == 1
    for y, expected in [(1 + 2 * x, [1, 2, 0]), (X[:, 0] - X[:, 1], [0, 1, -1])]:
        stream_fit, n_passes = count_passes(X, y)
        assert n_passes == 1
        for fit in (stream_fit, fr.Accumulator().update(X, y).fit()):
            assert_allclose(fit.params, expected, atol=1e-12)
            assert fit.std_errors.max() < 1e-12


@pytest.mark.parametrize("source", ["accumulator", "exhausted", "changed"])
def test_rows_that_cannot_be_read_again_give_only_estimates(source, tmp_path):
    X, y = simulate_quartic()
    chunks = iter([(X, y), (X, y[::-1])])
    if source == "accumulator":
        fit = fr.Accumulator().update(X[:20], y[:20]).update(X[20:], y[20:]).fit()
    else:
        chunks = iter([(X, y)]) if source == "exhausted" else chunks
        fit = fr.ols(fr.Chunks(lambda: chunks if source == "exhausted" else [next(chunks)]))
    expected = oracles.fit_ols(X, y)
    oracles.assert_least_squares(fit.params, expected.std_errors, expected)
    fit.save(tmp_path / "fit.json")
    for restored in (fit, fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert not restored.has_errors
        assert_array_equal(restored.params, fit.params)
        assert_allclose(restored.predict(X), y, atol=1e-7)
        assert "R-squared: 1" in repr(restored.summary())
        for name in ("std_errors", "p_values", "deviance", "sigma", "loglik", "f_statistic"):
            with pytest.raises(ValueError, match="cannot read its rows again"):
                getattr(restored, name)
