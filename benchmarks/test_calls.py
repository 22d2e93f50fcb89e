"""fastreg's main calls without peers, for comparing commits: `pytest benchmarks --benchmark-autosave`."""

import pytest

from . import cases

MAIN_CALLS = cases.select_cases(
    ["least_squares/", "glm/", "descent/", "flights-c", "many/grouped-1", "many/rolling-1", "scan-bed"]
)


@pytest.mark.parametrize(("area", "case"), MAIN_CALLS, ids=[case.name for _, case in MAIN_CALLS])
def test_call_duration(benchmark, area, case):
    benchmark.group = area
    benchmark(case.build(case.row_count, case.column_count).fastreg_call)
