"""Choose the solver for a penalty with an L1 term, factors or bounds."""

from fastreg._engine.table import CsrColumns
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.elastic_net.matrix_driver import solve_with_matrix
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.problem_interface import Capability, Problem
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.elastic_net.sparse_centering import solve_centered
lazy from fastreg._solvers.elastic_net.wide_driver import WideElasticNet
lazy from fastreg._solvers.elastic_net.working_set import compute_max_dense_width
lazy from fastreg._solvers.least_squares.target_blocks import solve_target_blocks
lazy from fastreg._solvers.matrix_free.driver import MAX_MATRIX_DIMENSION
lazy from fastreg._solvers.matrix_free.row_space_reduction import is_dense

# Up to this width, the matrix of all columns costs less than the rounds of a working set. It also does up to the
# second, for dense columns, or the third, if there are more rows than columns.
_MAX_ALWAYS_MATRIX_WIDTH, _MAX_DENSE_MATRIX_WIDTH, _MAX_SPARSE_MATRIX_WIDTH = 200, 400, 600
# A block's Gram matrix is quadratic in its targets, and each block sums X'X again.
_MAX_BLOCK_TARGETS = 256


def solve_elastic_net(problem: Problem, spec: ModelSpec, start: Floats | None = None) -> Solution:
    if Capability.RANDOM_ACCESS not in problem.capabilities:
        return solve_with_matrix(problem, spec, resolve_penalty(spec.penalty, problem.schema), start)
    assert isinstance(problem, InMemoryProblem)
    if problem.intercept and CsrColumns in map(type, problem.table.parts):
        return solve_centered(problem, start, lambda centered, start: _solve_in_memory(centered, spec, start))
    return _solve_in_memory(problem, spec, start)


def _solve_in_memory(problem: InMemoryProblem, spec: ModelSpec, start: Floats | None) -> Solution:
    columns = resolve_penalty(spec.penalty, problem.schema)
    uses_working_set = needs_working_set(problem, spec)

    def solve_block(block: InMemoryProblem) -> Solution:
        if uses_working_set:
            return WideElasticNet(block, spec, start).solve(spec.penalty.l1, spec.penalty.l2)
        return solve_with_matrix(block, spec, columns, start)

    max_targets = 1 if uses_working_set else max(_MAX_BLOCK_TARGETS, problem.width)
    if problem.n_targets > max_targets:
        return solve_target_blocks(problem, max_targets, solve_block)
    return solve_block(problem)


def needs_working_set(problem: Problem, spec: ModelSpec) -> bool:
    """Whether to avoid the matrix of all columns. `problem` must allow random access."""
    table, width = problem.table, problem.width
    if width <= _MAX_ALWAYS_MATRIX_WIDTH:
        return False
    if width > MAX_MATRIX_DIMENSION:
        return True
    if is_dense(table) and not spec.penalty.l1:
        return width > compute_max_dense_width(table.n_rows)
    max_width = _MAX_DENSE_MATRIX_WIDTH if is_dense(table) else _MAX_SPARSE_MATRIX_WIDTH
    # One matrix serves all targets.
    return width > problem.n_targets**0.5 * min(max_width, table.n_rows)
