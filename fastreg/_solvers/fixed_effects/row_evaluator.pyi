from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

class RowEvaluator:
    """A point or a step holds the coefficients of ``[1, X] - shift``, then the effect of each level."""

    def __init__(
        self,
        table: Table,
        codes: Sequence[NDArray[np.int32]],
        level_starts: Sequence[int],
        shift: Floats,
        context: ExecutionContext,
    ) -> None: ...
    def write_predictor(self, point: Floats, adds_offset: bool, out: Floats) -> None:
        """Write each row's linear predictor, which is undefined in inactive rows."""
    def write_newton_rows(
        self,
        family: FamilyCode,
        point: Floats,
        step: Floats,
        min_curvature_fraction: float,
        start_increment: float,
        weights: Floats,
        responses: Floats,
    ) -> tuple[float, float, float]:
        """Write the weights and responses whose least squares fit is the Newton step from `point`.

        Return the deviance, Pearson's statistic and the largest change of eta in `step`. A weight is the
        observed curvature, but at least `min_curvature_fraction` of the expected one, and is the expected
        one if that fraction is 1. With a `start_increment`, the log-likelihood is expanded at the means
        ``y + start_increment`` of a log link, and the result is undefined.
        """

def get_family_properties(family: FamilyCode) -> tuple[bool, bool]:
    """Return whether the link is canonical, and whether rows can be separated."""
