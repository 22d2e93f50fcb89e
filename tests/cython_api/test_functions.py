"""The functions of `fastreg.cython_api`, called through their capsules as Numba calls them."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg import cython_api
from fastreg.cython_api import Family, Link, Status
from tests.support import oracles
from tests.support.problems import (
    FAMILIES,
    MODELS,
    SEEDS,
    fit_reference_model,
    make_conditioned_matrix,
    make_deterministic_settings,
    simulate_problem,
)

C_TYPES = {"Py_ssize_t": ctypes.c_ssize_t, "int": ctypes.c_int, "double": ctypes.c_double}


def load_function(name):
    """The capsule's name is the function's signature, such as ``int (double const *, Py_ssize_t)``."""
    capsule = cython_api.__pyx_capi__[name]
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(
        capsule
    )
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    types = [C_TYPES.get(text, ctypes.c_void_p) for text in signature.decode()[5:-1].split(", ")]
    function = ctypes.CFUNCTYPE(ctypes.c_int, *types)(address)
    return lambda *arguments: function(
        *(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments)
    )


compute_gram, solve_cholesky, fit_least_squares, fit_glm = map(
    load_function, ["compute_gram", "solve_cholesky", "fit_least_squares", "fit_glm"]
)


def describe_matrix(X):
    return X, *X.shape, *(stride // 8 for stride in X.strides)


def run_least_squares(X, y, weights=None):
    out = np.full((2, 1 + X.shape[1]), -1.0)
    return fit_least_squares(*describe_matrix(X), y, weights, *out), out


def run_glm(X, y, family, link, weights=None, offset=None, parameter=None):
    out = np.full((2, 1 + X.shape[1]), -1.0)
    codes = Family[f"FAMILY_{family.upper()}"], Link[f"LINK_{link.upper()}"]
    parameter = FAMILIES[family] or 0 if parameter is None else parameter
    return fit_glm(*describe_matrix(X), y, weights, offset, *codes, parameter, *out), out


@make_deterministic_settings(25)
@given(
    SEEDS,
    st.sampled_from([12, 100, 700]),
    st.integers(0, 7),
    st.sampled_from([1, 1e4, 1e8]),
    st.integers(0, 2),
)
def test_least_squares_equals_exact_arithmetic(seed, row_count, column_count, condition, layout):
    rng = np.random.default_rng(seed)
    X = make_conditioned_matrix(rng, row_count, column_count, condition)[0] + 10
    X = [X, np.asfortranarray(X), np.repeat(X, 2, axis=1)[::-1, ::2]][layout]
    y, weights = X.sum(axis=1) + rng.normal(size=row_count), rng.random(row_count) if seed % 2 else None
    status, out = run_least_squares(X, y, weights)
    assert status == Status.STATUS_OK
    oracles.assert_least_squares(*out, oracles.fit_ols(X, y, weights))


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_glm_equals_high_precision_fit(family, link):
    X, y = simulate_problem(1, family, link, n_rows=60, n_columns=2)
    weights, offset = 1.0 + np.arange(60) % 3, np.linspace(0, 0.01, 60)
    status, out = run_glm(X, y, family, link, weights, offset)
    assert status == Status.STATUS_OK
    oracles.assert_glm(*out, fit_reference_model(X, y, family, link, weights=weights, offset=offset))


@pytest.mark.parametrize("power", [0, 1, 2, 3])
def test_integer_tweedie_power_equals_the_python_fit(power):
    X, y = simulate_problem(2, "gamma")
    fit = fr.glm(X, y, family=fr.Tweedie(power))
    assert_allclose(
        run_glm(X, y, "tweedie", "log", parameter=power)[1], [fit.params, fit.std_errors], rtol=1e-12
    )


def test_gram_and_cholesky_equal_numpy():
    X, y = map(np.round, simulate_problem(3, n_rows=9000, n_columns=70))
    weights, matrix, (products, x) = np.arange(9000.0) % 3, np.empty((70, 70)), np.empty((2, 70))
    assert compute_gram(*describe_matrix(X), y, weights, matrix, products) == Status.STATUS_OK
    assert_array_equal(matrix, (X.T * weights) @ X)
    assert_array_equal(products, (X.T * weights) @ y)
    assert solve_cholesky(matrix, 70, products, x) == Status.STATUS_OK
    assert_allclose(x, np.linalg.solve(matrix, products), atol=1e-9)
    assert compute_gram(*describe_matrix(X), None, None, matrix, None) == Status.STATUS_OK
    assert_array_equal(matrix, X.T @ X)


def test_status_names_the_cause_and_leaves_the_results_unchanged():
    X, y = simulate_problem(4, "binomial")
    invalid, collinear = np.where(np.arange(120)[:, None] == 7, np.nan, X), np.c_[X, X[:, 0] - X[:, 1]]
    years = np.linspace(1990.0, 2030, 120)[:, None] ** [1, 2, 3]
    rare = np.c_[X, (y == 1) & (np.arange(120) < 9)]
    cases = [
        (run_least_squares(invalid, y), Status.STATUS_INVALID_VALUES),
        (run_least_squares(X, y, -np.ones(120)), Status.STATUS_INVALID_VALUES),
        (run_least_squares(X, y, np.zeros(120)), Status.STATUS_NO_ROWS),
        (run_least_squares(X[:0], y), Status.STATUS_NO_ROWS),
        (run_least_squares(X, None), Status.STATUS_INVALID_ARGUMENT),
        (run_least_squares(collinear, y), Status.STATUS_SINGULAR),
        (run_least_squares(X[:3], y), Status.STATUS_SINGULAR),
        (run_glm(invalid, y, "binomial", "logit"), Status.STATUS_INVALID_VALUES),
        (run_glm(X, y + 1, "binomial", "logit"), Status.STATUS_INVALID_VALUES),
        (run_glm(collinear, y, "binomial", "logit"), Status.STATUS_SINGULAR),
        (run_glm(years, y, "binomial", "logit"), Status.STATUS_INACCURATE),
        (run_glm(rare, y, "binomial", "logit"), Status.STATUS_SEPARATED),
        (run_glm(X, 1.0 * (X[:, 0] > 0), "binomial", "logit"), Status.STATUS_SEPARATED),
        (run_glm(X, 0 * y, "poisson", "log"), Status.STATUS_SEPARATED),
        (run_glm(X, y, "tweedie", "log", parameter=0.5), Status.STATUS_INVALID_ARGUMENT),
    ]
    assert [Status(status) for (status, _), _ in cases] == [expected for _, expected in cases]
    assert all((out == -1).all() for (_, out), _ in cases)
    b, x = np.ones((2, 2))
    assert solve_cholesky(np.ones((2, 2)), 2, b, x) == Status.STATUS_SINGULAR
    assert solve_cholesky(np.tri(2), 2, b, x) == Status.STATUS_INVALID_VALUES
    assert (
        fit_glm(*describe_matrix(X), y, None, None, 7, 0, 0, np.empty(4), None)
        == Status.STATUS_INVALID_ARGUMENT
    )


def test_exact_and_saturated_fits():
    x = np.arange(5.0)[:, None]
    status, out = run_least_squares(x, 1 + 2 * x[:, 0])
    assert status == Status.STATUS_OK
    assert_allclose(out, [[1, 2], [0, 0]], atol=1e-12)
    assert_allclose(run_least_squares(x[:2], np.array([3.0, 7]))[1], [[3, 4], [np.nan, np.nan]])


def test_concurrent_calls_give_the_bits_of_single_calls():
    models = [MODELS[i % len(MODELS)] for i in range(120)]
    problems = [
        (*simulate_problem(i, *model, 40 + 31 * i, 1 + i % 9), *model) for i, model in enumerate(models)
    ]
    expected = [run_glm(*problem) for problem in problems]
    with ThreadPoolExecutor(40) as pool:
        actual = list(pool.map(lambda problem: run_glm(*problem), problems[::-1]))[::-1]
    assert sum(status == Status.STATUS_OK for status, _ in expected) > 110
    for (status, out), (expected_status, expected_out) in zip(actual, expected, strict=True):
        assert status == expected_status
        assert_array_equal(out, expected_out)


@pytest.mark.whole_process
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_failed_allocation_gives_a_status():
    program = """
import resource, numpy as np
from tests.cython_api.test_functions import Status, run_least_squares
X, y = np.zeros((2, 15000)), np.ones(2)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, size + 2**28))
assert run_least_squares(X, y)[0] == Status.STATUS_OUT_OF_MEMORY
assert run_least_squares(np.eye(2)[:, :1], y)[0] == Status.STATUS_OK
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_native_thread_runs_while_another_holds_the_gil(tmp_path, monkeypatch):
    pytest.importorskip("Cython")
    shutil.copy(Path(__file__).with_name("thread_client.pyx"), tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(fr.__file__).parents[1]), "CFLAGS": "-O0"}
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-q", "-i", "thread_client.pyx"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path)
    import thread_client

    for row_count, column_count in [(100, 5), (9000, 40)]:
        X, y = simulate_problem(5, "poisson", n_rows=row_count, n_columns=column_count)
        out = np.empty((2 + column_count) * column_count)
        assert thread_client.call_while_holding_gil(X, y, out) == [0] * 5
        assert_allclose(
            out[: 1 + column_count], np.linalg.lstsq(np.c_[np.ones(row_count), X], y)[0], atol=1e-8
        )
