"""The description of the machine, and its measured peak bandwidth and flop rate."""

import os
import platform
import timeit
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import psutil
lazy import cpuinfo

import fastreg as fr

from . import external

LIBRARIES = ("fastreg", "numpy", "scipy", "scikit-learn", "statsmodels", "polars-ds", "pyarrow")
EXTERNAL_LIBRARIES = {
    external.PYTHON: ("scikit-learn-intelex", "glum", "pyfixest", "dask-glm"),
    external.R: ("fixest", "glmnet"),
}


@cache
def measure_peak_rates() -> dict[str, float]:
    """The peak memory read rate and float64 matrix product rate that BLAS reaches on all cores."""
    buffer = np.ones(2**26)  # 512 MB, much larger than the caches
    left, right, matrix = buffer[: 2**25], buffer[2**25 :], buffer.reshape(-1, 4096)
    read_calls = (lambda: left @ right, lambda: matrix @ buffer[:4096])
    read_seconds = min(min(timeit.repeat(call, number=1, repeat=7)) for call in read_calls)
    a, b, out = np.ones((3, 2000, 2000))
    matmul_seconds = min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=5))
    return {
        "bytes_per_second": buffer.nbytes / read_seconds,
        "flops_per_second": 2 * 2000**3 / matmul_seconds,
    }


def estimate_gram_floor(row_count: int, column_count: int, itemsize: int = 8) -> float:
    """A lower bound on the seconds to read X and y, or to fill one triangle of the Gram matrix of [1, X, y]."""
    memory_seconds = row_count * (column_count * itemsize + 8) / measure_peak_rates()["bytes_per_second"]
    compute_seconds = (
        row_count * (column_count + 1) * (column_count + 2) / measure_peak_rates()["flops_per_second"]
    )
    return max(memory_seconds, compute_seconds)


def get_other_cpu_seconds() -> float:
    """The cumulative CPU time of all processes except this one and its children."""
    system_times, current_process = psutil.cpu_times(), psutil.Process()
    process_tree = [current_process, *current_process.children(recursive=True)]
    own_seconds = sum(sum(process.cpu_times()[:4]) for process in process_tree)
    return system_times.user + system_times.nice + system_times.system - own_seconds


def describe_machine() -> dict[str, Any]:
    installed = {
        distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()
    }
    versions = {name: installed[name] for name in LIBRARIES if name in installed}
    for interpreter, libraries in EXTERNAL_LIBRARIES.items():
        versions |= external.query_versions(interpreter, libraries)
    return {
        "cpu": cpuinfo.get_cpu_info()["brand_raw"],
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "runtime": fr.runtime_info(),
        "versions": versions,
        **measure_peak_rates(),
    }
