"""Products that are split into several calls equal those of one call."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fastreg import kernels
from fastreg._linalg import blocked_products


def test_blocked_products_match_numpy(monkeypatch):
    monkeypatch.setattr(blocked_products, "_MAX_PRODUCTS_PER_CALL", 1000)
    rng = np.random.default_rng(0)
    factor, stack = rng.normal(size=(11, 13)), rng.normal(size=(2, 13, 13))
    meat = stack + stack.mT
    left = blocked_products.multiply_in_blocks(factor, meat)
    assert_allclose(left, factor @ meat, atol=1e-13)
    for first, second in ((left, factor), (factor, factor), (stack, stack)):
        product = blocked_products.multiply_symmetric(first, second)
        assert_allclose(product, first @ second.mT, atol=1e-12)
        assert_array_equal(product, product.mT)


def test_gram_with_many_targets_matches_numpy():
    rng = np.random.default_rng(0)
    X, Y, weights = rng.normal(size=(50, 3)), rng.normal(size=(50, 1100)), rng.random(50)
    matrix, cross_products = kernels.gram(X, Y, weights)
    assert_allclose(matrix, X.T * weights @ X, atol=1e-13)
    assert_allclose(cross_products, X.T * weights @ Y, atol=1e-13)
