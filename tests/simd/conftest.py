"""Runs every test in this directory once for each CPU target that this machine supports."""

import pytest

from fastreg._engine import cpu_dispatch


@pytest.fixture(autouse=True, params=cpu_dispatch.get_available_targets())
def cpu_target(request):
    previous_target = cpu_dispatch.get_current_target()
    cpu_dispatch.select_target(request.param)
    yield request.param
    cpu_dispatch.select_target(previous_target)
