"""Centre the columns of a sparse matrix that are far from zero, such as timestamps, which no pass shifts."""

from collections.abc import Callable
from copy import copy
from functools import reduce

import numpy as np

from fastreg._engine.table import CsrColumns, Table
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._utils.array_types import Floats

_N_SAMPLED_ROWS = 9
# A column whose range is below this fraction of its values loses over four digits in its sums of squares.
_MAX_RELATIVE_RANGE = 1e-2


def solve_centered(
    problem: InMemoryProblem,
    start: Floats | None,
    solve: Callable[[InMemoryProblem, Floats | None], Solution],
) -> Solution:
    """Run `solve`, on a centred copy of the values if necessary. `problem` needs an intercept and a sparse part."""
    table, parts = problem.table, list(problem.table.parts)
    ((index, part),) = ((index, part) for index, part in enumerate(parts) if isinstance(part, CsrColumns))
    if not table.n_rows or not (centers := _find_centers(part, table.n_rows)).any():
        return solve(problem, start)
    parts[index] = CsrColumns(part.indptr, part.indices, part.data - centers[part.indices], part.width)
    dataset = copy(problem.dataset)
    dataset.table = Table(table.n_rows, parts, table.targets, table.weights, table.offset, table.drop_missing)
    centered = InMemoryProblem(dataset, problem.context)
    centered.is_single_target = problem.is_single_target
    shift = np.zeros(1 + table.width + table.n_targets)
    shift[1 + Table(table.n_rows, parts[:index]).width :][: part.width] = centers

    def restore_columns(solution: Solution) -> Solution:
        solution.params, solution.shift = unshift_coefficients(solution.params, shift), solution.shift + shift
        return solution

    try:
        return restore_columns(
            solve(centered, None if start is None else unshift_coefficients(start, -shift))
        )
    except NotConvergedError as error:
        restore_columns(error.solution)
        raise


def _find_centers(part: CsrColumns, n_rows: int) -> Floats:
    """A value of each column that every row stores and that varies little in a sample, and 0 for the others."""
    rows = [
        slice(*part.indptr[row : row + 2]) for row in np.linspace(0, n_rows - 1, _N_SAMPLED_ROWS, dtype=int)
    ]
    columns = reduce(np.intersect1d, [part.indices[row] for row in rows])
    values = np.array([part.data[row][np.searchsorted(part.indices[row], columns)] for row in rows], float)
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    centers = np.zeros(part.width)
    with np.errstate(invalid="ignore"):
        is_far = (low < high) & (high - low < _MAX_RELATIVE_RANGE * abs(low))
    if is_far.any():
        centers[columns[is_far]] = low[is_far]
        centers[np.bincount(part.indices, minlength=part.width) < n_rows] = 0
    return centers
