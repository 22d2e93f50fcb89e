import numpy as np
from numpy.typing import NDArray

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.path.kkt_test import KktTest
from fastreg._utils.array_types import Floats

class QuadraticBatch:
    """Each slot holds a solver for `size` coefficients, with its matrix and its factor."""

    def __init__(self, n_slots: int, size: int, context: ExecutionContext) -> None: ...
    def set_penalty(self, index: int, kkt_test: KktTest) -> None: ...
    def set_matrix(self, index: int, first: Floats, second: Floats, fraction: float) -> None:
        """Use the Hessian ``first + fraction * (second - first)`` from the next `solve`."""
    def solve(
        self,
        indices: NDArray[np.intp],
        l1: Floats,
        l2: Floats,
        origins: Floats | None = None,
        origin_scores: Floats | None = None,
    ) -> tuple[Floats, Floats]:
        """Return the minimisers and their scores. Without `origins`, each slot keeps its quadratic model."""
    def measure_violations(
        self, indices: NDArray[np.intp], l1: Floats, l2: Floats, coef: Floats, scores: Floats
    ) -> Floats:
        """Return the three results of `KktTest.measure_violations` as rows, with a column for each slot."""
