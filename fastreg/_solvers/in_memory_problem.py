"""A Problem whose rows are a Dataset in memory."""

from fastreg._engine.table_source import TableSource
from fastreg._solvers.problem_interface import Capability, Problem
lazy from fastreg._design.dataset import Dataset, DeferredContrasts
lazy from fastreg._engine.thread_pool import ExecutionContext
lazy from fastreg._model.families import Family
lazy from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver


class InMemoryProblem(Problem):
    __slots__ = ("dataset",)

    capabilities = Capability.REPEATED_PASSES | Capability.RANDOM_ACCESS

    def __init__(self, dataset: Dataset, context: ExecutionContext) -> None:
        self.dataset = dataset
        self.table = table = dataset.table
        self.source = source = TableSource(table, context, dataset.clusters, dataset.n_clusters)
        self.context = context
        self.schema = dataset.schema
        self.width = source.width
        self.n_targets = source.n_targets
        self.n_clusters = dataset.n_clusters
        self.keys = dataset.keys
        self.intercept = dataset.intercept
        self.is_single_target = dataset.is_single_target
        self.has_offset = table.offset is not None
        self.drops_missing = table.drop_missing

    @property
    def prefers_scatter(self) -> bool:
        return self.table.prefers_scatter

    def get_deferred_contrasts(self) -> DeferredContrasts[Problem] | None:
        if (contrasts := self.dataset.deferred_contrasts) is None:
            return None
        return DeferredContrasts(
            contrasts.schema, lambda: InMemoryProblem(contrasts.build_dense(), self.context)
        )

    def solve_gram(self, solver: LeastSquaresSolver, n_targets: int) -> int:
        return solver.run(self.source)

    def check_values(self, family: Family | None = None) -> None:
        check_dataset(self.dataset, family)


def check_dataset(dataset: Dataset, family: Family | None) -> None:
    """See `Problem.check_values`."""
    dataset.check_values(*(() if family is None else (family.is_valid_outcome, family.outcome_rule)))
