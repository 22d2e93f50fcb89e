"""The Problems of a model with absorbed effects: the stored rows, and the demeaned ones that the solvers read."""

from typing import Self

from fastreg._design.dataset import Dataset
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import Family
from fastreg._solvers.fixed_effects.absorbed_design import (
    AbsorbedDesign,
    build_absorbed_design,
    restrict_table,
)
from fastreg._solvers.fixed_effects.projection import Projection, TableProjection
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._solvers.problem_interface import Capability, Problem


class FixedEffectProblem(InMemoryProblem):
    """The stored rows of a model whose `keys` have absorbed factors, which replace the intercept."""

    __slots__ = ()

    has_factors_to_absorb = True

    def __init__(self, dataset: Dataset, context: ExecutionContext) -> None:
        super().__init__(dataset, context)
        self.intercept = False

    def absorb_factors(self, has_frequency_weights: bool) -> tuple[Problem, Projection]:
        design = build_absorbed_design(self, has_frequency_weights)
        table = restrict_table(self.table, design.is_active)
        projection = TableProjection(self, design, table, self.source.compute_center(True), True)
        projection.demean_columns()
        return AbsorbedProblem(self, design).set_table(projection.create_table()), projection


class AbsorbedProblem(Problem):
    """The demeaned rows of `stored`. `table` subtracts the effects, so a Table of its parts would lose them."""

    __slots__ = ("absorbed_rank", "design", "stored")

    capabilities = Capability.REPEATED_PASSES

    def __init__(self, stored: Problem, design: AbsorbedDesign) -> None:
        self.stored, self.design, self.keys = stored, design, design.keys
        self.absorbed_rank = design.count_parameters()
        self.context, self.schema = stored.context, stored.schema
        self.width, self.n_targets = stored.width, stored.n_targets
        self.intercept, self.is_single_target = False, stored.is_single_target
        self.has_offset, self.drops_missing = stored.has_offset, stored.drops_missing
        self.n_clusters = self.keys.clusters[0].n_levels if self.keys.clusters else 0

    def set_table(self, table: Table) -> Self:
        """Read the rows from `table`, which is in memory."""
        clusters = self.keys.clusters[0].codes if self.keys.clusters else None
        self.table, self.source = table, TableSource(table, self.context, clusters, self.n_clusters)
        return self

    def count_nested_parameters(self) -> int:
        return self.design.count_nested_parameters()

    def solve_gram(self, solver: LeastSquaresSolver, n_targets: int) -> int:
        return solver.run(self.source)

    def check_values(self, family: Family | None = None) -> None:
        self.stored.check_values(family)
