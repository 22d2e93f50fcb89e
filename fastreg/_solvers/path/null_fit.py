"""The fit at which a path starts, in which every penalised coefficient is 0."""

import numpy as np
from numpy.typing import NDArray

from fastreg._model.solution import NullModel
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.glm.driver import check_outcomes
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.path.folds import NO_FOLD
from fastreg._solvers.path.kkt_test import KktTest
from fastreg._solvers.path.training_set import TrainingSet
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


def fit_null_model(problem: Problem, model: ModelSpec) -> NullModel:
    """Fit the intercept alone, or raise if the outcomes are invalid."""
    solver = GlmSolver(model, 0)
    check_outcomes(problem, model.family, solver, solver.run(problem.source, null_model_only=True))
    return solver.get_null_model()


def restrict_to_unpenalized(model: ModelSpec, columns: ColumnPenalty) -> ModelSpec:
    """Return `model` with bounds that hold each penalised coefficient at 0."""
    lower, upper = (tuple(np.where(columns.l1_factors > 0, 0, bound)[1:].tolist()) for bound in columns[2:])
    return model._replace(penalty=model.penalty._replace(l1=0.0, l2=0.0, bounds=(lower, upper)))


def find_free_columns(columns: ColumnPenalty) -> NDArray[np.intp]:
    """Return the indices in [1, X] of the columns of X that are neither penalised nor fixed."""
    return 1 + np.flatnonzero(((columns.l1_factors == 0) & (columns.lower < columns.upper))[1:])


def check_null_scores(scores: Floats, model: ModelSpec) -> None:
    if not np.isfinite(scores).all():
        raise ValueError(
            "with every penalised coefficient at 0, the mean of some row is outside the range of "
            f"family={model.family.name!r} with link={model.family.link!r}; add an intercept, or use the "
            "family's default link"
        )


def create_kkt_test(model: ModelSpec, null_model: NullModel, shift: Floats, training: TrainingSet) -> KktTest:
    residual_norm = noise_norm = max(null_model.deviance, 0) ** 0.5
    if model.family.has_unbounded_link:
        # Under these links, the mean has a relative rounding error even where eta is 0.
        noise_norm += (abs(null_model.curvature) * null_model.total_weight) ** 0.5
    # Only the coefficients for all rows are returned, in the columns' own units.
    is_returned = training.held_out_fold == NO_FOLD
    return KktTest(
        training.columns, training.scales, shift, model.tol, residual_norm, noise_norm, is_returned
    )
