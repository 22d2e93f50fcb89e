"""Fit the groups and windows that the compiled loops leave PENDING, with the single-fit solvers."""

from typing import NamedTuple

import numpy as np

from fastreg._batch.result_buffer import OUT_OF_RANGE, PENDING, BatchResultBuffer
from fastreg._batch.subset_problem import SubsetProblem
from fastreg._design.dataset import Dataset
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._estimation import estimate
from fastreg._exceptions import SeparationError
from fastreg._inference.meat import UndefinedCovarianceError
from fastreg._model.fit_status import STATUS_NOT_CONVERGED, STATUS_SEPARATED, STATUS_TOO_FEW_ROWS
from fastreg._model.solution import NotConvergedError
from fastreg._model.specification import ModelSpec
from fastreg._results.fit_statistics import FitStatistics
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import open_progress_bar
lazy from fastreg._batch.group_keys import GroupKeys


class FallbackSolver(NamedTuple):
    """Completes the `results` that `fit_groups` or `fit_windows` has written."""

    dataset: Dataset
    spec: ModelSpec
    start: Floats | None
    results: BatchResultBuffer

    def fit_pending_groups(
        self,
        group_index: GroupIndex,
        clusters: GroupKeys | None,
        context: ExecutionContext,
        progress: bool,
    ) -> None:
        dataset, fields = self.dataset, self.results.fields
        if clusters is not None:
            dataset.clusters, dataset.n_clusters = clusters.codes, int(clusters.counts.max(initial=0))
        problem = SubsetProblem(dataset, self.spec.family, context)
        if (fields["codes"] == OUT_OF_RANGE).any():
            problem.check_values()
        pending_groups = np.flatnonzero(fields["codes"] == PENDING).tolist()
        if not pending_groups:
            return
        # The records of an earlier fit of a group must not mix with those of its final one.
        records = self.results.collect_records()
        is_final = fields["codes"][records[:, 0].astype(np.intp)] != PENDING
        self.results.record_lists[0].add_block(records[is_final], 0)
        with open_progress_bar(progress, len(pending_groups), "groups") as advance:
            for group in pending_groups:
                n_clusters = 0 if clusters is None else int(clusters.counts[group])
                problem.select_rows(group_index, *group_index.get_positions(group), n_clusters)
                if clusters is not None:
                    problem.keys = clusters.select_group(group)
                self.fit_selected_rows(problem, group)
                advance(1)

    def fit_selected_rows(self, problem: SubsetProblem, index: int) -> None:
        """Record the fit of the rows that `problem` has selected. Solver exceptions become status codes."""
        spec, results, fields = self.spec, self.results, self.results.fields
        is_covariance_defined = True
        try:
            solution = estimate(problem, spec, self.start)
        except UndefinedCovarianceError as error:
            assert error.solution is not None
            solution, is_covariance_defined = error.solution, False
        except (NotConvergedError, ValueError) as error:
            if isinstance(error, ValueError):
                problem.check_values()
            is_separated = isinstance(error, SeparationError)
            fields["codes"][index] = STATUS_SEPARATED if is_separated else STATUS_NOT_CONVERGED
            return
        results.set_rank(index, problem.count_active_rows(), solution.rank)
        fit = FitStatistics(solution, spec, problem.schema)
        if fit.separated:
            fields["codes"][index] = STATUS_SEPARATED
        elif not is_covariance_defined:
            fields["codes"][index] = STATUS_TOO_FEW_ROWS
        results.record_lists[0].add_solution(index, solution)
        shape = (results.n_params, results.n_targets)
        fields["estimates"][index], fields["deviance"][index] = fit.params.reshape(shape), fit.deviance
        if solution.theta is not None:
            fields["thetas"][index] = solution.theta[:2]
        if spec.family.is_linear:
            fields["r2"][index] = fit.r2
        if not spec.penalty:
            fields["std_errors"][index] = (
                _get_std_errors(fit).reshape(shape) if is_covariance_defined else np.nan
            )


def _get_std_errors(fit: FitStatistics) -> Floats:
    """Return the standard errors, with 0 for those that are only rounding error, so that they give no test."""
    return fit.std_errors * ~fit._has_zero_variance
