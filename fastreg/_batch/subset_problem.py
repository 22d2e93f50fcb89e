"""One group or window of a dataset's rows at a time, as a Problem."""

from fastreg._design.dataset import Dataset
from fastreg._engine.group_index import GroupIndex
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind, SumStatistic
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family
from fastreg._solvers.in_memory_problem import InMemoryProblem, check_dataset
from fastreg._solvers.problem_interface import Capability


class SubsetProblem(InMemoryProblem):
    """Passes read the selected rows. There is no random access, because `table` holds all the rows."""

    __slots__ = ("family", "has_checked_values")

    capabilities = Capability.REPEATED_PASSES
    has_cell_keys = True

    def __init__(self, dataset: Dataset, family: Family, context: ExecutionContext) -> None:
        super().__init__(dataset, context)
        self.is_single_target = False
        self.family = family
        self.has_checked_values = False

    def select_rows(self, group_index: GroupIndex, start: int, stop: int, n_clusters: int) -> None:
        """Select the rows at positions [start, stop) of `group_index`."""
        group_index.select_positions(self.source, start, stop)
        self.n_clusters = n_clusters

    def count_active_rows(self) -> float:
        pass_spec = PassSpec(
            ReductionKind.RESPONSE_STATISTICS, 1, needs_matrix=False, family=self.family.code
        )
        return float(self.source.compute_sums(pass_spec).totals[SumStatistic.N_ACTIVE])

    def check_values(self, family: Family | None = None) -> None:
        """Scan all rows once, so that an invalid value raises and is not mistaken for a degenerate fit."""
        if not self.has_checked_values:
            check_dataset(self.dataset, self.family)
            self.has_checked_values = True
