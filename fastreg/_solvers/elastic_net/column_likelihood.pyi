import numpy as np
from numpy.typing import NDArray

from fastreg._solvers.matrix_free.objective import Likelihood
from fastreg._utils.array_types import Floats

def compute_scores(likelihood: Likelihood, coef: Floats) -> Floats: ...

class ColumnLikelihood:
    n_entries: int
    def __init__(self, likelihood: Likelihood, has_intercept: bool) -> None: ...
    def add_columns(self, indices: NDArray[np.intp]) -> None: ...
