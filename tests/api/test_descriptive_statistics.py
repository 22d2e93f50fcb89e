"""Covariance, correlation and standardisation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from tests.support import oracles
from tests.support.problems import SEEDS, make_deterministic_settings, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")
FUNCTIONS = [fr.covariance, fr.correlation, fr.standardize]


@make_deterministic_settings(40)
@given(
    SEEDS,
    st.sampled_from([3, 9, 127, 257, 4097]),
    st.integers(1, 5),
    st.sampled_from([0, 1e4, 1e12]),
    st.sampled_from([1e-100, 1, 1e100]),
)
def test_moments_are_accurate_at_any_offset_and_scale(seed, n_rows, n_columns, shift, scale):
    X = (simulate_problem(seed, n_rows=n_rows, n_columns=n_columns)[0] + shift) * scale
    cov, cor = oracles.compute_covariance(X)
    sd = np.sqrt(np.diag(cov))
    assert_allclose(fr.covariance(X) / np.outer(sd, sd), cor, atol=1e-13, strict=True)
    assert_allclose(fr.correlation(X), cor, atol=1e-13, strict=True)
    centered = X - X[0]
    assert_allclose(fr.standardize(X), (centered - centered.mean(axis=0)) / sd, atol=1e-12)


def test_a_target_gives_one_value_for_each_column():
    X, y = simulate_problem(1)
    for function, matrix in zip(FUNCTIONS[:2], oracles.compute_covariance(np.c_[X, y]), strict=True):
        assert_allclose(function(X, y), matrix[-1, :-1], rtol=1e-12, strict=True)
        assert isinstance(function(X[:, 0], y), float)
        assert_allclose(function(X[:, 0], y), matrix[-1, 0], rtol=1e-12)


def test_a_target_with_very_many_columns_needs_no_square_matrix():
    X, y = simulate_problem(2, n_rows=12, n_columns=60_000)
    centered = X - X.mean(axis=0)
    assert_allclose(fr.covariance(X, y), (y - y.mean()) @ centered / 11, atol=1e-12)
    assert_allclose(fr.standardize(X), centered / X.std(axis=0, ddof=1), atol=1e-10)


def test_correlations_are_symmetric_and_bounded_by_one():
    x = simulate_problem(3, n_columns=1)[0]
    matrix = fr.correlation(x * np.linspace(-7, 9, 30) + 0.3)
    assert_array_equal(matrix, matrix.T)
    assert_array_equal(np.diag(matrix), 1)
    assert np.abs(matrix).max() <= 1


@pytest.mark.parametrize("n_rows", [3, 1000, 70_001])
def test_a_constant_column_has_nan_correlations_and_standardizes_to_zero(n_rows):
    X, y = simulate_problem(4, n_rows=n_rows)
    X[:, 1] = 0.1
    assert_array_equal(np.isnan(fr.correlation(X)), [[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    assert_array_equal(np.isnan(fr.correlation(X, y)), [0, 1, 0])
    assert_array_equal(fr.covariance(X)[1], 0)
    assert_array_equal(fr.standardize(X)[:, 1], 0)


def test_standardize_returns_a_new_float_array_of_the_same_shape():
    x = np.array([1, 2, 3], np.int8)
    assert_array_equal(fr.standardize(x), [-1.0, 0.0, 1.0], strict=True)
    assert_array_equal(x, [1, 2, 3])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_invalid_input_is_rejected(function):
    X = simulate_problem(5)[0]
    with pytest.raises(ValueError, match="rows"):
        function(X[:1])
    for invalid_value in [np.nan, np.inf]:
        X[77, 1] = invalid_value
        with pytest.raises(ValueError, match=r"x1.*row 77"):
            function(X)
