from fastreg._solvers.fixed_effects.schur_complement import SchurComplement
from fastreg._utils.array_types import Floats

class EffectSolver:
    n_iter: int  # of the last solve
    def __init__(self, matrix: SchurComplement, width: int) -> None: ...
    def solve(
        self, sums: Floats, start: Floats | None, squares: Floats, tolerances: Floats, floors: Floats
    ) -> tuple[Floats, Floats]:
        """Overwrite the level array `sums` with the effects. Return each column's explained squares and energy.

        `start` holds initial effects of the secondary levels. A column stops once its energy is below its
        floor, or below its tolerance times the part of its `squares` that the effects do not explain.
        """
