"""Threads, growth, memory and latency."""

import compileall
import ctypes
import re
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import pyximport

import fastreg as fr

from .. import data
from ..harness import Baseline, Case, Comparison, compute_relative_error

FAMILIES = {"ols": "gaussian", "logistic": "binomial"}
CHUNK_ROW_COUNT = 100_000


def compare_thread_counts(call: str, row_count: int, column_count: int) -> Comparison:
    fit = partial(getattr(fr, call), *data.make_problem(row_count, column_count, FAMILIES[call]))
    return Comparison(
        partial(fit, threads=2), baseline=Baseline("one thread", partial(fit, threads=1), 1 / 1.8)
    )


def compare_row_counts(call: str, row_count: int, column_count: int) -> Comparison:
    X, y = data.make_problem(row_count // 10, column_count, FAMILIES[call])
    fit = getattr(fr, call)
    baseline = Baseline("a tenth of the rows", partial(fit, X, y), 10)
    return Comparison(partial(fit, np.tile(X, (10, 1)), np.tile(y, 10)), baseline=baseline)


def _read_peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _run_in_new_process(function: Callable[..., float], *args: object) -> float:
    """Freed memory that this process retains would mask the allocations of a fit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _measure_added_memory(call: str, row_count: int, column_count: int) -> float:
    X, y = data.make_problem(row_count, column_count, FAMILIES[call])
    ctypes.CDLL(None).malloc_trim(0)  # glibc: release the memory that data generation freed
    Path("/proc/self/clear_refs").write_text("5")  # Linux: reset the peak to the current size
    before = _read_peak_megabytes()
    getattr(fr, call)(X, y)
    return _read_peak_megabytes() - before


def _measure_stream_memory(row_count: int, column_count: int) -> float:
    """Stream copies of one chunk, since generating 20 billion numbers would take far longer than the fit."""
    X, y = data.make_problem(CHUNK_ROW_COUNT, column_count)
    chunk_count = row_count // CHUNK_ROW_COUNT
    fit = fr.ols(fr.Chunks(lambda: ((X.copy(), y.copy()) for _ in range(chunk_count))))
    if (
        fit.n_obs != chunk_count * CHUNK_ROW_COUNT
        or compute_relative_error(fit.params, fr.ols(X, y).params) > 1e-9
    ):
        raise AssertionError("the streamed fit differs from the fit of one chunk")
    return _read_peak_megabytes()


def measure_import_time(statement: str, row_count: int, column_count: int) -> float:
    compileall.compile_dir(Path(fr.__file__).parent, quiet=1)  # as pip does when it installs
    code = f"import time, numpy; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return 1e3 * median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7))


def measure_predict_latency(input_format: str, row_count: int, column_count: int) -> float:
    X, y = data.make_problem(1000, column_count, "binomial")
    row = (
        X[:1]
        if input_format == "array"
        else {name: float(x[0]) for name, x in data.split_named_columns(X).items()}
    )
    predict = partial(fr.logistic(X, y).predict, row)
    return 1e6 * median(timeit.repeat(predict, number=1000, repeat=9)) / 1000


def measure_compiled_latency(row_count: int, column_count: int) -> float:
    with tempfile.TemporaryDirectory() as build_directory:
        importers = pyximport.install(build_dir=build_directory)
        repeat_fit = import_module(f"{__package__}.compiled_loop").repeat_fit
        pyximport.uninstall(*importers)
    X, y = data.make_problem(row_count, column_count)
    run_loop = partial(repeat_fit, X, y, np.empty((2, 1 + column_count)), 10_000)
    return 1e6 * median(timeit.repeat(run_loop, number=1, repeat=9)) / 10_000


def _make_memory_case(call: str, row_count: int) -> Case:
    measure = partial(_run_in_new_process, _measure_added_memory, call)
    return Case(f"memory-{call}", f"`{call}`, added memory", row_count, 20, measure, target=16, unit="MB")


def _make_import_case(name: str, statement: str) -> Case:
    return Case(
        name,
        f"`{statement}`, after NumPy",
        0,
        0,
        partial(measure_import_time, statement),
        target=30,
        unit="ms",
    )


CASES = [
    Case("threads-ols", "`ols`, two threads", 200_000, 100, partial(compare_thread_counts, "ols")),
    Case("threads-ols", "`ols`, two threads", 1_000_000, 20, partial(compare_thread_counts, "ols")),
    Case(
        "threads-logistic",
        "`logistic`, two threads",
        1_000_000,
        20,
        partial(compare_thread_counts, "logistic"),
    ),
    Case("growth-ols", "`ols`", 10_000_000, 20, partial(compare_row_counts, "ols")),
    Case("growth-logistic", "`logistic`", 10_000_000, 20, partial(compare_row_counts, "logistic")),
    _make_memory_case("ols", 1_000_000),
    _make_memory_case("logistic", 1_000_000),
    _make_memory_case("logistic", 10_000_000),
    _make_import_case("import", "import fastreg"),
    _make_import_case("import-ols", "from fastreg import ols"),
    Case(
        "one-row-array",
        "`predict`, an array",
        1,
        20,
        partial(measure_predict_latency, "array"),
        target=10,
        unit="µs",
    ),
    Case(
        "one-row-dict",
        "`predict`, a dict",
        1,
        20,
        partial(measure_predict_latency, "dict"),
        target=10,
        unit="µs",
    ),
    Case(
        "compiled-ols",
        "`cython_api.fit_least_squares`",
        100,
        5,
        measure_compiled_latency,
        target=4,
        unit="µs",
    ),
    Case(
        "billion",
        "`ols`, streamed: the whole process at its peak",
        1_000_000_000,
        20,
        partial(_run_in_new_process, _measure_stream_memory),
        target=500,
        unit="MB",
        opt_in=True,
    ),
]
