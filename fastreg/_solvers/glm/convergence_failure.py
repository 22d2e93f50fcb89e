"""Explain why Newton's method found no maximum of a GLM's likelihood."""

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind, SumStatistic
from fastreg._engine.row_source import RowSource
from fastreg._model.solution import NullModel, Solution
from fastreg._model.specification import ModelSpec

# A row is on the boundary if it is within this fraction of the null model's eta of leaving the range.
_BOUNDARY_DISTANCE = 1e-5
# A mean has vanished once the linear predictor is this far from the null model's: under the log link in absolute
# terms, which is a factor of 2^-53 in the mean, and under the inverse links as a multiple.
_VANISHING_LOG_DISTANCE, _VANISHING_INVERSE_MULTIPLE = 36.7, 1e10
# A fit that a smaller max_iter stops has not shown where the maximum is.
MIN_CONCLUSIVE_ITERATIONS = 20


def format_convergence_error(
    source: RowSource, spec: ModelSpec, null_model: NullModel, solution: Solution
) -> str:
    """`solution` is the last iterate."""
    family, n_iter = spec.family, solution.n_iter
    is_conclusive = n_iter < spec.max_iter or n_iter >= MIN_CONCLUSIVE_ITERATIONS
    on_boundary = (
        "the fit did not converge, because the maximum of the likelihood is on the boundary of the range of "
        f"family={family.name!r} with link={family.link!r}"
    )
    if is_conclusive and _has_vanishing_means(source, spec, null_model, solution):
        message = (
            f"{on_boundary}: the mean of some rows tends to 0 as the estimates diverge; "
            "pass l2 > 0, or use another link"
        )
    elif is_conclusive and _is_at_range_limit(source, spec, null_model, solution):
        limit = "1" if family.link == "log" else "0 or 1" if family.name == "binomial" else "0 or infinite"
        message = (
            f"{on_boundary}: the mean of some row is {limit}, where standard errors are undefined; "
            f"use link={'logit' if family.name == 'binomial' else 'log'!r}"
        )
    else:
        advice = "the likelihood may have no maximum; try l2 > 0"
        if n_iter >= spec.max_iter:
            advice = f"increase max_iter={spec.max_iter}. If that does not help, {advice}"
        message = f"the fit did not converge in {n_iter} iterations: {advice}"
    return f"{message}. The last iterate is this error's .fit"


def _has_vanishing_means(
    source: RowSource, spec: ModelSpec, null_model: NullModel, solution: Solution
) -> bool:
    """Whether some row's mean is 0 to within rounding, in a model whose limit separation does not cover."""
    if spec.family.link in ("inverse", "inverse_squared"):
        max_distance = _VANISHING_INVERSE_MULTIPLE * abs(null_model.start)
    elif (spec.family.distribution, spec.family.link) == ("gaussian", "log"):
        max_distance = _VANISHING_LOG_DISTANCE
    else:
        return False
    vectors = solution.get_shifted_coefficients(with_target_shift=False)
    vectors[0, 0] -= null_model.intercept
    pass_spec = PassSpec(
        ReductionKind.DEPENDENCIES,
        vectors.shape[1],
        needs_matrix=False,
        shift=solution.shift,
        vectors=vectors,
    )
    distance = source.compute_sums(pass_spec).maxima[MaxStatistic.LARGEST_DEPENDENCY_RESIDUAL]
    return not spec.penalty and bool(distance > max_distance)


def _is_at_range_limit(source: RowSource, spec: ModelSpec, null_model: NullModel, solution: Solution) -> bool:
    """Whether a small change of every row's eta, in either direction, makes the deviance infinite."""
    if spec.family.has_unbounded_link and (spec.family.name, spec.family.link) != ("binomial", "log"):
        return False
    for sign in (-1, 1):
        vectors = solution.get_shifted_coefficients(with_target_shift=False)
        vectors[0, 0] += sign * _BOUNDARY_DISTANCE * null_model.start
        pass_spec = PassSpec(
            ReductionKind.NEWTON,
            vectors.shape[1],
            needs_matrix=False,
            shift=solution.shift,
            family=spec.family.code,
            vectors=vectors,
        )
        if not np.isfinite(source.compute_sums(pass_spec).totals[SumStatistic.DEVIANCE]):
            return True
    return False
