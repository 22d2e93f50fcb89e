# The kernel table of the selected CPU target.

from fastreg._simd.interface cimport Kernels

cdef const Kernels* simd
