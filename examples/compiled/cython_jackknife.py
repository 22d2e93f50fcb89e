"""Jackknife standard errors from jackknife.pyx. It needs Cython, setuptools and a C compiler."""

import tempfile

import numpy as np
import pyximport

import fastreg as fr

with tempfile.TemporaryDirectory() as build_directory:
    pyximport.install(build_dir=build_directory)
    from jackknife import fit_without_each_row

rng = np.random.default_rng(0)
X = rng.normal(size=(500, 3))
y = 1 + X @ [2, 0, -1] + (1 + abs(X[:, 0])) * rng.normal(size=500)

# The squared changes of the estimates sum to the HC3 variances.
fit = fr.ols(X, y, cov_type="HC3")
std_errors = np.sqrt(((fit_without_each_row(X, y) - fit.params) ** 2).sum(axis=0))
np.testing.assert_allclose(std_errors, fit.std_errors, rtol=1e-8)
print("jackknife errors:", std_errors.round(4))
