"""Lazy imports: in fastreg itself, and in user code whose names a formula uses."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.support.subprocesses import run_python_code


def test_every_public_name_and_module_resolves():
    code = """
    import fastreg as fr
    from fastreg import *
    print(all(globals()[name] is getattr(fr, name) for name in fr.__all__), fr.plot.__name__)
    """
    assert run_python_code(code, prelude="") == "True fastreg.plot"


def test_a_least_squares_fit_imports_no_other_library_or_feature():
    code = """
    import sys, numpy as np
    from fastreg import ols
    ols(np.arange(5.0), np.arange(5.0) ** 2).std_errors
    unused = ("scipy", "narwhals", "json", "fastreg.kernels", "fastreg._design.dataset_builder")
    print([name for name in unused if name in sys.modules])
    """
    assert run_python_code(code, prelude="") == "[]"


@pytest.mark.parametrize(
    ("statement", "term", "expected"),
    [
        ("lazy from scipy.special import expit", "expit(x)", "1 / (1 + np.exp(-x))"),
        ("lazy import scipy.special", "scipy.special.expit(x)", "1 / (1 + np.exp(-x))"),
        ("lazy from math import tau", "I(x * tau)", "x * 2 * np.pi"),
        ("lazy from string import digits", "C(label, levels=list(digits[::-1]))", "label == '0'"),
    ],
)
def test_a_lazily_imported_name_works_in_a_formula(statement, term, expected):
    pytest.importorskip("formulaic")
    pytest.importorskip("pandas")
    code = f"""
    import pickle
    import numpy as np, fastreg as fr
    {statement}
    x, label = np.linspace(-2, 2, 20), np.array(["0", "1"] * 10)
    data = dict(x=x, label=label, y=1 + 3 * ({expected}))
    fit = pickle.loads(pickle.dumps(fr.ols("y ~ {term}", data=data)))
    print(*fit.params, abs(fit.predict(data) - data["y"]).max())
    """
    assert_allclose(np.array(run_python_code(code, prelude="").split(), float), [1, 3, 0], atol=1e-12)


def test_a_warning_points_at_the_caller():
    x = np.arange(6.0)
    with pytest.warns(fr.CollinearityWarning) as caught:
        fr.ols(np.c_[x, 2 * x], x**2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_the_suite_fails_on_a_deprecated_call_in_the_package(category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, fr.__file__, 1, module="fastreg._module")
