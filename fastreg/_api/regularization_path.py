"""`fit_path`: lasso, ridge and elastic net fits at many strengths, with cross-validation."""

import re
from numbers import Real
from typing import Any

import numpy as np
lazy from numpy.typing import ArrayLike

from fastreg._api.convergence_error import ConvergenceError
from fastreg._api.options import build_spec
from fastreg._api.penalty_options import BoundsOption, ColumnValuesOption, build_penalty
from fastreg._api.problem_factory import N_FIT_MATRICES, open_problem, set_single_target
from fastreg._columns.data_arguments import DataArguments
from fastreg._estimation import estimate
from fastreg._model.families import FamilyArgument, LinkName, resolve_family
from fastreg._model.path_solution import PathSpec
from fastreg._model.solution import NotConvergedError
from fastreg._model.specification import MissingPolicy, ModelSpec, WeightKind
from fastreg._results.path_fit import PathFit
from fastreg._results.single_fit import Fit
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.path.driver import solve_path
from fastreg._solvers.path.folds import FoldedProblem, FoldRule, GramFolds, InMemoryFolds
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.foreign_spellings import explain_foreign_keywords
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_count, check_flag, check_number
lazy from fastreg._api.accumulator import Accumulator
lazy from fastreg._design.count_outcomes import resolve_cbind
lazy from fastreg._streaming.map_reduce import FirstPassOptions
lazy from fastreg._streaming.stream_folds import StreamFolds
lazy from fastreg._streaming.stream_problem import StreamProblem


