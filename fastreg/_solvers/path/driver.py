"""Choose the solver of a path."""

from functools import partial

from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._solvers.path.folds import FoldedProblem, InMemoryFolds
from fastreg._solvers.path.training_set import Estimator
from fastreg._utils.progress import ProgressCallback, open_progress_bar
lazy from fastreg._solvers.path.glm_path import GlmPath
lazy from fastreg._solvers.path.least_squares_path import LeastSquaresPath
lazy from fastreg._solvers.path.wide_path import WidePath

# Up to the first width, p x p matrices are always cheap. From the second, they are too slow or too large.
_LEAST_SQUARES_WIDTHS, _GLM_WIDTHS = (200, 3000), (100, 2000)
# In between they need this many rows for each column, or else most columns never enter.
_MIN_ROWS_PER_COLUMN = 1.0
# The folds' Gram matrices, in double-double, may have this many entries in all.
_MAX_FOLD_ENTRIES = 1 << 26


def solve_path(folded: FoldedProblem, spec: PathSpec, estimate: Estimator, progress: bool) -> PathSolution:
    n_strengths = spec.penalties if isinstance(spec.penalties, int) else len(spec.penalties)
    with open_progress_bar(progress, n_strengths * len(folded.held_out_folds), "model") as advance:
        if isinstance(folded, InMemoryFolds) and _is_wide(folded, spec):
            return WidePath(folded, spec, partial(_solve_tall, estimate=estimate)).solve(advance)
        return _solve_tall(folded, spec, estimate, advance)


def _solve_tall(
    folded: FoldedProblem,
    spec: PathSpec,
    estimate: Estimator,
    advance: ProgressCallback = lambda n_models: None,
) -> PathSolution:
    return (LeastSquaresPath if spec.model.family.is_linear else GlmPath)(folded, spec, estimate).solve(
        advance
    )


def _is_wide(folded: InMemoryFolds, spec: PathSpec) -> bool:
    min_width, max_width = _LEAST_SQUARES_WIDTHS if spec.model.family.is_linear else _GLM_WIDTHS
    width, n_rows = folded.problem.width, folded.problem.table.n_rows
    has_few_rows = width > min_width and n_rows < _MIN_ROWS_PER_COLUMN * width
    return has_few_rows or width > max_width or folded.n_folds * width**2 > _MAX_FOLD_ENTRIES
