"""Dependent errors and instruments, with and without absorbed effects, against the values of fixest."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import fastreg as fr

REFERENCE = json.loads((Path(__file__).parent.parent / "reference" / "fixest_reference.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: f"{case['formula']} {case['options']}")
def test_agrees_with_fixest(case):
    options, expected = case["options"], case["expected"]
    fit = (fr.glm if "family" in options else fr.ols)(case["formula"], data=REFERENCE["data"], **options)
    order = [fit.names.index(name) for name in expected["names"]]
    assert len(order) == len(fit.names)
    for name, rtol in [("params", 1e-7), ("std_errors", 1e-6), ("p_values", 1e-4)]:
        if name in expected:
            assert_allclose(getattr(fit, name)[order], expected[name], rtol=rtol, err_msg=name)
    if "first_stage_f" in expected:
        assert fit.first_stage_f == pytest.approx(expected["first_stage_f"], rel=1e-6)
    if "sargan" in expected:
        assert_allclose(fit.test_overidentification().statistic, expected["sargan"], rtol=1e-6)
