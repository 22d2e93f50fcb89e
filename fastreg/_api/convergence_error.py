"""ConvergenceError, which holds a Fit and so cannot be in `_exceptions`, the lowest layer."""

from typing import cast

from fastreg._utils.public_module import set_public_module
lazy from fastreg._results.single_fit import Fit


@set_public_module
class ConvergenceError(RuntimeError):
    """An iteration did not reach the optimum. `fit` is its last iterate, which has no standard errors."""

    fit: Fit

    def __init__(self, message: str, fit: Fit | None = None) -> None:
        super().__init__(message)
        # fastreg always passes `fit`. Unpickling passes only `message`, and then restores the attribute.
        self.fit = cast("Fit", fit)
