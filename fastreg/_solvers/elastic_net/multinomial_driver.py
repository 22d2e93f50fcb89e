"""The multinomial elastic net, in which every class has coefficients."""

import numpy as np

from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.elastic_net.working_set import WorkingSetSolver
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.matrix_free.minimization import MatrixFreeData, MinimizationResult
from fastreg._solvers.multinomial.driver import build_null_coefficients
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats


def solve_multinomial_elastic_net(
    problem: Problem, n_classes: int, spec: ModelSpec, start: Floats | None
) -> MinimizationResult:
    """Like `solve_multinomial`. The penalty decides each column's sum over the classes, and has no bounds."""
    data = MatrixFreeData(problem)
    labels, shift = data.targets[:, 0], data.compute_shift()
    class_weights = np.bincount(labels.astype(np.intp), data.weight, n_classes)
    coef = build_null_coefficients(class_weights, len(shift), problem.intercept)
    if problem.intercept and np.count_nonzero(class_weights) == 1:
        # The intercepts alone predict every row.
        return MinimizationResult(coef, 0.0, 0.0, 0, Status.CONVERGED)
    if start is not None:
        coef = unshift_coefficients(start, -shift)
    columns, max_deviance = (
        resolve_penalty(spec.penalty, problem.schema),
        2 * class_weights.sum() * np.log(n_classes),
    )
    solver = WorkingSetSolver(data, labels, None, spec, columns, shift, coef, max_deviance)
    result = solver.solve(spec.penalty.l1, spec.penalty.l2)
    params = unshift_coefficients(result.coef, shift)
    params[0] -= params[0].mean() * (n_classes > 2)
    return result._replace(coef=params)
