"""The ridge path of one training set with more dense columns than rows, solved in the span of the rows."""

from collections.abc import Callable

import numpy as np

from fastreg._engine.table_source import TableSource
from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.penalties import NO_PENALTY
from fastreg._model.solution import NotConvergedError
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.matrix_free.driver import MAX_MATRIX_DIMENSION
from fastreg._solvers.matrix_free.row_space_reduction import RowSpaceReduction
from fastreg._solvers.path.folds import InMemoryFolds
from fastreg._solvers.path.model_batch import ModelBatch
from fastreg._solvers.path.training_paths import DenseTrainingPath, PathLimitError, SolvedModel
from fastreg._utils.array_types import Floats

type TallPathSolver = Callable[[InMemoryFolds, PathSpec], PathSolution]

_BLOCK_LENGTH = 24  # models that one pass over X expands, and another tests
# The reduced problem's violations are measured in another basis, so it needs a margin.
_REDUCED_TOL_FRACTION = 0.1


class RowSpacePath(DenseTrainingPath):
    """Raises PathLimitError unless every column is penalised and unbounded."""

    def __init__(
        self, problem: InMemoryProblem, spec: PathSpec, held_out_fold: int, total_weight: float,
        solve_tall: TallPathSolver,
    ) -> None:  # fmt: skip
        if spec.model.penalty.bounds is not None or problem.table.n_rows > min(
            problem.width, MAX_MATRIX_DIMENSION
        ):
            raise PathLimitError
        super().__init__(problem, spec, held_out_fold, total_weight)
        columns, self.solve_tall = self.training.columns, solve_tall
        factors = np.where(columns.lower < columns.upper, columns.l2_factors, np.inf)[1:]
        if not factors.all():
            raise PathLimitError
        self.reduction = RowSpaceReduction(self.data, 1.0, factors**-0.5)
        self.reduction.problem.is_single_target = True
        self.reduced_path: PathSolution | None = None
        self.coef = np.append(self.null_model.intercept, np.zeros(problem.width))
        null_params = np.append(self.null_model.intercept, np.zeros(self.reduction.problem.width))
        self.scores = self._compute_scores(null_params[None])[0]
        self._find_null_strength()

    def _compute_scores(self, reduced_params: Floats) -> Floats:
        source = TableSource(self.reduction.problem.table, self.problem.context)
        batch = ModelBatch(source, self.spec.model.family.code, np.zeros(1 + source.width), reduced_params)
        return self.projection.project(batch.compute_row_scores())

    def solve_next(self, strengths: Floats) -> list[SolvedModel]:
        if self.reduced_path is None:
            model = self.spec.model._replace(
                penalty=NO_PENALTY, tol=_REDUCED_TOL_FRACTION * self.spec.model.tol
            )
            try:
                self.reduced_path = self.solve_tall(
                    InMemoryFolds(self.reduction.problem, None), PathSpec(model, 0.0, strengths * self.share)
                )
            except NotConvergedError:
                raise PathLimitError from None
        path, solved = self.reduced_path, list[SolvedModel]()
        first = len(path.strengths) - len(strengths)
        params = path.compute_params()[first : first + _BLOCK_LENGTH]
        all_coef = self.reduction.expand_coefficients(params.T).T.copy()
        all_coef[:, 0] += np.einsum("kj,j->k", all_coef, self.shift - self.reduction.shift)
        for k, (coef, scores) in enumerate(zip(all_coef, self._compute_scores(params), strict=True), first):
            violation, excess, _ = self.kkt_test.measure_violations(
                self.norms, 0, path.strengths[k], coef, scores
            )
            if excess > 1 and violation > self.spec.model.tol:
                if not solved:
                    raise PathLimitError
                break
            pearson_chi2 = path.deviances if path.pearson_chi2 is None else path.pearson_chi2
            solved.append(SolvedModel(coef, path.deviances[k], pearson_chi2[k], path.n_iter[k], violation))
        return solved
