"""Running out of memory raises, and repeated fits do not leak memory."""

import pytest

from tests.support.subprocesses import DATA_PRELUDE, linux_only, run_python_code

pytestmark = [linux_only, pytest.mark.whole_process]

LIMITS_PRELUDE = """
import resource
def read_statm_bytes(field_index):
    with open("/proc/self/statm") as file:
        return int(file.read().split()[field_index]) * resource.getpagesize()
def limit_additional_memory(n_bytes):
    limit = resource.RLIM_INFINITY if n_bytes is None else read_statm_bytes(0) + n_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
"""


def test_a_failed_allocation_raises_memory_error_and_later_fits_work():
    code = """
    from fastreg import *  # now, since the limits below leave no memory to load a module
    expected = fit_params()
    wide_X, tall_X = rng.standard_normal((2000, 1900)), np.broadcast_to(X[0], (10**8, 6))
    small_fit = fr.ols(X, y)
    calls = [
        lambda: fr.ols(wide_X, y[:2000]),
        lambda: fr.logistic(wide_X, y[:2000]),
        lambda: fr.covariance(wide_X),
        lambda: fr.Accumulator().update(wide_X, y[:2000]),
        lambda: fr.grouped(wide_X, y[:2000], np.arange(2000) % 2),
        lambda: fr.rolling(wide_X, y[:2000], 1950),
        lambda: small_fit.predict(tall_X),
        lambda: fr.standardize(tall_X[:10**7]),
    ]
    for spare_bytes in (2**20, 2**23, 2**25):
        for call in calls:
            limit_additional_memory(spare_bytes)
            try:
                call()
                print("returned")
            except MemoryError:
                pass
            limit_additional_memory(None)
    print(fit_params() == expected)
    """
    assert run_python_code(code, DATA_PRELUDE + LIMITS_PRELUDE) == "True"


def test_the_calling_thread_runs_the_fit_when_thread_creation_fails():
    code = """
    import os
    expected, initial_thread_count = fit_params(threads=1), len(os.listdir("/proc/self/task"))
    limit_additional_memory(2**21)  # less than a thread's stack
    print(fit_params(threads=4) == expected, len(os.listdir("/proc/self/task")) - initial_thread_count)
    """
    assert run_python_code(code, DATA_PRELUDE + LIMITS_PRELUDE) == "True 0"


def test_a_hundred_thousand_fits_including_failures_do_not_leak_memory():
    code = """
    import gc, sys
    X, y = X[:40, :3].copy(), y[:40]
    X_with_nan, groups = np.where(X > 1.5, np.nan, X), np.arange(40) % 2
    frequent_calls = [lambda: fr.ols(X, y), lambda: fr.logistic(X, y), lambda: fr.ols(X, y).predict(X)] * 31
    rare_calls = [lambda: fr.grouped(X, y, groups), lambda: fr.rolling(X, y, 9), lambda: fr.scan(X, y)]
    failing_calls = [
        lambda: fr.ols(X_with_nan, y),
        lambda: fr.ols(X, y[1:]),
        lambda: fr.logistic(X, y + 1),
        lambda: fr.logistic(X, y, max_iter=1),
    ]
    def run_fits_and_measure(n_rounds):
        # Each round makes 100 calls.
        for _ in range(n_rounds):
            for call in frequent_calls + rare_calls:
                call()
            for call in failing_calls:
                try:
                    call()
                except (ValueError, fr.ConvergenceError):
                    continue
                raise AssertionError("this fit should have failed")
        gc.collect()
        return np.array([read_statm_bytes(1), sys.getallocatedblocks(), sys.getrefcount(X)])
    baseline = run_fits_and_measure(50)
    print(*run_fits_and_measure(1000) - baseline)
    """
    resident_bytes, n_blocks, n_references = map(
        int, run_python_code(code, DATA_PRELUDE + LIMITS_PRELUDE).split()
    )
    # One object leaked by the least frequent call would add 1,000 blocks.
    assert resident_bytes < 2**20 and n_blocks < 500 and n_references == 0


def test_fits_of_many_widths_leave_a_bounded_amount_of_scratch_memory():
    code = """
    import tracemalloc
    wide_X = rng.standard_normal((700, 600))
    expected = fr.ols(wide_X, y[:700]).params
    tracemalloc.start()
    for width in range(300, 600, 25):
        fr.ols(wide_X[:, :width], y[:700])
    print(tracemalloc.get_traced_memory()[0] < 33 * 2**20, (fr.ols(wide_X, y[:700]).params == expected).all())
    """
    assert run_python_code(code, DATA_PRELUDE) == "True True"


def test_garbage_collection_may_free_an_arena_while_another_is_released(monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    code = """
    import gc
    from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
    for step in range(12):
        gc.collect()
        gc.disable()
        cycle = []
        cycle += [cycle, *(LeastSquaresSolver(130 + step, 1, True) for _ in range(3))]
        solver = LeastSquaresSolver(200, 1, True)
        del cycle
        # Only a list that is not recycled starts a collection. The steps try each of the next few.
        lists = [[] for _ in range(200)]
        gc.set_threshold(gc.get_count()[0] + step - 8)
        gc.enable()
        del solver, lists
    """
    assert run_python_code(code, "") == ""
