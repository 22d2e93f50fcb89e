"""Type aliases of the arrays that modules exchange."""

from typing import Any

import numpy as np

type Floats = np.ndarray[Any, np.dtype[np.float64]]