@set_public_module
@explain_foreign_keywords
def fit_path(
    X: Any,
    y: Any = None,
    *,
    family: FamilyArgument = "gaussian",
    link: LinkName | None = None,
    l1_ratio: float = 1.0,
    penalties: int | ArrayLike = 100,
    min_ratio: float | None = None,
    cv: Any = None,
    seed: int = 0,
    standardize: bool = True,
    penalty_factors: ColumnValuesOption | None = None,
    bounds: BoundsOption | None = None,
    tol: float = 1e-6,
    max_iter: int = 100,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> PathFit:
    """Fit the lasso, ridge or elastic net at a sequence of strengths, and cross-validate them.

    Parameters
    ----------
    X
        Anything that `glm` takes or, for least squares without `cv`, an `Accumulator`.
    l1_ratio
        At the strength ``a``, ``l1 = a * l1_ratio`` and ``l2 = a * (1 - l1_ratio)``.
    penalties
        The strengths in decreasing order, or the length of a geometric grid that starts at the smallest
        strength at which every penalised coefficient is 0.
    min_ratio
        The last strength of the grid over the first: 1e-4 by default, or 1e-2 with fewer rows than columns.
        A grid for ``l1_ratio=0`` starts where the coefficients are nearly 0, and these defaults are squared.
    cv
        The number of random folds, or a fold label for each row, or the name of a column of labels in `data`.
        Each training set scales the strengths by its share of the weight, and is standardised on its own.
    seed
        Of the random folds.
    standardize
        Penalise each coefficient times its column's standard deviation. `params` keeps the columns' units.
    tol
        The limit on `PathFit.kkt_violations`.
    progress
        Show a progress bar of the models, and of the rows of a stream.

    The other parameters are those of `glm`.

    Examples
    --------
    >>> import fastreg as fr, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 6))
    >>> path = fr.fit_path(X, 3 * X[:, 0] - 2 * X[:, 4] + rng.normal(size=200), cv=10)
    >>> path.get_fit("one_se").coef[:5].round()
    array([ 3.,  0.,  0.,  0., -2.])
    """
    arguments, resolved = DataArguments(X, y, data, weights, offset), resolve_family(family, link)
    is_accumulator = isinstance(X, Accumulator)
    model = build_spec(
        arguments._replace(weights=1) if is_accumulator else arguments, resolved,
        "least squares" if resolved.is_linear else "IRLS", tol=tol, max_iter=max_iter, intercept=intercept,
        weight_kind=weight_kind, l2=0.0, missing=missing,
    )  # fmt: skip
    # With any positive strength, every level of a category has a column.
    model = model._replace(penalty=build_penalty(0.0, 1.0, penalty_factors, standardize, bounds))
    spec = _build_path_spec(model, l1_ratio, penalties, min_ratio)
    rule, progress = _build_fold_rule(cv, seed), check_flag(progress, "progress")
    if is_accumulator:
        folded = _open_accumulator(arguments, model, cv, threads)
    elif rule is None or rule.n_folds:
        folded = _open_folds(arguments, model, rule, threads, progress)
    else:
        folded = _open_labeled_folds(arguments._replace(clusters=cv), model, rule, threads, progress)
    problem = folded.problem
    if rule is not None and folded.n_folds < 2:
        raise ValueError(f"cv must give at least 2 folds, but all rows are in the fold {folded.labels[0]!r}")
    if problem.schema.design is not None:
        problem.schema.design.check_custom_contrasts()
    model = model.bind_data(problem.intercept, problem.has_offset)
    spec = spec._replace(model=model._replace(missing="drop") if problem.drops_missing else model)
    try:
        return PathFit(solve_path(folded, spec, estimate, progress), spec, problem.schema)
    except NotConvergedError as error:
        raise ConvergenceError(str(error), Fit(error.solution, model, problem.schema)) from None


def _build_path_spec(model: ModelSpec, l1_ratio: float, penalties: Any, min_ratio: float | None) -> PathSpec:
    if (l1_ratio := check_number(l1_ratio, "l1_ratio")) > 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, not {l1_ratio}")
    if min_ratio is not None and (min_ratio := check_number(min_ratio, "min_ratio", positive=True)) >= 1:
        raise ValueError(f"min_ratio must be below 1, not {min_ratio}")
    if isinstance(penalties, Real):
        return PathSpec(
            model, l1_ratio, check_count(penalties, "penalties, unless it is a sequence,"), min_ratio
        )
    if min_ratio is not None:
        raise ValueError(f"min_ratio={min_ratio} applies only to a grid, but penalties is a sequence")
    return PathSpec(model, l1_ratio, _read_strengths(penalties))


def _read_strengths(penalties: Any) -> Floats:
    values = np.asarray(penalties)
    if values.dtype.kind not in "iuf" or values.ndim != 1 or not len(values):
        raise TypeError(f"penalties must be a count or a sequence of at least one number, not {penalties!r}")
    strengths: Floats = values.astype(float)
    if not (is_valid := (strengths >= 0) & (strengths < np.inf)).all():
        raise ValueError(
            f"penalties must be finite and at least 0, but it contains {strengths[~is_valid][0]}"
        )
    if (increases := np.flatnonzero(np.diff(strengths) > 0)).size:
        first, second = strengths[increases[0] :][:2]
        raise ValueError(f"penalties must be decreasing, but {first:g} is followed by {second:g}")
    return strengths


def _build_fold_rule(cv: Any, seed: int) -> FoldRule | None:
    seed = check_count(seed, "seed", 0)
    if cv is None:
        return None
    if hasattr(cv, "split") and hasattr(cv, "get_n_splits"):
        raise TypeError(
            f"cv must be a count or fold labels, not a splitter; fastreg.sklearn accepts cv={cv!r}"
        )
    return FoldRule(check_count(cv, "cv", 2) if isinstance(cv, Real | np.bool_) else 0, seed)


def _open_folds(
    arguments: DataArguments, model: ModelSpec, rule: FoldRule | None, threads: int | None, progress: bool
) -> FoldedProblem:
    if not is_stream(arguments.X, arguments.data, False):
        problem = open_problem(arguments, model, threads, False)
        assert isinstance(problem, InMemoryProblem)
        set_single_target(problem)
        _check_fold_count(rule, problem.table.n_rows)
        return InMemoryFolds(problem, None if rule is None else rule.assign_rows(problem.dataset))
    if arguments.data is not None:
        arguments = resolve_cbind(arguments, model)
    stream = StreamProblem(
        arguments, FirstPassOptions(is_single_pass=model.family.is_linear, fold_rule=rule), N_FIT_MATRICES,
        missing=model.missing, threads=threads, intercept=model.intercept, all_levels=True, progress=progress,
    )  # fmt: skip
    set_single_target(stream)
    return StreamFolds(stream, rule)


def _check_fold_count(rule: FoldRule | None, n_rows: int) -> None:
    if rule is not None and rule.n_folds > n_rows > 0:
        raise ValueError(f"cv={rule.n_folds} is more than the number of rows, {n_rows}")


def _open_labeled_folds(
    arguments: DataArguments, model: ModelSpec, rule: FoldRule, threads: int | None, progress: bool
) -> FoldedProblem:
    """Fold labels are read as a cluster key, so the reader's messages must be made to name `cv`."""
    try:
        return _open_folds(arguments, model, rule, threads, progress)
    except (KeyError, TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (re.sub(r"(?<!['\w])clusters\b", "cv", error.args[0]), *error.args[1:])
        raise


def _open_accumulator(
    arguments: DataArguments, model: ModelSpec, cv: Any, threads: int | None
) -> FoldedProblem:
    options = {
        "y": arguments.y,
        "data": arguments.data,
        "weights": arguments.weights,
        "offset": arguments.offset,
    }
    if names := [name for name, value in (options | {"cv": cv}).items() if value is not None]:
        raise ValueError(
            f"an Accumulator has no rows, so {names[0]} must be None; pass the chunks as fastreg.Chunks"
        )
    if not model.family.is_linear:
        raise ValueError(
            f"an Accumulator holds the sums of least squares, not those of family={model.family.name!r} with "
            f"link={model.family.link!r}; pass the chunks as fastreg.Chunks"
        )
    problem = arguments.X._create_problem(model.intercept, True, threads)
    set_single_target(problem)
    return GramFolds(problem)
