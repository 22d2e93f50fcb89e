"""Check the files of an installed fastreg, and fit a model with it."""

from importlib.metadata import files
from pathlib import Path

import numpy as np

import fastreg as fr

assert Path(__file__).resolve().parents[1] / "fastreg" != Path(fr.__file__).parent, (
    "fastreg was imported from the checkout"
)
file_names = {file.as_posix() for file in files("fastreg") or []}
compiled_modules = [name.partition(".")[0] for name in file_names if name.endswith((".so", ".pyd"))]
assert compiled_modules and "fastreg/py.typed" in file_names
assert not (missing_stubs := [module for module in compiled_modules if f"{module}.pyi" not in file_names]), (
    f"no stubs: {missing_stubs}"
)
assert not (source_files := [name for name in file_names if name.endswith((".c", ".h", ".pyx", ".pxi"))]), (
    source_files
)

assert [name for name in file_names if name.endswith(".pxd")] == ["fastreg/cython_api.pxd"]

rng = np.random.default_rng(0)
X = rng.standard_normal((100_000, 3))
y = 1 + X @ [2, 0, -1] + rng.standard_normal(len(X))
fit = fr.ols(X, y)
np.testing.assert_allclose(
    fit.params, np.linalg.lstsq(np.c_[np.ones(len(X)), X], y, rcond=None)[0], rtol=1e-9
)
print(fit.summary(), fr.runtime_info(), sep="\n")
