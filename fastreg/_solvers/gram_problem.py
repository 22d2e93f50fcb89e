"""A Problem that has only the Gram statistics of its rows."""

from fastreg._design.key_columns import NO_KEYS
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family
from fastreg._solvers.gram_statistics import GramStatistics
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver, LeastSquaresStatus
from fastreg._solvers.problem_interface import Capability, Problem


class GramProblem(Problem):
    __slots__ = ("statistics",)

    capabilities = Capability.NONE

    def __init__(self, statistics: GramStatistics, intercept: bool, context: ExecutionContext) -> None:
        self.statistics = statistics
        self.context = context
        self.schema = statistics.schema
        self.width = statistics.schema.width
        self.n_targets = len(statistics.schema.target_names)
        self.n_clusters = 0
        self.keys = NO_KEYS
        self.intercept = intercept
        self.is_single_target = statistics.is_single_target
        self.has_offset = statistics.has_offset
        self.drops_missing = statistics.drops_missing

    def solve_gram(self, solver: LeastSquaresSolver, n_targets: int) -> int:
        self.statistics.run_solver(solver, n_targets, self.intercept, self.context)
        return LeastSquaresStatus.SOLVED

    def check_values(self, family: Family | None = None) -> None:
        """Each chunk was checked when its statistics were summed."""
