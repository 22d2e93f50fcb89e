"""Fits are safe with forks, threads and other libraries, and modify no global state of the process."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastreg as fr
from tests.support.subprocesses import linux_only, run_python_code


@pytest.fixture(scope="module")
def binary_problem():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 5))
    return X, (X[:, 0] + rng.standard_normal(len(X)) > 0) * 1.0


@linux_only
def test_a_child_forked_in_the_middle_of_a_fit_starts_its_own_threads():
    code = """
    import os, threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads
    expected, stop_event = fit_params(), threading.Event()
    def fit_until_stopped():
        while not stop_event.is_set():
            fit_params()
    threading.Thread(target=fit_until_stopped).start()
    exit_statuses = set()
    for _ in range(10):
        if not (child_pid := os.fork()):
            os._exit(0 if fit_params() == expected and len(os.listdir("/proc/self/task")) == 2 else 1)
        exit_statuses.add(os.waitpid(child_pid, 0)[1])
    stop_event.set()
    print(exit_statuses)
    """
    assert run_python_code(code) == "{0}"


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_fits_run_in_joblib_workers(backend):
    pytest.importorskip("joblib")
    code = f"""
    from joblib import Parallel, delayed
    jobs = (delayed(fr.logistic)(X[i:], y[i:]) for i in range(4))
    fits = Parallel(2, {backend!r})(jobs)
    print([fit.params.tolist() for fit in fits] == [fit_params(i) for i in range(4)])
    """
    assert run_python_code(code) == "True"


def test_concurrent_results_are_bitwise_equal_to_serial_results(binary_problem):
    X, y = binary_problem
    shared_fit, groups = fr.logistic(X, y), np.arange(len(y)) % 50
    calls = [
        lambda threads: fr.ols(X, y, cov_type="HC3", threads=threads).std_errors,
        lambda threads: fr.logistic(X, y, threads=threads).params,
        lambda threads: fr.grouped(X, y, groups, family="binomial", threads=threads).params,
        lambda threads: fr.rolling(X, y, 100, threads=threads).params,
        lambda threads: fr.scan(X, y, threads=threads).coef,
        lambda threads: shared_fit.predict(X),
        lambda threads: shared_fit.p_values,
    ] * 8
    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(pool.map(lambda call: call(3).tobytes(), calls))
    assert concurrent_results == [call(1).tobytes() for call in calls[:7]] * 8


def test_fits_work_while_the_interpreter_exits():
    code = """
    import atexit, threading
    expected = fit_params(threads=1)
    def fit_after_main_thread_exits():
        threading.main_thread().join()
        print(fit_params(threads=2) == expected)
    threading.Thread(target=fit_after_main_thread_exits).start()
    atexit.register(lambda: print(fit_params(threads=4) == expected))
    """
    assert run_python_code(code).split() == ["True", "True"]


def test_a_daemon_thread_in_a_fit_does_not_block_or_crash_the_exit():
    code = """
    import threading, time
    options = dict(family="binomial", learning_rate=1e-9, max_iter=10**7, tol=0, threads=2)
    threading.Thread(target=fr.gradient_descent, args=(X, y), kwargs=options, daemon=True).start()
    time.sleep(0.2)
    print("done")
    """
    assert run_python_code(code) == "done"


def test_importing_and_fitting_change_no_global_state():
    pytest.importorskip("threadpoolctl")
    code = """
    import os, signal, sys, warnings
    import numpy as np, scipy.special, scipy.sparse, threadpoolctl

    def capture_global_state():
        subnormal, one = np.array([1e-310]), np.ones(1)
        return {
            "subnormals and rounding": np.r_[subnormal * 0.5, one + 2.0**-53, one - 2.0**-55].tobytes(),
            "warnings": list(warnings.filters),
            "NumPy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tobytes()),
            "BLAS": [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
            "process": (dict(os.environ), signal.getsignal(signal.SIGINT), sys.getswitchinterval()),
        }

    initial_state = capture_global_state()
    import fastreg as fr
    X = np.random.default_rng(0).standard_normal((40_000, 4))
    y = X[::-1, 0] > 0
    fr.ols(X, y).summary(), fr.logistic(X, y).summary(), fr.gradient_descent(X, y), fr.scan(X, y).p_values
    fr.rolling(X, y, 50), fr.grouped(X, y, np.arange(len(y)) % 9)
    print([name for name, value in capture_global_state().items() if value != initial_state[name]])
    """
    assert run_python_code(code, prelude="") == "[]"


def test_import_loads_only_numpy_and_the_standard_library_and_starts_no_thread():
    code = """
    import os, sys, numpy
    def count_threads():
        return sys.platform == "linux" and len(os.listdir("/proc/self/task"))
    modules, n_threads = set(sys.modules), count_threads()
    import fastreg
    added = {name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names
    print(sorted(name for name in added - {"numpy"} if "cython" not in name), count_threads() - n_threads)
    """
    assert run_python_code(code, prelude="") == "['fastreg'] 0"


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")
def test_the_gil_stays_disabled(binary_problem):
    fr.logistic(*binary_problem)
    assert not sys._is_gil_enabled()
