"""A path and its cross-validation for too many columns for a p x p matrix. Each training set is solved alone."""

from contextlib import suppress

import numpy as np

from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.solution import NotConvergedError
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.column_subsets import SubsetFactory
from fastreg._solvers.matrix_free.row_space_reduction import is_dense
from fastreg._solvers.path.block_path import BlockPath
from fastreg._solvers.path.folds import NO_FOLD, FoldedTable, InMemoryFolds
from fastreg._solvers.path.model_batch import ModelBatch
from fastreg._solvers.path.null_fit import fit_null_model
from fastreg._solvers.path.row_space_path import RowSpacePath, TallPathSolver
from fastreg._solvers.path.training_paths import (
    PathLimitError,
    SequentialPath,
    TrainingPath,
    get_copy_limit,
)
from fastreg._solvers.path.training_set import build_grid, describe_early_stop, name_fold_in_errors
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import ProgressCallback

_MODELS_PER_DEVIANCE_PASS = 24


class WidePath:
    def __init__(self, folded: InMemoryFolds, spec: PathSpec, solve_tall: TallPathSolver) -> None:
        self.folded, self.spec, self.solve_tall = folded, spec, solve_tall
        self.null_model = fit_null_model(folded.problem, spec.model)
        self.stop_reason: str | None = None

    def solve(self, advance: ProgressCallback) -> PathSolution:
        folded, null_model, path = self.folded, self.null_model, self._start_path(NO_FOLD)
        strengths, self.stop_reason = build_grid(
            self.spec, path.training.columns, path.scores, path.curvatures, null_model.n_rows
        )
        full_coef, statistics = self._solve_strengths(path, strengths, advance)
        strengths, shift, fold_deviances = strengths[: len(full_coef)], np.append(path.shift, 0), []
        for fold in folded.held_out_folds[1:]:
            with name_fold_in_errors(folded, fold):
                path = self._start_path(fold)
                coef, _ = self._solve_strengths(path, strengths, advance)
            strengths = strengths[: len(coef)]
            fold_deviances.append(self._compute_deviances(coef, path.shift, fold))
        kept, codes = slice(len(strengths)), folded.rows.codes
        deviances, pearson_chi2, n_iter, violations = statistics[kept].T
        return PathSolution(
            strengths=strengths,
            coef=full_coef[kept],
            deviances=deviances,
            pearson_chi2=None if self.spec.model.family.is_linear else pearson_chi2,
            n_iter=n_iter,
            kkt_violations=violations,
            fold_deviances=np.reshape([values[kept] for values in fold_deviances], (-1, len(strengths))).T,
            fold_weights=np.empty(0) if codes is None else np.bincount(codes, folded.rows.read_weights()),
            null_solution=null_model.build_solution(
                np.zeros(len(shift) - 1), 0.0, shift, null_model.deviance, 0
            ),
            stop_reason=self.stop_reason,
        )

    def _start_path(self, held_out_fold: int) -> TrainingPath:
        problem = self.folded.create_training_problem(held_out_fold)
        arguments = problem, self.spec, held_out_fold, self.null_model.total_weight
        if is_dense(problem.table) and not self.spec.l1_ratio:
            with suppress(PathLimitError):
                return RowSpacePath(*arguments, self.solve_tall)
        if is_dense(problem.table):
            with suppress(PathLimitError):
                return BlockPath(*arguments)
        return SequentialPath(*arguments)

    def _solve_strengths(
        self, path: TrainingPath, strengths: Floats, advance: ProgressCallback
    ) -> tuple[Floats, Floats]:
        """Return the coefficients at each strength that is reached, and the other fields of its SolvedModel."""
        coef, statistics, k = np.empty((len(strengths), len(path.coef))), np.empty((len(strengths), 4)), 0
        while k < len(strengths):
            try:
                models = path.solve_next(strengths[k:])
            except PathLimitError:
                start = unshift_coefficients(coef[k - 1] if k else path.coef, path.shift)
                path = SequentialPath(
                    path.problem, self.spec, path.held_out_fold, self.null_model.total_weight, start
                )
                continue
            except NotConvergedError as error:
                self.stop_reason = describe_early_stop(self.spec, strengths, k, error)
                break
            for model in models:
                coef[k], statistics[k] = model.coef, model[1:]
                k += 1
            advance(len(models))
        return coef[:k], statistics[:k]

    def _compute_deviances(self, coef: Floats, shift: Floats, fold: int) -> Floats:
        """Return the deviances of the rows of `fold`, from the columns that have a coefficient."""
        rows, problem, is_used = self.folded.rows, self.folded.problem, coef.any(axis=0)
        is_used[0] = True
        if is_used.sum() <= get_copy_limit(problem):
            table = SubsetFactory(problem).create_subset(np.flatnonzero(is_used), np.arange(1)).table
            rows, coef, shift = (
                FoldedTable(table, rows.codes, rows.n_folds, rows.context),
                coef[:, is_used],
                shift[is_used],
            )
        source, family = rows.select_rows(fold), self.spec.model.family.code
        blocks = np.split(coef, range(_MODELS_PER_DEVIANCE_PASS, len(coef), _MODELS_PER_DEVIANCE_PASS))
        return np.concatenate(
            [ModelBatch(source, family, shift, block).compute_deviances()[0] for block in blocks]
        )
