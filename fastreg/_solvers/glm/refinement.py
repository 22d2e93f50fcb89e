"""Iterative refinement of a penalised GLM, with the score summed in double-double.

Along a nearly null vector of X only the penalty determines the coefficients, so a rounding error e in X'r
changes them by e / l2. The rounding of r itself does no such harm, since X' maps it away from that vector.
"""

from dataclasses import replace

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._engine.row_source import RowSource
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.newton_driver import get_slope_tolerance

# One step is usually enough. Under a link that is not canonical the steps converge only linearly.
_MAX_STEPS = 20


def refine_penalized_solution(source: RowSource, spec: ModelSpec, solution: Solution) -> Solution:
    """Take Newton steps with the factor of `solution`, until they are negligible or stop shrinking."""
    inverse_factor, n_params = solution.get_inverse_factor(), len(solution.params)
    pass_spec = PassSpec(
        ReductionKind.NEWTON,
        n_params,
        needs_matrix=False,
        use_double_double=True,
        shift=solution.shift,
        family=spec.family.code,
    )
    coef = trial = solution.get_shifted_coefficients(with_target_shift=False)[0]
    last_step_size = np.inf
    for _ in range(_MAX_STEPS):
        score = source.compute_sums(pass_spec._replace(vectors=trial[None])).gradient
        score[1:] -= spec.penalty.l2 * trial[1:]
        # Unlike BLAS, einsum gives the same bits for any number of threads.
        step = np.einsum("ij,j->i", inverse_factor, np.einsum("ij,i->j", inverse_factor, score))
        step_size = np.abs(step[1:]).max(initial=0)
        if not step_size < last_step_size:
            break
        coef, trial, last_step_size = trial, trial + step, step_size
        if step_size <= get_slope_tolerance(spec.tol) * np.abs(trial[1:]).max(initial=0):
            coef = trial
            break
    params = unshift_coefficients(coef, solution.shift[:n_params])
    params.flags.writeable = False
    return replace(solution, params=params, centered_intercept=coef[0])
