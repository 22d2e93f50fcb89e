from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._utils.array_types import Floats

class KktTest:
    """For coefficients of ``[1, X - shift]``. A score over its entry of `scales` has the units of l1.

    `residual_norm` is the root of the null deviance, and `noise_norm` that of the terms which round in it.
    With `tests_raw_columns`, the conditions must also hold for the columns without their shifts and scales.
    """

    def __init__(
        self,
        columns: ColumnPenalty,
        scales: Floats,
        shift: Floats,
        tol: float,
        residual_norm: float,
        noise_norm: float,
        tests_raw_columns: bool = True,
    ) -> None: ...
    def measure_violations(
        self, norms: Floats, l1: float, l2: float, coef: Floats, scores: Floats
    ) -> tuple[float, float, float]:
        """Return three maxima over the coefficients. `norms` holds the roots of the Hessian's diagonal.

        They are the KKT violation over l1, the violation over its tolerance or its rounding error, whichever is
        larger, and the rounding error over the tolerance. If l1 is 0, the largest ridge term takes its place.
        """
