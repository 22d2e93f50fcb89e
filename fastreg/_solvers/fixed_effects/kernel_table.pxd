# Access to the current CPU target's kernels for fixed effects.

from cpython.pycapsule cimport PyCapsule_GetPointer

from fastreg._simd.fixed_effects_interface cimport FixedEffectKernels


cdef inline const FixedEffectKernels* load_kernels() except NULL:
    from fastreg._engine.cpu_dispatch import get_kernel_table
    return <const FixedEffectKernels*>PyCapsule_GetPointer(get_kernel_table("fixed_effect_kernels"),
                                                           "fastreg.fixed_effect_kernels")
