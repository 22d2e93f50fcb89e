from typing import Any

from fastreg._utils.array_types import Floats

def predict_csr(X: Any, coef: Floats, intercept: float, link: int, threads: int | None) -> Floats | None: ...
