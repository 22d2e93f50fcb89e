"""Report the CPU target and the default thread count of this process."""

from typing import TypedDict

from fastreg._engine import cpu_dispatch
from fastreg._utils.public_module import set_public_module
lazy from fastreg._utils.resource_limits import get_default_thread_count


class RuntimeInfo(TypedDict):
    target: str
    targets: list[str]
    threads: int


@set_public_module
def runtime_info() -> RuntimeInfo:
    """The CPU ``"target"`` in use, all ``"targets"`` that this CPU can run, and the default ``"threads"``.

    >>> import fastreg as fr
    >>> sorted(fr.runtime_info())
    ['target', 'targets', 'threads']
    """
    return {
        "target": cpu_dispatch.get_current_target(),
        "targets": cpu_dispatch.get_available_targets(),
        "threads": get_default_thread_count(),
    }
