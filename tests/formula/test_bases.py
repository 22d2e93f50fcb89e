"""The compiled spline and polynomial bases have formulaic's values and state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._formula.transforms import apply_transform, as_basis, fit_state

TRANSFORMS = pytest.importorskip("formulaic.transforms").TRANSFORMS
BOUNDS = {"lower_bound": -1.0, "upper_bound": 1.5}
CASES = [
    *(("bs", [9], {"degree": degree, "extrapolation": "extend"}) for degree in (0, 1, 2, 3, 5, 8)),
    ("bs", [], {"extrapolation": "clip"}),
    ("bs", [45, None, 2, True], {"extrapolation": "extend"}),
    ("bs", [], {"knots": [-0.5, 0, 0, 1], "extrapolation": "extend"}),
    ("bs", [], {"knots": [1, 0], "extrapolation": "extend"}),
    *(("bs", [6], {"extrapolation": rule} | BOUNDS) for rule in ("clip", "zero", "na", "extend")),
    *((name, [df], {}) for name in ("cr", "cs", "cc") for df in (3, 6)),
    ("cc", [2], {}),
    *((name, [df], {"constraints": "center"}) for name in ("cr", "cc") for df in (2, 4)),
    *(("cr", [4], {"extrapolation": rule} | BOUNDS) for rule in ("clip", "zero", "na", "extend")),
    ("cr", [], {"knots": [0, 1], "constraints": [1, 0, 2, 0]}),
    ("poly", [], {}),
    ("poly", [5], {}),
    ("poly", [3, True], {}),
]


@pytest.mark.parametrize(("name", "args", "options"), CASES, ids=str)
@pytest.mark.parametrize("has_ties", [False, True])
def test_basis_matches_formulaic(name, args, options, has_ties):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3001)
    x = x.round(1).clip(-0.9, 1.1) if has_ties else x
    expected_state = {}
    TRANSFORMS[name](x, *args, _state=expected_state, **options)
    state = fit_state(name, x, args, options, None)
    assert state.keys() == expected_state.keys()
    for key in state.keys() - {"constraints"}:
        assert state[key] == expected_state[key]
    for values in (x, np.r_[5 * x[:200], state.get("knots", [])]):
        expected = as_basis(TRANSFORMS[name](values, *args, _state=expected_state, **options))
        basis = apply_transform(name, values, args, options, state, None)
        assert (basis.fields, basis.spans_intercept) == (expected.fields, expected.spans_intercept)
        assert_allclose(basis.matrix, expected.matrix, rtol=1e-12, atol=1e-12)


def test_threads_do_not_change_the_bits():
    data = dict(zip("abcy", np.random.default_rng(1).normal(size=(4, 140_000)), strict=True))
    formula = "y ~ bs(a, df=5) + cr(b, df=3, constraints='center') + poly(c, 2)"
    assert_array_equal(*(fr.ols(formula, data=data, threads=threads).params for threads in (1, 3)))


def test_natural_spline_hint_gives_the_model_of_r():
    index = np.arange(60.0)
    data = {"x": np.sin(index), "y": np.exp(np.sin(index**2))}
    # R: deviance(lm(y ~ ns(x, df = 4)))
    assert_allclose(fr.ols("y ~ cr(x, df=4, constraints='center')", data=data).deviance, 28.2744954444)
