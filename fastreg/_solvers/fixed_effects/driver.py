"""Least squares with absorbed effects: demean the rows, fit them, and recover the effects."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np

from fastreg._design.level_index import get_level_labels
from fastreg._model.fixed_effects import FactorEffects, FixedEffects
from fastreg._model.solution import Degeneracy, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.fixed_effects.absorbed_design import AbsorbedDesign
from fastreg._solvers.fixed_effects.projection import Projection
from fastreg._solvers.least_squares.driver import normalize_dependencies
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


@runtime_checkable
class AbsorbingProblem(Protocol):
    """A Problem with `has_factors_to_absorb`."""

    def absorb_factors(self, has_frequency_weights: bool) -> tuple[Problem, Projection]:
        """Return the problem of the demeaned rows, and their effects."""
        ...


def solve_absorbed_least_squares(
    problem: Problem, spec: ModelSpec, solve: Callable[[Problem, ModelSpec], Solution]
) -> Solution:
    """`solve` fits a problem without absorbed factors, with its covariance."""
    assert isinstance(problem, AbsorbingProblem)
    demeaned, projection = problem.absorb_factors(spec.has_frequency_weights)
    return _add_effects(solve(demeaned, spec), projection)


def _add_effects(solution: Solution, projection: Projection) -> Solution:
    """Turn the solution of the demeaned rows into that of the model. `explained_deviance` stays the within one."""
    n_params = len(solution.params)
    coefficients = solution.params.reshape(n_params, -1).T
    n_targets, n_columns = len(coefficients), len(projection.shift)
    # Any columns between the parameters and the targets are instruments.
    targets = slice(n_columns - n_targets, n_columns)
    residual_vectors = np.hstack(
        [-coefficients, np.eye(n_targets, n_columns - n_params, targets.start - n_params)]
    )
    dependencies = np.empty((0, n_params))
    if solution.degeneracy is not None:
        dependencies = rescale_dependencies(solution.degeneracy, projection)
        solution.degeneracy = solution.degeneracy._replace(dependencies=dependencies)
    effects = projection.combine_effects(
        np.vstack([residual_vectors, np.pad(-dependencies, ((0, 0), (0, n_columns - n_params)))])
    )
    totals = projection.totals[targets]
    total_squares = np.maximum(projection.squares[targets] - totals * (totals / projection.squares[0]), 0)
    solution.null_deviance = total_squares if solution.params.ndim == 2 else float(total_squares[0])
    solution.shift = np.r_[projection.shift[:n_params], projection.shift[targets]]
    solution.fixed_effects = collect_effects(projection.design, effects)
    return solution


def rescale_dependencies(degeneracy: Degeneracy, projection: Projection) -> Floats:
    """Return the dependencies of the demeaned columns, with the tolerances of the columns before demeaning."""
    dependencies = degeneracy.dependencies
    dependencies = dependencies / dependencies[:, degeneracy.aliased].diagonal()[:, None]
    mean_weight = projection.squares[0] / projection.design.n_rows
    return normalize_dependencies(dependencies, projection.noise[: dependencies.shape[1]], mean_weight)


def collect_effects(design: AbsorbedDesign, effects: Floats) -> FixedEffects:
    """Split the level array `effects` by factor, and label its rows."""
    assert design.null_effects is not None
    factors = []
    for factor, key in enumerate(design.keys.absorbed):
        rows, first_part = design.get_level_rows(factor), key.level_parts[0]
        labels = get_level_labels(key)
        is_ordered = len(labels) == 1 and (first_part.is_sorted or first_part.has_declared_order)
        factors.append(
            FactorEffects(key.name, key.columns, labels, is_ordered, effects[rows], design.null_effects[rows])
        )
    return FixedEffects(tuple(factors), design.removed_row_count)
