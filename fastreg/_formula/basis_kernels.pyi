from collections.abc import Sequence

from fastreg._engine.thread_pool import ExecutionContext
from fastreg._utils.array_types import Floats

MAX_SPLINE_DEGREE: int

def evaluate_b_splines(
    x: Floats, knots: Floats, degree: int, include_intercept: bool, context: ExecutionContext
) -> Floats: ...
def evaluate_cubic_splines(
    x: Floats, knots: Floats, values: Floats, curvatures: Floats, context: ExecutionContext
) -> Floats: ...
def evaluate_polynomials(
    x: Floats, alphas: Sequence[float], squared_norms: Sequence[float], context: ExecutionContext
) -> Floats: ...
