"""Compile the Cython modules: those of `_simd` once for each CPU target, and the others once."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BOUNDS_CHECKS = os.environ.get("FASTREG_BOUNDS_CHECKS") == "1"
# Builds the AVX-512 target's 8-lane logic from AVX2 instructions, to test it on CPUs without AVX-512.
SPLIT_VECTORS = os.environ.get("FASTREG_SPLIT_VECTORS") == "1"
ABI3 = os.environ.get("FASTREG_ABI3") == "1"

PLATFORM = sysconfig.get_platform()
if PLATFORM.startswith("win"):
    COMMON_FLAGS = ["/O2", "/fp:precise"]
else:
    # Contracting a * b + c into an FMA would break the double-double sums.
    COMMON_FLAGS = ["-O1", "-g1"] if BOUNDS_CHECKS else ["-O3", "-g0"]
    COMMON_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-Wno-psabi"]
AVX2_FLAGS = ["-mavx2", "-mfma"]
AVX512_FLAGS = [] if SPLIT_VECTORS else ["-mavx512f", "-mavx512dq"]

MACROS = [("SPLIT_VECTORS", "1")] if SPLIT_VECTORS else []
if ABI3:
    MACROS.append(("Py_LIMITED_API", "0x030F0000"))

FLAGS_BY_TARGET = {"baseline": []}
if PLATFORM.endswith("x86_64"):
    FLAGS_BY_TARGET["avx2"] = [*AVX2_FLAGS, "-ULANES", "-DLANES=4"]
    FLAGS_BY_TARGET["avx512"] = [*AVX2_FLAGS, *AVX512_FLAGS, "-ULANES", "-DLANES=8"]
else:
    # A universal macOS build also runs on CPUs with AVX2, and has no kernels for them.
    MACROS.append(("BASELINE_ONLY", "1"))

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": BOUNDS_CHECKS,
    "initializedcheck": BOUNDS_CHECKS,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
}


class BuildCython(build_ext):
    """Generates the C only when something is compiled, so that metadata and the sdist need none."""

    def build_extensions(self) -> None:
        generated = cythonize(
            self.extensions,
            build_dir="build/checked" if BOUNDS_CHECKS else "build/cython",
            compiler_directives=DIRECTIVES,
            quiet=True,
        )
        for extension, translated in zip(self.extensions, generated, strict=True):
            extension.sources = translated.sources
        if self.compiler.compiler_type == "unix":
            # The modules link to no library, and must not embed the paths of the Python that built them.
            self.compiler.linker_so = [flag for flag in self.compiler.linker_so if "-rpath," not in flag]
        super().build_extensions()


def create_extension(source: Path, target_flags: list[str]) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["fastreg/_simd"],
        depends=["fastreg/_simd/simd.h", "setup.py"],
        define_macros=MACROS,
        extra_compile_args=COMMON_FLAGS + target_flags,
        py_limited_api=ABI3,
    )


extensions = [
    create_extension(Path(f"fastreg/_simd/{name}.pyx"), target_flags)
    for name, target_flags in FLAGS_BY_TARGET.items()
]
extensions += [
    create_extension(source, [])
    for source in sorted(Path("fastreg").rglob("*.pyx"))
    if source.parent.name != "_simd"
]

setup(
    ext_modules=extensions,
    cmdclass={"build_ext": BuildCython},
    options={
        "build_ext": {"parallel": os.process_cpu_count()},
        "bdist_wheel": {"py_limited_api": "cp315"} if ABI3 else {},
    },
)
