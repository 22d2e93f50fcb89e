"""The CPUs and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from functools import cache
lazy from pathlib import Path


def get_default_thread_count() -> int:
    """The first of FASTREG_NUM_THREADS, OMP_NUM_THREADS, and the CPUs that affinity and quota allow."""
    requested = os.environ.get("FASTREG_NUM_THREADS", "").strip()
    if requested:
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"FASTREG_NUM_THREADS must be an integer of at least 1, not {requested!r}")
        return int(requested)
    # OpenMP allows one count per level of nesting, and ignores values that it cannot parse.
    outermost_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost_count.isdecimal() and int(outermost_count) > 0:
        return int(outermost_count)
    return math.ceil(min(os.process_cpu_count() or 1, get_cpu_quota()))


@cache
def get_cpu_quota(root: str = "/") -> float:
    """The smallest CPU quota of this process's cgroup and its ancestors."""
    limits = _read_cgroup_limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2), default=math.inf)


def get_memory_limit(root: str = "/") -> float:
    """The bytes of physical memory, or the smallest limit of this process's cgroup and its ancestors."""
    limits = _read_cgroup_limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    physical_bytes = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf
    )
    return min([physical_bytes, *(limit[0] for limit in limits)])


def _read_cgroup_limits(
    root: str, controller: str, version_1_files: list[str], version_2_files: list[str]
) -> Iterator[list[int]]:
    """The integers in the named files, for each cgroup from this process's up to the root that sets a limit."""
    for line in _read_optional_file(Path(root, "proc/self/cgroup")).splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        relative_path = Path(cgroup_path.lstrip("/"))
        for ancestor in [relative_path, *relative_path.parents]:
            directory = Path(root, "sys/fs/cgroup", controllers, ancestor)
            file_names = version_1_files if controllers else version_2_files
            fields = " ".join(_read_optional_file(directory / name) for name in file_names).split()
            # "max" or -1 means no limit.
            if fields and all(field.isdecimal() for field in fields):
                yield [int(field) for field in fields]


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
