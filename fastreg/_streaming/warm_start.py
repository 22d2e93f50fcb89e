"""A GLM warm start from the first pass, which reduces the passes over a stream from about eight to four.

The first pass sums the response statistics, the null model, and one Newton step from an approximate fit of
each chunk.
"""

from copy import copy

import numpy as np

from fastreg._design.dataset import Dataset
from fastreg._design.schema import Schema
from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import MaxStatistic, ReductionKind, SumStatistic
from fastreg._engine.row_source import PassSums
from fastreg._engine.table import Table
from fastreg._engine.table_source import TableSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.families import INITIAL_THETA, FamilyCode, LinkName
from fastreg._model.penalties import Penalty
from fastreg._model.specification import ModelSpec
from fastreg._solvers.glm.newton import Status
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._solvers.gram_statistics import GramStatistics, ReferenceCodedChunk
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._utils.array_types import Floats

# Above this condition number, the float64 sums of the working problem do not determine its solution.
_MAX_CONDITION = 1e10
# The warm start is used only if the chunks that contributed to it hold this fraction of the rows.
_MIN_ROW_FRACTION = 0.9
# A chunk with a larger Gram entry has diverged, and merging it could overflow.
_MAX_GRAM_ENTRY = 1e200
_NULL_LINKS: dict[str, LinkName] = {"gaussian": "identity", "binomial": "logit"}


class WarmStart:
    """Mergeable sums for the first Newton iterations.

    `chunk_means` has each chunk's mean outcome and total weight, and `within_chunk_deviance` is the deviance
    about those means. `working_statistics` is the weighted least squares problem that a Newton step solves.
    """

    def __init__(self) -> None:
        self.family: FamilyCode | None = None  # for which the sums hold
        self.response_statistics: PassSums | None = None
        self.chunk_means: list[tuple[float, float]] = []
        self.within_chunk_deviance = 0.0
        self.working_statistics: GramStatistics | None = None

    def merge_from(self, other: WarmStart) -> None:
        if self.response_statistics is None:
            self.family, self.response_statistics = other.family, copy(other.response_statistics)
        elif other.response_statistics is not None:
            self.response_statistics.merge(other.response_statistics)
        self.chunk_means += other.chunk_means
        self.within_chunk_deviance += other.within_chunk_deviance
        if self.working_statistics is None:
            self.working_statistics = other.working_statistics
        elif other.working_statistics is not None:
            self.working_statistics = self.working_statistics.merge(other.working_statistics)

    def get_sums_without_pass(self, pass_spec: PassSpec, context: ExecutionContext) -> PassSums | None:
        """Return the sums for `pass_spec` if the first pass determines them, else None.

        At a mean that all rows share, the score and the curvature are linear in y, and the deviance is that
        within the chunks plus that of their means.
        """
        if pass_spec.family != self.family:
            return None
        if pass_spec.kind == ReductionKind.RESPONSE_STATISTICS:
            return self.response_statistics
        if pass_spec.kind != ReductionKind.NEWTON or pass_spec.shift is not None or not self.chunk_means:
            return None
        means, weights = np.array(self.chunk_means).T
        sums = TableSource(Table(len(means), [], [means], weights), context).compute_sums(pass_spec)
        sums.totals[SumStatistic.DEVIANCE] += self.within_chunk_deviance
        return sums

    def solve_initial_params(
        self, schema: Schema, n_rows: int, intercept: bool, penalty: Penalty, context: ExecutionContext
    ) -> Floats | None:
        """Parameters for [1, X], or None if too few of `n_rows` contributed or the solve is unreliable."""
        if (
            self.working_statistics is None
            or self.working_statistics.n_rows < _MIN_ROW_FRACTION * n_rows
            or not self.working_statistics.has_columns_of(schema)
        ):
            return None
        solver = LeastSquaresSolver(schema.width, 1, intercept, penalty.l2)
        self.working_statistics.select_columns(schema).run_solver(solver, 1, intercept, context)
        solution = solver.get_solution(True)
        is_reliable = solution.rank == schema.width + intercept and solution.condition < _MAX_CONDITION
        return solution.params if is_reliable and np.isfinite(solution.params).all() else None


def compute_warm_start(dataset: Dataset, spec: ModelSpec, context: ExecutionContext) -> WarmStart:
    """`dataset` is one chunk, and must have an active row and exactly one target."""
    if spec.family.estimates_theta:
        spec = spec.bind_theta(INITIAL_THETA)
    family, has_frequency_weights = spec.family, spec.has_frequency_weights
    coded_chunk, warm_start = ReferenceCodedChunk(dataset), WarmStart()
    warm_start.family = family.code
    source, n_params = TableSource(coded_chunk.table, context), 1 + coded_chunk.table.width
    warm_start.response_statistics = source.compute_sums(
        PassSpec(
            ReductionKind.RESPONSE_STATISTICS,
            1,
            False,
            has_frequency_weights=has_frequency_weights,
            family=family.code,
        )
    )
    if warm_start.response_statistics.maxima[MaxStatistic.INVALID]:
        return warm_start
    if dataset.table.offset is None:
        # These links can represent every valid mean, and all such links give the same null deviance.
        null_family = family._replace(link=_NULL_LINKS.get(family.distribution, "log"))
        null_solver = GlmSolver(ModelSpec(null_family, "IRLS", max_iter=1), 0)
        null_solver.run(source, null_model_only=True)
        null_model = null_solver.get_null_model()
        warm_start.chunk_means = [(null_model.mean_outcome, null_model.total_weight)]
        warm_start.within_chunk_deviance = null_model.deviance
    # With one step allowed, the solver stops at the fit of its subsamples, or at the null model.
    chunk_solver = GlmSolver(ModelSpec(family, "IRLS", max_iter=1), n_params - 1)
    if chunk_solver.run(source) in (Status.CONSTANT_OUTCOME, Status.INVALID_START, Status.INVALID_ROWS):
        return warm_start
    shift, coef = chunk_solver.get_solution().shift, chunk_solver.newton.get_params()
    sums = source.compute_sums(
        PassSpec(ReductionKind.NEWTON, n_params, shift=shift, family=family.code, vectors=coef[None])
    )
    high_low = np.zeros((2, n_params + 1, n_params + 1))
    high_low[0, :n_params, :n_params] = information = sums.matrix
    with np.errstate(all="ignore"):
        right_hand_side = (information * coef).sum(axis=1) + sums.gradient
    high_low[0, n_params, :n_params] = high_low[0, :n_params, n_params] = right_hand_side
    if np.abs(high_low).max() < _MAX_GRAM_ENTRY:
        warm_start.working_statistics = coded_chunk.build_statistics(
            high_low, shift, np.zeros(n_params + 1), chunk_solver.get_null_model().n_rows, 0
        )
    return warm_start
