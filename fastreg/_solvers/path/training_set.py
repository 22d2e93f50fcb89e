"""The penalty and the single fit of each training set, and the grid of strengths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from fastreg._exceptions import SeparationError
from fastreg._model.path_solution import PathSpec
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.path.folds import NO_FOLD, FoldedProblem
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# `estimate`, which fits one model from a start.
type Estimator = Callable[[Problem, ModelSpec, Floats | None], Solution]

# glmnet's defaults. With fewer rows than columns, the weakest penalties would interpolate the outcomes.
_TALL_MIN_RATIO, _WIDE_MIN_RATIO = 1e-4, 1e-2
# No ridge penalty zeroes a coefficient, so its grid starts at this multiple of the largest curvature.
_RIDGE_CURVATURE_MULTIPLE = 1000.0
# The matrices of the training sets that are solved together have at most this many entries in all.
_MAX_GROUP_ENTRIES = 1 << 24
_MAX_GROUP_SIZE = 24


class TrainingSet(NamedTuple):
    """The rows outside `held_out_fold`, which have the fraction `share` of the total weight.

    `scales` holds the standard deviation of each column of [1, X] that is standardised, and otherwise 1.
    """

    held_out_fold: int
    share: float
    columns: ColumnPenalty
    scales: Floats


def build_training_set(
    held_out_fold: int, share: float, columns: ColumnPenalty, std_devs: Floats, model: ModelSpec
) -> TrainingSet:
    """Standardise `columns`. Fix the intercept at 0 if there is none, and otherwise the constant columns."""
    scales = np.ones(1 + len(std_devs))
    if model.penalty.standardize:
        columns = columns.standardize(std_devs)
        scales[1:] = np.where(std_devs > 0, std_devs, 1)
    is_fixed = np.append(not model.intercept, (std_devs == 0) & model.intercept)
    lower, upper = np.where(is_fixed, 0, columns.lower), np.where(is_fixed, 0, columns.upper)
    return TrainingSet(held_out_fold, share, columns._replace(lower=lower, upper=upper), scales)


def choose_group_size(n_columns: int, matrices_per_set: int) -> int:
    """Return the number of training sets to solve together."""
    return min(max(_MAX_GROUP_ENTRIES // (matrices_per_set * n_columns**2), 1), _MAX_GROUP_SIZE)


def _find_entering_columns(columns: ColumnPenalty, null_scores: Floats) -> NDArray[np.bool_]:
    """Return True for the penalised columns whose bounds allow a move in the direction of their score."""
    return (
        (columns.l1_factors > 0)
        & (null_scores != 0)
        & np.where(null_scores > 0, columns.upper > 0, columns.lower < 0)
    )


def find_null_strength(l1_ratio: float, columns: ColumnPenalty, null_scores: Floats) -> float:
    """Return the smallest strength at which every penalised coefficient is 0."""
    can_enter = _find_entering_columns(columns, null_scores)
    l1 = float((abs(null_scores[can_enter]) / columns.l1_factors[can_enter]).max(initial=0))
    return l1 and (l1 / l1_ratio if l1_ratio else np.inf)


def build_grid(
    spec: PathSpec, columns: ColumnPenalty, null_scores: Floats, curvatures: Floats, n_rows: float
) -> tuple[Floats, str | None]:
    """Return the strengths, and a `stop_reason` if there are fewer than `spec.penalties`.

    `null_scores` and the Hessian's diagonal `curvatures` are those of the fit of the unpenalised columns.
    """
    if not isinstance(spec.penalties, int):
        return spec.penalties, None
    min_ratio = _WIDE_MIN_RATIO if n_rows < len(null_scores) - 1 else _TALL_MIN_RATIO
    if not (top := find_null_strength(spec.l1_ratio, columns, null_scores)):
        return np.ones(1), "no penalised coefficient differs from 0 at any strength"
    if not spec.l1_ratio:
        can_enter = _find_entering_columns(columns, null_scores)
        top = _RIDGE_CURVATURE_MULTIPLE * (curvatures[can_enter] / columns.l2_factors[can_enter]).max()
        # The grid must span the eigenvalues of the Hessian, which are squares.
        min_ratio **= 2
    return top * np.geomspace(1, spec.min_ratio or min_ratio, spec.penalties), None


def reshift_solution(solution: Solution, shift: Floats) -> Floats:
    """Return the coefficients of `solution` for ``[1, X - shift]`` and an unshifted y."""
    coef = solution.get_shifted_coefficients(with_target_shift=True)[0]
    return unshift_coefficients(coef, solution.shift[: len(coef)] - shift)


def fit_training_set(
    estimate: Estimator, folded: FoldedProblem, held_out_fold: int, model: ModelSpec, start: Floats | None
) -> Solution:
    """Fit `model` to the rows outside `held_out_fold`, from the raw coefficients `start`."""
    with name_fold_in_errors(folded, held_out_fold):
        solution = estimate(folded.create_training_problem(held_out_fold), model, start)
        check_not_separated(solution)
    return solution


def check_not_separated(solution: Solution) -> None:
    if len(solution.get_separating_directions()):
        raise SeparationError(
            "the unpenalised columns predict some outcomes perfectly, so their estimates are infinite; "
            "use positive penalties and penalty_factors"
        )


def describe_early_stop(spec: PathSpec, strengths: Floats, index: int, error: NotConvergedError) -> str:
    """Return the `stop_reason` of a grid that ends before `index`. Raise `error` if the user listed that strength."""
    if not (index and isinstance(spec.penalties, int)):
        raise error
    return f"no convergence at penalty={strengths[index]:g}: {error}"


@contextmanager
def name_fold_in_errors(folded: FoldedProblem, held_out_fold: int) -> Iterator[None]:
    try:
        yield
    except (SeparationError, NotConvergedError) as error:
        if held_out_fold != NO_FOLD:
            error.args = (f"without the rows of cv fold {folded.labels[held_out_fold]!r}, {error}",)
        raise


def raise_not_optimal(strength: float, violation: float, model: ModelSpec, solution: Solution) -> NoReturn:
    raise NotConvergedError(
        f"the KKT violation at penalty={strength:g} stays at {violation:.3g}, above tol={model.tol:g}",
        solution,
    )
