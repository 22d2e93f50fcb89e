"""Multinomial logistic regression, with each column's coefficients summing to zero over the classes."""

import numpy as np

from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.matrix_free.driver import ROUNDING_ERROR_MARGIN, has_few_rows
from fastreg._solvers.matrix_free.minimization import MatrixFreeData, MinimizationResult, minimize_deviance
from fastreg._solvers.matrix_free.row_space_reduction import RowSpaceReduction
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# Up to this many rows, X X' costs less than the passes that it saves.
_MAX_REDUCTION_ROWS = 1_000
# A class without weight has no finite intercept, and starts at this negligible probability.
_MIN_START_PROBABILITY = 1e-30
# The maximum of a row's curvature p (1 - p).
_MAX_CURVATURE = 0.25


def build_null_coefficients(class_weights: Floats, n_params: int, intercept: bool) -> Floats:
    """The fit of the intercepts alone, with a column for each class, or one column for two classes."""
    log_proportions = np.log(np.maximum(class_weights / class_weights.sum(), _MIN_START_PROBABILITY))
    intercepts = log_proportions if len(class_weights) > 2 else np.diff(log_proportions)
    coef = np.zeros((n_params, len(intercepts)))
    coef[0] = intercept * intercepts
    return coef


def solve_multinomial(
    problem: Problem, n_classes: int, spec: ModelSpec, start: Floats | None, least_norm: bool
) -> MinimizationResult:
    """Return coefficients of the raw columns. The target must hold class indices, and the weights be valid.

    Two classes have one column of coefficients, for the log-odds of the second.
    """
    data = MatrixFreeData(problem)
    labels = data.targets[:, 0]
    class_weights = np.bincount(labels.astype(np.intp), data.weight, n_classes)
    reference_deviance = (
        0.0 if start is None and class_weights.all() else 2 * class_weights.sum() * np.log(n_classes)
    )
    if start is None and has_few_rows(data.columns) and len(labels) <= _MAX_REDUCTION_ROWS:
        reduction = RowSpaceReduction(data, spec.penalty.l2 / _MAX_CURVATURE / data.weight.max())
        reduced = solve_multinomial(reduction.problem, n_classes, spec, None, False)
        params = unshift_coefficients(reduction.expand_coefficients(reduced.coef), reduction.shift)
        if spec.penalty.l2 and reduced.converged and reduction.error > ROUNDING_ERROR_MARGIN * spec.tol:
            reduced = solve_multinomial(problem, n_classes, spec, params, False)
            params = reduced.coef
        return reduced._replace(coef=params)

    shift = data.compute_shift()
    if start is not None:
        coef = unshift_coefficients(start, -shift)
    else:
        coef = build_null_coefficients(class_weights, len(shift), problem.intercept)
    if n_classes > 2:
        coef -= coef.mean(axis=1, keepdims=True)
    result = minimize_deviance(
        data, labels, None, spec, shift, coef, least_norm=least_norm, reference_deviance=reference_deviance
    )
    if result.status == Status.INVALID_START:
        raise ValueError("the values of X are too large to square in float64; rescale them")
    params = unshift_coefficients(result.coef, shift)
    if n_classes > 2:
        params[0] -= params[0].mean()
    return result._replace(coef=params)
