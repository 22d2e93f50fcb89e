"""The inverse link and the softmax, applied directly to linear predictors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from fastreg._engine.linear_operator import apply_inverse_link
from fastreg._model.families import Family

INVERSE_LINKS = {
    "identity": np.positive,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "inverse": np.reciprocal,
}


def get_link_code(link):
    return Family("gaussian", link).code[1]


@pytest.mark.parametrize("link", INVERSE_LINKS)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (257, 2), (3, 4, 5), (20_001,)])
def test_inverse_link_is_elementwise_for_any_shape(link, shape):
    eta = np.random.default_rng(0).standard_normal(shape).T
    original = eta.copy()
    means, has_non_finite = apply_inverse_link(eta, get_link_code(link))
    assert_allclose(means, INVERSE_LINKS[link](eta), rtol=1e-13, strict=True)
    assert not has_non_finite
    assert_array_equal(eta, original)


@pytest.mark.parametrize("n_outputs", [1, 2, 11])
@pytest.mark.parametrize("n_rows", [1, 256, 20_001])
def test_softmax_returns_class_probabilities(n_rows, n_outputs):
    eta = 5 * np.random.default_rng(0).standard_normal((n_rows, n_outputs))
    logits = np.c_[np.zeros(n_rows), eta] if n_outputs == 1 else eta
    probabilities, _ = apply_inverse_link(eta, get_link_code("logit"), True)
    assert_allclose(probabilities, special.softmax(logits, axis=1), rtol=1e-13)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_linear_predictor_is_reported(value):
    eta = np.zeros(20_001)
    eta[-1] = value
    means, has_non_finite = apply_inverse_link(eta, get_link_code("logit"))
    assert has_non_finite
    assert_array_equal(means, special.expit(eta))


@pytest.mark.parametrize("shape", [(3,), (3, 0)])
def test_softmax_requires_a_matrix_with_columns(shape):
    with pytest.raises(ValueError, match="use_softmax requires"):
        apply_inverse_link(np.zeros(shape), get_link_code("logit"), True)
