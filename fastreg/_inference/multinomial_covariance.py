"""The robust covariance of a multinomial fit, whose score has a block for each class after the first."""

import numpy as np

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._inference.covariance import create_covariance_estimator
from fastreg._inference.meat import UndefinedCovarianceError, clip_signed_meat
from fastreg._inference.robust_fit import compute_robust_tolerance
from fastreg._inference.sandwich import compute_meat_scale
from fastreg._linalg.cholesky import matmul_transposed
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.multinomial.block_hessian import maximize_multinomial
from fastreg._solvers.multinomial.reference_coding import count_classes
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# The terms of a multi-way meat are accurate to about 1e-12, so they may cancel by this factor.
_MAX_CANCELLATION = 1e6


def solve_robust_multinomial(problem: Problem, spec: ModelSpec, start: Floats | None) -> Solution:
    tight_spec = spec._replace(tol=compute_robust_tolerance(problem, spec))
    solution, view, vectors, inverse_factor = maximize_multinomial(
        problem, count_classes(problem, spec), tight_spec, start
    )
    assert inverse_factor is not None
    estimator = create_covariance_estimator(problem, spec, solution)
    if solution.df_resid <= 0:
        return solution
    pass_spec = PassSpec(
        estimator.kind,
        view.n_params,
        needs_matrix=estimator.kind == ReductionKind.SANDWICH,
        has_frequency_weights=spec.has_frequency_weights,
        vectors=vectors,
        n_directions=len(vectors) - 1,
    )

    def whiten_meat(high_low: Floats) -> Floats:
        half = matmul_transposed(inverse_factor.T, high_low[0], problem.context)
        whitened = matmul_transposed(half, inverse_factor.T, problem.context)
        return (whitened + whitened.T) / 2

    sums = estimator.sum_meat(view.convert_pass(pass_spec))
    meat, description = whiten_meat(sums.total), f"the scores for cov_type={spec.covariance.kind!r}"
    if not np.isfinite(meat).all():
        raise UndefinedCovarianceError(f"{description} overflow float64; rescale X or the weights", solution)
    if sums.magnitude is not None:
        factor = solution.get_inverse_factor()
        norms = np.hypot.reduce(factor, axis=1, keepdims=True)
        meat, cancellation = clip_signed_meat(
            meat, whiten_meat(sums.magnitude), factor / np.where(norms, norms, 1)
        )
        if not cancellation <= _MAX_CANCELLATION:
            raise UndefinedCovarianceError(
                f"{description} cancel between the keys of `clusters`, which leaves no accurate standard "
                "errors; cluster by one key",
                solution,
            )
    scale = compute_meat_scale(spec, solution.n_obs, estimator.df_resid, estimator.n_clusters)
    solution.robust_covariance = estimator.build_covariance(scale * meat[None], None)
    return solution
