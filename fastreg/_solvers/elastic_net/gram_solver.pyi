from typing import Any

from fastreg._engine.row_source import RowSource
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
from fastreg._utils.array_types import Floats

class ElasticNetSolver:
    invalid_column: int
    moments: LeastSquaresSolver
    def run(self, source: RowSource) -> int: ...
    def export_results(self, is_single_target: bool) -> dict[str, Any]: ...

class LeastSquaresElasticNet(ElasticNetSolver):
    def __init__(
        self, spec: ModelSpec, columns: ColumnPenalty, n_targets: int, start: Floats | None = None
    ) -> None: ...
    def run_on_moments(self, context: ExecutionContext) -> int: ...
    def get_solution(self, is_single_target: bool) -> Solution: ...
