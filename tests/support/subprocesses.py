"""Run code in a Python subprocess."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import fastreg

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc, limits or signals")

# Enough rows for each pass to be split among threads.
DATA_PRELUDE = """
import numpy as np, fastreg as fr
rng = np.random.default_rng(0)
X = rng.standard_normal((40_000, 6))
y = (X[:, 0] + rng.standard_normal(len(X)) > 0) * 1.0
def fit_params(start=0, threads=2):
    return fr.logistic(X[start:], y[start:], threads=threads).params.tolist()
"""


def run_python_code(code, prelude=DATA_PRELUDE):
    """Run `prelude` and `code`, and return the stdout. The exit status must be 0 and stderr empty."""
    environment = os.environ | {"PYTHONPATH": str(Path(fastreg.__file__).resolve().parent.parent)}
    command = [sys.executable, "-c", prelude + dedent(code)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()
