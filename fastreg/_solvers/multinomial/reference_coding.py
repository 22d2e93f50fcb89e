"""Choose the solver of a multinomial fit, and report each class against the reference."""

import numpy as np

from fastreg._design.class_outcome import list_classes
from fastreg._design.term_limits import MAX_COLUMNS
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._model.families import LOGIT
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.multinomial.block_hessian import (
    build_class_solution,
    fit_null_classes,
    format_iteration_error,
    maximize_multinomial,
)
from fastreg._solvers.multinomial.driver import solve_multinomial
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._utils.array_types import Floats
from fastreg._utils.resource_limits import get_memory_limit
lazy from fastreg._solvers.elastic_net.multinomial_driver import solve_multinomial_elastic_net

# The approximate peak number of matrices as large as the Hessian in a fit on two threads.
_N_MATRICES = 16
# Up to this many parameters, those matrices take at most 128 MB, so no check is needed.
_MAX_UNCHECKED_PARAMS = 1_000
# More classes than this, most of them with one row, show that y is a measurement or an ID.
_MAX_UNCHECKED_CLASSES = 50
# The matrix-free solver stops at a relative error of `tol`, so the guarantee needs this fraction of the default.
_MATRIX_FREE_TOLERANCE_FRACTION = 1e-3


def count_classes(problem: Problem, spec: ModelSpec) -> int:
    """Return the number of classes, or raise ValueError if no multinomial model can be fitted to them."""
    factor = problem.schema.class_factor
    assert factor is not None
    if problem.has_offset:
        raise ValueError(
            "family='multinomial' takes no offset, because it has a linear predictor for each class"
        )
    classes = list_classes(factor)
    if len(classes) < 2:
        problem.check_values()
        if not classes:
            problem.raise_no_rows()
        raise ValueError(
            f"family='multinomial' needs at least 2 classes, but every value of y is {classes[0]!r}"
        )
    factor.get_reference_position()
    n_params = (len(classes) - 1) * (1 + problem.width)
    if len(classes) > _MAX_UNCHECKED_CLASSES and 2 * len(classes) > (n_rows := _count_active_rows(problem)):
        raise ValueError(
            f"y has {len(classes):,} classes in {n_rows:,.0f} rows, so it looks like a measurement; "
            "family='multinomial' needs labels that repeat"
        )
    if n_params > _MAX_UNCHECKED_PARAMS and not _is_matrix_free(problem, spec):
        required_bytes = 8 * _N_MATRICES * n_params**2
        if n_params > MAX_COLUMNS or required_bytes > get_memory_limit():
            raise ValueError(
                f"{len(classes):,} classes and {problem.width:,} columns give {n_params:,} parameters, whose "
                f"Hessian needs {required_bytes / 1e9:,.1f} GB of memory; use fewer, or pass l2 > 0 with the "
                "rows in memory"
            )
    return len(classes)


def _count_active_rows(problem: Problem) -> float:
    pass_spec = PassSpec(ReductionKind.RESPONSE_STATISTICS, 1, needs_matrix=False)
    return float(problem.source.compute_sums(pass_spec).totals[SumStatistic.N_ACTIVE])


def _is_matrix_free(problem: Problem, spec: ModelSpec) -> bool:
    return bool(spec.penalty) and Capability.RANDOM_ACCESS in problem.capabilities


def solve_reference_coded(problem: Problem, spec: ModelSpec, start: Floats | None) -> Solution:
    """Fit with classical standard errors, or with a penalty and none."""
    n_classes = count_classes(problem, spec)
    if not _is_matrix_free(problem, spec):
        if not spec.penalty.is_uniform_ridge:
            raise ValueError(
                "with family='multinomial', l1, penalty_factors and standardize need the rows in memory, not a stream"
            )
        return maximize_multinomial(problem, n_classes, spec, start).solution
    null_model = fit_null_classes(problem, n_classes)[0]
    if start is not None and n_classes > 2:
        start = np.pad(start, ((0, 0), (1, 0)))
    class_spec = spec._replace(family=LOGIT, tol=_MATRIX_FREE_TOLERANCE_FRACTION * spec.tol)
    if spec.penalty.is_uniform_ridge:
        minimum = solve_multinomial(problem, n_classes, class_spec, start, False)
    else:
        minimum = solve_multinomial_elastic_net(problem, n_classes, class_spec, start)
    params = minimum.coef[:, 1:] - minimum.coef[:, :1] if n_classes > 2 else minimum.coef
    shift = np.append(problem.source.compute_center()[:-1] * spec.intercept, 0)
    solution = build_class_solution(
        null_model,
        spec,
        unshift_coefficients(params, -shift),
        shift,
        minimum.deviance,
        problem.width + spec.intercept,
    )
    solution.params, solution.n_iter = params, minimum.n_iter
    if spec.penalty.l1:
        # A column's coefficients matter only up to a constant, so one that is never 0 has a redundant one.
        n_slopes = np.minimum(np.count_nonzero(minimum.coef[1:], axis=1), n_classes - 1).sum()
        solution.rank = int(n_slopes) + spec.intercept * (n_classes - 1)
    pass_spec = PassSpec(
        ReductionKind.NEWTON, len(params), needs_matrix=False, shift=shift, n_classes=n_classes,
        vectors=solution.get_shifted_coefficients(with_target_shift=False),
    )  # fmt: skip
    totals = problem.source.compute_sums(pass_spec).totals
    solution.deviance, solution.pearson_chi2 = totals[[SumStatistic.DEVIANCE, SumStatistic.PEARSON]].tolist()
    if not minimum.converged:
        raise NotConvergedError(format_iteration_error(spec, minimum.n_iter), solution)
    return solution
