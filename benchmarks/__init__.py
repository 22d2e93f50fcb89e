"""Benchmarks of fastreg against its peers: `python -m benchmarks --help`."""

import logging
import os

# These pin OpenBLAS to older kernels, which would overstate speed-ups. They are read when NumPy loads.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)

logging.disable(logging.INFO)  # some peers log every call, which would add to their time
