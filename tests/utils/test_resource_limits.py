"""The default thread count, and the CPU and memory limits of cgroups."""

import math
import os

import pytest

import fastreg as fr
from fastreg._utils import resource_limits
from tests.support.subprocesses import linux_only, run_python_code


@pytest.fixture
def mock_environment(monkeypatch):
    """Sixteen CPUs, with no quota and no environment variable set."""
    monkeypatch.delenv("FASTREG_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(resource_limits, "get_cpu_quota", lambda: math.inf)
    return monkeypatch


@pytest.mark.parametrize(
    ("fastreg_threads", "openmp_threads", "quota", "expected"),
    [
        ("", "", math.inf, 16),
        ("", "", 64, 16),
        ("", "", 2.5, 3),
        ("", "", 0.1, 1),
        ("", "5", 2, 5),
        ("", "4,2", 2, 4),
        ("", "many", 2, 2),
        ("", "0", 2, 2),
        (" 7 ", "5", 2, 7),
    ],
)
def test_thread_count_precedence(mock_environment, fastreg_threads, openmp_threads, quota, expected):
    mock_environment.setenv("FASTREG_NUM_THREADS", fastreg_threads)
    mock_environment.setenv("OMP_NUM_THREADS", openmp_threads)
    mock_environment.setattr(resource_limits, "get_cpu_quota", lambda: quota)
    assert fr.runtime_info()["threads"] == expected


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_an_invalid_thread_count_names_the_variable(mock_environment, value):
    mock_environment.setenv("FASTREG_NUM_THREADS", value)
    with pytest.raises(ValueError, match="FASTREG_NUM_THREADS"):
        fr.runtime_info()


def write_cgroup_files(root_directory, membership, files):
    """Write `membership` to proc/self/cgroup and `files` to sys/fs/cgroup, both under `root_directory`."""
    contents = {f"sys/fs/cgroup/{name}": text + "\n" for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (root_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / name).write_text(text)


def make_version_1_cpu_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


CPU_QUOTA_CASES = {
    "none": ("", {}, math.inf),
    "v2 unlimited": ("0::/", {"cpu.max": "max 100000"}, math.inf),
    "v2 container": ("0::/", {"cpu.max": "150000 100000"}, 1.5),
    "v2 tighter parent": ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
    "v2 tighter child": ("0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "25000 50000"}, 0.5),
    "v2 sibling": ("0::/a", {"b/cpu.max": "100000 100000"}, math.inf),
    "v1 unlimited": ("3:cpu,cpuacct:/", make_version_1_cpu_files("cpu,cpuacct", "-1"), math.inf),
    "v1 host": (
        "4:cpuset:/x\n3:cpu,cpuacct:/job\n0::/",
        make_version_1_cpu_files("cpu,cpuacct/job", "300000"),
        3,
    ),
    "v1 container that sees only its own group": (
        "3:cpu:/docker/1f",
        make_version_1_cpu_files("cpu", "200000"),
        2,
    ),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CPU_QUOTA_CASES.values(), ids=CPU_QUOTA_CASES)
def test_the_cpu_quota_is_the_minimum_over_ancestors(tmp_path, membership, files, expected):
    write_cgroup_files(tmp_path, membership, files)
    assert resource_limits.get_cpu_quota(str(tmp_path)) == expected


PHYSICAL_BYTES = 2**32
# Version 1 reports the largest multiple of the page size when there is no limit.
VERSION_1_UNLIMITED = str(2**63 - 4096)


def make_version_1_memory_files(limits):
    return {f"memory/{cgroup}/memory.limit_in_bytes": limit for cgroup, limit in limits.items()}


MEMORY_CASES = {
    "none": ("", {}, PHYSICAL_BYTES),
    "v2 unlimited": ("0::/a/b", {"a/memory.max": "max", "a/b/memory.max": "max"}, PHYSICAL_BYTES),
    "v2 above physical memory": ("0::/a", {"a/memory.max": str(2**40)}, PHYSICAL_BYTES),
    "v2 container": ("0::/", {"memory.max": "4096"}, 4096),
    "v2 tighter ancestor": ("0::/a/b/c", {"a/memory.max": "4096", "a/b/c/memory.max": "8192"}, 4096),
    "v2 tighter child": ("0::/a/b", {"a/memory.max": "8192", "a/b/memory.max": "4096"}, 4096),
    "v2 unlimited child": ("0::/a/b", {"a/memory.max": "8192", "a/b/memory.max": "max"}, 8192),
    "v2 sibling": ("0::/a/b", {"a/c/memory.max": "4096"}, PHYSICAL_BYTES),
    "v1 unlimited": ("5:memory:/a", make_version_1_memory_files({"a": VERSION_1_UNLIMITED}), PHYSICAL_BYTES),
    "v1 tighter parent": ("5:memory:/a/b", make_version_1_memory_files({"a": "4096", "a/b": "8192"}), 4096),
    "v1 tighter child": ("5:memory:/a/b", make_version_1_memory_files({"a": "8192", "a/b": "4096"}), 4096),
    "v1 other controller": (
        "5:memory:/a\n3:cpu:/b",
        make_version_1_memory_files({"a": "8192", "b": "4096"}),
        8192,
    ),
    "v1 container": ("5:memory:/docker/1f", make_version_1_memory_files({".": "4096"}), 4096),
}


@linux_only
@pytest.mark.parametrize(("membership", "files", "expected"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_the_memory_limit_is_the_minimum_over_ancestors(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": PHYSICAL_BYTES // 4096}.get)
    write_cgroup_files(tmp_path, membership, files)
    assert resource_limits.get_memory_limit(str(tmp_path)) == expected


@linux_only
def test_a_fit_starts_the_configured_number_of_threads():
    code = """
    import os
    initial_thread_count = len(os.listdir("/proc/self/task"))
    def print_thread_count(threads):
        fit_params(threads=threads)
        print(1 + len(os.listdir("/proc/self/task")) - initial_thread_count)
    os.environ.update(FASTREG_NUM_THREADS="", OMP_NUM_THREADS="")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print_thread_count(None)
    os.environ["FASTREG_NUM_THREADS"] = "3"
    print_thread_count(2), print_thread_count(None), print_thread_count(4)
    """
    assert run_python_code(code).split() == ["1", "2", "3", "4"]
