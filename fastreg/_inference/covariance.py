"""Choose a robust covariance estimator and run it. The classical covariance needs only the factor in a Solution."""

from typing import NoReturn

from fastreg._inference.clusters import create_cluster_estimator
from fastreg._inference.meat import CovarianceEstimator, UndefinedCovarianceError
from fastreg._inference.robust_std_errors import RobustStdErrors
from fastreg._inference.sandwich import SandwichStatus
from fastreg._model.covariance_types import SolverPrecision
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.problem_interface import Problem
lazy from fastreg._inference.double_double_covariance import DoubleDoubleSandwich
lazy from fastreg._inference.hac import HacEstimator
lazy from fastreg._inference.meat_factor import SandwichError

# Above this condition number, each row is whitened before it is squared.
_MAX_UNWHITENED_CONDITION = 1e5
# Whitening makes sparse columns dense, which costs more than double-double sums of the unwhitened ones.
_MAX_UNWHITENED_SPARSE_CONDITION = 1e9


def create_covariance_estimator(problem: Problem, spec: ModelSpec, solution: Solution) -> CovarianceEstimator:
    """Raises UndefinedCovarianceError if there are too few clusters or periods."""
    if spec.covariance.kind == "cluster":
        return create_cluster_estimator(problem, solution)
    if spec.covariance.kind == "HAC":
        return HacEstimator(problem, solution, spec.covariance.max_lag)
    return CovarianceEstimator(problem, solution)


def add_robust_covariance(
    problem: Problem, spec: ModelSpec, solution: Solution, precision: SolverPrecision
) -> Solution:
    """Return `solution` with its `robust_covariance`, or raise UndefinedCovarianceError.

    The scores are summed in float64, and again in double-double, at refined estimates, if the error estimate
    exceeds the tolerance. With df_resid <= 0 there is no covariance.
    """
    estimator = create_covariance_estimator(problem, spec, solution)
    if solution.df_resid <= 0:
        return solution
    robust_errors = RobustStdErrors(solution, spec)
    if (column := robust_errors.find_out_of_range_column(problem.intercept)) >= 0:
        raise_scores_out_of_range(problem, spec, solution, column, 1 + problem.width)
    whitens_rows = robust_errors.condition > (
        _MAX_UNWHITENED_SPARSE_CONDITION if problem.prefers_scatter else _MAX_UNWHITENED_CONDITION
    )
    if robust_errors.sum_scores(problem.source, whitens_rows, estimator, precision):
        solution.robust_covariance = estimator.build_covariance(robust_errors.meats, robust_errors.std_errors)
        return solution
    try:
        return DoubleDoubleSandwich(problem, spec, solution, estimator, whitens_rows).solve()
    except SandwichError as error:
        status, target = error.status, error.target
    raise_undefined_covariance(problem, spec, solution, status, target)


def raise_scores_out_of_range(
    problem: Problem, spec: ModelSpec, solution: Solution, column: int, outcome_column: int
) -> NoReturn:
    """Both columns are indices into [1, X, y]."""
    columns = ", ".join(problem.describe_column(j) for j in (column, outcome_column) if j)
    raise UndefinedCovarianceError(
        f"the squared scores for cov_type={spec.covariance.kind!r} overflow or underflow float64; "
        f"rescale {columns} or the weights",
        solution,
    )


def raise_undefined_covariance(
    problem: Problem, spec: ModelSpec, solution: Solution, status: int, target: int
) -> NoReturn:
    if status == SandwichStatus.LEVERAGE_ONE:
        message = (
            f"{spec.covariance.kind} is undefined here, because a row has leverage 1 "
            "(it may be the only row of its level); use cov_type='HC1', or remove that row"
        )
    elif status == SandwichStatus.LEVERAGE_UNRESOLVED:
        message = (
            f"{spec.covariance.kind} cannot be computed accurately here, because a leverage is too close to 1 or "
            "the instruments are nearly collinear; use cov_type='HC1'"
        )
    elif status == SandwichStatus.INACCURATE:
        message = (
            f"the standard errors for cov_type={spec.covariance.kind!r} cannot be computed accurately, because "
            "the residuals that determine one are below about 1e-10 of the largest; check y for outliers, "
            "such as a code for missing values"
        )
    else:
        problem.check_values()
        column_name = problem.describe_column(1 + problem.width + target)
        message = f"the values of {column_name} are too large or too small to square in float64; rescale them"
    raise UndefinedCovarianceError(message, solution)
