"""Select the CPU target whose kernels are used."""

from cpython.pycapsule cimport PyCapsule_GetPointer

import os
from importlib import import_module

cdef extern from "simd.h":
    bint cpu_has_avx2()
    bint cpu_has_avx512()

cdef str current_target


def get_available_targets():
    """Return the targets that this CPU supports, slowest first."""
    return ["baseline"] + ["avx2"] * cpu_has_avx2() + ["avx512"] * (cpu_has_avx2() and cpu_has_avx512())


def get_current_target():
    return current_target


def get_kernel_table(str table_name):
    """Return the current target's capsule `table_name`, which holds the function pointers of one solver's kernels."""
    return getattr(import_module(f"fastreg._simd.{current_target}"), table_name)


def select_target(str name):
    """Switch to the target `name`. No fit may be running."""
    global simd, current_target
    # Check before the import, because importing a module built for a newer CPU can raise SIGILL.
    if name not in get_available_targets():
        raise ValueError(f"FASTREG_TARGET is {name!r}, but this CPU can run only {', '.join(get_available_targets())}")
    kernels = import_module(f"fastreg._simd.{name}").kernels
    simd = <const Kernels*>PyCapsule_GetPointer(kernels, "fastreg.kernels")
    current_target = name


select_target(os.environ.get("FASTREG_TARGET") or get_available_targets().pop())
