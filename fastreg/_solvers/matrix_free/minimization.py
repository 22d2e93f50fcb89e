"""Minimise a penalised deviance from products with X alone."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastreg._engine.linear_operator import LinearOperator
from fastreg._engine.table import CsrColumns, Table
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.matrix_free.newton_cg import run_newton_cg
from fastreg._solvers.matrix_free.objective import Likelihood
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# The default limit on the products with X in one minimisation, which ends one that stagnates.
MAX_PASSES = 20_000
# With more stored entries per column than this, too few columns are empty for their removal to save time.
_MAX_ENTRIES_PER_COLUMN = 2


class MatrixFreeData:
    """A problem in memory. Its targets, weights and offset are float64 arrays that are 0 in inactive rows."""

    def __init__(self, problem: Problem) -> None:
        table = problem.table
        n_rows, n_targets = table.n_rows, table.n_targets
        auxiliary = Table(n_rows, (), table.targets, table.weights, table.offset).read_dense_rows(0, n_rows)
        self.is_active = table.compute_active_mask() if table.drop_missing else auxiliary[:, n_targets] != 0
        has_inactive_rows = not self.is_active.all()
        if has_inactive_rows:
            auxiliary[~self.is_active] = 0
        self.problem = problem
        self.columns = Table(n_rows, table.parts, (), self.is_active if has_inactive_rows else None)
        self.targets, self.weight = auxiliary[:, :n_targets], auxiliary[:, n_targets]
        self.offset = None if table.offset is None else auxiliary[:, n_targets + 1]

    @cached_property
    def nonempty_columns(self) -> tuple[Table, Any]:
        """The non-empty columns, and their indices in [1, X]. With hashed features most columns are empty."""
        table, (part, *other_parts) = self.columns, self.columns.parts
        if (
            other_parts
            or not isinstance(part, CsrColumns)
            or len(part.indices) > _MAX_ENTRIES_PER_COLUMN * part.width
        ):
            return table, slice(None)
        is_stored = np.zeros(1 + part.width, bool)
        is_stored[1:][part.indices] = is_stored[:2] = True
        indices = np.flatnonzero(is_stored)
        new_index = np.empty(part.width, part.indices.dtype)
        new_index[indices[1:] - 1] = np.arange(len(indices) - 1)
        part = CsrColumns(part.indptr, new_index[part.indices], part.data, len(indices) - 1)
        return Table(table.n_rows, [part], (), table.weights), indices

    def compute_shift(self) -> Floats:
        """A shift that approximately centres [1, X], or zeros if there is no intercept."""
        n_params = 1 + self.columns.width
        return (
            self.problem.source.compute_center()[:n_params] if self.problem.intercept else np.zeros(n_params)
        )


class MinimizationResult(NamedTuple):
    coef: Floats  # a row for each shifted column of [1, X], and a column for each output
    deviance: float
    pearson: float
    n_iter: int
    status: int

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED


def minimize_deviance(
    data: MatrixFreeData,
    y: Floats,
    offset: Floats | None,
    spec: ModelSpec,
    shift: Floats,
    start: Floats,
    *,
    least_norm: bool = False,
    max_passes: float = MAX_PASSES,
    reference_deviance: float = 0.0,
    refine: bool = False,
) -> MinimizationResult:
    """Minimise to a relative error of `spec.tol`. If `start` has several columns, `y` holds class indices.

    A `start` near the solution needs a `reference_deviance`, the approximate deviance that the solution
    explains. With `refine`, only the rounding error of `start` is removed, using double-double products.
    """
    columns, indices = data.nonempty_columns
    n_outputs, coef = start.shape[1], np.zeros_like(start)
    linear_operator = LinearOperator(columns, n_outputs, shift[indices], data.problem.context, refine)
    likelihood = Likelihood(linear_operator, spec.family.code, y, data.weight, offset)
    newton, coef[indices], needs_refinement = run_newton_cg(
        likelihood, spec, start[indices], least_norm, max_passes, reference_deviance
    )
    status = newton.status
    if status == Status.INVALID_START:
        data.problem.check_values()
    if needs_refinement and not refine:
        refined = minimize_deviance(data, y, offset, spec, shift, coef, max_passes=max_passes, refine=True)
        return refined._replace(n_iter=newton.n_iter)
    return MinimizationResult(coef, newton.deviance, newton.pearson, newton.n_iter, status)
