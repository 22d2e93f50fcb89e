"""Ctrl-C stops every long call within a second, and leaves the library usable."""

import signal
import time

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fastreg as fr
from tests.support.subprocesses import linux_only

pytestmark = linux_only


def make_overlapping_matrix(n_rows, width, dtype=float):
    """A large strided view whose rows overlap, so that it stores only `n_rows` + `width` values."""
    values = np.random.default_rng(0).integers(0, 3, n_rows + width, np.int8).astype(dtype)
    return as_strided(values, (n_rows, width), values.strides * 2, writeable=False)


def make_binary_outcomes(n_rows):
    return np.random.default_rng(1).integers(0, 2, n_rows, np.int8)


def make_tall_problem(n_rows=2_000_000, width=1000):
    return make_overlapping_matrix(n_rows, width), make_binary_outcomes(n_rows)


def make_long_stream():
    chunk = make_tall_problem(100_000, 200)
    return fr.Chunks(lambda: (chunk for _ in range(10**6)))


def fit_wide_model():
    return fr.gradient_descent(*make_tall_problem(10, 10_000), learning_rate=1e-9, max_iter=1, tol=0)


NON_CONVERGING_OPTIONS = {"learning_rate": 1e-12, "max_iter": 10**8, "tol": 0}
# Each returns (function, arguments, options) for a call that runs for many seconds unless interrupted.
LONG_CALLS = {
    "ols": lambda: (fr.ols, make_tall_problem(), {}),
    "logistic": lambda: (fr.logistic, make_tall_problem(), {}),
    "covariance": lambda: (fr.covariance, make_tall_problem()[:1], {}),
    "correlation with y": lambda: (fr.correlation, make_tall_problem(2_000_000, 15_000), {}),
    "gram": lambda: (fr.kernels.gram, make_tall_problem(), {}),
    "predict": lambda: (fit_wide_model().predict, make_tall_problem(4_000_000, 10_000)[:1], {}),
    "linear descent": lambda: (fr.gradient_descent, make_tall_problem(1000, 100), NON_CONVERGING_OPTIONS),
    "logistic descent": lambda: (
        fr.gradient_descent,
        make_tall_problem(1000, 5),
        NON_CONVERGING_OPTIONS | {"family": "binomial"},
    ),
    "mini-batches": lambda: (
        fr.gradient_descent,
        make_tall_problem(1000, 5),
        NON_CONVERGING_OPTIONS | {"batch_size": 4},
    ),
    "least squares path": lambda: (fr.fit_path, make_tall_problem(), {"cv": 3}),
    "logistic path": lambda: (fr.fit_path, make_tall_problem(200_000, 50), {"family": "binomial", "cv": 20}),
    "wide path": lambda: (fr.fit_path, make_tall_problem(2000, 100_000), {"cv": 10}),
    "accumulator": lambda: (fr.Accumulator().update, make_tall_problem(), {}),
    "chunks": lambda: (fr.ols, [make_long_stream()], {}),
    "few groups": lambda: (fr.grouped, (*make_tall_problem(), np.arange(2_000_000) % 2), {}),
    "many groups": lambda: (
        fr.grouped,
        (*make_tall_problem(2_000_000, 200), np.arange(2_000_000) // 2000),
        {"family": "binomial"},
    ),
    "rolling": lambda: (fr.rolling, (*make_tall_problem(50_000, 200), 1000), {}),
    "linear scan": lambda: (
        fr.scan,
        (make_overlapping_matrix(200_000, 1_000_000, np.int8), make_binary_outcomes(200_000)),
        {},
    ),
    "logistic scan": lambda: (
        fr.scan,
        (make_overlapping_matrix(100_000, 100_000, np.int8), make_binary_outcomes(100_000)),
        {"family": "binomial"},
    ),
}


@pytest.fixture
def schedule_interrupt():
    """Start a SIGALRM timer with SIGINT's handler. Teardown cancels it, so no signal arrives late."""
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.whole_process
@pytest.mark.parametrize("name", LONG_CALLS)
def test_an_interrupt_stops_a_long_call(name, schedule_interrupt, monkeypatch):
    monkeypatch.setenv("FASTREG_NUM_THREADS", "2")
    X, y = make_tall_problem(20_000, 5)
    expected = fr.logistic(X, y).params
    function, arguments, options = LONG_CALLS[name]()
    # The calling thread's CPU time, unlike wall-clock time, does not depend on the machine's load.
    start_time = time.thread_time()
    with pytest.raises(KeyboardInterrupt):
        schedule_interrupt(0.25)
        function(*arguments, **options)
    assert time.thread_time() - start_time < 1.25
    assert np.array_equal(fr.logistic(X, y).params, expected)
