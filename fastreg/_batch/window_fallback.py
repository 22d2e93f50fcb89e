"""Fit the windows that the compiled loop leaves PENDING, with the single-fit solver."""

import copy

import numpy as np

from fastreg._batch.fallback_solver import FallbackSolver
from fastreg._batch.result_buffer import PENDING, BatchResultBuffer
from fastreg._batch.subset_problem import SubsetProblem
from fastreg._batch.window_bounds import WindowBounds
from fastreg._columns.column_reader import as_float64
from fastreg._design.dataset import Dataset
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.specification import ModelSpec
from fastreg._utils.progress import open_progress_bar

# Older rows have weights below 1e-150. With ordinary values, squares at that weight are still in the safe range.
_MAX_HALFLIVES = 500.0


def fit_pending_windows(
    dataset: Dataset, spec: ModelSpec, results: BatchResultBuffer, bounds: WindowBounds,
    context: ExecutionContext, progress: bool,
) -> None:  # fmt: skip
    is_pending = results.fields["codes"] == PENDING
    if not is_pending.any():
        return
    fitter = (_DecayedWindowFitter if bounds.halflife else _WindowFitter)(
        dataset, spec, results, bounds, context
    )
    with open_progress_bar(progress, int(is_pending.sum()), "windows") as advance:
        for row, start, stop in bounds.iterate_windows(is_pending):
            fitter.fit_window(row, start, stop)
            advance(1)


class _WindowFitter:
    def __init__(
        self, dataset: Dataset, spec: ModelSpec, results: BatchResultBuffer, bounds: WindowBounds,
        context: ExecutionContext,
    ) -> None:  # fmt: skip
        self.bounds = bounds
        self.problem = SubsetProblem(dataset, spec.family, context)
        self.solver = FallbackSolver(dataset, spec, None, results)

    def fit_window(self, row: int, start: int, stop: int) -> None:
        self.problem.select_rows(self.bounds.group_index, start, stop, 0)
        self.solver.fit_selected_rows(self.problem, row)


class _DecayedWindowFitter(_WindowFitter):
    """Writes the weights of each window into the table, scaled as window_decay.pyx describes."""

    def __init__(
        self, dataset: Dataset, spec: ModelSpec, results: BatchResultBuffer, bounds: WindowBounds,
        context: ExecutionContext,
    ) -> None:  # fmt: skip
        table, dataset = dataset.table, copy.copy(dataset)
        self.is_active, self.has_frequency_weights = table.compute_active_mask(), spec.has_frequency_weights
        self.row_weights = np.where(
            self.is_active, 1.0 if table.weights is None else as_float64(table.weights), 0
        )
        self.weights = self.row_weights.copy()
        dataset.table = Table(
            table.n_rows, table.parts, table.targets, self.weights, table.offset, table.drop_missing
        )
        super().__init__(dataset, spec._replace(weight_kind="precision"), results, bounds, context)

    def fit_window(self, row: int, start: int, stop: int) -> None:
        start, rows, ages = self.bounds.list_recent_rows(start, stop, self.is_active, _MAX_HALFLIVES)
        decay, fields = np.exp2(-ages), self.solver.results.fields
        counts = decay * (self.row_weights if self.has_frequency_weights else self.is_active)[rows]
        self.weights[rows] = self.row_weights[rows] * decay
        super().fit_window(row, start, start + len(rows))
        # The single fit has a degree of freedom for each active row, not for the effective sample size.
        df_resid = fields["df_resid"][row]
        single_fit_df = df_resid + self.is_active[rows].sum() - fields["n_obs"][row]
        fields["std_errors"][row] *= (
            np.sqrt(single_fit_df / df_resid) if min(df_resid, single_fit_df) > 0 else np.nan
        )
        fields["deviance"][row] *= counts.sum() / (counts @ decay)
