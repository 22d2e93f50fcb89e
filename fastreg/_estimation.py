"""Dispatch a Problem and a ModelSpec to a solver and a covariance estimator."""

from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.least_squares.driver import solve_least_squares
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._inference.multinomial_covariance import solve_robust_multinomial
lazy from fastreg._inference.robust_fit import solve_with_robust_covariance
lazy from fastreg._inference.two_stage_fit import solve_two_stage
lazy from fastreg._solvers.elastic_net.driver import solve_elastic_net
lazy from fastreg._solvers.fixed_effects.driver import solve_absorbed_least_squares
lazy from fastreg._solvers.fixed_effects.glm_driver import solve_absorbed_glm
lazy from fastreg._solvers.glm.driver import solve_glm
lazy from fastreg._solvers.glm.negative_binomial_theta import solve_with_estimated_theta
lazy from fastreg._solvers.in_memory_problem import InMemoryProblem
lazy from fastreg._solvers.least_squares.target_blocks import solve_target_blocks
lazy from fastreg._solvers.least_squares.wide_design import solve_wide_design
lazy from fastreg._solvers.matrix_free.driver import solve_penalized
lazy from fastreg._solvers.multinomial.reference_coding import solve_reference_coded

# A block's Gram matrix is quadratic in its targets, and each block sums X'X again. This many targets, or
# `_BLOCK_TARGETS_PER_COLUMN` for each column of X if that is more, keeps both costs small.
_MAX_BLOCK_TARGETS = 256
_BLOCK_TARGETS_PER_COLUMN = 2
# Robust errors take a pass for each target, and each pass loads all targets of the block.
_MAX_ROBUST_BLOCK_TARGETS = 16
# Above both limits, factoring the columns in panels is faster than factoring them together.
_MAX_UNSPLIT_WIDTH = 128
_MAX_UNSPLIT_COLUMNS_PER_ROW = 3


def estimate(problem: Problem, spec: ModelSpec, start: Floats | None = None) -> Solution:
    """Fit `spec` to `problem`. `start` holds raw coefficients of [1, X], which a direct solver ignores.

    Raises NotConvergedError, SeparationError, UndefinedCovarianceError, or ValueError for invalid values.
    """
    if problem.has_factors_to_absorb:
        if spec.family.is_linear:
            return solve_absorbed_least_squares(problem, spec, estimate)
        return solve_absorbed_glm(problem, spec, start, estimate)
    if spec.family.estimates_theta:
        return solve_with_estimated_theta(problem, spec, start, estimate)
    if spec.family.name == "multinomial":
        return (solve_robust_multinomial if spec.covariance.is_robust else solve_reference_coded)(
            problem, spec, start
        )
    if spec.penalty:
        if not spec.penalty.is_uniform_ridge:
            return solve_elastic_net(problem, spec, start)
        if Capability.RANDOM_ACCESS in problem.capabilities:
            return solve_penalized(problem, spec, start, estimate_with_matrix)
    return estimate_with_matrix(problem, spec, start)


def estimate_with_matrix(problem: Problem, spec: ModelSpec, start: Floats | None = None) -> Solution:
    """Like `estimate`, but always factor a p x p matrix. This is the fallback of the matrix-free solvers."""
    if problem.schema.design is not None and problem.schema.design.has_instruments:
        return solve_two_stage(problem, spec)
    may_split = problem.n_targets > _MAX_ROBUST_BLOCK_TARGETS or problem.width > _MAX_UNSPLIT_WIDTH
    if may_split and (solution := _estimate_in_subsets(problem, spec)) is not None:
        return solution
    if spec.covariance.is_robust:
        return solve_with_robust_covariance(problem, spec, start)
    return solve_least_squares(problem, spec) if spec.family.is_linear else solve_glm(problem, spec, start)


def _estimate_in_subsets(problem: Problem, spec: ModelSpec) -> Solution | None:
    """Split a least squares problem by its columns or its targets, or return None if that saves nothing."""
    if not (spec.family.is_linear and isinstance(problem, InMemoryProblem)):
        return None

    def solve_subset(subset: InMemoryProblem) -> Solution:
        return estimate_with_matrix(subset, spec)

    max_width = max(_MAX_UNSPLIT_WIDTH, _MAX_UNSPLIT_COLUMNS_PER_ROW * problem.table.n_rows)
    if problem.width > max_width and not spec.penalty:
        return solve_wide_design(problem, solve_subset)
    max_targets = (
        _MAX_ROBUST_BLOCK_TARGETS
        if spec.covariance.is_robust
        else max(_MAX_BLOCK_TARGETS, _BLOCK_TARGETS_PER_COLUMN * problem.width)
    )
    if problem.n_targets > max_targets:
        return solve_target_blocks(problem, max_targets, solve_subset)
    return None
