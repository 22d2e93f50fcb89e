"""Solve many targets in blocks, so that time and memory are linear in their number."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fastreg._model.covariance_types import compute_factor_std_errors
from fastreg._model.solution import Solution
from fastreg._solvers.column_subsets import SubsetFactory
from fastreg._solvers.in_memory_problem import InMemoryProblem

_TARGET_FIELDS = ("params", "centered_intercept", "deviance", "null_deviance", "explained_deviance")


def solve_target_blocks(
    problem: InMemoryProblem, max_block_targets: int, solve: Callable[[InMemoryProblem], Solution]
) -> Solution:
    """Join the results of `solve` for each block. Each block chooses its own precision."""
    factory, columns = SubsetFactory(problem), np.arange(1 + problem.width)
    n_blocks = -(-problem.n_targets // max_block_targets)
    solutions: list[Solution] = []
    most_precise = None
    for start, stop in pairwise(problem.n_targets * k // n_blocks for k in range(n_blocks + 1)):
        block = factory.create_subset(columns, np.arange(start, stop))
        solution = solve(block)
        # A covariance that needed double-double is relative to a factor of that precision.
        if most_precise is None or block.used_double_double:
            most_precise = solution
        solutions.append(replace(solution, inverse_cholesky_factor=None, degeneracy=None))
    assert most_precise is not None
    return _join_solutions(most_precise, solutions)


def _join_solutions(shared: Solution, solutions: list[Solution]) -> Solution:
    """Take from `shared` the results that depend only on X."""
    n_params = len(shared.params)
    joined = replace(
        shared,
        rank=max(part.rank for part in solutions),
        shift=np.concatenate([shared.shift[:n_params], *(part.shift[n_params:] for part in solutions)]),
    )
    joined.shift.flags.writeable = False
    for name in _TARGET_FIELDS:
        values = np.concatenate([getattr(part, name) for part in solutions], axis=-1)
        values.flags.writeable = False
        setattr(joined, name, values)
    if shared.robust_covariance is not None:
        covariances = [part.robust_covariance for part in solutions if part.robust_covariance is not None]
        joined.robust_covariance = shared.robust_covariance._replace(
            meat=np.concatenate([part.meat for part in covariances]),
            std_errors=np.hstack([part.std_errors for part in covariances if part.std_errors is not None]),
        )
        if any(part.factor is not None for part in covariances):
            factor = np.concatenate([shared.compute_robust_factor(part) for part in covariances])
            joined.robust_covariance = joined.robust_covariance._replace(
                std_errors=compute_factor_std_errors(factor), factor=factor
            )
    return joined
