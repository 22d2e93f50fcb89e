"""Every family, link and kind of weight reports what R's lm, glm and sandwich report."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.reference import CASES, DATA, X, format_case_id
from tests.support.problems import make_family_argument

pytestmark = [pytest.mark.parametrize("case", CASES, ids=format_case_id), pytest.mark.filterwarnings("error")]


def fit_case(case, **extra_options):
    options = {key: DATA.get(value, value) for key, value in case["options"].items()}
    options["family"] = make_family_argument(options["family"], options.pop("shape", None))
    if options.pop("call") == "glm":
        return fr.glm(X, **options, **extra_options)
    del options["family"], options["link"]
    return fr.ols(X, **options, **extra_options)


def get_case_column(case, option, rows):
    return DATA[case["options"][option]][rows] if option in case["options"] else None


def assert_agrees(case, actual, expected, name=""):
    rtol = 1e-9 if case["options"]["call"] == "ols" else 1e-6
    rtol *= 100 if "p_value" in name else 1
    assert_allclose(actual, np.array(expected, float), rtol=rtol, err_msg=name)


def test_estimates_and_statistics(case):
    fit = fit_case(case)
    for name, expected in case["values"].items():
        assert_agrees(case, getattr(fit, name), expected, name)


def test_robust_errors(case):
    for kind, expected in case["robust"].items():
        option = {"clusters": DATA["cluster"]} if kind == "clusters" else {"cov_type": kind}
        assert_agrees(case, fit_case(case, **option).std_errors, expected, kind)


def test_intervals_and_residuals(case):
    fit = fit_case(case)
    has_frequency_weights = "weight_kind" in case["options"]
    rows = np.repeat(np.arange(len(X)), DATA["with_zeros"])[:3] if has_frequency_weights else np.arange(3)
    offset, weights = (
        get_case_column(case, "offset", rows),
        None if has_frequency_weights else get_case_column(case, "weights", rows),
    )
    for kind, expected in case["intervals"].items():
        if kind == "conf_int":
            assert_agrees(case, fit.conf_int(0.9), expected, kind)
        else:
            assert_agrees(
                case, fit.predict_interval(X[rows], level=0.9, kind=kind, offset=offset), expected, kind
            )
    for kind, expected in case["residuals"].items():
        residuals = fit.residuals(
            X[rows], get_case_column(case, "y", rows), kind=kind, weights=weights, offset=offset
        )
        assert_agrees(case, residuals, expected, kind)
