"""Least squares with far more columns than rows, in about n * n * p operations.

An aliased column has no effect on later ones. So each panel of columns is factored after only the kept columns
before it, of which there are at most n. That gives the pivots and dependencies of the full factorisation.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastreg._model.solution import Degeneracy, Solution
from fastreg._solvers.column_subsets import Indices, SubsetFactory
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.driver import read_solution, run_least_squares
from fastreg._utils.array_types import Floats

# The cost of a panel of k columns, (n + k)^2 (n / 2 + (n + k) / 3), is least per column near k = 2 n / 3.
_PANEL_COLUMNS_PER_ROW = 2 / 3
# In a narrower panel, Python calls cost more than the arithmetic.
_MIN_PANEL_COLUMNS = 48


def solve_wide_design(problem: InMemoryProblem, solve: Callable[[InMemoryProblem], Solution]) -> Solution:
    """Find the columns that are not aliased, fit them with `solve`, and return the Solution for all columns."""
    factory, n_params = SubsetFactory(problem), 1 + problem.width
    panel_width = max(int(_PANEL_COLUMNS_PER_ROW * problem.table.n_rows), _MIN_PANEL_COLUMNS)
    shift = np.zeros(n_params + problem.n_targets)
    degeneracies: list[tuple[Indices, Degeneracy]] = []
    kept = np.zeros(1, np.intp)
    for start in range(1, n_params, panel_width):
        columns = np.concatenate([kept, np.arange(start, min(start + panel_width, n_params))])
        panel = factory.create_subset(columns, np.arange(0))
        # Nearly every panel has too many aliased columns for a float64 solve to verify.
        solution = read_solution(run_least_squares(panel, 0, skips_float64=True), panel)
        shift[columns], kept = solution.shift, columns
        if solution.degeneracy is not None:
            degeneracies.append((columns, solution.degeneracy))
            kept = columns[~solution.degeneracy.aliased]
    solution = solve(factory.create_subset(kept, np.arange(problem.n_targets)))
    if solution.degeneracy is not None:
        degeneracies.append((kept, solution.degeneracy))
    shift[n_params:] = solution.shift[len(kept) :]
    shift.flags.writeable = False
    return _expand_solution(solution, kept, shift, _join_degeneracies(degeneracies, n_params))


def _join_degeneracies(degeneracies: list[tuple[Indices, Degeneracy]], n_params: int) -> Degeneracy:
    aliased = np.zeros(n_params, bool)
    for columns, part in degeneracies:
        aliased[columns[part.aliased]] = True
    dependencies, row_of_column = np.zeros((aliased.sum(), n_params)), aliased.cumsum() - 1
    for columns, part in degeneracies:
        dependencies[np.ix_(row_of_column[columns[part.aliased]], columns)] = part.dependencies
    return Degeneracy(aliased, dependencies, np.empty((0, n_params)), np.zeros(n_params))


def _expand_solution(solution: Solution, kept: Indices, shift: Floats, degeneracy: Degeneracy) -> Solution:
    """Insert zeros for the aliased columns into `solution`, which covers the columns `kept`."""

    def expand_axes(values: Floats | None, *axes: int) -> Floats:
        assert values is not None
        expanded = np.zeros([len(degeneracy.aliased) if k in axes else n for k, n in enumerate(values.shape)])
        expanded[np.ix_(*(kept if k in axes else np.arange(n) for k, n in enumerate(values.shape)))] = values
        expanded.flags.writeable = False
        return expanded

    covariance = solution.robust_covariance
    if covariance is not None:
        covariance = covariance._replace(
            meat=expand_axes(covariance.meat, 1, 2), std_errors=expand_axes(covariance.std_errors, 0)
        )
        if (factor := covariance.factor) is not None:
            parts = [expand_axes(factor[:, :1], 2), expand_axes(factor[:, 1:], 1, 2)]
            covariance = covariance._replace(factor=np.concatenate(parts, axis=1))
    return replace(
        solution,
        params=expand_axes(solution.params, 0),
        shift=shift,
        inverse_cholesky_factor=expand_axes(solution.inverse_cholesky_factor, 0, 1),
        intercept_factor_row=expand_axes(solution.intercept_factor_row, 0),
        unscaled_std_errors=expand_axes(solution.unscaled_std_errors, 0),
        degeneracy=degeneracy,
        robust_covariance=covariance,
    )
