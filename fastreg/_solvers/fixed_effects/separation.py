"""Find rows that a combination of the columns and the absorbed effects separates."""

from typing import NamedTuple

import numpy as np

from fastreg._solvers.fixed_effects.absorbed_design import RowMask
from fastreg._solvers.fixed_effects.newton_step import AbsorbedStepSolver, NewtonStep
from fastreg._solvers.fixed_effects.projection import SOLVER_TOLERANCE
from fastreg._solvers.fixed_effects.row_evaluator import RowEvaluator
from fastreg._utils.array_types import Floats

# A Newton step changes the eta of a separated row by far more than this, and a direction changes no other by as much.
_MIN_SEPARATED_CHANGE = 1e-4
# The limit on a direction's change of any other row, relative to the smallest change of a separated one.
_MAX_RELATIVE_CHANGE = 1e-7
# The candidates rarely shrink more than twice, and a later step gives better ones.
_MAX_ROUNDS = 10


class Separation(NamedTuple):
    direction: Floats  # changes each separated row's eta by at least 1 towards its outcome, and no other active row's
    is_separated: RowMask
    remaining_fit: (
        NewtonStep | None
    )  # a fit of the remaining rows, which shows their aliased columns, if any remain


def find_separation(
    evaluator: RowEvaluator,
    solver: AbsorbedStepSolver,
    step: Floats,
    is_active: RowMask,
    boundary_signs: Floats,
) -> Separation | None:
    """Project `step` on the directions that change only the rows that it moves towards their outcomes.

    `boundary_signs` is -1 or 1 where the outcome is the lower or the upper limit of the mean, and otherwise 0.
    The rows of `solver` are overwritten.
    """
    changes = np.empty(len(is_active))
    evaluator.write_predictor(step, False, changes)
    solver.responses[:] = changes
    is_candidate = is_active & (boundary_signs * changes > _MIN_SEPARATED_CHANGE)
    for _ in range(_MAX_ROUNDS):
        if not is_candidate.any():
            return None
        is_remaining = is_active & ~is_candidate
        if not is_remaining.any():
            return Separation(step, is_candidate, None)
        solver.weights[:] = is_remaining
        fit = solver.solve_step(SOLVER_TOLERANCE)
        direction = step - fit.vector
        evaluator.write_predictor(direction, False, changes)
        is_separated = is_candidate & (boundary_signs * changes > _MIN_SEPARATED_CHANGE)
        if (is_separated == is_candidate).all():
            scale = np.abs(changes[is_separated]).min()
            is_exact = np.abs(changes[is_remaining]).max() <= _MAX_RELATIVE_CHANGE * scale
            return Separation(direction / scale, is_separated, fit) if is_exact else None
        is_candidate = is_separated
    return None
